"""Use a server as a newcomer would: upload a model, call it, and open each page.

    python scripts/smoke.py [URL]

Without a URL, this starts the `fuseline` that is installed beside this Python, and then runs the model in this process
too. FUSELINE_ADMIN_KEY is sent if it is set.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from demo import LETTERS, generate_encoder

import fuseline


def exercise(url: str, folder: Path) -> None:
    vectors = generate_encoder(folder)[[LETTERS.index(letter) for letter in "smoke"]]
    parts = {"model": "model.onnx", "file": "tokenizer.json"}

    key = os.environ.get("FUSELINE_ADMIN_KEY")
    with httpx.Client(base_url=url, timeout=120, auth=("", key) if key else None, trust_env=False) as client:

        def call(method: str, path: str, **body: Any) -> httpx.Response:
            response = client.request(method, path, **body)
            if not response.is_success:
                sys.exit(f"{method} {path} gave {response.status_code}: {response.text}")
            return response

        files = {part: (name, (folder / name).read_bytes()) for part, name in parts.items()}
        call("PUT", "/api/models/smoke-test?precision=fp32", files=files)
        (vector,) = call("POST", "/embed", json={"model": "smoke-test", "inputs": "Smoke", "normalize": False}).json()
        np.testing.assert_allclose(vector, vectors.mean(0), atol=1e-4)
        tensor = {"name": "input_ids", "datatype": "INT64", "shape": [1, 1], "data": [LETTERS.index("s")]}
        answer = call("POST", "/v2/models/smoke-test/infer", json={"inputs": [tensor]}).json()["outputs"][0]
        np.testing.assert_allclose(answer["data"], vectors[0], atol=1e-4)
        for page in ("/", "/docs", "/metrics", "/api/models/smoke-test/plan?format=html"):
            call("GET", page)
        call("DELETE", "/api/models/smoke-test")
    print(f"The server at {url} took a model and answered correctly.")


def run_in_process(folder: Path) -> None:
    vectors = generate_encoder(folder)
    session = fuseline.InferenceSession(folder / "model.onnx", precision="fp32")
    (answer,) = session.run(None, {session.get_inputs()[0].name: [[3, 1, 4]]})
    np.testing.assert_allclose(answer[0], vectors[[3, 1, 4]], atol=1e-4)
    print(f"InferenceSession, from {Path(fuseline.__file__).parent}, answered correctly on {session.device}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if len(sys.argv) > 1:
            exercise(sys.argv[1], folder)
            return
        command = [str(Path(sys.executable).with_name("fuseline")), "serve", "--port=0", "--grpc-port=0"]
        command += [f"--store={folder / 'store'}"]
        os.environ["FUSELINE_CACHE"] = str(folder / "cache")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as server:
            try:
                ready = server.stdout and re.search(r"ready at (\S+)", server.stdout.readline())
                exercise(ready[1] if ready else sys.exit("the server did not start"), folder)
            finally:
                server.terminate()
        run_in_process(folder)


if __name__ == "__main__":
    main()
