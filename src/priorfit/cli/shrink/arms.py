"""The joint analysis of --test. All rows are in memory."""

import warnings
from collections import Counter
from typing import Any

import numpy as np

from priorfit.cli.shrink.analysis import (
    Analysis,
    AnalysisSettings,
    GroupResult,
    reject_selected_table,
)
from priorfit.cli.shrink.experiment_columns import CONTROL_SE, IS_CONTROL, MULTIPLIER, TEST_CODE
from priorfit.cli.shrink.input_loading import MAX_IN_MEMORY_ROWS, LoadedInput
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.output_columns import (
    COLUMN_ORDER,
    compute_all_columns,
    convert_best_columns,
)
from priorfit.cli.shrink.total_effect import compute_selected_sums
from priorfit.data import Data
from priorfit.data.row_store import Columns
from priorfit.design.labels import MISSING_CODE
from priorfit.dispatch import load
from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning, RowError
from priorfit.families import Family
from priorfit.models.arms.model import ArmsFit, fit_arms
from priorfit.tables import quote_value
from priorfit.tables.messages import ROW_NUMBERING_NOTE

_BASELINE_OPTIONS = {
    "control": "--control",
    "implicit_control": "--control-se",
    "average": "neither --control nor --control-se",
}
# The option of each argument that a `RowError` of `fit_arms` can name, and its requirement.
_ROW_REQUIREMENTS = {
    "se": "with --test, a standard error must be above 0",
    "control_se": "--control-se must be at least 0, and below the lift's se, which includes it",
}


def load_arms_model(options: ShrinkOptions) -> ArmsFit | None:
    """Load the model of --model, if any, and validate it against the other options."""
    if options.model is None:
        return None
    model, experiment = load(options.model), options.experiment
    if not isinstance(model, ArmsFit):
        raise InputError(f"{options.model} was not fitted with --test, so it cannot go with it")
    baseline = "average" if experiment.control is None else "control"
    baseline = baseline if experiment.control_se is None else "implicit_control"
    if (model.likelihood, model.baseline) != (options.likelihood.class_name.lower(), baseline):
        raise InputError(
            f"{options.model} was fitted to {model.likelihood} data with "
            f"{_BASELINE_OPTIONS[model.baseline]}: give the same options"
        )
    return model


def analyse_arms(
    loaded: LoadedInput, family: str | Family, model: ArmsFit | None, options: ShrinkOptions
) -> Analysis:
    """Fit the lifts unless there is a saved `model`, and store the output columns."""
    decoder, experiment = loaded.decoder, options.experiment
    if options.check_selection and model is None and experiment.control_se is not None:
        reject_selected_table(loaded)
    group = loaded.rows.build_single_group(MAX_IN_MEMORY_ROWS)
    inputs = group.read_partition(0, [*decoder.column_names, *loaded.experiment_names])
    data, codes = decoder.build_data(inputs), inputs[TEST_CODE]
    arguments: dict[str, Any] = {
        "test_index": np.array([*loaded.test_labels, None], object)[codes],
        "control": inputs.get(IS_CONTROL, experiment.control),
        "control_se": inputs.get(CONTROL_SE),
    }
    if IS_CONTROL in inputs:
        _validate_controls(inputs, loaded.test_labels)
    try:
        with warnings.catch_warnings():
            # The summary reports both.
            for category in (MissingRowsWarning, ConvergenceWarning):
                warnings.simplefilter("ignore", category)
            model = model or _fit_model(data, arguments, family, options)
            posterior = model.posterior(data, **arguments)
    except RowError as error:
        if error.row is None or error.argument not in _ROW_REQUIREMENTS:
            raise
        raise InputError(
            f"{_ROW_REQUIREMENTS[error.argument]}, which fails in row {error.row + 1} "
            f"{ROW_NUMBERING_NOTE}"
        ) from None
    best = posterior.select_best()
    columns = compute_all_columns(model.lift_fit, posterior, options) | convert_best_columns(best)
    group.write_partition(0, columns)

    unlabelled_count = int(np.count_nonzero(codes == MISSING_CODE))
    census, total_sums = posterior.input_data.census, None
    totals = Counter({key: census[key] for key in ("missing", "uninformative")})
    if options.decisions.total:
        total_sums = compute_selected_sums(
            posterior, inputs | columns, inputs.get(MULTIPLIER), options.decisions.compound
        )
    totals["missing"] -= unlabelled_count - len(loaded.total_rows)
    return Analysis(
        settings=AnalysisSettings(decoder, options, family, False, loaded.experiment_names),
        model=model.lift_fit,
        column_names=[name for name in COLUMN_ORDER if name in columns],
        groups={"": group},
        results={"": GroupResult(model.lift_fit, totals, total_sums=total_sums)},
        unlabelled_count=unlabelled_count - len(loaded.total_rows),
        sizes_without_prior={},
        null_description=None,
        test_labels=loaded.test_labels,
        arms=(model, posterior),
    )


def _fit_model(
    data: Data, arguments: dict[str, Any], family: str | Family, options: ShrinkOptions
) -> ArmsFit:
    try:
        return fit_arms(data, family=family, **arguments)
    except InputError as error:
        if "test_index" not in str(error):
            raise
        column = f"column {quote_value(options.experiment.test)}"
        raise InputError(str(error).replace("test_index", column)) from None


def _validate_controls(inputs: Columns, test_labels: list[str]) -> None:
    codes = inputs[TEST_CODE][inputs[IS_CONTROL]]
    counts = np.bincount(codes[codes != MISSING_CODE], minlength=len(test_labels))
    for code in np.flatnonzero(counts != 1)[:1]:
        raise InputError(
            f"--control must mark one arm of each test, but it marks {counts[code]} in the test "
            f"{quote_value(test_labels[code])}"
        )
