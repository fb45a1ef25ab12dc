"""`MultivariatePosterior`: summaries of each cell, joint samples and contrasts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit import markup
from priorfit.data import Normal
from priorfit.data.base import build_frame
from priorfit.errors import InputError
from priorfit.multivariate.columns import (
    Names,
    find_column_index,
    find_column_order,
    get_column_names,
)
from priorfit.multivariate.data import MultivariateNormal, find_missing_rows, select_rows
from priorfit.multivariate.engine import MultivariateModel
from priorfit.multivariate.engine.independent import extract_column, group_columns
from priorfit.multivariate.sources import (
    CellSource,
    ContrastSource,
    extract_cells,
    iterate_row_blocks,
)
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import Null, validate_row_selection
from priorfit.posteriors.decisions.discoveries import compute_cumulative_means
from priorfit.posteriors.decisions.totals import PriorOrigin
from priorfit.posteriors.summaries import build_posterior
from priorfit.priors import Discrete
from priorfit.priors.base import Seed
from priorfit.validation import validate_float_array, validate_proportion, validate_sample_size

# Up to this many cells, their summaries are kept between calls, in at most 60 MB.
_MAX_CACHED_CELL_COUNT = 1 << 20
# The default of `Posterior.discoveries`.
_DEFAULT_FALSE_SIGN_RATE = 0.05
# The rows and the columns that a printed summary shows.
_DISPLAYED_COUNT = 6


class _Part(NamedTuple):
    """The cells in `rows` and in the output `columns`, as a univariate posterior."""

    rows: slice
    columns: Indices
    posterior: Posterior


@markup.add_summary_display
class MultivariatePosterior:
    """The joint posterior of each row's effects. `MultivariateFit.posterior` returns it.

    Each summary has shape (rows, columns), in the order of the data's columns without a reference
    column, and means what it does in `Posterior`. A missing cell is predicted from the rest of
    its row. A row with no observed cell has NaN results.

    Attributes
    ----------
    data : MultivariateNormal
    column_names : tuple of str
        The columns of each result. Unnamed columns are named by their index.

    Examples
    --------
    >>> import priorfit as pf
    >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
    >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
    >>> post.column_names
    ('a', 'b')
    """

    def __init__(
        self,
        model: MultivariateModel,
        data: MultivariateNormal,
        adjusted_rows: tuple[Floats, Floats],
        input_order: Sequence[int] | None,
        column_names: Names,
        fitted_count: int,
    ) -> None:
        # Column j of the x and se in `adjusted_rows` is the data's column input_order[j].
        self.data, self._model, self._fitted_count = data, model, fitted_count
        self._x, self._se = adjusted_rows
        order = np.arange(data.x.shape[1])
        if input_order is not None:
            order = order[input_order]
        if model.reference is not None:
            order = np.delete(order, model.reference)
        self._output_columns = np.argsort(np.argsort(order))
        self.column_names = tuple(column_names[index] for index in np.argsort(order))
        self._cached_parts: list[_Part] | None = None

    def __len__(self) -> int:
        return len(self.data)

    def __str__(self) -> str:
        head, names = self.take(slice(_DISPLAYED_COUNT)), self.column_names[:_DISPLAYED_COUNT]
        table = [
            [index, *(f"{mean:.3g} ({sd:.2g})" for _, mean, sd in zip(names, *row, strict=False))]
            for index, row in enumerate(zip(head.mean(), head.sd(), strict=True))
        ]
        title = f"Posterior of {len(self):,} rows and {len(self.column_names)} columns"
        shown = f"mean (sd) of the first {len(head)} rows and {len(names)} columns"
        return markup.format_summary(title, {"shown": shown}, [["row", *names], *table])

    def mean(self) -> Floats:
        """Compute each cell's posterior mean.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> bool(post.mean()[2, 0] > 5)
        True
        """
        return self._map_method("mean")

    def sd(self) -> Floats:
        """Compute each cell's posterior standard deviation.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.sd().shape
        (4, 2)
        """
        return self._map_method("sd")

    def median(self) -> Floats:
        """Compute each cell's posterior median.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.median()[0] < -5).tolist()
        [True, True]
        """
        return self._map_method("median")

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute a quantile of each cell's posterior.

        Parameters
        ----------
        q : float or array_like
            One probability, one for each column, or one for each cell.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.quantile(0.1)[2] > 0).tolist()
        [True, True]
        """
        return self._map_with_values(Posterior.quantile, "q", q)

    def interval(self, level: float = 0.95, null: Null = None) -> tuple[Floats, Floats]:
        """Compute calibrated intervals, which exclude `null` exactly where lfsr < (1 - level) / 2.

        Parameters
        ----------
        level : float, default 0.95
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        lower, upper : ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.interval(0.9)[0][2] > 0).tolist()
        [True, True]
        """
        bounds = self.map_cells(lambda cells: dict(enumerate(cells.interval(level, null))))
        return bounds[0], bounds[1]

    def cdf(self, t: ArrayLike) -> Floats:
        """Compute P(theta <= t) for each cell.

        Parameters
        ----------
        t : float or array_like
            One number, one for each column, or one for each cell.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.cdf(0)[0] > 0.99).tolist()
        [True, True]
        """
        return self._map_with_values(Posterior.cdf, "t", t)

    def sf(self, t: ArrayLike) -> Floats:
        """Compute P(theta > t) for each cell.

        Parameters
        ----------
        t : float or array_like
            One number, one for each column, or one for each cell.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.sf(0)[2] > 0.99).tolist()
        [True, True]
        """
        return self._map_with_values(Posterior.sf, "t", t)

    def exceeds(self, threshold: ArrayLike = 0.0) -> Floats:
        """Compute P(theta > threshold) for each cell.

        Parameters
        ----------
        threshold : float or array_like, default 0
            One number, one for each column, or one for each cell.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.exceeds([1, 2])[2] > 0.99).tolist()
        [True, True]
        """
        return self._map_with_values(Posterior.exceeds, "threshold", threshold)

    def expected_loss(self, threshold: ArrayLike = 0.0, *, ship: bool = True) -> Floats:
        """Compute each cell's `Posterior.expected_loss`.

        Parameters
        ----------
        threshold : float or array_like, default 0
            One number, one for each column, or one for each cell.
        ship : bool, default True
            Whether the action assumes that theta is above the threshold.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.expected_loss()[0] > 5).tolist()
        [True, True]
        """
        compute_loss = partial(Posterior.expected_loss, ship=ship)
        return self._map_with_values(compute_loss, "threshold", threshold)

    def decide(self, threshold: ArrayLike = 0.0) -> Mask:
        """Decide for each cell whether to act as if theta > threshold, as `Posterior.decide` does.

        Parameters
        ----------
        threshold : float or array_like, default 0
            One number, one for each column, or one for each cell.

        Returns
        -------
        ndarray of bool, of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.decide()[2].tolist()
        [True, True]
        """
        return self._map_with_values(Posterior.decide, "threshold", threshold) > 0

    def lfsr(self, null: Null = None) -> Floats:
        """Compute each cell's calibrated local false sign rate. It is NaN where se is 0.

        Parameters
        ----------
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.lfsr()[2] < 0.05).tolist()
        [True, True]
        """
        return self._map_method("lfsr", null)

    def lfdr(self, null: Null = None) -> Floats:
        """Compute each cell's calibrated local false discovery rate. It is NaN where se is 0.

        Parameters
        ----------
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.lfdr()[2] < 0.05).tolist()
        [True, True]
        """
        return self._map_method("lfdr", null)

    def svalue(self, null: Null = None) -> Floats:
        """Compute the mean lfsr of the cells, in all columns, whose lfsr is at most this cell's.

        Parameters
        ----------
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.svalue()[2] < 0.05).tolist()
        [True, True]
        """
        return _accumulate_rates(self.lfsr(null))

    def qvalue(self, null: Null = None) -> Floats:
        """Compute the mean lfdr of the cells, in all columns, whose lfdr is at most this cell's.

        Parameters
        ----------
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> (post.qvalue()[2] < 0.05).tolist()
        [True, True]
        """
        return _accumulate_rates(self.lfdr(null))

    def discoveries(
        self, *, fsr: float | None = None, fdr: float | None = None, null: Null = None
    ) -> Mask:
        """Select the cells to report, at one error rate over all columns.

        Parameters
        ----------
        fsr, fdr : float, optional
            The false sign rate, 0.05 by default, or else the false discovery rate.
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        ndarray of bool, of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.discoveries(fsr=0.05)[2].tolist()
        [True, True]
        """
        return select_cells(self, fsr, fdr, null)

    def sample(self, k: int, rng: Seed = None) -> Floats:
        """Draw from each row's joint posterior.

        Parameters
        ----------
        k : int
            The number of draws.
        rng : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray of shape (k, rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.sample(3, rng=0).shape
        (3, 4, 2)
        """
        draws = self._model.draw_samples(
            self._x, self._se, validate_sample_size(k), np.random.default_rng(rng)
        )
        draws[:, find_missing_rows(self._x, self._se, self._model.reference)] = np.nan
        if (np.diff(self._output_columns) < 0).any():
            return draws[:, :, np.argsort(self._output_columns)]
        return draws

    def compute_contrast(self, weights: Any) -> Posterior:
        """Compute the univariate posterior of each row's weighted sum of effects.

        Parameters
        ----------
        weights : array_like, mapping, pandas.Series or str
            A weight for each column, or weights by column name, where an omitted column has 0.
            A name alone selects that column.

        Returns
        -------
        Posterior
            Its `data` hold the raw weighted sums, in which a missing term counts as 0.

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.compute_contrast({"a": 1, "b": 0.5}).decide()[[0, 2]].tolist()
        [False, True]
        """
        vector = _validate_weights(weights, self.column_names)[self._output_columns]
        column = int(np.abs(vector).argmax())
        if self._model.column_fits is not None and vector[column] == np.count_nonzero(vector) == 1:
            return self._build_column_posterior(column)
        source = ContrastSource(self._model, self._x, self._se, vector)
        source.data.index = self.data.index
        return build_posterior(source, origin=PriorOrigin(self._fitted_count, is_averaged=False))

    def columns(self, level: float = 0.95, null: Null = None) -> dict[str, Floats]:
        """Compute the standard summaries of every cell.

        Parameters
        ----------
        level : float, default 0.95
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        dict of ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> list(post.columns())
        ['post_mean', 'post_sd', 'post_lower', 'post_upper', 'lfsr', 'svalue']
        """
        summaries = self.map_cells(methodcaller("columns", level, null))
        return summaries | {"svalue": _accumulate_rates(summaries["lfsr"].copy())}

    def to_frame(self, level: float = 0.95, null: Null = None) -> Any:
        """Compute `columns` as a data frame with one row for each row of the data.

        Parameters
        ----------
        level : float, default 0.95
        null : float or (low, high), default 0
            The value or range that signs refer to, in every column.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            A pandas frame, with the data's index, if the data came from pandas.

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.to_frame().columns[:3]
        ['a_post_mean', 'a_post_sd', 'a_post_lower']
        """
        columns = flatten_columns(self.columns(level, null), self.column_names)
        return build_frame(columns, self._build_row_data())

    def take(self, rows: ArrayLike | slice) -> Self:
        """Select rows.

        Parameters
        ----------
        rows : array_like or slice
            Indices, a boolean mask or a slice.

        Returns
        -------
        MultivariatePosterior

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> len(post.take([0, 2]))
        2
        """
        indices = validate_row_selection(rows, self._build_row_data())
        subset = copy.copy(self)
        subset.data, subset._cached_parts = select_rows(self.data, indices), None
        subset._x, subset._se = self._x[indices], self._se[indices]
        return subset

    def map_cells(self, function: Callable[[Posterior], Mapping[Any, Any]]) -> dict[Any, Floats]:
        """Compute several summaries of each cell in one pass over the rows.

        Parameters
        ----------
        function : callable
            Takes a univariate `Posterior` of some of the cells, and returns named arrays with a
            value for each. A cell's values must not depend on the other cells.

        Returns
        -------
        dict of ndarray of shape (rows, columns)

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> post = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0)).posterior()
        >>> post.map_cells(lambda cells: {"z": cells.mean() / cells.sd()})["z"].shape
        (4, 2)
        """
        results: dict[Any, Floats] = {}
        for part in self._iterate_parts():
            for name, values in function(part.posterior).items():
                if name not in results:
                    results[name] = np.empty(self._get_shape())
                results[name][part.rows, part.columns] = values.reshape(-1, len(part.columns))
        return results

    def _get_shape(self) -> tuple[int, int]:
        return len(self), len(self.column_names)

    def _build_row_data(self) -> Normal:
        """Return univariate data with these rows' count and index, for shared helpers."""
        data = Normal(np.broadcast_to(0.0, len(self)), 1.0)
        data.index = self.data.index
        return data

    def _map_method(self, name: str, *args: Any) -> Floats:
        return self.map_cells(lambda cells: {name: getattr(cells, name)(*args)})[name]

    def _map_with_values(
        self, function: Callable[[Posterior, Floats], Any], name: str, values: ArrayLike
    ) -> Floats:
        """Apply `function` to the cells and their entries of the argument `name`."""
        array, shape = validate_float_array(name, values), self._get_shape()
        if array.shape not in ((), shape[1:], shape):
            raise InputError(
                f"{name} must be a number, or have shape {shape[1:]} or {shape}, but has shape "
                f"{array.shape}"
            )
        if order := find_column_order(name, get_column_names(values), self.column_names):
            array = array[..., order]
        results = np.empty(shape)
        for rows, columns, posterior in self._iterate_parts():
            argument = np.broadcast_to(array, shape)[rows, columns].ravel() if array.ndim else array
            results[rows, columns] = function(posterior, argument).reshape(-1, len(columns))
        return results

    def _iterate_parts(self) -> Iterable[_Part]:
        if self._x.size > _MAX_CACHED_CELL_COUNT:
            return self._build_parts()
        self._cached_parts = self._cached_parts or list(self._build_parts())
        return self._cached_parts

    def _build_parts(self) -> Iterator[_Part]:
        if (fits := self._model.column_fits) is not None:
            for columns in group_columns(fits):
                if len(columns) == 1:
                    posterior = self._build_column_posterior(columns[0])
                    yield _Part(slice(None), self._output_columns[columns], posterior)
                    continue
                for rows in iterate_row_blocks(*self._x.shape):
                    cells = extract_cells(self._model, self._x[rows], self._se[rows])
                    data = Normal(*(values[:, columns].ravel() for values in cells))
                    posterior = fits[columns[0]].posterior(data)
                    yield _Part(rows, self._output_columns[columns], posterior)
            return
        for rows in iterate_row_blocks(*self._x.shape):
            # No summary of a cell reads the source's univariate prior.
            source = CellSource(self._model, self._x[rows], self._se[rows], Discrete([0.0]))
            yield _Part(rows, self._output_columns, build_posterior(source))

    def _build_column_posterior(self, column: int) -> Posterior:
        assert self._model.column_fits is not None
        x, se = extract_column(self._x, self._se, self._model.standardiser, column)
        is_missing = np.zeros(len(self), bool)
        # Only a row that lacks this cell can be missing.
        rows = np.flatnonzero(np.isinf(se))
        is_missing[rows] = find_missing_rows(self._x[rows], self._se[rows], self._model.reference)
        data = Normal(np.where(is_missing, np.nan, x), se)
        data.index = self.data.index
        return self._model.column_fits[column].posterior(data)


