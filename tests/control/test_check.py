"""The checker objects when a plan with branches or loops is corrupted."""

from dataclasses import replace

import pytest

import planner
from planner import Options, Target
from planner.errors import UnsafePlan
from planner.plan.check import check_plan
from planner.plan.steps import Branch, Let, Repeat, segments_of
from tests.control.cases import CASES
from tests.operators.support import saved
from tests.plans.corrupting import of, swap


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    names = "merged_decoder", "recurrent"
    return [planner.compile_model(saved(CASES[name].model, folder), Options(), Target()).plan.general for name in names]


def refused(plan, fault):
    with pytest.raises(UnsafePlan, match=fault):
        check_plan(plan, Target())


def only(plan, kind):
    (step,) = [step for step in plan.steps if isinstance(step, kind)]
    return step


def kernels_in(plan, steps):
    return [kernel for segment in segments_of(steps) for kernel in plan.kernels[segment.first : segment.stop]]


def touched(kernels, writes):
    return {argument.tensor for kernel in kernels for argument in kernel.arguments if argument.writes == writes}


def test_branches_share_their_weights_and_their_arena(plans):
    plan, branch = plans[0], only(plans[0], Branch)
    then, otherwise = kernels_in(plan, branch.then), kernels_in(plan, branch.otherwise)
    assert [tensor.name for tensor in of(plan, "persistent")] == sorted(
        name for name in touched(then, False) & touched(otherwise, False) if plan.address(name)[0] == "persistent"
    )
    starts = [{t.offset for t in of(plan, "aux") if t.name in touched(side, True)} for side in (then, otherwise)]
    assert starts[0] & starts[1]


def test_a_result_that_one_branch_does_not_write(plans):
    plan, branch = plans[0], only(plans[0], Branch)
    for side in (branch.then, branch.otherwise):
        for result in (port.tensor for port in plan.outputs):
            bad = plan
            for kernel in kernels_in(plan, side):
                kept = tuple(argument for argument in kernel.arguments if argument.tensor != result)
                bad = swap(bad, "kernels", kernel, arguments=kept)
            refused(bad, "not written on some path")


def test_a_size_that_one_branch_does_not_give(plans):
    plan, branch = plans[0], only(plans[0], Branch)
    without = tuple(step for step in branch.then if not isinstance(step, Let))
    refused(swap(plan, "steps", branch, then=without), "has no value on some path")
    refused(replace(plan, steps=plan.steps[::-1]), "has no value on some path")


def test_steps_that_skip_kernels_or_readings(plans):
    plan, branch = plans[0], only(plans[0], Branch)
    refused(swap(plan, "steps", branch, otherwise=()), "no step runs kernel")
    refused(swap(plan, "steps", branch, then=branch.otherwise), "is next")
    refused(replace(plan, readings=None), "leaves no reading")
    refused(replace(plan, steps=()), "no step gives")


def test_a_loop_without_a_cap(plans):
    plan, loop = plans[1], only(plans[1], Repeat)
    refused(swap(plan, "steps", loop, body=(*loop.body, Let(loop.count, 0))), "counts a loop's trips")
    refused(replace(plan, measured=tuple(s for s in plan.measured if s.name != loop.count)), "has no bound")


def test_memory_that_a_later_trip_needs(plans):
    """Each of these would be right if the body ran only once."""
    plan, loop = plans[1], only(plans[1], Repeat)
    inside = {plan.kernels.index(kernel) for kernel in kernels_in(plan, loop.body)}
    uses = {
        t.name: [n for n, kernel in enumerate(plan.kernels) if any(a.tensor == t.name for a in kernel.arguments)]
        for t in of(plan, "aux")
    }
    end, caught = plan.memory.aux, 0
    roomy = replace(plan, memory=replace(plan.memory, aux=2 * end + 4096))
    for kept in (t for t in of(plan, "aux") if inside & {*uses[t.name]} and not inside >= {*uses[t.name]}):
        for other in (t for t in of(plan, "aux") if inside >= {*uses[t.name]} and t.overwrites is None):
            apart = uses[other.name][0] > uses[kept.name][-1] or uses[other.name][-1] < uses[kept.name][0]
            if apart and all(t.overwrites != other.name for t in plan.tensors):
                moved = swap(roomy, "tensors", kept, offset=end)
                check_plan(moved, Target())
                refused(swap(moved, "tensors", other, offset=end), "overlap")
                caught += 1
    assert caught >= 2


def test_a_value_that_only_a_trip_writes_is_missing_after_no_trips(plans):
    plan, loop = plans[1], only(plans[1], Repeat)
    last, body = next(port.tensor for port in plan.outputs if port.name == "last"), kernels_in(plan, loop.body)
    bad = plan
    for kernel in plan.kernels:
        kept = tuple(a for a in kernel.arguments if a.tensor != last or (kernel in body and a.writes))
        bad = swap(bad, "kernels", kernel, arguments=kept)
    refused(bad, "output 'last' reads .* not written on some path")
