"""What tensor maps describe, followed byte by byte in NumPy."""

import numpy as np
import pytest

from planner.kernels import variants
from planner.kernels.tensor_maps import MappedTensor, map_tables
from planner.plan import TENSOR_MAP_BYTES, TensorMap
from tests.kernels.cases import CASES
from tests.kernels.nvidia import HOPPER
from tests.planner.graphs import compiled, run_kernels


def described(tensor):
    """The start, sizes, box and strides that the writer is given."""
    ((_, _, table),) = map_tables([tensor])
    _, low, high, axes, *rest = np.frombuffer(table, np.uint32)[:19].tolist()
    return high << 32 | low, rest[:axes], rest[5 : 5 + axes], rest[10 : 10 + axes]


@pytest.mark.parametrize(("precision", "lanes"), [("fp16", 8), ("tf32", 4)])
def test_maps_stay_in_their_tensors_and_give_a_thread_neighbouring_columns(precision, lanes, monkeypatch):
    monkeypatch.setattr(variants, "SHORT_LIST", 1000)
    case = CASES["products_of_whole_lines"]()
    model = compiled(case.model, HOPPER, precision=precision, **case.options).plan
    seen = set()
    for kernel in run_kernels(model.general):
        for layout in (layout for way in kernel.variants for layout in model.programs[way.program].maps):
            size = model.general.placements[kernel.arguments[layout.argument].tensor].bytes
            start, sizes, box, strides = described(MappedTensor(layout, False, 0, size))
            assert sizes == list(layout.sizes)
            assert start + sum((count - 1) * stride for count, stride in zip(sizes, strides, strict=True)) < size
            assert max(box) <= 256 and not any(number % 16 for number in (start, *strides[1:]))
            seen.add((len(sizes), start > 0))
            if len(sizes) == 5:
                columns = np.tensordot(strides[:0:-1], np.indices(box[:0:-1]), 1).reshape(-1) // strides[1]
                # Of every eight lines, wgmma gives thread t the sums of lines 2t and 2t + 1.
                held = columns.reshape(-1, lanes // 2, 4, 2).transpose(0, 2, 1, 3)
                np.testing.assert_array_equal(held.reshape(-1), np.arange(len(columns)))
    assert seen == {(2, False), (2, True), (5, False)}


def test_a_loose_bound_is_cut_at_the_tensors_end():
    layout = TensorMap(0, 256, sizes=(128, 1000), strides=(1, 512), box=(128, 64))
    assert described(MappedTensor(layout, False, 5 << 32, 7 * 512)) == ((5 << 32) + 256, [128, 7], [128, 64], [1, 512])


def test_many_maps_take_several_launches():
    tensor = MappedTensor(TensorMap(0, 0, (128, 8), (1, 128), (128, 8)), True, 0, 1024)
    launches = [(offset // TENSOR_MAP_BYTES, count) for offset, count, _ in map_tables([tensor] * 120)]
    assert launches == [(0, 50), (50, 50), (100, 20)]
