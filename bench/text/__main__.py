"""Texts and pictures through a real server, beside sentence-transformers and transformers' pipelines.

    python -m bench.text speed [--model bert|ORG/NAME] [--device cuda]
    python -m bench.text accuracy [--model ORG/NAME ...]

`bert` is BERT-base with seeded weights and a tokenizer that is made on the spot, so it needs no network. It is the
default on a GPU, where both sides run in fp16. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.load.run import Run
from bench.text import accuracy, speed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("speed", "accuracy"))
    parser.add_argument("--model", action="append", help="repeatable for accuracy")
    parser.add_argument("--device", help="one from `fuseline devices` (default: the best that works)")
    parser.add_argument("--seconds", type=float, help="of each timing (default: 3 on a GPU, 20 on a CPU)")
    parser.add_argument("--clients", type=int, nargs="+", help="calls at once (default: 1 32 on a GPU, 1 2 on a CPU)")
    parser.add_argument("--python", default=sys.executable, help="one that has sentence-transformers (default: this)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), arguments)
        {"speed": speed.measure, "accuracy": accuracy.measure}[arguments.case](run)
    return int(run.missed)


if __name__ == "__main__":
    sys.exit(main())
