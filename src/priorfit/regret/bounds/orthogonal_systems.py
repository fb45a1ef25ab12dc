"""Hermite and Laguerre functions, whose images under K are orthogonal under a conjugate prior."""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.priors import Gamma, Normal, Prior
from priorfit.regret.models import NORMAL, POISSON, ObservationModel
from priorfit.validation import validate_float_array, validate_integer, validate_number


class OrthogonalSystem(ABC):
    """Bounded functions r_0, r_1, ... of theta, whose images under K are orthogonal.

    Inner products are expectations over y under the prior `base`.
    """

    model: ClassVar[ObservationModel]
    base: Prior

    @abstractmethod
    def __call__(self, order: int, theta: ArrayLike) -> Floats:
        """Evaluate the function of this order at each theta."""

    @abstractmethod
    def kernel(self, theta: ArrayLike, other: ArrayLike) -> Floats:
        """Evaluate the kernel of ``K* K``: the expected product of two posterior densities.

        Parameters
        ----------
        theta, other : array_like
            Values of theta, which are broadcast together.

        Returns
        -------
        ndarray
            ``E[p(theta | y) p(other | y)]``.

        Examples
        --------
        >>> Hermite(1.0).kernel(0.0, [0.0, 1.0]).round(4)
        array([0.1838, 0.0944])
        """

    @abstractmethod
    def eigenvalue(self, order: int) -> float:
        """Compute the eigenvalue of ``K* K`` for one basis function.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        float
            The eigenvalue.

        Raises
        ------
        InputError
            For Laguerre functions of shape other than 1, which are not eigenfunctions.

        Examples
        --------
        >>> round(Hermite(1.0).eigenvalue(0), 6)
        0.292046
        """

    @abstractmethod
    def density_energy(self, order: int) -> float:
        """Compute the squared norm of a basis function's image under K.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        float
            ``E[(K r)**2]``.

        Examples
        --------
        >>> round(Laguerre(1, 1).density_energy(0), 6)
        0.207107
        """

    @abstractmethod
    def peak(self, order: int) -> float:
        """Bound the absolute value of a basis function over all theta.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        float
            The supremum norm; for Laguerre functions of shape below 1, an upper bound on it.

        Examples
        --------
        >>> Laguerre(1, 1).peak(5)
        1.0
        """

    @abstractmethod
    def mean(self, order: int) -> float:
        """Compute the mean of a basis function under the base prior.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        float
            ``E[r(theta)]``.

        Examples
        --------
        >>> round(Laguerre(1, 1).mean(0), 6)
        0.414214
        """

    @abstractmethod
    def rule_expansion(self, order: int) -> dict[int, float]:
        """Expand a basis function's image under K1 in the images under K.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        dict of int to float
            Coefficients c such that ``K1 r`` is the sum of ``c[k] K r_k``.

        Examples
        --------
        >>> Laguerre(1, 1).rule_expansion(1)
        {0: -0.25, 1: -0.25, 2: 0.5}
        """

    def rule_product(self, order: int, other: int) -> float:
        """Compute the inner product of two basis functions' images under K1.

        Parameters
        ----------
        order, other : int
            Non-negative indices of the basis functions.

        Returns
        -------
        float
            ``E[(K1 r_order) (K1 r_other)]``, which is 0 if the orders differ by 3 or more.

        Examples
        --------
        >>> Hermite(1.0).rule_product(1, 4)
        0.0
        """
        first, second = self.rule_expansion(order), self.rule_expansion(other)
        return float(
            sum(first[k] * second[k] * self.density_energy(k) for k in first if k in second)
        )

    def rule_energy(self, order: int) -> float:
        """Compute the squared norm of a basis function's image under K1.

        Parameters
        ----------
        order : int
            Non-negative index of the basis function.

        Returns
        -------
        float
            ``E[(K1 r)**2]``.

        Examples
        --------
        >>> round(Laguerre(1, 1).rule_energy(0), 4)
        0.0152
        """
        return self.rule_product(order, order)


