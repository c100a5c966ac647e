"""The stages that turn one imported graph into ordered kernels."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from planner.fusion.fuser import fuse
from planner.fusion.moments import explain_norms
from planner.ir.expr import SharingName
from planner.ir.graph import Graph, in_order, static_tensors
from planner.ir.index import value_at
from planner.ir.primitives import Constant, Input
from planner.ir.tensor import Tensor
from planner.kernels.bands import kernels_of_bands
from planner.kernels.lowering import Faults, Lowered, Sizes, lower
from planner.kernels.overflow import with_overflow_check
from planner.kernels.patches import kernels_of_patches
from planner.kernels.writer.source import MOST_SCALARS
from planner.layout import choose_layout
from planner.layout.precision import IN_HALVES
from planner.memory.lifetimes import Lifetimes
from planner.memory.ordering import lowest_peak_with
from planner.memory.peak import with_lower_peak
from planner.memory.weights import PrepareStage, weights_read_by
from planner.options import LARGEST_DIMENSION
from planner.packed_batch import PackedGraph
from planner.plan.formula import TOKENS
from planner.plan.steps import Measured, Step, with_largest_sizes
from planner.simplify import simplify
from planner.simplify.constants import fold_constants
from planner.simplify.duplicates import Canonical
from planner.simplify.norms import join_norms
from planner.target import Target

log = logging.getLogger("planner.stages")
"""At the DEBUG level, prints the result of each stage."""


@dataclass(frozen=True)
class Shared:
    """What makes a model's plans read one copy of the weights."""

    weights: Canonical = field(default_factory=Canonical)
    by_winograd: dict[str, bool] = field(default_factory=dict)
    """Whether each convolution uses Winograd's algorithm, which packs its weights in another order."""


@dataclass(frozen=True)
class RunStage:
    graph: Graph
    results: dict[str, Tensor]
    """The outputs as the file defines them; `graph.outputs` has the tensors that own their memory."""
    values: list[Tensor]
    """The file's tensors that depend on an input."""
    kernels: list[Lowered]
    lifetimes: Lifetimes
    """Of the `aux` tensors."""
    weights: list[Tensor]
    faults: Faults
    sizes: Sizes
    packed: PackedGraph | None
    steps: tuple[Step, ...] = ()
    measured: tuple[Measured, ...] = ()
    readings: Tensor | None = None
    """These three are as in `Plan`, but that segments count in run kernels alone."""

    @property
    def user(self) -> list[Tensor]:
        status = [self.faults.status] if self.faults.messages else []
        sizes = [self.sizes.tensor] if self.sizes.symbols and self.kernels else []
        readings = [self.readings] if self.readings else []
        tables = self.packed.tables if self.packed else []
        return list(
            dict.fromkeys([*sizes, *status, *readings, *tables, *self.graph.inputs, *self.graph.outputs.values()])
        )

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return self.packed.caches if self.packed else ()

    def with_tokens(self, dims: Mapping[str, int]) -> dict[str, int]:
        """The sizes of a batch whose rows all have one length."""
        packed = self.packed
        return {**dims, TOKENS: dims[packed.rows.value] * dims[packed.length.value]} if packed else dict(dims)

    def workspace(self, dims: Mapping[str, int] | None = None) -> int:
        """With no `dims`, at the bounds, which for a packed batch are its most rows and tokens."""
        unbounded = [replace(one, high=LARGEST_DIMENSION) if one.derived else one for one in self.measured]
        sizes = None if dims is None else with_largest_sizes(unbounded, self.with_tokens(dims))

        def size(tensor: Tensor) -> int:
            own = sizes
            if sizes and (measured := _sharing_for(tensor, unbounded)):
                own = with_largest_sizes(measured, sizes)
            return max(value_at(tensor.size, own), 0) * tensor.stored_as.size

        # The sizes' few bytes would halve a default bound that fills the budget exactly.
        return self.lifetimes.peak(size) + sum(size(tensor) for tensor in self.user if tensor is not self.sizes.tensor)


def _sharing_for(tensor: Tensor, measured: Sequence[Measured]) -> list[Measured]:
    """Where a tensor has some of the symbols that share a bound, it is largest with the others at 1. Else empty."""
    own = {symbol.value for symbol in tensor.size.symbols if isinstance(symbol.value, SharingName)}
    bounds = {name.bound for name in own}
    return [replace(s, most=1) if s.bound in bounds and s.name not in own else s for s in measured] if own else []


