"""One recording serves a whole range of shapes, and none is made while a request waits."""

import itertools
import random
import threading

import numpy as np
import onnx
import pytest

from gpu_runtime import Session
from gpu_runtime.engine import lane
from gpu_runtime.engine.ladder import Ladder
from planner import Options, compile_model
from planner.plan import Symbol
from planner.plan.formula import Apply, evaluate, span

ARITIES = {"+": 3, "*": 2, "//": 2, "%": 2, "min": 2, "max": 2, "<": 2, "==": 2, "and": 2, "or": 2, "not": 1, "if": 3}


def random_formula(draw, depth):
    if not depth or draw.random() < 0.2:
        return draw.choice(["a", "b", draw.randint(-4, 9)])
    op = draw.choice(list(ARITIES))
    return Apply(op, tuple(random_formula(draw, depth - 1) for _ in range(ARITIES[op])))


def test_a_span_holds_every_value_of_its_formula():
    draw = random.Random(0)
    for _ in range(2000):
        formula = random_formula(draw, 3)
        ranges = {name: tuple(sorted(draw.choices(range(7), k=2))) for name in "ab"}
        low, high = span(formula, ranges)
        for sizes in itertools.product(*(range(first, last + 1) for first, last in ranges.values())):
            assert low <= evaluate(formula, dict(zip("ab", sizes, strict=True))) <= high, (formula, ranges)


@pytest.mark.parametrize("highs", [(), (32,), (1 << 20,), (32, 512), (32, 1024, 1024), (3,) * 12])
def test_every_shape_is_on_one_of_a_few_rungs(highs):
    symbols = [Symbol(f"s{number}", number % 2, high) for number, high in enumerate(highs)]
    ladder, draw = Ladder(symbols), random.Random(0)
    rungs = set(ladder)
    assert 0 < len(rungs) <= 96
    for _ in range(300):
        dims = {s.name: draw.choice([s.low, s.high, draw.randint(s.low, s.high)]) for s in symbols}
        assert ladder.rung(dims) in rungs
        assert all(low <= dims[name] <= high for name, (low, high) in ladder.ranges(ladder.rung(dims)).items())


def test_new_shapes_record_nothing_and_frequent_ones_are_recorded_aside(cpu, tmp_path, monkeypatch):
    """The padding shrinks as the width grows, so the largest shape of a rung does not have its largest grid."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[height, width] x) => (float[a, b] y) <int64[2] limit = {300, 4000}> {
            size = Shape(x)
            rest = Sub(limit, size)
            top = ReduceMax<keepdims = 0>(x)
            y = Expand(top, rest)
        }""")
    onnx.save(model, tmp_path / "m.onnx")
    compiled = compile_model(tmp_path / "m.onnx", Options(max={"height": 299, "width": 3999}), cpu.target)
    with Session(compiled, cpu) as session:
        session._lane.attach(session._model)
        queue, recorders = session._lane.queue, []
        record = queue.record
        monkeypatch.setattr(queue, "record", lambda run: recorders.append(threading.current_thread()) or record(run))

        def check(height, width):
            x = np.random.default_rng(width).standard_normal((height, width), np.float32)
            session.poison()
            np.testing.assert_array_equal(session.run({"x": x})["y"], np.full((300 - height, 4000 - width), x.max()))

        for shape in [(1, 1), (65, 1025), (129, 2049), (299, 3999), (7, 300)]:
            check(*shape)
        assert recorders == []
        for _ in range(lane.FREQUENT):
            check(257, 33)
        lane._RECORDER.submit(int).result()
        check(257, 33)
        assert len(recorders) == 1 and recorders[0] is not threading.current_thread()
