// One version's views, at `#NAME/VERSION/TAB`. A version with a task also has `#NAME/VERSION/TAB/tensors`.

const TABS = { try: "Try it", plan: "Plan" };

/** The version as `/api/models` describes it, once it is loaded. */
async function findVersion(name, number, signal) {
  const look = async () => {
    const model = (await getJson("api/models", signal)).find((one) => one.name === name);
    if (!model) throw new Error(`There is no model '${name}'. It may have been deleted.`);
    const version = model.versions.find((one) => one.version === number);
    if (version) return version;
    throw new Error(`Model '${name}' has no version '${number}'. It has ${model.versions.map((one) => one.version).join(", ")}.`);
  };
  const version = await look();
  if (version.state === "ready") return version;
  await call(`v2/${versionPath(name, number)}`, { signal }); // This loads a version on standby, or says why it cannot serve.
  return look();
}

/** Each view is built anew, and `signal` ends its calls when it is left, so nothing of it can turn up in the next. */
async function showDetail([name, number, tab, side], signal) {
  const link = (label, path, current) => element("a", { href: `#${name}/${number}/${path}`, "aria-current": current ? "page" : null }, label);
  const title = element("h1", {}, element("a", { href: "#" }, "Models"), ` / ${name} `, soft(`v${number}`));
  const tabs = element("nav", { class: "tabs" });
  const content = element("div", {}, remark("Loading…"));
  $("detail").replaceChildren(element("div", { class: "row title" }, title, tabs), content);
  try {
    const version = await findVersion(name, number, signal);
    const ofTask = Boolean(version.task) && side !== "tensors";
    const info = version.task && (await getJson(`info?model=${name}:${number}`, signal));
    tabs.append(...Object.entries(TABS).map(([key, label]) => link(label, side ? `${key}/${side}` : key, key === tab)));
    const sides = info && [link(takesPictures(info) ? "Pictures" : "Text", tab, ofTask), link("Tensors", `${tab}/tensors`, !ofTask)];
    const view = tab === "plan" ? planView(version, ofTask, signal) : trialView(version, info, ofTask, signal);
    content.replaceChildren(element("div", {}, sides && element("nav", { class: "switch" }, ...sides), ...(await view)));
  } catch (error) {
    const again = button("Try again", showView);
    content.replaceChildren(element("div", { class: "card" }, problem(error), row(element("a", { href: "#" }, "See the models"), again)));
  }
}

async function trialView(version, info, ofTask, signal) {
  const plan = ofTask ? null : await getJson(`api/${versionPath(version.name, version.version)}/plan`, signal);
  const trial = ofTask ? taskTrial(version, info) : tensorTrial(version, plan, info);
  const notes = element("details", {}, element("summary", { class: "soft" }, "Notes on this version"), ...version.notes.map((note) => remark(note)));
  return [...trialForm(trial, `${version.name}-answer.json`, signal), version.notes.length ? notes : null];
}

async function planView({ name, version }, ofTask, signal) {
  const [holder, trouble] = [element("div", {}), problem(null)];
  const load = async (timed) => {
    const page = await getText(`api/${versionPath(name, version)}/plan?format=html&task=${ofTask}&times=${timed}`, signal);
    const src = objectUrl(new Blob([page], { type: "text/html" }), signal) + (timed ? "#groups-1" : "");
    // A new frame, so that the browser's Back button leaves the plan.
    holder.replaceChildren(element("iframe", { id: "plan-page", title: "Plan", sandbox: "allow-same-origin", src }));
  };
  const status = soft("This borrows a lane of the device for a moment.");
  const time = button("Time the kernels", async () => {
    time.disabled = true;
    report(trouble, null);
    try {
      await load(true);
      status.textContent = `Measured at ${new Date().toLocaleTimeString()}.`;
    } catch (error) {
      report(trouble, error);
    }
    time.disabled = false;
  });
  await load(false);
  return [row(time, status), trouble, holder];
}
