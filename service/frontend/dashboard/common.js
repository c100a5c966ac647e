// Elements, wording and calls to the server. Text from the server only ever becomes text nodes, never markup.

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null));
  return node;
}

const cell = (...children) => element("td", {}, ...children);
const numberCell = (text) => element("td", { class: "number" }, text);
const stateLabel = (state) => element("span", { class: `state ${state}` }, state);

/** Replace only the cells that differ, so that a refresh does not take away a focus, a selection or a click. */
function showRows(body, rows) {
  if (body.children.length !== rows.length) return body.replaceChildren(...rows);
  rows.forEach((row, index) => {
    const old = [...body.children[index].children];
    [...row.children].forEach((fresh, column) => fresh.isEqualNode(old[column]) || old[column].replaceWith(fresh));
  });
}

const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : value < 100 ? 1 : 0 });
const duration = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${rounded(seconds * 1e3)} ms` : `${rounded(seconds)} s`);

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const versionPath = (name, version) => `models/${encodeURIComponent(name)}/versions/${encodeURIComponent(version)}`;

class Refusal extends Error {
  constructor(status, body) {
    let message = `the server answered ${status}`;
    try {
      message = JSON.parse(body).error ?? message;
    } catch {
      // A proxy's error page is not JSON.
    }
    super(message);
    this.status = status;
  }
}

function credentials() {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, so the key goes as UTF-8.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

/** Paths are relative, so the page also works behind a proxy that adds a prefix. */
async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: credentials(), cache: "no-store" });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

const getJson = async (path) => (await call(path)).json();

