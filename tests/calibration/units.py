"""Tables of raw observations for `fit_units`, with each unit's true value and effect."""

from functools import partial

import numpy as np
from scipy import special

import priorfit as pf
from calibration.scoring import UnitReplicate


def simulate_drift(rng, unit_count, period_count, sd, persistence):
    drift = rng.normal(0, sd, (period_count, unit_count))
    for period in range(1, period_count):
        drift[period] *= np.sqrt(1 - persistence**2)
        drift[period] += persistence * drift[period - 1]
    return drift


def draw_values(rng, noise, predictors, units):
    """Return observations, and the function from a linear predictor to their expected value."""
    size = len(predictors)
    if noise == "binary":
        return rng.random(size) < special.expit(predictors), special.expit
    if noise in ("poisson", "overdispersed"):
        factors = rng.gamma(1.5, 1 / 1.5, size) if noise == "overdispersed" else 1
        return rng.poisson(np.exp(predictors) * factors), np.exp
    factors = {
        "lognormal": lambda: rng.lognormal(-0.5, 1, size),
        "gamma": lambda: rng.gamma(1.0, 1.0, size),
        "zero-inflated": lambda: (rng.random(size) < 0.3) * rng.gamma(2, 0.5 / 0.3, size),
    }
    if noise in factors:
        return np.exp(predictors) * factors[noise](), np.exp
    errors = {
        "normal": lambda: rng.normal(size=size),
        "t3": lambda: rng.standard_t(3, size) / np.sqrt(3),
        "skewed": lambda: rng.exponential(size=size) - 1,
        "unequal": lambda: rng.normal(size=size) * rng.lognormal(-0.3, 0.6, units.max() + 1)[units],
    }
    return predictors + errors[noise](), np.asarray


# The noise, the mean number of rows of a unit, and any settings of `simulate_units`. Each runs
# with normal, sparse and no unit effects.
DESIGNS = {
    "normal": ("normal", 8, {}),
    "nested": ("normal", 8, {"group_size": 10}),
    "few_parents": ("normal", 8, {"group_size": 100}),
    "pairs": ("normal", 8, {"group_size": 2}),
    "30_units": ("normal", 8, {"unit_count": 30, "group_size": 5}),
    "singletons": ("normal", 1.5, {}),
    "heavy_tails": ("t3", 8, {}),
    "heavy_tails_singletons": ("t3", 1.7, {}),
    "skewed": ("skewed", 8, {}),
    "lognormal": ("lognormal", 8, {}),
    "lognormal_singletons": ("lognormal", 2, {}),
    "lognormal_large": ("lognormal", 40, {}),
    "zero_inflated": ("zero-inflated", 15, {}),
    "gamma_likelihood": ("gamma", 5, {"likelihood": "gamma", "group_size": 10}),
    "unequal_variances": ("unequal", 8, {"group_size": 10}),
    "counts": ("poisson", 5, {"group_size": 10}),
    "overdispersed": ("overdispersed", 5, {"intercept": 1.5, "group_size": 10}),
    "binary": ("binary", 20, {"group_size": 10}),
    "rare_binary": ("binary", 60, {"intercept": -4.5, "group_size": 10}),
    "drift": ("normal", 15, {"period_count": 5, "group_size": 10}),
    "drift_counts": ("poisson", 15, {"period_count": 5}),
    "drift_binary": ("binary", 60, {"period_count": 5, "intercept": -2}),
}


def simulate_units(
    rng,
    noise,
    mean_size,
    effects,
    unit_count=400,
    group_size=None,
    intercept=0.0,
    period_count=1,
    likelihood="auto",
):
    """Simulate and fit a table whose units have geometric sizes."""
    sizes = rng.geometric(1 / mean_size, unit_count)
    units = np.repeat(np.arange(unit_count), sizes)
    periods, x = rng.integers(0, period_count, len(units)), rng.normal(size=len(units))
    unit_effects = {
        "normal": rng.normal(0, 0.5, unit_count),
        "sparse": rng.normal(0, 1.2, unit_count) * (rng.random(unit_count) < 0.1),
        "null": np.zeros(unit_count),
    }[effects]
    cells = np.tile(intercept + unit_effects, (period_count, 1))
    groups = np.arange(unit_count) // (group_size or unit_count)
    if group_size and effects != "null":
        cells += rng.normal(0, 0.3, unit_count)[groups]
    if period_count > 1 and effects != "null":
        cells += simulate_drift(rng, unit_count, period_count, 0.3, 0.6)
    # Multiplicative noise under the normal likelihood has no adjustment, which would be additive.
    slope = 0.0 if noise in ("lognormal", "zero-inflated") else 0.4
    y, inverse_link = draw_values(rng, noise, cells[periods, units] + slope * (x - x.mean()), units)
    fit = pf.fit_units(
        {"y": y, "unit": units, "group": groups[units], "x": x, "period": periods},
        "y",
        "unit",
        within="group" if group_size else None,
        adjust="x" if slope else None,
        time="period" if period_count > 1 else None,
        likelihood=likelihood,
    )
    cell_units, cell_periods = np.unique([units, periods], axis=1)
    sizes = np.bincount(units * period_count + periods)
    theta = inverse_link(cells[cell_periods, cell_units])
    return UnitReplicate(fit, theta, unit_effects, sizes[sizes > 0])


UNIT_PIPELINES = {
    f"units_{name}_{effects}": partial(
        simulate_units, noise=noise, mean_size=mean_size, effects=effects, **settings
    )
    for name, (noise, mean_size, settings) in DESIGNS.items()
    for effects in ("normal", "sparse", "null")
}
