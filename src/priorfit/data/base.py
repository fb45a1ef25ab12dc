"""The base class of all data: validated columns and their likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from priorfit.data.columns import Column, convert_columns, to_float64, validate_finite
from priorfit.data.dask_data import DaskData, has_dask_collection
from priorfit.errors import RowError
from priorfit.numerics.arrays import (
    BLOCK_ROW_COUNT,
    Floats,
    Indices,
    Mask,
    RowSelector,
    iterate_blocks,
)
from priorfit.priors.base import Prior, Seed
from priorfit.priors.components import Kernel

#: The reasons for excluding a row from a fit. They are keys of `Data.census` and of model files.
EXCLUSION_REASONS = ("missing", "exact", "uninformative", "weightless")
#: An optional column that informs the model of the standard errors, and not the likelihood.
SAMPLE_SIZE = "sample_size"


class Kind(IntEnum):
    """The information that a row has about its theta. Only informative rows are fitted."""

    INFORMATIVE = 0
    MISSING = 1
    EXACT = 2
    UNINFORMATIVE = 3


class Data(ABC):
    """Rows of observations, each with an unknown parameter theta.

    Each likelihood is a subclass, and must be unimodal. A row is described by an `estimate`, a
    `width` and, for some likelihoods, a `shape`; compression needs nothing else. The likelihood
    methods are called on informative rows only. Their `theta` broadcasts against the rows, which
    lie along the last axis.

    Parameters
    ----------
    weights : array_like of shape (row_count,), float or None
        Frequency weights.
    **columns : array_like of shape (row_count,) or float
        The first column holds the observations. Any other may be a scalar.

    Attributes
    ----------
    columns : dict of str to ndarray
        The validated columns. A constant column, other than the first, is stored as a scalar.
    index : pandas.Index or None
        The index of the input, if it came from pandas.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([0.3, None, 1.5], se=[0.5, 1.0, 0.0])
    >>> isinstance(data, Data), data.census
    (True, {'fitted': 1, 'missing': 1, 'exact': 1, 'uninformative': 0, 'weightless': 0})
    """

    #: The name of the likelihood in model files.
    name: ClassVar[str]
    #: The lower and upper bounds of theta.
    support: ClassVar[tuple[float, float]]
    #: The null value of theta for tests that specify none.
    default_null: ClassVar[float | None] = None
    #: The marginal density of an uninformative row.
    uninformative_density: ClassVar[float] = 1.0
    #: Whether theta is a scale parameter, such as a variance, which plots draw on a log axis.
    is_scale_parameter: ClassVar[bool] = False
    #: The component class, conjugate if there is one, that smooth priors are built from.
    kernel: ClassVar[type[Kernel]]
    #: The names of the scalar columns that must be equal in data that are merged.
    settings: ClassVar[tuple[str, ...]] = ()
    #: Whether these are the `input_data` of a posterior whose own rows hold effective counts. Plots
    #: and reports then take their labels and precisions from these rows.
    has_effective_counts: ClassVar[bool] = False
    #: Every subclass, by its `name`.
    registry: ClassVar[dict[str, type["Data"]]] = {}
    #: True guarantees that every row is informative. False guarantees nothing.
    is_all_informative = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Data.registry[cls.name] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `DaskData` is no subclass, so `__init__`, which would compute the columns, is not called.
        if has_dask_collection([*args, *kwargs.values()]):
            return DaskData(cls, args, kwargs)
        return super().__new__(cls)

    def __init__(self, weights: ArrayLike | None, **columns: ArrayLike) -> None:
        if weights is not None:
            columns["weights"] = weights
        self.columns, self.index = convert_columns(**columns)
        self.is_all_informative = self._validate_columns()
        for name in list(self.columns)[1:]:
            # A scalar column enables faster code paths.
            column = self.columns[name]
            if (
                column.ndim
                and column.size
                and column[0] == column[-1] == column.min() == column.max()
            ):
                self.columns[name] = np.asarray(column[0])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} data: {len(self):,} rows>"

    # Methods that every likelihood implements.

    @abstractmethod
    def validate(self) -> bool:
        """Check the values in `columns`. The constructor calls this method.

        Returns
        -------
        bool
            True only if every row is informative. False is always safe, but slower.

        Raises
        ------
        InputError
            If a value is invalid.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([0, 3]).validate(), pf.Poisson([0, None]).validate()
        (True, False)
        """

    @abstractmethod
    def special_rows(self) -> dict[Kind, Mask]:
        """Identify the exact and the uninformative rows.

        Returns
        -------
        dict of Kind to ndarray of bool, of shape (row_count,) or ()
            A mask for each kind that the likelihood can have. Missing rows need no mask.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Binomial([1, 0], trials=[4, 0]).special_rows()
        {<Kind.UNINFORMATIVE: 3>: array([False,  True])}
        """

    @abstractmethod
    def estimate(self) -> Floats:
        """Compute the maximum likelihood estimate of each row's theta.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([3, 12], exposure=[2, 4]).estimate()
        array([1.5, 3. ])
        """

    @abstractmethod
    def width(self) -> Floats:
        """Compute the standard error of ``stabilise(estimate())``.

        Returns
        -------
        ndarray of shape (row_count,) or ()

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([3, 12], exposure=[4, 16]).width()
        array([0.5 , 0.25])
        """

    @abstractmethod
    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        """Build informative rows with the `settings` and `shape` of these rows.

        The result need not be observable: for example, its counts may be fractional.

        Parameters
        ----------
        estimate : ndarray of shape (row_count,)
            The maximum likelihood estimates.
        width : ndarray of shape (row_count,) or ()
            The standard errors on the variance-stabilised scale.
        weights : ndarray of shape (row_count,) or (), optional
            Frequency weights.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([0]).from_estimates(np.array([0.3, 2.0]), np.array(0.5)).counts
        array([1.2, 8. ])
        """

    @staticmethod
    @abstractmethod
    def stabilise(theta: Floats) -> Floats:
        """Apply the variance-stabilising transformation, which is increasing.

        Parameters
        ----------
        theta : ndarray
            Values within `support`.

        Returns
        -------
        ndarray
            The values on the scale where the standard error does not depend on theta.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson.stabilise(np.array([1.0, 9.0]))
        array([2., 6.])
        """

    @staticmethod
    @abstractmethod
    def unstabilise(u: Floats) -> Floats:
        """Invert `stabilise`.

        Parameters
        ----------
        u : ndarray
            Values on the variance-stabilised scale.

        Returns
        -------
        ndarray
            The values of theta.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson.unstabilise(np.array([2.0, 6.0]))
        array([1., 9.])
        """

    @abstractmethod
    def log_ratio(self, theta: Floats) -> Floats:
        """Compute the log-likelihood ratio of `theta` against each row's `estimate`.

        Parameters
        ----------
        theta : ndarray of shape (..., row_count) or (..., 1)
            Values within `support`.

        Returns
        -------
        ndarray of shape (..., row_count)
            A new array, which the caller may overwrite.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([1.0, 2.0], se=1).log_ratio(np.array([[0.0], [3.0]]))
        array([[-0.5, -2. ],
               [-2. , -0.5]])
        """

    @abstractmethod
    def log_peak(self) -> Floats:
        """Compute the log-likelihood at each row's `estimate`, including constant terms.

        Returns
        -------
        ndarray of shape (row_count,) or ()

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([0.0, 0.0], se=[1, 2]).log_peak().round(3)
        array([-0.919, -1.612])
        """

    @abstractmethod
    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        """Compute a likelihood interval: bounds on theta outside which ``log_ratio < -drop``.

        The interval may be moderately conservative. A tail that decays too slowly for the
        floating-point range is truncated at a large, finite distance.

        Parameters
        ----------
        drop : float or ndarray of shape (row_count,)
            The decrease in log-likelihood from its maximum.

        Returns
        -------
        lower, upper : ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([1.0], se=1).reach(4.5)
        (array([-2.]), array([4.]))
        """

    @abstractmethod
    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        """Draw new observations with the precision and weights of these rows.

        Parameters
        ----------
        theta : float or array_like of shape (row_count,)
            The true parameter values.
        rng : int or numpy.random.Generator, optional
            The seed or generator.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Binomial([0, 0], trials=[5, 8]).simulate([0.0, 1.0], rng=0).successes
        array([0., 8.])
        """

    # Methods that a likelihood may override.

    def shape(self) -> Floats | None:
        """Compute the shape parameter, if rows differ in more than `estimate` and `width`.

        Returns
        -------
        ndarray of shape (row_count,) or (), or None
            Non-negative values, scaled so that a change of 0.1 has little effect on the
            likelihood. None by default.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.StudentT([0.3, 1.2], se=1, df=[4, 8]).shape()
        array([1. , 0.5])
        """
        return None

    def with_shape(self, shape: Floats) -> Self:
        """Replace the shape parameter. A likelihood that overrides `shape` must implement this.

        Parameters
        ----------
        shape : ndarray of shape (row_count,)
            The new values.

        Returns
        -------
        Data
            Rows with the same estimates, widths and weights.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.StudentT([0.3, 1.2], se=1, df=3).with_shape(np.array([1.0, 0.5])).df
        array([4., 8.])
        """
        raise NotImplementedError

    def resolution(self) -> Floats:
        """Compute the stabilised distance over which a cubic approximates the likelihood.

        Returns
        -------
        ndarray of shape (row_count,) or ()
            `width` by default.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.StudentT([0.0, 0.0], se=3, df=[1, np.inf]).resolution()
        array([1., 3.])
        """
        return self.width()

    def core(self) -> tuple[Floats, Floats] | None:
        """Compute the interval of theta in which a heavy-tailed likelihood needs `resolution`.

        Outside the interval, the likelihood must be smooth on the scale of the distance from it.

        Returns
        -------
        tuple of two ndarrays of shape (row_count,), or None
            The lower and upper bounds. None, the default, for a light-tailed likelihood.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.StudentT([1.0], se=1, df=4).core()
        (array([-1.]), array([3.]))
        """
        return None

    def possible_rows(self) -> Self | None:
        """Enumerate the distinct rows of discrete data, for use as the keys of a lookup table.

        Returns
        -------
        Data or None
            At most ``len(self)`` rows, which include every informative row. None, the default,
            if there is no such enumeration.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([2, 0, 2, 2]).possible_rows().counts
        array([0., 1., 2.])
        """
        return None

    def positions(self) -> Indices:
        """Compute each row's index in the `possible_rows` of the data that it was taken from.

        A likelihood that overrides `possible_rows` must implement this.

        Returns
        -------
        ndarray of int, of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.TruncatedPoisson([3, 1, 3, 3]).positions()
        array([2, 0, 2, 2])
        """
        raise NotImplementedError

    def compute_effective_width(self) -> Floats:
        """Compute the local standard error of ``stabilise(estimate())``.

        Override this if it depends on the observation, which `width` must not.

        Returns
        -------
        ndarray of shape (row_count,) or ()

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.NegativeBinomial([0, 6], 1, 0.5).compute_effective_width()
        array([1., 2.])
        """
        return self.width()

    def compute_score_slope(self, theta: Floats) -> Floats:
        """Compute the derivative of the log-likelihood in link(theta), per ``estimate() - theta``.

        Parameters
        ----------
        theta : ndarray
            Values that broadcast against the rows.

        Returns
        -------
        ndarray
            By default ``width() ** -2``, which holds for a canonical link.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Gamma([1.0], 6).compute_score_slope(np.array([2.0]))
        array([3.])
        """
        return self.width() ** -2.0

    def from_score_slopes(
        self, estimate: Floats, slopes: Floats, theta: Floats, original_theta: Floats
    ) -> Self:
        """Build informative rows with these weights, whose `compute_score_slope` is `slopes`.

        Parameters
        ----------
        estimate, slopes, theta : ndarray of shape (row_count,)
            The new estimates, and the new slopes at `theta`.
        original_theta : ndarray of shape (row_count,)
            The values that correspond to `theta` in these rows.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> ones = np.ones(1)
        >>> pf.Poisson([1]).from_score_slopes(2 * ones, 4 * ones, ones, ones).counts
        array([8.])
        """
        return self.from_estimates(estimate, slopes**-0.5, self.columns.get("weights"))

    def compute_integration_scale(self) -> Floats | None:
        """Compute the length scale of a unimodal likelihood in theta, or in log(theta) if positive.

        Returns
        -------
        ndarray of shape (row_count,) or (), or None
            None, the default, selects adaptive quadrature, which is slower.

        Examples
        --------
        >>> import priorfit as pf
        >>> float(pf.Gamma([1.0], 12).compute_integration_scale())
        0.25
        """
        return None

    def compute_variance_coefficients(self) -> tuple[float, float, Floats | float] | None:
        """Compute (a, b, c) in the estimate's variance, width**2 (a + b theta + c theta**2).

        Returns
        -------
        tuple or None
            None, the default, if the estimate is biased.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Binomial([1], 4).compute_variance_coefficients()
        (0, 1, -1)
        """
        return None

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        """Compute the distribution function of a new observation with each row's precision.

        Parameters
        ----------
        observations : ndarray of shape (row_count,)
            Values within the range of an observation.
        theta : ndarray
            Values that broadcast against the rows.
        upper : bool
            Whether to return P(new > observation) instead of P(new <= observation).

        Returns
        -------
        ndarray

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Binomial([0], 2).compute_tail(np.zeros(1), np.array([0.5]), upper=True)
        array([0.75])
        """
        raise NotImplementedError

    def build_design(self, precision: dict[str, Any]) -> "Data":
        """Build unweighted rows with placeholder observations, which describe new measurements.

        Parameters
        ----------
        precision : dict
            Constructor arguments that replace those of these rows.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([3], 2).build_design({"exposure": 5.0}).exposure
        array([5.])
        """
        return self.build_rows(np.zeros(len(self)), {"weights": None, **precision})

    def build_rows(self, observations: Floats, replacements: dict[str, Any]) -> Self:
        """Build validated rows with new observations, and the other columns of these rows.

        Parameters
        ----------
        observations : ndarray of shape (row_count,)
            The first argument of the constructor.
        replacements : dict
            Constructor arguments that replace those of these rows.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([3], 2).build_rows(np.array([8.0]), {}).estimate()
        array([4.])
        """
        arguments: dict[str, Any] = dict(list(self.columns.items())[1:]) | replacements
        constructor: Any = type(self)
        rows: Self = constructor(observations, **arguments)
        return rows

    def shift_estimates(self, offset: float) -> Self | None:
        """Translate the likelihood of every row, if theta is a location parameter.

        Parameters
        ----------
        offset : float
            The value to add to the estimates.

        Returns
        -------
        Data or None
            None, the default, if theta is not a location parameter.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([1.0, 2.0], se=1).shift_estimates(10).x
        array([11., 12.])
        """
        return None

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        """Return whether an affine map of link(theta) gives rows of the same likelihood.

        Rows whose priors differ only by such a map can then share one lookup table.

        Parameters
        ----------
        has_scale_factor : bool
            Whether the map scales link(theta) as well as shifting it.

        Returns
        -------
        bool
            False by default.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([3]).is_closed_under_link_map(has_scale_factor=False)
        True
        """
        return False

    def replace_zeros(self, prior: Prior) -> Self:
        """Replace observations of 0 that would make the posterior degenerate.

        Parameters
        ----------
        prior : Prior
            The fitted prior under which the posterior will be computed.

        Returns
        -------
        Data
            By default, these rows unchanged. Replaced rows keep their weights.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Variance([0.0, 2.0], df=4).replace_zeros(pf.priors.Uniform(0, 10)).s2
        array([0.5, 2. ])
        """
        return self

    def count_degenerate_rows(self) -> dict[str, int]:
        """Count the rows whose observation is valid but cannot be fitted.

        Returns
        -------
        dict of str to int
            A row count for each plural description. Empty by default.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Variance([0.0, 2.0], df=4).count_degenerate_rows()
        {'zero variances': 1}
        """
        return {}

    @property
    def is_zero_truncated(self) -> bool:
        """Whether units with a count of 0 are unobserved, and those with a count of 1 observed."""
        return False

    # Methods that all likelihoods share.

    @property
    def weights(self) -> Floats:
        """The frequency weight of each row."""
        weights = self.get_weight_column()
        return weights if weights.ndim else np.broadcast_to(weights, len(self))

    @cached_property
    def census(self) -> dict[str, int]:
        """The number of rows that are fitted, missing, exact, uninformative and weightless."""
        counts = dict.fromkeys(EXCLUSION_REASONS, 0)
        if not self.is_all_informative or "weights" in self.columns:
            for rows in iterate_blocks(len(self)):
                block = self.take(rows)
                kinds = block.row_kinds()
                for kind in (Kind.MISSING, Kind.EXACT, Kind.UNINFORMATIVE):
                    counts[kind.name.lower()] += int(np.count_nonzero(kinds == kind))
                has_zero_weight = (kinds == Kind.INFORMATIVE) & (block.weights == 0)
                counts["weightless"] += int(np.count_nonzero(has_zero_weight))
        return {"fitted": len(self) - sum(counts.values()), **counts}

    @property
    def n_fitted(self) -> int:
        """The number of informative rows with a positive weight."""
        return self.census["fitted"]

    @property
    def n_missing(self) -> int:
        """The number of rows with a missing value."""
        return self.census["missing"]

    @classmethod
    def from_validated_columns(cls, weights: Floats | None, **columns: Column) -> Self:
        """Build informative rows without converting or validating the columns.

        Parameters
        ----------
        weights : ndarray of shape (row_count,) or (), or None
            Frequency weights.
        **columns : ndarray of shape (row_count,) or ()
            The columns, in the order of the constructor.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal.from_validated_columns(None, x=np.zeros(3), se=np.array(1.0))
        <Normal data: 3 rows>
        """
        data = object.__new__(cls)
        data.columns = columns if weights is None else {**columns, "weights": weights}
        data.index, data.is_all_informative = None, True
        return data

    def log_likelihood(self, theta: Floats) -> Floats:
        """Compute each row's log-likelihood, including constant terms.

        Parameters
        ----------
        theta : ndarray of shape (..., row_count) or (..., 1)
            Values within `support`.

        Returns
        -------
        ndarray of shape (..., row_count)
            The values are not multiplied by the weights.

        Examples
        --------
        >>> import priorfit as pf
        >>> np.exp(pf.Binomial([0, 1], trials=2).log_likelihood(np.array([0.5]))).round(6)
        array([0.25, 0.5 ])
        """
        return self.log_ratio(theta) + self.log_peak()

    def get_observations(self) -> Floats:
        """Return the first column: the estimates, counts, successes or sample variances.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Binomial([1, 3], trials=4).get_observations()
        array([1., 3.])
        """
        return np.asarray(next(iter(self.columns.values())), dtype=float)

    def get_stabilised_support(self) -> Floats:
        """Return the bounds of theta on the variance-stabilised scale.

        Returns
        -------
        ndarray of shape (2,)

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Variance([1.0], df=4).get_stabilised_support()
        array([-inf,  inf])
        """
        with np.errstate(divide="ignore"):
            return self.stabilise(np.array(self.support))

    def get_weight_column(self) -> Floats:
        """Return the frequency weights without broadcasting them.

        Returns
        -------
        ndarray of shape (row_count,) or ()

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([1, 3]).get_weight_column()
        array(1.)
        """
        return to_float64(self.columns.get("weights", np.ones(())))

    def row_kinds(self) -> NDArray[np.int8]:
        """Classify each row as informative, missing, exact or uninformative.

        Returns
        -------
        ndarray of int8, of shape (row_count,)
            Values of `Kind`.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([1, None, 1, 1], se=[1, 1, 0, np.inf]).row_kinds()
        array([0, 1, 2, 3], dtype=int8)
        """
        kinds = np.zeros(len(self), dtype=np.int8)
        if not self.is_all_informative:
            missing = [(Kind.MISSING, np.isnan(column)) for column in self.columns.values()]
            for kind, mask in [*self.special_rows().items(), *missing]:
                np.copyto(kinds, int(kind), where=mask)
        return kinds

    def get_fitted_mask(self) -> RowSelector:
        """Return a selector of the fitted rows: the informative ones with a positive weight.

        Returns
        -------
        ndarray of bool, of shape (row_count,), or slice
            ``slice(None)`` if the data are unweighted and validation found no special row.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([1, None, 3], weights=[1, 1, 0]).get_fitted_mask()
        array([ True, False, False])
        """
        if self.is_all_informative and "weights" not in self.columns:
            return slice(None)
        return (self.row_kinds() == Kind.INFORMATIVE) & (self.weights > 0)

    def take(self, rows: RowSelector) -> Self:
        """Select rows.

        Parameters
        ----------
        rows : slice, or ndarray of int or bool
            The rows to select.

        Returns
        -------
        Data
            The selected rows, without a pandas index.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Poisson([5, 6, 7]).take(np.array([2, 0])).counts
        array([7., 5.])
        """
        columns: dict[str, Any] = {
            name: column[rows] if column.ndim else column for name, column in self.columns.items()
        }
        data = self.from_validated_columns(columns.pop("weights", None), **columns)
        data.is_all_informative = self.is_all_informative
        return data

    def take_informative(self, rows: RowSelector) -> Self:
        """Select rows and mark them as informative, so that later checks are skipped.

        Parameters
        ----------
        rows : slice, or ndarray of int or bool
            The rows to select, which must all be informative.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Poisson([5, None, 7])
        >>> data.take_informative(data.get_fitted_mask()).counts
        array([5., 7.])
        """
        data = self.take(rows)
        data.is_all_informative = True
        return data

    def iterate_fitted_blocks(self, size: int = BLOCK_ROW_COUNT) -> Iterator[Self]:
        """Iterate over the fitted rows in blocks.

        Parameters
        ----------
        size : int, default 16384
            The maximum number of rows in a block. The default fits in the processor's cache.

        Yields
        ------
        Data
            A non-empty block of informative rows with positive weights.

        Examples
        --------
        >>> import priorfit as pf
        >>> [len(block) for block in pf.Poisson([5, None, 7, 8]).iterate_fitted_blocks(2)]
        [1, 2]
        """
        for rows in iterate_blocks(len(self), size):
            block = self.take(rows)
            block = block.take_informative(block.get_fitted_mask())
            if len(block):
                yield block

    def inflate_widths(self, width: Floats) -> Self:
        """Build informative rows with the same estimates and weights, but larger widths.

        Parameters
        ----------
        width : ndarray of shape (row_count,) or ()
            The new standard errors on the variance-stabilised scale.

        Returns
        -------
        Data

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Poisson([8, 12], exposure=4)
        >>> data.inflate_widths(2 * data.width()).counts
        array([2., 3.])
        """
        return self.from_estimates(self.estimate(), np.asarray(width), self.columns.get("weights"))

    def drop_sample_size(self) -> Self:
        """Remove the `sample_size` column, if there is one.

        Returns
        -------
        Data
            The same rows. A row whose sample size was missing stays missing.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.Normal([1.0, 2.0], se=1, sample_size=[10, None]).drop_sample_size().x
        array([ 1., nan])
        """
        if (sizes := self.columns.get(SAMPLE_SIZE)) is None:
            return self
        data = self.take(slice(None))
        data.index = self.index
        del data.columns[SAMPLE_SIZE]
        if not self.is_all_informative and np.isnan(sizes).any():
            first_name = next(iter(data.columns))
            data.columns[first_name] = np.where(np.isnan(sizes), np.nan, data.columns[first_name])
        return data

    def _validate_columns(self) -> bool:
        """Run `validate` and check the weights. Raise for the first invalid row of any column."""
        try:
            weights = self.columns.get("weights")
            is_complete = weights is None or not np.isnan(validate_finite("weights", weights)[0])
            return self.validate() and is_complete
        except RowError as error:
            first_error = error
        if first_error.row:
            self.take(slice(first_error.row))._validate_columns()
        raise first_error


def build_frame(columns: Mapping[str, Any], data: Data | None, *, by_row: bool = True) -> Any:
    """Build a pandas frame if `data` came from pandas, and a Polars frame otherwise.

    With `by_row`, a pandas frame has the index of `data`.
    """
    if data is not None and data.index is not None:
        import pandas as pd

        return pd.DataFrame(columns, index=data.index if by_row else None)
    import polars as pl

    return pl.DataFrame(columns, nan_to_null=True)
