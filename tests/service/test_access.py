"""Keys, TLS, other sites' pages, and the limits on what a client can take."""

import gzip
import ssl
import time
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from onnx import helper
from pydantic import ValidationError
from tritonclient.utils import InferenceServerException

from bench import tiny_models
from bench.server import Server, binary_request
from service.settings import Settings
from tests.service.support import (
    EIGHT_ROWS,
    LINEAR,
    connect,
    eventually,
    read_to_end,
    refusal,
    serves,
    write_certificate,
)

USER, ADMIN = {"authorization": "Bearer user-key"}, {"authorization": "Bearer admin-key"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, server_env):
    """With keys and TLS."""
    folder = tmp_path_factory.mktemp("locked")
    write_certificate(folder)
    env = server_env | {"FUSELINE_API_KEY": "user-key", "FUSELINE_ADMIN_KEY": "admin-key\n"}
    with Server(folder, "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", env=env) as running:
        trust = ssl.create_default_context(cafile=folder / "cert.pem")
        running.http = httpx.Client(base_url=f"https://{running.address}", verify=trust, timeout=120)
        response = running.http.put(f"/api/models/linear?{EIGHT_ROWS}", content=LINEAR.onnx, headers=ADMIN)
        assert response.status_code == 201
        yield running
        assert "-key" not in running.log.read_text()


def test_every_route_asks_for_the_right_key(locked):
    routes = [(verb.upper(), path) for path, verbs in locked.get("/openapi.json")["paths"].items() for verb in verbs]
    assert len(routes) > 20
    for method, path in routes:
        url = path.format(name="absent", version="1", id="1")
        anyone, wrong, user, admin = (
            locked.http.request(method, url, headers=headers).status_code
            for headers in ({}, {"authorization": "Bearer admin-ke"}, USER, ADMIN)
        )
        changes = method in ("PUT", "PATCH", "DELETE") or path.endswith("load")
        assert (anyone, wrong) == ((200, 200) if "/health/" in path or path == "/" else (401, 401)), path
        assert (user == 403, user == 401, admin in (401, 403)) == (changes, False, False), path


def test_bearer_and_basic(locked):
    response = locked.http.get("/v2")
    assert "Bearer" in refusal(response, 401)
    assert "Basic" in response.headers["www-authenticate"]
    for auth, status in [(("anyone", "user-key"), 200), (("admin-key", ""), 200), (("user-key", "wrong"), 401)]:
        assert locked.http.get("/v2", auth=auth).status_code == status
    for value in (b"Basic %%%", b"Bearer", b"user-key", b"Bearer \xff"):
        refusal(locked.http.get("/v2", headers={b"authorization": value}), 401)
    assert (
        locked.http.get("/v2", headers={"authorization": "bearer user-key", "host": "models.test"}).status_code == 200
    )


def test_a_repeat_needs_a_key_too(locked):
    body, headers = binary_request(LINEAR.inputs())
    for key, status in [(USER, 200), (USER, 200), ({}, 401), ({"authorization": "Bearer no"}, 401), (ADMIN, 200)]:
        assert locked.http.post("/v2/models/linear/infer", content=body, headers=headers | key).status_code == status
    assert 'fuseline_repeats_total{model="linear",version="1"} 2' in locked.http.get("/metrics", headers=USER).text


def test_grpc_has_the_same_keys_and_tls(locked):
    certificate = str(locked.folder / "cert.pem")
    client = tritonclient.grpc.InferenceServerClient(locked.grpc_address, ssl=True, root_certificates=certificate)
    inputs = [tritonclient.grpc.InferInput("x", [2, 4], "FP32").set_data_from_numpy(LINEAR.inputs()["x"])]
    assert client.is_server_ready()
    assert LINEAR.is_right(LINEAR.inputs(), {"y": client.infer("linear", inputs, headers=USER).as_numpy("y")})
    client.load_model("linear", headers=ADMIN)
    for call, code in [
        (lambda: client.infer("linear", inputs), "UNAUTHENTICATED"),
        (lambda: client.get_model_metadata("linear", headers={"authorization": "Bearer no"}), "UNAUTHENTICATED"),
        (lambda: client.unload_model("linear", headers=USER), "PERMISSION_DENIED"),
    ]:
        with pytest.raises(InferenceServerException, match=code):
            call()
    errors = []
    client.start_stream(lambda result, error: errors.append(error))
    assert "UNAUTHENTICATED" in str(eventually(lambda: errors)[0])
    client.close()


def test_tls_ports_refuse_plain_text(locked):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{locked.url}/v2/health/live")
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        tritonclient.grpc.InferenceServerClient(locked.grpc_address).is_server_live()


