import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf


def test_selected_noise_is_refused_until_the_selection_is_declared(run_shrink):
    rng = np.random.default_rng(0)
    z = stats.truncnorm.rvs(3, np.inf, size=240, random_state=rng) * rng.choice([-1, 1], 240)
    options = "--estimate z --se 1 --fsr 0.05"
    assert "--selected-above 3" in run_shrink({"z": z}, options).error_message
    assert run_shrink({"z": z}, f"{options} --selected-above 3").frame["discovery"].sum() == 0
    assert run_shrink({"z": z}, f"{options} --not-selected --prior normal").exit_code == 0
    for option in ("--not-selected", "--covariates c"):
        result = run_shrink({"z": z}, f"{options} --selected-above 3 {option}")
        assert "does not go with --selected-above" in result.error_message


def test_publication_probability_is_estimated_and_applied(run_shrink):
    rng = np.random.default_rng(1)
    z = rng.normal(0, 2, 2000)
    z = z[(abs(z) > 1.96) | (rng.random(2000) < 0.2)]
    options = "--estimate z --se 1 --selected-above 1.96 --prior normal --publication-probability"
    result = run_shrink({"z": z}, f"{options} estimate")
    probability = re.search(r"estimated as (\S+)", result.stderr)[1]
    assert 0.12 < float(probability) < 0.3
    expected = run_shrink({"z": z}, f"{options} {probability}").frame["post_mean"]
    assert_allclose(result.frame["post_mean"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("options", "build_data"),
    [
        ("--mean y --shape 3", lambda y: pf.Gamma(y, shape=3)),
        ("--count y --dispersion 0.2", lambda y: pf.NegativeBinomial(y, dispersion=0.2)),
    ],
)
def test_amounts_and_overdispersed_counts_match_the_library(run_shrink, options, build_data):
    y = np.random.default_rng(0).geometric(0.15, 60)
    frame = run_shrink({"y": y}, f"{options} --prior npmle").frame
    expected = pf.fit(build_data(y), "npmle").posterior().mean()
    assert_allclose(frame["post_mean"], expected, rtol=1e-3)


def test_one_selected_group_is_refused(run_shrink):
    rng = np.random.default_rng(0)
    z = np.append(stats.truncnorm.rvs(3, np.inf, size=240, random_state=rng), rng.normal(size=240))
    table = {"z": z, "source": ["filtered"] * 240 + ["complete"] * 240}
    options = "--estimate z --se 1 --by source --prior normal"
    assert re.search("group .filtered.*--not-selected", run_shrink(table, options).error_message)
    assert run_shrink(table, f"{options} --not-selected").exit_code == 0
