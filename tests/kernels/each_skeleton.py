"""Run every GPU skeleton, in each of its forms, on a Hopper card. `scripts/sanitize` watches this.

python -m tests.kernels.each_skeleton [PART PARTS]
"""

import dataclasses
import re
import sys
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from gpu_runtime import open_device
from gpu_runtime.engine.chaining import chains_for
from gpu_runtime.engine.dispatch import Dispatcher
from planner.kernels import variants
from tests.kernels import decoding
from tests.kernels.compare import NVIDIA_TARGETS, check_compiled
from tests.kernels.nvidia_cases import ALL_CASES
from tests.planner.decoders import for_sequences
from tests.planner.graphs import compiled, run_kernels


class Run(NamedTuple):
    case: str
    precision: str
    label: str = ""
    """A pattern. Each kernel takes the first variant whose label has it, or else its default."""
    targets: str = ""


RUNS = [
    Run("product_of_odd_sizes", "fp16", "wgmma"),
    Run("stem_and_pool", "tf32", "wgmma"),
    Run("wide_and_deep_product", "fp16", "split"),
    Run("product_of_odd_sizes", "fp16", "^mma", "ampere"),
    Run("wide_and_deep_product", "tf32", "^mma", "ampere"),
    Run("stem_and_pool", "fp16", "^mma", "ampere"),
    Run("stem_and_pool", "fp16", "^mma", "turing"),
    Run("product_of_odd_sizes", "fp32"),
    Run("products_of_whole_lines", "fp16", r"^tma 192x\d+$", "two_units"),
    Run("products_of_whole_lines", "tf32", "^tma .* alternating", "two_units"),
    Run("wide_and_deep_product", "fp16", r"^cp.async 128x\d+$", "two_units"),
    Run("convolution_of_whole_lines", "fp16", r"^cp.async\+tma .* alternating", "two_units"),
    Run("narrow_products", "fp16", "^narrow", "two_units"),
    Run("norms_between_products", "fp16", "^tma 128x96$|x96.* split", "two_units"),
    Run("quantised_residual", "tf32", r"^wgmma .*\d\+$"),
    Run("quantised_residual", "tf32", "split"),
    Run("quantised_residual", "tf32", "^mma", "ampere"),
    Run("quantised_residual", "fp32", "^mma", "turing"),
    Run("quantised_residual", "tf32", "64 kept", "two_units"),
    Run("quantised_residual", "tf32", "tma 128x128 alternating", "two_units"),
    Run("quantised_residual", "tf32", "64x128 alternating by three", "two_units"),
    Run("causal_attention_of_197", "fp16", "keys$"),
    Run("causal_attention_of_197", "fp16", "keys, wgmma"),
    Run("causal_attention_of_197", "tf32", "keys$"),
    Run("long_attention", "fp16", "128 queries, 64 keys, pipelined", "two_units"),
    Run("long_causal_attention", "fp16", "3x64 keys, pipelined", "two_units"),
    Run("attention_of_one_query", "fp16", "stripes", "portable"),
    Run("heads_of_80", "fp16", "^few rows|tiles"),
    Run("narrow", "fp16", "^wgmma|keys in 1x"),
    Run("layer_norms", "fp16"),
    Run("four_bit_weights", "fp16", "^few rows"),
    Run("attention_of_wide_heads", "fp16", "queries$", "turing"),
    Run("encoder", "fp32"),
    Run("encoder", "fp16", "keys, wgmma"),
    Run("inverted_residual", "fp16"),
    Run("patches_of_three", "fp16", r"in \d parts$"),
    Run("patches_of_three", "fp16", "staying", "two_units"),
    Run("patches_of_three", "tf32", "by 48/96$", "ampere"),
    Run("patches_of_two", "fp16", "staying"),
    Run("narrow_pair", "fp16", "rows by"),
    Run("large_windows", "fp16", "", "two_units"),
    Run("squeeze_and_excite", "fp16"),
    Run("index_maps", "fp32"),
    Run("softmax_of_any_length", "fp16"),
    Run("reductions_along_each_axis", "fp32"),
    Run("scan_sort_and_scatter", "fp32"),
    Run("suppression", "fp32"),
    Run("cutoff", "fp32"),
    Run("recurrent_layer", "fp32"),
    Run("recurrent_layer", "fp16"),
    Run("gru_in_two_phases", "tf32", "", "two_units"),
    Run("lstm_too_wide_for_the_chip", "fp16"),
    Run("forest", "fp32"),
    Run("calibrated_svm", "fp32"),
    Run("encoder", "fp16", "", "chained"),
    Run("products_of_whole_lines", "fp16", "^tma 128x96", "chained"),
    Run("patches_of_two", "fp16", "", "chained"),
]


@contextmanager
def searching_for(label):
    """Lists a kernel's whole tuning space, but writes no more of it once a variant has the label."""
    write, found = variants.KernelLibrary._variant, {}

    def write_until_found(library, spec, *more):
        variant = found.get(spec) or write(library, spec, *more)
        if re.search(label, variant.label):
            found[spec] = variant
        return variant

    with (
        mock.patch.object(variants, "SHORT_LIST", 1000 if label else 1),
        mock.patch.object(variants.KernelLibrary, "_variant", write_until_found if label else write),
    ):
        yield


def prepare(run, target):
    """The plan, the choice of variants, and the names of the programs that they launch."""
    for name in run.targets.split():
        target = dataclasses.replace(target, **NVIDIA_TARGETS[name])
    with searching_for(run.label):
        if run.case in decoding.MODELS:
            built = for_sequences(decoding.MODELS[run.case](), target, precision=run.precision, **decoding.OPTIONS)
        else:
            case = ALL_CASES[run.case]()
            built = compiled(case.model, target, precision=run.precision, **case.options)

    def choose(kernel):
        found = (number for number, way in enumerate(kernel.variants) if re.search(run.label, way.label))
        return next(found, kernel.choices[0].variant)

    model = built.plan
    chosen = [kernel.variants[choose(kernel)] for kernel in run_kernels(model.general)]
    assert any(re.search(run.label, way.label) for way in chosen), f"{run} matches no variant"
    programs = [model.programs[way.program] for way in chosen]
    programs += [chain.program for chain in chains_for(model, [Dispatcher(model.general, choose)])]
    return built, choose, {program.entry.removeprefix("fuseline_") for program in programs}


def main(part=0, parts=1):
    device = open_device("cuda")
    for run in RUNS[part::parts]:
        built, choose, entries = prepare(run, device.target)
        if run.case in decoding.MODELS:
            decoding.check_steps(device, built, run.case, choose)
        else:
            check_compiled(device, built, ALL_CASES[run.case]().examples(), choose)
        print(*filter(None, run), "is right:", *sorted(entries), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
