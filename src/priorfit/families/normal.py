"""Normal priors for estimates: under normal errors, linear shrinkage."""

from dataclasses import dataclass, replace

import numpy as np

from priorfit import priors
from priorfit.data import Data
from priorfit.families.base import Optimum, WarmStartFamily, validate_options
from priorfit.families.shared.parametric import NormalParameterisation, fit_parametric_prior
from priorfit.numerics.arrays import Floats
from priorfit.solvers.scalar import maximise_vectorised_function
from priorfit.validation import validate_number


@dataclass(frozen=True)
class Normal(WarmStartFamily):
    """Priors N(mean, sd**2), for normal and Student t data.

    With normal errors, x ~ N(mean, sd**2 + se**2). The fitted sd is 0 if the estimates are not
    overdispersed relative to their standard errors.

    Parameters
    ----------
    mean : float, optional
        A fixed mean. By default the mean is estimated.

    Examples
    --------
    >>> import priorfit as pf
    >>> print(pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").prior)
    Normal(mean=3, sd=4)
    """

    name = "normal"
    likelihoods = ("normal", "student_t", "selected_normal")

    mean: float | None = None

    def __post_init__(self) -> None:
        validate_options(self, mean=validate_number)

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        if rows.name != "normal":
            optimum = fit_parametric_prior(rows, NormalParameterisation(), initial_prior, self.mean)
            prior = priors.Normal(optimum.prior.mean(), optimum.prior.sd())
            return Optimum.from_solver_result(prior, optimum.solver_result)
        se = np.broadcast_to(rows.width(), len(rows))
        unit = se.min()
        origin = rows.estimate()[se.argmin()] if self.mean is None else self.mean
        x, noise_variance = (rows.estimate() - origin) / unit, (se / unit) ** 2
        proportions = rows.weights / rows.weights.sum()

        def fit_mean(precision: Floats) -> Floats:
            if self.mean is not None:
                return np.zeros(len(precision))
            return precision @ (proportions * x) / (precision @ proportions)

        def evaluate_profile(log1p_variance: Floats) -> tuple[Floats, Floats]:
            """Return twice the mean profile log-likelihood, and its slope in `log1p_variance`."""
            precision = 1 / (noise_variance + np.expm1(log1p_variance)[:, None])
            squared_z = (x - fit_mean(precision)[:, None]) ** 2 * precision
            slope = (precision * (squared_z - 1)) @ proportions * np.exp(log1p_variance)
            return (np.log(precision) - squared_z) @ proportions, slope

        # With unequal standard errors the likelihood can be multimodal, so scan the whole range.
        max_log1p_variance = np.log1p((max(x.max(), 0) - min(x.min(), 0)) ** 2) + 0.5
        grid = np.linspace(0, max_log1p_variance, int(2 * max_log1p_variance) + 2)
        initial_point = None
        if isinstance(initial_prior, priors.Normal):
            initial_point = 2 * (np.log(np.hypot(initial_prior.sd(), unit)) - np.log(unit))
        result = maximise_vectorised_function(
            evaluate_profile, grid, entries_per_point=len(rows), initial_point=initial_point
        )
        variance = np.expm1(result.parameters)
        mean = fit_mean(1 / (noise_variance + variance)[None])[0]
        return Optimum.from_solver_result(
            priors.Normal(origin + unit * mean, unit * np.sqrt(variance)),
            replace(result, objective_value=result.objective_value * rows.weights.sum() / 2),
        )
