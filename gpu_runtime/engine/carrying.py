"""State that is carried by copies: from the slots to a batch's inputs, and from its outputs back.

The workspace is the second buffer. A slot changes only in `commit`, so a batch that fails can be run again.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_runtime.drivers.base import Bytes, Pitched, Queue
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.engine.slots import Shape, Slot, StepShapes
from gpu_runtime.engine.user_memory import Copy, HostTensor
from planner import ModelPlan
from planner.plan.state import Carried


class Row(NamedTuple):
    """One sequence in a batch."""

    slot: Slot
    shapes: StepShapes
    sent: Mapping[str, Bytes]
    """The state that this step sets."""


class _Share(NamedTuple):
    """One row's bytes in a batch's tensor: `height` stretches of `width`, the first at `start`."""

    start: int
    width: int
    height: int

    def of(self, tensor: HostTensor) -> Bytes:
        return tensor.bytes.reshape(self.height, -1)[:, self.start : self.start + self.width]


class Carrier:
    """For each batch, `stage` comes before the lane sends it, `load` after that, and `commit` once it has succeeded."""

    def __init__(self, plan: ModelPlan, memory: DeviceMemory) -> None:
        assert plan.state is not None
        self._carried = plan.state.carried
        self._memory = memory
        self._input_axes = plan.batching.input_axes if plan.batching else {}
        self._output_axes = plan.batching.output_axes if plan.batching else {}
        self.inputs = frozenset(carried.input for carried in self._carried)
        replaced = {carried.input for carried in self._carried if carried.output}
        given = {size for port in plan.inputs if port.name not in replaced for size in port.shape}
        self._given_axes = {
            port.name: [axis for axis, size in enumerate(port.shape) if isinstance(size, int) or size in given]
            for port in plan.inputs
            if port.name in replaced
        }
        """The axes whose sizes a step cannot change."""

    def stage(self, inputs: Mapping[str, HostTensor], rows: Sequence[Row]) -> dict[str, list[Copy]]:
        """Place the state that is sent, or starts as zeros. Returns no copies for each input that has none of that."""
        writes: dict[str, list[Copy]] = {}
        for carried in self._carried:
            name = carried.input
            if all(name in row.slot.shapes and name not in row.sent for row in rows):
                writes[name] = []
                continue
            for row, share in self._input_shares(name, inputs[name], rows):
                if name in row.sent:
                    share.of(inputs[name])[...] = row.sent[name].reshape(share.height, share.width)
                elif name not in row.slot.shapes:
                    share.of(inputs[name]).fill(0)
        return writes

    def load(self, queue: Queue, inputs: Mapping[str, HostTensor], rows: Sequence[Row]) -> None:
        for carried in self._carried:
            name = carried.input
            for row, share in self._input_shares(name, inputs[name], rows):
                if name in row.slot.shapes and name not in row.sent:
                    self._copy(queue, carried, row.slot, inputs[name], share, to_slot=False)

    def commit(self, queue: Queue, outputs: Mapping[str, HostTensor], rows: Sequence[Row]) -> None:
        """State that outgrows its slot leaves only its shape there, for which the next step is refused."""
        for carried in self._carried:
            if carried.output is None:
                for row in rows:
                    self._keep(queue, carried, row)
                continue
            tensor = outputs[carried.output]
            shapes = [row.shapes.outputs.get(carried.output, tensor.array.shape) for row in rows]
            shares = _shares(tensor, shapes, self._output_axes.get(carried.output, 0))
            for row, shape, share in zip(rows, shapes, shares, strict=True):
                if 0 in shape and self._is_placeholder(carried.input, shape, row):
                    self._keep(queue, carried, row)
                    continue
                row.slot.shapes[carried.input] = shape
                if 0 < share.width * share.height <= carried.bytes:
                    self._copy(queue, carried, row.slot, tensor, share, to_slot=True)
        queue.finish()

    def _is_placeholder(self, name: str, shape: Shape, row: Row) -> bool:
        """An output with no rows, which no step could take. With it a merged decoder says that nothing has changed."""
        return any(shape[axis] == 0 < row.shapes.inputs[name][axis] for axis in self._given_axes[name])

    def _keep(self, queue: Queue, carried: Carried, row: Row) -> None:
        """The input stays as it was in this step."""
        if (sent := row.sent.get(carried.input)) is None:
            return
        row.slot.shapes[carried.input] = row.shapes.inputs[carried.input]
        buffer, offset = self._memory.locate(carried.offset + row.slot.number * carried.bytes)
        if buffer is not None and sent.size:
            queue.write(buffer, offset, sent)

    def _input_shares(self, name: str, tensor: HostTensor, rows: Sequence[Row]) -> list[tuple[Row, _Share]]:
        """Without the empty ones."""
        shares = _shares(tensor, [row.shapes.inputs[name] for row in rows], self._input_axes.get(name, 0))
        return [(row, share) for row, share in zip(rows, shares, strict=True) if share.width]

    def _copy(
        self, queue: Queue, carried: Carried, slot: Slot, tensor: HostTensor, share: _Share, to_slot: bool
    ) -> None:
        buffer, offset = self._memory.locate(carried.offset + slot.number * carried.bytes)
        assert buffer is not None
        start, width, height = share
        if tensor.copy is None:
            assert buffer.host is not None
            own = buffer.host[offset : offset + width * height].reshape(height, width)
            destination, source = (own, share.of(tensor)) if to_slot else (share.of(tensor), own)
            destination[...] = source
        else:
            kept = Pitched(buffer, offset, width)
            port = Pitched(tensor.copy[0], tensor.copy[1] + start, tensor.bytes.size // height)
            queue.copy(kept if to_slot else port, port if to_slot else kept, width, height)


def _shares(tensor: HostTensor, shapes: Sequence[Shape], axis: int) -> Iterator[_Share]:
    """Of tensors that are joined along an axis."""
    start = 0
    for shape in shapes:
        height = math.prod(shape[:axis])
        width = math.prod(shape[axis:]) * tensor.array.itemsize if height else 0
        yield _Share(start, width, height)
        start += width
