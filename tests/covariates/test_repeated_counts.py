"""Interpolation over repeated counts, compared with exact evaluation of each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import priorfit as pf
from priorfit.covariates.repeated_counts import evaluate_with_repeated_counts
from priorfit.covariates.transform import LocationScaleTransform
from priorfit.numerics.links import LOGIT_LINK
from priorfit.posteriors.lookup_tables import disable_lookup_tables

ROW_COUNT, CHECKED_ROW_COUNT = 24_000, 1500


def simulate_counts(name):
    rng = np.random.default_rng(5)
    x, noise = rng.normal(size=(2, ROW_COUNT))
    if name == "scale":
        data = pf.Poisson(rng.poisson(np.exp(x / 3 + noise * np.exp(x / 4) / 2)))
        return data, {"x": x}
    trials = rng.choice([0, 3, 20, 200], ROW_COUNT, p=[0.01, 0.39, 0.4, 0.2])
    log_odds = 2.5 * x - 9 if name == "rare" else x / 2 - 1
    level = (
        np.minimum(rng.geometric(0.3, ROW_COUNT), 25) if name == "levels" else np.zeros(ROW_COUNT)
    )
    successes = rng.binomial(trials, special.expit(log_odds + noise / 2 + np.sin(level)))
    columns = {"x": x, "level": level.astype(str)} if name == "levels" else {"x": x}
    return pf.Binomial(successes, trials), columns


@pytest.mark.parametrize("name", ["location", "rare", "levels", "scale"])
def test_interpolated_summaries_match_exact_summaries(name):
    data, covariates = simulate_counts(name)
    fit = pf.fit(data, covariates=covariates)
    assert bool(fit.dependence.scale.terms) == (name == "scale")
    interpolated = fit.posterior()
    exact = interpolated.take(slice(CHECKED_ROW_COUNT))
    for summary in (
        lambda posterior: posterior.mean(),
        lambda posterior: posterior.sd(),
        lambda posterior: np.array(posterior.interval()),
    ):
        assert (
            np.abs(
                (summary(interpolated)[..., :CHECKED_ROW_COUNT] - summary(exact)) / exact.sd()
            ).max()
            < 1e-4
        )
    null = float(np.median(exact.mean()))
    assert_allclose(
        interpolated.lfsr(null)[:CHECKED_ROW_COUNT], exact.lfsr(null), rtol=1e-3, atol=1e-250
    )


def test_interpolation_does_not_change_coefficients():
    data, covariates = simulate_counts("location")
    interpolated = pf.fit(data, "beta", covariates=covariates)
    with disable_lookup_tables():
        exact = pf.fit(data, "beta", covariates=covariates)
    actual, expected = (fit.dependence.location.coefficients for fit in (interpolated, exact))
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "max_exact_fraction"), [(np.sin, 0.02), (np.abs, 0.5), (np.floor, 0.8)]
)
def test_non_smooth_outputs_fall_back_to_exact_values(function, max_exact_fraction):
    rng, evaluated_counts = np.random.default_rng(0), []
    data = pf.Binomial(rng.integers(3, size=ROW_COUNT), 5)
    transform = LocationScaleTransform(LOGIT_LINK, 0.0, rng.normal(size=ROW_COUNT), np.ones(()))

    def compute_exact_values(rows, row_transform):
        evaluated_counts.append(len(rows))
        return (rows.successes + function(row_transform.shift))[None]

    actual = evaluate_with_repeated_counts(data, transform, compute_exact_values, "log")
    assert sum(evaluated_counts) < max_exact_fraction * ROW_COUNT
    assert_allclose(actual, compute_exact_values(data, transform), atol=1e-5)
