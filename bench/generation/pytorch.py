"""The seeded decoders in PyTorch: a static cache, and one compiled step that is replayed as a CUDA graph."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn import functional

from bench.generation import llama
from bench.gpu_contestants import recorded

_PROBE_BYTES = 1 << 30
"""Far more than any cache holds."""

_Tensors = tuple[torch.Tensor, ...]


class Llama:
    def __init__(self, sizes: llama.Sizes, precision: str, device: str) -> None:
        self.sizes, self.device = sizes, device
        self.w = w = {name: torch.from_numpy(values).to(device) for name, values in llama.weights(sizes, precision)}
        for name, shape in sizes.shapes.items():
            w[name] = w[name].T.contiguous() if len(shape) == 2 else w[name]
        self.layers = [
            {name: w.pop(f"{name}_{n}") for name in ("norm1", "qkv", "out", "norm2", "down")}
            | {"both": torch.cat([w.pop(f"gate_{n}"), w.pop(f"up_{n}")])}
            for n in range(sizes.layers)
        ]

    def start(self, ids: torch.Tensor, positions: torch.Tensor) -> tuple[_Tensors, _Tensors]:
        """The hidden state, and the angles. The state is two terms, so that their sum is fused with the next norm."""
        x = self.w["head"][ids]
        return (x, torch.zeros_like(x)), (self.w["cosines"][positions], self.w["sines"][positions])

    def layer(
        self, state: _Tensors, angles: _Tensors, w: dict[str, torch.Tensor], attend: Callable[..., torch.Tensor]
    ) -> _Tensors:
        """`attend` takes the queries, keys and values as [batch, heads, length, depth]."""
        sizes, x, (cosines, sines) = self.sizes, state[0] + state[1], angles

        def rotated(x: torch.Tensor) -> torch.Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)

        joined = functional.linear(_normed(x, w["norm1"]), w["qkv"]).unflatten(2, (-1, sizes.depth))
        query, key, value = joined.transpose(1, 2).split([sizes.heads, sizes.shared, sizes.shared], 1)
        x = x + functional.linear(attend(rotated(query), rotated(key), value).transpose(1, 2).flatten(2), w["out"])
        gate, up = functional.linear(_normed(x, w["norm2"]), w["both"]).chunk(2, -1)
        return x, functional.linear(functional.silu(gate) * up, w["down"])

    def logits(self, state: _Tensors, first: int) -> torch.Tensor:
        """From the position `first` on."""
        x = (state[0] + state[1])[:, first:]
        return functional.linear(_normed(x, self.w[f"norm1_{self.sizes.layers}"]), self.w["head"])

    def read(self, ids: list[list[int]], caches: list[list[torch.Tensor]] | None = None) -> _Tensors:
        """The hidden state of whole rows, whose keys and values go into `caches`."""

        def attend(n: int, query: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            for cache, part in zip(caches[n], new, strict=True) if caches else ():
                cache[:, :, : len(ids[0])] = part
            return functional.scaled_dot_product_attention(query, *new, is_causal=True, enable_gqa=True)

        state, angles = self.start(torch.tensor(ids, device=self.device), torch.arange(len(ids[0]), device=self.device))
        for n, w in enumerate(self.layers):
            state = self.layer(state, angles, w, partial(attend, n))
        return state

    def shortfall(self, prompt: list[int], answer: list[int]) -> float:
        """How far the answer's worst token lies below the best logit at its place."""
        logits = self.logits(self.read([prompt + answer[:-1]]), len(prompt) - 1)[0].float()
        chosen = logits.gather(1, torch.tensor(answer, device=self.device)[:, None])[:, 0]
        return float((logits.amax(1) - chosen).max())


def _normed(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, scale.shape, scale, llama.EPSILON)


class Generator:
    """Making one compiles its step, for these prompts and answers of `count` tokens. The layers share their code."""

    def __init__(self, model: Llama, prompts: list[list[int]], count: int) -> None:
        self.model, self.prompts, self._count = model, prompts, count
        sizes, length, head = model.sizes, len(prompts[0]), model.w["head"]
        shape = len(prompts), sizes.shared, length + count, sizes.depth
        self._caches = caches = [[head.new_zeros(shape) for _ in range(2)] for _ in range(sizes.layers)]
        self._ids = torch.zeros(len(prompts), 1, dtype=torch.int64, device=model.device)
        self._position = position = self._ids.new_zeros(1)
        places = torch.arange(length + count, device=model.device)
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)

        @compiled
        def start(ids: torch.Tensor) -> tuple[_Tensors, _Tensors, torch.Tensor]:
            mask = torch.where(places <= position, 0, -torch.inf).to(head.dtype)
            return *model.start(ids, position), mask[None, None, None]

        @compiled
        def layer(
            state: _Tensors, angles: _Tensors, mask: torch.Tensor, w: dict[str, torch.Tensor], own: list[torch.Tensor]
        ) -> _Tensors:
            def attend(query: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
                for cache, part in zip(own, new, strict=True):
                    cache[:, :, position] = part
                # The heads that share keys become rows of one attention, so that no cache is repeated.
                grouped = query.reshape(len(prompts), sizes.shared, -1, sizes.depth)
                return functional.scaled_dot_product_attention(grouped, *own, attn_mask=mask).reshape(query.shape)

            return model.layer(state, angles, w, attend)

        @compiled
        def choose(state: _Tensors, ids: torch.Tensor) -> None:
            ids.copy_(model.logits(state, 0).argmax(-1))
            position.add_(1)

        def step(ids: torch.Tensor) -> None:
            state, angles, mask = start(ids)
            for w, own in zip(model.layers, caches, strict=True):
                state = layer(state, angles, mask, w, own)
            choose(state, ids)

        self._step = recorded(step, [self._ids])

    def generate(self, rounds: int) -> tuple[float, list[int]]:
        """Tokens a second after the prompts, each fetched to the host as it is made, and the first row's answer."""
        model, prompts, ids, rates = self.model, self.prompts, self._ids, []
        for _ in range(rounds):
            ids.copy_(model.logits(model.read(prompts, self._caches), -1).argmax(-1))
            self._position.fill_(len(prompts[0]))
            made, start = [ids.tolist()], time.monotonic()
            for _ in range(self._count - 1):
                self._step()
                made.append(ids.tolist())
            rates.append(len(prompts) * (self._count - 1) / (time.monotonic() - start))
        return median(rates), [rows[0][0] for rows in made]


def bandwidth(device: str) -> float:
    """Bytes a second: the best that a sum or a copy reaches."""
    source = torch.ones(_PROBE_BYTES // 4, device=device)
    copy, best = torch.empty_like(source), 0.0
    for passes, move in [(1, source.sum), (2, lambda: copy.copy_(source))] * 3:
        start = time.monotonic()
        for _ in range(20 if source.is_cuda else 1):
            move()
        float(copy[0])  # It waits for the device.
        best = max(best, (20 if source.is_cuda else 1) * passes * _PROBE_BYTES / (time.monotonic() - start))
    return best
