"""Whatever a release has offered keeps working. `released/` lists it, in one file for each release."""

import importlib
import importlib.util
import json
import logging
import os
import re
import sys
import tomllib
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gpu_runtime
import planner
from bench.server import Server, binary_request
from service.cli import main
from service.settings import Settings
from tests.service.support import EIGHT_ROWS, LINEAR, eventually, fuseline, grpc_channel, serves

RELEASES = sorted(Path(__file__).with_name("released").glob("*.toml"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return tomllib.loads(request.param.read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory, server_env):
    with Server(tmp_path_factory.mktemp("released"), "--log-requests", "--log-format=json", env=server_env) as running:
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        assert serves(running, "linear")
        yield running


@pytest.fixture
def model(tmp_path):
    (tmp_path / "linear.onnx").write_bytes(LINEAR.onnx)
    return tmp_path / "linear.onnx"


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    return capsys.readouterr().out


def test_python_names(released):
    for path in released["modules"]:
        importlib.import_module(path)
    for path, names in released["python"].items():
        module = importlib.import_module(path)
        assert [name for name in names if not hasattr(module, name)] == [], path
        assert set(names) <= set(dir(module)), path
        assert set(names) <= set(getattr(module, "__all__", names)), path


def test_the_python_calls_in_the_manual(model):
    inputs, device = LINEAR.inputs(), gpu_runtime.open_device()
    assert LINEAR.is_right(inputs, planner.interpret(model, planner.Options(), inputs))
    compiled = planner.compile_model(model, planner.Options(max={"batch": 8}), device.target, fused=True)
    with gpu_runtime.Session(compiled, device, tune=False) as session:
        assert LINEAR.is_right(inputs, session.run(inputs))
        assert session.profile()
        assert session.trials == []


def test_programs(released):
    for name in released["programs"]:
        spec = importlib.util.find_spec(name)
        assert spec, name
        assert not spec.submodule_search_locations or importlib.util.find_spec(f"{name}.__main__"), name
    assert fuseline("--version").stdout.startswith("fuseline ")


def test_flags(released, capsys):
    for command, flags in released["flags"].items():
        usage = help_of(command, capsys).partition("\n\n")[0]
        assert set(flags) <= set(re.findall(r"--[a-z-]+", usage)), command


def test_variables_of_serve(released, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("cert.pem", "key.pem"):
        Path(name).touch()
    monkeypatch.setattr(os, "environ", {})
    defaults = Settings().model_dump()
    os.environ.update({f"FUSELINE_{name}": value for name, value in released["variables"].items()})
    changed = {name.upper() for name, value in Settings().model_dump().items() if value != defaults[name]}
    assert set(released["variables"]) <= changed


def test_variables_of_the_other_commands(server, model, monkeypatch, capsys):
    monkeypatch.setenv("FUSELINE_URL", server.url)
    assert server.url in help_of("upload", capsys)
    monkeypatch.setenv("FUSELINE_DEVICE", "abacus")
    for command in ("plan", "bench"):
        assert main([command, str(model)]) == 1
        assert "abacus" in capsys.readouterr().err


def test_options(released, server):
    parameters = server.get("/openapi.json")["paths"]["/api/models/{name}"]["put"]["parameters"]
    assert set(released["options"]) <= {parameter["name"] for parameter in parameters}
    pairs = [("max", "batch:8"), ("hot", "batch:1"), ("fix", "shape:2,3"), ("pad", "length")]
    for precision in released["precisions"]:
        assert planner.Options.parse([*pairs, ("precision", precision)]) == planner.Options(
            max={"batch": 8}, hot=({"batch": 1},), precision=precision, fix={"shape": (2, 3)}, pad=("length",)
        )


def test_routes(released, server, request):
    parts = {"name": re.sub(r"\W", "", request.node.name), "version": 1}
    for route in released["routes"]:
        method, url = route.format(**parts).split()
        body, headers = binary_request(LINEAR.inputs()) if url.endswith("/infer") else (b"", {})
        if method == "PUT":
            body, url = LINEAR.onnx, url + "?&"["?" in url] + EIGHT_ROWS
        response = server.http.request(method, url, content=body, headers=headers)
        assert response.is_success, (route, response.text)
        if response.status_code == 202:
            parts["id"] = response.json()["id"]
            eventually(lambda: server.get(f"/api/uploads/{parts['id']}")["state"] == "ready")


def test_grpc_methods(released, server):
    def exists(method):
        try:
            list(channel.stream_stream(f"/inference.GRPCInferenceService/{method}")(iter([b""]), timeout=30))
        except grpc.RpcError as error:
            return error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
        return True

    with grpc_channel(server) as channel:
        assert [method for method in [*released["grpc"], "NoSuchMethod"] if not exists(method)] == ["NoSuchMethod"]


def test_metrics(released, server):
    found = {
        family.name + "_total" * (family.type == "counter"): {family.type, *family.samples[0].labels}
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        if family.samples
    }
    for name, type_and_labels in released["metrics"].items():
        assert set(type_and_labels) <= found.get(name, set()), name


def test_loggers(released, server, model, caplog):
    with caplog.at_level(logging.DEBUG):
        planner.compile_model(model, planner.Options(), planner.Target())
    served = {json.loads(line)["logger"] for line in server.log.read_text().splitlines() if line.startswith("{")}
    assert set(released["loggers"]) <= served | {record.name for record in caplog.records}


def test_other_loggers(released):
    for process in ("gpu_runtime.worker", "service.frontend", "service.supervisor"):
        importlib.import_module(f"{process}.main")
    modules = [module for name, module in sys.modules.items() if name.startswith(("gpu_runtime.", "service."))]
    names = {module.log.name for module in modules if isinstance(getattr(module, "log", None), logging.Logger)}
    assert set(released["other_loggers"]) <= names
