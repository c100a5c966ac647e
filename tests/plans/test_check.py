"""The checker on a small plan, written out in full, that uses every liberty the format allows."""

from dataclasses import replace

import pytest

from planner import Plan, Target
from planner.errors import UnsafePlan
from planner.plan import Argument, Choice, Kernel, MemoryUse, Placement, Port, Upload, Variant
from planner.plan.check import check_plan
from tests.runtime.plans import in_both_forms, lookup


def kernel(name, stage, reads, writes, internal=()):
    arguments = [Argument(tensor) for tensor in reads.split()] + [Argument(tensor, True) for tensor in writes.split()]
    variants = (Variant("only", "program", (1, 1, 1), ("n",)),)
    return Kernel(name, stage, "loop", (), (), 1, "", tuple(arguments), internal, variants)


PLAN = Plan(
    bound={},
    inputs=(Port("x", "uint8", (64,), "x"),),
    outputs=(Port("y", "uint8", (64,), "y"), Port("same", "uint8", (64,), "flat")),
    requirements=(),
    kernels=(
        kernel("pack0", "prepare", "raw0", "w0"),
        kernel("pack1", "prepare", "raw1", "w1"),
        kernel("first", "run", "flat w0", "a status", ("linked",)),
        kernel("second", "run", "a", "b"),
        kernel("third", "run", "b bias", "c"),
        kernel("left", "run", "c w1", "top status"),
        kernel("right", "run", "c", "bottom"),
        kernel("last", "run", "joined", "y scratch"),
    ),
    tensors=(
        Placement("raw0", "prepare", bytes=64, first=0, last=0),
        Placement("raw1", "prepare", bytes=64, first=1, last=1),
        Placement("w0", "persistent", offset=0, bytes=64),
        Placement("w1", "persistent", offset=64, bytes=64),
        Placement("bias", "persistent", offset=128, bytes=64),
        Placement("x", "user", offset=0, bytes=64),
        Placement("y", "user", offset=64, bytes=64),
        Placement("status", "user", offset=128, bytes=4),
        Placement("flat", "alias", bytes=64, alias_of="x"),
        Placement("linked", "no_alloc"),
        Placement("a", "aux", bytes=64, first=2, last=3),
        Placement("b", "aux", bytes=64, first=3, last=4, overwrites="a"),
        Placement("c", "aux", bytes=64, first=4, last=6, overwrites="b"),
        Placement("joined", "aux", offset=64, bytes=128, first=5, last=7),
        Placement("top", "alias", offset=0, bytes=64, alias_of="joined"),
        Placement("bottom", "alias", offset=64, bytes=64, alias_of="joined"),
        Placement("scratch", "aux", bytes=64, first=7, last=7),
    ),
    uploads=(Upload("raw0", 0, 64, 0), Upload("raw1", 64, 64, 1), Upload("bias", 128, 64, 99)),
    memory=MemoryUse(aux=192, aux_lower_bound=192, aux_unshared=384, user=192, persistent=192, prepare=64),
    status="status",
)


def change(field, name, plan=PLAN, /, **changes):
    key = "tensor" if field == "uploads" else "name"
    items = [replace(item, **changes) if getattr(item, key) == name else item for item in getattr(plan, field)]
    return replace(plan, **{field: tuple(items)})


def rewire(name, reads, writes, plan=PLAN):
    return change("kernels", name, plan, arguments=kernel(name, "run", reads, writes).arguments)


def reorder(*positions):
    return replace(PLAN, kernels=tuple(PLAN.kernels[position] for position in positions))


def sliced(*parts, offset=64):
    """`wide` gives way to `narrow`, which ends 32 bytes above it. Each slice reads one part and writes one."""
    slices = [
        replace(kernel(f"slice{n}", "run", "", ""), arguments=(Argument("wide", False, a), Argument("narrow", True, b)))
        for n, (a, b) in enumerate(parts)
    ]
    return Plan(
        bound={},
        inputs=PLAN.inputs,
        outputs=PLAN.outputs[:1],
        requirements=(),
        kernels=(kernel("first", "run", "x", "wide"), *slices, kernel("last", "run", "narrow", "y")),
        tensors=(
            Placement("x", "user", offset=0, bytes=64),
            Placement("y", "user", offset=64, bytes=64),
            Placement("wide", "aux", bytes=128, first=0, last=len(parts)),
            Placement("narrow", "aux", offset=offset, bytes=96, first=1, last=len(parts) + 1),
        ),
        uploads=(),
        memory=PLAN.memory,
    )


LATE, EARLY = ((64, 128), (64, 96)), ((0, 64), (0, 64))

