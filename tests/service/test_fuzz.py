"""Quick seeded forms of the fuzzers. `python -m bench.fuzz` and `schemathesis run` can go on for longer."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.service.support import EIGHT_ROWS, LINEAR

ROOT = Path(__file__).parents[2]
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
FUZZ = "import bench.fuzz; bench.fuzz.main()"
FUZZ_MODEL = f"import planner.kernels.variants, planner.compiler.stages; {FUZZ}"
"""Stages that are imported first run without guiding the fuzzer. Instrumenting them takes longer than all the runs."""


@pytest.mark.skipif(not find_spec("atheris"), reason="atheris has no build for this platform")
@pytest.mark.parametrize(("target", "runs"), [("http", 20_000), ("grpc", 20_000), ("multipart", 500), ("model", 400)])
def test_no_input_crashes_a_reader(target, runs, tmp_path):
    program = FUZZ_MODEL if target == "model" else FUZZ
    command = [sys.executable, "-c", program, target, f"-runs={runs}", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONHASHSEED": "0"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-1000:]
    assert f"Done {runs} runs" in result.stderr


def test_the_api_keeps_to_its_reference(start, tmp_path):
    """The model has the name that the reference's examples use, so that requests reach it."""
    server = start("--grpc-port", 0)
    server.upload("minilm", LINEAR.onnx, EIGHT_ROWS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--seed", "1", "--max-examples", "5", "--phases", "examples,fuzzing", "--generation-database", "none"]
    # Each upload starts a planner, and a model that is unloaded or deleted would leave the other routes untried.
    command += [*(f"--exclude-method={method}" for method in ("PUT", "PATCH", "DELETE")), "--exclude-path-regex=unload"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-1000:]
    assert server.stats("minilm")["inference_stats"]["fail"]["count"] > 0
    assert "Traceback" not in server.log.read_text()
