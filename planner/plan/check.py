"""The last line of defence: prove from a finished plan alone that running it cannot corrupt memory.

Lifetimes are worked out afresh from what kernels and uploads touch. Nothing here is shared with the code that fuses,
orders or packs.

Time runs in half steps. Uploads that precede kernel k happen at 2k, and the kernel runs at 2k + 1.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from planner.errors import UnsafePlan
from planner.plan.check_steps import check_steps
from planner.plan.records import Kernel, Placement, Plan
from planner.target import Target

_TOUCHES = {"prepare": ("prepare", "persistent"), "run": ("user", "aux", "persistent", "state")}


def check_plan(plan: Plan, target: Target) -> None:
    """Raise `UnsafePlan`, naming the first fault, unless the plan is safe to run on the target."""
    _once([tensor.name for tensor in plan.tensors], "the memory map")
    for tensor in plan.tensors:
        _check_placement(plan, tensor, target)
    for kernel in plan.kernels:
        _check_kernel(plan, kernel, target)
    _check_forms(plan)
    _check_caches(plan)
    histories = _replay(plan)
    _hold_across_trips(histories, check_steps(plan))
    _release_overwritten(plan, histories)
    _check_overlaps(plan, histories)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise UnsafePlan(fault)


def _once(names: list[str], where: str) -> None:
    for name, times in Counter(names).items():
        _require(times == 1, f"{where} lists {name!r} {times} times")


def _check_placement(plan: Plan, tensor: Placement, target: Target) -> None:
    name = tensor.name
    _require((tensor.memory == "alias") == (tensor.alias_of is not None), f"{name!r} is only half an alias")
    _require(tensor.offset >= 0 and tensor.bytes >= 0, f"{name!r} has a negative offset or size")
    if tensor.alias_of is not None:
        owner = plan.placements.get(tensor.alias_of)
        if owner is None or owner.memory == "alias":
            raise UnsafePlan(f"{name!r} is an alias of {tensor.alias_of!r}, which owns no memory")
        _require(tensor.offset + tensor.bytes <= owner.bytes, f"the alias {name!r} reaches outside {owner.name!r}")
    elif tensor.memory == "no_alloc":
        _require(tensor.bytes == 0, f"the no_alloc value {name!r} has bytes")
    elif tensor.bytes:
        end = tensor.offset + tensor.bytes
        _require(end <= getattr(plan.memory, tensor.memory), f"{name!r} ends outside {tensor.memory} memory")
        within = plan.address(name)[1] % target.max_buffer_bytes
        _require(within + tensor.bytes <= target.max_buffer_bytes, f"{name!r} crosses from one buffer into the next")


def _check_kernel(plan: Plan, kernel: Kernel, target: Target) -> None:
    _once([argument.tensor for argument in kernel.arguments], kernel.name)
    for name in kernel.internal:
        linked = plan.placements.get(name)
        _require(linked and linked.memory == "no_alloc", f"{name!r} is internal to {kernel.name} but is not no_alloc")
    _require(
        kernel.choices and all(0 <= choice.variant < len(kernel.variants) for choice in kernel.choices),
        f"{kernel.name} chooses a variant that it does not have",
    )
    pointers = len(kernel.arguments) * (16 if target.dialect == "opencl" else 8)
    needed = pointers + 4 * max(len(variant.scalars) for variant in kernel.variants)
    _require(
        needed <= target.max_argument_bytes,
        f"{kernel.name} has {needed} bytes of arguments, and the device takes {target.max_argument_bytes}",
    )


def _check_forms(plan: Plan) -> None:
    """The replay runs both forms of a fusion. Each must also do by itself."""

    def touched(kernels: Iterable[Kernel], writes: bool) -> set[str]:
        tensors = (plan.placements.get(a.tensor) for k in kernels for a in k.arguments if a.writes == writes)
        return {tensor.alias_of or tensor.name for tensor in tensors if tensor}

    for position, joined in enumerate(plan.kernels):
        if not any(variant.apart for variant in joined.variants):
            continue
        span = plan.stages_of(position)
        apart = plan.kernels[max(span.start, 0) : position]
        plain = all(kernel.stage == "run" and not kernel.stages for kernel in apart)
        _require(plain and 0 < len(apart) == len(span), f"{joined.name} does not follow its stages")
        results, made = touched([joined], True), touched(apart, True)
        _require(results <= made, f"{joined.name} has a result that its stages lack")
        _require(made.isdisjoint(touched([joined], False)), f"{joined.name} reads a result of its stages")
        needed = touched(plan.kernels[position + 1 :], False) | {port.tensor for port in plan.outputs}
        _require(needed.isdisjoint(made - results), f"{joined.name} lacks a result of its stages that is read later")


def _check_caches(plan: Plan) -> None:
    """One kernel appends to each. The replay then finds any reader that comes before it."""
    caches = {tensor.name: tensor for tensor in plan.tensors if tensor.memory == "state"}
    if not caches:
        return
    packing = plan.packing
    if packing is None or packing.slots is None or packing.pasts is None or plan.steps:
        raise UnsafePlan("a plan with caches must be one run of a packed batch, with tables of slots and pasts")
    appends: Counter[str] = Counter()
    for kernel in plan.kernels:
        reads = {argument.tensor for argument in kernel.arguments if not argument.writes}
        for argument in (argument for argument in kernel.arguments if argument.tensor in caches):
            appends[argument.tensor] += argument.writes
            one_slot = caches[argument.tensor].shape[0] == 1
            told = (one_slot or packing.slots in reads) and (packing.pasts in reads or not argument.writes)
            _require(told, f"{kernel.name} uses the cache {argument.tensor!r} without the tables of slots and pasts")
    for name, cache in caches.items():
        _require(appends[name] == 1, f"{appends[name]} kernels append to the cache {name!r}")
        slots = cache.shape[0]
        _require(isinstance(slots, int) and slots >= packing.most_rows, f"{name!r} has no slot for each row")
    for tensor in plan.tensors:
        _require(tensor.alias_of not in caches, f"{tensor.name!r} is an alias of a cache")
        _require(not tensor.overwrites or tensor.name not in caches, f"the cache {tensor.name!r} takes another's bytes")


@dataclass
class _History:
    """What has happened to a tensor that owns memory. It holds its bytes from `born` to `dies`, inclusive."""

    tensor: Placement
    born: int
    dies: int
    last_written: int = -1
    written: list[int] = field(default_factory=list)
    """The edges of the byte ranges that hold values: from, to, from, to."""
    inputs: list[tuple[int, int]] = field(default_factory=list)
    uses: list[tuple[int, int, int]] = field(default_factory=list)
    """The time of each, and the range of bytes that it keeps alive."""

    def pieces(self) -> Iterator[tuple[int, int, int, int]]:
        """Each range of bytes that is always used as a whole, and the first and last time at which it is held."""
        edges = sorted({edge for _, *ends in self.uses for edge in ends})
        first, last = self.uses[0][0], self.uses[-1][0]
        for low, high in pairwise(edges):
            if times := [time for time, start, end in self.uses if start <= low and high <= end]:
                born, dies = times[0], times[-1]
                yield low, high, self.born if born == first else born, self.dies if dies == last else dies

    def write(self, low: int, high: int, time: int, who: str) -> None:
        if low == high:
            return
        clobbers = any(low < end and start < high for start, end in self.inputs)
        _require(not clobbers, f"{who} writes {self.tensor.name!r}, which holds an input")
        left, right = bisect_left(self.written, low), bisect_right(self.written, high)
        self.written[left:right] = [low][left % 2 :] + [high][right % 2 :]
        self.last_written = time

    def read(self, low: int, high: int, time: int, who: str) -> None:
        position = bisect_right(self.written, low)
        covered = low == high or (position % 2 and high <= self.written[position])
        _require(covered, f"{who} reads {self.tensor.name!r} before all of it is written")


def _replay(plan: Plan) -> dict[str, _History]:
    """Walk through a load and a run, checking each access, and return the history of each owner that was touched."""
    histories: dict[str, _History] = {}

    def touch(
        name: str, time: int, who: str, classes: tuple[str, ...], part: tuple[int, int] | None = None
    ) -> tuple[_History, int, int]:
        _require(name in plan.placements, f"{who} uses {name!r}, which is not in the memory map")
        tensor = plan.placements[name]
        owner = plan.placements[name if tensor.alias_of is None else tensor.alias_of]
        _require(owner.memory != "no_alloc", f"the no_alloc value {owner.name!r} leaves its kernel for {who}")
        _require(owner.memory in classes, f"{who} touches {name!r}, which is in {owner.memory} memory")
        history = histories.setdefault(owner.name, _History(owner, time, time))
        history.dies = time
        history.uses.append((time, *(part or (0, owner.bytes))))
        if part:
            _require(tensor.memory == "aux" and not plan.steps, f"{who} may not use only a part of {name!r}")
            _require(0 <= part[0] < part[1] <= tensor.bytes, f"{who} uses a part that lies outside {name!r}")
            return history, *part
        low = 0 if tensor is owner else tensor.offset
        return history, low, low + tensor.bytes

    def launch(position: int) -> None:
        kernel, time = plan.kernels[position], 2 * position + 1
        who = f"{kernel.stage} kernel {kernel.name}"
        for argument in sorted(kernel.arguments, key=lambda argument: argument.writes):
            history, low, high = touch(argument.tensor, time, who, _TOUCHES[kernel.stage], argument.part)
            owner = history.tensor
            if argument.writes:
                _require(
                    (kernel.stage, owner.memory) != ("run", "persistent"), f"{who} writes the weight {owner.name!r}"
                )
            (history.write if argument.writes else history.read)(low, high, time, who)
            if owner.memory in ("aux", "prepare"):
                _require(owner.first <= position <= owner.last, f"{who} uses {owner.name!r} outside its lifetime")

    preparing = sum(kernel.stage == "prepare" for kernel in plan.kernels)
    _require(all(kernel.stage == "run" for kernel in plan.kernels[preparing:]), "a prepare kernel follows a run kernel")
    loaded, finished = 2 * preparing, 2 * len(plan.kernels) + 1

    uploads = sorted(plan.uploads, key=lambda upload: upload.before)[::-1]
    for position in range(preparing + 1):
        while uploads and min(uploads[-1].before, preparing) <= position:
            upload = uploads.pop()
            history, low, high = touch(upload.tensor, 2 * position, "an upload", _TOUCHES["prepare"])
            _require(0 <= upload.bytes <= high - low, f"an upload overruns {upload.tensor!r}")
            history.write(low, low + upload.bytes, 2 * position, "an upload")
        if position < preparing:
            launch(position)

    given = [(port.tensor, f"input {port.name!r}") for port in plan.inputs]
    given += [(plan.status, "the status")] if plan.status is not None else []
    given += [(plan.sizes, "the sizes")] if plan.sizes is not None else []
    given += [(table, "a table of rows") for table in plan.packing.tables] if plan.packing else []
    for name, who in given:
        history, low, high = touch(name, loaded, who, ("user",))
        history.write(low, high, loaded, who)
        if name != plan.status:
            history.inputs.append((low, high))
    for position in range(preparing, len(plan.kernels)):
        launch(position)
    for name, who in given + [(port.tensor, f"output {port.name!r}") for port in plan.outputs]:
        history, low, high = touch(name, finished, who, ("user", "persistent"))
        history.read(low, high, finished, who)

    for history in histories.values():
        if history.tensor.memory == "persistent":
            history.dies = finished
        elif history.tensor.memory == "state":
            history.born, history.dies = 0, finished
    return histories


def _hold_across_trips(histories: dict[str, _History], loops: list[tuple[int, int]]) -> None:
    """What enters or leaves a loop must survive every kernel of it, since a trip may follow any other."""
    for history in histories.values():
        born, dies = history.born, history.dies
        for start, end in ((2 * first, 2 * last + 2) for first, last in loops):
            if born <= start < dies or born < end <= dies:
                history.born, history.dies = min(history.born, start), max(history.dies, end)


def _release_overwritten(plan: Plan, histories: dict[str, _History]) -> None:
    """Where a result lawfully takes over a dying tensor's bytes, end the old one's life half a step early."""
    released = []
    for name, new in histories.items():
        if new.tensor.overwrites is None:
            continue
        old = histories.get(new.tensor.overwrites)
        fault = f"{name!r} overwrites {new.tensor.overwrites!r}, which"
        if old is None or old.dies != new.born or old.last_written == new.born or new.born % 2 == 0:
            raise UnsafePlan(f"{fault} is not read for the last time by the kernel that first writes it")
        same = (plan.address(name), new.tensor.bytes) == (plan.address(old.tensor.name), old.tensor.bytes)
        _require(same, f"{fault} has another address or size")
        released.append((old, new.born - 1))
    for old, time in released:
        old.dies = time


def _check_overlaps(plan: Plan, histories: dict[str, _History]) -> None:
    """Sweep through time with the live tensors in order of address. A newcomer can only collide with a neighbour."""
    events = []
    for name, history in histories.items():
        for low, high, born, dies in history.pieces():
            region, address = plan.address(name)
            extent = (region, address + low, address + high, name)
            events += [(born, False, extent), (dies, True, extent)]
    live: list[tuple[str, int, int, str]] = []
    for _, leaving, extent in sorted(events):
        position = bisect_left(live, extent)
        if leaving:
            del live[position]
            continue
        for other in live[max(position - 1, 0) : position + 1]:
            if other[0] == extent[0] and other[1] < extent[2] and extent[1] < other[2]:
                raise UnsafePlan(
                    f"{extent[3]!r} and {other[3]!r} overlap in the {extent[0]} region while both are live"
                )
        insort(live, extent)
