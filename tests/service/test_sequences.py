"""Triton's sequences, through its own clients and a real server."""

import json
import queue

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from bench import tiny_models
from service.model_files.triton_config import FolderConfig, options_of
from service.protocol.classification import MAX_CLASSES
from service.protocol.large_json import LARGE_JSON
from tests.service.support import eventually, refusal

MODELS = [tiny_models.remembering(seed) for seed in range(2)]
OPTIONS = "state=h:next&sequences=4&max=batch:8"


class Follower:
    """One sequence, and the state that the server should have for it."""

    def __init__(self, sequence_id, model=MODELS[0]):
        self.id, self.model, self.steps, self.h = sequence_id, model, 0, np.zeros((1, 4), np.float32)

    def advance(self):
        """The next step's input, and its answer."""
        self.steps += 1
        x = self.model.inputs(hash((self.id, self.steps)) % 1000, 1)["x"]
        self.h = self.model.answer({"x": x, "h": self.h})["y"]
        return x, self.h

    def step(self, server, name, end=False):
        parameters = {"sequence_id": self.id, "sequence_start": not self.steps, "sequence_end": end}
        x, y = self.advance()
        outputs = server.infer(name, {"x": x}, parameters=parameters)
        assert list(outputs) == ["y"]
        np.testing.assert_allclose(outputs["y"], y, atol=1e-5)

    def refused(self, server, name, status=400, inputs=None, **parameters):
        inputs = inputs or self.model.inputs(0, 1)
        return refusal(server.post(name, inputs, parameters={"sequence_id": self.id, **parameters}), status)


@pytest.fixture
def name(server, request):
    name = request.node.originalname.replace("_", "-")[:60]
    server.upload(name, MODELS[0].onnx, OPTIONS)
    yield name
    server.http.delete(f"/api/models/{name}")


def tensors(module, x):
    return [module.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)]


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_interleaved_sequences_each_keep_their_own_state(server, name, module):
    address = server.address if module is tritonclient.http else server.grpc_address
    followers = [Follower(sequence_id) for sequence_id in (1, "1", 2**63 - 1, "naïve stream")]
    for step in range(4):
        for follower in followers:
            x, y = follower.advance()
            flags = {"sequence_id": follower.id, "sequence_start": step == 0, "sequence_end": step == 3}
            with module.InferenceServerClient(address) as client:  # A new connection can reach either frontend.
                np.testing.assert_allclose(client.infer(name, tensors(module, x), **flags).as_numpy("y"), y, atol=1e-5)
    assert "start" in followers[0].refused(server, name)


def test_a_stream_that_does_not_wait_keeps_each_sequences_order(server, name):
    answers, expected, followers = queue.Queue(), [], [Follower(7), Follower(8)]
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")))
        for step in range(40):
            for follower in followers:
                x, y = follower.advance()
                expected.append(y)
                flags = {"sequence_id": follower.id, "sequence_start": step == 0, "priority": 40 - step}
                client.async_stream_infer(name, tensors(tritonclient.grpc, x), **flags)
        np.testing.assert_allclose([answers.get(timeout=60) for _ in expected], expected, atol=1e-5)


def test_state_can_be_set_and_read_and_needs_no_sequence(server, name):
    inputs = MODELS[0].inputs(0, 1) | {"h": np.ones((1, 4), np.float32)}
    outputs = server.infer(name, inputs)
    assert MODELS[0].is_right(inputs, outputs) and list(outputs) == ["y", "next"]
    assert "'h' is missing" in refusal(server.post(name, {"x": inputs["x"]}), 400)
    parameters = {"sequence_id": 1, "sequence_start": True}
    follower = Follower(1)
    follower.h, follower.steps = (
        server.infer(name, inputs, parameters=parameters, outputs=[{"name": "next"}])["next"],
        1,
    )
    np.testing.assert_array_equal(follower.h, outputs["next"])
    follower.step(server, name)


