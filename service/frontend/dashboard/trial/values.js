// Reading a tensor's values as people paste them. They stay text, so that no integer is rounded on its way.

const VALUE_TOKEN = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[[\]]|[^\s,;[\]]+/g;
/** A string without quotes runs to the next comma. */
const STRING_TOKEN = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[[\]]|[^\s,[\]][^,[\]\n]*/g;
const VALUE_WORDS = new Map([
  ["true", "true"], ["false", "false"], ["nan", '"NaN"'],
  ["inf", '"Infinity"'], ["infinity", '"Infinity"'], ["-inf", '"-Infinity"'], ["-infinity", '"-Infinity"'],
]);

/** Each value as a JSON literal, and the shape that brackets give them, or null if they give none. */
function readValues(text, datatype) {
  const printed = text.match(/^\s*(?:[\w.]*\.)?(?:array|tensor)\((\[.*\])[^\]]*\)\s*$/s); // As NumPy and PyTorch print them.
  const [values, sizes, open] = [[], [], []];
  const list = printed?.[1] ?? text;
  for (const [token] of datatype === "BYTES" ? list.matchAll(STRING_TOKEN) : asList(list).matchAll(VALUE_TOKEN)) {
    if (token === "]") {
      const count = open.pop();
      if (count == null) throw new Error("a ] has no [ before it");
      if ((sizes[open.length] ??= count) !== count) throw new Error("its rows differ in length; pad the short ones");
      continue;
    }
    if (open.length) open[open.length - 1]++;
    if (token === "[") open.push(0);
    else values.push(literal(token.trim(), datatype));
  }
  if (open.length) throw new Error("a [ is not closed");
  return { values, nested: sizes.length && product(sizes) === values.length ? sizes : null };
}

/** Numbers from a spreadsheet or a CSV file have a row on each line. Throws if they could be read into the wrong places. */
function asList(text) {
  if (/[,;] *[,;]|[\d.]\t\t/.test(text)) throw new Error("one is missing between two separators; write a number or NaN there");
  if (/\d,\d/.test(text) && /\d[ \t;]+[-−\d]/.test(text)) {
    throw new Error("a comma seems to stand inside a number; write 0.5 for 0,5 and 1000 for 1,000, or separate all values alike");
  }
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  const isTable = lines.length > 1 && !text.includes("[") && !lines.some((line) => line.endsWith(",")) && /[\s,;]/.test(lines[0]);
  return isTable ? `[[${lines.join("], [")}]]` : text;
}

function literal(token, datatype) {
  const quoted = /^(["']).*\1$/s.test(token);
  if (datatype === "BYTES") {
    if (!quoted) return JSON.stringify(token);
    const escaped = token.slice(1, -1).replace(/\\.|"/gs, (found) => ({ '"': '\\"', "\\'": "'" })[found] ?? found);
    try {
      return JSON.stringify(JSON.parse(`"${escaped}"`));
    } catch {
      throw new Error(`${token.slice(0, 40)} has an escape that JSON lacks; write a backslash as \\\\`);
    }
  }
  const text = (quoted ? token.slice(1, -1) : token).replace("−", "-").toLowerCase();
  const [, sign, whole, fraction, exponent = ""] = text.match(/^([+-]?)(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/) ?? [];
  if (whole || fraction) return `${sign === "-" ? "-" : ""}${whole.replace(/^0+/, "") || "0"}${fraction ? `.${fraction}` : ""}${exponent}`;
  if (VALUE_WORDS.has(text)) return VALUE_WORDS.get(text);
  if (text === "..." || text === "…") throw new Error("some were left out as '...'; print them all, with .tolist()");
  throw new Error(`'${token.slice(0, 40)}' is not a number; write numbers with commas or spaces between them`);
}

const product = (sizes) => sizes.reduce((all, one) => all * one, 1);

/** Whether values with the sizes `nested` fill `shape` with no row cut apart. Rows may be joined, and the whole repeated. */
function keepsRows(nested, shape) {
  const blocks = (sizes) => sizes.map((_, axis) => product(sizes.slice(axis)));
  return blocks(shape).every((block) => block === 1 || block % product(nested) === 0 || blocks(nested).includes(block));
}
