"""The fitted model of the standard errors, and the correction of rows under that model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from priorfit.covariates.columns import Covariates
from priorfit.covariates.model import CovariateModel, get_precision_column
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.data import Data, Normal, StudentT
from priorfit.data.base import SAMPLE_SIZE, Kind
from priorfit.data.columns import to_float64
from priorfit.error_model.finite_precision import widen_rounded_rows
from priorfit.error_model.moderation import VariancePrior
from priorfit.error_model.statistics import compute_kernel_density
from priorfit.error_model.variance_function import (
    PilotSummary,
    VarianceFunction,
    linearise_likelihood,
)
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks, select_broadcast_rows
from priorfit.posteriors.sources import FixedPriorSource
from priorfit.priors import Prior
from priorfit.validation import validate_number

#: The columns that can give a row's sample size. For "df" it is df + 1.
SIZE_COLUMNS = (None, SAMPLE_SIZE, "df")
# Limits on the degrees of freedom of a row's sd. The lower one applies to a sample of size 1, and
# the upper one keeps an infinite df finite.
_MIN_DF, _MAX_DF = 0.1, 1e8
# The upper limit on a sample size, which keeps the logarithm of an infinite one finite.
_MAX_SAMPLE_SIZE = 1e75
# The quantile levels that summarise the pilot prior: its tails, quartiles and median.
_PILOT_LEVELS = (0.02, 0.25, 0.5, 0.75, 0.98)
# The kernel bandwidth for the density of log se, and the largest ratio of a separating antimode to
# the lower adjacent mode. With these, clusters of log se must be about 0.5 apart.
_CLUSTER_BANDWIDTH, _MAX_ANTIMODE_RATIO = 0.1, 0.1
# The smallest cluster, in rows and as a proportion. Fewer rows cannot identify a noise model.
_MIN_CLUSTER_ROW_COUNT, _MIN_CLUSTER_PROPORTION = 40, 0.03


class CorrectedRows(NamedTuple):
    """Rows with corrected errors, and any column that replaces log(se) as their precision."""

    data: Data
    log_precision: Floats | None = None

    @property
    def covariates(self) -> Covariates:
        """`log_precision` under the name by which a `CovariateModel` finds it."""
        if self.log_precision is None:
            return {}
        return {get_precision_column(self.data.name): self.log_precision}


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The model of the standard errors in one cluster of rows.

    log se = log g(x) - log(sample size) / 2 + log sd, where sd may be a noisy estimate.

    g is the `variance_function`, and `size_column` gives the sample size. If there is a
    `variance_prior`, sd is moderated as an estimate on `df_factor` times the row's degrees of
    freedom. These are its df, or its sample size minus 1, or else 1. Normal rows become Student t
    rows if `has_heavy_tails`.

    The pilot is a prior on the symmetrised scale. Its posterior mean is where g is evaluated. The
    final prior may vary with the sample size, and with sd unless `common_log_sd` replaces it.
    """

    size_column: str | None = None
    variance_function: VarianceFunction | None = None
    variance_prior: VariancePrior | None = None
    df_factor: float = 1.0
    has_heavy_tails: bool = False
    common_log_sd: float | None = None
    pilot_prior: Prior | None = None
    pilot_dependence: CovariateModel | None = None

    def __post_init__(self) -> None:
        if self.size_column not in SIZE_COLUMNS:
            raise InputError(f"size_column must be one of {SIZE_COLUMNS}, not {self.size_column!r}")
        if validate_number("df_factor", self.df_factor) <= 0:
            raise InputError(f"df_factor must be positive, but it is {self.df_factor}")
        if self.common_log_sd is not None:
            validate_number("common_log_sd", self.common_log_sd)

    @property
    def is_identity(self) -> bool:
        """Whether the model leaves the standard errors unchanged."""
        return self.variance_function is None and self.variance_prior is None

    def compute_size_offset(self, rows: Data) -> Floats:
        """Return -log(sample size) / 2 for each row, or 0 if the size is unknown."""
        if self.size_column is None:
            return np.zeros(len(rows))
        sizes = to_float64(rows.columns[self.size_column]) + (self.size_column == "df")
        return np.broadcast_to(-np.log(np.minimum(sizes, _MAX_SAMPLE_SIZE)) / 2, len(rows))

    def compute_log_sd(self, rows: Data) -> Floats:
        """Return the part of log se that neither the estimate nor the sample size explains."""
        log_sd = np.log(rows.width()) - self.compute_size_offset(rows)
        if (function := self.variance_function) is not None:
            unit = function.compute_unit(rows.estimate(), rows.width())
            log_sd -= function.compute_log_factor(rows.estimate() / unit)
        return log_sd

    def compute_df(self, rows: Data) -> Floats:
        """Return the degrees of freedom of each row's sd."""
        df = np.ones(())
        if isinstance(rows, StudentT):
            df = to_float64(rows.columns["df"])
        elif self.size_column is not None:
            df = to_float64(rows.columns[self.size_column]) - 1
        return np.asarray(np.clip(self.df_factor * df, _MIN_DF, _MAX_DF))

    def symmetrise_rows(self, rows: Data) -> CorrectedRows:
        """Return informative rows with moderated errors, on the symmetrised scale."""
        x, log_sd = rows.estimate(), self.compute_log_sd(rows)
        offset = self.compute_size_offset(rows)
        df = rows.columns.get("df")
        if self.variance_prior is not None:
            sample_df = self.compute_df(rows)
            log_sd = self.variance_prior.moderate_log_sd(log_sd, sample_df)
            if df is not None or self.has_heavy_tails:
                df = np.asarray(sample_df + self.variance_prior.added_df)
        log_precision = None
        if self.variance_function is not None:
            unit = self.variance_function.compute_unit(x, rows.width())
            x = unit * self.variance_function.symmetrise(x / unit)
            log_precision = offset + (log_sd if self.common_log_sd is None else self.common_log_sd)
        se = rows.width() if self.is_identity else np.exp(log_sd + offset)
        data = _build_rows(x, se, df, rows.columns.get("weights"))
        return CorrectedRows(data, log_precision)

    def correct_rows(self, rows: Data) -> CorrectedRows:
        """Return informative `rows` with errors that do not share their estimates' noise."""
        symmetrised, function = self.symmetrise_rows(rows), self.variance_function
        if function is None:
            return symmetrised
        pilot = self._summarise_pilot(symmetrised)
        y, se = symmetrised.data.estimate(), symmetrised.data.width()
        units = function.compute_unit(rows.estimate(), rows.width())
        for block in iterate_blocks(len(y)):
            unit = select_broadcast_rows(units, block)
            summary = PilotSummary(
                *(select_broadcast_rows(values, block) / unit for values in pilot)
            )
            scaled = linearise_likelihood(function, y[block] / unit, se[block] / unit, summary)
            y[block], se[block] = unit * np.array(scaled)
        return symmetrised

    def _summarise_pilot(self, symmetrised: CorrectedRows) -> PilotSummary:
        rows, prior, covariate_model = symmetrised.data, self.pilot_prior, self.pilot_dependence
        assert prior is not None
        quantiles = list(map(np.asarray, prior.quantile(_PILOT_LEVELS)))
        if covariate_model is None:
            mean, sd = FixedPriorSource(rows, prior).compute_moments()
        else:
            source = CovariateSource(rows, prior, covariate_model, symmetrised.covariates)
            mean, sd = source.compute_moments()
            quantiles = list(map(source.compute_transform().to_theta, quantiles))
        lower_tail, lower_quartile, median, upper_quartile, upper_tail = quantiles
        interquartile_range = np.asarray(upper_quartile - lower_quartile)
        return PilotSummary(mean, sd, median, interquartile_range, lower_tail, upper_tail)


