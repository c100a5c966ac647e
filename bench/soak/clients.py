"""The soak's clients. Each method is one visit, whose answers are judged and counted."""

import http.client
import random
import socket
import time
import uuid
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice

import httpx
import numpy as np
import orjson

from bench import tiny_decoder
from bench.load.generator import http_request
from bench.load.workloads import mixed_lengths
from bench.server import binary_outputs, binary_request
from bench.soak.models import LARGE, PACKED, REMEMBERING, REPEATED, STEADY, SWAPPED
from bench.soak.watched import Watched
from bench.tiny_models import Tensors, Tiny
from service.protocol.http_codec import HEADER_LENGTH
from service.protocol.tensors import DATATYPES

HUNG_SECONDS = 60
BURST = 24
PROMPTS, TOKENS = ["the", "the cat", "é", "a cat sat on the mat. " * 20], 40


class Clients:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        references = [tiny_decoder.Reference(seed) for seed in range(2)]
        self._texts = {prompt: [reference.text(prompt, TOKENS) for reference in references] for prompt in PROMPTS}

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
            connect = partial(http.client.HTTPConnection, self._watched.server.address, timeout=HUNG_SECONDS)
            clients = [stack.enter_context(closing(connect())) for _ in requests]
            for client, inputs in zip(clients, requests, strict=True):
                client.request("POST", "/v2/models/packed/infer", *binary_request(inputs))
            for client, inputs in zip(clients, requests, strict=True):
                try:
                    answer = client.getresponse()
                    self._judge(PACKED, inputs, answer.status, answer.read(), answer.getheader(HEADER_LENGTH))
                except TimeoutError:
                    self._watched.count("hung")

    def repeats(self) -> None:
        """Large requests of one shape, some sent before the last is answered. The client leaves during a last one."""
        inputs = [REPEATED.inputs(random.getrandbits(32), 1) for _ in range(random.randint(1, 3))]
        requests = [http_request("repeated", each) for each in inputs]
        with socket.create_connection(("127.0.0.1", self._watched.server.port), HUNG_SECONDS) as connection:
            for request in requests:
                connection.sendall(request)
                time.sleep(random.random() / 1000)
            with connection.makefile("rb") as answers:
                for each in inputs:
                    status, headers = int(answers.readline().split()[1]), http.client.parse_headers(answers)
                    body = answers.read(int(headers["content-length"]))
                    self._judge(REPEATED, each, status, body, headers[HEADER_LENGTH])
            connection.sendall(requests[0][: random.choice([len(requests[0]) // 2, None])])
        self._watched.count("clients that hung up")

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
                self._watched.count("timeouts that were asked for")
                continue
            if done and response.status_code == 400 and "start again" in response.text:
                return self._watched.count("sequences told to start again")
            split = response.headers.get(HEADER_LENGTH)
            version = version or (split and _version_of(response))
            model, inputs = REMEMBERING[(version or 0) % 2], {**inputs, "h": state}
            state = model.answer(inputs)["next"]
            self._judge(model, inputs, response.status_code, response.content, split)
            if response.status_code != 200:
                return None
            done += 1
        return self._watched.count("whole sequences")

    def stream(self) -> None:
        """A third of these clients hang up. Whatever arrives must begin the answer of one of the two seeds."""
        prompt, patience = random.choice(PROMPTS), random.choice([random.randint(1, 5), None, None])
        call = {"model": "decoder", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "stream": True}
        try:
            with self._watched.server.http.stream(
                "POST", "/v1/completions", json=call, timeout=HUNG_SECONDS
            ) as response:
                if response.status_code != 200:
                    return self._watched.refused(response.status_code, response.read())
                lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
                events = list(islice(lines, patience))
        except httpx.TimeoutException:
            return self._watched.count("hung")
        whole = events[-1] == "[DONE]"
        chunks = [orjson.loads(event) for event in events if event != "[DONE]"]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", ()))
        if not any(text == right if whole else right.startswith(text) for right in self._texts[prompt]):
            return self._watched.count("wrong")
        if whole:
            return self._watched.count("whole streams")
        if "error" in chunks[-1]:
            return self._watched.count("streams that ended with an error event")
        return self._watched.count("clients that hung up" if len(events) == patience else "failed")

    def hang_up(self) -> None:
        name, inputs = random.choice([("wide", SWAPPED[0].inputs(rows=40)), ("large", LARGE.inputs(rows=2))])
        request = http_request(name, inputs)
        self._send_and_leave(request[: random.choice([20, len(request) // 2, len(request)])])

    def _send(self, name: str, body: bytes, headers: dict[str, str]) -> httpx.Response | None:
        try:
            url = f"/v2/models/{name}/infer"
            return self._watched.server.http.post(url, content=body, headers=headers, timeout=HUNG_SECONDS)
        except httpx.TimeoutException:
            self._watched.count("hung")
            return None

    def _post(
        self, name: str, model: Tiny, inputs: Tensors, body: bytes, headers: dict[str, str], hurried: bool = False
    ) -> None:
        if (response := self._send(name, body, headers)) is None:
            return None
        if hurried and response.status_code == 504:
            return self._watched.count("timeouts that were asked for")
        split = response.headers.get(HEADER_LENGTH)
        if name == "swapped" and split:
            model = SWAPPED[_version_of(response) % 2]
        return self._judge(model, inputs, response.status_code, response.content, split)

    def _judge(self, model: Tiny, inputs: Tensors, status: int, body: bytes, split: str | None) -> None:
        if status != 200 or split is None:
            self._watched.refused(status, body)
        else:
            self._watched.count(
                "right" if model.is_right(inputs, binary_outputs(body, {HEADER_LENGTH: split})) else "wrong"
            )

    def _send_and_leave(self, request: bytes) -> None:
        with socket.create_connection(("127.0.0.1", self._watched.server.port)) as connection:
            connection.sendall(request)
            time.sleep(random.random() / 1000)
        self._watched.count("clients that hung up")


def _version_of(response: httpx.Response) -> int:
    return int(orjson.loads(response.content[: int(response.headers[HEADER_LENGTH])])["model_version"])
