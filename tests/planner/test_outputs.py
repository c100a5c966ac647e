"""Explicit outputs: a value leaves its group only where something needs it, and is otherwise `no_alloc`."""

from planner.explain import plan_json
from tests.planner.graphs import Graph, compiled, planned, run_kernels


def writes(kernel):
    return {argument.tensor for argument in kernel.arguments if argument.writes}


def test_the_plan_as_json_shows_linking_values_without_bytes():
    g = Graph()
    product = g.MatMul(g.input("x", 4, 32), g.weight(32, 64), name="fc1")
    hidden = g.Relu(g.Add(product, g.weight(64), name="biased"), name="hidden")
    data = plan_json(compiled(g.model(g.MatMul(hidden, g.weight(64, 8), name="y"))).plan)
    tensors = {tensor["name"]: tensor for tensor in data["tensors"]}
    classes = {name: tensors[name]["memory"] for name in ("x", "fc1", "biased", "hidden", "y")}
    assert classes == {"x": "user", "fc1": "no_alloc", "biased": "no_alloc", "hidden": "aux", "y": "user"}
    assert not tensors["biased"].get("bytes")
    assert tensors["hidden"]["bytes"] == data["memory"]["aux"] == data["memory"]["aux_lower_bound"] == 4 * 64 * 4
    first = next(kernel for kernel in data["kernels"] if kernel["stage"] == "run")
    assert (list(first["nodes"]), first["tiles"]) == (["fc1", "biased", "hidden"], 1)


def test_a_group_can_have_several_outputs():
    g = Graph()
    biased = g.linear(g.input("x", "batch", 32), 32, 32, name="biased")
    (kernel,) = run_kernels(planned(g.model(biased, g.Relu(biased, name="a"), g.Tanh(g.Neg(biased), name="b"))))
    assert writes(kernel) == {"biased", "a", "b"}


def test_a_value_is_stored_for_a_later_kernel_and_still_used_in_its_own():
    g = Graph()
    hidden = g.Exp(g.input("x", "batch", 32), name="hidden")
    first, second = run_kernels(planned(g.model(g.Neg(hidden, name="a"), g.linear(hidden, 32, 8))))
    assert writes(first) == {"hidden", "a"}
    assert "hidden" in {argument.tensor for argument in second.arguments}


def test_work_that_no_output_needs_is_dropped():
    g = Graph()
    x = g.input("x", "batch", 32)
    g.linear(x, 32, 32)
    plan = planned(g.model(g.Relu(x)))
    assert [kernel.ops for kernel in plan.kernels] == [("Relu",)]
    assert plan.memory.persistent == 0
