"""The device memory behind one region of a plan: its weights, its workspace, its state, or the prepare stage's."""

from gpu_runtime.drivers.base import Address, Buffer, Device, Queue


class DeviceMemory:
    """Zeroed memory that a plan addresses by offset. It is several buffers where the device limits their size."""

    def __init__(self, device: Device, queue: Queue, size: int, buffer_bytes: int) -> None:
        self.size = size
        self.buffers: list[Buffer] = []
        self._device = device
        self._buffer_bytes = buffer_bytes
        try:
            for start in range(0, size, buffer_bytes):
                self.buffers.append(device.allocate(min(buffer_bytes, size - start)))
            self.fill(queue, 0)  # Drivers allocate at first touch, which must not be left to a request.
        except BaseException:
            self.free()
            raise

    def locate(self, offset: int) -> Address:
        if not self.buffers:
            return Address(None, 0)
        index = min(offset // self._buffer_bytes, len(self.buffers) - 1)  # An empty tensor can lie at the very end.
        return Address(self.buffers[index], offset - index * self._buffer_bytes)

    def fill(self, queue: Queue, byte: int) -> None:
        for buffer in self.buffers:
            queue.fill(buffer, byte)
        queue.finish()

    def free(self) -> None:
        self.size = 0
        while self.buffers:
            self._device.free(self.buffers.pop())
