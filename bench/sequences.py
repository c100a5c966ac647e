"""Real models that keep their state on the server, through tritonclient, against onnxruntime.

    python -m bench.sequences silero|whisper

The exit status is 1 if an answer differs, or if a step compiled or allocated anything.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from bench.server import Server
from bench.whole_models import reference
from bench.zoo.compare import error_of
from bench.zoo.files import FOLDER, obtain
from bench.zoo.models import FP32, Feed, transcript

STREAMS, CHUNKS, SAMPLES = 32, 50, 576
TOKENS = 24


def run_sequence(server: Server, sequence_id: int, steps: Sequence[Feed]) -> list[Feed]:
    answers = []
    with triton.InferenceServerClient(server.grpc_address) as client:
        for number, feed in enumerate(steps):
            inputs = [
                triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
                for name, x in feed.items()
            ]
            flags = {"sequence_start": number == 0, "sequence_end": number == len(steps) - 1}
            result = client.infer("model", inputs, sequence_id=sequence_id, **flags)
            answers.append({output.name: result.as_numpy(output.name) for output in result.get_response().outputs})
    return answers


def silero(server: Server, path: Path) -> float:
    """Streams of voiced bursts between pauses, all at once."""
    run, expected, streams = reference(path), [], []
    for stream in range(STREAMS):
        random, time = np.random.default_rng(stream), np.arange(CHUNKS * SAMPLES) / 16000
        pitch = 2 * np.pi * random.uniform(90, 220) * (time + 0.004 * np.sin(2 * np.pi * 3 * time))
        voice = sum(random.uniform(0, 1 / k) * np.sin(k * pitch) for k in range(1, 20))
        sound = 0.2 * voice * np.sin(2 * np.pi * random.uniform(1, 4) * time).clip(0) + random.normal(
            0, 0.003, len(time)
        )
        streams.append([{"input": chunk} for chunk in sound.astype(np.float32).reshape(CHUNKS, 1, SAMPLES)])
        answers = [{"stateN": np.zeros((2, 1, 128), np.float32)}]
        for feed in streams[-1]:
            answers.append(run(feed | {"state": answers[-1]["stateN"], "sr": np.array(16000)}))
        expected.append({"output": np.concatenate([answer["output"] for answer in answers[1:]])})
    with ThreadPoolExecutor(STREAMS) as threads:
        served = list(threads.map(lambda n: run_sequence(server, n + 1, streams[n]), range(STREAMS)))
    _report(streams[0], served[0])
    return error_of([{"output": np.concatenate([step["output"] for step in steps])} for steps in served], expected)


def whisper(server: Server, path: Path) -> float:
    """The encoder's result is sent once. onnxruntime's greedy tokens follow, one at a time."""
    run, feed = reference(path), transcript(np.random.default_rng(0), 1, 0, 4)
    names = {port["name"] for port in server.get("/v2/models/model")["inputs"]}  # Exports differ in their positions.
    feed = {name: x for name, x in feed.items() if name in names}
    steps, expected = [{name: x for name, x in feed.items() if not name.startswith("past_")}], []
    for position in range(4, 4 + TOKENS):
        answer = run(feed)
        expected.append({"logits": answer.pop("logits")})
        step = {"input_ids": expected[-1]["logits"][:, -1:].argmax(-1), "cache_position": np.array([position])}
        steps.append({name: x for name, x in step.items() if name in names} | {"use_cache_branch": np.array([True])})
        feed |= steps[-1] | {name.replace("present", "past_key_values"): x for name, x in answer.items() if x.size}
    served = run_sequence(server, 1, steps[:-1])
    _report(steps[:-1], served)
    return error_of(served, expected)


def _report(steps: Sequence[Feed], answers: Sequence[Feed]) -> None:
    for which, number in (("first", 0), ("last", -1)):
        sent, got = ({name: x.nbytes for name, x in side[number].items()} for side in (steps, answers))
        print(f"bytes of the {which} step: {sent} in, {got} out")


MODELS: Mapping[str, tuple[str, str, Callable[[Server, Path], float]]] = {
    "silero": ("silero", "fix=sr:16000&state=state:stateN", silero),
    "whisper": ("whisper_decoder_merged", "state=encoder_hidden_states", whisper),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="auto", help="as in `fuseline devices`")
    parser.add_argument("--export-python", default=sys.executable, help="one with the exporters' packages")
    arguments = parser.parse_args()
    name, options, compare = MODELS[arguments.model]
    path = obtain(name, FOLDER, arguments.export_python)
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "--device", arguments.device) as server:
        server.upload("model", path, f"{options}&precision=fp32")
        before = server.worker()
        error = compare(server, path)
        after, stats = server.worker(), server.stats("model")
    news = {counter: after[counter] - before[counter] for counter in ("allocations", "compilations")}
    print(f"{stats['inference_count']} steps in {stats['execution_count']} batches on {after['device']}; new {news}")
    print(f"error {error:.1e} of the largest value, with {FP32:.0e} allowed")
    return int(not error <= FP32 or any(news.values()))


if __name__ == "__main__":
    sys.exit(main())
