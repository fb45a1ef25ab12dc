"""Properties common to all families: the checker, option validation and the manual's examples."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit import families
from priorfit.families import Family, LogSpline, Optimum, ScaleMixture, SmoothNPMLE, Unimodal
from priorfit.fitting import FamilyCheckError, check_family

MANUAL_PATH = Path(__file__).resolve().parents[2] / "docs" / "families.md"
FAMILY_NAMES = families.names()
MODAL_FAMILY_CLASSES = [
    family_class for family_class in Family.registry.values() if hasattr(family_class, "mode")
]


@pytest.fixture(autouse=True)
def isolated_family_registry(monkeypatch):
    monkeypatch.setattr(Family, "registry", dict(Family.registry))


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_builtin_family_passes_checker_and_is_exported_and_documented(name):
    check_family(name)
    assert Family.registry[name].__name__ in families.__all__
    assert f"| `{name}` |" in MANUAL_PATH.read_text()


@pytest.mark.parametrize(
    "family",
    [
        families.PointLaplace(mode=1, scale=2),
        ScaleMixture(grid=np.array([2, 1]), null_weight=3),
        Unimodal(shape="non-negative", tolerance=1),
        LogSpline(grid=range(-12, 13), df=np.int64(4), penalty=0.1),
        SmoothNPMLE(width=1),
    ],
)
def test_family_with_options_passes_checker(family):
    check_family(family, simulate("unequal", 100))


@pytest.mark.parametrize("family_class", MODAL_FAMILY_CLASSES)
def test_estimated_mode_is_shift_and_scale_equivariant(family_class):
    data, family = simulate("unequal", 1500), family_class(mode="estimate")
    expected = pf.fit(data, family).posterior().mean()
    for scale, shift in [(1, 1e9), (1e-8, 0)]:
        transformed = pf.fit(pf.Normal(data.x * scale + shift, data.se * scale), family).posterior()
        assert np.all(np.abs((transformed.mean() - shift) / scale - expected) < 0.01 * data.se)
    assert pf.fit(pf.Normal([4.0] * 50, 1), family).prior.mean() == pytest.approx(4, abs=1e-6)


@pytest.mark.parametrize("family_class", [*MODAL_FAMILY_CLASSES, LogSpline, SmoothNPMLE])
def test_family_preserves_rare_signals_and_distant_outlier(family_class):
    sparse_data = pf.Normal(np.random.default_rng(0).normal(6.0 * (np.arange(100_000) < 50)), 1)
    means = pf.fit(sparse_data, family_class()).posterior(sparse_data.take(slice(1000))).mean()
    assert np.median(means[:50]) > 5
    assert np.abs(means[50:]).mean() < 0.25
    data = simulate("outlier", 1000)
    assert pf.fit(data, family_class()).posterior().mean()[-1] == pytest.approx(data.x[-1], abs=2)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Unimodal(mode="guess"), 'mode must be a number or "estimate"'),
        (lambda: Unimodal(shape="round"), "shape must be one of free, symmetric"),
        (lambda: Unimodal(null_weight=0.5), "null_weight must be at least 1"),
        (lambda: ScaleMixture(grid=[1, -1]), "grid must not be negative"),
        (lambda: ScaleMixture(grid=[]), "grid must list one or more finite numbers"),
        (lambda: families.Horseshoe(scale=0), "scale must be positive"),
        (lambda: LogSpline(df=2.5), "df must be a whole number"),
        (lambda: LogSpline(grid=[1, 2]), "grid needs more points than df"),
        (lambda: pf.fit(pf.Poisson([1]), LogSpline(grid=range(-1, 9))), "grid runs from -1"),
        (lambda: pf.fit(pf.Poisson([1]), Unimodal(mode=-1)), "but mode is -1"),
        (lambda: pf.fit(pf.Poisson([1]), Unimodal(mode=0, shape="symmetric")), "impossible"),
        (lambda: pf.fit(pf.Poisson([1]), "horseshoe"), "choose from .*log_spline.*unimodal"),
        (lambda: check_family(Unimodal), "an instance of a Family"),
    ],
)
def test_invalid_option_error_names_the_option(invalid_call, message):
    with pytest.raises(pf.InputError, match=message):
        invalid_call()


def compute_mean_estimate(rows):
    return np.average(rows.estimate(), weights=rows.weights)


@pytest.mark.parametrize(
    ("build_prior", "message"),
    [
        (
            lambda rows, rng: pf.priors.Normal(compute_mean_estimate(rows), 1),
            "a plain fit: .*runs from -inf",
        ),
        (lambda rows, rng: pf.priors.Discrete([1 + rng.random()]), "a second call"),
        (lambda rows, rng: pf.priors.Gamma(2, 1), "a change of units: .*moved by"),
        (lambda rows, rng: pf.priors.Discrete([rows.estimate().mean()]), "a change of units"),
        (lambda rows, rng: pf.priors.Gamma(1, 1 / np.ptp(rows.estimate())), "identical rows"),
    ],
)
def test_checker_error_names_the_failed_check(build_prior, message):
    rng = np.random.default_rng(0)

    @dataclass(frozen=True)
    class FaultyFamily(Family):
        name = "faulty"
        likelihoods = ("poisson",)

        def maximise(self, rows):
            return Optimum(build_prior(rows, rng))

    with pytest.raises(FamilyCheckError, match=message):
        check_family(FaultyFamily())


def test_checker_rejects_option_that_changes_on_round_trip():
    @dataclass(frozen=True)
    class TupleOptionFamily(families.Normal):
        name = "listed"
        extra: tuple = (1, 2)

    with pytest.raises(FamilyCheckError, match=r"saving and loading: .*came back as"):
        check_family(TupleOptionFamily(), simulate("equal", 20))


def test_manual_examples_run_and_register_their_family():
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL):
        exec(code, namespace)
    assert set(families.names()) - set(FAMILY_NAMES) == {"laplace_mixture"}
