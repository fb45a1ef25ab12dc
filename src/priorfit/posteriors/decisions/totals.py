"""The total of theta over selected rows, with an interval that includes the prior's error.

The variance of a total is the sum of the rows' posterior variances, plus the variance that the
estimation error of the prior gives to the sum of their means (see `prior_perturbation`). Every
ingredient is a sum over rows, so partitions of a table can be processed separately.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit import markup
from priorfit.data.base import Data, Kind
from priorfit.data.columns import reject_rows
from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.posteriors.arguments import validate_row_selection, validate_row_values
from priorfit.posteriors.decisions.location_correction import (
    LocationSums,
    compute_location_gradient,
    compute_location_sums,
)
from priorfit.posteriors.decisions.prior_perturbation import KernelGrid
from priorfit.posteriors.evaluator import compute_interval_probabilities
from priorfit.posteriors.sources import FixedPriorSource, PosteriorSource

# Rows per block, which bounds the memory of their temporary arrays and design matrices.
_BLOCK_ROW_COUNT = 1 << 19
# The number of rows that represent the precision of the fitted ones.
_MAX_REFERENCE_ROWS = 1 << 14
# Above this skewness, that of an exponential distribution, a gamma density is unbounded and its
# short tail ends too near the mean. Below the minimum, gamma quantiles lose precision.
_MIN_SKEWNESS, _MAX_SKEWNESS = 1e-4, 2.0


class PriorOrigin(NamedTuple):
    """How a prior was estimated.

    Attributes
    ----------
    row_count : int
        The number of fitted rows.
    is_averaged : bool
        Whether the prior is an average over its own uncertainty, as under `auto`.
    get_fitted_source : callable or None
        Returns the source of the fitted rows. If None, the posterior's own rows represent them.
    has_independent_rows : bool
        Whether the rows are independent given the prior, as `location_correction` requires.
    """

    row_count: int
    is_averaged: bool
    get_fitted_source: Callable[[], PosteriorSource] | None = None
    has_independent_rows: bool = True


def infer_prior_origin(source: PosteriorSource) -> PriorOrigin | None:
    """Return None for a known prior, and otherwise the origin of one fitted to `source`'s rows."""
    return None if type(source) is FixedPriorSource else PriorOrigin(source.data.n_fitted, False)


@markup.add_summary_display
@dataclass(frozen=True)
class Total:
    """The total effect of selected rows. `Posterior.estimate_total` returns it.

    Attributes
    ----------
    mean : float
        The sum of the rows' posterior means or, if `is_compounded`, their compounded effect.
    lower, upper : float
        The interval, which includes the estimation error of a fitted prior.
    level : float
        The interval's coverage probability.
    sd : float
        The standard deviation of the total or, if `is_compounded`, of log(1 + total).
    naive : float
        The same total of the raw estimates, which selection by their results biases.
    row_count : int
        The number of selected rows that are in the total.
    missing_count : int
        The number of selected rows that are excluded because they have no posterior.
    is_compounded : bool
        Whether the total is a product of relative lifts, minus 1, instead of a sum.

    Examples
    --------
    >>> import priorfit as pf
    >>> post = pf.posterior(pf.Normal([2.0, 4.0], se=1), pf.priors.Normal(0, 1))
    >>> total = post.estimate_total()
    >>> round(total.mean, 2), total.naive
    (3.0, 6.0)
    """

    mean: float
    lower: float
    upper: float
    level: float
    sd: float
    naive: float
    row_count: int
    missing_count: int
    is_compounded: bool

    def __str__(self) -> str:
        entries = {
            "mean": f"{self.mean:.4g}",
            f"{100 * self.level:.6g}% interval": f"[{self.lower:.4g}, {self.upper:.4g}]",
            "naive": f"{self.naive:.4g} (from the raw estimates, without shrinkage)",
        }
        if self.missing_count:
            entries["excluded as missing"] = f"{self.missing_count:,} of the selected rows"
        kind = "Compounded effect" if self.is_compounded else "Total effect"
        noun = "row" if self.row_count == 1 else "rows"
        return markup.format_summary(f"{kind} of {self.row_count:,} selected {noun}", entries)


class Selection(NamedTuple):
    """The increasing indices of the selected rows, and a multiplier for each."""

    indices: Indices
    multipliers: Floats


