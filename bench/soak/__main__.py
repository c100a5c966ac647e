"""Keep a server on loopback under mixed load and abuse, then check that it was never wrong and did not grow.

    python -m bench.soak [--minutes 10] [--cycles 100]

Clients send mixed models and shapes, as binary and JSON; bursts of mixed lengths, for packed batches; and large
tensors, some with timeouts too short to meet. Others repeat one shape, run sequences or stream generated text.
Meanwhile versions are swapped, workers are killed and clients hang up.
After that one model is loaded and unloaded many times. The exit status is 1 if any check fails.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.server import Server
from bench.soak.changes import Changes
from bench.soak.clients import Clients
from bench.soak.models import IDLE_SECONDS
from bench.soak.watched import Watched


def run(watched: Watched, clients: Clients, changes: Changes, seconds: float) -> None:
    stop = time.monotonic() + seconds

    def repeat(action: Callable[[], None], pause: float) -> None:
        while time.monotonic() + pause < stop:
            time.sleep(pause)
            action()

    jobs = [(clients.request, 0.0)] * 6 + [(clients.burst, 0.1), (clients.hang_up, 0.05)]
    jobs += [(clients.large_request, 0.02), (clients.repeats, 0.02)] * 2
    jobs += [(clients.sequence, 0.02), (clients.stream, 0.02)] * 3
    jobs += [(changes.swap, 2), (changes.swap_stateful, 5), (changes.kill_worker, min(30, seconds / 3))]
    jobs += [(watched.measure, 1)]
    with ThreadPoolExecutor(len(jobs)) as threads:
        for job in [threads.submit(repeat, *job) for job in jobs]:
            job.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cycles", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), "--frontends", 2) as server:
        watched = Watched(server)
        clients, changes = Clients(watched), Changes(watched)
        device_bytes = server.worker()["allocated_bytes"]
        run(watched, clients, changes, 60 * arguments.minutes)
        sound = all(watched.counts[what] for what in ("whole sequences", "whole streams"))
        sound &= watched.report(f"{arguments.minutes:g} minutes")
        packed = server.stats("packed")
        rows, batches = packed["inference_count"], packed["execution_count"]
        print(f"  {rows:,} rows of mixed lengths ran in {batches:,} batches")
        sound &= rows > batches
        while server.worker()["state"] != "ready":
            time.sleep(0.1)
        time.sleep(IDLE_SECONDS + 1)
        print(f"  {(live := watched.live_sequences())} slots are still taken")
        sound &= not live
        for _ in range(arguments.cycles):
            changes.cycle()
        sound &= watched.report(f"{arguments.cycles} cycles of unload and load")
        at_end, faults = server.worker()["allocated_bytes"], server.log.read_text().count("Traceback")
        print(f"device memory {device_bytes:,} bytes at the start, and {at_end:,} at the end; {faults} tracebacks")
        if faults:
            print(server.log.read_text()[-8000:])
    return int(not sound or at_end != device_bytes or faults > 0)


if __name__ == "__main__":
    sys.exit(main())
