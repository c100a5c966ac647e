// The tables, the views (`#` and `#NAME/VERSION/TAB`), the key, and the loop that keeps everything fresh.

const TABS = { try: "Try it", plan: "Plan" };
let locked = false;

const route = () => location.hash.slice(1).split("/");

function modelRow(model, version) {
  const { name, version: number } = version;
  const state = version.state === "ready" && !version.resident ? "evicted" : version.state;
  const live = version.state === "ready" && traffic(name, number);
  const bounds = Object.entries(version.bounds ?? {}).map(([dim, bound]) => `${dim} ≤ ${bound}`);
  const usable = ["ready", "standby"].includes(version.state);
  const links = usable ? Object.entries(TABS).map(([tab, label]) => element("a", { href: `#${name}/${number}/${tab}` }, label)) : [];
  const remove = element("button", { class: "quiet", "aria-label": `Delete version ${number} of ${name}`, click: () => deleteVersion(name, number) }, "Delete");
  return element(
    "tr",
    {},
    cell(element("b", {}, name), " ", element("span", { class: "soft" }, version.precision)),
    cell(number, model.versions.length > 1 && number === model.version ? element("span", { class: "soft" }, " default") : null),
    cell(stateLabel(state)),
    element("td", { class: version.reason ? "problem" : "soft" }, version.reason ?? bounds.join(", ")),
    numberCell(version.memory ? size(version.memory.persistent) : "–"),
    numberCell(live ? rounded(live.rate) : "–"),
    numberCell(duration(live ? live.p50 : null)),
    element("td", { class: "actions" }, ...links, remove),
  );
}

function workerRow(worker) {
  return element(
    "tr",
    {},
    cell(worker.device),
    element("td", { class: "soft" }, worker.spec),
    cell(stateLabel(worker.state)),
    ...[worker.lanes, worker.queued, size(worker.allocated_bytes), worker.evictions, worker.restarts].map(numberCell),
  );
}

async function deleteVersion(name, number) {
  if (!confirm(`Delete version ${number} of ${name}, from the store too?`)) return;
  const deletion = call(`api/${versionPath(name, number)}`, { method: "DELETE" });
  $("models-problem").textContent = await deletion.then(() => "", (error) => error.message);
  await refresh();
}

function showHealth(state, text = state) {
  $("health").className = `state ${state}`;
  $("health").textContent = text;
}

async function refresh() {
  try {
    const [models, workers, metrics, ready] = await Promise.all([
      getJson("api/models"),
      getJson("api/workers"),
      call("metrics").then((response) => response.text()),
      fetch("v2/health/ready").then((response) => response.ok),
    ]);
    record(metrics);
    showLive(workers);
    showRows($("models"), models.flatMap((model) => model.versions.toReversed().map((version) => modelRow(model, version))));
    showRows($("workers"), workers.map(workerRow));
    $("models-table").hidden = !models.length;
    showHealth(ready ? "ready" : "starting", ready ? "ready" : "not ready");
  } catch (error) {
    if (error.status === 401) askForKey(sessionStorage.getItem("key") ? "That key is wrong." : "");
    else showHealth("unreachable", error.status ? error.message : "unreachable");
  }
}

function askForKey(problem) {
  sessionStorage.removeItem("key");
  locked = true;
  $("key-problem").textContent = problem;
  showHealth("", "");
  showView();
  $("key").focus();
}

async function showPlan(query = "") {
  const opened = location.hash;
  const [name, number] = route();
  const page = await (await call(`api/${versionPath(name, number)}/plan?format=html${query}`)).blob();
  if (opened !== location.hash) return;
  const frame = $("plan-page").cloneNode(); // A new frame, so that the browser's Back button leaves the plan.
  URL.revokeObjectURL(frame.src.split("#")[0]);
  frame.src = URL.createObjectURL(page) + (query && "#groups-1");
  $("plan-page").replaceWith(frame);
}

async function showTrial() {
  const [name, number] = route();
  const plan = await getJson(`api/${versionPath(name, number)}/plan`); // This also wakes a version on standby.
  const { versions } = (await getJson("api/models")).find((model) => model.name === name);
  openTrial(versions.find(({ version }) => version === number), plan);
}

async function showView() {
  const [name, number, tab] = route();
  const detail = Object.hasOwn(TABS, tab);
  $("key-form").hidden = !locked;
  $("change-key").hidden = !sessionStorage.getItem("key");
  $("overview").hidden = locked || detail;
  $("detail").hidden = locked || !detail;
  if ($("detail").hidden) return;

  $("detail-title").replaceChildren(element("a", { href: "#" }, "Models"), ` / ${name} `, element("span", { class: "soft" }, `v${number}`));
  const link = ([key, label]) => element("a", { href: `#${name}/${number}/${key}`, "aria-current": key === tab ? "page" : null }, label);
  $("tabs").replaceChildren(...Object.entries(TABS).map(link));
  $("trial").hidden = $("plan").hidden = true;
  $("detail-problem").textContent = "";
  const opened = location.hash;
  const problem = await (tab === "plan" ? showPlan() : showTrial()).catch((error) => error.message);
  if (opened !== location.hash) return;
  if (problem) $("detail-problem").textContent = problem;
  else $(tab === "plan" ? "plan" : "trial").hidden = false;
}

$("time-kernels").addEventListener("click", async ({ target }) => {
  target.disabled = true;
  $("detail-problem").textContent = await showPlan("&times=true").then(() => "", (error) => error.message);
  target.disabled = false;
});
$("change-key").addEventListener("click", () => askForKey(""));
$("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  event.target.reset();
  locked = false;
  await refresh();
  showView();
});
addEventListener("hashchange", showView);

await refresh();
showView();
for (;;) {
  await pause(1000);
  if (!locked && !document.hidden) await refresh();
}
