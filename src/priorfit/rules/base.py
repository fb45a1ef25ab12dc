"""Application of a user-supplied rule, with validation of its output.

The rule interface, and the input handling that rules share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from priorfit.data import Data, Normal
from priorfit.data.base import Kind
from priorfit.data.compression import AnyData
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.posteriors.arguments import validate_data

Rule = Callable[[Any], Floats]
RuleT = TypeVar("RuleT", bound=Rule)


def counts_only(rule: RuleT) -> RuleT:
    """Mark a rule that gives the same estimates for a frequency table as for the expanded rows.

    The regret of a marked rule on counts can be simulated at a cost independent of n.

    Parameters
    ----------
    rule : callable
        Function from data to estimates. It must treat `data.weights` as frequencies, and
        estimate rows of weight 0 without fitting to them.

    Returns
    -------
    callable
        An equivalent rule whose attribute `counts_only` is True.

    Examples
    --------
    >>> import numpy as np
    >>> @counts_only
    ... def shrink_by_half(data):
    ...     return (data.counts + np.average(data.counts, weights=data.weights)) / 2
    >>> shrink_by_half.counts_only
    True
    """
    if not callable(rule):
        raise InputError(f"counts_only needs a function from data to estimates, not {rule!r}")
    if isinstance(rule, FunctionType):
        # Pickle looks a function up by name, and a decorator's wrapper would shadow that name.
        vars(rule)["counts_only"] = True
        return rule
    return cast(RuleT, _CountsOnlyRule(rule))


@dataclass(frozen=True)
class _CountsOnlyRule:
    rule: Rule
    counts_only = True

    def __call__(self, data: Data) -> Floats:
        return self.rule(data)


def validate_likelihood(data: Data, data_class: type[AnyData], rule_name: str) -> AnyData:
    """Return `data` if it is an instance of `data_class`."""
    validate_data(data)
    if not isinstance(data, data_class):
        raise InputError(f"{rule_name} needs pf.{data_class.__name__} data, got {data!r}")
    return data


def select_fitted_rows(data: AnyData, column_names: str | None = None) -> AnyData:
    """Return the rows that enter a fit, or raise an error naming `column_names` if none do."""
    rows = data.take_informative(data.get_fitted_mask())
    if not len(rows):
        raise InputError(f"no usable row in {column_names or next(iter(data.columns))}")
    return rows


def get_constant_value(
    rows: Data, column: str, rule_name: str, expected: float | None = None
) -> float:
    """Return the value of `column`, which must be the same in all `rows`, and equal `expected`."""
    values = np.atleast_1d(rows.columns[column])
    if expected is None:
        expected = float(values[0])
    if (is_different := values != expected).any():
        raise InputError(
            f"{rule_name} needs one {column} for all rows, but there are {expected:g} and "
            f"{values[is_different][0]:g}: use pf.fit, which allows them to differ"
        )
    return expected


def estimate_all_rows(
    data: Normal, estimate_informative_rows: Callable[[Normal], tuple[Floats, float]]
) -> Floats:
    """Extend an estimator of informative rows to exact, uninformative and missing rows.

    `estimate_informative_rows` returns its estimates, and the value for a row with infinite se.
    A row with se 0 keeps its x, and a missing row gives NaN.
    """
    if data.is_all_informative:
        return estimate_informative_rows(data)[0]
    kinds = data.row_kinds()
    values = np.where(kinds == Kind.EXACT, data.x, np.nan)
    is_informative = kinds == Kind.INFORMATIVE
    values[is_informative], centre = estimate_informative_rows(
        data.take_informative(is_informative)
    )
    values[kinds == Kind.UNINFORMATIVE] = centre
    return values


def compute_rule_estimates(rule: Rule, data: Data, *, allow_infinite: bool = False) -> Floats:
    """Apply `rule` to `data`, and return its validated output as floats."""
    return apply_rule(rule, data, allow_infinite=allow_infinite).astype(float, copy=False)


def apply_rule(
    rule: Rule, data: Data, rule_name: str = "the rule", *, allow_infinite: bool = False
) -> NDArray[Any]:
    """Apply `rule` to `data`, and check that it returns one boolean or finite number per row.

    `rule_name` identifies the rule in error messages. With `allow_infinite`, only NaN is rejected.
    """
    try:
        output = rule(data)
    except (MemoryError, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if not isinstance(error, InputError):
            columns = " and ".join(data.columns)
            cause += f". A rule takes a data object, here with {columns}, and returns an array"
        raise InputError(
            f"{rule_name} failed on {data.name} data with n = {data.weights.sum():,.0f}: {cause}"
        ) from error
    try:
        values = np.asarray(output)
    except ValueError:
        values = np.asarray(None)
    is_real = values.dtype.kind in "biuf"
    if not is_real or values.shape != (len(data),):
        description = (
            f"shape {values.shape}"
            if is_real
            else f"a {type(output).__name__} that is not an array of real numbers"
        )
        raise InputError(
            f"{rule_name} must return one number for each of the {len(data):,} rows, "
            f"but returned {description}"
        )
    for row in np.flatnonzero(np.isnan(values) if allow_infinite else ~np.isfinite(values))[:1]:
        weight_note = "" if data.weights[row] else " of weight 0"
        raise InputError(
            f"{rule_name} must return finite values, but returned {values[row]} "
            f"for a row{weight_note} at {data.estimate()[row]:g}"
        )
    return values
