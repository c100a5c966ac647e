"""Random networks give the same bits in bands and slices as in a kernel for each group, and onnxruntime's answers.

python -m tests.kernels.bands 0 200
"""

import argparse
import dataclasses
from unittest import mock

import numpy as np

from gpu_runtime import Session, open_device
from planner.fusion import bands
from planner.kernels.bands import joining
from planner.memory import peak, slices
from tests.kernels.compare import assert_close, reference, target_like
from tests.planner.banded_graphs import draw
from tests.planner.graphs import compiled, run_kernels
from tests.planner.image_graphs import MOST_IMAGES


def check_seed(device, seed):
    """Returns the forms of kernel that ran. Small caches make many passes, and many cores make many bands."""
    random, (model, inputs) = np.random.default_rng(seed), draw(seed)
    target = target_like(device, random.choice(["sse", "avx2", "avx512"]))
    target = dataclasses.replace(target, compute_units=int(random.choice([1, 2, 3, 16])))
    options = {"max": {"x.0": MOST_IMAGES}} if len(inputs(0)["x"]) == 0 else {}
    with (
        mock.patch.multiple(bands, _CACHE_BYTES=int(random.choice([8, 16, 32, 64, 256])) * 1024, _SMALL_SHARE=0),
        mock.patch.multiple(slices, _LEAST_OPERATIONS=0, _FEWEST_ROWS=1),
        mock.patch.object(peak, "_WORTHWHILE", 1),
    ):
        joined = compiled(model, target, **options)
    with mock.patch.object(joining, "MOST_STAGES", 1), mock.patch.object(slices, "_MOST_SLICES", 1):
        apart = compiled(model, target, **options)
    assert not _forms(apart.plan)
    with Session(joined, device) as first, Session(apart, device) as second:
        for images in (MOST_IMAGES, 2, 1, 0):
            given = inputs(images)
            first.poison()
            outputs = first.run(given)
            np.testing.assert_equal(outputs, second.run(given))
            if len(given["x"]):
                assert_close(outputs, reference(model)(given), 1e-4)
    return _forms(joined.plan)


def _forms(model):
    forms = set()
    for kernel in run_kernels(model.plans[0]):
        if kernel.skeleton == "bands":
            forms.add(
                "Winograd in bands" if "Winograd" in model.programs[kernel.variants[0].program].source else "bands"
            )
        if any(argument.part for argument in kernel.arguments):
            forms.add("slices")
    return forms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    arguments, cpu = parser.parse_args(), open_device("cpu")
    for seed in range(arguments.first, arguments.stop):
        print(f"seed {seed}: {', '.join(sorted(check_seed(cpu, seed))) or 'nothing joined'}", flush=True)
