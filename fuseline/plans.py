"""The plans that a session holds on its device. Where a server would advise an option, this takes the advice."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fuseline.source import Source
from gpu_runtime import Device, OverBudget, Session
from gpu_runtime.client import splitting
from gpu_runtime.records import Tensors
from gpu_runtime.tuning.tuner import LOADING_SECONDS
from planner import InvalidInput, InvalidOptions, ModelPlan, Options, UnsupportedModel
from planner.importer.refusals import Refused
from planner.options import LARGEST_DIMENSION
from planner.plan.fixed import without_fixed

log = logging.getLogger("fuseline")

_MOST_LOADED = 4
"""Each has weights and a workspace of its own."""


class _Loaded(NamedTuple):
    plan: ModelPlan
    session: Session


class Plans:
    """For one thread at a time."""

    def __init__(self, source: Source, options: Options, device: Device, tune: bool) -> None:
        self.labels: dict[str, tuple[int | str, ...]] = {}
        """The keys of each output that the file gives as maps. They are known once any plan is loaded."""
        self._source, self._device, self._tune = source, device, tune
        self._asked = self._options = options
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._too_roomy: set[str] = set()
        self._constant_inputs: Sequence[str] = ()
        self._constant_sizes: Sequence[str] = ()
        """What the planner must know of a model that it cannot plan in general. Each request then tells."""
        try:
            plan = self._load(options).plan
        except Refused as refusal:
            if refusal.final or not (refusal.fix or refusal.hot):
                raise
            self._constant_inputs, self._constant_sizes = refusal.fix, refusal.hot
        else:
            if plan.general:
                source.description.add_inferred_shapes(plan)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """Raises `InvalidInput`, or what planning and loading raise."""
        loaded = self._load(options := self._options_for(inputs))
        while True:
            try:
                return _run_in_parts(loaded, inputs, outputs)
            except InvalidInput as refusal:
                if not (refusal.bounds or refusal.hot) or self._is_ruled_out(refusal.bounds, loaded.plan):
                    raise
                options, loaded = self._load_wider(options, loaded.plan, refusal)

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].session.close()

    def _options_for(self, inputs: Tensors) -> Options:
        options, description = self._options, self._source.description
        if sent := [weight.name for weight in description.listed_weights if weight.name in inputs]:
            options = replace(options, override=tuple(dict.fromkeys([*options.override, *sent])))
        if self._constant_inputs:
            values = {name: tuple((inputs[name].ravel() * 1).tolist()) for name in self._constant_inputs}
            options = replace(options, fix=options.fix | values)
        if self._constant_sizes:
            sizes = {
                name: size
                for value in description.inputs
                if value.name in inputs
                for axis, (declared, size) in enumerate(zip(value.shape, inputs[value.name].shape, strict=False))
                for name in (declared, f"{value.name}.{axis}")
                if isinstance(name, str) and name in self._constant_sizes
            }
            options = replace(options, hot=(sizes,))
        return options

    def _is_ruled_out(self, bounds: Mapping[str, int], plan: ModelPlan) -> bool:
        """A bound that the caller has set never grows."""
        return any(bounds.get(plan.synonyms.get(name, name), 0) > most for name, most in self._asked.max.items())

    def _load_wider(self, options: Options, plan: ModelPlan, refusal: InvalidInput) -> tuple[Options, _Loaded]:
        """Bounds rise to a power of two, so that inputs which grow need few plans, unless the model has no room."""
        needed, hot = refusal.bounds, (refusal.hot,) if refusal.hot else options.hot
        exact = replace(options, max=options.max | needed, hot=hot)
        if exact == options:
            raise refusal
        raised = {name: _next_power(size) for name, size in needed.items() if size > plan.bounds.get(name, 0)}
        wider = replace(exact, max=exact.max | raised)
        try:
            loaded = None if _key(wider) in self._too_roomy else self._load(wider)
        except (InvalidOptions, UnsupportedModel, OverBudget):
            self._too_roomy.add(_key(wider))
            loaded = None
        if loaded is None:
            try:
                loaded = self._load(wider := exact)
            except (InvalidOptions, UnsupportedModel, OverBudget) as error:
                raise InvalidInput(f"the run needs a plan with {_key(exact)}, which cannot be made: {error}") from None
        # A measured size shows only in a run, which later requests should not have to make twice.
        measured = {symbol.bound for symbol in plan.plans[0].measured} & needed.keys()
        self._options = replace(self._options, max=self._options.max | {name: wider.max[name] for name in measured})
        return wider, loaded

    def _load(self, options: Options) -> _Loaded:
        if (key := _key(options)) not in self._loaded:
            if self._loaded:
                log.info("loading a further plan, with the options %s", key)
            compiled = self._source.compiled(options, self._device.target)
            if len(self._loaded) >= _MOST_LOADED:
                self._loaded.popitem(last=False)[1].session.close()
            session = Session(compiled, self._device, tune=self._tune, tuning_seconds=LOADING_SECONDS)
            self._loaded[key] = _Loaded(compiled.plan, session)
            self.labels = {port.name: port.labels for port in compiled.plan.outputs if port.labels}
        self._loaded.move_to_end(key)
        return self._loaded[key]


def _key(options: Options) -> str:
    return " ".join(f"{option}={text}" for option, text in options.pairs())


def _next_power(size: int) -> int:
    return min(1 << (size - 1).bit_length(), LARGEST_DIMENSION)


def _run_in_parts(loaded: _Loaded, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
    plan, session = loaded
    inputs = dict(without_fixed(plan.fixed, inputs))
    if plan.batching and inputs.keys() == plan.batching.input_axes.keys():
        dims, batching = plan.bind({name: array.shape for name, array in inputs.items()}), plan.batching
        if splitting.is_needed(plan, dims, inputs):
            parts = (splitting.part_at(start, plan, dims, inputs) for start in splitting.first_rows(plan, dims))
            answers = [session.run(part, outputs=outputs) for part in parts]
            return {name: np.concatenate([a[name] for a in answers], batching.output_axes[name]) for name in outputs}
    return session.run(inputs, outputs=outputs)
