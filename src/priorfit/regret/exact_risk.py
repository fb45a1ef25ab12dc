"""Risks computed without simulation: the Bayes risk, restricted oracles and Robbins' rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.special_functions import compute_poisson_log_peak, compute_poisson_log_ratio
from priorfit.priors import Prior
from priorfit.regret.models import POISSON, MarginalQuadrature, ObservationModel, get_model
from priorfit.rules.thresholds import THRESHOLD_RULES
from priorfit.solvers.scalar import maximise_scalar_function
from priorfit.validation import validate_choice, validate_integer

_LINEAR_KINDS = ("linear", "proportional")
_RULE_KINDS = (*_LINEAR_KINDS, "soft", "hard", "garrote")

# Thresholds that are scanned, in standard errors. At 16 the rule estimates 0 to within rounding.
_NORMAL_THRESHOLD_GRID = np.arange(0, 16.01, 0.125)
# Thresholds that are scanned for counts, with four between consecutive integers.
_POISSON_THRESHOLD_GRID = np.arange(0, 64.01, 0.25)
# Absolute tolerance of the threshold. At a smooth minimum the risk's error is of order its square.
_THRESHOLD_TOLERANCE = 1e-7

# Expected number of rows outside the counts that `robbins_exact` sums: negligible at 12 digits.
_ROBBINS_OMITTED_ROWS = 1e-20
# Counts whose probability, or its complement, is below this are skipped to avoid underflow.
_MIN_PROBABILITY = 1e-290
# Counts per vectorised block. They are sorted by probability, so a block of rare ones is cheap.
_COUNTS_PER_BLOCK = 256
# A binomial sum has this many terms on each side of its mean, with at most this many per standard
# deviation. The terms are smooth, so striding changes the normalised sum by less than rounding.
_BINOMIAL_TERMS_PER_SIDE, _BINOMIAL_TERMS_PER_SD = 80, 7
# With a small mean the sum stops this many standard deviations, plus this many terms, above it.
_BINOMIAL_TAIL_SDS, _BINOMIAL_EXTRA_TERMS = 14, 8


def mmse(prior: Prior, model: str) -> float:
    """Compute the minimum mean squared error for one row, ``E[Var(theta | y)]``.

    Parameters
    ----------
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    float
        The Bayes risk, by quadrature over y. It is infinite for counts if the prior mean is.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(mmse(pf.priors.Normal(0, 2), "normal"), 10)
    0.8
    """
    observation_model = get_model(model)
    marginal = observation_model.build_marginal(prior)
    if observation_model is POISSON and prior.mean() == np.inf:
        return np.inf
    return float(marginal.mass @ marginal.posterior_variance)


@add_summary_display
@dataclass(frozen=True)
class Best:
    """The rule of one kind with the minimum risk under a prior, as returned by `best`.

    Call it on data with standard error or exposure 1 to apply the rule.

    Attributes
    ----------
    kind : str
        The `kind` that was passed to `best`.
    parameters : dict of str to float
        "intercept" and "slope", or "threshold".
    risk : float
        Mean squared error for one row.
    curve : callable
        Maps an array of observations to their estimates.

    Examples
    --------
    >>> import priorfit as pf
    >>> rule = best("linear", pf.priors.Normal(0, 1), "normal")
    >>> rule(pf.Normal([2.0, -4.0], se=1))
    array([ 1., -2.])
    """

    kind: str
    parameters: dict[str, float]
    risk: float
    curve: Callable[[Floats], Floats] = field(repr=False, compare=False)
    counts_only = True

    def __call__(self, data: Data) -> Floats:
        return self.curve(data.estimate())

    def __str__(self) -> str:
        return format_summary(f"Best {self.kind} rule", self.parameters | {"risk": self.risk})


def best(kind: str, prior: Prior, model: str) -> Best:
    """Find the rule of one kind with the minimum mean squared error under `prior`.

    Parameters
    ----------
    kind : {"linear", "proportional", "soft", "hard", "garrote"}
        "linear" is ``intercept + slope * y`` and "proportional" is ``slope * y``. The others are
        the threshold rules of `pf.rules`, applied to y.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    Best
        The rule, its parameters and its risk.

    Raises
    ------
    InputError
        If `kind` is "linear" or "proportional" and the prior's variance is infinite.

    Examples
    --------
    >>> import priorfit as pf
    >>> rule = best("linear", pf.priors.Uniform(0, 6), "poisson")
    >>> round(rule.parameters["slope"], 6), round(rule.risk, 6)
    (0.5, 1.5)
    """
    validate_choice("the oracle's kind", kind, *_RULE_KINDS)
    observation_model = get_model(model)
    observation_model.validate_prior(prior)
    if kind in _LINEAR_KINDS:
        return _find_best_linear_rule(kind, prior, observation_model)
    return _find_best_threshold_rule(kind, prior, observation_model)


def robbins_exact(prior: Prior, n: int) -> float:
    """Compute the total regret of Robbins' rule on n Poisson counts, to about 12 digits.

    Let f be the marginal mass function, p = f(y), q = f(y + 1) / (1 - p) and N ~ Binomial(n, p).
    The regret is::

        sum over y of (y + 1)**2 E[((n - N) q (1 - q) + (q / p)**2 (N - n p)**2) / N; N > 0]

    Parameters
    ----------
    prior : Prior
        Distribution of the Poisson rates.
    n : int
        Number of counts. The cost does not grow with it.

    Returns
    -------
    float
        The total regret, which is infinite if the prior's variance is.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(robbins_exact(pf.priors.Gamma(1, 1), 10**9), 4)
    7185.6167
    """
    n = validate_integer("n", n)
    y, weights = POISSON.build_nodes(prior, tail_mass=_ROBBINS_OMITTED_ROWS / n)
    if prior.sd() == np.inf:
        return np.inf
    probability, posterior_mean, _ = POISSON.evaluate_oracle(prior, y)
    # If one count is nearly certain, 1 - p loses digits, so the other probabilities are summed.
    complement, mode_index = 1 - probability, probability.argmax()
    if probability[mode_index] > 0.5:
        complement[mode_index] = np.delete(weights * probability, mode_index).sum()
    order = np.flatnonzero(np.minimum(probability, complement) > _MIN_PROBABILITY)
    order, regret = order[np.argsort(probability[order])], 0.0
    for indices in (order[block] for block in iterate_blocks(len(order), _COUNTS_PER_BLOCK)):
        variance_factor, bias_factor = _compute_binomial_expectations(
            n, probability[indices], complement[indices]
        )
        # (y + 1) f(y + 1) equals the posterior mean times f(y), so scaled_q is (y + 1) q.
        scaled_ratio = posterior_mean[indices] / complement[indices]
        scaled_q = scaled_ratio * probability[indices]
        variance = scaled_q * (y[indices] + 1 - scaled_q) * variance_factor
        regret += float(weights[indices] @ (variance + scaled_ratio**2 * bias_factor))
    return regret


def _find_best_linear_rule(kind: str, prior: Prior, model: ObservationModel) -> Best:
    mean, variance = prior.mean(), prior.var()
    noise_variance = mean if model is POISSON else 1.0
    centre = mean if kind == "linear" else 0.0
    second_moment = variance + (mean - centre) ** 2
    if not np.isfinite(second_moment):
        raise InputError(f"the best {kind} rule needs a prior of finite variance")
    slope = 1 / (1 + noise_variance / second_moment) if second_moment else 0.0
    intercept = centre * (1 - slope)
    parameters = {"intercept": intercept, "slope": slope}
    return Best(kind, parameters, slope * noise_variance, lambda y: intercept + slope * y)


class _NegativeRisk(NamedTuple):
    """An evaluation of the objective that `maximise_scalar_function` maximises."""

    value: float


def _find_best_threshold_rule(kind: str, prior: Prior, model: ObservationModel) -> Best:
    def compute_risk(threshold: float, marginal: MarginalQuadrature | None) -> float:
        marginal = marginal or model.build_marginal(prior, breaks=[-threshold, threshold])
        estimates = THRESHOLD_RULES[kind](threshold).standard(marginal.y)
        losses = (estimates - marginal.posterior_mean) ** 2 + marginal.posterior_variance
        return float(marginal.mass @ losses)

    # The risk can have several local minima, so a grid scan selects the one to refine.
    grid = _POISSON_THRESHOLD_GRID if model is POISSON else _NORMAL_THRESHOLD_GRID
    grid_marginal = model.build_marginal(prior, breaks=np.append(-grid, grid))
    best_index = int(np.argmin([compute_risk(threshold, grid_marginal) for threshold in grid]))
    # An integral needs panel edges at each new threshold. A sum over counts does not.
    fixed_marginal = grid_marginal if model is POISSON else None
    bracket = grid[max(best_index - 1, 0) : best_index + 2]
    result = maximise_scalar_function(
        lambda threshold: _NegativeRisk(-compute_risk(threshold, fixed_marginal)),
        bracket,
        resolution=_THRESHOLD_TOLERANCE,
    )
    rule = THRESHOLD_RULES[kind](result.parameters)
    return Best(kind, {"threshold": rule.threshold}, -result.objective_value, rule.standard)


def _compute_binomial_expectations(
    n: int, probability: Floats, complement: Floats
) -> tuple[Floats, Floats]:
    """Compute E[(n - N) / N; N > 0] and E[(N - E[N])**2 / N; N > 0], N ~ Binomial(n, probability).

    The sums run over the frequency of the less probable (minor) outcome.
    """
    minor_mean = n * np.minimum(probability, complement)
    major_mean = n * np.maximum(probability, complement)
    stride = np.ceil(np.sqrt(minor_mean * major_mean / n) / _BINOMIAL_TERMS_PER_SD)
    # Most counts are so rare that only the first few terms are non-negligible.
    max_frequency = int(minor_mean.max() + _BINOMIAL_TAIL_SDS * np.sqrt(minor_mean.max()))
    term_count = min(2 * _BINOMIAL_TERMS_PER_SIDE + 1, max_frequency + _BINOMIAL_EXTRA_TERMS)
    start = np.maximum(np.round(minor_mean) - _BINOMIAL_TERMS_PER_SIDE * stride, 0)
    minor_frequency = start + np.outer(range(term_count), stride)
    major_frequency = np.maximum(n - minor_frequency, 0)
    # Two Poisson counts are binomial conditional on their sum.
    log_mass = compute_poisson_log_ratio(minor_frequency, minor_mean) + compute_poisson_log_peak(
        minor_frequency
    )
    log_mass += compute_poisson_log_ratio(major_frequency, major_mean) + compute_poisson_log_peak(
        major_frequency
    )
    mass = np.exp(log_mass - log_mass.max(axis=0)) * (minor_frequency <= n)
    successes, failures = np.where(
        probability <= complement,
        [minor_frequency, major_frequency],
        [major_frequency, minor_frequency],
    )
    mass *= (successes > 0) / np.maximum(successes, 1) / mass.sum(axis=0)
    return (mass * failures).sum(axis=0), (mass * (minor_frequency - minor_mean) ** 2).sum(axis=0)
