"""Data frames whose label columns have the types of the fitted table."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from priorfit.models.units.batches import LabelColumn


class FrameFormat(NamedTuple):
    """The library of the fitted table, and the data type of each of its label columns if known."""

    is_pandas: bool
    dtypes: Mapping[str, Any]

    def build_frame(self, labels: Mapping[str, LabelColumn], values: Mapping[str, Any]) -> Any:
        """Build a pandas frame if the table was one, and a Polars frame otherwise.

        A column of `values` whose name a label column has gets a trailing underscore.
        """
        columns = {name: self._build_series(name, column) for name, column in labels.items()}
        for name, column in values.items():
            columns[name + "_" * (name in labels)] = column
        if self.is_pandas:
            import pandas as pd

            return pd.DataFrame(columns)
        import polars as pl

        return pl.DataFrame(
            [
                column if name in labels else pl.Series(name, column, nan_to_null=True)
                for name, column in columns.items()
            ]
        )

    def build_index(self, labels: Mapping[str, LabelColumn]) -> Any:
        """Build a pandas index of the `labels` if the table was a pandas frame, or return None."""
        if not self.is_pandas:
            return None
        return self.build_frame(labels, {}).set_index(list(labels)).index

    def _build_series(self, name: str, column: LabelColumn) -> Any:
        dtype = self.dtypes.get(name)
        if self.is_pandas:
            import pandas as pd

            return pd.Series(column.labels, dtype=dtype).take(column.codes).reset_index(drop=True)
        import polars as pl

        labels: Any = column.labels
        if isinstance(labels[0], np.datetime64):
            labels = np.array(labels)
        with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
            dtype = dtype if isinstance(dtype, pl.DataType) else None
            return pl.Series(str(name), labels, dtype=dtype).gather(column.codes)
        return pl.Series(str(name), [labels[code] for code in column.codes], dtype=pl.Object)
