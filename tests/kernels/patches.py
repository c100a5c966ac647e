"""On an NVIDIA card, random networks give the same answers in kernels of patches as in a kernel for each group, and
onnxruntime's. Each is fused wherever it can be, and runs in a few tilings that are drawn at random.

python -m tests.kernels.patches 0 100
"""

import argparse
import dataclasses
from contextlib import contextmanager
from unittest import mock

import numpy as np

from gpu_runtime import Session, open_device
from planner.fusion.group import Refused
from planner.kernels import variants
from planner.kernels.patches import joining, tensor
from planner.kernels.patches.choices import Verdict
from planner.kernels.patches.tilings import Sizes, tilings
from tests.kernels.compare import TOLERANCES, assert_close, reference, target_like
from tests.planner.graphs import compiled, run_kernels
from tests.planner.image_graphs import MOST_IMAGES
from tests.planner.patched_graphs import draw

TILINGS = 3


@contextmanager
def joined_whatever_it_costs(sign=1, alone=True):
    """Or never, with a negative sign. Longer runs come first."""

    def judged(spec, target):
        if not tilings(Sizes.of(spec), target):
            raise Refused("nothing fits")
        return Verdict(sign * len(spec.stages) ** 2, alone)

    with mock.patch.object(joining, "judged", judged):
        yield


def plans_of(seed, target):
    """With kernels of patches, and without. Every fourth seed's first plan has both forms."""
    random, (model, inputs) = np.random.default_rng(seed), draw(seed)
    options = {"precision": str(random.choice(["fp16", "fp16", "tf32"]))}
    options |= {"max": {"x.0": MOST_IMAGES}} if len(inputs(0)["x"]) == 0 else {}
    target = dataclasses.replace(target, compute_units=int(random.choice([1, 2, 132])))

    def drawn(sizes, target):
        every = tilings(sizes, target)
        return [every[i] for i in random.permutation(len(every))[:TILINGS]]

    def listed(spec):
        return 4 * TILINGS if spec.stages else 1

    with mock.patch.object(variants, "_list_length", listed), mock.patch.object(tensor, "tilings", drawn):
        with joined_whatever_it_costs(alone=seed % 4 < 3):
            joined = compiled(model, target, **options)
        with joined_whatever_it_costs(-1):
            return joined, compiled(model, target, **options)


def check_seed(device, seed, target="native"):
    """Returns the labels of the tilings that ran."""
    (model, inputs), (joined, apart) = draw(seed), plans_of(seed, target_like(device, target))
    assert not any(kernel.stages for kernel in run_kernels(apart.plan.general))
    # In tf32 too, every stage now rounds to eleven bits.
    examples, tolerance = [inputs(images) for images in (MOST_IMAGES, 1, 0)], TOLERANCES["fp16"]
    with Session(apart, device) as session:
        expected = [session.run(given) for given in examples]
    for number in range(
        max(len(kernel.variants) if kernel.stages else 1 for kernel in run_kernels(joined.plan.general))
    ):
        with Session(joined, device, variant=lambda k, n=number: n % len(k.variants) * bool(k.stages)) as session:
            for given, wanted in zip(examples, expected, strict=True):
                session.poison()
                assert_close(outputs := session.run(given), wanted, tolerance)
                if len(given["x"]):
                    assert_close(outputs, reference(model)(given), tolerance)
    return [way.label for kernel in run_kernels(joined.plan.general) if kernel.stages for way in kernel.variants]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", default="native", choices=["native", "ampere", "chained", "unchained"])
    arguments = parser.parse_args()
    card = open_device(arguments.device)
    for seed in range(arguments.first, arguments.stop):
        print(f"seed {seed}:", "; ".join(check_seed(card, seed, arguments.target)), flush=True)
