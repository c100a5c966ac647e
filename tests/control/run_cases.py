"""Run the cases in kernels on any device, twice over: `python -m tests.control.run_cases --device cuda`."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import planner
from gpu_runtime import Session, open_device
from tests.control.cases import CASES
from tests.operators.support import assert_same, reference, saved


def check(case, device, target, tune):
    model, feeds = case.model, case.feeds
    with tempfile.TemporaryDirectory() as folder:
        compiled = planner.compile_model(saved(model, Path(folder)), planner.Options(precision="fp32"), target)
    with Session(compiled, device, tune=tune) as session:
        for feed, expected in [*zip(feeds, reference(model, feeds), strict=True)] * 2:
            session.poison()
            assert_same([session.run(feed)], [expected], case.tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--device")
    parser.add_argument("--as-gpu", action="store_true", help="run a GPU's kernels on a processor")
    parser.add_argument("--tune", action="store_true")
    arguments, failures = parser.parse_args(), 0
    device = open_device(arguments.device)
    target = replace(device.target, kind="gpu", max_group_size=256) if arguments.as_gpu else device.target
    for name in arguments.names:
        try:
            check(CASES[name], device, target, arguments.tune)
            print(name, "passed", flush=True)
        except Exception as error:
            failures += 1
            print(name, f"FAILED: {type(error).__name__}: {str(error)[:1000]}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
