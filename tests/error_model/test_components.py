"""The components of the error model, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf
from priorfit.error_model.moderation import VariancePrior, fit_variance_prior
from priorfit.error_model.statistics import compute_kernel_log_likelihood
from priorfit.error_model.variance_function import (
    PilotSummary,
    VarianceFunction,
    fit_variance_functions,
    linearise_likelihood,
)

KNOTS = np.exp(np.linspace(-3, 3, 601))
PROPORTIONAL_SD = VarianceFunction(KNOTS, np.log(KNOTS))


def test_symmetrising_a_proportional_sd_gives_the_cube_root():
    x = np.array([0.1, 0.5, 1, 3, 15])
    assert_allclose(PROPORTIONAL_SD.symmetrise(x), 3 * np.cbrt(x) - 2, atol=1e-4)
    extrapolated_x = np.array([-5, 0.5, 1e6])
    assert_allclose(
        PROPORTIONAL_SD.unsymmetrise(PROPORTIONAL_SD.symmetrise(extrapolated_x)), extrapolated_x
    )


def test_linearised_gamma_means_have_normal_scores_under_a_point_prior():
    scores, size = np.linspace(-3, 3, 13), 40
    y = PROPORTIONAL_SD.symmetrise(stats.gamma.ppf(stats.norm.cdf(scores), size) / size)
    pilot = PilotSummary(np.ones(13), np.zeros(13), np.ones(()), 0, 1, 1)
    x, se = linearise_likelihood(PROPORTIONAL_SD, y, np.full(13, size**-0.5), pilot)
    assert_allclose((x - 1) / se, scores, atol=0.01, rtol=0.03)


def test_linearised_gamma_mean_is_the_posterior_mean_under_a_flat_prior():
    x, size = np.array([0.5, 1, 4]), 100
    y = PROPORTIONAL_SD.symmetrise(x)
    pilot = PilotSummary(y, np.ones(3), np.ones(()), 1e6, -1e7, 1e7)
    corrected, _ = linearise_likelihood(PROPORTIONAL_SD, y, np.full(3, size**-0.5), pilot)
    assert_allclose(corrected, stats.invgamma.mean(size - 1, scale=size * x), rtol=1e-3)


def test_spline_recovers_the_binomial_variance_function():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.05, 0.95, 2000)
    log_sd = np.log(x * (1 - x)) / 2
    fits = fit_variance_functions(x, log_sd, np.zeros(2000), np.ones(2000))
    function = max(fits, key=lambda fit: fit.parameter_count).function
    assert np.std(function.compute_log_factor(x) - log_sd) < 0.01


def test_one_component_gives_the_moderated_variance_of_smyth():
    prior = VariancePrior(np.log([2.0]), np.array([5.0]), np.ones(1), 5.0)
    sd, df = np.array([0.01, 1, 30]), np.array([2.0, 4, 9])
    expected = np.sqrt((5 * 2**2 + df * sd**2) / (5 + df))
    assert_allclose(np.exp(prior.moderate_log_sd(np.log(sd), df)), expected)


def test_variance_prior_does_not_pool_separated_clusters():
    rng = np.random.default_rng(0)
    sigma = rng.choice([1.0, 1000.0], 2000)
    log_sd, df = np.log(sigma * np.sqrt(rng.chisquare(4, 2000) / 4)), np.array(4.0)
    prior, log_likelihood = fit_variance_prior(log_sd, df, np.ones(2000))
    assert np.quantile(np.abs(prior.moderate_log_sd(log_sd, df) - np.log(sigma)), 0.99) < 0.25
    squares = 4 * np.exp(2 * log_sd) / sigma**2
    expected = np.sum(stats.chi2.logpdf(squares, 4) + np.log(2 * squares / 2))
    assert log_likelihood == pytest.approx(expected, abs=10)


def test_kernel_log_likelihood_is_the_negative_entropy():
    values = 3 * stats.norm.ppf((np.arange(5000) + 0.5) / 5000)
    result = compute_kernel_log_likelihood(values, np.ones(5000), 1e-3) / 5000
    assert result == pytest.approx(-stats.norm(0, 3).entropy(), abs=2e-3)


@pytest.mark.parametrize("df", [None, 5])
def test_compression_preserves_the_sample_size(df):
    rng = np.random.default_rng(0)
    sizes = rng.integers(10, 1000, 20_000)
    arguments = rng.normal(size=20_000), sizes**-0.5
    data = (
        pf.Normal(*arguments, sample_size=sizes)
        if df is None
        else pf.StudentT(*arguments, df, sample_size=sizes)
    )
    rows = pf.data.summarise(data).rows()
    assert rows.weights @ rows.columns["sample_size"] == pytest.approx(sizes.sum())
    assert np.abs(np.log(rows.se**2 * rows.columns["sample_size"])).max() < 0.12
