"""From a fused group to a kernel's spec and the tensors that its parameters point to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from planner.fusion.group import Component, Group, Kind, Output
from planner.fusion.partners import column_in_pairs
from planner.fusion.tiles import assign_tiles
from planner.ir import index
from planner.ir.control import Assignment
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, node, variable, walk
from planner.ir.primitives import (
    Appended,
    Attention,
    ByteContract,
    Contract,
    Copy,
    Input,
    NormedContract,
    RaggedAttention,
    RowTable,
    TensorCoreRecurrence,
    Winograd,
)
from planner.ir.rewrite import binding, substitute, transform
from planner.ir.tensor import Tensor, extents
from planner.kernels.loop.columns import suits as suits_columns
from planner.kernels.spec import Parameter, RowRanges, Spec, Statement, Store
from planner.layout.fp8 import E4M3, before_rounding
from planner.layout.packing import uses_tensor_cores
from planner.layout.precision import operand_type
from planner.target import Target

_DISCONTINUOUS = {"floor", "ceil", "round", "fmod"}
_SHORT_ROW = 8
_LONG_COLUMN = 512


@dataclass
class Faults:
    """The messages of a plan's checks, and the word through which kernels report them."""

    status: Tensor = field(default_factory=lambda: Tensor((const(1),), DType.I32, Input(), "#status"))
    messages: list[str] = field(default_factory=list)

    def code(self, message: str) -> int:
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message) + 1


class Sizes:
    """The tensor from which a plan's kernels read the values of its symbols, so that one launch serves many shapes."""

    def __init__(self, sizes: Iterable[Expr]) -> None:
        self.symbols = tuple(sorted({str(symbol.value) for size in sizes for symbol in size.symbols}))
        self.tensor = Tensor((const(len(self.symbols)),), DType.I32, Input(), "#sizes")


@dataclass(eq=False)
class Lowered:
    group: Group
    spec: Spec
    tensors: list[Tensor]
    """One for each parameter."""
    stages: tuple["Lowered", ...] = ()
    """The kernels that a kernel of bands joins."""
    parts: Mapping[Tensor, tuple[int, int]] = field(default_factory=dict)
    """The tensors of which a slice touches only some bytes: from the first number up to the second."""

    @property
    def reads(self) -> list[Tensor]:
        return [
            tensor for tensor, parameter in zip(self.tensors, self.spec.parameters, strict=True) if not parameter.writes
        ]

    @property
    def writes(self) -> list[Tensor]:
        return [
            tensor for tensor, parameter in zip(self.tensors, self.spec.parameters, strict=True) if parameter.writes
        ]


def lower(
    group: Group,
    target: Target,
    precision: str,
    weights: Collection[Tensor],
    faults: Faults | None,
    sizes: Sizes | None = None,
) -> Lowered:
    """Without `faults`, a bad index reads as 0 and goes unreported."""
    lowering = _Lowering(group, weights, faults)
    root, left = group.root, operand_type(group.components[0].tensor, target, precision)
    if isinstance(root, Contract):
        spec = lowering.contraction(root, uses_tensor_cores(target, left))
    elif isinstance(root, Attention):
        spec = lowering.attention(root)
    elif root is not None:
        spec = replace(lowering.spec("unfusable", (), (), (), {}), root=root.with_expressions(lowering.reads))
        if isinstance(root, TensorCoreRecurrence):  # Its variants are chosen by the number of sequences.
            spec = replace(spec, batch=_flattened("batch", root.axes[1:-2])[0])
    else:
        spec = lowering.loop() if group.kind == "loop" else lowering.reduction(target)
    if sizes is not None and sizes.symbols:
        position = lowering.parameters.setdefault(sizes.tensor, len(lowering.parameters))
        spec = replace(spec, symbols=sizes.symbols, sizes=position)
    parameters = tuple(
        Parameter(
            t.stored_as, t in lowering.written, t in weights, isinstance(t.op, Appended), isinstance(t.op, RowTable)
        )
        for t in lowering.parameters
    )
    right = root.types[1] if isinstance(root, ByteContract) else left
    spec = replace(spec, parameters=parameters, operand_type=left, right_type=right)
    unrounded = _rounded_by_stores(spec)
    relaxed = precision != "fp32" and _may_relax(unrounded if precision == "fp8" else spec, precision)
    return Lowered(group, replace(unrounded if target.fp8 else spec, relaxed=relaxed), list(lowering.parameters))


