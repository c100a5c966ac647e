"""Which tensors a sequence keeps, and where their slots lie."""

from dataclasses import replace

import onnx
import pytest

import planner
from planner import InvalidOptions, Options, Target
from planner.plan.samples import sample_dims, sample_lengths
from tests.planner.decoders import DECODERS, for_sequences

COUNTER = """
count (float[n, 4] x, float[2, n, 3] "h:0", int64[n] tag) => (float[n, 4] y, float[2, n, 3] "next:0", int64[n] same) {
    y = Relu(x)
    "next:0" = Neg("h:0")
    same = Neg(tag)
}"""
DECODER = """
decode (float[n, s, 8] x, float[n, p, 8] "past_key_values.0.key") => (float[n, t, 8] "present.0.key") {
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", x)
}"""


@pytest.fixture
def plan(tmp_path):
    def compile_text(text, target=None, **options):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}'), tmp_path / "m.onnx")
        return planner.compile_model(tmp_path / "m.onnx", Options.parse(options.items()), target or Target()).plan

    return compile_text


def test_a_slot_holds_one_row_of_each_named_input(plan):
    assert plan(COUNTER).state is None
    state = plan(COUNTER, state="h:0 : next:0, tag", sequences="5", sequence_idle="0.5").state
    assert [(c.input, c.output, c.offset, c.bytes) for c in state.carried] == [
        ("h:0", "next:0", 0, 32),
        ("tag", None, 160, 16),
    ]
    assert (state.slots, state.bytes, state.idle_seconds, state.rows) == (5, 240, 0.5, "n")


def test_a_decoders_caches_pair_up_unless_memory_is_tight_or_it_is_told_not_to(plan):
    state = plan(DECODER, max="p:100").state
    assert [(c.input, c.output, c.bytes) for c in state.carried] == [("past_key_values.0.key", "present.0.key", 3200)]
    assert state.most_positions == 100
    assert plan(DECODER, sequences="0").state is None
    tight = Target(workspace_limit=1 << 20)
    assert "runs no sequences" in plan(DECODER, tight).notes[-1]
    assert plan(DECODER, tight, sequences="2").state.slots == 2


def test_slots_that_are_asked_for_hold_what_the_largest_plan_takes(plan):
    model = plan(DECODER, sequences="2")
    longest = max(symbol.high for extra in model.extra for symbol in extra.limits if symbol.name == "p")
    assert model.state.carried[0].bytes == longest * 8 * 4 > plan(DECODER).state.carried[0].bytes


def test_no_tensors_slots_cross_from_one_buffer_to_the_next(plan):
    target = Target(max_buffer_bytes=4096)
    state = plan(COUNTER, target, state="tag,h:0:next:0", sequences="100").state
    assert [(c.offset, c.bytes) for c in state.carried] == [(0, 16), (4096, 32)]
    with pytest.raises(InvalidOptions, match="use sequences=128 or fewer"):
        plan(COUNTER, target, state="h:0", sequences="129")
    assert plan(COUNTER, target, state="h:0", sequences="128").state.bytes == 4096


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": "h"}, "write INPUT:OUTPUT or INPUT, from the inputs 'x', 'h:0', 'tag'"),
        ({"state": "x:same"}, r"output 'same', int64 \[n\], to input 'x', float32 \[n, 4\]"),
        ({"state": "x,x:y"}, "names the input 'x' twice"),
        ({"sequences": "4"}, "name it with state=INPUT:OUTPUT"),
        ({"sequences": "1.5"}, "a whole number from 0 to 65536"),
        ({"sequence_idle": "nan"}, "a number of seconds from"),
    ],
)
def test_options_that_cannot_work_are_refused(plan, options, words):
    with pytest.raises(InvalidOptions, match=words):
        plan(COUNTER, **options)


def test_the_options_survive_their_text_form():
    options = Options(state=("h:0:next:0", "tag"), sequences=0, sequence_idle=0.25)
    assert Options.parse(options.pairs()) == options
    assert options.changed([("sequences", "")], {}) == replace(options, sequences=None)


def test_a_step_of_many_sequences_is_tuned_with_as_many_rows():
    """One request has far fewer rows, and variants that win for those are slow for a full step."""
    model = for_sequences(DECODERS["gpt2"](), Target(kind="gpu"), sequences=64).plan
    plan, found = model.general, []
    for typical in (shape for shape in plan.typical_shapes if shape["length"] == 1):
        dims = sample_dims(model, plan, wanted=typical)
        found.append(sample_lengths(model, plan, dims) or [dims[plan.packing.length]])
    assert sorted(found) == [[1], [1] * 4, [1] * 16, [1] * 64]
