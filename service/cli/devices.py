"""`fuseline devices`."""

import argparse
import json
from dataclasses import asdict

from gpu_runtime import DeviceReport, list_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Fails if no device works, so that scripts can ask."""
    reports = list_devices()
    print(json.dumps(list(map(asdict, reports)), indent=2) if arguments.json else "\n".join(map(_describe, reports)))
    return 0 if any(report.problem is None for report in reports) else 1


def _describe(report: DeviceReport) -> str:
    hardware = f" ({report.kind.upper()}, {report.memory_bytes / 2**30:.1f} GiB)" if report.kind else ""
    lines = [
        report.problem or "passes the test kernel" + "; the default" * report.default,
        report.same_as and f"the same hardware as {report.same_as}",
        report.remedy and f"to fix it: {report.remedy}",
    ]
    return "\n".join([f"{report.spec:<10} {report.name}{hardware}", *(f"{'':<10} {line}" for line in lines if line)])
