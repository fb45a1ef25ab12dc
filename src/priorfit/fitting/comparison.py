"""Comparison of families by cross-validated log-likelihood."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from priorfit.data import Data
from priorfit.data.base import build_frame
from priorfit.errors import InputError
from priorfit.families.base import Family, names, resolve_family
from priorfit.fitting.estimation import fit
from priorfit.numerics.arrays import Floats, find_run_starts
from priorfit.posteriors.arguments import validate_data
from priorfit.validation import validate_integer

# The limit of NumPy's hypergeometric sampler. Beyond it, binomial folds are nearly equal in size.
_MAX_HYPERGEOMETRIC_UNITS = 1e9
# A weight within this distance above an integer counts as that number of units.
_WEIGHT_TOLERANCE = 1e-9
# The largest number of units in a row that a float counts exactly.
_MAX_ROW_UNITS = 2.0**53


def compare(
    data: Data, families: Iterable[str | Family] | str | Family | None = None, folds: int = 5
) -> Any:
    """Rank families by their cross-validated marginal log-likelihood.

    A row of weight 10 counts as ten units. The units are split into folds, and each fold is scored
    by the prior that is fitted to the others. The split is deterministic, and does not depend on
    the order of the rows.

    Parameters
    ----------
    data : Data
        The observations.
    families : str, Family or iterable of them, optional
        The default is every family that supports `data`.
    folds : int, default 5
        The number of folds, at least 2.

    Returns
    -------
    data frame
        One row per family, best first: pandas if `data` came from pandas, and otherwise Polars.
        The columns are `family`; `log_likelihood`, in sample; `held_out`, the sum of the folds'
        scores; `difference`, which is `held_out` minus its maximum; and `difference_se`, which is
        sqrt(unit count) times the sd of the units' differences.

    Raises
    ------
    InputError
        If a family does not support `data`, or there are fewer units than folds.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([0, 8, -8], se=1, weights=[90, 5, 5])
    >>> pf.compare(data, ["normal", "point_normal"])["family"].to_list()
    ['point_normal', 'normal']
    """
    validate_data(data)
    if families is None:
        families = [name for name in names() if Family.registry[name].suits(data)]
    requested = [families] if isinstance(families, str | Family) else list(families)
    candidates = [resolve_family(family, data) for family in requested]
    if not candidates:
        raise InputError("families must list at least one family")
    folds = validate_integer("folds", folds, minimum=2)

    # Only the first fit sees the unusable rows, so that they are reported once.
    in_sample = [fit(data, candidates[0], check_selection=False).log_likelihood]
    rows = _build_frequency_table(data)
    in_sample += [
        fit(rows, family, check_selection=False).log_likelihood for family in candidates[1:]
    ]
    scores, frequencies = [], []
    for fold_weights in _iterate_fold_weights(rows.weights, folds):
        training, test = (
            _replace_weights(rows, rows.weights - fold_weights),
            _replace_weights(rows, fold_weights),
        )
        scores.append(
            [
                fit(training, family, check_selection=False).marginal(test, log=True)
                for family in candidates
            ]
        )
        frequencies.append(test.weights)
    columns = {
        "family": np.array(
            [family if isinstance(family, str) else repr(family) for family in requested]
        ),
        "log_likelihood": np.array(in_sample),
        **_summarise_scores(np.concatenate(scores, axis=1), np.concatenate(frequencies)),
    }
    order = np.argsort(-columns["held_out"], kind="stable")
    columns = {name: values[order] for name, values in columns.items()}
    return build_frame(columns, data, by_row=False)


def _build_frequency_table(data: Data) -> Data:
    """Return the fitted rows as a sorted frequency table."""
    rows = data.take_informative(data.get_fitted_mask())
    keys = [column for name, column in rows.columns.items() if name != "weights" and column.ndim]
    order = np.lexsort(keys)
    starts = find_run_starts(*(key[order] for key in keys))
    return _replace_weights(rows.take(order[starts]), np.add.reduceat(rows.weights[order], starts))


def _replace_weights(rows: Data, weights: Floats) -> Data:
    columns = {name: column for name, column in rows.columns.items() if name != "weights"}
    return rows.from_validated_columns(weights, **columns).take(weights > 0)


def _iterate_fold_weights(weights: Floats, folds: int) -> Iterator[Floats]:
    """Yield each fold's part of each row's weight. A fractional weight is split into equal units.

    Assigning sorted rows in rotation would leave each held-out row's neighbours in the training
    set, which hides overfitting. The assignment is therefore random, with a fixed seed.
    """
    units = np.clip(np.ceil(weights - _WEIGHT_TOLERANCE), 1, _MAX_ROW_UNITS)
    if units.sum() < folds:
        raise InputError(f"{folds} folds need as many usable units, but there are {units.sum():g}")
    rng, remaining_units = np.random.default_rng(0), units.astype(np.int64)
    for remaining_folds in range(folds, 0, -1):
        if units.sum() < _MAX_HYPERGEOMETRIC_UNITS:
            fold_units = rng.multivariate_hypergeometric(
                remaining_units, int(remaining_units.sum()) // remaining_folds
            )
        else:
            fold_units = rng.binomial(remaining_units, 1 / remaining_folds)
        remaining_units -= fold_units
        yield weights * (fold_units / units)


def _summarise_scores(scores: Floats, frequencies: Floats) -> dict[str, Floats]:
    held_out, total = scores @ frequencies, frequencies.sum()
    # A prior can give a held-out row probability 0, and then the standard error is undefined.
    with np.errstate(invalid="ignore"):
        differences = scores - scores[held_out.argmax()]
        difference = differences @ frequencies
        sum_of_squares = (differences - difference[:, None] / total) ** 2 @ frequencies
    return {
        "held_out": held_out,
        "difference": difference,
        "difference_se": np.sqrt(sum_of_squares),
    }
