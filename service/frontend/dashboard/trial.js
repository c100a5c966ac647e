// A trial request to one version, and the same request as a shell command.

const LONGEST_INLINE = 200;
const MOST_VALUES = 1 << 24;
const SHOWN_VALUES = 12;
let trial = null;

/** `version` is an entry of /api/models. `plan` has the names and bounds of the dimensions that requests choose. */
function openTrial(version, plan) {
  const known = plan.hot[0]?.dims ?? {};
  const inputs = version.inputs.map((input, index) => {
    const symbols = plan.inputs[index].shape;
    const modest = (symbol, axis) => (axis === 0 || symbol === plan.batching ? 1 : symbols.length > 3 ? 64 : 8);
    const size = (symbol, axis) => (known[symbol] ??= Math.min(modest(symbol, axis), plan.bounds[symbol]));
    const terms = (dim) => (dim in plan.bounds ? [dim] : dim.split(" + "));
    const shape = symbols.map((dim, axis) => (typeof dim === "number" ? dim : terms(dim).reduce((sum, term) => sum + size(term, axis), 0)));
    const values = { BOOL: "true", BYTES: '"a"' }[input.datatype] ?? (input.datatype.includes("INT") ? "1" : "0.5, -0.25, 1");
    return {
      ...input,
      shapeField: element("input", { value: shape.join(", "), "aria-label": `Shape of ${input.name}` }),
      valuesField: element("input", { value: values, "aria-label": `Values of ${input.name}` }),
    };
  });
  trial = { path: `v2/${versionPath(version.name, version.version)}/infer`, inputs };
  const row = (input) =>
    element("tr", {}, cell(element("code", {}, input.name)), cell(input.datatype), cell(input.shapeField), cell(input.valuesField));
  $("trial-inputs").replaceChildren(...inputs.map(row));
  $("answer").hidden = true;
  showCommand();
}

/** Each input as the form has it, with its values once and the count that they must fill. */
function readTrial() {
  const list = (field) => {
    try {
      return JSON.parse(`[${field.value}]`).flat(Infinity);
    } catch {
      throw new Error(`${field.getAttribute("aria-label")}: write numbers, or strings in double quotes, with commas between them`);
    }
  };
  return trial.inputs.map(({ name, datatype, shapeField, valuesField }) => {
    const [shape, values] = [list(shapeField), list(valuesField)];
    const count = shape.reduce((product, dim) => product * dim, 1);
    if (!shape.every((dim) => Number.isInteger(dim) && dim >= 0) || count > MOST_VALUES) {
      throw new Error(`Shape of ${name}: use whole sizes, for at most ${MOST_VALUES.toLocaleString("en")} values`);
    }
    if (count && !values.length) throw new Error(`Values of ${name}: give at least one`);
    return { name, datatype, shape, values, count };
  });
}

function filled({ name, datatype, shape, values, count }) {
  return { name, datatype, shape, data: Array.from({ length: count }, (_, index) => values[index % values.length]) };
}

function command(inputs) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = (items) => items.map((item) => `\n  ${JSON.stringify(item)}`).join(",");
  const key = sessionStorage.getItem("key") ? ' -H "Authorization: Bearer $FUSELINE_API_KEY"' : "";
  const curl = `curl ${quoted(new URL(trial.path, location.href).href)}${key}`;
  if (inputs.every(({ count }) => count <= LONGEST_INLINE)) {
    return `${curl} -d ${quoted(`{"inputs": [${lines(inputs.map(filled))}]}`)}`;
  }
  // Written out, a large tensor would not fit on a command line.
  const expand = [
    "import itertools, json, math, sys",
    "inputs = json.loads(sys.argv[1])",
    'for x in inputs: x["data"] = list(itertools.islice(itertools.cycle(x["data"]), math.prod(x["shape"])))',
    'print(json.dumps({"inputs": inputs}))',
  ];
  const short = inputs.map(({ name, datatype, shape, values }) => ({ name, datatype, shape, data: values }));
  return `python3 -c ${quoted(expand.join("\n"))} ${quoted(`[${lines(short)}]`)} |\n${curl} -d @-`;
}

function showCommand() {
  $("copy").textContent = "Copy as curl";
  try {
    $("curl").textContent = command(readTrial());
  } catch (error) {
    $("curl").replaceChildren(element("span", { class: "problem" }, error.message));
  }
}

async function sendTrial() {
  const response = await call(trial.path, { method: "POST", body: JSON.stringify({ inputs: readTrial().map(filled) }) });
  const timing = [...(response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const row = ({ name, datatype, shape, data }) => {
    const shown = data.slice(0, SHOWN_VALUES).map((value) => (Number.isInteger(value) || !value.toPrecision ? value : +value.toPrecision(5)));
    const values = element("code", { class: "values" }, shown.join(", ") + (data.length > SHOWN_VALUES ? ", …" : ""));
    return element("tr", {}, cell(element("code", {}, name)), cell(datatype), numberCell(shape.join(" × ") || "scalar"), cell(values));
  };
  const rows = (await response.json()).outputs.map(row);
  return [
    element("p", { class: "soft" }, timing.map(([, step, ms]) => `${step} ${duration(ms / 1e3)}`).join(" · ")),
    element("div", { class: "scroll" }, element("table", { style: "margin-top: 8px" }, ...rows)),
  ];
}

$("trial-form").addEventListener("input", showCommand);
$("trial-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = event.target.querySelector("button");
  button.disabled = true;
  const content = await sendTrial().catch((error) => [element("p", { class: "problem" }, error.message)]);
  $("answer").replaceChildren(element("h2", {}, "Answer"), ...content);
  $("answer").hidden = button.disabled = false;
});
$("copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText($("curl").textContent);
  } catch {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    getSelection().selectAllChildren($("curl"));
    if (!document.execCommand("copy")) return;
  }
  $("copy").textContent = "Copied";
});

