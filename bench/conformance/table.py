"""The table of operators in docs/operators.md."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

import planner.operators  # noqa: F401  (fills the table of operators)
from bench.conformance.cases import Case, Outcome
from planner.importer import masks
from planner.importer.node import OPERATORS, REFUSED
from planner.importer.schemas import NEWEST_OPSET, schema_of

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_GENERATED = re.compile(r"(<!-- conformance: begin -->\n).*(<!-- conformance: end -->)", re.DOTALL)


def summary(cases: Sequence[Case], outcomes: Mapping[str, Outcome]) -> str:
    lines = ["| Cases | All | Pass | Random | Refused | Wrong or failed |", "|---|---|---|---|---|---|"]
    for title, eligible in (("Eligible", True), ("Others", False)):
        statuses: list[str] = [outcomes[case.name].status for case in cases if case.eligible == eligible]
        counts = (len(statuses), *map(statuses.count, ("passed", "random", "refused", "failed")))
        lines.append(f"| {title} | {' | '.join(f'{count:,}' for count in counts)} |")
    return "\n".join(lines)


def write_table(cases: Sequence[Case], outcomes: Mapping[str, Outcome], device: str) -> None:
    results: dict[str, list[Outcome]] = defaultdict(list)
    for case in cases:
        results[case.operator].append(outcomes[case.name])
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    rows = [
        _row(op, results[op]) for op in sorted({*standard, *OPERATORS, *results}) if not op.startswith(masks.DOMAIN)
    ]
    fixed = sum(outcome.detail.startswith("fix=") for outcome in outcomes.values())
    text = "\n".join(
        [
            f"Measured with onnx {onnx.__version__} on {device}. {fixed} of the passes use `fix`.\n",
            summary(cases, outcomes),
            "\n| Operator | Lowered | Cases passed | Refusals |\n|---|---|---|---|",
            *rows,
        ]
    )
    PAGE.write_text(_GENERATED.sub(lambda match: f"{match[1]}{text}\n{match[2]}", PAGE.read_text()))


def _row(op: str, outcomes: list[Outcome]) -> str:
    domain, _, name = op.rpartition(".")
    schema = schema_of(domain, name, NEWEST_OPSET)
    if op in OPERATORS:
        how = f"`{OPERATORS[op].__module__.rpartition('.')[2]}.py`"
    else:
        how = "function body" if schema and schema.has_body and op not in REFUSED else "no"
    refusals = [outcome.detail for outcome in outcomes if outcome.status == "refused"]
    reasons = {re.sub(r"the type \w+ is", "the type is", detail.rpartition(": ")[2]) for detail in refusals}
    reasons = {REFUSED[op]} if op in REFUSED else reasons
    statuses = [outcome.status for outcome in outcomes]
    passed = f"{statuses.count('passed')} of {len(outcomes)}" if outcomes else ""
    passed += f", and {statuses.count('random')} random" if "random" in statuses else ""
    return f"| {op} | {how} | {passed} | {'; '.join(sorted(reasons))} |"
