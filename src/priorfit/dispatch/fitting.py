"""`pf.fit`, which selects the estimator by the kind of data."""

from typing import TYPE_CHECKING, Any, overload

from priorfit.data import Data
from priorfit.data.dask_data import DaskData
from priorfit.design.labels import is_library_instance
from priorfit.families.base import Family
from priorfit.fitting import estimation
from priorfit.fitting.model import Fit
from priorfit.priors import Prior

if TYPE_CHECKING:
    from priorfit.multivariate import MultivariateFit, MultivariateNormal


@overload
def fit(
    data: Data,
    family: str | Family = ...,
    *,
    covariates: Any = ...,
    vary: str = ...,
    start: Fit | Prior | None = ...,
    check_selection: bool = ...,
) -> Fit: ...


@overload
def fit(data: "MultivariateNormal", family: str | Family = ...) -> "MultivariateFit": ...


def fit(
    data: Any,
    family: str | Family = estimation.DEFAULT_FAMILY,
    *,
    covariates: Any = None,
    vary: str = "both",
    start: Fit | Prior | None = None,
    check_selection: bool = True,
) -> "Fit | MultivariateFit":
    template = data.template if isinstance(data, DaskData) else data
    options: dict[str, Any] = {"covariates": covariates, "start": start}
    if is_library_instance(template, "priorfit.multivariate.data", "MultivariateNormal"):
        from priorfit.multivariate.estimation import fit_multivariate

        estimation.validate_vary(vary)
        return fit_multivariate(data, family, **options)
    options |= {"vary": vary, "check_selection": check_selection}
    if is_library_instance(data, "priorfit.models.linear_models.results", "ModeratedContrast"):
        from priorfit.models.linear_models.prior_fitting import fit_contrast_prior

        return fit_contrast_prior(data, family, **options)
    return estimation.fit(data, family, **options)


fit.__doc__ = estimation.fit.__doc__
