"""Pairs the inputs that a sequence keeps with the outputs that replace them, and lays out their slots."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from planner.errors import InvalidOptions
from planner.ir.dtypes import DType
from planner.options import Options
from planner.plan import Port
from planner.plan.formula import describe, evaluate, symbols_in
from planner.plan.model_plan import ModelPlan
from planner.plan.state import Carried, State

DEFAULT_SLOTS = 256
DEFAULT_IDLE_SECONDS = 60
_REGION_BYTES = {True: 1 << 30, False: 256 << 20}
"""What a default number of slots stays within, by whether an option asks for sequences."""
_ALIGNMENT = 16
_CACHE_INPUT = re.compile(r"past_key_values(\..+)")

Pairs = dict[str, str | None]
"""Each input that is kept, with the output that replaces it."""


def with_state(model: ModelPlan, options: Options, batch: str | None, sequences_only: bool) -> ModelPlan:
    """`batch` is the symbol that most likely counts rows.

    State that no option asks for never costs a model its place: under a tight memory budget it is left out.
    """
    pairs = state_pairs(options, model.inputs, model.outputs)
    asked = bool(options.state or options.sequences or sequences_only)
    if not pairs and (options.sequences or options.sequence_idle):
        raise InvalidOptions("the model has no state for sequences to keep; name it with state=INPUT:OUTPUT")
    if not pairs or options.sequences == 0:
        return model
    rows = batch if any(batch in port.shape for port in model.inputs if port.name not in pairs) else None
    dims = {symbol.name: 1 if symbol.name == rows else symbol.high for symbol in model.symbols}
    for symbol in (symbol for plan in model.extra if asked for symbol in plan.limits):
        if symbol.name in dims and symbol.name != rows:  # A slot then holds whatever a request may send.
            dims[symbol.name] = max(dims[symbol.name], symbol.high)
    ports = {port.name: port for port in model.inputs}
    sizes = {name: _slot_bytes(ports[name], dims) for name in pairs}
    budget = min(_REGION_BYTES[asked], (model.target.workspace_limit or math.inf) / 2)
    most = model.target.max_buffer_bytes // max(sizes.values())
    slots = options.sequences or max(min(DEFAULT_SLOTS, most, int(budget // sum(sizes.values()))), 1)
    if not asked and (model.target.workspace_limit or not most):
        note = "it runs no sequences, because memory is tight; the option sequences asks for them"
        return replace(model, notes=(*model.notes, note))
    if slots > most:
        raise InvalidOptions(
            f"the state of {slots} sequences does not fit the device's largest buffer; use sequences={most} or fewer"
        )
    carried, end = _laid_out(pairs, sizes, slots, model.target.max_buffer_bytes)
    idle = options.sequence_idle or DEFAULT_IDLE_SECONDS
    state = State(carried, slots, end, idle, rows, _most_positions(model, pairs, dims))
    note = (
        f"up to {slots} sequences keep {listed(list(pairs))} on the device, in {sum(sizes.values())} bytes each, "
        f"until they have been idle for {idle:g} s"
    )
    return replace(model, state=state, notes=(*model.notes, note))


def state_pairs(options: Options, inputs: Sequence[Port], outputs: Sequence[Port]) -> Pairs:
    """Those that the option `state` names, and a decoder's caches, which pair up by their names."""
    given, results = ({port.name: port for port in ports} for ports in (inputs, outputs))
    pairs: Pairs = {}
    for name, port in given.items():
        if (result := results.get(_present(name) or "")) and _can_replace(port, result):
            pairs[name] = result.name
    named: Pairs = {}
    for text in options.state:
        name, output = _split(text, given, results)
        if named.setdefault(name, output) != output:
            raise InvalidOptions(f"state names the input {name!r} twice; keep one")
        if output and not _can_replace(given[name], results[output]):
            raise InvalidOptions(
                f"state feeds output {output!r}, {_form(results[output])}, to input {name!r}, {_form(given[name])}; "
                "pair tensors of one type and shape"
            )
    return pairs | named


def kept_inputs(options: Options, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Those that `state_pairs` would pair, as far as their names tell."""
    named = {_split(text, inputs, outputs)[0] for text in options.state}
    return [name for name in inputs if name in named or _present(name) in outputs]


def _present(name: str) -> str | None:
    found = _CACHE_INPUT.fullmatch(name)
    return found and f"present{found[1]}"


def _split(text: str, inputs: Collection[str], outputs: Collection[str]) -> tuple[str, str | None]:
    """Names can hold colons themselves, as TensorFlow's do."""
    if text in inputs:
        return text, None
    for colon in re.finditer(":", text):
        name, output = text[: colon.start()].strip(), text[colon.end() :].strip()
        if name in inputs and output in outputs:
            return name, output
    raise InvalidOptions(
        f"state holds {text!r}; write INPUT:OUTPUT or INPUT, from the inputs {listed(list(inputs), 12)} "
        f"and the outputs {listed(list(outputs), 12)}"
    )


def _can_replace(port: Port, result: Port) -> bool:
    if (port.dtype, port.strings, len(port.shape)) != (result.dtype, result.strings, len(result.shape)):
        return False
    sizes = zip(port.shape, result.shape, strict=True)
    return all(one == other for one, other in sizes if isinstance(one, int) and isinstance(other, int))


def _form(port: Port) -> str:
    return f"{'strings' if port.strings else port.dtype} [{', '.join(map(describe, port.shape))}]"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def _slot_bytes(port: Port, dims: Mapping[str, int]) -> int:
    size = math.prod(evaluate(size, dims) for size in port.shape) * DType(port.dtype).size
    return _rounded_up(max(size, 1), _ALIGNMENT)


def _laid_out(pairs: Pairs, sizes: Mapping[str, int], slots: int, buffer: int) -> tuple[tuple[Carried, ...], int]:
    carried, end = [], 0
    for name, output in pairs.items():
        if end % buffer + slots * sizes[name] > buffer:
            end = _rounded_up(end, buffer)
        carried.append(Carried(name, output, end, sizes[name]))
        end += slots * sizes[name]
    return tuple(carried), end


def _most_positions(model: ModelPlan, pairs: Pairs, dims: Mapping[str, int]) -> int:
    plain = {size for port in model.inputs if port.name not in pairs for size in port.shape}
    kept = (size for port in model.inputs if pairs.get(port.name) for size in port.shape if size not in plain)
    return min((dims[name] for size in kept for name in symbols_in(size)), default=0)


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step
