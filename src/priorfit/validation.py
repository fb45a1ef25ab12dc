"""Argument validation shared by all packages.

Each function takes an argument's name and value, and returns the value in a canonical type or
raises an `InputError` that names the argument.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats

# Within these limits the square of any ratio of two scales is a finite float.
_MIN_SCALE, _MAX_SCALE = 1e-75, 1e75


def validate_number(name: str, value: Any) -> float:
    """Return `value` as a float if it is a finite real scalar."""
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not np.isfinite(array):
        raise RowError(name, None, value, "must be one finite number")
    return float(array)


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a float if it is a finite scalar above 0."""
    if validate_number(name, value) <= 0:
        raise RowError(name, None, value, "must be positive")
    return float(value)


def validate_range(name: str, value: Any, low: float, high: float = np.inf) -> float:
    """Return `value` as a float if it is a finite scalar in [`low`, `high`]."""
    if not low <= validate_number(name, value) <= high:
        limits = f"at least {low:g}" if high == np.inf else f"from {low:g} to {high:g}"
        raise RowError(name, None, value, f"must be {limits}")
    return float(value)


def build_minimum_validator(minimum: float) -> Callable[[str, Any], float]:
    """Return `validate_range` with the lower limit `minimum` and no upper limit."""
    return partial(validate_range, low=minimum)


def validate_noise_sd(sigma: float, name: str = "sigma") -> float:
    """Return `sigma` as a float if it is a supported noise standard deviation."""
    return validate_range(name, sigma, _MIN_SCALE, _MAX_SCALE)


def validate_proportion(name: str, value: object, example: float) -> float:
    """Return `value` as a float if it is in (0, 1). The error suggests the value `example`."""
    if not isinstance(value, int | float | np.floating) or not 0 < value < 1:
        raise InputError(
            f"{name} must be above 0 and below 1, such as {example}, but it is {value!r}"
        )
    return float(value)


def validate_integer(name: str, value: object, minimum: int = 1, max_exponent: int = 18) -> int:
    """Return `value` as an int if it is an integer in [`minimum`, 10**`max_exponent`].

    Floats with an integer value, such as 1e9, are accepted. Booleans are not.
    """
    if (
        isinstance(value, int | float | np.integer | np.floating)
        and not isinstance(value, bool)
        and minimum <= value <= 10**max_exponent
        and value == int(value)
    ):
        return int(value)
    raise InputError(
        f"{name} must be a whole number from {minimum} to 1e{max_exponent}, but it is {value!r}"
    )


def validate_sample_size(size: int) -> int:
    """Return `size` as an int if it is a valid number of random draws."""
    return validate_integer("the sample size", size, minimum=0)


def validate_sides(sides: int) -> int:
    """Return `sides` as an int if it is 1 or 2."""
    if not isinstance(sides, int | np.integer) or sides not in (1, 2):
        raise InputError(f"sides must be 1 (theta is never negative) or 2, but it is {sides!r}")
    return int(sides)


def validate_choice(name: str, value: object, *choices: str) -> str:
    """Return `value` if it is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise RowError(name, None, value, f"must be one of {', '.join(choices)}")
    return value


def validate_float_array(name: str, values: ArrayLike) -> Floats:
    """Return `values` as an array of floats, without a copy if they already are one."""
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None


def validate_probabilities(name: str, values: ArrayLike) -> Floats:
    """Return `values` as an array of floats if all of them are in [0, 1]."""
    array = validate_float_array(name, values)
    is_invalid = ~((array >= 0) & (array <= 1))
    if is_invalid.any():
        raise InputError(f"{name} must be from 0 to 1, but it is {array[is_invalid].flat[0]}")
    return array
