"""The registry of pairs of a likelihood and a component whose posterior has a closed form."""

from collections.abc import Callable
from typing import Any

from priorfit.data import Data
from priorfit.numerics.arrays import Floats
from priorfit.priors.components import Component

#: A posterior component, and the log mean likelihood ratio under each member of the prior.
ConjugateUpdate = tuple[Component, Floats]
ClosedForm = Callable[[Any, Any], ConjugateUpdate]

CLOSED_FORMS: dict[tuple[type[Data], type[Component]], ClosedForm] = {}


def closed_form(data: type[Data], prior: type[Component]) -> Callable[[ClosedForm], ClosedForm]:
    """Register the decorated function as the conjugate update for a likelihood and a component.

    Parameters
    ----------
    data : type
        The subclass of `Data`.
    prior : type
        The subclass of `Component`.

    Returns
    -------
    callable
        A decorator for a function that maps instances of `data` and `prior` to the posterior
        component and the log mean likelihood ratios, of shape (member_count, row_count).
    """
    return lambda function: CLOSED_FORMS.setdefault((data, prior), function)


def apply_bayes_identity(
    data: Data, prior: Component, posterior: Component, theta: Floats
) -> ConjugateUpdate:
    """Return `posterior` and the log of likelihood ratio * prior / posterior at `theta`.

    The identity holds at any `theta`, but is accurate only where none of the factors is extreme.
    """
    return posterior, data.log_ratio(theta) + prior.log_pdf(theta) - posterior.log_pdf(theta)
