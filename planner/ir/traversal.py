"""The one depth-first search, for expressions, tensors and kernels. It keeps its own stack, since graphs are deep."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def post_order(roots: Iterable[_Item], needs: Callable[[_Item], Sequence[_Item]]) -> Iterator[_Item]:
    """Each distinct item once, after all that it needs. Roots, and an item's needs, are taken in their order."""
    seen: set[_Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, ready = stack.pop()
        if ready:
            yield item
        elif item not in seen:
            seen.add(item)
            if needed := needs(item):
                stack.append((item, True))
                stack += [(other, False) for other in reversed(needed)]
            else:
                yield item
