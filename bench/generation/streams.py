"""A decoder in a server of its own, and its greedy completions, streamed and timed where they arrive."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import openai

from bench.load.run import Run
from bench.server import Server
from gpu_runtime import host

SPAWN = multiprocessing.get_context("spawn")
MODEL = "decoder"


class Completion(NamedTuple):
    pieces: list[str]
    times: list[float]
    """When each piece came."""
    tokens: int
    start: float

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def rate(self) -> float:
        """Tokens a second, with the prompt's time."""
        return self.tokens / (self.times[-1] - self.start)

    @property
    def later_rate(self) -> float:
        """Tokens a second after the first."""
        return (self.tokens - 1) / (self.times[-1] - self.times[0])


def upload(server: Server, folder: Path) -> None:
    command = [sys.executable, "-m", "service", "upload", str(folder), f"--url={server.url}", f"--name={MODEL}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def standing_still(run: Run, server: Server) -> Iterator[None]:
    """Checks that no request in the block compiled or allocated."""

    def counters() -> str:
        workers = server.get("/api/workers")
        return " and ".join(f"{sum(w[name] for w in workers)} {name}" for name in ("allocations", "compilations"))

    before = counters()
    yield
    run.expect(counters() == before, f"the counters stand still: {before}, then {counters()}")


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(client: openai.OpenAI, tokens: int, prompt: str, temperature: float = 0, top_p: float = 1) -> Completion:
    """Stop tokens do not end it, so that every answer is the same work."""
    start, pieces, times, count = time.monotonic(), [], [], 0
    stream = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    sampling = {"temperature": temperature, "top_p": top_p}
    for chunk in client.completions.create(model=MODEL, prompt=prompt, max_tokens=tokens, **sampling, **stream):
        if chunk.choices:
            pieces.append(chunk.choices[0].text)
            times.append(time.monotonic())
        if chunk.usage:
            count = chunk.usage.completion_tokens
    return Completion(pieces, times, count, start)


class Crowd:
    """Many streams at once. Where there are cores to spare, several processes read them, since one cannot keep up."""

    def __init__(self, streams: int) -> None:
        self._count = count = max(min(host.cores() // 2, streams), 1)
        self._processes = ProcessPoolExecutor(count, SPAWN, _start_reader, (SPAWN.Barrier(count),))
        self._processes.map(int, range(count))  # They start now, and not at the first request.

    def complete(self, url: str, tokens: int, prompts: Sequence[str]) -> list[Completion]:
        count = self._count
        shares = [prompts[len(prompts) * n // count : len(prompts) * (n + 1) // count] for n in range(count)]
        return [one for share in self._processes.map(partial(_in_threads, url, tokens), shares) for one in share]

    def close(self) -> None:
        self._processes.shutdown()


def together(url: str, tokens: int, prompts: Sequence[str]) -> list[Completion]:
    with closing(Crowd(len(prompts))) as crowd:
        crowd.complete(url, 1, prompts[:1] * min(len(prompts), host.cores()))  # A client imports much on first use.
        return crowd.complete(url, tokens, prompts)


_ready: Barrier
"""In each of a crowd's processes."""
_kept_client = cache(connect)


def _start_reader(ready: Barrier) -> None:
    global _ready
    _ready = ready


def _in_threads(url: str, tokens: int, prompts: Sequence[str]) -> list[Completion]:
    client = _kept_client(url)
    with ThreadPoolExecutor(max(len(prompts), 1)) as threads:
        _ready.wait(120)
        return list(threads.map(partial(complete, client, tokens), prompts))
