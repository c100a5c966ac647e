"""Joins programs into a *chain*: one launch that runs many kernels in order, each waiting on the device for the last.

A chain knows programs, not a plan. What it runs, on what grids and at which addresses, is a table among its arguments.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.kernels.writer.holes import Holes
from planner.kernels.writer.rendering import indented
from planner.plan import Parts, Program
from planner.target import REGISTER_FILE, Target

_OFFSET_UNIT = 128
"""Tensors are aligned to it, so that an offset fits into one word."""
_TABLE_WORDS = 1000
"""Kernels take 4 KiB of arguments."""
_HEAD_WORDS = 4
_MAILBOX_BYTES = 16
_OWN_REGISTERS = 16
_BLOCK_SIZES = (512, 384, 256)
_MOST_TEAMS = 14
"""Each needs one of the hardware's 16 barriers."""
_TEAMS_SHARED_BYTES = 200 * 1024
"""More teams are not worth the rest of the first-level cache."""


class ChainStep(NamedTuple):
    """One kernel of a chain's launch."""

    program: str
    groups: int
    offsets: Sequence[int]
    """Of its arguments, each in its region."""
    scalars: Sequence[int]


class _Member(NamedTuple):
    parts: Parts
    threads: int
    teams: int
    pitch: int
    """Shared bytes for each team."""


@dataclass(frozen=True, kw_only=True)
class _Holes(Holes):
    entry: str
    doubles: bool
    """Whether any member computes in float64."""
    helpers: list[str]
    members: list[_Member]
    threads: int
    shared_bytes: int
    values: int
    capacity: int
    """With `values`, as in `Chain`."""
    unit: int
    """Bytes in one unit of an offset."""
    takes_state: bool


@dataclass(frozen=True, eq=False)
class Chain:
    """Its program takes the weights, the workspace, the tensor maps and `COUNTER_BYTES`, and then a table.

    With `takes_state`, the state region comes before the table.
    """

    program: Program
    members: dict[str, int]
    blocks: int
    capacity: int
    """The most steps in one launch."""
    values: int
    """The most offsets and scalars in one step."""
    takes_state: bool = False

    def table(self, steps: Sequence[ChainStep]) -> bytes:
        words = np.zeros(1 + self.capacity * (_HEAD_WORDS + self.values), np.int64)
        tickets = 0
        for row, step in zip(words[1:].reshape(self.capacity, -1)[: len(steps)], steps, strict=True):
            assert not any(offset % _OFFSET_UNIT for offset in step.offsets)
            share = -(-step.groups // self.blocks)
            tickets += -(-step.groups // share)
            values = [*(offset // _OFFSET_UNIT for offset in step.offsets), *step.scalars]
            row[: _HEAD_WORDS + len(values)] = tickets, self.members[step.program], step.groups, share, *values
        words[0] = tickets
        return words.astype(np.uint32).tobytes()


def fit_one_chain(programs: Iterable[Program], target: Target) -> bool:
    """Whether each can be a step, and one block size suits them all."""
    sizes, groups = [], []
    for program in programs:
        parts, threads = program.parts, program.group[0]
        if parts is None or threads % 32 or _pitch(parts) + _MAILBOX_BYTES > target.local_bytes:
            return False
        if 8 * (_HEAD_WORDS + len(parts.pointers) + len(parts.scalars)) >= _TABLE_WORDS:
            return False
        sizes.append(_block_size(parts.registers))
        groups.append(threads)
    return max(groups) <= min(sizes)


def build_chain(programs: Mapping[str, Program], target: Target) -> Chain:
    assert fit_one_chain(programs.values(), target)
    pieces = {key: (program.parts, program.group[0]) for key, program in programs.items() if program.parts}
    threads = min(_block_size(parts.registers) for parts, _ in pieces.values())
    room = min(_TEAMS_SHARED_BYTES, target.local_bytes - _MAILBOX_BYTES)
    members = [
        _Member(parts, own, max(min(threads // own, room // max(_pitch(parts), 1), _MOST_TEAMS), 1), _pitch(parts))
        for parts, own in pieces.values()
    ]
    assert all(member.parts.body.count("AWAIT_INPUTS();") == 1 for member in members), "a block draws its ticket there"
    values = max(len(member.parts.pointers) + len(member.parts.scalars) for member in members)
    capacity = (_TABLE_WORDS - 1) // (_HEAD_WORDS + values)
    shared_bytes = _MAILBOX_BYTES + max(member.teams * member.pitch for member in members)
    takes_state = any(pointer.base == "state" for member in members for pointer in member.parts.pointers)
    entry = "fuseline_chain"
    text = _Holes(
        entry=entry,
        doubles=any("cl_khr_fp64" in program.source for program in programs.values()),
        helpers=[helper for member in members for helper in member.parts.helpers],
        members=members,
        threads=threads,
        shared_bytes=shared_bytes,
        values=values,
        capacity=capacity,
        unit=_OFFSET_UNIT,
        takes_state=takes_state,
    ).render(target=target)
    dynamic = shared_bytes if target.dialect == "cuda" else 0
    program = Program(entry, indented(text), (threads, 1, 1), dynamic, any(p.hopper for p in programs.values()))
    numbers = {key: number for number, key in enumerate(pieces)}
    return Chain(program, numbers, target.compute_units, capacity, values, takes_state)


def _block_size(registers: int) -> int:
    """The most threads that leave each as many registers as it needs."""
    return next(
        (size for size in _BLOCK_SIZES if size * (registers + _OWN_REGISTERS) <= REGISTER_FILE), _BLOCK_SIZES[-1]
    )


def _pitch(parts: Parts) -> int:
    return -(-parts.shared_bytes // 16) * 16
