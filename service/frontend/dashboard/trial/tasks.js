// Try it for models that take texts or pictures. `info` is what `/info` says of the version.

/** Lists in an answer are cut here. The file has the rest. */
const SHOWN_LINES = 50;
const SHOWN_LABELS = 5;

const takesPictures = (info) => info.max_input_length == null;

function taskTrial(version, info) {
  const trials = { embed: embedTrial, rerank: rerankTrial, classify: takesPictures(info) ? pictureTrial : classifyTrial, generate: generationTrial };
  return trials[version.task](`${version.name}:${version.version}`, info);
}

const cutRemark = (info, what) => remark(`${what} is cut at ${counted(info.max_input_length, "token")}.`);
const firstOf = (shown, all) => (all.length > shown ? `, the first ${shown} of ${all.length.toLocaleString("en")}` : "");

function linesOf(box, noun) {
  const lines = box.value.split("\n").filter((line) => line.trim());
  if (!lines.length) throw new Error(`Write at least one ${noun}.`);
  return lines;
}

function embedTrial(model, info) {
  const texts = textBox(4, "A cat sleeps on the sofa.\nThe kitten is having a nap.\nInterest rates rose again.");
  return {
    fields: [field("Sentences, one on each line", texts), cutRemark(info, "A sentence")],
    request() {
      const input = linesOf(texts, "sentence");
      return { path: "v1/embeddings", body: JSON.stringify({ model, input }), input };
    },
    show({ data, usage }, { input }) {
      const vectors = data.slice(0, SHOWN_LINES).map(({ embedding }) => embedding);
      const cosine = (vector) => vector.reduce((sum, value, index) => sum + value * vectors[0][index], 0); // Each has length 1.
      const similarities = vectors.map((vector, index) => [index, input[index], cosine(vector)]);
      return [
        remark(`${counted(data.length, "vector")} of ${counted(vectors[0].length, "number")}, from ${counted(usage.total_tokens, "token")}.`),
        data.length > 1 && ranking(`Cosine similarity to the first sentence${firstOf(SHOWN_LINES, data)}`, similarities),
        element("div", { class: "ranked" }, element("h3", {}, "The first sentence's vector"), firstValues(vectors[0])),
      ];
    },
  };
}

function rerankTrial(model, info) {
  const query = element("input", { value: "What is the capital of Peru?", dir: "auto", required: "" });
  const passages = textBox(4, "Peru lies on the Pacific coast.\nLima is the capital of Peru.\nA cat sleeps on the sofa.");
  return {
    fields: [field("Query", query), field("Passages, one on each line", passages), cutRemark(info, "A query with one passage")],
    request() {
      const documents = linesOf(passages, "passage");
      return { path: "v1/rerank", body: JSON.stringify({ model, query: query.value, documents }), documents };
    },
    show({ results }, { documents }) {
      const items = results.slice(0, SHOWN_LINES).map(({ index, relevance_score }) => [index, documents[index], relevance_score]);
      return [ranking(`Passages, best first${firstOf(SHOWN_LINES, results)}`, items)];
    },
  };
}

function showLabels(scores, info) {
  const { label2id } = info.model_type.classifier;
  // Two classes can have one label, which then does not tell its index.
  const shared = (label) => scores.filter((other) => other.label === label).length > 1;
  const items = scores.slice(0, SHOWN_LABELS).map(({ label, score }) => [shared(label) ? "" : label2id[label], label, score]);
  return [ranking(`Labels, best first${firstOf(SHOWN_LABELS, scores)}`, items)];
}

function classifyTrial(model, info) {
  const [text, second] = [textBox(3, "What a lovely day!", { required: "" }), textBox(1, "")];
  return {
    fields: [field("Text", text), field("Second text, if the model takes pairs", second), cutRemark(info, "The input")],
    request: () => ({ path: "predict", body: JSON.stringify({ model, inputs: second.value.trim() ? [text.value, second.value] : text.value }) }),
    show: (scores) => showLabels(scores, info),
  };
}

/** A picture is sent as soon as it is dropped or chosen. */
function pictureTrial(model, info) {
  const path = `predict?model=${model}`;
  const preview = element("img", { alt: "", hidden: "", load: () => (preview.hidden = false), error: () => (preview.hidden = true) });
  const caption = soft("A JPEG, PNG or WebP");
  let picture = null;
  const change = () => {
    if (!input.files.length) return;
    picture = input.files[0];
    caption.textContent = `${picture.name}, ${size(picture.size)}${input.files.length > 1 ? ". Only the first of the files is sent." : ""}`;
    URL.revokeObjectURL(preview.src);
    preview.src = URL.createObjectURL(picture);
    input.form.requestSubmit();
  };
  const input = element("input", { id: "picture", type: "file", accept: "image/jpeg,image/png,image/webp", change });
  const invitation = element("span", {}, element("b", {}, "Drop a picture here"), ", or ", element("u", {}, "choose one"), ".");
  return {
    fields: [element("label", { class: "drop" }, input, preview, invitation, caption)],
    request() {
      if (!picture?.size) throw new Error(picture ? `${picture.name} is empty. Drop a JPEG, PNG or WebP.` : "Drop or choose a picture first.");
      // Whatever the file is, the server is to refuse it as a picture, and not as JSON.
      return { path, body: picture, headers: { "Content-Type": "image/*" } };
    },
    command: () => curl(path, `--data-binary ${shellQuoted(`@${picture?.name ?? "photo.jpg"}`)}`),
    show: (scores) => showLabels(scores, info),
  };
}
