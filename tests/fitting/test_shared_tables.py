"""Lookup tables that are built from one sample and applied to other rows."""

import numpy as np
import pytest

import priorfit as pf
from priorfit.fitting.shared_tables import SharedLookupTables


def simulate_unequal_errors(rng, n, spread):
    return pf.Normal(rng.normal(0, 2 * spread, n), rng.uniform(1 / spread, 2 * spread, n))


def simulate_equal_errors(rng, n, spread):
    return pf.Normal(
        rng.normal(0, 2, n), np.resize([1, spread, 0, np.inf, np.nan], n) ** (spread > 1)
    )


def simulate_counts(rng, n, spread):
    exposure = rng.uniform(1 / spread, 3 * spread, n)
    return pf.Poisson(rng.poisson(exposure * rng.gamma(2, spread, n)), exposure)


@pytest.mark.parametrize(
    "simulate_rows", [simulate_unequal_errors, simulate_equal_errors, simulate_counts]
)
def test_rows_outside_the_sample_range_match_the_posterior(simulate_rows):
    rng, evaluated_counts = np.random.default_rng(0), []
    fit = pf.fit(simulate_rows(rng, 300, 1))

    def compute_summaries(posterior):
        evaluated_counts.append(len(posterior))
        return [posterior.mean(), posterior.sd()]

    tables = SharedLookupTables(fit, simulate_rows(rng, 60_000, 1), compute_summaries)
    for spread in (1, 3):
        evaluated_counts.clear()
        data = simulate_rows(rng, 2000, spread)
        actual = tables(data)
        assert spread > 1 or sum(evaluated_counts) < 500, (
            "the tables must cover most rows like the sample"
        )
        np.testing.assert_allclose(actual, compute_summaries(fit.posterior(data)), atol=1e-5)
