"""Check the generate task's plans for GPUs, without one.

python -m tests.kernels.generation_plans compile MODEL...   every program for an H100, with NVRTC
python -m tests.kernels.generation_plans run                the portable kernels of a tiny Llama, on any OpenCL device

A MODEL is an exported folder, or one of the seeded sizes in `bench/generation/llama.py`.
"""

import argparse
import dataclasses
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from bench.generation import llama
from gpu_runtime import Session, open_device
from planner import Options
from service.model_files.files import companions
from service.model_files.hub_layout import read_companions
from service.supervisor.planning_child.tasks.planning import plan_with_task
from service.task import Sampling
from tests.kernels.compare import TARGETS, target_like
from tests.kernels.nvidia import HOPPER, choosers
from tests.planner.graphs import run_kernels

TINY = llama.SIZES["tiny"]._replace(layers=1)
SAMPLINGS = Sampling(0), Sampling(2, top_k=3), Sampling(0.1, top_p=0.5)
LIKELIEST = 1, 3, 3
"""How many tokens each of those can choose from, at most."""
STEPS = ({0: 5}, {0: 1, 1: 19, 2: 1}, {2: 1, 0: 1, 1: 1})
"""Each slot's new tokens."""


def planned(folder, target, **options):
    """The task's plan. Its graph is written into the folder."""
    files = companions(read_companions(folder))
    built = plan_with_task(folder / "model.onnx", files, Options(task="generate", **options), target)[1].compiled
    assert built.plan.state.caches, built.plan.notes
    return built


def compile_for_hopper(model, folder, precision):
    from gpu_runtime.drivers.nvrtc import compile_cuda

    if model in llama.SIZES:
        llama.write(folder, llama.SIZES[model], "fp16" if precision == "fp16" else "fp32")
    else:
        shutil.copytree(model, folder)
    plan = planned(folder, dataclasses.replace(HOPPER, max_buffer_bytes=64 << 30), precision=precision).plan
    names = {variant.program for kernel in plan.general.kernels for variant in kernel.variants}
    logs = [compile_cuda(plan.programs[name].source, "sm_90a").log for name in names]
    spilling = sum(bool(re.search(r"\b[1-9]\d* bytes spill stores", log)) for log in logs)
    print(
        f"{model}: {len(run_kernels(plan.general))} kernels in a step; {len(logs)} programs compile, {spilling} spill"
    )


def check_tokens(device, target, folder, precision, every_variant=False):
    """On poisoned memory, each row's token is one that its settings allow by onnxruntime's logits."""
    reference = onnxruntime.InferenceSession(llama.write(folder / "exact", TINY, "fp32") / "model.onnx")
    empty = {port.name: np.zeros((1, TINY.shared, 0, TINY.depth), np.float32) for port in reference.get_inputs()[2:]}
    bounds = {"past_sequence_length": 32, "sequence_length": 24}
    built = planned(llama.write(folder / "own", TINY, precision), target, precision=precision, max=bounds, sequences=3)
    for pick in choosers(built.plan) if every_variant else [None]:
        given, random = {slot: [] for slot in range(3)}, np.random.default_rng(0)
        with Session(built, device, variant=pick) as session:
            session.poison_state()
            for step in STEPS:
                pasts, rows = [len(given[slot]) for slot in step], [SAMPLINGS[slot].inputs() for slot in step]
                new = {slot: random.integers(0, TINY.words, count).tolist() for slot, count in step.items()}
                inputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
                inputs["input_ids"] = np.concatenate(list(new.values()))
                session.poison()
                tokens = session.run(inputs, list(step.values()), seed=0, slots=list(step), pasts=pasts)["token"]
                for slot, token in zip(step, tokens, strict=True):
                    given[slot] += new[slot]
                    ids = np.array([given[slot]])
                    logits = reference.run(["logits"], {"input_ids": ids, "attention_mask": ids * 0 + 1} | empty)[0][
                        0, -1
                    ]
                    assert logits[token] >= np.sort(logits)[-LIKELIEST[slot]] - 0.02, (step, slot, token)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("compile", "run"))
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--precision", choices=("fp16", "tf32", "fp32"), default="fp16")
    parser.add_argument("--target", choices=TARGETS, default="gpu", help="to run")
    arguments = parser.parse_args()
    for model in arguments.models if arguments.action == "compile" else [None]:
        with tempfile.TemporaryDirectory() as scratch:
            if model:
                compile_for_hopper(model, Path(scratch, "model"), arguments.precision)
            else:
                device = open_device()
                target = target_like(device, arguments.target)
                check_tokens(device, target, Path(scratch), arguments.precision, every_variant=True)
                print(f"every variant gives the right tokens on {device.name}")


if __name__ == "__main__":
    main()
