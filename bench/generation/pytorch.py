"""The seeded decoders in PyTorch: a static cache, and one compiled step that is replayed as a CUDA graph."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch.nn import functional

from bench.generation import llama
from bench.gpu_contestants import recorded

_PROBE_BYTES = 1 << 30
"""Far more than any cache holds."""


class Llama:
    def __init__(self, sizes: llama.Sizes, precision: str, device: str) -> None:
        self.sizes, self.device = sizes, device
        self.w = {name: torch.from_numpy(values).to(device) for name, values in llama.weights(sizes, precision)}
        for name, shape in sizes.shapes.items():
            self.w[name] = self.w[name].T.contiguous() if len(shape) == 2 else self.w[name]
        for n in range(sizes.layers):
            self.w[f"both_{n}"] = torch.cat([self.w.pop(f"gate_{n}"), self.w.pop(f"up_{n}")])

    def hidden(self, ids: torch.Tensor, positions: torch.Tensor, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        """`attend` takes a layer's number, and its queries, keys and values as [batch, heads, length, depth]."""
        sizes, w = self.sizes, self.w
        x, cosines, sines = w["head"][ids], w["cosines"][positions], w["sines"][positions]

        def normed(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.rms_norm(x, [sizes.width], w[name], llama.EPSILON)

        def rotated(x: torch.Tensor) -> torch.Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)

        for n in range(sizes.layers):
            joined = functional.linear(normed(x, f"norm1_{n}"), w[f"qkv_{n}"]).unflatten(2, (-1, sizes.depth))
            query, key, value = joined.transpose(1, 2).split([sizes.heads, sizes.shared, sizes.shared], 1)
            heads = attend(n, rotated(query), rotated(key), value)
            x = x + functional.linear(heads.transpose(1, 2).flatten(2), w[f"out_{n}"])
            gate, up = functional.linear(normed(x, f"norm2_{n}"), w[f"both_{n}"]).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, w[f"down_{n}"])
        return normed(x, f"norm1_{sizes.layers}")

    def read(self, ids: list[list[int]], caches: list[list[torch.Tensor]] | None = None) -> torch.Tensor:
        """The hidden states of whole rows, whose keys and values go into `caches`."""

        def attend(n: int, query: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            for cache, part in zip(caches[n], new, strict=True) if caches else ():
                cache[:, :, : len(ids[0])] = part
            return functional.scaled_dot_product_attention(query, *new, is_causal=True, enable_gqa=True)

        return self.hidden(torch.tensor(ids, device=self.device), torch.arange(len(ids[0]), device=self.device), attend)

    def shortfall(self, prompt: list[int], answer: list[int]) -> float:
        """How far the answer's worst token lies below the best logit at its place."""
        logits = functional.linear(self.read([prompt + answer[:-1]])[0, len(prompt) - 1 :], self.w["head"]).float()
        chosen = logits.gather(1, torch.tensor(answer, device=self.device)[:, None])[:, 0]
        return float((logits.amax(1) - chosen).max())

    def generate(self, prompts: list[list[int]], count: int, rounds: int) -> tuple[float, list[int]]:
        """Tokens a second after the prompts, each fetched to the host as it is made, and the first row's answer."""
        sizes, length = self.sizes, len(prompts[0])
        shape = len(prompts), sizes.shared, length + count, sizes.depth
        caches = [[self.w["head"].new_zeros(shape) for _ in range(2)] for _ in range(sizes.layers)]
        ids = torch.zeros(len(prompts), 1, dtype=torch.int64, device=self.device)
        position, places = ids.new_zeros(1), torch.arange(length + count, device=self.device)

        def attend(n: int, query: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            for cache, part in zip(caches[n], new, strict=True):
                cache[:, :, position] = part
            # The heads that share keys become rows of one attention, so that no cache is repeated.
            grouped = query.reshape(len(prompts), sizes.shared, -1, sizes.depth)
            seen = (places <= position)[None, None, None]
            return functional.scaled_dot_product_attention(grouped, *caches[n], attn_mask=seen).reshape(query.shape)

        def step(ids: torch.Tensor, position: torch.Tensor) -> None:
            ids.copy_(functional.linear(self.hidden(ids, position, attend), self.w["head"]).argmax(-1))
            position += 1

        run, rates = recorded(torch.compile(step, dynamic=False, fullgraph=True), [ids, position]), []
        for _ in range(rounds):
            ids.copy_(functional.linear(self.read(prompts, caches)[:, -1:], self.w["head"]).argmax(-1))
            position.fill_(length)
            made, start = [ids.tolist()], time.monotonic()
            for _ in range(count - 1):
                run()
                made.append(ids.tolist())
            rates.append(len(prompts) * (count - 1) / (time.monotonic() - start))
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
