// A request as a program to paste elsewhere. A key is read from the environment, never written into the program.

const KEY = "GPT2_API_KEY";
const json = JSON.stringify; // a JSON string is a Python and a JavaScript string too
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const lines = (...all) => all.filter((line) => line !== false).join("\n") + "\n";
const fields = (body, line) => Object.entries(body).map(([name, value]) => line(name, value));
const subscripts = (keys) => keys.map((key) => `[${json(key)}]`).join("");
const properties = (keys) => keys.map((key) => (typeof key === "number" ? `[${key}]` : `.${key}`)).join("");

function python(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  if (typeof value === "object") return `{${fields(value, (key, item) => `${json(key)}: ${python(item)}`).join(", ")}}`;
  return json(value);
}

// `printed` is the way into the reply, as a list of keys.
export const SNIPPETS = {
  curl: ({ url, body, keyed }) =>
    lines(
      `curl ${shellWord(url)} \\`,
      `  -H 'Content-Type: application/json' \\`,
      keyed && `  -H "Authorization: Bearer $${KEY}" \\`,
      `  -d ${shellWord(json(body))}`,
    ),

  Python: ({ url, body, keyed, printed }) =>
    lines(
      "import json",
      keyed && "import os",
      "from urllib.request import Request, urlopen",
      "",
      "body = {",
      ...fields(body, (name, value) => `    ${json(name)}: ${python(value)},`),
      "}",
      `headers = {"Content-Type": "application/json"}`,
      keyed && `headers["Authorization"] = "Bearer " + os.environ["${KEY}"]`,
      `request = Request(${json(url)}, json.dumps(body).encode(), headers)`,
      "with urlopen(request) as response:",
      `    print(json.load(response)${subscripts(printed)})`,
    ),

  JavaScript: ({ url, body, keyed, printed }) =>
    lines(
      `const response = await fetch(${json(url)}, {`,
      `  method: "POST",`,
      "  headers: {",
      `    "Content-Type": "application/json",`,
      keyed && `    Authorization: "Bearer " + process.env.${KEY},`,
      "  },",
      "  body: JSON.stringify({",
      ...fields(body, (name, value) => `    ${name}: ${json(value)},`),
      "  }),",
      "});",
      "const reply = await response.json();",
      "if (!response.ok) throw new Error(reply.error.message);",
      `console.log(reply${properties(printed)});`,
    ),
};
