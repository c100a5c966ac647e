"""A generation's next step is queued behind the one under way. The scheduler is driven by hand, on one lane."""

import threading
from collections import defaultdict

import pytest

from gpu_runtime import PoolSettings
from gpu_runtime.engine.lane import Lane
from gpu_runtime.ipc.assignments import Assignment, stamp_of
from gpu_runtime.ipc.messages import FAILED, MADE
from gpu_runtime.ipc.status_table import StatusTable
from gpu_runtime.worker import generation
from gpu_runtime.worker.generation import Generation
from gpu_runtime.worker.hosted import HostedModel
from gpu_runtime.worker.residency import Residency
from gpu_runtime.worker.scheduler import Scheduler
from gpu_runtime.worker.turns import Turn
from tests.kernels.compare import reference
from tests.kernels.nvidia import open_card
from tests.runtime.decoders import VOCABULARY, compiled_decoder, decoder, greedy, settings

SLOTS = 5
ALONE = reference(decoder())


@pytest.fixture(scope="module", params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda", "opencl"))])
def scheduler(request, staged_cpu, tmp_path_factory):
    device = staged_cpu if request.param == "cpu" else open_card(request.param)[0]
    folder, pool = tmp_path_factory.mktemp("ahead"), PoolSettings(lanes=1, tune=False)
    entry = StatusTable.create(folder, 1, pool).entries[0]
    scheduler = Scheduler([Lane(device)], pool, entry)
    residency = Residency(device, scheduler, pool, entry)
    compiled_decoder(device.target, True, SLOTS).save(folder / "plan")
    for key in ("one", "other"):
        scheduler.models[key] = HostedModel(Assignment(key, folder / "plan", stamp_of(folder / "plan")))
        residency.load(scheduler.models[key])
    yield scheduler
    assert entry.load == 0 and not any(hosted.live_sequences() for hosted in scheduler.models.values())


class Caller:
    """`events` has "play" for each step that is queued, and a stream's name for each token that it is sent."""

    def __init__(self, scheduler):
        self.scheduler, self.waiting, self.events = scheduler, {}, []
        self.tokens, self.failed = defaultdict(list), []
        self.after = {}
        """What to do once a stream has so many tokens."""

    def start(self, name, prompt, count, stops=(), key="one"):
        values = {setting: array.tobytes() for setting, array in settings().items()}
        own = {"unread": prompt, "settings": values, "tokens_left": count, "stop_tokens": frozenset(stops), "seed": 0}
        with self.scheduler.lock:
            self.scheduler.admit([Generation(self, name, key, (), (), 0, [], 8, 0, False, **own)])

    def send(self, *messages):
        self.failed += [message[1] for message in messages if message[0] == FAILED]
        for name, token, _ in (made for message in messages if message[0] == MADE for made in message[1]):
            if token is not None:
                self.tokens[name].append(token)
                self.events.append(name)

    def listen(self):
        for name, count in [(name, count) for name, count in self.after if len(self.tokens[name]) >= count]:
            with self.scheduler.lock:
                self.after.pop((name, count))()

    def run(self):
        """Returns how many jobs that took."""
        jobs = 0
        while True:
            with self.scheduler.lock:
                self.listen()
                if (job := self.scheduler.next_job()) is None:
                    return jobs
            self.scheduler.perform(job, Turn(threading.Lock()))
            jobs += 1


@pytest.fixture
def caller(scheduler, monkeypatch):
    caller, play = Caller(scheduler), Lane.play
    monkeypatch.setattr(Lane, "play", lambda *arguments: (caller.events.append("play"), play(*arguments)))
    monkeypatch.setattr(scheduler, "listen", caller.listen)
    monkeypatch.setattr(generation, "_HOLD_NS", 0)
    return caller


def test_each_step_is_queued_before_the_last_is_read_and_is_watched_by_itself(caller, scheduler, monkeypatch):
    watched = []
    monkeypatch.setattr(scheduler._entry, "begin", lambda *_: watched.append(len(caller.tokens["a"])))
    caller.start("a", [1, 2, 3], 4)
    assert caller.run() == 1
    assert caller.events == ["play", "play", "a", "play", "a", "play", "a", "a"]
    assert caller.tokens["a"] == greedy(ALONE, [1, 2, 3], 4) and len(watched) == 4


def test_streams_join_and_end_without_a_pause_and_a_wasted_step_harms_no_heir(caller, scheduler):
    asked = {"a": ([1], 9), "b": ([2, 3], 3), "c": ([4], 30), "d": ([5] * 7, 30), "e": ([6, 7], 30)}
    heirs = {"f": ([8] * 150, 6), "g": ([9], 6), "h": ([3, 1], 6)}
    expected = {name: greedy(ALONE, *pair) for name, pair in (asked | heirs).items()}
    stop = expected["a"][1]
    expected["a"], expected["d"] = expected["a"][: expected["a"].index(stop) + 1], expected["d"][:5]
    for name, (prompt, count) in asked.items():
        caller.start(name, prompt, count, {stop} if name == "a" else ())

    def leave():
        scheduler.leave(caller, "d", "one", None)
        caller.start("h", *heirs["h"])

    caller.after["a", len(expected["a"])] = lambda: caller.start("f", *heirs["f"])
    caller.after["b", 3] = lambda: caller.start("g", *heirs["g"])
    caller.after["d", 5] = leave
    assert caller.run() == 1
    assert caller.tokens == expected and not caller.failed


def test_a_step_that_fails_drops_the_one_behind_it(caller):
    caller.start("a", [1], 8)
    caller.start("b", [2, 3], 8)
    caller.after["a", 2] = lambda: caller.start("bad", [3, VOCABULARY], 8)
    caller.after["a", 3] = lambda: caller.start("c", [4] * 5, 3)
    assert caller.run() == 2 and caller.failed == ["bad"]
    assert caller.tokens == {"a": greedy(ALONE, [1], 8), "b": greedy(ALONE, [2, 3], 8), "c": greedy(ALONE, [4] * 5, 3)}


def test_another_model_gets_the_lane(caller):
    caller.start("long", [1], 60)
    caller.after["long", 3] = lambda: caller.start("short", [2], 1, key="other")
    caller.run()
    assert caller.events[: caller.events.index("short")].count("long") == 4
    assert caller.tokens == {"long": greedy(ALONE, [1], 60), "short": greedy(ALONE, [2], 1)}


def test_fast_steps_share_a_write_but_a_first_token_a_last_and_a_pause_do_not_wait(caller, monkeypatch):
    monkeypatch.setattr(generation, "_HOLD_NS", 10**12)
    caller.start("a", [1, 2, 3], 5)
    caller.run()
    assert caller.events == ["play", "play", "a", "play", "play", "play", "a", "a", "a", "a"]
    caller.events.clear()
    caller.start("long", [1], 9)
    caller.after["long", 1] = lambda: caller.start("short", [2], 1, key="other")
    caller.run()
    assert caller.events[: caller.events.index("short")].count("long") == 2
    assert caller.tokens["long"] == greedy(ALONE, [1], 9)
