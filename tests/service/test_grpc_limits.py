"""gRPC clients that do not read, go idle or cancel, and the cap on unread answers of either protocol."""

import time
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from bench.server import Server
from tests.service.support import descendants, eventually, peers, refusal, unfinished
from tests.service.wide_answers import ANSWER, WIDE, unread_answer

UNARY, STREAM = (f"/inference.GRPCInferenceService/{name}" for name in ("ModelInfer", "ModelStreamInfer"))
REQUEST = service_pb2.ModelInferRequest(
    model_name="wide",
    inputs=[{"name": "x", "datatype": "FP32", "shape": [1]}],
    raw_input_contents=[np.float32(1).tobytes()],
).SerializeToString()
PATIENCE = 5


@pytest.fixture(scope="module")
def wide(tmp_path_factory, server_env):
    """It has room for seven and a half answers."""
    env = server_env | {"FUSELINE_MAX_UNSENT_BYTES": str(15 * ANSWER.nbytes // 2)}
    with Server(tmp_path_factory.mktemp("wide"), "--read-timeout", PATIENCE / 10, env=env) as running:
        running.upload("wide", WIDE)
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


def channel(server):
    options = {"max_receive_message_length": -1, "use_local_subchannel_pool": 1, "http2.bdp_probe": 0}
    return grpc.insecure_channel(server.grpc_address, [(f"grpc.{name}", value) for name, value in options.items()])


@contextmanager
def unread(server, method, count=1):
    """A call that sends requests. As a stream, it reads no answer until it is asked for one."""
    with channel(server) as connection, unfinished(*[REQUEST] * count) as requests:
        # A call that nothing refers to is cancelled. A busy machine may need a second try at the handshake.
        call = connection.stream_stream(method)(requests(), wait_for_ready=True)
        yield call


def answered(server):
    counts = server.stats("wide")["inference_stats"]
    return counts["success"]["count"] + counts["fail"]["count"]


def infer(server):
    with channel(server) as connection:
        try:
            return len(connection.unary_unary(UNARY)(REQUEST, timeout=30, wait_for_ready=True)) > ANSWER.nbytes
        except grpc.RpcError as error:
            return error.code().name, error.details()


def test_streams_that_do_not_read_hold_little_and_are_dropped(wide):
    (frontend,) = descendants(wide, "service.frontend.main")
    count, memory = answered(wide), frontend.memory_info().rss
    with ExitStack() as stack:
        calls = [stack.enter_context(unread(wide, STREAM, 64)) for _ in range(3)]
        eventually(lambda: answered(wide) >= count + 3)
        time.sleep(1)
        assert answered(wide) <= count + 6
        assert frontend.memory_info().rss - memory < 16 * ANSWER.nbytes
        eventually(lambda: not peers(wide.grpc_port), 4 * PATIENCE)
        assert [call.code().name for call in calls] == ["UNAVAILABLE"] * 3


def test_unread_answers_are_capped_and_given_back(start):
    """The server is too patient to drop a client, however slow the machine."""
    server = start("--read-timeout", 600, "--max-unsent-bytes", 5 * ANSWER.nbytes // 2)
    server.trust = None
    server.upload("wide", WIDE)
    with unread_answer(server), unread_answer(server):
        assert "have not read" in refusal(server.post("wide", {"x": ANSWER[:1]}), 503)
    eventually(lambda: server.post("wide", {"x": ANSWER[:1]}).status_code == 200)
    count = answered(server)
    with unread(server, UNARY), unread(server, UNARY):
        eventually(lambda: answered(server) >= count + 2)
        refused = "UNAVAILABLE", "the server holds too many answers that clients have not read; try again"
        eventually(lambda: infer(server) == refused)
    eventually(lambda: infer(server) is True)
    assert "Traceback" not in server.log.read_text()


def test_the_answers_of_dropped_clients_are_given_back_and_an_idle_stream_ends(wide):
    with ExitStack() as stack:
        idle = stack.enter_context(unread(wide, STREAM))
        assert len(next(idle)) > ANSWER.nbytes
        count = answered(wide)
        for _ in range(7):
            stack.enter_context(unread(wide, UNARY))
        eventually(lambda: answered(wide) >= count + 7)
        eventually(lambda: len(peers(wide.grpc_port)) <= 1)
        eventually(lambda: infer(wide) is True)
        assert idle.exception(60).details() == f"the stream carried no request for {PATIENCE} s; open another"


def test_a_stream_that_reads_late_gets_every_answer(wide):
    with channel(wide) as connection:
        answers = connection.stream_stream(STREAM)(iter([REQUEST] * 10))
        time.sleep(0.5)
        assert [len(answer) > ANSWER.nbytes for answer in answers] == [True] * 10


@pytest.mark.parametrize("method", [STREAM, UNARY])
def test_cancelled_calls_log_no_traceback_and_hold_nothing(wide, method):
    for count, pause in [(0, 0.05), (1, 0.002), (1, 0.2), (8, 0.01), (8, 0.2)] * 2:
        with unread(wide, method, count) as call:
            time.sleep(pause)
            call.cancel()
    assert eventually(lambda: infer(wide) is True, PATIENCE / 2)
    assert "Traceback" not in wide.log.read_text()
