"""The `Family` base class, the result of fitting a family, and lookup by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.posteriors.prior_uncertainty import PriorUncertainty
from priorfit.priors import Prior
from priorfit.solvers.result import SolverResult


@add_summary_display
@dataclass(frozen=True)
class Optimum:
    """The optimal prior of a family, with the convergence status of its fit.

    Attributes
    ----------
    prior : Prior
        The fitted prior.
    converged : bool, default True
        Whether the search met its tolerance.
    gap : float, optional
        An upper bound on the log-likelihood that remains to be gained.
    doubt : object, optional
        The estimation error of `prior`, if the family computes it. Posteriors allow for it.
    notes : tuple of str, default ()
        Short lines for the summary of the fit.
    solver_result : SolverResult, optional
        The status and iteration count of the solver, with `prior` as its parameters. None if no
        iteration was needed.

    Examples
    --------
    >>> import priorfit as pf
    >>> Optimum(pf.priors.Normal(0, 1)).converged
    True
    """

    prior: Prior
    converged: bool = True
    gap: float | None = None
    doubt: PriorUncertainty | None = None
    notes: tuple[str, ...] = ()
    solver_result: SolverResult[Prior] | None = None

    @classmethod
    def from_solver_result(
        cls, prior: Prior, result: SolverResult[Any] | None, **fields: Any
    ) -> "Optimum":
        """Build an optimum whose `converged` follows from the status of a solver.

        Parameters
        ----------
        prior : Prior
            The prior that the solver's parameters describe.
        result : SolverResult or None
            The solver's result, or None for a closed form.
        **fields
            `gap`, `doubt` or `notes`.

        Returns
        -------
        Optimum
            Its `solver_result` has `prior` as parameters, and holds no working arrays.

        Examples
        --------
        >>> import priorfit as pf
        >>> from priorfit.solvers.result import SolverStatus
        >>> result = SolverResult(1.0, -3.5, SolverStatus.STALLED, 7)
        >>> Optimum.from_solver_result(pf.priors.Normal(0, 1), result).converged
        False
        """
        if result is None:
            return cls(prior, **fields)
        gap = None if result.optimality_gap is None else float(result.optimality_gap)
        summary = SolverResult(
            prior, float(result.objective_value), result.status, result.iteration_count, gap
        )
        return cls(prior, result.converged, solver_result=summary, **fields)

    def include_solver_result(self, result: SolverResult[Any] | None) -> "Optimum":
        """Account for another search on which this optimum depends.

        Parameters
        ----------
        result : SolverResult or None
            The result of that search, such as an outer loop.

        Returns
        -------
        Optimum
            This optimum, with the status and iteration count of `result` if that did not converge.

        Examples
        --------
        >>> import priorfit as pf
        >>> from priorfit.solvers.result import SolverStatus
        >>> result = SolverResult(1.0, -3.5, SolverStatus.STALLED, 7)
        >>> Optimum(pf.priors.Normal(0, 1)).include_solver_result(result).converged
        False
        """
        if result is None or result.converged:
            return self
        summary = Optimum.from_solver_result(self.prior, result).solver_result
        return replace(self, converged=False, solver_result=summary)

    def __str__(self) -> str:
        entries = {"prior": self.prior, "converged": self.converged, "gap": self.gap}
        return format_summary("Optimal prior of a family", entries)


@dataclass(frozen=True)
class Family(ABC):
    """A set of priors to search.

    A subclass is a frozen dataclass. Its fields are its options, each with a default: a number,
    a string, a tuple, a prior or None. Defining the subclass registers it under its `name`.

    Attributes
    ----------
    name : str
        The name by which `pf.fit`, the command line and model files refer to the family.
    likelihoods : tuple of str or None
        The names of the supported likelihoods, or None for all.

    Examples
    --------
    >>> import priorfit as pf
    >>> isinstance(pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").family, Family)
    True
    """

    name: ClassVar[str]
    likelihoods: ClassVar[tuple[str, ...] | None] = None
    #: The registered subclasses, by name.
    registry: ClassVar[dict[str, type["Family"]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Family.registry[cls.name] = cls

    @abstractmethod
    def maximise(self, rows: Data) -> Optimum:
        """Find the prior of this family that maximises its objective, usually the likelihood.

        Parameters
        ----------
        rows : Data
            Compressed rows, all informative and of positive weight.

        Returns
        -------
        Optimum
            The fitted prior and its convergence status.

        Examples
        --------
        >>> import priorfit as pf
        >>> rows = pf.data.summarise(pf.Normal([-2.0, 8.0], se=3)).rows()
        >>> print(pf.families.Normal().maximise(rows).prior)
        Normal(mean=3, sd=4)
        """

    def refit_prior(self, rows: Data, initial_prior: Prior) -> Optimum:
        """Fit the family from a warm start. By default the start is ignored.

        An override must reach the optimum of `maximise`, within its tolerance, from any start.

        Parameters
        ----------
        rows : Data
            Compressed rows, as for `maximise`.
        initial_prior : Prior
            Usually the prior of an earlier fit, but it need not belong to the family.

        Returns
        -------
        Optimum
            The best prior for `rows`.

        Examples
        --------
        >>> import priorfit as pf
        >>> rows = pf.data.summarise(pf.Normal([-2.0, 8.0], se=3)).rows()
        >>> print(pf.families.Normal().refit_prior(rows, pf.priors.Normal(0, 5)).prior)
        Normal(mean=3, sd=4)
        """
        return self.maximise(rows)

    def bounds(self, data: Data) -> tuple[float, float]:
        """Return an interval that contains the support of every prior of the family.

        Parameters
        ----------
        data : Data
            The observations. By default the interval is their `support`.

        Returns
        -------
        tuple of float
            The lower and upper bounds of theta, which may be infinite.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.families.Gamma().bounds(pf.Normal([1.0], se=1))
        (0.0, inf)
        """
        return data.support

    @classmethod
    def suits(cls, data: Data) -> bool:
        """Check whether the family can be fitted to `data`.

        Parameters
        ----------
        data : Data
            The observations.

        Returns
        -------
        bool
            True if `likelihoods` includes their likelihood and `objection` returns None.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.families.Beta.suits(pf.Poisson([1, 2]))
        False
        """
        is_supported = cls.likelihoods is None or data.name in cls.likelihoods
        return is_supported and cls.objection(data) is None

    @classmethod
    def objection(cls, data: Data) -> str | None:
        """Return the reason why the family cannot be fitted to rows of a supported likelihood.

        Parameters
        ----------
        data : Data
            The observations.

        Returns
        -------
        str or None
            A clause for the error message, or None if the rows are acceptable.

        Examples
        --------
        >>> import priorfit as pf
        >>> "same exposure" in pf.families.Hellinger.objection(pf.Poisson([1, 2], [1, 3]))
        True
        """
        return None


@dataclass(frozen=True)
class WarmStartFamily(Family):
    """A family whose cold and warm starts share one method, `fit_prior`."""

    @abstractmethod
    def fit_prior(self, rows: Data, initial_prior: Prior | None) -> Optimum:
        """Fit the family, from a warm start or a cold one.

        Parameters
        ----------
        rows : Data
            Compressed rows, as for `maximise`.
        initial_prior : Prior or None
            The warm start, as for `refit_prior`, or None for a cold start.

        Returns
        -------
        Optimum
            The fitted prior and its convergence status.

        Examples
        --------
        >>> import priorfit as pf
        >>> rows = pf.data.summarise(pf.Normal([-2.0, 8.0], se=3)).rows()
        >>> print(pf.families.Normal().fit_prior(rows, None).prior)
        Normal(mean=3, sd=4)
        """

    def maximise(self, rows: Data) -> Optimum:
        return self.fit_prior(rows, None)

    def refit_prior(self, rows: Data, initial_prior: Prior) -> Optimum:
        # A warm start must not bypass the `maximise` of a subclass.
        if type(self).maximise is not WarmStartFamily.maximise:
            return self.maximise(rows)
        return self.fit_prior(rows, initial_prior)


def fit_family(family: Family, rows: Data, initial_prior: Prior | None) -> Optimum:
    """Fit `family` to compressed `rows`, from a warm start unless `initial_prior` is None."""
    if initial_prior is None:
        return family.maximise(rows)
    return family.refit_prior(rows, initial_prior)


def names() -> list[str]:
    """List the names of all registered families.

    Returns
    -------
    list of str
        The names that `pf.fit` accepts, in alphabetical order.

    Examples
    --------
    >>> "npmle" in names()
    True
    """
    return sorted(Family.registry)


def resolve_family(family: str | Family | type[Family], data: Data) -> Family:
    """Convert a name, class or instance to a family; raise `InputError` unless it suits `data`."""
    if isinstance(family, str) and family in Family.registry:
        family = Family.registry[family]()
    if isinstance(family, type) and issubclass(family, Family):
        family = family()
    if isinstance(family, Family) and family.suits(data):
        return family
    supported_names = ", ".join(name for name in names() if Family.registry[name].suits(data))
    if not isinstance(family, Family):
        raise InputError(
            f"unknown family {family!r}: for {data.name} data choose from {supported_names}"
        )
    if reason := family.objection(data):
        raise InputError(
            f"the {family.name} family does not fit these data: {reason}; "
            f"choose from {supported_names}"
        )
    raise InputError(
        f"the {family.name} family does not fit {data.name} data: choose from {supported_names}"
    )


def validate_options(family: Family, **validators: Callable[[str, Any], Any]) -> None:
    """Replace each named option of `family`, unless it is None, by its validator's result.

    The validators return canonical types, so that a family equals its saved and loaded copy.
    """
    for name, validate_option in validators.items():
        if getattr(family, name) is not None:
            object.__setattr__(family, name, validate_option(name, getattr(family, name)))
