"""A real plan of a small residual network. No kernel is built."""

import numpy as np
import pytest
from onnx import helper

import planner
from bench.tiny_models import build

ODD_NAME = "<b>fc\x1b[2J</b>"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.standard_normal((32, 32), np.float32) for n in range(4)}
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["product"], "fc0"),
        helper.make_node("Relu", ["product"], ["skip"], "act"),
        helper.make_node("MatMul", ["skip", "w1"], ["wide"], "fc1"),
        helper.make_node("Tanh", ["wide"], ["hidden"], "squash"),
        helper.make_node("MatMul", ["hidden", "w2"], ["branch"], "fc2"),
        helper.make_node("Add", ["branch", "skip"], ["sum"], "residual"),
        helper.make_node("MatMul", ["sum", "w3"], [ODD_NAME], ODD_NAME),
        helper.make_node("Unsqueeze", [ODD_NAME, "axis"], ["y"]),
        helper.make_node("Flatten", ["x"], [f"{ODD_NAME} again"]),
    ]
    outputs = {"y": (np.float32, ["n", 1, 32]), f"{ODD_NAME} again": (np.float32, ["n", 32])}
    path = tmp_path_factory.mktemp("plans") / "model.onnx"
    path.write_bytes(build(nodes, {"x": (np.float32, ["n", 32])}, outputs, weights | {"axis": np.array([1])}))
    return planner.compile_model(path, planner.Options(max={"n": 64}, hot=({"n": 2},)), planner.Target()).plan
