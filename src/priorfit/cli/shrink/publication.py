"""The option `--publication-probability estimate`."""

from dataclasses import replace
from typing import cast

from priorfit.cli.shrink.input_loading import LoadedInput
from priorfit.data import Normal, SelectedNormal
from priorfit.inference import estimate_publication_probability

# The estimate uses a random sample of about this many rows, which bounds memory.
_SAMPLE_ROWS = 2_000_000


def apply_estimated_probability(loaded: LoadedInput, level: float) -> LoadedInput:
    """Return `loaded` with the publication probability of its rows, and a note about it."""
    decoder, rows = loaded.decoder, loaded.rows.build_single_group(_SAMPLE_ROWS)
    sample = rows.sample_rows(decoder.column_arguments, _SAMPLE_ROWS / len(rows))
    data = cast(SelectedNormal, decoder.build_data(sample))
    rate = estimate_publication_probability(
        Normal(data.x, data.se, sample.get("weights")),
        float(data.columns["threshold"]),
        int(data.columns["sides"]),
        level,
    )
    note = (
        f"the publication probability is estimated as {rate.value:.3g} ({100 * level:g}% interval "
        f"{rate.lower:.3g} to {rate.upper:.3g}), and is then taken as known"
    )
    scalars = {**decoder.scalar_arguments, "publication_probability": rate.value}
    return replace(
        loaded,
        decoder=replace(decoder, scalar_arguments=scalars),
        conversion_notes=[*loaded.conversion_notes, note],
    )
