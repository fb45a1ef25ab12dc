"""Bayes' rule. Only this module and `conjugate` pair a likelihood with a component.

Point masses need only the log-likelihood, conjugate pairs have closed forms, and all other pairs
use quadrature. So a new likelihood works with every prior without a registered closed form.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    RowSelector,
    exponentiate_in_place,
    iterate_blocks,
)
from priorfit.numerics.sparse_matrices import partition_into_tiles
from priorfit.posteriors.conjugate import CLOSED_FORMS, ClosedForm, ConjugateUpdate
from priorfit.posteriors.integration.condensed_integrals import (
    CONDENSED_BLOCK_ROWS,
    CondensedIntegrals,
    condense_prior,
)
from priorfit.posteriors.integration.condensed_prior import CondensedPrior
from priorfit.posteriors.integration.log_density import tabulate_log_density
from priorfit.posteriors.integration.panel_integrals import PanelIntegrals, QuadratureComponent
from priorfit.posteriors.integration.panels import integrate_member_marginals
from priorfit.priors.components import Component, Kernel, Normals, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

#: The condensed prior of each component that has one.
CondensedParts = dict[Component, CondensedPrior] | None

#: Atoms of posterior weight below exp(-cutoff) may be skipped. This cutoff does not change means or
#: marginal densities.
MOMENT_LOG_CUTOFF = 45.0
#: This cutoff does not change any probability that a float can represent.
PROBABILITY_LOG_CUTOFF = 750.0

# With more atoms than this, each row is evaluated only at the atoms near its estimate.
_MAX_UNPRUNED_ATOMS = 64
# Fewer rows do not amortise the construction of a condensed prior.
_MIN_CONDENSED_ROWS = 2000
# The approximate time of one row under a condensed prior. Only slower parts are condensed.
_CONDENSED_NANOSECONDS = 500
# The approximate number of array entries for one row's quadrature, which sets the block size.
_QUADRATURE_ENTRIES = 96
# The approximate time of a closed form for one row and one member, by type of component.
_MEMBER_NANOSECONDS: dict[type[Component], int] = {PointMasses: 8, Normals: 30}
_DEFAULT_MEMBER_NANOSECONDS = 120
# The approximate time of one row's adaptive quadrature.
_QUADRATURE_NANOSECONDS = 5000
# Up to this many members without a closed form are integrated separately.
_MAX_SEPARATE_MEMBERS = 4
# The largest member counts at which closed forms are faster than quadrature: for one value, and for
# many evaluations of the cdf.
_MAX_CLOSED_FORM_NORMALS = np.inf, 64
_MAX_CLOSED_FORM_KERNELS = 96, 16


def apply_bayes_rule(
    data: Data,
    prior: list[WeightedComponent],
    has_many_cdf_calls: bool = False,
    condensed_parts: CondensedParts = None,
) -> tuple[MixtureBatch, Floats]:
    """Return the posteriors of informative rows, and their log marginals minus `log_peak`.

    Set `has_many_cdf_calls` if the cdf will be evaluated repeatedly, as in a quantile search.
    """
    return _normalise_updates(
        list(_update_parts(data, prior, has_many_cdf_calls, condensed_parts or {}))
    )


def apply_conjugate_update(data: Data, prior: list[WeightedComponent]) -> MixtureBatch | None:
    """Return the closed-form posterior for any member count, or None if a part has none."""
    closed_forms = [_get_closed_form(data, part.component) for part in prior]
    updates = [
        _apply_closed_form(closed_form, data, part)
        for closed_form, part in zip(closed_forms, prior, strict=True)
        if closed_form
    ]
    return _normalise_updates(updates)[0] if len(updates) == len(prior) else None


def _normalise_updates(updates: list[ConjugateUpdate]) -> tuple[MixtureBatch, Floats]:
    """Return the normalised mixture and its log normalising constant. Overwrites `updates`."""
    log_max = reduce(np.maximum, (log_marginals.max(axis=0) for _, log_marginals in updates))
    # Only a positive count under a point mass at 0 has probability 0. Its posterior is the prior.
    impossible_rows = np.flatnonzero(log_max == -np.inf)
    log_max[impossible_rows] = 0
    for _, log_marginals in updates:
        log_marginals -= log_max
        log_marginals[:, impossible_rows] = 0
        exponentiate_in_place(log_marginals)
    total = reduce(np.add, (weights.sum(axis=0) for _, weights in updates))
    for _, weights in updates:
        weights *= 1 / total
    log_mean = log_max + np.log(total)
    log_mean[impossible_rows] = -np.inf
    parts = [WeightedComponent(weights, component) for component, weights in updates]
    return MixtureBatch(parts), log_mean


def compute_member_marginals(data: Data, component: Component) -> Floats:
    """Return each informative row's log marginal density minus `log_peak`, under each member.

    The shape is (member_count, row_count). With more than four members and no closed form, errors
    are about 1e-7 of the row's largest density. That suffices to fit mixture weights, but not to
    compare members whose densities are far below the largest.
    """
    member_count = len(component.support()[0])
    closed_form = _get_closed_form(data, component)
    if closed_form is None and member_count > _MAX_SEPARATE_MEMBERS:
        return integrate_member_marginals(data, component)
    log_marginals = np.empty((member_count, len(data)))
    if closed_form is not None:
        for rows in iterate_blocks(len(data), BLOCK_ENTRY_COUNT // member_count):
            log_marginals[:, rows] = closed_form(data.take(rows), component)[1]
        return log_marginals
    for member in range(member_count):
        member_part = WeightedComponent(
            np.ones((1, 1)), component.take(np.array([member]), slice(None))
        )
        for rows in iterate_blocks(len(data), BLOCK_ENTRY_COUNT // _QUADRATURE_ENTRIES):
            log_marginals[member, rows] = PanelIntegrals(
                data.take(rows), tabulate_log_density(member_part, data)
            ).log_total
    return log_marginals


def estimate_entries_per_row(
    data: Data, prior: list[WeightedComponent], has_many_cdf_calls: bool
) -> int:
    """Estimate the number of array entries that `apply_bayes_rule` stores for each row."""
    return sum(
        len(part.weights)
        if _select_closed_form(data, part, has_many_cdf_calls)
        else _QUADRATURE_ENTRIES
        for part in prior
    )


def estimate_nanoseconds_per_row(data: Data, prior: list[WeightedComponent]) -> int:
    """Estimate the time of an exact summary of one row."""
    return sum(
        len(part.weights)
        * _MEMBER_NANOSECONDS.get(type(part.component), _DEFAULT_MEMBER_NANOSECONDS)
        if _select_closed_form(data, part)
        else _QUADRATURE_NANOSECONDS
        for part in prior
    )


def has_closed_form(data: Data, prior: list[WeightedComponent]) -> bool:
    """Return whether `apply_bayes_rule` needs no quadrature."""
    return all(_select_closed_form(data, part) for part in prior)


def build_condensed_parts(
    data: Data, prior: list[WeightedComponent]
) -> dict[Component, CondensedPrior]:
    """Condense each continuous part of `prior` for which that is faster on informative `data`."""
    condensed_parts = {}
    for part in prior if len(data) >= _MIN_CONDENSED_ROWS else ():
        is_slow = estimate_nanoseconds_per_row(data, [part]) > _CONDENSED_NANOSECONDS
        is_continuous = not isinstance(part.component, PointMasses)
        if (
            is_slow
            and is_continuous
            and (condensed_prior := condense_prior(data, tabulate_log_density(part, data)))
        ):
            condensed_parts[part.component] = condensed_prior
    return condensed_parts


def _update_parts(
    data: Data,
    prior: list[WeightedComponent],
    has_many_cdf_calls: bool,
    condensed_parts: dict[Component, CondensedPrior],
) -> Iterator[ConjugateUpdate]:
    for part in prior:
        condensed_prior = condensed_parts.get(part.component)
        if not condensed_prior and (
            closed_form := _select_closed_form(data, part, has_many_cdf_calls)
        ):
            yield _apply_closed_form(closed_form, data, part)
        else:
            integrals = (
                CondensedIntegrals(data, condensed_prior)
                if condensed_prior
                else PanelIntegrals(data, tabulate_log_density(part, data))
            )
            yield (
                QuadratureComponent(integrals, np.arange(len(data))),
                integrals.log_total[None].copy(),
            )


def _apply_closed_form(
    closed_form: ClosedForm, data: Data, part: WeightedComponent
) -> ConjugateUpdate:
    posterior, log_marginals = closed_form(data, part.component)
    log_marginals += np.log(part.weights)
    return posterior, log_marginals


def _select_closed_form(
    data: Data, part: WeightedComponent, has_many_cdf_calls: bool = False
) -> ClosedForm | None:
    """Return the closed form, unless quadrature is faster than a special function per member."""
    if isinstance(part.component, Kernel):
        max_member_counts = (
            _MAX_CLOSED_FORM_NORMALS
            if type(part.component) is Normals
            else _MAX_CLOSED_FORM_KERNELS
        )
        if len(part.weights) > max_member_counts[has_many_cdf_calls]:
            return None
    return _get_closed_form(data, part.component)


def _get_closed_form(data: Data, component: Component) -> ClosedForm | None:
    if isinstance(component, PointMasses):
        return _update_point_masses
    return CLOSED_FORMS.get((type(data), type(component)))


def _update_point_masses(data: Data, prior: PointMasses) -> ConjugateUpdate:
    return prior, data.log_ratio(prior.location)


def iterate_exact_posteriors(
    data: Data,
    prior: MixtureBatch,
    log_cutoff: float,
    has_many_cdf_calls: bool = False,
    allows_condensed_prior: bool = False,
) -> Iterator[tuple[RowSelector, MixtureBatch, Floats]]:
    """Yield blocks of informative rows, each with its result from `apply_bayes_rule`.

    Atoms of posterior weight below exp(-`log_cutoff`) may be skipped. With
    `allows_condensed_prior`, many rows may use a condensed prior, whose errors are not smooth in
    the data.
    """
    atoms = prior.atoms
    condensed_parts = build_condensed_parts(data, prior.parts) if allows_condensed_prior else {}

    def compute_block_size(parts: list[WeightedComponent]) -> int:
        entry_count = estimate_entries_per_row(
            data,
            [part for part in parts if part.component not in condensed_parts],
            has_many_cdf_calls,
        )
        return (
            min(CONDENSED_BLOCK_ROWS, 8 * BLOCK_ENTRY_COUNT // (entry_count + 1))
            if condensed_parts
            else BLOCK_ENTRY_COUNT // entry_count
        )

    def update_rows(
        rows: RowSelector, parts: list[WeightedComponent]
    ) -> tuple[RowSelector, MixtureBatch, Floats]:
        return rows, *apply_bayes_rule(data.take(rows), parts, has_many_cdf_calls, condensed_parts)

    keeps_all_atoms = log_cutoff == np.inf or not len(data)
    if atoms is None or len(atoms.weights) <= _MAX_UNPRUNED_ATOMS or keeps_all_atoms:
        for rows in iterate_blocks(len(data), compute_block_size(prior.parts)):
            yield update_rows(rows, prior.parts)
        return
    location = atoms.component.support()[0]
    continuous_parts = prior.drop_atoms().parts
    first, stop = _find_atom_ranges(data, location[:, 0], np.log(atoms.weights[:, 0]), log_cutoff)
    for tile, atom_range in partition_into_tiles(first, stop, BLOCK_ENTRY_COUNT // 2):
        parts = [
            WeightedComponent(atoms.weights[atom_range], PointMasses(location[atom_range])),
            *continuous_parts,
        ]
        for rows in iterate_blocks(len(tile), compute_block_size(parts)):
            yield update_rows(tile[rows], parts)


def _find_atom_ranges(
    data: Data, location: Floats, log_weights: Floats, log_cutoff: float
) -> tuple[Indices, Indices]:
    """Return each row's index range of the atoms that are not negligible beside the nearest two."""
    next_atom = np.clip(np.searchsorted(location, data.estimate()), 1, len(location) - 1)
    nearest = np.array([next_atom - 1, next_atom])
    max_log_joint = (data.log_ratio(location[nearest]) + log_weights[nearest]).max(axis=0)
    low, high = data.reach(log_cutoff - max_log_joint)
    first, stop = np.searchsorted(location, low), np.searchsorted(location, high, side="right")
    return np.minimum(first, next_atom - 1), np.maximum(stop, next_atom + 1)
