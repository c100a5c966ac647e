"""A decoder's graph as the generate task runs it: new ids and a cache go in, and the next token comes out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

import planner
from planner import Options, PlannerError
from planner.importer.ordering import names_read
from planner.plan.state import NEXT_TOKEN, TOKEN_IDS
from service.errors import quote
from service.supervisor.planning_child.tasks.configuration import NoTask
from service.supervisor.planning_child.tasks.graph import TaskGraph, names_of, sizes_of
from service.task import TEMPERATURE, TOP_K, TOP_P

BATCH, LENGTH, PAST = "batch_size", "sequence_length", "past_sequence_length"
"""The dimensions of the task's graph."""
EXPORT_WITH_CACHE = "export it with `optimum-cli export onnx --task text-generation-with-past`"

_PAST, _PRESENT, _LOGITS, _BRANCH = "past_key_values.", "present.", "logits", "use_cache_branch"
_FROM_SHAPES = {"attention_mask": "WholeMask", "position_ids": "NewPositions"}
_SETTINGS = {TEMPERATURE: TensorProto.FLOAT, TOP_K: TensorProto.INT32, TOP_P: TensorProto.FLOAT}
_AFTER_THE_HEAD = ("Identity", "Cast", "Add", "Mul", "Div", "Tanh")
"""With constants, these make a bias, a scale or a soft cap."""


def has_cache(graph: TaskGraph) -> bool:
    return any(name.startswith(_PAST) for name in graph.inputs)


