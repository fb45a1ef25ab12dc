"""Monte Carlo means over independent repeats, and their standard errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from priorfit.errors import InputError
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.parallel import ProcessBackend, ProgressBar, map_items
from priorfit.priors.base import Seed
from priorfit.validation import validate_integer

Item = TypeVar("Item")
Value = TypeVar("Value", float, Floats)
#: Runs one repeat, and returns a number or an array whose shape is the same in every repeat.
RepeatFunction = Callable[[np.random.Generator], Any]

#: Gives a standard error of about 7% of the standard deviation of one repeat.
DEFAULT_REPEATS = 200
# The result of every repeat is held in memory.
_MAX_REPEATS = 10**7
# A standard error below this fraction of the value is rounding noise, and is not printed.
_MIN_PRINTED_RELATIVE_SE = 1e-9
# Decimal places that are printed in fixed-point notation. Others would give long runs of zeros.
_FIXED_POINT_DECIMALS = range(-4, 8)


@add_summary_display
@dataclass(frozen=True, eq=False)
class Estimate(Generic[Value]):
    """A Monte Carlo mean and its standard error.

    Attributes
    ----------
    value : float or ndarray
        Mean over the repeats. ``float(estimate)`` returns a scalar value.
    se : float or ndarray
        Standard error of `value`, or 0 if it is exact.
    repeats : int
        Number of repeats, or 0 if the value is exact.

    Examples
    --------
    >>> print(Estimate(63.2131, 0.192, 1000))
    63.21 ± 0.19
    """

    value: Value
    se: Value
    repeats: int

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        return ", ".join(map(_format_estimate, np.ravel(self.value), np.ravel(self.se)))

    def scaled(self, factor: float) -> "Estimate[Value]":
        """Multiply the value and its standard error by a constant.

        Parameters
        ----------
        factor : float
            Positive multiplier.

        Returns
        -------
        Estimate
            The estimate of `factor` times the quantity.

        Examples
        --------
        >>> print(Estimate(63.2, 1.5, 200).scaled(0.1))
        6.32 ± 0.15
        """
        return Estimate(self.value * factor, self.se * factor, self.repeats)


def estimate_mean(results: Floats) -> Estimate[Any]:
    """Estimate the mean along the first axis of `results`, whose entries are independent."""
    value, se = results.mean(axis=0), results.std(axis=0, ddof=1) / np.sqrt(len(results))
    if results.ndim == 1:
        return Estimate(float(value), float(se), len(results))
    return Estimate(value, se, len(results))


def create_generator(rng: Seed) -> np.random.Generator:
    """Convert a seed to a generator, or raise InputError."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(
            f"rng must be a non-negative integer or a NumPy generator, but it is {rng!r}"
        ) from None


def draw_seed(rng: Seed) -> int:
    """Draw an integer that seeds other random streams."""
    return int(create_generator(rng).integers(2**63))


def validate_repeats(repeats: int) -> int:
    """Return `repeats` as an int. A standard error needs at least 2."""
    if validate_integer("repeats", repeats, 2) > _MAX_REPEATS:
        raise InputError(f"repeats must be at most {_MAX_REPEATS:,}, but it is {repeats!r}")
    return int(repeats)


def run_repeats(run_repeat: RepeatFunction, repeats: int, rng: Seed, workers: int | None) -> Floats:
    """Return the result of each repeat.

    Each repeat has a separate random stream, so the results do not depend on `workers`.
    """
    repeats, root_seed = validate_repeats(repeats), draw_seed(rng)

    def run_seeded_repeat(index: int) -> Any:
        return run_repeat(np.random.default_rng([root_seed, index]))

    with ProgressBar() as bar, ProcessBackend(workers) as backend:
        bar.start_stage("Simulating", repeats)
        return map_with_progress(run_seeded_repeat, range(repeats), backend, bar)


def map_with_progress(
    function: Callable[[Item], Any],
    items: Sequence[Item],
    backend: ProcessBackend,
    bar: ProgressBar,
) -> Floats:
    """Stack `function` of each item in an array, and advance `bar` once per item."""
    results = []
    for result in map_items(function, items, backend):
        results.append(result)
        bar.advance(1)
    return np.array(results, dtype=float)


def _format_estimate(value: float, se: float) -> str:
    """Format `value` to the second significant digit of `se`."""
    if not 0 < se < np.inf or se < _MIN_PRINTED_RELATIVE_SE * abs(value):
        return f"{value:.6g}"
    decimals = 1 - int(np.floor(np.log10(se)))
    if decimals not in _FIXED_POINT_DECIMALS:
        return f"{value:.3g} ± {se:.2g}"
    return f"{value:,.{max(decimals, 0)}f} ± {se:,.{max(decimals, 0)}f}"
