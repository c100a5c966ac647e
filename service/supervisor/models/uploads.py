"""Uploads whose bytes have arrived, and how far each has come. Clients that do not wait poll these."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from planner import Options
from service.catalog import Entry, Report, UploadStage, UploadStatus
from service.errors import ApiError, NotFound, Unavailable, as_api_error, quote
from service.model_files import scratch
from service.model_files.files import Files
from service.supervisor.models.registry import Registry

_PENDING = 32
_REMEMBERED = 256


class Uploads:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._uploads: dict[str, UploadStatus] = {}
        self._tasks: set[asyncio.Task[Entry | ApiError]] = set()

    async def add(self, name: str, folder: Path, files: Files, options: Options, wait: bool) -> Entry | UploadStatus:
        """Take the files' folder out of the caller's hands. The work goes on whether or not anyone waits."""
        upload = self._admit(name)
        ours = folder.rename(folder.with_name(upload.id))
        files = {key: ours / path.relative_to(folder) for key, path in files.items()}

        async def work(report: Report) -> Entry:
            try:
                return await self._registry.add(name, files, options, report)
            finally:
                await asyncio.to_thread(scratch.remove, ours)

        return await self._begin(upload, work, wait)

    async def change(self, name: str, pairs: Sequence[tuple[str, str]], wait: bool) -> Entry | UploadStatus:
        """Like an upload of the model's stored files, with these changes to its options."""
        await self._registry.check_change(name, pairs)
        return await self._begin(self._admit(name), lambda report: self._registry.change(name, pairs, report), wait)

    def _admit(self, name: str) -> UploadStatus:
        if len(self._tasks) >= _PENDING:
            raise Unavailable(f"{_PENDING} uploads are being planned already; try again when some have finished", 10)
        return UploadStatus(uuid.uuid4().hex, name)

    async def _begin(
        self, upload: UploadStatus, work: Callable[[Report], Awaitable[Entry]], wait: bool
    ) -> Entry | UploadStatus:
        self._uploads[upload.id] = upload
        finished = [old.id for old in self._uploads.values() if old.finished]
        for old in finished[:-_REMEMBERED]:
            del self._uploads[old]
        task = asyncio.create_task(self._run(upload, work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if not wait:
            return upload
        result = await task
        if isinstance(result, ApiError):
            raise result
        return result

    async def status(self, upload_id: str) -> UploadStatus:
        if upload_id not in self._uploads:
            raise NotFound(f"this server knows no upload {quote(upload_id)}; GET /api/models shows what is served")
        return self._uploads[upload_id]

    async def unfinished(self) -> list[UploadStatus]:
        return [upload for upload in self._uploads.values() if not upload.finished]

    async def close(self, seconds: float) -> None:
        """Give the uploads some time to finish, then drop them."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=max(seconds, 0))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, upload: UploadStatus, work: Callable[[Report], Awaitable[Entry]]) -> Entry | ApiError:
        def report(stage: UploadStage, detail: str | None) -> None:
            upload.state, upload.detail = stage, detail

        try:
            entry = await work(report)
            upload.state, upload.version = "ready", entry.version
            return entry
        except Exception as error:
            upload.state, upload.detail, upload.error = "failed", None, as_api_error(error).with_traceback(None)
            return upload.error
