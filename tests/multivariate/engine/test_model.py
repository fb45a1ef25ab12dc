"""Posteriors under a known prior, against dense linear algebra."""

import multivariate_reference as reference
import numpy as np
import pytest
from scipy import stats

from priorfit.errors import InputError
from priorfit.multivariate.engine import model as model_module
from priorfit.multivariate.engine.joint import JointModel
from priorfit.multivariate.engine.model import MultivariateModel
from priorfit.multivariate.engine.patterns import Pattern
from priorfit.multivariate.engine.posterior import PatternPrior, PatternUncertainty
from priorfit.multivariate.engine.rows import Standardiser

ROW_COUNT = 8
CASES = {
    "equal": {"has_equal_errors": True},
    "unequal": {},
    "independent errors": {"correlation": 0.0, "missing_share": 0.3},
    "missing": {"missing_share": 0.3},
    "wide": {"column_count": 17, "missing_share": 0.2},
    "reference": {"reference_index": 1, "missing_share": 0.2},
    "equal with reference": {"reference_index": 0, "has_equal_errors": True, "correlation": 0.0},
    "proportional": {"se_exponent": 0.5},
}


def build_case(
    column_count=4,
    has_equal_errors=False,
    correlation=0.4,
    missing_share=0.0,
    reference_index=None,
    se_exponent=0.0,
):
    """Return a model, its rows, and each row's result from `compute_row_posterior`."""
    rng, zeros, identity = np.random.default_rng(0), np.zeros(column_count), np.eye(column_count)
    loadings, mean = rng.normal(size=(2, column_count)), rng.normal(size=column_count)
    patterns = (
        Pattern("null", zeros, identity[:0], np.ones(1), np.array([0.4])),
        Pattern("learned", mean, loadings, np.array([0.5, 4]), np.array([0.2, 0.1])),
        Pattern("single", zeros, identity[[2]], np.array([9.0]), np.array([0.1])),
        Pattern("independent", zeros, identity, np.array([2.0]), np.array([0.19])),
        Pattern("background", zeros, identity, np.array([50.0]), np.array([0.01])),
    )
    uncertainties = [
        PatternUncertainty(np.full((len(p.scales), column_count), 0.2), 0.01, 0.05)
        for p in patterns
    ]
    order, scales = column_count + (reference_index is not None), rng.uniform(1, 3, column_count)
    matrix = reference.build_equicorrelation(order, correlation)
    standardiser = Standardiser(scales, se_exponent, matrix, reference_index)
    joint = JointModel(standardiser, PatternPrior(patterns, tuple(uncertainties)))
    model = MultivariateModel(standardiser, (joint,), None, (), False, True, ())
    se = np.broadcast_to(
        rng.uniform(1, 4, (1 if has_equal_errors else ROW_COUNT, order)), (ROW_COUNT, order)
    )
    x = np.where(rng.random(se.shape) < missing_share, np.nan, rng.normal(0, 4, se.shape))
    if missing_share:
        x[0] = np.nan
    differences, expected = np.eye(order), []
    if reference_index is not None:
        differences = np.delete(differences - differences[reference_index], reference_index, axis=0)
    for row, errors in zip(x, se, strict=True):
        units = scales * (errors[:column_count] / scales) ** se_exponent
        components = [
            (weight, p.mean * units, scale * p.covariance * np.outer(units, units))
            for p in patterns
            for weight, scale in zip(p.weights, p.scales, strict=True)
        ]
        if reference_index is not None:
            row = np.delete(row - row[reference_index], reference_index)
        covariance = differences @ (matrix * np.outer(errors, errors)) @ differences.T
        expected.append(reference.compute_row_posterior(components, row, covariance))
    return model, x, se, expected


