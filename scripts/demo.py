"""Run `fuseline serve` with a model loaded, and print a call to try once it is ready. Flags are passed on."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import onnx
from onnx import helper, numpy_helper

MINILM = "Xenova/all-MiniLM-L6-v2"
HELLO_WORLD = [101, 7592, 2088, 102]
"""'hello world' in MiniLM's vocabulary, between its start and end marks."""


def download_minilm(path: Path) -> None:
    url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co')}/{MINILM}/resolve/main/onnx/model.onnx"
    print(f"==> Downloading {MINILM} (90 MB)", flush=True)
    draft = path.with_suffix(".part")
    timeout = httpx.Timeout(120, connect=10)
    with httpx.stream("GET", url, follow_redirects=True, timeout=timeout) as response, draft.open("wb") as file:
        file.writelines(response.raise_for_status().iter_bytes())
    onnx.checker.check_model(draft)
    draft.replace(path)


def generate_classifier(path: Path) -> None:
    random = np.random.default_rng(0)
    weights = {"w1": (4, 16), "b1": (16,), "w2": (16, 3)}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["features", "w1", "b1"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("MatMul", ["active", "w2"], ["scores"]),
            helper.make_node("Softmax", ["scores"], ["probabilities"]),
        ],
        "classifier",
        [helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(random.normal(0, 0.5, shape).astype("f4"), name) for name, shape in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def choose_model() -> tuple[Path, list[dict[str, object]]]:
    """A model file, and the inputs of a request for it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline-demo"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if not (folder / "minilm.onnx").exists():
            download_minilm(folder / "minilm.onnx")
    except (httpx.HTTPError, onnx.checker.ValidationError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        print(f"==> MiniLM could not be downloaded ({reason}). Using a small generated model instead.", flush=True)
        generate_classifier(folder / "demo.onnx")
        return folder / "demo.onnx", [{"name": "features", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]
    values = {"input_ids": HELLO_WORLD, "attention_mask": [1] * 4, "token_type_ids": [0] * 4}
    return folder / "minilm.onnx", [
        {"name": name, "datatype": "INT64", "shape": [1, 4], "data": data} for name, data in values.items()
    ]


def invitation(url: str, name: str, inputs: list[dict[str, object]]) -> str:
    key = next((variable for variable in ("FUSELINE_API_KEY", "FUSELINE_ADMIN_KEY") if os.environ.get(variable)), None)
    header = f' -H "Authorization: Bearer ${key}"' if key else ""
    tensors = ",\n    ".join(map(json.dumps, inputs))
    return (
        f"\nFrom another terminal, try:\n\n"
        f"  curl {url}/v2/models/{name}/infer{header} -d '{{\"inputs\": [\n    {tensors}]}}'\n\n"
        f"The dashboard is at {url}/ and Ctrl-C stops the service."
    )


def main() -> int:
    model, inputs = choose_model()
    print("==> Starting the service. The first start compiles the model's kernels.", flush=True)
    command = [sys.executable, "-m", "service", "serve", str(model), *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.send_signal(number))
        for line in server.stdout or ():
            print(line, end="", flush=True)
            if ready := re.search(r"ready at ([^\s,]+)", line):
                print(invitation(ready[1], model.stem, inputs), flush=True)
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
