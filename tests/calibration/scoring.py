"""The calibration criteria, applied to replicates of a simulated table.

Averaged over replicates, and within two Monte Carlo standard errors: 90% intervals cover at least
87%; the false sign rate at `fsr=0.05` is at most 0.06; and the squared error exceeds that of
linear shrinkage by at most 5% of the raw estimates' error.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import priorfit as pf

# Limits of the three criteria in the module docstring.
MIN_COVERAGE = 0.87
MAX_FALSE_SIGN_RATE = 0.06
MAX_EXCESS_ERROR = 0.05


@dataclass(frozen=True)
class Replicate:
    """`max_error_ratio` bounds the squared error relative to that of the raw estimates."""

    data: Any
    theta: Any
    null: float = 0.0
    max_error_ratio: float = 1.0
    family: Any = "auto"
    covariates: Any = None


class UnitReplicate(NamedTuple):
    """A fit of raw observations, each cell's true value and row count, and each unit's effect."""

    fit: Any
    theta: Any
    effects: Any
    sizes: Any


class Score(NamedTuple):
    coverage: float
    false_sign_rate: float
    error_ratio: float
    linear_error_ratio: float
    max_error_ratio: float
    correct_discovery_count: float
    #: For a unit model, the false sign rate of the effects, as opposed to that of the values.
    effect_false_sign_rate: float = 0.0


def score_replicate(replicate):
    if isinstance(replicate, UnitReplicate):
        return score_unit_replicate(replicate)
    data = replicate.data
    posterior = pf.fit(data, replicate.family, covariates=replicate.covariates).posterior()
    variance = max(np.var(data.x, ddof=1) - np.mean(data.se**2), 1e-300)
    linear = data.x.mean() + (data.x - data.x.mean()) * variance / (variance + data.se**2)
    return score_posterior(
        posterior, replicate.theta, replicate.null, data.x, linear, replicate.max_error_ratio
    )


def score_unit_replicate(replicate):
    """Score against the median unit. Linear shrinkage is given the true variances."""
    fit, theta, effects, sizes = replicate
    posterior = fit.posterior()
    raw = posterior.input_data.estimate()
    weights = theta.var() / (theta.var() + np.mean((raw - theta) ** 2 * sizes) / sizes)
    linear = weights * raw + (1 - weights) * np.average(raw, weights=sizes)
    score = score_posterior(posterior, theta, np.median(theta), raw, linear, 1.0)
    rate, _ = score_discoveries(fit.posterior("effect"), effects - np.median(effects), fit.null)
    return score._replace(effect_false_sign_rate=rate)


def score_discoveries(posterior, true_differences, null):
    """Return the false sign proportion and the number of correct discoveries."""
    is_discovery = posterior.discoveries(fsr=0.05, null=null)
    correct_count = np.sum(is_discovery & ((posterior.mean() - null) * true_differences > 0))
    return (is_discovery.sum() - correct_count) / max(is_discovery.sum(), 1), correct_count


def score_posterior(posterior, theta, null, raw, linear, max_error_ratio):
    lower, upper = posterior.interval(0.9)
    false_sign_rate, correct_count = score_discoveries(posterior, theta - null, null)
    raw_error, error, linear_error = (
        np.mean((values - theta) ** 2) for values in (raw, posterior.mean(), linear)
    )
    return Score(
        np.mean((lower <= theta) & (theta <= upper)),
        false_sign_rate,
        error / raw_error,
        linear_error / raw_error,
        min(linear_error / raw_error + MAX_EXCESS_ERROR, max_error_ratio),
        correct_count,
    )


def score_scenario(simulate, seeds):
    """Return the mean score, and the names of the criteria that it violates."""
    scores = np.array([score_replicate(simulate(np.random.default_rng(seed))) for seed in seeds])
    columns = Score(*scores.T)
    excesses = {
        "coverage": MIN_COVERAGE - columns.coverage,
        "false sign rate": columns.false_sign_rate - MAX_FALSE_SIGN_RATE,
        "false signs of effects": columns.effect_false_sign_rate - MAX_FALSE_SIGN_RATE,
        "squared error": columns.error_ratio - columns.max_error_ratio,
    }
    violations = [
        name
        for name, excess in excesses.items()
        if not excess.mean() <= 2 * excess.std(ddof=1) / np.sqrt(len(excess))
    ]
    return Score(*scores.mean(axis=0)), violations
