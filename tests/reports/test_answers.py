"""The decisions, the row limit and the methods text of a report."""

import numpy as np
import pytest
from reports.pages import find_texts, read_headlines, read_methods, read_table
from reports.simulations import simulate_scenario
from scipy import stats

import priorfit as pf
from priorfit.reports import Subject, methods, page
from priorfit.reports.formatting import format_numbers

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")


def render_fit(fit, prior=None, **options):
    posterior = fit.posterior() if prior is None else pf.posterior(fit.data, prior)
    return page([Subject(fit, posterior)], title="t", **options)


def parse_percentages(cells):
    return np.array([float(cell.strip("<>%")) / 100 for cell in cells])


def get_row_indices(table):
    return np.array([int(label.split()[1]) - 1 for label in table["Row"]])


def test_shipping_matches_closed_form():
    x = np.array([-1.0, 3.0, 0.5, 1.5])
    text = render_fit(pf.fit(pf.Normal(x, 1), "normal"), pf.priors.Normal(0, 1), threshold=0.5)
    table = read_table(text)
    assert read_headlines(text).startswith("Ship 2 of 4 rows")
    assert table["Decision"] == ["Ship", "Ship", "Hold", "Hold"]
    expected = stats.norm(x[get_row_indices(table)] / 2, 0.5**0.5).sf(0.5)
    np.testing.assert_allclose(parse_percentages(table["Chance above 0.5"]), expected, atol=1e-3)
    assert "under 50%" not in text


def test_shipping_with_low_probability_is_explained():
    # P(theta = 3) is 0.002, 0.33 and 0.996, and every posterior mean is positive.
    fit, prior = pf.fit(pf.Normal([0.2, 2, 4.1], 1), "normal"), pf.priors.Discrete([0, 3], [9, 1])
    assert "2 rows ship with a" in render_fit(fit, prior, threshold=0)


def test_large_lfsr_with_certain_plug_in_probability_is_explained():
    schools = pf.Normal([28, 8, -3, 7, -1, 1, 18, 12], se=[15, 10, 16, 11, 9, 11, 10, 18])
    fit, explanation = pf.fit(schools, "normal"), "takes the fitted prior as correct"
    assert explanation in render_fit(fit, threshold=0)
    assert explanation not in render_fit(fit, threshold=-50)
    assert explanation not in render_fit(fit, fit.prior, threshold=0)


@pytest.mark.parametrize("rate", [{"fsr": 0.1}, {"fdr": 0.1}])
def test_discoveries_come_first_with_their_directions(rate):
    fit = pf.fit(simulate_scenario("sparse", 300), "point_normal")
    signs = np.sign(fit.data.x) * fit.posterior().discoveries(**rate)
    text = render_fit(fit, **rate)
    table = read_table(text)
    assert f"{(signs > 0).sum()} above 0 and {(signs < 0).sum()} below 0" in read_headlines(text)
    expected = [
        {1: "Above 0", -1: "Below 0", 0: ""}[sign] for sign in signs[get_row_indices(table)]
    ]
    assert table["Discovery"] == expected
    assert expected.index("") == np.count_nonzero(signs) > 0


def test_null_rows_have_no_discovery_and_low_confidence():
    fit = pf.fit(pf.Normal(np.random.default_rng(0).normal(size=300), 1), "point_normal")
    text = render_fit(fit, fsr=0.05)
    assert read_headlines(text).startswith("None of 300 rows")
    assert np.median(parse_percentages(read_table(text)["Confidence in direction"])) < 0.2


def test_ranks_and_top_rows_are_named():
    fit = pf.fit(pf.Normal([0.0, 9.0, 0.5], 1), "normal")
    text = render_fit(fit, pf.priors.Normal(0, 5), ranks=True, top=2)
    assert read_headlines(text) == (
        "The 2 highest estimates are those of Row 2, Row 3. Row 2 ranks highest of 3 rows. "
        "The 95% interval for its true rank is 1 to 1."
    )
    assert read_table(text)["Rank, 95% interval"] == ["1 to 1", "2 to 3", "2 to 3"]


