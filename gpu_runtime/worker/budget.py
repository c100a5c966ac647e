"""Whether a model fits on a device, by its planned bytes.

    device memory = Σ (persistent + state) + lanes * the largest workspace

A model's `prepare` bytes are also needed while it loads, but before the lanes grow for it. Models that were compiled
together count their persistent bytes once, and those are freed with the last of them.
"""

from collections.abc import Iterable, Sequence

from gpu_runtime.drivers.base import Device
from gpu_runtime.engine.model import Model
from gpu_runtime.errors import OverBudget
from gpu_runtime.records import PoolSettings
from planner import ModelPlan


class Budget:
    def __init__(self, device: Device, settings: PoolSettings) -> None:
        share = 0.9 if device.target.kind == "gpu" else 0.5
        self.bytes = int(share * device.memory_bytes) if settings.memory_budget is None else settings.memory_budget
        self._device_name = device.name
        self._lanes = settings.lanes

    def fits(self, plan: ModelPlan, others: Sequence[Model]) -> bool:
        return self._peak(plan, others) <= self.bytes

    def check(self, plan: ModelPlan) -> None:
        """Raises `OverBudget` unless the model fits alone.

        The error's room takes no account of the state, which the planner shrinks or drops when it is given a limit.
        """
        if (needed := self._peak(plan, [])) <= self.bytes:
            return
        room = (self.bytes - plan.persistent_bytes) // self._lanes
        state = f"{plan.state.bytes} for {plan.state.slots} sequences, " if plan.state else ""
        fewer = "lower the option sequences, " if plan.state else ""
        # A dimension that `max` leaves out grows into the room that the others give up, so all are named.
        lower = f"lower its max bounds on all of {list(plan.bounds)}, " if plan.bounds else ""
        raise OverBudget(
            f"the model needs {needed} bytes on {self._device_name} ({plan.persistent_bytes} of weights, {state}and "
            f"{self._lanes} lanes of {plan.workspace_bytes}), but {self.bytes} are available; "
            f"{fewer}{lower}use fewer lanes, or raise the memory budget",
            needed,
            self.bytes,
            room if room > 0 and (plan.state or (plan.bounds and room < plan.workspace_bytes)) else 0,
        )

    def _peak(self, plan: ModelPlan, others: Sequence[Model]) -> int:
        """The most bytes in use while `plan` loads beside `others`, and afterwards."""
        before = self._lanes * max((other.plan.workspace_bytes for other in others), default=0)
        weights = sum({other.plan.weights_id or other: other.plan.persistent_bytes for other in others}.values())
        held = weights + sum(other.plan.state_bytes for other in others)
        after = plan.state_bytes + max(before, self._lanes * plan.workspace_bytes)
        if holder_of_weights(plan, others):
            return held + after
        return held + plan.persistent_bytes + max(before + plan.plans[0].memory.prepare, after)


def holder_of_weights(plan: ModelPlan, models: Iterable[Model]) -> Model | None:
    """One of `models` that already holds this plan's weights."""
    return next((model for model in models if plan.weights_id and model.plan.weights_id == plan.weights_id), None)
