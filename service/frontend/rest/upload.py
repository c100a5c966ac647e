"""Writes an upload to disk as it arrives: the model alone as the body, or multipart with its other files."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from email.message import Message
from email.utils import collapse_rfc2231_value
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from starlette.types import Receive

from service.errors import BadRequest, quote
from service.frontend.rest.body import stream
from service.model_files.files import MAX_FILES, MODEL, Files, companion_key, data_key

_BATCH = 4 << 20
_PARTS = (
    "send one part 'model', a part 'data' for each external data file, and a part 'file' for each other file, under "
    "its path in the model's folder, as in -F 'file=@1_Pooling/config.json;filename=1_Pooling/config.json'"
)


async def receive_files(headers: Mapping[bytes, bytes], receive: Receive, folder: Path, limit: int) -> Files:
    content_type = _header(headers.get(b"content-type", b""))
    multipart = content_type.get_content_type() == "multipart/form-data"
    with closing(_Multipart(folder, content_type.get_boundary()) if multipart else _Whole(folder)) as sink:
        batch: list[bytes] = []
        size = 0
        writing = asyncio.ensure_future(asyncio.sleep(0))
        try:
            # One batch is written while the next arrives.
            async for piece in stream(headers, receive, limit, "--max-upload-bytes"):
                batch.append(piece)
                size += len(piece)
                if size >= _BATCH:
                    await writing
                    writing = asyncio.ensure_future(asyncio.to_thread(sink.write, batch))
                    batch, size = [], 0
        finally:
            await writing
        await asyncio.to_thread(sink.write, batch)
        return sink.finish()


class _Whole:
    def __init__(self, folder: Path) -> None:
        self._path = folder / MODEL
        self._file = self._path.open("wb")

    def write(self, pieces: list[bytes]) -> None:
        self._file.writelines(pieces)

    def finish(self) -> Files:
        return {MODEL: self._path}

    def close(self) -> None:
        self._file.close()


class _Multipart:
    """Parts are written under numbers, so no name from the client reaches the file system here."""

    def __init__(self, folder: Path, boundary: str | None) -> None:
        if not boundary:
            raise BadRequest("Content-Type is multipart/form-data without a boundary; let the HTTP client set it")
        self._folder = folder
        self._files: Files = {}
        self._file: BinaryIO | None = None
        self._field = self._value = self._disposition = b""
        self._ended = False
        try:
            self._parser = MultipartParser(
                boundary.encode(),
                {
                    "on_header_field": self._on_field,
                    "on_header_value": self._on_value,
                    "on_header_end": self._on_header,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_part_end": self.close,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise BadRequest(f"the multipart boundary cannot be used: {error}") from None

    def write(self, pieces: list[bytes]) -> None:
        try:
            for piece in pieces:
                self._parser.write(piece)
        except FormParserError as error:
            raise BadRequest(f"the body is not valid multipart: {error}") from None

    def finish(self) -> Files:
        if not self._ended:
            raise BadRequest("the multipart body is cut short: its closing boundary is missing")
        if MODEL not in self._files:
            raise BadRequest(f"the upload has no part 'model'; {_PARTS}")
        return self._files

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _on_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _on_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        self._field = self._value = b""

    def _on_part(self) -> None:
        part, file_name = _read_disposition(self._disposition)
        self._disposition = b""
        if part not in ("model", "data", "file"):
            raise BadRequest(f"the upload has a part {quote(part)}; {_PARTS}, and put options in the URL")
        key = MODEL if part == "model" else data_key(file_name) if part == "data" else companion_key(file_name)
        if key in self._files:
            raise BadRequest(f"the upload has {quote(part if key == MODEL else file_name)} twice; {_PARTS}")
        if len(self._files) >= MAX_FILES:
            raise BadRequest(f"the upload has more than {MAX_FILES} files; save the model with one data file")
        self._files[key] = self._folder / str(len(self._files))
        self._file = self._files[key].open("wb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        assert self._file
        self._file.write(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self._ended = True


def _header(value: bytes) -> Message:
    try:
        text = value.decode()
    except UnicodeDecodeError:
        text = value.decode("latin-1")
    message = Message()
    message["content-type"] = text
    return message


def _read_disposition(value: bytes) -> tuple[str, str]:
    """A part's name and file name. The file name can be UTF-8, Latin-1, or in the form `filename*=UTF-8''...`."""
    try:
        parameters = _header(value).get_params([])
        # The starred form is listed last, so it wins.
        named = {key: collapse_rfc2231_value(item) if isinstance(item, tuple) else item for key, item in parameters}
    except (ValueError, TypeError):
        raise BadRequest(f"a part's Content-Disposition cannot be read: {quote(value)}") from None
    # Browsers and curl write a quotation mark in a file name as %22.
    return named.get("name", ""), named.get("filename", "").replace("%22", '"')
