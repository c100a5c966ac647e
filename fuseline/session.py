"""`InferenceSession`, with onnxruntime's methods."""

import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline import arguments
from fuseline.description import ModelMetadata, NodeArg
from fuseline.plans import Plans
from fuseline.source import Source
from gpu_runtime import Device, RuntimeFailure, open_device
from gpu_runtime.drivers.cache import default_folder
from planner import InvalidInput, InvalidOptions

_PROVIDER = "CPUExecutionProvider"

_devices: dict[tuple[str | None, Path], Device] = {}
"""Sessions share them, and so their kernels."""
_opening = threading.Lock()
_owner: int | None = None
"""The process that opened them."""


class InvalidArgument(InvalidInput, ValueError):
    """A run's inputs, or the outputs that it names, do not fit the model."""


class InferenceSession:
    """One ONNX model, compiled for one device. Any thread may call it, and runs take turns.

    `sess_options` and `providers` are accepted, and only a provider's `device_id` is read. `device` is a name from
    `fuseline devices`, and by default the best that works. `tune` times kernel variants at load, by default on GPUs.
    The other keywords are model options, as text or as Python values: `precision="fp16"`, `max={"batch_size": 64}`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | None = None,
        tune: bool | None = None,
        **options: Any,
    ) -> None:
        self._sess_options = sess_options
        self._options = arguments.options_of(options)
        source = Source(arguments.model_of(path_or_bytes))
        self._description = source.description
        opened = _open(arguments.device_of(device, providers, provider_options))
        self.device = opened.spec
        """The one that runs the model, as `fuseline devices` names it."""
        self._plans = Plans(source, self._options, opened, opened.target.kind == "gpu" if tune is None else tune)
        self._turn = threading.Lock()
        weakref.finalize(self, _free, self._plans).atexit = False

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The outputs named, or else all. They are arrays that the caller owns, and lists of dicts from a ZipMap."""
        _check_process()
        names = self._chosen_outputs(output_names)
        inputs = self._arrays(input_feed)
        try:
            with self._turn:
                outputs, labels = self._plans.run(inputs, names), self._plans.labels
        except (InvalidInput, InvalidOptions) as error:
            raise InvalidArgument(re.sub("upload (the model|it) with", "make the session with", str(error))) from None
        arrays = [outputs[name].copy() if name in names[:i] else outputs[name] for i, name in enumerate(names)]
        return [_as_maps(x, labels[name]) if name in labels else x for name, x in zip(names, arrays, strict=True)]

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return deepcopy(self._description.listed_weights)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._description.metadata)

    def get_session_options(self) -> object:
        """What was given as `sess_options`."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Libraries ask this to learn where tensors must lie, and that is the host's memory, whatever `device` is."""
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """Changes nothing: a session stays on its device."""

    def enable_fallback(self) -> None:
        """Changes nothing: there is no other provider to fall back on."""

    disable_fallback = enable_fallback

    def _chosen_outputs(self, names: Iterable[str] | None) -> list[str]:
        known = [value.name for value in self._description.outputs]
        if isinstance(names, str | Mapping):
            raise TypeError("write run(output_names, input_feed), where output_names is a list, or None for all")
        chosen = [] if names is None else list(names)
        if unknown := [name for name in chosen if name not in known]:
            raise InvalidArgument(f"the model has no output {unknown[0]!r}; its outputs are {known}")
        return chosen or known

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"input_feed is a {type(feed).__name__}; give a dictionary from input names to arrays")
        required = [value.name for value in self._description.inputs if value.name not in self._options.fix]
        if missing := [name for name in required if feed.get(name) is None]:
            raise InvalidArgument(f"input {missing[0]!r} is missing; the model's inputs are {required}")
        dtypes = self._description.dtypes
        arrays = {name: _array(name, value, dtypes.get(name)) for name, value in feed.items() if value is not None}
        for value in (*self._description.inputs, *self._description.listed_weights):
            if not value.shape and value.name in arrays and arrays[value.name].size == 1:
                arrays[value.name] = arrays[value.name].reshape(())  # Callers often send a scalar as `[1]`.
        return arrays


def _array(name: str, value: object, dtype: np.dtype[np.generic] | None) -> NDArray[Any]:
    """Lists and Python's numbers take their input's type. Arrays are never converted."""
    try:
        array = np.asarray(value, None if hasattr(value, "dtype") else dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"input {name!r} cannot be made an array of the model's type: {error}") from None
    if dtype is not None and dtype.kind != "O" and array.dtype != dtype:
        raise InvalidArgument(f"input {name!r} is {array.dtype}, but the model takes {dtype}; convert it with astype")
    return array


def _as_maps(scores: NDArray[Any], labels: Sequence[int | str]) -> list[dict[int | str, float]]:
    return [dict(zip(labels, row, strict=True)) for row in scores.reshape(-1, len(labels)).tolist()]


def _open(spec: str | None) -> Device:
    global _owner
    _check_process()
    with _opening:
        _owner = os.getpid()
        if (key := (spec, default_folder())) not in _devices:
            _devices[key] = open_device(*key)
        return _devices[key]


def _check_process() -> None:
    """OpenCL would hang, and CUDA fail."""
    if _owner not in (None, os.getpid()):
        raise RuntimeFailure(
            "this process was forked after a session was made, and a device does not survive that; make the first "
            "session after the fork, or start processes with multiprocessing's method 'spawn'"
        )


def _free(plans: Plans) -> None:
    if _owner == os.getpid():
        plans.close()
