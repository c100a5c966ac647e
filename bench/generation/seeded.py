"""Seeded Llamas for one stream and for many, beside compiled PyTorch.

All is first written, loaded and compiled side by side. Then each side is timed, with the machine to itself.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench.generation import llama
from bench.generation.streams import MODEL, SPAWN, Completion, Crowd, complete, connect, standing_still
from bench.load.run import Run
from bench.server import Server
from planner.compiler.caches import DEFAULT_CHUNK

_NEAR_TIE = {"fp16": 0.05, "fp32": 1e-4}
"""Between logits, whose variance is near 1."""
_ONE_STREAM, _TIMES_AS_MANY, _SHARE_OF_BANDWIDTH = 2000, 25, 0.65
"""The targets for an H100 or H200: the first two at the 135M sizes, and the last at the 1B sizes."""


class _Ours(NamedTuple):
    rates: list[float]
    """For one stream, and for many."""
    answers: list[tuple[list[int], list[int]]]
    """Each after its prompt."""


class _Theirs(NamedTuple):
    rates: list[float]
    bandwidth: float
    shortfall: float
    """Of Fuseline's worst token, below the best logit."""
    own_shortfall: float


def compete(run: Run) -> None:
    arguments = run.arguments
    with ExitStack() as stack:
        peers = {name: stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for name in arguments.models}
        compiling = {name: peer.submit(_prepare_peer, name, arguments) for name, peer in peers.items()}
        crowd = stack.enter_context(closing(Crowd(arguments.streams)))
        with ThreadPoolExecutor(len(peers)) as threads:
            servers = dict(zip(peers, threads.map(partial(_serve, run, stack), peers), strict=True))
        for name, server in servers.items():
            stack.enter_context(standing_still(run, server))
            for _ in range(2):  # Clients import much on first use, and frontends' helpers read the tokenizer.
                crowd.complete(server.url, 2, _texts(_prompts(name, arguments)))
        wait(compiling.values())
        ours = {name: _measure(run, server.url, crowd, name) for name, server in servers.items()}
        for name, peer in peers.items():
            compiling[name].result()
            _compare(run, name, ours[name], peer.submit(_time_peer, arguments.rounds, ours[name].answers).result())


def _serve(run: Run, stack: ExitStack, name: str) -> Server:
    """PyTorch checks every token, so the server need not. The bounds are generation's defaults. With them given, the
    model's tensor routes get no further plan, which would only lengthen the load."""
    arguments = run.arguments
    folder = llama.write(run.folder / name / MODEL, llama.SIZES[name], arguments.precision)
    bounds = (
        f"sequence_length:{DEFAULT_CHUNK},past_sequence_length:{llama.CONTEXT},total_sequence_length:{llama.CONTEXT}"
    )
    options = f"--precision={arguments.precision}", f"--sequences={arguments.streams}", f"--max={bounds}"
    server = stack.enter_context(run.server(folder, "--task=generate", "--no-check", *options))
    run.announce(f"{name} is loaded on {server.worker()['device']}")
    return server


def _texts(prompts: list[list[int]]) -> list[str]:
    return [" ".join(map(str, prompt)) for prompt in prompts]


def _prompts(name: str, arguments: argparse.Namespace) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, llama.SIZES[name].words, (arguments.streams, arguments.prompt)).tolist()


def _measure(run: Run, url: str, crowd: Crowd, name: str) -> _Ours:
    count, rounds, prompts = run.arguments.tokens, run.arguments.rounds, _prompts(name, run.arguments)
    texts = _texts(prompts)
    with connect(url) as client:
        _, *alone = [complete(client, count, texts[0]) for _ in range(1 + rounds)]
        drawn = [complete(client, count, texts[0], temperature=0.7, top_p=0.9) for _ in range(rounds)]
    one, sampled = (median(_rate_together([answer]) for answer in answers) for answers in (alone, drawn))
    run.announce(f"{name}: one stream gets {one:,.0f} tokens/s from Fuseline, and {sampled:,.0f} with top_p")
    crowds = [crowd.complete(url, count, texts) for _ in range(rounds)]
    many = median(map(_rate_together, crowds))
    run.announce(f"{name}: {len(texts)} streams get {many:,.0f}")
    answers = [(prompts[0], alone[0]), *zip(prompts, crowds[0], strict=True)]
    return _Ours([one, many], [(prompt, list(map(int, answer.text.split()))) for prompt, answer in answers])