def _rounded_by_stores(spec: Spec) -> Spec:
    """Where e4m3 is native, a store rounds and saturates two values at once. What is only stored need not do it too."""
    reused = {use.value for e in spec.expressions for use in e.loads if use.op == "result"}

    def unrounded(statement: Statement) -> Statement:
        value = None if statement.value is None or statement.reduction else before_rounding(statement.value)
        stored = {spec.parameters[store.parameter].dtype for store in statement.stores}
        only_stored = stored == {E4M3} and statement.id not in reused
        return replace(statement, value=value) if value is not None and only_stored else statement

    return replace(spec, statements=tuple(map(unrounded, spec.statements)))


def _may_relax(spec: Spec, precision: str) -> bool:
    """In fp8 a row's scale is a float, but is only as exact as the e4m3 values that it goes with need."""
    if isinstance(spec.root, TensorCoreRecurrence):  # Its state is rounded at every step.
        return not any(map(_jumps, walk([spec.root.step])))
    coarse = {DType.F16, DType.TF32, DType.I32}
    written = {parameter.dtype for parameter in spec.parameters if parameter.writes}
    if precision == "fp8" and E4M3 in written:
        stores = (store for statement in spec.statements if not statement.per_row for store in statement.stores)
        written = {spec.parameters[store.parameter].dtype for store in stores} - {E4M3}
    values = walk(statement.value for statement in spec.statements if statement.value is not None)
    return written <= coarse and not any(map(_jumps, values))


def _jumps(e: Expr) -> bool:
    """Whether an error in a float's last bits can move the result by a whole step."""
    if e.op in _DISCONTINUOUS or (e.op == "narrow" and e.value.is_small):
        return True
    return not e.dtype.is_float and any(arg.dtype.is_float for arg in e.args)


def _address(output: Output) -> Expr:
    tensor = output.destination
    address = tensor.address(output.at)
    return address + tensor.op.row * tensor.size if isinstance(tensor.op, Assignment) else address


def _flattened(name: str, axes: Sequence[Expr]) -> tuple[Expr, dict[Expr, Expr]]:
    flat = variable(name, index.product(extents(axes)))
    return flat, binding(axes, index.unflatten(flat, extents(axes)))


