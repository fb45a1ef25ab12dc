"""The unseen species problem: the expected number of new species in further sampling."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Data, TruncatedPoisson, summarise
from priorfit.data.compression import build_frequency_table
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.priors import Prior
from priorfit.rules.base import select_fitted_rows
from priorfit.validation import validate_float_array

# Range of expected counts that the grid covers. Outside it, a species' contribution has reached
# its limit.
_MIN_EXPECTED_COUNT, _MAX_EXPECTED_COUNT = 1e-8, 1e6
# Resolution of the geometric grid on which a continuous prior is discretised.
_BINS_PER_DECADE = 200
# Prior quantiles, at equally spaced normal scores up to this one, are added to the bin edges to
# resolve a prior that is narrower than the grid.
_QUANTILE_COUNT, _MAX_NORMAL_SCORE = 128, 5
# Bins with less mass than this, relative to the largest, are at rounding level and are dropped.
_MIN_RELATIVE_MASS = 1e-15
# Upper limit on t, which keeps its product with an expected count finite.
_MAX_EFFORT = 1e75


def new_species(fit: Fit, t: ArrayLike, data: Data | None = None) -> Floats:
    """Compute the expected number of new species in `t` times as much further sampling.

    With m = theta * exposure, each observed species represents 1 / P(observed | m) species, of
    which a fraction ``exp(-m) * (1 - exp(-m * t))`` is unobserved now and observed later. This is
    averaged over the fitted prior and summed over the rows. The data carry little information on
    the rarest species, so beyond t of about log(species observed) the result depends on the family.

    Parameters
    ----------
    fit : Fit
        A fit to `pf.TruncatedPoisson` data with ``lowest=1``.
    t : float or array_like
        Non-negative further sampling effort, as a multiple of the effort so far.
    data : TruncatedPoisson, optional
        The observed species. The default is the fitted data, which a loaded fit does not hold.

    Returns
    -------
    float or ndarray
        The expected number of new species, in the shape of `t`.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.TruncatedPoisson([1, 2, 3, 4], weights=[60, 25, 10, 5])
    >>> round(float(new_species(pf.fit(data, "npmle"), 0.5)))
    25
    """
    rows = summarise(_validate_species_data(fit.posterior(data).data)).rows()
    efforts = _validate_efforts(t)
    if not len(rows):
        raise InputError("no usable row in counts")
    exposures, inverse = np.unique(rows.exposure, return_inverse=True)
    species_counts = np.bincount(inverse, rows.weights)
    theta, masses = _discretise_prior(
        fit.prior,
        _MIN_EXPECTED_COUNT / (exposures[-1] * efforts.max(initial=1)),
        _MAX_EXPECTED_COUNT / exposures[0],
    )
    totals = np.zeros(efforts.size)
    for block in iterate_blocks(len(exposures), BLOCK_ENTRY_COUNT // len(theta)):
        means = exposures[block, None] * theta
        # In terms of P(count = 1), the expression stays finite at theta = 0, where its limit is t.
        singleton_probability = np.exp(rows.truncation.compute_log_probability(np.ones(1), means))
        for index, effort in enumerate(efforts.flat):
            discovery_rates = singleton_probability * special.exprel(-means * effort)
            totals[index] += species_counts[block] @ discovery_rates @ masses * effort
    return totals.reshape(efforts.shape)[()]


def good_toulmin(data: Data, t: ArrayLike) -> Floats:
    """Compute the Good-Toulmin estimate of the number of new species, ``-sum((-t)**y * N(y))``.

    N(y) is the number of species observed y times. The estimate needs no prior and is unbiased.

    Parameters
    ----------
    data : TruncatedPoisson
        Counts of the observed species, with ``lowest=1``.
    t : float or array_like
        Further sampling effort, as a multiple of the effort so far. It must be in [0, 1], since
        the variance grows exponentially with the counts beyond 1.

    Returns
    -------
    float or ndarray
        The estimated number of new species, in the shape of `t`.

    Examples
    --------
    >>> import priorfit as pf
    >>> float(good_toulmin(pf.TruncatedPoisson([1, 2, 3], weights=[8, 4, 1]), 0.5))
    3.125
    """
    rows, efforts = build_frequency_table(_validate_species_data(data)), _validate_efforts(t)
    if efforts.max(initial=0) > 1:
        raise InputError(
            f"the Good-Toulmin series needs t of at most 1, but it is {efforts.max():g}: "
            "use pf.new_species for larger t"
        )
    rows = select_fitted_rows(rows)
    totals = [-(rows.weights @ (-effort) ** rows.counts) for effort in efforts.flat]
    return np.reshape(totals, efforts.shape)[()] + 0.0


def _validate_species_data(data: Data) -> TruncatedPoisson:
    if not isinstance(data, TruncatedPoisson):
        raise InputError(f"counting new species needs pf.TruncatedPoisson data, not {data!r}")
    if data.lowest != 1:
        raise InputError(
            f"counting new species needs data with lowest=1, but it is {data.lowest:.0f}"
        )
    return data


def _validate_efforts(t: ArrayLike) -> Floats:
    efforts = validate_float_array("t", t)
    if (is_invalid := ~((efforts >= 0) & (efforts <= _MAX_EFFORT))).any():
        raise InputError(
            f"t must be from 0 to {_MAX_EFFORT:g}, but it is {efforts[is_invalid].flat[0]}"
        )
    return efforts


def _discretise_prior(prior: Prior, low: float, high: float) -> tuple[Floats, Floats]:
    """Return locations and masses: the atoms, and the continuous part binned on [low, high]."""
    batch, location_parts, mass_parts = prior.batch, [], []
    if batch.atoms is not None:
        location_parts.append(batch.atoms.component.support()[0][:, 0])
        mass_parts.append(batch.atoms.weights[:, 0])
    if (continuous := batch.drop_atoms()).parts:
        grid = np.geomspace(low, high, int(_BINS_PER_DECADE * np.log10(high / low)))
        scores = np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, _QUANTILE_COUNT)
        quantiles = prior.quantile(special.ndtr(scores))
        edges = np.union1d(np.append(grid, 0), np.minimum(quantiles, high))
        edge_blocks = iterate_blocks(len(edges), 4 * BLOCK_ENTRY_COUNT // continuous.member_count)
        cdf = np.concatenate([continuous.cdf(edges[block]) for block in edge_blocks])
        location_parts.append((edges[1:] + edges[:-1]) / 2)
        mass_parts.append(np.diff(cdf))
    theta, masses = np.concatenate(location_parts), np.concatenate(mass_parts)
    is_retained = masses >= _MIN_RELATIVE_MASS * masses.max()
    return theta[is_retained], masses[is_retained]
