"""A model's file or bytes, and its plans, which come from the plan cache where they can."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from fuseline.description import Description
from gpu_runtime.drivers.cache import default_folder
from planner import Compiled, InvalidModel, Options, Target, compile_model
from planner.importer.model_file import ModelFile
from service.errors import Unavailable
from service.model_files import scratch
from service.settings import Settings
from service.store import digest_files
from service.supervisor.models.plan_cache import PlanCache

log = logging.getLogger("fuseline")


class Source:
    def __init__(self, model: Path | bytes) -> None:
        self._model = model.absolute() if isinstance(model, Path) else model
        with self._on_disk() as path:
            file = ModelFile(path)
            locations = file.external_locations()
            if locations and isinstance(model, bytes):
                raise InvalidModel(f"the model's weights are in {locations[0]!r}; give its path, and not its bytes")
            self._files = {str(number): file.locate(location) for number, location in enumerate(locations)}
            self._digest = self._digest_of(path)
        self.description = Description(file.proto)

    def compiled(self, options: Options, target: Target) -> Compiled:
        """A cache that is damaged, full or read-only costs time, and nothing else."""
        try:
            cache = PlanCache(default_folder(), _spare_bytes())
        except Unavailable:
            log.warning("the cache %s cannot be written; choose another with FUSELINE_CACHE", default_folder())
            return self._compile(options, target)
        folder = cache.folder(self._digest, options, target, check=False)
        if plan := cache.read(folder):
            with suppress(OSError):
                return Compiled.mapped(plan, folder)
        compiled, draft = self._compile(options, target), cache.draft(folder)
        try:
            cache.prune()
            compiled.save(draft)
            cache.commit(draft, folder)
        except OSError as error:
            log.warning("cannot write to the cache, so the next load will be slow: %s", error)
        finally:
            scratch.remove(draft)
        return compiled

    def _compile(self, options: Options, target: Target) -> Compiled:
        with self._on_disk() as path, suppress(FileNotFoundError):
            if self._digest_of(path) == self._digest:
                return compile_model(path, options, target)
        raise InvalidModel(f"{path} must be planned again, but has changed or gone; make a new session")

    def _digest_of(self, path: Path) -> str:
        """Unlike any stored version's, whose folder in the cache holds more than a plan."""
        return f"session {digest_files(self._files | {'model': path})}"

    @contextmanager
    def _on_disk(self) -> Iterator[Path]:
        if isinstance(self._model, Path):
            yield self._model
            return
        with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
            (path := Path(folder, "model.onnx")).write_bytes(self._model)
            yield path


def _spare_bytes() -> int:
    """The server's `--cache-size`, as the two share the cache. Its other settings need not be valid here."""
    size = os.environ.get("FUSELINE_CACHE_SIZE") or Settings.model_fields["cache_size"].default
    return TypeAdapter(ByteSize).validate_python(size)
