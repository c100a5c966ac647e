"""The server under a soak, and the record of what happens to it."""

import copy
import statistics
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import cast

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.server import Server

GROWTH = 1.05
"""Memory is level if the last quarter's is within this factor of the second's."""


class Watched:
    def __init__(self, server: Server) -> None:
        self._shared, self._own = server, threading.local()
        self.counts: Counter[str] = Counter()
        self.memory: list[tuple[int, int]] = []
        self._counting = threading.Lock()

    @property
    def server(self) -> Server:
        """With an HTTP client for this thread. In a shared one, a thread can close a socket that another is reading."""
        if not hasattr(self._own, "server"):
            self._own.server = copy.copy(self._shared)
            self._own.server.http = httpx.Client(base_url=self._shared.url, timeout=600, trust_env=False)
        return cast(Server, self._own.server)

    def count(self, what: str) -> None:
        with self._counting:
            self.counts[what] += 1

    def refused(self, status: int, body: bytes) -> None:
        if status == 503:
            time.sleep(0.1)
            self.count("503")
        else:
            print(status, body[:1000])
            self.count("failed")

    def measure(self) -> None:
        """The resident memory and open files of all the server's processes together, while it has all of them."""
        if self.server.worker()["state"] != "ready":
            return
        parent = psutil.Process(self.server.process.pid)
        with suppress(psutil.Error):
            family = [parent, *parent.children(recursive=True)]
            self.memory.append((sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)))

    def live_sequences(self) -> int:
        families = text_string_to_metric_families(self.server.http.get("/metrics").text)
        (gauge,) = (family for family in families if family.name == "fuseline_sequences")
        return int(sum(sample.value for sample in gauge.samples))

    def report(self, title: str) -> bool:
        """Print what has happened since the last report, and say whether all was well."""
        quarters = np.array_split(np.repeat(self.memory, 4, axis=0), 4)  # Even a single reading fills all four.
        (early, early_files), (late, late_files) = ([statistics.median(c) for c in quarters[i].T] for i in (1, 3))
        counts = Counter(dict.fromkeys(("right", "wrong", "hung", "failed"), 0))
        counts.update(self.counts)
        print(f"{title}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}")
        print(f"  memory {early / 2**20:.1f} MiB in the second quarter, and {late / 2**20:.1f} MiB in the last")
        print(f"  open files {early_files:.0f}, then {late_files:.0f}", flush=True)
        self.counts, self.memory = Counter(), []
        level = late <= GROWTH * early and late_files <= early_files + 8
        return level and counts["right"] > 0 and not (counts["wrong"] or counts["hung"] or counts["failed"])