def test_a_refused_step_changes_nothing_and_full_slots_give_503(server, name):
    followers = [Follower(number) for number in range(1, 6)]
    for follower in followers[:4]:
        follower.step(server, name)
    assert "sequences" in followers[4].refused(server, name, 503, sequence_start=True)
    assert "'x'" in followers[0].refused(server, name, inputs={"x": np.zeros((1, 5), np.float32)})
    assert "row" in followers[0].refused(server, name, inputs={"x": np.zeros((2, 4), np.float32)})
    followers[0].step(server, name, end=True)
    followers[4].step(server, name)
    assert f'fuseline_sequences{{model="{name}",version="1"}} 4.0' in server.http.get("/metrics").text


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_a_step_whose_answer_cannot_be_made_ends_its_sequence(server, module):
    """Its state has moved on, so to send it again would be to run it twice."""
    model = tiny_models.negated(MAX_CLASSES + 1)
    server.upload("wide-step", model.onnx, "state=x&sequences=1&max=batch:1")
    inputs = tensors(module, model.inputs(0, 1)["x"])
    address = server.address if module is tritonclient.http else server.grpc_address
    with module.InferenceServerClient(address) as client:
        client.infer("wide-step", inputs, sequence_id=1, sequence_start=True)
        too_many = [module.InferRequestedOutput("y", class_count=MAX_CLASSES + 1)]
        with pytest.raises(InferenceServerException, match="ask for fewer"):
            client.infer("wide-step", inputs, sequence_id=1, outputs=too_many)
        with pytest.raises(InferenceServerException, match="start again"):
            client.infer("wide-step", inputs, sequence_id=1)
    server.http.delete("/api/models/wide-step")


@pytest.mark.parametrize("fault", ["datatype", "shape", "bytes"])
def test_the_steps_behind_a_refused_start_do_not_continue_the_old_sequence(server, name, fault):
    """Each fault is found at another place on the way to the worker."""
    x, answers = MODELS[0].inputs(0, 1)["x"], queue.Queue()
    good, (bad,) = tensors(tritonclient.grpc, x), tensors(tritonclient.grpc, x[0] if fault == "shape" else x)
    if fault == "datatype":
        bad = tritonclient.grpc.InferInput("x", [1, 4], "FP64").set_data_from_numpy(x.astype(np.float64))
    elif fault == "bytes":
        bad.set_shape([1, 5])
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put(error))
        for inputs, start in [(good, True), (good, True), (good, False), ([bad], True), (good, False)]:
            client.async_stream_infer(name, inputs, sequence_id=1, sequence_start=start)
        *earlier, refused, behind = [answers.get(timeout=60) for _ in range(5)]
    assert earlier == [None] * 3 and "'x'" in str(refused) and "start again" in str(behind)


@pytest.mark.parametrize(
    ("fault", "padding", "said"),
    [({"datatype": "FP64"}, 0, "FP64"), ({"data": [1]}, 0, "'x'"), ({"data": [1]}, LARGE_JSON, "'x'")],
    ids=["by the model", "in decoding", "in a helper"],
)
def test_a_refused_start_over_http_ends_the_old_sequence(server, name, fault, padding, said):
    (follower := Follower(1)).step(server, name)
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]} | fault
    body = json.dumps({"inputs": [x], "parameters": {"sequence_id": 1, "sequence_start": True}}) + " " * padding
    assert said in refusal(server.http.post(f"/v2/models/{name}/infer", content=body), 400)
    assert "start again" in follower.refused(server, name)


