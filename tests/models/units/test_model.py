"""The results of a fit: posteriors, summaries and model files."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
from models.units.unit_tables import NESTED, simulate_table
from numpy.testing import assert_allclose
from scipy import integrate, stats

import priorfit as pf
from priorfit.models.units.members import Members, approximate_prior, update_members
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK

MODEL_PATH = Path(__file__).with_name("model_version_4.json")


@pytest.fixture(scope="module", params=["normal", "binomial", "gamma"])
def case(request):
    table = simulate_table(likelihood=request.param)
    table["year"] = [datetime.date(year, 1, 1) for year in table["year"]]
    time = "year" if request.param == "normal" else None
    return table, pf.fit_units(table, "y", "unit", **NESTED, time=time, likelihood=request.param)


def test_summaries_describe_one_distribution(case):
    posterior = case[1].posterior().take(slice(12))
    mean, sd, draws = posterior.mean(), posterior.sd(), posterior.sample(4000, 0)
    assert (np.abs(draws.mean(axis=0) - mean) < 0.07 * sd).all()
    assert_allclose(posterior.cdf(posterior.quantile(0.3)), 0.3)
    null = float(np.median(mean))
    losses = posterior.expected_loss(null, ship=False) - posterior.expected_loss(null)
    assert_allclose(losses, mean - null, atol=1e-6)
    lower, upper = posterior.interval(0.8, null)
    assert np.array_equal((lower > null) | (upper < null), posterior.lfsr(null) < 0.1)
    assert posterior.ranks().sum() == pytest.approx(78, rel=1e-3)
    assert posterior.top(1)[0] == mean.argmax()
    assert ((posterior.credibility() > 0) & (posterior.credibility() < 1)).all()
    if case[1].likelihood != "gamma":
        assert (posterior.predictive().sd() > 0).all()
    assert posterior.before().sd().mean() > sd.mean()


def test_saved_model_gives_same_results(case, tmp_path):
    table, fit = case
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(table), fit.predict(table), rtol=1e-9)
    frame, expected = loaded.to_frame(), fit.to_frame()
    assert frame[:, :-11].equals(expected[:, :-11])
    assert_allclose(frame[:, -11:].to_numpy(), expected[:, -11:].to_numpy(), rtol=1e-6)
    assert str(loaded) == str(fit)


def test_committed_model_file_loads():
    assert_allclose(pf.load(MODEL_PATH).predict({"shop": ["c", "new"]}), [9.75, 6], rtol=1e-4)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("likelihood",), "cauchy", "likelihood must be"),
        (("likelihood",), "poisson", "one prior for poisson data"),
        (("variances",), [-1], "variances must be at least 0"),
        (("fitted_terms",), [0], "fitted_terms must be whole numbers"),
        (("drift",), {"variance": 1, "persistence": 0.5}, "time column"),
        (("hierarchy", "cell_units"), [0, 2, 1], "increasing order"),
        (("hierarchy", "levels", 0, "labels"), ["a", "a", "b"], "distinct"),
        (("hierarchy", "levels", 0, "parents"), [0, 0, 1], "from 0 to 0"),
        (("cells", "means"), [[1, 1, 1]], "finite numbers of shape"),
        (("effects", "site_precisions"), [0, 0, 0], "do not determine the coefficients"),
    ],
)
def test_invalid_model_file_is_rejected(tmp_path, path, value, message):
    document = json.loads(MODEL_PATH.read_text())
    parent = document["units"]
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match=message):
        pf.load(tmp_path / "model.json")


def test_summary_escapes_column_names():
    fit = pf.fit_units({"<b>": [1.0, 3, 5, 8], "<i>": list("aabb")}, "<b>", "<i>", family="normal")
    assert "2 <i>" in repr(fit)
    assert "<i>" not in fit._repr_html_()


@pytest.mark.parametrize(
    ("rows", "link", "tolerance"),
    [
        (pf.Normal([1.5], 0.7), IDENTITY_LINK, 1e-6),
        (pf.StudentT([1.5], 0.7, 5), IDENTITY_LINK, 0.02),
        (pf.Poisson([4], 1.5), LOG_LINK, 1e-6),
        (pf.Binomial([4], 5), LOGIT_LINK, 1e-6),
    ],
)
def test_member_update_matches_numerical_integration(rows, link, tolerance):
    prior = Members(np.log([[0.7], [0.3]]), np.array([[0.0], [0.8]]), np.array([[0.1], [0.6]]))
    theta = np.linspace(*np.clip(rows.support, -15, 30), 20_001)[1:-1]
    joint = prior.build_batch(link)[0].pdf(theta) * np.exp(rows.log_ratio(theta[:, None]))[:, 0]
    marginal = integrate.trapezoid(joint, theta)
    batch, log_marginal = update_members(prior, rows, link).members.build_batch(link)
    assert log_marginal[0] == pytest.approx(np.log(marginal), abs=tolerance)
    expected_mean = integrate.trapezoid(theta * joint, theta) / marginal
    assert batch.compute_moments()[0][0] == pytest.approx(expected_mean, abs=tolerance)


def test_members_approximate_laplace_prior():
    members = approximate_prior(pf.priors.Laplace(0, 1), IDENTITY_LINK, 0.0, 0.1)
    points = np.array([-6, -2, -0.5, 0.1])
    cdf = members.build_batch(IDENTITY_LINK)[0].cdf(points)
    assert_allclose(cdf, stats.laplace.cdf(points), rtol=0.2)
