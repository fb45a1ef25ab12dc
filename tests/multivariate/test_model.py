import json
import pickle
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from reports.pages import read_headlines, read_table

import priorfit as pf
from priorfit import plots


def test_one_column_gives_the_univariate_answer():
    rng = np.random.default_rng(0)
    x, se = rng.standard_t(3, 60) * 2, rng.uniform(0.5, 2, 60)
    x[0], se[1] = np.nan, 0
    with pytest.warns(pf.MissingRowsWarning):
        expected = pf.fit(pf.Normal(x, se)).posterior().columns()
    with pytest.warns(pf.MissingRowsWarning, match="1 of 60 rows"):
        post = pf.fit(pf.MultivariateNormal(x[:, None], se[:, None])).posterior()
    for name, values in post.columns().items():
        assert_array_equal(values[:, 0], expected[name])
    assert_allclose(post.compute_contrast([-2]).mean(), -2 * expected["post_mean"])


def test_reference_shares_its_error_and_null_differences_give_no_discovery():
    rng = np.random.default_rng(1)
    x = rng.normal(0, 50, (400, 1)) + rng.normal(size=(400, 3))
    post = pf.fit(pf.MultivariateNormal(x, 1, reference="b", columns=[*"abc"])).posterior()
    assert post.column_names == ("a", "c")
    assert not post.discoveries().any()
    assert np.abs(post.mean()).mean() < 0.1
    # a + c - 2b has the variance 6, where independent differences would have 4.
    assert_allclose(post.compute_contrast([1, 1]).data.se, np.sqrt(6))


def test_sharing_and_plots_recover_the_simulated_pattern(joint_fit):
    sharing = joint_fit.estimate_sharing()
    assert sharing[0, 1] > 0.85
    assert sharing[0, 2] < 0.1
    image = plots.sharing(joint_fit, ax=Figure().add_subplot()).images[0]
    assert_array_equal(image.get_array(), sharing)
    null, learned = plots.patterns(joint_fit, ax=Figure().add_subplot()).images[0].get_array()[:2]
    assert not null.any()
    assert_allclose(learned * np.sign(learned[0]), [3, 3 / 0.7, -3 / 1.2], rtol=0.25)


def test_saved_and_pickled_models_give_the_same_results(joint_fit, tmp_path):
    joint_fit.save(tmp_path / "model.json")
    for model in (pf.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(joint_fit))):
        assert (str(model), model.log_likelihood) == (str(joint_fit), joint_fit.log_likelihood)
        assert_allclose(model.posterior(joint_fit.data).lfsr(), joint_fit.posterior().lfsr())


def test_version_4_file_is_read_and_validated(tmp_path):
    path = Path(__file__).with_name("version_4.json")
    post = pf.load(path).posterior(pf.MultivariateNormal([[6.0, np.nan]], 1))
    assert_allclose(post.mean(), [[5.4, 5.4]], atol=0.5)
    document = json.loads(path.read_text())
    document["multivariate"]["columns"] = ["a"]
    (tmp_path / "damaged.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match="columns must have 2 names"):
        pf.load(tmp_path / "damaged.json")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pf.Normal([1.0], 1), "needs pf.MultivariateNormal"),
        (pf.MultivariateNormal([[1, 2]], 1), "3 columns, but the data have 2"),
        (pf.MultivariateNormal([[1, 2, 3]], 1, columns=[*"abz"]), "has the columns"),
        (pf.MultivariateNormal([[1, 2, 3]], 1, correlation=0.5), "correlation differs"),
        (pf.MultivariateNormal([[1, 2, 3]], 1, reference=0), "reference"),
    ],
)
def test_incompatible_new_data_are_rejected(joint_fit, data, message):
    with pytest.raises(pf.InputError, match=message):
        joint_fit.posterior(data)


def test_unsupported_fits_are_rejected(joint_fit):
    for arguments in ({"family": "npmle"}, {"covariates": [1]}, {"start": joint_fit}):
        with pytest.raises(pf.InputError, match=f"{next(iter(arguments))}.*MultivariateNormal"):
            pf.fit(joint_fit.data, **arguments)
    with pytest.raises(pf.InputError, match="column 'b' has no usable cell"):
        pf.fit(pf.MultivariateNormal({"a": [1, 2], "b": [None, None]}, 1))


def test_dask_arrays_match_memory(joint_fit):
    data, expected = joint_fit.data, joint_fit.posterior()
    fit = pf.fit(pf.MultivariateNormal(da.from_array(data.x, (250, 2)), data.se, correlation=0))
    post = fit.posterior()
    assert_allclose(post.mean().compute(), expected.mean(), atol=1e-6)
    assert_allclose(post.svalue().compute(), expected.svalue(), rtol=5e-3, atol=1e-9)
    assert_allclose(
        post.compute_contrast([1, 1, 0]).mean().compute(), expected.mean()[:, :2].sum(1), atol=1e-6
    )
    totals = [each.compute_contrast([1, 1, 0]).estimate_total() for each in (post, expected)]
    assert totals[0].upper == pytest.approx(totals[1].upper, rel=0.02)
    assert post.sample(2).compute().shape == (2, 600, 3)
    assert fit.log_likelihood == pytest.approx(joint_fit.log_likelihood)


def test_dask_frame_keeps_its_names_and_index(joint_fit):
    frame = pd.DataFrame(joint_fit.data.x[:20], range(100, 120), [*"abc"])[[*"cab"]]
    expected = joint_fit.posterior(pf.MultivariateNormal(frame, [1, 2, 3])).to_frame()
    lazy = joint_fit.posterior(pf.MultivariateNormal(dd.from_pandas(frame, 2), [1, 2, 3]))
    pd.testing.assert_frame_equal(lazy.to_frame().compute(), expected, rtol=5e-3)


@pytest.mark.usefixtures("skip_rendering_of_figures")
def test_report_counts_discoveries_and_escapes_labels(joint_fit, tmp_path):
    pf.report(joint_fit, tmp_path / "page.html", labels=["<b>"] * 600)
    page = (tmp_path / "page.html").read_text()
    assert f"{joint_fit.posterior().discoveries().sum()} effects" in read_headlines(page)
    assert read_table(page, 1)["Unit"] == ["<b>"] * 600