FAULTS = [
    (sliced(EARLY, LATE), "'narrow' and 'wide' overlap"),
    (sliced(LATE, EARLY, offset=63), "'narrow' and 'wide' overlap"),
    (sliced(LATE, ((0, 65), (0, 64))), "'narrow' and 'wide' overlap"),
    (sliced(LATE, (None, (0, 64))), "'narrow' and 'wide' overlap"),
    (sliced(LATE, ((0, 64), (0, 60))), "last reads 'narrow' before all of it is written"),
    (sliced(((64, 129), (64, 96)), EARLY), "a part that lies outside 'wide'"),
    (change("tensors", "joined", offset=63), "'joined' and 'c' overlap"),
    (change("tensors", "scratch", offset=128), "'scratch' and 'joined' overlap"),
    (change("tensors", "b", overwrites=None), "'b' and 'a' overlap"),
    (change("tensors", "y", offset=0), "'y' and 'x' overlap"),
    (change("tensors", "y", offset=128), "'y' and 'status' overlap"),
    (change("tensors", "w1", offset=0), "overlap in the persistent region"),
    (change("uploads", "raw1", before=0), "overlap in the prepare region"),
    (rewire("last", "joined c", "y scratch", change("tensors", "c", last=7)), "'scratch' and 'c' overlap"),
    (rewire("last", "joined c", "y scratch"), "uses 'c' outside its lifetime"),
    (rewire("third", "a b", "c", change("tensors", "a", last=4)), "'b' overwrites 'a', which is not read for the last"),
    (rewire("second", "", "a b"), "'b' overwrites 'a', which is not read"),
    (change("tensors", "y", overwrites="x"), "'y' overwrites 'x'"),
    (change("tensors", "c", bytes=32), "another address or size"),
    (reorder(0, 1, 3, 2, 4, 5, 6, 7), "second reads 'a' before"),
    (reorder(0, 1, 2, 3, 4, 5, 7, 6), "last reads 'joined' before all of it is written"),
    (reorder(0, 1, 2, 3, 4, 5, 6), "output 'y' reads 'y' before"),
    (reorder(0, 2, 1, 3, 4, 5, 6, 7), "a prepare kernel follows a run kernel"),
    (replace(PLAN, uploads=PLAN.uploads[:2]), "third reads 'bias' before"),
    (change("uploads", "raw0", before=1), "pack0 reads 'raw0' before"),
    (change("uploads", "bias", bytes=65), "overruns 'bias'"),
    (change("uploads", "bias", tensor="x"), "an upload touches 'x'"),
    (rewire("last", "joined", "y x"), "writes 'x', which holds an input"),
    (rewire("last", "joined", "y flat"), "writes 'x', which holds an input"),
    (rewire("last", "joined", "y w0"), "writes the weight 'w0'"),
    (rewire("second", "a linked", "b"), "no_alloc value 'linked' leaves its kernel"),
    (change("outputs", "y", tensor="linked"), "no_alloc value 'linked' leaves its kernel"),
    (change("kernels", "second", internal=("a",)), "'a' is internal to second"),
    (rewire("second", "a raw1", "b"), "touches 'raw1', which is in prepare memory"),
    (rewire("pack0", "x", "w0"), "touches 'x', which is in user memory"),
    (change("outputs", "y", tensor="joined"), "touches 'joined', which is in aux memory"),
    (rewire("second", "a ghost", "b"), "'ghost', which is not in the memory map"),
    (rewire("second", "a b", "b"), "lists 'b' 2 times"),
    (change("tensors", "scratch", name="a"), "lists 'a' 2 times"),
    (change("tensors", "bottom", offset=65), "reaches outside 'joined'"),
    (change("tensors", "bottom", alias_of="top"), "owns no memory"),
    (change("tensors", "joined", offset=128), "ends outside aux memory"),
    (change("tensors", "scratch", offset=-64), "negative"),
    (change("kernels", "last", choices=(Choice(0, 1),)), "a variant that it does not have"),
]


def test_a_sound_plan_passes():
    check_plan(PLAN, Target())
    check_plan(sliced(LATE, EARLY), Target())


@pytest.mark.parametrize(("plan", "fault"), FAULTS, ids=[fault for _, fault in FAULTS])
def test_each_fault_is_named(plan, fault):
    with pytest.raises(UnsafePlan, match=fault):
        check_plan(plan, Target())


def test_the_limits_of_the_device_are_kept():
    check_plan(PLAN, Target(max_argument_bytes=68, max_buffer_bytes=192))
    check_plan(PLAN, Target(dialect="cuda", max_argument_bytes=36))
    with pytest.raises(UnsafePlan, match="first has 68 bytes of arguments"):
        check_plan(PLAN, Target(max_argument_bytes=67))
    with pytest.raises(UnsafePlan, match="'joined' crosses from one buffer into the next"):
        check_plan(PLAN, Target(max_buffer_bytes=128))


@pytest.mark.parametrize(
    ("position", "change", "fault"),
    [
        (3, {"stages": (("a",), ("b",), ("c",))}, "does not follow its stages"),
        (3, {"arguments": (Argument("ids"), Argument("bumped", True), Argument("y", True))}, "its stages lack"),
        (3, {"arguments": (Argument("h"), Argument("bumped", True))}, "reads a result of its stages"),
        (4, {"arguments": (Argument("h"), Argument("y", True), Argument("total", True))}, "is read later"),
    ],
)
def test_each_form_of_a_fusion_must_do_by_itself(position, change, fault):
    plan = in_both_forms(lookup(Target()), "joined", 0).plan.general
    check_plan(plan, Target())
    kernels = list(plan.kernels)
    kernels[position] = replace(kernels[position], **change)
    with pytest.raises(UnsafePlan, match=fault):
        check_plan(replace(plan, kernels=tuple(kernels)), Target())
