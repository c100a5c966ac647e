"""Draw random graphs, and compare their answers, fused and unfused, with onnxruntime's.

    python -m tests.kernels.sweep 0 500 [--targets native gpu] [--unfused] [--emulate]

Under `oclgrind --data-races --build-options -cl-opt-disable`, with a GPU target, every access is checked as well.
Without the last option, oclgrind gives wrong numbers for about one graph in twenty.
"""

import argparse
import traceback

from onnxruntime.capi import onnxruntime_pybind11_state as failures

from gpu_runtime import open_device
from planner import Target
from tests.kernels.compare import TARGETS, assert_close, check, reference, target_like
from tests.planner.emulator import Emulator
from tests.planner.random_graphs import RandomGraph


def drawn_with_examples(seed, target):
    drawn = RandomGraph(seed, target.fp64)
    run, examples = reference(drawn.model), []
    for inputs in drawn.feeds():
        try:
            examples.append((inputs, run(inputs)))
        except (failures.Fail, failures.InvalidArgument, failures.RuntimeException):
            assert examples, "onnxruntime refuses some empty tensors, but must run the graph at its bounds"
    return drawn, examples, 4e-3 if drawn.rounds_to_half else 1e-4


def check_seed(device, target, seed, fused=True):
    drawn, examples, tolerance = drawn_with_examples(seed, target)
    hot = (drawn.bounds,) if drawn.bounds and seed % 3 == 0 else ()
    check(device, target, drawn.model, examples, tolerance, seed, fused, max=drawn.bounds, hot=hot)


def emulate_seed(target, seed, fused=True):
    drawn, examples, tolerance = drawn_with_examples(seed, target)
    emulator = Emulator(drawn.model, target, fused, max=drawn.bounds)
    for inputs, expected in examples:
        assert_close(emulator.run(inputs), expected, tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["native"], help="seeds take them in turn")
    parser.add_argument("--unfused", action="store_true", help="also run each graph with fusion off")
    parser.add_argument("--emulate", action="store_true", help="run the kernels in NumPy, without a device")
    arguments = parser.parse_args()
    device, failed = None if arguments.emulate else open_device(), []
    for seed in range(arguments.first, arguments.stop):
        name = arguments.targets[seed % len(arguments.targets)]
        for fused in (True, False)[: 1 + arguments.unfused]:
            try:
                if device is None:
                    emulate_seed(Target(**TARGETS[name]), seed, fused)
                else:
                    check_seed(device, target_like(device, name), seed, fused)
            except Exception as error:
                failed.append(seed)
                place = traceback.extract_tb(error.__traceback__)[-1]
                message = " ".join(str(error).split())[:300]
                print(
                    f"seed {seed}, {name}, {fused=}: {error.__class__.__name__} in {place.name}: {message}", flush=True
                )
    print(f"{len(failed)} failures in {arguments.stop - arguments.first} graphs")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
