"""What the GPU benchmarks share. Each contestant is a process, which prepares beside the others and is timed alone."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from bench.models import Tensors
from gpu_runtime import Session
from gpu_runtime.local.bench import median_ms
from planner import ModelPlan
from planner.plan import Program

T = TypeVar("T")


def start(compete: Callable[[T, Connection], None], entry: T) -> tuple[BaseProcess, Connection]:
    """A contestant's process, and the judge's end of its connection."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=compete, args=(entry, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def programs_of(model: ModelPlan, tune: bool) -> list[Program]:
    """Those that a session would compile, but for chains."""
    keys = (
        kernel.variants[variant].program
        for plan in model.plans
        for kernel in plan.kernels
        for variant in (range(len(kernel.variants)) if tune else [choice.variant for choice in kernel.choices])
    )
    return [model.programs[key] for key in dict.fromkeys(keys)]


def timed(session: Session, inputs: Tensors) -> tuple[float, Tensors]:
    """Milliseconds for a run on inputs that are on the device, and the outputs afterwards."""
    session.poison()
    session.run(inputs)
    return median_ms(session.replay), session.run(inputs)
