"""Plans a model that only ever runs in sequences so that its caches grow in place, and chooses its bounds.

A sequence is one row, so the graph is imported for a batch of one. The packed-batch rewrite is the proof.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from planner.compiler.assembly import port
from planner.compiler.bounds import over_limit, why_lowered, workspace_budget
from planner.compiler.stages import RunStage
from planner.compiler.state import DEFAULT_IDLE_SECONDS, kept_inputs, listed, state_pairs
from planner.errors import InvalidOptions, PlannerError
from planner.importer.dimensions import Bounds, Dimensions, Revised
from planner.importer.inputs import request_inputs
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile, text
from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, Expr, NewName, PastName, symbol, variable, walk
from planner.ir.graph import Graph
from planner.ir.interpreter import Space
from planner.ir.primitives import Input
from planner.ir.rewrite import substitute
from planner.ir.tensor import Tensor
from planner.layout.precision import IN_HALVES
from planner.options import Options, written
from planner.packed_batch import Caches, NotPackable, PackedGraph, pack_rows
from planner.plan import Plan
from planner.plan.model_plan import Batching
from planner.plan.state import Cache, State
from planner.simplify.masks import fold_masks
from planner.target import Target

DEFAULT_POSITIONS = 2048
MOST_POSITIONS = 1 << 20
DEFAULT_CHUNK = 256
"""New tokens of one sequence in one step. A longer prompt takes several steps."""
DEFAULT_SLOTS = 64
_CHUNKS_IN_A_STEP = 2
"""So that a whole chunk leaves room for a token of every other sequence."""
_REGION_BYTES = {"cpu": 2 << 30, "gpu": 4 << 30}
"""What a default number of slots stays within."""
_FEWEST_POSITIONS = 256
_SHORTEST_CHUNK = 16
"""With `_FEWEST_POSITIONS`, how far the defaults are lowered to save memory."""
_TYPICAL_ROWS = (64, 16, 4, 1)
_TYPICAL_PROMPT = 128

PlanRun = Callable[[Graph, Callable[[Graph], PackedGraph]], RunStage]


@dataclass(frozen=True)
class InPlace:
    """The general plan's run, and the model as its callers see it: with no caches among its ports, and no past."""

    run: RunStage
    caches: Caches
    dimensions: Dimensions
    ports: Graph
    batching: Batching
    reason: str
    """Why a sequence can be no longer."""

    @property
    def typical_shapes(self) -> list[dict[str, int]]:
        """A prompt, and steps of one token for many sequences down to one."""
        packed = self.run.packed
        assert packed is not None
        batch, length, most = self.batching.symbol, str(packed.length.value), min(self.caches.slots, packed.rows.high)
        prompt = {batch: 1, length: min(_TYPICAL_PROMPT, packed.length.high)}
        return [prompt, *({batch: rows, length: 1} for rows in dict.fromkeys(min(n, most) for n in _TYPICAL_ROWS))]

    def state(self, plan: Plan, options: Options) -> State:
        caches = tuple(Cache(name, output, output) for name, output in self.caches.pairs.items())
        idle, most = options.sequence_idle or DEFAULT_IDLE_SECONDS, self.caches.most_positions
        return State((), self.caches.slots, plan.memory.state, idle, self.batching.symbol, most, caches)

    def note(self, state: State) -> str:
        return (
            f"up to {state.slots} sequences grow {listed(list(self.caches.pairs))} in place on the device, in "
            f"{state.bytes // state.slots} bytes each, to at most {state.most_positions} positions ({self.reason})"
        )