class _Lowering:
    def __init__(self, group: Group, weights: Collection[Tensor], faults: Faults | None) -> None:
        self.group, self.weights, self.faults = group, weights, faults
        self.parameters = {tensor: parameter for parameter, tensor in enumerate([*group.reads, *group.writes])}
        self.written = set(group.writes)

    def reads(self, expr: Expr) -> Expr:
        def visit(e: Expr) -> Expr:
            if e.op == "load":
                return node("read", e.dtype, (e.args[0], e.value.address(e.args[1:])), self.parameters[e.value])
            if e.op == "checked":
                report = None
                if self.faults is not None:
                    self.written.add(self.faults.status)
                    report = (
                        self.parameters.setdefault(self.faults.status, len(self.parameters)),
                        self.faults.code(e.value),
                    )
                return node("checked", e.dtype, e.args, report, e.low, e.high)
            return e

        return transform(expr, visit, lambda _: True)

    def loop(self, kind: Kind = "loop") -> Spec:
        """One flat run of columns if every access is linear in it, and otherwise the innermost axis alone."""
        axes, over = self.group.axes, self.group.over
        spec = self.spec(kind, (), (), axes, {})
        uneven = any(e.op in ("floordiv", "mod") and spec.column in e.variables for e in walk(spec.expressions))
        if uneven:
            spec = self.spec(kind, (), axes[:-1], axes[-1:], {})
        return replace(spec, over=over, row_shape=extents(axes[:-1]) if uneven else ())

    def reduction(self, target: Target) -> Spec:
        """Work-items share a row if it lies along memory, or must be seen again. Otherwise each sums its own window."""
        group = self.group
        first, *rest = group.components
        alone = first.reduction is not None and all(c.per_row and not c.reduction for c in rest)
        if group.kind == "rows":
            spec = self.spec("rows", (), group.axes, group.over, {})
            assert spec.statements[0].value is not None
            strides = [
                index.stride_along(read.args[1], spec.column)
                for read in spec.statements[0].value.loads
                if read.op == "read"
            ]
            length = spec.column.extent.high
            along_memory = (
                any(stride is not None and stride.constant == 1 for stride in strides) and length > _SHORT_ROW
            )
            if not alone or along_memory or not group.axes:
                return spec
            if target.kind == "gpu" and length > _LONG_COLUMN and not suits_columns(self.loop("window")):
                return spec
        return self.loop("window")

    def contraction(self, op: Contract, on_tensor_cores: bool) -> Spec:
        batch, rows, columns = ([a for a in self.group.axes if a in axes] for axes in (op.batch, op.rows, op.columns))
        depth, at = _flattened("k", op.over)
        spec = self.spec("contraction", batch, rows, columns, at, (op.left, op.right))
        if isinstance(op, Winograd):
            return replace(spec, over=(depth,), depth_shape=extents(op.over), winograd=op.image)
        # For tensor cores, the scales of quantised weights are not padded as their levels are.
        all_padded = isinstance(op, ByteContract) or not on_tensor_cores
        parts = op.right.loads if all_padded and op.right.loads else (op.right,)
        packed = all(e.op == "load" and isinstance(e.value.op, Copy) and e.value in self.weights for e in parts)
        factor = op.factor if isinstance(op, NormedContract) else None
        return replace(spec, over=(depth,), depth_shape=extents(op.over), packed=packed, row_factor=factor)

    def attention(self, op: Attention) -> Spec:
        batch = [axis for axis in self.group.axes if axis not in (*op.row, *op.column)]
        (position, by_position), (depth, by_depth) = _flattened("position", op.position), _flattened("depth", op.depth)
        at, ranges = by_position | by_depth, None
        if isinstance(op, RaggedAttention):
            tables = [self.parameters[e.value] for e in (op.first, op.owner, op.slot, op.past) if e.op == "load"]
            ranges = RowRanges(op.own, op.row[0].extent, *tables)
            at[op.row[0]] = op.own.start + variable("row", op.own.count)
        spec = self.spec("attention", batch, op.row, op.column, at, (op.query, op.key, op.value, op.score))
        row = variable("row", ranges.own.count) if ranges else spec.row
        return replace(spec, row=row, over=(position, depth), zero_if_masked=op.zero_if_masked, ranges=ranges)

    def spec(
        self,
        kind: Kind,
        batch_axes: Sequence[Expr],
        row_axes: Sequence[Expr],
        column_axes: Sequence[Expr],
        inner: dict[Expr, Expr],
        operands: Sequence[Expr] = (),
    ) -> Spec:
        (batch, by_batch), (row, by_row) = _flattened("batch", batch_axes), _flattened("row", row_axes)
        column, by_column = _flattened("column", column_axes)
        if distance := self.group.partner_distance:
            by_column = dict.fromkeys(by_column, column_in_pairs(column, distance))
        at = by_batch | by_row | by_column | inner
        tiles = assign_tiles(self.group)

        def statement(component: Component) -> Statement:
            outputs = (output for output in self.group.outputs if output.source is component)
            return Statement(
                component.position,
                " ".join(dict.fromkeys(origin.op for origin in component.tensor.origins)),
                component.tensor.dtype.computed,
                None if component.value is None else substitute(self.reads(component.value), at),
                tiles[component],
                substitute(component.when, at),
                tuple(Store(self.parameters[o.destination], substitute(self.reads(_address(o)), at)) for o in outputs),
                component.reduction,
                component.per_row,
            )

        statements = tuple(map(statement, self.group.components))
        lowered = tuple(substitute(self.reads(operand), at) for operand in operands)
        return Spec(kind, (), statements, batch, row, column, operands=lowered)
