"""Keep a server on loopback under mixed load and abuse, then check that it was never wrong and did not grow.

    python -m bench.soak [--minutes 10] [--cycles 100]

Clients send mixed models and shapes, as binary and JSON; bursts of mixed lengths, for packed batches; and large
tensors, some with timeouts too short to meet. Others repeat one shape, run sequences or stream generated text.
Meanwhile versions are swapped, workers are killed and clients hang up.
After that one model is loaded and unloaded many times. The exit status is 1 if any check fails.
"""

import argparse
import copy
import http.client
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

import httpx
import numpy as np
import orjson
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench import tiny_decoder, tiny_models
from bench.load.generator import http_request
from bench.load.workloads import mixed_lengths
from bench.server import Server, binary_outputs, binary_request
from bench.tiny_models import Tensors, Tiny
from service.protocol.http_codec import HEADER_LENGTH
from service.protocol.tensors import DATATYPES

HUNG_SECONDS = 60
GROWTH = 1.05
"""Memory is level if the last quarter's is within this factor of the second's."""

SWAPPED = [tiny_models.linear(seed, 256, 256) for seed in range(2)]
"""Version n of `swapped` is the one at n % 2."""
STEADY = {
    "embedding": (tiny_models.embedding(), "max=batch:8,length:64"),
    "centred": (tiny_models.centred(), "max=batch:20"),
    "wide": (tiny_models.linear(2, 256, 256), "max=batch:8"),
}
PACKED, LARGE = tiny_models.attending(), tiny_models.negated(1 << 15)
REPEATED = tiny_models.linear(3, 1 << 15, 4)
BURST = 24
REMEMBERING = [tiny_models.remembering(seed) for seed in range(2)]
"""The versions of `remembering`, which alternate as those of `swapped` do. So do the decoder's seeds."""
IDLE_SECONDS = 3
PROMPTS, TOKENS = ["the", "the cat", "é", "a cat sat on the mat. " * 20], 40


