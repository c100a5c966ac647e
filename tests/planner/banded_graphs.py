"""Seeded networks of products and windows in a row, at odd sizes, from which kernels of bands are made."""

import numpy as np

from tests.planner.image_graphs import begun, ended


def inverted_residual(g, x, channels, wide, stride=1):
    expanded = g.Clip(g.conv(x, channels, wide, 1, 1), 0.0, 6.0, name=f"expanded{len(g.nodes)}")
    filtered = g.Clip(g.conv(expanded, wide, wide, 3, 3, group=wide, strides=[stride] * 2), 0.0, 6.0)
    projected = g.conv(filtered, wide, channels, 1, 1)
    return g.Add(projected, x) if stride == 1 else projected


def bottleneck(g, x, channels, narrow, wide, stride=1, shortcut_first=False):
    """A ResNet's block. Exporters differ in which branch they list first."""

    def shortcut():
        return x if (channels, stride) == (wide, 1) else g.conv(x, channels, wide, 1, 1, strides=[stride] * 2)

    early = shortcut_first and shortcut()
    middle = g.Relu(g.conv(g.Relu(g.conv(x, channels, narrow, 1, 1)), narrow, narrow, 3, 3, strides=[stride] * 2))
    return g.Relu(g.Add(g.conv(middle, narrow, wide, 1, 1), early or shortcut()))


def draw(seed):
    """A model, and a function from a number of images to its inputs."""
    random, g, channels, size, inputs = begun(seed, (5, 30))
    x, earlier, outputs = "x", {}, []
    wide = random.random() < 0.5  # Enough channels for Winograd's algorithm.
    kinds = ["pointwise", "depthwise", "full", "max", "mean", "3x3", "bottleneck"]
    for _ in range(random.integers(2, 7)):
        kind = random.choice(kinds, p=np.array([2, 1, 1, 1, 0, 4, 3] if wide else [4, 4, 2, 1, 1, 0, 0]) / 12)
        if kind == "bottleneck":
            filters, stride = int(random.choice([32, 64, 70])), int(random.choice([1, 2]))
            x = bottleneck(g, x, channels, int(random.choice([8, 32])), filters, stride, random.random() < 0.5)
            channels, size = filters, (size - 1) // stride + 1
            continue
        kernel = np.ones(2, int) if kind == "pointwise" else np.minimum(random.choice([1, 2, 3, 3, 5], 2), size)
        strides = random.choice([1, 1, 1, 2, 3], 2)
        dilations = np.where(2 * kernel <= size, random.choice([1, 1, 2], 2), 1)
        if kind == "3x3":
            kernel, strides, dilations = np.minimum(3, size), np.ones(2, int), np.ones(2, int)
        # A convolution's padding may be wider than its window, so that whole lines read nothing.
        most = kernel if kind in ("max", "mean") else kernel + 2
        pads = random.integers(0, np.tile(most, 2)) if random.random() < 0.5 else np.tile(kernel // 2, 2)
        window = {"strides": strides.tolist(), "pads": pads.tolist()}
        if kind in ("max", "mean"):
            x = (g.MaxPool if kind == "max" else g.AveragePool)(x, kernel_shape=kernel.tolist(), **window)
            dilations = 1
        else:
            choices = [32, 48, 80] if wide else [5, 8, 16, 24, 33]
            filters = channels if kind == "depthwise" else int(random.choice(choices))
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
    x = ended(g, x, random.choice(["plain", "transposed", "joined", "mean", "padded"]), [0, 3, 2, 1])
    return g.model(*dict.fromkeys([*outputs, x])), inputs
