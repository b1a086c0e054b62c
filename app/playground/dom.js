// Everything that is shown goes in as text, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, which keeps the reader's selection and spares a screen reader the repeat. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** The attribute `disabled` would take the focus away from a button that has just been pressed. */
export const enable = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

/** Ignores the second click of a double click, which would replace what the first has begun. */
export function onClick(button, action) {
  button.onclick = (event) => {
    if (event.detail < 2 && button.getAttribute("aria-disabled") !== "true") action();
  };
  return button;
}

export const chip = (label, action) => onClick(element("button", { className: "chip" }, label), action);
