import itertools

import numpy as np
import pytest
from scipy import integrate, stats

import priorfit as pf
from priorfit.fitting.grouped_posterior import GroupedPosterior
from priorfit.posteriors.decisions import cell_comparison, group_maxima
from priorfit.posteriors.row_priors import RowPriors
from priorfit.posteriors.sources import FixedPriorSource

STANDARD_PRIOR = pf.priors.Normal(0, 1)
SPARSE_PRIOR = pf.priors.Mixture([pf.priors.Discrete([0]), pf.priors.Normal(0, 3)], [0.8, 0.2])


def integrate_best(distributions):
    """Return each continuous variable's probability of being largest, and its expected loss."""
    levels = stats.norm.cdf(np.linspace(-6, 6, 1201))
    t = np.unique([distribution.ppf(levels) for distribution in distributions])
    cdfs = np.array([distribution.cdf(t) for distribution in distributions])
    others = [np.delete(cdfs, index, axis=0).prod(axis=0) for index in range(len(cdfs))]
    return integrate.trapezoid(others, cdfs), integrate.trapezoid(cdfs - cdfs.prod(axis=0), t)


def assert_matches_draws(best, draws, labels):
    for label in np.unique(labels):
        values = draws[:, labels == label]
        gaps = values.max(axis=1, keepdims=True) - values
        shares = (gaps == 0) / (gaps == 0).sum(axis=1, keepdims=True)
        assert best.probability[labels == label] == pytest.approx(shares.mean(axis=0), abs=0.012)
        assert best.expected_loss[labels == label] == pytest.approx(
            gaps.mean(axis=0), abs=0.03 * values.std(axis=0).max()
        )


@pytest.mark.parametrize(("cell_budget", "tolerance"), [(10**6, 3e-4), (1, 5e-3)])
@pytest.mark.parametrize("se", [[1, 1, 1, 1], [1e-3, 2, 0.3, 50]])
@pytest.mark.parametrize("sign", [1, -1])
def test_normal_posteriors_match_quadrature(sign, se, cell_budget, tolerance, monkeypatch):
    monkeypatch.setattr(group_maxima, "_CELL_BUDGET", cell_budget)
    post = pf.posterior(pf.Normal([0.5, 1.5, 0.2, -1], se), STANDARD_PRIOR)
    best = post.select_best(ascending=sign < 0)
    probabilities, losses = integrate_best(list(map(stats.norm, sign * post.mean(), post.sd())))
    assert best.probability == pytest.approx(probabilities, abs=tolerance)
    assert best.expected_loss == pytest.approx(losses, abs=3 * tolerance)
    assert best.chosen == {0: np.argmin(losses)}


def test_beta_posteriors_match_quadrature():
    successes, trials = np.array([0, 3, 40]), np.array([4, 30, 500])
    best = pf.posterior(pf.Binomial(successes, trials), pf.priors.Beta(1, 6)).select_best()
    probabilities, losses = integrate_best(
        list(map(stats.beta, 1 + successes, 6 + trials - successes))
    )
    assert best.probability == pytest.approx(probabilities, abs=5e-4)
    assert best.expected_loss == pytest.approx(losses, abs=1e-4)


def test_ties_at_point_masses_match_enumeration():
    atoms, x = np.array([-1.0, 0, 2]), np.array([0.3, -1, 1.2, 0, 0.9])
    masses = stats.norm.pdf(x[:, None] - atoms) * [0.2, 0.7, 0.1]
    masses /= masses.sum(axis=1, keepdims=True)
    outcomes = np.array(list(itertools.product(range(3), repeat=5)))
    weights, values = masses[np.arange(5), outcomes].prod(axis=1), atoms[outcomes]
    gaps = values.max(axis=1, keepdims=True) - values
    best = pf.posterior(pf.Normal(x, 1), pf.priors.Discrete(atoms, [0.2, 0.7, 0.1])).select_best()
    shares = (gaps == 0) / (gaps == 0).sum(axis=1, keepdims=True)
    assert best.probability == pytest.approx(weights @ shares, abs=2e-4)
    assert best.expected_loss == pytest.approx(weights @ gaps, abs=1e-6)


def test_point_prior_gives_equal_probabilities_and_no_loss():
    best = pf.posterior(pf.Normal([1.0, 5, -2], 1), pf.priors.Discrete([0.5])).select_best()
    assert best.probability == pytest.approx([1 / 3] * 3)
    assert best.expected_loss == pytest.approx([0] * 3)
    assert "other rows together are more likely to be best" in str(best)


def test_rows_far_outside_tabulated_prior_are_evaluated_exactly():
    best = pf.posterior(pf.Normal([40.0, 42.0], 1), STANDARD_PRIOR).select_best()
    assert best.probability[1] == pytest.approx(stats.norm.cdf(1), abs=1e-3)


