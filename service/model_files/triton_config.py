"""A model folder's `config.pbtxt`: what it asks for, and which of its fields have no effect here."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from planner import Options
from planner.options import LEAST_IDLE_SECONDS, MOST_IDLE_SECONDS
from service.errors import BadRequest, Unsupported, quote
from service.protocol.protobuf import MESSAGES

_FILE = "config.pbtxt"
_STRING_OR_COMMENT = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*"""
_BARE_LIST = re.compile(rf"({_STRING_OR_COMMENT})|(?<=\w)\s*\[")
"""The `[` after a field's name, or in group 1 a string or comment, which must be left alone."""
_STRUCTURE = re.compile(rf"{_STRING_OR_COMMENT}|(?P<field>\w+)(?=\s*[:{{<])|(?P<open>[{{<])|(?P<close>[}}>])")
_USED = {"name", "platform", "backend", "max_batch_size", "default_model_filename", "version_policy", "parameters"}
_USED |= {f"{side}{part}" for side in ("input", "output") for part in ("", ".name", ".data_type", ".dims")}
_USED |= {"output.label_filename"}
_OPTIONS = [option.name for option in fields(Options)]


@dataclass(frozen=True)
class FolderConfig:
    message: Any
    """A `ModelConfig`, without the fields that `inference.proto` leaves out."""
    written: tuple[str, ...]
    """The names of the fields in the file, and of those within `input` and `output` as `input.NAME`."""

    @classmethod
    def read(cls, folder: Path) -> "FolderConfig":
        """An empty configuration if the folder has none."""
        text = read_text(folder / _FILE) if (folder / _FILE).exists() else ""
        # protobuf skips an unknown list only after a colon, which Triton's files leave out.
        text = _BARE_LIST.sub(lambda found: found[1] or ": [", text)
        try:
            message = text_format.Parse(text, MESSAGES["ModelConfig"](), allow_unknown_field=True)
        except text_format.ParseError as error:
            raise BadRequest(f"{_FILE} cannot be read: {error}") from None
        return cls(message, _field_names(text))

    @property
    def max_batch_size(self) -> int | None:
        return max(self.message.max_batch_size, 0) if "max_batch_size" in self.written else None

    @property
    def ignored(self) -> list[str]:
        keys = sorted(key for key in self.message.parameters if key not in _OPTIONS)
        sequences = self.message.sequence_batching
        used = _USED | ({"sequence_batching"} if _sequence_options(sequences) else set())
        return [
            *(name for name in self.written if name not in used),
            *(f"the parameter {quote(key)}" for key in keys),
            *(f"the control input {quote(control.name)}" for control in sequences.control_input),
            *(f"an initial_state of {quote(s.input_name)}" for s in sequences.state if not _starts_as_zeros(s)),
        ]

    def default_versions(self, versions: Collection[int]) -> set[int]:
        """Those that `version_policy` lets answer a request that names no version."""
        policy = self.message.version_policy
        if policy.HasField("specific"):
            return set(versions).intersection(policy.specific.versions)
        return set(sorted(versions, reverse=True)[: policy.latest.num_versions or None])


def options_of(config: Any) -> Options:
    """From a `ModelConfig`'s `max_batch_size`, its implicit state, and the model options among its `parameters`."""
    kind = config.backend or config.platform
    if kind and not kind.startswith(("onnx", "fuseline")):
        raise Unsupported(
            f"the configuration asks for {quote(kind)}, but only ONNX models are served; export it to ONNX"
        )
    pairs = _sequence_options(config.sequence_batching)
    if config.max_batch_size > 1:
        pairs += [("max", f"{port.name}.0:{config.max_batch_size}") for port in config.input]
    for option in _OPTIONS:
        if option in config.parameters:
            pairs += [(option, text) for text in config.parameters[option].string_value.split(";")]
    return Options.parse(pairs)


def _sequence_options(sequences: Any) -> list[tuple[str, str]]:
    """None if a state should start with other values, as its sequences would then get wrong answers."""
    if not sequences.state or not all(map(_starts_as_zeros, sequences.state)):
        return []
    pairs = [("state", f"{state.input_name}:{state.output_name}".removesuffix(":")) for state in sequences.state]
    if idle := sequences.max_sequence_idle_microseconds / 1e6:
        pairs.append(("sequence_idle", str(min(max(idle, LEAST_IDLE_SECONDS), MOST_IDLE_SECONDS))))
    return pairs


def _starts_as_zeros(state: Any) -> bool:
    """As all state does here, with nothing along an axis of variable size."""
    return not any(
        first.data_file or any(size < 0 < given for size, given in zip(state.dims, first.dims, strict=False))
        for first in state.initial_state
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BadRequest(f"{quote(path.name)} cannot be read: {cause}") from None


def _field_names(text: str) -> tuple[str, ...]:
    """protobuf's parser does not say which fields it skipped."""
    names, path = [], [""]
    for token in _STRUCTURE.finditer(text):
        if token["open"]:
            path.append("")
        elif token["close"]:
            path.pop()
        elif token["field"]:
            path[-1] = token["field"]
            if len(path) == 1 or (len(path) == 2 and path[0] in ("input", "output")):
                names.append(".".join(path))
    return tuple(dict.fromkeys(names))
