"""Fetch or export real models, and compare each with onnxruntime at several shapes: `python -m bench.zoo`."""

import argparse
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.conformance.backend import INTERPRETER
from bench.zoo.compare import compare
from bench.zoo.files import FOLDER, obtain
from bench.zoo.models import MODELS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.zoo", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the models whose names match this expression")
    parser.add_argument("--device", default="auto", help=f"as in `fuseline devices`, or `{INTERPRETER}`")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for the files")
    parser.add_argument("--export-python", default=sys.executable, help="one with the exporters' packages")
    parser.add_argument("--jobs", type=int, default=1, help="models to run at once")
    parser.add_argument("--fetch-only", action="store_true")
    arguments = parser.parse_args()
    names = [name for name in MODELS if re.search(arguments.pattern, name)]
    if not names:
        parser.error(f"no model matches; the models are {', '.join(MODELS)}")
    missing = []
    for name in names:
        try:
            obtain(name, arguments.folder, arguments.export_python)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name} was not fetched or made: {error}", file=sys.stderr)
            missing.append(name)
    failures = 0 if arguments.fetch_only else _compare_all([name for name in names if name not in missing], arguments)
    if missing:
        print(f"No file for {', '.join(missing)}. The errors are above, and docs/operators.md says what each needs.")
    return bool(failures or missing)


def _compare_all(names: list[str], arguments: argparse.Namespace) -> int:
    """Prints the table, and gives the number of failures."""
    print("| Model | Shapes | Error | Allowed | onnxruntime against itself | Seconds | Result |\n" + "|---" * 7 + "|")
    failures = 0
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for future in [pool.submit(compare, name, arguments.folder, arguments.device) for name in names]:
            passed, row = future.result()
            failures += not passed
            print(row, flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