def test_source_without_exact_row_priors_gives_same_result(monkeypatch):
    post = pf.posterior(pf.Normal([0.5, 2.5, 0.2, -1], [1, 1, 0.3, 2]), SPARSE_PRIOR)
    expected = post.select_best()
    monkeypatch.setattr(FixedPriorSource, "build_row_priors", lambda s: RowPriors(s.data, s.prior))
    assert post.select_best().probability == pytest.approx(expected.probability, abs=1e-3)
    assert post.select_best().expected_loss == pytest.approx(expected.expected_loss, abs=1e-3)


def test_result_is_invariant_to_row_order_and_to_evaluation_in_parts(monkeypatch):
    rng = np.random.default_rng(0)
    data, labels, order = (
        pf.Normal(rng.normal(0, 1.3, 60), 1),
        rng.integers(7, size=60),
        rng.permutation(60),
    )
    post = pf.posterior(data, SPARSE_PRIOR)
    expected = post.select_best(labels)
    monkeypatch.setattr(cell_comparison, "_MAX_GROUP_ENTRIES", 500)
    actual = post.take(order).select_best(labels[order])
    assert actual.probability == pytest.approx(expected.probability[order], abs=1e-9)
    assert actual.expected_loss == pytest.approx(expected.expected_loss[order], abs=1e-9)
    assert np.bincount(labels, expected.probability) == pytest.approx(np.ones(7))


def test_frequency_weights_match_expanded_rows():
    x, weights = np.array([0.0, 1.5, 2.5]), np.array([5, 2, 1])
    actual = pf.posterior(pf.Normal(x, 1, weights=weights), SPARSE_PRIOR).select_best()
    expected = pf.posterior(pf.Normal(np.repeat(x, weights), 1), SPARSE_PRIOR).select_best()
    assert actual.probability == pytest.approx(weights * expected.probability[[0, 5, 7]], abs=1e-4)
    assert actual.expected_loss == pytest.approx(expected.expected_loss[[0, 5, 7]], abs=1e-4)


def test_special_and_unlabelled_rows_do_not_compete():
    data = pf.Normal([1.0, np.nan, 9, 9, 9, np.nan], [1, 1, 0, np.inf, 1, 1])
    best = pf.posterior(data, STANDARD_PRIOR).select_best(["a", "a", "a", "a", None, "b"])
    np.testing.assert_allclose(best.probability, [1, *[np.nan] * 5])
    np.testing.assert_allclose(best.expected_loss, [0, *[np.nan] * 5])
    assert (best.chosen, best.chosen_indices.tolist()) == ({"a": 0}, [0, -1])


@pytest.mark.parametrize("likelihood", ["normal", "binomial"])
def test_rows_with_covariates_match_exact_cdfs(likelihood, monkeypatch):
    rng, labels = np.random.default_rng(1), np.arange(9) // 3
    feature = rng.normal(size=300)
    effects = 0.5 * feature + rng.normal(0, 0.7, 300)
    if likelihood == "normal":
        data, family = pf.Normal(rng.normal(effects), 1), "normal"
    else:
        data, family = pf.Binomial(rng.binomial(20, stats.logistic.cdf(effects)), 20), "beta"
    post = pf.fit(data, family, covariates={"feature": feature}).posterior().take(slice(9))
    assert post.source.build_row_priors().is_exact
    actual = post.select_best(labels)
    monkeypatch.setattr(type(post.source), "build_row_priors", lambda s: RowPriors(s.data, s.prior))
    expected = post.select_best(labels)
    assert actual.probability == pytest.approx(expected.probability, abs=1e-3)
    assert actual.expected_loss == pytest.approx(expected.expected_loss, abs=1e-3)


def test_comparison_can_span_groups_with_different_priors():
    rng, labels = np.random.default_rng(2), np.arange(24) // 4
    post = pf.fit_groups(
        pf.Normal(rng.normal(0, 2, 24), 1), np.arange(24) % 2, "normal"
    ).posterior()
    assert_matches_draws(post.select_best(labels), post.sample(30_000, rng), labels)


def test_select_best_rejects_group_index_of_wrong_length():
    with pytest.raises(pf.InputError, match="data has 2 rows but group_index has 1"):
        pf.posterior(pf.Normal([1.0, 2.0], 1), STANDARD_PRIOR).select_best(["a"])


def test_nearby_point_masses_of_different_priors_do_not_tie():
    data, row_indices = pf.Normal([0.3, 0.3], 1), {"a": np.array([0]), "b": np.array([1])}
    groups = {
        label: pf.posterior(data.take(slice(1)), pf.priors.Discrete([atom, 3], [0.9, 0.1]))
        for label, atom in (("a", 0.5001), ("b", 0.5))
    }
    high_mass = groups["a"].exceeds(1)[0]
    best = GroupedPosterior(data, groups, row_indices).select_best([0, 0])
    assert best.probability[1] == pytest.approx(high_mass * (1 - high_mass / 2), abs=1e-5)
