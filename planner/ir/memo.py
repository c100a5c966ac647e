"""Caches of functions of expressions. Through its loads an expression holds a graph, and so a model's weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_clears: list[Callable[[], None]] = []


def remembered(function: Function) -> Function:
    """Keep recent results until a `forgetting` block ends."""
    cached = lru_cache(maxsize=1 << 14)(function)
    _clears.append(cached.cache_clear)
    return cast(Function, cached)


@contextmanager
def forgetting() -> Iterator[None]:
    """Around the work on one model, so that the process keeps nothing of it."""
    try:
        yield
    finally:
        for clear in _clears:
            clear()
