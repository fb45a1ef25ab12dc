"""Audits of fits, against closed forms for conjugate priors."""

from dataclasses import replace

import numpy as np
import pytest

import priorfit as pf
from priorfit.regret import audit

SERIAL_OPTIONS = {"rng": 0, "workers": 1}


def is_consistent(estimate, expected):
    return abs(estimate.value - expected) < 4 * estimate.se + 1e-6 * expected


def format_summary(result):
    return " ".join(str(result).split())


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, 500)
    return pf.Normal(rng.normal(0, np.hypot(2, se)), se)


def test_audit_matches_closed_form_with_unequal_errors(data):
    fit = pf.fit(data, "normal")
    result = audit(fit, level=0.8, repeats=40, **SERIAL_OPTIONS)
    assert is_consistent(result.raw_error, np.mean(data.se**2))
    assert is_consistent(result.oracle_error, np.mean(1 / (1 / fit.prior.var() + 1 / data.se**2)))
    assert is_consistent(result.coverage, 0.8)
    assert result.error.value == pytest.approx(result.oracle_error.value + result.regret.value)
    assert 0 < result.regret.value < 4 / 500
    assert "would hardly help" in format_summary(result)
    assert "conditional on the fitted normal prior" in format_summary(result)


def test_audit_scores_another_family_under_fitted_prior(data):
    result = audit(pf.fit(data.take(slice(60)), "normal"), family="npmle", **SERIAL_OPTIONS)
    assert "could still help" in format_summary(result)
    assert result.coverage.value > result.level - 2 * result.coverage.se
    undercovering = replace(result, level=result.coverage.value + 0.1)
    assert "too narrow" in format_summary(undercovering)
    assert "too narrow" not in format_summary(result)


def test_audit_expands_weights_to_independent_units():
    counts, frequencies = np.arange(6), np.array([300, 200, 120, 60, 40, 30])
    weighted_audit = audit(
        pf.fit(pf.Poisson(counts, weights=frequencies), "gamma"), **SERIAL_OPTIONS
    )
    expanded_audit = audit(
        pf.fit(pf.Poisson(np.repeat(counts, frequencies)), "gamma"), **SERIAL_OPTIONS
    )
    assert weighted_audit.simulated_units == 750
    assert is_consistent(weighted_audit.raw_error, np.average(counts, weights=frequencies))
    assert abs(weighted_audit.regret.value - expanded_audit.regret.value) < 4 * np.hypot(
        weighted_audit.regret.se, expanded_audit.regret.se
    )


def test_audit_caps_unit_count_and_reports_it():
    fit = pf.fit(pf.Poisson([0, 1, 2, 3], weights=[5e8, 2e8, 1e8, 1e8 + 0.5]), "gamma")
    result = audit(fit, repeats=2, **SERIAL_OPTIONS)
    assert result.simulated_units == 2_000_000
    assert "more than were simulated" in format_summary(result)


def test_audit_excludes_unfitted_rows(data):
    x, se = np.append(data.x, [np.nan, 1, 1, 9]), np.append(data.se, [1, 0, np.inf, 50])
    with pytest.warns(pf.MissingRowsWarning):
        fit = pf.fit(pf.Normal(x, se, weights=[1] * 503 + [0]), "normal")
    result = audit(fit, **SERIAL_OPTIONS)
    assert result.simulated_units == 500
    assert is_consistent(result.raw_error, np.mean(data.se**2))


def test_audit_of_loaded_fit_requires_data(data, tmp_path):
    fit = pf.fit(data, pf.families.NPMLE(lower=-1))
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    assert str(audit(loaded, data, repeats=3, **SERIAL_OPTIONS)) == str(
        audit(fit, repeats=3, **SERIAL_OPTIONS)
    )
    with pytest.raises(pf.InputError, match=r"audit\(fit, data\)"):
        audit(loaded)
    with pytest.raises(pf.InputError, match="fitted to normal data"):
        audit(loaded, pf.Poisson([1]))


@pytest.mark.parametrize(
    "simulate_data",
    [
        lambda rng: pf.Binomial(rng.binomial(12, rng.beta(2, 4, 200)), 12),
        lambda rng: pf.Poisson(rng.poisson(rng.gamma(2, 2, 200)), rng.uniform(0.8, 1.2, 200)),
        lambda rng: pf.StudentT(rng.normal(0, 2, 200), 1, 8),
        lambda rng: pf.Variance(rng.chisquare(6, 200) / rng.gamma(8, 1, 200), 6),
        lambda rng: pf.TruncatedPoisson(1 + rng.poisson(rng.gamma(3, 1, 200)), highest=40),
    ],
)
def test_audit_supports_every_likelihood(simulate_data):
    result = audit(pf.fit(simulate_data(np.random.default_rng(0))), repeats=3, **SERIAL_OPTIONS)
    assert 0 < result.regret.value < result.oracle_error.value < result.raw_error.value
    assert result.coverage.value > 0.9


def test_audit_rejects_invalid_arguments(data):
    with pytest.raises(pf.InputError, match=r"pf\.fit"):
        audit(data)
    with pytest.raises(pf.InputError, match="level must be"):
        audit(pf.fit(data, "normal"), level=95)
