"""Finds results that a kernel can write over one of its inputs."""

from collections import Counter

from planner.ir.expr import Expr
from planner.ir.scalar import conjuncts
from planner.ir.tensor import Tensor, bytes_of
from planner.kernels.lowering import Lowered
from planner.kernels.spec import Statement


def safe_pairs(kernel: Lowered) -> list[tuple[Tensor, Tensor]]:
    """(result, input) pairs where each work-item reads an input's element only at the address, and before the moment,
    that it stores the result's. Whether the input is dead by then is for the caller to know."""
    spec = kernel.spec
    if kernel.stages:
        # Another stage may read the input at other places, and so in another work-group.
        stages_using = Counter(tensor for stage in kernel.stages for tensor in stage.tensors)
        in_stages = (pair for stage in kernel.stages for pair in safe_pairs(stage))
        return [
            (result, source) for result, source in in_stages if stages_using[source] == 1 and result in kernel.tensors
        ]
    if spec.kind == "unfusable":
        return []
    shared = [
        *spec.operands,
        *(
            statement.value
            for statement in spec.statements
            if spec.kind == "window" and statement.reduction and statement.value is not None
        ),
    ]
    excluded = {read.value for expr in shared for read in expr.loads if read.op == "read"}
    uses: dict[int, list[tuple[Statement, Expr]]] = {}
    for statement in spec.statements:
        for read in statement.value.loads if statement.value is not None else ():
            if read.op == "read" and read.value not in excluded:
                uses.setdefault(read.value, []).append((statement, read.args[1]))
    stores = [(statement, store) for statement in spec.statements for store in statement.stores]
    pairs = []
    for statement, store in stores:
        result = kernel.tensors[store.parameter]
        whole = result is next(c.tensor for c in kernel.group.components if c.position == statement.id)
        if (
            not whole
            or (statement.per_row and spec.kind in ("rows", "contraction"))
            or sum(other.parameter == store.parameter for _, other in stores) > 1
        ):
            continue
        for parameter, reads in uses.items():
            source = kernel.tensors[parameter]
            alike = source.stored_as.size == result.stored_as.size and bytes_of(source) == bytes_of(result)
            if alike and all(address is store.address and _runs_before(reader, statement) for reader, address in reads):
                pairs.append((result, source))
    return pairs


def _runs_before(reader: Statement, writer: Statement) -> bool:
    """And only in work-items where the writer runs too. A slice's result is stored by just some of them, and the others
    may read the same address through a broadcast."""
    return reader.id <= writer.id and conjuncts(writer.when) <= conjuncts(reader.when)
