// Keeps every view's steps and the settings through a reload, or a visit to another page. Each tab has its own.

const KEY = "gpt2-server.views";

/** Null also if the browser blocks storage, as it does along with cookies. */
export function readStored(key) {
  try {
    return sessionStorage.getItem(key);
  } catch {
    return null;
  }
}

/** Returns whether it worked: storage may be blocked, or full. */
export function store(key, text) {
  try {
    sessionStorage.setItem(key, text);
    return true;
  } catch {
    return false;
  }
}

const withResults = (step, change) => ({
  ...step,
  result: step.result && change(step.result),
  start: step.start && change(step.start),
});
const flattened = (step) => withResults(step, (result) => result.flattened());

// A browser stores about 5 MB, which is 10,000 tokens with their alternatives. The text itself is far smaller.
// Each of these keeps less of a history than the one before, and the first that fits is used.
const REDUCTIONS = [
  ({ steps, index }) => ({ steps, index }),
  ({ steps, index }) => ({ steps: steps.map((step, place) => (place === index ? step : flattened(step))), index }),
  ({ steps, index }) => ({ steps: steps.map(flattened), index }),
  ({ steps, index }) => ({ steps: [flattened(steps[index])], index: 0 }),
];

/** Steps share most of their tokens, so each token is stored once, and they hold its place in that list. */
function serialized(views, reduce, preferences) {
  const places = new Map();
  function placeOf(token) {
    if (!places.has(token)) places.set(token, places.size);
    return places.get(token);
  }
  const packed = (result) => ({ ...result, tokens: result.tokens?.map(placeOf) });
  const histories = {};
  for (const view of views) {
    const { steps, index } = reduce(view.history);
    histories[view.name] = { steps: steps.map((step) => withResults(step, packed)), index };
  }
  return JSON.stringify({ histories, tokens: [...places.keys()], preferences });
}

/** Returns whether the work could be stored. */
export function saveWork(views, preferences) {
  return REDUCTIONS.some((reduce) => store(KEY, serialized(views, reduce, preferences)));
}

/** Fills the views' histories, and returns the preferences that were saved with them. */
export function loadWork(views) {
  const saved = JSON.parse(readStored(KEY));
  if (!saved) return {};
  const tokenAt = (place) => saved.tokens[place];
  for (const view of views) {
    const { steps, index } = saved.histories[view.name];
    const unpacked = (fields) => new view.Result({ ...fields, tokens: fields.tokens?.map(tokenAt) });
    view.history.steps = steps.map((step) => withResults(step, unpacked));
    view.history.index = index;
  }
  return saved.preferences;
}
