import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import priorfit as pf
from priorfit.models.arms.dependence import LiftMoments, refine_lifts
from priorfit.models.arms.lifts import compute_lifts

SAVED_MODEL = Path(__file__).with_name("saved_arms.json")
TESTS = np.repeat(np.arange(150), 4)
IS_CONTROL = np.arange(600) % 4 == 0


def simulate_arms(lift_sd=1.0, shared_sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    lifts = (rng.normal(0, lift_sd, 600) + rng.normal(0, shared_sd, 150)[TESTS]) * ~IS_CONTROL
    return pf.Normal(rng.normal(rng.normal(0, 50, 150)[TESTS] + lifts), 1)


@pytest.fixture(scope="module")
def fit():
    return pf.fit_arms(simulate_arms(), TESTS, IS_CONTROL, family="normal")


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_refined_lifts_reproduce_multivariate_normal_posterior(correlation):
    x, own_se, control_se = np.array([1.0, -0.5, 2.5]), np.array([1, 0.7, 1.2]), 0.8
    lifts = compute_lifts(pf.Normal(x, np.hypot(own_se, control_se)), [0] * 3, None, control_se)
    refined = refine_lifts(lifts, lifts.data, np.zeros((2, 3)), LiftMoments(0.3, 2, correlation))
    prior_covariance = 2 * (correlation + (1 - correlation) * np.eye(3))
    gain = prior_covariance @ np.linalg.inv(prior_covariance + np.diag(own_se**2) + control_se**2)
    covariance = prior_covariance - gain @ prior_covariance
    post = pf.posterior(refined.data, pf.priors.Normal(0.3, 2**0.5))
    assert post.mean() == pytest.approx(0.3 + gain @ (x - 0.3))
    assert post.sd() ** 2 == pytest.approx(np.diag(covariance))
    shared = refined.loadings * post.sd()
    assert shared[0] * shared[1:] == pytest.approx(covariance[0, 1:], rel=0.05)


@pytest.mark.parametrize("rate", [0.002, 0.03, 0.7])
def test_lifts_of_counts_are_standardised_under_the_null(rate):
    rng, trials = np.random.default_rng(1), np.tile([6000, 1500], 20_000)
    arms = pf.Binomial(rng.binomial(trials, rate), trials)
    lifts = compute_lifts(arms, np.arange(40_000) // 2, "first", None)
    rows = lifts.data.take(lifts.is_informative)
    z = rows.estimate() / rows.width()
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.09)


def test_large_lifts_of_counts_are_log_rate_ratios():
    lifts = compute_lifts(pf.Poisson([1000, 8000], [1, 2]), [0, 0], "first", None).data
    assert lifts.estimate() == pytest.approx([0, np.log(4)], abs=1e-3)
    assert lifts.width() == pytest.approx([0, (1 / 1000 + 1 / 8000) ** 0.5], rel=0.01)


def test_fit_estimates_correlation_of_true_lifts(fit):
    correlated = pf.fit_arms(simulate_arms(1, 2), TESTS, "first", family="normal")
    assert fit.moments.correlation < 0.25
    assert correlated.moments.correlation == pytest.approx(0.8, abs=0.1)


def test_total_of_all_lifts_includes_shared_error_of_controls(fit):
    # The raw sum is efficient here. A test adds three arms' errors and three times its control's.
    post, exact_sd = fit.posterior(), (150 * (3 + 9)) ** 0.5
    assert 0.95 < post.estimate_total().sd / exact_sd < 1.3
    assert pf.fit(post.input_data, "normal").posterior().estimate_total().sd / exact_sd < 0.85


@pytest.mark.parametrize(("control", "sign"), [("first", 1), ("first", -1), (None, -1)])
def test_comparisons_match_joint_draws(control, sign):
    arms = simulate_arms()
    fit = pf.fit_arms(arms, TESTS, control, family="normal")
    post = fit.posterior(arms.take(slice(4, 8)), [0] * 4, control=control)
    draws, best = sign * post.sample(12_000, rng=0), post.select_best(ascending=sign < 0)
    gaps = draws.max(axis=1, keepdims=True) - draws
    assert best.probability == pytest.approx((gaps == 0).mean(axis=0), abs=0.015)
    assert best.expected_loss == pytest.approx(gaps.mean(axis=0), abs=0.025)
    assert post.beats(2) == pytest.approx(
        (sign * draws > sign * draws[:, [2]]).mean(axis=0), abs=0.015
    )
    assert post.compute_total_sums([1, 2]).rows.variance == pytest.approx(
        draws[:, 1:3].sum(axis=1).var(), rel=0.1
    )


def test_lifts_with_control_se_match_arms(fit):
    expected = fit.posterior()
    lifts = expected.input_data.take(~IS_CONTROL)
    actual = pf.fit_arms(lifts, TESTS[~IS_CONTROL], control_se=1, family="normal").posterior()
    assert actual.mean() == pytest.approx(expected.mean()[~IS_CONTROL])
    best = actual.select_best()
    for name, values in expected.select_best().columns().items():
        assert best.columns()[name] == pytest.approx(values[~IS_CONTROL])
    assert 0 < len(best.chosen) < 150


def test_lifts_without_control_sum_to_zero():
    post = pf.fit_arms(simulate_arms(), TESTS).posterior()
    total = post.estimate_total(TESTS < 20)
    assert (total.lower, total.upper, total.naive) == pytest.approx((0, 0, 0), abs=1e-9)


def test_take_keeps_dependence(fit):
    post, rows = fit.posterior(), [7, 5, 6, 22]
    subset = post.take(rows)
    assert vars(subset.estimate_total()) == pytest.approx(vars(post.estimate_total(rows)))
    assert subset.select_best().probability[:3].sum() == pytest.approx(1)
    assert "4 arms in 2 tests" in str(subset)


def test_compounded_total_of_counts_is_relative_lift():
    arms = pf.Poisson([1e6, 2e6, 1e6, 3e6, 1e6, 5e5])
    total = (
        pf.fit_arms(arms, [0, 0, 1, 1, 2, 2], "first")
        .posterior()
        .estimate_total([1, 3], compound=True)
    )
    assert (total.lower, total.mean, total.upper, total.naive) == pytest.approx([5] * 4, rel=0.01)


@pytest.mark.parametrize("control", ["first", None])
def test_special_arms_keep_their_rows(control):
    successes = [5, 9, 0, np.nan, 0, 0, 4, 7, 3, 8]
    trials = [99, 99, 0, 99, 99, 99, 99, 99, 99, 99]
    with pytest.warns(pf.MissingRowsWarning, match="2 of 10 rows"):
        fit = pf.fit_arms(pf.Binomial(successes, trials), [*"aaaabbc", None, *"dd"], control)
    post = fit.posterior()
    assert np.flatnonzero(np.isnan(post.mean())).tolist() == [3, 7]
    assert post.mean()[[2, 5, 6]] == pytest.approx([fit.prior.mean(), fit.prior.mean(), 0])
    best, total = post.select_best(), post.estimate_total([1, 2, 3])
    assert (best.probability[:2].sum(), best.probability[6]) == pytest.approx((1, 1))
    assert total.missing_count == 1
    assert -np.inf < total.lower < total.upper < np.inf


def test_saved_model_reproduces_posterior(fit, tmp_path):
    fit.save(tmp_path / "arms.json")
    actual = pf.load(tmp_path / "arms.json").posterior(simulate_arms(), TESTS, control="first")
    assert actual.estimate_total() == fit.posterior().estimate_total()
    assert np.array_equal(actual.interval(), fit.posterior().interval())


def test_committed_model_loads():
    fit = pf.load(SAVED_MODEL)
    assert (fit.likelihood, fit.baseline, fit.test_count) == ("binomial", "control", 2)
    assert fit.posterior(pf.Binomial([40, 90], 1000), [0, 0], control="first").decide()[1]
    with pytest.raises(pf.InputError, match="fitted to binomial data with control="):
        fit.posterior(pf.Binomial([40, 90], 1000), [0, 0])
    with pytest.raises(pf.InputError, match="holds no rows"):
        fit.posterior()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("baseline", "other"),
        ("likelihood", "variance"),
        ("effective_row_count", 0),
        ("moments", {"mean": 0, "variance": 1, "correlation": 1}),
    ],
)
def test_load_rejects_invalid_entry(key, value, tmp_path):
    document = json.loads(SAVED_MODEL.read_text())
    document["arms"][key] = value
    (tmp_path / "arms.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match=key):
        pf.load(tmp_path / "arms.json")


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (pf.Poisson([1, 2]), {"control": [True, True]}, "marks 2 in the test 'a'"),
        (pf.Poisson([1, 2]), {"control": "A"}, 'control must be "first" or a boolean'),
        (pf.Poisson([1, 2]), {"control_se": 0.5}, "needs lifts as pf.Normal"),
        (pf.Poisson([0, 0]), {}, "no test .* has a usable lift"),
        (pf.Poisson([1, 2], weights=[2, 3]), {}, "frequency weights"),
        (pf.Variance([1, 2], 3), {}, "these are variance"),
        (pf.Normal([1, 2], [1, 0]), {}, "se.*must be positive"),
        (pf.Normal([1, 2], 1), {"control_se": 1}, "below the lift's se"),
        (pf.Normal([1, 2], 1), {"control_se": 0.5, "control": "first"}, "not both"),
    ],
)
def test_fit_arms_rejects_invalid_arguments(data, arguments, message):
    with pytest.raises(pf.InputError, match=message):
        pf.fit_arms(data, ["a", "a"], **arguments)


