"""How the service starts a child process, and how the child finds its parent and caps itself."""

import asyncio
import resource
import signal
import socket
import sys
from collections.abc import Sequence

from gpu_runtime.ipc.control import ControlChannel, Handlers
from service.errors import Unavailable, as_api_error


async def spawn(
    module: str, handlers: Handlers, inherit: Sequence[int] = ()
) -> tuple[asyncio.subprocess.Process, ControlChannel]:
    """Run `module` in a new process, which calls `join_parent` for its end of the channel."""
    process, connection = await start(module, inherit)
    return process, await _open(connection, handlers)


async def start(module: str, inherit: Sequence[int] = ()) -> tuple[asyncio.subprocess.Process, socket.socket]:
    """The same with a bare socket, whose other end the child gets from `connect_to_parent`."""
    ours, theirs = socket.socketpair()
    with theirs:
        descriptor = theirs.fileno()
        command = (sys.executable, "-P", "-m", module, str(descriptor))
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=(descriptor, *inherit), start_new_session=True
        )
    return process, ours


async def join_parent(handlers: Handlers) -> ControlChannel:
    return await _open(connect_to_parent(), handlers)


def connect_to_parent() -> socket.socket:
    """The parent decides when its children stop, so they ignore signals that a service manager sends to all of them."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    return connection


def lower_limit(limit: int, value: int) -> None:
    """Cap this process's use of a resource for good. A hard limit that is lower already stays."""
    ceiling = resource.getrlimit(limit)[1]
    resource.setrlimit(limit, (value if ceiling == resource.RLIM_INFINITY else min(value, ceiling),) * 2)


async def _open(connection: socket.socket, handlers: Handlers) -> ControlChannel:
    channel = ControlChannel(connection, handlers, _gone, as_api_error)
    await channel.open()
    return channel


def _gone() -> Unavailable:
    return Unavailable("the server is restarting; try again")
