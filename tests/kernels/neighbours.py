"""Check that no element's result depends on unrelated neighbours, however extreme, for every operator.

    python -m tests.kernels.neighbours [PATTERN] [--each 3] [--device cpu] [--targets native gpu] [--precision fp32]

The models are ONNX's node tests, the examples that cover other operators, and the cases that cover the skeletons. Some
of an input's elements are made extreme. A result is *unrelated* if no extreme value changes it in the interpreter, or
none does in onnxruntime. Kernels must then give it bit for bit as before.
"""

import argparse
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx

import planner
from bench.conformance.backend import INTERPRETER, PreparedModel
from bench.conformance.cases import load_cases
from gpu_runtime import Session, open_device
from gpu_runtime.tensors.dtypes import is_float
from planner import InvalidInput, Options, UnsupportedModel
from tests.kernels.cases import CASES
from tests.kernels.compare import reference, target_like
from tests.operators.examples import EXAMPLES
from tests.planner.graphs import saved

EXTREMES = (1e6, -1.7e9, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan)
_WINOGRAD_ERROR = 1e-4
"""An outlier moves its tile from Winograd's sums to the direct ones, which round differently."""
_ALWAYS_RELATED = {"ConvTranspose": [1], "GridSample": [1], "DeformConv": [2], "Resize": [1], "Unique": [0]}
_ALWAYS_RELATED |= dict.fromkeys(("RNN", "GRU", "LSTM"), range(8))
"""Inputs for which onnxruntime cannot vouch. It skips a weight's product with a zero, ignores a NaN coordinate, takes a
NaN for a duplicate, and turns a recurrent gate's NaN into a number. `test_neighbours.py` checks those layers' rows."""


@dataclass
class Subject:
    model: onnx.ModelProto
    inputs: dict
    options: dict = field(default_factory=dict)


def from_node_test(case):
    prepared = PreparedModel(case.model, INTERPRETER)
    prepared.run(case.inputs)
    weights = {weight.name for weight in case.model.graph.initializer}
    names = [value.name for value in case.model.graph.input if value.name not in weights]
    inputs = dict(zip(names, case.inputs, strict=True))
    return Subject(case.model, inputs, {"fix": {name: tuple(inputs[name].ravel().tolist()) for name in prepared.fixed}})


def from_example(example):
    return Subject(example.model, max(example.feeds, key=lambda feed: sum(x.size for x in feed.values())))


def from_case(case):
    return Subject(case.model, case.examples()[0][0], case.options)


def violations(subject, device, target, precision="fp32"):
    """How many unrelated results were compared, and a line for each run in which some changed."""
    options = Options(precision=precision, **subject.options)
    compared, found = 0, []
    operands = ((node.op_type, *operand) for node in subject.model.graph.node for operand in enumerate(node.input))
    related = {name for op, position, name in operands if position in _ALWAYS_RELATED.get(op, ())}
    with saved(subject.model) as path, np.errstate(all="ignore"):

        def sent(inputs):
            return {name: x for name, x in inputs.items() if name not in options.fix}

        oracles = [lambda inputs: planner.interpret(path, options, sent(inputs), seed=0)]
        with suppress(Exception):  # onnxruntime lacks some operators and types.
            (second := reference(subject.model))(subject.inputs)
            oracles.append(second)
        built = planner.compile_model(path, options, target)
        exact = not any("Winograd" in program.source for program in built.plan.programs.values())
        with Session(built, device) as session:
            clean, expected = session.run(sent(subject.inputs), seed=0), [oracle(subject.inputs) for oracle in oracles]
            for name, where in _spoilt_places(sent(subject.inputs)):
                feeds = [subject.inputs | {name: _spoilt(subject.inputs[name], where, value)} for value in EXTREMES]
                witnesses = list(zip(oracles, expected, strict=True))[: 1 if name in related else None]
                masks = [_unchanged(oracle, feeds, before) for oracle, before in witnesses]
                for value, feed in zip(EXTREMES, feeds, strict=True):
                    with suppress(InvalidInput):
                        for output, result in session.run(sent(feed), seed=0).items():
                            unrelated = np.logical_or.reduce([mask[output] for mask in masks])
                            compared += int(unrelated.sum())
                            if changed := (unrelated & ~_same(result, clean[output], exact)).sum():
                                found.append(f"{value:g} in {name} changes {changed} unrelated elements of {output}")
    return compared, found


def _spoilt_places(inputs):
    """For each float input: one element, and then a few."""
    random = np.random.default_rng(0)
    for name, x in inputs.items():
        for count in {1, min(x.size // 8 + 1, 12)} if is_float(x) and x.size > 1 else ():
            yield name, random.choice(x.size, count, replace=False)


def _spoilt(x, where, value):
    x = x.copy()
    x.flat[where] = value
    return x


def _unchanged(oracle, feeds, before):
    masks = {name: np.ones(np.shape(y), bool) for name, y in before.items()}
    for feed in feeds:
        try:
            after = oracle(feed)
        except Exception:  # It refuses the value, and so vouches for nothing.
            return {name: np.zeros_like(mask) for name, mask in masks.items()}
        masks = {name: mask & _same(np.asarray(after[name]), np.asarray(before[name])) for name, mask in masks.items()}
    return masks


def _same(a, b, exact=True):
    if a.shape != b.shape:
        return np.False_
    return (a == b) | ((a != a) & (b != b)) if exact else np.isclose(a, b, _WINOGRAD_ERROR, _WINOGRAD_ERROR, True)


def subjects(pattern, each):
    """Names, and functions that give the subjects. Of an operator's node tests, the largest come first."""
    taken = Counter()
    cases = [case for case in load_cases() if "_expanded" not in case.name and re.search(pattern, case.name)]
    sizes = {case.name: sum(x.size for x in case.inputs if isinstance(x, np.ndarray) and is_float(x)) for case in cases}
    for case in sorted(cases, key=lambda case: -sizes[case.name]):
        taken[case.operator] += 1
        if sizes[case.name] > 1 and taken[case.operator] <= each:
            yield case.name, lambda case=case: from_node_test(case)
    yield from ((name, lambda e=e: from_example(e)) for name, e in EXAMPLES.items() if re.search(pattern, name))
    yield from ((name, lambda c=c: from_case(c())) for name, c in CASES.items() if re.search(pattern, name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--each", type=int, default=3, help="node tests for each operator")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--targets", nargs="+", default=["native"])
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    device, totals = open_device(arguments.device), Counter()
    for name, make in subjects(arguments.pattern, arguments.each):
        for target in arguments.targets:
            with suppress(UnsupportedModel):
                compared, found = violations(make(), device, target_like(device, target), arguments.precision)
                totals.update(models=1, compared=compared, failed=int(bool(found)))
                for line in found[:3]:
                    print(f"{name} ({target}): {line}", flush=True)
    print(f"{totals['models']} models, {totals['compared']:,} unrelated results, {totals['failed']} models failed")
    return bool(totals["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
