"""What holds for planning as a whole."""

import gc
import os
import subprocess
import sys

import pytest

from planner import ModelPlan
from planner.ir.primitives import Constant
from tests.kernels.nvidia import HOPPER
from tests.planner import layers
from tests.planner.graphs import CPU, GPU, Graph, compiled, planned, run_kernels

DIGEST = """
import hashlib
from tests.planner import graphs, layers, random_graphs
digest = hashlib.sha256()
for model in (layers.encoder(2), layers.residual_network(2), *(random_graphs.RandomGraph(i).model for i in range(6))):
    for target in (graphs.CPU, graphs.GPU):
        built = graphs.compiled(model, target, max={d.dim_param: 9 for d in model.graph.input[0].type.tensor_type.shape.dim if d.dim_param})
        digest.update(built.plan.to_json() + b"".join(array.tobytes() for array in built.weights.values()))
print(digest.hexdigest())
"""  # noqa: E501


def test_two_processes_write_the_same_bytes(request):
    def digest(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", DIGEST], env=environment, cwd=request.config.rootpath)

    assert digest("1") == digest("2")


def test_a_plan_survives_the_disk(tmp_path):
    built = compiled(layers.encoder(), hot=({"batch": 1, "length": 8},))
    built.save(tmp_path)
    assert ModelPlan.read(tmp_path) == built.plan


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_no_name_from_the_model_reaches_the_source(target):
    g = Graph()
    x = g.input("secret */ input", "secret\nbatch", 32)
    y = g.Softmax(g.MatMul(x, g.weight(32, 32, name='secret"weight'), name="secret;node"), name="secret}")
    assert not any("secret" in program.source for program in compiled(g.model(y), target).plan.programs.values())


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
@pytest.mark.parametrize("model", [layers.encoder, layers.residual_network])
@pytest.mark.usefixtures("default_variants")
def test_the_process_keeps_no_weights_of_a_model_that_it_has_planned(model, target):
    def constants():
        gc.collect()
        return {one for one in gc.get_objects() if type(one) is Constant}

    before = constants()
    compiled(model(1), target)
    assert constants() <= before


def test_a_deep_network_needs_no_recursion():
    assert len(run_kernels(planned(layers.encoder(40), max={"batch": 1}))) <= 40 * 7 + 2


LINKS = {
    "elementwise": lambda g, x: g.Tanh(x),
    "cheap": lambda g, x: g.Neg(x),
    "aliases": lambda g, x: g.Identity(x),
    "transposes": lambda g, x: g.Transpose(x),
    "diamonds": lambda g, x: g.Add(g.Relu(x), g.Transpose(x)),
    "shifts": lambda g, x: g.Pad(g.Slice(x, [1], [8], [0]), [1, 0, 0, 0], mode="edge"),
    "concats": lambda g, x: g.Concat(*g.Split(x, [3, 5], outputs=2)[::-1], axis=0),
}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_gives_short_kernels(link):
    g = Graph()
    x = g.Exp(g.input("x", 8, 8))
    for _ in range(60 if link in ("diamonds", "shifts", "concats") else 1100):
        x = LINKS[link](g, x)
    assert max(len(program.source) for program in compiled(g.model(x)).plan.programs.values()) < 100_000
