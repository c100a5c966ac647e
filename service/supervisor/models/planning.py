"""Runs the planner in a child process, so that no file can take the server's time or memory."""

import asyncio
import json
import os
import pickle
import re
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from planner import Options, Target
from service.errors import ApiError, Unsupported
from service.model_files import scratch
from service.model_files.files import Files, beside
from service.settings import Settings

_AT_ONCE = 2
_COPIES_OF_THE_MODEL = 6
_LONGEST_MESSAGE = 8000
_REFUSALS = {refusal.status: refusal for refusal in ApiError.__subclasses__()}


class Planning:
    def __init__(self, settings: Settings, scratch_root: Path) -> None:
        self._settings = settings
        self._scratch = scratch_root
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def local_files(self, model: Path) -> Files:
        """A model on this machine, with the data files that it names."""
        return beside(model, await self._run("locate", (model,), model.stat().st_size))

    async def plan(self, files: Files, options: Options, folders: Mapping[Target, Path], check: bool) -> None:
        async with scratch.staging(self._scratch) as folder:
            size = sum(path.stat().st_size for path in files.values())
            await self._run("plan", (files, folder, options, folders, check), size)

    async def _run(self, job: str, arguments: tuple[object, ...], model_bytes: int) -> Any:
        seconds = self._settings.plan_timeout
        memory = self._settings.plan_memory + _COPIES_OF_THE_MODEL * model_bytes
        async with self._turns:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "service.supervisor.planning_child.main"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=_environment(),
                start_new_session=True,
            )
            assert child.stdin and child.stdout
            try:
                child.stdin.write(pickle.dumps((job, arguments, memory, seconds)))
                output = await child.stdout.read()
                status = await child.wait()
            finally:
                child.stdin.close()
                with suppress(ProcessLookupError):
                    child.kill()
        if status == -signal.SIGALRM:
            raise Unsupported(f"planning took more than {seconds:g} s; simplify the model, or raise --plan-timeout")
        if status != 0:
            raise Unsupported(
                f"the planner stopped on this model, most likely for want of more than {memory} bytes of memory; "
                "lower the model's bounds with max, or raise --plan-memory"
            )
        answer = json.loads(output)
        if "error" in answer:
            message = re.sub(rf"{re.escape(str(self._scratch))}/\w+/?", "", answer["error"])
            raise _REFUSALS.get(answer["status"], ApiError)(message[:_LONGEST_MESSAGE])
        return answer["result"]


def _environment() -> dict[str, str]:
    """Without secrets, and with few BLAS threads, each of which counts against the cap on memory."""
    kept = {name: value for name, value in os.environ.items() if not re.search("KEY|SECRET|TOKEN|PASSWORD", name)}
    return {"OPENBLAS_NUM_THREADS": "2"} | kept
