"""Small plans written by hand, for what compiled models cannot be made to do: wrong variants, exact sizes, faults."""

import dataclasses

import numpy as np

from planner import Compiled, ModelPlan, Plan
from planner.plan import Argument, Choice, Kernel, MemoryUse, Placement, Port, Program, Symbol, Upload, Variant
from planner.plan.formula import Apply
from planner.plan.model_plan import Batching

WIDTH = 4
ROWS, LENGTH = 8, 16
BAD_ID = "input 'ids' holds an index outside the table"


def program(name, tensors, body):
    """Each work-group handles item `i`, given the scalar `n`. `tensors` is like "int ids, float y"."""
    pairs = [tensor.split() for tensor in tensors.split(",")]
    parameters = ", ".join(f"__global char *{tensor}_base, long {tensor}_offset" for _, tensor in pairs)
    pointers = "".join(f"__global {c} *{t} = (__global {c} *)({t}_base + {t}_offset);\n" for c, t in pairs)
    head = f"__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void {name}({parameters}, int n)"
    return Program(name, f"{head} {{\n{pointers}int i = get_group_id(0);\n{body}\n}}", (1, 1, 1))


PROGRAMS = {
    "pack": program("pack", "float raw, float table", "table[i] = 2 * raw[i];"),
    "gather": program(
        "gather",
        "int ids, float table, float h, int status",
        """int id = ids[i];
        if (id < 0 || id >= n) { *status = 1; id = 0; }
        for (int j = 0; j < 4; j++) h[4 * i + j] = table[4 * id + j];""",
    ),
    "bump": program("bump", "float source, float h", "h[i] = source[i] + 1;"),
    "finish": program(
        "finish",
        "float h, float y, float total",
        """total[i] = 0;
        for (int j = 4 * n * i; j < 4 * n * (i + 1); j++) { y[j] = h[j]; total[i] += h[j]; }""",
    ),
    "slow": program(
        "slow",
        "float source, float h",
        "volatile float v = source[i]; for (int j = 0; j < 20000; j++) v = v; h[i] = v + 1;",
    ),
    "wrong": program("wrong", "float source, float h", "if (i + 1 < get_num_groups(0)) h[i] = source[i] + 1;"),
    "broken": program("broken", "float source, float h", "h[i] = no_such_name;"),
}
_JOINED = """int id = ids[i];
    if (id < 0 || id >= n) { *status = 1; id = 0; }
    volatile float one = 1; for (int j = 0; j < %d; j++) one = one;
    for (int j = 0; j < 4; j++) h[4 * i + j] = table[4 * id + j] + one;"""
for name, delay in (("joined", 0), ("slowly_joined", 100_000)):
    PROGRAMS[name] = program(name, "int ids, float table, float h, int status", _JOINED % delay)
PROGRAMS["huge"] = dataclasses.replace(PROGRAMS["bump"], group=(1 << 20, 1, 1))


def _kernel(name, stage, programs, arguments, items, n):
    return Kernel(
        name=name,
        stage=stage,
        skeleton="loop",
        ops=(name,),
        nodes=(name,),
        tiles=1,
        ends_because="",
        arguments=tuple(Argument(tensor.lstrip(">"), tensor.startswith(">")) for tensor in arguments.split()),
        internal=(),
        variants=tuple(Variant(key, key, (items, 1, 1), (n,)) for key in programs),
        choices=(Choice(0, 0, {"batch": 4, "length": 8}),),
        flops=items,
        traffic=Apply("*", (8, items)),
    )


def table_of(seed, entries):
    return np.random.default_rng(seed).standard_normal((entries, WIDTH), dtype=np.float32)