def compute_expected_moments(expected):
    moments = [reference.compute_mixture_moments(*row[1:]) for row in expected]
    return (np.array(values) for values in zip(*moments, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_moments_and_marginals_match_dense_algebra(case):
    model, x, se, expected = build_case(**CASES[case])
    means, covariances = compute_expected_moments(expected)
    summaries = model.compute_cell_summaries(x, se)
    np.testing.assert_allclose(summaries.mean, means, atol=1e-5)
    np.testing.assert_allclose(summaries.sd**2, np.einsum("nii->ni", covariances), atol=1e-4)
    log_marginals = [row[0] for row in expected]
    np.testing.assert_allclose(model.compute_log_marginal(x, se), log_marginals, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_contrast_distribution_matches_dense_algebra(case):
    model, x, se, expected = build_case(**CASES[case])
    weights = np.linspace(-1, 2, model.column_count)
    ((_, posteriors),) = model.iterate_contrast_posteriors(x, se, weights)
    probabilities = [
        shares
        @ stats.norm.cdf(0.7, means @ weights, np.sqrt(covariances @ weights @ weights + 1e-12))
        for _, shares, means, covariances in expected
    ]
    np.testing.assert_allclose(posteriors.fitted.cdf(np.array(0.7)), probabilities, atol=1e-6)


@pytest.mark.parametrize("case", ["equal", "missing", "reference"])
def test_joint_samples_have_posterior_moments(case):
    model, x, se, expected = build_case(**CASES[case])
    means, covariances = compute_expected_moments(expected)
    draws = model.draw_samples(x, se, 20_000, np.random.default_rng(0))
    sd = np.sqrt(np.einsum("nii->ni", covariances))
    deviations = (draws - means) / sd
    np.testing.assert_allclose(deviations.mean(axis=0), 0, atol=0.03)
    products = np.einsum("sni,snj->nij", deviations, deviations) / len(draws)
    np.testing.assert_allclose(products, covariances / sd[:, :, None] / sd[:, None], atol=0.15)


@pytest.mark.parametrize("case", ["equal", "missing", "reference"])
def test_cell_rates_match_their_guards_and_unit_contrasts(case):
    model, x, se, _ = build_case(**CASES[case])
    lfsr, zero = np.abs(model.compute_cell_summaries(x, se).signed_lfsr), np.array(0.0)
    ((_, cells),) = model.iterate_cell_posteriors(x, se)
    ((_, contrast),) = model.iterate_contrast_posteriors(x, se, np.array([0, 0, -3.0, 0]))
    for posteriors, expected in ((cells, lfsr.ravel()), (contrast, lfsr[:, 2])):
        tails = [guard.compute_tail_probabilities(zero, zero) for guard in posteriors.guards]
        np.testing.assert_allclose(np.max(tails, axis=0).min(axis=0), expected, atol=1e-6)
    bounds = model.compute_cell_bounds(x, se, 0.9)[::-1, :, 2]
    np.testing.assert_allclose(contrast.compute_bounds(0.9), -3 * bounds, atol=1e-6)


def test_results_do_not_depend_on_block_size(monkeypatch):
    model, x, se, _ = build_case(missing_share=0.2)
    expected = model.compute_cell_summaries(x, se)
    monkeypatch.setattr(model_module, "_CHUNK_CELL_COUNT", 20)
    monkeypatch.setattr(model_module, "_BLOCK_ENTRY_COUNT", 40)
    np.testing.assert_allclose(model.compute_cell_summaries(x, se), expected, atol=1e-9)


def test_cell_with_zero_se_is_exact():
    model, x, se, _ = build_case()
    se = se.copy()
    se[1, 3] = 0
    summaries = model.compute_cell_summaries(x, se)
    assert (summaries.mean[1, 3], summaries.sd[1, 3], summaries.signed_lfsr[1, 3]) == (
        x[1, 3],
        0,
        0,
    )
    assert (model.draw_samples(x, se, 5, np.random.default_rng(0))[:, 1, 3] == x[1, 3]).all()
    ((_, posteriors),) = model.iterate_contrast_posteriors(x, se, np.ones(4))
    np.testing.assert_allclose(posteriors.fitted.compute_moments()[0], summaries.mean.sum(axis=1))


def test_estimate_beyond_float_resolution_is_rejected():
    model, x, se, _ = build_case()
    x[5, 2] = 1e40
    with pytest.raises(InputError, match=r"row 5, column 2 has 1e\+40"):
        model.compute_cell_summaries(x, se)
