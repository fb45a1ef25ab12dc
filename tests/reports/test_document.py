import hashlib
import re
import subprocess
import sys
from base64 import b64encode
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from markupsafe import Markup
from reports.pages import find_texts, read_headlines, read_methods, read_table
from reports.simulations import simulate_scenario

import priorfit as pf
from priorfit.fitting import GroupedFit
from priorfit.reports import Subject, page

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")


def test_report_matches_conjugate_posterior():
    # The fitted prior is N(3, 16), so the second row's posterior is N(6.2, 2.4**2).
    fit = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
    # The fit's own intervals would also allow for the error of a prior fitted to two rows.
    subject = Subject(fit, pf.posterior(fit.data, fit.prior), labels=["low", "high"])
    text = page([subject], title="t", level=0.9)
    assert {name: cells[0] for name, cells in read_table(text).items()} == {
        "Row": "high",
        "Discovery": "Above 0",
        "Estimate": "6.20",
        "90% interval": "2.25 to 10.15",
        "Confidence in direction": "99.5%",
        "Raw estimate": "8.00",
        "Standard error": "3",
    }
    assert "from -3.58 to 9.58" in read_headlines(text)
    assert "1 of 2 rows is a discovery: 1 above 0 and 0 below 0" in read_headlines(text)
    assert "with the prior taken as known" in read_methods(text)


def test_sections_start_with_results_and_end_with_diagnostics():
    fit = pf.fit(simulate_scenario("normal", 5), "normal")
    titles = find_texts(page([Subject(fit, fit.posterior())], title="t"), "<h2>(.*?)</h2>")
    assert titles == ["Results", "Rows", "Methods", "Diagnostics"]


def test_page_lists_all_groups_and_details_largest(monkeypatch):
    monkeypatch.setattr("priorfit.reports.assembly._MAX_DETAILED_GROUPS", 1)
    fits = {f"g{n}": pf.fit(simulate_scenario("rare", n), "gamma") for n in (20, 60, 40)}
    groups = [
        Subject(replace(fit, data=None), fit.posterior(), name, share=0.25)
        for name, fit in fits.items()
    ]
    text = page(groups, title="t", null=1.0, threshold=0.5)
    group_table = read_table(text, 0)
    assert group_table["Group"] == list(fits)
    assert group_table["Ship"] == [str(fit.posterior().decide(0.5).sum()) for fit in fits.values()]
    assert find_texts(text, "<h3>(.*?)</h3>") == ["Group g60"]
    assert "a sample of 60 rows, 25% of all" in text


@pytest.mark.parametrize(
    ("x", "se", "image_count"), [([np.nan], 1, 1), ([1, 2], 0, 2), ([1], np.inf, 1), ([0], 1, 5)]
)
def test_page_omits_plots_without_suitable_rows(x, se, image_count):
    fit = pf.fit(simulate_scenario("normal", 50), "normal")
    text = page([Subject(fit, fit.posterior(pf.Normal(x, se)))], title="t")
    assert text.count("<img") == image_count


