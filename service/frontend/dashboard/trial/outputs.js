// Showing answers: a tensor's first and largest values, and lists that are ranked by a score.

const SHOWN_VALUES = 16;
const LARGEST_VALUES = 5;
/** A matrix with more rows is ranked as a whole. */
const RANKED_ROWS = 4;

/** Five digits, and all before the point. Floats that are not finite, and long integers, have come as strings. */
const figure = (value) => String(typeof value !== "number" ? value : Math.abs(value) < 1e5 ? Number(value.toPrecision(5)) : Math.round(value));

/** Each item is [mark, text, score]. Bars are empty at `low`, and full at `high`. */
function ranking(caption, items, [low, high] = [0, 1]) {
  const line = ([mark, text, score]) => {
    const share = Math.min(Math.max((Number(score) - low) / (high - low), 0), 1) || 0;
    const bar = element("div", { class: "bar" }, element("i", { class: "main", style: `width: ${100 * share}%` }));
    return element("li", {}, element("code", { class: "soft" }, mark), element("span", {}, text), bar, element("code", {}, figure(score)));
  };
  return element("div", { class: "ranked" }, element("h3", {}, caption), element("ol", {}, ...items.map(line)));
}

/** The positions of the largest values from `start` to `end`, largest first. NaN is never among them. */
function largest(data, start, end, whole) {
  const best = [];
  for (let at = start; at < end; at++) {
    const value = typeof data[at] !== "string" ? data[at] : whole ? BigInt(data[at]) : Number(data[at]);
    if (Number.isNaN(value) || (best.length === LARGEST_VALUES && value <= best.at(-1).value)) continue;
    best.splice(best.findLastIndex((other) => other.value >= value) + 1, 0, { at, value });
    best.splice(LARGEST_VALUES);
  }
  return best.map(({ at }) => at);
}

function finiteRange(data) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of data) {
    if (!Number.isFinite(Number(value))) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}

const firstValues = (data, write = figure) =>
  element("code", { class: "values" }, data.slice(0, SHOWN_VALUES).map(write).join(", ") + (data.length > SHOWN_VALUES ? ",\u00a0…" : ""));

/** `labels` name the positions along the last axis, if there are as many. */
function outputView({ name, datatype, shape, data }, labels) {
  const columns = shape.at(-1) ?? 1;
  if (labels?.length !== columns) labels = null;
  const indexOf = (at) => `[${shape.map((length, axis) => Math.floor(at / product(shape.slice(axis + 1))) % length).join(", ")}]`;
  const item = (at) => [indexOf(at), String(labels?.[at % columns] ?? ""), data[at]];
  const rank = (caption, start, end) =>
    ranking(caption, largest(data, start, end, datatype.includes("INT")).map(item), finiteRange(data));
  const rankings = () => {
    const plainToSee = !labels && columns <= LARGEST_VALUES && data.length <= SHOWN_VALUES;
    if (["BYTES", "BOOL"].includes(datatype) || plainToSee || !data.length) return [];
    if (shape.length !== 2 || shape[0] === 1 || shape[0] > RANKED_ROWS || columns === 1) return [rank("Largest values", 0, data.length)];
    return Array.from({ length: shape[0] }, (_, line) => rank(`Largest values in row ${line}`, line * columns, (line + 1) * columns));
  };
  const nans = datatype === "BYTES" ? 0 : data.reduce((count, value) => count + (value === "NaN"), 0);
  const about = soft(` ${datatype} [${shape.join(", ")}]${nans ? `, of which ${nans.toLocaleString("en")} NaN` : ""}`);
  const values = firstValues(data, datatype === "BYTES" ? (text) => JSON.stringify(text) : figure);
  return element("div", { class: "output" }, element("p", {}, element("b", {}, name), about), values, ...rankings());
}
