"""A model's kernels with their arguments set, for one lane's workspace."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_runtime.drivers.base import Address, BoundKernel, Buffer, Launch, Queue
from gpu_runtime.engine.chaining import divide
from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.engine.model import Model
from planner import Plan
from planner.kernels.chain import Chain, ChainStep, counter_bytes
from planner.kernels.tensor_maps import MappedTensor, map_tables
from planner.plan import TENSOR_MAP_BYTES

_Key = tuple[int, int, int]
"""The plan's index, the kernel's position and the variant."""


class ProgramUse(NamedTuple):
    """A program, and the tensors that it is to be given."""

    plan: Plan
    program: str
    tensors: Sequence[str]


class BoundProgram(NamedTuple):
    call: BoundKernel
    maps: Address | None
    """Its tensor maps, which last as long as this does."""


class Binding:
    """It has the variants and the chains that the model had when it was made."""

    def __init__(self, model: Model, queue: Queue, workspace: DeviceMemory) -> None:
        assert model.persistent is not None
        self._model, self._queue, self._workspace, self._persistent = model, queue, workspace, model.persistent
        self._others: dict[_Key, BoundProgram] = {}
        """Variants that are launched but were not chosen, as by the tuner."""
        keys = {
            (index, position, variant): None
            for index, dispatcher in enumerate(model.dispatchers)
            for position, winners in dispatcher.winners.items()
            for variant in winners
            if dispatcher.plan.kernels[position].variants[variant].program in model.executables
        }
        self._chosen = dict(zip(keys, self.bind([self._use(*key) for key in keys]), strict=True))
        self._counters = Address(queue.reserve(counter_bytes(model.plan.target)) if model.chains else None, 0)
        maps = Address(next((bound.maps.buffer for bound in self._chosen.values() if bound.maps), None), 0)
        regions = self._persistent.locate(0), workspace.locate(0), maps, self._counters
        state = (model.state.locate(0),) if model.state else ()
        self._chain_calls = {
            chain: queue.bind(executable, regions + state if chain.takes_state else regions)
            for chain, executable in model.chains.items()
        }

    def locate(self, plan: Plan, tensor: str) -> Address:
        region, offset = plan.address(tensor)
        memory = {"workspace": self._workspace, "persistent": self._persistent, "state": self._model.state}[region]
        assert memory is not None
        return memory.locate(offset)

    def bind(self, uses: Sequence[ProgramUse]) -> list[BoundProgram]:
        """Their tensor maps lie in one buffer."""
        mapped = [list(self._mapped(use)) for use in uses]
        buffer, offset = self._write_maps([tensor for tensors in mapped for tensor in tensors]), 0
        bound = []
        for use, tensors in zip(uses, mapped, strict=True):
            maps = Address(buffer, offset) if tensors else None
            addresses = [self.locate(use.plan, name) for name in use.tensors] + ([maps] if maps else [])
            bound.append(BoundProgram(self._queue.bind(self._model.executables[use.program], addresses), maps))
            offset += len(tensors) * TENSOR_MAP_BYTES
        return bound

    def launch(self, index: int, dispatch: Dispatch) -> Launch:
        """The dispatch by itself."""
        key = index, dispatch.position, dispatch.variant
        if (bound := self._chosen.get(key) or self._others.get(key)) is None:
            bound = self._others[key] = self.bind([self._use(*key)])[0]
        return Launch(bound.call, dispatch.grid, dispatch.scalars)

    def launches(self, index: int, run: Sequence[Dispatch], dims: Dims) -> Iterator[Launch]:
        """A whole run at about this shape, with as many dispatches in chains as can be."""
        model = self._model.plan
        for chain, dispatches in divide(model, model.plans[index], list(self._chain_calls), run, dims):
            if chain is None:
                yield self.launch(index, dispatches[0])
            else:
                yield self._chain_launch(chain, [self._chain_step(index, dispatch) for dispatch in dispatches])

    def empty_chains(self) -> list[Launch]:
        """A launch of each chain that does nothing."""
        return [self._chain_launch(chain, ()) for chain in self._chain_calls]

    def _chain_launch(self, chain: Chain, steps: Sequence[ChainStep]) -> Launch:
        return Launch(self._chain_calls[chain], (chain.blocks, 1, 1), chain.table(steps))

    def _chain_step(self, index: int, dispatch: Dispatch) -> ChainStep:
        key = index, dispatch.position, dispatch.variant
        use, maps = self._use(*key), self._chosen[key].maps
        offsets = [use.plan.address(name)[1] for name in use.tensors] + ([maps.offset] if maps else [])
        return ChainStep(use.program, dispatch.grid[0], offsets, dispatch.scalars)

    def _use(self, index: int, position: int, variant: int) -> ProgramUse:
        plan = self._model.dispatchers[index].plan
        kernel = plan.kernels[position]
        return ProgramUse(plan, kernel.variants[variant].program, [argument.tensor for argument in kernel.arguments])

    def _mapped(self, use: ProgramUse) -> Iterator[MappedTensor]:
        for layout in self._model.plan.programs[use.program].maps:
            name = use.tensors[layout.argument]
            region, offset = use.plan.address(name)
            yield MappedTensor(layout, region == "persistent", offset, use.plan.placements[name].bytes)

    def _write_maps(self, tensors: Sequence[MappedTensor]) -> Buffer | None:
        if not tensors:
            return None
        queue, regions = self._queue, (self._persistent.locate(0), self._workspace.locate(0))
        buffer = queue.reserve(len(tensors) * TENSOR_MAP_BYTES)
        launches = [
            Launch(queue.bind(self._model.map_writer, (*regions, Address(buffer, offset))), (count, 1, 1), table)
            for offset, count, table in map_tables(tensors)
        ]
        queue.run(launches)
        return buffer
