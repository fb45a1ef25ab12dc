"""Compression of normal and Poisson rows."""

from functools import reduce
from operator import add

import mixture_reference
import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit.data import summarise
from priorfit.posteriors import compute_log_likelihood

SCENARIOS = [
    "equal",
    "unequal",
    "cauchy",
    "outlier",
    "six orders",
    "counts",
    "exposures",
    "wide exposures",
    "huge counts",
]


def sum_natural_statistics(data):
    precision = np.broadcast_to(data.width() ** -2, len(data))
    score = data.estimate() * precision
    return [
        data.weights @ term
        for term in (score * 0 + 1, score, precision, score**2, score * precision, precision**2)
    ]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_compression_preserves_moments_of_natural_statistics(scenario):
    data = simulate(scenario, 40_000)
    rows = summarise(data).rows()
    assert rows.weights.min() > 0
    np.testing.assert_allclose(
        sum_natural_statistics(rows), sum_natural_statistics(data), rtol=1e-8
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_partition_summaries_sum_to_full_summary(scenario):
    data = simulate(scenario, 40_000)
    expected = summarise(data)
    partitions = np.split(np.random.default_rng(1).permutation(len(data)), [0, 1, 700, 9000])
    merged = reduce(add, (summarise(data.take(rows)) for rows in partitions))
    np.testing.assert_array_equal(merged.bands, expected.bands)
    np.testing.assert_array_equal(merged.cells, expected.cells)
    np.testing.assert_allclose(merged.sums, expected.sums, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("scenario", ["equal", "unequal", "counts", "exposures"])
def test_compression_preserves_log_likelihood_differences(scenario):
    data = simulate(scenario, 100_000)
    rows = summarise(data).rows()
    assert len(rows) < 5000
    first, second = (pf.fit(simulate(scenario, 50_000, seed), "npmle").prior for seed in (1, 2))
    expected = mixture_reference.compute_total_log_likelihood(
        data, first
    ) - mixture_reference.compute_total_log_likelihood(data, second)
    actual = compute_log_likelihood(rows, first) - compute_log_likelihood(rows, second)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_outlier_adds_one_cell_and_is_reproduced_exactly():
    data = simulate("equal", 10_000)
    summary = summarise(pf.Normal(np.append(data.x, 1e12), 1))
    assert len(summary.cells) == len(summarise(data).cells) + 1
    assert summary.rows().x.max() == 1e12


def test_small_counts_compress_to_frequency_table():
    data = simulate("counts", 5000)
    rows = summarise(data).rows()
    counts, frequencies = np.unique(data.counts, return_counts=True)
    order = np.argsort(rows.counts)
    np.testing.assert_allclose(rows.counts[order], counts, atol=1e-9)
    np.testing.assert_allclose(rows.weights[order], frequencies)


def test_merge_rejects_different_likelihoods():
    with pytest.raises(pf.InputError, match="cannot merge normal and poisson"):
        summarise(pf.Normal([1], 1)) + summarise(pf.Poisson([1]))
