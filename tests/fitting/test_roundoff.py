"""Standard errors that are round-off in place of 0."""

import numpy as np
import pytest
from samples import simulate

import priorfit as pf

REGULAR = simulate("unequal", 60)


def append_tiny_rows(scale=1.0):
    rng = np.random.default_rng(0)
    se = scale * 10 ** rng.uniform(-18, -15, 60)
    x = np.append(scale * REGULAR.x, rng.normal(0, se))
    return pf.Normal(x, np.append(scale * REGULAR.se, se))


@pytest.mark.parametrize(
    "family", [name for name, kind in pf.families.Family.registry.items() if kind.suits(REGULAR)]
)
def test_roundoff_rows_are_exact_and_do_not_affect_other_rows(family):
    data = append_tiny_rows()
    fit, expected = pf.fit(data, family), pf.fit(REGULAR, family)
    assert (fit.n_fitted, fit.census["exact"]) == (60, 60)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    posterior = fit.posterior()
    np.testing.assert_allclose(posterior.mean()[:60], expected.posterior().mean(), atol=1e-9)
    np.testing.assert_array_equal(posterior.mean()[60:], data.x[60:])
    assert np.isnan(posterior.lfsr()[60:]).all()


def test_roundoff_threshold_is_saved_and_applies_with_covariates(tmp_path):
    data, covariates = append_tiny_rows(), {"dose": np.arange(120) % 7}
    pf.fit(data, "normal", covariates=covariates).save(tmp_path / "model.json")
    mean = pf.load(tmp_path / "model.json").posterior(data, covariates=covariates).mean()
    expected = pf.fit(REGULAR, "normal", covariates={"dose": covariates["dose"][:60]})
    np.testing.assert_allclose(mean[:60], expected.posterior().mean(), atol=1e-9)
    np.testing.assert_array_equal(mean[60:], data.x[60:])


def test_rows_in_tiny_units_are_fitted_beside_rows_with_a_placeholder_error():
    x, se = 1e-12 * REGULAR.x, 1e-12 * REGULAR.se
    assert pf.fit(pf.Normal(x, np.where(np.arange(60) < 20, 999, se)), "normal").n_fitted == 60


@pytest.mark.parametrize("family", ["auto", "npmle", "smooth_npmle", "point_normal"])
def test_errors_below_the_float_spacing_of_other_rows_give_finite_results(family):
    fit = pf.fit(append_tiny_rows(scale=1e12), family)
    assert fit.n_fitted == 120
    assert np.isfinite(list(fit.posterior().columns().values())).all()
