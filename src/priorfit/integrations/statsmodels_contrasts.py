"""Centring of factor coefficients, which removes the sampling error common to all levels.

A contrast with a reference level contains the reference's error. `pf.fit` takes rows as
independent, so it would fit that error as an effect of every level. Deviations from the
precision-weighted mean of all levels are nearly uncorrelated.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats

# A level in a formula's term name: `C(school)[T.3]` against a reference, `C(school)[3]` without.
_LEVEL_PATTERN = re.compile(r"\[(T\.)?(?!S\.|H\.|D\.)([^\[\]]*|[\[(][^\[\]]*\])\](?=:|$)")
# Levels without a known reference are centred if correlation raises the variance of their mean z
# by more than this factor. Below it, the effect on false sign rates is within simulation error.
_MAX_UNCENTRED_INFLATION = 1.5
# The weights converge geometrically, and any weights give a valid contrast.
_WEIGHT_ITERATION_COUNT = 50
_CENTRED_SUFFIX = " - mean"


class Coefficients(NamedTuple):
    """Labelled estimates and their covariance matrix."""

    labels: list[Any]
    estimates: Floats
    covariance: Floats


class Factor(NamedTuple):
    """The coefficients of the levels of one categorical variable."""

    indices: list[int]
    #: The label of the level whose coefficient is fixed at 0, or None if there is no such level.
    reference: Any
    #: Whether the coefficients are known to be contrasts, whatever their covariance.
    is_contrast: bool


def compute_variance_inflation(covariance: Floats) -> float:
    """Return the variance of the mean z statistic, relative to that under independence."""
    usable_indices = _find_usable_indices(covariance)
    inverse_sd = covariance.diagonal()[usable_indices] ** -0.5
    total = inverse_sd @ covariance[np.ix_(usable_indices, usable_indices)] @ inverse_sd
    return float(total) / max(len(usable_indices), 1)


def find_formula_factors(names: dict[int, Any], model: Any) -> Iterator[Factor]:
    """Group coefficients whose formula terms differ only in the level of one variable."""
    groups: dict[tuple[str, str, bool], list[int]] = defaultdict(list)
    for index, name in names.items():
        # In an interaction, a variable with a reference level takes precedence.
        matches = sorted(_LEVEL_PATTERN.finditer(str(name)), key=lambda match: not match[1])
        if matches:
            prefix, suffix = name[: matches[0].start()], name[matches[0].end() :]
            groups[prefix, suffix, bool(matches[0][1])].append(index)
    for (prefix, suffix, is_contrast), indices in groups.items():
        reference = None
        if is_contrast:
            labels = {names[index] for index in indices}
            levels = _get_levels(model, prefix)
            absent_levels = [
                level for level in levels if f"{prefix}[T.{level}]{suffix}" not in labels
            ]
            reference_level = absent_levels[0] if len(absent_levels) == 1 else "reference"
            reference = f"{prefix}[{reference_level}]{suffix}"
        yield Factor(indices, reference, is_contrast)


def find_indicator_factors(indicators: dict[int, Floats], names: list[Any]) -> Iterator[Factor]:
    """Group adjacent columns of zeros and ones that are mutually exclusive."""
    runs: list[tuple[list[int], Any]] = []
    for index, column in indicators.items():
        is_one = column == 1
        if is_one.all() or not (is_one | (column == 0)).all():
            continue
        if runs and runs[-1][0][-1] == index - 1 and not (runs[-1][1] & is_one).any():
            runs[-1][0].append(index)
            runs[-1][1][is_one] = True
        else:
            runs.append(([index], is_one))
    for indices, is_covered in runs:
        reference = None if is_covered.all() else f"reference of {names[indices[0]]}"
        yield Factor(indices, reference, False)


def centre_factors(
    coefficients: Coefficients, factors: list[Factor], selected: list[int]
) -> Coefficients:
    """Return the `selected` coefficients, with each factor's as deviations from its mean level.

    A factor is centred if at least two of its coefficients are selected. If all are, a row for
    its reference level is inserted before them.
    """
    labels, estimates, covariance = coefficients
    labels, rows = list(labels), list(selected)
    # Each reference level gets a coefficient of 0 with no error.
    estimates, covariance = (
        np.pad(estimates, (0, len(factors))),
        np.pad(covariance, (0, len(factors))),
    )
    for factor in factors:
        reference_index = len(labels)
        labels.append(factor.reference)
        block = covariance[np.ix_(factor.indices, factor.indices)]
        levels = [factor.indices[index] for index in _find_usable_indices(block)]
        selected_levels = set(levels).intersection(selected)
        if len(selected_levels) < 2 or not (
            factor.is_contrast or compute_variance_inflation(block) > _MAX_UNCENTRED_INFLATION
        ):
            continue
        if factor.reference is not None:
            if len(selected_levels) == len(levels):
                rows.insert(min(map(rows.index, levels)), reference_index)
            levels.append(reference_index)
        weights = _estimate_precision_weights(covariance[np.ix_(levels, levels)])
        estimates[levels] -= weights @ estimates[levels]
        covariance[levels] -= weights @ covariance[levels]
        covariance[:, levels] -= (covariance[:, levels] @ weights)[:, np.newaxis]
        for index in levels:
            labels[index] = _label_as_centred(labels[index])
    return Coefficients(
        [labels[row] for row in rows], estimates[rows], covariance[np.ix_(rows, rows)]
    )


def _find_usable_indices(covariance: Floats) -> list[int]:
    variances = covariance.diagonal()
    return list(np.flatnonzero(np.isfinite(variances) & (variances > 0)))


def _estimate_precision_weights(covariance: Floats) -> Floats:
    """Return weights that sum to 1, inversely proportional to each level's variance.

    For independent levels with variances v, a deviation from the weighted mean has variance
    v - 1 / sum(1 / v), whatever error the levels share. The iteration inverts that relation.
    """
    weights = np.full(len(covariance), 1 / len(covariance))
    mean_variance = None
    for _ in range(_WEIGHT_ITERATION_COUNT):
        covariance_with_mean = covariance @ weights
        deviation_variances = np.maximum(
            covariance.diagonal() - 2 * covariance_with_mean + weights @ covariance_with_mean, 0
        )
        if mean_variance is None:
            mean_variance = deviation_variances.mean() / len(covariance)
        precisions = 1 / (deviation_variances + mean_variance)
        mean_variance = 1 / precisions.sum()
        weights = precisions * mean_variance
    return weights


def _get_levels(model: Any, prefix: str) -> list[Any]:
    """Return the levels of the formula's variable whose name ends `prefix`, if they are known."""
    design = getattr(model.data, "model_spec", None) or getattr(model.data, "design_info", None)
    for factor, info in getattr(design, "factor_infos", {}).items():
        if f":{prefix}".endswith(f":{factor.name()}"):
            return list(info.categories or ())
    return []


def _label_as_centred(label: Any) -> Any:
    if isinstance(label, tuple):
        return (*label[:-1], _label_as_centred(label[-1]))
    return str(label).replace("[T.", "[", 1) + _CENTRED_SUFFIX
