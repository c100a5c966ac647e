"""From source to executable, by the shortest way: memory, then disk, then the compiler."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from gpu_runtime import host
from gpu_runtime.drivers import compile_farm
from gpu_runtime.drivers.cache import DiskCache, digest
from gpu_runtime.errors import BuildFailed
from planner.plan import Program

Compiler = Callable[[Program], bytes]
"""Source to binary. It is pickled, to run in other processes."""
Progress = Callable[[int, int], None]
"""Hears how many programs have been compiled, and how many must be."""

_KEPT_UNUSED = 256


class Programs:
    """The executables of one device. Models that have a program in common share its executable."""

    def __init__(self, compiler: Compiler, load: Callable[[Program, bytes], Any], binaries: DiskCache) -> None:
        self.loaded = 0
        self.compiled = 0
        """Those of `loaded` that were not on disk."""
        self._compiler = compiler
        self._load = load
        self._binaries = binaries
        self._live: weakref.WeakValueDictionary[Program, Any] = weakref.WeakValueDictionary()
        self._recent: deque[Any] = deque(maxlen=_KEPT_UNUSED)
        self._lock = threading.Lock()

    def build(self, programs: Iterable[Program], progress: Progress = lambda *_: None) -> dict[Program, Any]:
        """The executable of each program. Raises `BuildFailed`."""
        results = self.attempt(programs, progress=progress)
        for result in results.values():
            if isinstance(result, BuildFailed):
                raise result
        return results

    def attempt(
        self, programs: Iterable[Program], deadline: float = math.inf, progress: Progress = lambda *_: None
    ) -> dict[Program, Any]:
        """An executable or a `BuildFailed` for each program, in parallel and in the order given.

        Programs whose compilation has not begun at `deadline`, on the monotonic clock, are left out.
        """
        results = {program: self._live.get(program) for program in programs}
        missing = [program for program, result in results.items() if result is None]
        if missing:
            with ThreadPoolExecutor(host.cores(), "load") as threads:
                results.update(zip(missing, threads.map(self._from_disk, missing), strict=True))
                missing = [program for program in missing if results[program] is None]
                jobs = [compile_farm.submit(self._compiler, one, deadline) for one in missing]
                built = threads.map(self._from_source, missing, jobs)
                for done, program in enumerate(missing):
                    progress(done, len(missing))
                    results[program] = next(built)
        return {program: result for program, result in results.items() if result is not None}

    def _from_disk(self, program: Program) -> Any:
        binary = self._binaries.read(self._key(program))
        try:
            return None if binary is None else self._admit(program, binary)
        except BuildFailed:
            return None

    def _from_source(self, program: Program, job: Future[bytes]) -> Any:
        try:
            binary = job.result()
            executable = self._admit(program, binary)
        except CancelledError:
            return None
        except BuildFailed as failure:
            return failure
        with self._lock:
            self.compiled += 1
        self._binaries.write(self._key(program), binary)
        return executable

    def _admit(self, program: Program, binary: bytes) -> Any:
        executable = self._load(program, binary)
        with self._lock:
            self.loaded += 1
            self._live[program] = executable
            self._recent.append(executable)
        return executable

    def _key(self, program: Program) -> str:
        return digest(program.source, program.hopper)
