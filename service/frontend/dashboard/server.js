// Calls to the server, and the key that goes with them.

/** How long a call that only reads may take. */
const PATIENCE_MS = 15000;
const NO_ANSWER = "The server does not answer. Check that it runs and that you are online, then try again.";
/** The server's advice for scripts, and the same advice for this page. */
const IN_THE_PAGES_TERMS = [
  [/^the model needs the data file (.*?), and the upload has .*/s, "The model needs the data file $1. Drop them together, or drop their folder."],
  [/^this key may only infer and read.*/s, "This key may only infer and read. Press Change key, and enter the admin key."],
  [/^there is no model ('.*?');.*/s, "There is no model $1. It may have been deleted."],
  [/^model ('.*?') is unloaded;.*/s, "Model $1 has been unloaded. Press Load in the list of models."],
];

const versionPath = (name, version) => `models/${encodeURIComponent(name)}/versions/${encodeURIComponent(version)}`;
const storedKey = () => sessionStorage.getItem("key");

class Refusal extends Error {
  constructor(status, body) {
    let message = `The server answered ${status}.`;
    try {
      const { error } = JSON.parse(body);
      message = error.message ?? error; // OpenAI's routes have an object here.
    } catch {
      // A proxy's error page is not JSON.
    }
    super(IN_THE_PAGES_TERMS.reduce((text, [theirs, ours]) => text.replace(theirs, ours), String(message)));
    this.status = status;
  }
}

/** A header holds bytes, so the key goes as UTF-8. */
const credentials = (key) => (key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {});

/** Wait for a step of a fetch. Browsers have cryptic words of their own for a lost connection. */
const online = (step) =>
  step.catch((error) => {
    throw error.name === "AbortError" ? error : new Error(NO_ANSWER);
  });

/** Paths are relative, so the page also works behind a proxy that adds a prefix. */
async function call(path, { key = storedKey(), ...options } = {}) {
  const response = await online(fetch(path, { ...options, headers: { ...options.headers, ...credentials(key) }, cache: "no-store" }));
  if (response.ok) return response;
  // A late refusal of an earlier key says nothing about this one.
  if (response.status === 401 && key === storedKey()) askForKey(key ? "The server no longer takes that key." : "");
  throw new Refusal(response.status, await online(response.text()));
}

/** A JavaScript number holds 15 digits for sure, so longer integers are read as strings. */
function parseExactly(json) {
  if (!/[[,:]\s*-?\d{16}/.test(json)) return JSON.parse(json);
  const stringOrNumber = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
  return JSON.parse(json.replace(stringOrNumber, (token) => (/^-?\d{16,}$/.test(token) ? `"${token}"` : token)));
}

const getText = async (path, signal = AbortSignal.timeout(PATIENCE_MS)) => online((await call(path, { signal })).text());
const getJson = async (path, signal) => parseExactly(await getText(path, signal));

const isLocked = () => !$("key-form").hidden;

function askForKey(reason) {
  if (isLocked()) return;
  sessionStorage.removeItem("key");
  $("key-problem").textContent = reason;
  $("key-form").hidden = false;
  showView();
  $("key").focus();
}

/** A key is tried by itself, and kept only if the server takes it. */
async function enterKey(key) {
  $("key-problem").textContent = "";
  try {
    await call("v2", { key, signal: AbortSignal.timeout(PATIENCE_MS) });
  } catch (error) {
    $("key-problem").textContent = error.status === 401 ? "That key is wrong." : error.message;
    return $("key").select();
  }
  sessionStorage.setItem("key", key);
  for (const node of document.querySelectorAll(".denied")) report(node, null);
  $("key-form").reset();
  $("key-form").hidden = true;
  showView();
  await refresh();
}

$("change-key").addEventListener("click", () => askForKey(""));
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  enterKey($("key").value.trim());
});
