"""The definition of each summary, for informative and special rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from posteriors.grid_reference import (
    compute_grid_posterior,
)
from samples import simulate
from scipy import stats

import priorfit as pf
from priorfit import priors
from priorfit.priors import Discrete, Gamma, Laplace, Mixture, Normal, Uniform

SPARSE = Mixture([Discrete([0]), Normal(0, 3)], [0.8, 0.2])
POSITIVE = [
    Discrete([0, 1, 4], [2, 1, 1]),
    Discrete(np.linspace(0, 9, 100)),
    Gamma(0.5, 1),
    Uniform(0, 3),
    Mixture([Discrete([1]), Gamma(2, 1), Uniform(2, 3)]),
]
PAIRS = [(pf.Normal, prior) for prior in [*POSITIVE, SPARSE, Laplace(1, 2)]]
PAIRS += [(pf.Poisson, prior) for prior in POSITIVE]
parametrize_pairs = pytest.mark.parametrize(("model", "prior"), PAIRS)


def compute_summaries(post):
    return np.array(
        [
            *(post.mean(), post.sd(), post.median(), *post.interval(0.8)),
            *(post.quantile(0), post.quantile(1), post.cdf(1), post.sf(1)),
            *(post.lfsr(1), post.lfdr(1), post.lfdr((0.5, 2))),
        ]
    )


def compute_prior_summaries(prior):
    atom = prior.cdf(1) - prior.cdf(np.nextafter(1, 0))
    return [
        *(prior.mean(), prior.sd(), *prior.quantile([0.5, 0.1, 0.9, 0, 1])),
        *(prior.cdf(1), prior.sf(1), min(prior.cdf(1), prior.sf(1) + atom), atom),
        prior.cdf(2) - prior.cdf(0.5),
    ]


def compute_reference_means(rates, weights):
    included_weights = (rates <= rates[:, None] * (1 + 1e-10)) * weights
    return np.divide(
        included_weights @ rates,
        included_weights.sum(1),
        out=rates.copy(),
        where=included_weights.any(1),
    )


@parametrize_pairs
def test_special_rows_do_not_affect_informative_rows(model, prior):
    uninformative_precision = np.inf if model is pf.Normal else 0
    data = model(
        [2, np.nan, 0, 3, 1, 0], [1, 1, uninformative_precision, 2, np.nan, uninformative_precision]
    )
    post, informative = pf.posterior(data, prior), pf.posterior(model([2, 3], [1, 2]), prior)
    summaries = compute_summaries(post)
    assert_allclose(summaries[:, [0, 3]], compute_summaries(informative), rtol=1e-9)
    assert_allclose(
        summaries[:, [2, 5]].T, [compute_prior_summaries(prior)] * 2, rtol=1e-9, atol=1e-15
    )
    others = [post.svalue(1), post.qvalue(1), *post.sample(2, 0), pf.marginal(data, prior)]
    for values in [*summaries, *others]:
        assert_array_equal(np.isnan(values), [0, 1, 0, 0, 1, 0])
    assert pf.marginal(data, prior)[2] == (model is pf.Poisson)


@pytest.mark.parametrize("se", [0, [0, 0, 0, 1]])
def test_exact_rows_have_point_mass_posteriors(se):
    data = pf.Normal([-7, 1, 1.5, 0], se)
    post = pf.posterior(data, SPARSE)
    expected = np.array([compute_prior_summaries(Discrete([x])) for x in (-7, 1, 1.5)])
    expected[:, -3:] = np.nan  # An exact row has no lfsr or lfdr.
    assert_array_equal(compute_summaries(post).T[:3], expected)
    assert_array_equal(post.sample(2, rng=0)[:, :3], [[-7, 1, 1.5]] * 2)
    assert_allclose(pf.marginal(data, SPARSE)[:3], 0.2 * stats.norm.pdf([-7, 1, 1.5], 0, 3))


@parametrize_pairs
@pytest.mark.parametrize("rows", [0, 2])
def test_missing_rows_give_nan(model, prior, rows):
    post = pf.posterior(model([np.nan] * rows, 1), prior)
    assert_array_equal(compute_summaries(post), np.full((12, rows), np.nan), strict=True)
    for values in (post.svalue(1), post.cdf(np.ones(rows)), pf.marginal(post.data, prior)):
        assert_array_equal(values, np.full(rows, np.nan), strict=True)
    assert post.sample(3).shape == (3, rows)
    assert post.to_frame(null=1).shape == (rows, 6)


@parametrize_pairs
def test_per_row_arguments_match_scalar_arguments(model, prior):
    data = model([0, 2, 5, 0, 1, 1, 3], [1, 2, 1, np.inf if model is pf.Normal else 0, 1, 1, 1])
    post = pf.posterior(data, prior)
    q, t = [0.3, 0, 1 - 1e-9, 0.7, 1, 1e-300, 0.9], [1, -np.inf, 2.5, 0.2, np.inf, np.nan, 1e308]
    for method, values in ((post.quantile, q), (post.cdf, t), (post.sf, t)):
        assert_allclose(method(values), np.diag([method(value) for value in values]), rtol=1e-9)
    assert_allclose(post.cdf(t) + post.sf(t), [1, 1, 1, 1, 1, np.nan, 1])


@parametrize_pairs
def test_samples_match_posterior_cdf(model, prior):
    post = pf.posterior(model([0, 4, 0], [1, 2, np.inf if model is pf.Normal else 0]), prior)
    draws = post.sample(3000, rng=0)
    assert draws.shape == (3000, 3)
    for t in map(post.quantile, (0.1, 0.5, 0.9)):
        assert_allclose((draws <= t).mean(axis=0), post.cdf(t), atol=0.035)
    assert abs(np.corrcoef(draws.T)[0, 2]) < 0.07
    assert_array_equal(post.sample(4, rng=1), post.sample(4, rng=1))
    assert post.sample(0).shape == (0, 3)


def test_null_intervals_include_their_endpoints():
    atoms, x = np.array([-1, 0, 0.5, 2]), np.array([-1.5, 0.2, 3])
    joint = stats.norm.pdf(x[:, None], atoms) * [1, 5, 1, 2]
    mass = joint / joint.sum(axis=1, keepdims=True)
    post = pf.posterior(pf.Normal(x, 1), Discrete(atoms, [1, 5, 1, 2]))
    for null, low, high in [(None, 0, 0), (2, 2, 2), (1, 1, 1), ((-1, 0.5), -1, 0.5)]:
        below, above = mass @ (atoms <= high), mass @ (atoms >= low)
        assert_allclose(post.lfsr(null), np.minimum(below, above))
        assert_allclose(post.lfdr(null), mass @ ((atoms >= low) & (atoms <= high)))
    assert_allclose(post.lfdr((-np.inf, 0)), post.cdf(0))


@pytest.mark.parametrize("prior", [SPARSE, Discrete(np.arange(-9, 10) / 2)])
def test_svalues_and_qvalues_allow_for_ties_and_weights(prior):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-6, 7, 203) / 1.5, rng.integers(0, 4, 203)
    weights[abs(x) == 4] = 0
    post = pf.posterior(pf.Normal(x, 1, weights), prior)
    assert_allclose(post.svalue(), compute_reference_means(post.lfsr(), weights))
    assert_allclose(post.qvalue((-1, 1)), compute_reference_means(post.lfdr((-1, 1)), weights))


def test_frequency_table_svalues_match_expanded_rows():
    x, counts = np.array([-3, 0.7, 3, 0.1, 2]), np.array([20_000, 140_001, 30_000, 5, 9])
    table = pf.posterior(pf.Normal(x, 1, counts), SPARSE).svalue()
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(5), counts))
    assert_allclose(pf.posterior(pf.Normal(x[rows], 1), SPARSE).svalue(), table[rows], rtol=1e-6)


def test_summaries_return_new_arrays():
    post = pf.posterior(pf.Normal([2.0], 1), Normal(0, 1))
    for _ in range(2):
        mean, sd = post.mean(), post.sd()
        assert_allclose([mean, sd], [[1], [0.5**0.5]])
        mean[:] = sd[:] = 9


def test_impossible_count_has_prior_as_posterior():
    data, prior = pf.Poisson([0, 3]), Discrete([0])
    assert_array_equal(pf.marginal(data, prior), [1, 0])
    assert_array_equal(pf.posterior(data, prior).mean(), [0, 0])


def test_frame_matches_input_type_and_index():
    x = pd.Series([1.0, None, -4.0], index=list("abc"), dtype="Float64")
    post = pf.posterior(pf.Normal(x, 1), SPARSE)
    frame = post.to_frame(0.9)
    assert list(frame) == ["post_mean", "post_sd", "post_lower", "post_upper", "lfsr", "svalue"]
    assert frame.index.equals(x.index)
    expected = [post.mean(), post.sd(), *post.interval(0.9), post.lfsr(), post.svalue()]
    assert_array_equal(frame.to_numpy().T, expected)
    other = pf.posterior(pf.Normal(pl.Series([1.0, None, -4.0]), 1), SPARSE).to_frame(0.9)
    assert_array_equal(other.to_numpy().T, expected)
    assert other["post_mean"].null_count() == 1
    assert pf.posterior(pf.Poisson([1]), Gamma(1, 1)).to_frame().columns == list(frame)[:4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda post: post.quantile(2), "q must be from 0 to 1"),
        (lambda post: post.quantile([0.1, 0.9]), "one for each of the 3 rows"),
        (lambda post: post.cdf("a"), "t must be numbers"),
        (lambda post: post.interval(95), "level must be above 0 and below 1"),
        (lambda post: post.lfsr(), "no natural null value"),
        (lambda post: post.lfdr((2, 1)), "null must be a number or a pair"),
        (lambda post: post.svalue(np.nan), "null must be a number or a pair"),
        (lambda post: post.qvalue((1, (2, 3))), "null must be numbers"),
        (lambda post: post.sample(-1), "size must be a whole number"),
        (lambda post: pf.posterior(post.data, Normal()), "this prior runs from -inf"),
        (lambda post: pf.marginal(post.data, "gamma"), "prior must come from pf.priors"),
        (lambda post: pf.posterior([1, 2], post.prior), "data must be a data object"),
    ],
)
def test_summaries_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call(pf.posterior(pf.Poisson([0, 1, 2]), Gamma(1, 1)))


@pytest.mark.parametrize("shape", ["unequal", "t", "counts", "binomial", "variances", "truncated"])
def test_take_and_before_preserve_fitted_prior(shape):
    fit = pf.fit(simulate(shape, 30))
    post = fit.posterior()
    assert_allclose(post.take([7, -1]).sd(), post.sd()[[7, 29]], rtol=1e-6)
    assert_allclose(post.before().mean(), np.full(30, fit.prior.mean()))


def test_take_preserves_index():
    post = pf.posterior(
        pf.Normal(pd.Series([1.0, 2, 3], index=list("abc")), 1), priors.Normal(0, 1)
    )
    assert list(post.take(post.top(2)).to_frame().index) == ["c", "b"]
    assert_array_equal(post.take(post.decide(0.7)).mean(), post.take(slice(1, 3)).mean())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda post: post.discoveries(fsr=0.1, fdr=0.1), "not both"),
        (lambda post: post.discoveries(fsr=5), "fsr must be above 0"),
        (lambda post: post.expected_loss(), "no natural threshold"),
        (lambda post: post.expected_loss(np.inf), "threshold must be at most"),
        (lambda post: post.decide([1, 2]), "one for each of the 3 rows"),
        (lambda post: post.beats(3), "rival cannot be 3"),
        (lambda post: post.beats(0.5), "integer row indices"),
        (lambda post: post.top(4), "from 0 to 3"),
        (lambda post: post.top(1, by="luck"), "by must be one of"),
        (lambda post: post.rank_interval(95), "level must be above 0"),
        (lambda post: post.spread_matched("sd"), "match must be one of"),
        (lambda post: post.predictive(se=1), "takes exposure, not se"),
        (lambda post: post.predictive(exposure=-1), "exposure must not be negative"),
        (lambda post: post.take([True]), "a boolean for each"),
    ],
)
def test_decisions_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call(pf.posterior(pf.Poisson([0, 1, 5]), priors.Gamma(1, 1)))


def test_cdf_accepts_smallest_positive_float():
    assert_array_equal(compute_grid_posterior("flat rate").post.cdf(5e-324) < 1e-300, True)