def test_a_step_whose_answer_a_broken_stream_still_held_ends_its_sequence(server, name):
    """The client stops reading, so the step's answer waits behind a large one."""
    server.upload("wide-answer", tiny_models.negated(1 << 20).onnx, "max=batch:1")

    def request(model, x, **parameters):
        message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
        message.inputs.add(name="x", datatype="FP32", shape=x.shape)
        for key, value in parameters.items():
            setattr(message.parameters[key], "bool_param" if value is True else "int64_param", value)
        return message.SerializeToString()

    def live():
        return float(server.http.get("/metrics").text.split(f'fuseline_sequences{{model="{name}"')[1].split()[1])

    x, wide = MODELS[0].inputs(0, 1)["x"], request("wide-answer", np.zeros((1, 1 << 20), np.float32))
    answered, held = (request(name, x, sequence_id=number, sequence_start=True) for number in (1, 2))
    with grpc.insecure_channel(server.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter([answered, wide, held]))
        next(call)
        eventually(lambda: live() == 2)
        call.cancel()
        eventually(lambda: live() < 2, seconds=30)  # Sooner than one would expire.
    assert "start again" in Follower(2).refused(server, name)
    server.infer(name, {"x": x}, parameters={"sequence_id": 1})
    server.http.delete("/api/models/wide-answer")


def test_a_refusal_from_a_version_that_may_not_have_the_sequence_says_so(server, name):
    server.upload(name, tiny_models.negated(5).onnx, "state=x&sequences=1&max=batch:1")
    message = Follower(1).refused(server, name, inputs=dict.fromkeys("xh", np.zeros((1, 4), np.float32)))
    assert "'h'" in message and "version 2; if the sequence began on another, it is gone" in message


def test_a_sequence_stays_on_its_version(server, name):
    old, abandoned = Follower(1), Follower(2)
    old.step(server, name)
    abandoned.step(server, name)
    server.upload(name, MODELS[1].onnx, OPTIONS)
    new = Follower(2, MODELS[1])
    for _ in range(2):
        old.step(server, name)
        new.step(server, name)
    server.http.delete(f"/api/models/{name}/versions/2").raise_for_status()
    assert "start" in new.refused(server, name), "it must not go on from the state that its id had in version 1"
    old.step(server, name)


def test_a_dead_workers_sequences_are_told_to_start_again(start):
    server = start()
    server.upload("m", MODELS[0].onnx, OPTIONS)
    follower, pid = Follower("a"), server.worker()["pid"]
    follower.step(server, "m")
    psutil.Process(pid).kill()
    eventually(lambda: (worker := server.worker())["pid"] != pid and worker["state"] == "ready")
    assert "start" in follower.refused(server, "m")
    Follower("a").step(server, "m")


def test_a_configuration_with_implicit_state_comes_back_from_config(server):
    sequences = {"max_sequence_idle_microseconds": 5_000_000, "state": [{"input_name": "h", "output_name": "next"}]}
    with tritonclient.http.InferenceServerClient(server.address) as client:
        config = json.dumps({"backend": "onnxruntime", "sequence_batching": sequences})
        client.load_model("implicit", config=config, files={"file:1/model.onnx": MODELS[0].onnx})
        assert client.get_model_config("implicit")["sequence_batching"] == sequences
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        assert client.get_model_config("implicit").config.sequence_batching.state[0].output_name == "next"
    Follower(1).step(server, "implicit", end=True)
    server.http.delete("/api/models/implicit")


@pytest.mark.parametrize(
    ("initial", "state", "ignored"),
    [
        ("dims: [0] zero_data: true", ("h:next",), []),
        ("dims: [1] zero_data: true", (), ["sequence_batching"]),
        ('dims: [0] data_file: "h.bin"', (), ["sequence_batching"]),
    ],
)
def test_state_that_should_start_otherwise_is_not_kept(tmp_path, initial, state, ignored):
    (tmp_path / "config.pbtxt").write_text(
        """sequence_batching {
          direct { }
          control_input [ { name: "START" control [ { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } ] } ]
          state [ { input_name: "h" output_name: "next" data_type: TYPE_FP32 dims: [ -1 ] initial_state: { %s } } ]
        }"""  # noqa: UP031
        % initial
    )
    config = FolderConfig.read(tmp_path)
    assert options_of(config.message).state == state
    assert config.ignored == [*ignored, "the control input 'START'", *["an initial_state of 'h'"] * len(ignored)]