def validate_multipliers(
    is_selected: ArrayLike | slice | None, multipliers: ArrayLike | None, data: Data
) -> Selection:
    """Return the rows of `data` that `is_selected` selects, with their `multipliers`."""
    indices = validate_row_selection(
        slice(None) if is_selected is None else is_selected, data, "is_selected"
    )
    indices = np.sort(indices, kind="stable")
    if len(repeated := indices[1:][indices[1:] == indices[:-1]]):
        raise InputError(
            f"is_selected has the row index {repeated[0]} more than once: pass distinct indices, "
            "or convert a column of 0 and 1 to a mask with .astype(bool)"
        )
    values = validate_row_values("multipliers", 1.0 if multipliers is None else multipliers, data)
    if not values.ndim:
        reject_rows("multipliers", "must be finite", lambda v: ~np.isfinite(v), values)
    selected = np.broadcast_to(values, len(data))[indices]
    is_invalid = ~np.isfinite(selected)
    if (
        is_invalid.any()
        and (is_invalid := is_invalid & (data.row_kinds()[indices] != Kind.MISSING)).any()
    ):
        row = int(indices[is_invalid][0])
        raise RowError("multipliers", row, values[row], "must be finite for a selected row")
    return Selection(indices, selected)


@dataclass(frozen=True)
class RowSums:
    """Sums over selected rows. For a compounded total they are on the scale of log(1 + total)."""

    mean: float = 0.0
    #: The centre of the interval minus `mean`, which is nonzero only for a compounded total.
    offset: float = 0.0
    #: The estimate of the true total minus `mean`, from `location_correction`.
    correction: float = 0.0
    variance: float = 0.0
    third_cumulant: float = 0.0
    naive: float = 0.0
    #: The bounds on the total that follow from the range of theta.
    minimum: float = 0.0
    maximum: float = 0.0
    row_count: int = 0
    missing_count: int = 0

    def __add__(self, other: "RowSums") -> "RowSums":
        names = [field.name for field in fields(self)]
        return RowSums(*(getattr(self, name) + getattr(other, name) for name in names))


@dataclass(frozen=True, eq=False)
class PriorSums:
    """Sums over rows that determine the error that one fitted prior adds to a total."""

    grid: KernelGrid
    gradient: Floats
    coefficient_loadings: Floats
    #: The Fisher information of the rows that represent the fitted ones, their number and their
    #: total frequency weight.
    information: Floats
    row_count: int
    weight: float
    fitted_row_count: int
    is_averaged: bool
    #: The sum of the selected rows' standard errors, which bounds the sd that `gradient` implies.
    max_sd: float
    location: LocationSums

    def __add__(self, other: "PriorSums") -> "PriorSums":
        names = ["gradient", "coefficient_loadings", "information", "row_count", "weight"]
        names += ["max_sd", "location"]
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})

    def compute_variance(self) -> float:
        """Return the variance that the estimation error of the prior adds to the total."""
        # A fit records only its number of rows. As many rows are taken to be the fitted ones, with
        # their frequency weights. Otherwise that number is conservative for a frequency table.
        is_fitted_table = self.row_count == self.fitted_row_count
        fitted_weight = self.weight if is_fitted_table else self.fitted_row_count
        information = self.information * (fitted_weight / self.weight if self.weight else 0)
        variance = self.grid.compute_variance(
            self.gradient, information, fitted_weight, self.is_averaged
        )
        # The linear response diverges for a row in a tail where no other row is expected.
        variance = min(variance, self.max_sd * self.max_sd)
        return variance + float(self.coefficient_loadings @ self.coefficient_loadings)

    def compute_row_sums(self) -> RowSums:
        """Return the variance and the correction that the fitted prior adds to the interval."""
        correction = self.location.compute_correction(self.row_count == self.fitted_row_count)
        return RowSums(variance=self.compute_variance(), correction=correction)


@markup.add_summary_display
@dataclass(frozen=True, eq=False)
class TotalSums:
    """The additive form of a `Total`. `Posterior.compute_total_sums` returns it.

    Add the sums of partitions that share one model with ``+``, including partitions in which no
    row is selected. Use `combine_totals` for groups that have separate models.
    """

    rows: RowSums
    prior: PriorSums | None
    is_compounded: bool

    def __add__(self, other: "TotalSums") -> "TotalSums":
        first, second = self.prior, other.prior
        if self.is_compounded != other.is_compounded:
            raise InputError("cannot add totals that differ in compound")
        if first is None and second is None:
            return replace(self, rows=self.rows + other.rows)
        if first is None or second is None or not all(map(np.array_equal, first.grid, second.grid)):
            raise InputError("cannot add totals under different priors: use combine_totals")
        return TotalSums(self.rows + other.rows, first + second, self.is_compounded)

    def __str__(self) -> str:
        return str(self.estimate_total())

    def estimate_total(self, level: float = 0.95) -> Total:
        """Compute the total and its interval.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability, above 0 and below 1.

        Returns
        -------
        Total

        Examples
        --------
        >>> import priorfit as pf
        >>> post = pf.posterior(pf.Normal([2.0, 4.0], se=1), pf.priors.Normal(0, 1))
        >>> round(post.compute_total_sums().estimate_total(0.9).upper, 3)
        4.645
        """
        return combine_totals([self], level)


