// The form of an upload's options. One serves the next drop, and an upload that has stopped has one of its own.

const OPTION_HINTS = { max: "batch_size:32", hot: "batch_size:1", fix: "sr:16000", others: "sequences=8" };

/** The second argument is what was dropped. Its models are offered as a choice, if there are several. */
function optionFields(values = {}, { models = [], ...source } = {}) {
  const usualName = defaultName(source) || "from the file";
  const select = (name, choices) =>
    field(name, element("select", { name }, ...choices.map((one) => element("option", { value: one, selected: one === values[name] ? "" : null }, one))));
  const input = (name) => field(name, element("input", { name, placeholder: OPTION_HINTS[name] ?? usualName, value: values[name], autocapitalize: "off" }));
  return element(
    "div",
    { class: "fields" },
    models.length > 1 ? select("file", models) : null,
    ...["name", "max", "hot", "fix"].map(input),
    ...Object.entries(RULES.choices).map(([name, choices]) => select(name, choices)),
    input("others"),
  );
}

/** Only those that are set. */
function readOptions(form) {
  const pairs = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(pairs.filter(([name, value]) => value && value !== RULES.choices[name]?.[0]));
}

/** A message advises an option as `fix=sr:16000`, so a field also takes its value in that form. */
function optionQuery({ name, file, others = "", ...named }) {
  const pairs = Object.entries(named).map(([option, value]) => [option, value.replace(new RegExp(`^${option}=`), "")]);
  for (const item of others.split(/[\s&]+/).filter(Boolean)) {
    const [, option, value] = item.match(/^(\w+)=(.*)$/) ?? [];
    if (!option) throw new Error(`others holds '${item}'. Write each as OPTION=VALUE, as in ${OPTION_HINTS.others}.`);
    pairs.push([option, value]);
  }
  return new URLSearchParams([...pairs, ["wait", "false"]]);
}

/** What is set stays in sight while the form is folded. */
function showNextOptions() {
  $("options-set").textContent = Object.entries(readOptions($("options"))).map(([name, value]) => `${name} ${value}`).join(" · ");
}

/** The options go with one drop, whether or not its upload succeeds. */
function takeNextOptions() {
  const options = readOptions($("options"));
  $("options").reset();
  showNextOptions();
  return options;
}

$("options").append(optionFields());
$("options").addEventListener("input", showNextOptions);
