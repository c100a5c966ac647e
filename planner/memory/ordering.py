"""Orders kernels so that few bytes are live at once."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from planner.ir.tensor import Tensor, bytes_of
from planner.ir.traversal import post_order
from planner.kernels.lowering import Lowered
from planner.memory.in_place import safe_pairs
from planner.memory.lifetimes import Lifetimes

_MOST_COMPARED = 32
_MOST_TRIALS = 48
"""Each trial of some joined kernels orders the whole plan, so their number must not grow with it."""


def lowest_peak_with(
    joined: Sequence[Lowered], kernels: list[Lowered], managed: Callable[[Tensor], bool]
) -> tuple[list[Lowered], Lifetimes]:
    """With `joined` kernels in the place of their stages, but for those that would raise the peak.

    One can, because it needs its first stage's inputs and its last stage's at the same time. A set that raises the
    peak is tried again in halves.
    """

    def ordered(chosen: Sequence[Lowered]) -> tuple[list[Lowered], Lifetimes]:
        return lowest_peak(with_joined(chosen, kernels), managed)

    best = ordered(())
    if not joined:
        return best
    limit, kept = best[1].peak(bytes_of), list[Lowered]()
    waiting, trials = deque([joined]), 0
    while waiting and trials < _MOST_TRIALS:
        some, trials = waiting.popleft(), trials + 1
        if (trial := ordered([*kept, *some]))[1].peak(bytes_of) <= limit:
            best, kept = trial, [*kept, *some]
        elif half := len(some) // 2:
            waiting += some[:half], some[half:]
    for kernel in set(joined).difference(kept):
        for stage in kernel.stages[:-1]:
            stage.group.stays_apart(kernel.spec.kind, "the arena would grow")
    return best


def with_joined(joined: Sequence[Lowered], kernels: Sequence[Lowered]) -> list[Lowered]:
    """Each joined kernel takes the place of its last stage."""
    earlier = {stage for kernel in joined for stage in kernel.stages[:-1]}
    ends = {kernel.stages[-1]: kernel for kernel in joined}
    return [ends.get(kernel, kernel) for kernel in kernels if kernel not in earlier]


def lowest_peak(kernels: list[Lowered], managed: Callable[[Tensor], bool]) -> tuple[list[Lowered], Lifetimes]:
    """The best of a few orders. The given one wins ties."""
    return min(orders(kernels, managed), key=lambda order: order[1].peak(bytes_of))


def orders(kernels: list[Lowered], managed: Callable[[Tensor], bool]) -> list[tuple[list[Lowered], Lifetimes]]:
    pairs = {kernel: safe_pairs(kernel) for kernel in _with_kept_stages(kernels) if not kernel.spec.keeps_stages}
    found = map(_with_kept_stages, (kernels, depth_first(kernels), _freeing_first(kernels, managed)))
    return [(order, Lifetimes.of(order, managed, pairs)) for order in found]


def _with_kept_stages(kernels: Sequence[Lowered]) -> list[Lowered]:
    """The joined kernel comes last, so its inputs outlive the stages, and the arena suffices for either form."""
    return [each for kernel in kernels for each in (*(kernel.stages if kernel.spec.keeps_stages else ()), kernel)]


def _dependencies(kernels: Sequence[Lowered]) -> dict[Lowered, list[Lowered]]:
    writers: dict[Tensor, list[Lowered]] = {}
    for kernel in kernels:
        for tensor in kernel.writes:
            writers.setdefault(tensor, []).append(kernel)
    return {k: list(dict.fromkeys(w for tensor in k.reads for w in writers.get(tensor, ()))) for k in kernels}


def depth_first(kernels: Sequence[Lowered]) -> list[Lowered]:
    """Each kernel as late as possible, finishing a long branch before starting a short one."""
    needs = _dependencies(kernels)
    position = {kernel: place for place, kernel in enumerate(kernels)}
    needed = {source for sources in needs.values() for source in sources}
    last = [kernel for kernel in kernels if kernel not in needed]
    return list(post_order(last, lambda kernel: sorted(needs[kernel], key=position.__getitem__, reverse=True)))


def _freeing_first(kernels: Sequence[Lowered], managed: Callable[[Tensor], bool]) -> list[Lowered]:
    """At each step, the kernel that adds the fewest bytes."""
    needs = _dependencies(kernels)
    waiting = {kernel: len(sources) for kernel, sources in needs.items()}
    followers: dict[Lowered, list[Lowered]] = {kernel: [] for kernel in kernels}
    for kernel, sources in needs.items():
        for source in sources:
            followers[source].append(kernel)
    readers = Counter(tensor for kernel in kernels for tensor in kernel.reads)

    def growth(kernel: Lowered) -> int:
        freed = sum(bytes_of(t) for t in kernel.reads if managed(t) and readers[t] == 1)
        return sum(bytes_of(t) for t in kernel.writes if managed(t)) - freed

    ordered = []
    ready = [kernel for kernel in reversed(kernels) if not waiting[kernel]]
    while ready:
        kernel = ready.pop(
            min(range(len(ready) - 1, max(len(ready) - _MOST_COMPARED, 0) - 1, -1), key=lambda i: growth(ready[i]))
        )
        ordered.append(kernel)
        readers.subtract(kernel.reads)
        for follower in followers[kernel]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
    return ordered
