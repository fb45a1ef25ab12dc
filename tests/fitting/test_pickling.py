"""Fits and posteriors survive pickling and copying."""

import copy
import pickle

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit.numerics import links


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


copiers = pytest.mark.parametrize("copy_value", [copy_by_pickling, copy.deepcopy])


@copiers
def test_links_keep_their_identity(copy_value):
    for link in (links.IDENTITY_LINK, links.LOG_LINK, links.LOGIT_LINK):
        assert copy_value(link) is link


@pytest.mark.parametrize(
    ("scenario", "family", "has_covariates"),
    [
        ("unequal", "auto", False),
        ("unequal", "normal", True),
        ("t", "point_normal", False),
        ("exposures", "auto", True),
        ("exposures", "gamma", True),
        ("binomial", "beta", True),
        ("variances", "inverse_gamma", False),
        ("truncated", "npmle", False),
    ],
)
def test_copies_of_a_used_fit_and_posterior_give_equal_results(scenario, family, has_covariates):
    covariates = {"dose": np.arange(40) % 5} if has_covariates else None
    fit = pf.fit(simulate(scenario, 40), family, covariates=covariates)
    posterior = fit.posterior()
    expected = list(posterior.columns(null=0.5).values())
    for copy_value in (copy_by_pickling, copy.deepcopy):
        for copied in (copy_value(fit).posterior(), copy_value(posterior)):
            np.testing.assert_array_equal(list(copied.columns(null=0.5).values()), expected)
