"""Exact sums do not depend on their order, or on who made which part."""

import math
import random

import pytest
import torch

from ftjobs.loop._sums import ExactSums


def summed(parts, levels):
    total, peak = 0, 0
    for part in parts:
        sums = ExactSums()
        sums.levels = levels
        for gradient in part:
            sums.add(0, gradient)
        sums.write(0, own := torch.empty(len(part[0]), dtype=torch.float64))
        total, peak = total + own, max(peak, sums.peaks()[0])
    return total, {0: peak}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("drift", [-12, 0, 5])
def test_any_split_gives_the_same_bits(dtype, drift):
    torch.manual_seed(0)
    # Values of every size, and with few bits, so that many lie just between two steps of the grid.
    scales = 2.0 ** torch.randint(-70, 4, (9, 70_001))
    gradients = [*(torch.randn(9, 70_001).bfloat16() * scales).to(dtype)]
    true = ExactSums().misfits(summed([gradients], {})[1], 9)
    (sums := ExactSums()).levels = {0: true[0] - drift}
    whole, peaks = summed([gradients], sums.levels)
    assert not sums.misfits(peaks, 9)
    for seed in range(3):
        random.Random(seed).shuffle(gradients)
        parts = gradients[: seed + 1], gradients[seed + 1 : 6], gradients[6:]
        assert torch.equal(summed(parts, sums.levels)[0], whole)
    error = (whole - torch.stack(gradients).double().sum(0)).abs().max()
    assert error < 2**-24 * peaks[0]


@pytest.mark.parametrize(
    ("factor", "fits"),
    [(2**6, False), (2**-13, False), (0, True), (math.inf, True), (math.nan, True)],
)
def test_a_grid_that_overflows_or_is_too_coarse_is_noticed(factor, fits):
    sums = ExactSums()
    sums.levels = sums.misfits({0: 1.0}, 1)
    total, _ = summed([[gradient := torch.tensor([factor, 0.0]).float()]], sums.levels)
    assert fits == (not sums.misfits({0: factor}, 1))
    torch.testing.assert_close(total.float(), gradient, equal_nan=True)