class Hermite(OrthogonalSystem):
    """Hermite functions, for the normal model and the base prior N(0, s).

    ``system(k, theta)`` is ``sqrt(a / k!) He_k(a theta) sqrt(phi(a theta))``. These functions are
    orthonormal on the real line and are the eigenfunctions of ``K* K``, which has Mehler's kernel.
    ``K1 r`` equals ``s / (1 + s) K r'``.

    Parameters
    ----------
    variance : float
        The positive prior variance s.

    Attributes
    ----------
    base : Prior
        The base prior.
    dilation : float
        The factor a, where ``a**2 = 2 (1 + s) / (s sqrt(1 + 2 s))``.
    decay : float
        The ratio of consecutive eigenvalues, ``s / (1 + s + sqrt(1 + 2 s))``.

    Examples
    --------
    >>> system = Hermite(1.0)
    >>> round(system.eigenvalue(1) / system.eigenvalue(0), 6), round(system.decay, 6)
    (0.267949, 0.267949)
    """

    model = NORMAL

    def __init__(self, variance: float) -> None:
        s = self.variance = validate_number("variance", variance)
        if s <= 0:
            raise InputError(f"variance must be positive, but it is {variance!r}")
        sqrt_term = math.sqrt(1 + 2 * s)
        self.base = Normal(0, math.sqrt(s))
        self.dilation = math.sqrt(2 * (1 + s) / s / sqrt_term)
        self.decay = s / (1 + s + sqrt_term)
        self._shrinkage = s / (1 + s)
        self._max_eigenvalue = 1 / math.sqrt(2 * math.pi * s * (1 + sqrt_term / (1 + s)))

    def __repr__(self) -> str:
        return f"Hermite({self.variance!r})"

    def __call__(self, order: int, theta: ArrayLike) -> Floats:
        x = self.dilation * validate_float_array("theta", theta)
        return math.sqrt(self.dilation) * _evaluate_hermite_function(_validate_order(order), x)

    def kernel(self, theta: ArrayLike, other: ArrayLike) -> Floats:
        # Mehler's kernel.
        a, b, s = (
            validate_float_array("theta", theta),
            validate_float_array("other", other),
            self.variance,
        )
        quadratic_form = (a * a + b * b - 2 * self._shrinkage * a * b) * (1 + s) / (1 + 2 * s)
        normaliser = 1 / (2 * math.pi * self._shrinkage * math.sqrt(1 + 2 * s))
        return normaliser * np.exp(-quadratic_form / (2 * self._shrinkage))

    def eigenvalue(self, order: int) -> float:
        return self._max_eigenvalue * self.decay ** _validate_order(order)

    def density_energy(self, order: int) -> float:
        return self.eigenvalue(order)

    def peak(self, order: int) -> float:
        return math.sqrt(self.dilation) * _compute_hermite_sup_norm(_validate_order(order))

    def mean(self, order: int) -> float:
        half_order, is_odd = divmod(_validate_order(order), 2)
        if is_odd:
            return 0.0
        # The prior times the function's Gaussian factor has this variance in x = dilation * theta.
        precision_ratio = 1 + self.dilation**2 * self.variance / 2
        variance = self.dilation**2 * self.variance / precision_ratio
        normaliser = self.dilation / precision_ratio / math.sqrt(2 * math.pi)
        central_binomial = math.comb(2 * half_order, half_order) / 4**half_order
        return math.sqrt(normaliser * central_binomial) * (variance - 1) ** half_order

    def rule_expansion(self, order: int) -> dict[int, float]:
        k, factor = _validate_order(order), self._shrinkage * self.dilation / 2
        lower_term = {k - 1: factor * math.sqrt(k)} if k else {}
        return {**lower_term, k + 1: -factor * math.sqrt(k + 1)}


