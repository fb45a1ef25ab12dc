"""The posterior predictive distribution of a new measurement of each row."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data import Binomial, Data, Normal, Poisson, TruncatedPoisson
from priorfit.data.base import Kind
from priorfit.data.poisson import CountData
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats, Indices
from priorfit.posteriors.arguments import validate_row_order, validate_row_values
from priorfit.posteriors.decisions import measurement_distribution
from priorfit.posteriors.decisions.measurement_distribution import MAX_MEASUREMENT
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    InterpolationScale,
    PosteriorQuery,
    SourceQuery,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.lookup_tables import find_varying_columns
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors.base import Seed
from priorfit.priors.mixture_batch import MixtureBatch
from priorfit.validation import validate_probabilities, validate_proportion, validate_sample_size

#: Maps the mixtures of some rows, the design of their new measurements, and their argument to an
#: array of shape (output_count, row_count).
PredictiveFunction = Callable[[MixtureBatch, Data, Floats], Floats]

# From this many rows, quantiles of counts are rounded from an interpolated continuous value.
_MIN_INTERPOLATED_ROWS = 5000
# Multiplies the tolerance of a table of quantiles, which would reject the quadrature's own errors.
_TOLERANCE_FACTOR = 32
# An interpolated quantile of a count is recomputed exactly if it is this close to an integer, in
# units of the count's square root. That is many times the table's tolerance.
_INTEGER_MARGIN = 5e-4


@add_summary_display
class Predictive:
    """The distribution of a new measurement of each row, as `Posterior.predictive` returns it.

    It is in the units of the data: an estimate, a count, a number of successes or a sample
    variance. No exposure or no trials gives a count of 0. Any other uninformative measurement, such
    as one with an infinite se, has no distribution and gives NaN.

    Parameters
    ----------
    source : PosteriorSource
        The posteriors of the rows.
    precision : dict of str to array_like
        The columns in which the new measurements differ from the rows.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.posterior(pf.Poisson([0, 6]), pf.priors.Gamma(1, 1)).predictive().mean()
    array([0.5, 3.5])
    """

    def __init__(self, source: PosteriorSource, precision: dict[str, ArrayLike]) -> None:
        for name, values in precision.items():
            validate_row_order(name, values, source.data)
        design = measurement_distribution.build_design(source.data, precision)
        self._source, self._design = source, design
        self._has_same_precision = not precision and type(design) is type(source.data)
        self._is_discrete = isinstance(design, CountData | Binomial)
        self._kinds = design.row_kinds()
        self._kinds[source.data.row_kinds() == Kind.MISSING] = Kind.MISSING
        self._is_zero_count = (self._kinds == Kind.UNINFORMATIVE) & self._is_discrete
        self._is_undefined = (self._kinds == Kind.MISSING) | (self._kinds == Kind.UNINFORMATIVE)

    def mean(self) -> Floats:
        """Compute the expected value of each new measurement.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        if isinstance(self._design, TruncatedPoisson):
            return self._compute_truncated_moments()[0]
        mean = self._mask_undefined(self._source.compute_moments()[0])
        return self._fill_special_rows(
            measurement_distribution.get_count_scale(self._design) * mean, 0
        )

    def sd(self) -> Floats:
        """Compute the standard deviation, from both the uncertainty of theta and the new noise.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        if isinstance(self._design, TruncatedPoisson):
            return self._compute_truncated_moments()[1]
        mean, sd = self._source.compute_moments()
        sd = measurement_distribution.compute_predictive_sd(
            self._design, self._mask_undefined(mean), sd
        )
        return self._fill_special_rows(sd, 0)

    def cdf(self, y: ArrayLike) -> Floats:
        """Compute P(new measurement <= y).

        Parameters
        ----------
        y : float or array_like of shape (row_count,)
            A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        return self._compute_tail(validate_row_values("y", y, self._source.data), upper=False)

    def sf(self, y: ArrayLike) -> Floats:
        """Compute P(new measurement > y).

        Parameters
        ----------
        y : float or array_like of shape (row_count,)
            A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        return self._compute_tail(validate_row_values("y", y, self._source.data), upper=True)

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute a quantile of each new measurement.

        Parameters
        ----------
        q : float or array_like of shape (row_count,)
            Probability in [0, 1]. A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)
            The smallest y with ``cdf(y) >= q``.
        """
        source = self._source
        q = validate_probabilities("q", validate_row_values("q", q, source.data))
        can_interpolate = len(source) >= _MIN_INTERPOLATED_ROWS and not source.has_covariates
        if self._is_discrete and can_interpolate and not q.ndim and 0 < q < 1:
            values = self._compute_rounded_quantile(q)
        else:
            values = self._evaluate_noisy_rows(_compute_quantile, "theta", q)[0]
        if len(rows := np.flatnonzero(self._kinds == Kind.EXACT)):
            values[rows] = source.select_rows(rows).compute_quantile(select_argument(q, rows))
        return self._fill_special_rows(np.round(values) + 0 if self._is_discrete else values, 0)

    def median(self) -> Floats:
        """Compute the median of each new measurement.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        return self.quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """Compute a closed, equal-tailed prediction interval for each new measurement.

        Parameters
        ----------
        level : float, default 0.95
            The smallest coverage probability, above 0 and below 1.

        Returns
        -------
        lower, upper : ndarray of shape (row_count,)
        """
        tail = (1 - validate_proportion("level", level, 0.95)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def sample(self, k: int, rng: Seed = None) -> Floats:
        """Draw independent new measurements.

        Parameters
        ----------
        k : int
            The number of draws for each row.
        rng : int or numpy.random.Generator, optional
            A seed or a generator.

        Returns
        -------
        ndarray of shape (k, row_count)
        """
        generator, rows = np.random.default_rng(rng), np.flatnonzero(~self._is_undefined)
        draws = self._source.draw_samples(validate_sample_size(k), generator)
        if draws[:, rows].size:
            design = self._design.take(np.tile(rows, k))
            simulated = design.simulate(draws[:, rows].ravel(), generator)
            draws[:, rows] = simulated.get_observations().reshape(k, -1)
        return self._fill_special_rows(draws, 0)

    def _compute_tail(self, y: Floats, upper: bool) -> Floats:
        def compute_values(batch: MixtureBatch, design: Data, y: Floats) -> Floats:
            y = np.floor(y) if self._is_discrete else y
            low, high = measurement_distribution.get_measurement_range(design)
            is_inside = (y >= np.maximum(low, -MAX_MEASUREMENT)) & (
                y < np.minimum(high, MAX_MEASUREMENT)
            )
            compute_tails = measurement_distribution.PredictiveTails(batch, design)
            tail = compute_tails(np.arange(len(y)), np.where(is_inside, y, low.clip(0)), upper)
            return np.where(is_inside, tail, (y < np.maximum(low, -MAX_MEASUREMENT)) == upper)[None]

        tail = self._evaluate_noisy_rows(compute_values, "probability", np.nan_to_num(y))[0]
        if len(rows := np.flatnonzero(self._kinds == Kind.EXACT)):
            subset = self._source.select_rows(rows)
            tail[rows] = subset.compute_tail_probability(select_argument(y, rows), upper=upper)
        return np.where(np.isnan(y), np.nan, self._fill_special_rows(tail, (y < 0) == upper))

    def _compute_rounded_quantile(self, q: Floats) -> Floats:
        """Round a continuous quantile up, since a table cannot interpolate a step function."""

        def compute_values(batch: MixtureBatch, design: Data, q: Floats) -> Floats:
            unrounded = measurement_distribution.compute_continuous_quantile(batch, design, q)
            return (unrounded / measurement_distribution.get_count_scale(design))[None]

        unrounded = self._evaluate_noisy_rows(compute_values, "theta", q)[0]
        unrounded = unrounded * measurement_distribution.get_count_scale(self._design)
        values = np.clip(
            np.ceil(unrounded), *measurement_distribution.get_measurement_range(self._design)
        )
        margins = _INTEGER_MARGIN * np.sqrt(1 + np.abs(unrounded))
        if len(rows := np.flatnonzero(np.abs(unrounded - unrounded.round()) < margins)):
            source, design = self._source.select_rows(rows), self._design.take_informative(rows)
            values[rows] = _evaluate_exactly(source, design, _compute_quantile, q, 1)[0]
        return values

    def _compute_truncated_moments(self) -> Floats:
        def compute_values(batch: MixtureBatch, design: Any, _: Floats) -> Floats:
            return measurement_distribution.compute_truncated_moments(batch, design)

        moments = self._evaluate_noisy_rows(compute_values, "theta", NO_ARGUMENT, 2)
        return self._fill_special_rows(moments, 0)

    def _evaluate_noisy_rows(
        self,
        compute_values: PredictiveFunction,
        scale: InterpolationScale,
        argument: Floats,
        output_count: int = 1,
    ) -> Floats:
        """Evaluate the rows whose new measurement is informative. The others give NaN."""
        values = np.full((output_count, len(self._design)), np.nan)
        if not len(rows := np.flatnonzero(self._kinds == Kind.INFORMATIVE)):
            return values
        source = self._source.select_rows(rows, are_informative=self._has_same_precision)
        if not argument.ndim and find_varying_columns(self._design) == [0]:
            design = self._design.take_informative(rows[:1])

            def compute_for_common_design(batch: MixtureBatch, _: Floats) -> Floats:
                designs = design.take(np.zeros(batch.row_count, np.intp))
                return compute_values(batch, designs, np.full(batch.row_count, argument))

            query = PosteriorQuery(
                compute_for_common_design,
                scale,
                output_count,
                is_monotone=_has_many_cdf_calls(design),
            )
            values[:, rows] = evaluate_posterior(source, query)
        elif not argument.ndim and self._has_same_precision and not source.has_covariates:
            # Each row is its own design, so the outputs are a function of the row alone.
            tolerance_factor = _TOLERANCE_FACTOR if scale == "theta" else 1

            def compute_for_row_design(subset: PosteriorSource) -> Floats:
                arguments = subset.data, compute_values, argument, output_count
                return _evaluate_exactly(subset, *arguments) / tolerance_factor

            source_query = SourceQuery(compute_for_row_design, scale, output_count)
            values[:, rows] = evaluate_posterior(source, source_query) * tolerance_factor
        else:
            design, argument = self._design.take_informative(rows), select_argument(argument, rows)
            values[:, rows] = _evaluate_exactly(
                source, design, compute_values, argument, output_count
            )
        return values

    def _mask_undefined(self, values: Floats) -> Floats:
        return np.where(self._is_undefined, np.nan, values)

    def _fill_special_rows(self, values: Floats, zero_count_value: ArrayLike) -> Floats:
        return np.where(self._is_zero_count, zero_count_value, self._mask_undefined(values))

    def __str__(self) -> str:
        return f"Predictive distribution of {len(self._design):,} new {self._design.name} rows"


def _evaluate_exactly(
    source: PosteriorSource,
    design: Data,
    compute_values: PredictiveFunction,
    argument: Floats,
    output_count: int,
) -> Floats:
    arguments = np.broadcast_to(argument, len(design))

    def compute_rows(batch: MixtureBatch, rows: Indices) -> Floats:
        return compute_values(batch, design.take(rows), arguments[rows])

    return source.map_mixtures(
        compute_rows, output_count, has_many_cdf_calls=_has_many_cdf_calls(design)
    )


def _has_many_cdf_calls(design: Data) -> bool:
    """Return whether a predictive tail takes many evaluations of the posterior cdf."""
    return not isinstance(design, Normal | Poisson)


def _compute_quantile(batch: MixtureBatch, design: Data, q: Floats) -> Floats:
    return measurement_distribution.compute_quantile(batch, design, q)[None]
