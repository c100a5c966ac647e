"""The phrases that the text and the page share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from planner.explain.data import Json

_CLASSES = {
    "aux": "values between kernels, in one arena for each lane",
    "user": "inputs and outputs, in each lane",
    "persistent": "weights, once for each device",
    "prepare": "weights being rearranged, only while the model loads",
    "state": "what sequences keep between steps, once for each device",
}


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.{2 if count < 10 else 1}f} {unit}"


def dims(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def shape(tensor: Json) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]" if "dtype" in tensor else ""


def ops(names: Sequence[str]) -> list[str]:
    """The operators in order, with each run of one operator counted."""
    runs = [(name, len(list(run))) for name, run in groupby(names)]
    return [name if count == 1 else f"{name}*{count}" for name, count in runs]


def stages(kernel: Json, between: str) -> list[str]:
    """The operators of each product or window in a kernel of several. Any other kernel has one stage."""
    first, *rest = (between.join(ops(part)) for part in kernel["stages"] or [kernel["ops"]])
    if apart := kernel["instead_of"]:
        first = f"where it is faster than {apart[0]} to {apart[-1]}: {first}"
    return [first, *rest]


def several_products(run: Sequence[Json], summary: Json) -> str:
    counts = [len(kernel["stages"]) for kernel in run if kernel["stages"]]
    how = {"cpu": "a few lines at a time, in a core's cache", "gpu": "a patch at a time, in a block's shared memory"}
    return (
        f"Groups of several products: {len(counts)}, in place of {sum(counts)} kernels. "
        f"At each →, values pass to the next stage {how[summary['target']['kind']]}.{both_forms(run)}"
    )


def both_forms(run: Sequence[Json]) -> str:
    """A sentence with a space before it, or nothing."""
    spare = sum(len(kernel["instead_of"]) for kernel in run)
    return f" {spare} of the run kernels are stages, which run only where their group is slower." if spare else ""


def packing(packed: Json) -> str:
    return (
        f"Rows that differ in {packed['dimension']} share a batch, laid end to end with no padding: "
        f"up to {packed['rows']:,} rows and {packed['tokens']:,} tokens."
    )


def step(one: Json) -> str:
    """One step of a run, without the steps inside it."""
    if "run" in one:
        kernels = " to ".join(dict.fromkeys((one["run"][0], one["run"][-1])))
        return f"run {kernels}" + (f", and measure {', '.join(one['measure'])}" if one["measure"] else "")
    if "if" in one:
        return f"if {one['if']}"
    if "while" in one:
        return f"while {one['while']}, counting trips in {one['count']}"
    return " ".join(f"{word} {text}" for word, text in one.items())


def device(summary: Json) -> str:
    target = summary["target"]
    dialect = {"opencl": "OpenCL", "cuda": "CUDA"}[target["dialect"]]
    return f"{summary['precision']} on a {target['kind'].upper()} through {dialect}"


def title(plan: Json) -> str:
    if not plan["dims"]:
        return "Plan"
    return f"{plan['kind'].title()} plan{' at' if plan['kind'] == 'hot' else ', up to'} {dims(plan['dims'])}"


def stage(plan: Json, name: str) -> list[Json]:
    return [kernel for kernel in plan["kernels"] if kernel["stage"] == name]


def memory_rows(plan: Json) -> list[tuple[str, int, str]]:
    """(what, bytes, remark) for each class, with the arena set beside its lower bound and its unshared total."""
    memory = plan["memory"]
    rows = [(name, memory[name], remark) for name, remark in _CLASSES.items() if name != "state" or memory[name]]
    excess = memory["aux"] / memory["aux_lower_bound"] - 1 if memory["aux_lower_bound"] else 0
    verdict = f"the arena is {excess:.1%} above it" if excess else "the arena meets it"
    rows[1:1] = [
        ("  lower bound", memory["aux_lower_bound"], f"the most that is live at one step; {verdict}"),
        ("  unshared", memory["aux_unshared"], "if no two values shared an address"),
    ]
    return rows


def slots(state: Json) -> str:
    return f"{state['slots']} slots" + (f" of {state['positions']} positions" if state["positions"] else "")


def kept(tensor: Json) -> str:
    """What becomes of an input that sequences keep."""
    if tensor["output"] is None:
        return "stays as sent"
    return f"{'grows in place into' if tensor['in_place'] else 'is copied from'} {tensor['output']}"


def savings(plan: Json) -> str:
    classes = Counter(tensor["memory"] for tensor in plan["tensors"])
    in_place = sum("overwrites" in tensor for tensor in plan["tensors"])
    return (
        f"Values that need no memory of their own: {classes['no_alloc']} inside kernels (no_alloc), "
        f"{classes['alias']} as aliases, {in_place} written in place."
    )
