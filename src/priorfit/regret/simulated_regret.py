"""Monte Carlo estimates of regret and Hellinger risk, for theta drawn from a prior."""

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.families.base import resolve_family
from priorfit.fitting import fit
from priorfit.numerics.arrays import Floats
from priorfit.priors import Prior
from priorfit.priors.base import Seed
from priorfit.regret.bounds import hellinger
from priorfit.regret.exact_risk import best
from priorfit.regret.models import POISSON, get_model
from priorfit.regret.monte_carlo import DEFAULT_REPEATS, Estimate, estimate_mean, run_repeats
from priorfit.regret.simulation import RegretSimulation, RuleLike, Sample, Sampler, limit_workers
from priorfit.validation import validate_float_array, validate_integer, validate_number

# Ratio of the last to the first sample size in a stratum. A repeat costs one fit per stratum.
_STRATUM_RATIO = 1.5
# Minimum number of held-out rows scored per training set, which reduces the variance at small n.
_MIN_HELD_OUT_ROWS = 1000
# Maximum number of training rows in the check that a rule ignores rows of weight 0.
_MAX_WEIGHT_CHECK_ROWS = 1000
# Relative and absolute tolerance of that check, which allows for an iterative solver's error.
_WEIGHT_CHECK_TOLERANCE = 1e-4


