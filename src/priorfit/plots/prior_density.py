"""Plot of the density and atoms of a prior."""

from typing import TYPE_CHECKING, Any

import numpy as np

from priorfit.covariates.posterior.source import CovariateSource
from priorfit.data.base import build_frame
from priorfit.fitting import Fit
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import (
    BLUE,
    GREEN,
    LIGHT_BLUE,
    ORANGE,
    AxisScale,
    Span,
    add_legend,
    prepare_axes,
)
from priorfit.plots.plot_data import Columns, PlotData, Source, as_plot_data
from priorfit.priors import Prior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Bins over which the density is averaged. They are narrow enough to appear as a smooth curve.
_BIN_COUNT = 240
# Levels of the prior quantiles that determine the x-axis. The outer 0.2% tails are omitted.
_QUANTILE_LEVELS = np.linspace(0.002, 0.998, 84)
# Without data, the x-axis extends beyond the central range by up to this multiple of its width.
_OUTLIER_FACTOR = 3
# With data, the tails extend beyond the estimates by up to this fraction of their span.
_DATA_MARGIN = 0.15
# A prior narrower than this fraction of the estimates' span is drawn on their central range.
# Otherwise a nearly degenerate prior would fill the axis and appear wide.
_MIN_SPAN_RATIO = 0.02
# A continuous part, or an atom, with less probability would be invisible and is not drawn.
_MIN_CONTINUOUS_MASS = 0.002
_MIN_ATOM_MASS = 0.0005
# Probability outside the x-axis above which the legend reports it.
_MIN_REPORTED_CLIPPED_MASS = 0.01
# The y-axis covers at most this multiple of the density in the bin of this rank, so that a spike
# a few bins wide does not compress the rest of the curve.
_MAX_SPIKE_RATIO = 6
_SPIKE_BIN_COUNT = 8
_PROBABILITY_TICKS = (0, 0.25, 0.5, 0.75, 1)


def prior_table(source: Source | Prior) -> Any:
    """Tabulate the prior probability of each bin and atom, omitting the far tails.

    Parameters
    ----------
    source : Fit, Posterior or Prior
        The prior, or an object that holds it. A loaded fit is accepted.

    Returns
    -------
    DataFrame
        The probability ``mass`` from ``lower`` to ``upper``, which are equal for an atom. The
        column ``prior`` is "fitted". If the prior varies by row, it is "typical", followed by "low"
        and "high" or by "narrow" and "wide": the rows at the 10% and 90% quantiles of the prior's
        location, or else of its scale.

    Examples
    --------
    >>> import priorfit as pf
    >>> prior_table(pf.priors.Discrete([0, 2], [0.75, 0.25])).rows()
    [('fitted', 0.0, 0.0, 0.75), ('fitted', 2.0, 2.0, 0.25)]
    """
    priors, scale, plot_data = _resolve_source(source)
    columns, _ = _discretise_priors(priors, scale, plot_data)
    return build_frame(columns, plot_data.data if plot_data else None, by_row=False)


