"""Shipping decisions that look inconsistent, and their explanations, for summaries and reports."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.reports.formatting import format_level, format_row_count

# With a threshold at or above the null, a known prior would give lfsr <= 1 - p_above. Readers see a
# contradiction once `p_above` exceeds the first value while the lfsr exceeds the second.
_HIGH_PROBABILITY = 0.9
_HIGH_LFSR = 0.25


def count_shipping_anomalies(
    columns: Mapping[str, Floats], is_threshold_above_null: bool
) -> Counter[str]:
    """Count the rows that need an explanation, from `ship`, `p_above` and any `lfsr`."""
    p_above, counts = columns["p_above"], Counter[str]()
    counts["ships with low probability"] = int(np.sum((columns["ship"] == 1) & (p_above < 0.5)))
    if is_threshold_above_null and "lfsr" in columns:
        is_conflict = (p_above > _HIGH_PROBABILITY) & (columns["lfsr"] > _HIGH_LFSR)
        counts["conflicting probabilities"] = int(is_conflict.sum())
    return counts


def explain_shipping_anomalies(
    counts: Counter[str], probability_name: str, sign_description: str
) -> Iterator[str]:
    """Yield an explanation, without its final full stop, for each kind of row in `counts`.

    `probability_name` names `p_above`, and `sign_description` says how a large lfsr is displayed.
    """
    if row_count := counts["ships with low probability"]:
        yield (
            f"{format_row_count(row_count)} {'ships' if row_count == 1 else 'ship'} with "
            f"{probability_name} under 50%. A row ships if its expected gain exceeds its expected "
            "loss, and a less likely large gain can outweigh a more likely small or zero loss"
        )
    if row_count := counts["conflicting probabilities"]:
        yield (
            f"{format_row_count(row_count)} {'has' if row_count == 1 else 'have'} "
            f"{probability_name} over {format_level(_HIGH_PROBABILITY)} but {sign_description}. "
            "The first takes the fitted prior as correct. The second also allows for its "
            "estimation error: these rows cannot rule out that many true values are exactly null. "
            "Use the second to claim an effect"
        )
