// The tables of models and workers, and the refresh that keeps them true or marks them as stale.

const STALE_AFTER_MS = 3000;
let refreshesBegun = 0;
let refreshShown = 0;
let answeredAt = null;

/** `label` stands before the value on a narrow screen, where tables have no head. */
const cell = (label, style, ...children) => element("td", { "data-label": label, class: style }, ...children);
const stateCell = (state) => cell(null, null, element("span", { class: `state ${state}` }, state));

/** Replace only the cells that differ, so that a refresh does not take away a focus, a selection or a click. */
function showRows(body, rows) {
  if (body.children.length !== rows.length) return body.replaceChildren(...rows);
  rows.forEach((fresh, index) => {
    const old = [...body.children[index].children];
    [...fresh.children].forEach((one, column) => one.isEqualNode(old[column]) || old[column].replaceWith(one));
  });
}

/** Lines break between the bounds, so that no size stands beside another dimension's name. */
function boundsOf({ bounds }) {
  const texts = Object.entries(bounds ?? {}).map(([dim, bound], index, all) => `${dim} ≤\u00a0${bound}${index < all.length - 1 ? "," : ""}`);
  return texts.flatMap((text) => [element("span", { class: "bound" }, text), " "]);
}

function modelRow(model, version) {
  const { name, version: number } = version;
  const live = version.state === "ready" ? traffic(name, number) : null;
  return element(
    "tr",
    {},
    cell(null, "name", element("b", {}, name), " ", soft([version.task, version.precision].filter(Boolean).join(" · "))),
    cell("version", "brief", number, model.versions.length > 1 && number === model.version ? soft(" default") : null),
    stateCell(version.state === "ready" && !version.resident ? "evicted" : version.state),
    cell(null, version.reason ? "problem long" : "soft long", ...(version.reason ? [version.reason] : boundsOf(version))),
    cell("weights", "number", version.memory ? size(version.memory.persistent) : "–"),
    cell("requests/s", "number live", rounded(live?.rate)),
    cell("median", "number live", duration(live?.p50)),
    cell(null, "actions", ...actions(model, version)),
  );
}

function actions({ name, versions }, { version: number, state }) {
  const action = (label, description, click) => button(label, click, { class: "quiet", "aria-label": description });
  const remove = (label, what, path) =>
    action(label, `Delete ${what}`, () => confirm(`Delete ${what}, from the store too?`) && change("DELETE", `api/${path}`));
  const usable = ["ready", "standby"].includes(state);
  const [several, newest] = [versions.length > 1, number === versions.at(-1).version];
  return [
    ...(usable ? Object.entries(TABS).map(([tab, label]) => element("a", { href: `#${name}/${number}/${tab}` }, label)) : []),
    newest && !usable && state !== "loading" ? action("Load", `Load ${name}`, () => change("POST", `v2/repository/models/${name}/load`)) : null,
    remove("Delete", `version ${number} of ${name}`, versionPath(name, number)),
    several && newest ? remove("Delete all", `all ${versions.length} versions of ${name}`, `models/${name}`) : null,
  ];
}

async function change(method, path) {
  report($("models-problem"), null);
  await call(path, { method }).catch((error) => report($("models-problem"), error));
  await refresh();
}

function workerRow(worker) {
  const { lanes, queued, evictions, restarts } = worker;
  const figures = { lanes, queued, memory: size(worker.allocated_bytes), evictions, restarts };
  return element(
    "tr",
    {},
    cell(null, "name", worker.device),
    cell(null, "soft", worker.spec),
    stateCell(worker.state),
    ...Object.entries(figures).map(([label, value]) => cell(label, "number", value)),
  );
}

function showHealth(state, text) {
  $("health").className = `state ${state}`;
  $("health").textContent = text;
}

/** No rate or state may look current. The rest stays, dimmed, under a notice of its age. */
function showStale(reason) {
  showHealth("unreachable", "not answering");
  const age = answeredAt ? ` These figures are stale: they are from ${answeredAt.toLocaleTimeString()}.` : "";
  $("stale").textContent = `${reason}${age} This page keeps trying.`;
  $("overview").classList.add("stale");
  for (const node of $("overview").querySelectorAll(".live")) node.textContent = "–";
  for (const node of $("overview").querySelectorAll("td .state")) Object.assign(node, { className: "state", textContent: "unknown" });
}

async function refresh() {
  const turn = ++refreshesBegun;
  const isNews = () => turn > refreshShown && !isLocked();
  const watchdog = setTimeout(() => isNews() && showStale("The server does not answer."), STALE_AFTER_MS);
  try {
    const [models, workers, uploads, metrics, ready] = await Promise.all([
      getJson("api/models"),
      getJson("api/workers"),
      getJson("api/uploads"),
      getText("metrics"),
      getText("v2/health/ready").then(() => true, () => false),
    ]);
    if (!isNews()) return;
    [refreshShown, answeredAt] = [turn, new Date()];
    adoptUploads(uploads);
    record(metrics);
    showLive(workers);
    showRows($("models"), models.flatMap((model) => model.versions.toReversed().map((version) => modelRow(model, version))));
    showRows($("workers"), workers.map(workerRow));
    $("models-table").hidden = !models.length;
    $("overview").classList.remove("stale");
    $("stale").textContent = "";
    showHealth(ready ? "ready" : "starting", ready ? "ready" : "not ready");
  } catch (error) {
    if (isNews() && error.status !== 401) showStale(error.status ? `${error.message.replace(/\.$/, "")}.` : "The server does not answer.");
  } finally {
    clearTimeout(watchdog);
  }
}
