"""`fuseline plan`."""

import argparse
import json
import sys
from pathlib import Path

import planner
from gpu_runtime import NoDevice, open_device
from planner.explain import plan_html, plan_json, plan_text
from service.cli.shared import add_device, add_model_file, add_model_options, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_file(parser)
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--source", action="store_true", help="print each kernel's source too")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the plan as one self-contained page")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    options = model_options(arguments)
    plan = planner.compile_model(arguments.model, options, _target(arguments.device)).plan
    if arguments.html:
        arguments.html.write_text(plan_html(plan, arguments.model.name), encoding="utf-8")
    if arguments.json:
        sources = {"sources": {key: program.source for key, program in plan.programs.items()}}
        print(json.dumps(plan_json(plan) | (sources if arguments.source else {}), indent=1))
    else:
        print(plan_text(plan, arguments.source))


def _target(spec: str | None) -> planner.Target:
    try:
        return open_device(spec).target
    except NoDevice:
        if spec:
            raise
        print("No device works here, so this is the plan for a small CPU; see `fuseline devices`.", file=sys.stderr)
        return planner.Target()
