"""Requests that the general plan cannot take: one large input, a broadcast size of 1, two sizes under one name."""

from dataclasses import replace

import pytest

from planner import InvalidInput, InvalidOptions
from tests.operators.support import model_of, normal
from tests.planner import layers
from tests.planner.extra_models import CROSS, decoder, detector, ranker
from tests.planner.graphs import GPU, chosen, compiled


def programs(plan):
    return {kernel.variants[choice.variant].program for kernel in plan.kernels for choice in kernel.choices}


def test_one_large_picture_fits_the_workspace_and_the_kernels_of_many_small_ones():
    plan = compiled(detector(), GPU).plan
    large = chosen(plan, x=(1, 3, 800, 1066))
    assert large is not plan.general and large is chosen(plan, x=(2, 3, 1333, 1333))
    assert plan.workspace_bytes <= 1.01 * plan.general.memory.workspace
    assert programs(large) <= programs(plan.general)
    assert chosen(plan, x=(3, 3, 224, 224)) is plan.general
    assert any("large inputs" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("model", "options"), [(detector(1), {}), (detector(), {"max": {"batch": 1}}), (detector(channels=512), {})]
)
def test_an_ordinary_picture_fits_whatever_the_batch_and_the_model(model, options):
    plan = compiled(model, **options).plan
    assert chosen(plan, x=(1, 3, 800, 1066)).memory.workspace <= 1 << 30


def test_long_sequences_fit():
    frames = compiled(model_of("(float[batch,frames,384] x) => (y) { y = Relu(x) }")).plan
    audio = compiled(model_of("(float[batch,1,samples] x) => (y) { y = Relu(x) }")).plan
    boxes = compiled(model_of("(float[boxes,4] x) => (y) { y = Softmax<axis = 0>(x) }")).plan
    assert chosen(frames, x=(2, 1500, 384)) and chosen(audio, x=(1, 1, 480_000)) and chosen(boxes, x=(1000, 4))


def test_rows_that_cannot_be_split_come_before_sizes_that_are_more_than_ordinary():
    plan = compiled(model_of("(float[batch,frames,4] x) => (y) { y = ReduceSum(x) }")).plan
    assert chosen(plan, x=(5, 1500, 4)).limits and plan.most_rows({"batch": 5, "frames": 1500}) == 0


@pytest.mark.parametrize(
    ("model", "options"),
    [(layers.encoder(positions=512), {}), (detector(), {"max": {"height": 64, "width": 64}})],
)
def test_no_plan_goes_beyond_what_the_graph_or_the_options_allow(model, options):
    assert not compiled(model, **options).plan.extra


def test_a_dimension_named_as_a_sum_is_that_sum():
    plan = compiled(decoder()).plan
    assert list(plan.bounds) == ["batch", "sequence", "past"] and not plan.general.requirements
    assert chosen(plan, x=(1, 1024, 4), cache=(1, 1024, 4), mask=(1, 2048, 1)) is plan.general
    assert chosen(plan, x=(1, 1, 4), cache=(1, 3000, 4), mask=(1, 3001, 1))
    with pytest.raises(InvalidInput, match=r"input 'mask' .* is 7"):
        plan.bind({"x": (1, 2, 4), "cache": (1, 5, 4), "mask": (1, 8, 1)})


def test_options_can_still_name_a_sum():
    plan = compiled(decoder(), max={"mask.1": 64}, hot=({"past + sequence": 9, "sequence": 1},)).plan
    assert plan.bounds == {"batch": 32, "sequence": 64, "past": 64}
    assert plan.hot[0].bound == {"sequence": 1, "past": 8}
    with pytest.raises(InvalidOptions, match="which is not past \\+ sequence"):
        compiled(decoder(), hot=({"mask.1": 9, "sequence": 1, "past": 1},))


def test_past_plus_one_is_not_taken_at_its_word():
    assert chosen(compiled(decoder("past + 1")).plan, x=(1, 5, 4), cache=(1, 0, 4), mask=(1, 5, 1))


@pytest.mark.parametrize("options", [{}, {"max": {"queries": 1}}])
def test_a_size_of_one_is_broadcast_and_does_not_bound_its_twin(options):
    plan = compiled(ranker(), **options).plan
    assert plan.most_rows(plan.bind({"x": (1, 4), "d": (1000, 4)})) == 0
    assert chosen(plan, x=(1, 4), d=(1000, 4)) is not plan.general
    assert chosen(plan, x=(1, 4), d=(1, 4)) is plan.general and "documents" in plan.bounds
    with pytest.raises(InvalidInput, match=r"input 'd' .* axis 0 must equal axis 0 of input 'x', which is 2"):
        plan.bind({"x": (2, 4), "d": (3, 4)})


def test_sizes_that_more_than_broadcasting_ties_get_no_plan():
    text = "(float[a,4] x, float[b,4] z) => (y) { p = Mul(x, z) y = Concat<axis = 1>(p, x, z) }"
    assert not compiled(model_of(text)).plan.extra


def test_one_name_can_stand_for_two_sizes_where_the_graph_allows():
    plan = compiled(model_of(CROSS), max={"time": 16}).plan
    dims = plan.bind({"x": (2, 1, 4), "m": (2, 7, 4)})
    assert (dims, plan.most_rows(dims)) == ({"batch": 2, "time": 1, "m.1": 7}, 32)
    assert plan.bind({"x": (2, 7, 4), "m": (2, 7, 4)}) == {"batch": 2, "time": 7}
    text = "(float[n,4] x, float[n,4] z, float[n] unused) => (y) { p = MatMul(x, w) y = Add(p, z) }"
    assert not compiled(model_of(text, w=normal(4, 4))).plan.extra


def test_a_workspace_limit_holds_for_every_plan_and_spares_the_bounds_that_fit():
    usual = compiled(detector(1), GPU).plan
    limit = usual.general.memory.workspace
    limited = compiled(detector(1), replace(GPU, workspace_limit=limit)).plan
    assert limited.workspace_bytes <= limit < usual.workspace_bytes
    assert limited.symbols == usual.symbols


def test_a_workspace_limit_counts_the_bytes_of_alignment():
    usual = compiled(ranker(), GPU).plan
    limit = usual.general.memory.workspace - 1
    assert compiled(ranker(), replace(GPU, workspace_limit=limit)).plan.workspace_bytes <= limit
