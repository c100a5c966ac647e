"""Attention for CPUs."""

from collections.abc import Iterator

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, variable
from planner.ir.primitives import PRODUCT
from planner.ir.rewrite import replace
from planner.kernels.skeletons.schedule import Schedule, finish_elements, operand_at, place_group, run_of, widest_lanes
from planner.kernels.spec import Spec
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Candidate, Source
from planner.kernels.writer.steps import Elements
from planner.target import Target


def schedules(spec: Spec, target: Target) -> Iterator[Schedule]:
    yield Schedule(write)


def write(source: Source) -> Candidate:
    spec, target = source.spec, source.target
    query, key, value, score = spec.operands
    position, depth = spec.over
    lanes = min(2 * target.vector_width, 16)
    at_once = 4 if lanes > target.vector_width and target.vector_registers < 32 else 8
    lane, rows, keys, width = lane_of(lanes), spec.row.extent, position.extent, spec.column.extent

    setup = Lanes(source)
    groups, (batch, row_block) = place_group(
        setup, ("batch", "row_block"), (spec.batch.extent, index.ceil_div(rows, lanes))
    )
    setup.add(f"const int first_row = {setup.value(row_block * lanes)};")
    counts = {"row_count": setup.value(rows), "key_count": setup.value(keys)}
    d = variable("d", depth.extent)

    def statement(text: str, operand: Expr, *places: tuple[Expr, str]) -> Lanes:
        block = setup.inner()
        positions = [block.declare("at", place, axis.extent) for axis, place in places]
        element = operand_at(operand, (spec.batch, depth, *(axis for axis, _ in places)), (batch, d, *positions))
        block.add(text.format(block.value(element)))
        return block

    scoring = setup.inner()
    row = scalar.minimum(row_block * lanes + lane, rows - 1)
    at = (batch, row, scoring.declare("key", "first_key + j", keys))
    scored = operand_at(score, (spec.batch, spec.row, position), at)
    scoring.assign("scores[j]", replace(scored, {PRODUCT: scoring.register("scores[j]", DType.F32, lane)}), lane)

    epilogue, store_lane = setup.inner(), lane_of(widest_lanes(width, target.vector_width))
    row = epilogue.declare("row", "first_row + r", rows)
    column, _ = run_of(epilogue, "run", "c", width, store_lane, whole=True)
    finish_elements(
        epilogue, Elements({spec.batch: batch, spec.row: row, spec.column: column}, store_lane), "sums[c + l][r]"
    )

    return source.finish(
        "attention_cpu",
        f"{lanes} queries",
        groups,
        setup=setup,
        lanes=lanes,
        depth=depth.extent,
        width=width,
        block=64,
        keys_at_once=at_once,
        columns_at_once=widest_lanes(width, at_once),
        store_lanes=store_lane.extent,
        zero_if_masked=spec.zero_if_masked,
        exp=source.helper("inline_exp", f"float{lanes}"),
        load_query=statement("query[d][r] = {};", query, (spec.row, "first_row + min(r, rows - 1)")),
        multiply_key=statement("products[t] += q * {};", key, (position, "first_key + min(j + t, keys - 1)")),
        multiply_value=statement("part[t] += weight * {};", value, (position, "first_key + j"), (spec.column, "c + t")),
        score=scoring,
        epilogue=epilogue,
        **counts,
    )
