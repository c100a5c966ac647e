"""The `fuseline` command. Each subcommand is a module with `add_arguments` and `run`, imported only when chosen."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from service.version import VERSION

__all__ = ["main"]

_COMMANDS = {
    "serve": "run the service",
    "upload": "send a model, with the files that go with it, to a running service",
    "plan": "print a model's plan, without a server",
    "bench": "time a model and each of its kernels",
    "devices": "list the devices, and say which work and how to fix the rest",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="fuseline", description="Serve ONNX models through CUDA or OpenCL.")
    parser.add_argument("--version", action="version", version=f"fuseline {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments)
    command = import_module(f"service.cli.{arguments[0]}")
    command.add_arguments(parsers[arguments[0]])
    parsed = parsers[arguments[0]].parse_intermixed_args(arguments[1:])

    from service.cli.shared import EXPECTED

    try:
        return int(command.run(parsed) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except EXPECTED as error:
        print(f"fuseline: {error}", file=sys.stderr)
        return 1
