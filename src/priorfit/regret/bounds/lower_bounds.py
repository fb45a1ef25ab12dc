"""Minimax lower bounds over a class of priors, and their asymptotic rates."""

from dataclasses import replace
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.regret.bounds.assouad import PriorCube, find_best_cube
from priorfit.regret.bounds.van_trees import PriorBox, build_risk_terms
from priorfit.regret.bounds.van_trees_search import find_best_box
from priorfit.regret.classes import PriorClass, class_named, get_default_class_name
from priorfit.regret.models import ObservationModel, get_model
from priorfit.validation import validate_choice, validate_float_array, validate_integer

_METHODS = ("van_trees", "assouad")

# Limits on a class's scale, so that its fourth power neither underflows nor overflows.
_MIN_SCALE, _MAX_SCALE = 1e-75, 1e75


def lower_bound(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = None,
    scale: float = 1.0,
    *,
    method: str = "van_trees",
) -> float:
    """Compute a total regret that every method attains or exceeds on some prior in a class.

    Total regret is the expected sum of squared errors, minus that of an oracle that knows the
    prior. Divide by `n` for the individual regret. `hard_priors` returns the priors that prove
    the bound.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : {"compact", "subgaussian", "subexponential", "moment"}
        The condition on the priors:

        - compact: the support is in [-scale, scale], or [0, scale] for counts.
        - subgaussian: ``P(abs(theta) > t) <= 2 exp(-t**2 / (2 scale))``.
        - subexponential: ``P(abs(theta) > t) <= 2 exp(-t / scale)``.
        - moment: ``E[abs(theta)**power] <= scale**power``.

        The default is "subgaussian" for "normal" and "subexponential" for "poisson". The moment
        class has power 2.
    scale : float, default 1.0
        Scale of the class, from 1e-75 to 1e75.
    method : {"van_trees", "assouad"}, default "van_trees"
        "assouad" gives the bound of Polyanskiy and Wu with explicit constants. It is much smaller,
        and is 0 where the truncation cost exceeds it.

    Returns
    -------
    float
        A lower bound on the minimax total regret.

    Examples
    --------
    >>> round(lower_bound("normal", 10**6, "subgaussian", 1.0))
    13
    >>> round(lower_bound("normal", 10**6, "subgaussian", 1.0, method="assouad"), 4)
    0.0101
    """
    return _compute_bound(_resolve_class(model, prior_class, scale), n, method, "total")


def compound_lower_bound(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = None,
    scale: float = 1.0,
    *,
    method: str = "van_trees",
) -> float:
    """Bound the regret for n fixed values of theta whose empirical distribution is in a class.

    The bound holds against the separable oracle, and hence against the permutation-invariant one.
    For a compact class it equals `lower_bound`. A sample from a subgaussian or subexponential
    prior can be outside its class, so those classes use the widest interval that they contain,
    of radius ``sqrt(2 scale log 2)`` or ``scale log 2``.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : str, optional
        As in `lower_bound`.
    scale : float, default 1.0
        Scale of the class.
    method : {"van_trees", "assouad"}, default "van_trees"
        Inequality that proves the bound.

    Returns
    -------
    float
        A lower bound on the minimax compound regret.

    Examples
    --------
    >>> round(compound_lower_bound("poisson", 10**4, "compact", 1.0), 1)
    1.1
    """
    outer_class = _resolve_class(model, prior_class, scale)
    compact_class = replace(outer_class, name="compact", scale=outer_class.inner_radius)
    return _compute_bound(compact_class, n, method, "total")


def sequential_lower_bound(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = None,
    scale: float = 1.0,
    *,
    method: str = "van_trees",
) -> float:
    """Bound the accumulative regret, in which row t may use only rows 1 to t.

    Any bound on total regret also holds here, and "assouad" returns that. "van_trees" is higher:
    it sums the individual bounds at t = 1, ..., n for one distribution over priors.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : str, optional
        As in `lower_bound`.
    scale : float, default 1.0
        Scale of the class.
    method : {"van_trees", "assouad"}, default "van_trees"
        Inequality that proves the bound.

    Returns
    -------
    float
        A lower bound on the minimax accumulative regret.

    Examples
    --------
    >>> sequential_lower_bound("normal", 10**4) > 1.5 * lower_bound("normal", 10**4)
    True
    """
    return _compute_bound(_resolve_class(model, prior_class, scale), n, method, "accumulative")


def hellinger_lower_bound(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = None,
    scale: float = 1.0,
    *,
    method: str = "van_trees",
) -> float:
    """Bound the risk of estimating the marginal density of y from n rows.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : str, optional
        As in `lower_bound`.
    scale : float, default 1.0
        Scale of the class.
    method : {"van_trees", "assouad"}, default "van_trees"
        Inequality that proves the bound.

    Returns
    -------
    float
        A lower bound on the minimax expected squared Hellinger distance, as in `hellinger`.

    Examples
    --------
    >>> round(10**6 * hellinger_lower_bound("poisson", 10**6, "subexponential", 1.0))
    1
    """
    return _compute_bound(_resolve_class(model, prior_class, scale), n, method, "hellinger")


@overload
def hard_priors(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = ...,
    scale: float = ...,
    *,
    method: Literal["van_trees"] = ...,
    risk: str = ...,
) -> PriorBox: ...


@overload
def hard_priors(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = ...,
    scale: float = ...,
    *,
    method: Literal["assouad"],
    risk: str = ...,
) -> PriorCube: ...