def prior(source: Source | Prior, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the prior density, with a stem for each atom.

    Parameters
    ----------
    source : Fit, Posterior or Prior
        The prior, or an object that holds it. A loaded fit is accepted.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default, a new pyplot figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    Examples
    --------
    >>> import priorfit as pf
    >>> from matplotlib.figure import Figure
    >>> prior(pf.priors.Normal(0, 1), ax=Figure().add_subplot()).get_ylabel()
    'Density'
    """
    priors, scale, plot_data = _resolve_source(source)
    columns, span = _discretise_priors(priors, scale, plot_data)
    names, lower, upper, mass = columns.values()
    is_atom = lower == upper
    is_stem = is_atom & (mass > _MIN_ATOM_MASS)
    density = mass / np.where(is_atom, 1, scale.to_coordinates(upper) - scale.to_coordinates(lower))
    has_density = mass[~is_atom].sum() > _MIN_CONTINUOUS_MASS
    has_secondary_axis = has_density and is_stem.any()
    peak_density = _compute_clipped_peak(density[~is_atom]) if has_density else 0.0
    stem_scale = peak_density / max(mass[is_stem].max(), 0.25) if has_secondary_axis else 1.0
    density_label = "Density of the logarithm" if scale.is_log else "Density"
    ylabel = density_label if has_density else "Probability"
    ax = prepare_axes(ax, f"True {scale.parameter_name}", ylabel)
    for name, colour in zip(dict.fromkeys(names), (BLUE, ORANGE, GREEN), strict=False):
        label = "" if name == "fitted" else f"A {name} prior"
        if has_density and (mask := (names == name) & ~is_atom).any():
            x = np.r_[lower[mask][0], (lower[mask] + upper[mask]) / 2, upper[mask][-1]]
            y = np.pad(density[mask], 1, "edge")
            if colour == BLUE:
                ax.fill_between(x, y, color=LIGHT_BLUE, linewidth=0)
            ax.plot(x, y, color=colour, linewidth=1.3, label=label)
            label = ""
        if (mask := (names == name) & is_stem).any():
            x, y = lower[mask], stem_scale * mass[mask]
            ax.vlines(x, 0, y, color=colour, linewidth=1.5)
            ax.plot(x, y, "o", color=colour, markersize=4, label=label)
    if has_secondary_axis:
        transforms = (lambda y: y / stem_scale, lambda y: y * stem_scale)
        secondary_axis = ax.secondary_yaxis("right", functions=transforms)
        secondary_axis.set_ylabel("Probability of an exact value")
    scale.configure_axis(ax, "x", span)
    # The legend of several priors needs more room.
    limit_ratio = 1.3 if names[0] == names[-1] else 1.45
    y_limit = limit_ratio * (peak_density or mass.max(initial=_MIN_CONTINUOUS_MASS))
    ax.set_ylim(0, y_limit)
    if has_secondary_axis or not has_density:
        # The margin for the legend must not show probabilities above 1.
        probability_axis = secondary_axis.yaxis if has_secondary_axis else ax.yaxis
        if y_limit / stem_scale > 1:
            probability_axis.set_ticks(_PROBABILITY_TICKS)
    notes = ["Vertical lines use the right axis"] * bool(has_secondary_axis)
    clipped_mass = 1 - mass[np.isin(names, ["fitted", "typical"])].sum()
    if clipped_mass > _MIN_REPORTED_CLIPPED_MASS:
        notes.append(f"{clipped_mass:.0%} lies off the scale")
    if has_density and density[~is_atom].max() > y_limit:
        notes.append("The peak is cut off")
    add_legend(ax, "upper right", *notes)
    return ax


def _compute_clipped_peak(density: Floats) -> float:
    """Return the maximum density, reduced if it belongs to a narrow spike."""
    sorted_density = np.sort(density)
    limit = _MAX_SPIKE_RATIO * sorted_density[-min(_SPIKE_BIN_COUNT, len(sorted_density))]
    return float(min(sorted_density[-1], limit) or sorted_density[-1])


def _resolve_source(source: Source | Prior) -> tuple[dict[str, Prior], AxisScale, PlotData | None]:
    """Return the priors to draw by name, their axis scale, and the rows if `source` has any."""
    if isinstance(source, Prior):
        return {"fitted": source}, AxisScale(""), None
    if isinstance(source, Fit) and source.data is None:
        name = "typical" if source.dependence else "fitted"
        return {name: source.prior}, AxisScale(source.likelihood), None
    plot_data = as_plot_data(source)
    return _select_representative_priors(plot_data), plot_data.scale, plot_data


def _select_representative_priors(plot_data: PlotData) -> dict[str, Prior]:
    """Select the fitted prior, or a typical row's and those at the 10% and 90% quantiles."""
    posterior = plot_data.posterior
    if not isinstance(posterior.source, CovariateSource):
        return {"fitted": posterior.prior}
    priors = {"typical": posterior.prior}
    if not len(plot_data.fitted_indices):
        return priors
    source = plot_data.sample_posterior.source
    assert isinstance(source, CovariateSource)
    transform = source.compute_transform()
    for values, names in [
        (transform.shift, ("low", "high")),
        (transform.scale_factor, ("narrow", "wide")),
    ]:
        if np.ptp(values):
            order = np.argsort(values)
            decile_indices = order[[len(order) // 10, -1 - len(order) // 10]]
            for name, index in zip(names, decile_indices, strict=True):
                priors[name] = source.model.build_prior(transform.take(index))
            break
    return priors


def _discretise_priors(
    priors: dict[str, Prior], scale: AxisScale, plot_data: PlotData | None
) -> tuple[Columns, Span]:
    """Return the columns of `prior_table`, and the span that the bins cover."""
    spans = np.array([_find_prior_span(prior, scale, plot_data) for prior in priors.values()])
    span = spans.min(), spans.max()
    edges = scale.compute_bin_edges(span, _BIN_COUNT)
    blocks = [_compute_masses(prior, edges) for prior in priors.values()]
    names = np.repeat(list(priors), [block.shape[1] for block in blocks])
    lower, upper, mass = np.hstack(blocks)
    return {"prior": names, "lower": lower, "upper": upper, "mass": mass}, span


def _find_prior_span(prior: Prior, scale: AxisScale, plot_data: PlotData | None) -> Span:
    """Return the range of the prior, without tails that extend beyond the data."""
    quantiles = prior.quantile(_QUANTILE_LEVELS)
    if plot_data is None or len(plot_data.observed_indices) < 2:
        return scale.find_inlier_span(quantiles, _OUTLIER_FACTOR)
    data_span = scale.pad_span(plot_data.estimate_span, _DATA_MARGIN, _DATA_MARGIN)
    quartiles = quantiles[len(quantiles) // 4], quantiles[-1 - len(quantiles) // 4]
    lower, upper = np.clip(
        quantiles[[0, -1]], min(data_span[0], quartiles[0]), max(data_span[1], quartiles[1])
    )
    data_width = np.ptp(scale.to_coordinates(plot_data.estimate_span))
    if np.ptp(scale.to_coordinates((lower, upper))) < _MIN_SPAN_RATIO * data_width:
        central_span = scale.find_inlier_span(plot_data.estimates[plot_data.scatter_indices], 0)
        return min(lower, central_span[0]), max(upper, central_span[1])
    return float(lower), float(upper)


def _compute_masses(prior: Prior, edges: Floats) -> Floats:
    """Stack the lower edges, upper edges and masses of the bins and then the atoms, in 3 rows."""
    blocks, continuous = [], prior.batch.drop_atoms()
    if continuous.parts:
        blocks.append([edges[:-1], edges[1:], np.maximum(np.diff(continuous.cdf(edges)), 0)])
    if (atoms := prior.batch.atoms) is not None:
        locations, weights = atoms.component.compute_moments()[0][:, 0], atoms.weights[:, 0]
        is_visible = (locations >= edges[0]) & (locations <= edges[-1])
        blocks.append([locations[is_visible], locations[is_visible], weights[is_visible]])
    return np.hstack(blocks)
