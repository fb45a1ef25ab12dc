"""The likelihood of normal estimates that were selected for their significance."""

from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.columns import reject_rows
from priorfit.data.normal import EstimateData, Normal
from priorfit.errors import RowError
from priorfit.numerics.arrays import Floats, RowSelector
from priorfit.numerics.selected_normal import SelectedNormalDistribution
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI
from priorfit.priors.base import Seed
from priorfit.validation import validate_number

#: The z of a two-sided test at the 5% level.
DEFAULT_THRESHOLD = 1.959963984540054
# A larger threshold has a p-value below 1e-88, and its tail probabilities approach underflow.
_MAX_THRESHOLD = 20.0
# A smaller positive probability has an effect on means beyond the tabulated range.
_MIN_PROBABILITY = 1e-6
# A z may fall short of the threshold by this fraction, as rounding to three digits can cause.
_ROUNDING_TOLERANCE = 0.01
# Beyond this distance from the threshold, the likelihood is normal wherever it is not negligible.
_NORMAL_DISTANCE = 7.0
# The selection probability has complex zeros near a mean of 0, which call for shorter cells.
_INTEGRATION_SCALE_FACTOR = 0.6
# Newton steps in `reach`. Each iterate is a valid bound, because the log-likelihood is concave.
_NEWTON_STEP_COUNT = 3
# The slope below which a Newton step in `reach` would be dominated by rounding.
_MIN_SLOPE = 1e-9

_get_distribution = lru_cache(maxsize=32)(SelectedNormalDistribution)


