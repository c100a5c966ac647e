"""The description of one stored version, and its form in the store."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from service.store.errors import Damaged

FORMAT = 1


@dataclass(frozen=True)
class StoredFile:
    name: str
    """A relative path with forward slashes."""
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Record:
    """One version of a model. It never changes."""

    name: str
    version: int
    options: tuple[tuple[str, str], ...]
    files: tuple[StoredFile, ...]
    created: float
    """Seconds since the Unix epoch."""
    upload: str
    """A random name under which the files are kept."""

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    @property
    def digest(self) -> str:
        """Equal for equal file names and contents."""
        return _digest(self.files)


_ADAPTER = TypeAdapter(Record)


def digest_files(files: Mapping[str, Path]) -> str:
    """The `Record.digest` that these files would get."""
    return _digest(describe_file(name, path) for name, path in files.items())


def describe_file(name: str, path: Path) -> StoredFile:
    check_file_name(name)
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return StoredFile(name, file.tell(), sha256)


def check_file_name(name: str) -> None:
    if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise ValueError(f"{name!r} is not a plain relative file name")


def encode(record: Record) -> bytes:
    body = asdict(record)
    return json.dumps({"format": FORMAT, "sha256": _checksum(body), "record": body}, indent=1).encode() + b"\n"


def decode(content: bytes, name: str, version: int) -> Record:
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise Damaged(
                f"version {version} of {name!r} is stored in format {document['format']}, and this release reads "
                f"formats up to {FORMAT}; upgrade Fuseline"
            )
        record = _ADAPTER.validate_python(document["record"])
        for file in record.files:
            check_file_name(file.name)
        intact = document["sha256"] == _checksum(document["record"]) and record.upload.isalnum()
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact or (record.name, record.version) != (name, version):
        raise damaged(name, version, "its record fails its checksum")
    return record


def damaged(name: str, version: int, cause: str) -> Damaged:
    return Damaged(f"version {version} of {name!r} is damaged in the store: {cause}; delete it and upload it again")


def _digest(files: Iterable[StoredFile]) -> str:
    return _checksum(sorted((file.name, file.sha256) for file in files))


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
