"""The evaluator's handling of blocks, special rows and lookup tables, for every kind of source."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf
from priorfit.posteriors.evaluator import (
    build_moment_query,
    build_tail_query,
    evaluate_maximum,
    evaluate_posterior,
)
from priorfit.posteriors.sources import FixedPriorSource, PosteriorSource

pytestmark = pytest.mark.filterwarnings("ignore::priorfit.errors.MissingRowsWarning")

ROW_COUNT = 60


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, se = rng.normal(np.arange(ROW_COUNT) / 6, 2), rng.uniform(0.5, 2, ROW_COUNT)
    x[3], se[[10, 31]] = np.nan, (0, np.inf)
    return pf.Normal(x, se)


@pytest.fixture(scope="module", params=["fixed", "uncertain", "covariate"])
def posterior(request, data):
    if request.param == "fixed":
        return pf.posterior(data, pf.priors.Normal(5, 3))
    covariates = {"z": np.arange(ROW_COUNT) / 6} if request.param == "covariate" else None
    return pf.fit(data, "normal", covariates=covariates).posterior()


def test_summaries_do_not_depend_on_block_size(posterior, monkeypatch):
    def compute_summaries():
        thresholds = np.linspace(0, 10, ROW_COUNT)
        log_densities = posterior.source.compute_log_marginal()
        return [*posterior.columns().values(), posterior.cdf(thresholds), log_densities]

    expected = compute_summaries()
    monkeypatch.setattr(type(posterior.source), "block_row_count", 7)
    assert_allclose(compute_summaries(), expected, rtol=1e-9)


def test_every_source_is_wrapped_by_the_posterior_class(posterior):
    for result in (posterior, posterior.take([0, 1]), posterior.before()):
        assert type(result) is pf.Posterior
        assert type(result.source) is type(posterior.source)


def test_tables_cover_only_informative_rows_and_apply_in_order(data):
    def build_table(value, threshold):
        def fill_rows(source: PosteriorSource, out):
            out[:] = value
            return np.flatnonzero(source.data.x > threshold)

        return fill_rows

    source, query = FixedPriorSource(data, pf.priors.Normal(5, 3)), build_moment_query()
    expected = evaluate_posterior(source, query)
    is_informative = (data.se > 0) & (data.se < np.inf)
    expected[:, is_informative & (data.x <= 6)] = -2
    expected[:, is_informative & (data.x <= 3)] = -1
    tables = [build_table(-1, 3), build_table(-2, 6)]
    assert_allclose(evaluate_posterior(source, query, tables=tables), expected, rtol=1e-12)


def test_maximum_is_taken_for_each_output(data):
    sources = [FixedPriorSource(data, pf.priors.Normal(mean, 2)) for mean in (0, 8)]
    query = build_tail_query(np.array(4.0), np.array(4.0))
    expected = np.maximum(*(evaluate_posterior(source, query) for source in sources))
    assert_array_equal(evaluate_maximum(sources, query), expected)


def test_input_data_are_the_rows_as_passed():
    variances = pf.Variance([0.0, 0.5, 1.0, 2.0, 3.0, 9.0], df=4)
    posterior = replace(pf.fit(variances, "npmle"), prior=pf.priors.Gamma(1, 1)).posterior()
    assert posterior.input_data is variances
    assert posterior.take([0]).input_data.s2 == 0 < posterior.take([0]).data.s2
    estimates = pf.Normal([1.0, 2.0], se=1, sample_size=[10, 20])
    assert pf.Posterior(estimates, pf.priors.Normal(0, 1)).input_data is estimates
