"""The search for the worst prior."""

import numpy as np
import pytest

import priorfit as pf
from priorfit import regret
from priorfit.regret.classes import CLASS_NAMES, class_named

FAST_OPTIONS = {"rounds": 4, "repeats": 20, "rng": 0, "workers": 1}


@pytest.mark.parametrize("name", CLASS_NAMES)
@pytest.mark.parametrize(("model", "rule"), [("poisson", "robbins"), ("normal", pf.rules.hard(2))])
def test_worst_prior_is_in_requested_class(name, model, rule):
    result = regret.worst(rule, model, 200, name, 1.5, power=1.5, **FAST_OPTIONS)
    assert result.prior in class_named(name, 1.5, model, 1.5)


def test_worst_prior_for_zero_rule_attains_moment_limit():
    result = regret.worst(lambda data: 0 * data.x, "normal", 10, "moment", 3.0, **FAST_OPTIONS)
    second_moment = result.prior.var() + result.prior.mean() ** 2
    # Scores are simulated, so priors within a few percent of the worst are indistinguishable.
    assert 0.95 * 3.0**2 < second_moment - regret.mmse(result.prior, "normal") <= 3.0**2 + 1e-9


def test_search_improves_on_initial_candidates_and_exponential_prior():
    initial_regret, final_regret = (
        regret.robbins_exact(
            regret.worst("robbins", "poisson", 1000, "subexponential", rounds=rounds, rng=0).prior,
            1000,
        )
        for rounds in (0, 15)
    )
    assert (
        final_regret
        > initial_regret
        > regret.robbins_exact(pf.priors.Exponential(np.log(2), 1), 1000)
    )


def test_reported_regret_has_no_selection_bias():
    # Under every prior in this class the grand mean has regret 1, with a long right tail.
    def estimate_grand_mean(data):
        return np.full(len(data), data.x.mean())

    values = [
        regret.worst(
            estimate_grand_mean, "normal", 3, "compact", 1e-6, rounds=0, repeats=50, rng=seed
        ).regret.value
        for seed in range(8)
    ]
    assert abs(np.mean(values) - 1) < 3 * np.sqrt(2 / 400)
