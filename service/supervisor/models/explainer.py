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
        self._times: dict[str, Times] = {}
        """By the pool's key. Timing takes a lane from requests, so it is done once for each version, one at a time."""
        self._timing = asyncio.Lock()

    async def plan(self, name: str, version: str, html: bool, timed: bool, of_task: bool) -> bytes:
        key, plan = await self._registry.plan(name, version, of_task)
        times = await self._time(key) if timed else None
        if html:
            return await asyncio.to_thread(lambda: plan_html(plan, name, times).encode())
        return await asyncio.to_thread(lambda: orjson.dumps(plan_json(plan, times)))

    async def _time(self, key: str) -> Times:
        async with self._timing:
            served = {other for entry in self._registry.catalog for other in entry.keys}
            self._times = {other: times for other, times in self._times.items() if other in served}
            if key not in self._times:
                self._times[key] = Times(*await self._pool.profile(key))
            return self._times[key]