def select_cells(posterior: Any, fsr: float | None, fdr: float | None, null: Null) -> Any:
    """Return the discoveries of an in-memory or a lazy multivariate `posterior`."""
    if fdr is None:
        limit = validate_proportion("fsr", _DEFAULT_FALSE_SIGN_RATE if fsr is None else fsr, 0.05)
        return posterior.svalue(null) <= limit
    if fsr is not None:
        raise InputError("give either fsr or fdr, not both")
    limit = validate_proportion("fdr", fdr, 0.05)
    return posterior.qvalue(null) <= limit


def flatten_columns(summaries: Mapping[str, Any], column_names: Sequence[str]) -> dict[str, Any]:
    """Split matrices into columns that are named ``COLUMN_SUMMARY``."""
    return {
        f"{column_name}_{name}": values[:, index]
        for index, column_name in enumerate(column_names)
        for name, values in summaries.items()
    }


def _accumulate_rates(rates: Floats) -> Floats:
    """Replace each cell's rate by the mean of all the rates that are no greater."""
    unweighted = Normal(np.broadcast_to(0.0, rates.size), 1.0)
    return compute_cumulative_means(rates.ravel(), unweighted).reshape(rates.shape)


def _validate_weights(weights: Any, names: Names) -> Floats:
    """Return a weight for each of the columns `names`."""
    if isinstance(weights, str):
        weights = {weights: 1.0}
    if hasattr(weights, "items"):
        by_index = {
            find_column_index("each name in weights", name, names, len(names)): weight
            for name, weight in weights.items()
        }
        weights = [by_index.get(index, 0.0) for index in range(len(names))]
    vector = validate_float_array("weights", weights)
    if vector.shape != (len(names),):
        raise InputError(
            f"weights must have one number for each of the {len(names)} columns of the results, "
            f"but has shape {vector.shape}"
        )
    if not np.isfinite(vector).all() or not vector.any():
        raise InputError(f"weights must be finite and not all 0, but they are {vector.tolist()}")
    return vector
