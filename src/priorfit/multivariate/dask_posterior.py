"""The posterior of multivariate Dask data."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np

from priorfit import markup
from priorfit.data.dask_data import DaskData
from priorfit.multivariate.posterior import MultivariatePosterior, flatten_columns, select_cells
from priorfit.parallel import reduce_tree
from priorfit.posteriors.arguments import Null
from priorfit.posteriors.dask_posterior import LazyPosterior
from priorfit.posteriors.decisions.discoveries import RateHistogram
from priorfit.priors.base import Seed

# The methods whose value at a cell depends only on that cell's row.
_CELL_METHODS = (
    *("mean", "sd", "median", "quantile", "cdf", "sf"),
    *("exceeds", "expected_loss", "decide", "lfsr", "lfdr"),
)
# Seeds are drawn below this, which fits a signed 64-bit integer.
_SEED_LIMIT = 1 << 62


@markup.add_summary_display
class LazyMultivariatePosterior:
    """The summaries of a `MultivariatePosterior`, as Dask arrays with the data's partitions."""

    def __init__(
        self, data: DaskData, build_posterior: Callable[[Any], MultivariatePosterior]
    ) -> None:
        self.data, self._build_posterior = data, build_posterior
        self._empty_posterior = build_posterior(data.template)
        self.column_names = self._empty_posterior.column_names

    def __str__(self) -> str:
        return f"<LazyMultivariatePosterior of {repr(self.data)[1:-1]}>"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _CELL_METHODS:
            raise AttributeError(f"a posterior of Dask data has no attribute {name!r}")

        def map_method(*args: Any, **kwargs: Any) -> Any:
            parts = self._map_partitions(methodcaller(name, *args, **kwargs))
            return self._concatenate_parts(parts, bool if name == "decide" else float)

        return map_method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_CELL_METHODS]

    def interval(self, level: float = 0.95, null: Null = None) -> tuple[Any, Any]:
        """Return `MultivariatePosterior.interval` as a pair of Dask arrays."""
        pairs = self._map_partitions(methodcaller("interval", level, null))
        lower, upper = (self._concatenate_parts([pair[end] for pair in pairs]) for end in range(2))
        return lower, upper

    def svalue(self, null: Null = None) -> Any:
        """Return `MultivariatePosterior.svalue`, over all partitions, as a Dask array."""
        rates = self._map_partitions(methodcaller("lfsr", null))
        return self._concatenate_parts(_accumulate_rates(rates))

    def qvalue(self, null: Null = None) -> Any:
        """Return `MultivariatePosterior.qvalue`, over all partitions, as a Dask array."""
        rates = self._map_partitions(methodcaller("lfdr", null))
        return self._concatenate_parts(_accumulate_rates(rates))

    def discoveries(
        self, *, fsr: float | None = None, fdr: float | None = None, null: Null = None
    ) -> Any:
        """Return `MultivariatePosterior.discoveries` as a Dask array."""
        return select_cells(self, fsr, fdr, null)

    def sample(self, k: int, rng: Seed = None) -> Any:
        """Return joint draws as a Dask array, which depends on `rng` and the partitions."""
        import dask.array as da

        self._empty_posterior.sample(k)
        build_posterior = self._build_posterior
        seed = int(np.random.default_rng(rng).integers(_SEED_LIMIT))
        parts = self.data.map_partitions(
            lambda data, index: build_posterior(data).sample(
                k, np.random.default_rng([seed, index])
            )
        )
        shapes = [(k, size, len(self.column_names)) for size in self.data.partition_sizes]
        arrays = [da.from_delayed(*pair, float) for pair in zip(parts, shapes, strict=True)]
        return da.concatenate(arrays, axis=1)

    def compute_contrast(self, weights: Any) -> LazyPosterior:
        """Return `MultivariatePosterior.compute_contrast` as a lazy univariate posterior."""
        build_posterior = self._build_posterior
        return LazyPosterior(
            self.data, lambda data: build_posterior(data).compute_contrast(weights)
        )

    def columns(self, level: float = 0.95, null: Null = None) -> dict[str, Any]:
        """Return `MultivariatePosterior.columns` as a dictionary of Dask arrays."""
        parts = self._map_columns(level, null)
        names = self._empty_posterior.columns(level, null)
        return {name: self._concatenate_parts([part[name] for part in parts]) for name in names}

    def to_frame(self, level: float = 0.95, null: Null = None) -> Any:
        """Return `columns` as a Dask data frame, with the index of the data's own frame."""
        import dask.dataframe as dd
        from dask import delayed

        frame, names = self.data.frame, self.column_names
        empty_columns = self._empty_posterior.columns(level, null)
        empty_index = None if frame is None else frame._meta.index
        meta = _build_frame(empty_columns | {"index": empty_index}, names)
        frames = [delayed(_build_frame)(part, names) for part in self._map_columns(level, null)]
        has_divisions = frame is not None and frame.known_divisions
        return dd.from_delayed(frames, meta, frame.divisions if has_divisions else None)

    def _map_columns(self, level: float, null: Null) -> list[Any]:
        """Return each partition's delayed summaries, with its index."""
        from dask import delayed

        parts = self._map_partitions(
            lambda posterior: posterior.columns(level, null) | {"index": posterior.data.index}
        )
        svalues = _accumulate_rates([part["lfsr"] for part in parts])
        return [delayed(dict)(part, svalue=v) for part, v in zip(parts, svalues, strict=True)]

    def _map_partitions(self, function: Callable[[MultivariatePosterior], Any]) -> list[Any]:
        function(self._empty_posterior)  # Invalid arguments raise now, and not on a worker.
        build_posterior = self._build_posterior
        return self.data.map_partitions(lambda data, _: function(build_posterior(data)))

    def _concatenate_parts(self, parts: list[Any], dtype: type = float) -> Any:
        import dask.array as da

        shapes = [(size, len(self.column_names)) for size in self.data.partition_sizes]
        pairs = zip(parts, shapes, strict=True)
        return da.concatenate([da.from_delayed(*pair, dtype) for pair in pairs])


def _accumulate_rates(rates: list[Any]) -> list[Any]:
    """Return the delayed cumulative means, over all partitions, of delayed matrices of rates."""
    from dask import delayed

    histograms = (delayed(RateHistogram.from_rates)(part.ravel(), np.ones(())) for part in rates)
    histogram = reduce_tree(histograms, delayed(RateHistogram.merge))
    return [histogram.compute_cumulative_means(part.ravel()).reshape(part.shape) for part in rates]


def _build_frame(summaries: dict[str, Any], column_names: tuple[str, ...]) -> Any:
    import pandas as pd

    matrices = {name: values for name, values in summaries.items() if name != "index"}
    return pd.DataFrame(flatten_columns(matrices, column_names), summaries["index"])
