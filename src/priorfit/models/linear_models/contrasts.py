"""Conversion of names, expressions and vectors to contrasts of a design's coefficients."""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from priorfit.design.labels import is_library_instance
from priorfit.errors import InputError
from priorfit.models.linear_models.design import Design
from priorfit.models.linear_models.samples import format_names
from priorfit.numerics.arrays import Floats
from priorfit.validation import validate_float_array

# Relative size below which a sum of contrast weights is rounding error.
_ROUNDING_TOLERANCE = 1e-9


def parse_contrasts(contrast: Any, design: Design) -> dict[str, Floats]:
    """Return each contrast's weights on `design.names`, by label."""
    contrasts = _list_contrasts(contrast, design)
    if not contrasts:
        constant_names = [name for name, indices in design.factors.items() if len(indices) == 1]
        cause = f": design column {format_names(constant_names)} has only one level"
        raise InputError("contrast is empty" + cause * bool(constant_names))
    for label, count in Counter(label for label, _ in contrasts).items():
        if count > 1:
            raise InputError(f"contrast {label!r} is given {count} times")
    for label, weights in contrasts:
        _validate_contrast(label, weights, design)
    return dict(contrasts)


def _list_contrasts(contrast: Any, design: Design) -> list[tuple[str, Floats]]:
    if contrast is None:
        return _list_contrasts(_select_default_term(design), design)
    if isinstance(contrast, str):
        if contrast not in design.factors:
            return [(contrast, _parse_expression(contrast, design))]
        reference, *levels = design.factors[contrast]
        identity, names = np.eye(len(design.names)), design.names
        return [
            (f"{names[level]} - {names[reference]}", identity[level] - identity[reference])
            for level in levels
        ]
    if isinstance(contrast, int | np.integer) and not isinstance(contrast, bool):
        names = design.coefficient_names
        if not -len(names) <= contrast < len(names):
            raise InputError(f"contrast {contrast} is not an index of {format_names(names)}")
        return _list_contrasts(names[contrast], design)
    if is_library_instance(contrast, "pandas", "Series") and contrast.index.dtype.kind not in "iu":
        contrast = contrast.to_dict()
    if isinstance(contrast, Mapping):
        return _list_mapped_contrasts(contrast, design)
    if is_library_instance(contrast, "pandas", "DataFrame"):
        return _list_mapped_contrasts(dict(contrast.items()), design)
    if not hasattr(contrast, "__len__"):
        raise InputError(f"contrast must be a name, a vector or a list of them, not {contrast!r}")
    if len(contrast) and all(isinstance(entry, Real | np.bool_) for entry in contrast):
        return [_convert_vector(validate_float_array("contrast", contrast), design)]
    return [pair for entry in contrast for pair in _list_contrasts(entry, design)]


def _list_mapped_contrasts(mapping: Mapping[Any, Any], design: Design) -> list[tuple[str, Floats]]:
    """Convert weights by coefficient name, or contrasts by label."""
    if mapping and all(isinstance(value, Real) for value in mapping.values()):
        terms = [float(w) * _parse_expression(str(name), design) for name, w in mapping.items()]
        weights = np.sum(terms, axis=0)
        return [(_format_weights(weights, design), weights)]
    contrasts = []
    for label, value in mapping.items():
        if len(parsed := _list_contrasts(value, design)) != 1:
            raise InputError(f"contrast {label!r} must be one contrast, but it is {len(parsed)}")
        contrasts.append((str(label), parsed[0][1]))
    return contrasts


def _select_default_term(design: Design) -> str:
    """Return the only column of the design that is not constant."""
    level_indices = {index for indices in design.factors.values() for index in indices}
    constant_coefficients = design.coefficient_map @ design.basis.sum(axis=0)
    is_intercept = np.abs(constant_coefficients) > _ROUNDING_TOLERANCE
    is_intercept &= np.count_nonzero(is_intercept) == 1 and len(design.names) > 1
    terms = [
        name
        for index, name in enumerate(design.names)
        if index not in level_indices and not is_intercept[index]
    ]
    terms += design.factors
    if len(terms) != 1:
        raise InputError(f"the design has several terms: name a contrast of {format_names(terms)}")
    return terms[0]


