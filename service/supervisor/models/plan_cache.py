"""Plans on disk, keyed by all that they depend on. Anything in here may vanish or be damaged at any time."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import planner
from planner import ModelPlan, Options, Target
from service import task
from service.errors import Unavailable
from service.model_files import scratch
from service.supervisor import planning_child

_CHECKSUMS = "checksums.json"
_PIECE = 1 << 20
_STRETCH = 32 * _PIECE
_IN_USE_SECONDS = 120
_ABANDONED_SECONDS = 24 * 3600

Stamp = tuple[tuple[str, int, int, int], ...]
"""Changes whenever a file in the folders is written, replaced or removed."""


class PlanCache:
    """Servers on one machine can share it. Every call blocks."""

    def __init__(self, root: Path, spare_bytes: int) -> None:
        self._root = root.absolute() / "plans"
        self._spare_bytes = spare_bytes
        with suppress(OSError):
            self._root.mkdir(parents=True, exist_ok=True)
        if not os.access(self._root, os.W_OK):
            raise Unavailable(f"the cache {root} cannot be written; choose another with --cache")

    def folder(self, digest: str, options: Options, target: Target, check: bool) -> Path:
        key = repr((digest, options.pairs(), target, check, _code_digest()))
        return self._root / hashlib.sha256(key.encode()).hexdigest()[:40]

    def read(self, folder: Path) -> ModelPlan | None:
        """The folder's plan, if every file in it is as it was written."""
        try:
            os.utime(folder)
            if json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder):
                return ModelPlan.read(folder)
        except (OSError, ValueError):
            pass
        return None

    def draft(self, folder: Path) -> Path:
        """Where to write what `commit` will move to `folder`."""
        return folder.with_name(f"{folder.name}.{uuid.uuid4().hex}.draft")

    def commit(self, draft: Path, folder: Path) -> ModelPlan:
        (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft)))
        plan = ModelPlan.read(draft)
        # Another server may have finished the same plan meanwhile, and its workers may be reading it.
        if self.read(folder) is None:
            scratch.remove(folder)
            try:
                draft.rename(folder)
            except OSError:
                if self.read(folder) is None:
                    raise
        return plan

    def stamp(self, folders: Iterable[Path]) -> Stamp:
        """Also marks the folders as in use, which keeps every server's `prune` off them for a while."""
        found = []
        for folder in folders:
            with suppress(OSError):
                for path in _files(folder):
                    status = path.stat()
                    found.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
                os.utime(folder)
        return tuple(sorted(found))

    def prune(self, in_use: Iterable[Path] = ()) -> None:
        """Remove abandoned drafts, and the longest unused plans beyond the size that is kept spare."""
        for folder in in_use:
            with suppress(OSError):
                os.utime(folder)
        idle = []
        for folder in self._root.glob("*"):
            with suppress(OSError):
                age = time.time() - folder.stat().st_mtime
                if folder.suffix == ".draft":
                    if age > _ABANDONED_SECONDS:
                        scratch.remove(folder)
                elif age > _IN_USE_SECONDS:
                    idle.append((age, sum(file.lstat().st_size for file in _files(folder)), folder))
        kept = 0
        for _, size, folder in sorted(idle):
            kept += size
            if kept > self._spare_bytes:
                scratch.remove(folder)


def _files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _checksums(folder: Path) -> dict[str, str]:
    """One for each stretch of each file, so that all cores share the weights. A link is known by its target."""
    links = {str(path.relative_to(folder)): str(path.readlink()) for path in _files(folder) if path.is_symlink()}
    paths = [path for path in _files(folder) if path.name != _CHECKSUMS and not path.is_symlink()]
    stretches = [(path, start) for path in paths for start in range(0, path.stat().st_size + 1, _STRETCH)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return links | dict(threads.map(lambda stretch: _checksum(folder, *stretch), stretches))


def _checksum(folder: Path, path: Path, start: int) -> tuple[str, str]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_STRETCH // _PIECE):
            digest.update(file.read(_PIECE))
    return f"{path.relative_to(folder)}+{start}", digest.hexdigest()


@cache
def _code_digest() -> str:
    """Of all that writes a plan's folder: the planner, its process, the libraries that they use, and the sample."""
    roots = (Path(package.__file__ or "").parent for package in (planner, planning_child))
    sources = [path for root in roots for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    digest = hashlib.sha256(" ".join(map(version, ("onnx", "numpy", "tokenizers"))).encode())
    for path in [*sorted(sources), Path(task.__file__), Path(__file__).with_name("sample.py")]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
