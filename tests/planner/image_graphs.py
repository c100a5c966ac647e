"""How the seeded networks over images begin and end."""

import numpy as np

from tests.planner.graphs import Graph

MOST_IMAGES = 3


def begun(seed, sides):
    """A generator, a graph with the input `x`, its channels and size, and a function from a count to such images."""
    random, g = np.random.default_rng(seed), Graph(seed=seed)
    batch = str(random.choice(["batch", "batch", "1", "2"]))
    channels, size = int(random.choice([3, 8, 16])), random.integers(*sides, 2)
    shape = channels, *map(int, size)
    g.input("x", batch if batch == "batch" else int(batch), *shape)

    def inputs(images):
        return {"x": random.standard_normal((images if batch == "batch" else int(batch), *shape), np.float32)}

    return random, g, channels, size, inputs


def ended(g, x, ending, order):
    """Each ending stores the last result in another way."""
    match ending:
        case "transposed":
            return g.Transpose(x, perm=order)
        case "joined":
            return g.Concat(x, g.Neg(x), axis=1)
        case "mean":
            return g.ReduceMean(x, [3])
        case "padded":
            return g.ReduceMax(g.Tanh(g.Pad(x, [0, 0, 2, 1, 0, 0, 1, 0], mode="edge")), [1])
    return x
