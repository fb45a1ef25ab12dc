"""Simulation of data sets from a prior, and evaluation of a rule on them.

Counts are drawn as a frequency table where possible, so that the cost does not grow with n.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from priorfit import rules
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior
from priorfit.priors import Prior
from priorfit.priors.base import Seed
from priorfit.regret.models import POISSON, ObservationModel, get_model
from priorfit.regret.monte_carlo import Estimate, RepeatFunction, estimate_mean, run_repeats
from priorfit.rules.base import apply_rule
from priorfit.validation import validate_integer

#: Anything that `pf.rules.resolve` accepts: a name, a family, a prior, a fit or a function of data.
RuleLike = Any

#: Probability that any count of a data set falls outside its frequency table.
TABLE_TAIL_PROBABILITY = 1e-10
# Memory per simulated row, including the copies that a typical rule makes.
_BYTES_PER_ROW = 128
# Memory that is assumed where the operating system does not report it.
_DEFAULT_MEMORY_BYTES = 8 << 30
# NumPy draws Poisson counts as 64-bit integers, which overflow near 9e18.
_MAX_THETA = 1e18
# A frequency table of up to this many counts covers the entire range. In a longer one the upper
# tail is drawn unit by unit.
_MAX_COMPLETE_TABLE_LENGTH = 8192
# Rows are drawn instead of a table that is longer than this even without its upper tail.
_MAX_TABLE_LENGTH = 1 << 21
# Expected number of units in the upper tail. More would shorten the table and slow each draw.
_EXPECTED_TAIL_UNITS = 1000
# Tail probabilities are clipped below 1, where the quantile of an unbounded prior is infinite.
_MAX_QUANTILE_LEVEL = 1 - 2e-16
# Characters of a rule's name that are shown in a message or a table.
_MAX_RULE_NAME_LENGTH = 60


class Sample(NamedTuple):
    """Observations, their frequencies (None if all are 1), and the oracle's estimates."""

    y: Floats
    weights: Floats | None
    oracle_estimates: Floats

    def sum_losses(self, losses: Floats) -> float:
        """Sum one loss per row over all units."""
        return float(losses.sum() if self.weights is None else self.weights @ losses)

    def compute_regret(self, estimates: Floats) -> float:
        """Compute the squared distance between `estimates` and the oracle's estimates."""
        return self.sum_losses((estimates - self.oracle_estimates) ** 2)


class Sampler:
    """A source of data sets of up to `n` units from a prior.

    With `allow_table`, counts are returned as a frequency table unless rows are cheaper.
    `max_row_count` is the approximate limit on the rows of one sample.
    """

    def __init__(self, model: ObservationModel, prior: Prior, n: int, allow_table: bool) -> None:
        self.model, self.prior = model, model.validate_prior(prior)
        self._table = _CountDistribution.build_for_prior(prior, n) if model is POISSON else None
        self._is_tabulated = allow_table and self._table is not None
        if not self._is_tabulated:
            check_memory(n, model, allow_table)
        self.max_row_count = _MAX_COMPLETE_TABLE_LENGTH if self._is_tabulated else n

    def draw_sample(self, n: int, rng: np.random.Generator) -> Sample:
        """Draw a data set of `n` units."""
        if self._table is None:
            y = simulate_observations(self.model, self.prior.sample(n, rng), rng)
            return Sample(y, None, Posterior(self.model.build_data(y), self.prior).mean())
        y, frequencies, oracle_estimates = self._table.draw_table(n, rng)
        if self._is_tabulated:
            return Sample(y, frequencies, oracle_estimates)
        indices = rng.permutation(np.repeat(np.arange(len(y)), frequencies.astype(np.intp)))
        return Sample(y[indices], None, oracle_estimates[indices])


class ValidatedRule:
    """A rule for one model, whose output is validated on every call."""

    def __init__(self, rule: RuleLike, model: ObservationModel) -> None:
        self.rule, self.model, self.name = rules.resolve(rule), model, format_rule_name(rule)
        supported_names = rules.names(model.name)
        if isinstance(rule, str) and rule in rules.names() and rule not in supported_names:
            raise InputError(
                f"the rule {rule} is not for the {model.name} model: "
                f"choose from {', '.join(supported_names)}"
            )
        self.is_causal = bool(getattr(self.rule, "causal", isinstance(self.rule, rules.sequential)))
        self.accepts_table = model is POISSON and bool(getattr(self.rule, "counts_only", False))

    def compute_estimates(self, y: Floats, weights: Floats | None = None) -> Any:
        """Apply the rule, and return one finite number or one boolean for each y."""
        # The rule receives copies, because it may modify its input.
        data = self.model.build_data(y.copy(), None if weights is None else weights.copy())
        return apply_rule(self.rule, data, f"the rule {self.name}")


class RegretSimulation:
    """A validated rule, prior, model and sample size, with the steps common to every regret."""

    def __init__(self, rule: RuleLike, prior: Prior, model: str | ObservationModel, n: int) -> None:
        self.model, self.n = get_model(model), validate_integer("n", n)
        self.rule = ValidatedRule(rule, self.model)
        self.sampler = Sampler(self.model, prior, self.n, self.rule.accepts_table)

    def simulate_estimates(self, n: int, rng: np.random.Generator) -> tuple[Sample, Any]:
        """Draw a data set of `n` units, and return it with the rule's estimates."""
        sample = self.sampler.draw_sample(n, rng)
        return sample, self.rule.compute_estimates(sample.y, sample.weights)

    def simulate_regret(self, rng: np.random.Generator, n: int | None = None) -> float:
        """Compute the total regret on one data set, by default of `self.n` units."""
        sample, estimates = self.simulate_estimates(n or self.n, rng)
        return sample.compute_regret(estimates)

    def average_repeats(
        self, run_repeat: RepeatFunction, repeats: int, rng: Seed, workers: int | None
    ) -> Estimate[Any]:
        """Estimate the mean of `run_repeat`, which holds one data set in memory at a time."""
        workers = limit_workers(workers, self.sampler.max_row_count)
        return estimate_mean(run_repeats(run_repeat, repeats, rng, workers))