def combine_totals(parts: Iterable[TotalSums], level: float = 0.95) -> Total:
    """Compute the total over groups whose priors were fitted separately.

    Parameters
    ----------
    parts : iterable of TotalSums
        The sums of each group.
    level : float, default 0.95
        Coverage probability, above 0 and below 1.

    Returns
    -------
    Total

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([2.0], se=1)
    >>> posteriors = [pf.posterior(data, pf.priors.Normal(mean, 1)) for mean in (0, 4)]
    >>> round(combine_totals(post.compute_total_sums() for post in posteriors).mean, 2)
    4.0
    """
    probabilities = np.array(compute_interval_probabilities(level))
    sums, kinds = RowSums(), set()
    for part in parts:
        sums += part.rows + (part.prior.compute_row_sums() if part.prior else RowSums())
        kinds.add(part.is_compounded)
    if len(kinds) > 1:
        raise InputError("cannot combine totals that differ in compound")
    sd = math.sqrt(sums.variance)
    bounds = np.array([sums.minimum, sums.maximum])
    if sd < np.inf:
        skewness = sums.third_cumulant / sums.variance / sd if sd else 0.0
        quantiles = sd * _compute_standard_quantiles(probabilities, skewness)
        # Only one end moves: the correction is noise where the fitted prior is right.
        quantiles += min(sums.correction, 0), max(sums.correction, 0)
        bounds = np.clip(sums.mean + sums.offset + quantiles, *bounds)
    values = np.array([sums.mean, min(bounds[0], sums.mean), max(bounds[1], sums.mean), sums.naive])
    with np.errstate(over="ignore"):
        mean, lower, upper, naive = (np.expm1(values) if True in kinds else values).tolist()
    counts = sums.row_count, sums.missing_count
    return Total(mean, lower, upper, float(level), sd, naive, *counts, True in kinds)


class TotalTerms(NamedTuple):
    """The terms of a total for a block of selected rows. Those of missing rows are 0."""

    sums: RowSums
    #: The derivative of the total by each row's theta.
    derivatives: Floats
    #: The posterior means and standard deviations.
    moments: Floats


def compute_total_terms(
    source: PosteriorSource, input_data: Data, selection: Selection, compound: bool
) -> TotalTerms:
    """Return the terms for independent rows. `source` and `input_data` hold the selected rows."""
    moments = source.compute_moments()
    is_missing = np.isnan(moments[0])
    is_excluded = is_missing | (source.data.weights == 0) | (selection.multipliers == 0)
    moments[:, is_excluded] = 0
    weights = np.where(is_excluded, 0, source.data.weights)
    derivatives = np.where(is_excluded, 0, selection.multipliers)
    means, sds = derivatives * moments
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = derivatives * input_data.estimate()
    is_observed = np.isfinite(estimates) & (input_data.row_kinds() != Kind.UNINFORMATIVE)
    estimates, variances = np.where(is_observed, estimates, means), sds**2
    if compound:
        if len(invalid := np.flatnonzero(means <= -1)):
            raise InputError(
                "compound=True needs relative lifts above -1, as fractions, but row "
                f"{selection.indices[invalid[0]]} has the posterior mean {means[invalid[0]]:.4g}: "
                "for percentages pass multipliers=0.01"
            )
        # Each factor is approximated by the log-normal distribution with its mean and variance.
        variances = np.log1p(variances / (1 + means) ** 2)
        # The slope that reproduces this variance. It tends to 1 / (1 + mean) for a small sd, but
        # stays moderate where the posterior is wide compared with its distance from -1.
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = np.sqrt(variances) / np.abs(sds)
        derivatives *= np.where(slopes > 0, slopes, 1 / (1 + means))
        with np.errstate(divide="ignore"):
            means, estimates = np.log1p(means), np.log1p(np.maximum(estimates, -1))
        limits = [-np.inf, np.inf]
    else:
        is_used = derivatives != 0
        ends = np.multiply.outer(source.data.support, (weights * derivatives)[is_used])
        limits = [float(np.minimum(*ends).sum()), float(np.maximum(*ends).sum())]
    variance, missing_count = float(weights @ variances), int(is_missing.sum())
    sums = RowSums(
        mean=float(weights @ means),
        offset=-variance / 2 if compound else 0.0,
        variance=variance,
        naive=float(weights @ estimates),
        minimum=limits[0],
        maximum=limits[1],
        row_count=len(source) - missing_count,
        missing_count=missing_count,
    )
    return TotalTerms(sums, derivatives, moments)


