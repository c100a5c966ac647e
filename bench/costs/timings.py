"""Times the tilings of each product with the tuner, and keeps the times in a file."""

import dataclasses
import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench.contest import programs_of
from bench.costs.products import Layer
from gpu_runtime import Device, Session, open_device
from gpu_runtime.drivers import compile_farm
from planner import Compiled, Target


@dataclass(frozen=True)
class Contest:
    """One product at one shape."""

    product: str
    dims: dict[str, int]
    nanoseconds: dict[str, int]
    """By the label of each tiling."""


@dataclass(frozen=True)
class Timings:
    device: str
    target: Target
    contests: list[Contest]

    def write(self, path: Path) -> None:
        """JSON Lines: the device, then one line for each contest."""
        head = {"device": self.device, "target": dataclasses.asdict(self.target)}
        path.write_text("".join(f"{json.dumps(line)}\n" for line in (head, *map(dataclasses.asdict, self.contests))))

    @classmethod
    def read(cls, path: Path) -> Self:
        head, *contests = map(json.loads, path.read_text().splitlines())
        return cls(head["device"], Target(**head["target"]), [Contest(**contest) for contest in contests])


def measure(device_spec: str, products: Iterable[Layer]) -> Timings:
    with tempfile.TemporaryDirectory() as cache:  # The usual cache would answer with an earlier run's times.
        device = open_device(device_spec, Path(cache))
        models = {product.name: product.compile(device.target) for product in products}
        # Built together to fill every core. The executables last as long as this name does.
        built = device.programs.attempt(p for model in models.values() for p in programs_of(model.plan, tune=True))
        print(f"Built {len(built)} programs for {device.name}", flush=True)
        compile_farm.wait_for_helpers_to_exit()
        contests = [contest for name, model in models.items() for contest in _time(device, name, model)]
    return Timings(device.name, device.target, contests)


def _time(device: Device, name: str, model: Compiled) -> list[Contest]:
    """The tuner logs and leaves out a tiling that does not build, or whose result is wrong."""
    with Session(model, device, tune=True) as session:
        trials = session.trials
    products = {kernel.name for kernel in model.plan.plans[0].kernels if kernel.skeleton in ("contraction", "patches")}
    contests: dict[str, Contest] = {}
    for trial in trials:
        if trial.kernel in products and trial.seconds:
            contest = contests.setdefault(str(trial.dims), Contest(name, trial.dims, {}))
            contest.nanoseconds[trial.variant] = round(trial.seconds * 1e9)
    print(f"{name}: {sum(len(contest.nanoseconds) for contest in contests.values())} timings", flush=True)
    return list(contests.values())
