"""The model of a prior that varies by row: a base prior and its linear predictors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.covariates.columns import Covariates
from priorfit.covariates.predictor import Basis, LinearPredictor, Term
from priorfit.covariates.transform import LINKS, PRECISION_ARGUMENTS, LocationScaleTransform
from priorfit.data import Data
from priorfit.data.columns import to_float64
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.numerics.links import IDENTITY_LINK
from priorfit.posteriors.prior_uncertainty import PriorUncertainty
from priorfit.priors import Discrete, Mixture, Prior
from priorfit.validation import validate_number

# Bounds on the absolute log scale factor, for estimates and for counts, and on the absolute shift
# for counts. They keep every product finite, however far a new row is from the fitted rows.
_MAX_LOG_SCALE = 80.0
_MAX_COUNT_LOG_SCALE = 2.0
_MAX_COUNT_SHIFT = 60.0


@dataclass(frozen=True)
class SpikeMixture:
    """A prior with mass `null_proportion` at the null, and otherwise tau from `non_null_prior`."""

    null_proportion: float
    non_null_prior: Prior

    def __post_init__(self) -> None:
        if (
            not isinstance(self.non_null_prior, Prior)
            or not 0 <= validate_number("null_proportion", self.null_proportion) <= 1
        ):
            raise InputError(
                "expected a null_proportion in [0, 1] and a Prior, "
                f"got {self.null_proportion!r} and {type(self.non_null_prior).__name__}"
            )


class Bases(NamedTuple):
    """The terms of each predictor of a `CovariateModel`, evaluated on the same rows."""

    location: Basis
    scale: Basis
    #: None if the null logit has no term.
    null_logit: Basis | None = None


@dataclass(frozen=True, eq=False)
class CovariateModel:
    """link(theta) = pivot + location + exp(scale) * (link(tau) - pivot), for tau of `base_prior`.

    With probability `null_proportion` a row is instead exactly null, and `null_logit` is added to
    the logit of that probability. `guard` is an alternative prior with the largest null proportion
    that the data allow.
    """

    likelihood: str
    #: The names of all covariates passed to the fit, in order, including those without a term.
    columns: tuple[str, ...]
    base_prior: Prior
    pivot: float
    location: LinearPredictor = field(default_factory=LinearPredictor)
    scale: LinearPredictor = field(default_factory=LinearPredictor)
    null_proportion: float = 0.0
    prior_uncertainty: PriorUncertainty | None = None
    guard: SpikeMixture | None = None
    #: Its terms are functions of precision, splines or factors, and its intercept is 0.
    null_logit: LinearPredictor = field(default_factory=LinearPredictor)

    @property
    def precision_column(self) -> str:
        """The name under which a row's precision is a covariate."""
        return get_precision_column(self.likelihood)

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms of all predictors."""
        return (*self.location.terms, *self.scale.terms, *self.null_logit.terms)

    @cached_property
    def required_columns(self) -> list[str]:
        """The covariates that have a term."""
        term_columns = {term.column for term in self.terms}
        return [name for name in self.columns if name in term_columns]

    @cached_property
    def uses_precision(self) -> bool:
        """Whether a row's precision has a term."""
        return any(term.column not in self.columns for term in self.terms)

    def build_bases(self, data: Data, covariates: Covariates) -> Bases:
        """Evaluate the terms of each predictor on `data` and `covariates`."""
        columns = add_precision_column(data, covariates) if self.uses_precision else covariates
        return Bases(
            self.location.build_basis(columns, len(data)),
            self.scale.build_basis(columns, len(data)),
            self.null_logit.build_basis(columns, len(data)) if self.null_logit.terms else None,
        )

    def compute_transform(self, bases: Bases) -> LocationScaleTransform:
        """Return each row's transform from tau to theta."""
        shift = self.location.compute_values(bases.location)
        log_scale = self.scale.compute_values(bases.scale)
        transform = self.build_transform(shift, log_scale)
        if not self.null_logit.terms:
            return transform
        assert bases.null_logit is not None
        return replace(transform, null_offset=self.null_logit.compute_values(bases.null_logit))

    @cached_property
    def typical_transform(self) -> LocationScaleTransform:
        """The transform of a row whose every term is 0."""
        intercepts = self.location.coefficients[0], self.scale.coefficients[0]
        return self.build_transform(*map(np.asarray, intercepts))

    def build_prior(self, transform: LocationScaleTransform) -> Prior:
        """Return the prior of theta for the one row that has `transform`."""
        prior, proportion = transform.transform_prior(self.base_prior), self.null_proportion
        if proportion and transform.null_offset:
            proportion = special.expit(
                special.logit(proportion) + transform.null_offset.item()
            ).item()
        return (
            Mixture([Discrete([0]), prior], [proportion, 1 - proportion]) if proportion else prior
        )

    def build_transform(self, shift: Floats, log_scale: Floats) -> LocationScaleTransform:
        """Return the transform with `shift` and `log_scale` clipped to their bounds."""
        link, max_log_scale = LINKS[self.likelihood], _MAX_LOG_SCALE
        if link is not IDENTITY_LINK:
            shift = np.clip(shift, -_MAX_COUNT_SHIFT, _MAX_COUNT_SHIFT)
            max_log_scale = _MAX_COUNT_LOG_SCALE
        scale_factor = np.exp(np.clip(log_scale, -max_log_scale, max_log_scale))
        return LocationScaleTransform(link, self.pivot, np.asarray(shift), np.asarray(scale_factor))


def get_precision_column(likelihood: str) -> str:
    """Return the name of the precision covariate of `likelihood`, such as "log se"."""
    return f"log {PRECISION_ARGUMENTS[likelihood]}"


def add_precision_column(data: Data, covariates: Covariates) -> Covariates:
    """Return `covariates` with the precision covariate added, unless a column has its name."""
    with np.errstate(divide="ignore"):
        log_precision = np.log(to_float64(data.columns[PRECISION_ARGUMENTS[data.name]]))
    return {
        get_precision_column(data.name): np.broadcast_to(log_precision, len(data)),
        **covariates,
    }
