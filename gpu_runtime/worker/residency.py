"""Which models are on the device: loading, eviction, and return on demand.

A model with live sequences is not evicted.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpu_runtime.drivers.base import Device
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.weights import weights_in_folder
from gpu_runtime.errors import BuildFailed, DamagedPlan, OverBudget, Overloaded, Unavailable, UnknownModel
from gpu_runtime.ipc.assignments import Assignment, stamp_of
from gpu_runtime.ipc.status_table import WorkerEntry
from gpu_runtime.records import PoolSettings
from gpu_runtime.tuning.profiler import profile
from gpu_runtime.tuning.tuner import LOADING_SECONDS, Tuner
from gpu_runtime.worker.budget import Budget, holder_of_weights
from gpu_runtime.worker.hosted import HostedModel
from gpu_runtime.worker.scheduler import Scheduler
from planner import ModelPlan
from planner.plan.samples import sample_dims

log = logging.getLogger(__name__)

REFUSALS = (OverBudget, Overloaded, BuildFailed, DamagedPlan)
"""The ways for a load to fail that leave the worker sound."""

_SHORTEST_STAY = 0.05
_LONGEST_GRACE = 10.0
"""Seconds in which the generations of a model that is unloaded may finish."""


class Residency:
    def __init__(self, device: Device, scheduler: Scheduler, settings: PoolSettings, entry: WorkerEntry) -> None:
        self.budget = Budget(device, settings)
        self.evictions = 0
        self._device = device
        self._scheduler = scheduler
        self._entry = entry
        self._tune = device.target.kind == "gpu" if settings.tune is None else settings.tune
        self._grace = min(_LONGEST_GRACE, settings.hang_seconds)
        self._queue = device.queue()
        self._resident: dict[HostedModel, Model] = {}
        self._memory = threading.Lock()
        """Held while device memory changes hands. Compilation happens outside it."""

    def load(self, hosted: HostedModel) -> None:
        """Make the model resident and warm. Raises one of `REFUSALS`."""
        with hosted.loading:
            if hosted.state != "evicted" or self._scheduler.models.get(hosted.assignment.key) is not hosted:
                return
            hosted.state = "loading"
            try:
                model, tuner = (hosted.model, None) if hosted.model else self._build(hosted)
                with self._memory:
                    self._make_resident(hosted, model, tuner)
            except REFUSALS:
                self._mark_evicted(hosted)
                raise
            finally:
                hosted.arriving = None

    def unload(self, hosted: HostedModel) -> None:
        scheduler = self._scheduler
        with scheduler.lock:
            hosted.accepting = False
            while not scheduler.changed.wait_for(lambda: hosted.idle, self._grace):
                scheduler.fail_streams(hosted, Unavailable("the model was unloaded while it generated; start again"))
        with hosted.loading, self._memory:
            with scheduler.lock:
                del scheduler.models[hosted.assignment.key]
            if hosted in self._resident:
                self._remove(hosted)
                self._fit_lanes(list(self._resident.values()))

    def profile(self, hosted: HostedModel) -> tuple[dict[str, int], dict[str, float]]:
        """A typical shape of the model's first plan, and each kernel's seconds there. It takes one lane meanwhile."""
        while hosted.accepting:
            self.load(hosted)
            with self._memory:
                if (model := self._resident.get(hosted)) is not None:
                    if (dims := sample_dims(model.plan, model.plan.plans[0])) is None:
                        return {}, {}
                    with self._spare_slot(hosted, model) as slot, self._borrow(hosted, 0) as lane:
                        lane.send_samples(model, 0, dims, first_slot=slot)
                        return dims, {kernel.name: kernel.seconds for kernel in profile(lane, model, 0, dims, slot)}
        raise UnknownModel("the model is not loaded")

    @contextmanager
    def _spare_slot(self, hosted: HostedModel, model: Model) -> Iterator[int]:
        """One for a sample of one row to write in, if the model's kernels write in slots. Raises `Overloaded`."""
        if hosted.sequences is None or not model.has_caches:
            yield 0
            return
        with self._scheduler.lock:
            slot = hosted.sequences.take_slot()
        try:
            yield slot.number
        finally:
            with self._scheduler.lock:
                hosted.sequences.free_slot(slot)

    def restore_forever(self) -> None:
        """The body of a thread, which brings back evicted models that have requests, the longest unused first."""
        scheduler = self._scheduler
        while True:
            with scheduler.lock:
                while not (wanted := [s for s in scheduler.models.values() if s.state == "evicted" and s.held.count]):
                    scheduler.wanted.wait()
                hosted = min(wanted, key=lambda hosted: hosted.last_used)
                del wanted
            try:
                self.load(hosted)
            except REFUSALS as error:
                log.warning("cannot bring back model %s: %s", hosted.assignment.key, error)
                scheduler.fail_waiting(hosted, error)
            del hosted  # It may be unloaded while this thread waits.

    def _build(self, hosted: HostedModel) -> tuple[Model, Tuner | None]:
        plan = _read_plan(hosted.assignment)
        self.budget.check(plan)
        hosted.assignment = dataclasses.replace(
            hosted.assignment,
            persistent_bytes=plan.persistent_bytes,
            workspace_bytes=plan.workspace_bytes,
            state_bytes=plan.state_bytes,
            slots=plan.state.slots if plan.state else 0,
        )
        model = hosted.arriving = Model(self._device, plan)
        tuner = Tuner(model, LOADING_SECONDS) if self._tune else None
        model.build()
        if tuner is not None:
            tuner.compile()
        return model, tuner

    def _make_resident(self, hosted: HostedModel, model: Model, tuner: Tuner | None) -> None:
        _check_unchanged(hosted.assignment)
        self._make_room(model)
        start, others = time.monotonic(), list(self._resident.values())
        first = model.plan.plans[0].memory
        holder = holder_of_weights(model.plan, others)
        if not holder and self._device.allocated_bytes + first.persistent + first.prepare > self.budget.bytes:
            self._fit_lanes(others)
        try:
            if holder:
                model.persistent = holder.persistent
            else:
                with self._watched(hosted):
                    model.load_weights(self._queue, weights_in_folder(hosted.assignment.folder))
            _check_unchanged(hosted.assignment)
            self._fit_lanes([*others, model])
            model.allocate_state(self._queue)
            if tuner is not None:
                tuner.measure(lambda: self._borrow(hosted, 0))
            if hosted.model is None:
                model.build_chains()
            model.progress = "warming up"
            for lane_index in range(len(self._scheduler.lanes)):
                with self._borrow(hosted, lane_index) as lane:
                    lane.attach(model)
                    if lane_index == 0 and hosted.model is None:
                        lane.warm(model)
        except REFUSALS:
            self._release(model)
            self._fit_lanes(others)
            raise
        now = time.monotonic()
        hosted.stays_until = now + (_SHORTEST_STAY if hosted.model is None else max(_SHORTEST_STAY, now - start))
        hosted.model = self._resident[hosted] = model
        self._scheduler.open(hosted)

    def _make_room(self, model: Model) -> None:
        while not self.budget.fits(model.plan, list(self._resident.values())):
            victim = self._drain_one(model.plan)
            self._remove(victim)
            self.evictions += 1
            log.info("evicted model %s", victim.assignment.key)

    def _drain_one(self, plan: ModelPlan) -> HostedModel:
        """The idle model used longest ago. If all stay busy, one holds back new requests until it is idle."""
        scheduler = self._scheduler
        with scheduler.lock:
            while True:
                evictable = self._evictable(plan)
                if idle := [hosted for hosted in evictable if hosted.idle]:
                    break
                oldest = min(evictable, key=lambda hosted: hosted.stays_until)
                if (left := oldest.stays_until - time.monotonic()) <= 0:
                    idle = [oldest]
                    break
                scheduler.changed.wait(left)
            victim = min(idle, key=lambda hosted: hosted.last_used)
            victim.state = "draining"
            scheduler.changed.wait_for(lambda: not (victim.running or victim.runnable.count))
        return victim

    def _evictable(self, plan: ModelPlan) -> list[HostedModel]:
        """Those without live sequences. Raises `Overloaded` if the others leave no room for `plan`."""
        staying = {hosted: model for hosted, model in self._resident.items() if hosted.live_sequences()}
        if not self.budget.fits(plan, list(staying.values())):
            raise Overloaded(
                "the model does not fit beside those that have live sequences, which are never evicted; try again "
                "when the sequences have ended, or raise the memory budget"
            )
        return [hosted for hosted in self._resident if hosted not in staying]

    def _remove(self, hosted: HostedModel) -> None:
        self._release(self._resident.pop(hosted))
        self._mark_evicted(hosted)

    def _mark_evicted(self, hosted: HostedModel) -> None:
        with self._scheduler.lock:
            hosted.state, hosted.sequences, hosted.generations = "evicted", None, None
            self._scheduler.wanted.notify()

    def _release(self, model: Model) -> None:
        for lane_index in range(len(self._scheduler.lanes)):
            with self._scheduler.borrow(lane_index) as lane:
                lane.forget(model)
        if holder_of_weights(model.plan, self._resident.values()):
            model.persistent = None
        model.free()

    def _fit_lanes(self, models: Sequence[Model]) -> None:
        """Size each lane for the largest of these models, one lane at a time, so that the others keep serving."""
        workspace = max((model.plan.workspace_bytes for model in models), default=0)
        staging = max((model.staging_bytes for model in models), default=0)
        for lane_index in range(len(self._scheduler.lanes)):
            with self._scheduler.borrow(lane_index) as lane:
                if lane.resize(workspace, staging):
                    for model in self._resident.values():
                        lane.attach(model)

    @contextmanager
    def _watched(self, hosted: HostedModel) -> Iterator[None]:
        """Tell the pool whom to blame if this hangs or crashes. Any exception but a refusal leaves the mark."""
        self._entry.begin(self._entry.loader_index, hosted.tag)
        try:
            yield
        except REFUSALS:
            self._entry.end(self._entry.loader_index)
            raise
        self._entry.end(self._entry.loader_index)

    @contextmanager
    def _borrow(self, hosted: HostedModel, lane_index: int) -> Iterator[Lane]:
        with self._scheduler.borrow(lane_index) as lane, self._watched(hosted):
            yield lane


def _check_unchanged(assignment: Assignment) -> None:
    if stamp_of(assignment.folder) != assignment.stamp:
        raise DamagedPlan("the model's cached plan has changed since it was loaded")


def _read_plan(assignment: Assignment) -> ModelPlan:
    _check_unchanged(assignment)
    try:
        return ModelPlan.read(assignment.folder)
    except (OSError, ValueError):
        raise DamagedPlan("the model's cached plan cannot be read") from None
