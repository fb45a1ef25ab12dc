"""Lower bounds: class membership, monotonicity, and comparison with attained regrets."""

import numpy as np
import pytest

import priorfit as pf
from priorfit.regret import bounds
from priorfit.regret.classes import class_named

CLASSES = [
    ("normal", "compact"),
    ("normal", "subgaussian"),
    ("poisson", "compact"),
    ("poisson", "subexponential"),
]
parametrize_classes = pytest.mark.parametrize(("model", "prior_class"), CLASSES)


@pytest.mark.parametrize(
    ("model", "prior_class"),
    [*CLASSES, ("normal", "subexponential"), ("poisson", "subgaussian")],
)
@pytest.mark.parametrize(("n", "scale"), [(1, 0.4), (10**5, 1e-3), (10**12, 1.0), (3000, 7.0)])
def test_every_box_prior_is_in_class(model, prior_class, n, scale):
    box = bounds.hard_priors(model, n, prior_class, scale)
    change = np.abs(box.directions) @ box.half_widths
    assert change.max() <= 1 + 1e-12
    np.testing.assert_allclose(box.base.weights @ box.directions, 0, atol=1e-14)

    # No prior of the box has more weight on any atom than this.
    max_weights, radii = box.base.weights * (1 + change), np.abs(box.base.atoms)
    if prior_class == "compact":
        assert radii.max() <= scale
    else:
        exponents = radii**2 / (2 * scale) if prior_class == "subgaussian" else radii / scale
        tails = np.minimum((radii >= radii[:, None]) @ max_weights, 1)
        assert np.all(tails <= 2 * np.exp(-exponents) * (1 + 1e-10))
    assert box.draw(0) in class_named(prior_class, scale, model)


@parametrize_classes
@pytest.mark.parametrize("risk", ["total", "hellinger"])
def test_cube_priors_are_in_class_and_close_to_base(model, prior_class, risk):
    cube = bounds.hard_priors(model, 10**9, prior_class, 0.5, method="assouad", risk=risk)
    base, resolved_class = cube.prior(np.zeros(len(cube))), class_named(prior_class, 0.5, model)
    assert len(cube)
    for prior in (cube.prior(np.ones(len(cube))), cube.draw(0)):
        assert prior in resolved_class
        assert np.abs(prior.weights / base.weights - 1).max() <= 2 / 15


@pytest.mark.parametrize("model", ["normal", "poisson"])
def test_hellinger_cube_satisfies_assouad_conditions(model):
    n = 10**7
    cube = bounds.hard_priors(model, n, method="assouad", risk="hellinger")
    base = cube.prior(np.zeros(len(cube)))
    squared_distances = np.array(
        [bounds.hellinger(base, cube.prior(u), model) for u in np.eye(len(cube))]
    )
    # Recompute the bound from measured distances and the affinity's bound on total total_variation.
    total_variation = np.sqrt(1 - (1 - squared_distances.max() / 2) ** (2 * n))
    measured = len(cube) * squared_distances.min() / 4 * (1 - total_variation) / 2
    assert 0.5 * measured < cube.bound < measured


@parametrize_classes
def test_bounds_increase_with_n_and_scale(model, prior_class):
    bounds_by_n = [bounds.lower_bound(model, 10**k, prior_class) for k in range(0, 13, 2)]
    assert bounds_by_n[0] > 0
    assert np.all(np.diff(bounds_by_n) > 0)
    bounds_by_scale = [
        bounds.lower_bound(model, 10**4, prior_class, s) for s in (1e-9, 0.01, 0.3, 2, 9)
    ]
    assert bounds_by_scale[0] > 0
    assert np.all(np.diff(bounds_by_scale) > 0)


@pytest.mark.parametrize("scale", [1e-75, 1e-6])
def test_bound_for_tiny_class_is_below_midpoint_risk(scale):
    for model, midpoint_risk in (("normal", scale**2), ("poisson", scale**2 / 4)):
        assert 0.05 < bounds.lower_bound(model, 100, "compact", scale) / (100 * midpoint_risk) < 1


