"""What stays out is named in one message, and what is malformed gets its cause."""

import numpy as np
import onnx
import pytest

from planner import InvalidModel, InvalidOptions, Options, UnsupportedModel
from planner.importer.lowering import NeedsFixedShapes
from tests.operators.support import imported, model_of, saved


def refusal(folder, model, kind=UnsupportedModel, options=None):
    with pytest.raises(kind) as caught:
        imported(saved(model_of(model) if isinstance(model, str) else model, folder), options)
    return str(caught.value)


def test_one_message_names_every_node_input_and_weight(tmp_path):
    model = model_of(
        """(float[n,4] x, string[2] words, seq(float[2]) items, int64[2] shape) => (a, b, c, d, e, f, g, h) {
            [first] a = ImageDecoder(x)
            [second] b = ImageDecoder(a)
            [maybe] c = Optional(x)
            [mine] d = local.Mystery(b)
            [join] e = StringConcat(words, words)
            [count] f = SequenceLength(items)
            [fold] g = ReduceSum(x, shape)
            h = DequantizeLinear(phases, x)
        }"""
    )
    model.graph.initializer.append(onnx.helper.make_tensor("phases", onnx.TensorProto.COMPLEX64, [2], [1, 2j]))
    message = refusal(tmp_path, model)
    for part in (
        "ImageDecoder (nodes 'first', 'second'): pictures are decoded on the host",
        "(node 'maybe'): optional values",
        "local.Mystery (node 'mine'): the operator is not supported",
        "(node 'join'): strings",
        "input 'items': it is not a tensor",
        "weight 'phases': the type complex64",
        "fix=shape:",
    ):
        assert part in message


def test_nodes_that_no_output_needs_are_not_refused(tmp_path):
    graph, _ = imported(saved(model_of("(float[n] x) => (y) { unused = Optional(x) y = Relu(x) }"), tmp_path))
    assert [tensor.name for tensor in graph.named] == ["y"]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Relu<slope = 2.0>(x)", "'slope' is not known"),
        ("com.microsoft.QuickGelu<beta = 2.0>(x)", "'beta' is not supported"),
        ("com.microsoft.FusedConv<spin = 1>(x, x)", "'spin' is not supported"),
        ("com.microsoft.Attention<num_heads = 1, do_rotary = 1>(x, x)", "do_rotary=1"),
        ('Gelu<approximate = "fast">(x)', "approximate='fast'"),
        ('MaxPool<kernel_shape = [1], auto_pad = "SAME">(x)', "auto_pad='SAME'"),
        ("Cast<to = 14>(x)", "complex64"),
    ],
)
def test_an_attribute_is_never_ignored(node, cause, tmp_path):
    assert cause in refusal(tmp_path, f"(float[2,2,2] x) => (y) {{ y = {node} }}")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, i)", "must be float32"),
        ("y = Sqrt(i)", "cannot be of type int64"),
        ("y = Add(x)", "it has 1 inputs"),
        ('y = MatMul("", x)', "input A is missing"),
        ("y = Concat(x, x)", "axis is missing"),
        ("y = Softmax<axis = 1.5>(x)", "must be of type int"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("y = MatMul(x, x)", "3 and 2 must be equal"),
        ("k = Constant<value_int = -3>() y = Gather(x, k)", "only 2 entries"),
        ("k = Constant<value_ints = [1, 7]>() y = Gather(x, k)", "only 2 entries"),
        ("z, y = Relu(x)", "no output to call 'y'"),
        ("y = Relu(ghost)", "'ghost', which nothing produces"),
        ("y = Relu(x) y = Relu(x)", "defined twice"),
        ("[p] a = Add(x, y) [q] y = Relu(a)", "a cycle through the nodes"),
        ("z = Relu(x)", "no node produces the output 'y'"),
    ],
)
def test_a_malformed_graph_gets_its_cause(body, cause, tmp_path):
    assert cause in refusal(tmp_path, f"(float[2,3] x, int64[2,3] i) => (y) {{ {body} }}", InvalidModel)


def test_opsets(tmp_path):
    assert "opset 6 is too old" in refusal(tmp_path, model_of("(float[2] x) => (y) { y = Add(x, x) }", 6))
    assert "opset 90 is too new" in refusal(tmp_path, model_of("(float[2] x) => (y) { y = Add(x, x) }", 90))
    imported(saved(model_of("(float[2] x) => (y) { y = Add(x, x) }", 7), tmp_path))


@pytest.mark.parametrize("node", ["Log1p(x)", "Sinh(x)", "Round(x)", "LayerNormalization(x, x)"])
def test_an_operator_from_a_later_opset_takes_only_the_types_that_it_has_there(node, tmp_path):
    imported(saved(model_of(f"(float[2] x) => (y) {{ y = {node} }}", 8), tmp_path))
    on_bytes = model_of(f"(uint8[2] x) => (y) {{ y = {node} }}", 8)
    assert "cannot be of type uint8" in refusal(tmp_path, on_bytes, InvalidModel)


def test_hot_is_advised_only_where_it_would_help(tmp_path):
    assert "option hot" in refusal(tmp_path, "(float[n,m] x) => (y) { y = DFT(x) }", NeedsFixedShapes)
    with pytest.raises(UnsupportedModel) as caught:
        imported(saved(model_of("(float[n,m] x) => (y, z) { y = DFT(x) z = Optional(x) }"), tmp_path))
    assert not isinstance(caught.value, NeedsFixedShapes)


@pytest.mark.parametrize("values", [(1.5, 2), (1, 2, 3), (2**63, 1), (float("nan"), 1)])
def test_fix_must_fit_its_input(values, tmp_path):
    text = "(float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"
    assert "fix gives shape" in refusal(tmp_path, text, InvalidOptions, Options(fix={"shape": values}))


def test_a_huge_constant_is_never_built(tmp_path):
    text = """(float[4] x) => (y) {
        huge = ConstantOfShape<value = int64[1] {1}>(size)
        total = ReduceSum(huge)
        y = Expand(x, total)
    }"""
    assert "too large to compute" in refusal(tmp_path, model_of(text, size=np.array([1 << 40])))
    assert "too large for any device" in refusal(tmp_path, model_of(text, size=np.array([1 << 40] * 2)))
