"""One model on one device, in this process: for tests, benchmarks and scripts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.base import Device
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.run import Run
from gpu_runtime.engine.stepping import Stepper
from gpu_runtime.engine.weights import weights_in_memory
from gpu_runtime.records import Tensors
from gpu_runtime.tensors.inputs import bind_inputs, bind_packed_inputs, with_seeds
from gpu_runtime.tuning.profiler import KernelTime, profile
from gpu_runtime.tuning.tuner import Trial, Tuner
from planner import Compiled, InvalidInput
from planner.plan import Kernel
from planner.plan.fixed import without_fixed
from planner.plan.strings import StringCodes


class Session:
    """Loads a model as a worker does, onto a lane of its own. Use it from one thread, and close it.

    The plan may be for any target of the device's dialect that the device can run. `tune` times every variant, or as
    many as fit in `tuning_seconds`. `variant` overrides the choice among `Kernel.variants` for each run kernel.
    """

    def __init__(
        self,
        compiled: Compiled,
        device: Device,
        *,
        tune: bool = False,
        tuning_seconds: float | None = None,
        variant: Callable[[Kernel], int] | None = None,
    ) -> None:
        if tune and variant is not None:
            raise ValueError("a session cannot both tune and force a variant")
        self.trials: list[Trial] = []
        """With `tune`, the time or failure of every variant."""
        self._model = model = Model(device, compiled.plan, variant)
        self._lane = lane = Lane(device, compiled.plan.target.max_buffer_bytes)
        self._last: tuple[Run, int, dict[str, int]] | None = None
        self._checked: tuple[object, int, dict[str, int]] | None = None
        try:
            tuner = Tuner(model, tuning_seconds) if tune else None
            model.build()
            model.load_weights(lane.queue, weights_in_memory(compiled.weights))
            if model.has_caches:
                model.allocate_state(lane.queue)
            lane.resize(compiled.plan.workspace_bytes, model.staging_bytes)
            if tuner is not None:
                tuner.compile()
                tuner.measure(lambda: nullcontext(lane))
                self.trials = tuner.trials()
            model.build_chains()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        inputs: Mapping[str, NDArray[np.generic]],
        lengths: Sequence[int] | None = None,
        *,
        seed: int | None = None,
        slots: Sequence[int] | None = None,
        pasts: Sequence[int] | None = None,
        outputs: Collection[str] = (),
    ) -> Tensors:
        """The `outputs` or else all, strings as `str`. A `seed` makes random operators repeat. Raises `InvalidInput`.

        With `lengths`, the rows of a model that packs lie end to end, along a first axis of tokens.
        In a model with caches, each row is appended to one of `slots`, after as many positions as `pasts` says. By
        default the rows take the first slots, and have no past. State that is carried is plain inputs and outputs here.
        """
        if self._model.persistent is None:
            raise ValueError("the session is closed")
        codes = StringCodes.of(self._model.plan)
        given = without_fixed(self._model.plan.fixed, {name: np.asarray(value) for name, value in inputs.items()})
        arrays = codes.encode(given, self._model.plan.inputs)
        if lengths is None:
            index, dims = self._plan_for(arrays)
            run = self._lane.run_for(self._model, index, dims)
        else:
            dims, index = bind_packed_inputs(self._model.plan, arrays, lengths), 0
            run = self._lane.packed_run(self._model, lengths)
        if self._model.has_caches:
            self._place_rows(run, range(len(run.lengths)) if slots is None else slots, pasts or [0] * len(run.lengths))
        elif slots is not None or pasts is not None:
            raise InvalidInput("the model has no caches that grow in place; leave out slots and pasts")
        given = with_seeds(self._model.plan, arrays, seed, lengths=lengths)
        for name, tensor in run.inputs.items():
            tensor.array[...] = given[name]
        self._last = run, index, dims
        names = list(outputs or run.outputs)
        self._lane.execute(run, names)
        return codes.decode({name: run.outputs[name].array.copy() for name in names}, run.plan.outputs)

    def _plan_for(self, inputs: Mapping[str, NDArray[np.generic]]) -> tuple[int, dict[str, int]]:
        """Its index, and the symbols' values. Inputs like the last call's are not checked again."""
        signature = [(name, array.shape, array.dtype) for name, array in inputs.items()]
        if self._checked is None or self._checked[0] != signature:
            dims = bind_inputs(self._model.plan, inputs)
            self._checked = signature, self._model.plan.select(dims), dims
        return self._checked[1:]

    def _place_rows(self, run: Run, slots: Sequence[int], pasts: Sequence[int]) -> None:
        state, rows = self._model.plan.state, len(run.lengths)
        assert state is not None
        if not len(slots) == len(pasts) == len(set(slots) & set(range(state.slots))) == rows:
            raise InvalidInput(f"each of the {rows} rows needs a past, and a slot of its own below {state.slots}")
        if not all(0 <= past <= state.most_positions - n for past, n in zip(pasts, run.lengths, strict=True)):
            raise InvalidInput(f"a row's past and length may come to {state.most_positions} positions")
        run.place_rows(slots, pasts)

    def poison_state(self) -> None:
        """Like `poison`, for the caches."""
        if self._model.state is not None:
            self._model.state.fill(self._lane.queue, 0xFF)

    def poison(self) -> None:
        """Fill the workspace with 0xFF bytes, which are NaN or -1, to expose reads of what was never written."""
        self._last = None
        self._lane.workspace.fill(self._lane.queue, 0xFF)

    def replay(self) -> None:
        """Launch the last run's kernels again, on the inputs that are on the device, and wait."""
        run = self._last_run()[0]
        if run.plan.steps and run.sizes is not None:
            self._lane.send(run, dict.fromkeys(run.inputs, ()))  # The steps have changed the sizes.
        self._lane.play(run)
        self._lane.queue.finish()

    def profile(self) -> list[KernelTime]:
        """The device's time for each kernel that the last run launched."""
        run, index, dims = self._last_run()
        if isinstance(run.recordings, Stepper):
            dims = run.recordings.dims
        return profile(self._lane, self._model, index, dims)

    def close(self) -> None:
        self._last = None
        self._lane.resize(0, 0)
        self._lane.forget(self._model)
        self._model.free()

    def _last_run(self) -> tuple[Run, int, dict[str, int]]:
        if self._last is None:
            raise ValueError("there are no inputs on the device; call run() first")
        return self._last
