"""The nonparametric maximum likelihood estimate."""

from dataclasses import dataclass

import numpy as np

from priorfit import mixing
from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families.base import Optimum, WarmStartFamily
from priorfit.families.shared.warm_start import discretise_prior
from priorfit.priors import Discrete, Prior
from priorfit.validation import validate_integer, validate_number, validate_positive


@dataclass(frozen=True)
class NPMLE(WarmStartFamily):
    """The nonparametric maximum likelihood estimate: a discrete prior with atoms anywhere.

    Parameters
    ----------
    lower, upper : float, optional
        Bounds on the support. By default they are those of the likelihood.
    start : Discrete, optional
        An initial prior, such as that of an earlier fit.
    tolerance : float, default 0.005
        The fit has converged when the optimality gap, in log-likelihood, is at most this.
    max_steps : int, default 300
        The iteration limit.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.fit(pf.Normal([-2.0, -1.0, 30.0], se=1), NPMLE(lower=0)).prior.atoms
    array([ 0., 30.])
    """

    name = "npmle"

    lower: float | None = None
    upper: float | None = None
    start: Discrete | None = None
    tolerance: float = 0.005
    max_steps: int = 300

    def __post_init__(self) -> None:
        for name, unbounded in (("lower", -np.inf), ("upper", np.inf)):
            bound = getattr(self, name)
            object.__setattr__(
                self, name, None if bound in (None, unbounded) else validate_number(name, bound)
            )
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            raise InputError(
                f"lower must not exceed upper, but they are {self.lower} and {self.upper}"
            )
        if not isinstance(self.start, Discrete | None):
            raise InputError(f"start must be a discrete prior, not {type(self.start).__name__}")
        validate_positive("tolerance", self.tolerance)
        object.__setattr__(self, "max_steps", validate_integer("max_steps", self.max_steps, 0))

    def bounds(self, data: Data) -> tuple[float, float]:
        min_theta, max_theta = data.support
        lower = min_theta if self.lower is None else max(self.lower, min_theta)
        upper = max_theta if self.upper is None else min(self.upper, max_theta)
        if lower > upper or upper == min_theta or lower == max_theta:
            raise InputError(
                f"for {data.name} data theta runs from {min_theta:g} to {max_theta:g}, "
                f"and lower={self.lower}, upper={self.upper} leave no room in that interval"
            )
        return lower, upper

    def fit_prior(self, rows: Data, initial_prior: Prior | None) -> Optimum:
        start = discretise_prior(initial_prior, len(rows)) or self.start
        result = mixing.fit_mixing_distribution(
            rows, self.bounds(rows), start, self.tolerance, self.max_steps
        )
        return Optimum.from_solver_result(result.parameters, result, gap=result.optimality_gap)
