"""Blockwise fitting of `smooth_npmle`, for likelihood matrices that exceed the memory limit."""

import numpy as np
import pytest
from samples import simulate
from scipy import stats

import priorfit as pf
from priorfit.families import smooth_npmle


@pytest.mark.parametrize("shape", ["wide exposures", "binomial", "variances", "t"])
def test_blockwise_fit_matches_single_block_likelihood(shape, monkeypatch):
    data = simulate(shape, 300)
    single_block_fit = pf.fit(data, "smooth_npmle")
    monkeypatch.setattr(smooth_npmle, "MAX_MATRIX_ENTRIES", 1000)
    monkeypatch.setattr(smooth_npmle, "_MIN_BLOCK_ATOMS", 2)
    blockwise_fit = pf.fit(data, "smooth_npmle")
    assert blockwise_fit.converged
    assert blockwise_fit.prior != single_block_fit.prior
    assert blockwise_fit.log_likelihood == pytest.approx(single_block_fit.log_likelihood, abs=0.05)


def test_isolated_counts_get_one_kernel_each():
    counts = np.arange(100, 24_100, 20) ** 2
    assert 7 * len(counts) ** 2 > smooth_npmle.MAX_MATRIX_ENTRIES
    fit = pf.fit(pf.Poisson(counts), "smooth_npmle")
    # A kernel of half a standard error adds a quarter to a count's variance.
    subset = counts[::10]
    expected = stats.nbinom.pmf(subset, 4 * subset, 0.8) / len(counts)
    weights, kernels = fit.prior.components()[0]
    actual = weights.T @ stats.nbinom.pmf(subset, kernels.shape, kernels.rate / (1 + kernels.rate))
    assert fit.converged
    np.testing.assert_allclose(actual[0], expected, rtol=1e-3)