def test_select_best_rejects_groups_that_span_tests(fit):
    with pytest.raises(pf.InputError, match="arms of several tests"):
        fit.posterior().select_best(TESTS // 2)


def test_upworthy_total_matches_held_out_impressions(shared_data):
    table = pl.read_csv(shared_data("upworthy_arms.csv.gz")).head(2500)
    clicks, impressions = table["clicks"].to_numpy(), table["impressions"].to_numpy()
    size = impressions // 2
    first = np.random.default_rng(0).hypergeometric(clicks, impressions - clicks, size)
    post = pf.fit_arms(pf.Binomial(first, size), table["test"]).posterior()
    is_chosen = post.select_best().is_chosen
    total, second = post.estimate_total(is_chosen), clicks - first + 0.5
    contrast = is_chosen - 1 / np.bincount(post.tests.codes)[post.tests.codes]
    held_out = contrast @ np.log(second / (impressions - size))
    sd = (total.sd**2 + contrast**2 @ (1 / second)) ** 0.5
    assert abs(total.mean - held_out) < stats.norm.ppf(0.995) * sd < (total.naive - held_out) / 2


def test_control_is_not_chosen_if_its_rivals_are_uninformative():
    # Test "b" has no events, and the control of test "c" has no trials.
    arms = pf.Binomial([50, 90, 0, 0, 0, 5, 7], [1000, 1000, 1000, 1000, 0, 100, 100])
    best = pf.fit_arms(arms, list("aabbccd"), "first", family="normal").posterior().select_best()
    assert best.chosen == {"a": 1, "d": 6}
    assert np.isnan(best.probability[2:6]).all()
    assert np.isnan(best.expected_loss[2:6]).all()