class SelectedNormal(EstimateData):
    """Estimates ``x ~ N(theta, se**2)``, given that the row was selected by its z = x / se.

    Each row's likelihood is conditional on its selection, so the fitted prior describes the
    selected rows, not all studies. With unequal `se` it is a prior for theta / se.
    `Posterior.predictive` describes an unselected replication.

    Parameters
    ----------
    x : array_like of shape (row_count,)
        The estimates.
    se : float or array_like of shape (row_count,)
        Their standard errors.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.
    threshold : float, default 1.96
        The z from which a row is significant. It is positive, and at most 20.
    sides : {2, 1}, default 2
        Whether significance is ``abs(z) >= threshold`` or ``z >= threshold``. Use 1 also if the
        signs were discarded. If negative results were selected, negate `x`.
    publication_probability : float, default 0
        The probability that a non-significant row is in the table, relative to a significant one.
        `priorfit.inference.estimate_publication_probability` estimates it.

    Raises
    ------
    InputError
        If a value is invalid, or a row is not significant although `publication_probability` is 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.SelectedNormal([3.1, -3.4, 8.0], se=1, threshold=3)
    >>> data.estimate().round(1)
    array([ 0.5, -1.2,  8. ])
    """

    name = "selected_normal"
    settings = ("threshold", "sides", "publication_probability")

    def __init__(
        self,
        x: ArrayLike,
        se: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        sides: int = 2,
        publication_probability: float = 0.0,
    ) -> None:
        settings = validate_selection(threshold, sides, publication_probability)
        super().__init__(weights, None, x=x, se=se, **settings)

    @property
    def selection(self) -> SelectedNormalDistribution:
        """The distribution of an observed z, given theta / se."""
        threshold, sides, probability = (float(self.columns[name]) for name in self.settings)
        return _get_distribution(threshold, probability, int(sides))

    @cached_property
    def _maximum(self) -> Floats:
        """z, the maximum likelihood theta / se and its log kernel, of shape (3, row_count)."""
        z = np.maximum(self.x / self._finite_se, self.selection.min_score)
        mean = self.selection.maximise_likelihood(z)
        return np.array([z, mean, self.selection.compute_log_kernel(z, mean)])

    @property
    def _finite_se(self) -> Floats:
        return _replace_special_widths(self.width())

    def validate(self) -> bool:
        is_informative, selection = super().validate(), self.selection
        if selection.probability == 0:
            statistic = "|x| / se" if selection.sides == 2 else "x / se"
            limit = selection.threshold * (1 - _ROUNDING_TOLERANCE)
            reject_rows(
                "x",
                f"must have {statistic} of at least the threshold {selection.threshold:.4g}, "
                "unless publication_probability is positive",
                lambda x, se: (
                    ((abs(x) if selection.sides == 2 else x) < limit * se) & (se < np.inf)
                ),
                self.columns["x"],
                self.columns["se"],
            )
        return is_informative

    def take(self, rows: RowSelector) -> Self:
        subset = super().take(rows)
        if "_maximum" in vars(self):
            vars(subset)["_maximum"] = self._maximum[:, rows]
        return subset

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        se = _replace_special_widths(width)
        x = estimate + se * self.selection.compute_bias_and_variance(estimate / se)[0]
        settings = {name: self.columns[name] for name in self.settings}
        return self.from_validated_columns(weights, x=x, se=width, **settings)

    def estimate(self) -> Floats:
        se = self._finite_se
        return np.where(se == self.width(), self._maximum[1] * se, self.x)

    def compute_effective_width(self) -> Floats:
        variance = self.selection.compute_bias_and_variance(self._maximum[1])[1]
        return self.width() / np.sqrt(np.minimum(variance, 1))

    def resolution(self) -> Floats:
        is_normal = np.abs(self._maximum[0]) > self.selection.threshold + _NORMAL_DISTANCE
        return self.width() / np.where(is_normal, 1, self.selection.max_sd)

    def compute_integration_scale(self) -> Floats:
        return _INTEGRATION_SCALE_FACTOR * self.resolution()

    def log_ratio(self, theta: Floats) -> Floats:
        z, _, log_max = self._maximum
        return self.selection.compute_log_kernel(z, theta / self._finite_se) - log_max

    def log_peak(self) -> Floats:
        selection, (z, _, log_max) = self.selection, self._maximum
        log_weights = np.log(selection.probability or 1) * ~selection.is_significant(z)
        return log_max + log_weights - np.log(self.width()) - LOG_SQRT_TWO_PI

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        return self._find_bound(drop, -1) * self.width(), self._find_bound(drop, 1) * self.width()

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        se, theta = self._finite_se, np.broadcast_to(np.asarray(theta, dtype=float), len(self))
        z = self.selection.draw_scores(theta / se, np.random.default_rng(rng))
        return self.build_rows(np.where(se == self.width(), z * se, theta), {})

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        # Its models rescale theta about 0, and never shift it.
        return True

    def build_design(self, precision: dict[str, Any]) -> Normal:
        return Normal(np.zeros(len(self)), precision.get("se", self.width()))

    def _find_bound(self, drop: Floats | float, direction: int) -> Floats:
        """Find a theta / se slightly beyond the point where `log_ratio` equals -`drop`."""
        selection, (z, mode, log_max) = self.selection, self._maximum
        mean = mode + direction * np.sqrt(2 * drop)
        for _ in range(_NEWTON_STEP_COUNT):
            slope = z - mean - selection.compute_bias_and_variance(mean)[0]
            residual = selection.compute_log_kernel(z, mean) - log_max + drop
            mean = mean - residual / np.where(direction * slope < -_MIN_SLOPE, slope, np.inf)
        return mean


def validate_selection(threshold: object, sides: object, probability: object) -> dict[str, float]:
    """Return the settings of `SelectedNormal`, by name."""
    threshold = validate_number("threshold", threshold)
    if not 0 < threshold <= _MAX_THRESHOLD:
        raise RowError(
            "threshold", None, threshold, f"must be a z above 0 and at most {_MAX_THRESHOLD:g}"
        )
    if (side_count := validate_number("sides", sides)) not in (1, 2):
        raise RowError("sides", None, sides, "must be 1 or 2")
    probability = validate_number("publication_probability", probability)
    if not (probability == 0 or _MIN_PROBABILITY <= probability <= 1):
        requirement = f"must be 0, or from {_MIN_PROBABILITY:g} to 1"
        raise RowError("publication_probability", None, probability, requirement)
    return dict(zip(SelectedNormal.settings, (threshold, side_count, probability), strict=True))


def _replace_special_widths(width: Floats) -> Floats:
    """Replace widths of 0 and infinity, for which z is undefined, by 1."""
    return np.where((width == 0) | (width == np.inf), 1.0, width)
