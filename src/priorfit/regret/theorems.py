"""Numerical illustration of the minimax regret rates for counts (Polyanskiy and Wu, Theorem 2)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import Floats
from priorfit.priors import Exponential, Prior, Uniform
from priorfit.priors.base import Seed
from priorfit.regret.bounds import hard_priors, regret_rate
from priorfit.regret.classes import PriorClass, class_named
from priorfit.regret.comparisons import (
    average_by_rule,
    format_regrets,
    label_rules,
    tabulate_by_size,
    validate_sizes,
)
from priorfit.regret.exact_risk import robbins_exact
from priorfit.regret.models import POISSON
from priorfit.regret.monte_carlo import Estimate, draw_seed, run_repeats
from priorfit.regret.simulation import RegretSimulation, RuleLike

#: Default sample sizes. The rates are logarithmic, so they show only over many decades.
DEFAULT_SIZES = tuple(10**power for power in range(2, 10))
DEFAULT_RULES = ("robbins_monotone", "npmle", "hellinger")

# The rate log n / log log n is increasing only from e**e = 15.2.
_MIN_SIZE = 16


@add_summary_display
@dataclass(frozen=True, eq=False)
class Theorem:
    """The result of `theorem`, which `pf.plots.theorem_curves` draws.

    Each array has one entry per size.

    Attributes
    ----------
    prior_class : PriorClass
        The class of priors.
    sizes : list of int
        Sample sizes, in increasing order.
    formula : str
        The minimax rate, as text.
    rate : ndarray
        The value of `formula`, without a constant factor.
    prior : Prior
        The uniform or exponential prior under which `robbins` is computed.
    robbins : ndarray
        Exact total regret of Robbins' rule.
    regrets : dict of str to Estimate
        Each rule's total regret, averaged over the priors that prove `lower_bound`.
    lower_bound : ndarray
        Lower bound on the minimax total regret.

    Examples
    --------
    >>> result = theorem("compact", n=100, rules=["robbins"], repeats=2, rng=0)
    >>> result.formula, result.rate.round(1)
    ('(log n / log log n)²', array([9.1]))
    """

    prior_class: PriorClass
    sizes: list[int]
    formula: str
    rate: Floats
    prior: Prior
    robbins: Floats
    regrets: dict[str, Estimate[Floats]]
    lower_bound: Floats

    def __str__(self) -> str:
        columns = {
            "robbins, exact": [f"{value:,.1f}" for value in self.robbins],
            "÷ rate": [f"{value:.3f}" for value in self.robbins / self.rate],
            **format_regrets(self.regrets),
            "lower bound": [f"{value:,.2f}" for value in self.lower_bound],
        }
        return format_summary(
            f"Total regret on counts, for {self.prior_class}: the rate is {self.formula}",
            {"prior of the exact column": self.prior},
            tabulate_by_size(self.sizes, columns),
            len(self.sizes),
        )


def theorem(
    prior_class: str,
    scale: float = 1.0,
    *,
    n: int | Iterable[int] = DEFAULT_SIZES,
    rules: Iterable[RuleLike] | Mapping[str, RuleLike] = DEFAULT_RULES,
    repeats: int = 50,
    rng: Seed = None,
    workers: int | None = None,
) -> Theorem:
    """Compute the regrets, rate and lower bound in Theorem 2 of Polyanskiy and Wu.

    The minimax regret on counts grows as ``(log n / log log n)**2`` for the compact class, and as
    ``(log n)**3`` for the subexponential class. Robbins' rule attains these rates.

    Under a single prior a rule's regret can be below the minimax lower bound. Each repeat therefore
    draws a new prior from the distribution that proves the bound at that n. Averaged over that
    distribution, no rule's regret is below the bound.

    Parameters
    ----------
    prior_class : {"compact", "subexponential"}
        Class of priors, as in `lower_bound`.
    scale : float, default 1.0
        Scale of the class, and of the uniform or exponential prior used for Robbins' rule.
    n : int or iterable of int, optional
        Sample sizes of at least 16. The default is each power of 10 from 1e2 to 1e9.
    rules : iterable or mapping, optional
        As in `compare`. The default is "robbins_monotone", "npmle" and "hellinger".
    repeats : int, default 50
        Number of simulated priors, with one data set each.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Theorem
        The curves, for `pf.plots.theorem_curves`.

    Examples
    --------
    >>> result = theorem("compact", 2.0, n=[10**4], rules=["robbins_monotone"], rng=0)
    >>> result.robbins.round(1), result.lower_bound < result.regrets["robbins_monotone"].value
    (array([90.8]), array([ True]))
    """
    resolved_class = class_named(prior_class, scale, POISSON)
    rules_by_label, sizes = label_rules(rules), validate_sizes(n, _MIN_SIZE)
    prior: Prior
    if prior_class == "compact":
        formula, prior = "(log n / log log n)²", Uniform(0, scale)
    elif prior_class == "subexponential":
        formula, prior = "log³ n", Exponential(0, scale)
    else:
        raise InputError(f"the theorem is for compact and subexponential priors, not {prior_class}")
    boxes = {size: hard_priors(POISSON, size, prior_class, scale) for size in sizes}

    def run_repeat(rng: np.random.Generator) -> list[float]:
        priors, seed = {size: box.draw(rng) for size, box in boxes.items()}, draw_seed(rng)
        return [
            RegretSimulation(rule, priors[size], POISSON, size).simulate_regret(
                np.random.default_rng([seed, size])
            )
            for rule in rules_by_label.values()
            for size in sizes
        ]

    return Theorem(
        resolved_class,
        sizes,
        formula,
        regret_rate(POISSON, sizes, prior_class),
        prior,
        np.array([robbins_exact(prior, size) for size in sizes]),
        average_by_rule(rules_by_label, run_repeats(run_repeat, repeats, rng, workers)),
        np.array([box.lower_bound(size) for size, box in boxes.items()]),
    )
