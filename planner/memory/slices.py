"""Runs a product in slices of its rows, so that its result can take over the bytes of an input as they are used up.

The last rows go first, and their results lie just above the input. Each later slice writes below the one before, over
what only earlier slices have read. A product that halves an image frees more than it fills, so its slices can grow:

    input   [ read by slice 3           | by slice 2  | by 1 ]
    result                              [ from 3      | 2    | 1 ]

The bytes that a slice touches follow from the ranges of its addresses. The plan lists them for the checker.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from math import gcd
from typing import NamedTuple

from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, const, variable
from planner.ir.polynomial import content
from planner.ir.primitives import Contract
from planner.ir.rewrite import substitute
from planner.ir.tensor import Tensor, bytes_of, extents
from planner.kernels.lowering import Lowered
from planner.kernels.spec import Spec, Store
from planner.memory.lifetimes import Overlap
from planner.target import Target

_MOST_SLICES = 4
_LEAST_OPERATIONS = 1e7
"""For each core, in a slice: several times what its launch costs."""
_FEWEST_ROWS = 96
"""Every slice fetches all the weights, which so many rows hide."""
_CACHE_LINE = 64


class Slicing(NamedTuple):
    kernels: list[Lowered]
    """In the order in which they run."""
    overlap: Overlap

    @property
    def saved(self) -> int:
        """The bytes that the input and the result share."""
        source, lift = self.overlap
        return min(bytes_of(source) - lift, bytes_of(self.kernels[0].writes[0]))


def slicings(kernel: Lowered, source: Tensor, target: Target) -> Iterator[Slicing]:
    """With ever more slices. Whether `source` dies in this kernel is for the caller to know."""
    spec, root = kernel.spec, kernel.group.root
    if not isinstance(root, Contract) or spec.winograd or spec.batch is not ZERO or not _fills_rows(spec):
        return
    (result,), rows = kernel.writes, spec.row.extent.high
    if bytes_of(result) != rows * int(spec.column.extent) * result.stored_as.size or not bytes_of(result):
        return
    shape = extents([axis for axis in kernel.group.axes if axis in root.rows])
    row_operations = 2 * spec.over[0].extent.high * int(spec.column.extent)
    # Ranges are tight only for whole images, or for whole lines of a single one.
    unit = next((index.product(shape[at + 1 :]).high for at, size in enumerate(shape) if size.high > 1), 1)
    fewest = max(_FEWEST_ROWS, _LEAST_OPERATIONS * target.compute_units / max(row_operations, 1))
    for count in range(2, _MOST_SLICES + 1):
        shares = [0.0, *accumulate((bytes_of(source) / bytes_of(result)) ** n for n in reversed(range(count)))]
        edges = [round(share / shares[-1] * rows / unit) * unit for share in shares]
        if min(b - a for a, b in pairwise(edges)) < fewest:
            return
        slices = [_slice(kernel, source, first, stop) for first, stop in pairwise(edges)]
        if not all(one.parts[source][0] < one.parts[source][1] for one in slices):
            return
        # A slice writes above all that it and the slices of earlier rows read.
        tops = accumulate((one.parts[source][1] for one in slices), max)
        lift = max(top - one.parts[result][0] for top, one in zip(tops, slices, strict=True))
        for number, one in enumerate(reversed(slices), 1):
            reason = f"it is slice {number} of {count}, whose result takes over the bytes of an input"
            one.group = kernel.group if number == count else replace(kernel.group, refusal=reason, apart="")
        yield Slicing(slices[::-1], Overlap(source, -(-lift // _CACHE_LINE) * _CACHE_LINE))


def _fills_rows(spec: Spec) -> bool:
    """Whether all that it writes is one result, row after row."""
    stores = [(statement.when, store.address) for statement in spec.statements for store in statement.stores]
    alone = sum(parameter.writes for parameter in spec.parameters) == 1
    return alone and not spec.column.extent.symbols and stores == [(TRUE, spec.row * spec.column.extent + spec.column)]


def _slice(kernel: Lowered, source: Tensor, first: int, stop: int) -> Lowered:
    """A request may have fewer rows than the bounds, and then leaves some slices short or empty."""
    spec, (result,) = kernel.spec, kernel.writes
    unit = gcd(content(spec.row.extent), first, stop)  # Bodies size their blocks by this factor, such as an image.
    left = index.maximum((spec.row.extent - first) // unit, ZERO)
    row = variable("row", unit * index.minimum(left, const((stop - first) // unit)))

    def moved(e: Expr) -> Expr:
        return substitute(e, {spec.row: row + first})

    statements = tuple(
        replace(
            statement,
            value=None if statement.value is None else moved(statement.value),
            when=moved(statement.when),
            stores=tuple(Store(store.parameter, moved(store.address)) for store in statement.stores),
        )
        for statement in spec.statements
    )
    own = replace(spec, row=row, operands=tuple(map(moved, spec.operands)), statements=statements)
    parameter, width = kernel.tensors.index(source), source.stored_as.size
    addresses = [use.args[1] for e in own.expressions for use in e.loads if use.op == "read" and use.value == parameter]
    low = max(min((address.low for address in addresses), default=0) * width, 0)
    high = min(max((address.high + 1 for address in addresses), default=0) * width, bytes_of(source))
    row_bytes = int(spec.column.extent) * result.stored_as.size
    return replace(kernel, spec=own, parts={source: (low, high), result: (first * row_bytes, stop * row_bytes)})
