"""Descriptions of NVIDIA's cards, and a way to run the cases on a real one."""

import dataclasses
import functools
from contextlib import suppress

import pytest

from gpu_runtime import NoDevice, open_device
from gpu_runtime.engine.chaining import chains_for
from gpu_runtime.engine.dispatch import Dispatcher
from planner import Target
from tests.kernels.compare import check_compiled, target_like
from tests.kernels.nvidia_cases import ALL_CASES
from tests.planner.graphs import compiled, run_kernels

HOPPER = Target("gpu", "cuda", 132, max_group_size=1024, local_bytes=227 * 1024, capability=90, tensor_maps=True)
AMPERE = dataclasses.replace(HOPPER, local_bytes=163 * 1024, capability=80)
TURING = dataclasses.replace(HOPPER, compute_units=40, local_bytes=64 * 1024, capability=75)


@functools.cache
def _device(driver):
    with suppress(NoDevice):
        return open_device(driver)


def open_card(driver, target="native"):
    """A device, and the target to plan for."""
    if (device := _device(driver)) is None or not device.target.tensor_cores:
        pytest.skip("needs an NVIDIA card with tensor cores")
    return device, target_like(device, target)


def choosers(model):
    """Between them they pick every variant of every kernel."""
    count = max((len(kernel.variants) for kernel in run_kernels(model.general)), default=1)
    return [lambda kernel, v=variant: v % len(kernel.variants) for variant in range(count)]


def every_program(model):
    chains = [chain for choose in choosers(model) for chain in chains_for(model, [Dispatcher(model.general, choose)])]
    return [*(chain.program for chain in chains), *model.programs.values()]


def check_every_variant(card, name, precision):
    (device, target), case = card, ALL_CASES[name]()
    built, examples = compiled(case.model, target, precision=precision, **case.options), case.examples()
    device.programs.build(
        every_program(built.plan)
    )  # Side by side, and so that a chain that is refused fails the test.
    for choose in choosers(built.plan):
        check_compiled(device, built, examples, choose)
