"""The supervisor's side of the frontends: their ports, their processes, and keeping them in step."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from gpu_runtime.host import keep_to, own_cores
from gpu_runtime.ipc.control import ControlChannel, Handlers
from service import children
from service.catalog import Entry
from service.errors import ApiError, Unavailable
from service.settings import Settings

log = logging.getLogger("service.frontends")

_BACKLOG = 4096
_SILENT_SECONDS = 30


@dataclass(eq=False)
class _Process:
    process: asyncio.subprocess.Process
    channel: ControlChannel
    listeners: list[socket.socket]


class Frontends:
    """Each has a listening socket of its own on each HTTP port, so the kernel spreads connections evenly among them.

    The supervisor keeps the sockets open, so connections wait in the backlog while a frontend is being replaced.
    """

    def __init__(self, settings: Settings, handlers: Handlers) -> None:
        self._given = self._settings = settings
        self._handlers = handlers
        self._phase = "starting"
        self._spawned: list[_Process] = []
        self._joined: set[_Process] = set()
        self._keepers: list[asyncio.Task[None]] = []
        with _claim(settings.host, settings.port, "--port") as probe:
            address, family = probe.getsockname(), probe.family
            with ExitStack() as claims:
                for flag, port in (("--grpc-port", settings.grpc_port), ("--metrics-port", settings.metrics_port)):
                    if port:
                        claims.enter_context(_claim(address[0], port, flag))
        self._addresses = [(address[0], port) for port in (address[1], settings.metrics_port) if port]
        self._listen = partial(
            socket.create_server,
            family=family,
            backlog=_BACKLOG,
            reuse_port=settings.fitted_to(gpus=1).frontends > 1,
            dualstack_ipv6=address[0] == "::",
        )
        self._listeners: list[list[socket.socket]] = []
        host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        self.url = f"{'https' if settings.tls_cert else 'http'}://{host}:{address[1]}"
        self.grpc_address = f"{host}:{settings.grpc_port}" if settings.grpc_port else None

    async def spawn(self, gpus: int = 0) -> None:
        """Start those processes that are missing. Called before the workers start too, so that imports overlap."""
        self._settings = self._given.fitted_to(gpus)
        while len(self._spawned) < self._settings.frontends:
            self._listeners.append([self._listen(address) for address in self._addresses])
            self._spawned.append(await self._spawn(self._listeners[-1]))

    async def open(self, pool_address: str, scratch_root: Path, entries: Callable[[], Iterable[Entry]]) -> None:
        """Take connections from now on, and replace any frontend that dies."""

        async def join(frontend: _Process) -> None:
            await frontend.channel.call("configure", self._settings, pool_address, scratch_root)
            self._joined.add(frontend)
            await frontend.channel.call("update", [(entry.name, entry.version, entry) for entry in entries()])
            await frontend.channel.call("set_phase", self._phase)
            await frontend.channel.call("listen", _descriptors(frontend.listeners), self.grpc_address)
            if self._settings.frontends > 1 and (taken := self._given.lane_cores()):
                keep_to(frontend.process.pid, set(own_cores()) - taken)

        async def keep(position: int) -> None:
            while True:
                frontend = self._spawned[position]
                status = await frontend.process.wait()
                self._joined.discard(frontend)
                log.error("frontend %d stopped with status %d; starting another", frontend.process.pid, status)
                try:
                    self._spawned[position] = await self._spawn(frontend.listeners)
                    await join(self._spawned[position])
                except (ApiError, OSError):
                    _kill(self._spawned[position])
                    await asyncio.sleep(1)

        try:
            await asyncio.gather(*map(join, self._spawned))
        except ApiError:
            raise Unavailable("a frontend could not start; the lines above say why") from None
        self._keepers = [asyncio.create_task(keep(position)) for position in range(len(self._spawned))]

    async def publish(self, name: str, version: str, entry: Entry | None) -> None:
        await self.ask("update", [(name, version, entry)])

    async def declare_ready(self) -> None:
        self._phase = "serving"
        await self.ask("set_phase", self._phase)

    async def ask(self, method: str, *arguments: object, seconds: float = _SILENT_SECONDS) -> list[Any]:
        """The answers of all frontends that live. One that stays silent is killed, as it could serve a stale model."""

        async def ask_one(frontend: _Process) -> list[Any]:
            try:
                async with asyncio.timeout(seconds):
                    return [await frontend.channel.call(method, *arguments)]
            except (TimeoutError, Unavailable):
                _kill(frontend)
                return []

        return [answer for answers in await asyncio.gather(*map(ask_one, self._joined)) for answer in answers]

    async def drain(self, seconds: float) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for listener in chain(*self._listeners):
            listener.close()
        await self.ask("drain", seconds, seconds=seconds + 2)

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for frontend in self._spawned:
            _kill(frontend)
            await frontend.process.wait()
        for listener in chain(*self._listeners):
            listener.close()

    async def _spawn(self, listeners: list[socket.socket]) -> _Process:
        # Frontends start helpers by exec, for which gRPC's handling of a bare fork is only in the way.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        process, channel = await children.spawn("service.frontend.main", self._handlers, _descriptors(listeners))
        return _Process(process, channel, listeners)


def _descriptors(listeners: list[socket.socket]) -> list[int]:
    return [listener.fileno() for listener in listeners]


def _claim(host: str, port: int, flag: str) -> socket.socket:
    """Bind without sharing, so that a second server on the same port fails instead of taking half the traffic."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        return socket.create_server(address[:2], family=family)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise Unavailable(f"cannot listen on {host}:{port}: {cause}; choose another {flag} or --host") from None


def _kill(frontend: _Process) -> None:
    with suppress(ProcessLookupError):
        frontend.process.kill()
