"""Rows of different lengths share a batch only where each then gets what it would get alone."""

import numpy as np
import pytest

from planner import Options
from planner.compiler.batching import prove_batching
from planner.compiler.packing import one_row
from planner.explain import plan_json, plan_text
from planner.importer.dimensions import Dimensions
from planner.importer.lowering import import_graph, request_inputs
from planner.importer.model_file import ModelFile
from planner.ir import interpreter
from planner.ir.graph import static_tensors
from planner.packed_batch import NotPackable
from planner.simplify import simplify
from tests.kernels.compare import reference
from tests.planner.graphs import GPU, Graph, compiled, saved, stored
from tests.planner.packed_graphs import BOUNDS, ENCODERS, assert_each_as_alone, interpret_packed, rows_of
from tests.planner.random_graphs import RandomGraph
from tests.switches import ALL_KERNELS


def packed_and_alone(model, **options):
    """The packed graph, and what runs one row in the graph as it was imported. Raises `NotPackable`."""
    with saved(model) as path:
        file, options = ModelFile(path), Options(**options)
        dimensions = Dimensions.declared(request_inputs(file, options), options)
        whole = import_graph(file, options, dimensions)
        if (batching := prove_batching(whole)) is None or len(dimensions.bounds) < 2:
            raise NotPackable("its rows are not independent")
        graph, pack = one_row(file, options, dimensions, whole, batching)
    simplify(graph)
    packed = pack(graph)

    def alone(row, length):
        given, dims = {t: row[t.name] for t in whole.inputs}, {packed.rows.value: 1, packed.length.value: length}
        return dict(zip(whole.outputs, interpreter.run(list(whole.outputs.values()), given, dims), strict=True))

    return packed, alone


def check_mixes(model, mixes, **options):
    packed, alone = packed_and_alone(model, **options)
    for seed, mix in enumerate(mixes):
        lengths = [max(length, packed.length.low) for length in mix]
        rows = rows_of(model, lengths, seed)
        assert_each_as_alone(interpret_packed(packed, rows, lengths), list(map(alone, rows, lengths)), 2e-3)


def packs_rightly(seed):
    """Whether the seed's graph packs. If it does, its answers are checked."""
    random, graph = np.random.default_rng(seed), RandomGraph(seed, rows=True)
    mixes = [[0, 19, 1, 0], *(random.choice([0, 1, 2, 5, 8, 19], count).tolist() for count in (1, 3, 6))]
    try:
        check_mixes(graph.model, mixes, max={"s": 19})
    except NotPackable:
        return False
    return True


@pytest.mark.parametrize("first", [0, 80] if ALL_KERNELS else [0])
def test_random_graphs_pack_rightly_or_not_at_all(first):
    assert 10 <= sum(map(packs_rightly, range(first, first + 80))) <= 70


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_pack(name):
    check_mixes(ENCODERS[name](), [[3, 0, 40, 1, 0], [0], [1, 1]], max=BOUNDS)


def signal(g):
    return g.input("x", "batch", 4, "length")


def embedded(g):
    return g.Gather(g.weight(50, 4), g.input("ids", "batch", "length", dtype=np.int64))


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.ArgMax(g.ReduceMean(signal(g), [2]), axis=1),
        lambda g: g.ReduceMax(embedded(g), [1]),
        lambda g: g.Gather(embedded(g), -1, axis=1),
        lambda g: g.MaxPool(signal(g), kernel_shape=[3], pads=[1, 1]),
        lambda g: g.ArgMax(signal(g), axis=2),
        lambda g: g.TopK(embedded(g), [1], axis=2, outputs=2)[1],
    ],
)
def test_what_padding_would_change_is_kept(build):
    model = (g := Graph()).model(build(g))
    packed, _ = packed_and_alone(model)
    rows = rows_of(model, lengths := [5, 8, 1, 2])
    assert_each_as_alone(interpret_packed(packed, rows, lengths), list(map(reference(model), rows)))


