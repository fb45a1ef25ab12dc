"""`fit_units`: from a table of raw observations to a fitted model of their units."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from priorfit import families
from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning
from priorfit.families import Family
from priorfit.models.units.batches import ColumnNames
from priorfit.models.units.frames import FrameFormat
from priorfit.models.units.likelihoods import LINKS
from priorfit.models.units.mixed_model import fit_mixed_model
from priorfit.models.units.model import UnitFit
from priorfit.models.units.observations import Observations
from priorfit.models.units.solution import Solution
from priorfit.models.units.unit_prior import fit_unit_effects, is_normal_family
from priorfit.parallel.blas import limit_blas_threads
from priorfit.validation import validate_choice


def fit_units(
    table: Any,
    value: str,
    unit: str,
    *,
    within: str | Sequence[str] | None = None,
    adjust: str | Sequence[str] | None = None,
    time: str | None = None,
    weights: str | None = None,
    exposure: str | None = None,
    se: str | None = None,
    likelihood: str = "auto",
    family: str | Family = "auto",
    local_labels: bool = False,
) -> UnitFit:
    """Estimate the effect of each unit from a table with a row for each observation.

    The link of a row's expected value is the sum of an intercept, its `adjust` terms, a normal
    effect for each `within` level, the unit's effect, and with `time` a stationary AR(1) drift.

    Parameters
    ----------
    table : data frame, dict of columns, or batches of either
        A pandas or Polars frame, or a dict. For a table that does not fit in memory, pass a
        re-iterable object that yields its batches, or a function that returns a new iterator over
        them. Normal values take up to three passes, and other likelihoods about ten.
    value : str
        The column of observations. Binary values may be words: yes and no, Y and N, true and false.
    unit : str
        The column of unit labels.
    within : str or list of str, optional
        The columns of the units' parents, from the innermost level to the outermost.
    adjust : str or list of str, optional
        Columns whose coefficients are estimated jointly with the effects. Text and categorical
        columns are factors, and dates are days. A column that is constant, or determined by others,
        is left out.
    time : str, optional
        A column of numbers or dates. Each distinct value is a period; spacing may be irregular.
    weights : str, optional
        A column of precision weights: a row's variance is inversely proportional to its weight.
        Under the binomial likelihood it is the number of trials, and the value is a proportion.
    exposure : str, optional
        A column of exposures for counts: a row's expected count is proportional to it.
    se : str, optional
        A column of known standard errors of normal values, as in the Fay-Herriot model.
    likelihood : {"auto", "normal", "binomial", "poisson", "gamma"}, default "auto"
        The distribution of an observation. Their links are the identity, logit, log and log.
        Overdispersed counts become negative binomial. "auto" selects "poisson" if there is an
        `exposure`; "binomial" if every value is 0 or 1; "poisson" for unweighted, right-skewed
        whole numbers that include 0 and many values up to 10; "gamma" for other right-skewed
        amounts, zeros included, whose standard deviation follows their mean, unless `family` is
        "normal"; and otherwise "normal".
    family : str or Family, default "auto"
        The family of the prior of the units' effects. "normal" gives the classical mixed model, in
        which all units share one noise variance.
    local_labels : bool, default False
        Whether labels repeat under different parents, as classes 1, 2 and 3 do in every school. If
        False, a label under two parents is an error.

    Returns
    -------
    UnitFit
        The model. A row with a missing value is excluded, with a warning.

    Raises
    ------
    InputError
        If a column is absent or invalid, a unit has two parents, the `adjust` columns determine
        the unit, or no unit has repeated observations from which to estimate the noise.

    Examples
    --------
    >>> import priorfit as pf
    >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
    >>> fit = pf.fit_units(table, value="sales", unit="shop", family="normal")
    >>> fit.posterior().mean().round(2)
    array([2.25, 6.  , 9.75])
    """
    singles = {"time": time, "weights": weights, "exposure": exposure, "se": se}
    given = {argument: name for argument, name in singles.items() if name is not None}
    for argument, name in {"value": value, "unit": unit, **given}.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"{argument} must be the name of a column, but it is {name!r:.60}")
    levels = (unit, *_validate_names("within", within))
    names = ColumnNames(value, levels, _validate_names("adjust", adjust), **singles)
    validate_choice("likelihood", likelihood, "auto", *LINKS)
    _validate_precision(names, likelihood)
    if not isinstance(family, Family):
        validate_choice("family", family, *families.names())
    observations = Observations(table, names, likelihood, bool(local_labels))
    is_classical = is_normal_family(family)
    may_be_amounts = (
        likelihood == "auto" and observations.likelihood == "normal" and not is_classical
    )
    with limit_blas_threads():
        if may_be_amounts and observations.has_multiplicative_noise():
            observations.likelihood = "gamma"
        model = fit_mixed_model(observations, is_classical)
        if model.has_skewed_noise:
            pilot = Solution(*fit_unit_effects(model, family)).build_source(is_adjusted=False)
            model = model.correct_location_bias(pilot.compute_moments()[0])
        model, effects = fit_unit_effects(model, family)
    census = observations.census
    if census.incomplete_count or census.weightless_count:
        model = replace(
            model, notes=(*model.notes, f"not all used: {observations.describe_rows()}")
        )
    if census.incomplete_count:
        message = f"rows with missing values are excluded: {observations.describe_rows()}"
        warnings.warn(message, MissingRowsWarning, stacklevel=2)
    frame_format = FrameFormat(observations.is_pandas, observations.dtypes)
    result = UnitFit(names, observations.adjustment, Solution(model, effects), frame_format)
    if not result.converged:
        subject = "the units' prior" if model.converged else "the variance components"
        warnings.warn(f"the fit of {subject} did not converge", ConvergenceWarning, stacklevel=2)
    return result


def _validate_names(argument: str, names: str | Sequence[str] | None) -> tuple[str, ...]:
    if names is None or isinstance(names, str):
        return () if names is None else (names,)
    if not hasattr(names, "__iter__") or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be a list of column names, but it is {names!r:.60}")
    return tuple(names)


def _validate_precision(names: ColumnNames, likelihood: str) -> None:
    if names.exposure is not None and likelihood not in ("auto", "poisson"):
        raise InputError(f"exposure needs the poisson likelihood, not {likelihood}: pass weights")
    if names.se is not None and likelihood not in ("auto", "normal"):
        raise InputError(f"se needs the normal likelihood, not {likelihood}")
    if names.weights is not None and likelihood == "poisson":
        raise InputError("the poisson likelihood takes exposure, not weights")
