"""Quadrature over the marginal distribution of y."""

import pytest

from priorfit.priors import Discrete, Gamma, Mixture, Uniform
from priorfit.regret.models import get_model


@pytest.mark.parametrize("model", ["normal", "poisson"])
@pytest.mark.parametrize(
    "prior",
    [Uniform(0, 3e4), Discrete([0, 250, 1e6]), Mixture([Gamma(0.2, 1), Uniform(40, 41)], [9, 1])],
    ids=str,
)
def test_quadrature_satisfies_law_of_total_variance(model, prior):
    marginal = get_model(model).build_marginal(prior)
    assert marginal.mass.sum() == pytest.approx(1, abs=1e-10)
    total_variance = marginal.mass @ (
        marginal.posterior_variance + (marginal.posterior_mean - prior.mean()) ** 2
    )
    assert total_variance == pytest.approx(prior.var(), rel=1e-9)