def _compare(run: Run, name: str, ours: _Ours, peer: _Theirs) -> None:
    arguments, streams = run.arguments, run.arguments.streams
    rates, bandwidth, shortfall, own_shortfall = peer
    size = llama.SIZES[name].parameters * np.dtype(llama.TYPES[arguments.precision]).itemsize
    print(f"\nA step reads {size / 1e6:,.1f} MB of weights. The memory's bandwidth is {bandwidth / 1e9:,.0f} GB/s.")
    print(f"\n| {name} | Tokens/s: 1 stream | Share of bandwidth | {streams} streams |\n|---|---:|---:|---:|")
    for title, (one, many) in {"PyTorch, in process": rates, "Fuseline, at the client": ours.rates}.items():
        print(f"| {title} | {one:,.0f} | {one * size / bandwidth:.0%} | {many:,.0f} |")
    print()
    for whose, worst in {"Fuseline's": shortfall, "PyTorch's": own_shortfall}.items():
        claim = f"{whose} tokens lie within {worst:.2g} of the best logit, by eager PyTorch with no cache"
        run.expect(worst <= _NEAR_TIE[arguments.precision], claim)
    (one, many), share = ours.rates, ours.rates[0] * size / bandwidth
    if name == "135m":
        run.expect(one >= _ONE_STREAM, f"one stream gets {one:,.0f} tokens/s, against {_ONE_STREAM:,}")
        least = _TIMES_AS_MANY * _ONE_STREAM
        run.expect(many >= least, f"{streams} streams get {many:,.0f}, against {least:,}")
        run.expect(many >= _TIMES_AS_MANY * one, f"that is {many / one:.1f} times as many, against {_TIMES_AS_MANY}")
    elif name == "1b":
        claim = f"one stream reads its weights at {share:.0%} of the bandwidth, against {_SHARE_OF_BANDWIDTH:.0%}"
        run.expect(share >= _SHARE_OF_BANDWIDTH, claim)


def _rate_together(answers: list[Completion]) -> float:
    """Tokens a second, from when every stream has had its first token until one has had its last."""
    start, end = max(one.times[0] for one in answers), min(one.times[-1] for one in answers)
    if end <= start:
        raise SystemExit("one stream had ended before another began; raise --tokens")
    arrivals = (arrival for one in answers for arrival in zip(one.times, one.pieces, strict=True))
    return sum(len(piece.split()) for at, piece in arrivals if start < at <= end) / (end - start)


_generators: list[Any] = []
"""In a peer's process: a `pytorch.Generator` for one stream, and one for many."""


def _prepare_peer(name: str, arguments: argparse.Namespace) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A step has few kernels, and a pool is slow to start.
    import torch

    from bench.generation import pytorch

    torch.set_grad_enabled(False)
    model = pytorch.Llama(llama.SIZES[name], arguments.precision, "cpu" if arguments.device == "cpu" else "cuda")
    prompts = _prompts(name, arguments)
    _generators.extend(pytorch.Generator(model, rows, arguments.tokens) for rows in (prompts[:1], prompts))


def _time_peer(rounds: int, ours: list[tuple[list[int], list[int]]]) -> _Theirs:
    from bench.generation import pytorch

    model, prompt = _generators[0].model, _generators[0].prompts[0]
    rates, own = zip(*[generator.generate(rounds) for generator in _generators], strict=True)
    shortfalls = max(model.shortfall(*answer) for answer in ours), max(model.shortfall(prompt, one) for one in own)
    return _Theirs(list(rates), pytorch.bandwidth(model.device), *shortfalls)
