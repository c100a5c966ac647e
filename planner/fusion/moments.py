"""Lets a product's epilogue store the moments of its strips, for a layer norm that has no kernel."""

from collections.abc import Iterable, Mapping

from planner.fusion.group import Component, Group
from planner.ir.expr import TRUE
from planner.ir.moments import across_threads, place_of_strip
from planner.ir.primitives import Contract
from planner.ir.tensor import Tensor


def moments_in_epilogue(tensor: Tensor, group: Group, source: Component) -> Component | None:
    """If each strip of the source is neighbouring columns of the group's product, and its operands are halves."""
    root, product = group.root, group.components[0].tensor
    if not isinstance(root, Contract) or not product.dtype.is_float or product.full_range or group.partner_distance:
        return None
    column = source.at[-1]
    if root.columns != (column,) or column is not group.axes[-1] or source.when is not TRUE:
        return None
    at = place_of_strip(source.tensor, source.at)
    return Component(tensor, len(group.components), at, across_threads(source.result), per_row=True)


def explain_norms(groups: Iterable[Group], reasons: Mapping[Tensor, str]) -> None:
    """Add to the reason why a group ends, if it computes a layer norm that could not be dissolved."""
    for group in groups if reasons else ():
        own = [reasons[tensor] for tensor in group.tensors if tensor in reasons]
        if own and group.refusal:
            group.refusal += f"; its layer norm joins no product, because {own[0]}"