@dataclass(frozen=True)
class Decoder:
    """The file's own graph."""

    path: Path
    options: Options
    types: dict[str, int]
    """Of each input."""
    caches: dict[str, list[int | str]]
    """Each one's shape, with `BATCH` and `PAST` in it."""
    bounds: dict[str, int]
    """What the option `max` gives `BATCH`, `LENGTH` and `PAST`, under any of the file's names for them."""

    @classmethod
    def of(cls, graph: TaskGraph, path: Path, options: Options, head_size: int | None) -> "Decoder":
        """`head_size` is for a file that leaves the last axis of its caches open."""
        inputs = graph.inputs
        caches = {name: _cache_shape(value, head_size) for name, value in inputs.items() if name.startswith(_PAST)}
        if not caches or TOKEN_IDS not in inputs or _LOGITS not in graph.outputs:
            raise NoTask(f"it lacks input_ids, past_key_values or logits, so it cannot generate; {EXPORT_WITH_CACHE}")
        if others := [name for name in inputs if name not in (TOKEN_IDS, _BRANCH, *_FROM_SHAPES, *caches)]:
            raise NoTask(f"generation cannot fill the input {quote(others[0])}; give it a value with fix")
        if lost := [name for name in caches if _present(name) not in graph.outputs]:
            raise NoTask(f"no output {quote(_present(lost[0]))} follows its cache's input; {EXPORT_WITH_CACHE}")
        if len(sizes_of(inputs[TOKEN_IDS])) != 2:
            raise NoTask(f"its input_ids are not [batch, length]; {EXPORT_WITH_CACHE}")
        axes = {
            BATCH: [(value, 0) for name, value in inputs.items() if name != _BRANCH and sizes_of(value)],
            LENGTH: [(inputs[name], 1) for name in (TOKEN_IDS, "position_ids") if name in inputs],
            PAST: [(inputs[name], shape.index(PAST)) for name, shape in caches.items()]
            + [(inputs[name], 1) for name in ("attention_mask",) if name in inputs],
        }
        bounds = {}
        for symbol, places in axes.items():
            names = {name for value, axis in places if axis < len(sizes_of(value)) for name in names_of(value, axis)}
            if given := [options.max[name] for name in names & options.max.keys()]:
                bounds[symbol] = min(given)
        if sizes_of(inputs[TOKEN_IDS])[1] == 1 and _BRANCH not in inputs:
            bounds[LENGTH] = 1
        types = {name: value.type.tensor_type.elem_type for name, value in inputs.items()}
        return cls(path, options, types, caches, bounds)

    @property
    def is_narrow(self) -> bool:
        return not {TensorProto.FLOAT16, TensorProto.BFLOAT16}.isdisjoint(self.types.values())

    def logits(self, ids: list[int], from_cache: bool = False) -> NDArray[np.float32]:
        """At each position, by the interpreter. `from_cache` takes the side of a merged file that reads the cache."""
        values: dict[str, Any] = {
            TOKEN_IDS: [ids],
            "attention_mask": [[1] * len(ids)],
            "position_ids": [range(len(ids))],
            _BRANCH: [from_cache],
        }
        for name, shape in self.caches.items():
            values[name] = np.zeros([{BATCH: 1, PAST: 0}[size] if isinstance(size, str) else size for size in shape])
        inputs = {name: np.array(values[name], helper.tensor_dtype_to_np_dtype(t)) for name, t in self.types.items()}
        options = self.options
        if _BRANCH in inputs:
            options = replace(options, fix=options.fix | {_BRANCH: (int(inputs.pop(_BRANCH)[0]),)})
        with np.errstate(all="ignore"):
            return np.asarray(planner.interpret(self.path, options, inputs)[_LOGITS][0], np.float32)

    def takes_several_tokens(self) -> bool:
        """Older merged files traced the side that reads the cache with one token, which left out the causal mask."""
        if _BRANCH not in self.types:
            return True
        try:
            usual, cached = (self.logits([1, 2, 3], from_cache) for from_cache in (False, True))
        except PlannerError:
            return False
        return usual.shape == cached.shape and bool(np.linalg.norm(usual - cached) <= 1e-4 * np.linalg.norm(usual))

    def rewrite(self, graph: TaskGraph) -> list[onnx.ValueInfoProto]:
        """Turn the file's graph into the task's, and give the outputs that it is to have."""
        graph.take_branch(_BRANCH)
        _narrow_head(graph)
        for name in list(graph.inputs):
            graph.remove_input(name)
        graph.declare_input(TOKEN_IDS, TensorProto.INT64, [BATCH, LENGTH])
        for name, shape in self.caches.items():
            graph.declare_input(name, self.types[name], shape)
        for name, element_type in _SETTINGS.items():
            graph.declare_input(name, element_type, [BATCH])
        cache, shape = next(iter(self.caches.items()))
        past = graph.add("SizeAlong", cache, axis=shape.index(PAST))
        for name, stage in _FROM_SHAPES.items():
            if name in self.types:
                graph.add(stage, TOKEN_IDS, past, output=name, type=self.types[name])
        if _BRANCH in self.types:
            graph.add("Constant", output=_BRANCH, value=helper.make_tensor("", self.types[_BRANCH], [1], [1]))
        graph.add("ChooseToken", _LOGITS, *_SETTINGS, output=NEXT_TOKEN)
        types = {NEXT_TOKEN: TensorProto.INT64} | {_present(name): self.types[name] for name in self.caches}
        return [helper.make_tensor_value_info(name, element_type, None) for name, element_type in types.items()]


def _present(cache: str) -> str:
    return _PRESENT + cache.removeprefix(_PAST)


def _cache_shape(value: onnx.ValueInfoProto, head_size: int | None) -> list[int | str]:
    sizes = sizes_of(value)[1:]
    if sizes.count(None) == 2 and sizes[-1] is None:
        sizes[-1] = head_size
    if sizes.count(None) != 1:
        raise NoTask(f"the cache {quote(value.name)} does not vary in just its batch and length; {EXPORT_WITH_CACHE}")
    return [BATCH, *(size or PAST for size in sizes)]


def _narrow_head(graph: TaskGraph) -> None:
    """Give the product that makes the logits only the last position. For a prompt, that saves much work and memory."""
    varying, producers = set(graph.inputs), {}
    for node in graph.nodes:
        producers.update(dict.fromkeys(node.output, node))
        if not varying.isdisjoint(names_read(node)):
            varying.update(filter(None, node.output))
    name = _LOGITS
    while (producer := producers.pop(name, None)) and len(read := varying.intersection(producer.input)) == 1:
        (name,) = read
        if producer.op_type in ("MatMul", "MatMulNBits") and name not in producer.input[1:]:
            producer.input[0] = graph.add("LastPosition", name)
        if producer.op_type not in _AFTER_THE_HEAD:
            return