def _convert_vector(vector: Floats, design: Design) -> tuple[str, Floats]:
    names = design.coefficient_names
    if design.has_added_intercept and not design.factors and len(vector) == len(names) - 1:
        vector = np.append(0, vector)
    if len(vector) != len(names):
        raise InputError(
            f"contrast has {len(vector):,} weights, but the design has the {len(names):,} "
            f"coefficients {format_names(names)}"
        )
    weights = np.zeros(len(design.names))
    weights[~design.is_reference] = vector
    return _format_weights(weights, design), weights


def _format_weights(weights: Floats, design: Design) -> str:
    terms = [
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} * '}{name}"
        for name, weight in zip(design.names, weights, strict=True)
        if weight
    ]
    return " ".join(terms).removeprefix("+ ") or "0"


def _index_names(design: Design) -> dict[str, int]:
    """Map names to indices. A level needs no factor name if it is unambiguous and not a number."""
    levels = [
        (design.names[index][len(factor) + 1 : -1], index)
        for factor, indices in design.factors.items()
        for index in indices
    ]
    counts = Counter(level for level, _ in levels)
    aliases = {
        level: index
        for level, index in levels
        if counts[level] == 1 and not re.fullmatch(r"[-+*/().\d\s]*", level)
    }
    return aliases | {name: index for index, name in enumerate(design.names)}


def _parse_expression(text: str, design: Design) -> Floats:
    """Evaluate a linear expression, such as ``(B + C) / 2 - A``, as weights on the names."""
    indices, identity = _index_names(design), np.eye(len(design.names))
    # Names may hold any character, so they are replaced by identifiers before parsing.
    alternatives = "|".join(map(re.escape, sorted(indices, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.])({alternatives})(?![\w.])")
    error = InputError(
        f"contrast {text!r} is not a linear combination of the design's coefficients "
        f"{format_names(design.names)}"
    )

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Subscript(ast.Name("_"), ast.Constant(int(index))) if index < len(identity):
                return identity[index]
            case ast.Constant(int(number) | float(number)):
                return float(number)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return evaluate_node(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left_node, operator, right_node):
                left, right = evaluate_node(left_node), evaluate_node(right_node)
                vector_count = np.ndim(left) + np.ndim(right)
                if isinstance(operator, ast.Add | ast.Sub) and vector_count != 1:
                    return left + right if isinstance(operator, ast.Add) else left - right
                if isinstance(operator, ast.Mult) and vector_count < 2:
                    return left * right
                if isinstance(operator, ast.Div) and not np.ndim(right) and right:
                    return left / right
        raise error

    source = pattern.sub(lambda match: f"_[{indices[match[1]]}]", text).strip()
    try:
        weights = evaluate_node(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, OverflowError):
        raise error from None
    if not np.ndim(weights):
        raise error
    return np.asarray(weights)


def _validate_contrast(label: str, weights: Floats, design: Design) -> None:
    if not (np.isfinite(weights).all() and weights.any()):
        raise InputError(f"the weights of contrast {label!r} must be finite, and not all 0")
    intercept_weight = weights[0] if design.has_added_intercept else 0
    for factor, indices in design.factors.items():
        level_weights = weights[indices]
        excess = abs(level_weights.sum() - intercept_weight) / np.abs(weights).max()
        if level_weights[design.is_reference[indices]].any() and excess > _ROUNDING_TOLERANCE:
            raise InputError(
                f"contrast {label!r} is not estimable: its weights on the levels of {factor!r}, "
                f"{format_names([design.names[index] for index in indices])}, must sum to "
                f"{intercept_weight:g}, but sum to {level_weights.sum():g}"
            )
