"""Gives a generating model the tokens of its last step on the device, so that the host need not have seen them."""

from collections.abc import Iterable

from gpu_runtime.drivers.base import Pitched, Queue
from gpu_runtime.engine.user_memory import HostTensor
from planner import ModelPlan
from planner.plan.state import NEXT_TOKEN, TOKEN_IDS


def feeds_itself(model: ModelPlan) -> bool:
    """Whether a step can be queued before the one before it has ended, and be dropped if that one fails."""
    plan = model.plans[0]
    ids = next((port for port in plan.inputs if port.name == TOKEN_IDS), None)
    token = next((port for port in plan.outputs if port.name == NEXT_TOKEN), None)
    if not (model.state and model.state.caches and ids and token) or plan.steps or ids.dtype != token.dtype:
        return False
    # The next step's inputs arrive first, and must not land on the tokens.
    start = plan.address(token.tensor)[1]
    end = start + plan.placements[token.tensor].bytes
    inputs = [(plan.address(port.tensor)[1], plan.placements[port.tensor].bytes) for port in plan.inputs]
    return start < end and all(first + size <= start or end <= first for first, size in inputs)


def feed(queue: Queue, ids: HostTensor, tokens: HostTensor, moves: Iterable[tuple[int, int]]) -> None:
    """Queue copies from `tokens` to `ids`. A move has a token's row and its new place; neighbours share a copy."""
    assert ids.copy and tokens.copy
    stretches: list[list[int]] = []
    next_move = None
    for move in moves:
        if move == next_move:
            stretches[-1][2] += 1
        else:
            stretches.append([*move, 1])
        next_move = move[0] + 1, move[1] + 1
    size = ids.array.itemsize
    for row, place, count in stretches:
        destination = Pitched(ids.copy[0], ids.copy[1] + place * size, 0)
        queue.copy(destination, Pitched(tokens.copy[0], tokens.copy[1] + row * size, 0), count * size, 1)
