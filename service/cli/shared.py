"""What the subcommands have in common: model options as flags, and errors that need no traceback."""

import argparse
import os
from pathlib import Path

from gpu_runtime import RuntimeFailure
from planner import Options, PlannerError
from service.errors import ApiError
from service.store import StoreError


class CommandError(Exception):
    """The message is all that the user needs."""


EXPECTED = (CommandError, ApiError, PlannerError, RuntimeFailure, StoreError, OSError)

_OPTIONS = {
    "max": ("DIM:SIZE,...", "upper bounds, as in batch_size:32,sequence_length:512"),
    "hot": ("DIM:SIZE,...", "a shape that gets a plan of its own; repeatable"),
    "precision": ("auto|fp32|tf32|fp16|fp8", "auto is tf32 on tensor cores and fp32 elsewhere"),
    "fix": ("INPUT:VALUE", "turn an input into a constant"),
    "override": ("WEIGHT,...", "let requests send these weights, which the file also lists as inputs"),
    "pad": ("DIM", "changes nothing: different lengths share a batch wherever that is proved safe"),
    "state": ("INPUT[:OUTPUT]", "within a sequence, keep this input, or feed it that output; repeatable"),
    "sequences": ("N", "how many sequences can be live on a device"),
    "sequence_idle": ("SECONDS", "end a sequence that has had no step for so long (default: 60)"),
}
_TASK_OPTIONS = {
    "task": ("embed|rerank|classify|generate", "what the model does with text or pictures (default: from its files)"),
    "pooling": ("mean|cls|last|max", "how tokens become one vector (default: from its files, or else mean)"),
}


def add_model_options(parser: argparse.ArgumentParser, tasks: bool = False) -> None:
    group = parser.add_argument_group("model options", "A dimension is named by its symbol, or as INPUT.AXIS.")
    for name, (metavar, text) in (_OPTIONS | _TASK_OPTIONS if tasks else _OPTIONS).items():
        group.add_argument(f"--{name.replace('_', '-')}", action="append", default=[], metavar=metavar, help=text)


def model_options(arguments: argparse.Namespace) -> Options:
    return Options.parse((name, text) for name in _OPTIONS | _TASK_OPTIONS for text in getattr(arguments, name, ()))


def add_model_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=_existing_file, metavar="MODEL.onnx")


def add_device(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("FUSELINE_DEVICE", "").partition(",")[0] or None
    parser.add_argument("--device", default=default, help="one from `fuseline devices` (default: the best that works)")


def _existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)
