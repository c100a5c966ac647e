"""What a session's arguments mean: onnxruntime's own, the model options, and the device."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from planner import InvalidOptions, Options

_ONNXRUNTIME_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_SERVICE_OPTIONS = ("task", "pooling", "state", "sequences", "sequence_idle")


def model_of(path_or_bytes: object) -> Path | bytes:
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        return bytes(path_or_bytes)
    if isinstance(path_or_bytes, str | os.PathLike):
        return Path(os.fsdecode(path_or_bytes))
    raise TypeError(
        f"the model is a {type(path_or_bytes).__name__}; give a file's path, or bytes, as from SerializeToString()"
    )


def options_of(keywords: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in keywords.items() if name not in _ONNXRUNTIME_KEYWORDS and value is not None}
    known = [option.name for option in fields(Options) if option.name not in _SERVICE_OPTIONS]
    for name in given:
        if name in _SERVICE_OPTIONS:
            raise InvalidOptions(f"a session runs the file's graph on the tensors given; {name} needs `fuseline serve`")
        if name not in known:
            raise TypeError(f"{name!r} is no keyword of InferenceSession; it takes device, tune, {', '.join(known)}")
    return Options.parse((name, text) for name, value in given.items() for text in _texts(value))


def _texts(value: object) -> Iterator[str]:
    """An option as the command line writes it, from that text, a dictionary, or a list of either."""
    if isinstance(value, Mapping):
        if value:
            yield ",".join(f"{name}:{','.join(map(str, np.ravel(item).tolist()))}" for name, item in value.items())
    elif isinstance(value, list | tuple | set):
        yield from (text for item in value for text in _texts(item))
    else:
        yield str(value)


def device_of(
    device: str | None, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None
) -> str | None:
    """Libraries name the CPU's provider by habit, so all that is taken from providers is the number of a GPU."""
    if not isinstance(device, str | None):
        raise TypeError(f"device is {device!r}; give a name from `fuseline devices`, such as 'cpu' or 'gpu:1'")
    if chosen := device or os.environ.get("FUSELINE_DEVICE", "").partition(",")[0]:
        return chosen
    paired = [provider[1] for provider in providers or () if isinstance(provider, tuple) and len(provider) == 2]
    numbers = [str(own.get("device_id", 0)) for own in (*paired, *(provider_options or ())) if isinstance(own, Mapping)]
    return next((f"gpu:{number}" for number in numbers if number != "0"), None)