@pytest.mark.parametrize(
    ("options", "expected_rows", "description"),
    [
        ({}, [30, 29, 2, 1], "half from each end"),
        ({"threshold": 0}, [30, 29, 28, 27], "highest estimates"),
        ({"fsr": 0.05}, [1, 2, 3, 4], "strongest evidence"),
    ],
)
def test_row_limit_lists_relevant_rows_and_says_which(
    monkeypatch, options, expected_rows, description
):
    monkeypatch.setattr("priorfit.reports.row_results.MAX_TABLE_ROWS", 4)
    fit = pf.fit(pf.Normal(np.linspace(-5, 2, 30), 1), "normal")
    text = render_fit(fit, pf.priors.Normal(0, 3), **options)
    assert list(get_row_indices(read_table(text)) + 1) == expected_rows
    assert description in find_texts(text, "lists 4 of 30: (.*?)</p>")[0]


def test_range_of_true_values_includes_variation_with_covariates():
    dose = np.linspace(0, 100, 500)
    x = dose + np.random.default_rng(0).normal(size=500)
    text = render_fit(pf.fit(pf.Normal(x, 1), "normal", covariates={"dose": dose}))
    [bounds] = find_texts(read_headlines(text), r"lie from (\S+ to \S+)\.")
    np.testing.assert_allclose(np.array(bounds.split(" to "), float), [5, 95], atol=0.5)
    assert 'its location varied with "dose"' in read_methods(text)


def test_methods_cite_exactly_the_listed_references():
    family = pf.families.ScaleMixture(null_weight=1)
    text = render_fit(pf.fit(simulate_scenario("sparse", 100), family), fdr=0.1, ranks=True)
    paragraph = read_methods(text)
    cited = set(find_texts(paragraph, r"\((\w+)[^()]*, \d{4}\)"))
    listed = find_texts(text, r"<li>(\w+), \w\..*?</li>")
    assert sorted(cited) == listed == ["Laird", "Robbins", "Stephens", "Storey"]
    assert "null_weight=1" in paragraph
    assert "penalty" not in paragraph
    assert "penalty" in read_methods(render_fit(pf.fit(pf.Normal([0, 4], 1), "scale_mixture")))


def test_methods_mention_corrected_errors_only_if_corrected():
    control, treated = np.random.default_rng(0).binomial(20_000, 0.05, (2, 200))
    ratio = treated / control
    se = ratio * np.sqrt(1 / control + 1 / treated)
    fits = [pf.fit(pf.Normal(ratio - 1, se, sample_size=n), "normal") for n in (20_000, None)]
    is_mentioned = ["function of the estimate" in read_methods(render_fit(fit)) for fit in fits]
    assert is_mentioned == [True, False]


def test_methods_describe_every_built_in_likelihood_and_family():
    def list_built_in_names(registry):
        return {name for name, cls in registry.items() if cls.__module__.startswith("priorfit.")}

    assert list_built_in_names(pf.data.Data.registry) <= set(methods._LIKELIHOOD_DESCRIPTIONS)
    assert list_built_in_names(pf.families.Family.registry) <= set(methods._FAMILY_DESCRIPTIONS)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e20])
def test_formatted_column_resolves_spreads_at_any_scale(scale):
    values = scale * np.array([1234.5678, -0.5, 0])
    cells = format_numbers(values, np.full(3, scale))
    actual = [float(cell.replace(",", "")) for cell in cells]
    np.testing.assert_allclose(actual, values, atol=0.05 * scale, rtol=0)


def test_selected_noise_has_no_misfit_and_methods_state_the_selection():
    z = np.random.default_rng(0).normal(size=80_000)
    text = render_fit(pf.fit(pf.SelectedNormal(z[np.abs(z) > 3], 1, threshold=3), "normal"))
    assert "No sign of misfit" in text
    assert "Rows with |z| below 3 were taken to be absent" in read_methods(text)
