"""Completes a refusal. A node that is refused hides those behind it, so the advice is tried to see what comes next."""

from dataclasses import replace
from itertools import product

import onnx

from planner.errors import InvalidModel, InvalidOptions
from planner.importer.dimensions import Dimensions
from planner.importer.inputs import request_inputs
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile
from planner.importer.refusals import Blocker, Refused, refusal
from planner.options import Options

_MOST_ROUNDS = 8
_TRIED_SIZES = (32, 224, 2, 1)


def completed(file: ModelFile, options: Options, first: Refused) -> Refused:
    """A refusal that also names what would stop the model after its advice is followed."""
    inputs, options = request_inputs(file, options), replace(options, hot=())
    lifted: list[Blocker] = []
    whole = refusal(lifted, inputs)
    for _ in range(_MOST_ROUNDS):
        if (found := _blockers_with(file, options, whole)) is None:
            break
        before, whole = whole, refusal([*lifted, *found], inputs)
        lifted = [blocker for blocker in whole.blockers if blocker not in whole.final]
        if len(whole.fix) < len(before.fix) or (whole.fix, whole.hot) == (before.fix, before.hot):
            break
    return whole if whole.blockers else first


def _blockers_with(file: ModelFile, options: Options, advice: Refused) -> tuple[Blocker, ...] | None:
    """What is refused when the advice is followed with made-up values. None if no such values make a valid graph."""
    values = {value.name: value for value in file.proto.graph.input}
    for first, size in product((1, 0) if advice.fix else (0,), _TRIED_SIZES if advice.hot else (0,)):
        trial = replace(options, fix=options.fix | {name: _made_up(values[name], first) for name in advice.fix})
        try:
            dimensions = Dimensions.declared(request_inputs(file, trial), trial)
            sizes = {name: min(size, b.high) for name, b in dimensions.bounds.items() if name in advice.hot}
            import_graph(file, trial, dimensions.bound_to(sizes))
        except Refused as error:
            return error.blockers
        except (InvalidModel, InvalidOptions):
            continue
        return ()
    return None


def _made_up(value: onnx.ValueInfoProto, first: int) -> tuple[int, ...]:
    """Ones, or else 0, 1, 2 and so on, which suits a list of axes."""
    kind = value.type.tensor_type
    if first or len(kind.shape.dim) != 1 or kind.elem_type == onnx.TensorProto.BOOL:
        return (first,)
    return tuple(range(max(kind.shape.dim[0].dim_value, 1)))
