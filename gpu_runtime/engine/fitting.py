"""Some GPUs, such as Mali, allow a kernel fewer work-items the more registers it needs. Only a build shows how many."""

from dataclasses import replace

from gpu_runtime.drivers.base import Device
from gpu_runtime.errors import GroupTooLarge
from planner import ModelPlan
from planner.plan import Choice, Kernel, Program


def fit_groups(model: ModelPlan, device: Device) -> ModelPlan:
    """The plan, with each default variant that cannot have its work-group replaced by the next smaller one that can."""
    if not model.target.group_limit_varies:
        return model

    def programs(kernel: Kernel) -> list[Program]:
        return [model.programs[variant.program] for variant in kernel.variants]

    kernels = [kernel for plan in model.plans for kernel in plan.kernels]
    built = device.programs.attempt(programs(kernel)[choice.variant] for kernel in kernels for choice in kernel.choices)

    def fitted(choice: Choice, ways: list[Program]) -> Choice:
        smaller = [variant for variant, way in enumerate(ways) if way.group < ways[choice.variant].group]
        for variant in (choice.variant, *sorted(smaller, key=lambda variant: ways[variant].group, reverse=True)):
            if ways[variant] not in built:
                built.update(device.programs.attempt([ways[variant]]))
            if not isinstance(built[ways[variant]], GroupTooLarge):
                return replace(choice, variant=variant)
        raise built[ways[choice.variant]]

    def refitted(kernel: Kernel) -> Kernel:
        return replace(kernel, choices=tuple(fitted(choice, programs(kernel)) for choice in kernel.choices))

    plans = [replace(plan, kernels=tuple(map(refitted, plan.kernels))) for plan in model.plans]
    hot, extra = tuple(plan for plan in plans if plan.bound), tuple(plan for plan in plans if plan.limits)
    return replace(model, general=plans[0] if model.general else None, hot=hot, extra=extra)
