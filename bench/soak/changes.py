"""What is done to the server during a soak: uploads, swaps, kills and reloads."""

from collections import Counter
from collections.abc import Callable

import httpx
import psutil

from bench import tiny_decoder
from bench.soak.models import IDLE_SECONDS, LARGE, PACKED, REMEMBERING, REPEATED, STEADY, SWAPPED
from bench.soak.watched import Watched


class Changes:
    def __init__(self, watched: Watched) -> None:
        """Uploads every model."""
        self._watched, server = watched, watched.server
        self._versions: Counter[str] = Counter()
        for name, (model, query) in STEADY.items():
            server.upload(name, model.onnx, query)
        server.upload("large", LARGE.onnx, "max=batch:8")
        server.upload("repeated", REPEATED.onnx, "max=batch:8&precision=fp32")
        if not server.upload("packed", PACKED.onnx, "precision=fp32")["packing"]:
            raise RuntimeError("the model that takes mixed lengths does not pack")
        self.swap()
        for _ in range(2):
            self.swap_stateful()

    def swap(self) -> None:
        self._add_version(
            "swapped", 1, lambda seed: self._watched.server.put("swapped", SWAPPED[seed].onnx, "max=batch:8")
        )

    def swap_stateful(self) -> None:
        """The version before stays, for the sequences and streams that began on it."""
        query = f"state=h:next&sequences=64&sequence_idle={IDLE_SECONDS}&max=batch:8"
        self._add_version(
            "remembering", 2, lambda seed: self._watched.server.put("remembering", REMEMBERING[seed].onnx, query)
        )

        def put_decoder(seed: int) -> httpx.Response:
            files = tiny_decoder.files(seed)
            parts = [("model" if name == "model.onnx" else "file", (name, data)) for name, data in files.items()]
            return self._watched.server.http.put("/api/models/decoder?task=generate&sequences=8", files=parts)

        self._add_version("decoder", 2, put_decoder)

    def _add_version(self, name: str, kept: int, put: Callable[[int], httpx.Response]) -> None:
        """`put` uploads the model of a seed. Only the newest `kept` versions stay."""
        version = self._versions[name] + 1
        if (response := put(version % 2)).status_code != 201:
            return self._watched.refused(response.status_code, response.content)
        self._versions[name] = version
        if version > kept:
            self._watched.server.http.delete(f"/api/models/{name}/versions/{version - kept}").raise_for_status()
            self._watched.count("swaps")
        return None

    def kill_worker(self) -> None:
        if (worker := self._watched.server.worker())["state"] == "ready":
            psutil.Process(worker["pid"]).kill()
            self._watched.count("workers killed")

    def cycle(self) -> None:
        model = STEADY["wide"][0]
        for verb in ("unload", "load"):
            self._watched.server.http.post(f"/v2/repository/models/wide/{verb}").raise_for_status()
        self._watched.count(
            "right" if model.is_right(model.inputs(), self._watched.server.infer("wide", model.inputs())) else "wrong"
        )
        self._watched.measure()
