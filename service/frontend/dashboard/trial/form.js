// What every kind of Try it shares: sending, stopping, the answer's card, and the same request as a shell command.

/** An answer that is larger is only offered as a file. */
const LARGEST_SHOWN_BYTES = 128 << 20;
/** A longer body goes to curl's standard input, since a command's arguments have a limit. */
const LONGEST_ARGUMENT = 20000;

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curl(path, flags) {
  const key = storedKey() ? ' -H "Authorization: Bearer $FUSELINE_API_KEY"' : "";
  return `curl ${shellQuoted(new URL(path, location.href).href)}${key} ${flags}`;
}

const curlJson = (path, json) => curl(path, json.length > LONGEST_ARGUMENT ? `-d @- <<'JSON'\n${json}\nJSON` : `-d ${shellQuoted(json)}`);

const textBox = (rows, value, attributes = {}) => Object.assign(element("textarea", { rows, dir: "auto", ...attributes }), { value });

/** With Shift, Enter still makes a new line. */
function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.querySelector(".primary").click();
}

/**
 * A trial has:
 * - `fields`, the form's elements, and any further buttons as `actions`;
 * - `request()`, which gives the `path` and `body` that they ask for, or throws what is wrong with them;
 * - `show(answer, request)`, which gives the elements for the answer's JSON, or else `stream(response, request)`;
 * - `command()`, if the shell command is not simply that request.
 */
function trialForm(trial, fileName, viewSignal) {
  const answer = element("section", { id: "answer", class: "card", "aria-live": "polite", hidden: "" });
  const [shown, warning] = [element("pre", { id: "curl", tabindex: 0 }), problem(null)];
  let sending = new AbortController();
  viewSignal.addEventListener("abort", () => sending.abort());
  const send = element("button", { class: "primary" }, "Send");
  const stop = button("Stop", () => sending.abort(), { hidden: "" });
  const copy = button("Copy as curl", async () => (await copyText(shown)) && (copy.textContent = "Copied"));

  const showCommand = () => {
    try {
      const request = trial.command ? null : trial.request();
      shown.textContent = request ? curlJson(request.path, request.body) : trial.command();
      report(warning, null);
    } catch (error) {
      shown.textContent = "";
      report(warning, error);
    }
    [copy.textContent, copy.disabled] = ["Copy as curl", !shown.textContent];
  };

  const submit = async (event) => {
    event.preventDefault();
    sending.abort();
    const { signal } = (sending = new AbortController());
    answer.hidden = true;
    [send.disabled, stop.hidden] = [false, true];
    showCommand();
    if (copy.disabled) return;
    [send.disabled, stop.hidden] = [true, false];
    const content = await runTrial(trial, fileName, signal).catch((error) => (signal.aborted ? [remark("Stopped.")] : [problem(error)]));
    if (signal !== sending.signal) return;
    answer.replaceChildren(element("h2", {}, "Answer"), ...content.filter(Boolean));
    answer.hidden = send.disabled = false;
    stop.hidden = true;
    showCommand();
    answer.scrollIntoView({ block: "nearest" });
  };

  showCommand();
  const form = element("form", { class: "card", submit, input: showCommand, autocomplete: "off" }, ...trial.fields, warning, row(send, stop, ...(trial.actions ?? [])));
  return [form, answer, element("section", { class: "card" }, element("div", { class: "row heading" }, element("h2", {}, "From a shell"), copy), shown)];
}

async function runTrial(trial, fileName, signal) {
  const request = trial.request();
  const response = await call(request.path, { method: "POST", body: request.body, headers: request.headers, signal });
  if (trial.stream) return trial.stream(response, request);
  const whole = await online(response.blob());
  const timing = [...(response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const save = element("a", { href: objectUrl(whole, signal), download: fileName }, `Save the whole answer (${size(whole.size)})`);
  return [
    ...(whole.size > LARGEST_SHOWN_BYTES ? [remark("It is too large to show here.")] : trial.show(parseExactly(await whole.text()), request)),
    row(save),
    remark(element("small", {}, timing.map(([, step, ms]) => `${step} ${duration(ms / 1e3)}`.replaceAll(" ", "\u00a0")).join(" · "))),
  ];
}

async function copyText(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}
