"""Models as Triton keeps them: `NAME/VERSION/model.onnx` beside an optional `config.pbtxt`, or sent with `load`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import json_format

from planner import Options
from service.errors import BadRequest, quote
from service.model_files.files import MAX_FILES, MODEL, Files, data_key, name_for
from service.model_files.hub_layout import read_companions
from service.model_files.triton_config import FolderConfig, options_of, read_text
from service.protocol.protobuf import MESSAGES

_VERSION = re.compile("[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class FolderVersion:
    model: Path
    options: Options
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    max_batch_size: int | None = None
    companions: Files = field(default_factory=dict)
    """The tokenizer and the like. They are read only if the configuration names a task."""


def find_models(root: Path, name: str | None = None) -> dict[str, Path]:
    """The models' folders, by name. `root` is a repository of them, or itself one model's folder."""
    if _holds_model(root) and not any(_version_folders(child) for child in root.iterdir() if child.is_dir()):
        return {name or name_for(root): root}
    children = (child for child in sorted(root.iterdir()) if child.is_dir() and not child.name.startswith("."))
    return {child.name: child for child in children if _holds_model(child)}


def find_versions(folder: Path) -> dict[int, Path]:
    """A folder that holds the model's file directly is version 1."""
    return _version_folders(folder) or ({1: folder} if any(folder.glob("*.onnx")) else {})


def read_version(folder: Path, version_folder: Path) -> FolderVersion:
    found_config = FolderConfig.read(folder)
    config = found_config.message
    labels = {
        output.name: tuple(read_text(folder / output.label_filename).splitlines())
        for output in config.output
        if output.label_filename
    }
    options = options_of(config)
    model = version_folder / (config.default_model_filename or MODEL)
    if model.is_dir():
        model /= MODEL
    if not model.is_file():
        found = list(version_folder.glob("*.onnx"))
        if len(found) != 1 or not found[0].is_file():
            raise BadRequest(f"the folder {quote(version_folder.name)} has no {quote(model.name)}")
        model = found[0]
    companions = read_companions(folder) | read_companions(version_folder) if options.task != "auto" else {}
    return FolderVersion(model, options, labels, found_config.max_batch_size, companions)


def read_load(parameters: Mapping[str, object], folder: Path) -> tuple[Files, Options | None]:
    """Write out the files that a `load` carries, as bytes, for its highest version, and read its configuration."""
    config = MESSAGES["ModelConfig"]()
    text = parameters.get("config")
    if text is not None:
        try:
            json_format.Parse(str(text), config, ignore_unknown_fields=True)
        except (json_format.ParseError, RecursionError) as error:
            raise BadRequest(f"the parameter 'config' cannot be read: {quote(str(error))}") from None
    options = None if text is None else options_of(config)
    sent = {key.removeprefix("file:"): value for key, value in parameters.items() if key.startswith("file:")}
    if not sent:
        return {}, options
    if len(sent) > MAX_FILES:
        raise BadRequest(f"the request carries more than {MAX_FILES} files")
    versions = [int(first) for path in sent if _VERSION.fullmatch(first := path.partition("/")[0])]
    prefix = f"{max(versions, default=1)}/"
    main = prefix + (config.default_model_filename or MODEL)
    if f"{main}/{MODEL}" in sent:
        prefix, main = f"{main}/", f"{main}/{MODEL}"
    if main not in sent:
        raise BadRequest(f"the request carries {quote(list(sent))}, but not {quote('file:' + main)}")
    files = {}
    for position, (path, content) in enumerate(sent.items()):
        if not isinstance(content, bytes):
            raise BadRequest(f"the parameter {quote('file:' + path)} must hold the file's bytes")
        if path.startswith(prefix):
            (folder / str(position)).write_bytes(content)
            files[MODEL if path == main else data_key(path.removeprefix(prefix))] = folder / str(position)
    return files, options


def _version_folders(folder: Path) -> dict[int, Path]:
    return {int(child.name): child for child in folder.iterdir() if _VERSION.fullmatch(child.name) and child.is_dir()}


def _holds_model(folder: Path) -> bool:
    return bool(find_versions(folder))
