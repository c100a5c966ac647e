"""ONNX's node tests: each operator's own in the interpreter, and a seeded sample on kernels."""

import random

import pytest

from bench.conformance import table
from bench.conformance.backend import INTERPRETER
from bench.conformance.cases import load_cases, run_case
from bench.conformance.pinned import UPDATE, differences


@pytest.fixture(scope="module")
def cases():
    return load_cases()


def test_cases_are_right_or_pinned_as_refused_in_the_interpreter(cases):
    outcomes = [run_case(case, INTERPRETER) for case in cases if "_expanded" not in case.name]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    assert differences(outcomes) == [], f"if that is intended, run `{UPDATE}`"


def test_the_manuals_table_is_what_its_command_writes(cases, tmp_path, monkeypatch):
    """For some operators that have refusals, whose wording changes with the planner's messages."""
    subjects = {"AveragePool", "Det", "If"}
    chosen, manual = [case for case in cases if case.operator in subjects], table.PAGE.read_text()
    monkeypatch.setattr(table, "PAGE", tmp_path / "operators.md")
    table.PAGE.write_text(manual)
    table.write_table(chosen, {case.name: run_case(case, INTERPRETER) for case in chosen}, INTERPRETER)
    starts = tuple(f"| {operator} |" for operator in subjects)
    rows = [line for line in table.PAGE.read_text().splitlines() if line.startswith(starts)]
    assert len(rows) == len(subjects) and set(rows) <= set(manual.splitlines())


def test_a_sample_passes_on_kernels(cases):
    outcomes = [run_case(case, "cpu") for case in random.Random(0).sample([c for c in cases if c.eligible], 12)]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    assert differences(outcomes) == []
