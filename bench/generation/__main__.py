"""Decoders through a real server and the `openai` client. The exit status is 1 if a target is missed.

    python -m bench.generation exports FOLDER...    beside onnxruntime in this process, on the CPU
    python -m bench.generation seeded               beside compiled PyTorch, on a GPU

`exports` takes folders from optimum or from onnxruntime-genai's builder. `seeded` makes its models, with no network.
To try it without a GPU: `seeded --models tiny --device cpu --precision fp32 --streams 4`.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from bench.generation import exports, llama, seeded
from bench.load.run import Run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    own = modes.add_parser("exports")
    own.set_defaults(compete=exports.compete, device="cpu", streams=17, tokens=64, rounds=5)
    own.add_argument("models", type=Path, nargs="+", metavar="FOLDER")
    own.add_argument("--only", choices=("tokens", "speed"))
    own.add_argument("--prompts", type=int, nargs="+", default=[16, 200], help="lengths (default: 16 200)")
    own = modes.add_parser("seeded")
    own.set_defaults(compete=seeded.compete, device="cuda", streams=64, tokens=256, rounds=3)
    own.add_argument("--models", nargs="+", choices=llama.SIZES, default=["135m", "1b"])
    own.add_argument("--precision", choices=("fp16", "fp32"), default="fp16")
    own.add_argument("--prompt", type=int, default=512, help="its length (default: 512)")
    for own in modes.choices.values():
        own.add_argument("--device", help="one from `fuseline devices` (default: %(default)s)")
        own.add_argument("--streams", type=int, help="at once (default: %(default)s)")
        own.add_argument("--tokens", type=int, help="in each answer (default: %(default)s)")
        own.add_argument("--rounds", type=int, help="of each timing, for a median (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.mode == "seeded" and not importlib.util.find_spec("torch"):
        parser.error("the peer needs PyTorch; install the dependency group bench")
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(scratch), arguments)
        arguments.compete(run)
    return int(run.missed)


if __name__ == "__main__":
    sys.exit(main())
