"""A fuzzer that keeps the file well formed and damages its meaning: attributes, shapes, types and constants.

Whatever comes out must be refused with a message, or be planned with every load in range. FUSELINE_MUTATIONS sets how
many are tried.
"""

import os
import random
from contextlib import suppress

import numpy as np
import onnx

import planner
from planner import Options, PlannerError, Target
from planner.ir.interpreter import interpreted_bytes
from tests.operators.examples import EXAMPLES
from tests.operators.support import imported, interpret_general, saved

NUMBERS = (-3, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 2**31, -(2**63), 2**63 - 1)
TYPES = (1, 2, 3, 6, 7, 9, 10, 11, 13, 16)


def change_attribute(model, choose):
    node = choose(model.graph.node)
    if onnx.defs.has(node.op_type) and choose([True, False]):
        for name, formal in sorted(onnx.defs.get_schema(node.op_type).attributes.items()):
            if formal.type.name in ("INT", "INTS") and choose([True, False, False]):
                value = choose(NUMBERS[:12]) if formal.type.name == "INT" else [choose(NUMBERS[1:9]) for _ in "hw"]
                node.attribute.extend(
                    [onnx.helper.make_attribute(name, value)] * all(a.name != name for a in node.attribute)
                )
    elif node.attribute:
        attribute = choose(node.attribute)
        if attribute.ints:
            attribute.ints[choose(range(len(attribute.ints)))] = choose(NUMBERS)
        elif attribute.type == attribute.INT:
            attribute.i = choose(NUMBERS)
        else:
            node.attribute.remove(attribute)


def change_input(model, choose):
    kind = choose(model.graph.input).type.tensor_type
    fixed = [dim for dim in kind.shape.dim if not dim.dim_param]
    if (how := choose(["type", "size", "size", "rank"])) == "type":
        kind.elem_type = choose(TYPES)
    elif how == "size" and fixed:
        choose(fixed).dim_value = choose(range(7))
    else:
        kind.shape.dim.add(dim_value=choose(range(3)))


def change_weight(model, choose):
    if model.graph.initializer:
        weight = choose(model.graph.initializer)
        array = onnx.numpy_helper.to_array(weight).copy()
        if 0 < array.size <= 8 and choose([True, True, False]):
            array.flat[choose(range(array.size))] = np.array(choose(NUMBERS)).astype(array.dtype)
        elif array.ndim and array.size:
            array = np.delete(array, slice(choose([1, 2, 99])), choose(range(array.ndim)))
        weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))


def change_wiring(model, choose):
    node = choose(model.graph.node)
    names = ["", *(value.name for value in (*model.graph.input, *model.graph.initializer))]
    node.input[choose(range(len(node.input)))] = choose(names)


def mutant(seed):
    choose = random.Random(seed).choice
    example = EXAMPLES[choose(sorted(EXAMPLES))]
    model = example.model
    for _ in range(choose([1, 1, 2])):
        choose([change_attribute, change_attribute, change_input, change_weight, change_wiring])(model, choose)
    return example, model


def results_of(example, model, folder):
    """Each feed that the mutant takes, with its answer."""
    path, results = saved(model, folder), []
    with suppress(PlannerError):
        planner.compile_model(path, Options(), Target())
        feeds = example.feeds_for(model)
        for feed in feeds:
            sizes = {f"{name}.{axis}": size for name, array in feed.items() for axis, size in enumerate(array.shape)}
            with suppress(PlannerError):
                graph, _ = imported(path, Options(max={name: max(size, 1) for name, size in sizes.items()}))
                if max(map(interpreted_bytes, graph.tensors())) < 1 << 26:
                    results.append((feed, interpret_general(path, [feed])[0]))
    return results


def test_no_mutant_crashes_the_planner_or_reads_out_of_range(tmp_path):
    count, ran = int(os.environ.get("FUSELINE_MUTATIONS", 100)), 0
    for seed in range(count):
        print(f"seed {seed}")
        ran += bool(results_of(*mutant(seed), tmp_path))
    assert ran > count / 10
