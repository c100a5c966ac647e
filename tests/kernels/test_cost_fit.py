"""The command that refits the cost models."""

import dataclasses

import pytest

from bench.costs import fit
from bench.costs.products import PRODUCTS
from bench.costs.timings import Contest, Timings
from tests.kernels.nvidia import HOPPER


def timings_of_a_card_with(constants, products):
    contests = []
    for product in products:
        spec = product.spec(HOPPER)
        for dims in ({"batch": 1}, {"batch": 32}):
            tilings = list(fit.described(spec, HOPPER, dims))[:: 8 if spec.stages else 1]
            times = {label: 1500 + round(constants[body].nanoseconds(features)) for body, label, features in tilings}
            contests.append(Contest(product.name, dims, times))
    return Timings("a made-up card", HOPPER, contests)


def test_a_fit_finds_the_constants_behind_the_timings(tmp_path):
    tensor, piped, patches = fit.SHIPPED
    true = dataclasses.replace(tensor, wgmma_sum=3 * tensor.wgmma_sum), dataclasses.replace(piped, sum=2 * piped.sum)
    true += (dataclasses.replace(patches, matrix=2 * patches.matrix),)
    products = [*list(PRODUCTS.values())[:3], PRODUCTS["fp16 block 14x14 96->576->96 window 3/1"]]
    timings_of_a_card_with(true, products).write(tmp_path / "timings.jsonl")

    by_product = fit.contests_of(Timings.read(tmp_path / "timings.jsonl"))
    contests = [contest for product in by_product.values() for contest in product]
    found = fit.fit(contests)

    assert found[0].wgmma_sum == pytest.approx(true[0].wgmma_sum, rel=0.05)
    assert found[1].sum == pytest.approx(true[1].sum, rel=0.05)
    assert found[2].matrix == pytest.approx(true[2].matrix, rel=0.1)
    assert fit.quality((contest, found) for contest in contests).default < 1.01
    assert fit.quality((contest, fit.SHIPPED) for contest in contests).worst_default > 1.1
