"""`fuseline.InferenceSession`, beside the onnxruntime class that it stands in for."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as state

import fuseline
from fuseline import InferenceSession, InvalidArgument, source
from fuseline import session as session_module
from gpu_runtime.drivers.cache import default_folder

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((4, 3), dtype=np.float32)


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def linear():
    model = parse(
        """linear (float[batch, 4] x, float[3] bias) => (float[?, ?] y, int64[batch] best) {
            product = MatMul(x, w)
            y = Add(product, bias)
            best = ArgMax<axis = 1, keepdims = 0>(y)
        }""",
        w=WEIGHTS,
        bias=np.ones(3, np.float32),
    )
    model.producer_name, model.doc_string, model.domain = "tests", "Three scores.", "org.example"
    onnx.helper.set_model_props(model, {"character": "a\nβ"})
    return model


LINEAR = linear().SerializeToString()
SUMS = parse("sums (int32[items] x) => (int32 y) { y = ReduceSum<keepdims = 0>(x) }").SerializeToString()


def rows(count):
    return RANDOM.standard_normal((count, 4), dtype=np.float32)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """No plans, but the usual kernels."""
    folder, kernels = tmp_path_factory.mktemp("cache"), default_folder() / "devices"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "devices").symlink_to(kernels.absolute())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="module")
def session():
    return InferenceSession(LINEAR)


@pytest.fixture
def planned(monkeypatch):
    """The options of each plan that the cache did not have."""
    calls, compile_model = [], source.compile_model
    monkeypatch.setattr(source, "compile_model", lambda *given: calls.append(given[1]) or compile_model(*given))
    return calls


def agree(session, model, feed, names=None):
    expected = onnxruntime.InferenceSession(model).run(names, feed)
    for ours, theirs in zip(session.run(names, feed), expected, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, list):
            assert ours == [pytest.approx(row, abs=1e-2) for row in theirs]
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, atol=1e-2, strict=True)  # A GPU multiplies in tf32.
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    metadata = {name: getattr(session.get_modelmeta(), name) for name in fuseline.ModelMetadata.__annotations__}
    return [[(value.name, value.type, value.shape) for value in values] for values in lists], metadata


def test_it_describes_a_model_as_onnxruntime_does(session):
    assert described(session) == described(onnxruntime.InferenceSession(LINEAR))


@pytest.mark.parametrize("names", [None, [], ["best"], ["best", "y"], ("y", "y")])
def test_it_gives_the_outputs_named(session, names):
    agree(session, LINEAR, {"x": rows(3)}, names)


@pytest.mark.parametrize("x", [rows(0), rows(100), rows(3).tolist(), [[1, 2, 3, 4]], np.asfortranarray(rows(9))[::2]])
def test_any_number_of_rows_in_any_form_needs_no_other_plan(session, planned, x):
    agree(session, LINEAR, {"x": x})
    assert not planned


def test_outputs_can_be_named_by_an_iterator_and_share_no_memory(session):
    first, second = session.run(iter(["y", "y"]), {"x": rows(2)})
    assert first.shape == (2, 3) and not np.shares_memory(first, second)


def test_a_listed_weight_can_be_sent_and_is_back_afterwards(session):
    agree(session, LINEAR, {"x": rows(40), "bias": np.float32([0, 9, 0])})
    agree(session, LINEAR, {"x": rows(2)})


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (None, {}, ValueError, "input 'x' is missing"),
        (None, {"x": rows(1), "z": rows(1)}, InvalidArgument, "no input 'z'"),
        (["z"], {"x": rows(1)}, InvalidArgument, "no output 'z'"),
        (None, {"x": rows(1).astype(float)}, InvalidArgument, "is float64, but the model takes float32"),
        (None, {"x": rows(1)[0]}, InvalidArgument, r"has shape \[4\], but the model takes \[batch, 4\]"),
        (None, {"x": rows(99)[:, :3]}, InvalidArgument, r"has shape \[99, 3\]"),
        (None, {"x": [[1], [2, 3]]}, InvalidArgument, "input 'x' cannot be made an array"),
        ("y", {"x": rows(1)}, TypeError, "output_names is a list"),
        (None, [rows(1)], TypeError, "give a dictionary"),
    ],
)
def test_it_refuses_what_onnxruntime_refuses_and_carries_on(session, names, feed, error, message):
    theirs = onnxruntime.InferenceSession(LINEAR)
    with pytest.raises((ValueError, TypeError, AttributeError, RuntimeError, state.InvalidArgument)):
        theirs.run(names, feed)
    with pytest.raises(error, match=message):
        session.run(names, feed)
    agree(session, LINEAR, {"x": rows(1)})


def test_threads_get_their_own_answers(session):
    inputs = [rows(1 + n % 40) for n in range(300)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda x: session.run(["y"], {"x": x})[0], inputs))
    np.testing.assert_allclose(np.concatenate(answers), np.concatenate(inputs) @ WEIGHTS + 1, atol=1e-2)


def test_a_size_beyond_the_default_bounds_is_planned_once_with_room_to_grow(planned):
    session = InferenceSession(SUMS)
    for size in (5, 70_000, 5, 130_000):
        agree(session, SUMS, {"x": np.arange(size, dtype=np.int32) % 7})
    assert [options.max for options in planned] == [{}, {"items": 131_072}]


def test_a_bound_that_the_caller_sets_holds():
    with pytest.raises(InvalidArgument, match="over its bound of 8; send less, or make the session with max=items:9"):
        InferenceSession(SUMS, max={"x.0": 8}).run(None, {"x": np.ones(9, np.int32)})


def test_a_measured_size_outgrows_its_default_bound(planned):
    graph = "count (int64 n) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }"
    session = InferenceSession(model := parse(graph).SerializeToString())
    for n in (3, 5000, 8000, 3):
        agree(session, model, {"n": np.array(n)})
    agree(session, model, {"n": np.array([4])})  # onnxruntime takes a scalar in this shape too.
    assert len(planned) == 2


def test_an_input_that_the_planner_must_know_is_taken_from_each_request():
    graph = "sum (int32[2, 3] x, int64[1] axes) => (int32[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    session = InferenceSession(model := parse(graph).SerializeToString())
    for axis in (0, 1, 0):
        agree(session, model, {"x": np.int32([[1, 2, 3], [4, 5, 6]]), "axes": np.array([axis])})


def test_a_model_that_needs_hot_shapes_gets_each_that_comes():
    graph = "spectrum (float[1, 4, parts] x) => (float[1, 4, 2] y) { y = DFT<axis = 1>(x) }"
    model = parse(graph).SerializeToString()
    for session in (InferenceSession(model), InferenceSession(model, hot={"parts": 1})):
        for parts in (1, 2):
            agree(session, model, {"x": rows(parts).reshape(1, 4, parts)})


def test_a_run_too_large_for_the_device_is_refused_and_the_session_carries_on():
    graph = "pairs (int32[n, 1] x) => (int32[n, n] y) { row = Transpose(x) y = Add(x, row) }"
    session = InferenceSession(model := parse(graph).SerializeToString())
    with pytest.raises(
        InvalidArgument, match=r"needs a plan with max=n:600000, which cannot be made: .*largest buffer"
    ):
        session.run(None, {"x": np.ones((600_000, 1), np.int32)})
    agree(session, model, {"x": np.int32([[1], [2]])})


def test_strings_and_maps():
    graph = """table (string[n] word, float[n, 2] x) => (string[n] echo, seq(map(string, float)) scores) {
        echo = Identity(word)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
    }"""
    session = InferenceSession(model := parse(graph).SerializeToString())
    assert described(session) == described(onnxruntime.InferenceSession(model))
    for words in (["a", "né"], np.array(["a", "né"]), np.array(["a", "né"], object)):
        agree(session, model, {"word": words, "x": rows(2)[:, :2]})


def test_a_path_with_external_data_is_planned_once_until_the_data_changes(tmp_path, planned):
    path, feed = tmp_path / "model.onnx", {"x": rows(2)}
    onnx.save(linear(), path, save_as_external_data=True, location="weights", size_threshold=0)
    for given in (path, str(path)):
        agree(first := InferenceSession(given), path, feed)
    assert len(planned) == 1
    (tmp_path / "weights").write_bytes(np.arange(15, dtype=np.float32).tobytes())
    agree(InferenceSession(path), path, feed)
    with pytest.raises(fuseline.InvalidModel, match="has changed or gone"):
        first.run(None, feed | {"bias": np.zeros(3, np.float32)})
    with pytest.raises(fuseline.InvalidModel, match="give its path"):
        InferenceSession(path.read_bytes())


def test_a_damaged_cache_costs_only_time(session, cache, planned):
    for weights in cache.glob("plans/*/weights.bin"):
        weights.write_bytes(bytes(weights.stat().st_size))
    agree(InferenceSession(LINEAR), LINEAR, {"x": rows(2)})
    assert len(planned) == 1


def test_it_takes_onnxruntimes_arguments_and_the_model_options(planned):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    for bounds in ({"batch": 2}, "batch:2"):
        given = onnxruntime.SessionOptions()
        session = InferenceSession(LINEAR, given, providers, disabled_optimizers=[], max=bounds, precision="fp32")
        assert session.get_session_options() is given
    assert [options.pairs() for options in planned] == [[("max", "batch:2"), ("precision", "fp32")]]
    agree(session, LINEAR, {"x": rows(5)})


@pytest.mark.parametrize(
    ("model", "keywords", "error", "message"),
    [
        ("absent.onnx", {}, FileNotFoundError, "absent.onnx"),
        (b"<html>", {}, fuseline.InvalidModel, "HTML"),
        (linear(), {}, TypeError, "SerializeToString"),
        (LINEAR, {"precison": "fp16"}, TypeError, "precision"),
        (LINEAR, {"max": {"rows": 3}}, fuseline.InvalidOptions, "'batch'"),
        (LINEAR, {"task": "embed"}, fuseline.InvalidOptions, "fuseline serve"),
        (LINEAR, {"device": 0}, TypeError, "'gpu:1'"),
        (LINEAR, {"device": "abacus"}, fuseline.NoDevice, "fuseline devices"),
        (LINEAR, {"providers": [("CUDAExecutionProvider", {"device_id": 99})]}, fuseline.NoDevice, "gpu:99"),
        (
            parse("first (seq(float[2]) s) => (int64 n) { n = SequenceLength(s) }").SerializeToString(),
            {},
            fuseline.UnsupportedModel,
            "input 's'",
        ),
    ],
    ids=range(10),
)
def test_what_cannot_be_loaded_says_why(model, keywords, error, message):
    with pytest.raises(error, match=message):
        InferenceSession(model, **keywords)


def test_dropping_a_session_gives_its_memory_back(session, no_collector):
    gc.collect()
    device = session_module._open(None)
    before, other = device.allocated_bytes, InferenceSession(LINEAR)
    other.run(None, {"x": rows(1)})
    assert device.allocated_bytes > before
    del other
    assert device.allocated_bytes == before


def test_a_forked_child_is_refused_and_does_not_hang(tmp_path, session):
    (tmp_path / "model.onnx").write_bytes(LINEAR)
    script = """if True:
        import os, sys, fuseline
        session = fuseline.InferenceSession(sys.argv[1])
        if child := os.fork():
            os.waitpid(child, 0)
        print(session.run(["y"], {"x": [[0, 0, 0, 0]]})[0])
    """
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ)
    assert (done.returncode, done.stdout) == (0, "[[1. 1. 1.]]\n")
    assert "method 'spawn'" in done.stderr
