"""What the cases of one run share: its arguments, its servers, its verdicts and its limits."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from bench.server import Server, free_ports

_ROOT = Path(__file__).parents[2]


class Run:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments = folder, arguments
        self.missed = False
        self._started = time.monotonic()

    def announce(self, title: str) -> None:
        print(f"{title} (at {time.monotonic() - self._started:.0f} s)", flush=True)

    def expect(self, holds: bool, claim: str) -> None:
        print(f"  {'met   ' if holds else 'MISSED'} {claim}", flush=True)
        self.missed |= not holds

    def server(self, *flags: object) -> Server:
        flags += ("--device", self.arguments.device) if self.arguments.device else ()
        return Server(Path(tempfile.mkdtemp(dir=self.folder)), *flags)

    @contextmanager
    def peer(self, kind: str, *arguments: object, processes: int = 1) -> Iterator[int]:
        """The port of one of the servers in `peers.py`, once all its processes listen."""
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "bench.load.peers", kind, *map(str, (port, *arguments))]
        # In a session of its own, as Fuseline is: Linux shares out the cores by session.
        start = partial(subprocess.Popen, command, cwd=_ROOT, start_new_session=True)
        with ExitStack() as stack:
            children = [stack.enter_context(start()) for _ in range(processes)]
            for child in children:
                stack.callback(child.terminate)
            for child in children:
                while port not in _ports_of(child.pid):
                    if child.poll() is not None:
                        raise RuntimeError(f"the {kind} server did not start")
                    time.sleep(0.05)
            yield port


def _ports_of(pid: int) -> set[int]:
    process = psutil.Process(pid)
    connections = getattr(process, "net_connections", None) or process.connections  # Renamed in psutil 6.
    return {end.laddr.port for end in connections("tcp") if end.status == psutil.CONN_LISTEN}
