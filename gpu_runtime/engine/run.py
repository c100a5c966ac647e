"""One shape of one plan, ready to be played on a lane."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpu_runtime.drivers.base import Recording
from gpu_runtime.engine.dispatch import Dims
from gpu_runtime.engine.recordings import Recordings
from gpu_runtime.engine.stepping import Stepper
from gpu_runtime.engine.user_memory import Copy, HostTensor, UserMemory
from gpu_runtime.errors import DeviceError, OverBudget
from planner import Plan

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Run:
    """Everything that a lane needs to run one shape of one plan."""

    plan: Plan
    memory: UserMemory
    inputs: dict[str, HostTensor]
    outputs: dict[str, HostTensor]
    """In a plan with steps, they get their shapes from each execution."""
    status: HostTensor | None
    sizes: HostTensor | None
    starts: HostTensor | None
    owners: HostTensor | None
    slots: HostTensor | None
    pasts: HostTensor | None
    lengths: Sequence[int]
    """Of the rows, if the plan packs them. `starts` and `owners` are filled from these."""
    input_copies: tuple[Copy, ...]
    """The copies of all that the run is given, with neighbours joined."""
    dims: Dims
    recordings: Recordings | Stepper
    recording: Recording
    executions: int = 0
    _description: list[tuple[memoryview, bytes]] | None = None

    def describe(self) -> None:
        """Fill in the sizes and the rows' ranges, and clear the status word. A run that is used again keeps them."""
        if self._description is not None:
            for memory, content in self._description:
                memory[:] = content
            return
        if self.sizes is not None:
            self.sizes.array[:] = [self.dims[name] for name in self.plan.symbols]
        if self.status is not None:
            self.status.array.fill(0)
        if self.starts is not None:
            self.starts.array[:] = [0, *itertools.accumulate(self.lengths)]
        if self.owners is not None:
            self.owners.array[:] = 0 if len(self.lengths) == 1 else np.arange(len(self.lengths)).repeat(self.lengths)
        if self.executions:
            tensors = filter(None, (self.sizes, self.status, self.starts, self.owners))
            self._description = [(tensor.bytes.data, tensor.bytes.tobytes()) for tensor in tensors]

    def place_rows(self, slots: Sequence[int], pasts: Sequence[int]) -> None:
        """In a plan with caches, say which slot each row appends to, and after how many positions."""
        if self.slots is not None:
            self.slots.array[:] = slots
        if self.pasts is not None:
            self.pasts.array[:] = pasts

    def record_exactly(self) -> None:
        """Swap the recording of the shape's rung for one of the shape itself."""
        try:
            if isinstance(self.recordings, Recordings) and not self.recordings.is_exact(self.dims):
                self.recording = self.recordings.exact(self.dims)
        except (DeviceError, OverBudget) as error:
            log.warning("cannot record a frequent shape, which runs on its rung instead: %s", error)