class Soak:
    def __init__(self, server: Server) -> None:
        self._shared, self._own = server, threading.local()
        self.counts: Counter[str] = Counter()
        self.memory: list[tuple[int, int]] = []
        self._counting = threading.Lock()
        self._versions: Counter[str] = Counter()
        references = [tiny_decoder.Reference(seed) for seed in range(2)]
        self._texts = {prompt: [reference.text(prompt, TOKENS) for reference in references] for prompt in PROMPTS}
        for name, (model, query) in STEADY.items():
            server.upload(name, model.onnx, query)
        server.upload("large", LARGE.onnx, "max=batch:8")
        server.upload("repeated", REPEATED.onnx, "max=batch:8&precision=fp32")
        if not server.upload("packed", PACKED.onnx, "precision=fp32")["packing"]:
            raise RuntimeError("the model that takes mixed lengths does not pack")
        self.swap()
        for _ in range(2):
            self.swap_stateful()

    @property
    def server(self) -> Server:
        """With an HTTP client for this thread. In a shared one, a thread can close a socket that another is reading."""
        if not hasattr(self._own, "server"):
            self._own.server = copy.copy(self._shared)
            self._own.server.http = httpx.Client(base_url=self._shared.url, timeout=600, trust_env=False)
        return cast(Server, self._own.server)

    def run(self, seconds: float) -> None:
        stop = time.monotonic() + seconds

        def repeat(action: Callable[[], None], pause: float) -> None:
            while time.monotonic() + pause < stop:
                time.sleep(pause)
                action()

        jobs = [(self.request, 0.0)] * 6 + [(self.large_request, 0.02)] * 2 + [(self.burst, 0.1), (self.hang_up, 0.05)]
        jobs += [(self.sequence, 0.02)] * 3 + [(self.stream, 0.02)] * 3 + [(self.swap_stateful, 5)]
        jobs += [(self.repeats, 0.02)] * 2
        jobs += [(self.swap, 2), (self.measure, 1), (self.kill_worker, min(30, seconds / 3))]
        with ThreadPoolExecutor(len(jobs)) as threads:
            for job in [threads.submit(repeat, *job) for job in jobs]:
                job.result()

    def request(self) -> None:
        name = random.choice([*STEADY, "swapped"])
        model = STEADY[name][0] if name in STEADY else SWAPPED[0]
        inputs = model.inputs(random.getrandbits(32), random.randint(1, 20), random.randint(1, 64))
        body, headers = binary_request(inputs)
        if random.random() < 0.2:
            entries = [
                {"name": n, "datatype": DATATYPES[t.dtype], "shape": t.shape, "data": t} for n, t in inputs.items()
            ]
            document = {"inputs": entries, "parameters": {"binary_data_output": True}}
            body, headers = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY), {}
        self._post(name, model, inputs, body, headers)

    def large_request(self) -> None:
        """If the memory of one that timed out were reused too soon, the next would get a wrong answer."""
        inputs = LARGE.inputs(random.getrandbits(32), random.randint(1, 3))
        timeout = random.choice([0, random.randint(1, 3000)])
        self._post("large", LARGE, inputs, *binary_request(inputs, parameters={"timeout": timeout}), bool(timeout))

    def burst(self) -> None:
        """Rows of mixed lengths that arrive together."""
        lengths = random.choices([1, 2, *mixed_lengths()], k=BURST)
        requests = [PACKED.inputs(random.getrandbits(32), 1, length) for length in lengths]
        with ExitStack() as stack:
            connect = partial(http.client.HTTPConnection, self.server.address, timeout=HUNG_SECONDS)
            clients = [stack.enter_context(closing(connect())) for _ in requests]
            for client, inputs in zip(clients, requests, strict=True):
                client.request("POST", "/v2/models/packed/infer", *binary_request(inputs))
            for client, inputs in zip(clients, requests, strict=True):
                try:
                    answer = client.getresponse()
                    self._judge(PACKED, inputs, answer.status, answer.read(), answer.getheader(HEADER_LENGTH))
                except TimeoutError:
                    self._count("hung")

    def repeats(self) -> None:
        """Large requests of one shape, some sent before the last is answered. The client leaves during a last one."""
        inputs = [REPEATED.inputs(random.getrandbits(32), 1) for _ in range(random.randint(1, 3))]
        requests = [http_request("repeated", each) for each in inputs]
        with socket.create_connection(("127.0.0.1", self.server.port), HUNG_SECONDS) as connection:
            for request in requests:
                connection.sendall(request)
                time.sleep(random.random() / 1000)
            with connection.makefile("rb") as answers:
                for each in inputs:
                    status, headers = int(answers.readline().split()[1]), http.client.parse_headers(answers)
                    body = answers.read(int(headers["content-length"]))
                    self._judge(REPEATED, each, status, body, headers[HEADER_LENGTH])
            connection.sendall(requests[0][: random.choice([len(requests[0]) // 2, None])])
        self._count("clients that hung up")

    def sequence(self) -> None:
        """A step that times out is sent again. If a step ran twice, or not at all, every later answer is wrong."""
        sequence_id, state, version = uuid.uuid4().hex, np.zeros((1, 4), np.float32), None
        steps, done = random.randint(1, 30), 0
        while done < steps:
            inputs = REMEMBERING[0].inputs(hash((sequence_id, done)) % 2**32, 1)
            flags = {"sequence_id": sequence_id, "sequence_start": done == 0, "sequence_end": done == steps - 1}
            if random.random() < 0.01:
                return self._send_and_leave(http_request("remembering", inputs, parameters=flags))
            timeout = random.randint(1, 3000) if random.random() < 0.1 else 0
            body, headers = binary_request(inputs, parameters=flags | {"timeout": timeout})
            if (response := self._send("remembering", body, headers)) is None:
                return None
            if timeout and response.status_code == 504:
                self._count("timeouts that were asked for")
                continue
            if done and response.status_code == 400 and "start again" in response.text:
                return self._count("sequences told to start again")
            split = response.headers.get(HEADER_LENGTH)
            version = version or (split and _version_of(response))
            model, inputs = REMEMBERING[(version or 0) % 2], {**inputs, "h": state}
            state = model.answer(inputs)["next"]
            self._judge(model, inputs, response.status_code, response.content, split)
            if response.status_code != 200:
                return None
            done += 1
        return self._count("whole sequences")

    def stream(self) -> None:
        """A third of these clients hang up. Whatever arrives must begin the answer of one of the two seeds."""
        prompt, patience = random.choice(PROMPTS), random.choice([random.randint(1, 5), None, None])
        call = {"model": "decoder", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "stream": True}
        try:
            with self.server.http.stream("POST", "/v1/completions", json=call, timeout=HUNG_SECONDS) as response:
                if response.status_code != 200:
                    return self._refused(response.status_code, response.read())
                lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
                events = list(islice(lines, patience))
        except httpx.TimeoutException:
            return self._count("hung")
        whole = events[-1] == "[DONE]"
        chunks = [orjson.loads(event) for event in events if event != "[DONE]"]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", ()))
        if not any(text == right if whole else right.startswith(text) for right in self._texts[prompt]):
            return self._count("wrong")
        if whole:
            return self._count("whole streams")
        if "error" in chunks[-1]:
            return self._count("streams that ended with an error event")
        return self._count("clients that hung up" if len(events) == patience else "failed")

    def _send(self, name: str, body: bytes, headers: dict[str, str]) -> httpx.Response | None:
        try:
            url = f"/v2/models/{name}/infer"
            return self.server.http.post(url, content=body, headers=headers, timeout=HUNG_SECONDS)
        except httpx.TimeoutException:
            self._count("hung")
            return None

    def _post(
        self, name: str, model: Tiny, inputs: Tensors, body: bytes, headers: dict[str, str], hurried: bool = False
    ) -> None:
        if (response := self._send(name, body, headers)) is None:
            return None
        if hurried and response.status_code == 504:
            return self._count("timeouts that were asked for")
        split = response.headers.get(HEADER_LENGTH)
        if name == "swapped" and split:
            model = SWAPPED[_version_of(response) % 2]
        return self._judge(model, inputs, response.status_code, response.content, split)

    def _judge(self, model: Tiny, inputs: Tensors, status: int, body: bytes, split: str | None) -> None:
        if status != 200 or split is None:
            self._refused(status, body)
        else:
            self._count("right" if model.is_right(inputs, binary_outputs(body, {HEADER_LENGTH: split})) else "wrong")

    def _refused(self, status: int, body: bytes) -> None:
        if status == 503:
            time.sleep(0.1)
            self._count("503")
        else:
            print(status, body[:1000])
            self._count("failed")

    def hang_up(self) -> None:
        name, inputs = random.choice([("wide", SWAPPED[0].inputs(rows=40)), ("large", LARGE.inputs(rows=2))])
        request = http_request(name, inputs)
        self._send_and_leave(request[: random.choice([20, len(request) // 2, len(request)])])

    def _send_and_leave(self, request: bytes) -> None:
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            connection.sendall(request)
            time.sleep(random.random() / 1000)
        self._count("clients that hung up")

    def swap(self) -> None:
        self._add_version("swapped", 1, lambda seed: self.server.put("swapped", SWAPPED[seed].onnx, "max=batch:8"))

    def swap_stateful(self) -> None:
        """The version before stays, for the sequences and streams that began on it."""
        query = f"state=h:next&sequences=64&sequence_idle={IDLE_SECONDS}&max=batch:8"
        self._add_version("remembering", 2, lambda seed: self.server.put("remembering", REMEMBERING[seed].onnx, query))

        def put_decoder(seed: int) -> httpx.Response:
            files = tiny_decoder.files(seed)
            parts = [("model" if name == "model.onnx" else "file", (name, data)) for name, data in files.items()]
            return self.server.http.put("/api/models/decoder?task=generate&sequences=8", files=parts)

        self._add_version("decoder", 2, put_decoder)

    def _add_version(self, name: str, kept: int, put: Callable[[int], httpx.Response]) -> None:
        """`put` uploads the model of a seed. Only the newest `kept` versions stay."""
        version = self._versions[name] + 1
        if (response := put(version % 2)).status_code != 201:
            return self._refused(response.status_code, response.content)
        self._versions[name] = version
        if version > kept:
            self.server.http.delete(f"/api/models/{name}/versions/{version - kept}").raise_for_status()
            self._count("swaps")
        return None

    def live_sequences(self) -> int:
        families = text_string_to_metric_families(self.server.http.get("/metrics").text)
        (gauge,) = (family for family in families if family.name == "fuseline_sequences")
        return int(sum(sample.value for sample in gauge.samples))

    def kill_worker(self) -> None:
        if (worker := self.server.worker())["state"] == "ready":
            psutil.Process(worker["pid"]).kill()
            self._count("workers killed")

    def cycle(self) -> None:
        model = STEADY["wide"][0]
        for verb in ("unload", "load"):
            self.server.http.post(f"/v2/repository/models/wide/{verb}").raise_for_status()
        self._count("right" if model.is_right(model.inputs(), self.server.infer("wide", model.inputs())) else "wrong")
        self.measure()

    def measure(self) -> None:
        """The resident memory and open files of all the server's processes together, while it has all of them."""
        if self.server.worker()["state"] != "ready":
            return
        parent = psutil.Process(self.server.process.pid)
        with suppress(psutil.Error):
            family = [parent, *parent.children(recursive=True)]
            self.memory.append((sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)))

    def report(self, title: str) -> bool:
        """Print what has happened since the last report, and say whether all was well."""
        quarters = np.array_split(np.repeat(self.memory, 4, axis=0), 4)  # Even a single reading fills all four.
        (early, early_files), (late, late_files) = ([statistics.median(c) for c in quarters[i].T] for i in (1, 3))
        counts = Counter(dict.fromkeys(("right", "wrong", "hung", "failed"), 0))
        counts.update(self.counts)
        print(f"{title}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}")
        print(f"  memory {early / 2**20:.1f} MiB in the second quarter, and {late / 2**20:.1f} MiB in the last")
        print(f"  open files {early_files:.0f}, then {late_files:.0f}", flush=True)
        self.counts, self.memory = Counter(), []
        level = late <= GROWTH * early and late_files <= early_files + 8
        return level and counts["right"] > 0 and not (counts["wrong"] or counts["hung"] or counts["failed"])

    def _count(self, what: str) -> None:
        with self._counting:
            self.counts[what] += 1


def _version_of(response: httpx.Response) -> int:
    return int(orjson.loads(response.content[: int(response.headers[HEADER_LENGTH])])["model_version"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cycles", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "--frontends", 2) as server:
        soak = Soak(server)
        device_bytes = server.worker()["allocated_bytes"]
        soak.run(60 * arguments.minutes)
        sound = all(soak.counts[what] for what in ("whole sequences", "whole streams"))
        sound &= soak.report(f"{arguments.minutes:g} minutes")
        packed = server.stats("packed")
        rows, batches = packed["inference_count"], packed["execution_count"]
        print(f"  {rows:,} rows of mixed lengths ran in {batches:,} batches")
        sound &= rows > batches
        while server.worker()["state"] != "ready":
            time.sleep(0.1)
        time.sleep(IDLE_SECONDS + 1)
        print(f"  {(live := soak.live_sequences())} slots are still taken")
        sound &= not live
        for _ in range(arguments.cycles):
            soak.cycle()
        sound &= soak.report(f"{arguments.cycles} cycles of unload and load")
        at_end, faults = server.worker()["allocated_bytes"], server.log.read_text().count("Traceback")
        print(f"device memory {device_bytes:,} bytes at the start, and {at_end:,} at the end; {faults} tracebacks")
        if faults:
            print(server.log.read_text()[-8000:])
    return int(not sound or at_end != device_bytes or faults > 0)


if __name__ == "__main__":
    sys.exit(main())
