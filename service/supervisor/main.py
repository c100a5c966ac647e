"""Starts the server's parts in order, answers the frontends' calls, and drains at the end."""

import asyncio
import logging
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from gpu_runtime import Client, Pool, WorkerStatus
from gpu_runtime.drivers.nvidia import Readings, read_cards
from gpu_runtime.ipc.control import Handler, Handlers
from planner import Options
from service.errors import as_api_error
from service.model_files import scratch
from service.model_files.hub_layout import LocalModel
from service.settings import Settings
from service.store import open_store
from service.supervisor.frontends import Frontends
from service.supervisor.metrics import Metrics
from service.supervisor.models.explainer import Explainer
from service.supervisor.models.loader import Loader
from service.supervisor.models.registry import Registry
from service.supervisor.models.uploads import Uploads

log = logging.getLogger("service.supervisor")


async def serve(
    settings: Settings, models: Sequence[LocalModel], options: Options, repositories: Sequence[tuple[Path, str | None]]
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. `repositories` are in Triton's layout, each with a name or none."""
    _allow_open_files()
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, lambda: main.cancelling() or main.cancel())
    handlers: dict[str, Handler] = {}
    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as stack:
            scratch_root = stack.enter_context(scratch.scratch_root())
            frontends = Frontends(settings, handlers)
            stack.push_async_callback(frontends.close)
            await frontends.spawn()
            store = await asyncio.to_thread(open_store, settings.store)
            pool = await stack.enter_async_context(Pool(settings.pool_settings()))
            await frontends.spawn(pool.gpus)
            client = Client(pool.address)
            stack.push_async_callback(client.close)
            loader = Loader(settings, pool, client, scratch_root)
            registry = Registry(store, loader, frontends.publish, scratch_root)
            stack.push_async_callback(registry.close)
            uploads = Uploads(registry)
            metrics = Metrics(loader.planning_seconds)
            metrics.note_cards(await _cards(await pool.status()))
            handlers |= _handlers(pool, registry, uploads, frontends, metrics)

            await frontends.open(pool.address, scratch_root, lambda: registry.catalog)
            stack.push_async_callback(_drain, frontends, uploads, settings.drain_timeout)
            for worker in await pool.status():
                log.info("running on %s, through %s", worker.device, worker.driver)
            await registry.start(repositories)
            for model in models:
                await _add_local(registry, model, options)
            await frontends.declare_ready()
            grpc = f", and gRPC at {frontends.grpc_address}" if frontends.grpc_address else ""
            print(f"Fuseline is ready at {frontends.url}{grpc}", flush=True)
            await registry.watch(settings.sync_interval)


def _handlers(pool: Pool, registry: Registry, uploads: Uploads, frontends: Frontends, metrics: Metrics) -> Handlers:
    """What a frontend can ask of the supervisor."""

    async def scrape() -> bytes:
        workers = await pool.status()
        metrics.note_cards(await _cards(workers))
        return metrics.scrape(await frontends.ask("take_series"), registry.catalog, workers)

    return {
        "wake": registry.wake,
        "replan": registry.replan,
        "load": registry.load,
        "unload": registry.unload,
        "delete": registry.delete,
        "plan": Explainer(registry, pool).plan,
        "metrics": scrape,
        "upload": uploads.add,
        "change": uploads.change,
        "upload_status": uploads.status,
        "unfinished_uploads": uploads.unfinished,
        "workers": pool.status,
        "ask_frontends": frontends.ask,
    }


async def _cards(workers: Sequence[WorkerStatus]) -> list[Readings]:
    return await asyncio.to_thread(read_cards, {worker.pci_address for worker in workers if worker.pci_address})


async def _add_local(registry: Registry, model: LocalModel, options: Options) -> None:
    log.info("loading %s as %s", model.path, model.name)
    try:
        await registry.add_local(model, options)
    except Exception as error:
        refusal = as_api_error(error)
        raise type(refusal)(f"{model.path}: {refusal.message}") from None


async def _drain(frontends: Frontends, uploads: Uploads, seconds: float) -> None:
    log.info("stopping once the requests in flight are answered")
    deadline = time.monotonic() + seconds
    await frontends.drain(seconds)
    await uploads.close(deadline - time.monotonic())


def _allow_open_files() -> None:
    """The usual soft limit of 1024 is below the limit on connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16) if hard > 0 else 1 << 16), hard))
