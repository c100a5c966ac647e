// Elements and wording. Text from the server or the user only ever becomes text nodes, never markup.

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** An attribute whose value is a function is an event's listener. Attributes and children that are null are left out. */
function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null));
  return node;
}

const soft = (...children) => element("span", { class: "soft" }, ...children);
const remark = (...children) => element("p", { class: "soft remark" }, ...children);
const row = (...children) => element("div", { class: "row" }, ...children);
const button = (label, click, attributes = {}) => element("button", { type: "button", click, ...attributes }, label);
const field = (label, control) => element("label", { class: "field" }, element("span", {}, label), control);

/** Show an error in a node, or with null clear it. One that the key caused goes when the key is changed. */
function report(node, error) {
  node.textContent = error?.message ?? "";
  node.classList.toggle("denied", [401, 403].includes(error?.status));
  return node;
}

const problem = (error) => report(element("p", { class: "problem", role: "alert" }), error);

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rounded = (value) => value?.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : value < 100 ? 1 : 0 }) ?? "–";
const duration = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${rounded(seconds * 1e3)} ms` : `${rounded(seconds)} s`);

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** An address for a blob, which holds until the signal aborts. */
function objectUrl(blob, signal) {
  const url = URL.createObjectURL(blob);
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return url;
}
