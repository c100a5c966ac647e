"""The list of node tests that are refused, so that a case which passes today cannot become a refusal unnoticed."""

from collections.abc import Collection
from pathlib import Path

from bench.conformance.cases import Outcome

REFUSALS = Path(__file__).with_name("refused.txt")
UPDATE = "python -m bench.conformance --device interpreter --pin [PATTERN]"


def _pinned() -> set[str]:
    return set(REFUSALS.read_text().split())


def differences(outcomes: Collection[Outcome]) -> list[str]:
    """One line for each of these cases on which the list is wrong."""
    pinned = _pinned()
    return sorted(
        f"{o.name} is newly refused: {o.detail}" if o.status == "refused" else f"{o.name} is no longer refused"
        for o in outcomes
        if (o.status == "refused") != (o.name in pinned)
    )


def pin(outcomes: Collection[Outcome]) -> None:
    """Bring the list up to date for these cases, and leave the others as they are."""
    names = _pinned() - {o.name for o in outcomes} | {o.name for o in outcomes if o.status == "refused"}
    REFUSALS.write_text("".join(f"{name}\n" for name in sorted(names)))
