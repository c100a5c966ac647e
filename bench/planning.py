"""Plan the benchmark models at batch 1 in fp32, and print kernels, memory and planning time. No device is needed.

    python -m bench.planning [--models bert] [--exporters legacy] [--depth 12]

Then plan an encoder, and one ten times as deep. Times are this process's CPU time, without kernel builds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import planner
from bench.models import BATCH, EXPORTERS, LENGTH, TITLES, TOKENS, Model


def timed_plan(path: Path, options: planner.Options) -> tuple[planner.Plan, float]:
    """The most specific plan for the default target, an AVX2 processor."""
    compile_model, started = planner.compile_model, time.process_time()
    plans = compile_model(path, options, planner.Target()).plan.plans
    return plans[-1], time.process_time() - started


def row(model: Model) -> str:
    plan, seconds = timed_plan(model.export(), planner.Options(max=model.dims(1), precision="fp32"))
    kernels, memory = [kernel for kernel in plan.kernels if kernel.stage == "run"], plan.memory
    programs = {kernel.variants[choice.variant].program for kernel in plan.kernels for choice in kernel.choices}
    figures = (len(kernels), len(programs), memory.aux, memory.aux_lower_bound, memory.aux_unshared)
    return f"| {TITLES[model.name]} | {model.exporter} | {' | '.join(f'{n:,}' for n in figures)} | {seconds:.1f} |"


def encoder(layers: int, width: int = 64) -> onnx.ModelProto:
    """Transformer layers with one head and weights of their own."""
    body = """
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  kt = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, kt)  weights = Softmax(scores)  mixed = MatMul(weights, v)  out = MatMul(mixed, wo)
        total = Add(out, x)  normed = LayerNormalization(total, gain)  up = MatMul(normed, wu)  active = Gelu(up)
        down = MatMul(active, wd)  both = Add(down, normed)  y = LayerNormalization(both, gain)
    """
    layer = onnx.parser.parse_graph(f"layer (float x) => (float y) {{ {body} }}")
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo", "wu", "wd"), (width, width)) | {"gain": (width,)}
    random, nodes, weights = np.random.default_rng(0), [], []
    for number in range(layers):
        for node in layer.node:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            nodes[-1].input[:] = [f"y{number - 1}" if name == "x" else f"{name}{number}" for name in node.input]
            nodes[-1].output[0] += str(number)
        for name, shape in shapes.items():
            weights.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), f"{name}{number}"))
    x, y = (onnx.helper.make_tensor_value_info(f"y{n}", 1, [BATCH, LENGTH, width]) for n in (-1, layers - 1))
    graph = onnx.helper.make_graph(nodes, "encoder", [x], [y], weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])


def encoder_seconds(layers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(encoder(layers), path := Path(folder) / "encoder.onnx")
        return timed_plan(path, planner.Options(max={BATCH: 8, LENGTH: TOKENS}))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--depth", type=int, default=12, help="layers in the shallower encoder")
    arguments = parser.parse_args()
    print("| Model | Exporter | Run kernels | Programs | Aux bytes | Lower bound | Unshared | Planning, s |")
    print("|---|---|" + "---:|" * 6)
    for name in arguments.models:
        for exporter in arguments.exporters:
            print(row(Model(name, exporter)), flush=True)
    encoder_seconds(1)  # Templates are compiled on first use.
    shallow, deep = encoder_seconds(arguments.depth), encoder_seconds(10 * arguments.depth)
    print(
        f"\n{arguments.depth} layers: {shallow:.2f} s; ten times as many: {deep:.2f} s, {deep / shallow:.1f} times that"
    )


if __name__ == "__main__":
    main()
