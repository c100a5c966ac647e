"""Versions of models, over any backend.

    files/NAME@UPLOAD.N       the Nth file of an upload
    versions/NAME@V.json      the record of version V. Creating it commits the upload and claims the number.
    versions/NAME@V.deleted   marks the version as gone. The record stays, emptied, so the number is never taken again.

NAME is percent-encoded.
"""

import hashlib
import io
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from service.store.backend import Backend
from service.store.directory import Directory, disk_error
from service.store.errors import Damaged, NotStored, StoreError
from service.store.record import Record, damaged, decode, describe_file, encode

LONGEST_NAME = 200
_VERSION = re.compile(r"([^@]+)@([1-9][0-9]*)\.(json|deleted)")
_FILE = re.compile(r"([^@]+)@([0-9a-f]{32})\.[0-9]+")

log = logging.getLogger(__name__)


def open_store(location: str | Path) -> "Store":
    """Open `s3://BUCKET/PREFIX`, or a directory, which is made if absent. Clear away what unfinished uploads left."""
    store = Store(_backend(str(location)))
    try:
        store.sweep()
    except StoreError as error:
        log.warning("unfinished uploads were not cleared away: %s", error)
    return store


def _backend(location: str) -> Backend:
    if "://" not in location:
        return Directory(Path(location).expanduser(), ("versions", "files"))
    if not location.startswith("s3://"):
        raise StoreError(
            f"the store cannot be at {location.partition('://')[0]}://; use a folder or s3://BUCKET/PREFIX"
        )
    try:
        from service.store.s3 import Bucket
    except ImportError:
        raise StoreError("a store on S3 needs the extra fuseline[s3]; in a checkout, run pip install '.[s3]'") from None
    return Bucket(location)


class Store:
    """Safe to use from any number of threads, processes and machines at once. Every call blocks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add(
        self,
        name: str,
        files: Mapping[str, Path],
        options: Iterable[tuple[str, str]] = (),
        ready: Callable[[], None] = lambda: None,
    ) -> Record:
        """Keep copies of `files`, keyed by relative name, as the model's next version. It is durable on return.

        `ready` is called between copying and committing. It may block, and it may raise to abandon the upload.
        """
        if not 0 < len(_escape(name)) <= LONGEST_NAME:
            raise ValueError(f"a model's name must have 1 to {LONGEST_NAME} characters once percent-encoded")
        described = tuple(describe_file(file_name, path) for file_name, path in files.items())
        record = Record(name, 0, tuple(options), described, time.time(), uuid.uuid4().hex)
        with self._backend.uploading():
            try:
                for index, path in enumerate(files.values()):
                    with path.open("rb") as content:
                        self._backend.write(_file_key(record, index), content)
                ready()
                return self._commit(record)
            except BaseException:
                # A commit that reported failure may still have landed, so its files go only if no record names them.
                with suppress(StoreError):
                    self._remove_unused([_file_key(record, i).removeprefix("files/") for i in range(len(files))])
                raise

    def versions(self) -> dict[str, list[int]]:
        """Each model's version numbers, rising. This costs one listing and reads no record."""
        claimed, deleted = self._listing()
        models: dict[str, list[int]] = {}
        for name, version in sorted(claimed - deleted):
            models.setdefault(name, []).append(version)
        return models

    def record(self, name: str, version: int) -> Record:
        try:
            return decode(self._read(_version_key(name, version, "json")), name, version)
        except (NotStored, Damaged):
            self._require(name, version)
            raise

    def fetch(self, record: Record, folder: Path) -> None:
        """Write a version's files into `folder`, checking each. After an error, the folder's contents mean nothing."""
        try:
            for index, file in enumerate(record.files):
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / file.name).open("wb") as copy:
                    copy.writelines(self._checked(record, index))
        except OSError as error:
            raise disk_error(error, f"{record.name!r} could not be copied out of the store") from error

    def verify(self, record: Record) -> None:
        """Raise `Damaged` unless every file matches its checksum."""
        for index in range(len(record.files)):
            for _ in self._checked(record, index):
                pass

    def delete(self, name: str, version: int | None = None) -> list[int]:
        """Remove one version, or all, and return their numbers. This needs no free space and no intact record."""
        if version is not None:
            self._require(name, version)
        doomed = self.versions().get(name, []) if version is None else [version]
        if not doomed:
            raise NotStored(f"the store has no model {name!r}")
        for number in doomed:
            files = []
            with suppress(Damaged, NotStored):
                record = self.record(name, number)
                files = [_file_key(record, index) for index in range(len(record.files))]
            self._backend.write(_version_key(name, number, "deleted"), io.BytesIO())
            self._backend.write(_version_key(name, number, "json"), io.BytesIO())
            for key in files:
                self._backend.remove(key)
        self.sweep()
        return doomed

    def sweep(self) -> None:
        """Remove the files of uploads and deletions that were cut short."""
        self._remove_unused(self._backend.settled("files"))

    def _commit(self, record: Record) -> Record:
        claimed, deleted = self._listing()
        version = max((number for name, number in claimed | deleted if name == record.name), default=0)
        while True:
            version += 1
            record = replace(record, version=version)
            key, content = _version_key(record.name, version, "json"), encode(record)
            # A backend that repeats a request after a lost reply finds the key taken by its own first try.
            if self._backend.create(key, content) or self._read(key) == content:
                return record

    def _remove_unused(self, file_names: list[str]) -> None:
        """`file_names` must be listed before the records are, or an upload that commits in between would lose files."""
        uploads: dict[str, set[str] | None] = {}
        versions = self.versions()
        for match in filter(None, map(_FILE.fullmatch, file_names)):
            name = unquote(match[1])
            if name not in uploads:
                try:
                    uploads[name] = {self.record(name, version).upload for version in versions.get(name, [])}
                except (Damaged, NotStored):
                    uploads[name] = None  # Any of the model's files may belong to the unreadable record.
            if (used := uploads[name]) is not None and match[2] not in used:
                self._backend.remove(f"files/{match[0]}")

    def _checked(self, record: Record, index: int) -> Iterator[bytes]:
        file, checksum = record.files[index], hashlib.sha256()
        try:
            for chunk in self._backend.read(_file_key(record, index)):
                checksum.update(chunk)
                yield chunk
        except NotStored:
            self._require(record.name, record.version)
            raise damaged(record.name, record.version, f"{file.name!r} is missing") from None
        if checksum.hexdigest() != file.sha256:
            raise damaged(record.name, record.version, f"{file.name!r} fails its checksum")

    def _listing(self) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
        """The (name, version) pairs that were ever committed, and those that have been deleted."""
        found: dict[str, set[tuple[str, int]]] = {"json": set(), "deleted": set()}
        for match in filter(None, map(_VERSION.fullmatch, self._backend.names("versions"))):
            found[match[3]].add((unquote(match[1]), int(match[2])))
        return found["json"], found["deleted"]

    def _require(self, name: str, version: int) -> None:
        if version not in self.versions().get(name, []):
            raise NotStored(f"the store has no version {version} of {name!r}") from None

    def _read(self, key: str) -> bytes:
        return b"".join(self._backend.read(key))


def _escape(name: str) -> str:
    return quote(name, safe="")


def _version_key(name: str, version: int, suffix: str) -> str:
    return f"versions/{_escape(name)}@{version}.{suffix}"


def _file_key(record: Record, index: int) -> str:
    return f"files/{_escape(record.name)}@{record.upload}.{index}"
