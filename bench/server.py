"""A real `fuseline serve` process on loopback, for benchmarks and tests."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx
import numpy as np
from numpy.typing import NDArray

from service.protocol import http_codec, tensors

Tensors = Mapping[str, NDArray[Any]]


class Server:
    """Keeps its store, temporary files and log in `folder`. Starting it again there is a restart."""

    def __init__(self, folder: Path, *arguments: object, env: Mapping[str, str] | None = None) -> None:
        self.folder, self.log = folder, folder / "server.log"
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        self.port, self.grpc_port = free_ports(2)
        self.address, self.grpc_address = f"127.0.0.1:{self.port}", f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://{self.address}"
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        settings = {"PORT": self.port, "GRPC_PORT": self.grpc_port, "STORE": folder / "store"}
        self.env = {**os.environ, "TMPDIR": str(folder / "tmp")}
        self.env |= {f"FUSELINE_{name}": str(value) for name, value in settings.items()} | dict(env or {})
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "service", "serve", *map(str, arguments)]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, start_new_session=True)

    def __enter__(self) -> Self:
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self, seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while "is ready at" not in self.log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")
            time.sleep(0.02)

    def stop(self) -> None:
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def put(self, name: str, model: bytes | Path, query: str = "") -> httpx.Response:
        """Upload a model. A file is sent with its `.data` file, if it has one."""
        url = f"/api/models/{name}?{query}"
        if isinstance(model, bytes):
            return self.http.put(url, content=model)
        data = model.with_name(f"{model.name}.data")
        with model.open("rb") as first:
            if not data.exists():
                return self.http.put(url, content=first)
            with data.open("rb") as second:
                return self.http.put(url, files={"model": first, "data": second})

    def upload(self, name: str, model: bytes | Path, query: str = "") -> dict[str, Any]:
        return dict(_expect(self.put(name, model, query), 201).json())

    def post(self, model: str, inputs: Tensors, **fields: object) -> httpx.Response:
        """Infer with binary tensors. `model` is a name, or `NAME/versions/N`."""
        body, headers = binary_request(inputs, **fields)
        return self.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)

    def infer(self, model: str, inputs: Tensors, **fields: object) -> dict[str, NDArray[Any]]:
        response = _expect(self.post(model, inputs, **fields), 200)
        return binary_outputs(response.content, response.headers)

    def get(self, path: str) -> Any:
        return _expect(self.http.get(path), 200).json()

    def worker(self) -> dict[str, Any]:
        return dict(self.get("/api/workers")[0])

    def stats(self, model: str) -> dict[str, Any]:
        return dict(self.get(f"/v2/models/{model}/stats")["model_stats"][-1])


def free_ports(count: int) -> list[int]:
    """Each is left in TIME_WAIT, so for a minute a server can listen there, but no other process is handed it."""
    ports = []
    for _ in range(count):
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
            ports.append(listener.getsockname()[1])
    return ports


def binary_request(inputs: Tensors, **fields: Any) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a request that asks for binary outputs. `fields` are further keys of its JSON."""
    entries = [
        {
            "name": name,
            "datatype": tensors.DATATYPES[tensor.dtype],
            "shape": tensor.shape,
            "parameters": {"binary_data_size": tensor.nbytes},
        }
        for name, tensor in inputs.items()
    ]
    parameters = {"binary_data_output": True, **fields.pop("parameters", {})}
    header = json.dumps({"inputs": entries, "parameters": parameters, **fields}).encode()
    body = b"".join([header, *(tensor.tobytes() for tensor in inputs.values())])
    return body, {http_codec.HEADER_LENGTH: str(len(header))}


def binary_outputs(body: bytes, headers: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    offset = int(headers[http_codec.HEADER_LENGTH])
    outputs = {}
    for entry in json.loads(body[:offset])["outputs"]:
        data = body[offset : offset + entry["parameters"]["binary_data_size"]]
        outputs[entry["name"]] = np.frombuffer(data, tensors.DTYPES[entry["datatype"]]).reshape(entry["shape"])
        offset += len(data)
    return outputs


def _expect(response: httpx.Response, status: int) -> httpx.Response:
    if response.status_code != status:
        raise RuntimeError(f"{response.request.method} {response.url.path}: {response.status_code} {response.text}")
    return response