def compute_cluster_key(rows: Data) -> Floats:
    """Return log se for each row, scaled to one observation if there are sample sizes."""
    key = np.log(rows.width()) + np.log(rows.columns.get(SAMPLE_SIZE, 1), dtype=float) / 2
    return np.broadcast_to(key, len(rows))


def find_cluster_edges(rows: Data) -> Floats:
    """Return the values of the cluster key at the pronounced antimodes of its density.

    Separated clusters of standard errors usually belong to different metrics.
    """
    grid, density = compute_kernel_density(
        compute_cluster_key(rows), rows.weights, _CLUSTER_BANDWIDTH
    )
    total_weight = rows.weights.sum()
    cumulative = total_weight * np.cumsum(density / density.sum())
    min_count = max(_MIN_CLUSTER_ROW_COUNT, _MIN_CLUSTER_PROPORTION * total_weight)

    def find_split_indices(start: int, stop: int) -> list[int]:
        values, counts = density[start:stop], cumulative[start:stop] - cumulative[start]
        peaks = np.minimum(np.maximum.accumulate(values), np.maximum.accumulate(values[::-1])[::-1])
        is_allowed = np.minimum(counts, counts[-1] - counts) >= min_count
        ratios = np.where(is_allowed, values / np.maximum(peaks, 1e-300), 1)
        if ratios.min() > _MAX_ANTIMODE_RATIO:
            return []
        # An empty gap is split at its midpoint.
        min_index = int(ratios.argmin())
        index = start + min_index + int(np.argmax(ratios[min_index:] > ratios[min_index])) // 2
        return [*find_split_indices(start, index), index, *find_split_indices(index, stop)]

    return grid[np.array(find_split_indices(0, len(grid)), dtype=np.intp)]


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """The fitted corrections of the standard errors, available as ``fit.error_model``.

    Attributes
    ----------
    noise_models : tuple of NoiseModel
        One model for each cluster of standard errors.
    edges : ndarray of shape (cluster_count - 1,)
        The increasing values of `compute_cluster_key` that separate the clusters.
    rounding_step : float
        The step to which the estimates were rounded, or 0. Rounding error is added to se first.
    """

    noise_models: tuple[NoiseModel, ...]
    edges: Floats
    rounding_step: float

    def __post_init__(self) -> None:
        expected_shape = (len(self.noise_models) - 1,)
        if self.edges.shape != expected_shape or not np.all(np.diff(self.edges, prepend=-1e9) > 0):
            raise InputError(
                f"expected increasing edges of shape {expected_shape}, got {self.edges}"
            )
        if validate_number("rounding_step", self.rounding_step) < 0:
            raise InputError(f"rounding_step must not be negative, but it is {self.rounding_step}")

    @property
    def uses_sample_size(self) -> bool:
        """Whether the rows need a `sample_size`."""
        return self.noise_models[0].size_column == SAMPLE_SIZE

    @property
    def has_shared_noise(self) -> bool:
        """Whether any cluster has a variance function."""
        return any(model.variance_function is not None for model in self.noise_models)

    def convert_precision(self, se: float, sample_size: float | None) -> float:
        """Return the precision on which the prior depends, for a row with g(x) = 1."""
        sizes = sample_size if self.uses_sample_size else None
        if self.uses_sample_size and sizes is None:
            raise InputError(f"the model was fitted with {SAMPLE_SIZE}: pass {SAMPLE_SIZE}=")
        row = Normal([0.0], se, sample_size=sizes)
        model = self.noise_models[int(np.searchsorted(self.edges, compute_cluster_key(row)[0]))]
        if model.common_log_sd is None or model.size_column == "df":
            return se
        return float(np.exp(model.common_log_sd + model.compute_size_offset(row)[0]))

    def format_notes(self) -> list[str]:
        """Return lines for a fit's summary."""
        lines = []
        if self.rounding_step:
            lines.append(f"estimates are rounded to {self.rounding_step:g}, which adds to their se")
        if self.has_shared_noise:
            lines.append("standard errors share their estimates' noise, and were corrected for it")
        if priors := [model.variance_prior for model in self.noise_models if model.variance_prior]:
            added_dfs = " or ".join(f"{prior.added_df:.3g}" for prior in priors)
            lines.append(f"standard errors were moderated, which adds {added_dfs} to their df")
        return lines

    def correct_rows(self, data: Data) -> CorrectedRows:
        """Return the corrected rows. Missing, exact and uninformative rows are unchanged."""
        if not self.uses_sample_size:
            data = data.drop_sample_size()
        elif SAMPLE_SIZE not in data.columns:
            raise InputError(f"the model was fitted with {SAMPLE_SIZE}: pass it with the data")
        if data.is_all_informative and not len(self.edges):
            rows = widen_rounded_rows(data, self.rounding_step)
            corrected = self.noise_models[0].correct_rows(rows)
        else:
            indices = np.flatnonzero(data.row_kinds() == Kind.INFORMATIVE)
            rows = widen_rounded_rows(data.take_informative(indices), self.rounding_step)
            cluster_indices = np.searchsorted(self.edges, compute_cluster_key(rows))
            parts = [
                (
                    indices[cluster_indices == cluster_index],
                    model.correct_rows(rows.take(cluster_indices == cluster_index)),
                )
                for cluster_index, model in enumerate(self.noise_models)
            ]
            corrected = _merge_parts(data.drop_sample_size(), parts)
        corrected.data.index = data.index
        return corrected