def format_rule_name(rule: RuleLike) -> str:
    """Return the name of `rule` for a message or a table."""
    if isinstance(rule, str):
        return rule
    name = str(getattr(rule, "__name__", None) or repr(rule))
    return name if len(name) <= _MAX_RULE_NAME_LENGTH else f"{name[: _MAX_RULE_NAME_LENGTH - 3]}..."


def simulate_observations(
    model: ObservationModel, theta: Floats, rng: np.random.Generator
) -> Floats:
    """Draw one observation for each theta, or raise InputError if a theta is too large."""
    if not np.abs(theta).max(initial=0) < _MAX_THETA:
        raise InputError(f"a theta beyond {_MAX_THETA:g} was drawn, too large to simulate")
    return model.draw_observations(theta, rng)


def check_memory(n: int, model: ObservationModel, allow_table: bool) -> None:
    """Raise InputError unless `n` rows fit in memory."""
    if n * _BYTES_PER_ROW <= _get_memory_bytes():
        return
    if allow_table:
        hint = "the prior's range of counts is too wide for a frequency table"
    elif model is POISSON:
        hint = "a rule marked with pf.rules.counts_only is simulated without rows, at any n"
    else:
        hint = "only rules for counts can be simulated without rows"
    raise InputError(
        f"n = {n:,} rows need about {n * _BYTES_PER_ROW / 1e9:,.0f} GB, but there are "
        f"{_get_memory_bytes() / 1e9:,.0f} GB of memory: {hint}"
    )


def limit_workers(workers: int | None, row_count: int) -> int | None:
    """Lower the default worker count, one per core, until `row_count` rows each fit in memory."""
    max_workers = max(_get_memory_bytes() // (row_count * _BYTES_PER_ROW), 1)
    return max_workers if workers is None and max_workers < (os.cpu_count() or 1) else workers


def draw_multinomial(n: int, mass: Floats, rng: np.random.Generator) -> Floats:
    """Draw the frequencies of `n` units in cells with probabilities proportional to `mass`."""
    # NumPy assigns the rounding remainder to the last cell, so the mode is rotated to that index.
    shift = len(mass) - 1 - int(mass.argmax())
    return np.roll(rng.multinomial(n, np.roll(mass / mass.sum(), shift)), -shift).astype(float)


def _get_memory_bytes() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return _DEFAULT_MEMORY_BYTES


class _CountDistribution(NamedTuple):
    """The mass of consecutive counts. Larger counts come from the top `tail_mass` of rates."""

    prior: Prior
    counts: Floats
    mass: Floats
    oracle_estimates: Floats
    tail_mass: float

    @classmethod
    def build_for_prior(cls, prior: Prior, n: int) -> "_CountDistribution | None":
        """Tabulate the marginal distribution, or return None if `n` rows are cheaper."""
        lower, upper = POISSON.find_range(prior, TABLE_TAIL_PROBABILITY / n)
        tail_mass = 0.0
        if upper - lower > _MAX_COMPLETE_TABLE_LENGTH:
            cutoff = float(prior.quantile(max(1 - _EXPECTED_TAIL_UNITS / n, 0)))
            # This is 12 standard errors above the cutoff, so no lower rate gives a larger count.
            upper, tail_mass = (np.sqrt(cutoff) + 6) ** 2, float(prior.sf(cutoff))
            if upper - lower > min(n, _MAX_TABLE_LENGTH):
                return None
        counts = np.arange(np.floor(lower), np.ceil(upper) + 1)
        mass, oracle_estimates, _ = POISSON.evaluate_oracle(prior, counts)
        return cls(prior, counts, mass, oracle_estimates, tail_mass) if mass.any() else None

    def draw_table(self, n: int, rng: np.random.Generator) -> tuple[Floats, Floats, Floats]:
        """Draw `n` units, and return the distinct counts, frequencies and oracle estimates."""
        tail_counts = np.zeros(0)
        if self.tail_mass:
            levels = 1 - self.tail_mass * rng.uniform(size=rng.binomial(n, self.tail_mass))
            rates = self.prior.quantile(np.minimum(levels, _MAX_QUANTILE_LEVEL))
            tail_counts = simulate_observations(POISSON, rates, rng)
            tail_counts = tail_counts[tail_counts > self.counts[-1]]
        frequencies = draw_multinomial(n - len(tail_counts), self.mass, rng)
        indices = np.flatnonzero(frequencies)
        counts, frequencies = self.counts[indices], frequencies[indices]
        estimates = self.oracle_estimates[indices]
        if not len(tail_counts):
            return counts, frequencies, estimates
        tail_counts, tail_frequencies = np.unique(tail_counts, return_counts=True)
        tail_estimates = POISSON.evaluate_oracle(self.prior, tail_counts).posterior_mean
        return (
            np.append(counts, tail_counts),
            np.append(frequencies, tail_frequencies),
            np.append(estimates, tail_estimates),
        )
