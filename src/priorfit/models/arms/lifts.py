"""The reduction of arm-level data to lifts, with the part of their error that a test shares."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Binomial, Data, Normal, Poisson
from priorfit.data.base import Kind
from priorfit.data.columns import reject_rows, to_float64
from priorfit.data.dask_data import DaskData
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.posteriors.arguments import validate_data, validate_row_order, validate_row_values
from priorfit.posteriors.decisions.best_variant import Groups, encode_groups
from priorfit.posteriors.decisions.group_maxima import NO_GROUP, find_group_leaders

#: What a lift is measured against: a control arm, a control without a row, or the test's average.
BASELINES = ("control", "implicit_control", "average")
#: The likelihoods of arms. The lifts of counts are logarithms of rate ratios.
LIKELIHOODS = (Normal.name, Binomial.name, Poisson.name)

# With this pseudocount, the logarithm of a count has no bias of first order.
_PSEUDOCOUNT = 0.5
# The moments of that logarithm are tabulated for these expected counts, from this many terms.
# Beyond the table they are within 1% of their limits.
_LOG_EXPECTED_COUNTS, _TERM_COUNT = np.linspace(np.log(1e-3), np.log(200), 200), 400
# An arm's variance comes from its test's pooled rate, which does not share the arm's noise, unless
# the arm differs from that rate by more than this many standard errors.
_MAX_POOLED_Z = 2.0


class Lifts(NamedTuple):
    """Each arm's estimated lift, with its marginal standard error.

    A control, or the only arm of a test, is an exact row with the lift 0.
    """

    data: Normal
    tests: Groups
    baseline: str
    #: The fraction of each lift's error variance that comes from the control.
    control_shares: Floats
    #: The number of informative lifts in each row's test.
    sizes: Floats

    @property
    def is_informative(self) -> Mask:
        """Which rows have an estimated lift."""
        return self.data.row_kinds() == Kind.INFORMATIVE

    def compute_design_effects(self, correlations: Floats) -> Floats:
        """Return the number of rows that count as one, given their correlation within a test."""
        sizes = np.maximum(self.sizes, 1)
        if self.baseline == "average":
            return sizes / np.maximum(sizes - 1, 1)
        return 1 + (sizes - 1) * correlations


def sum_by_test(values: Floats, codes: Indices, is_included: Mask) -> Floats:
    """Return, for each row, the sum of `values` over the included rows of its test."""
    return np.bincount(codes + 1, np.where(is_included, values, 0))[codes + 1].astype(float)


def compute_lifts(data: Data, test_index: Any, control: Any, control_se: ArrayLike | None) -> Lifts:
    """Validate the arguments of `fit_arms`, and reduce them to lifts."""
    _validate_arms(data, test_index)
    tests = encode_groups(test_index, data, "test_index")
    codes, kinds = tests.codes, data.row_kinds()
    kinds[codes == NO_GROUP] = Kind.MISSING
    is_observed, is_exact = kinds == Kind.INFORMATIVE, np.zeros(len(data), bool)
    # Rows that are not observed give NaN or infinite intermediate values, which are replaced below.
    with np.errstate(all="ignore"):
        if isinstance(data, Normal):
            values, variances = data.estimate(), np.broadcast_to(data.width() ** 2, len(data))
        else:
            values, variances = _compute_log_rates(data, codes, is_observed)
            is_observed &= np.isfinite(variances)
        is_missing, shares = kinds == Kind.MISSING, np.zeros(len(data))
        if control_se is not None:
            baseline = "implicit_control"
            shares = _validate_control_se(control_se, control, data, is_observed) ** 2 / variances
        elif control is not None:
            baseline, controls = "control", _find_controls(control, data, tests)
            is_exact = controls == np.arange(len(data))
            is_missing |= is_missing[controls]
            is_observed &= is_observed[controls] & ~is_exact
            values, variances = values - values[controls], variances + variances[controls]
            shares = variances[controls] / 2 / variances
        else:
            baseline, sizes = "average", sum_by_test(np.ones(()), codes, is_observed)
            is_exact = is_observed & (sizes == 1)
            values = values - sum_by_test(values, codes, is_observed) / sizes
            total_variances = sum_by_test(variances, codes, is_observed)
            variances = variances * (1 - 2 / sizes) + total_variances / sizes**2
            is_observed &= ~is_exact
        x = np.where(is_missing, np.nan, np.where(is_observed, values, 0))
        se = np.where(is_observed, np.sqrt(variances), np.where(is_exact, 0, np.inf))
    lifts = Normal(x, se)
    lifts.index = data.index
    sizes = sum_by_test(np.ones(()), codes, is_observed)
    return Lifts(lifts, tests, baseline, np.where(is_observed, shares, 0), sizes)


def _validate_arms(data: Data, test_index: Any) -> None:
    if isinstance(data, DaskData):
        raise InputError("fit_arms needs data that are in memory, but data is a Dask collection")
    validate_data(data)
    if data.name not in LIKELIHOODS:
        raise InputError(f"arms must be {', '.join(LIKELIHOODS)} data, but these are {data.name}")
    if "weights" in data.columns:
        raise InputError("arms cannot have frequency weights: pass one row for each arm")
    if test_index is None:
        raise InputError("test_index must have the label of each arm's test, but it is None")
    if isinstance(data, Normal):
        requirement = "must be positive for an arm; for counts use pf.Binomial or pf.Poisson"
        reject_rows("se", requirement, lambda se: se == 0, data.columns["se"])


def _validate_control_se(
    control_se: ArrayLike, control: Any, data: Data, is_observed: Mask
) -> Floats:
    if control is not None:
        raise InputError("pass control for data on arms or control_se for lifts, but not both")
    if not isinstance(data, Normal):
        raise InputError(f"control_se needs lifts as pf.Normal data, but these are {data.name}")
    values = np.broadcast_to(validate_row_values("control_se", control_se, data), len(data))
    reject_rows(
        "control_se",
        "must be at least 0 and below the lift's se, which includes it",
        lambda value, se, is_checked: is_checked & ~((value >= 0) & (value < se)),
        values,
        data.width(),
        is_observed,
    )
    return values


def _find_controls(control: Any, data: Data, tests: Groups) -> Indices:
    """Return the index of the control of each row's test. A row without a test is its own."""
    codes, test_count = tests.codes, len(tests.labels)
    if isinstance(control, str) and control == "first":
        is_control = np.ones(len(data), bool)
    else:
        is_control = np.asarray(control)
        if is_control.shape != (len(data),) or not np.isin(is_control, (0, 1)).all():
            raise InputError(
                f'control must be "first" or a boolean for each of the {len(data):,} rows, such as '
                f"arm == 'control', but it is {control!r:.60}"
            )
        validate_row_order("control", control, data)
        is_control = is_control.astype(bool)
        counts = np.bincount(codes[is_control & (codes != NO_GROUP)], minlength=test_count)
        if len(invalid := np.flatnonzero(counts != 1)):
            raise InputError(
                f"control must mark one arm of each test, but it marks {counts[invalid[0]]} "
                f"in the test {tests.labels[invalid[0]]!r}"
            )
    controls = find_group_leaders(is_control.astype(float), codes, test_count)
    return np.where(codes == NO_GROUP, np.arange(len(data)), np.append(controls, 0)[codes])