OBSTACLES = {
    "'it' (Conv) has a result of": lambda g: g.conv(signal(g), 4, 4, 3, strides=[2], auto_pad="SAME_UPPER", name="it"),
    "'it' (MaxPool) has a result of": lambda g: g.MaxPool(
        signal(g), kernel_shape=[2], strides=[2], ceil_mode=1, name="it"
    ),
    "'it' (Conv) is a convolution along the length": lambda g: g.conv(signal(g), 4, 4, 3, name="it"),
    "'it' (TopK) sorts along the length": lambda g: g.TopK(x := signal(g), g.Shape(x, start=2), outputs=2, name="it")[
        1
    ],
    "output 'it' is not one value for each token": lambda g: g.Slice(signal(g), [1], [999], [2], name="it"),
    "'x' has the batch on axis 1": lambda g: g.Transpose(g.input("x", 2, "batch", "length"), perm=[1, 0, 2]),
    "its rows vary in 2 dimensions": lambda g: g.Relu(g.input("x", "batch", "length", "width")),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_the_plan_names_what_keeps_lengths_apart(reason):
    plan = compiled((g := Graph()).model(OBSTACLES[reason](g)), pad=("length",)).plan
    assert plan.packing is None
    assert plan.batching is not None
    assert [note for note in plan.notes if "only requests of equal sizes share a batch" in note and reason in note]
    assert reason in plan_text(plan)
    assert plan_json(plan)["packing"] is None


def test_a_batch_is_bounded_by_tokens():
    model = ENCODERS["bert"]()
    plan = compiled(model, max=BOUNDS).plan
    assert (plan.packing.most_rows, plan.packing.most_tokens) == (256, 32 * 160)
    assert [symbol.high for symbol in plan.symbols] == [32, 160]
    assert plan_json(plan)["packing"] == {"dimension": "length", "rows": 256, "tokens": 5120}
    assert (
        plan.workspace_bytes
        <= 1.02 * compiled(model, max=BOUNDS, hot=({"batch": 32, "length": 160},)).plan.hot[0].memory.workspace
    )
    assert compiled(model, max=BOUNDS | {"batch": 8}).plan.packing.most_rows == 8


def test_attention_over_weights_alone_still_depends_on_the_length():
    g = Graph()
    x = signal(g)
    keys = g.Gather(g.weight(12, 4), g.Range(0, g.Squeeze(g.Shape(x, start=2)), 1))
    attended = g.MatMul(g.Softmax(g.MatMul(g.weight(1, 4), g.Transpose(keys))), keys)
    check_mixes(g.model(g.Add(g.ReduceSum(x, [2], keepdims=0), attended)), [[3, 0, 12, 1], [0, 0]], max={"length": 12})


def test_no_table_is_made_for_a_length_that_the_graph_refuses():
    g = Graph()
    x = g.input("x", "batch", "length")
    pairs = g.ReduceSum(g.Reshape(x, [0, 2, -1]), [2])
    table = g.Exp(g.Gather(g.weight(16), g.Range(0, g.Squeeze(g.Shape(x, start=1)), 1)), name="table")
    model = g.model(g.Add(x, table), pairs)
    for bound, tables in ((10, 1), (11, 0)):
        packed, _ = packed_and_alone(model, max={"length": bound})
        assert sum(t.name == "table" for t in static_tensors(packed.graph.tensors())) == tables
        check_mixes(model, [[4, 10, 2]], max={"length": bound})


def test_rows_take_no_room_that_only_a_fused_tensor_seems_to_leave():
    g = Graph()
    x = g.input("x", "batch", "length", 1024)
    model = g.model(g.ReduceSum(g.Mul(g.Unsqueeze(x, [2]), g.Unsqueeze(x, [3])), [1]))
    assert compiled(model, max={"length": 16}).plan.packing.most_rows == 32


@pytest.mark.parametrize(("rows", "reason"), [(1024, "in place of 2048 MiB"), (2048, "2147483648 positions")])
def test_packing_gives_way_where_it_has_no_room(rows, reason):
    g = Graph()
    x = g.input("x", "batch", "length", dtype=np.uint8)
    plan = compiled(g.model(g.Sub(x, g.ReduceMin(x, [1]))), max={"batch": rows, "length": 1 << 20}).plan
    assert plan.packing is None
    assert [note for note in plan.notes if reason in note]


def test_packing_lowers_no_default_bound():
    model = (g := Graph()).model(g.Softmax(g.input("x", "batch", 4096, "length")))
    assert [symbol.high for symbol in compiled(model).plan.symbols] == [32, 1024]


def test_an_input_keeps_its_known_categories():
    g = Graph()
    ids = g.input("ids", "batch", "length", dtype=np.int64)
    plan = compiled(g.model(g.OneHotEncoder(ids, cats_int64s=[5, 6], zeros=0, domain="ai.onnx.ml"))).plan
    assert plan.packing is not None
    assert dict(plan.inputs[0].examples)[None] in (5, 6)


def test_masked_scores_along_the_length_keep_their_range_in_fp16():
    g = Graph()
    scores = g.MatMul(g.input("x", "batch", "length", 16), g.weight(16, 4))
    model = g.model(g.Softmax(g.Add(scores, g.input("mask", "batch", "length", 1)), axis=1))
    plan = compiled(model, GPU, precision="fp16").plan
    assert plan.packing is not None
    assert {tensor.dtype for tensor in stored(plan.general, "aux")} == {"float32"}


def test_an_output_that_equals_another_tensor_is_listed_once():
    assert compiled(RandomGraph(1051, rows=True).model, max={"s": 19}).plan.packing is not None
    g = Graph()
    x = g.input("x", "batch", "length", 4)
    twins = [g.Reshape(g.ReduceSum(x, [1]), [0, 2, 2]) for _ in range(3)]
    plan = compiled(g.model(g.Relu(twins[0]), *twins[1:])).plan
    assert plan.packing is not None
    assert [port.name for port in plan.outputs][1:] == twins[1:]