def test_an_open_address_needs_keys_or_a_flag():
    with pytest.raises(ValidationError, match="--allow-anonymous"):
        Settings(host="0.0.0.0")
    for consent in ({"admin_key": "k"}, {"allow_anonymous": True}):
        assert Settings(host="0.0.0.0", **consent).host == "0.0.0.0"
    assert Settings().host == "127.0.0.1"


def test_another_sites_page_cannot_change_a_keyless_server(server):
    unload = "/v2/repository/models/linear/unload"
    for headers in (
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": f"http://rebound.test:{server.port}", "host": f"rebound.test:{server.port}"},
    ):
        refusal(server.http.post(unload, headers=headers), 403)
        refusal(server.http.delete("/api/models/linear", headers=headers), 403)
    preflight = server.http.options(unload, headers={"origin": "https://other.test"})
    assert "access-control-allow-origin" not in preflight.headers
    refusal(server.http.get("/api/models", headers={"host": "rebound.test"}), 403)
    assert server.http.post("/v2/repository/index", headers={"origin": server.url}).status_code == 200
    assert serves(server, "linear")


def test_names_from_a_model_stay_text(server):
    name = '*/ "x"\r\n#error <b>{0}%s\\'
    port = (np.float32, ["batch", 4])
    model = tiny_models.build([helper.make_node("Neg", [name], [name * 2], name)], {name: port}, {name * 2: port})
    server.upload("odd", model, EIGHT_ROWS)
    x = LINEAR.inputs()["x"]
    assert np.array_equal(server.infer("odd", {name: x}, id=name)[name * 2], -x)
    assert server.get("/v2/models/odd")["inputs"][0]["name"] == name
    assert "\n#error" not in server.log.read_text()


@pytest.fixture(scope="module")
def tight(tmp_path_factory, server_env):
    flags = ["--max-request-bytes", "100KiB", "--max-upload-bytes", "1MiB", "--max-connections", 16]
    flags += ["--read-timeout", 1, "--plan-timeout", 0.001]
    with Server(tmp_path_factory.mktemp("tight"), *flags, env=server_env) as running:
        yield running


INFER = "/v2/models/m/infer"


@pytest.mark.parametrize(
    ("method", "path", "flag"),
    [("POST", INFER, "request"), ("POST", "/v2/repository/index", "request"), ("PUT", "/api/models/m", "upload")],
)
def test_size_limits(tight, method, path, flag):
    large = b" " * (2 << 20)
    for how in (
        {"content": large},
        {"content": iter([large])},
        {"content": gzip.compress(large), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert f"--max-{flag}-bytes" in refusal(tight.http.request(method, path, **how), 413)
    with connect(tight) as connection:
        connection.sendall(
            f"{method} {path} HTTP/1.1\r\nContent-Length: {10**12}\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_grpc_size_limit(tight):
    inputs = [tritonclient.grpc.InferInput("x", [50_000], "FP32").set_data_from_numpy(np.zeros(50_000, np.float32))]
    for compression in (None, "gzip"):
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client = tritonclient.grpc.InferenceServerClient(tight.grpc_address)
            client.infer("m", inputs, compression_algorithm=compression)


def test_long_headers(tight):
    assert "headers" in refusal(tight.http.get("/v2", headers={"x-long": "a" * 70_000}), 431)
    with connect(tight) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nx-endless: " + b"a" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_slow_senders_time_out(tight):
    beginnings = [b"", b"POST /v2/mod", f"POST {INFER} HTTP/1.1\r\nContent-Length: 5000\r\n\r\n{{".encode()]
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(tight)) for _ in beginnings]
        for connection, beginning in zip(connections, beginnings, strict=True):
            connection.sendall(beginning)
        with pytest.raises(OSError), connect(tight) as dripping:
            dripping.sendall(beginnings[-1])
            for _ in range(300):
                dripping.sendall(b" ")
                time.sleep(0.1)
        assert [read_to_end(connection)[:12] for connection in connections] == [b"HTTP/1.1 408"] * 3


def test_connections_are_limited(tight):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(tight)) for _ in range(17)]
        assert read_to_end(connections[-1]).startswith(b"HTTP/1.1 503")
    eventually(lambda: httpx.get(f"{tight.url}/v2").status_code == 200)


def test_planning_has_a_time_limit(tight):
    assert "--plan-timeout" in refusal(tight.put("m", LINEAR.onnx, "max=batch:79"), 422)
    assert tight.get("/v2/health/ready")["ready"]


def test_planning_has_a_memory_limit(start):
    """The trial input of this model alone takes 1 GiB."""
    port = (np.float32, [2**14, 2**14])
    model = tiny_models.build([helper.make_node("Neg", ["x"], ["y"])], {"x": port}, {"y": port})
    assert "--plan-memory" in refusal(start("--plan-memory", "512MiB").put("m", model), 422)