def compute_total_sums(
    source: PosteriorSource,
    input_data: Data,
    origin: PriorOrigin | None,
    selection: Selection,
    compound: bool,
) -> TotalSums:
    """Return the sums of the total over `selection`. The prior is known if `origin` is None."""
    is_blurred = origin is not None and not origin.is_averaged
    grid = build_kernel_grid(source, is_blurred)
    row_sums, gradient, loadings = RowSums(), np.zeros(len(grid.centres)), np.zeros(())
    max_sd = location_gradient = 0.0
    for block in list(iterate_blocks(len(selection.indices), _BLOCK_ROW_COUNT)) or [slice(0)]:
        selected = Selection(selection.indices[block], selection.multipliers[block])
        subset = source.select_rows(selected.indices)
        sums, derivatives, moments = compute_total_terms(
            subset, input_data.take(selected.indices), selected, compound
        )
        weights, row_priors = np.nan_to_num(subset.data.weights), subset.build_row_priors()
        standardised, slopes = row_priors.standardise_rows()
        response = grid.compute_response(standardised, weights, derivatives * slopes)
        gradient += response.gradient
        max_sd += _sum_standard_errors(standardised, weights * derivatives * slopes)
        location_gradient += compute_location_gradient(
            subset.data, weights * derivatives, moments[1]
        )
        loadings = loadings + row_priors.compute_coefficient_loadings(
            weights * derivatives, moments
        )
        if is_blurred:
            # A maximum likelihood prior can be too narrow, or a single point.
            sums = replace(sums, variance=max(sums.variance, response.variance))
        if response.variance > 0 and sums.variance < np.inf:
            variance_ratio = min(sums.variance / response.variance, 1)
            sums = replace(sums, third_cumulant=response.third_cumulant * variance_ratio**1.5)
        row_sums += sums
    if origin is None:
        return TotalSums(row_sums, None, bool(compound))
    reference = source if origin.get_fitted_source is None else origin.get_fitted_source()
    location = LocationSums()
    if origin.is_averaged and origin.has_independent_rows:
        is_fitted = origin.get_fitted_source is not None
        location = compute_location_sums(reference, location_gradient, is_fitted)
    prior_sums = PriorSums(
        grid,
        gradient,
        loadings,
        *_compute_information(reference, grid),
        origin.row_count,
        origin.is_averaged,
        max_sd,
        location,
    )
    return TotalSums(row_sums, prior_sums, bool(compound))


def build_kernel_grid(source: PosteriorSource, is_blurred: bool) -> KernelGrid:
    """Discretise the base prior of `source`, or its blurred version."""
    row_priors = source.select_rows(slice(0)).build_row_priors()
    prior = row_priors.get_blurred_prior() if is_blurred else row_priors.base_prior
    return KernelGrid.from_prior(prior, source.data)


def _compute_information(reference: PosteriorSource, grid: KernelGrid) -> tuple[Floats, int, float]:
    """Return the Fisher information, the number and the total weight of the informative rows."""
    indices = np.arange(len(reference))[reference.data.get_fitted_mask()]
    weight = float(reference.data.weights[indices].sum())
    sample = reference.select_rows(indices[:: len(indices) // _MAX_REFERENCE_ROWS + 1])
    information = grid.compute_information(sample.build_row_priors().standardise_rows()[0])
    return weight * information, len(indices), weight


def _sum_standard_errors(rows: Data, multipliers: Floats) -> float:
    """Return the sum of |`multipliers`| times the standard errors, on the scale of theta."""
    is_used = (multipliers != 0) & (rows.row_kinds() != Kind.EXACT)
    with np.errstate(all="ignore"):
        # This is the half-width of the interval in which the log-likelihood falls by 1 / 2.
        low, high = rows.reach(0.5)
        errors = np.broadcast_to((high - low) / 2, len(rows))[is_used]
    return float(np.abs(multipliers[is_used]) @ np.where(errors >= 0, errors, np.inf))


def _compute_standard_quantiles(probabilities: Floats, skewness: float) -> Floats:
    """Return quantiles of the shifted gamma distribution with mean 0, sd 1 and `skewness`."""
    if not abs(skewness) > _MIN_SKEWNESS:
        return special.ndtri(probabilities)
    shape = 4 / min(abs(skewness), _MAX_SKEWNESS) ** 2
    invert_tail = special.gammaincinv if skewness > 0 else special.gammainccinv
    return np.sign(skewness) * (invert_tail(shape, probabilities) - shape) / np.sqrt(shape)
