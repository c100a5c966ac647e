"""A seeded Llama for one stream and for many, beside compiled PyTorch. The two sides have the device in turn."""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np

from bench.generation import llama
from bench.generation.streams import SPAWN, Completion, complete, connect, serving, together
from bench.load.run import Run

_NEAR_TIE = {"fp16": 0.05, "fp32": 1e-4}
"""Between logits, whose variance is near 1."""
_ONE_STREAM, _TIMES_AS_MANY, _SHARE_OF_BANDWIDTH = 2000, 25, 0.65
"""The targets for an H100 or H200: the first two at the 135M sizes, and the last at the 1B sizes."""


class _Peer(NamedTuple):
    rates: list[float]
    """For one stream, and for many."""
    bandwidth: float
    shortfall: float
    """Of Fuseline's worst token, below the best logit."""
    own_shortfall: float


def compete(run: Run, name: str) -> None:
    arguments, sizes = run.arguments, llama.SIZES[name]
    count, streams = arguments.tokens, arguments.streams
    prompts = np.random.default_rng(0).integers(0, sizes.words, (streams, arguments.prompt)).tolist()
    texts = [" ".join(map(str, prompt)) for prompt in prompts]
    folder = llama.write(run.folder / name, sizes, arguments.precision)
    options = f"--precision={arguments.precision}", f"--sequences={streams}"
    with serving(run, folder, *options) as url, connect(url) as client:
        run.announce("Fuseline")
        _, *alone = [complete(client, count, texts[0]) for _ in range(1 + arguments.rounds)]
        crowds = [together(url, count, texts) for _ in range(arguments.rounds)]
    shutil.rmtree(folder)
    ours = [median(_rate_together([one]) for one in alone), median(map(_rate_together, crowds))]
    answers = [(prompts[0], alone[0]), *zip(prompts, crowds[0], strict=True)]
    tokens = [(prompt, list(map(int, answer.text.split()))) for prompt, answer in answers]
    run.announce("PyTorch")
    with ProcessPoolExecutor(1, SPAWN) as process:
        peer = process.submit(_peer, sizes, arguments, prompts, tokens).result()

    size = sizes.parameters * np.dtype(llama.TYPES[arguments.precision]).itemsize
    print(
        f"\nA step reads {size / 1e6:,.1f} MB of weights. The memory's bandwidth is {peer.bandwidth / 1e9:,.0f} GB/s."
    )
    print(f"\n| {name} | Tokens/s: 1 stream | Share of bandwidth | {streams} streams |\n|---|---:|---:|---:|")
    for title, (one, many) in {"PyTorch, in process": peer.rates, "Fuseline, at the client": ours}.items():
        print(f"| {title} | {one:,.0f} | {one * size / peer.bandwidth:.0%} | {many:,.0f} |")
    print()
    for whose, shortfall in {"Fuseline's": peer.shortfall, "PyTorch's": peer.own_shortfall}.items():
        claim = f"{whose} tokens lie within {shortfall:.2g} of the best logit, by eager PyTorch with no cache"
        run.expect(shortfall <= _NEAR_TIE[arguments.precision], claim)
    (one, many), share = ours, ours[0] * size / peer.bandwidth
    if name == "135m":
        run.expect(one >= _ONE_STREAM, f"one stream gets {one:,.0f} tokens/s, against {_ONE_STREAM:,}")
        run.expect(many >= _TIMES_AS_MANY * one, f"{streams} get {many / one:.1f} times that, against {_TIMES_AS_MANY}")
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


def _peer(
    sizes: llama.Sizes,
    arguments: argparse.Namespace,
    prompts: list[list[int]],
    answers: list[tuple[list[int], list[int]]],
) -> _Peer:
    import torch

    from bench.generation import pytorch

    torch.set_grad_enabled(False)
    device = "cpu" if arguments.device == "cpu" else "cuda"
    model = pytorch.Llama(sizes, arguments.precision, device)
    rates, own = [], 0.0
    for rows in (prompts[:1], prompts):
        rate, first = model.generate(rows, arguments.tokens, arguments.rounds)
        rates.append(rate)
        own = max(own, model.shortfall(prompts[0], first))
    return _Peer(rates, pytorch.bandwidth(device), max(model.shortfall(*answer) for answer in answers), own)
