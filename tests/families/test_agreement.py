"""Real data, against ashr 2.2-63, deconvolveR 1.2-1 and the figures that ebnm publishes."""

import numpy as np
import polars as pl
import pytest

import priorfit as pf
from priorfit.families import LogSpline, ScaleMixture, Unimodal

# ash(log2FoldChange, lfcSE, mixcompdist = "normal"), then "uniform", then "halfuniform": the
# grid, and for each the log-likelihood, the null weight, and the first three means and lfsrs.
ASHR_GRID = 0.005054302381 * 2 ** (np.arange(23) / 2)
ASHR_RESULTS = [
    (
        ScaleMixture(grid=ASHR_GRID),
        (-8469.1292, 0.141556),
        [-0.341374, 0.142381, 0.015710],
        [0.00100722, 0.160869, 0.581370],
    ),
    (
        Unimodal(grid=ASHR_GRID, shape="symmetric"),
        (-8464.8317, 0.191954),
        [-0.337342, 0.144684, 0.015795],
        [0.00125898, 0.188627, 0.631845],
    ),
    (
        Unimodal(grid=ASHR_GRID),
        (-8453.4455, 0.190494),
        [-0.343576, 0.146298, 0.016134],
        [0.00126425, 0.186349, 0.631848],
    ),
]


@pytest.mark.parametrize(
    ("family", "expected_summary", "expected_means", "expected_lfsr"), ASHR_RESULTS
)
def test_airway_fit_matches_ashr(
    shared_data, family, expected_summary, expected_means, expected_lfsr
):
    table = pl.read_csv(shared_data("airway_deseq2.csv"), null_values="NA")
    data = pf.Normal(table["log2FoldChange"], table["lfcSE"])
    fit = pf.fit(data, family)
    assert fit.log_likelihood == pytest.approx(expected_summary[0], abs=0.005)
    assert fit.prior.weights[0] == pytest.approx(expected_summary[1], abs=1e-4)
    posterior = fit.posterior(data.take(slice(3)))
    assert posterior.mean() == pytest.approx(expected_means, abs=2e-5)
    assert posterior.lfsr() == pytest.approx(expected_lfsr, rel=1e-3)


def test_surgery_fit_matches_deconvolver(shared_data):
    # deconv(tau = seq(0.01, 0.99, 0.01), X = cbind(n, s), family = "Binomial")$stats[, "g"]
    expected = [0.1232578, 0.0962555, 0.01518162, 0.008658803, 0.005747673]
    table = pl.read_csv(shared_data("surgery.csv"))
    fit = pf.fit(pf.Binomial(table["s"], table["n"]), LogSpline(grid=np.arange(1, 100) / 100))
    assert fit.prior.weights[[0, 1, 9, 49, 98]] == pytest.approx(expected, rel=1e-4)
    assert fit.posterior(pf.Binomial([3], 6)).mean() == pytest.approx([0.4535], abs=5e-5)


def test_shakespeare_fit_matches_deconvolver(shared_data):
    # deconv(tau = exp(seq(-4, 4.5, 0.025)), y = n_words, n = 100, c0 = 2)$stats[, "g"]
    expected = [0.001778022, 0.002025336, 0.002893372, 0.005106267, 0.0008907093]
    table = pl.read_csv(shared_data("shakespeare.csv"))
    data = pf.TruncatedPoisson(table["times_used"], weights=table["n_words"])
    fit = pf.fit(data, LogSpline(grid=np.exp(np.linspace(-4, 4.5, 341)), penalty=2))
    assert fit.prior.weights[[0, 49, 99, 199, 340]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "published_log_likelihood"),
    [("normal", 989.64), (Unimodal(mode="estimate"), 992.66), ("npmle", 994.27)],
)
def test_woba_fit_reaches_published_log_likelihood(shared_data, family, published_log_likelihood):
    table = pl.read_csv(shared_data("woba_2022.csv"))
    assert (
        round(pf.fit(pf.Normal(table["x"], table["s"]), family).log_likelihood, 2)
        >= published_log_likelihood
    )