def _compute_log_rates(data: Data, codes: Indices, is_observed: Mask) -> tuple[Floats, Floats]:
    """Return nearly unbiased estimates of the log rates of counts, and their variances.

    log(count + 1/2) is linearised in the log rate about an expected count. The variance is not
    finite in a test without events.
    """
    counts, is_binomial = data.get_observations(), isinstance(data, Binomial)
    sizes = to_float64(data.columns["trials" if is_binomial else "exposure"])
    total_counts = sum_by_test(counts, codes, is_observed)
    total_sizes = sum_by_test(sizes, codes, is_observed)
    expected = sizes * total_counts / total_sizes
    dispersions = 1 - is_binomial * total_counts / (total_sizes + _PSEUDOCOUNT)
    squared_z = (counts - expected) ** 2 / (expected * dispersions)
    expected += np.fmax(1 - _MAX_POOLED_Z**2 / squared_z, 0) * (counts - expected)
    dispersions = 1 - is_binomial * expected / (sizes + _PSEUDOCOUNT)
    log_expected = np.log(expected)
    bias_ratios, slope_ratios, variance_ratios = (
        np.interp(log_expected, _LOG_EXPECTED_COUNTS, column) for column in _tabulate_log_moments()
    )
    padded = expected + _PSEUDOCOUNT
    biases = bias_ratios * dispersions * expected / padded**2
    residuals = (np.log((counts + _PSEUDOCOUNT) / padded) - biases) * padded / expected
    log_rates = log_expected - np.log(sizes) + residuals / slope_ratios
    return log_rates, variance_ratios * dispersions / expected


@cache
def _tabulate_log_moments() -> Floats:
    """Tabulate moments of y = log(count + 1/2) for Poisson counts of mean m.

    The rows are its bias from log(m + 1/2) and its derivative by log m, both divided by their
    first-order approximations, and m times the variance of y divided by that derivative squared.
    """
    counts, means = np.arange(float(_TERM_COUNT))[:, None], np.exp(_LOG_EXPECTED_COUNTS)
    masses = np.exp(counts * _LOG_EXPECTED_COUNTS - means - special.gammaln(counts + 1))
    residuals = np.log((counts + _PSEUDOCOUNT) / (means + _PSEUDOCOUNT))
    bias = (masses * residuals).sum(axis=0)
    slope = (masses * residuals * (counts - means)).sum(axis=0)
    variance = (masses * (residuals - bias) ** 2).sum(axis=0)
    first_order_slope = means / (means + _PSEUDOCOUNT)
    first_order_bias = first_order_slope / (means + _PSEUDOCOUNT)
    return np.array(
        [bias / first_order_bias, slope / first_order_slope, means * variance / slope**2]
    )
