"""Helper processes that compile kernels, one for each core.

Threads would not do: OpenCL compilers hold a lock for the whole process. Helpers also keep the compiler's memory, and
its crashes, away from the worker. They start on demand and leave when idle, or when their parent does.
"""

import contextlib
import os
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection

from gpu_runtime import host
from gpu_runtime.errors import BuildFailed
from planner.plan import Program

IDLE_SECONDS = float(os.environ.get("FUSELINE_TEST_HELPER_SECONDS", 3))
"""Short, because an OpenCL helper holds a context, and so memory, on the device. Tests lengthen it."""
_COMPILE_SECONDS = 600.0
_THREAD_NAME = "compile"

_jobs: queue.SimpleQueue[tuple[Callable[[Program], bytes], Program, float, Future[bytes]] | None] = queue.SimpleQueue()
"""None ends a helper's wait for more work."""
_lock = threading.Lock()
_threads = 0
_unfinished = 0


def submit(compiler: Callable[[Program], bytes], program: Program, deadline: float) -> Future[bytes]:
    """The future may fail with `BuildFailed`. It is cancelled if no helper is free by `deadline`."""
    global _threads, _unfinished
    future: Future[bytes] = Future()
    with _lock:
        _jobs.put((compiler, program, deadline, future))
        _unfinished += 1
        if _threads < min(_unfinished, host.cores()):
            _threads += 1
            threading.Thread(target=_feed_helper, name=_THREAD_NAME, daemon=True).start()
    return future


def wait_for_helpers_to_exit() -> None:
    """Until they have finished their work and left. While one gives up its context, all launches are slower."""
    with _lock:
        for _ in range(_threads):
            _jobs.put(None)
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


def _feed_helper() -> None:
    """Feed one helper until there is nothing left to do."""
    global _threads, _unfinished
    helper = _Helper()
    while True:
        job = None
        with contextlib.suppress(queue.Empty):
            job = _jobs.get(timeout=IDLE_SECONDS)
        if job is None:
            with _lock:
                if _unfinished >= _threads:  # The other helpers could not take it all at once.
                    continue
                _threads -= 1
            helper.stop()
            return
        compiler, program, deadline, future = job
        if time.monotonic() > deadline:
            future.cancel()
        result = helper.compile(compiler, program) if future.set_running_or_notify_cancel() else None
        with _lock:
            _unfinished -= 1
        if isinstance(result, bytes):
            future.set_result(result)
        elif result is not None:
            future.set_exception(result)


class _Helper:
    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def compile(self, compiler: Callable[[Program], bytes], program: Program) -> bytes | BuildFailed:
        for _ in range(2):  # A helper can die for reasons that are not the kernel's.
            try:
                connection = self._connection()
                connection.send((compiler, program))
                if not connection.poll(_COMPILE_SECONDS):
                    self.stop()
                    return BuildFailed(f"kernel {program.entry} was still compiling after {_COMPILE_SECONDS:.0f} s")
                result: bytes | BuildFailed = connection.recv()
                return result
            except (EOFError, OSError):
                self.stop()
        return BuildFailed(f"the compiler crashed on kernel {program.entry}")

    def _connection(self) -> Connection:
        if self._running is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                command, environment = host.python_command("gpu_runtime.drivers.compile_helper", theirs.fileno())
                process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                self._running = process, Connection(ours.detach())
        return self._running[1]

    def stop(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()
