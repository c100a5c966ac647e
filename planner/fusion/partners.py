"""Lets a product's epilogue mix two of its columns, as a gated unit and a rotary embedding do.

In each run of 2D columns, column c and column c + D are *partners*. The kernel walks its columns in an order that puts
partners in neighbouring lanes, so a thread has both in hand.
"""

from planner.fusion.group import Component, Group
from planner.ir.expr import FALSE, TRUE, Expr, node, variable
from planner.ir.primitives import Contract
from planner.ir.rewrite import substitute
from planner.ir.scalar import conjuncts


def of_partner(value: Expr) -> Expr:
    """A component's result in the neighbouring lane."""
    return node("partner", value.dtype, (value,))


def partner_distance(group: Group, load: Expr, source: Component, when: Expr, settled: int) -> int:
    """The distance at which a load reads the partner's element of `source` wherever `when` holds, or 0.

    A group has only one distance. `settled` is that of the newcomer's other loads, or 0.
    """
    root, settled = group.root, settled or group.partner_distance
    if not isinstance(root, Contract) or len(root.columns) != 1 or not root.columns[0].extent.constant:
        return 0
    # The moments of strips need the columns in their own order.
    if root.columns[0] is not group.axes[-1] or any(component.per_row for component in group.components):
        return 0
    width = int(root.columns[0].extent)
    distances = [settled] if settled else [d for d in range(width // 2, 0, -1) if width % (2 * d) == 0]
    return next((d for d in distances if _reads_partner(root.columns[0], d, load, source, when)), 0)


def _reads_partner(column: Expr, distance: int, load: Expr, source: Component, when: Expr) -> bool:
    first = variable("pair_run", column.extent // (2 * distance)) * (2 * distance) + variable("pair", distance)
    sides = {column: first}, {column: first + distance}
    for own, other in (sides, sides[::-1]):
        if (needed := substitute(when & load.args[0], own)) is FALSE:
            continue
        pairs = zip(load.args[1:], source.at, strict=True)
        if any(substitute(wanted, own) is not substitute(held, other) for wanted, held in pairs):
            return False
        if (present := substitute(source.when, other)) is not TRUE and not conjuncts(present) <= conjuncts(needed):
            return False
    return True


def column_in_pairs(place: Expr, distance: int) -> Expr:
    """The column that comes at this place of the kernel's order."""
    return place // (2 * distance) * (2 * distance) + place % 2 * distance + place // 2 % distance
