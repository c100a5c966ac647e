"""Walks the components in dependency order, adds each to a group, and opens a new group where it is refused.

A Map that joins no group may instead *float*: it is folded into the loads of whatever reads it. Index maps always can.
Groups are ranked, and read only from lower ranks, so they cannot form a cycle.
"""

from collections.abc import Collection
from dataclasses import replace

from planner.fusion import rules
from planner.fusion.group import Component, Group, Kind, Output, Refused
from planner.fusion.moments import moments_in_epilogue
from planner.fusion.partners import of_partner, partner_distance
from planner.fusion.placement import Place, follow, spread
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.graph import axes_of, expand, in_order, is_view, operands_of
from planner.ir.index import stride_along
from planner.ir.moments import spelled_out
from planner.ir.primitives import (
    Appended,
    Attention,
    Computed,
    Concat,
    Contract,
    Copy,
    Map,
    Reduce,
    Reduction,
    StripMoments,
)
from planner.ir.rewrite import binding, branch, inline, map_loads, substitute
from planner.ir.scalar import conjuncts, select
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, compute, extents
from planner.layout.order import in_memory_order, sorted_by_stride


def fuse(
    results: Collection[Tensor],
    given: Collection[Tensor],
    most_arguments: int,
    fused: bool = True,
    partners: bool = False,
) -> list[Group]:
    """Groups that store `results`, starting from the `given` tensors, in an order in which they can run.

    With `fused` off, every component but an index map is a kernel of its own. With it on, a maximum shares the
    kernel of a minimum over the same axes, though it does not depend on it. With `partners`, an epilogue may mix two
    columns of a product of floats.
    """
    return _Fuser(results, given, most_arguments, fused, partners).run()


