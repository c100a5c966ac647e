"""The command line."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
import pytest

from bench.server import free_ports
from service.cli import main
from service.settings import Settings
from tests.service.support import LINEAR, descendants, eventually, fuseline, serves, with_external_data


@pytest.fixture
def model(tmp_path):
    content, data = with_external_data(LINEAR.onnx, "données/w.bin")
    (tmp_path / "données").mkdir()
    (tmp_path / "données/w.bin").write_bytes(data)
    (tmp_path / "sent.onnx").write_bytes(content)
    return tmp_path / "sent.onnx"


def test_upload_sends_the_data_files_too(server, model, capsys):
    assert main(["upload", str(model), "--url", server.url, "--max", "batch:8"]) == 0
    assert "sent version 1 is serving" in capsys.readouterr().out
    assert serves(server, "sent")
    assert main(["upload", str(model), "--url", server.url, "--name", "other", "--max", "rows:8"]) == 1
    assert "(HTTP 400)" in capsys.readouterr().err


def test_upload_and_the_log_show_each_activity(server, tmp_path, capsys):
    graph = "novel (float[1237] x) => (float[1237] y) { y = Atan(x) }"  # No other test has compiled its kernel.
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), tmp_path / "novel.onnx")
    shown, held = [], set()

    def compiling_is_shown():
        """Until then the compilers stand still, since they could finish between two looks at the progress."""
        for helper in set(descendants(server, "gpu_runtime.drivers.compile_helper")) - held:
            with suppress(psutil.NoSuchProcess):
                helper.suspend()
                held.add(helper)
        shown.append(capsys.readouterr().err)
        return "compiling" in "".join(shown) and "novel: compiling" in server.log.read_text()

    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(main, ["upload", str(tmp_path / "novel.onnx"), "--url", server.url])
        try:
            eventually(compiling_is_shown)
        finally:
            for helper in held:
                helper.resume()
    assert status.result() == 0
    assert re.search(r"Sent .*\nplanning\n.*compiling 1 of 1 kernels\n", "".join(shown), re.DOTALL)
    assert re.search("novel: planning.*novel: compiling 1 of 1.*novel: checking", server.log.read_text(), re.DOTALL)
    assert server.get("/api/uploads") == []


def test_upload_says_what_is_missing(model, capsys):
    arguments = ["upload", str(model), "--url", f"http://127.0.0.1:{free_ports(1)[0]}"]
    assert main(arguments) == 1
    assert "start `fuseline serve`" in capsys.readouterr().err
    (model.parent / "données/w.bin").unlink()
    assert main(arguments) == 1
    assert "'données/w.bin'" in capsys.readouterr().err


def test_plan(model, tmp_path, capsys):
    assert main(["plan", str(model), "--json", "--html", str(tmp_path / "plan.html")]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [kernel["nodes"] for kernel in plan["kernels"] if kernel["stage"] == "run"] == [["fc", "bias"]]
    assert "MatMul" in (tmp_path / "plan.html").read_text()
    assert main(["plan", str(model), "--source"]) == 0
    assert re.search(r"MatMul.*kernel", capsys.readouterr().out, re.DOTALL)
    model.write_text("<html></html>")
    assert main(["plan", str(model)]) == 1
    assert "HTML" in capsys.readouterr().err


def test_bench(model, capsys):
    assert main(["bench", str(model), "--hot", "batch:2", "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["dims"], run["median_ms"] > 0, len(run["kernels"])) == ({"batch": 2}, True, 1)
    assert main(["bench", str(model), "--hot", "batch:2"]) == 0
    assert re.search(r"At batch=2: .* ms.*MatMul Add", capsys.readouterr().out, re.DOTALL)


def test_devices(capsys):
    assert main(["devices"]) == 0
    assert "passes the test kernel; the default" in capsys.readouterr().out


def test_serve_fails_with_one_clear_line(server, tmp_path):
    (tmp_path / "empty.onnx").touch()
    free = ["--port", 0, "--grpc-port", 0, "--store", tmp_path / "store"]
    for arguments, words in [
        (["--port", server.port], "choose another --port"),
        (["--port", 0], "choose another --grpc-port"),
        (["--memory-budget", "lots"], "FUSELINE_MEMORY_BUDGET"),
        ([*free, "--device", "opencl:99"], "opencl:99"),
        ([*free, tmp_path / "empty.onnx"], "empty.onnx: "),
    ]:
        result = fuseline("serve", *arguments, env=server.env)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        assert words in result.stderr.splitlines()[-1]


def test_settings_come_from_variables_too(monkeypatch):
    variables = {
        "MEMORY_BUDGET": "512MiB",
        "DEVICE": "opencl:0, opencl:1",
        "BATCHING": "off",
        "TUNE": "1",
        "API_KEY": "",
    }
    for name, value in (variables | {"PORT": "tcp://10.96.0.7:8000"}).items():
        monkeypatch.setenv(f"FUSELINE_{name}", value)
    settings = Settings(lanes="3")
    pool = settings.pool_settings()
    assert (pool.memory_budget, pool.devices, pool.lanes) == (512 << 20, ("opencl:0", "opencl:1"), 3)
    assert (pool.batching, pool.tune, settings.port, settings.api_key) == (False, True, 8000, None)


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs/options.md").read_text()
    names = {name: (f"`--{name.replace('_', '-')}`", f"`FUSELINE_{name.upper()}`") for name in Settings.model_fields}
    assert [name for name, forms in names.items() if not any(form in page for form in forms)] == []
