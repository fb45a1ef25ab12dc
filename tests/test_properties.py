"""Invariants of every pair of likelihood and family, on seeded data.

`test_hard_inputs.py` tests units, row order and weights for the same pairs.
"""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf
from priorfit.data import Data
from priorfit.families import Family

ROW_COUNT = 80
ONES = np.ones(ROW_COUNT)
# Equally precise rows, which every family accepts, and whose posteriors are stochastically ordered.
DESIGNS = {
    "normal": pf.Normal(ONES, 0.7),
    "student_t": pf.StudentT(ONES, 0.7, 5),
    "poisson": pf.Poisson(ONES, 1.5),
    "truncated_poisson": pf.TruncatedPoisson(2 * ONES, 1.5, lowest=2),
    "binomial": pf.Binomial(ONES, 25),
    "gamma": pf.Gamma(ONES, 3.5),
    "negative_binomial": pf.NegativeBinomial(ONES, 1.5, 0.2),
    "selected_normal": pf.SelectedNormal(2 * ONES, 0.7),
    "variance": pf.Variance(ONES, 7),
}
PAIRS = [
    (likelihood, family)
    for likelihood, design in DESIGNS.items()
    for family, cls in sorted(Family.registry.items())
    if cls.suits(design)
]
LEVELS = [1e-9, 0.025, 0.5, 0.9, 1 - 1e-7]


def parametrize_pairs(predicate=lambda likelihood, family: True):
    return pytest.mark.parametrize(
        ("likelihood", "family"), [pair for pair in PAIRS if predicate(*pair)]
    )


@cache
def simulate_sorted_data(likelihood):
    """Simulate rows, sorted by their estimates."""
    design, rng = DESIGNS[likelihood], np.random.default_rng(8)
    support_lower, support_upper = design.support
    if np.isinf(support_lower):
        theta = rng.normal(1, 3, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5)
    else:
        theta = (
            rng.gamma(2, 2, ROW_COUNT) if np.isinf(support_upper) else rng.beta(1.5, 3, ROW_COUNT)
        )
    data = design.simulate(theta, rng)
    return data.take(np.argsort(data.estimate()))


@cache
def get_cached_fit(likelihood, family):
    return pf.fit(simulate_sorted_data(likelihood), family)


def select_null(data):
    return 0.0 if data.default_null == 0 else float(np.mean(data.estimate()))


def test_every_likelihood_has_a_design():
    builtin_names = {
        name for name, cls in Data.registry.items() if cls.__module__.startswith("priorfit")
    }
    assert set(DESIGNS) == builtin_names


@parametrize_pairs()
def test_quantile_is_generalised_inverse_of_cdf(likelihood, family):
    posterior = get_cached_fit(likelihood, family).posterior(
        simulate_sorted_data(likelihood).take(slice(0, None, 13))
    )
    tolerance = 1e-5 * posterior.sd()
    for q in LEVELS:
        t = posterior.quantile(q)
        lower, upper = t - tolerance - 8 * np.spacing(abs(t)), t + tolerance
        if q <= 0.5:
            assert np.all(posterior.cdf(lower) <= q * (1 + 1e-5))
            assert np.all(posterior.cdf(upper) >= q * (1 - 1e-5))
        else:
            assert np.all(posterior.sf(lower) >= (1 - q) * (1 - 1e-5))
            assert np.all(posterior.sf(upper) <= (1 - q) * (1 + 1e-5))
        assert_allclose(posterior.cdf(t) + posterior.sf(t), 1, atol=1e-6)


# The t likelihood ratio is not monotone: an extreme estimate is attributed to noise.
@parametrize_pairs(lambda likelihood, _: likelihood != "student_t")
def test_posterior_is_monotone_in_estimate(likelihood, family):
    posterior = get_cached_fit(likelihood, family).posterior()
    tolerance = 1e-5 * posterior.sd().max() + 1e-14
    for values in (posterior.mean(), *posterior.interval(0.9)):
        assert np.diff(values).min() >= -tolerance
    upper_tail = posterior.sf(select_null(posterior.data))
    assert np.all(upper_tail[1:] >= upper_tail[:-1] * (1 - 1e-5))


@parametrize_pairs()
def test_loaded_model_reproduces_posterior(likelihood, family, tmp_path):
    fit, data = (
        get_cached_fit(likelihood, family),
        simulate_sorted_data(likelihood).take(slice(0, None, 13)),
    )
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    assert str(loaded) == str(fit)
    assert loaded.to_json() == fit.to_json()
    actual, expected = (
        model.posterior(data).columns(null=select_null(data)) for model in (loaded, fit)
    )
    assert_array_equal(list(actual.values()), list(expected.values()))


def reflect_data(data):
    """Return the data for -theta or 1 - theta, and the sum of theta and its reflection."""
    if isinstance(data, pf.Binomial):
        return pf.Binomial(data.trials - data.successes, data.trials), 1
    return type(data)(**{**data.columns, "x": -data.x}), 0


@parametrize_pairs(
    lambda likelihood, family: (
        likelihood in ("normal", "student_t", "binomial")
        and family not in ("gamma", "point_exponential")
        # `auto` has an atom at 0 but none at 1. The `kolmogorov` fit to counts is not unique.
        and (likelihood, family) not in [("binomial", "auto"), ("binomial", "kolmogorov")]
    )
)
def test_posterior_is_reflection_equivariant(likelihood, family):
    original = get_cached_fit(likelihood, family).posterior()
    data, reflection_sum = reflect_data(simulate_sorted_data(likelihood))
    reflected = pf.fit(data, family).posterior()
    # The grid and the sampling points of `auto` are asymmetric.
    tolerance = 0.06 if family == "auto" else 0.01
    tolerance *= np.median(data.width()) / (1 + reflection_sum)
    assert_allclose(reflection_sum - reflected.mean(), original.mean(), rtol=0, atol=tolerance)
    assert_allclose(reflected.sd(), original.sd(), rtol=0, atol=tolerance)


# `auto` treats 0 as special, and the support of a gamma prior starts at 0.
@parametrize_pairs(
    lambda likelihood, family: likelihood == "student_t" and family not in ("auto", "gamma")
)
def test_student_t_posterior_is_shift_equivariant(likelihood, family):
    data, cls, shift = simulate_sorted_data(likelihood), Family.registry[family], 1e9
    shifted_family = cls(mode=shift) if hasattr(cls, "mode") else cls()
    actual = pf.fit(data.shift_estimates(shift), shifted_family).posterior()
    original = get_cached_fit(likelihood, family).posterior()
    differences = [actual.mean() - shift - original.mean(), actual.sd() - original.sd()]
    assert_allclose(differences / data.se, 0, atol=0.01)
