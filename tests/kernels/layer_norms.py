"""Random stacks of products give onnxruntime's answers on a card, with their layer norms dissolved as with none fused.

python -m tests.kernels.layer_norms 0 200 [--device opencl] [--target ampere]
"""

import argparse

import numpy as np

from gpu_runtime import Session, open_device
from gpu_runtime.tensors.comparison import relative_error
from tests.kernels.compare import TOLERANCES, target_like
from tests.planner.graphs import compiled
from tests.planner.normed_graphs import draw


def check_seed(device, target, seed):
    """Returns how many norms were dissolved. Each seed takes other variants."""
    case = draw(seed)
    forms = [compiled(case.model, target, fused, precision="fp16", **case.options) for fused in (True, False)]
    with (
        Session(forms[0], device, variant=lambda kernel: seed % len(kernel.variants)) as fused,
        Session(forms[1], device) as apart,
    ):
        for inputs, expected in case.examples():
            fused.poison()
            outputs, unfused = fused.run(inputs), apart.run(inputs)
            for name, wanted in expected.items():
                assert relative_error(outputs[name], unfused[name]) < TOLERANCES["fp16"], name
                np.testing.assert_allclose(outputs[name], wanted, atol=2 * TOLERANCES["fp16"] * np.abs(wanted).max())
    return sum(tensor.name.endswith("#moments") for tensor in forms[0].plan.plans[0].tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", default="native")
    arguments = parser.parse_args()
    card = open_device(arguments.device)
    for seed in range(arguments.first, arguments.stop):
        print(f"seed {seed}: {check_seed(card, target_like(card, arguments.target), seed)} dissolved", flush=True)