def plan_run(
    graph: Graph,
    target: Target,
    precision: str,
    shared: Shared,
    fused: bool,
    pack: Callable[[Graph], PackedGraph] | None = None,
    whole: tuple[Faults, Sizes] | None = None,
) -> RunStage:
    """With `pack`, the graph is that of one row, and the result that of a packed batch.

    The graph has no steps. If it is a piece of one that has, `whole` is what all pieces share.
    """
    log.debug("imported:\n%s", graph)
    results, values = dict(graph.outputs), _values(graph)
    on_tensor_cores = fused and target.tensor_cores and precision != "fp32"
    if fused:
        simplify(graph, on_tensor_cores)
    log.debug("simplified:\n%s", graph)
    packed = pack(graph) if pack else None
    if packed:
        graph = packed.graph
        fold_constants(graph)
        # Simplifying can make one tensor serve under several names, so each output gets a record of its own.
        results = {name: replace(tensor, name=name) for name, tensor in graph.outputs.items()}
        values = [packed.counterparts.get(tensor, tensor) for tensor in values]
        # A plan has no symbol for the past of a cache.
        known = {packed.rows, packed.length, packed.tokens}
        values = [tensor for tensor in values if tensor.size.symbols <= known] if packed.caches else values
        # A step of a few tokens is bound by its launches. But in fp8, a norm's kernel also finds its rows' scales.
        if packed.caches and on_tensor_cores and precision != "fp8":
            join_norms(graph, copy_rows=precision == "tf32")
        log.debug("packed:\n%s", graph)
    given = [*graph.inputs, *(packed.tables if packed else ())]
    norms_apart = choose_layout(graph, target, precision, shared.by_winograd, fused)
    static = static_tensors(graph.tensors()).difference(graph.outputs.values())
    shared.weights.merge(graph, static.__contains__)
    log.debug("laid out:\n%s", graph)
    weights, faults = dict.fromkeys(weights_read_by(graph)), whole[0] if whole else Faults()
    stored = list(graph.outputs.values())
    groups = fuse(stored, {*given, *weights}, _most_arguments(target), fused, on_tensor_cores)
    explain_norms(groups, norms_apart)
    log.debug(
        "fused:\n%s",
        "\n".join(f"{group.kind} {group.tensors}" for group in groups) if log.isEnabledFor(logging.DEBUG) else "",
    )
    shapes = [size for tensor in (*graph.inputs, *graph.tensors()) for size in tensor.shape]
    sizes = whole[1] if whole else Sizes((packed.rows, packed.length, packed.tokens) if packed else shapes)
    kernels = [lower(group, target, precision, weights, faults, sizes) for group in groups]
    if precision in IN_HALVES:
        kernels = [with_overflow_check(kernel, target, faults) for kernel in kernels]
        weights |= dict.fromkeys(k.tensors[k.spec.overflow.code] for k in kernels if k.spec.overflow)
    elsewhere = {
        *given,
        *graph.outputs.values(),
        *weights,
        faults.status,
        sizes.tensor,
        *(packed.caches if packed else ()),
    }

    def is_aux(tensor: Tensor) -> bool:
        return tensor not in elsewhere

    join = kernels_of_bands if target.kind == "cpu" else kernels_of_patches
    joined = join(kernels if fused else [], target, is_aux, _most_arguments(target))
    ordered = lowest_peak_with(joined.best, kernels, is_aux)
    if fused and target.kind == "cpu" and not whole:
        ordered = with_lower_peak(ordered, kernels, joined.savings, is_aux, target)
    kernels, lifetimes = ordered
    read = dict.fromkeys(tensor for kernel in kernels for tensor in kernel.reads if tensor in weights)
    return RunStage(graph, results, values, kernels, lifetimes, list(read), faults, sizes, packed)


def plan_prepare(weights: Collection[Tensor], target: Target) -> PrepareStage:
    """The work that turns the file's constants into the weights that run kernels read."""
    originals = {tensor for tensor in in_order(weights) if isinstance(tensor.op, Constant)}
    groups = fuse(weights, originals, _most_arguments(target))
    return PrepareStage.of([lower(group, target, "fp32", (), None) for group in groups], weights, target)


def _values(graph: Graph) -> list[Tensor]:
    dynamic: set[Tensor] = set()
    for tensor in graph.tensors():
        if isinstance(tensor.op, Input) or not dynamic.isdisjoint(tensor.sources):
            dynamic.add(tensor)
    return [tensor for tensor in graph.named if tensor in dynamic]


def _most_arguments(target: Target) -> int:
    """An OpenCL argument is a buffer and an offset. Long lists also slow compilers, so there is a ceiling."""
    return min(max((target.max_argument_bytes - 4 * MOST_SCALARS) // 16, 8), 64)
