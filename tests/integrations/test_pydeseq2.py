"""Conversion of PyDESeq2 and DESeq2 results to data."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import priorfit as pf
from priorfit.integrations import from_pydeseq2


@pytest.fixture
def genes():
    columns = {
        "log2FoldChange": [2.0, -0.3, np.nan, 5.0],
        "lfcSE": [0.5, 0.3, np.nan, 1.0],
        "stat": [4.0, -1.0, np.nan, 5.0],
        "pvalue": [6e-5, 0.32, np.nan, np.nan],
    }
    return pd.DataFrame(columns, index=["up", "flat", "silent", "outlier"])


def test_genes_without_p_value_are_missing(genes):
    with pytest.warns(pf.MissingRowsWarning, match="2 of 4"):
        frame = pf.fit(from_pydeseq2(genes), "normal").posterior().to_frame()
    assert list(frame.dropna().index) == ["up", "flat"]
    assert from_pydeseq2(genes, keep_outliers=True).x[3] == 5
    assert from_pydeseq2(pl.DataFrame(genes.to_dict("list"), nan_to_null=True)).n_fitted == 2


def test_shrunk_or_absent_fold_changes_raise_input_error(genes):
    analysis = SimpleNamespace(lfc_shrink=None, shrunk_LFCs=False)
    with pytest.raises(pf.InputError, match="summary"):
        from_pydeseq2(analysis)
    analysis.results_df = genes
    assert from_pydeseq2(analysis).index.equals(genes.index)
    analysis.shrunk_LFCs = True
    with pytest.raises(pf.InputError, match="already shrunk"):
        from_pydeseq2(analysis)
    with pytest.raises(pf.InputError, match="already shrunk"):
        from_pydeseq2(genes.assign(log2FoldChange=genes.log2FoldChange / 2))
    with pytest.raises(pf.InputError, match="no column 'lfcSE'"):
        from_pydeseq2(genes.drop(columns="lfcSE"))


def apply_test(frame, test):
    """Replace `stat` and `pvalue` by those of another of DESeq2's tests."""
    change, se = frame.log2FoldChange, frame.lfcSE
    if test.startswith("lrt"):
        df = int(test[-1])
        statistic = (change / se) ** 2 + (df - 1)
        return frame.assign(stat=statistic, pvalue=stats.chi2.sf(statistic, df))
    statistic = {
        "wald": change / se,
        "greaterAbs": np.sign(change) * np.maximum(change.abs() - 1, 0) / se,
        "lessAbs": np.maximum(2 - change.abs(), 0) / se,
        "null": (change - 1) / se,
    }[test]
    return frame.assign(stat=statistic, pvalue=2 * stats.norm.sf(statistic.abs()))


@pytest.mark.parametrize("test", ["wald", "lrt1", "lrt3", "greaterAbs", "lessAbs", "null"])
@pytest.mark.parametrize("decimals", [2, 15])
@pytest.mark.parametrize("row_count", [20, 3000])
def test_unshrunk_table_is_accepted_after_any_test(shared_data, test, decimals, row_count):
    frame = pd.read_csv(shared_data("airway_deseq2.csv"), nrows=row_count)
    rounded = apply_test(frame, test).round(dict.fromkeys(frame.columns[1:5], decimals))
    assert len(from_pydeseq2(rounded)) == row_count


@pytest.mark.parametrize(
    ("test", "dropped"),
    [
        ("wald", ["baseMean"]),
        ("wald", ["baseMean", "stat"]),
        ("lrt1", ["baseMean"]),
        ("wald", ["stat"]),
    ],
)
def test_shrunk_table_is_rejected(shared_data, test, dropped):
    frame = apply_test(pd.read_csv(shared_data("airway_deseq2.csv"), nrows=3000), test)
    weight = 0.1 / (0.1 + frame.lfcSE**2)
    frame = frame.assign(
        log2FoldChange=weight * frame.log2FoldChange, lfcSE=np.sqrt(weight) * frame.lfcSE
    )
    with pytest.raises(pf.InputError, match="already shrunk"):
        from_pydeseq2(frame.drop(columns=dropped))


def test_ridge_estimates_with_consistent_statistics_are_rejected():
    rng = np.random.default_rng(0)
    base_mean = 10 ** rng.uniform(-1, 4, 1000)
    se = np.sqrt(0.01 + 1 / base_mean)
    weight = 0.1 / (0.1 + se**2)
    columns = {"log2FoldChange": weight * rng.normal(0, se), "lfcSE": weight * se}
    frame = apply_test(pd.DataFrame({"baseMean": base_mean, **columns}), "wald")
    with pytest.raises(pf.InputError, match="lowest baseMean"):
        from_pydeseq2(frame)


def test_airway_table_reproduces_deseq2_p_values(shared_data):
    results = pd.read_csv(shared_data("airway_deseq2.csv"), index_col="gene")
    data = from_pydeseq2(results)
    assert data.index.equals(results.index)
    p_values = 2 * stats.norm.sf(np.abs(data.x / data.se))
    np.testing.assert_allclose(p_values, results.pvalue, rtol=1e-6, atol=1e-300)
