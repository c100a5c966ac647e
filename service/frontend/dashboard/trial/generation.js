// Try it for decoders: a chat, or a prompt to continue if the model has no chat template. The text shows as it comes.

const FIRST_MOST_TOKENS = 256;

/** The content of each server-sent event, up to `[DONE]`. */
async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await online(reader.read());
    if (done) throw new Error("The answer was cut off. Send it again.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const content = JSON.parse(data);
      if (content.error) throw new Refusal(500, data);
      yield content;
    }
  }
}

function generationTrial(model, info) {
  const { chat, temperature: usualTemperature } = info.model_type.generator;
  const messages = [];
  let lastSent = null;
  const log = element("div", { id: "conversation" });
  const draft = textBox(2, chat ? "What is the capital of Peru?" : "Once upon a time", { required: "", keydown: chat ? sendOnEnter : null });
  const most = element("input", { type: "number", min: 1, value: FIRST_MOST_TOKENS, required: "" });
  const temperature = element("input", { type: "number", min: 0, max: 2, step: "any", placeholder: figure(usualTemperature) });
  const system = element("input", { placeholder: "none", dir: "auto" });
  const forget = () => {
    [messages.length, lastSent, restart.hidden] = [0, null, true];
    log.replaceChildren();
    $("answer").hidden = true;
    draft.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const restart = button("New chat", forget, { id: "new-chat", hidden: "" });
  const settings = element("div", { class: "fields" }, field("Most tokens", most), field("Temperature", temperature), chat ? field("System message", system) : null);

  const request = () => {
    const text = draft.value;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    const content = chat ? { messages: [...opening, ...messages, { role: "user", content: text }] } : { prompt: text };
    const sampling = { max_tokens: Number(most.value), temperature: temperature.value ? Number(temperature.value) : undefined };
    const body = JSON.stringify({ model, ...content, ...sampling, stream: true, stream_options: { include_usage: true } });
    return { path: chat ? "v1/chat/completions" : "v1/completions", body, text, started: performance.now() };
  };

  /** The request has been taken, so its turn joins the conversation, with as much of the reply as comes. */
  const stream = async (response, sent) => {
    const { text, started } = (lastSent = sent);
    const [reply, shown] = [{ role: "assistant", content: "" }, element("span", { class: "reply" })];
    const bubble = (style, ...content) => element("p", { class: style, dir: "auto" }, ...content);
    if (chat) {
      messages.push({ role: "user", content: text }, reply);
      log.append(bubble("user", text), bubble("assistant", shown));
      if (draft.value === text) draft.value = "";
      restart.hidden = false;
    } else {
      log.replaceChildren(bubble("assistant", soft(text), shown));
    }
    const firstAt = performance.now();
    let [usage, finish] = [null, null];
    for await (const event of serverEvents(response)) {
      const [choice] = event.choices;
      shown.textContent = reply.content += choice?.delta?.content ?? choice?.text ?? "";
      log.scrollTop = log.scrollHeight;
      [usage, finish] = [event.usage ?? usage, choice?.finish_reason ?? finish];
    }
    const counts = `${counted(usage.completion_tokens, "token")} after a prompt of ${usage.prompt_tokens.toLocaleString("en")}`;
    const times = `The first took ${duration((firstAt - started) / 1e3)}, and all took ${duration((performance.now() - started) / 1e3)}.`;
    const limit = usage.total_tokens >= info.max_input_length ? "the end of the model's context" : "the limit that Most tokens sets";
    return [remark(`${counts}. ${times}${finish === "length" ? ` It ended at ${limit}.` : ""}`)];
  };

  /** Once a message has gone, the command repeats it, until the next is written. */
  const command = () => {
    const { path, body } = (!draft.value && lastSent) || request();
    return curlJson(path, body);
  };

  return { fields: [log, field(chat ? "Message" : "Prompt", draft), settings], actions: [restart], request, stream, command };
}
