"""A served version's plan as JSON or as a page, with its kernels' times if they are asked for."""

import asyncio

import orjson

from gpu_runtime import Pool
from planner.explain import Times, plan_html, plan_json
from service.supervisor.models.registry import Registry


class Explainer:
    def __init__(self, registry: Registry, pool: Pool) -> None:
        self._registry = registry
        self._pool = pool
        self._measurements: dict[str, asyncio.Task[Times]] = {}
        """Those under way, by the pool's key. Timing takes a lane, so callers share one, and models take turns."""
        self._timing = asyncio.Lock()

    async def plan(self, name: str, version: str, html: bool, timed: bool, of_task: bool) -> bytes:
        key, plan = await self._registry.plan(name, version, of_task)
        times = await self._time(key) if timed else None
        if html:
            return await asyncio.to_thread(lambda: plan_html(plan, name, times).encode())
        return await asyncio.to_thread(lambda: orjson.dumps(plan_json(plan, times)))

    async def _time(self, key: str) -> Times:
        if key not in self._measurements:
            self._measurements[key] = asyncio.create_task(self._measure(key))
        return await asyncio.shield(self._measurements[key])

    async def _measure(self, key: str) -> Times:
        try:
            async with self._timing:
                return Times(*await self._pool.profile(key))
        finally:
            del self._measurements[key]
