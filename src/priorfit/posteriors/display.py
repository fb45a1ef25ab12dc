"""The printed summary of a posterior, whose cost does not depend on the number of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from priorfit import markup
from priorfit.data.base import Data

# A summary evaluates only this many rows.
_DISPLAYED_ROW_COUNT = 10


def format_posterior_summary(
    title: str, entries: Mapping[str, object], data: Data, take_first_rows: Callable[[int], Any]
) -> str:
    """Format `entries`, and the summaries of the first rows of `data`.

    `take_first_rows` returns the posterior of a given number of rows.
    """
    entries, row_count = dict(entries), min(len(data), _DISPLAYED_ROW_COUNT)
    if not row_count:
        return markup.format_summary(title, entries)
    head = take_first_rows(row_count)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = data.take(slice(row_count)).estimate()
    columns = {"estimate": estimates, "mean": head.mean(), "sd": head.sd()}
    columns["95% lower"], columns["95% upper"] = head.interval(0.95)
    if (null := data.default_null) is not None:
        probabilities, is_shipped = head.exceeds(), head.decide()
        columns |= {"lfsr": head.lfsr(), f"P(> {null:g})": probabilities}
    rows = [[f"{value:.4g}" for value in values] for values in zip(*columns.values(), strict=True)]
    header = ["row", *columns]
    if null is not None:
        is_improbable = is_shipped & (probabilities < 0.5)
        header.append("decide")
        for row, ships, is_marked in zip(rows, is_shipped, is_improbable, strict=True):
            row.append(("ship" if ships else "hold") + "*" * int(is_marked))
        if is_improbable.any():
            entries["ship*"] = (
                f"P(> {null:g}) is below 1/2, but the possible gain outweighs the possible loss, "
                f"so the mean is above {null:g}"
            )
    if row_count < len(data):
        entries["table"] = f"the first {row_count} rows; to_frame() gives all {len(data):,}"
    labels = range(row_count) if data.index is None else data.index[:row_count]
    table = [header, *([str(label), *row] for label, row in zip(labels, rows, strict=True))]
    return markup.format_summary(title, entries, table)
