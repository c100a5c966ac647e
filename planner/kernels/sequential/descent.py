"""The walk of every row down every tree of a forest."""

from dataclasses import dataclass
from functools import partial

from planner.ir import index
from planner.ir.expr import ZERO, Expr, variable
from planner.ir.primitives import Descent
from planner.ir.rewrite import binding, substitute
from planner.ir.tensor import extents
from planner.kernels.common.candidate import Candidate
from planner.kernels.writer.block import Block, bare, c_type
from planner.kernels.writer.dialect import C_TYPES
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_CPU_BLOCKS = ((64, 64, 8),)
_GPU_BLOCKS = ((8, 16, 1), (32, 4, 1), (1, 64, 1))
"""The rows and the trees of a work-group, and how many trees one thread walks side by side."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "descent"

    outer: Block
    index: str
    """A type that holds any row's number."""
    key_type: str
    records: str
    rows: str
    trees: int
    block_rows: int
    block_trees: int
    lanes: int
    find_root: Block
    """Sets `root` and `levels` for `tree`."""
    load_key: Block
    """Sets `key` to that of `feature` in `row`."""
    store: Block
    """Stores `leaf` as the result for `row` and `tree`."""


def candidates(op: Descent, target: Target) -> list[Candidate]:
    blocks = _CPU_BLOCKS if target.kind == "cpu" else _GPU_BLOCKS
    trees, shapes = int(op.axes[1].extent), []
    for rows, most_trees, lanes in blocks:
        own = min(most_trees, trees, target.max_group_size // rows if target.kind == "gpu" else trees)
        shapes.append((rows * (most_trees // own if trees < most_trees else 1), own, min(lanes, trees)))
    return [Candidate(partial(write, op=op, shape=shape)) for shape in dict.fromkeys(shapes)]


def write(source: Source, op: Descent, shape: tuple[int, int, int]) -> WrittenVariant:
    (block_rows, block_trees, lanes), (rows, trees) = shape, extents(op.axes)
    (store,) = source.spec.statements[0].stores
    named = (*op.axes, op.over[2])
    at = binding(named, [variable(n, a.extent) for n, a in zip(("row", "tree", "feature"), named, strict=True)])
    assert op.record.op == "read" and substitute(op.record.args[1], binding(op.over, [ZERO] * 3)) is ZERO

    def statement(form: str, *exprs: Expr) -> Block:
        block = Block(source)
        block.add(form.format(*(bare(block.value(substitute(expr, at))) for expr in exprs)))
        return block

    outer = Block(source)
    holes = _Holes(
        threads=1 if source.target.kind == "cpu" else block_rows * block_trees,
        registers=32,
        rows=outer.value(rows),
        outer=outer,
        index=c_type(rows + block_rows),
        key_type=C_TYPES[op.key.dtype],
        records=source.pointer(op.record.value),
        trees=int(trees),
        block_rows=block_rows,
        block_trees=block_trees,
        lanes=lanes,
        find_root=statement("const int root = {0}, levels = {1};", op.root, op.depth),
        load_key=statement("const Key key = {0};", op.key),
        store=statement(f"{source.pointer(store.parameter)}[{{0}}] = leaf;", store.address),
    )
    groups = index.ceil_div(rows, block_rows) * index.ceil_div(trees, block_trees)
    return source.finish(f"{block_rows} rows x {block_trees} trees, {lanes} at once", groups, holes)
