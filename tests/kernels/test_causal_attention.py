"""Attention stops at the last key that a causal mask leaves, but only where that gives the graph's own answer."""

import numpy as np
import pytest

from planner.ir import interpreter
from planner.ir.primitives import Constant
from planner.ir.tensor import constant
from tests.kernels.cases import Case, integers
from tests.kernels.compare import check
from tests.kernels.nvidia import HOPPER
from tests.planner.graphs import Graph, compiled

LOWEST = np.finfo(np.float32).min


def masked(penalty, also=None, diagonal=0):
    """`also` is the shape of a second mask, which the request brings."""
    g = Graph()
    query, key, value = g.input("q", 70, 16), g.input("k", 16, 70), g.input("v", 70, 16)
    seen = np.tri(70, 70, diagonal, bool)
    seen = g.And(seen, g.input("mask", *also, dtype=bool)) if also else seen
    scores = g.Add(g.Mul(g.MatMul(query, key), 0.25), g.Where(seen, 0.0, np.float32(penalty)))
    return Case(g.model(g.MatMul(g.Softmax(scores), value)), fill={"mask": integers(0, 2)})


@pytest.mark.parametrize(
    ("case", "skips"),
    [
        (masked(LOWEST), True),
        (masked(-np.inf, diagonal=5), True),
        (masked(-np.inf, (1, 70)), True),
        # In these, a row whose keys are all masked is the mean of all values, later ones too.
        (masked(LOWEST, (1, 70)), False),
        (masked(LOWEST, (70, 1)), False),
        (masked(LOWEST, diagonal=-1), False),
        (masked(-100), False),
    ],
)
def test_which_masks_end_the_keys_early(case, skips):
    programs = compiled(case.model, HOPPER, precision="fp16").plan.programs.values()
    assert {"last_row" in program.source for program in programs if "attention" in program.entry} == {skips}


def test_keys_beyond_the_diagonal_count_as_far_as_the_mask_says(cpu):
    case = masked(-np.inf, (1, 70), diagonal=5)
    check(cpu, cpu.target, case.model, case.examples())


@pytest.mark.parametrize(
    ("array", "is_formula"),
    [
        (np.tri(5, 7, 1, bool)[None, None], True),
        (np.triu(np.full((6, 4), -np.inf, np.float16), -1), True),
        (np.where(np.tri(4, 4, 0, bool), LOWEST, np.float32(1)), True),
        (np.tri(5, 5, 0, np.float32), False),
        (np.tri(5, 5, 0, bool) & ~np.tri(5, 5, -3, bool), False),
        (np.stack([np.tri(4, 4, 0, bool), np.tri(4, 4, 1, bool)]), False),
    ],
)
def test_a_triangular_mask_becomes_a_formula(array, is_formula):
    tensor = constant(array)
    assert isinstance(tensor.op, Constant) != is_formula
    np.testing.assert_array_equal(interpreter.run([tensor])[0], array)
