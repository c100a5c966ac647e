"""A model's kernels with their arguments set, for one lane's workspace."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_runtime.drivers.base import Address, Buffer, Call, Launch, Queue
from gpu_runtime.engine.chaining import divide
from gpu_runtime.engine.memory import Region
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.schedule import Dims, Step
from planner import Plan
from planner.kernels.chain import Chain, Link
from planner.kernels.tensor_maps import MappedTensor, map_tables
from planner.plan import COUNTER_BYTES, TENSOR_MAP_BYTES

_Key = tuple[int, int, int]
"""The plan's index, the kernel's position and the variant."""


class Use(NamedTuple):
    """A program, and the tensors that it is to be given."""

    plan: Plan
    program: str
    tensors: Sequence[str]


class Bound(NamedTuple):
    call: Call
    maps: Address | None
    """Its tensor maps, which last as long as this does."""


class Binding:
    """It has the variants and the chains that the model had when it was made."""

    def __init__(self, model: Model, queue: Queue, workspace: Region) -> None:
        assert model.persistent is not None
        self._model, self._queue, self._workspace, self._persistent = model, queue, workspace, model.persistent
        self._others: dict[_Key, Bound] = {}
        """Variants that are launched but were not chosen, as by the tuner."""
        keys = {
            (index, position, variant): None
            for index, schedule in enumerate(model.schedules)
            for position, winners in schedule.winners.items()
            for variant in winners
            if schedule.plan.kernels[position].variants[variant].program in model.executables
        }
        self._chosen = dict(zip(keys, self.bind([self._use(*key) for key in keys]), strict=True))
        self._counters = Address(queue.reserve(COUNTER_BYTES) if model.chains else None, 0)
        maps = Address(next((bound.maps.buffer for bound in self._chosen.values() if bound.maps), None), 0)
        regions = self._persistent.locate(0), workspace.locate(0), maps, self._counters
        self._chain_calls = {chain: queue.bind(executable, regions) for chain, executable in model.chains.items()}

    def locate(self, plan: Plan, tensor: str) -> Address:
        region, offset = plan.address(tensor)
        assert region != "prepare"
        return (self._workspace if region == "workspace" else self._persistent).locate(offset)

    def bind(self, uses: Sequence[Use]) -> list[Bound]:
        """Their tensor maps lie in one buffer."""
        mapped = [list(self._mapped(use)) for use in uses]
        buffer, offset = self._write_maps([tensor for tensors in mapped for tensor in tensors]), 0
        bound = []
        for use, tensors in zip(uses, mapped, strict=True):
            maps = Address(buffer, offset) if tensors else None
            addresses = [self.locate(use.plan, name) for name in use.tensors] + ([maps] if maps else [])
            bound.append(Bound(self._queue.bind(self._model.executables[use.program], addresses), maps))
            offset += len(tensors) * TENSOR_MAP_BYTES
        return bound

    def launch(self, index: int, step: Step) -> Launch:
        """The step by itself."""
        key = index, step.position, step.variant
        if (bound := self._chosen.get(key) or self._others.get(key)) is None:
            bound = self._others[key] = self.bind([self._use(*key)])[0]
        return Launch(bound.call, step.grid, step.scalars)

    def launches(self, index: int, dims: Dims) -> Iterator[Launch]:
        """A whole run, with as many steps in chains as can be."""
        model, schedule = self._model, self._model.schedules[index]
        for chain, steps in divide(model.plan, schedule.plan, list(self._chain_calls), schedule.steps(dims), dims):
            if chain is None:
                yield self.launch(index, steps[0])
            else:
                yield self._chain_launch(chain, [self._link(index, step) for step in steps])

    def empty_chains(self) -> list[Launch]:
        """A launch of each chain that does nothing."""
        return [self._chain_launch(chain, ()) for chain in self._chain_calls]

    def _chain_launch(self, chain: Chain, links: Sequence[Link]) -> Launch:
        return Launch(self._chain_calls[chain], (chain.blocks, 1, 1), chain.table(links))

    def _link(self, index: int, step: Step) -> Link:
        key = index, step.position, step.variant
        use, maps = self._use(*key), self._chosen[key].maps
        offsets = [use.plan.address(name)[1] for name in use.tensors] + ([maps.offset] if maps else [])
        return Link(use.program, step.grid[0], offsets, step.scalars)

    def _use(self, index: int, position: int, variant: int) -> Use:
        plan = self._model.schedules[index].plan
        kernel = plan.kernels[position]
        return Use(plan, kernel.variants[variant].program, [argument.tensor for argument in kernel.arguments])

    def _mapped(self, use: Use) -> Iterator[MappedTensor]:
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
