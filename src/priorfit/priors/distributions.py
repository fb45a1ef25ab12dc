"""The prior distributions that users construct and fits return."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, find_run_starts
from priorfit.priors.base import Prior
from priorfit.priors.components import (
    Betas,
    Component,
    Exponentials,
    Gammas,
    InverseGammas,
    Normals,
    PointMasses,
    Uniforms,
)
from priorfit.priors.mixture_batch import WeightedComponent
from priorfit.validation import validate_float_array, validate_number, validate_positive

# Beyond these, a parameter's reciprocal or a scale's square overflows.
_MIN_PARAMETER, _MAX_SD = 1e-300, 1e150
# Weights whose sum is within this of 1 are not rescaled, so a saved prior loads exactly.
_WEIGHT_SUM_TOLERANCE = 1e-14


class Discrete(Prior):
    """A distribution on finitely many points.

    Parameters
    ----------
    atoms : array_like of shape (atom_count,)
        Finite values in any order, possibly repeated.
    weights : array_like of shape (atom_count,), optional
        Non-negative masses, which are normalised to sum to 1. They are equal by default.

    Examples
    --------
    >>> prior = Discrete([0, 4], [3, 1])
    >>> prior.mean(), float(prior.cdf(0))
    (1.0, 0.75)
    """

    name = "discrete"

    def __init__(self, atoms: ArrayLike, weights: ArrayLike | None = None) -> None:
        self.atoms = _validate_vector("atoms", atoms)
        self.weights = _normalise_weights(weights, len(self.atoms), "atoms")

    def parameters(self) -> dict[str, Any]:
        return {"atoms": self.atoms.tolist(), "weights": self.weights.tolist()}

    def components(self) -> list[WeightedComponent]:
        return _merge_parts(
            [WeightedComponent(self.weights[:, None], PointMasses(self.atoms[:, None]))]
        )

    def __str__(self) -> str:
        if len(self.atoms) == 1:
            return f"all mass at {self.atoms[0]:.4g}"
        return f"{len(self.atoms):,} atoms from {self.atoms.min():.4g} to {self.atoms.max():.4g}"


class Normal(Prior):
    """The normal distribution.

    Parameters
    ----------
    mean : float, default 0
        The mean, stored as the attribute `loc`.
    sd : float, default 1
        The standard deviation, stored as the attribute `scale`. 0 gives a point mass.

    Examples
    --------
    >>> round(float(Normal(0, 2).quantile(0.975)), 2)
    3.92
    """

    name = "normal"

    def __init__(self, mean: float = 0.0, sd: float = 1.0) -> None:
        self.loc, self.scale = validate_number("mean", mean), validate_number("sd", sd)
        if self.scale < 0:
            raise RowError("sd", None, sd, "must not be negative")
        if self.scale > _MAX_SD:
            raise RowError("sd", None, sd, f"must be at most {_MAX_SD:g}")

    def parameters(self) -> dict[str, Any]:
        return {"mean": self.loc, "sd": self.scale}

    def components(self) -> list[WeightedComponent]:
        if not self.scale:
            return _build_single_member(PointMasses, self.loc)
        return _build_single_member(Normals, self.loc, self.scale)


class Uniform(Prior):
    """The continuous uniform distribution.

    Parameters
    ----------
    low, high : float
        The finite bounds, with ``low < high``.

    Examples
    --------
    >>> float(Uniform(0, 4).cdf(1))
    0.25
    """

    name = "uniform"

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = validate_number("low", low), validate_number("high", high)
        if self.low >= self.high:
            raise InputError(f"low must be below high, but they are {low} and {high}")

    def parameters(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}

    def components(self) -> list[WeightedComponent]:
        return _build_single_member(Uniforms, self.low, self.high)


class Gamma(Prior):
    """The gamma distribution.

    The density is proportional to ``theta**(shape - 1) * exp(-rate * theta)``, for theta > 0.

    Parameters
    ----------
    shape, rate : float
        Positive parameters.

    Examples
    --------
    >>> prior = Gamma(2, 0.5)
    >>> prior.mean(), prior.scale
    (4.0, 2.0)
    """

    name = "gamma"

    def __init__(self, shape: float, rate: float) -> None:
        self.shape, self.rate = (
            _validate_parameter("shape", shape),
            _validate_parameter("rate", rate),
        )

    @property
    def scale(self) -> float:
        """The scale parameter, 1 / `rate`."""
        return 1 / self.rate

    def parameters(self) -> dict[str, Any]:
        return {"shape": self.shape, "rate": self.rate}

    def components(self) -> list[WeightedComponent]:
        return _build_single_member(Gammas, self.shape, self.rate)


class Beta(Prior):
    """The beta distribution.

    The density is proportional to ``theta**(a - 1) * (1 - theta)**(b - 1)``, for 0 < theta < 1.

    Parameters
    ----------
    a, b : float
        Positive shape parameters.

    Examples
    --------
    >>> Beta(2, 6).mean()
    0.25
    """

    name = "beta"

    def __init__(self, a: float, b: float) -> None:
        self.a, self.b = _validate_parameter("a", a), _validate_parameter("b", b)

    def parameters(self) -> dict[str, Any]:
        return {"a": self.a, "b": self.b}

    def components(self) -> list[WeightedComponent]:
        return _build_single_member(Betas, self.a, self.b)


class InverseGamma(Prior):
    """The inverse gamma distribution.

    The density is proportional to ``theta**(-shape - 1) * exp(-scale / theta)``, for theta > 0. As
    a prior for variances it has ``2 * shape`` degrees of freedom and location ``scale / shape``.

    Parameters
    ----------
    shape, scale : float
        Positive parameters. The mean is infinite for ``shape <= 1``, and the standard deviation
        for ``shape <= 2``.

    Examples
    --------
    >>> prior = InverseGamma(2, 3)
    >>> prior.mean(), prior.sd()
    (3.0, inf)
    """

    name = "inverse_gamma"

    def __init__(self, shape: float, scale: float) -> None:
        self.shape, self.scale = (
            _validate_parameter("shape", shape),
            _validate_parameter("scale", scale),
        )

    def parameters(self) -> dict[str, Any]:
        return {"shape": self.shape, "scale": self.scale}

    def components(self) -> list[WeightedComponent]:
        return _build_single_member(InverseGammas, self.shape, self.scale)


class Exponential(Prior):
    """The shifted exponential distribution.

    The density is ``exp(-(theta - loc) / scale) / scale``, for theta >= loc.

    Parameters
    ----------
    loc : float, default 0
        The lower bound of the support.
    scale : float, default 1
        The standard deviation, which must be positive.

    Examples
    --------
    >>> Exponential(1, 3).mean()
    4.0
    """

    name = "exponential"

    def __init__(self, loc: float = 0.0, scale: float = 1.0) -> None:
        self.loc, self.scale = validate_number("loc", loc), validate_positive("scale", scale)

    def parameters(self) -> dict[str, Any]:
        return {"loc": self.loc, "scale": self.scale}

    def components(self) -> list[WeightedComponent]:
        return _build_single_member(Exponentials, self.loc, self.scale)


class Laplace(Prior):
    """The Laplace, or double exponential, distribution.

    The density is ``exp(-abs(theta - loc) / scale) / (2 * scale)``.

    Parameters
    ----------
    loc : float, default 0
        The mean.
    scale : float, default 1
        The mean absolute deviation, which must be positive.

    Examples
    --------
    >>> round(Laplace(0, 3).var(), 6)
    18.0
    """

    name = "laplace"

    def __init__(self, loc: float = 0.0, scale: float = 1.0) -> None:
        self.loc, self.scale = validate_number("loc", loc), _validate_parameter("scale", scale)

    def parameters(self) -> dict[str, Any]:
        return {"loc": self.loc, "scale": self.scale}

    def components(self) -> list[WeightedComponent]:
        halves = Exponentials(np.full((2, 1), self.loc), np.array([[-self.scale], [self.scale]]))
        return [WeightedComponent(np.full((2, 1), 0.5), halves)]


class Mixture(Prior):
    """A finite mixture of priors.

    Parameters
    ----------
    parts : sequence of Prior
        One or more priors, which may be mixtures.
    weights : array_like of shape (len(parts),), optional
        Non-negative mixing weights, which are normalised to sum to 1. They are equal by default.

    Examples
    --------
    >>> sparse = Mixture([Discrete([0]), Normal(0, 3)], [0.9, 0.1])
    >>> round(sparse.var(), 6), sparse.median()
    (0.9, 0.0)
    """

    name = "mixture"

    def __init__(self, parts: Sequence[Prior], weights: ArrayLike | None = None) -> None:
        self.parts = tuple(parts) if isinstance(parts, Iterable) else ()
        if not self.parts or not all(isinstance(part, Prior) for part in self.parts):
            raise InputError(f"parts must be one or more priors, but they are {parts!r}")
        self.weights = _normalise_weights(weights, len(self.parts), "parts")

    def parameters(self) -> dict[str, Any]:
        return {"parts": list(self.parts), "weights": self.weights.tolist()}

    def components(self) -> list[WeightedComponent]:
        return _merge_parts(
            [
                WeightedComponent(part_weight * weights, component)
                for part_weight, prior in zip(self.weights, self.parts, strict=True)
                for weights, component in prior.components()
            ]
        )

    def __str__(self) -> str:
        if any(isinstance(part, Mixture) for part in self.parts):
            return f"a mixture of {self.batch.member_count:,} components"
        return " + ".join(f"{w:.3g} x ({p})" for w, p in zip(self.weights, self.parts, strict=True))


class Members(Prior):
    """A mixture of many distributions of one type, stored as columns of parameters.

    Parameters
    ----------
    kind : str
        The type of distribution, which determines the columns: "normals" (mean, sd), "gammas"
        (shape, rate), "betas" (a, b), "inverse_gammas" (shape, scale), "uniforms" (low, high),
        "exponentials" (origin, scale) or "points" (location).
    columns : sequence of array_like of shape (member_count,)
        The values of each parameter.
    weights : array_like of shape (member_count,)
        Non-negative mixing weights, which are normalised to sum to 1.

    Examples
    --------
    >>> Members("normals", [[-1, 3], [1, 1]], [0.5, 0.5]).mean()
    1.0
    """

    name = "members"

    def __init__(self, kind: str, columns: Sequence[ArrayLike], weights: ArrayLike) -> None:
        if kind not in Component.registry:
            raise InputError(f"kind must be one of {', '.join(Component.registry)}, not {kind!r}")
        names = [field.name for field in fields(Component.registry[kind])]
        self.kind = kind
        self.columns = [_validate_vector(name, c) for name, c in zip(names, columns, strict=False)]
        if len(columns) != len(names) or len({len(column) for column in self.columns}) > 1:
            raise InputError(
                f"columns of {kind} must be lists of equal length for {', '.join(names)}"
            )
        self.weights = _normalise_weights(weights, len(self.columns[0]), "members")
        self._component = Component.registry[kind](*(column[:, None] for column in self.columns))
        with np.errstate(all="ignore"):
            median = self._component.quantile(np.array(0.5))
            interior_point = np.where(
                np.isnan(median), self._component.compute_moments()[0], median
            )
            is_valid = ~np.isnan(self._component.log_pdf(interior_point))
            low, high = self._component.support()
        if isinstance(self._component, Gammas | Betas | InverseGammas):
            is_valid &= np.min(self.columns) >= _MIN_PARAMETER
        if not np.all(is_valid & (low <= interior_point) & (interior_point <= high)):
            raise InputError(f"columns are not valid parameters of {kind}")

    @classmethod
    def of(cls, component: Component, weights: ArrayLike) -> "Members":
        """Build a prior from the members of a component.

        Parameters
        ----------
        component : Component
            A component with one row.
        weights : array_like of shape (member_count,)
            The mixing weights.

        Returns
        -------
        Members

        Examples
        --------
        >>> Members.of(Normals(np.array([[-1.0], [3.0]]), np.ones((1, 1))), [1, 3]).mean()
        2.0
        """
        kind = next(
            name for name, class_ in Component.registry.items() if type(component) is class_
        )
        columns = np.broadcast_arrays(*(getattr(component, f.name) for f in fields(component)))
        return cls(kind, [column[:, 0] for column in columns], weights)

    def parameters(self) -> dict[str, Any]:
        columns = [column.tolist() for column in self.columns]
        return {"kind": self.kind, "columns": columns, "weights": self.weights.tolist()}

    def components(self) -> list[WeightedComponent]:
        return _merge_parts([WeightedComponent(self.weights[:, None], self._component)])

    def __str__(self) -> str:
        return f"{np.count_nonzero(self.weights):,} {self.kind}"


def _validate_parameter(name: str, value: float) -> float:
    if validate_positive(name, value) < _MIN_PARAMETER:
        raise RowError(name, None, value, f"must be at least {_MIN_PARAMETER:g}")
    return float(value)


def _validate_vector(name: str, values: ArrayLike) -> Floats:
    """Return a read-only copy of `values`, which must be one or more finite numbers."""
    array = np.array(validate_float_array(name, values), ndmin=1)
    if array.ndim > 1 or not array.size:
        raise InputError(f"{name} must list one or more numbers, but has shape {array.shape}")
    for row in np.flatnonzero(~np.isfinite(array))[:1]:
        raise RowError(name, int(row), float(array[row]), "must be finite")
    array.flags.writeable = False
    return array


def _normalise_weights(weights: ArrayLike | None, count: int, item_name: str) -> Floats:
    """Validate `count` weights, which are equal by default, and scale them to sum to 1."""
    values = _validate_vector("weights", np.ones(count) if weights is None else weights)
    if len(values) != count:
        raise InputError(f"there are {count} {item_name} but {len(values)} weights")
    for row in np.flatnonzero(values < 0)[:1]:
        raise RowError("weights", int(row), float(values[row]), "must not be negative")
    total = values.sum()
    if total == 0:
        raise InputError("weights must not all be 0")
    if abs(total - 1) < _WEIGHT_SUM_TOLERANCE:
        return values
    return _validate_vector("weights", values / total)


def _build_single_member(
    component_class: type[Component], *parameters: float
) -> list[WeightedComponent]:
    component = component_class(*(np.full((1, 1), value) for value in parameters))
    return [WeightedComponent(np.ones((1, 1)), component)]


def _merge_parts(parts: list[WeightedComponent]) -> list[WeightedComponent]:
    """Merge parts of the same type, drop members of weight 0, and sort and deduplicate atoms."""
    merged_parts = []
    for kind in dict.fromkeys(type(part.component) for part in parts):
        same_type_parts = [part for part in parts if type(part.component) is kind]
        weights = np.concatenate([part.weights for part in same_type_parts])
        has_weight = weights[:, 0] > 0
        if not has_weight.any():
            continue
        weights = weights[has_weight]
        columns = [
            np.concatenate([getattr(part.component, field.name) for part in same_type_parts])[
                has_weight
            ]
            for field in fields(kind)
        ]
        if kind is PointMasses:
            order = np.argsort(columns[0][:, 0], kind="stable")
            starts = find_run_starts(columns[0][order, 0])
            weights, columns = np.add.reduceat(weights[order], starts), [columns[0][order[starts]]]
        merged_parts.append(WeightedComponent(weights, kind(*columns)))
    return merged_parts
