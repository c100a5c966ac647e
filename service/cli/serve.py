"""`fuseline serve`."""

import argparse
import ssl
from pathlib import Path
from typing import Any

import uvloop
from pydantic import ByteSize, ValidationError

from planner import Options
from service.cli import sources
from service.cli.shared import CommandError, add_model_options, model_options
from service.model_files.hub_layout import is_hub_folder
from service.settings import Settings
from service.supervisor.main import serve
from service.telemetry import logs

_FLAGS = {name: field for name, field in Settings.model_fields.items() if field.description}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{sources.HELP}; or a folder in Triton's layout")
    sources.add_file_flag(parser)
    parser.add_argument("--name", help="the name of the one model given (default: its file's or folder's)")
    group = parser.add_argument_group(
        "settings",
        "Each is also a variable, such as FUSELINE_PORT. The keys are only variables: FUSELINE_API_KEY may infer and "
        "read, and FUSELINE_ADMIN_KEY may do everything.",
    )
    for name, field in _FLAGS.items():
        how: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation in (bool, bool | None):
            how = {"action": argparse.BooleanOptionalAction}
        elif name == "device":
            how["action"] = "append"
        text = f"{field.description}{_default(field.default)}".replace("%", "%%")
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **how)
    add_model_options(parser, tasks=True)


def run(arguments: argparse.Namespace) -> None:
    settings, options = _settings(arguments), model_options(arguments)
    given: list[str] = arguments.models
    repositories = [text for text in given if Path(text).is_dir() and not is_hub_folder(Path(text))]
    for flag in ("name", "file"):
        if getattr(arguments, flag) and len(given) != 1:
            raise CommandError(f"--{flag} needs exactly one model")
    if (options != Options() or arguments.file) and (not given or repositories):
        raise CommandError(
            "model options and --file apply to the models named; "
            "those of a folder in Triton's layout go in its config.pbtxt, as parameters"
        )
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, lambda: b"")
        except ssl.SSLError:
            raise CommandError("--tls-cert and --tls-key must be a PEM certificate and its unencrypted key") from None
    models = [sources.find(text, arguments.file, arguments.name) for text in given if text not in repositories]
    logs.configure(settings)
    uvloop.run(serve(settings, models, options, [(Path(text), arguments.name) for text in repositories]))


def _settings(arguments: argparse.Namespace) -> Settings:
    try:
        return Settings(**{name: value for name, value in vars(arguments).items() if name in _FLAGS})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else ""
        where = f"--{name.replace('_', '-')} or " * (name in _FLAGS) + f"FUSELINE_{name.upper()}: " if name else ""
        raise CommandError(where + problem["msg"].removeprefix("Value error, ")) from None


def _default(value: object) -> str:
    if isinstance(value, bool):
        return f" (default: {'on' if value else 'off'})"
    if isinstance(value, ByteSize):
        return f" (default: {value.human_readable().replace('.0', '')})"
    return f" (default: {value})" if isinstance(value, int | float | str) else ""
