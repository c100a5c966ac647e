"""The models that the soak serves."""

from bench import tiny_models

SWAPPED = [tiny_models.linear(seed, 256, 256) for seed in range(2)]
"""Version n of `swapped` is the one at n % 2."""
STEADY = {
    "embedding": (tiny_models.embedding(), "max=batch:8,length:64"),
    "centred": (tiny_models.centred(), "max=batch:20"),
    "wide": (tiny_models.linear(2, 256, 256), "max=batch:8"),
}
PACKED, LARGE = tiny_models.attending(), tiny_models.negated(1 << 15)
REPEATED = tiny_models.linear(3, 1 << 15, 4)
REMEMBERING = [tiny_models.remembering(seed) for seed in range(2)]
"""The versions of `remembering`, which alternate as those of `swapped` do. So do the decoder's seeds."""
IDLE_SECONDS = 3
