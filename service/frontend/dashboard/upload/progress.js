// An upload's card: sending the files, and following the server's work on them, also after a reload.

const STEPS = ["sending", "planning", "loading", "checking", "storing"];
const NAME = new RegExp(`^(?:${RULES.name})$`);
const POLL_MS = 300;
/** Behind a load balancer, a poll can reach a replica that did not take the upload. */
const MOST_MISSES = 20;
/** The cards whose uploads are under way. */
const underWay = new Set();
/** The ids of all uploads that have had a card. */
const followed = new Set();

class UploadCard {
  /** `id` is the server's name for the upload, once all its bytes have arrived. Others' uploads have no `started`. */
  constructor({ name = "", id = null, started = null } = {}) {
    Object.assign(this, { name, id, started, raised: [], node: element("div", { class: "upload" }) });
    $("uploads").append(this.node);
  }

  track(active) {
    underWay[active ? "add" : "delete"](this);
    sessionStorage.setItem("uploads", JSON.stringify([...underWay], ["name", "id", "started"]));
  }

  showStep(step, detail) {
    if (step !== this.step) {
      const reached = STEPS.indexOf(step);
      const items = STEPS.map((label, index) => element("li", { class: index < reached ? "done" : index === reached ? "current" : null }, label));
      [this.step, this.status] = [step, element("span", { class: "soft", "aria-live": "off" })];
      this.node.replaceChildren(row(element("b", {}, this.name), this.status), element("ol", { class: "steps" }, ...items));
    }
    this.status.textContent = [detail, this.started && `${Math.round((Date.now() - this.started) / 1e3)} s`].filter(Boolean).join(" · ");
  }

  showStopped(...content) {
    this.step = null;
    this.track(false);
    const dismiss = button("Dismiss", () => this.node.remove(), { class: "quiet" });
    this.node.replaceChildren(row(element("span", {}, element("b", {}, this.name), soft(" not uploaded")), dismiss), ...content);
  }

  /** The form that sends the same files with these options, or with others. */
  form(source, options, label, open) {
    const fields = optionFields({ file: source.usual, ...options }, source);
    const submit = (event) => {
      event.preventDefault();
      this.send(source, readOptions(event.target));
    };
    const folded = element("details", { open: open ? "" : null }, element("summary", { class: "soft" }, "Its options"), fields);
    return element("form", { submit, autocomplete: "off" }, folded, row(element("button", {}, label)));
  }

  async send(source, options) {
    Object.assign(this, { name: options.name ?? defaultName(source, options.file), id: null, started: Date.now() });
    this.showStep("sending");
    try {
      const doubts = await doubtsAbout(this, source, options);
      if (doubts.length) return this.showStopped(...doubts.map((doubt) => element("p", { class: "remark" }, doubt)), this.form(source, options, "Upload", true));
      // The server cannot say so of every name: one with a slash makes the address of another route.
      if (!NAME.test(this.name)) throw new Error(`'${this.name}' cannot be a model's name; ${RULES.nameAdvice}`);
      const path = `api/models/${encodeURIComponent(this.name)}?${optionQuery(options)}`;
      const body = await uploadBody(source.files, options.file ?? source.usual);
      this.id = (await put(path, body, (share) => this.showStep("sending", `${Math.round(100 * share)}%`))).id;
      await this.follow();
    } catch (error) {
      this.showStopped(problem(error), this.form(source, options, "Try again", /\boption\b|\bname\b/.test(error.message)));
    }
  }

  /** The server goes on whether or not this page can see it, so only its own word ends the wait. */
  async follow() {
    followed.add(this.id);
    this.track(true);
    this.showStep("planning");
    for (let misses = 0; ; await pause(POLL_MS)) {
      const upload = isLocked() ? new Error() : await getJson(`api/uploads/${this.id}`).catch((error) => error);
      if (upload instanceof Error) {
        if (upload.status === 404 && ++misses > MOST_MISSES) {
          throw new Error("The server no longer knows this upload, as after a restart. If the model is not in the list, upload it again.");
        }
        this.showStep(this.step, "waiting for the server");
      } else if (upload.state === "failed") {
        throw new Refusal(upload.status, JSON.stringify(upload));
      } else if (upload.state === "ready") {
        this.track(false);
        await refresh();
        return this.node.remove();
      } else {
        misses = 0;
        this.showStep(upload.state, upload.detail);
      }
    }
  }
}

/** What the user must see before anything is sent. A card raises each doubt once. */
async function doubtsAbout(card, source, options) {
  const rivals = [...underWay].map(({ name }) => name);
  card.track(true);
  const taken = card.name && !options.name && [...rivals, ...(await getJson("api/models")).map(({ name }) => name)].includes(card.name);
  const doubts = [
    taken && `There is a model '${card.name}' already. Give another name, or this becomes its next version and takes its traffic.`,
    !source.usual && "There are several ONNX files. Choose one.",
    source.files.has("config.pbtxt") && "An upload does not read config.pbtxt. Give its settings as options, or use `fuseline serve FOLDER`.",
  ].filter((doubt) => doubt && !card.raised.includes(doubt));
  card.raised.push(...doubts);
  return doubts;
}

/** Unlike fetch, XMLHttpRequest reports how much has been sent. Resolves to the upload's record. */
function put(path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", path);
    for (const header of Object.entries(credentials(storedKey()))) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error("The connection was lost while sending. Try again, or if the files have changed, drop them again."));
    request.onload = () =>
      request.status === 202 ? resolve(JSON.parse(request.responseText)) : reject(new Refusal(request.status, request.responseText));
    request.send(body);
  });
}

/** `pairs` are [path, File], or a promise of them. */
async function upload(pairs) {
  const [card, options] = [new UploadCard(), takeNextOptions()];
  $("drop").scrollIntoView({ block: "nearest" });
  try {
    await card.send(readSource(await pairs), options);
  } catch (error) {
    card.showStopped(problem(error));
  }
}

/** Of the server's unfinished uploads, those that came from another tab or from a command. */
function adoptUploads(unfinished) {
  const isOurs = ({ id, name }) => followed.has(id) || [...underWay].some((card) => !card.id && card.name === name);
  resumeUploads(unfinished.filter((one) => !isOurs(one)));
}

function resumeUploads(uploads = JSON.parse(sessionStorage.getItem("uploads") ?? "[]")) {
  for (const saved of uploads) {
    const card = new UploadCard(saved);
    if (card.id) card.follow().catch((error) => card.showStopped(problem(error)));
    else card.showStopped(problem(new Error("The page was left while the files were being sent. If the model does not appear, drop them again.")));
  }
}

for (const input of [$("files"), $("folder")]) {
  input.addEventListener("change", () => {
    if (input.files.length) upload(chosenFiles(input));
    input.value = "";
  });
}
$("choose-files").addEventListener("click", () => $("files").click());
$("choose-folder").addEventListener("click", () => $("folder").click());
