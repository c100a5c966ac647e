"""The models that are served from folders in Triton's layout. They hide stored ones of the same name."""

import logging
from collections.abc import Iterable
from pathlib import Path

from service.errors import BadRequest
from service.model_files import triton_layout
from service.model_files.triton_config import FolderConfig

log = logging.getLogger("service.models.registry")


class Folders:
    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        """Of every model that a scan has found, even if it has gone since."""
        self._roots: dict[Path, str | None] = {}
        self._remarks: set[str] = set()
        """What has been logged about the configurations."""

    def add_roots(self, roots: Iterable[tuple[Path, str | None]]) -> None:
        """Each is a repository, or one model's folder with a name for it or none."""
        for root, name in roots:
            if not triton_layout.find_models(root, name):
                raise BadRequest(f"{root} holds no models; lay them out as NAME/VERSION/model.onnx")
            self._roots[root] = name

    def scan(self) -> set[str]:
        """The names of the models that are there now."""
        found = {
            name: folder
            for root, only_name in self._roots.items()
            for name, folder in triton_layout.find_models(root, only_name).items()
        }
        self.paths |= found
        return set(found)

    def versions(self, name: str) -> set[int]:
        return set(triton_layout.find_versions(self.paths[name]))

    def default_versions(self, name: str, numbers: set[int]) -> set[int] | None:
        """Those that may answer by default, or None if the configuration is bad. What it asks in vain is logged."""
        try:
            config = FolderConfig.read(self.paths[name])
        except BadRequest:
            return None
        defaults = config.default_versions(numbers)
        remarks = [f"config.pbtxt of {name} sets {field}, which is ignored" for field in config.ignored]
        if numbers and not defaults:
            remarks.append(f"the version_policy of {name} names none of its versions")
        for remark in remarks:
            if remark not in self._remarks:
                self._remarks.add(remark)
                log.warning("%s", remark)
        return defaults
