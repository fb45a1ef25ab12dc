"""Total regret of several rules over a range of sample sizes."""

from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary, printable
from priorfit.numerics.arrays import Floats
from priorfit.priors import Prior
from priorfit.priors.base import Seed
from priorfit.regret.exact_risk import mmse
from priorfit.regret.models import get_model
from priorfit.regret.monte_carlo import DEFAULT_REPEATS, Estimate, estimate_mean, run_repeats
from priorfit.regret.simulation import RegretSimulation, RuleLike, format_rule_name, limit_workers
from priorfit.validation import validate_integer


@add_summary_display
@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare`, which `pf.plots.regret_curves` draws.

    Attributes
    ----------
    prior : Prior
        True distribution of theta.
    model : str
        "normal" or "poisson".
    mmse : float
        The oracle's mean squared error for one row.
    sizes : list of int
        Sample sizes, in increasing order.
    regrets : dict of str to Estimate
        Each rule's total regret, as arrays with one entry per size.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = compare("robbins", pf.priors.Gamma(2, 1), "poisson", [100, 10], repeats=2, rng=0)
    >>> result.sizes, result.regrets["robbins"].value.shape
    ([10, 100], (2,))
    """

    prior: Prior
    model: str
    mmse: float
    sizes: list[int]
    regrets: dict[str, Estimate[Floats]]

    def to_frame(self) -> Any:
        """Convert the regrets to a table with one row per rule and size.

        Returns
        -------
        polars.DataFrame
            Columns "rule", "n", "regret" and "se".

        Examples
        --------
        >>> import priorfit as pf
        >>> result = compare("robbins", pf.priors.Gamma(2, 1), "poisson", 100, repeats=2, rng=0)
        >>> result.to_frame().columns
        ['rule', 'n', 'regret', 'se']
        """
        import polars as pl

        rows = [
            (name, *cell)
            for name, regret in self.regrets.items()
            for cell in zip(self.sizes, regret.value.tolist(), regret.se.tolist(), strict=True)
        ]
        return pl.DataFrame(rows, schema=["rule", "n", "regret", "se"], orient="row")

    def __str__(self) -> str:
        entries = {"model": self.model, "prior": self.prior, "oracle's error per row": self.mmse}
        table = tabulate_by_size(self.sizes, format_regrets(self.regrets))
        return format_summary("Total regret ± its standard error", entries, table, len(self.sizes))


def compare(
    rules: Iterable[RuleLike] | Mapping[str, RuleLike],
    prior: Prior,
    model: str,
    n: int | Iterable[int],
    *,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Comparison:
    """Estimate the `total` regret of each rule at each sample size.

    All rules are scored on the same data. Each cell equals the result of `total` for that seed.

    Parameters
    ----------
    rules : iterable or mapping
        Rules that `pf.rules.resolve` accepts, or a mapping from labels to rules.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int or iterable of int
        Sample sizes.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Comparison
        The regrets, by rule and size.

    Examples
    --------
    >>> import priorfit as pf
    >>> rules = {"raw": "robbins", "monotone": "robbins_monotone"}
    >>> result = compare(rules, pf.priors.Gamma(2, 1), "poisson", [1000], repeats=10, rng=0)
    >>> result.regrets["monotone"].value < result.regrets["raw"].value
    array([ True])
    """
    rules_by_label, sizes = label_rules(rules), validate_sizes(n)
    simulations = [
        RegretSimulation(rule, prior, model, size)
        for rule in rules_by_label.values()
        for size in sizes
    ]
    workers = limit_workers(
        workers, max(simulation.sampler.max_row_count for simulation in simulations)
    )

    def run_repeat(rng: np.random.Generator) -> list[float]:
        return [simulation.simulate_regret(deepcopy(rng)) for simulation in simulations]

    regrets = average_by_rule(rules_by_label, run_repeats(run_repeat, repeats, rng, workers))
    return Comparison(prior, get_model(model).name, mmse(prior, model), sizes, regrets)


def average_by_rule(labels: Collection[str], results: Floats) -> dict[str, Estimate[Floats]]:
    """Average `results` over repeats. Its columns are ordered by rule, then by size."""
    return dict(
        zip(labels, map(estimate_mean, np.split(results, len(labels), axis=1)), strict=True)
    )


def format_regrets(regrets: Mapping[str, Estimate[Floats]]) -> dict[str, list[str]]:
    """Format each rule's regret and its standard error at each sample size."""
    return {
        printable(name): [
            str(Estimate(value, se, estimate.repeats))
            for value, se in zip(estimate.value, estimate.se, strict=True)
        ]
        for name, estimate in regrets.items()
    }


def tabulate_by_size(sizes: list[int], columns: Mapping[str, list[str]]) -> list[list[str]]:
    """Return a header, and the formatted `columns` as one row for each sample size."""
    rows = zip((f"{size:,}" for size in sizes), *columns.values(), strict=True)
    return [["n", *columns], *map(list, rows)]


def label_rules(rules: Iterable[RuleLike] | Mapping[str, RuleLike]) -> dict[str, RuleLike]:
    """Assign a unique label to each rule."""
    rules_by_label: dict[str, RuleLike] = {}
    if isinstance(rules, Mapping):
        rules_by_label = {str(label): rule for label, rule in rules.items()}
    else:
        is_single_rule = isinstance(rules, str) or not isinstance(rules, Iterable)
        for index, rule in enumerate([rules] if is_single_rule else rules, 1):
            name = format_rule_name(rule)
            rules_by_label[f"{name} #{index}" if name in rules_by_label else name] = rule
    if not rules_by_label:
        raise InputError("rules must list at least one rule")
    return rules_by_label


def validate_sizes(n: int | Iterable[int], min_size: int = 1) -> list[int]:
    """Return the distinct sample sizes in `n`, in increasing order."""
    requested_sizes = n if isinstance(n, Iterable) and not isinstance(n, str) else [n]
    sizes = sorted({validate_integer("n", size, min_size) for size in requested_sizes})
    if not sizes:
        raise InputError("n must list at least one size")
    return sizes
