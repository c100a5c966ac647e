"""Masked reads and writes, in the spellings of PyTorch's two exporters."""

import numpy as np
import pytest

import planner
from planner import Options, UnsupportedModel
from planner.importer.lowering import Dimensions, ModelFile, import_graph, request_inputs
from tests.operators.support import Example, floats, normal, run_kernels, saved

WEIGHTS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "first": np.array(0), "c": np.float32(0.25)}
WEIGHTS |= {"v": floats(1, 2, 3, 4), "far": [2**63 - 1], "last_two": [1, 2]}
MASKS = {
    "elements": "m = Greater(z, c) full = Identity(m) rest = Slice(shape, far, far)",
    "rows": """z0 = Gather<axis = 2>(z, first) m = Greater(z0, c) u = Unsqueeze(m, back) full = Expand(u, shape)
        rest = Slice(shape, two, far)""",
    "items": """z0 = ReduceMean<keepdims = 0>(z, last_two) m = Less(z0, c) u = Unsqueeze(m, last_two)
        full = Expand(u, shape) rest = Slice(shape, one, far)""",
}
READ = "found = NonZero(m) at = Transpose(found) a = GatherND(x, at) b = GatherND(z, at)"
PLACES = "all = NonZero(full) places = Transpose<perm = [1, 0]>(all)"
WRITES = {
    "legacy": f"""{PLACES} flat = Reshape(new, back) sizes = Shape(places) n = Gather(sizes, first)
        stop = Unsqueeze(n, zero) cut = Slice(flat, zero, stop, zero) y = ScatterND(x, places, cut)""",
    "dynamo": f"""{PLACES} line = Reshape(m, back) ones = Cast<to = 7>(line) n = ReduceSum(ones)
        sizes = Concat<axis = 0>(n, rest) wide = Expand(new, sizes) flat = Reshape(wide, back)
        y = ScatterND(x, places, flat)""",
}
UPDATE = "p = Sub(b, c) q = Abs(p) r = Sqrt(q) new = Mul(a, r)"


def example(mask, body, shapes=((2, 5), (1, 9), (3, 1)), **weights):
    nodes = f"shape = Shape(x) {MASKS[mask]} {READ} {body}"
    text = f"(float[batch,time,4] x, float[batch,time,4] z) => (y) {{ {nodes} }}"
    return Example(text, shapes, weights=WEIGHTS | weights)


def check_as_one_kernel(case, folder):
    case.check(folder)
    plan = planner.compile_model(folder / "model.onnx", Options(), planner.Target()).plan
    assert plan.batching.symbol == "batch"
    assert sum(kernel.stage == "run" and "ReduceMean" not in kernel.ops for kernel in plan.general.kernels) <= 1


@pytest.mark.parametrize("exporter", WRITES)
@pytest.mark.parametrize("mask", MASKS)
def test_an_update_is_a_where(mask, exporter, tmp_path):
    check_as_one_kernel(example(mask, f"{UPDATE} {WRITES[exporter]}"), tmp_path)


@pytest.mark.parametrize(("mask", "value"), [("elements", "c"), ("rows", "c"), ("rows", "v"), ("items", "v")])
def test_a_fill_is_a_where(mask, value, tmp_path):
    check_as_one_kernel(example(mask, f"new = Identity({value}) {WRITES['dynamo']}"), tmp_path)


def test_what_is_not_chosen_may_be_nan(tmp_path):
    example("elements", f"p = Sub(b, c) new = Log(p) {WRITES['legacy']}").check(tmp_path, run_kernels)


@pytest.mark.parametrize("op", ["Sum", "Mean", "Prod", "Min", "Max"])
@pytest.mark.parametrize(("mask", "operands"), [("elements", "(a)"), ("rows", "<keepdims = 0>(a, zero)")])
def test_a_reduction_leaves_out_what_is_not_chosen(op, mask, operands, tmp_path):
    for threshold in (0.25, 9):
        example(mask, f"y = Reduce{op}{operands}", c=np.float32(threshold)).check(tmp_path)
    assert not declined(tmp_path)


def test_a_reduction_may_name_an_axis_twice(tmp_path):
    example("elements", "y = ReduceSum(a, both)", both=[0, -1]).check(tmp_path)
    assert not declined(tmp_path)


def declined(folder):
    file = ModelFile(folder / "model.onnx")
    dimensions = Dimensions.declared(request_inputs(file, Options()), Options())
    try:
        import_graph(file, Options(), dimensions)
    except UnsupportedModel:
        assert dimensions.declined_masks
    return dimensions.declined_masks


@pytest.mark.parametrize(
    ("mask", "body", "stops_at"),
    [
        ("elements", "new = Add(a, v)", "new"),
        ("rows", "new = Add(a, square)", "new"),
        ("elements", "new = Slice(a, back, lowest, zero, back)", "new"),
        ("elements", "new = Slice(a, one, far)", "new"),
        ("elements", "s = Reshape(a, pair) new = Neg(s)", "s"),
        ("elements", "other = Less(z, c) o = NonZero(other) t = Transpose(o) new = GatherND(z, t)", "y"),
    ],
)
def test_rows_that_depend_on_their_number_or_on_another_mask_are_not_rewritten(mask, body, stops_at, tmp_path):
    case = example(mask, f"{body} {WRITES['legacy']}", square=normal(4, 4), lowest=[-(2**62)], pair=[2, -1])
    saved(case.model, tmp_path)
    assert declined(tmp_path) == {stops_at}


def test_a_range_that_is_spelled_with_nonzero_may_be_shorter_than_its_table(tmp_path):
    text = """(float[n] x, float[m] table) => (y) {
        s = Shape(x) ones = ConstantOfShape<value = int64[1] {1}>(s) found = NonZero(ones) at = Transpose(found)
        picked = GatherND(table, at) y = ReduceSum(picked)
    }"""
    Example(text, [(3, 7)]).check(tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "width = Shape<start = 1>(a) b = Expand(c, width)",
        "count = Shape<end = 1>(a) b = Slice(a, zero, count, one)",
        "b = Reshape(a, wide)",
        "width = Shape<start = 1>(a) sizes = Concat<axis = 0>(width, back) b = Reshape(a, sizes)",
    ],
)
def test_the_number_of_rows_is_not_mistaken_for_an_equal_size(body, tmp_path):
    text = f"""(float[4,4] x) => (y) {{
        m = Gather<axis = 1>(x, first) chosen = Greater(m, c) found = NonZero(chosen) at = Transpose(found)
        a = GatherND(x, at) {body} y = ReduceSum(b, zero)
    }}"""
    Example(text, [()], weights=WEIGHTS | {"wide": [4, -1]}).check(tmp_path)
    assert declined(tmp_path) == {"b"}
