"""A decoder in a server of its own, and its greedy completions, streamed and timed where they arrive."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import openai

from bench.load.run import Run
from gpu_runtime import host

SPAWN = multiprocessing.get_context("spawn")
_MODEL = "decoder"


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


@contextmanager
def serving(run: Run, folder: Path, *options: str) -> Iterator[str]:
    """The server's URL. Afterwards, it checks that no request compiled or allocated."""
    with run.server() as server:

        def counters() -> str:
            workers = server.get("/api/workers")
            return " and ".join(f"{sum(w[name] for w in workers)} {name}" for name in ("allocations", "compilations"))

        run.announce(f"\nUploading {folder.name} to {server.worker()['device']}")
        upload = [sys.executable, "-m", "service", "upload", str(folder), f"--url={server.url}", f"--name={_MODEL}"]
        subprocess.run([*upload, *options], check=True, stdout=subprocess.DEVNULL)
        before = counters()
        yield server.url
        run.expect(counters() == before, f"the counters stand still: {before}, then {counters()}")


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(client: openai.OpenAI, tokens: int, prompt: str) -> Completion:
    """Stop tokens do not end it, so that every answer is the same work."""
    start, pieces, times, count = time.monotonic(), [], [], 0
    stream = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    for chunk in client.completions.create(model=_MODEL, prompt=prompt, max_tokens=tokens, temperature=0, **stream):
        if chunk.choices:
            pieces.append(chunk.choices[0].text)
            times.append(time.monotonic())
        if chunk.usage:
            count = chunk.usage.completion_tokens
    return Completion(pieces, times, count, start)


def together(url: str, tokens: int, prompts: Sequence[str]) -> list[Completion]:
    """All at once. Where there are cores to spare, several processes read them, since one cannot keep up with a GPU."""
    count = max(min(host.cores() // 2, len(prompts)), 1)
    shares = [prompts[len(prompts) * n // count : len(prompts) * (n + 1) // count] for n in range(count)]
    with SPAWN.Manager() as manager, ProcessPoolExecutor(count, SPAWN) as processes:
        read = partial(_in_threads, manager.Barrier(count), url, tokens)
        return [one for share in processes.map(read, shares) for one in share]


def _in_threads(ready: Barrier, url: str, tokens: int, prompts: Sequence[str]) -> list[Completion]:
    with connect(url) as client, ThreadPoolExecutor(len(prompts)) as threads:
        complete(client, 1, prompts[0])  # The client imports much of itself on first use.
        ready.wait(120)
        return list(threads.map(partial(complete, client, tokens), prompts))