def hard_priors(
    model: str | ObservationModel,
    n: int,
    prior_class: str | None = None,
    scale: float = 1.0,
    *,
    method: str = "van_trees",
    risk: str = "total",
) -> PriorBox | PriorCube:
    """Find the set of priors that proves a lower bound.

    All of them are in the class, and they are nearly indistinguishable from `n` rows.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : str, optional
        As in `lower_bound`.
    scale : float, default 1.0
        Scale of the class.
    method : {"van_trees", "assouad"}, default "van_trees"
        Inequality that proves the bound.
    risk : {"total", "accumulative", "hellinger"}, default "total"
        The risk whose bound is maximised.

    Returns
    -------
    PriorBox or PriorCube
        A box for "van_trees", or a cube for "assouad". Both have ``draw(rng)``, which returns a
        discrete prior.

    Examples
    --------
    >>> box = hard_priors("poisson", 10**4, "compact", 2.0)
    >>> box.draw(rng=0).support()[1]
    2.0
    >>> box.lower_bound(10**4) == lower_bound("poisson", 10**4, "compact", 2.0)
    True
    """
    return _find_hard_priors(_resolve_class(model, prior_class, scale), n, method, risk)


def regret_rate(
    model: str | ObservationModel, n: ArrayLike, prior_class: str | None = None
) -> Floats:
    """Evaluate the order of the lower bound on total regret, without its constant factor.

    =====================================  ============================
    Class                                  Rate
    =====================================  ============================
    compact                                ``(log n / log log n)**2``
    subgaussian, in the normal model       ``(log n)**2``
    subexponential, in the Poisson model   ``(log n)**3``
    =====================================  ============================

    In the Poisson model Robbins' rule attains these rates. The first two also hold for compound
    regret.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : float or array_like
        Sample sizes of at least 3.
    prior_class : str, optional
        A class in the table. The default is the model's unbounded class.

    Returns
    -------
    ndarray
        The rate, in the shape of `n`.

    Examples
    --------
    >>> regret_rate("poisson", [10**3, 10**6], "subexponential").round()
    array([ 330., 2637.])
    """
    dimension, power = _compute_effective_dimension(model, n, prior_class)
    return dimension**power


def hellinger_rate(
    model: str | ObservationModel, n: ArrayLike, prior_class: str | None = None
) -> Floats:
    """Evaluate the order of the lower bound on Hellinger risk, without its constant factor.

    It is ``log n / (n log log n)`` for the compact classes, and ``log n / n`` for the other two.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : float or array_like
        Sample sizes of at least 3.
    prior_class : str, optional
        As in `regret_rate`.

    Returns
    -------
    ndarray
        The rate, in the shape of `n`.

    Examples
    --------
    >>> round(float(hellinger_rate("normal", 1000, "subgaussian")), 6)
    0.006908
    """
    return _compute_effective_dimension(model, n, prior_class)[0] / validate_float_array("n", n)


def accumulative_range(individual_regrets: ArrayLike) -> tuple[float, float]:
    """Bound the minimax accumulative regret over n rows from both sides.

    Parameters
    ----------
    individual_regrets : array_like of shape (n,)
        The minimax individual regrets R_1, ..., R_n.

    Returns
    -------
    lower, upper : float
        ``n * R_n`` and ``R_1 + ... + R_n``.

    Examples
    --------
    >>> accumulative_range([1, 0.5, 0.25])
    (0.75, 1.75)
    """
    regrets = validate_float_array("individual_regrets", individual_regrets)
    if regrets.ndim != 1 or not regrets.size or not np.all(np.isfinite(regrets) & (regrets >= 0)):
        raise InputError("individual_regrets must list one or more finite non-negative numbers")
    return float(len(regrets) * regrets[-1]), float(regrets.sum())


def _resolve_class(model: str | ObservationModel, name: str | None, scale: float) -> PriorClass:
    """Build the class `name`, or the model's default class if `name` is None."""
    name = get_default_class_name(get_model(model)) if name is None else name
    prior_class = class_named(name, scale, model)
    if not _MIN_SCALE <= prior_class.scale <= _MAX_SCALE:
        raise InputError(
            f"scale must be from {_MIN_SCALE:g} to {_MAX_SCALE:g}, but it is {scale!r}"
        )
    return prior_class


def _find_hard_priors(
    prior_class: PriorClass, n: int, method: str, risk: str
) -> PriorBox | PriorCube:
    n = validate_integer("n", n)
    terms = build_risk_terms(risk, n)
    if validate_choice("method", method, *_METHODS) == "assouad":
        return find_best_cube(prior_class, n, terms.is_hellinger)
    return find_best_box(prior_class, terms)


def _compute_bound(prior_class: PriorClass, n: int, method: str, risk: str) -> float:
    priors = _find_hard_priors(prior_class, n, method, risk)
    return priors.bound if isinstance(priors, PriorCube) else priors.lower_bound(n, risk)


def _compute_effective_dimension(
    model: str | ObservationModel, n: ArrayLike, prior_class: str | None
) -> tuple[Floats, int]:
    """Return the order of the number of detectable directions, and its power in the regret."""
    model, sizes = get_model(model), validate_float_array("n", n)
    if not np.all(np.isfinite(sizes) & (sizes >= 3)):
        raise InputError(f"n must be finite and at least 3, but it is {n!r}")
    if prior_class == "compact":
        return np.log(sizes) / np.log(np.log(sizes)), 2
    default_name = get_default_class_name(model)
    if prior_class not in (None, default_name):
        raise InputError(
            f"in the {model.name} model a rate is known for prior_class 'compact' or "
            f"{default_name!r}, but it is {prior_class!r}"
        )
    return np.log(sizes), 2 if default_name == "subgaussian" else 3
