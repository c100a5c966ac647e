"""Joins programs into a *chain*: one launch that runs many kernels in order, each waiting on the device for the last.

A chain knows programs, not a plan. What it runs, on what grids and at which addresses, is a table among its arguments.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from planner.kernels.chain_cpu import LINE_WORDS, TICKETS_PER_CORE, CpuChain
from planner.kernels.writer.holes import Holes
from planner.kernels.writer.rendering import indented
from planner.plan import COUNTER_BYTES, Parts, Program
from planner.target import REGISTER_FILE, Target

_OFFSET_UNITS = {"cpu": 64, "gpu": 128}
"""Tensors are aligned to it, so that an offset fits into one word."""
_TABLE_WORDS = 1000
"""A GPU's kernels take 4 KiB of arguments."""
_OTHER_ARGUMENT_WORDS = 24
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
    unit: int
    """With `values` and `capacity`, as in `Chain`."""
    takes_state: bool


@dataclass(frozen=True, eq=False)
class Chain:
    """Its program takes the weights, the workspace, the tensor maps and `counter_bytes` of zeros, and then a table.

    With `takes_state`, the state region comes before the table.
    """

    program: Program
    members: dict[str, int]
    blocks: int
    tickets: int
    """The most that one step is dealt into."""
    capacity: int
    """The most steps in one launch."""
    values: int
    """The most offsets and scalars in one step."""
    unit: int
    """Bytes in one unit of an offset."""
    takes_state: bool = False

    def table(self, steps: Sequence[ChainStep]) -> bytes:
        words = np.zeros(1 + self.capacity * (_HEAD_WORDS + self.values), np.int64)
        tickets = 0
        for row, step in zip(words[1:].reshape(self.capacity, -1)[: len(steps)], steps, strict=True):
            assert not any(offset % self.unit for offset in step.offsets)
            share = -(-step.groups // self.tickets)
            tickets += -(-step.groups // share)
            values = [*(offset // self.unit for offset in step.offsets), *step.scalars]
            row[: _HEAD_WORDS + len(values)] = tickets, self.members[step.program], step.groups, share, *values
        words[0] = tickets
        return words.astype(np.uint32).tobytes()


def counter_bytes(target: Target) -> int:
    """What a chain's blocks count in: two counters, and on a CPU one for each core. Every launch leaves them zero."""
    return COUNTER_BYTES + 4 * LINE_WORDS * target.compute_units * (target.kind == "cpu")


def fit_one_chain(programs: Iterable[Program], target: Target) -> bool:
    """Whether each can be a step, and one block size suits them all."""
    sizes, groups = [], []
    for program in programs:
        parts, threads = program.parts, program.group[0]
        if parts is None or _pitch(parts) + _MAILBOX_BYTES > target.local_bytes:
            return False
        if (threads > 1 or parts.shared_bytes) if target.kind == "cpu" else threads % 32:
            return False
        if 8 * (_HEAD_WORDS + len(parts.pointers) + len(parts.scalars)) >= _table_words(target):
            return False
        sizes.append(_block_size(parts.registers))
        groups.append(threads)
    return max(groups) <= min(sizes)


def build_chain(programs: Mapping[str, Program], target: Target) -> Chain:
    assert fit_one_chain(programs.values(), target)
    pieces = [(program.parts, program.group[0]) for program in programs.values() if program.parts]
    values = max(len(parts.pointers) + len(parts.scalars) for parts, _ in pieces)
    capacity = (_table_words(target) - 1) // (_HEAD_WORDS + values)
    takes_state = any(pointer.base == "state" for parts, _ in pieces for pointer in parts.pointers)
    entry, unit, blocks = "fuseline_chain", _OFFSET_UNITS[target.kind], target.compute_units
    common: dict[str, Any] = {
        "entry": entry,
        "doubles": any("cl_khr_fp64" in program.source for program in programs.values()),
        "helpers": [helper for parts, _ in pieces for helper in parts.helpers],
        "values": values,
        "capacity": capacity,
        "unit": unit,
        "takes_state": takes_state,
    }
    if target.kind == "cpu":
        text = CpuChain(members=[parts for parts, _ in pieces], **common).render(target=target)
        threads, shared_bytes, tickets = 1, 0, blocks * TICKETS_PER_CORE
    else:
        threads, tickets = min(_block_size(parts.registers) for parts, _ in pieces), blocks
        members = [_member(parts, own, threads, target) for parts, own in pieces]
        shared_bytes = _MAILBOX_BYTES + max(member.teams * member.pitch for member in members)
        text = _Holes(members=members, threads=threads, shared_bytes=shared_bytes, **common).render(target=target)
    dynamic = shared_bytes if target.dialect == "cuda" else 0
    program = Program(entry, indented(text), (threads, 1, 1), dynamic, any(p.hopper for p in programs.values()))
    numbers = {key: number for number, key in enumerate(programs)}
    return Chain(program, numbers, blocks, tickets, capacity, values, unit, takes_state)


def _member(parts: Parts, threads: int, block: int, target: Target) -> _Member:
    assert parts.body.count("AWAIT_INPUTS();") == 1, "a block draws its ticket there"
    room, pitch = min(_TEAMS_SHARED_BYTES, target.local_bytes - _MAILBOX_BYTES), _pitch(parts)
    return _Member(parts, threads, max(min(block // threads, room // max(pitch, 1), _MOST_TEAMS), 1), pitch)


def _table_words(target: Target) -> int:
    if target.kind == "gpu":
        return _TABLE_WORDS
    return min(target.max_argument_bytes // 4 - _OTHER_ARGUMENT_WORDS, _TABLE_WORDS)


def _block_size(registers: int) -> int:
    """The most threads that leave each as many registers as it needs."""
    return next(
        (size for size in _BLOCK_SIZES if size * (registers + _OWN_REGISTERS) <= REGISTER_FILE), _BLOCK_SIZES[-1]
    )


def _pitch(parts: Parts) -> int:
    return -(-parts.shared_bytes // 16) * 16
