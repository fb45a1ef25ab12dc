"""Regret in the compound decision problem, where theta is a fixed vector, and its two oracles."""

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices
from priorfit.posteriors import Posterior
from priorfit.priors import Discrete
from priorfit.priors.base import Seed
from priorfit.regret.exact_risk import mmse
from priorfit.regret.models import NORMAL, POISSON, get_model
from priorfit.regret.monte_carlo import (
    DEFAULT_REPEATS,
    Estimate,
    create_generator,
    estimate_mean,
    run_repeats,
)
from priorfit.regret.simulation import (
    TABLE_TAIL_PROBABILITY,
    RuleLike,
    ValidatedRule,
    check_memory,
    draw_multinomial,
    limit_workers,
    simulate_observations,
)
from priorfit.validation import validate_choice, validate_float_array, validate_integer

_ORACLES = ("separable", "permutation")

# Markov chains per repeat. Two estimate their variance, and the repeats average out their noise.
_CHAINS_PER_REPEAT = 2
# Markov chains in `permutation_mean`, which has no repeats to average over.
_STANDALONE_CHAINS = 16
# A chain on n rows runs for this many sweeps per log2(n + 1), plus this many per sqrt(n).
_SWEEPS_PER_LOG2_ROWS, _SWEEPS_PER_SQRT_ROWS = 60, 4
# The number of sweeps divided by this is discarded as burn-in.
_BURN_IN_DIVISOR = 3
# Rows are simulated instead of a table with more (count, theta) cells than this, to bound memory.
_MAX_TABLE_CELLS = 1 << 20
# Limit on the exact sum's cost: (distinct values) * (product of (multiplicity + 1)).
_MAX_EXACT_TERMS = 5_000_000
# Finite substitute for log(0) in the chains, so that differences are never NaN.
_LOG_ZERO = -1e5
# Lower limit on log-likelihoods in the exact sum, for the same reason.
_MIN_LOG_LIKELIHOOD = -1e300
# Exponents are clipped to this magnitude, since exp overflows or underflows near 709.
_MAX_EXPONENT = 700


