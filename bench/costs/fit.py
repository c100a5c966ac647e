"""Fits the cost models' constants to timings, and judges constants by the tilings that they choose."""

import dataclasses
import functools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from bench.costs.products import PRODUCTS
from bench.costs.timings import Timings
from planner import Target
from planner.kernels.contraction import pipelined, tensor_tilings
from planner.kernels.contraction.costs import PIPELINED_COSTS, TENSOR_COSTS
from planner.kernels.patches.costs import PATCH_COSTS
from planner.kernels.patches.estimates import Estimates
from planner.kernels.patches.tilings import Sizes, tilings
from planner.kernels.spec import Dims, Spec
from planner.kernels.variants import SHORT_LIST

Constants = tuple[Any, ...]
"""A record of constants for each body. Their costs are compared, so they are fitted together."""
SHIPPED: Constants = (TENSOR_COSTS, PIPELINED_COSTS, PATCH_COSTS)

_LAUNCH_NANOSECONDS = 1000
"""A first guess at what every timing holds beside its cost. It is fitted too, but changes no choice."""
_PULL = 0.05
"""How hard a constant is drawn to its shipped value, which decides those that the timings say nothing about."""
_OUTLIER = 0.1
"""A relative error past this counts linearly, and not by its square."""


@dataclass(frozen=True)
class Point:
    """One timing, with the features of its tiling."""

    body: int
    features: Any
    nanoseconds: int

    def cost(self, constants: Constants) -> float:
        return float(constants[self.body].nanoseconds(self.features))


class Quality(NamedTuple):
    """Times as multiples of each contest's fastest tiling."""

    default: float
    """Of the tiling with the lowest cost, as a geometric mean over the contests."""
    worst_default: float
    tuned: float
    """Of the fastest tiling on a hot plan's short list, likewise."""


def described(spec: Spec, target: Target, dims: Dims) -> Iterator[tuple[int, str, Any]]:
    """For each tiling: its body's place among the `Constants`, its label and its features."""
    if spec.kind == "patches":
        estimates = Estimates(spec, target)
        yield from ((2, t.label, estimates.features(t, dims)) for t in tilings(Sizes.of(spec), target))
    else:
        for place, body in enumerate((tensor_tilings, pipelined)):
            yield from ((place, t.label, body.features(spec, target, t, dims)) for t in body.tilings(spec, target))


def contests_of(timings: Timings) -> dict[str, list[list[Point]]]:
    """For each product, the points of each contest. Tilings and products that are no longer offered are left out."""
    found: dict[str, list[list[Point]]] = {}
    target = timings.target
    spec_of = functools.cache(lambda name: PRODUCTS[name].spec(target))
    for contest in timings.contests:
        if contest.product not in PRODUCTS:
            continue
        points = [
            Point(body, features, contest.nanoseconds[label])
            for body, label, features in described(spec_of(contest.product), target, contest.dims)
            if label in contest.nanoseconds
        ]
        if points:
            found.setdefault(contest.product, []).append(points)
    return found


def fit(contests: Iterable[Sequence[Point]]) -> Constants:
    """Least squares on the logarithm of time, from the shipped constants on. Each is scaled, so none changes sign."""
    points = sorted((point for contest in contests for point in contest), key=lambda point: point.body)
    measured = np.array([point.nanoseconds for point in points])

    @functools.lru_cache(maxsize=128)  # A derivative moves one constant, and so leaves the other body's costs alone.
    def costs(body: int, record: Any) -> list[float]:
        return [record.nanoseconds(point.features) for point in points if point.body == body]

    def errors(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        launch, *factors = np.exp(logs).tolist()
        estimates = np.concatenate([costs(body, record) for body, record in enumerate(_scaled(factors))])
        return np.concatenate([np.log((estimates + launch * _LAUNCH_NANOSECONDS) / measured), _PULL * logs])

    start = np.zeros(1 + sum(len(dataclasses.fields(record)) for record in SHIPPED))
    logs = least_squares(errors, start, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-4).x
    return _scaled(np.exp(logs[1:]).tolist())


def _scaled(factors: Iterable[float]) -> Constants:
    remaining = iter(factors)
    return tuple(
        type(record)(**{name: value * next(remaining) for name, value in vars(record).items()}) for record in SHIPPED
    )


def quality(judged: Iterable[tuple[Sequence[Point], Constants]]) -> Quality:
    """How good the choices are that each set of constants makes in its contest."""
    defaults, tuned = [], []
    for contest, constants in judged:
        times = [point.nanoseconds for point in sorted(contest, key=lambda point: point.cost(constants))]
        defaults.append(times[0] / min(times))
        tuned.append(min(times[:SHORT_LIST]) / min(times))
    return Quality(statistics.geometric_mean(defaults), max(defaults), statistics.geometric_mean(tuned))


def held_out_quality(by_product: Sequence[Sequence[Sequence[Point]]]) -> Quality:
    """Each half of the products is judged by constants that were fitted to the other half."""
    halves = [[contest for product in by_product[first::2] for contest in product] for first in (0, 1)]
    fitted = [fit(half) for half in reversed(halves)]
    return quality((contest, constants) for half, constants in zip(halves, fitted, strict=True) for contest in half)
