"""Run ONNX's node tests: `python -m bench.conformance`. It fails unless each case is right, or a pinned refusal."""

import argparse
import json
import multiprocessing
import os
import random
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from bench.conformance.backend import INTERPRETER, opened
from bench.conformance.cases import Case, Outcome, load_cases, run_case
from bench.conformance.pinned import REFUSALS, differences, pin
from bench.conformance.table import summary, write_table
from gpu_runtime import host

_CASES_PER_PROCESS = 200
"""Drivers keep every kernel that they have built in memory."""


def outcomes_of(cases: Sequence[Case], device: str, jobs: int) -> Iterator[Outcome]:
    """Each thread drives a process of its own, so that a crash is the outcome of one case."""
    own = threading.local()
    with ExitStack() as processes, ThreadPoolExecutor(jobs) as threads:

        def run(case: Case) -> Outcome:
            if getattr(own, "process", None) is None:
                context = multiprocessing.get_context("spawn")
                own.process = ProcessPoolExecutor(1, context, max_tasks_per_child=_CASES_PER_PROCESS)
                processes.enter_context(own.process)
            try:
                outcome: Outcome = own.process.submit(run_case, case, device).result()
            except BrokenProcessPool:
                own.process, outcome = None, Outcome(case.name, "failed", "the process died")
            return outcome

        try:
            yield from (future.result() for future in as_completed([threads.submit(run, case) for case in cases]))
        finally:
            threads.shutdown(cancel_futures=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose names match this expression")
    parser.add_argument(
        "--device", default="auto", help=f"as in `fuseline devices`, or `{INTERPRETER}`; default: the best"
    )
    parser.add_argument("--sample", type=int, metavar="N", help="run N cases, drawn with --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=host.cores())
    parser.add_argument("--results", type=Path, help="log outcomes here, and skip the cases that it shows as passed")
    parser.add_argument("--write-docs", action="store_true", help="write the table in docs/operators.md")
    parser.add_argument("--pin", action="store_true", help=f"update {REFUSALS.name} for the cases that are run")
    arguments = parser.parse_args()
    if arguments.write_docs and (arguments.pattern or arguments.sample):
        parser.error("--write-docs needs every case")

    cases = [case for case in load_cases() if re.search(arguments.pattern, case.name)]
    random.Random(arguments.seed).shuffle(cases)
    cases = cases[: arguments.sample]
    log = arguments.results or Path(os.devnull)
    earlier = [Outcome(**json.loads(line)) for line in log.read_text().splitlines()] if log.exists() else []
    outcomes = {outcome.name: outcome for outcome in earlier}
    pending = [case for case in cases if case.name not in outcomes or outcomes[case.name].status != "passed"]
    with log.open("a") as file:
        for done, outcome in enumerate(outcomes_of(pending, arguments.device, arguments.jobs), 1):
            outcomes[outcome.name] = outcome
            print(json.dumps(asdict(outcome)), file=file, flush=True)
            if outcome.status == "failed":
                print(f"{outcome.name}: {outcome.detail}", flush=True)
            if done % 100 == 0:
                print(f"{done} of {len(pending)}", file=sys.stderr, flush=True)
    outcomes = {case.name: outcomes[case.name] for case in cases}
    surprises = differences(outcomes.values())
    print(*surprises, summary(cases, outcomes), sep="\n")
    if arguments.pin:
        pin(outcomes.values())
    if arguments.write_docs:
        write_table(cases, outcomes, INTERPRETER if arguments.device == INTERPRETER else opened(arguments.device).name)
    return bool(surprises and not arguments.pin) or any(outcome.status == "failed" for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
