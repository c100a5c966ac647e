"""A decoder of one layer that draws its own next token, as the generate task's graphs do."""

import numpy as np

import planner
from planner import Options
from tests.planner.graphs import Graph, saved

VOCABULARY, WIDTH, HEADS = 50, 32, 2
POSITIONS = 400


def decoder():
    """`heat` scales the noise, so 0 is greedy. `marker` can bring a simulated fault."""
    g = Graph()
    ids, depth = g.input("input_ids", "batch", "length", dtype=np.int64), WIDTH // HEADS
    pasts = [g.input(f"past_key_values.0.{kind}", "batch", HEADS, "past", depth) for kind in ("key", "value")]
    heat, marker = g.input("heat", "batch"), g.input("marker", "batch", dtype=np.int64)
    past, length = g.Gather(g.Shape(pasts[0]), 2), g.Gather(g.Shape(ids), 1)
    own, every = (g.Range(first, g.Add(past, length), 1) for first in (past, 0))
    x = g.Add(g.Gather(g.weight(VOCABULARY, WIDTH), ids), g.Gather(g.weight(2 * POSITIONS, WIDTH), own))
    query, key, value = (
        g.Transpose(g.Reshape(g.linear(x, WIDTH, WIDTH), [0, 0, HEADS, depth]), perm=[0, 2, 1, 3]) for _ in range(3)
    )
    keys = g.Concat(pasts[0], key, axis=2, name="present.0.key")
    values = g.Concat(pasts[1], value, axis=2, name="present.0.value")
    scores = g.Mul(g.MatMul(query, g.Transpose(keys, perm=[0, 1, 3, 2])), depth**-0.5)
    masked = g.Where(g.LessOrEqual(every, g.Unsqueeze(own, [1])), scores, -np.inf)
    mixed = g.Reshape(g.Transpose(g.MatMul(g.Softmax(masked), values), perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    logits = g.linear(g.Gather(g.Add(x, g.Mul(mixed, 4.0)), -1, axis=1), WIDTH, VOCABULARY)
    noise = g.Neg(g.Log(g.Neg(g.Log(g.RandomUniformLike(logits)))))
    token = g.ArgMax(g.Add(logits, g.Mul(noise, g.Unsqueeze(heat, [1]))), axis=1, keepdims=0, name="token")
    return g.model(token, keys, values, g.Neg(marker, name="echo"))


def compiled_decoder(target, in_place, slots):
    options = Options(precision="fp32", sequences=slots, max={"past": POSITIONS, "length": 100})
    with saved(decoder()) as path:
        return planner.compile_together([(path, options)], target, sequences_only={path} if in_place else ())[0]


def settings(heat=0.0, marker=b"\0" * 8):
    return {"heat": np.float32([heat]), "marker": np.frombuffer(marker, np.int64)}


def greedy(run, prompt, count):
    """The tokens that `run` gives when the caller carries the cache."""
    cache = {kind: np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32) for kind in ("key", "value")}
    tokens = []
    while len(tokens) < count:
        pasts = {f"past_key_values.0.{kind}": past for kind, past in cache.items()}
        outputs = run({"input_ids": np.int64([tokens[-1:] or prompt]), **pasts, **settings()})
        cache = {kind: outputs[f"present.0.{kind}"] for kind in cache}
        tokens.append(outputs["token"].item())
    return tokens
