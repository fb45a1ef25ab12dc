"""The base class of all priors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent
from priorfit.validation import validate_float_array, validate_probabilities, validate_sample_size

Seed = int | np.random.Generator | None

# Maximum number of (member, point) pairs that are evaluated at a time, which bounds memory use.
_MAX_BLOCK_ENTRIES = 4 * BLOCK_ENTRY_COUNT


class Prior(ABC):
    """A probability distribution for theta.

    A subclass defines `name`, `parameters` and `components`. Two priors are equal if their names
    and parameters are.

    Examples
    --------
    >>> import priorfit as pf
    >>> prior = pf.priors.Gamma(2, 0.5)
    >>> isinstance(prior, Prior), prior == pf.priors.Gamma(shape=2, rate=0.5)
    (True, True)
    """

    #: The name of the distribution in model files.
    name: ClassVar[str]
    #: Every subclass, by its `name`.
    registry: ClassVar[dict[str, type["Prior"]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Prior.registry[cls.name] = cls

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """Return the constructor arguments that reproduce this prior.

        Returns
        -------
        dict
            The values are numbers, strings, priors or lists of them.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Normal(1, 2).parameters()
        {'mean': 1.0, 'sd': 2.0}
        """

    @abstractmethod
    def components(self) -> list[WeightedComponent]:
        """Return the prior as a mixture.

        Returns
        -------
        list of WeightedComponent
            Pairs of weights, of shape (member_count, 1), and a component. The weights of all
            pairs sum to 1.

        Examples
        --------
        >>> import priorfit as pf
        >>> [(weights, component)] = pf.priors.Laplace(0, 2).components()
        >>> weights.ravel(), type(component).__name__
        (array([0.5, 0.5]), 'Exponentials')
        """

    @cached_property
    def batch(self) -> MixtureBatch:
        """The prior as a mixture batch with one row, which computes all summaries."""
        return MixtureBatch(self.components())

    def support(self) -> tuple[float, float]:
        """Return the bounds of the support.

        Returns
        -------
        lower, upper : float
            Either may be infinite.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Gamma(2, 0.5).support()
        (0.0, inf)
        """
        lower, upper = self.batch.support()
        return float(lower[0]), float(upper[0])

    def mean(self) -> float:
        """Compute the mean.

        Returns
        -------
        float
            It may be infinite for a heavy-tailed prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Gamma(2, 0.5).mean()
        4.0
        """
        return float(self.batch.compute_moments()[0][0])

    def sd(self) -> float:
        """Compute the standard deviation.

        Returns
        -------
        float
            It may be infinite for a heavy-tailed prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Gamma(4, 0.5).sd()
        4.0
        """
        return float(self.batch.compute_moments()[1][0])

    def var(self) -> float:
        """Compute the variance.

        Returns
        -------
        float
            It may be infinite for a heavy-tailed prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Gamma(4, 0.5).var()
        16.0
        """
        return self.sd() ** 2

    def median(self) -> float:
        """Compute the median.

        Returns
        -------
        float
            The smallest t with ``cdf(t) >= 0.5``.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Discrete([1, 2, 9]).median()
        2.0
        """
        return float(self.quantile(0.5))

    def pdf(self, t: ArrayLike) -> Floats:
        """Compute the probability density.

        Parameters
        ----------
        t : float or array_like
            Values of theta.

        Returns
        -------
        float or ndarray with the shape of `t`
            Infinite at an atom, and NaN where `t` is NaN.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Uniform(0, 4).pdf([1, 5])
        array([0.25, 0.  ])
        """
        return self._evaluate_elementwise(self.batch.pdf, t)

    def cdf(self, t: ArrayLike) -> Floats:
        """Compute the cumulative distribution function, P(theta <= t).

        Parameters
        ----------
        t : float or array_like
            Values of theta.

        Returns
        -------
        float or ndarray with the shape of `t`
            NaN where `t` is NaN.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Uniform(0, 4).cdf([1, 5])
        array([0.25, 1.  ])
        """
        return self._evaluate_elementwise(self.batch.cdf, t)

    def sf(self, t: ArrayLike) -> Floats:
        """Compute the survival function, P(theta > t).

        In the upper tail it is more accurate than ``1 - cdf(t)``.

        Parameters
        ----------
        t : float or array_like
            Values of theta.

        Returns
        -------
        float or ndarray with the shape of `t`
            NaN where `t` is NaN.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Uniform(0, 4).sf([1, 5])
        array([0.75, 0.  ])
        """
        return self._evaluate_elementwise(self.batch.sf, t)

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute quantiles.

        Parameters
        ----------
        q : float or array_like
            Probabilities in [0, 1].

        Returns
        -------
        float or ndarray with the shape of `q`
            The smallest t with ``cdf(t) >= q``. For 0 and 1, the bounds of the support.

        Raises
        ------
        InputError
            If a probability is outside [0, 1] or NaN.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Uniform(0, 4).quantile([0.25, 1])
        array([1., 4.])
        """
        return self._evaluate_elementwise(self.batch.quantile, validate_probabilities("q", q))

    def sample(self, k: int, rng: Seed = None) -> Floats:
        """Draw independent samples.

        Parameters
        ----------
        k : int
            The number of draws.
        rng : int or numpy.random.Generator, optional
            The seed or generator.

        Returns
        -------
        ndarray of shape (k,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.priors.Normal(0, 1).sample(3, rng=0).shape
        (3,)
        """
        return self.batch.sample(validate_sample_size(k), np.random.default_rng(rng))[:, 0]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Prior)
            and self.name == other.name
            and self.parameters() == other.parameters()
        )

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.parameters().items())
        return f"{type(self).__name__}({arguments})"

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value:.4g}" for name, value in self.parameters().items())
        return f"{type(self).__name__}({arguments})"

    def _evaluate_elementwise(self, function: Callable[[Floats], Floats], t: ArrayLike) -> Floats:
        """Apply `function` in blocks to the entries of `t` that are not NaN."""
        points = validate_float_array("t", t)
        values = points.flatten()
        indices = np.flatnonzero(~np.isnan(values))
        for block in iterate_blocks(len(indices), _MAX_BLOCK_ENTRIES // self.batch.member_count):
            values[indices[block]] = function(values[indices[block]])
        return values.reshape(points.shape)[()]