def lookup(target, seed=0, entries=64, variants=("bump",), batching=True, spare=0, table=None):
    """y = 2 * table[ids] + 1, and its sum over each row. The middle kernel works in place and has `variants`.

    `spare` adds bytes to the arena. Every tensor lies at a multiple of 2048, so that regions can be split there.
    """
    table = table_of(seed, entries) if table is None else table
    tokens = Apply("*", ("batch", "length"))
    full = ("batch", "length", WIDTH)
    size = ROWS * LENGTH * WIDTH * 4
    inputs = (Port("ids", "int32", ("batch", "length"), "ids"),)
    outputs = (Port("y", "float32", full, "y"), Port("total", "float32", ("batch",), "total"))
    plan = Plan(
        bound={},
        inputs=inputs,
        outputs=outputs,
        requirements=(),
        kernels=(
            _kernel("pack", "prepare", ["pack"], "raw >table", table.size, 0),
            _kernel("gather", "run", ["gather"], "ids table >h >status", tokens, len(table)),
            _kernel("bump", "run", variants, "h >bumped", Apply("*", (WIDTH, tokens)), 0),
            _kernel("finish", "run", ["finish"], "bumped >y >total", "batch", "length"),
        ),
        tensors=(
            Placement("raw", "prepare", "float32", table.shape, 0, table.nbytes, 0, 0),
            Placement("table", "persistent", "float32", table.shape, 0, table.nbytes, 0, 3),
            Placement("h", "aux", "float32", full, 0, size, 1, 2),
            Placement("bumped", "aux", "float32", full, 0, size, 2, 3, overwrites="h"),
            Placement("ids", "user", "int32", ("batch", "length"), 0, ROWS * LENGTH * 4, 1, 3),
            Placement("y", "user", "float32", full, 2048, size, 1, 3),
            Placement("total", "user", "float32", ("batch",), 4096, ROWS * 4, 1, 3),
            Placement("status", "user", "int32", (), 6144, 4, 1, 3),
        ),
        uploads=(Upload("raw", 64, table.nbytes, 0),),
        memory=MemoryUse(size + spare, size, 2 * size, 6400, table.nbytes, table.nbytes),
        status="status",
        faults=(BAD_ID,),
    )
    model = ModelPlan(
        target=target,
        precision="fp32",
        symbols=(Symbol("batch", 0, ROWS), Symbol("length", 0, LENGTH)),
        inputs=inputs,
        outputs=outputs,
        general=plan,
        hot=(),
        programs=PROGRAMS,
        batching=Batching("batch", {"ids": 0}, {"y": 0, "total": 0}) if batching else None,
    )
    return Compiled(model, {64: table})


def in_both_forms(compiled, joined, default):
    """A lookup whose first two kernels are followed by one that joins them. Its variant 1 leaves them apart."""
    plan = compiled.plan.general
    gather = plan.kernels[1]
    together = dataclasses.replace(gather.variants[0], label=joined, program=joined)
    kernel = dataclasses.replace(
        gather,
        name="both",
        arguments=(*gather.arguments[:2], Argument("bumped", True), gather.arguments[3]),
        variants=(together, dataclasses.replace(together, label="apart", grid=(0, 1, 1), apart=True)),
        choices=(dataclasses.replace(gather.choices[0], variant=default),),
        stages=(("gather",), ("bump",)),
    )
    tensors = tuple(dataclasses.replace(tensor, last=4) if tensor.last == 3 else tensor for tensor in plan.tensors)
    plan = dataclasses.replace(plan, kernels=(*plan.kernels[:3], kernel, plan.kernels[3]), tensors=tensors)
    return dataclasses.replace(compiled, plan=dataclasses.replace(compiled.plan, general=plan))


def some_ids(rows, length, seed=0, entries=64):
    return np.random.default_rng(seed).integers(0, entries, (rows, length), dtype=np.int32)


def check_lookup(outputs, ids, seed=0, entries=64):
    y = 2 * table_of(seed, entries)[ids] + 1
    expected = {"y": y, "total": y.sum(axis=(1, 2))}
    assert outputs
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name], rtol=1e-5, atol=1e-4, strict=True)
