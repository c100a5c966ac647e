"""`fuseline bench`."""

import argparse
import json
from typing import Any

import planner
from gpu_runtime import benchmark, open_device
from service.cli.shared import add_device, add_model_file, add_model_options, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_file(parser)
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the times as JSON")
    parser.add_argument(
        "--tune", action=argparse.BooleanOptionalAction, help="time kernel variants first (default: on GPUs only)"
    )
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    options = model_options(arguments)
    device = open_device(arguments.device)
    result = benchmark(planner.compile_model(arguments.model, options, device.target), device, tune=arguments.tune)
    print(json.dumps(result, indent=2) if arguments.json else _table(result))


def _table(result: dict[str, Any]) -> str:
    flops, traffic = result["limits"]["flops_per_s"], result["limits"]["bytes_per_s"]
    lines = [f"{result['device']}, through {result['driver']}: {flops / 1e9:,.0f} GFLOP/s, {traffic / 1e9:,.0f} GB/s"]
    for shape in result["runs"]:
        dims = ", ".join(f"{name}={size}" for name, size in shape["dims"].items()) or "the model's one shape"
        lines += ["", f"At {dims}: {shape['median_ms']:.3f} ms in {len(shape['kernels'])} kernels"]
        lines.append(f"{'kernel':<8}{'ms':>9}{'GFLOP/s':>11}{'of limit':>10}{'GB/s':>9}{'of limit':>10}  operators")
        lines += [
            f"{kernel['name']:<8}{kernel['ms']:>9.4f}"
            f"{kernel['flops_per_s'] / 1e9:>11,.1f}{kernel['flops_per_s'] / flops:>10.0%}"
            f"{kernel['bytes_per_s'] / 1e9:>9,.1f}{kernel['bytes_per_s'] / traffic:>10.0%}"
            f"  {' '.join(dict.fromkeys(kernel['ops']))} [{kernel['variant']}]"
            for kernel in shape["kernels"]
        ]
    return "\n".join(lines)
