"""A model on a device: its executables, its weights, its state, and a dispatcher for each plan."""

import logging
from collections.abc import Callable, Iterable

from gpu_runtime.drivers.base import Device, Executable, Queue
from gpu_runtime.drivers.programs import Progress
from gpu_runtime.engine.carrying import Carrier
from gpu_runtime.engine.chaining import chains_for
from gpu_runtime.engine.dispatch import Dispatcher
from gpu_runtime.engine.fitting import fit_groups
from gpu_runtime.engine.ladder import Ladder, PackedLadder
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.engine.weights import Weights, prepare
from gpu_runtime.errors import BuildFailed
from planner import ModelPlan
from planner.kernels.chain import Chain
from planner.kernels.tensor_maps import map_writer
from planner.plan import Kernel

log = logging.getLogger(__name__)


class Model:
    """It loads by `build`, `load_weights`, `allocate_state`, `build_chains` once it is tuned, and `Lane.warm`."""

    def __init__(self, device: Device, plan: ModelPlan, force: Callable[[Kernel], int] | None = None) -> None:
        if plan.target.dialect != device.target.dialect:
            raise BuildFailed(f"the plan is written for {plan.target.dialect}, but the device is {device.spec}")
        self.device = device
        self.plan = plan = fit_groups(plan, device)
        self.dispatchers = [Dispatcher(one, force) for one in plan.plans]
        self.ladders = [_ladder(plan, dispatcher) for dispatcher in self.dispatchers]
        self.executables: dict[str, Executable] = {}
        self.chains: dict[Chain, Executable] = {}
        self.map_writer: Executable = None
        self.persistent: DeviceMemory | None = None
        self.state: DeviceMemory | None = None
        self.carrier: Carrier | None = None
        """Given if the state is carried by copies."""
        self.progress = "loading kernels"
        """How far its loading has come, for people to read."""

    def counting(self, activity: str, things: str) -> Progress:
        def note(done: int, total: int) -> None:
            self.progress = f"{activity} {done + 1} of {total} {things}"

        return note

    @property
    def has_caches(self) -> bool:
        return bool(self.plan.state and self.plan.state.caches)

    @property
    def staging_bytes(self) -> int:
        return max(plan.memory.user for plan in self.plan.plans)

    def build(self) -> None:
        """Hold the executables that the prepare stage and the dispatchers now name, and no others."""
        first = self.plan.plans[0]
        keys = [key for dispatcher in self.dispatchers for key in dispatcher.programs()]
        keys += [k.variants[k.choices[0].variant].program for k in first.kernels if k.stage == "prepare"]
        self.executables = self._build(keys)
        if any(program.maps for program in self.plan.programs.values()):
            (self.map_writer,) = self.device.programs.build([map_writer(self.plan.target)]).values()

    def _build(self, keys: Iterable[str]) -> dict[str, Executable]:
        programs = {key: self.plan.programs[key] for key in keys}
        # The longest first, so that no core is left with a long compilation at the end.
        ordered = sorted(programs.values(), key=lambda program: -len(program.source))
        built = self.device.programs.build(ordered, self.counting("compiling", "kernels"))
        return {key: built[program] for key, program in programs.items()}

    def build_chains(self) -> None:
        """Build the chains of the chosen variants. Where one does not build, its kernels are launched one by one."""
        chains = chains_for(self.plan, self.dispatchers)
        built = self.device.programs.attempt([c.program for c in chains], progress=self.counting("compiling", "chains"))
        for failure in built.values():
            if isinstance(failure, BuildFailed):
                log.warning("dropped a chain of kernels: %s", failure)
        self.chains = {c: built[c.program] for c in chains if not isinstance(built[c.program], BuildFailed)}

    def load_weights(self, queue: Queue, weights: Weights) -> None:
        self.progress = "preparing the weights"
        self.persistent = prepare(self.device, queue, self.plan, self.executables, weights)

    def allocate_state(self, queue: Queue) -> None:
        if (state := self.plan.state) is not None:
            self.state = DeviceMemory(self.device, queue, state.bytes, self.plan.target.max_buffer_bytes)
            self.carrier = Carrier(self.plan, self.state) if state.carried else None

    def free(self) -> None:
        """Give the memory of the weights and the state back. Every lane must have forgotten the model."""
        for region in (self.persistent, self.state):
            if region is not None:
                region.free()
        self.persistent = self.state = self.carrier = None


def _ladder(model: ModelPlan, dispatcher: Dispatcher) -> Ladder | None:
    """None where kernels do not read their sizes from memory, as in a plan that has no symbols."""
    if dispatcher.plan.sizes is None:
        return None
    if packing := dispatcher.plan.packing:
        return PackedLadder(packing, next(symbol.high for symbol in model.symbols if symbol.name == packing.length))
    deciding = dispatcher.symbols()
    return Ladder([symbol for symbol in model.symbols_of(dispatcher.plan) if symbol.name in deciding])