def compound(
    rule: RuleLike,
    theta: ArrayLike,
    model: str,
    *,
    weights: ArrayLike | None = None,
    oracle: str = "separable",
    exact: bool | None = None,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate ``E[sum((estimate - theta)**2)]`` at a fixed `theta`, minus `compound_risk`.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts. It receives the rows in random order.
    theta : array_like of shape (value_count,)
        True values.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    weights : array_like of shape (value_count,), optional
        Integer multiplicity of each value. The default is 1.
    oracle : {"separable", "permutation"}, default "separable"
        The separable oracle applies the best single function to every row, and regret against it
        can be negative. The permutation oracle is `permutation_mean`, which has the minimum risk.
    exact : bool, optional
        As in `permutation_mean`.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The compound regret and its standard error.

    Examples
    --------
    >>> regret = compound(lambda data: data.x, [0, 50], "normal", weights=[9, 1], rng=0)
    >>> abs(regret.value - 10) < 3 * regret.se
    True
    """
    problem = _CompoundProblem(theta, weights, model)
    validated_rule = ValidatedRule(rule, problem.model)
    is_separable = validate_choice("oracle", oracle, *_ORACLES) == "separable"
    if is_separable and validated_rule.accepts_table and (table := problem.build_count_table()):
        counts, masses, separable_estimates = table

        def simulate_table(rng: np.random.Generator) -> float:
            cells = np.array(
                [
                    draw_multinomial(n, mass, rng)
                    for n, mass in zip(problem.multiplicities, masses, strict=True)
                ]
            )
            is_observed = cells.any(axis=0)
            frequencies = cells[:, is_observed].sum(axis=0)
            # The excess loss is linear in theta, so the mean theta at each count is sufficient.
            mean_theta = problem.values @ cells[:, is_observed] / frequencies
            estimates = validated_rule.compute_estimates(counts[is_observed], frequencies)
            losses = _compute_excess_loss(estimates, separable_estimates[is_observed], mean_theta)
            return float(frequencies @ losses)

        return estimate_mean(run_repeats(simulate_table, repeats, rng, workers))
    check_memory(problem.n, problem.model, validated_rule.accepts_table)
    permutation_oracle = None if is_separable else _PermutationOracle(problem, exact)

    def simulate_rows(rng: np.random.Generator) -> float:
        true_theta = rng.permutation(np.repeat(problem.values, problem.multiplicities))
        y = simulate_observations(problem.model, true_theta, rng)
        estimates = validated_rule.compute_estimates(y)
        if permutation_oracle is None:
            oracle_estimates = Posterior(problem.model.build_data(y), problem.prior).mean()
            return float(_compute_excess_loss(estimates, oracle_estimates, true_theta).sum())
        means = permutation_oracle.estimate_means(y, _CHAINS_PER_REPEAT, rng)
        # The Monte Carlo variance of the chains is subtracted, or it would count as regret.
        return float(((estimates - means.value) ** 2 - means.se**2).sum())

    return estimate_mean(
        run_repeats(simulate_rows, repeats, rng, limit_workers(workers, problem.n))
    )


def compound_risk(
    theta: ArrayLike,
    model: str,
    *,
    weights: ArrayLike | None = None,
    oracle: str = "separable",
    exact: bool | None = None,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Compute the total squared error of an oracle that knows `theta` up to a permutation.

    Parameters
    ----------
    theta : array_like of shape (value_count,)
        True values.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    weights : array_like of shape (value_count,), optional
        Integer multiplicity of each value. The default is 1.
    oracle : {"separable", "permutation"}, default "separable"
        The separable oracle's risk is n times the `mmse` of the empirical distribution of `theta`.
        The permutation oracle's is lower by their expected squared distance, which is simulated.
    exact : bool, optional
        As in `permutation_mean`.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The risk. Its `se` is 0 for the separable oracle.

    Examples
    --------
    >>> round(compound_risk([-1, 1], "normal").value, 4)
    0.8992
    """
    problem = _CompoundProblem(theta, weights, model)
    separable_risk = problem.n * mmse(problem.prior, model)
    if validate_choice("oracle", oracle, *_ORACLES) == "separable":
        return Estimate(separable_risk, 0.0, 0)
    reduction = compound(
        problem.prior,
        theta,
        model,
        weights=weights,
        oracle=oracle,
        exact=exact,
        repeats=repeats,
        rng=rng,
        workers=workers,
    )
    return Estimate(separable_risk - reduction.value, reduction.se, reduction.repeats)


def permutation_mean(
    y: ArrayLike, theta: ArrayLike, model: str, *, exact: bool | None = None, rng: Seed = None
) -> Estimate[Floats]:
    """Compute each row's posterior mean, given that the rows are a random permutation of `theta`.

    Parameters
    ----------
    y : array_like of shape (n,)
        Observations.
    theta : array_like of shape (n,)
        True values, in any order.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    exact : bool, optional
        True sums over all permutations, and False uses Markov chains. By default the sum is used
        for up to 18 distinct values, 3 values on 350 rows, or 2 values on 3,000 rows.
    rng : int or numpy.random.Generator, optional
        Seed for the Markov chains.

    Returns
    -------
    Estimate
        Arrays of shape (n,). `se` comes from the variance between chains, or is 0 if exact.

    Raises
    ------
    InputError
        If `exact` is True and the sum is too large, or `y` is impossible under every permutation.

    Examples
    --------
    >>> permutation_mean([3, 1], theta=[1, 2], model="poisson").value
    array([1.8, 1.2])
    """
    problem, observations = _CompoundProblem(theta, None, model), validate_float_array("y", y)
    if observations.shape != (problem.n,) or not np.isfinite(observations).all():
        raise InputError(f"y must be {problem.n:,} finite numbers, one for each theta")
    if problem.model is POISSON:
        POISSON.build_data(observations).validate()
        if np.count_nonzero(observations) > problem.multiplicities[problem.values > 0].sum():
            raise InputError(
                "y is impossible under every permutation of theta: it has more positive counts "
                "than theta has positive rates"
            )
    oracle = _PermutationOracle(problem, exact)
    return oracle.estimate_means(observations, _STANDALONE_CHAINS, create_generator(rng))


class _CompoundProblem:
    """A validated vector theta, stored as increasing distinct values and their multiplicities."""

    def __init__(self, theta: ArrayLike, weights: ArrayLike | None, model: str) -> None:
        self.model, theta = get_model(model), validate_float_array("theta", theta)
        if theta.ndim != 1 or not len(theta) or not np.isfinite(theta).all():
            raise InputError("theta must be a list of one or more finite numbers")
        weights = (
            np.ones(len(theta)) if weights is None else validate_float_array("weights", weights)
        )
        if weights.shape != theta.shape or not np.all(
            (weights >= 0) & (weights == np.floor(weights))
        ):
            raise InputError("weights must be non-negative integers, one for each theta")
        self.n = validate_integer("the sum of the weights", float(weights.sum()))
        self.values, inverse_indices = np.unique(theta[weights > 0], return_inverse=True)
        self.multiplicities = np.bincount(inverse_indices, weights[weights > 0]).astype(np.intp)
        self.prior = self.model.validate_prior(Discrete(self.values, self.multiplicities))

    def build_count_table(self) -> tuple[Floats, Floats, Floats] | None:
        """Return counts, their mass at each theta and the separable oracle's estimates.

        Return None if rows are cheaper.
        """
        lower, upper = POISSON.find_range(self.prior, TABLE_TAIL_PROBABILITY / self.n)
        if (upper - lower) * len(self.values) > min(self.n, _MAX_TABLE_CELLS):
            return None
        counts = np.arange(np.floor(lower), np.ceil(upper) + 1)
        masses = np.exp(POISSON.build_data(counts).log_likelihood(self.values[:, None]))
        return counts, masses, POISSON.evaluate_oracle(self.prior, counts).posterior_mean


class _PermutationOracle:
    """Posterior means under the uniform prior on the permutations of theta."""

    def __init__(self, problem: _CompoundProblem, exact: bool | None) -> None:
        self._model, self._values = problem.model, problem.values
        self._multiplicities = problem.multiplicities
        log_term_count = np.log(len(self._values)) + np.log1p(self._multiplicities).sum()
        is_tractable = bool(log_term_count <= np.log(_MAX_EXACT_TERMS))
        if exact and not is_tractable:
            raise InputError(
                f"an exact sum over the permutations of {len(self._values):,} values on "
                f"{problem.n:,} rows has more than {_MAX_EXACT_TERMS:,} terms: leave exact unset "
                "to use Markov chains"
            )
        self._is_exact = is_tractable if exact is None else exact
        self._transitions = _build_transitions(self._multiplicities) if self._is_exact else []

    def estimate_means(
        self, y: Floats, chain_count: int, rng: np.random.Generator
    ) -> Estimate[Floats]:
        """Compute each row's posterior mean, exactly or from `chain_count` Markov chains."""
        if self._is_exact:
            return Estimate(self._compute_exact_means(y), np.zeros(len(y)), 0)
        return estimate_mean(self._sample_chain_means(y, chain_count, rng))

    def _compute_exact_means(self, y: Floats) -> Floats:
        """Run the forward-backward algorithm. A state counts the assigned copies of each value."""
        log_ratios = self._model.build_data(y).log_ratio(self._values[:, None])
        log_ratios = np.maximum(log_ratios, _MIN_LOG_LIKELIHOOD).T
        state_count = int(np.prod(self._multiplicities + 1))
        # The extra entry, at index -1, is the predecessor for a value with no assigned copy.
        forward, backward = np.full((2, state_count + 1), -np.inf)
        forward[0] = backward[0] = 0
        for row, (states, predecessors) in zip(log_ratios[::-1], self._transitions, strict=True):
            backward[states] = _compute_log_sum_exp(backward[predecessors] + row[:, None])[0]
        means = np.empty(len(y))
        for index, (states, predecessors) in enumerate(self._transitions):
            forward[states], terms, log_scale = _compute_log_sum_exp(
                forward[predecessors] + log_ratios[index][:, None]
            )
            # Later rows take the remaining copies, whose state is the last state minus this one.
            log_scale += backward[state_count - 1 - states]
            value_weights = terms @ np.exp(log_scale - log_scale.max())
            means[index] = value_weights @ self._values / value_weights.sum()
        return means

    def _sample_chain_means(self, y: Floats, chain_count: int, rng: np.random.Generator) -> Floats:
        """Return each chain's means. A sweep swaps theta between rows at one random lag in rank."""
        n, order = len(y), np.argsort(y)
        sorted_y = y[order, None]
        # Chains start at the most likely permutation, which matches the ranks of theta and y.
        theta = np.repeat(
            np.repeat(self._values, self._multiplicities)[:, None], chain_count, axis=1
        )
        sweep_count = int(
            _SWEEPS_PER_LOG2_ROWS * np.log2(n + 1) + _SWEEPS_PER_SQRT_ROWS * np.sqrt(n)
        )
        burn_in, sums = sweep_count // _BURN_IN_DIVISOR, np.zeros((n, chain_count))
        lags = np.floor((n // 2 + 1) ** rng.random(sweep_count)).astype(int)
        for sweep, lag in enumerate(lags):
            # Alternate blocks of `lag` rows are paired, so no row is in two pairs.
            block_indices = (np.arange(n - lag) + rng.integers(2 * lag)) // lag
            first = np.flatnonzero(block_indices % 2)
            second = first + lag
            first_theta, second_theta = theta[first], theta[second]
            log_odds = (
                self._compute_natural_parameter(first_theta)
                - self._compute_natural_parameter(second_theta)
            ) * (sorted_y[second] - sorted_y[first])
            is_swapped = (
                rng.random(log_odds.shape) * (1 + np.exp(np.minimum(-log_odds, _MAX_EXPONENT))) < 1
            )
            theta[first] = np.where(is_swapped, second_theta, first_theta)
            theta[second] = np.where(is_swapped, first_theta, second_theta)
            if sweep >= burn_in:
                sums += theta
        # Tied observations have equal posterior means, so their draws are pooled.
        _, starts, inverse_indices, tie_counts = np.unique(sorted_y[:, 0], True, True, True)
        pooled_sums = np.add.reduceat(sums, starts).T / tie_counts
        means = np.empty((chain_count, n))
        means[:, order] = pooled_sums[:, inverse_indices] / (sweep_count - burn_in)
        return means

    def _compute_natural_parameter(self, theta: Floats) -> Floats:
        if self._model is NORMAL:
            return theta
        return np.log(theta, out=np.full_like(theta, _LOG_ZERO), where=theta > 0)


def _build_transitions(multiplicities: Indices) -> list[tuple[Indices, Indices]]:
    """List the states after 1, 2, ... rows, with each state's predecessor for each value."""
    assigned = np.indices(tuple(multiplicities + 1), dtype=np.int32).reshape(
        len(multiplicities), -1
    )
    row_counts, strides = assigned.sum(axis=0), assigned.shape[1] // np.cumprod(multiplicities + 1)
    order = np.argsort(row_counts, kind="stable")
    return [
        (states, np.where(assigned[:, states] > 0, states - strides[:, None], -1))
        for states in np.split(order, np.cumsum(np.bincount(row_counts))[:-1])[1:]
    ]


def _compute_log_sum_exp(log_terms: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each column's log sum, its terms divided by their maximum, and the log maximum."""
    log_scale = np.maximum(log_terms.max(axis=0), _MIN_LOG_LIKELIHOOD)
    terms = np.exp(np.maximum(log_terms - log_scale, -_MAX_EXPONENT))
    return log_scale + np.log(terms.sum(axis=0)), terms, log_scale


def _compute_excess_loss(estimates: Floats, oracle_estimates: Floats, theta: Floats) -> Floats:
    """Compute (estimates - theta)**2 - (oracle_estimates - theta)**2 without cancellation."""
    return (estimates - oracle_estimates) * (estimates + oracle_estimates - 2 * theta)
