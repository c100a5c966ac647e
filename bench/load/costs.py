"""Where a server's time goes under load: each request's steps and CPU time, and profiles of its processes."""

import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.server import Server
from service.telemetry.series import STEPS

_MODULES = {"frontends": "service.frontend.main", "worker": "gpu_runtime.worker.main"}
_COUNTS = {
    "nv_inference_request_success": "requests",
    "fuseline_repeats_total": "repeats",
    "nv_inference_count": "rows",
    "nv_inference_exec_count": "batches",
}
_SHOWN = 16


def processes(server: Server) -> dict[str, list[psutil.Process]]:
    family = psutil.Process(server.process.pid).children()
    return {role: [child for child in family if module in child.cmdline()] for role, module in _MODULES.items()}


def cpu_seconds(server: Server) -> Counter[str]:
    return Counter({role: sum(sum(p.cpu_times()[:2]) for p in group) for role, group in processes(server).items()})


def counts(server: Server, model: str) -> Counter[str]:
    """The server's own account of a model's requests so far, with the microseconds of each step."""
    found: Counter[str] = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if labels.get("model") == model and (name in _COUNTS or "step" in labels):
                found[_COUNTS.get(name) or labels["step"]] += round(1e6 * value if "step" in labels else value)
    return found


def describe(counts: Counter[str]) -> str:
    steps = ", ".join(f"{step} {counts[step] / max(1, counts['requests']):.0f}" for step in (*STEPS, "send"))
    rows, repeats = counts["rows"] / max(1, counts["batches"]), counts["repeats"] / max(1, counts["requests"])
    return f"{rows:.1f} rows a batch, {repeats:.0%} repeats; mean µs in the server: {steps}"


def find_profiler() -> str | None:
    return shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)


@contextmanager
def profiled(server: Server, folder: Path, name: str, seconds: float) -> Iterator[None]:
    """Sample the busiest frontend and the worker while they hold the interpreter's lock, and print the top lines.

    The whole stacks go into `folder`, in the folded form that flame graph tools read.
    """
    folder.mkdir(parents=True, exist_ok=True)
    samplers = {}
    for role, group in processes(server).items():
        busiest, path = max(group, key=lambda process: process.cpu_times().user), folder / f"{name}-{role}.txt"
        command = [find_profiler(), "record", "--nonblocking", "--gil", "--format=raw", "--rate=500", "--output", path]
        command += [f"--duration={round(seconds) + 1}", f"--pid={busiest.pid}"]
        samplers[path] = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    yield
    for path, sampler in samplers.items():
        if sampler.wait():
            raise RuntimeError("py-spy failed; it needs the right to trace the server's processes")
        lines: Counter[str] = Counter()
        for row in path.read_text().splitlines():
            stack, _, count = row.rpartition(" ")
            lines[stack.rpartition(";")[2] or "the event loop"] += int(count)
        print(f"    {path.name}: {lines.total()} samples, at 500 a second")
        for line, samples in lines.most_common(_SHOWN):
            print(f"      {samples / lines.total():4.0%} {line}")
