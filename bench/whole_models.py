"""Times models whose sizes depend on values: `python -m bench.whole_models suppression|piper`."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import planner
from bench.zoo.compare import error_of
from bench.zoo.files import FOLDER
from bench.zoo.models import MODELS, Feed, phonemes
from gpu_runtime import Device, Session, open_device
from gpu_runtime.drivers import compile_farm
from gpu_runtime.local.bench import median_ms

BOXES, CLASSES = 8400, 80
_HEAD = f"""<ir_version: 10, opset_import: ["": 17]>
head (float[1,{BOXES},4] raw, float[1,{CLASSES},{BOXES}] logits) => (%s)
<int64[1] most = {{100}}, float[1] overlap = {{0.45}}, float[1] least = {{0.25}}> {{
    boxes = Abs(raw)
    scores = Sigmoid(logits)
    kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
}}"""
_ROUNDS = 5


def load(path: Path, device: Device) -> Session:
    compiled = planner.compile_model(path, planner.Options(), device.target)
    return Session(compiled, device, tune=device.target.kind == "gpu")


def reference(path: Path) -> Callable[[Feed], Feed]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def in_turns(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Median milliseconds. The calls take turns, so that a drifting clock favours none."""
    compile_farm.wait_for_helpers_to_exit()
    rounds = [{name: median_ms(call, seconds, least=3) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def detections(mean_logit: float) -> Feed:
    """Boxes in a picture of 640 x 640. Logits are multiples of 1/64, so that rounding cannot reorder the scores."""
    random = np.random.default_rng(0)
    raw = np.concatenate([random.uniform(0, 640, (1, BOXES, 2)), random.uniform(20, 200, (1, BOXES, 2))], -1)
    logits = np.round(64 * random.normal(mean_logit, 1.5, (1, CLASSES, BOXES))) / 64
    return {"raw": raw.astype(np.float32), "logits": logits.astype(np.float32)}


def suppression(device: Device, _: Path) -> bool:
    """From launch to completion with the inputs on the device, the wait for the count included."""
    print("| Candidates | Kept | Without, ms | With, ms | Added, ms | Kernels, µs | Right |\n" + "|---" * 7 + "|")
    right = True
    with tempfile.TemporaryDirectory() as folder:
        plain, whole = Path(folder, "plain.onnx"), Path(folder, "whole.onnx")
        onnx.save(onnx.parser.parse_model(_HEAD % "boxes, scores"), plain)
        onnx.save(onnx.parser.parse_model(_HEAD % "boxes, scores, kept"), whole)
        with load(plain, device) as without, load(whole, device) as session:
            for feed in map(detections, (-6.0, -4.0, 0.0)):
                without.run(feed)
                answer = session.run(feed)
                same = np.array_equal(answer["kept"], reference(whole)(feed)["kept"])
                times = in_turns({"without": without.replay, "with": session.replay}, 0.1)
                kernels = ", ".join(f"{1e6 * kernel.seconds:.0f}" for kernel in session.profile())
                figures = (f"{ms:.3f}" for ms in (*times.values(), times["with"] - times["without"]))
                print(
                    "",
                    np.greater(answer["scores"], 0.25).sum(),
                    len(answer["kept"]),
                    *figures,
                    kernels,
                    same,
                    "",
                    sep=" | ",
                )
                right &= same
    return right


def piper(device: Device, folder: Path) -> bool:
    """Whole calls, with the noise scales at 0 so that both make the same number of samples."""
    path = folder / "piper.onnx"
    if not path.exists():
        MODELS["piper"].source.fetch(path, sys.executable)
    print("| Phoneme ids | Speech, s | Fuseline, ms | onnxruntime, ms | Ratio | Error |\n" + "|---" * 6 + "|")
    peer = reference(path)
    with load(path, device) as session:
        for length in (30, 150):
            feed = phonemes(np.random.default_rng(0), length)
            answer = session.run(feed)
            ours, theirs = in_turns({"ours": partial(session.run, feed), "theirs": partial(peer, feed)}, 1).values()
            figures = answer["output"].size / 22050, ours, theirs, ours / theirs
            print("", length, *(f"{x:.2f}" for x in figures), f"{error_of([answer], [peer(feed)]):.1e}", "", sep=" | ")
    return True


def main() -> int:
    benches = {"suppression": suppression, "piper": piper}
    parser = argparse.ArgumentParser(prog="python -m bench.whole_models", description=__doc__)
    parser.add_argument("bench", choices=benches)
    parser.add_argument("--device", help="as in `fuseline devices`")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="the zoo's")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    return not benches[arguments.bench](open_device(arguments.device), arguments.folder)


if __name__ == "__main__":
    sys.exit(main())
