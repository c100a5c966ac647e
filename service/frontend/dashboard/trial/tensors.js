// Try it for tensors: a shape and values for each input. Shapes follow the values, and each other.

/** Up to this many values are written out in the shell command. */
const LONGEST_INLINE = 200;
const MOST_VALUES = 1 << 24;

class TensorInput {
  /** `dims` has a number, a symbol or a formula for each axis. `sizes` has each symbol's size, for all of the inputs. */
  constructor({ name, datatype }, dims, sizes) {
    const integer = /type_ids|segment/.test(name) ? "0" : "1";
    const example = { BOOL: "true", BYTES: '"a"' }[datatype] ?? (datatype.includes("INT") ? integer : "0.5, -0.25, 1");
    Object.assign(this, { name, datatype, dims, sizes, filling: element("small", { class: "soft" }), shapedByHand: false });
    this.shapeField = element("input", { "aria-label": `Shape of ${name}` });
    // It keeps the lines of what is pasted. Wrapping them would stall the page on a picture's worth of numbers.
    this.valuesField = textBox(1, example, { "aria-label": `Values of ${name}`, wrap: "off", spellcheck: "false", autocapitalize: "off", keydown: sendOnEnter });
    const takes = element("small", { class: "soft" }, `${datatype} [${dims.join(", ")}]`);
    this.node = element(
      "div",
      { class: "tensor" },
      element("div", {}, element("code", {}, name), takes),
      field("shape", this.shapeField),
      element("div", {}, field("values", this.valuesField), this.filling),
    );
  }

  get shape() {
    const sizes = this.shapeField.value.split(/[\s,x×*()[\]]+/).filter(Boolean);
    if (!sizes.every((one) => /^\d+$/.test(one))) throw new Error(`Shape of ${this.name}: write whole sizes, as in 1, 8`);
    return sizes.map(Number);
  }

  get values() {
    try {
      return readValues(this.valuesField.value, this.datatype);
    } catch (error) {
      throw new Error(`Values of ${this.name}: ${error.message}`);
    }
  }

  /** Take the sizes that the symbols have now. */
  follow() {
    const sizeOf = (dim) => this.sizes.get(dim) ?? dim.split(" + ").reduce((sum, term) => sum + (this.sizes.get(term) ?? (Number(term) || 1)), 0);
    this.shapeField.value = this.dims.map((dim) => (typeof dim === "number" ? dim : sizeOf(dim))).join(", ");
  }

  /** Give the symbols this input's sizes. */
  lead() {
    const { shape } = this;
    if (shape.length === this.dims.length) this.dims.forEach((dim, axis) => this.sizes.has(dim) && this.sizes.set(dim, shape[axis]));
  }

  /** Resize the last axis that can make the shape hold just these values. One value, or few in a typed shape, fill it. */
  fit() {
    const [{ values, nested }, shape] = [this.values, this.shape];
    const isVariable = (dim) => typeof dim !== "number";
    const fitsModel = (sizes) => sizes.length === this.dims.length && this.dims.every((dim, axis) => isVariable(dim) || dim === sizes[axis]);
    const whole = nested?.length > 1 && nested.length === this.dims.length - 1 ? [1, ...nested] : nested; // One item of a batch.
    if (whole && fitsModel(whole)) return (this.shapeField.value = whole.join(", "));
    if (values.length < 2 || values.length === product(shape) || (this.shapedByHand && values.length < product(shape))) return;
    if (this.dims.slice(1).filter(isVariable).length > 1) return; // A count does not tell a picture's height from its width.
    const resized = (from, axis) => from.with(axis, values.length / product(from.with(axis, 1)));
    const oneRow = isVariable(this.dims[0]) && shape.length ? shape.with(0, 1) : shape;
    const candidates = (this.shapedByHand ? [shape, oneRow] : [oneRow]).flatMap((from) => from.map((_, axis) => resized(from, axis)).reverse());
    const fitting = candidates.find((sizes) => sizes.every(Number.isInteger) && fitsModel(sizes));
    if (fitting) this.shapeField.value = fitting.join(", ");
  }

