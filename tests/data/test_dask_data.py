"""Dask collections give the same results as in-memory arrays."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import priorfit as pf

RNG = np.random.default_rng(0)
ROW_COUNT = 1500
SE = RNG.uniform(0.5, 2, ROW_COUNT)
X = np.where(RNG.random(ROW_COUNT) < 0.7, 0, RNG.normal(0, 3, ROW_COUNT)) + SE * RNG.normal(
    size=ROW_COUNT
)
SIZES = RNG.integers(1, 30, ROW_COUNT)
COUNTS = RNG.binomial(SIZES, RNG.beta(2, 5, ROW_COUNT))
UNEVEN_CHUNKS = ((1, 0, 700, 799),)


@pytest.fixture(autouse=True)
def _synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def convert_to_dask(values, chunks=UNEVEN_CHUNKS):
    return da.from_array(values, chunks) if np.ndim(values) else values


@pytest.mark.parametrize(
    ("build_data", "columns", "family", "null"),
    [
        (pf.Normal, (X, SE), "auto", None),
        (pf.Normal, (X + 3 * np.log(SE), SE), "auto", None),
        (pf.Normal, (X, 1.0, SIZES % 3), "point_normal", None),
        (pf.Normal.from_variance, (X, SE**2), "normal", (-0.1, 0.1)),
        (pf.StudentT, (X, SE, np.where(np.arange(ROW_COUNT) < 701, 4, 9)), "npmle", None),
        (pf.Poisson, (COUNTS, SIZES), "gamma", 0.3),
        (pf.TruncatedPoisson, (COUNTS + 1,), "npmle", None),
        (pf.Binomial, (COUNTS, SIZES), "beta", 0.3),
        (pf.Variance, (X**2, 5), "inverse_gamma", None),
    ],
)
def test_dask_fit_agrees_with_in_memory_fit(build_data, columns, family, null):
    in_memory, partitioned = (
        pf.fit(build_data(*columns), family),
        pf.fit(build_data(*map(convert_to_dask, columns)), family),
    )
    assert (partitioned.census, partitioned.settings) == (in_memory.census, in_memory.settings)
    assert partitioned.log_likelihood == pytest.approx(in_memory.log_likelihood, abs=1e-3)
    expected = in_memory.posterior().columns(null=null)
    [actual] = dask.compute(partitioned.posterior().columns(null=null))
    assert list(actual) == list(expected)
    for name, values in expected.items():
        rtol, atol = (1e-3, 0) if name in ("lfsr", "svalue") else (0, 1e-5)
        np.testing.assert_allclose(actual[name], values, rtol, atol, err_msg=name)


def test_lazy_summaries_agree_with_in_memory_summaries():
    prior = pf.priors.Mixture([pf.priors.Discrete([0]), pf.priors.Normal(0, 3)], [0.7, 0.3])
    in_memory = pf.posterior(pf.Normal(X, SE), prior)
    partitioned = pf.posterior(pf.Normal(convert_to_dask(X), convert_to_dask(SE, 400)), prior)
    arguments = {"quantile": [0.1], "cdf": [1], "sf": [1], "exceeds": [0], "expected_loss": [0.5]}
    for name in ["mean", "sd", "median", "lfsr", "lfdr", "svalue", "qvalue", *arguments]:
        actual, expected = (
            getattr(posterior, name)(*arguments.get(name, []))
            for posterior in (partitioned, in_memory)
        )
        assert actual.chunks == ((1, 700, 799),)
        np.testing.assert_allclose(actual.compute(), expected, rtol=1e-3, err_msg=name)
    np.testing.assert_allclose(
        dask.compute(*partitioned.interval(0.9)), in_memory.interval(0.9), atol=1e-6
    )
    draws = partitioned.sample(200, rng=0)
    np.testing.assert_array_equal(draws.compute(), draws.compute())
    assert np.abs(draws.compute().mean(axis=0) - in_memory.mean()).max() < 0.7
    pd.testing.assert_frame_equal(
        partitioned.to_frame().compute().reset_index(drop=True),
        pd.DataFrame(in_memory.columns()),
        rtol=1e-3,
    )


def test_frame_keeps_index_and_is_read_once_per_pass():
    frame = pd.DataFrame({"x": X, "se": SE}, index=np.arange(ROW_COUNT) * 2 + 5)
    frame.iloc[3, 0] = np.nan
    reads = []

    def record_read(part):
        reads.append(len(part))
        return part

    parts = dd.from_pandas(frame, npartitions=3).map_partitions(record_read, meta=frame[:0])
    data = pf.Normal(parts["x"], parts["se"])
    assert not reads
    with pytest.warns(pf.MissingRowsWarning, match="1 of 1,500 rows"):
        fit = pf.fit(data, "point_normal")
    assert reads == [500] * 3
    expected = fit.posterior(pf.Normal(frame["x"], frame["se"])).to_frame()
    pd.testing.assert_frame_equal(fit.posterior().to_frame().compute(), expected, rtol=1e-3)
    joined = parts.assign(shrunk=fit.posterior().mean()).compute()
    np.testing.assert_allclose(joined["shrunk"], expected["post_mean"])


def test_column_projection_keeps_parquet_partitions(tmp_path):
    frame = pd.DataFrame({"x": X, "se": SE, **{f"other{k}": X + k for k in range(10)}})
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    parts = dd.read_parquet(tmp_path, calculate_divisions=True)
    fit = pf.fit(pf.Normal(parts["x"], parts["se"]), "normal")
    joined = parts.assign(shrunk=fit.posterior().to_frame()["post_mean"]).compute()
    np.testing.assert_allclose(joined["shrunk"], fit.posterior(pf.Normal(X, SE)).mean())
    assert fit.posterior().mean().npartitions == 6


def test_dask_fit_supports_str_save_and_marginal(tmp_path):
    in_memory, partitioned = (pf.fit(pf.Normal(x, SE), "normal") for x in (X, convert_to_dask(X)))
    assert str(partitioned) == str(in_memory)
    partitioned.save(tmp_path / "model.json")
    actual = pf.load(tmp_path / "model.json").marginal(pf.Normal(convert_to_dask(X), SE))
    np.testing.assert_allclose(actual.compute(), in_memory.marginal(), rtol=1e-6)
    assert len(partitioned.coefficients()) == 0


def test_error_gives_row_index_in_complete_input():
    se = SE.copy()
    se[[1234, 1400]] = -1
    frame = dd.from_pandas(pd.DataFrame({"x": X, "se": se}), npartitions=40)
    for data in (
        pf.Normal(convert_to_dask(X, 50), convert_to_dask(se, 50)),
        pf.Normal(frame["x"], frame["se"]),
    ):
        with pytest.raises(pf.InputError, match="se must not be negative, but row 1234 has"):
            pf.fit(data, "normal")
    posterior = pf.posterior(
        pf.Normal(convert_to_dask(X), convert_to_dask(se)), pf.priors.Normal(0, 1)
    )
    with pytest.raises(pf.InputError, match="row 1234"):
        posterior.mean().compute()


FRAME = dd.from_pandas(pd.DataFrame({"x": X, "se": SE}), npartitions=3)
PRIOR = pf.priors.Normal(0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.Normal(convert_to_dask(X), SE[1:]), "1,500 rows but se has 1,499"),
        (lambda: pf.Normal(convert_to_dask(X), -1), "se must not be negative"),
        (lambda: pf.Normal(FRAME, 1), "x must be one column"),
        (lambda: pf.Normal(FRAME["x"], SE), "se is in memory"),
        (lambda: pf.Normal(FRAME["x"], FRAME["se"].repartition(npartitions=2)), "3 partitions"),
        (lambda: pf.fit(pf.Normal(convert_to_dask(X * np.nan), 1)), "no usable row.*1,500 missing"),
        (lambda: pf.fit(pf.Normal(convert_to_dask(X), 1), "bell"), "unknown family"),
        (lambda: pf.fit(pf.Normal(convert_to_dask(X), SE), "kolmogorov"), "does not fit"),
        (lambda: pf.fit(pf.Normal(convert_to_dask(X), 1), covariates=SE), "fit a sample"),
        (lambda: pf.fit(pf.Normal(convert_to_dask(X), 1), "normal").certify(), "in memory"),
        (lambda: pf.posterior(pf.Normal(convert_to_dask(X), 1), PRIOR).cdf(X), "one number"),
        (lambda: pf.posterior(pf.Normal(convert_to_dask(X), 1), PRIOR).interval(95), "level"),
    ],
)
def test_invalid_dask_input_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()


def test_in_memory_data_can_be_pickled():
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pf.Normal(X, SE))).x, X)
