"""A worker's main program. Its one argument is a socket to the pool; when that closes, the worker leaves."""

import contextlib
import gc
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from gpu_runtime import host
from gpu_runtime.drivers import simulated_faults
from gpu_runtime.drivers.discovery import open_device
from gpu_runtime.engine.lane import Lane
from gpu_runtime.errors import DeviceError, NoDevice, Unavailable, UnknownModel
from gpu_runtime.ipc import polling
from gpu_runtime.ipc.assignments import Assignment, Identity, WorkerConfig
from gpu_runtime.ipc.control import BlockingControlChannel
from gpu_runtime.ipc.messages import socket_path
from gpu_runtime.ipc.status_table import StatusTable
from gpu_runtime.records import ModelStatus, WorkerStatus
from gpu_runtime.worker.connections import Connections, spawn
from gpu_runtime.worker.hosted import HostedModel
from gpu_runtime.worker.pins import Pins
from gpu_runtime.worker.residency import REFUSALS, Residency
from gpu_runtime.worker.scheduler import Scheduler

log = logging.getLogger("gpu_runtime.worker")

_FAULT = 70
"""The exit status after a device error, or any other surprise. The pool starts a fresh worker."""


class Worker:
    """The public methods are what the pool calls."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._entry = StatusTable(config.folder).entries[config.number]
        self._device = device = open_device(config.spec, config.settings.cache)
        simulated_faults.install_if_asked(device)
        self._scheduler = Scheduler([Lane(device) for _ in range(config.settings.lanes)], config.settings, self._entry)
        self._residency = Residency(device, self._scheduler, config.settings, self._entry)
        wanted = config.settings.busy_poll
        self._polls = polling.is_affordable(device.target.kind) if wanted is None else wanted
        self._connections = Connections(self._scheduler, Pins(device), self._polls)
        for thread in range(config.settings.lanes):
            spawn("lane", self._serve_lane, thread)
        spawn("watch", self._connections.watch_forever)
        spawn("restore", self._residency.restore_forever)

    def _serve_lane(self, thread: int) -> None:
        if (cores := self._config.settings.cores_of(self._config.number, thread)) and self._device.target.kind == "gpu":
            host.keep_to(threading.get_native_id(), cores)
        self._connections.serve_forever()

    def identity(self) -> Identity:
        return Identity(self._device.spec, self._device.name, self._device.driver, self._device.target)

    def serve(self) -> None:
        path = socket_path(self._config.folder, self._config.number)
        Path(path).unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listener.listen(256)
        spawn("accept", self._connections.accept_forever, listener)
        self._entry.polls, self._entry.ready = self._polls, True

    def assign(self, assignment: Assignment) -> None:
        """Serve a model without loading it yet, or change its isolation."""
        hosted = self._register(assignment)
        hosted.accepting = True
        if (isolation := hosted.isolation()) is not None:
            self._scheduler.fail_waiting(hosted, isolation)

    def load(self, assignment: Assignment) -> Assignment:
        """Returns the assignment with its bytes filled in."""
        hosted = self._register(assignment)
        self._residency.load(hosted)
        gc.freeze()  # A plan is many objects. Hidden from the collector, they cause no pause during requests.
        return hosted.assignment

    def unload(self, key: str) -> None:
        self._connections.catch_up()
        if key in self._scheduler.models:
            self._residency.unload(self._scheduler.models[key])

    def profile(self, key: str) -> tuple[dict[str, int], dict[str, float]]:
        if (hosted := self._scheduler.models.get(key)) is None:
            raise UnknownModel("the model is not loaded")
        if (isolation := hosted.isolation()) is not None:
            raise isolation
        return self._residency.profile(hosted)

    def drain(self) -> None:
        self._entry.ready = False
        self._connections.catch_up()
        with self._scheduler.lock:
            self._scheduler.changed.wait_for(lambda: not self._entry.load)

    def status(self) -> WorkerStatus:
        device, scheduler = self._device, self._scheduler
        with scheduler.lock:
            models = {key: _status_of(hosted) for key, hosted in scheduler.models.items()}
            states = [hosted.model.state for hosted in scheduler.models.values() if hosted.model]
            weights = {hosted.model.persistent for hosted in scheduler.models.values() if hosted.model}
        return WorkerStatus(
            pid=os.getpid(),
            device=device.name,
            driver=device.driver,
            state="ready",
            spec=device.spec,
            allocated_bytes=device.allocated_bytes,
            allocations=device.allocations,
            compilations=device.compilations,
            peak_bytes=device.peak_bytes,
            budget_bytes=self._residency.budget.bytes,
            persistent_bytes=sum(region.size for region in weights if region),
            workspace_bytes=sum(lane.workspace.size for lane in scheduler.lanes),
            lanes=len(scheduler.lanes),
            queued=sum(model.queued for model in models.values()),
            evictions=self._residency.evictions,
            models=models,
            pci_address=device.pci_address,
            state_bytes=sum(region.size for region in states if region),
        )

    def _register(self, assignment: Assignment) -> HostedModel:
        with self._scheduler.lock:
            hosted = self._scheduler.models.setdefault(assignment.key, HostedModel(assignment))
            hosted.assignment = assignment
        return hosted


def _status_of(hosted: HostedModel) -> ModelStatus:
    state = "resident" if hosted.state == "draining" else hosted.state
    sizes = hosted.assignment.persistent_bytes, hosted.assignment.workspace_bytes
    slots = hosted.assignment.state_bytes, hosted.live_sequences(), hosted.assignment.slots
    progress = arriving.progress if (arriving := hosted.arriving) else None
    return ModelStatus("isolated" if hosted.isolation() else state, *sizes, hosted.queued, *slots, progress)


def _give_up(error: BaseException | None) -> NoReturn:
    log.error("the worker is giving up: %s", error, exc_info=None if isinstance(error, DeviceError) else error)
    os._exit(_FAULT)


class _Control(logging.Handler):
    """Answers the pool's calls, and sends it the log."""

    def __init__(self, channel: BlockingControlChannel) -> None:
        super().__init__()
        self._channel = channel
        self._latest: dict[str, threading.Thread] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.notify("log", record.name, record.levelno, self.format(record))

    def run(self, worker: Worker) -> None:
        """Slow calls get threads. Those about one model run in the order in which they came."""
        while True:
            number, method, arguments = self._channel.next_call()
            call = getattr(worker, method)
            if method in ("load", "unload", "profile", "drain"):
                key = getattr(arguments[0], "key", arguments[0]) if arguments else ""
                self._latest = {name: thread for name, thread in self._latest.items() if thread.is_alive()}
                self._latest[key] = spawn(method, self._answer, number, call, arguments, self._latest.get(key))
            else:
                self._answer(number, call, arguments, None)

    def _answer(self, number: int, call: Callable[..., object], arguments: Any, after: threading.Thread | None) -> None:
        if after is not None:
            after.join()
        try:
            result = call(*arguments)
        except (*REFUSALS, UnknownModel, Unavailable) as refusal:
            result = refusal
        self._channel.answer(number, result)


def main() -> None:
    # A signal to the whole service is the supervisor's to handle: it drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.setswitchinterval(0.0005)  # A lane whose batch has ended should not wait 5 ms for the interpreter.
    threading.excepthook = lambda hook: _give_up(hook.exc_value)
    channel = BlockingControlChannel(socket.socket(fileno=int(sys.argv[1])))
    control = _Control(channel)
    logging.getLogger().addHandler(control)
    number, _, (config,) = channel.next_call()
    logging.getLogger("gpu_runtime").setLevel(config.log_level)
    try:
        try:
            worker = Worker(config)
        except NoDevice as error:
            channel.answer(number, error)
            os._exit(1)
        channel.answer(number, worker.identity())
        control.run(worker)
    except (EOFError, ConnectionError):
        with contextlib.suppress(OSError):
            StatusTable(config.folder).entries[config.number].clear()
        shutil.rmtree(config.folder, ignore_errors=True)  # The pool is closing, or can no longer do this itself.
        os._exit(0)
    except Exception as error:
        _give_up(error)


if __name__ == "__main__":
    main()
