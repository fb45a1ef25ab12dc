import numpy as np
import pandas as pd

import priorfit as pf
from priorfit.posteriors.sources import PosteriorSource


def test_summary_explains_shipping_below_probability_of_one_half():
    prior = pf.priors.Discrete([0, 3], [0.9, 0.1])
    assert "possible gain outweighs" in str(pf.posterior(pf.Normal([1.0], 1), prior))
    assert "ship*" not in str(pf.posterior(pf.Normal([6.0], 1), prior))


def test_summary_evaluates_only_displayed_rows(monkeypatch):
    row_counts, compute_moments = [], PosteriorSource.compute_moments

    def record_row_count(source):
        row_counts.append(len(source))
        return compute_moments(source)

    monkeypatch.setattr(PosteriorSource, "compute_moments", record_row_count)
    text = str(pf.posterior(pf.Poisson(np.arange(50_000) % 7), pf.priors.Gamma(2, 1)))
    assert "the first 10 rows; to_frame() gives all 50,000" in text
    assert max(row_counts) == 10


def test_notebook_summary_escapes_labels():
    data = pf.Normal(pd.Series([1.0], ["<script>"]), 1)
    html = pf.posterior(data, pf.priors.Normal(0, 1))._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_grouped_summary_lists_rows_in_input_order():
    data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
    post = pf.fit_groups(data, ["a", "b", "a", "b"], "normal").posterior()
    assert [line.split()[2] for line in str(post).splitlines()[-4:]] == [
        "-0.2",
        "19.8",
        "6.2",
        "26.2",
    ]