def correct_rows(data: Data, error_model: ErrorModel | None) -> CorrectedRows:
    """Return the rows that a prior is fitted to and applied to."""
    if error_model is None:
        return CorrectedRows(data.drop_sample_size())
    return error_model.correct_rows(data)


def _build_rows(x: Floats, se: Floats, df: Floats | None, weights: Floats | None) -> Data:
    """Return normal rows, or Student t rows if there is a `df`."""
    if df is None:
        return Normal.from_validated_columns(weights, x=x, se=se)
    return StudentT.from_validated_columns(weights, x=x, se=se, df=df)


def _merge_parts(data: Data, parts: list[tuple[Indices, CorrectedRows]]) -> CorrectedRows:
    """Return `data` with the rows at each part's indices replaced by its corrected rows."""

    def merge_column(default: Floats, columns: list[Floats | None]) -> Floats:
        merged = np.array(np.broadcast_to(default, len(data)), dtype=float)
        for (indices, _), column in zip(parts, columns, strict=True):
            if column is not None:
                merged[indices] = column
        return merged

    x = merge_column(data.estimate(), [part.data.estimate() for _, part in parts])
    se = merge_column(data.width(), [part.data.width() for _, part in parts])
    dfs = [part.data.columns.get("df") for _, part in parts]
    df = dfs[0]
    # A scalar df lets the posterior use lookup tables.
    if any(part_df is not None for part_df in dfs) and (len(dfs) > 1 or np.asarray(df).ndim):
        df = merge_column(data.columns.get("df", np.array(np.inf)), dfs)
    merged = _build_rows(x, se, df, data.columns.get("weights"))
    merged.is_all_informative = data.is_all_informative
    log_precisions = [part.log_precision for _, part in parts]
    if all(column is None for column in log_precisions):
        return CorrectedRows(merged)
    with np.errstate(divide="ignore"):
        return CorrectedRows(merged, merge_column(np.log(se), log_precisions))
