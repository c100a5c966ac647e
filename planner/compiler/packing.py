"""Decides whether a model's rows can differ in length within a batch, and states that in its plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from planner.compiler.bounds import over_limit, workspace_budget
from planner.compiler.request_ranges import add_seeds, join_rows_ranges
from planner.compiler.stages import RunStage
from planner.errors import PlannerError
from planner.importer.dimensions import Dimensions
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile
from planner.ir.expr import ONE
from planner.ir.graph import Graph
from planner.ir.rewrite import substitute
from planner.ir.tensor import Tensor
from planner.kernels.formulas import formula
from planner.options import Options
from planner.packed_batch import NotPackable, PackedGraph, pack_rows
from planner.plan import Kernel, Packing, Plan, Port
from planner.plan.formula import TOKENS, Apply, Formula
from planner.plan.model_plan import Batching
from planner.target import Target

MOST_ROWS = 256
"""In a packed batch, unless an option bounds the batch."""
_MOST_GROWTH = 1.1
"""Of a workspace that is over the budget, for the sake of packing."""


def one_row(
    file: ModelFile, options: Options, dimensions: Dimensions, whole: Graph, batching: Batching
) -> tuple[Graph, Callable[[Graph], PackedGraph]]:
    """The graph for a batch of one, and what packs it once it is simplified. Both raise `NotPackable`.

    `whole` is the graph for any batch, of which `batching` is proved.
    """
    symbols = {s.value: s for tensor in whole.inputs for size in tensor.shape for s in size.symbols}
    batch = symbols.pop(batching.symbol)
    if len(symbols) != 1:
        raise NotPackable(f"its rows vary in {len(symbols)} dimensions, not in one")
    (length,) = symbols.values()
    for name, axis in (*batching.input_axes.items(), *batching.output_axes.items()):
        if axis:
            raise NotPackable(f"{name!r} has the batch on axis {axis}, not first")
    alone = dimensions.bound_to({batching.symbol: 1})
    try:
        graph = import_graph(file, options, alone)
    except PlannerError as error:
        raise NotPackable(f"with a batch of one, {error}") from error
    shapes = {name: tuple(substitute(s, {batch: ONE}) for s in t.shape) for name, t in whole.outputs.items()}
    alike = shapes == {name: tensor.shape for name, tensor in graph.outputs.items()}
    if not alike or alone.bounds[length.value] != dimensions.bounds[length.value]:
        raise NotPackable("the graph treats a batch of one apart")
    graph.requirements |= whole.requirements
    most_rows = batch.high if dimensions.bounds[batching.symbol].given else MOST_ROWS
    if batching.whole_requests:
        add_seeds(graph)

    def pack(simplified: Graph) -> PackedGraph:
        packed = pack_rows(simplified, length, batch, most_rows)
        if batching.whole_requests:
            join_rows_ranges(packed)
        return packed

    return graph, pack


def check_room(packed: RunStage, plain: Callable[[], RunStage], target: Target) -> None:
    """Raise `NotPackable` where packing would cost the model its bounds. `plain` plans it unpacked, if need be."""
    if (needed := packed.workspace()) > workspace_budget(target) or over_limit(packed, target):
        usual = plain().workspace()
        if needed > (1 if target.workspace_limit else _MOST_GROWTH) * usual:
            raise NotPackable(
                f"packing them would take a workspace of {needed >> 20} MiB in place of {usual >> 20} MiB; "
                "lower bounds in the option max would make room"
            )


def packing_notes(packing: Packing | None, obstacle: str, pad: Sequence[str]) -> list[str]:
    """What the user should hear of it. `pad` has the symbols in which they asked for requests to merge."""
    if packing is not None:
        return [packing.note]
    if obstacle:
        return [f"only requests of equal sizes share a batch, because {obstacle}"]
    return ["pad changes nothing, because the model has no batch of independent rows that vary"] if pad else []


def with_packing(plan: Plan, packed: PackedGraph, whole: Graph) -> Plan:
    """The plan of a packed graph, with the ports of the graph for any batch, and with formulas in its symbols."""
    rows, length = str(packed.rows.value), str(packed.length.value)

    def restated(size: Formula) -> Formula:
        if isinstance(size, Apply):
            return Apply(size.op, tuple(map(restated, size.args)))
        return Apply("tokens", (rows, length)) if size == TOKENS else size

    def port(old: Port, tensor: Tensor) -> Port:
        return replace(old, shape=tuple(map(formula, tensor.shape)))

    def kernel(old: Kernel) -> Kernel:
        variants = tuple(replace(v, grid=(restated(v.grid[0]), *v.grid[1:])) for v in old.variants)
        size, flops, traffic = map(restated, (old.size, old.flops, old.traffic))
        return replace(old, variants=variants, size=size, flops=flops, traffic=traffic)

    tables = (table.name if table else None for table in (packed.starts, packed.owners, packed.slots, packed.pasts))
    most_rows = min([packed.rows.high, *(int(cache.shape[0]) for cache in packed.caches)])
    return replace(
        plan,
        inputs=tuple(port(old, t) for old, t in zip(plan.inputs, whole.inputs, strict=True)),
        outputs=tuple(port(old, whole.outputs[old.name]) for old in plan.outputs),
        kernels=tuple(map(kernel, plan.kernels)),
        tensors=tuple(replace(tensor, shape=tuple(map(restated, tensor.shape))) for tensor in plan.tensors),
        packing=Packing(rows, length, most_rows, packed.tokens.high, *tables),
    )
