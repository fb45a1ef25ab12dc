"""The fit of a prior to a moderated contrast, allowing for the correlation of its rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.covariates.columns import convert_to_covariates, select_covariate_rows
from priorfit.families import Family
from priorfit.families.auto.family import Auto
from priorfit.fitting import Fit, fit
from priorfit.fitting.estimation import defer_fit_warnings, issue_fit_warnings
from priorfit.models.linear_models.results import ModeratedContrast


def fit_contrast_prior(
    contrast: ModeratedContrast, family: str | Family, covariates: Any = None, **options: Any
) -> Fit:
    """Fit a prior. The arguments are those of `fit`.

    Noise that rows share shifts and skews their histogram, which a prior would attribute to true
    effects in every row. Under `auto`, correlated rows therefore get a symmetric prior.
    """
    # Every row of the matrix has a contrast, so none was selected by its result.
    options["check_selection"] = False
    corrects_errors = family == Auto.name or (isinstance(family, Auto) and family.correct_errors)
    if not (corrects_errors and contrast.models.mean_squared_correlation):
        return fit(contrast, family, covariates=covariates, **options)
    rows = contrast.inflated_rows
    indices = np.tile(np.arange(len(rows)), 2)
    mirrored_rows = rows.take(indices)
    mirrored_rows.columns["x"] = np.append(rows.x, -rows.x)
    mirrored_rows.columns["weights"] = rows.weights[indices] / 2
    if covariates is not None:
        covariates = convert_to_covariates(covariates, rows)
        options["covariates"] = select_covariate_rows(covariates, indices)
    with defer_fit_warnings():
        model = fit(mirrored_rows, family, **options)
    note = "rows are correlated, so the prior is symmetric"
    if contrast.variance_inflation > 1:
        note += f" and standard errors are multiplied by {contrast.variance_inflation**0.5:.2f}"
    model = replace(
        model,
        data=rows,
        covariates=covariates,
        census={kind: count // 2 for kind, count in model.census.items()},
        notes=(note, *model.notes),
    )
    issue_fit_warnings(model)
    return model
