"""An operator of Fuseline's own, for the graphs that choose a decoder's next token."""

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import variable
from planner.ir.primitives import Cutoff
from planner.ir.scalar import cast, less
from planner.ir.tensor import Tensor, axes_for, extents


@operator("fuseline.Cutoff")
def cutoff(node: Node, logits: Tensor, factor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """For each row of logits, the least that top-k and top-p keep. The other inputs and the result are columns."""
    if logits.rank != 2:
        raise InvalidModel(f"its logits have the shape {list(logits.shape)}, where [rows, tokens] is needed")
    rows, tokens = logits.shape
    node.require(less(0, tokens), "there must be a token to keep")
    for setting in (factor, top_k, top_p):
        node.same_shape(setting, rows, 1)
    axes, token = axes_for((rows, 1)), variable("r0", tokens)
    values = logits[axes[0], token], factor[axes[0], 0], top_k[axes[0], 0], top_p[axes[0], 0]
    return Tensor(extents(axes), DType.F32, Cutoff(axes, 1, (token,), *(cast(value, DType.F32) for value in values)))