def plan_in_place(
    file: ModelFile, options: Options, declared: Dimensions, target: Target, precision: str, plan_run: PlanRun
) -> InPlace:
    """Raises `NotPackable` unless every input that sequences keep is a cache."""
    row = _Row(file, options, declared)
    region = min(_REGION_BYTES[target.kind], (target.workspace_limit or 1 << 62) // 2)
    most_slots = DEFAULT_SLOTS
    while True:
        graph = row.imported()
        pairs = row.pairs(graph)
        by_position = [_bytes_at_one_position(t, row.past_symbol, precision) for t in graph.inputs if t.name in pairs]
        slot_bytes = row.positions.high * sum(stored for stored, _ in by_position)
        fitting = target.max_buffer_bytes // (row.positions.high * max(widest for _, widest in by_position))
        wanted = options.sequences or 1
        is_large = wanted * slot_bytes > region and (target.workspace_limit or not options.sequences)
        if (fitting < wanted or is_large) and row.halve_positions():
            continue
        if fitting < wanted:
            advice = f"sequences={fitting} or fewer, or " * bool(fitting) + f"a lower max on {row.past_place}"
            raise InvalidOptions(
                f"a cache of {wanted} sequences of {row.positions.high} positions does not fit the device's largest "
                f"buffer; use {advice}"
            )
        slots = options.sequences or max(min(most_slots, fitting, region // slot_bytes), 1)
        caches, length = Caches(pairs, row.past_symbol, slots), row.length_symbol
        batch = symbol(row.batch, 0, row.rows.high)
        ports = _ports(graph, pairs, batch)
        most_rows = batch.high if row.rows.given else min(slots, batch.high * length.high)
        run = plan_run(graph, partial(pack_rows, length=length, batch=batch, most_rows=most_rows, caches=caches))
        limit = target.workspace_limit
        room = replace(target, workspace_limit=limit and max(limit - slots * slot_bytes, limit // 2))
        if run.workspace() > (budget := workspace_budget(room)) or over_limit(run, room):
            fewer_slots, most_slots = slots > 1 and not options.sequences, max(slots // 2, 1)
            if row.halve_chunk(why_lowered(budget)) or fewer_slots:
                continue
        batching = Batching(row.batch, {t.name: 0 for t in ports.inputs}, dict.fromkeys(ports.outputs, 0))
        return InPlace(run, caches, row.of_a_step(), ports, batching, row.positions.reason)


class _Row:
    """One sequence's step, whose sizes are its past and its new tokens."""

    def __init__(self, file: ModelFile, options: Options, declared: Dimensions) -> None:
        self.file, self.options, self.dimensions = file, options, declared.copy()
        ranks = {text(v.name): len(v.type.tensor_type.shape.dim) for v in request_inputs(file, options)}
        self.kept = kept_inputs(options, list(ranks), [text(value.name) for value in file.proto.graph.output])
        if not self.kept:
            raise NotPackable("no input is kept")
        varying = {
            name: [place for axis in range(1, rank) if (place := f"{name}.{axis}") not in declared.fixed]
            for name, rank in ranks.items()
        }
        for name, places in varying.items():
            if not ranks[name] or declared.fixed.get(f"{name}.0", 1) != 1 or f"{name}.0" in declared.sums:
                raise NotPackable(f"input {name!r} does not have the batch as its first axis")
            if not declared.sums.keys().isdisjoint(places):
                raise NotPackable(f"input {name!r} is not one value for each token or each row")
            if name in self.kept and not places:
                raise NotPackable(f"input {name!r} has no axis that grows")
        self.past_place = varying[self.kept[0]][0]
        self.length_place = next((p for name, own in varying.items() if name not in self.kept for p in own), "")
        if not self.length_place:
            raise NotPackable("the number of new tokens is fixed")
        self.batch = self._one_symbol([f"{name}.0" for name in ranks])
        past = self._one_symbol([varying[name][0] for name in self.kept])
        length, bounds = self.dimensions.synonyms[self.length_place], self.dimensions.bounds
        if len({self.batch, past, length}) < 3:
            raise NotPackable("the file gives one name to two of the batch, the past and the new tokens")
        rows = bounds[self.batch]
        self.rows = rows if rows.given and rows.high > 1 else Bounds(0, _CHUNKS_IN_A_STEP)
        self.chunk = replace(bounds[length] if bounds[length].given else Bounds(0, DEFAULT_CHUNK), low=1)
        self.positions = replace(bounds[past], given=True) if bounds[past].is_from_max else Bounds(0, DEFAULT_POSITIONS)
        if self.positions.high > MOST_POSITIONS:
            advice = written("max", {self.past_place: MOST_POSITIONS}, {})
            raise InvalidOptions(f"a cache cannot hold {self.positions.high} positions; use {advice} or less")
        bounds[self.batch] = Bounds(1, 1, True)
        marked = {past: PastName(past), length: NewName(length)}
        self.dimensions.synonyms = {name: marked.get(own, own) for name, own in self.dimensions.synonyms.items()}

    def _one_symbol(self, places: list[str]) -> str:
        """Exporters may name each of these axes apart, or fix the batch at 1."""
        dimensions = self.dimensions
        for place in places:
            if dimensions.fixed.pop(place, None) is not None:
                dimensions.synonyms[place], dimensions.bounds[place] = place, Bounds(0, _CHUNKS_IN_A_STEP)
            if dimensions.synonyms[place] != dimensions.synonyms[places[0]]:
                with suppress(Revised):
                    dimensions.unify(dimensions.synonyms[places[0]], dimensions.synonyms[place])
        return dimensions.synonyms[places[0]]

    @property
    def past_symbol(self) -> Expr:
        return symbol(self.dimensions.synonyms[self.past_place], 0, self.positions.high - 1)

    @property
    def length_symbol(self) -> Expr:
        return symbol(self.dimensions.synonyms[self.length_place], 1, min(self.chunk.high, self.positions.high))

    def imported(self) -> Graph:
        """The graph within bounds at which all of its conditions hold, so that it has none left."""
        while True:
            past, length = self.past_symbol, self.length_symbol
            if not (past.symbols and length.symbols):
                raise NotPackable("its bounds allow only one token at a time")
            trial = self.dimensions.copy()
            trial.bounds |= {size.value: Bounds(size.low, size.high, reason="") for size in (past, length)}
            try:
                graph = import_graph(self.file, self.options, trial)
            except PlannerError as error:
                raise NotPackable(f"for one sequence, {error}") from error
            if not graph.flow.is_straight:
                raise NotPackable("the graph branches, loops or measures a size as it runs")
            found = [trial.bounds.get(size.value) for size in (past, length)]
            if found[1] and found[1].low == 1 < found[1].high < length.high:
                self.chunk = found[1]
                continue
            if not all(b and (b.low, b.high) == (s.low, s.high) for b, s in zip(found, (past, length), strict=True)):
                raise NotPackable("the graph does not take every past with every number of new tokens")
            for tensor in graph.inputs:
                if not tensor.symbols <= {past if tensor.name in self.kept else length}:
                    raise NotPackable(f"input {tensor.name!r} is not one value for each token or each row")
            fold_masks(graph)
            conditions = graph.requirements | _lookups(graph, past + length)
            if (limit := _longest_sequence(conditions, past, length)) is None:
                self.dimensions, graph.requirements = trial, {}
                return graph
            self.positions = limit

    def pairs(self, graph: Graph) -> dict[str, str]:
        inputs = [port(tensor.name, tensor, "") for tensor in graph.inputs]
        pairs = state_pairs(self.options, inputs, [port(name, tensor, "") for name, tensor in graph.outputs.items()])
        if lone := [name for name in self.kept if not pairs.get(name)]:
            raise NotPackable(f"no output takes the place of input {lone[0]!r}")
        return {name: output for name, output in pairs.items() if output}

    def halve_positions(self) -> bool:
        if self.positions.given or self.positions.high // 2 < _FEWEST_POSITIONS:
            return False
        self.positions = Bounds(0, self.positions.high // 2, reason="a default, lowered to fit the device's memory")
        return True

    def halve_chunk(self, reason: str) -> bool:
        if self.chunk.given or self.length_symbol.high // 2 < _SHORTEST_CHUNK:
            return False
        self.chunk = Bounds(1, self.length_symbol.high // 2, reason=reason)
        return True

    def of_a_step(self) -> Dimensions:
        step, length = self.dimensions.copy(), self.length_symbol
        step.synonyms = {name: str(own) for name, own in step.synonyms.items()}
        fixed = {str(name): bounds for name, bounds in step.bounds.items() if bounds.low == bounds.high}
        step.bounds = fixed | {self.batch: self.rows, str(length.value): replace(self.chunk, high=length.high)}
        return step


def _longest_sequence(conditions: Mapping[Expr, str], past: Expr, length: Expr) -> Bounds | None:
    """The limit that the graph's conditions set, as a table of positions does, or None if they hold throughout."""
    last = variable("last", past.high + 1)
    limits, unproved = [], []
    for condition, message in conditions.items():
        on_total = substitute(condition, {past: last + 1 - length})
        holds = np.zeros(1, bool) if on_total.symbols else Space([last], {}, {}).full(on_total)
        if not (longest := int(holds.sum())) or not holds[:longest].all():
            unproved.append(message)
        elif longest < holds.size:
            limits.append(Bounds(0, longest, reason=f"limited by the graph: {message}"))
    if unproved and not limits:  # Within a limit, they may well hold.
        raise NotPackable(f"it may not take every past with every number of new tokens: {unproved[0]}")
    return min(limits, key=lambda limit: limit.high, default=None)


def _lookups(graph: Graph, total: Expr) -> dict[Expr, str]:
    """The conditions under which positions that follow from sizes stay within their tables."""
    conditions = {}
    for tensor in graph.tensors():
        for check in (e for e in walk(tensor.op.expressions) if e.op == "checked" and e.args[0] is TRUE):
            position = scalar.as_index(check.args[1])
            reach = None if position is None else index.greatest(position)
            if reach is not None and (reach - total).op == "const":
                conditions[scalar.less(reach, check.args[2])] = check.value
    return conditions


def _bytes_at_one_position(cache: Tensor, past: Expr, precision: str) -> tuple[int, int]:
    """As it is likely to be stored, and if it must keep the file's type."""
    elements, dtype = int(substitute(cache.size, {past: ONE})), cache.stored_as
    halved = precision in IN_HALVES and dtype is DType.F32
    return max(elements * (2 if halved else dtype.size), 1), max(elements * dtype.size, 1)


def _ports(row: Graph, pairs: Mapping[str, str], batch: Expr) -> Graph:
    """A graph of nothing but the inputs and outputs of a batch."""

    def batched(name: str, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (ONE,):
            raise NotPackable(f"output {name!r} does not have the batch as its first axis")
        return Tensor((batch, *tensor.shape[1:]), tensor.dtype, Input(), name)

    inputs = [batched(tensor.name, tensor) for tensor in row.inputs if tensor.name not in pairs]
    return Graph(inputs, {name: batched(name, t) for name, t in row.outputs.items() if name not in pairs.values()})
