"""Parametric bootstrap of a fit's regret and coverage, with its fitted prior taken as true."""

import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit import fitting
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.data import Data
from priorfit.errors import ConvergenceWarning, InputError
from priorfit.families import Family
from priorfit.families.base import resolve_family
from priorfit.fitting import Fit
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior
from priorfit.posteriors.summaries import build_posterior
from priorfit.priors.base import Seed
from priorfit.regret.monte_carlo import Estimate, estimate_mean, run_repeats
from priorfit.regret.simulation import limit_workers
from priorfit.validation import validate_proportion

# Weights are expanded to at most this many units, or the row count if larger, to bound memory.
_MAX_SIMULATED_UNITS = 2_000_000
# A refit uses every unit, but a random subset of this size is sufficient to score it.
_MAX_SCORED_UNITS = 20_000
# Default repeats below and from _LARGE_UNIT_COUNT units. Large refits are slower and less noisy.
_SMALL_DATA_REPEATS, _LARGE_DATA_REPEATS, _LARGE_UNIT_COUNT = 20, 8, 100_000
# Regret below this proportion of the error is reported as too small to justify another method.
_NEGLIGIBLE_REGRET_PROPORTION = 0.02
# Intervals are reported as too narrow if coverage is below the level by more than this, and by
# more than two standard errors.
_MAX_COVERAGE_SHORTFALL = 0.02
# An error below this proportion of the raw estimates' error is reported as negligible.
_NEGLIGIBLE_ERROR_PROPORTION = 1e-4
# Line width of the printed summary, in characters.
_SUMMARY_WIDTH = 88


@add_summary_display
@dataclass(frozen=True)
class Audit:
    """Mean squared errors per unit, and coverage, under the fitted prior. Print it for a summary.

    Attributes
    ----------
    method : str
        Name of the family that was refitted.
    source : str
        Name of the family that gave the prior.
    likelihood : str
        Name of the data's likelihood.
    units : float
        Total weight of the fitted rows.
    simulated_units : int
        Number of units in each simulated data set.
    raw_error : Estimate
        Mean squared error of the unshrunk estimates.
    oracle_error : Estimate
        Mean squared error of the posterior mean under the true prior.
    error : Estimate
        Mean squared error of `method`: `oracle_error` plus `regret`.
    regret : Estimate
        Mean squared distance between the estimates of `method` and the oracle's.
    level : float
        Nominal level of the intervals.
    coverage : Estimate
        Proportion of intervals that contain the true value.
    unconverged : int
        Number of refits that did not converge.

    Examples
    --------
    >>> import priorfit as pf
    >>> x = np.random.default_rng(0).normal(0, 2, 200)
    >>> result = audit(pf.fit(pf.Normal(x, se=1), "normal"), repeats=2, rng=0)
    >>> result.method, result.simulated_units, result.error.value < result.raw_error.value
    ('normal', 200, True)
    """

    method: str
    source: str
    likelihood: str
    units: float
    simulated_units: int
    raw_error: Estimate[float]
    oracle_error: Estimate[float]
    error: Estimate[float]
    regret: Estimate[float]
    level: float
    coverage: Estimate[float]
    unconverged: int

    @property
    def avoidable(self) -> float:
        """Regret as a proportion of `error`: the most that any other method could remove."""
        return self.regret.value / self.error.value if self.error.value else 0.0

    def __str__(self) -> str:
        rows = [
            ("raw estimates", self.raw_error, "each row on its own"),
            (self.method, self.error, "refitted to each simulation"),
            ("oracle", self.oracle_error, "knows the prior"),
            ("regret", self.regret, f"{self.method} less the oracle"),
        ]
        width = max(len(str(estimate)) for _, estimate, _ in rows)
        paragraphs = [self._describe_error(), self._describe_coverage(), self._describe_caveats()]
        return "\n".join(
            [
                f"Audit of {self.method} on {self.simulated_units:,} {self.likelihood} units, "
                f"from {self.regret.repeats:,} simulations",
                "Mean squared error for one unit, ± its standard error:",
                *(f"  {name:18}{value!s:{width}}  {note}" for name, value, note in rows),
                *(textwrap.fill(paragraph, _SUMMARY_WIDTH) for paragraph in paragraphs),
            ]
        )

    def _describe_error(self) -> str:
        raw_error, error = self.raw_error.value, self.error.value
        if error < raw_error:
            reduction = _format_percentage(1 - error / raw_error)
            text = f"The method removes {reduction} of the raw estimates' error."
        else:
            text = "The method does no better than the raw estimates."
        if error <= _NEGLIGIBLE_ERROR_PROPORTION * raw_error:
            return f"{text} So little is left that more rows or a better method hardly matter."
        if self.avoidable < _NEGLIGIBLE_REGRET_PROPORTION:
            return (
                f"{text} More rows or a better method would hardly help: they could remove "
                f"{_format_percentage(self.avoidable)} of what is left. The rest needs more "
                "precise rows, or other information about each."
            )
        return (
            f"{text} More rows or a better method could still help, by removing up to "
            f"{_format_percentage(self.avoidable)} of what is left."
        )

    def _describe_coverage(self) -> str:
        text = (
            f"Its {100 * self.level:g}% intervals cover {self.coverage.value:.2%} "
            f"± {self.coverage.se:.2%} of the true values"
        )
        shortfall = self.level - self.coverage.value
        is_too_narrow = shortfall > max(_MAX_COVERAGE_SHORTFALL, 2 * self.coverage.se)
        return text + (": they are too narrow." if is_too_narrow else ".")

    def _describe_caveats(self) -> str:
        text = (
            f"These figures are conditional on the fitted {self.source} prior. They cannot show "
            "that its shape is wrong, or that true values depend on their errors."
        )
        if self.units > self.simulated_units + 1:
            text += (
                f" The data have {self.units:,.0f} units, more than were simulated, so their "
                "regret is likely to be smaller."
            )
        if (
            self.avoidable >= _NEGLIGIBLE_REGRET_PROPORTION
            and self.regret.se > self.regret.value / 2
        ):
            text += " The regret is imprecise: more repeats would reduce its standard error."
        if self.unconverged:
            text += f" {self.unconverged} of the refits did not converge."
        return text


