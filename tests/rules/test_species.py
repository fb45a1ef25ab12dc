import dataclasses

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import priorfit as pf
from priorfit.families.log_spline import LogSpline

DATA = pf.TruncatedPoisson([1, 2, 3, 7], weights=[60, 25, 10, 5])


def build_fit_with_prior(data, prior):
    return dataclasses.replace(pf.fit(data, "npmle"), prior=prior)


def test_new_species_matches_closed_form_for_discrete_prior():
    fit = build_fit_with_prior(DATA, pf.priors.Discrete([0, 2], [0.3, 0.7]))
    t = np.array([0, 0.5, 40])
    assert_allclose(pf.new_species(fit, t), 30 * t + 70 * -np.expm1(-2 * t) / np.expm1(2))


@pytest.mark.parametrize(("shape", "rate"), [(0.3, 0.5), (4, 1), (1e6, 1e6)])
def test_new_species_matches_quadrature_with_exposures_and_truncation(shape, rate):
    data = pf.TruncatedPoisson([1, 2], [0.5, 3], weights=[10, 4], highest=3)

    def count_new_species(level):
        m = stats.gamma.ppf(level, shape) / rate * data.exposure
        return data.weights @ (-np.expm1(-2 * m) / (m + m**2 / 2 + m**3 / 6))

    fit = build_fit_with_prior(data, pf.priors.Gamma(shape, rate))
    assert_allclose(
        pf.new_species(fit, 2), integrate.quad(count_new_species, 0, 1, epsrel=1e-6)[0], rtol=1e-4
    )


def test_forecasts_match_simulated_second_survey(tmp_path):
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.7, 2, 100_000)
    first, second = rng.poisson(rates), rng.poisson(0.8 * rates)
    data = pf.TruncatedPoisson(first[first > 0])
    pf.fit(data, "npmle").save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    forecasts = pf.new_species(loaded, 0.8, data), pf.rules.good_toulmin(data, 0.8)
    assert_allclose(forecasts, np.sum((first == 0) & (second > 0)), rtol=0.04)
    with pytest.raises(pf.InputError, match="holds no rows"):
        pf.new_species(loaded, 1)


def read_frequency_table(path, **limits):
    counts, species = pl.read_csv(path).to_numpy().T
    return pf.TruncatedPoisson(counts, weights=species, **limits)


def test_butterfly_forecasts_match_reference(shared_data):
    data = read_frequency_table(shared_data("butterflies.csv"), highest=24)
    assert pf.rules.good_toulmin(data, 0.5) == pytest.approx(45.17, abs=0.005)
    assert pf.new_species(pf.fit(data, "npmle"), 0.5) == pytest.approx(45.17, abs=1.5)


def test_shakespeare_forecast_matches_deconvolver(shared_data):
    data = read_frequency_table(shared_data("shakespeare.csv"))
    family = LogSpline(grid=np.exp(np.linspace(-4, 4.5, 341)), penalty=2)
    growth = pf.new_species(pf.fit(data, family), [1, 3.65]) / data.weights.sum()
    assert_allclose(growth, [0.375731, 0.999419], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.rules.good_toulmin(DATA, 2), "at most 1"),
        (lambda: pf.rules.good_toulmin(pf.Poisson([1]), 1), "needs pf.TruncatedPoisson"),
        (lambda: pf.rules.good_toulmin(pf.TruncatedPoisson([3], lowest=2), 1), "lowest=1"),
        (lambda: pf.new_species(pf.fit(DATA, "npmle"), -1), "t must be from 0 to"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
