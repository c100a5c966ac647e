"""The models as a frontend sees them. The supervisor changes every frontend's copy before it answers for a change."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpu_runtime import WorkerStatus
from planner import ModelPlan
from service.errors import ApiError, NotFound, Unavailable, quote
from service.task import Task

State = Literal["ready", "loading", "standby", "unloaded", "failed"]
"""A `standby` version is an older one that no request has named since the server started. The first one loads it."""
UploadStage = Literal["planning", "loading", "checking", "storing"]
Report = Callable[[UploadStage, str | None], None]
"""Hears the stage that a version has reached, and any words on how far that has come."""


@dataclass(frozen=True)
class ServedTask:
    """The plan that takes a version's texts or pictures. To the pool, it is a model of its own."""

    task: Task
    key: str
    plan: ModelPlan
    folder: Path
    """In the plan cache. It holds the tokenizer."""


@dataclass(frozen=True)
class Entry:
    """One version of one model."""

    name: str
    version: str
    state: State
    reason: str = ""
    """Why it failed. It stands while the version is tried again."""
    key: str = ""
    """The pool's name for it, while it is ready."""
    plan: ModelPlan | None = None
    options: tuple[tuple[str, str], ...] = ()
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    max_batch_size: int | None = None
    """As its `config.pbtxt` gives it, if that does."""
    default: bool = True
    """Whether it may answer requests that name no version. Only a `version_policy` forbids that."""
    task: ServedTask | None = None
    created: float = 0
    """When it was stored, in seconds since the Unix epoch."""
    check_error: float | None = None
    """The largest relative error that the upload check measured."""

    @property
    def keys(self) -> tuple[str, ...]:
        """All of the pool's names for it."""
        return (self.key, self.task.key) if self.task else (self.key,)


def is_isolated(entry: Entry, workers: Sequence[WorkerStatus]) -> bool:
    states = ({worker.models[key].state for worker in workers if key in worker.models} for key in entry.keys)
    return any(held == {"isolated"} for held in states)


@dataclass
class UploadStatus:
    """How far an upload has come, on its way to becoming an entry."""

    id: str
    name: str
    state: UploadStage | Literal["ready", "failed"] = "planning"
    version: str | None = None
    error: ApiError | None = None
    detail: str | None = None

    @property
    def finished(self) -> bool:
        return self.state in ("ready", "failed")


def activity_of(progress: str) -> str:
    """A stage or its detail without the counts, which change too often for a line each."""
    return re.sub(r"\d+", "", progress)


class Catalog:
    def __init__(self) -> None:
        self._models: dict[str, dict[str, Entry]] = {}
        self._serving: dict[tuple[str, str], Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        return (entry for name in sorted(self._models) for entry in self._models[name].values())

    def update(self, name: str, version: str, entry: Entry | None) -> None:
        """Add, replace or remove one version."""
        versions = self._models.pop(name, {})
        for old in ("", *versions):
            self._serving.pop((name, old), None)
        versions.pop(version, None)
        if entry:
            versions[version] = entry
        if versions:
            self._models[name] = {number: versions[number] for number in sorted(versions, key=int)}
        for ready in self.versions(name):
            if ready.state == "ready":
                self._serving[name, ready.version] = ready
                if ready.default:
                    self._serving[name, ""] = ready

    def serving(self, name: str, version: str) -> Entry | None:
        """The version if it is ready. An empty `version` means the newest of the defaults that is."""
        return self._serving.get((name, version))

    def defaults(self) -> list[Entry]:
        """Of each model, the version that answers requests which name none."""
        return [entry for name in sorted(self._models) if (entry := self.serving(name, ""))]

    def versions(self, name: str, version: str = "") -> list[Entry]:
        """From oldest to newest: all of them, or the one named."""
        return [entry for entry in self._models.get(name, {}).values() if version in ("", entry.version)]

    def candidates(self, name: str, version: str) -> list[Entry]:
        """From oldest to newest, those that may answer a request for this version."""
        return [entry for entry in self.versions(name, version) if version or entry.default]

    def stateful(self, name: str) -> list[Entry]:
        """From newest to oldest, the versions that are ready and may hold sequences."""
        return [entry for entry in reversed(self.versions(name)) if entry.plan and entry.plan.state]

    def has_failures(self) -> bool:
        """Whether some model cannot serve the version that it should, even if an older one stands in for it."""
        candidates = (self.candidates(name, "") for name in self._models)
        return any(not entries or entries[-1].reason for entries in candidates)

    def refusal(self, name: str, version: str) -> ApiError:
        """Why `serving` found nothing."""
        if name not in self._models:
            return NotFound(f"there is no model {quote(name)}; GET /api/models lists the models, and PUT adds one")
        entries = self.candidates(name, version)
        if not entries:
            wanted = quote(version) if version else "that its version_policy names"
            known = ", ".join(self._models[name])
            return NotFound(f"model {quote(name)} has no version {wanted}; its versions are {known}")
        entry = entries[-1]
        if entry.state == "unloaded":
            return NotFound(f"model {quote(name)} is unloaded; POST /v2/repository/models/{name}/load brings it back")
        if entry.state == "failed":
            return Unavailable(f"version {entry.version} of {quote(name)} could not be loaded: {entry.reason}", 30)
        return Unavailable(f"version {entry.version} of {quote(name)} is still loading; try again")
