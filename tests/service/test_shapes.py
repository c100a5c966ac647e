"""Requests of several kinds of shape wait in one queue, and each gets onnxruntime's answer."""

import numpy as np

from bench.server import binary_outputs
from tests.kernels.compare import assert_close, reference
from tests.operators.support import model_of
from tests.planner.extra_models import decoder, overridable, ranker
from tests.service.support import behind_a_stall, refusal


def batches_taken(server, name, model, shapes):
    server.upload(name, model.SerializeToString())
    random, names = np.random.default_rng(0), [value.name for value in model.graph.input]
    requests = [{n: random.standard_normal(s, np.float32) for n, s in zip(names, own, strict=True)} for own in shapes]
    responses, batches = behind_a_stall(server, name, requests)
    for inputs, response in zip(requests, responses, strict=True):
        assert response.status_code == 200, response.text
        assert_close(binary_outputs(response.content, response.headers), reference(model)(inputs), 1e-4)
    return batches


def test_long_requests_are_split_into_the_rows_that_fit(server):
    def step(rows, past):
        return (rows, 1, 4), (rows, past, 4), (rows, past + 1, 1)

    assert batches_taken(server, "long", decoder(), [step(5, 3000), step(1, 3000), step(1, 3000), step(3, 7)]) > 3


def test_requests_that_broadcast_never_merge(server):
    sizes = [(1, 5), (1, 5), (1, 300), (5, 1), (5, 5), (1, 1), (40, 40)]
    assert batches_taken(server, "ranker", ranker(), [((a, 4), (b, 4)) for a, b in sizes]) >= 6


def test_two_sizes_under_one_name_merge_only_with_their_like(server):
    model = model_of("(float[batch,time] x, float[batch,time] m) => (y) { y = Concat<axis = 1>(x, m) }")
    sizes = [(3, 3), (3, 7), (3, 7), (3, 7), (3, 7), (3, 5), (3, 3)]
    assert 3 <= batches_taken(server, "joined", model, [((2, a), (2, b)) for a, b in sizes]) < 7


def test_a_weight_can_be_sent_once_the_refusals_advice_is_followed(server):
    model, x = overridable("b"), np.ones((2, 4), np.float32)
    requests = [{"x": x, "b": np.full(3, value, np.float32)} for value in (1, 2)] + [{"x": x}] * 2
    server.upload("biased", model.SerializeToString())
    refusal = server.post("biased", requests[0])
    assert refusal.status_code == 400
    server.upload("biased", model.SerializeToString(), refusal.json()["error"].split()[-1])
    responses, _ = behind_a_stall(server, "biased", requests)
    for inputs, response in zip(requests, responses, strict=True):
        assert_close(binary_outputs(response.content, response.headers), reference(model)(inputs), 1e-4)
    assert server.post("biased", {"x": x, "b": np.ones(3)}).json()["error"].startswith("input 'b' is ")


def test_a_fixed_input_may_still_be_sent_with_its_value(server):
    model = model_of("(float[n] x, int64 rate, float[2] ends) => (y) { c = Cast<to = 1>(rate) y = Mul(x, c) }")
    server.upload("fixed", model.SerializeToString(), "fix=rate:16000,ends:0.1,inf")
    x, ends = np.ones(3, np.float32), np.array([0.1, np.inf], np.float32)
    for sent in ({}, {"rate": np.array(16000)}, {"rate": np.array([16000]), "ends": ends}):
        assert server.infer("fixed", {"x": x, **sent})["y"].tolist() == [16000] * 3
    for sent in ({"rate": np.array(8000)}, {"rate": np.array([16000] * 2)}, {"ends": -ends}):
        assert "is fixed at" in refusal(server.post("fixed", {"x": x, **sent}), 400)
