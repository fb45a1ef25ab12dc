"""The binomial likelihood."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.base import Data, Kind
from priorfit.data.columns import reject_rows, to_float64, validate_counts
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.numerics.special_functions import (
    compute_beta_tail,
    compute_binomial_log_peak,
    compute_binomial_log_ratio,
)
from priorfit.priors.base import Seed
from priorfit.priors.components import Betas

# Maximum number of rows that `possible_rows` enumerates, which bounds the size of lookup tables.
_MAX_ENUMERATED_ROWS = 1 << 18
# In `from_estimates`, a failure count is round-off, and becomes 0, if it is below the first value
# plus the second times the trials. Any positive count would give theta = 1 zero likelihood.
_FAILURE_COUNT_TOLERANCE, _FAILURE_RATE_TOLERANCE = 1e-7, 5e-16


class Binomial(Data):
    """Success counts: `successes` ~ Binomial(`trials`, theta).

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    successes : array_like of shape (row_count,)
        Integers from 0 to `trials`.
    trials : int or array_like of shape (row_count,)
        Non-negative integers. A row with 0 trials is uninformative.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> Binomial([0, 3, 12], trials=[5, 6, 16]).estimate()
    array([0.  , 0.5 , 0.75])
    """

    name = "binomial"
    support = (0.0, 1.0)
    kernel = Betas

    def __init__(
        self, successes: ArrayLike, trials: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        super().__init__(weights, successes=successes, trials=trials)

    @property
    def successes(self) -> Floats:
        """The number of successes in each row."""
        return to_float64(self.columns["successes"])

    @property
    def trials(self) -> Floats:
        """The number of trials in each row."""
        return np.broadcast_to(self._trials_column, len(self))

    @property
    def failures(self) -> Floats:
        """The number of failures in each row."""
        return self._trials_column - self.successes

    @property
    def _trials_column(self) -> Floats:
        return to_float64(self.columns["trials"])

    def validate(self) -> bool:
        successes, trials = self.columns["successes"], self.columns["trials"]
        is_complete = not np.isnan(validate_counts("successes", successes)[0])
        min_trials = validate_counts("trials", trials)[0]
        reject_rows("successes", "must not exceed the trials", np.greater, successes, trials)
        return is_complete and min_trials > 0

    def special_rows(self) -> dict[Kind, Mask]:
        return {Kind.UNINFORMATIVE: self._trials_column == 0}

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        trials = np.asarray(1 / width**2)
        tolerance = _FAILURE_COUNT_TOLERANCE * width**2 + _FAILURE_RATE_TOLERANCE
        successes = np.where(1 - estimate < tolerance, trials, estimate * trials)
        return self.from_validated_columns(weights, successes=successes, trials=trials)

    def estimate(self) -> Floats:
        with np.errstate(invalid="ignore"):
            return self.successes / self._trials_column

    def width(self) -> Floats:
        return 1 / np.sqrt(self._trials_column)

    @staticmethod
    def stabilise(theta: Floats) -> Floats:
        return 2 * np.arcsin(np.sqrt(theta))

    @staticmethod
    def unstabilise(u: Floats) -> Floats:
        return np.sin(np.minimum(u, np.pi) / 2) ** 2

    def log_ratio(self, theta: Floats) -> Floats:
        return compute_binomial_log_ratio(self.successes, self.failures, theta)

    def log_peak(self) -> Floats:
        return compute_binomial_log_peak(self.successes, self.failures)

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        # Bernstein's bounds on the binomial deviance, solved for theta.
        estimate, drop_per_trial = self.estimate(), drop / self._trials_column
        normal_radius = np.sqrt(
            2 * drop_per_trial * estimate * (self.failures / self._trials_column)
        )
        return (
            np.maximum(estimate - normal_radius - drop_per_trial * estimate, 0),
            np.minimum(estimate + normal_radius + drop_per_trial * (1 - estimate), 1),
        )

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        probability = np.clip(theta, 0, 1)
        return compute_beta_tail(
            observations + 1, self.trials - observations, probability, not upper
        )

    def compute_variance_coefficients(self) -> tuple[float, float, float]:
        return 0, 1, -1

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        probability = np.asarray(theta, dtype=float)
        trials = np.nan_to_num(self.trials).astype(np.int64)
        draws = np.random.default_rng(rng).binomial(trials, np.nan_to_num(probability))
        successes = np.where(np.isnan(self.trials + probability), np.nan, draws)
        return type(self)(successes, self._trials_column, self.columns.get("weights"))

    def possible_rows(self) -> Self | None:
        if not len(self):
            return None
        max_row_count = min(len(self), _MAX_ENUMERATED_ROWS)
        if not self.columns["trials"].ndim:
            max_successes = float(np.fmax.reduce(self.columns["successes"]))
            if not (max_successes < max_row_count and self._trials_column > 0):
                return None
            return self.from_validated_columns(
                None, successes=np.arange(max_successes + 1), trials=self._trials_column
            )
        max_trials = float(np.fmax.reduce(self.columns["trials"]))
        if not 0 < max_trials * (max_trials + 3) / 2 <= max_row_count:
            return None
        trials, successes = np.tril_indices(int(max_trials) + 1)
        return self.from_validated_columns(
            None, successes=to_float64(successes[1:]), trials=to_float64(trials[1:])
        )

    def positions(self) -> Indices:
        successes = self.columns["successes"].astype(np.intp, copy=False)
        if not self.columns["trials"].ndim:
            return successes
        trials = self.columns["trials"].astype(np.intp, copy=False)
        return (trials * (trials + 1) >> 1) + successes - 1
