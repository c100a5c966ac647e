"""The choice of a token, in real kernels."""

import numpy as np
import onnx
import pytest
from scipy import stats

import planner
from bench import tiny_models
from gpu_runtime import Session, open_device
from service.supervisor.planning_child.tasks.graph import TaskGraph
from service.task import TEMPERATURE, TOP_K, TOP_P, Sampling
from tests.kernels.compare import target_like
from tests.kernels.nvidia import open_card

WORDS, ROWS = 8501, 250


def chooser(folder, words=WORDS):
    """A model from logits and settings to a token."""
    path, settings = folder / "chooser.onnx", {TEMPERATURE: np.float32, TOP_K: np.int32, TOP_P: np.float32}
    inputs = {"logits": (np.float32, ["batch", 1, words])} | {name: (t, ["batch"]) for name, t in settings.items()}
    path.write_bytes(tiny_models.build([], inputs, {"logits": inputs["logits"]}))
    graph = TaskGraph(path, planner.Options())
    graph.add("ChooseToken", *inputs, output="token")
    graph.save(path, [onnx.helper.make_tensor_value_info("token", onnx.TensorProto.INT64, None)])
    return path


@pytest.fixture(scope="module", params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda", "opencl"))])
def choose(request, tmp_path_factory):
    device = open_device("cpu") if request.param == "cpu" else open_card(request.param)[0]
    options = planner.Options(max={"batch": ROWS})
    built = planner.compile_model(chooser(tmp_path_factory.mktemp("chooser")), options, target_like(device, "native"))

    def run(logits, settings, seed=0):
        rows = [one.inputs() for one in settings]
        inputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        logits = np.broadcast_to(logits, (len(rows), WORDS))[:, None].astype(np.float32)
        return session.run({"logits": logits} | inputs, seed=seed)["token"]

    with Session(built, device) as session:
        yield run


def by_sorting(logits, sampling):
    """Each token's probability, as transformers defines it."""
    scaled = logits.astype(np.float64) / sampling.temperature
    weights = np.exp(scaled - scaled.max())
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    order = np.argsort(-weights)
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= sampling.top_p * weights.sum()]] = 0
    return weights / weights.sum()


def peaked():
    """Twenty likely tokens, among them the first and the last, over a long tail."""
    random = np.random.default_rng(0)
    logits = random.normal(size=WORDS).astype(np.float32)
    logits[[0, WORDS - 1, 1, 255, 256, *random.choice(WORDS, 15)]] = np.linspace(8, 6, 20)
    return logits


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.5), Sampling(2, top_k=7), Sampling(top_p=0.3), Sampling(1.5, 12, 0.7), Sampling(1, 10**6)],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(choose, sampling):
    logits = peaked()
    tokens = np.concatenate([choose(logits, [sampling] * ROWS, seed) for seed in range(16)])
    counts, expected = np.bincount(tokens, minlength=WORDS), by_sorting(logits, sampling) * len(tokens)
    assert not counts[expected == 0].any()
    # The rare tokens are pooled by their ids, so that each group is expected often enough for the test.
    groups = np.where(expected > 10, 4 + np.arange(WORDS), np.arange(WORDS) % 4)
    counts, expected = np.bincount(groups, counts), np.bincount(groups, expected)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_the_limits_part_neighbours_and_keep_ties(choose):
    logits, near = np.zeros(WORDS), [4000, 17, 8000, 300, 5]
    logits[near] = 30 - 1e-5 * np.array([0, 1, 2, 2, 3])

    def drawn(**limits):
        return set(choose(logits, [Sampling(**limits)] * ROWS).tolist())

    assert [drawn(top_k=k) for k in (1, 2, 3, 4, 5)] == [set(near[:count]) for count in (1, 2, 4, 4, 5)]
    assert [drawn(top_p=p) for p in (0, 0.19, 0.21, 0.81)] == [set(near[:count]) for count in (1, 1, 2, 5)]
    assert drawn(top_k=2, top_p=0.45) == {near[0]}


def test_the_limits_are_exact_and_pass_over_masked_tokens(choose):
    logits, step = np.full(WORDS, -np.inf, np.float32), np.spacing(np.float32(3))
    logits[[9, 8500, 40, 41]] = 3, 3 - step, 3 - 2 * step, np.finfo(np.float32).min
    for limits, kept in [({"top_k": 2}, {9, 8500}), ({"top_p": 0.3}, {9}), ({"top_k": 50}, {9, 8500, 40})]:
        assert set(choose(logits, [Sampling(**limits)] * ROWS).tolist()) == kept


def test_greedy_is_the_first_maximum(choose):
    logits = np.random.default_rng(1).normal(size=(6, WORDS)).astype(np.float32)
    logits[1, [8400, 700, 701]] = 9
    logits[2, [3, WORDS - 1]] = 9, np.nextafter(np.float32(9), np.float32(10))
    logits[3, ::2] = -np.inf
    logits[4] *= 1e30
    logits[5] -= 1e4
    assert choose(logits, [Sampling(0, 5, 0.5)] * 6).tolist() == logits.argmax(1).tolist()


def test_logits_that_give_no_probabilities_give_no_token(choose):
    logits = np.zeros((4, WORDS))
    logits[0, 7000], logits[1, 5], logits[2], logits[3, 9] = np.nan, np.inf, -np.inf, 99
    for sampling in (Sampling(0), Sampling(), Sampling(1, 5, 0.5)):
        assert choose(logits, [sampling] * 4).tolist() == [-1, -1, -1, 9]


def test_a_row_depends_on_its_seed_and_not_on_other_rows(choose):
    logits, own = peaked(), Sampling(2, 500, 0.9)
    alone = [choose(logits, [own], seed)[0] for seed in range(20)]
    assert [choose(logits, [own, Sampling(0), Sampling(top_k=3)], seed)[0] for seed in range(20)] == alone
    assert len(set(alone)) > 10
