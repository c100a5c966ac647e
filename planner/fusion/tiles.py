"""Shared tiles: a simple component writes its result over an operand's tile when nothing else will consume that tile.

An output component only reads, and stores as soon as its value exists, so it never keeps a tile alive.
"""

from planner.fusion.group import Component, Group


def assign_tiles(group: Group) -> dict[Component, int]:
    """Each component's tile. The writer declares them; components never do."""
    by_position = {component.position: component for component in group.components}
    operands = {
        component: [by_position[use.value] for use in component.value.loads if use.op == "result"]
        for component in group.components
        if component.value is not None
    }
    # An epilogue finds the moments of strips after all else.
    in_turn = sorted(operands, key=lambda component: group.kind == "contraction" and component.per_row)
    last_consumer = {operand: component for component in in_turn for operand in operands[component]}
    tiles: dict[Component, int] = {}
    count = 0
    for component in group.components:
        dying = (
            o
            for o in operands.get(component, ())
            if last_consumer[o] is component and _may_overwrite(group, component, o)
        )
        donor = next(dying, None)
        tiles[component] = count if donor is None else tiles[donor]
        count += donor is None
    return tiles


def _may_overwrite(group: Group, component: Component, operand: Component) -> bool:
    if component.reduction or component.partner_distance or component.per_row != operand.per_row:
        return False
    # A later pass over a long row computes its elements again, and needs the row's results as they were.
    if (
        group.kind == "rows"
        and operand.per_row
        and any(not c.per_row and c.value is not None and operand.result in c.value.loads for c in group.components)
    ):
        return False
    return component.tensor.dtype.computed is operand.tensor.dtype.computed