def test_invalid_argument_leaves_existing_file_unchanged(tmp_path):
    fit, path = pf.fit(simulate_scenario("normal", 5), "normal"), tmp_path / "report.html"
    path.write_text("old")
    for options, parameter_name in [
        ({"labels": ["a"]}, "labels"),
        ({"level": 95}, "level"),
        ({"fsr": 5}, "fsr"),
        ({"fsr": 0.1, "fdr": 0.1}, "not both"),
        ({"threshold": np.nan}, "threshold"),
        ({"top": 0}, "top"),
        ({"ranks": "yes"}, "ranks"),
    ]:
        with pytest.raises(pf.InputError, match=parameter_name):
            pf.report(fit, path, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("string_type", [str, Markup])
def test_page_shows_markup_and_template_syntax_as_text(string_type):
    user_text = '<i a="b">&amp; {{ 6 * 7 }} {% raw %} {# c #}'
    value = string_type(user_text + "\n\0\udcff")
    fit = replace(pf.fit(simulate_scenario("normal", 5), "normal"), notes=(value,))
    subject = Subject(fit, fit.posterior().take([0]), value, [value])
    text = page([subject, subject], title=value, notes=[value])
    assert "<i " not in text
    expected = user_text + " \ufffd\ufffd"
    table = read_table(text)
    assert table["Row"] == table["Group"] == find_texts(text, "<li>(&.*?)</li>") == [expected] * 2
    assert find_texts(text, "<(?:title|h1)>(.*?)</") == [expected] * 2
    assert expected in find_texts(text, '<p class="note">(.*?)</p>')


def test_policy_allows_only_the_embedded_script_and_stylesheet():
    fit = pf.fit(simulate_scenario("normal", 5), "normal")
    text = page([Subject(fit, fit.posterior(pf.Normal([np.nan], 1)))], title="t")
    [policy] = find_texts(text, 'Content-Security-Policy" content="(.*?)"')
    hashes = {}
    for tag in ("style", "script"):
        [content] = re.findall(f"<{tag}>(.*?)</{tag}>", text, re.S)
        hashes[tag] = b64encode(hashlib.sha256(content.encode()).digest()).decode()
    assert policy == (
        f"default-src 'none'; img-src data:; style-src 'sha256-{hashes['style']}'; "
        f"script-src 'sha256-{hashes['script']}'; base-uri 'none'; form-action 'none'"
    )


def test_notebook_tables_escape_text():
    fit = replace(pf.fit(simulate_scenario("normal", 5), "normal"), notes=("<i>\n<i>",))
    grouped = GroupedFit("<i>", {"<i>": fit})
    for fragment in (fit._repr_html_(), grouped._repr_html_()):
        assert "<i>" not in fragment
        assert fragment.count("&lt;i&gt;") == 2
    assert f"{fit.log_likelihood:.3f}" in fit._repr_html_()


def test_plotting_and_template_libraries_are_imported_lazily():
    code = (
        "import sys, priorfit as pf; pf.reports; pf.fit(pf.Normal([1, 2], 1))._repr_html_();"
        "print([name for name in ('matplotlib', 'jinja2', 'markupsafe', 'scipy.stats',"
        "'scipy.optimize') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_rows_that_are_not_ranked_are_listed_last_with_a_note():
    data = pf.Normal([9.0, 9, 1, 2, None], [0, np.inf, 1, 1, 1])
    fit = pf.fit(data.take([0, 1, 2, 3]), "normal")
    table = read_table(page([Subject(fit, fit.posterior(data))], title="t", threshold=0))
    assert table["Row"][2:] == ["Row 1", "Row 2", "Row 5"]
    assert table["Note"] == ["", "", "Exact", "No data", "Missing value"]
    assert table["Decision"] == ["Ship", "Ship", "", "Ship", ""]


def test_pandas_index_is_shown_only_if_passed_as_labels(tmp_path):
    x, path = pd.Series([1.0, 5.0], index=["ann@example.org", "bo@example.org"]), tmp_path / "a"
    fit = pf.fit(pf.Normal(x, 1), "normal")
    pf.report(fit, path)
    assert "example.org" not in path.read_text("utf-8")
    pf.report(fit, path, labels=x.index)
    assert read_table(path.read_text("utf-8"))["Row"] == list(x.index[::-1])


def test_page_accepts_groups_with_different_likelihoods():
    fits = [pf.fit(pf.Normal([0, 5], 1), "normal"), pf.fit(pf.Poisson([0, 9]), "gamma")]
    text = page([Subject(fit, fit.posterior(), fit.likelihood) for fit in fits], title="t")
    assert read_table(text)["Se or exposure"] == ["1"] * 4
    assert "or its count was modelled as Poisson" in read_methods(text)
