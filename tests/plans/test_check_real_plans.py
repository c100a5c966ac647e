"""The checker objects when a plan from the planner is corrupted, wherever in the plan that is done."""

from dataclasses import replace
from itertools import permutations

import pytest

from planner.errors import UnsafePlan
from planner.plan import Argument
from planner.plan.check import check_plan
from tests.plans.corrupting import of, swap


def with_argument(plan, tensors, writes):
    for kernel in (kernel for kernel in plan.kernels if kernel.stage == "run"):
        for tensor in tensors:
            others = [argument for argument in kernel.arguments if argument.tensor != tensor]
            yield swap(plan, "kernels", kernel, arguments=(*others, Argument(tensor, writes)))


def overlapping(plan):
    for a, b in permutations(of(plan, "aux"), 2):
        if a.first <= b.last and b.first <= a.last and a.offset != b.offset:
            yield swap(plan, "tensors", a, offset=b.offset)


def without_a_writer(plan):
    for kernel in plan.kernels:
        yield swap(plan, "kernels", kernel, arguments=tuple(a for a in kernel.arguments if not a.writes))
    for upload in plan.uploads:
        yield replace(plan, uploads=tuple(other for other in plan.uploads if other is not upload))


CORRUPTIONS = {
    "overlap": overlapping,
    "before all of it is written": without_a_writer,
    "holds an input": lambda plan: with_argument(plan, [plan.inputs[0].tensor], writes=True),
    "leaves its kernel": lambda plan: with_argument(plan, [t.name for t in of(plan, "no_alloc")], writes=False),
    "in prepare memory": lambda plan: with_argument(plan, [t.name for t in of(plan, "prepare")], writes=False),
}


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_every_corruption_is_caught(model, fault):
    for plan in model.plans:
        check_plan(plan, model.target)
        corrupted = list(CORRUPTIONS[fault](plan))
        assert len(corrupted) >= 2
        for bad in corrupted:
            with pytest.raises(UnsafePlan, match="overlap|another address" if fault == "overlap" else fault):
                check_plan(bad, model.target)
