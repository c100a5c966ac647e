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

    async def plan(self, name: str, version: str, html: bool, timed: bool) -> bytes:
        plan = await self._registry.plan(name, version)
        times = await self._time(name, version) if timed else None
        if html:
            return await asyncio.to_thread(lambda: plan_html(plan, name, times).encode())
        return await asyncio.to_thread(lambda: orjson.dumps(plan_json(plan, times)))

    async def _time(self, name: str, version: str) -> Times:
        catalog = self._registry.catalog
        entry = catalog.serving(name, version)
        if entry is None:
            raise catalog.refusal(name, version)
        async with self._timing:
            self._times = {other.key: self._times[other.key] for other in catalog if other.key in self._times}
            if entry.key not in self._times:
                self._times[entry.key] = Times(*await self._pool.profile(entry.key))
            return self._times[entry.key]
