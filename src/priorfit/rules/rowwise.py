"""Separable rules, whose estimate for a row depends on that row alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.data.normal import LocationData
from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.posteriors.arguments import validate_data
from priorfit.validation import validate_number

# Range of the entropy penalty within which z / penalty is finite for any supported data.
_MIN_PENALTY, _MAX_PENALTY = 1e-100, 1e100


class RowRule(ABC):
    """Base class of separable rules: a fixed function of z = x / se, multiplied by se.

    A missing row gives NaN, a row with se 0 gives its x, and a row with infinite se gives 0.
    Subclasses define `sides`, `standard`, `knots` and `far_risk`.

    Attributes
    ----------
    sides : {1, 2}
        1 if theta is known to be non-negative, and 2 if it may have either sign.

    Examples
    --------
    >>> import priorfit as pf
    >>> rule = pf.rules.soft(1.0)
    >>> isinstance(rule, RowRule), rule(pf.Normal([5.0], se=2))
    (True, array([3.]))
    """

    sides: int
    counts_only = True

    @abstractmethod
    def standard(self, z: Floats) -> Floats:
        """Compute the estimates for observations with standard error 1.

        Parameters
        ----------
        z : ndarray of shape (row_count,)
            Finite observations.

        Returns
        -------
        ndarray of shape (row_count,)
            The estimates, in a new array.

        Examples
        --------
        >>> import numpy as np, priorfit as pf
        >>> pf.rules.soft(1.0).standard(np.array([-3.0, 0.5]))
        array([-2.,  0.])
        """

    @abstractmethod
    def knots(self) -> tuple[float, ...]:
        """Return the z >= 0 at which the rule has a jump or a kink, or changes its form.

        A few standard errors beyond the last knot, the risk is periodic or tends to `far_risk`.

        Returns
        -------
        tuple of float
            The knots, in standard errors.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.rules.firm(1.0, 3.0).knots()
        (1.0, 3.0)
        """

    @abstractmethod
    def far_risk(self) -> float | None:
        """Return the limit of the risk as theta tends to infinity, for standard error 1.

        Returns
        -------
        float or None
            The limit, which may be infinite, or None if the risk is eventually periodic.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.rules.soft(2.0).far_risk()
        5.0
        """

    def __call__(self, data: Data) -> Floats:
        rows = validate_location_data(data, "this rule")
        estimates = np.empty(len(rows))
        for block in iterate_blocks(len(rows)):
            subset = rows.take(block)
            if subset.is_all_informative:
                se = subset.width()
                np.multiply(self.standard(subset.x / se), se, estimates[block])
            else:
                estimates[block] = self._estimate_with_special_rows(subset)
        return estimates

    def _estimate_with_special_rows(self, rows: LocationData) -> Floats:
        kinds = rows.row_kinds()
        estimates = np.maximum(rows.x, 0.0 if self.sides == 1 else -np.inf)
        estimates[kinds == Kind.UNINFORMATIVE] = 0.0
        estimates[kinds == Kind.MISSING] = np.nan
        is_informative = kinds == Kind.INFORMATIVE
        estimates[is_informative] = self(rows.take_informative(is_informative))
        return estimates


@dataclass(frozen=True)
class max_entropy(RowRule):
    """Maximum entropy rule: the t > 0 that minimises ``(t - z)**2 + 2 * penalty * t * log(t)``.

    This is Johnstone's equation (3). It shrinks z towards 1/e standard errors. Its bias grows
    like log(z), so its risk is unbounded.

    Parameters
    ----------
    penalty : float
        Weight of the entropy term, from 1e-100 to 1e100.

    Examples
    --------
    >>> import priorfit as pf
    >>> max_entropy(1.0)(pf.Normal([-3.0, 2.0], se=1)).round(3)
    array([0.018, 1.   ])
    """

    penalty: float
    sides = 1

    def __post_init__(self) -> None:
        if not _MIN_PENALTY <= validate_number("penalty", self.penalty) <= _MAX_PENALTY:
            raise RowError("penalty", None, self.penalty, "must be positive, from 1e-100 to 1e100")

    def standard(self, z: Floats) -> Floats:
        # With w = t / penalty, the derivative is 0 where w + log(w) equals the argument.
        return self.penalty * special.wrightomega(z / self.penalty - 1 - np.log(self.penalty))

    def knots(self) -> tuple[float, ...]:
        return (0.0,)

    def far_risk(self) -> float:
        return np.inf


def validate_location_data(data: Data, rule_name: str) -> LocationData:
    """Return `data` if its rows are estimates with standard errors."""
    validate_data(data)
    if not isinstance(data, LocationData):
        raise InputError(
            f"{rule_name} needs estimates with standard errors, such as pf.Normal(x, se), "
            f"got {data.name} data"
        )
    return data
