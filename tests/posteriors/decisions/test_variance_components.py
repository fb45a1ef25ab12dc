import numpy as np
import pytest
from numpy.testing import assert_allclose
from posteriors.grid_reference import (
    SPECIAL_ROWS,
    compute_grid_posterior,
)
from scipy import stats

import priorfit as pf
from priorfit import priors
from priorfit.posteriors.decisions.variance_components import estimate_prior_moments

SIZES = np.random.default_rng(0).integers(1, 30, 200)
DESIGNS = {
    "normal": (pf.Normal(0 * SIZES, 4 / SIZES**0.5), priors.Normal(1, 1)),
    "t": (pf.StudentT(0 * SIZES, 4 / SIZES**0.5, 8), priors.Laplace(1, 1)),
    "poisson": (pf.Poisson(0 * SIZES, SIZES / 10), priors.Gamma(3, 1)),
    "binomial": (pf.Binomial(0 * SIZES, SIZES), priors.Beta(2, 5)),
    "variance": (pf.Variance(1 + 0 * SIZES, SIZES + 2), priors.Uniform(1, 4)),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_prior_moments_are_unbiased_with_nominal_coverage(design):
    (rows, prior), rng = DESIGNS[design], np.random.default_rng(1)
    result = [
        estimate_prior_moments(
            rows.simulate(prior.sample(200, rng), rng), 0.9, is_exchangeable=True
        )
        for _ in range(250)
    ]
    for name, expected in (("mean", prior.mean()), ("variance", prior.var())):
        value, _, lower, upper = np.transpose([getattr(moments, name) for moments in result])
        assert value.mean() == pytest.approx(expected, rel=0.04)
        assert 0.85 <= np.mean((lower <= expected) & (expected <= upper)) <= 0.98


def test_prior_moments_weight_non_exchangeable_rows_equally():
    rng = np.random.default_rng(0)
    se = rng.choice([0.2, 2], 20_000)
    data = pf.Normal(rng.normal(rng.normal(se, se), se), se)
    result = estimate_prior_moments(data, 0.99, is_exchangeable=False)
    assert result.mean.lower < 1.1 < result.mean.upper < 1.2
    assert result.variance.lower < 0.81 + 2.02 < result.variance.upper < 3.2


def test_frequency_table_moments_match_expanded_rows():
    counts, exposure, frequencies = np.array([0, 2, 9, 4]), np.array([1, 2, 1, 3]), [5, 3, 2, 7]
    table = pf.fit(pf.Poisson(counts, exposure, frequencies), "gamma").prior_moments()
    rows = pf.Poisson(np.repeat(counts, frequencies), np.repeat(exposure, frequencies))
    expanded = pf.fit(rows, "gamma").prior_moments()
    assert_allclose([table.mean, table.variance], [expanded.mean, expanded.variance])


def test_zero_counts_give_intervals_of_positive_width():
    result = pf.fit(pf.Poisson(np.zeros(50), 2), "npmle").prior_moments()
    assert_allclose(result.mean, [0, 0, 0, stats.gamma(1).ppf(0.975) / 100])
    assert result.variance.upper > 0


@pytest.mark.parametrize(
    "data", [pf.Normal([1, 2], 1), pf.Binomial([0, 1, 1, 0], 1), pf.TruncatedPoisson([1, 2, 3])]
)
def test_prior_moments_reject_insufficient_data(data):
    with pytest.raises(pf.InputError, match="prior's moments needs"):
        pf.fit(data, "npmle").prior_moments()


@pytest.mark.parametrize("case", ["conjugate", "gamma", "beta", "variance"])
def test_credibility_gives_the_conjugate_mean(case):
    post = compute_grid_posterior(case).post
    factor = post.credibility()
    assert_allclose(factor * post.data.estimate() + (1 - factor) * post.prior.mean(), post.mean())


def test_credibility_handles_special_rows_and_degenerate_priors():
    assert_allclose(
        pf.posterior(SPECIAL_ROWS, priors.Normal(0, 2)).credibility(), [0.8, np.nan, 1, 0]
    )
    assert_allclose(
        pf.posterior(SPECIAL_ROWS, priors.Discrete([1])).credibility(), [0, np.nan, 1, 0]
    )
    heavy_tailed = pf.StudentT([1, 1, 1], 1, df=[4, 2, np.inf])
    assert_allclose(pf.posterior(heavy_tailed, priors.Normal(0, 1)).credibility(), [1 / 3, 0, 0.5])