def total(
    rule: RuleLike,
    prior: Prior,
    model: str,
    n: int,
    *,
    against: str = "bayes",
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate the total regret, ``E[sum((estimate - theta)**2)] - n * mmse(prior)``.

    It equals the expected squared distance from the oracle's estimates, which is the quantity
    that is simulated.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    against : str, default "bayes"
        The oracle: "bayes", or a `kind` of `best` such as "linear" or "soft". Regret against the
        best rule of one kind can be negative.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The total regret and its standard error.

    Raises
    ------
    InputError
        If the rule fails or does not return one finite number per row, or if `n` rows do not fit
        in memory.

    Examples
    --------
    >>> import priorfit as pf
    >>> regret = total(lambda data: data.x / 2, pf.priors.Discrete([0]), "normal", n=100, rng=0)
    >>> abs(regret.value - 100 / 4) < 3 * regret.se
    True
    """
    simulation = RegretSimulation(rule, prior, model, n)
    if isinstance(against, str) and against == "bayes":
        return simulation.average_repeats(simulation.simulate_regret, repeats, rng, workers)
    reference = best(against, prior, model)

    def run_repeat(rng: np.random.Generator) -> float:
        # Both rules are scored on the same data, so most of the sampling noise cancels.
        sample, estimates = simulation.simulate_estimates(simulation.n, rng)
        return sample.compute_regret(estimates) - sample.compute_regret(reference.curve(sample.y))

    return simulation.average_repeats(run_repeat, repeats, rng, workers)


def accumulative(
    rule: RuleLike,
    prior: Prior,
    model: str,
    n: int,
    *,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate the total regret when row t must be estimated from rows 1 to t.

    A `pf.rules.sequential` rule, or one with the attribute ``causal = True``, is run once on all
    rows. Any other rule is refitted at each t, which gives the sum over t of its `individual`
    regret. That sum is estimated without bias from one t in each of about 2.5 log(n) strata.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The accumulative regret and its standard error.

    Examples
    --------
    >>> import priorfit as pf
    >>> estimate_grand_mean = lambda data: np.full(len(data), data.x.mean())
    >>> regret = accumulative(estimate_grand_mean, pf.priors.Discrete([0]), "normal", n=4, rng=0)
    >>> abs(regret.value - (1 + 1 / 2 + 1 / 3 + 1 / 4)) < 3 * regret.se
    True
    """
    simulation = RegretSimulation(rule, prior, model, n)
    if simulation.rule.is_causal:
        return simulation.average_repeats(simulation.simulate_regret, repeats, rng, workers)
    stratum_edges = [1]
    while stratum_edges[-1] <= simulation.n:
        stratum_edges.append(min(int(stratum_edges[-1] * _STRATUM_RATIO) + 1, simulation.n + 1))

    def run_repeat(rng: np.random.Generator) -> float:
        sizes = rng.integers(stratum_edges[:-1], stratum_edges[1:])
        regrets = [simulation.simulate_regret(rng, int(size)) / size for size in sizes]
        return float(np.diff(stratum_edges) @ regrets)

    return simulation.average_repeats(run_repeat, repeats, rng, workers)


def decision(
    rule: RuleLike,
    prior: Prior,
    model: str,
    n: int,
    *,
    null: float | None = None,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate the total regret of testing ``theta > null`` with loss ``abs(theta - null)``.

    The oracle decides that theta exceeds `null` if its posterior mean m does, so the regret is
    the sum of ``abs(m - null)`` over the rows on which the rule and the oracle disagree.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        A rule that returns booleans, True for ``theta > null``, or estimates, which are compared
        with `null`.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    null : float, optional
        Decision boundary. The default is 0 in the normal model. Required for counts.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The total regret and its standard error.

    Examples
    --------
    >>> import priorfit as pf
    >>> decision(lambda data: data.x > 0, pf.priors.Normal(0, 2), "normal", n=100, rng=0).value
    0.0
    """
    simulation = RegretSimulation(rule, prior, model, n)
    null = simulation.model.likelihood.default_null if null is None else null
    if null is None:
        raise InputError("counts have no default null value: pass null=, such as null=1.0")
    boundary = validate_number("null", null)

    def run_repeat(rng: np.random.Generator) -> float:
        sample, outputs = simulation.simulate_estimates(simulation.n, rng)
        is_above = outputs if outputs.dtype == bool else outputs > boundary
        margins = sample.oracle_estimates - boundary
        return sample.sum_losses(np.abs(margins) * (is_above != (margins > 0)))

    return simulation.average_repeats(run_repeat, repeats, rng, workers)


def individual(
    rule: RuleLike,
    prior: Prior,
    model: str,
    n: int,
    *,
    held_out: bool = False,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate the regret on row n, ``E[(estimate - theta)**2] - mmse(prior)``.

    The rule receives all n rows in random order, so this is `total` / n. A sequential rule, or
    one with the attribute ``causal = True``, is scored on the last row only.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    held_out : bool, default False
        Train on n - 1 rows and score new rows, which the rule receives with weight 0.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The individual regret and its standard error.

    Raises
    ------
    InputError
        If `held_out` is set and the rule's estimates depend on rows of weight 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> regret = individual("robbins", pf.priors.Uniform(0, 2), "poisson", n=10**9, rng=0)
    >>> abs(regret.value - 251.756e-9) < 3 * regret.se
    True
    """
    simulation = RegretSimulation(rule, prior, model, n)

    def score_held_out_rows(rng: np.random.Generator) -> float:
        test_size = max(simulation.n, _MIN_HELD_OUT_ROWS)
        training = simulation.sampler.draw_sample(simulation.n - 1, rng)
        test = simulation.sampler.draw_sample(test_size, rng)
        return (
            test.compute_regret(_estimate_new_rows(simulation, training, test.y, 0.0)) / test_size
        )

    def score_last_row(rng: np.random.Generator) -> float:
        sample, estimates = simulation.simulate_estimates(simulation.n, rng)
        return float((estimates[-1] - sample.oracle_estimates[-1]) ** 2)

    if held_out:
        _check_held_out_support(simulation)
        return simulation.average_repeats(score_held_out_rows, repeats, rng, workers)
    if simulation.rule.is_causal:
        return simulation.average_repeats(score_last_row, repeats, rng, workers)
    total_regret = simulation.average_repeats(simulation.simulate_regret, repeats, rng, workers)
    return total_regret.scaled(1 / simulation.n)


def conditional(
    rule: RuleLike,
    prior: Prior,
    model: str,
    n: int,
    y: ArrayLike,
    *,
    held_out: bool = False,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[Floats]:
    """Estimate the regret on row n, conditional on its observation `y`.

    This is the expected squared distance from the oracle's estimate. Its mean over the marginal
    distribution of y is the `individual` regret.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    y : float or array_like
        Observations to condition on. The rule is run once for each.
    held_out : bool, default False
        Give row n weight 0. The rule is then run once for all of `y`.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The conditional regret and its standard error, in the shape of `y`.

    Examples
    --------
    >>> import priorfit as pf
    >>> conditional(lambda data: data.x, pf.priors.Normal(0, 1), "normal", n=10, y=[0, 4]).value
    array([0., 4.])
    """
    simulation = RegretSimulation(rule, prior, model, n)
    if held_out:
        _check_held_out_support(simulation)
    y_array = validate_float_array("y", y)
    points = y_array.ravel()
    is_invalid = ~np.isfinite(points)
    if simulation.model is POISSON:
        is_invalid |= (points < 0) | (points != np.floor(points))
    if is_invalid.any() or not len(points):
        actual = f"has {points[is_invalid][0]}" if len(points) else "is empty"
        expected = "non-negative integers" if simulation.model is POISSON else "finite numbers"
        raise InputError(f"y must be one or more {expected}, but it {actual}")
    oracle_estimates = simulation.model.evaluate_oracle(prior, points).posterior_mean

    def run_repeat(rng: np.random.Generator) -> Floats:
        training = simulation.sampler.draw_sample(simulation.n - 1, rng)
        if held_out:
            estimates = _estimate_new_rows(simulation, training, points, 0.0)
        else:
            estimates = np.concatenate(
                [_estimate_new_rows(simulation, training, point, 1.0) for point in points[:, None]]
            )
        return ((estimates - oracle_estimates) ** 2).reshape(y_array.shape)

    return simulation.average_repeats(run_repeat, repeats, rng, workers)


def hellinger_risk(
    family: str | Family,
    prior: Prior,
    model: str,
    n: int,
    *,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Estimate[float]:
    """Estimate the expected squared Hellinger error of a family's fitted marginal density.

    The error is the integral of ``(sqrt(f) - sqrt(g))**2``, where f is the density of y under
    `prior` and g is its density under the fitted prior.

    Parameters
    ----------
    family : str or Family
        Family that is fitted to each data set.
    prior : Prior
        True distribution of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows. Counts are simulated as a frequency table, so their n can be of any size.
    repeats : int, default 200
        Number of simulated data sets.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Estimate
        The risk, from 0 to 2, and its standard error.

    Examples
    --------
    Each fitted parameter contributes about 1 / (4 n).

    >>> import priorfit as pf
    >>> risk = hellinger_risk("normal", pf.priors.Normal(0, 2), "normal", 500, repeats=40, rng=0)
    >>> abs(risk.value - 2 / (4 * 500)) < 3 * risk.se
    True
    """
    observation_model, n = get_model(model), validate_integer("n", n)
    resolved_family = resolve_family(family, observation_model.build_data(np.zeros(1)))
    sampler = Sampler(observation_model, prior, n, allow_table=observation_model is POISSON)

    def run_repeat(rng: np.random.Generator) -> float:
        y, weights, _ = sampler.draw_sample(n, rng)
        fitted_prior = fit(
            observation_model.build_data(y, weights), resolved_family, check_selection=False
        ).prior
        return hellinger(prior, fitted_prior, observation_model)

    workers = limit_workers(workers, sampler.max_row_count)
    return estimate_mean(run_repeats(run_repeat, repeats, rng, workers))


def _check_held_out_support(simulation: RegretSimulation) -> None:
    """Raise InputError unless there is a training row and the rule ignores rows of weight 0."""
    if simulation.n < 2:
        raise InputError(
            f"held_out needs n of at least 2, for one training row, but n is {simulation.n}"
        )
    training_size = min(simulation.n - 1, _MAX_WEIGHT_CHECK_ROWS)
    training = simulation.sampler.draw_sample(training_size, np.random.default_rng(0))
    y = training.y
    # The two calls have equal row counts, and differ only in the values of rows of weight 0.
    first, second = (
        _estimate_new_rows(simulation, training, np.append(y, np.full(len(y), padding)), 0.0)[
            : len(y)
        ]
        for padding in (y.min(), y.max() + 1)
    )
    if not np.allclose(first, second, rtol=_WEIGHT_CHECK_TOLERANCE, atol=_WEIGHT_CHECK_TOLERANCE):
        raise InputError(
            "held_out needs a rule that ignores rows of weight 0, but the estimates of "
            f"{simulation.rule.name} depend on them: it must use data.weights"
        )


def _estimate_new_rows(
    simulation: RegretSimulation, training: Sample, y: Floats, weight: float
) -> Floats:
    """Append `y` to `training` with `weight`, and return the rule's estimates for those rows."""
    training_size, rule = len(training.y), simulation.rule
    rows = np.append(training.y, y)
    training_weights = np.ones(training_size) if training.weights is None else training.weights
    weights = np.append(training_weights, np.full(len(y), weight))
    # A held-out row is not merged with training rows of its count: their estimates may differ.
    if not weight or training.weights is None:
        return rule.compute_estimates(rows, None if weight else weights)[training_size:]
    counts, inverse_indices = np.unique(rows, return_inverse=True)
    estimates = rule.compute_estimates(counts, np.bincount(inverse_indices, weights).astype(float))
    return estimates[inverse_indices[training_size:]]
