"""Aliases: a reshaped tensor is its source's bytes, and costs no kernel."""

from tests.planner.graphs import Graph, planned, run_kernels


def chain(g, x):
    reshaped = g.Reshape(x, [0, 4, 8], name="reshaped")
    squeezed = g.Squeeze(g.Unsqueeze(reshaped, [1], name="unsqueezed"), [1], name="squeezed")
    return g.Identity(g.Flatten(squeezed, name="flat"), name="same")


def test_a_chain_resolves_to_its_first_source_which_outlives_it():
    g = Graph()
    hidden = g.linear(g.input("x", "batch", 16), 16, 32, name="hidden")
    other = g.linear(g.linear(hidden, 32, 16), 16, 32)
    plan = planned(g.model(g.Add(g.linear(other, 32, 32), chain(g, hidden))))
    assert len(run_kernels(plan)) == 4
    for name in ("reshaped", "unsqueezed", "squeezed", "flat", "same"):
        assert (plan.placements[name].memory, plan.placements[name].alias_of) == ("alias", "hidden")
    assert plan.placements["hidden"].last == len(plan.kernels) - 1


def test_an_input_returned_as_an_output_costs_nothing():
    g = Graph()
    x = g.input("x", "batch", 32)
    plan = planned(g.model(x, chain(g, x)), max={"batch": 2})
    assert not plan.kernels
    assert {port.tensor for port in plan.outputs} == {"x"}
    assert plan.memory.user == 2 * 32 * 4


def test_a_result_is_written_straight_into_the_output_that_reshapes_it():
    g = Graph()
    plan = planned(g.model(chain(g, g.linear(g.input("x", "batch", 16), 16, 32))))
    assert len(run_kernels(plan)) == 1
    assert plan.memory.aux == 0


def test_a_reshape_of_a_channels_last_tensor_is_no_alias():
    g = Graph()
    plan = planned(g.model(g.Flatten(g.conv(g.input("x", 1, 16, 5, 5), 16, 16, 1, 1), name="flat")))
    assert plan.placements["flat"].memory == "user"