def audit(
    fit: Fit,
    data: Data | None = None,
    *,
    covariates: Any = None,
    family: str | Family | None = None,
    level: float = 0.95,
    repeats: int | None = None,
    rng: Seed = None,
    workers: int | None = None,
) -> Audit:
    """Simulate data from the fitted prior, refit them, and score the refits against the oracle.

    Each fitted row keeps its standard error, exposure or trials. A row of weight w becomes w
    units with independent values of theta.

    Parameters
    ----------
    fit : Fit
        Result of `pf.fit` or `pf.load`.
    data : Data, optional
        Rows whose design is simulated. The default is ``fit.data``. Required for a loaded fit.
    covariates : data frame, mapping or array_like, optional
        Covariates of `data`, if the fit uses any.
    family : str or Family, optional
        Family to refit under the same prior. The default is ``fit.family``.
    level : float, default 0.95
        Level of the intervals whose coverage is measured.
    repeats : int, optional
        Number of simulated data sets. The default is 20, or 8 from 100,000 units.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Audit
        Errors, regret and coverage. Print it for a summary.

    Raises
    ------
    InputError
        If there are no rows to simulate, or the squared errors are infinite under the prior.

    Examples
    --------
    >>> import priorfit as pf
    >>> x = np.random.default_rng(0).normal(0, 2, 1000)
    >>> result = audit(pf.fit(pf.Normal(x, se=1), "normal"), rng=0)
    >>> round(result.raw_error.value, 1), result.avoidable < 0.01
    (1.0, True)
    """
    if not isinstance(fit, Fit):
        raise InputError(f"fit must come from pf.fit or pf.load, but it is a {type(fit).__name__}")
    if data is None and fit.data is None:
        raise InputError("a loaded model holds no rows: pass the data, as in audit(fit, data)")
    posterior = fit.posterior(data, covariates=covariates)
    design = posterior.take(posterior.data.get_fitted_mask())
    if not len(design.data):
        raise InputError("the data have no row that could be fitted")
    refit_family = resolve_family(fit.family if family is None else family, design.data)
    validate_proportion("level", level, 0.95)
    total_weight = float(design.data.weights.sum())
    unit_count = max(round(min(total_weight, max(_MAX_SIMULATED_UNITS, len(design.data)))), 1)
    if repeats is None:
        repeats = _SMALL_DATA_REPEATS if unit_count < _LARGE_UNIT_COUNT else _LARGE_DATA_REPEATS
    results = run_repeats(
        lambda rng: _score_refit(
            _expand_weights(design, unit_count, rng), refit_family, level, rng
        ),
        repeats,
        rng,
        limit_workers(workers, unit_count),
    )
    if not np.isfinite(results).all():
        raise InputError(
            "squared errors are infinite under this prior: its tail is too heavy for rows of such "
            "low precision"
        )
    oracle_error, raw_regret, regret, coverage, is_unconverged = results.T
    return Audit(
        method=refit_family.name,
        source=fit.family.name,
        likelihood=fit.likelihood,
        units=total_weight,
        simulated_units=unit_count,
        raw_error=estimate_mean(oracle_error + raw_regret),
        oracle_error=estimate_mean(oracle_error),
        error=estimate_mean(oracle_error + regret),
        regret=estimate_mean(regret),
        level=float(level),
        coverage=estimate_mean(coverage),
        unconverged=int(is_unconverged.sum()),
    )


