"""A model's plans as one web page, with no scripts and nothing loaded from elsewhere."""

from collections import Counter
from dataclasses import dataclass

import jinja2

from planner.explain import wording
from planner.explain.data import Json, Times, one_plan, plan_json
from planner.plan.model_plan import ModelPlan

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("planner.explain", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class _Box:
    """An aux tensor in the picture of the arena. Edges are percentages, from the first step and from offset 0."""

    tensor: Json
    left: float
    width: float
    bottom: float
    height: float
    writer: Json


def plan_html(model: ModelPlan, name: str = "Model", times: Times | None = None) -> str:
    """Every plan of the model: its groups, its arena as time against offset, and its kernels' source."""
    plans = [one_plan(model, plan) for plan in model.plans]
    users: dict[str, list[str]] = {}
    for index, plan in enumerate(plans):
        for kernel in plan["kernels"]:
            users.setdefault(kernel["program"], []).append(kernel["name"] + (f" (plan {index + 1})" if index else ""))
    skeletons = Counter(kernel["skeleton"] for plan in plans for kernel in wording.stage(plan, "run"))
    summary = plan_json(model, times)
    return _TEMPLATES.get_template("page.html").render(
        name=name,
        summary=summary,
        notes=[note for note in model.notes if not model.packing or note != model.packing.note],  # It has a card.
        plans=[(plan, _boxes(plan)) for plan in plans],
        programs=[(key, model.programs[key], names) for key, names in users.items()],
        colours={skeleton: index % 6 for index, (skeleton, _) in enumerate(skeletons.most_common())},
        times=summary.get("times"),
        wording=wording,
    )


def _boxes(plan: Json) -> list[_Box]:
    kernels = plan["kernels"]
    steps = len(wording.stage(plan, "run"))
    first_step, arena = len(kernels) - steps, plan["memory"]["aux"]
    overwritten = {tensor.get("overwrites") for tensor in plan["tensors"]}
    boxes = []
    for tensor in plan["tensors"]:
        if tensor["memory"] == "aux" and tensor["bytes"]:
            # A tensor and the one written over it share a step, so each gets half of it.
            start = tensor["first"] - first_step + 0.5 * ("overwrites" in tensor)
            end = tensor["last"] - first_step + 1 - 0.5 * (tensor["name"] in overwritten)
            edges = start / steps, (end - start) / steps, tensor["offset"] / arena, tensor["bytes"] / arena
            left, width, bottom, height = (round(100 * edge, 3) for edge in edges)
            boxes.append(_Box(tensor, left, width, bottom, height, kernels[tensor["first"]]))
    return boxes
