"""Tokens a second from texts of mixed lengths, 32 in a call, through `/v1/embeddings`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bench.load.generator import Load, post_request, replay
from bench.load.run import Run
from bench.load.workloads import mixed_lengths
from bench.models import TOLERANCES
from bench.text import folders

_CALL = 32
_GPU_TOKENS_PER_SECOND = 2_000_000
_CPU_RATIO = 1.3
_CPU_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def measure(run: Run) -> None:
    with run.server() as server:
        worker = server.worker()
        gpu = "NVIDIA" in worker["device"]
        (model,) = run.arguments.model or [folders.SEEDED if gpu else _CPU_MODEL]
        precision, seconds = "fp16" if gpu else "fp32", run.arguments.seconds or (3 if gpu else 20)
        run.announce(f"{model} in {precision}, on {worker['device']}")
        folder = folders.folder_for(model)
        texts = _texts(folder, 4 if gpu else 1)
        (run.folder / "texts.json").write_text(json.dumps(texts))
        with ThreadPoolExecutor(2 if gpu else 1) as threads:  # Exporting leaves a GPU alone.
            exported = threads.submit(folders.export, run, folder, "embed")
            how = "embed", run.folder / "texts.json", "cuda" if gpu else "cpu", seconds
            peer = threads.submit(folders.peer, run, "speed", folder, *how).result()
            exported.result()

        run.announce("Uploading")
        folders.upload(server, folder, precision)
        run.announce("Timing")
        calls = [{"input": texts[i : i + _CALL], "encoding_format": "base64"} for i in range(0, len(texts), _CALL)]
        answers = [server.http.post("/v1/embeddings", json=call).raise_for_status() for call in calls]
        tokens = [answer.json()["usage"]["total_tokens"] for answer in answers]
        requests = [post_request("/v1/embeddings", json.dumps(call).encode()) for call in calls]
        loads = {
            clients: replay(server.port, requests, clients, seconds, processes=2 if gpu else 1)
            for clients in run.arguments.clients or (1, 32 if gpu else 2)
        }
        print(f"A call alone: {answers[-1].headers['server-timing']}")

    rates = {clients: sum(tokens[call] for call in load.timed) / seconds for clients, load in loads.items()}
    theirs = peer["calls"] * sum(tokens)
    print(f"\n{len(texts)} texts of {sum(tokens) / len(texts):.0f} tokens on average\n")
    print("| | Tokens/s | Ratio | Median call |\n|---|---:|---:|---:|")
    print(f"| sentence-transformers, {_CALL} texts a call | {theirs:,.0f} | 1.00 | |")
    whole = peer["sorted"] * sum(tokens)
    print(f"| sentence-transformers, all in one call, sorted by length | {whole:,.0f} | {whole / theirs:.2f} | |")
    for clients, rate in rates.items():
        title = f"Fuseline, {_CALL} texts a call, {clients} at once"
        print(f"| {title} | {rate:,.0f} | {rate / theirs:.2f} | {loads[clients].percentile_ms(50):.1f} ms |")
    print()
    references = [np.array(peer["vectors"]), *(_vectors(answer.content) for answer in answers[1:])]
    error = max(_worst_error(load, references) for load in loads.values())
    run.expect(not any(load.failures for load in loads.values()), "no call failed")
    run.expect(error <= TOLERANCES[precision], f"the worst error of a vector of length 1 is {error:.1e}")
    if gpu:
        run.expect(max(rates.values()) >= _GPU_TOKENS_PER_SECOND, f"at least {_GPU_TOKENS_PER_SECOND:,} tokens/s")
    else:
        run.expect(max(rates.values()) >= _CPU_RATIO * theirs, f"at least {_CPU_RATIO} times sentence-transformers")
    run.announce("Done")


def _texts(folder: Path, rounds: int) -> list[str]:
    """Stretches of prose, with the numbers of tokens that the load benchmark's mixed traffic has."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    offsets = tokenizer.encode(folders.PROSE, add_special_tokens=False).offsets
    random = np.random.default_rng(0)
    lengths = np.concatenate([random.permutation(mixed_lengths()) for _ in range(rounds)]) - 2
    starts = random.integers(0, len(offsets) - lengths)
    return [folders.PROSE[offsets[at][0] : offsets[at + n - 1][1]] for at, n in zip(starts, lengths, strict=True)]


def _vectors(body: bytes) -> np.ndarray:
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in json.loads(body)["data"]])


def _worst_error(load: Load, references: list[np.ndarray]) -> float:
    """The first call's reference is sentence-transformers in fp32. The others' is the same call when it ran alone."""
    errors = [np.linalg.norm(_vectors(body) - references[call], axis=1).max() for call, _, body in load.answers]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))
