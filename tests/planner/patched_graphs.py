"""Seeded networks of products and depthwise windows, at odd sizes, from which kernels of patches are made."""

import numpy as np

from tests.planner.image_graphs import begun, ended


def activation(g, x, channels, random):
    match random.choice(["clip", "clip", "uneven clip", "relu", "swish", "slopes", "sigmoid", "none"]):
        case "clip":
            return g.Clip(x, 0.0, 6.0)
        case "uneven clip":
            return g.Clip(x, -0.3, 1.1)
        case "relu":
            return g.Relu(x)
        case "swish":
            return g.Mul(x, g.Sigmoid(x))
        case "slopes":
            return g.PRelu(x, g.constant(random.uniform(0, 1, (channels, 1, 1)).astype(np.float32)))
        case "sigmoid":  # It is not 0 at 0, so padding and spare channels would show.
            return g.Sigmoid(x)
    return x


def draw(seed):
    """A model, and a function from a number of images to its inputs."""
    random, g, channels, size, inputs = begun(seed, (2, 24))
    x, earlier, outputs = "x", {}, []
    kinds = ["full", *random.choice(["pointwise depthwise pointwise", "depthwise pointwise", "pointwise"], 2)]
    for kind in " ".join(kinds[random.integers(2) :]).split():
        most = {"pointwise": 1, "full": 3, "depthwise": 7}[kind]
        kernel = np.minimum(random.choice([1, 2, 3, 3, 3, 3, 4, 5, 7], 2), np.minimum(size + 2, most))
        strides = random.choice([1, 1, 2], 2) if kind != "pointwise" else np.ones(2, int)
        dilations = np.where(2 * kernel <= size, random.choice([1, 1, 1, 2], 2), 1)
        # Padding may be wider than the window, so that some results read nothing.
        pads = np.tile(kernel // 2, 2) + (kind != "pointwise" and random.random() < 0.3) * random.integers(0, 4, 4)
        filters = channels if kind == "depthwise" else int(random.choice([8, 16, 21, 24, 24, 40, 72, 96, 144, 200]))
        window = {"strides": strides.tolist(), "pads": pads.tolist(), "dilations": dilations.tolist()}
        x = g.conv(x, channels, filters, *kernel.tolist(), group=channels if kind == "depthwise" else 1, **window)
        channels, size = filters, (size + pads[:2] + pads[2:] - dilations * (kernel - 1) - 1) // strides + 1
        if (same := earlier.get((channels, *size))) and random.random() < 0.5:
            x = g.Add(x, same)
        elif random.random() < 0.15:
            x = g.Add(x, g.weight(channels, *size))
        x = earlier[channels, *size] = activation(g, x, channels, random)
        if random.random() < 0.1:
            outputs.append(g.ReduceMax(x, [2]))
    x = ended(g, x, random.choice(["plain", "transposed", "joined", "mean"]), [0, 2, 3, 1])
    return g.model(x, *outputs), inputs
