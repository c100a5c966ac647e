// The live figures: rates and quantiles from the difference between two readings of /metrics, and device memory.

const POINTS = 60;
const WINDOW = 5;
const LONGEST_GAP_SECONDS = 10;
const readings = [];
const history = [];

function record(text) {
  const samples = new Map();
  const wanted = /^fuseline_(requests_total|request_duration_seconds_bucket)\{(.*)\} (\S+)$/gm;
  for (const [, name, labels, value] of text.matchAll(wanted)) {
    const pairs = [...labels.matchAll(/(\w+)="([^"]*)"/g)].map(([, label, text]) => [label, text]);
    samples.set(name + labels, { ...Object.fromEntries(pairs), value: Number(value) });
  }
  const time = performance.now() / 1e3;
  if (time - readings.at(-1)?.time > LONGEST_GAP_SECONDS) {
    // After an outage, or in a tab that was hidden, rates start anew and the charts have a gap.
    readings.length = 0;
    history.push({});
  }
  readings.push({ time, samples });
  if (readings.length > WINDOW + 1) readings.shift();
  history.push(traffic());
  history.splice(0, history.length - POINTS);
}

/** The last few seconds, for one version or for the whole server. One reading alone says nothing of them. */
function traffic(model, version) {
  if (readings.length < 2) return {};
  const [first, last] = [readings[0], readings.at(-1)];
  const buckets = new Map();
  let requests = 0;
  let failures = 0;
  for (const [key, sample] of last.samples) {
    if (model && (sample.model !== model || sample.version !== version)) continue;
    const rise = Math.max(0, sample.value - (first.samples.get(key)?.value ?? 0));
    if (sample.le) {
      const bound = Number(sample.le.replace("+Inf", "Infinity"));
      buckets.set(bound, (buckets.get(bound) ?? 0) + rise);
    } else {
      requests += rise;
      failures += sample.outcome === "ok" ? 0 : rise;
    }
  }
  const seconds = last.time - first.time;
  return { rate: requests / seconds, failing: failures / seconds, p50: quantile(buckets, 0.5), p99: quantile(buckets, 0.99) };
}

function quantile(buckets, share) {
  const rank = share * buckets.get(Infinity);
  if (!rank) return null;
  let [low, below] = [0, 0];
  for (const [bound, count] of buckets) {
    if (count >= rank) return bound === Infinity ? low : low + ((bound - low) * (rank - below)) / (count - below);
    [low, below] = [bound, count];
  }
}

/** `lines` maps a field of the history to a colour class. A null leaves a gap. */
function drawChart(svg, lines) {
  const top = Math.max(1e-9, ...history.flatMap((point) => Object.keys(lines).map((field) => point[field] ?? 0)));
  const paths = Object.entries(lines).map(([field, colour]) => {
    const steps = history.map((point, index) => {
      if (point[field] == null) return "";
      const at = `${POINTS - history.length + index} ${1 - point[field] / top}`;
      return history[index - 1]?.[field] == null ? `M${at}h0` : `L${at}`;
    });
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("d", steps.join(""));
    path.setAttribute("class", colour);
    return path;
  });
  svg.setAttribute("viewBox", `0 0 ${POINTS - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.replaceChildren(...paths);
}

function showLive(workers) {
  const unit = (text, colour) => element("span", { class: colour && `key ${colour}` }, text);
  const now = history.at(-1);
  const failing = now.failing ? [unit(`${rounded(now.failing)} failing`, "failed")] : [];
  $("rate").replaceChildren(rounded(now.rate), unit("per second"), ...failing);
  drawChart($("rate-chart"), { rate: "main", ...(history.some((point) => point.failing) && { failing: "failed" }) });
  const tail = now.p99 == null ? [] : [unit(`p99 ${duration(now.p99)}`, "tail")];
  $("latency").replaceChildren(duration(now.p50), unit(now.rate === 0 ? "no traffic" : "median"), ...tail);
  drawChart($("latency-chart"), { p99: "tail", p50: "main" });

  const total = (field) => workers.reduce((sum, worker) => sum + worker[field], 0);
  const [used, budget] = [total("allocated_bytes"), total("budget_bytes")];
  const [weights, workspace, state] = ["persistent_bytes", "workspace_bytes", "state_bytes"].map(total);
  const classes = [
    ["persistent", "weights", weights],
    ["workspace", "workspace", workspace],
    ["slots", "state", state],
    ["prepare", "loading", used - weights - workspace - state],
  ].filter(([, , bytes]) => bytes > 0);
  const parts = classes.map(([colour, , bytes]) => element("i", { class: colour, style: `width: ${(100 * bytes) / budget}%` }));
  $("memory").replaceChildren(size(used), unit(`of ${size(budget)}`));
  $("memory-classes").replaceChildren(
    element("div", { class: "bar" }, ...parts),
    element("div", { class: "legend" }, ...classes.map(([colour, label, bytes]) => unit(`${label} ${size(bytes)}`, colour))),
  );
}
