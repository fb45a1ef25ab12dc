"""A conformance test for the contract that every family must satisfy."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np

from priorfit.data import Binomial, Data, Normal, Poisson, StudentT, TruncatedPoisson, Variance
from priorfit.errors import InputError
from priorfit.families import NPMLE, Family
from priorfit.families.base import resolve_family
from priorfit.fitting.estimation import fit
from priorfit.fitting.loading import load_any
from priorfit.fitting.model import Fit
from priorfit.numerics.arrays import Floats
from priorfit.posteriors.arguments import validate_data_and_prior
from priorfit.priors import Discrete

# Rows in each simulated sample.
_SAMPLE_SIZE = 120
# Permitted change of a posterior mean or sd, in standard errors: between equivalent inputs, and
# after a change of units.
_INVARIANCE_TOLERANCE, _RESCALING_TOLERANCE = 1e-6, 0.01
# A family may exceed the log-likelihood of the NPMLE by this much, since that is not exact.
_LOG_LIKELIHOOD_TOLERANCE = 0.05
# Permitted difference between a prior's total mass and 1.
_MASS_TOLERANCE = 1e-9
# The changes of units that are tested, and the power of theta's unit in each column.
_UNIT_FACTORS = (1e-8, 1e8)
_UNIT_POWERS = {"x": 1, "se": 1, "s2": 1, "exposure": -1}
# In standard errors. A warm start may end anywhere within the solver's tolerance.
_WARM_START_TOLERANCE = 0.01


class FamilyCheckError(AssertionError):
    """A family failed some checks. The message has a line for each."""


def check_family(
    family: str | Family, data: Data | None = None, *, rescale: bool | None = None
) -> None:
    """Test that a family satisfies the contract of all families.

    Its prior must be valid, with a likelihood no higher than the NPMLE's. Its posteriors must be
    the same on a second call, on shuffled rows, on repeated rows in place of weights and after a
    warm start, and finite on tiny and constant data. It must save and load. A warning is a failure.

    Parameters
    ----------
    family : str or Family
        The family to test.
    data : Data, optional
        The rows to fit. The default is a small sample of each likelihood that `family` supports.
    rescale : bool, optional
        Whether the posteriors must also be equivariant to a change of units. The default is True
        only if all options have their defaults, because an option may be in the data's units.

    Raises
    ------
    FamilyCheckError
        If any check fails. The message lists every failure.

    Examples
    --------
    >>> import priorfit as pf
    >>> check_family(pf.families.PointNormal(), pf.Normal([0.1, -0.5, 4.0, 0.3], se=1))
    """
    if isinstance(family, str) and family in Family.registry:
        family = Family.registry[family]()
    if not isinstance(family, Family) or not hasattr(family, "name"):
        raise InputError(
            f"family must be a known name, or an instance of a Family with a name, not {family!r}"
        )
    samples = _select_samples(family) if data is None else [data]
    if not samples:
        raise InputError(f"there is no sample for the likelihoods {family.likelihoods}: pass data")
    if rescale is None:
        rescale = all(getattr(family, field.name) == field.default for field in fields(family))
    failures = []
    for sample in samples:
        rows = sample.take_informative(sample.get_fitted_mask())
        sample_failures = _iterate_failures(resolve_family(family, rows), rows, rescale)
        failures += [f"\n  on {rows.name} data, {failure}" for failure in sample_failures]
    if failures:
        raise FamilyCheckError(f"the {family.name} family failed:{''.join(failures)}")


def _select_samples(family: Family) -> list[Data]:
    """Return a sample of each supported likelihood, of unequal precision if that is supported."""
    pairs = zip(
        _simulate_samples(has_equal_precision=False),
        _simulate_samples(has_equal_precision=True),
        strict=True,
    )
    return [sample for pair in pairs for sample in [*filter(family.suits, pair)][:1]]


def _simulate_samples(has_equal_precision: bool) -> list[Data]:
    rng = np.random.default_rng(0)
    effects = rng.normal(1, 3, _SAMPLE_SIZE) * (rng.random(_SAMPLE_SIZE) < 0.4)
    rates = rng.gamma(2, 2, _SAMPLE_SIZE)
    se = rng.uniform(0.5, 2, _SAMPLE_SIZE)
    sizes = rng.integers(4, 30, _SAMPLE_SIZE)
    ones = np.ones(_SAMPLE_SIZE)
    if has_equal_precision:
        se, sizes = ones, np.full(_SAMPLE_SIZE, 20)
    return [
        Normal(ones, se).simulate(effects, rng),
        StudentT(ones, se, 6).simulate(effects, rng),
        Poisson(ones, se).simulate(rates, rng),
        TruncatedPoisson(ones).simulate(rates, rng),
        Binomial(ones, sizes).simulate(rates / (rates + 5), rng),
        Variance(ones, sizes).simulate(rates, rng),
    ]


def _iterate_failures(family: Family, rows: Data, rescale: bool) -> Iterator[str]:
    fits: list[Fit] = []
    if failure := _run_check("a plain fit", lambda: fits.append(_fit_and_validate(rows, family))):
        yield failure
        return
    checks = _FamilyChecks(family, rows, fits[0])
    checks_by_name = {
        "a second call": checks.check_determinism,
        "shuffled rows": checks.check_row_order,
        "weights against repeated rows": checks.check_weights,
        "one, two or identical rows": checks.check_tiny_data,
        "the likelihood": checks.check_log_likelihood,
        "saving and loading": checks.check_serialisation,
        **({"a change of units": checks.check_rescaling} if rescale else {}),
    }
    if type(family).refit_prior is not Family.refit_prior:
        checks_by_name["a warm start"] = checks.check_warm_start
    yield from filter(None, (_run_check(name, check) for name, check in checks_by_name.items()))


def _run_check(name: str, check: Callable[[], None]) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            check()
    except FamilyCheckError as error:
        return f"{name}: {error}"
    except Exception as error:
        return f"{name}: {type(error).__name__}: {error}"
    return None


def _assert_condition(condition: object, message: str) -> None:
    if not condition:
        raise FamilyCheckError(message)


def _fit_and_validate(rows: Data, family: Family) -> Fit:
    model = fit(rows, family, check_selection=False)
    validate_data_and_prior(rows, model.prior)
    total = float(model.prior.batch.compute_total_weight()[0])
    _assert_condition(abs(total - 1) < _MASS_TOLERANCE, f"the prior's mass is {total:g}, not 1")
    (low, high), (lower_bound, upper_bound) = model.prior.support(), family.bounds(rows)
    _assert_condition(
        lower_bound <= low and high <= upper_bound, "the prior reaches outside the family's bounds"
    )
    _assert_condition(
        np.isfinite(model.log_likelihood), f"the log-likelihood is {model.log_likelihood}"
    )
    _assert_condition(
        np.isfinite(_compute_moments(model, rows)).all(), "a posterior mean or sd is not finite"
    )
    return model


def _compute_moments(model: Fit, rows: Data) -> Floats:
    posterior = model.posterior(rows)
    return np.array([posterior.mean(), posterior.sd()])


class _FamilyChecks:
    """Each `check_` method raises `FamilyCheckError` if the family violates one property."""

    def __init__(self, family: Family, rows: Data, baseline: Fit) -> None:
        self.family, self.rows, self.baseline = family, rows, baseline
        self.baseline_moments = _compute_moments(baseline, rows)

    def check_determinism(self) -> None:
        is_equal = fit(self.rows, self.family, check_selection=False).prior == self.baseline.prior
        _assert_condition(is_equal, "it gave another prior; seed any randomness and keep no state")

    def check_warm_start(self) -> None:
        warm_fit = fit(
            self.rows,
            self.family,
            start=Discrete([self.rows.estimate().max()]),
            check_selection=False,
        )
        self._require_close(
            _compute_moments(warm_fit, self.rows), self.baseline_moments, _WARM_START_TOLERANCE
        )

    def check_row_order(self) -> None:
        order = np.random.default_rng(1).permutation(len(self.rows))
        self._require_close(
            self._refit_moments(self.rows.take(order)), self.baseline_moments, _INVARIANCE_TOLERANCE
        )

    def check_weights(self) -> None:
        repeats = np.random.default_rng(1).integers(1, 5, len(self.rows))
        repeated = self.rows.take(np.repeat(np.arange(len(self.rows)), repeats))
        weighted = self._replace_columns(weights=self.rows.weights * repeats)
        self._require_close(
            self._refit_moments(weighted), self._refit_moments(repeated), _INVARIANCE_TOLERANCE
        )

    def check_tiny_data(self) -> None:
        min_index, max_index = self.rows.estimate().argmin(), self.rows.estimate().argmax()
        for indices in ([0], [min_index, max_index], [min_index] * 20, [max_index] * 20):
            _fit_and_validate(self.rows.take(np.array(indices)), self.family)

    def check_log_likelihood(self) -> None:
        excess = (
            self.baseline.log_likelihood
            - fit(self.rows, NPMLE(), check_selection=False).log_likelihood
        )
        _assert_condition(
            excess <= _LOG_LIKELIHOOD_TOLERANCE,
            f"its logarithm is {excess:.3g} above the NPMLE's, which no distribution can be",
        )

    def check_serialisation(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            self.baseline.save(Path(directory) / "model.json")
            loaded = load_any(Path(directory) / "model.json")
        assert isinstance(loaded, Fit)
        _assert_condition(
            loaded.family == self.family,
            f"{self.family!r} came back as {loaded.family!r}; options must be numbers, text, None, "
            "priors or tuples, and __post_init__ must turn lists back into tuples",
        )
        _assert_condition(loaded.prior == self.baseline.prior, "the prior came back changed")

    def check_rescaling(self) -> None:
        columns = self.rows.columns
        names = _UNIT_POWERS.keys() & columns.keys()
        # A probability has no unit, so binomial data have none of these columns.
        for factor in _UNIT_FACTORS if names else ():
            rescaled = self._replace_columns(
                **{name: columns[name] * factor ** _UNIT_POWERS[name] for name in names}
            )
            moments = (
                _compute_moments(fit(rescaled, self.family, check_selection=False), rescaled)
                / factor
            )
            self._require_close(moments, self.baseline_moments, _RESCALING_TOLERANCE)

    def _replace_columns(self, **replacements: Floats) -> Data:
        columns = {**self.rows.columns, **{name: np.asarray(v) for name, v in replacements.items()}}
        return self.rows.from_validated_columns(columns.pop("weights", None), **columns)

    def _refit_moments(self, rows: Data) -> Floats:
        return _compute_moments(fit(rows, self.family, check_selection=False), self.rows)

    def _require_close(self, actual: Floats, expected: Floats, tolerance: float) -> None:
        estimate = self.rows.estimate()
        stabilised_limits = self.rows.stabilise(estimate) + self.rows.width() * np.array(
            [[-1], [1]]
        )
        se = np.abs(self.rows.unstabilise(stabilised_limits) - estimate).max(axis=0)
        max_change = float(np.max(np.abs(actual - expected) / se))
        _assert_condition(
            max_change <= tolerance,
            f"a posterior mean or sd moved by {max_change:.2g} standard errors, "
            f"more than {tolerance:g}",
        )