class _Fuser:
    def __init__(
        self, results: Collection[Tensor], given: Collection[Tensor], most_arguments: int, fused: bool, partners: bool
    ) -> None:
        self.results, self.most_arguments, self.fused, self.partners = results, most_arguments, fused, partners
        self.tensors = [t for t in in_order(results, lambda t: t not in given) if t not in given]
        self.readers: dict[Tensor, list[Tensor]] = {}
        self.needs_memory = set(results)
        for tensor in self.tensors:
            for source in tensor.sources:
                self.readers.setdefault(source, []).append(tensor)
            self.needs_memory.update(e.value for e in operands_of(tensor) if e.op == "load")
            if isinstance(tensor.op, Copy):
                self.needs_memory.add(tensor)
        self.groups: list[Group] = []
        self.home: dict[Tensor, tuple[Group, Component]] = {}
        self.writers: dict[Tensor, list[Group]] = {}
        """The groups that a reader of the tensor's memory would depend on."""
        self.floating: dict[Tensor, Expr] = {}
        """Bodies over a tensor's own axes that load only from memory."""
        self.clock = 0

    def run(self) -> list[Group]:
        # Shallow work first, so that side inputs are ready before the long chain that they join.
        depth: dict[Tensor, int] = {}
        for tensor in self.tensors:
            depth[tensor] = 1 + max((depth.get(source, 0) for source in tensor.sources), default=0)
        for tensor in sorted(self.tensors, key=lambda t: depth[t]):
            if isinstance(tensor.op, Appended):
                self._append(tensor, tensor.op)
            elif isinstance(tensor.op, Map):
                self._map(tensor, tensor.op)
            elif isinstance(tensor.op, Reduce):
                self._reduce(tensor, tensor.op)
            elif isinstance(tensor.op, StripMoments):
                self._moments(tensor, tensor.op)
            else:
                self._complex(tensor)
        return self._finish()

    def _map(self, tensor: Tensor, op: Map) -> None:
        body = self._resolve(op.body)
        stored = tensor in self.needs_memory
        if isinstance(op, Concat) and (stored or not rules.may_float(tensor, body, self.readers, self.most_arguments)):
            self._write_in_parts(tensor, op)
        elif is_view(tensor) and body.op == "load" and not stored and not rules.is_long(body):
            if not (self._join(tensor, body) and self._is_stored_apart(tensor)):
                self.floating[tensor] = body
        elif not stored and self.fused and rules.belongs_to_its_reduction(tensor, body, self.readers):
            self.floating[tensor] = body
        elif not self._join(tensor, body):
            if not stored and self.fused and rules.may_float(tensor, body, self.readers, self.most_arguments):
                self.floating[tensor] = body
            else:
                self._open_loop(tensor, op)

    def _append(self, cache: Tensor, op: Appended) -> None:
        """The kernel that has the new elements in hand stores them in the cache, or else one of their own."""
        new = Tensor(extents(op.axes), cache.dtype, op, f"{cache.name}#new", cache.origins, cache.order)
        if not self._join(new, self._resolve(op.body)):
            self._open_loop(new, op)
        group, source = self.home[new]
        at = tuple(substitute(position, binding(op.axes, source.at)) for position in op.place)
        group.outputs.append(Output(source, cache, at))
        group.reads |= dict.fromkeys(load.value for position in at for load in position.loads)
        self.writers[cache] = [group]

    def _moments(self, tensor: Tensor, op: StripMoments) -> None:
        home = self.home.get(tensor.sources[0])
        component = home and moments_in_epilogue(tensor, *home)
        if home and component and self._arguments(home[0]) + 1 < self.most_arguments:
            self._add(home[0], component)
        else:
            self._open_loop(tensor, spelled_out(op))

    def _is_stored_apart(self, view: Tensor) -> bool:
        """Where a result is only ever read in slices, those that leave the group are stored, and the whole is not."""
        (source,) = view.sources
        sliced = all(is_view(reader) and reader.size.high < source.size.high for reader in self.readers[source])
        return sliced and source not in self.needs_memory and source not in self.floating

    def _open_loop(self, tensor: Tensor, op: Map) -> Group:
        group = Group("loop", in_memory_order(tensor, op.axes))
        self._fit_arguments(op.expressions)
        self._add(self._opened(group), self._component(group, tensor, op.axes, op.body))
        return group

    def _reduce(self, tensor: Tensor, op: Reduce) -> None:
        self._fit_arguments(op.expressions)
        body = self._resolve(op.body)
        if self._join(tensor, body):
            return
        whole_axes = op.body.op == "load" and all(i is ZERO or i.op == "variable" for i in op.body.args[1:])
        over, pairs = op.over, self.fused and bool(self.groups)
        if whole_axes:
            address = op.body.value.address(op.body.args[1:])
            over = tuple(over[p] for p in sorted_by_stride(address, over))
            pairs &= stride_along(address, over[-1]) is ONE  # Across memory, a lone reduction has a faster form.
        kind: Kind = "rows" if whole_axes or any(axis.extent.symbols for axis in over) else "window"
        group = Group(kind, in_memory_order(tensor, op.axes), over)
        if pairs and self._is_other_end(self.groups[-1], group, op.kind, body):
            group = self.groups[-1]
        else:
            self._opened(group)
        self._add(group, replace(self._component(group, tensor, op.axes, op.body), reduction=op.kind, per_row=True))

    def _is_other_end(self, last: Group, new: Group, reduction: Reduction, body: Expr) -> bool:
        """Whether the group that was opened last finds one end of a range, and could find this end too."""
        first = last.components[0].reduction
        same_rows = (last.kind, new.kind, last.axes, last.over) == ("rows", "rows", new.axes, new.over)
        return (
            same_rows
            and {first, reduction} == {"min", "max"}
            and all(component.per_row for component in last.components)
            and all(producer.rank < last.rank for producer in self._producers(body))
            and self._arguments(last) + len(body.loads) + 1 < self.most_arguments
        )

    def _complex(self, tensor: Tensor) -> None:
        op = tensor.op
        assert isinstance(op, Computed)
        self._fit_arguments(op.expressions)
        inlined = self._inlined(op.expressions)
        root = op.with_expressions(self._resolve)
        axes = in_memory_order(tensor, op.axes)
        group = Group(
            "contraction" if isinstance(op, Contract) else "attention" if isinstance(op, Attention) else "unfusable",
            axes,
            root=root,
        )
        for expr in root.expressions:
            self._note_refusal(expr, rules.complex_component(op))
            group.reads |= dict.fromkeys(load.value for load in expr.loads)
        self._add(self._opened(group), Component(tensor, 0, op.axes, None, inlined=inlined))

    def _write_in_parts(self, tensor: Tensor, op: Concat) -> None:
        """Let each part's producer store it straight into the result. Runs of other parts get a kernel that copies."""
        self.writers[tensor] = []
        start, reads = ZERO, 0
        for first, stop in zip(op.starts, op.starts[1:], strict=False):
            part = _piece(tensor, op, first, stop)
            (body,) = part.op.expressions
            group, source = self.home.get(body.value, (None, None)) if body.op == "load" else (None, None)
            has_room = group and group.kind != "unfusable" and self._arguments(group) < self.most_arguments
            if self.fused and group and source and has_room and body is body.value[axes_of(part)]:
                self._copy_run(tensor, op, start, first)
                group.outputs.append(Output(source, tensor, replaced(source.at, op.axis, source.at[op.axis] + first)))
                source.inlined.append(tensor)
                self.writers[tensor].append(group)
                start, reads = stop, 0
                continue
            own = max(len(self._resolve(body).loads), 1)
            reads += own
            if reads > self.most_arguments // 2:
                self._copy_run(tensor, op, start, first)
                start, reads = first, own
        self._copy_run(tensor, op, start, op.starts[-1])

    def _copy_run(self, tensor: Tensor, op: Concat, start: Expr, stop: Expr) -> None:
        if start is not stop:
            run = _piece(tensor, op, start, stop)
            assert isinstance(run.op, Map)
            group = self._open_loop(run, run.op)
            group.outputs.append(
                Output(group.components[0], tensor, replaced(run.op.axes, op.axis, run.op.axes[op.axis] + start))
            )
            group.refusal = "it copies parts of a concatenation that no other kernel produces"
            self.writers[tensor].append(group)

    def _join(self, tensor: Tensor, body: Expr) -> bool:
        """Try the groups that the tensor depends on, the last first."""
        for group in sorted(self._producers(body), key=lambda group: -group.rank) if self.fused else ():
            try:
                self._admit(group, tensor)
                return True
            except Refused as refusal:
                group.refusal = group.refusal or ("" if is_view(tensor) else str(refusal))
        return False

    def _admit(self, group: Group, tensor: Tensor) -> None:
        op = tensor.op
        assert isinstance(op, Map | Reduce)
        rules.check_room(group, op)
        if isinstance(op, Reduce):
            (at, when), per_row = self._place(group, tensor, op.axes + op.over, op.body)
            over = rules.reduced_axes(group, at[: tensor.rank], at[tensor.rank :], when, per_row)
            component = self._component(group, tensor, at, op.body, op.axes + op.over)
            component = replace(component, at=at[: tensor.rank], reduction=op.kind, per_row=True)
        else:
            (at, when), per_row = self._place(group, tensor, op.axes, op.body)
            component = replace(self._component(group, tensor, at, op.body, when=when), per_row=per_row)
        assert component.value is not None
        evaluated = (component.value, *(op.place if isinstance(op, Appended) else ()))
        extra = {load.value for e in evaluated for load in e.loads if load.op == "load"} - group.reads.keys()
        if self._arguments(group, tensor) + len(extra) >= self.most_arguments:
            raise Refused("the kernel has as many arguments as the device allows")
        if any(writer.rank > group.rank for source in extra for writer in self.writers.get(source, ())):
            if group.has_dependents:
                raise Refused("the next component also needs the result of a later kernel")
            group.rank = self._tick()
        if isinstance(op, Reduce) and group.kind == "loop":
            group.kind, group.over, group.axes = "rows", over, tuple(a for a in group.axes if a not in over)
        self._add(group, component)

    def _place(self, group: Group, tensor: Tensor, axes: Indices, body: Expr) -> tuple[Place, bool]:
        """Where the tensor's elements fall in the group's space, and whether there is one for each row."""

        def inside(t: Tensor) -> bool:
            return t in self.home and self.home[t][0] is group

        direct = (
            body
            if isinstance(tensor.op, Map) and is_view(tensor)
            else expand(body, lambda t: t in self.floating and not inside(t))
        )
        sources = sorted(
            ((load, self.home[load.value][1]) for load in direct.loads if inside(load.value)),
            key=lambda pair: pair[1].per_row,
        )
        for load, source in sources:
            if (place := follow(tensor, axes, load, source)) is not None:
                return place, source.per_row
            if group.kind == "rows" and source.per_row and (place := spread(axes, load, source, group)) is not None:
                return place, False
        raise Refused(rules.misplaced(tensor))

    def _component(
        self, group: Group, tensor: Tensor, at: Indices, body: Expr, axes: Indices | None = None, when: Expr = TRUE
    ) -> Component:
        """The tensor's element at `at`, from the group's results, floating Maps and memory."""
        axes = axes_of(tensor) if axes is None else axes
        inlined: list[Tensor] = []
        distance = 0

        def visit(load: Expr) -> Expr:
            nonlocal distance
            source = load.value
            home, component = self.home.get(source, (None, None))
            if home is group and component is not None:
                # A component that follows a slice has a value only in that part of the space.
                in_hand = load.args[1:] == component.at and conjuncts(component.when) <= conjuncts(when & load.args[0])
                if in_hand or (is_view(tensor) and load.args[0] is TRUE and follow(tensor, axes, body, component)):
                    return branch(load.args[0], component.result, 0)
                mixes = self.partners and not is_view(tensor) and group.components[0].tensor.dtype.is_float
                if mixes and (found := partner_distance(group, load, component, when, distance)):
                    distance = found
                    return branch(load.args[0], of_partner(component.result), 0)
                if source not in self.floating:
                    raise Refused(rules.misplaced(tensor))
            elif group in self.writers.get(source, ()):
                raise Refused("the next component reads a concatenation that this kernel writes a part of")
            if source not in self.floating:
                return load
            inlined.append(source)
            return inline(load, source.op.axes, source.op.body)

        value = substitute(body, binding(axes, at))
        while (changed := map_loads(value, visit)) is not value:
            value = changed
        return Component(tensor, len(group.components), at, value, when, inlined=inlined, partner_distance=distance)

    def _add(self, group: Group, component: Component) -> None:
        group.components.append(component)
        self.home[component.tensor] = group, component
        self.writers[component.tensor] = [group]
        if component.value is not None:
            group.reads |= dict.fromkeys(load.value for load in component.value.loads if load.op == "load")
        for source in group.reads:
            for writer in self.writers.get(source, ()):
                writer.has_dependents = True

    def _opened(self, group: Group) -> Group:
        group.rank = self._tick()
        self.groups.append(group)
        return group

    def _tick(self) -> int:
        self.clock += 1
        return self.clock

    def _resolve(self, expr: Expr) -> Expr:
        def visit(load: Expr) -> Expr:
            source = load.value
            return inline(load, source.op.axes, self.floating[source]) if source in self.floating else load

        return map_loads(expr, visit)

    def _inlined(self, expressions: tuple[Expr, ...]) -> list[Tensor]:
        roots = [load.value for expr in expressions for load in expr.loads]
        return [t for t in in_order(roots, self.floating.__contains__) if t in self.floating]

    def _fit_arguments(self, expressions: tuple[Expr, ...]) -> None:
        """Give floating sources kernels of their own until the expressions read few enough tensors."""
        sources = [load.value for expr in expressions for load in expr.loads]
        for source in sorted(
            {t: None for t in sources if t in self.floating}, key=lambda t: -len(self.floating[t].loads)
        ):
            if (
                len({load.value for expr in expressions for load in self._resolve(expr).loads})
                < self.most_arguments - 1
            ):
                return
            if len(self.floating[source].loads) > 1 and isinstance(source.op, Map):
                del self.floating[source]
                self._open_loop(source, source.op)

    def _producers(self, body: Expr) -> list[Group]:
        return list(dict.fromkeys(group for load in body.loads for group in self.writers.get(load.value, ())))

    def _note_refusal(self, body: Expr, reason: str) -> None:
        for group in self._producers(body):
            group.refusal = group.refusal or reason

    def _arguments(self, group: Group, joining: Tensor | None = None) -> int:
        """The most arguments that the group can end up with, counting each value that others may still need."""
        members = {component.tensor for component in group.components} | {joining}
        leaving = sum(
            c.tensor in self.needs_memory or not members.issuperset(self.readers.get(c.tensor, ()))
            for c in group.components
        )
        return len(group.reads) + len(group.outputs) + leaving

    def _finish(self) -> list[Group]:
        """Add an output component for each value that is needed outside its group, and drop what nothing needs."""
        needed = set(self.results)
        kept = []
        for group in sorted(self.groups, key=lambda group: -group.rank):
            group.outputs = [output for output in group.outputs if output.destination in needed]
            group.outputs += [
                Output(c, c.tensor, c.at)
                for c in group.components
                if c.tensor in needed and self.home[c.tensor][1] is c
            ]
            if group.outputs:
                rules.drop_unused(group)
                needed.update(group.reads)
                kept.append(group)
        return kept[::-1]


def _taken(body: Expr, at: dict[Expr, Expr]) -> Expr:
    """Like `substitute`, but it never visits the parts of a concatenation that cannot be chosen."""
    if body.op != "select":
        return substitute(body, at)
    condition = substitute(body.args[0], at)
    if condition.op == "const":
        return _taken(body.args[1 if condition is TRUE else 2], at)
    return select(condition, _taken(body.args[1], at), _taken(body.args[2], at))


def _piece(tensor: Tensor, op: Concat, start: Expr, stop: Expr) -> Tensor:
    """The part of a concatenation between two of its starts."""
    shape = replaced(tensor.shape, op.axis, stop - start)

    def element(i: Indices) -> Expr:
        return _taken(op.body, binding(op.axes, replaced(i, op.axis, i[op.axis] + start)))

    piece = compute(shape, element, tensor.dtype)
    piece.name, piece.origins, piece.order = f"{tensor.name}#part", tensor.origins, tensor.order
    return piece