@pytest.mark.parametrize(("model", "prior_class"), CLASSES[1:3])
def test_bound_for_huge_class_is_below_raw_error(model, prior_class):
    raw_error = 1 if model == "normal" else 1e75
    bound = bounds.lower_bound(model, 10, prior_class, 1e75)
    assert 0.9 * bounds.lower_bound(model, 10, prior_class, 9) < bound < 10 * raw_error


@pytest.mark.parametrize("prior_class", ["compact", "subexponential"])
def test_robbins_regret_on_hard_priors_exceeds_bound(prior_class):
    box, rng = bounds.hard_priors("poisson", 10**6, prior_class), np.random.default_rng(0)
    regrets = [pf.regret.robbins_exact(box.draw(rng), 10**6) for _ in range(5)]
    assert box.lower_bound(10**6) < np.mean(regrets)


@parametrize_classes
def test_bounds_are_ordered_across_risks_and_methods(model, prior_class):
    arguments = model, 10**6, prior_class, 2.0
    total = bounds.lower_bound(*arguments)
    assert bounds.lower_bound(*arguments) == total
    assert bounds.sequential_lower_bound(*arguments) > total
    assert 0 <= bounds.lower_bound(*arguments, method="assouad") < total / 100
    hellinger_bound = bounds.hellinger_lower_bound(*arguments)
    assert 0 <= bounds.hellinger_lower_bound(*arguments, method="assouad") < hellinger_bound
    radius = {"compact": 2, "subgaussian": np.sqrt(4 * np.log(2)), "subexponential": 2 * np.log(2)}
    compact_bound = bounds.lower_bound(model, 10**6, "compact", radius[prior_class])
    assert bounds.compound_lower_bound(*arguments) == pytest.approx(compact_bound)


@pytest.mark.parametrize("model", ["normal", "poisson"])
def test_truncation_cost_exceeds_assouad_bound_for_small_n(model):
    cube = bounds.hard_priors(model, 10**4, "compact", method="assouad")
    assert cube.truncation_cost > cube.untruncated_bound > 0
    assert bounds.lower_bound(model, 10**4, "compact", method="assouad") == 0
    assert bounds.lower_bound(model, 10**12, "compact", 20, method="assouad") > 0


@parametrize_classes
def test_bounds_grow_at_theoretical_rates(model, prior_class):
    sizes = [10**6, 10**12]
    for bound, rate in (
        (bounds.lower_bound, bounds.regret_rate),
        (bounds.hellinger_lower_bound, bounds.hellinger_rate),
    ):
        ratios = [bound(model, n, prior_class) for n in sizes] / rate(model, sizes, prior_class)
        assert 1 < ratios[1] / ratios[0] < 2.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.lower_bound("binomial", 10), "model must be"),
        (lambda: bounds.lower_bound("normal", 0), "n must be a whole number"),
        (lambda: bounds.lower_bound("normal", 2.5), "n must be a whole number"),
        (lambda: bounds.lower_bound("normal", 10, "sparse"), "prior_class must be"),
        (lambda: bounds.lower_bound("normal", 10, scale=0), "scale must be positive"),
        (lambda: bounds.lower_bound("normal", 10, scale=1e80), "scale must be from"),
        (lambda: bounds.lower_bound("normal", 10, method="fano"), "method must be"),
        (lambda: bounds.lower_bound("poisson", 9, "subgaussian", method="assouad"), "not cover"),
        (lambda: bounds.hard_priors("normal", 10, risk="testing"), "risk must be"),
        (lambda: bounds.hard_priors("normal", 10, method="assouad").prior([2]), "zeros and ones"),
        (lambda: bounds.regret_rate("normal", 2), "at least 3"),
        (lambda: bounds.regret_rate("normal", 10, "subexponential"), "a rate is known for"),
        (lambda: bounds.accumulative_range([]), "one or more"),
    ],
)
def test_bounds_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
