"""Seeded networks of products and windows in a row, at odd sizes, from which kernels of bands are made."""

import numpy as np

from tests.planner.graphs import Graph

MOST_IMAGES = 3


def inverted_residual(g, x, channels, wide, stride=1):
    expanded = g.Clip(g.conv(x, channels, wide, 1, 1), 0.0, 6.0, name=f"expanded{len(g.nodes)}")
    filtered = g.Clip(g.conv(expanded, wide, wide, 3, 3, group=wide, strides=[stride] * 2), 0.0, 6.0)
    projected = g.conv(filtered, wide, channels, 1, 1)
    return g.Add(projected, x) if stride == 1 else projected


def draw(seed):
    """A model, and a function from a number of images to its inputs."""
    random, g = np.random.default_rng(seed), Graph(seed=seed)
    batch = str(random.choice(["batch", "batch", "1", "2"]))
    channels, size = int(random.choice([3, 8, 16])), random.integers(5, 30, 2)
    shape = channels, *map(int, size)
    x = g.input("x", batch if batch == "batch" else int(batch), *shape)
    earlier, outputs = {}, []
    for _ in range(random.integers(2, 7)):
        kind = random.choice(["pointwise", "pointwise", "depthwise", "depthwise", "full", "max", "mean"])
        kernel = np.ones(2, int) if kind == "pointwise" else np.minimum(random.choice([1, 2, 3, 3, 5], 2), size)
        strides = random.choice([1, 1, 1, 2, 3], 2)
        dilations = np.where(2 * kernel <= size, random.choice([1, 1, 2], 2), 1)
        # A convolution's padding may be wider than its window, so that whole lines read nothing.
        most = kernel if kind in ("max", "mean") else kernel + 2
        pads = random.integers(0, np.tile(most, 2)) if random.random() < 0.5 else np.tile(kernel // 2, 2)
        window = {"strides": strides.tolist(), "pads": pads.tolist()}
        if kind in ("max", "mean"):
            x = (g.MaxPool if kind == "max" else g.AveragePool)(x, kernel_shape=kernel.tolist(), **window)
            dilations = 1
        else:
            filters = channels if kind == "depthwise" else int(random.choice([5, 8, 16, 24, 33]))
            group = channels if kind == "depthwise" else 1
            x = g.conv(x, channels, filters, *kernel.tolist(), group=group, dilations=dilations.tolist(), **window)
            channels = filters
        size = (size + pads[:2] + pads[2:] - dilations * (kernel - 1) - 1) // strides + 1
        x = getattr(g, random.choice(["Relu", "Tanh", "Identity", "HardSwish"]))(x)
        if (same := earlier.get((channels, *size))) and random.random() < 0.7:
            x = g.Add(x, same)
        earlier[channels, *size] = x
        if random.random() < 0.1:
            outputs.append(x)
    ending = random.choice(["plain", "transposed", "joined", "mean"])
    if ending == "transposed":
        x = g.Transpose(x, perm=[0, 3, 2, 1])
    elif ending == "joined":
        x = g.Concat(x, g.Neg(x), axis=1)
    elif ending == "mean":
        x = g.ReduceMean(x, [3])

    def inputs(images):
        return {"x": random.standard_normal((images if batch == "batch" else int(batch), *shape), np.float32)}

    return g.model(*dict.fromkeys([*outputs, x])), inputs
