// What was dropped or chosen, and which of those files make up a model. Folders are read as `fuseline upload` reads them.

const COMPANION = new RegExp(`^(?:${RULES.companion})$`);
const HIDDEN_LINKS = "A browser leaves out symbolic links, as in Hugging Face's cache; for those, use `fuseline upload FOLDER`.";
const isModel = (path) => /\.onnx$/i.test(path);
const baseName = (path) => path.split(/[\\/]/).at(-1).normalize();

/** Resolves to [path, File] pairs. It must be called during the drop event, after which the browser hides the items. */
async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  const walk = async (folder, path) => {
    const reader = folder.createReader();
    // Each call gives only some of the entries.
    for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
        if (found.length > RULES.mostFiles) return;
        if (entry.isDirectory) await walk(entry, `${path}/${entry.name}`);
        else found.push([`${path}/${entry.name}`, await new Promise((...ends) => entry.file(...ends))]);
      }
    }
  };
  for (const [entry, file] of items) {
    if (entry?.isDirectory) await walk(entry, entry.name);
    else found.push([file.name, file]);
  }
  return found;
}

const chosenFiles = (input) => [...input.files].map((file) => [file.webkitRelativePath || file.name, file]);

/** The `files` by their paths in the model's folder, the paths of its `models`, the `usual` one if any, and the `folder`'s name. */
function readSource(pairs) {
  pairs = pairs.filter(([path]) => !/(^|\/)\./.test(path));
  if (!pairs.length) throw new Error(`The folder shows no files. ${HIDDEN_LINKS}`);
  if (pairs.length > RULES.mostFiles) throw new Error(`That is over ${counted(RULES.mostFiles, "file")}. Drop only the model's own folder.`);
  const top = pairs[0][0].split("/")[0];
  const inFolder = pairs.every(([path]) => path.startsWith(`${top}/`));
  const files = new Map(pairs.map(([path, file]) => [inFolder ? path.slice(top.length + 1) : path, file]));
  const paths = [...files.keys()].sort();
  // The server knows best what is wrong with a lone file, and a model may have any name.
  const lone = !inFolder && paths.length === 1 && !/[._]data(_\d+)?$/i.test(top) && !pairs[0][1].type.startsWith("image/");
  const models = lone ? paths : paths.filter(isModel);
  if (!models.length) throw new Error(whyNoModel(files));
  const merged = models.some((path) => path.includes("encoder")) ? [] : RULES.mergedDecoders;
  const usual = models.length === 1 ? models[0] : [...RULES.usualModels, ...merged].find((path) => inFolder && files.has(path));
  return { files, models, usual, folder: inFolder ? top : null };
}

/** A model is named after its folder, or else after the file that is sent. Empty while that has to be chosen. */
function defaultName({ folder, usual }, file = usual) {
  if (!folder && !file) return "";
  const stem = folder ?? baseName(file).replace(/\.onnx$/i, "");
  const name = stem.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[^\w.-]+/g, "-").replace(/^[._-]+|[._-]+$/g, "").slice(0, 128);
  return name || "model";
}

function whyNoModel(files) {
  const having = (pattern) => [...files.keys()].find((path) => pattern.test(path));
  const [data, ort] = [having(/[._]data(_\d+)?$/i), having(/\.ort$/i)];
  if (data) return `${data} is a model's data file. Drop it together with its .onnx file.`;
  if (ort) return `${ort} is in onnxruntime's own format. Drop the .onnx file that it was converted from.`;
  if (having(/\.safetensors$|pytorch_model/)) return "These weights are not in ONNX. `fuseline upload FOLDER` prints how to export them.";
  if ([...files.values()].every((file) => file.type.startsWith("image/"))) return "To classify a picture, open Try it on a model, and drop it there.";
  return `There is no .onnx file among these. Drop them together with the model, or drop its folder. ${HIDDEN_LINKS}`;
}

/** The body of an upload. A folder can hold gigabytes of other weights, so only what the model names goes along. */
async function uploadBody(files, model) {
  const body = new FormData();
  body.append("model", files.get(model));
  const folder = model.slice(0, model.lastIndexOf("/") + 1);
  const others = [...files.keys()].filter((path) => path !== model && !COMPANION.test(path));
  for (const [path, file] of files) if (path !== model && COMPANION.test(path)) body.append("file", file, path);
  for (const location of others.length ? await dataLocations(files.get(model)) : []) {
    const path = files.has(folder + location) ? folder + location : others.find((other) => baseName(other) === baseName(location));
    if (path) body.append("data", files.get(path), location);
  }
  return body;
}

/**
 * The external data files that a model names. In protobuf, each is the key "location" and then its value:
 * 0A 08 "location" 12 LENGTH VALUE. A name that is found by chance costs nothing, unless there is such a file.
 */
async function dataLocations(file) {
  const [KEY, CHUNK, OVERLAP] = ["\x0a\x08location\x12", 16 << 20, 1024];
  const locations = new Set();
  for (let start = 0; start < file.size; start += CHUNK) {
    const bytes = new Uint8Array(await file.slice(start, start + CHUNK + OVERLAP).arrayBuffer());
    const holdsKey = (at) => [...KEY].every((letter, offset) => bytes[at + offset] === letter.charCodeAt());
    for (let at = bytes.indexOf(0x0a); at >= 0 && at < CHUNK; at = bytes.indexOf(0x0a, at + 1)) {
      if (bytes[at + 1] !== 0x08 || !holdsKey(at)) continue;
      const [low, high] = bytes.subarray(at + KEY.length);
      const [first, length] = low < 128 ? [at + KEY.length + 1, low] : [at + KEY.length + 2, low - 128 + 128 * high];
      locations.add(new TextDecoder().decode(bytes.subarray(first, first + length)));
    }
  }
  return locations;
}
