"""What a model keeps on the device between the steps of a sequence.

The *state* region belongs to one model on one device. It has a fixed number of slots, and a live sequence holds one.
"""

from dataclasses import dataclass

TOKEN_IDS = "input_ids"
NEXT_TOKEN = "token"
"""With `TOKEN_IDS`, the output and the input through which a model that generates is fed its own choices.

A negative token says that the model could choose none.
"""


@dataclass(frozen=True)
class Carried:
    """An input that a sequence keeps in its slot, dense and row-major at whatever shape it last had."""

    input: str
    output: str | None
    """What takes its place after each step. With None, it stays as it was sent."""
    offset: int
    """Of its place in the first slot, from the start of the region."""
    bytes: int
    """Of its place in each slot: one row at the bounds. Slot n has it at `offset + n * bytes`."""


@dataclass(frozen=True)
class Cache:
    """An input that grows in place: `output` is `input` with a step's new positions appended. Neither is a port.

    Kernels write a slot from the row's past length on, and read no further than they have written. So a slot needs no
    clearing, and a step counts only once the next is given the longer past.
    """

    input: str
    output: str
    tensor: str
    """The general plan's `state` tensor. It has the output's shape, with slots for rows, at the most positions."""


@dataclass(frozen=True)
class State:
    carried: tuple[Carried, ...]
    slots: int
    bytes: int
    """Of the whole region. No tensor's slots cross a multiple of the device's largest buffer."""
    idle_seconds: float
    """After so long without a step, a sequence ends."""
    rows: str | None
    """The symbol that counts rows, if there is one. A step has one row."""
    most_positions: int = 0
    """If the state grows along one symbol, as a decoder's does, that symbol's bound."""
    caches: tuple[Cache, ...] = ()
    """If there are any, nothing is carried, and the model runs only in sequences, as packed batches."""
