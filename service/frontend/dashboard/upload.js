// Uploading a dropped model, and following it until it serves.

const STEPS = ["sending", "planning", "loading", "checking", "storing"];

/** Unlike fetch, XMLHttpRequest reports how much has been sent. Resolves to the upload's record. */
function send(path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", path);
    for (const header of Object.entries(credentials())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error("the connection was lost, or the file could not be read"));
    request.onload = () =>
      request.status === 202 ? resolve(JSON.parse(request.responseText)) : reject(new Refusal(request.status, request.responseText));
    request.send(body);
  });
}

/** Behind a load balancer, a poll can reach a replica that did not take the upload. */
async function poll(id) {
  for (let tries = 40; ; tries--) {
    try {
      return await getJson(`api/uploads/${id}`);
    } catch (error) {
      if (error.status !== 404 || !tries) throw error;
      await pause(100);
    }
  }
}

async function upload(files) {
  const models = files.length === 1 ? files : files.filter((file) => /\.onnx$/i.test(file.name));
  const query = new URLSearchParams([...new FormData($("options"))].filter(([, value]) => value.trim()));
  const stem = (models[0] ?? files[0]).name.replace(/\.onnx$/i, "").replace(/[^\w.-]+/g, "-").replace(/^[^a-z0-9]+/i, "");
  const name = query.get("name")?.trim() ?? (stem || "model");
  query.delete("name");
  query.set("wait", "false");

  const [status, steps] = [element("span", { class: "soft" }), element("ol", { class: "steps" })];
  const card = element("div", { class: "upload" }, element("div", { class: "row" }, element("b", {}, name), status), steps);
  const started = performance.now();
  const show = (step, text = `${Math.round((performance.now() - started) / 1e3)} s`) => {
    const reached = STEPS.indexOf(step);
    const items = STEPS.map((label, i) => element("li", { class: i < reached ? "done" : i === reached ? "current" : null }, label));
    if (steps.dataset.step !== step) steps.replaceChildren(...items);
    steps.dataset.step = step;
    status.textContent = text;
  };
  $("uploads").append(card);
  show("sending");
  try {
    if (models.length !== 1) throw new Error("drop exactly one .onnx file, with its data files if it has any");
    const body = new FormData();
    for (const file of files) body.append(file === models[0] ? "model" : /\.(json|txt)$/i.test(file.name) ? "file" : "data", file);
    const progress = (share) => show("sending", `${Math.round(100 * share)}%`);
    let state = await send(`api/models/${encodeURIComponent(name)}?${query}`, body, progress);
    while (state.state !== "ready") {
      if (state.state === "failed") throw new Error(state.error);
      show(state.state);
      await pause(300);
      state = await poll(state.id);
    }
    $("options").reset();
    await refresh();
    card.remove();
  } catch (error) {
    status.replaceWith(element("button", { class: "quiet", click: () => card.remove() }, "Dismiss"));
    steps.replaceWith(element("p", { class: "problem", role: "alert" }, error.message));
  }
}

$("files").addEventListener("change", ({ target }) => {
  if (target.files.length) upload([...target.files]);
  target.value = "";
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop" && event.dataTransfer.files.length) {
      location.hash = "";
      upload([...event.dataTransfer.files]);
    }
  });
}

