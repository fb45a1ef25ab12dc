"""The plans of --plan."""

from dataclasses import replace

import numpy as np

from priorfit.cli.shrink.analysis import Analysis
from priorfit.data import Data, Normal
from priorfit.data.base import SAMPLE_SIZE
from priorfit.fitting.planning import DEFAULT_RELATIVE_SIZES, ExperimentPlan

# The rows give only a median precision and an average prior, for which a sample suffices.
_SAMPLE_ROW_COUNT = 200_000


def compute_plans(analysis: Analysis) -> dict[str, ExperimentPlan]:
    """Return the plans of the largest groups by label, or none without --plan."""
    options = analysis.settings.options
    if not options.experiment.plan:
        return {}
    return {label: _compute_plan(analysis, label) for label in analysis.list_largest_groups()}


def _compute_plan(analysis: Analysis, label: str) -> ExperimentPlan:
    options, decoder = analysis.settings.options, analysis.settings.decoder
    group, model = analysis.groups[label], analysis.results[label].model
    columns = group.sample_rows(decoder.column_names, _SAMPLE_ROW_COUNT / len(group))
    data, sd = decoder.build_data(columns), None
    sizes, reference_size = options.experiment.parse_plan_sizes(), options.experiment.reference_size
    if analysis.arms is None:
        covariates = decoder.build_covariates(columns) if model.dependence else None
        model = replace(model, data=data, covariates=covariates)
    else:
        model, arms = (
            replace(model, data=analysis.arms[1].input_data),
            data.take(data.get_fitted_mask()),
        )
        if not isinstance(arms, Normal):
            sd, median_size = _compute_log_ratio_sd(arms)
            sizes = sizes or np.ceil(median_size * DEFAULT_RELATIVE_SIZES).tolist()
        elif reference_size is None and SAMPLE_SIZE in arms.columns:
            reference_size = float(np.nanmedian(arms.columns[SAMPLE_SIZE]))
    return model.plan_experiment(
        sizes, sd=sd, reference_size=reference_size, threshold=options.theta_threshold
    )


def _compute_log_ratio_sd(arms: Data) -> tuple[float, float]:
    """Return sqrt(size) times the se of a log ratio of two arms, and the median size of an arm."""
    is_binomial = "trials" in arms.columns
    sizes = np.broadcast_to(arms.columns["trials" if is_binomial else "exposure"], len(arms))
    # A saved model can meet a table without events. Half an event keeps the variance finite.
    rate = max(float(arms.get_observations().sum()), 0.5) / float(sizes.sum(dtype=float))
    return float(np.sqrt(2 * (1 - is_binomial * rate) / rate)), float(np.median(sizes))