def _expand_weights(design: Posterior, unit_count: int, rng: np.random.Generator) -> Posterior:
    """Convert weighted rows to `unit_count` unweighted rows by systematic resampling."""
    if "weights" not in design.data.columns:
        return design
    cumulative_weights = np.cumsum(design.data.weights)
    offsets = (np.arange(unit_count) + rng.random()) * (cumulative_weights[-1] / unit_count)
    indices = np.searchsorted(cumulative_weights, offsets, "right")
    resampled = design.take(np.minimum(indices, len(design) - 1))
    columns = {name: values for name, values in resampled.data.columns.items() if name != "weights"}
    return build_posterior(
        resampled.source.replace_data(resampled.data.from_validated_columns(None, **columns))
    )


def _score_refit(
    design: Posterior, family: Family, level: float, rng: np.random.Generator
) -> Floats:
    """Simulate and refit one data set.

    Return the oracle's error, the regret of the raw estimates and of the refit, the coverage, and
    1 if the refit did not converge.
    """
    if isinstance(design.source, CovariateSource):
        theta, covariates = design.before().sample(1, rng)[0], design.source.covariates or None
    else:
        theta, covariates = design.prior.sample(len(design), rng), None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            data = design.data.simulate(theta, rng)
            refit = fitting.fit(data, family, covariates=covariates, check_selection=False)
        except ValueError as error:
            raise InputError(
                f"data cannot be simulated from this prior and refitted: {error}"
            ) from None
    oracle = build_posterior(design.before().source.replace_data(data))
    posterior = refit.posterior()
    if len(data) > _MAX_SCORED_UNITS:
        indices = rng.choice(len(data), _MAX_SCORED_UNITS, replace=False)
        oracle, posterior, theta = oracle.take(indices), posterior.take(indices), theta[indices]
        data = oracle.data
    oracle_mean, (lower, upper) = oracle.mean(), posterior.interval(level)
    with np.errstate(invalid="ignore"):
        # Given the data, an estimate's expected loss is the posterior variance plus its squared
        # distance from the posterior mean. That has a much lower variance than the loss itself.
        losses = (
            oracle.sd() ** 2,
            (data.estimate() - oracle_mean) ** 2,
            (posterior.mean() - oracle_mean) ** 2,
        )
    is_covered = (lower <= theta) & (theta <= upper)
    return np.array([*np.mean(losses, axis=1), is_covered.mean(), not refit.converged])


def _format_percentage(proportion: float) -> str:
    if proportion < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < proportion < 1 else f"{proportion:.1%}"
