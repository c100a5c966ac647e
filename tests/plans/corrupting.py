"""Picks out the parts of a real plan, and changes one of them."""

from dataclasses import replace


def swap(plan, field, old, **changes):
    return replace(plan, **{field: tuple(replace(x, **changes) if x is old else x for x in getattr(plan, field))})


def of(plan, memory):
    return [tensor for tensor in plan.tensors if tensor.memory == memory]
