"""Thresholds that minimise the worst-case risk."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.minimax.expansions import validate_eps
from priorfit.minimax.rule_risk import max_risk
from priorfit.rules import firm, soft
from priorfit.rules.thresholds import THRESHOLD_RULES, ThresholdRule
from priorfit.solvers.scalar import find_scalar_root, maximise_scalar_function
from priorfit.validation import validate_noise_sd, validate_sides

# An interval that contains the logarithm of the optimal soft threshold for every eps below 1.
_LOG_THRESHOLD_BRACKET = (np.log(1e-20), np.log(25))
# Search grids for the threshold, as offsets from the optimal soft threshold, and their resolutions
# in standard errors. The firm rule's are coarser because its search is nested.
_THRESHOLD_OFFSETS, _THRESHOLD_RESOLUTION = np.arange(0.2, 2.7, 0.3), 1e-5
_FIRM_THRESHOLD_OFFSETS, _FIRM_THRESHOLD_RESOLUTION = np.array([0, 0.4, 1.2, 2]), 1e-4
# Search grid for log(upper - threshold) of a firm rule, and its resolution. At the last width the
# rule equals the soft rule to six digits.
_LOG_WIDTH_GRID, _LOG_WIDTH_RESOLUTION = np.log([0.2, 1, 3, 8, 40, 1e6]), 0.01


@add_summary_display
@dataclass(frozen=True)
class TunedThreshold:
    """Result of `tune` and `soft_threshold`.

    Attributes
    ----------
    rule : RowRule
        The optimal threshold rule.
    risk : float
        Its worst-case risk per coordinate.
    """

    rule: ThresholdRule
    risk: float

    @property
    def threshold(self) -> float:
        """The rule's threshold, in standard errors."""
        return self.rule.threshold

    def __str__(self) -> str:
        knots = ", ".join(f"{knot:.6g}" for knot in self.rule.knots())
        entries = {
            "rule": type(self.rule).__name__,
            "thresholds": knots,
            "worst-case risk": self.risk,
        }
        return format_summary("Minimax threshold rule", entries)


class _RuleEvaluation(NamedTuple):
    """The negated worst-case risk of a rule, and the rule."""

    value: float
    rule: ThresholdRule


def soft_threshold(eps: float, sides: int = 1, *, sigma: float = 1.0) -> TunedThreshold:
    """Find the soft threshold that minimises the worst-case risk: Johnstone's (34) and (44).

    For a threshold t the risk is
    ``sides (1 - eps) ((1 + t**2) Phi(-t) - t phi(t)) + eps (1 + t**2)``, times sigma**2.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.
    sides : {1, 2}, default 1
        1 for theta >= 0, and 2 for either sign.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    TunedThreshold
        The `rule`, its `threshold` and its worst-case `risk`.

    Examples
    --------
    >>> result = soft_threshold(0.01)
    >>> round(result.threshold, 4), round(result.risk, 6)
    (1.7208, 0.052219)
    """
    eps, sides, sigma = validate_eps(eps), validate_sides(sides), validate_noise_sd(sigma)
    odds = sides * (1 - eps) / eps

    def compute_residual(log_threshold: float) -> float:
        t = np.exp(log_threshold)
        return np.log(t / odds / _compute_partial_moments(t)[0])

    t = np.exp(find_scalar_root(compute_residual, *_LOG_THRESHOLD_BRACKET)) if eps < 1 else 0.0
    risk = eps * (odds * _compute_partial_moments(t)[1] + 1 + t * t)
    return TunedThreshold(soft(t, sides=sides), float(risk) * sigma**2)


def _compute_partial_moments(t: float) -> tuple[float, float]:
    """Compute E max(Z - t, 0) and E max(Z - t, 0)**2 for a standard normal Z."""
    scale, scaled_tail = np.exp(-t * t / 2) / 2, special.erfcx(t / np.sqrt(2))
    scaled_mean = np.sqrt(2 / np.pi) - t * scaled_tail
    return scale * scaled_mean, scale * (scaled_tail - t * scaled_mean)


def tune(
    kind: str | type[ThresholdRule], eps: float, sides: int = 1, *, sigma: float = 1.0
) -> TunedThreshold:
    """Find the threshold rule of one kind that minimises `max_risk`.

    Parameters
    ----------
    kind : {"soft", "hard", "firm", "garrote"} or type
        The name or the class of a threshold rule in `pf.rules`.
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.
    sides : {1, 2}, default 1
        1 for theta >= 0, and 2 for either sign.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    TunedThreshold
        The `rule`, its `threshold` and its worst-case `risk`.

    Examples
    --------
    >>> result = tune("hard", 0.01, sides=2)
    >>> round(result.threshold, 2), round(result.risk, 4)
    (3.31, 0.0729)
    """
    rule_class = THRESHOLD_RULES.get(kind) if isinstance(kind, str) else kind
    if rule_class is None or rule_class not in THRESHOLD_RULES.values():
        raise InputError(f"kind must be soft, hard, firm or garrote, but it is {kind!r}")
    soft_optimum = soft_threshold(eps, sides, sigma=sigma)
    if rule_class is soft:
        return soft_optimum

    def evaluate_rule(rule: ThresholdRule) -> _RuleEvaluation:
        # A two-sided threshold rule is odd, so searching theta >= 0 is sufficient.
        return _RuleEvaluation(-max_risk(rule, eps, 1).value, rule)

    def evaluate_firm_width(log_width: float) -> _RuleEvaluation:
        return maximise_scalar_function(
            lambda t: evaluate_rule(firm(t, t + np.exp(log_width), sides=sides)),
            soft_optimum.threshold + _FIRM_THRESHOLD_OFFSETS,
            resolution=_FIRM_THRESHOLD_RESOLUTION,
        ).evaluation

    if rule_class is firm:
        result = maximise_scalar_function(
            evaluate_firm_width, _LOG_WIDTH_GRID, resolution=_LOG_WIDTH_RESOLUTION
        )
    else:
        result = maximise_scalar_function(
            lambda t: evaluate_rule(rule_class(t, sides=sides)),
            np.append(0, soft_optimum.threshold + _THRESHOLD_OFFSETS),
            resolution=_THRESHOLD_RESOLUTION,
        )
    return TunedThreshold(result.evaluation.rule, -result.objective_value * sigma**2)