class Laguerre(OrthogonalSystem):
    """Laguerre functions, for the Poisson model and the base prior Gamma(shape, rate).

    For theta >= 0, ``system(k, theta)`` is ``exp(-a theta / 2) L_k(a theta)``, where L has the
    parameter ``shape - 1``. These are eigenfunctions of ``K* K`` only for shape 1. ``K1 r`` equals
    ``K(theta r') / (1 + rate)``, and ``E[(K r)**2]`` equals
    ``(z rate / 4)**(shape / 2) z**k binom(k + shape - 1, k)``.

    Parameters
    ----------
    shape, rate : float
        Positive parameters of the base prior.

    Attributes
    ----------
    base : Prior
        The base prior.
    dilation : float
        The factor ``a = 2 sqrt(rate (1 + rate))``.
    decay : float
        The ratio ``z = (sqrt(1 + rate) - sqrt(rate))**2``.

    Examples
    --------
    >>> system = Laguerre(1, 1)
    >>> round(system.eigenvalue(0), 6), round(system.decay, 6)
    (0.585786, 0.171573)
    """

    model = POISSON

    def __init__(self, shape: float, rate: float) -> None:
        self.base = base = Gamma(shape, rate)
        self.shape, self.rate = base.shape, base.rate
        self.dilation = 2 * math.sqrt(self.rate * (1 + self.rate))
        self.decay = (math.sqrt(1 + self.rate) + math.sqrt(self.rate)) ** -2

    def __repr__(self) -> str:
        return f"Laguerre({self.shape!r}, {self.rate!r})"

    def __call__(self, order: int, theta: ArrayLike) -> Floats:
        x = self.dilation * _validate_rates("theta", theta)
        previous, current = np.zeros_like(x), np.exp(-x / 2)
        for k in range(_validate_order(order)):
            numerator = (2 * k + self.shape - x) * current - (k + self.shape - 1) * previous
            previous, current = current, numerator / (k + 1)
        return current

    def kernel(self, theta: ArrayLike, other: ArrayLike) -> Floats:
        # The sum over y is a modified Bessel function of the first kind.
        a, b = _validate_rates("theta", theta), _validate_rates("other", other)
        bessel_order, rate = self.shape - 1, self.rate
        half_argument = np.sqrt((1 + rate) * a * b)
        log_factor = math.log1p(rate) + self.shape * math.log(rate) - special.gammaln(self.shape)
        log_factor += (
            special.xlogy(bessel_order, half_argument) + 2 * half_argument - (1 + rate) * (a + b)
        )
        return np.exp(log_factor) * special.ive(bessel_order, 2 * half_argument)

    def eigenvalue(self, order: int) -> float:
        if self.shape != 1:
            raise InputError(
                f"Laguerre functions are eigenfunctions only for shape 1, not {self.shape:g}: "
                "see density_energy"
            )
        return self.dilation * self.density_energy(order)

    def density_energy(self, order: int) -> float:
        constant = (self.decay * self.rate / 4) ** (self.shape / 2)
        return constant * self.decay ** _validate_order(order) * self._evaluate_at_zero(order)

    def peak(self, order: int) -> float:
        # From shape 1 up, the supremum is attained at 0.
        value_at_zero = self._evaluate_at_zero(_validate_order(order))
        return value_at_zero if self.shape >= 1 else 2 - value_at_zero

    def mean(self, order: int) -> float:
        constant = (self.decay * self.rate) ** (self.shape / 2)
        return constant * (-self.decay) ** _validate_order(order) * self._evaluate_at_zero(order)

    def rule_expansion(self, order: int) -> dict[int, float]:
        k, factor = _validate_order(order), 1 / (2 * (1 + self.rate))
        lower_term = {k - 1: -factor * (k + self.shape - 1)} if k else {}
        return {**lower_term, k: -factor * self.shape, k + 1: factor * (k + 1)}

    def _evaluate_at_zero(self, order: int) -> float:
        return float(special.binom(order + self.shape - 1, order))


def _evaluate_hermite_function(order: int, x: Floats) -> Floats:
    """Evaluate He_k(x) sqrt(phi(x) / k!) by a normalised recurrence, which cannot overflow."""
    previous, current = np.zeros_like(x), np.exp(-x * x / 4) / (2 * math.pi) ** 0.25
    for k in range(order):
        previous, current = current, (x * current - math.sqrt(k) * previous) / math.sqrt(k + 1)
    return current


@cache
def _compute_hermite_sup_norm(order: int) -> float:
    # The stationary points solve x He_k = 2 k He_(k-1), so they are a Jacobi matrix's eigenvalues.
    squared_subdiagonal = np.arange(1.0, order + 1)
    squared_subdiagonal[-1:] *= 2
    stationary_points = np.linalg.eigvalsh(np.diag(np.sqrt(squared_subdiagonal), -1))
    return float(np.abs(_evaluate_hermite_function(order, stationary_points)).max())


def _validate_order(order: int) -> int:
    return validate_integer("order", order, 0)


def _validate_rates(name: str, values: ArrayLike) -> Floats:
    rates = validate_float_array(name, values)
    if np.any(rates < 0):
        raise InputError(f"{name} must not be negative, but it is {rates.min()}")
    return rates
