"""A served model whose sizes and branches depend on values."""

import numpy as np

from bench.server import binary_outputs
from tests.operators.support import model_of
from tests.service.support import refusal

MODEL = model_of(
    """(int64[1] count, bool lookup) => (y) {
        n = Squeeze(count) [count] r = Range(zero, n, one)
        y = If(lookup) <
            then_branch = a () => (found) { [table] found = Gather(table, r) },
            else_branch = b () => (same) { same = Cast<to = 1>(r) }
        >
    }""",
    zero=np.array(0),
    one=np.array(1),
    table=np.array([5, 6, 8], np.float32),
)


def test_answers_have_their_true_shape_and_bounds_are_named(server):
    def ask(count, lookup):
        return server.post("counting", {"count": np.array([count]), "lookup": np.array(lookup)})

    def answer(count, lookup):
        response = ask(count, lookup)
        return binary_outputs(response.content, response.headers)["y"].tolist()

    server.upload("counting", MODEL.SerializeToString())
    before = server.worker()
    assert answer(3, True) == [5, 6, 8]
    assert answer(0, True) == []
    assert answer(4096, False) == list(range(4096))  # The dead branch would find these out of range.
    assert "table" in refusal(ask(4, True), 400)
    message = refusal(ask(100_000, False), 400)
    assert answer(2, True) == [5, 6]
    after = server.worker()
    assert (after["compilations"], after["allocations"]) == (before["compilations"], before["allocations"])

    server.upload("counting", MODEL.SerializeToString(), message.split()[-1])
    assert answer(100_000, False) == list(range(100_000))
