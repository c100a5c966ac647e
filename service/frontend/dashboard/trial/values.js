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
  for (const [token] of (printed?.[1] ?? text).matchAll(datatype === "BYTES" ? STRING_TOKEN : VALUE_TOKEN)) {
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
