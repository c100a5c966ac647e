"""The client sends requests from any process straight to the workers, with tensors in shared memory."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.records import Answer
from planner import ModelPlan


class Client:
    """One for each process, used from one event loop. It connects on first use, and again after a worker dies."""

    def __init__(self, address: str) -> None:
        self.address = address

    @property
    def ready(self) -> bool:
        """Whether some worker can take requests now. It costs a read of shared memory."""
        raise NotImplementedError

    async def infer(
        self,
        key: str,
        plan: ModelPlan,
        inputs: Mapping[str, NDArray[np.generic]],
        *,
        outputs: Sequence[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Answer:
        """Run the model that the pool holds under `key`. Cancelling the call drops the work.

        `plan` is that model's, for any target; pass the same object each time. `inputs` must have the ports' types.
        `outputs` defaults to all. `priority` 1 is the most urgent, and 0 comes after all others. `timeout` is in
        seconds. Raises `InvalidInput`, `UnknownModel`, `Unavailable` or `TimedOut`.
        """
        raise NotImplementedError

    async def check_padding(self, key: str, plan: ModelPlan, inputs: Mapping[str, NDArray[np.generic]]) -> None:
        """Raise `InvalidOptions` if padding these inputs along a symbol in `plan.pad` changes the outputs."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError
