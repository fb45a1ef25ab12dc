import numpy as np
import pandas as pd
import pytest

import priorfit as pf
from priorfit.posteriors.dask_totals import estimate_dask_total, select_dask_best

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

X = np.random.default_rng(0).normal(0, 1.6, 300)
LABELS = np.arange(300) % 40


@pytest.fixture(scope="module")
def fit():
    return pf.fit(pf.Normal(X, 1), "normal")


@pytest.mark.parametrize("collection", ["array", "frame"])
def test_dask_results_match_those_in_memory(fit, collection):
    if collection == "array":
        x, labels = da.from_array(X, chunks=110), LABELS
    else:
        frame = dd.from_pandas(pd.DataFrame({"x": X, "label": LABELS}), npartitions=3)
        x, labels = frame["x"], frame["label"]
    data, build_posterior, post = pf.Normal(x, 1), fit.without_rows().posterior, fit.posterior()
    actual = estimate_dask_total(
        data, build_posterior, build_posterior(data).mean() > 0.5, 0.95, abs(x), False
    )
    expected = post.estimate_total(post.mean() > 0.5, multipliers=abs(X))
    assert (actual.mean, actual.lower, actual.naive) == pytest.approx(
        (expected.mean, expected.lower, expected.naive), rel=1e-3
    )
    assert select_dask_best(data, build_posterior, labels, False).probability == pytest.approx(
        post.select_best(LABELS).probability
    )


@pytest.mark.parametrize(
    ("is_selected", "message"), [([0, 1], "a boolean"), ([True], "each of the 300 rows")]
)
def test_dask_total_rejects_invalid_selection(fit, is_selected, message):
    with pytest.raises(pf.InputError, match=message):
        estimate_dask_total(
            pf.Normal(da.from_array(X, chunks=110), 1),
            fit.posterior,
            is_selected,
            0.95,
            None,
            False,
        )
