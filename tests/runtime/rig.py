"""A real pool and a client, driven from tests."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import numpy as np

from gpu_runtime import Client, Pool, PoolSettings
from tests.runtime.plans import check_lookup, lookup, some_ids


def marked(marker, salt=0):
    """Ids that make a simulating driver act on the marker. If the run goes on, they are invalid input."""
    return np.array([[*np.frombuffer(marker, np.int32), salt]], np.int32)


def exists(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def rot(path, old, new):
    """Change some bytes as a failing disk would: in place, and with no trace in the file's size or times."""
    status, content = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.seek(content.index(old))
        file.write(new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


class Rig:
    def __init__(self, folder, cache, devices=("cpu",), **settings):
        self.folder = folder
        self.devices = devices
        self.pool = Pool(PoolSettings(devices=devices, cache=cache, **settings))
        self.plans, self.tables = {}, {}

    async def __aenter__(self):
        await self.pool.start()
        self.client = Client(self.pool.address)
        self.target = self.pool.targets[0]
        return self

    async def __aexit__(self, *_):
        await self.client.close()
        await self.pool.close()

    async def load(self, key, seed=0, entries=64, **options):
        self.tables[key] = seed, entries
        return await self.load_compiled(key, lookup(self.target, seed, entries, **options))

    async def load_compiled(self, key, compiled):
        compiled.save(self.folder / key)
        self.plans[key] = compiled.plan
        await self.pool.load(key, {self.target: self.folder / key})
        return compiled.plan

    async def send(self, key, ids, **options):
        return await self.client.infer(key, self.plans[key], {"ids": ids}, **options)

    async def ask(self, key, rows=1, length=3, seed=0, **options):
        """Send a request and check its answer."""
        ids = some_ids(rows, length, seed, self.tables[key][1])
        answer = await self.send(key, ids, **options)
        check_lookup(answer.outputs, ids, *self.tables[key])
        return answer

    async def status(self):
        return (await self.pool.status())[0]

    async def states(self):
        return {key: model.state for key, model in (await self.status()).models.items()}

    async def queued(self, count):
        async def reached():
            return (await self.status()).queued == count

        await until(reached)

    def running(self, worker=0):
        return len(self.client._table.entries[worker].activities())

    async def stall(self, key):
        """Occupy a lane for a second. Returns the task that does it."""
        before = sum(self.running(worker) for worker in range(len(self.client._table.entries)))

        async def hold():
            with contextlib.suppress(Exception):
                await self.send(key, marked(b"!!stall!", int.from_bytes(os.urandom(3))))

        task = asyncio.create_task(hold())
        await until(lambda: sum(self.running(worker) for worker in range(len(self.client._table.entries))) > before)
        return task
