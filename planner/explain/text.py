"""A plan as text for a terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from planner.explain import wording
from planner.explain.data import Json, plan_json
from planner.plan.model_plan import ModelPlan

WRAP = 80


def plan_text(model: ModelPlan, source: bool = False) -> str:
    """The groups, why each ended, and memory by class. With `source`, also each distinct kernel's code."""
    plan = plan_json(model)
    lines = [f"{wording.title(plan)}; {wording.device(plan)}", ""]
    lines += _table([(side[:-1], p["name"], wording.shape(p)) for side in ("inputs", "outputs") for p in plan[side]])
    lines += [f"  Note: {note}" for note in plan["notes"]] + [f"  Requires: {text}" for text in plan["requirements"]]
    lines += _kernels(plan)
    lines += ["", "Steps", *_steps(plan["steps"], "  ")] if plan["steps"] else []
    lines += ["", "Memory"]
    lines += _table(
        [(what, wording.size(n), f"{n:,}", remark) for what, n, remark in wording.memory_rows(plan)], (1, 2)
    )
    lines += [f"  {wording.savings(plan)}"]
    if state := plan["state"]:
        kept = [(tensor["input"], wording.size(tensor["bytes"]), wording.kept(tensor)) for tensor in state["tensors"]]
        lines += ["", f"State, in each of {wording.slots(state)}", *_table(kept, (1,))]
    if plan["hot"]:
        rows = [
            (wording.dims(hot["dims"]), str(hot["run_kernels"]), *(f"{hot['memory'][n]:,}" for n in ("aux", "user")))
            for hot in plan["hot"]
        ]
        lines += ["", "Hot plans", *_table([("shape", "run kernels", "aux", "user"), *rows], (1, 2, 3))]
    text = "\n".join(map(_printable, lines)) + "\n"
    return text + ("".join(_sources(model, plan)) if source else "")


def _kernels(plan: Json) -> Iterator[str]:
    run, prepare = wording.stage(plan, "run"), wording.stage(plan, "prepare")
    reasons = {reason: f"[{n}]" for n, reason in enumerate(dict.fromkeys(kernel["ends_because"] for kernel in run), 1)}
    rows = [("kernel", "skeleton", "tiles", "end", "operators")]
    for kernel in run:
        first, *more = textwrap.wrap(" → ".join(wording.stages(kernel, " ")), WRAP) or [""]
        rows.append((kernel["name"], kernel["skeleton"], str(kernel["tiles"]), reasons[kernel["ends_because"]], first))
        rows += [("", "", "", "", line) for line in more]
    yield from (
        "",
        f"Run kernels: {len(run)} ({len({kernel['program'] for kernel in run})} distinct){wording.both_forms(run)}",
    )
    if run:
        yield from _table(rows, (2,))
        yield from ("", "A group ends because", *_table([(mark, reason) for reason, mark in reasons.items()]))
    if prepare:
        kinds = Counter(" ".join(wording.ops(kernel["ops"])) or kernel["skeleton"] for kernel in prepare)
        yield from ("", f"Prepare kernels, run once at load: {len(prepare)}")
        yield from _table([(str(count), kind) for kind, count in kinds.most_common()], (0,))


def _steps(steps: Sequence[Json], indent: str) -> Iterator[str]:
    for step in steps:
        yield indent + wording.step(step)
        yield from _steps(step.get("then") or step.get("do", ()), f"{indent}  ")
        if "else" in step:
            yield from (f"{indent}else", *_steps(step["else"], f"{indent}  "))


def _sources(model: ModelPlan, plan: Json) -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for kernel in plan["kernels"]:
        users.setdefault(kernel["program"], []).append(kernel["name"])
    for program, names in users.items():
        yield f"\n// ---- {', '.join(names)} ----\n{model.programs[program].source.rstrip()}\n"


def _table(rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "".join(f"  {cell:{'>' if i in numeric else '<'}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def _printable(line: str) -> str:
    """Names come from the model, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
