"""GroupQueryAttention and onnxruntime's RotaryEmbedding, against onnxruntime."""

import numpy as np
import pytest

from planner import InvalidInput, UnsupportedModel
from planner.ir.expr import walk
from tests.operators.support import Example, between, imported, interpret_general, run_kernels, saved

STEPS = [(2, 5, 0), (3, 1, 7), (1, 3, 6), (1, 1, 0)]
"""Rows, new tokens and cached ones. onnxruntime takes several new tokens after a cache only for one row."""
PACKED, APART = "float[n,s,256] x", "float[n,s,128] x, float[n,s,64] a, float[n,s,64] b"
LENGTHS = """
    one = Constant<value = int64[1] {1}>()
    sums = ReduceSum<keepdims = 0>(mask, one)
    less = Sub(sums, one)
    last = Cast<to = 6>(less)
    width = Shape<start = 1>(mask)
    total = Cast<to = 6>(width)
"""
ALL_ONES = """
    rows_and_new = Shape<end = 2>(x)
    cached = Shape<start = 2, end = 3>(keys)
    second = Constant<value = int64[2] {0, 1}>()
    more = Mul(cached, second)
    whole = Add(rows_and_new, more)
    mask = ConstantOfShape<value = int64[1] {1}>(whole)
"""


def tables(pairs):
    angles = np.arange(200)[:, None] * 0.7 ** np.arange(pairs)
    return {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}


def attention(inputs=PACKED, attributes="", more="", extra="", pairs=16, mask=", int64[n,t] mask"):
    """Four heads of 32 over two of keys and values, with lengths from a mask as in onnxruntime-genai's files."""
    text = f"""({inputs}, float[n,2,p,32] keys, float[n,2,p,32] values{mask}{extra}) => (y, k, v) {{
        {"" if mask else ALL_ONES} {LENGTHS}
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attributes}>(
            {'x, "", ""' if inputs == PACKED else "x, a, b"}, keys, values, last, total{more})
    }}"""
    shapes = [(n, s, p, s + p)[: 3 + bool(mask)] for n, s, p in STEPS]
    weights = tables(pairs) if "cos" in more else {}
    return Example(text, shapes, 21, weights, {"mask": between(1, 2)})


def rotation(x, positions, attributes="", pairs=8):
    text = f"({x} x, {positions} at) => (y) {{ y = com.microsoft.RotaryEmbedding{attributes}(x, at, cos, sin) }}"
    return Example(text, [(1, 1), (3, 7)], 21, tables(pairs), {"at": between(0, 30)})


TURNED = {"attributes": ", do_rotary = 1", "more": ", cos, sin"}
EXAMPLES = {
    "packed": attention(),
    "apart": attention(APART, ", scale = 0.4"),
    "turned": attention(**TURNED),
    "turned_in_part": attention(APART, ", do_rotary = 1, rotary_interleaved = 1", ", cos, sin", pairs=8),
    "window": attention(attributes=", local_window_size = 3"),
    "soft_cap_and_bias": attention(APART, ", softcap = 1.5", ', "", "", "", bias', ", float[1,4,s,t] bias"),
    "mask_of_ones": attention(**TURNED, mask=""),
    "rotation": rotation("float[n,s,48]", "int64[n,s]"),
    "rotation_from_an_offset": rotation("float[n,3,s,16]", "int64[1]", "<interleaved = 1>"),
    "rotation_in_part": rotation("float[n,s,48]", "int64[n,s]", "<num_heads = 3, rotary_embedding_dim = 8>", 4),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_interpreted(name, tmp_path):
    EXAMPLES[name].check(tmp_path)


def test_kernels_answer_whole_rows_and_refuse_padded_ones(tmp_path):
    example = EXAMPLES["turned"]
    example.check(tmp_path, run_kernels)
    padded = example.feeds[1]
    padded["mask"][2, 0] = 0
    with pytest.raises(InvalidInput, match="takes no padding"):
        run_kernels(tmp_path / "model.onnx", [padded])


def test_a_cache_with_spare_room_is_refused(tmp_path):
    example = EXAMPLES["packed"]
    feed = example.feeds[1]
    feed["mask"] = feed["mask"][:, :4]
    with pytest.raises(InvalidInput, match="takes no padding"):
        interpret_general(saved(example.model, tmp_path), [feed])


def test_positions_past_the_tables_are_refused(tmp_path):
    example = attention(**TURNED)
    example.shapes = [(1, 3, 198, 201)]
    with pytest.raises(InvalidInput, match="only 200 entries"):
        interpret_general(saved(example.model, tmp_path), example.feeds)


@pytest.mark.parametrize(("name", "checks"), [("mask_of_ones", False), ("turned", True)])
def test_a_mask_of_ones_needs_no_check(name, checks, tmp_path):
    graph, _ = imported(saved(EXAMPLES[name].model, tmp_path))
    parts = walk(expr for tensor in graph.tensors() for expr in tensor.op.expressions)
    assert any(part.op == "checked" for part in parts) == checks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attributes": ", smooth_softmax = 1"}, "smooth_softmax=1"),
        ({"attributes": ", causal = 0"}, "causal=0"),
        ({"attributes": ", kv_cache_bit_width = 8"}, "'kv_cache_bit_width' is not supported"),
        ({"more": ', "", "", at', "extra": ", int64[n,s] at"}, "position_ids"),
        ({"more": ', "", "", "", "", sink', "extra": ", float[4] sink"}, "inputs after attention_bias"),
    ],
)
def test_what_is_not_supported_is_refused(change, message, tmp_path):
    with pytest.raises(UnsupportedModel, match=message):
        imported(saved(attention(**change).model, tmp_path))
