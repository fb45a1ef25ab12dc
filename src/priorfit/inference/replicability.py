"""Publication probability and replicability, from a mixture model of the z-scores."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from priorfit.data import Normal, SelectedNormal
from priorfit.data.selected_normal import DEFAULT_THRESHOLD, validate_selection
from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.mixing.weights import best_weights
from priorfit.numerics.arrays import Floats
from priorfit.numerics.selected_normal import SelectedNormalDistribution
from priorfit.priors.base import Seed
from priorfit.validation import validate_proportion

# The lengths of the bins of z and the spacing of the mixture's means. Both are fine beside sd 1.
_BIN_LENGTH, _MEAN_STEP = 0.05, 0.25
# Scores further than this beyond the threshold share one bin. Their power is 1.
_MAX_DISTANCE = 6.0
# The publication probabilities at which the profile likelihood is evaluated: steps of 5%.
_PROBABILITIES = np.geomspace(1, 1e-4, 185)
# The profile is abandoned at this log-likelihood below its maximum, beyond any useful level.
_MAX_PROFILE_DROP = 20.0
# The tolerance on the log-likelihood of the mixture weights.
_TOLERANCE = 1e-3
# The number of bootstrap replicates.
_REPLICATE_COUNT = 200
# Fewer significant rows say nothing useful about the distribution of power.
_MIN_SIGNIFICANT_ROWS = 10


@add_summary_display
@dataclass(frozen=True)
class RateEstimate:
    """An estimated probability with its confidence interval.

    Attributes
    ----------
    name : str
        What is estimated.
    value, lower, upper : float
        The estimate and the ends of its interval.
    level : float
        The confidence level.

    Examples
    --------
    >>> RateEstimate("Publication probability", 0.2, 0.1, 0.4, 0.95).upper
    0.4
    """

    name: str
    value: float
    lower: float
    upper: float
    level: float

    def __str__(self) -> str:
        return format_summary(self.name, {"estimate": _format_interval(self)})


@add_summary_display
@dataclass(frozen=True)
class Replicability:
    """The result of `estimate_replicability`.

    Attributes
    ----------
    replication_rate : RateEstimate
        The probability that an exact replication of a significant row is significant, with the
        same sign.
    discovery_rate : RateEstimate
        The fraction of all studies, published or not, that are significant.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = estimate_replicability(pf.SelectedNormal([9.0] * 10, se=1))
    >>> round(result.discovery_rate.value, 2)
    1.0
    """

    replication_rate: RateEstimate
    discovery_rate: RateEstimate

    def __str__(self) -> str:
        rates = self.replication_rate, self.discovery_rate
        return format_summary("Replicability", {r.name.lower(): _format_interval(r) for r in rates})


class _ScoreMixture:
    """Binned z-scores, and their probabilities under a grid of means. Two sides use |z|."""

    def __init__(
        self, data: Normal | SelectedNormal, threshold: float, sides: int, is_truncated: bool
    ):
        self.threshold, self.sides = threshold, sides
        low = 0 if sides == 2 or is_truncated else -_MAX_DISTANCE
        self.means = np.arange(low, threshold + _MAX_DISTANCE + 1, _MEAN_STEP)
        first = 0 if is_truncated else -int((threshold - low) / _BIN_LENGTH - 0.5)
        edges = threshold + _BIN_LENGTH * np.arange(first, _MAX_DISTANCE / _BIN_LENGTH)
        if not is_truncated:
            edges = np.append(0 if sides == 2 else -np.inf, edges)
        counts = np.zeros(len(edges))
        for block in data.iterate_fitted_blocks():
            z = block.x / block.width()
            indices = np.searchsorted(edges[1:], np.abs(z) if sides == 2 else z, side="right")
            counts += np.bincount(indices, block.weights, len(edges))
        if (count := counts[edges >= threshold].sum()) < _MIN_SIGNIFICANT_ROWS:
            raise InputError(
                f"expected at least {_MIN_SIGNIFICANT_ROWS} rows beyond the threshold "
                f"{threshold:.4g}, got {count:g}"
            )
        lower, upper = edges[counts > 0], np.append(edges[1:], np.inf)[counts > 0]
        self.counts, self.is_significant = counts[counts > 0], lower >= threshold
        self._masses = np.zeros((len(self.means), len(lower)))
        for sign in (1, -1)[:sides]:
            a, b = lower - sign * self.means[:, None], upper - sign * self.means[:, None]
            # Take each difference in the nearer tail, to avoid cancellation.
            side = np.where(a > 0, -1, 1)
            self._masses += np.abs(special.ndtr(side * b) - special.ndtr(side * a))

    def compute_selection_probabilities(self, probability: float) -> Floats:
        """Return the probability of being observed, for each mean."""
        selection = SelectedNormalDistribution(self.threshold, probability, self.sides)
        return np.exp(selection.compute_log_selection_probability(self.means))

    def fit_weights(self, probability: float, counts: Floats) -> tuple[Floats, float]:
        """Return the weights of the means among observed rows, and their log-likelihood."""
        likelihoods = self._masses * np.where(self.is_significant, 1, probability)
        likelihoods /= self.compute_selection_probabilities(probability)[:, None]
        likelihoods, counts = likelihoods[:, counts > 0], counts[counts > 0]
        weights = best_weights(likelihoods / likelihoods.max(axis=0), counts, _TOLERANCE)[0]
        return weights, float(counts @ np.log(weights @ likelihoods))


def estimate_publication_probability(
    data: Normal, threshold: float = DEFAULT_THRESHOLD, sides: int = 2, level: float = 0.95
) -> RateEstimate:
    """Estimate the probability that a non-significant row is published, relative to the others.

    The z-scores are a nonparametric mixture of unit normals, whose density is smooth, times a step
    at `threshold`. The step is estimated by profile likelihood.

    Parameters
    ----------
    data : Normal
        The published rows, significant or not.
    threshold, sides
        As in `SelectedNormal`.
    level : float, default 0.95
        The level of the profile likelihood interval.

    Returns
    -------
    RateEstimate
        Its `value` is the `publication_probability` of `SelectedNormal`.

    Examples
    --------
    >>> import priorfit as pf
    >>> z = np.random.default_rng(0).normal(0, 2, 6000)
    >>> published = z[(abs(z) > 1.96) | (np.arange(6000) % 5 == 0)]
    >>> round(estimate_publication_probability(pf.Normal(published, 1)).value, 1)
    0.2
    """
    if not isinstance(data, Normal):
        raise InputError(f"data must be in-memory pf.Normal data, not {type(data).__name__}")
    threshold = validate_selection(threshold, sides, 0)["threshold"]
    level = validate_proportion("level", level, 0.95)
    mixture = _ScoreMixture(data, threshold, int(sides), is_truncated=False)
    probabilities = np.append(_PROBABILITIES, [0.0] if mixture.is_significant.all() else [])
    profile = np.full(len(probabilities), -np.inf)
    for index, probability in enumerate(probabilities):
        profile[index] = mixture.fit_weights(probability, mixture.counts)[1]
        if profile[index] < profile.max() - _MAX_PROFILE_DROP:
            break
    # The interval ends at the first grid points outside it.
    inside = np.flatnonzero(2 * (profile.max() - profile) <= special.chdtri(1, 1 - level))
    upper, lower = probabilities.take([inside[0] - 1, inside[-1] + 1], mode="clip").tolist()
    value = 0.0 if mixture.is_significant.all() else float(probabilities[profile.argmax()])
    return RateEstimate("Publication probability", value, min(lower, value), upper, level)


def estimate_replicability(
    data: SelectedNormal, level: float = 0.95, rng: Seed = 0
) -> Replicability:
    """Estimate the expected replication rate and the expected discovery rate, as z-curve does.

    Parameters
    ----------
    data : SelectedNormal
        The published rows. Their threshold defines significance. With two sides, signs are ignored.
    level : float, default 0.95
        The level of the bootstrap percentile intervals, which hold `publication_probability` fixed.
    rng : int or numpy.random.Generator, default 0
        The seed of the bootstrap.

    Returns
    -------
    Replicability

    Examples
    --------
    >>> import priorfit as pf
    >>> z = np.random.default_rng(0).normal(1.96, 1, 4000)
    >>> result = estimate_replicability(pf.SelectedNormal(z[z > 1.96], se=1))
    >>> round(result.replication_rate.value, 1)
    0.5
    """
    if not isinstance(data, SelectedNormal):
        raise InputError(
            f"data must be in-memory pf.SelectedNormal data, not {type(data).__name__}"
        )
    level, selection = validate_proportion("level", level, 0.95), data.selection
    threshold, probability = selection.threshold, selection.probability
    mixture = _ScoreMixture(data, threshold, selection.sides, is_truncated=probability == 0)
    tails = special.ndtr(np.outer((1, -1)[: selection.sides], mixture.means) - threshold)
    selection_probabilities = mixture.compute_selection_probabilities(probability)

    def compute_rates(counts: Floats) -> tuple[float, float]:
        weights = mixture.fit_weights(probability, counts)[0] / selection_probabilities
        significant_mass = weights @ tails.sum(axis=0)
        return weights @ (tails**2).sum(axis=0) / significant_mass, significant_mass / weights.sum()

    total = mixture.counts.sum()
    resamples = np.random.default_rng(rng).multinomial(
        round(total), mixture.counts / total, _REPLICATE_COUNT
    )
    replicates = [compute_rates(counts) for counts in resamples.astype(float)]
    intervals = np.quantile(replicates, [(1 - level) / 2, (1 + level) / 2], axis=0).T
    names = "Expected replication rate", "Expected discovery rate"
    return Replicability(
        *(
            RateEstimate(name, float(value), float(min(low, value)), float(max(high, value)), level)
            for name, value, (low, high) in zip(
                names, compute_rates(mixture.counts), intervals, strict=True
            )
        )
    )


def _format_interval(rate: RateEstimate) -> str:
    return f"{rate.value:.3g} ({rate.level:.0%} interval {rate.lower:.3g} to {rate.upper:.3g})"
