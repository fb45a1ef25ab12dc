"""Checks that the coefficients and variances of a unit model can be estimated."""

import numpy as np

from priorfit.design.matrix import invert_gram_matrix
from priorfit.errors import InputError
from priorfit.models.units.batches import ColumnNames
from priorfit.models.units.drift import Drift
from priorfit.models.units.observations import CellSums, Observations
from priorfit.models.units.tree import Messages
from priorfit.numerics.arrays import Floats, Indices

# A term is constant within nodes if at most this fraction of its sum of squares is within them.
_CONSTANT_TOLERANCE = 1e-11
# Beyond this sd, the mean of a lognormal drift depends on values that the data never reach.
_MAX_LOG_DRIFT_SD = 3.0


def select_terms(observations: Observations, sums: CellSums) -> tuple[Indices, list[str]]:
    """Return the indices of the terms that have a coefficient, and notes on the others.

    A term that is constant, or determined by earlier terms, has none. If the terms determine the
    node of some level, that level's effects cannot be estimated, and this raises `InputError`.
    """
    adjustment, hierarchy = observations.adjustment, observations.hierarchy
    if not adjustment.term_names:
        return np.zeros(0, np.intp), []
    messages = [Messages(sums.weights, sums.means[:-1], sums.scatter[:-1, :-1])]
    for parents in (hierarchy.cell_units, *(level.parents for level in hierarchy.levels)):
        messages.append(messages[-1].merge_siblings(parents))
    total = messages[-1].scatter
    # Terms are standardised, so a constant one has a sum of squares that is rounding error.
    is_constant = np.diag(total) <= _CONSTANT_TOLERANCE * sums.weights.sum()
    omitted = [*adjustment.reference_terms, *np.flatnonzero(is_constant)]
    terms = np.flatnonzero(invert_gram_matrix(total, omitted)[1])
    for level, nodes in zip(hierarchy.levels, messages[1:], strict=False):
        between_terms = _find_between_terms(nodes.scatter, total, terms)
        if len(between_terms) + 1 >= np.count_nonzero(nodes.precisions) > 1:
            columns = dict.fromkeys(repr(adjustment.term_columns[term]) for term in between_terms)
            raise InputError(
                f"column {' with '.join(columns)} is collinear with {level.name!r}: it "
                f"explains every difference between the values of {level.name!r}, so their effects "
                "cannot be estimated; remove it from adjust"
            )
    kept_columns = {adjustment.term_columns[term] for term in terms}
    labels = dict.fromkeys(
        name if column in kept_columns else column
        for index, (name, column) in enumerate(
            zip(adjustment.term_names, adjustment.term_columns, strict=True)
        )
        if index not in terms and (index not in adjustment.reference_terms or is_constant[index])
    )
    listed = ", ".join(map(repr, labels))
    note = f"left out of adjust, as constant or determined by other columns: {listed}"
    return terms, [note] if labels else []


def validate_replication(observations: Observations, sums: CellSums) -> None:
    """Raise unless the rows separate the noise, and any drift, from the units' effects."""
    hierarchy, names = observations.hierarchy, observations.names
    has_drift = hierarchy.time_name is not None
    if has_drift and np.bincount(hierarchy.cell_units, sums.counts > 0).max() < 2:
        raise InputError(
            f"no {names.levels[0]!r} has rows in two periods of column {names.time!r}, so the "
            "drift cannot be estimated: omit time"
        )
    likelihood = observations.likelihood
    is_binary = likelihood == "binomial" and names.weights is None
    if is_binary and sums.counts.max() == 1 and not has_drift:
        raise InputError(
            f"no {names.levels[0]!r} has two rows, and one binary value of {names.value!r} says "
            "nothing about how much units differ: use a coarser unit, or pass proportions with "
            "their trials as weights"
        )
    if likelihood in ("poisson", "binomial") or names.se is not None or sums.squares.any():
        return
    if has_drift and likelihood == "normal":
        cells = Messages(sums.weights, sums.means[-1:], np.zeros((1, 1)))
        spread = cells.merge_siblings(hierarchy.cell_units).scatter[0, 0]
        is_noisy = spread > (4 * np.finfo(float).eps) ** 2 * (sums.weights @ sums.means[-1] ** 2)
        if sums.counts.max() == 1 and is_noisy:
            return
    raise InputError(
        f"no {' and '.join(map(repr, [names.levels[0], names.time][: 1 + has_drift]))} has two "
        f"different values of {names.value!r}, so the noise variance cannot be estimated: pass "
        "known standard errors as se"
    )


def validate_count_drift(names: ColumnNames, drift: Drift | None) -> None:
    """Raise if the drift of counts is too large to be anything but noise that is not Poisson."""
    if drift is not None and drift.variance > _MAX_LOG_DRIFT_SD**2:
        raise InputError(
            f"column {names.value!r} varies between periods of {names.time!r} far more than counts "
            f"do (the sd of its log is {drift.variance**0.5:.1f}), so it cannot be forecast: omit "
            "time, or, if it holds amounts, use the normal likelihood"
        )


def _find_between_terms(within: Floats, total: Floats, terms: Indices) -> Indices:
    """Return the `terms` that add no variation within nodes to that of the earlier ones."""
    is_constant = np.diag(within)[terms] <= _CONSTANT_TOLERANCE * np.diag(total)[terms]
    submatrix = within[np.ix_(terms, terms)]
    return terms[~invert_gram_matrix(submatrix, np.flatnonzero(is_constant).tolist())[1]]
