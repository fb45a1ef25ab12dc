"""`fit_arms` and its result."""

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit import markup
from priorfit.data import Data, Normal
from priorfit.errors import InputError
from priorfit.families import Auto, Family
from priorfit.families.base import resolve_family
from priorfit.fitting.estimation import DEFAULT_FAMILY, fit
from priorfit.fitting.model import Fit
from priorfit.fitting.serialisation.document import Record, iterate_document_blocks, write_document
from priorfit.models.arms.dependence import (
    LiftMoments,
    compute_estimate_correlations,
    estimate_lift_moments,
)
from priorfit.models.arms.lifts import BASELINES, LIKELIHOODS, Lifts, compute_lifts
from priorfit.models.arms.posterior import ArmsPosterior, describe_lifts
from priorfit.posteriors.decisions.totals import PriorOrigin
from priorfit.priors import Prior
from priorfit.validation import validate_choice, validate_integer

# `fit` takes weights with a smaller sum for proportions that were passed by mistake.
_MIN_TOTAL_WEIGHT = 2.001
_BASELINE_ARGUMENTS = {
    "control": "control=",
    "implicit_control": "control_se=",
    "average": "neither control= nor control_se=",
}


@markup.add_summary_display
@dataclass(frozen=True, eq=False)
class ArmsFit:
    """The prior of the lifts of arms, with their dependence. `fit_arms` and `load` return it.

    Attributes
    ----------
    lift_fit : Fit
        The fit of the prior to the estimated lifts, without its rows.
    likelihood : {"normal", "binomial", "poisson"}
        The likelihood of the arms.
    baseline : {"control", "implicit_control", "average"}
        What the lifts are measured against: a control arm, a control that has no row, or the
        average arm of the test.
    moments : LiftMoments
        The `mean` and `variance` of the true lifts, and their `correlation` within a test.
    test_count : int
        The number of fitted tests.
    effective_row_count : int
        The number of independent lifts that the fitted ones are worth.

    Examples
    --------
    >>> import priorfit as pf
    >>> arms = pf.Binomial([50, 90, 60, 31], trials=1000)
    >>> fit = pf.fit_arms(arms, ["a", "a", "b", "b"], control="first", family="normal")
    >>> fit.baseline, fit.test_count
    ('control', 2)
    """

    lift_fit: Fit
    likelihood: str
    baseline: str
    moments: LiftMoments
    test_count: int
    effective_row_count: int
    _lifts: Lifts | None = None

    def __post_init__(self) -> None:
        validate_choice("likelihood", self.likelihood, *LIKELIHOODS)
        validate_choice("baseline", self.baseline, *BASELINES)
        validate_integer("test_count", self.test_count)
        validate_integer("effective_row_count", self.effective_row_count)
        if self.lift_fit.likelihood != Normal.name or self.lift_fit.dependence is not None:
            raise InputError("the fit of the lifts must be for normal data, without covariates")

    @property
    def prior(self) -> Prior:
        """The fitted distribution of the true lifts."""
        return self.lift_fit.prior

    def posterior(
        self,
        new_data: Data | None = None,
        test_index: Any = None,
        *,
        control: Any = None,
        control_se: ArrayLike | None = None,
    ) -> ArmsPosterior:
        """Compute the joint posterior of the lifts of the fitted arms, or of new tests.

        Parameters
        ----------
        new_data : Data, optional
            All arms of some tests. The default is the fitted arms.
        test_index, control, control_se : optional
            For `new_data`, as in `fit_arms`.

        Returns
        -------
        ArmsPosterior

        Examples
        --------
        >>> import priorfit as pf
        >>> arms = pf.Binomial([50, 90, 60, 30], trials=1000)
        >>> fit = pf.fit_arms(arms, ["a", "a", "b", "b"], control="first")
        >>> fit.posterior(pf.Binomial([40, 80], 1000), ["c", "c"], control="first").decide()
        array([False,  True])
        """
        if new_data is not None:
            lifts = compute_lifts(new_data, test_index, control, control_se)
            if (new_data.name, lifts.baseline) != (self.likelihood, self.baseline):
                raise InputError(
                    f"the model was fitted to {self.likelihood} data with "
                    f"{_BASELINE_ARGUMENTS[self.baseline]}, but these are {new_data.name} data "
                    f"with {_BASELINE_ARGUMENTS[lifts.baseline]}"
                )
        elif any(argument is not None for argument in (test_index, control, control_se)):
            raise InputError("test_index, control and control_se describe new_data, which is None")
        elif self._lifts is None:
            raise InputError(
                "a loaded model holds no rows: pass them, as in fit.posterior(data, test_index)"
            )
        else:
            lifts = self._lifts
        source = self.lift_fit.posterior(lifts.data).source
        origin = PriorOrigin(
            self.effective_row_count,
            self.lift_fit.family.name == Auto.name,
            has_independent_rows=False,
        )
        return ArmsPosterior(lifts, source, self.moments, origin, self.likelihood != Normal.name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without its rows, to a JSON file that `load` reads.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import priorfit as pf
        >>> fit = pf.fit_arms(pf.Poisson([5, 9, 6, 3]), ["a", "a", "b", "b"], family="normal")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(pathlib.Path(directory, "arms.json"))
        """
        write_document(path, self.json_blocks())

    def to_json(self) -> str:
        """Return the text of the model file.

        Returns
        -------
        str

        Examples
        --------
        >>> import priorfit as pf
        >>> fit = pf.fit_arms(pf.Poisson([5, 9, 6, 3]), ["a", "a", "b", "b"], family="normal")
        >>> '"arms"' in fit.to_json()
        True
        """
        return "".join(self.json_blocks())

    def json_blocks(self) -> Iterator[str]:
        """Iterate over the text of the model file in blocks.

        Returns
        -------
        iterator of str

        Examples
        --------
        >>> import priorfit as pf
        >>> fit = pf.fit_arms(pf.Poisson([5, 9, 6, 3]), ["a", "a", "b", "b"], family="normal")
        >>> next(fit.json_blocks())[0]
        '{'
        """
        arms = {
            "likelihood": self.likelihood,
            "baseline": self.baseline,
            "moments": asdict(self.moments),
            "test_count": self.test_count,
            "effective_row_count": self.effective_row_count,
        }
        return iterate_document_blocks(arms=arms, fit=self.lift_fit.record())

    def __str__(self) -> str:
        low, median, high = self.prior.quantile([0.05, 0.5, 0.95])
        entries = {
            "lifts": describe_lifts(self.baseline, self.likelihood != Normal.name),
            "fitted": f"{self.lift_fit.n_fitted:,} lifts in {self.test_count:,} tests, "
            f"worth {self.effective_row_count:,} independent ones",
            "prior": f"median {median:.4g}, 90% within [{low:.4g}, {high:.4g}]",
        }
        if self.baseline != "average":
            entries["correlation"] = f"{self.moments.correlation:.2f} between a test's true lifts"
        if notes := self.lift_fit.notes:
            entries["notes"] = "; ".join(notes)
        title = f"{self.lift_fit.family.name} prior for the lifts of {self.likelihood} arms"
        return markup.format_summary(title, entries)


def fit_arms(
    data: Data,
    test_index: Any,
    control: Any = None,
    *,
    control_se: ArrayLike | None = None,
    family: str | Family = DEFAULT_FAMILY,
) -> ArmsFit:
    """Fit a prior to the lifts of arms, allowing for the baseline that each test's arms share.

    For `Normal` data a lift is a difference. For counts it is the natural logarithm of a ratio of
    rates, which is close to the relative lift if that is small.

    Parameters
    ----------
    data : Binomial, Poisson or Normal
        One row for each arm. With `control_se`, one `Normal` row for each lift.
    test_index : array_like of shape (row_count,)
        The label of each arm's test. A row without one is missing.
    control : array_like of bool or "first", optional
        Marks one arm of each test as its control; "first" marks its first row. By default there is
        no control, and a lift is measured against the test's average arm.
    control_se : float or array_like of shape (row_count,), optional
        If the rows are already lifts against a shared control, the standard error that the control
        contributes to each. The `se` of `data` includes it.
    family : str or Family, default "auto"
        The family of the lifts' prior. It does not vary with their precision.

    Returns
    -------
    ArmsFit

    Examples
    --------
    >>> import priorfit as pf
    >>> arms = pf.Binomial([50, 52, 90, 60, 31, 33], trials=1000)
    >>> fit = pf.fit_arms(arms, ["a", "a", "a", "b", "b", "b"], control="first")
    >>> fit.posterior().select_best().chosen
    {'a': 2, 'b': 3}
    """
    lifts = compute_lifts(data, test_index, control, control_se)
    rows, is_informative = lifts.data, lifts.is_informative
    if not is_informative.any():
        raise InputError(
            "no test in test_index has a usable lift: that needs two arms with data and, "
            "for counts, at least one event"
        )
    family = resolve_family(family, rows)
    if isinstance(family, Auto):
        # Refinement changes a row's precision, and the errors of counts do not share their noise.
        correct_errors = family.correct_errors and isinstance(data, Normal)
        family = replace(family, by_precision=False, correct_errors=correct_errors)
    # The weights of this composite likelihood keep dependent rows from overstating the evidence.
    weights = 1 / lifts.compute_design_effects(lifts.control_shares)
    if is_informative.sum() > 1:
        weights *= max(1, _MIN_TOTAL_WEIGHT / weights[is_informative].sum())
    lift_fit = fit(
        Normal(rows.estimate(), rows.width(), weights=weights), family, check_selection=False
    )
    lift_fit = lift_fit.without_rows(lift_fit.log_likelihood)
    source = lift_fit.posterior(rows).source
    moments = estimate_lift_moments(lifts, source.data, source.compute_moments())
    design_effects = lifts.compute_design_effects(compute_estimate_correlations(lifts, moments))
    effective_count = max(round(float(np.sum(1 / design_effects[is_informative]))), 1)
    test_count = int(np.count_nonzero(np.bincount(lifts.tests.codes[is_informative])))
    return ArmsFit(lift_fit, data.name, lifts.baseline, moments, test_count, effective_count, lifts)


def decode_arms_fit(document: Record, decode_fit: Callable[[Record], Fit]) -> ArmsFit:
    """Invert `ArmsFit.json_blocks`. `decode_fit` decodes the document's "fit" entry."""
    arms = document.get_record("arms")
    record = arms.get_record("moments")
    values = {key: record.get_number(key) for key in ("mean", "variance", "correlation")}
    return arms.construct(
        ArmsFit,
        lift_fit=decode_fit(document.get_record("fit")),
        likelihood=arms.get_value("likelihood", str),
        baseline=arms.get_value("baseline", str),
        moments=record.construct(LiftMoments, **values),
        test_count=arms.get_value("test_count", int),
        effective_row_count=arms.get_value("effective_row_count", int),
    )
