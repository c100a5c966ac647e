"""The request parameter `seed`."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

import planner
from bench.server import binary_outputs
from tests.operators.support import model_of
from tests.planner.graphs import saved
from tests.service.support import LINEAR, refusal, stalled, together

NOISY = model_of("(float[batch,4] x) => (y) { u = RandomUniformLike(x) y = Add(x, u) }")


@pytest.fixture(scope="module")
def noisy(server):
    return server.upload("noisy", NOISY.SerializeToString(), "max=batch:8&hot=batch:6")


def zeros(rows):
    return {"x": np.zeros((rows, 4), np.float32)}


def expected(rows, seed):
    with saved(NOISY) as path:
        return planner.interpret(path, planner.Options(), zeros(rows), seed=seed)["y"]


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_a_seed_repeats_an_answer_and_no_seed_does_not(server, noisy, module):
    with module.InferenceServerClient(server.address if module is tritonclient.http else server.grpc_address) as client:

        def infer(**parameters):
            x = module.InferInput("x", [2, 4], "FP32").set_data_from_numpy(zeros(2)["x"])
            return client.infer("noisy", [x], parameters=parameters).as_numpy("y")

        for seed in (0, 2**63 - 1, str(2**64 - 1)):
            np.testing.assert_array_equal(infer(seed=seed), expected(2, int(seed)))
        assert (infer() != infer()).any()


@pytest.mark.parametrize("rows", [(1, 2, 3), (3, 1, 1)], ids=["hot", "general"])
def test_batch_mates_change_nothing(server, noisy, rows):
    calls = [lambda n=n, s=s: server.post("noisy", zeros(n), parameters={"seed": s}) for s, n in enumerate(rows)]
    before = server.stats("noisy")["execution_count"]
    with stalled(server):
        responses = together(*calls)
    assert server.stats("noisy")["execution_count"] - before < 3
    for seed, response in enumerate(responses):
        answer = binary_outputs(response.content, response.headers)["y"]
        np.testing.assert_array_equal(answer, expected(rows[seed], seed))


def test_a_request_that_is_split_draws_as_a_whole(server, noisy):
    answer = server.infer("noisy", zeros(22), parameters={"seed": 5, "timeout": 10**8})["y"]
    np.testing.assert_array_equal(answer, expected(22, 5))
    assert len(np.unique(server.infer("noisy", zeros(22))["y"], axis=0)) == 22


def test_the_seeds_are_no_input_of_the_models(server, noisy):
    assert [port["name"] for port in server.get("/v2/models/noisy")["inputs"]] == ["x"]
    assert "has no input" in refusal(server.post("noisy", zeros(1) | {"#random seeds": np.zeros((1, 2), "u8")}), 400)


@pytest.mark.parametrize("seed", [-1, 1.5, "lucky", True, str(2**64)])
def test_a_bad_seed_is_refused_only_where_it_matters(server, noisy, seed):
    assert "use a whole number from 0" in refusal(server.post("noisy", zeros(1), parameters={"seed": seed}), 400)
    assert server.post("linear", LINEAR.inputs(), parameters={"seed": seed}).status_code == 200


def test_packed_rows_draw_as_they_would_alone(server):
    model = model_of("(float[batch,length,4] x) => (y) { u = RandomUniformLike(x) y = Add(x, u) }")
    assert server.upload("tokens", model.SerializeToString(), "max=batch:8,length:16")["packing"] == "length"
    requests = [{"x": np.zeros((rows, length, 4), np.float32)} for rows, length in ((1, 9), (2, 3), (1, 16))]
    calls = [lambda x=x, s=s: server.infer("tokens", x, parameters={"seed": s}) for s, x in enumerate(requests)]
    with stalled(server):
        answers = together(*calls)
    assert server.stats("tokens")["execution_count"] < 3
    with saved(model) as path:
        for seed, inputs in enumerate(requests):
            alone = planner.interpret(path, planner.Options(), inputs, seed=seed)
            np.testing.assert_array_equal(answers[seed]["y"], alone["y"])
