import numpy as np
import pytest
from reports.simulations import simulate_scenario

import priorfit as pf
from priorfit.fitting.underdispersion import UNDERDISPERSION_NOTE, are_rows_underdispersed


def test_printed_fit_reports_overstated_errors_despite_large_effects():
    data = simulate_scenario("errors 1.5 times too large", 1500)
    assert UNDERDISPERSION_NOTE in str(pf.fit(data, "point_normal"))
    assert UNDERDISPERSION_NOTE not in str(
        pf.fit(simulate_scenario("sparse", 1500), "point_normal")
    )


@pytest.mark.parametrize(("noise_sd", "expected"), [(0.5, True), (1.0, False)])
def test_underdispersion_is_measured_around_the_covariate_fit(noise_sd, expected):
    rng = np.random.default_rng(0)
    dose = rng.normal(size=300)
    data = pf.Normal(5 * dose + rng.normal(0, noise_sd, 300), 1)
    fit = pf.fit(data, "normal", covariates={"dose": dose})
    assert (UNDERDISPERSION_NOTE in fit.notes) == expected


def test_underdispersed_counts_are_reported():
    counts = np.random.default_rng(0).binomial(30, 0.7, 300)
    assert UNDERDISPERSION_NOTE in pf.fit(pf.Poisson(counts), "gamma").notes


@pytest.mark.parametrize("row_count", [8, 100, 5000])
def test_constant_theta_is_rarely_reported(row_count):
    rng, ones = np.random.default_rng(row_count), np.ones(row_count)
    cases = [
        (pf.Normal(ones, rng.lognormal(size=row_count)), 3.0),
        (pf.StudentT(ones, 1, 3), 0.0),
        (pf.Variance(ones, 1), 2.0),
        *((pf.Poisson(ones), rate) for rate in (0.05, 1.0, 4.0, 30.0)),
        (pf.Poisson(ones, rng.lognormal(0, 2, row_count)), 1.0),
        *((pf.Binomial(ones, trials), 0.5) for trials in (1, 8, 20)),
        (pf.Binomial(ones, 100), 0.99),
    ]
    alarm_count = sum(
        are_rows_underdispersed(template.simulate(theta * ones, rng), row_count, None, {})
        for template, theta in cases
        for _ in range(30)
    )
    # Two tests at level 0.001 on 360 data sets give at most 0.72 alarms on average.
    assert alarm_count <= 3