  /** The values once, and the count that they must fill. */
  read() {
    this.filling.textContent = "";
    const [{ values, nested }, shape] = [this.values, this.shape];
    const count = product(shape);
    if (count && !values.length) throw new Error(`Values of ${this.name}: give at least one`);
    if (values.length > Math.max(count, 1) && count) {
      throw new Error(`${this.name} has ${counted(values.length, "value")}, but its shape holds ${count}. Change one of them.`);
    }
    if (nested?.length > 1 && !keepsRows(nested, shape)) {
      throw new Error(`The values of ${this.name} are laid out as [${nested.join(", ")}], but its shape is [${shape.join(", ")}]. Rearrange them, or give them as one flat list.`);
    }
    const filling = !count ? ", not sent: the shape is empty" : values.length < count ? `, repeated to fill ${count.toLocaleString("en")}` : "";
    this.filling.textContent = counted(values.length, "value") + filling;
    return { name: this.name, datatype: this.datatype, shape, values, count };
  }
}

function tensorJson({ name, datatype, shape }, data) {
  return `\n  {"name": ${JSON.stringify(name)}, "datatype": "${datatype}", "shape": [${shape.join(", ")}], "data": [${data}]}`;
}

function inferBody(tensors) {
  const filled = ({ values, count }) =>
    count ? `${values.join(",")},`.repeat(Math.floor((count - 1) / values.length)) + values.slice(0, ((count - 1) % values.length) + 1).join(",") : "";
  return `{"inputs": [${tensors.map((tensor) => tensorJson(tensor, filled(tensor)))}]}`;
}

/** Values that fill a large tensor are repeated by the command, which would be unreadable with all of them. */
function inferCommand(path, tensors) {
  if (tensors.every(({ count, values }) => count <= Math.max(LONGEST_INLINE, values.length))) return curlJson(path, inferBody(tensors));
  const expand = [
    "import itertools, json, math, sys",
    "inputs = json.load(sys.stdin)",
    'for x in inputs: x["data"] = list(itertools.islice(itertools.cycle(x["data"]), math.prod(x["shape"])))',
    'print(json.dumps({"inputs": inputs}))',
  ];
  const short = tensors.map((tensor) => tensorJson(tensor, tensor.values));
  return `python3 -c ${shellQuoted(expand.join("\n"))} <<'JSON' | ${curl(path, "-d @-")}\n[${short}]\nJSON`;
}

/** `plan` has the names of the dimensions, and sizes that work. `info` is the task's, if the version has one. */
function tensorTrial(version, plan, info) {
  const path = `v2/${versionPath(version.name, version.version)}/infer`;
  const sizes = new Map(Object.entries({ ...plan.bounds, ...plan.example, ...plan.hot[0]?.dims }));
  const inputs = version.inputs.map((input) => new TensorInput(input, plan.inputs.find(({ name }) => name === input.name).shape, sizes));
  for (const input of inputs) {
    input.follow();
    // A small input must not begin with more values than it holds.
    input.valuesField.value = input.values.values.slice(0, Math.max(product(input.shape), 1)).join(", ");
    input.node.addEventListener("input", ({ target }) => {
      try {
        if (target === input.shapeField) input.shapedByHand = true;
        else input.fit();
        input.lead();
      } catch {
        return; // The form says what is wrong when it reads the inputs.
      }
      for (const other of inputs) if (other !== input && !other.shapedByHand) other.follow();
    });
  }
  const read = () => {
    const tensors = inputs.map((input) => input.read());
    if (tensors.reduce((sum, { count }) => sum + count, 0) <= MOST_VALUES) return tensors;
    throw new Error(`This page sends at most ${counted(MOST_VALUES, "value")}. Use smaller shapes, or a client that sends binary tensors.`);
  };
  const classes = info?.model_type.classifier && Object.values(info.model_type.classifier.id2label);
  const labelsOf = ({ name }) => version.outputs.find((output) => output.name === name)?.labels ?? classes;
  return {
    fields: inputs.map((input) => input.node),
    request: () => ({ path, body: inferBody(read()) }),
    command: () => inferCommand(path, read()),
    show: ({ outputs }) => outputs.map((output) => outputView(output, labelsOf(output))),
  };
}
