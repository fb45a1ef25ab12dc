"""The posterior of Dask data, and `posterior`, which selects between it and the in-memory one."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from priorfit.data import Data
from priorfit.data.dask_data import DaskData, has_dask_collection
from priorfit.errors import InputError
from priorfit.parallel import reduce_tree
from priorfit.posteriors.arguments import Null
from priorfit.posteriors.dask_totals import estimate_dask_total, select_dask_best
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.discoveries import RateHistogram
from priorfit.posteriors.decisions.totals import Total
from priorfit.posteriors.summaries import Posterior
from priorfit.priors import Prior
from priorfit.priors.base import Seed

# Exclusive upper bound of the seed from which each partition's generator derives.
_SEED_LIMIT = 1 << 62


class LazyPosterior:
    """The summaries of a `Posterior`, as Dask arrays with the partitions of the data.

    Each method maps the `Posterior` method of the same name over the partitions, and has the same
    parameters, except that an argument must be one number for all rows. S-values and q-values
    combine all the partitions, and are within 0.1% of exact.

    Parameters
    ----------
    data : DaskData
        The rows.
    build_posterior : callable
        Maps the data of one partition to their `Posterior`.
    """

    def __init__(self, data: DaskData, build_posterior: Callable[[Data], Posterior]) -> None:
        self.data, self._build_posterior = data, build_posterior
        # Calling a method on zero rows validates its arguments before any graph is built.
        self._empty_posterior = build_posterior(data.template)
        self.prior = self._empty_posterior.prior

    def __repr__(self) -> str:
        return f"<LazyPosterior of {repr(self.data)[1:-1]}; prior: {self.prior}>"

    def mean(self) -> Any:
        """Return `Posterior.mean` as a Dask array."""
        return self._map_method("mean")

    def sd(self) -> Any:
        """Return `Posterior.sd` as a Dask array."""
        return self._map_method("sd")

    def median(self) -> Any:
        """Return `Posterior.median` as a Dask array."""
        return self._map_method("median")

    def quantile(self, q: float) -> Any:
        """Return `Posterior.quantile` as a Dask array."""
        return self._map_method("quantile", _validate_scalar("q", q))

    def interval(self, level: float = 0.95, null: Null = None) -> tuple[Any, Any]:
        """Return `Posterior.interval` as a pair of Dask arrays."""
        pairs = self._map_partitions(methodcaller("interval", level, null))
        lower, upper = (
            self.data.concatenate_partitions([pair[end] for pair in pairs]) for end in range(2)
        )
        return lower, upper

    def cdf(self, t: float) -> Any:
        """Return `Posterior.cdf` as a Dask array."""
        return self._map_method("cdf", _validate_scalar("t", t))

    def sf(self, t: float) -> Any:
        """Return `Posterior.sf` as a Dask array."""
        return self._map_method("sf", _validate_scalar("t", t))

    def lfsr(self, null: Null = None) -> Any:
        """Return `Posterior.lfsr` as a Dask array."""
        return self._map_method("lfsr", null)

    def lfdr(self, null: Null = None) -> Any:
        """Return `Posterior.lfdr` as a Dask array."""
        return self._map_method("lfdr", null)

    def svalue(self, null: Null = None) -> Any:
        """Return `Posterior.svalue`, over the rows of all partitions, as a Dask array."""
        return self.data.concatenate_partitions(self._map_error_rates("lfsr", null)[1])

    def qvalue(self, null: Null = None) -> Any:
        """Return `Posterior.qvalue`, over the rows of all partitions, as a Dask array."""
        return self.data.concatenate_partitions(self._map_error_rates("lfdr", null)[1])

    def exceeds(self, threshold: float | None = None) -> Any:
        """Return `Posterior.exceeds` as a Dask array."""
        return self._map_method("exceeds", _validate_scalar("threshold", threshold))

    def expected_loss(self, threshold: float | None = None, *, ship: bool = True) -> Any:
        """Return `Posterior.expected_loss` as a Dask array."""
        threshold = _validate_scalar("threshold", threshold)
        return self._map_method("expected_loss", threshold, ship=ship)

    def estimate_total(
        self,
        is_selected: Any = None,
        level: float = 0.95,
        *,
        multipliers: Any = None,
        compound: bool = False,
    ) -> Total:
        """Compute `Posterior.estimate_total` in one pass over the partitions."""
        return estimate_dask_total(
            self.data, self._build_posterior, is_selected, level, multipliers, compound
        )

    def select_best(self, group_index: Any = None, *, ascending: bool = False) -> BestVariants:
        """Compute `Posterior.select_best`, for which all the rows are loaded."""
        return select_dask_best(self.data, self._build_posterior, group_index, ascending)

    def sample(self, k: int, rng: Seed = None) -> Any:
        """Return `Posterior.sample` as a Dask array, which depends on `rng` and the partitions."""
        import dask.array as da

        self._empty_posterior.sample(k)
        build_posterior = self._build_posterior
        seed = int(np.random.default_rng(rng).integers(_SEED_LIMIT))

        def sample_partition(data: Data, index: int) -> Any:
            # A partition that is recomputed after a worker failure gets the same draws.
            return build_posterior(data).sample(k, np.random.default_rng([seed, index]))

        parts = zip(
            self.data.map_partitions(sample_partition), self.data.partition_sizes, strict=True
        )
        arrays = [da.from_delayed(part, (k, size), float) for part, size in parts]
        return da.concatenate(arrays, axis=1)

    def columns(self, level: float = 0.95, null: Null = None) -> dict[str, Any]:
        """Return `Posterior.columns` as a dictionary of Dask arrays."""
        parts, names = self._map_columns(level, null), self._get_column_names(null)
        return {
            name: self.data.concatenate_partitions([part[name] for part in parts]) for name in names
        }

    def to_frame(self, level: float = 0.95, null: Null = None) -> Any:
        """Return `columns` as a Dask data frame, with the index of the data's own frame."""
        import dask.dataframe as dd
        import pandas as pd
        from dask import delayed

        if (frame := self.data.frame) is None:
            columns = self.columns(level, null).items()
            series = [dd.from_dask_array(values, columns=name) for name, values in columns]
            return dd.concat(series, axis=1, ignore_unknown_divisions=True)
        parts, names = self._map_columns(level, null), self._get_column_names(null)
        meta = pd.DataFrame(dict.fromkeys(names, np.zeros(0)), index=frame._meta.index)
        frames = [delayed(pd.DataFrame)(part, part["index"], names) for part in parts]
        return dd.from_delayed(frames, meta, frame.divisions if frame.known_divisions else None)

    def _get_column_names(self, null: Null) -> list[str]:
        return list(self._empty_posterior.columns(null=null))

    def _map_columns(self, level: float, null: Null) -> list[Any]:
        """Return each partition's delayed dictionary of columns, with its index."""
        from dask import delayed

        def compute_locations(posterior: Posterior) -> dict[str, Any]:
            lower, upper = posterior.interval(level, null)
            moments = {"post_mean": posterior.mean(), "post_sd": posterior.sd()}
            bounds = {"post_lower": lower, "post_upper": upper}
            return {**moments, **bounds, "index": posterior.data.index}

        parts = self._map_partitions(compute_locations)
        if "lfsr" not in self._get_column_names(null):
            return parts
        rates = zip(parts, *self._map_error_rates("lfsr", null), strict=True)
        return [delayed(dict)(part, lfsr=lfsr, svalue=svalue) for part, lfsr, svalue in rates]

    def _map_error_rates(self, method_name: str, null: Null) -> tuple[list[Any], list[Any]]:
        """Return each partition's delayed rates, and their cumulative means over all partitions."""
        from dask import delayed

        def compute_rates(posterior: Posterior) -> tuple[Any, RateHistogram]:
            rates = getattr(posterior, method_name)(null)
            return rates, RateHistogram.from_rates(rates, posterior.data.get_weight_column())

        pairs = self._map_partitions(compute_rates)
        histogram = reduce_tree((pair[1] for pair in pairs), delayed(RateHistogram.merge))
        rates = [pair[0] for pair in pairs]
        return rates, [histogram.compute_cumulative_means(part) for part in rates]

    def _map_method(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        return self.data.concatenate_partitions(
            self._map_partitions(methodcaller(method_name, *args, **kwargs))
        )

    def _map_partitions(self, function: Callable[[Posterior], Any]) -> list[Any]:
        """Return the delayed `function` of each partition's posterior."""
        function(self._empty_posterior)
        # The tasks must not refer to `self`, which holds the whole graph.
        build_posterior = self._build_posterior
        return self.data.map_partitions(lambda data, _: function(build_posterior(data)))


def _validate_scalar(name: str, value: Any) -> Any:
    if has_dask_collection([value]) or np.ndim(value):
        raise InputError(f"for Dask data, {name} must be one number for all rows")
    return value


def posterior(data: Data, prior: Prior) -> Posterior:
    """Compute the posterior of each row under a given prior.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of every row.

    Returns
    -------
    Posterior
        For Dask data, a `LazyPosterior`.

    Examples
    --------
    >>> import priorfit as pf
    >>> posterior(pf.Normal([2.0, -4.0], se=1), pf.priors.Normal(0, 1)).mean()
    array([ 1., -2.])
    """
    if isinstance(data, DaskData):
        return LazyPosterior(data, partial(Posterior, prior=prior))  # type: ignore[return-value]
    return Posterior(data, prior)
