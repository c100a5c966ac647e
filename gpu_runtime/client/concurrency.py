"""Runs the parts of one request side by side, but not so many that other requests have to wait behind them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

Part = TypeVar("Part")


async def a_few_at_a_time(work: Callable[[Part], Awaitable[None]], parts: Sequence[Part], at_once: int) -> None:
    """The first failure stops the rest."""
    if len(parts) == 1:
        return await work(parts[0])
    remaining = iter(parts)

    async def drain() -> None:
        for part in remaining:
            await work(part)

    tasks = [asyncio.create_task(drain()) for _ in range(min(at_once, len(parts)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        while tasks:  # One that failed would form a cycle with this frame, and keep the request's memory.
            tasks.pop().cancel()
