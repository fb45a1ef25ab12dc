"""Evolutionary search for the prior in a class that maximises a rule's regret.

A candidate is an array of shape (2, atom_count): log weights, and relative locations from -1 to 1.
Location 1 is the largest radius that the class allows for the mass of that atom and all later
ones, so every candidate encodes a member of the class.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from priorfit import rules
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.parallel import ProcessBackend, ProgressBar
from priorfit.priors import Discrete
from priorfit.priors.base import Seed
from priorfit.regret.classes import PriorClass, class_named
from priorfit.regret.exact_risk import robbins_exact
from priorfit.regret.models import NORMAL
from priorfit.regret.monte_carlo import (
    DEFAULT_REPEATS,
    Estimate,
    create_generator,
    draw_seed,
    estimate_mean,
    map_with_progress,
    validate_repeats,
)
from priorfit.regret.simulated_regret import total
from priorfit.regret.simulation import RegretSimulation, RuleLike, limit_workers
from priorfit.validation import validate_integer

# Candidates that survive each round, and mutants that are added. A round scores all of them.
_PARENT_COUNT, _OFFSPRING_COUNT = 4, 12
# Parent ranks are geometric with this parameter, so better parents have more offspring.
_PARENT_SELECTION_PROBABILITY = 0.5
# Data sets per candidate in a round, and in the final selection, which needs more precision.
_ROUND_REPEATS, _FINAL_REPEATS = 8, 64
# Weight of a new score in its exponential moving average over rounds.
_SMOOTHING_WEIGHT = 0.4
# An atom with fewer expected draws than this in the final estimate is dropped, because that
# estimate would miss its regret.
_MIN_EXPECTED_ATOM_DRAWS = 10

# Initial candidates. The log weights fall by these multiples of log(n + 1): along a uniform grid,
# along the boundary of the class, and from a spike at 0 to atoms on that boundary.
_GRID_DECAYS, _BOUNDARY_DECAYS, _SPIKE_DECAYS = (0, 0.5, 1), (0.25, 0.5, 1), (0, 0.25, 0.5, 0.9)
# Relative locations of the initial point masses.
_POINT_MASS_LOCATIONS = (0.0, 0.5, 1.0)

# A mutation's step size is log-uniform from exp of this to 1, to mix coarse and fine moves.
_MIN_LOG_STEP_SIZE = -2.5
# Probability that a mutation changes all atoms together.
_GLOBAL_MUTATION_PROBABILITY = 0.4
# A global mutation adds a multiple of the atom's relative index to one of these powers to the log
# weights, which changes all atoms but the first, a linear trend, or mainly the last atoms.
_TILT_POWERS = (0.01, 1, 3)
# Standard deviations of the changes in log weight, in step sizes, for global and local mutations.
_GLOBAL_LOG_WEIGHT_SD, _LOCAL_LOG_WEIGHT_SD = 4, 3
# A local mutation changes a geometric number of atoms with this parameter, 2.5 on average.
_LOCAL_MUTATION_STOP_PROBABILITY = 0.4


@add_summary_display
@dataclass(frozen=True)
class Worst:
    """The result of `worst`.

    Attributes
    ----------
    prior : Discrete
        The prior with the highest regret in the search.
    regret : Estimate
        The rule's total regret under `prior`, from data sets that the search did not use.

    Examples
    --------
    >>> result = worst("robbins", "poisson", 10, "compact", 2.0, rounds=0, repeats=5, rng=0)
    >>> result.prior.support()[1] <= 2.0, result.regret.repeats
    (True, 5)
    """

    prior: Discrete
    regret: Estimate[float]

    def __str__(self) -> str:
        return f"total regret {self.regret} under {self.prior}"


def worst(
    rule: RuleLike,
    model: str,
    n: int,
    prior_class: str = "compact",
    scale: float = 1.0,
    *,
    power: float = 2.0,
    atoms: int = 16,
    rounds: int = 25,
    repeats: int = DEFAULT_REPEATS,
    rng: Seed = None,
    workers: int | None = None,
) -> Worst:
    """Search a class for the discrete prior that maximises a rule's total regret.

    The search starts from flat, sparse and long-tailed priors and mutates the best of them. It is
    local, so the true worst case can be higher.

    Parameters
    ----------
    rule : str, callable, Family, Prior or Fit
        Anything that `pf.rules.resolve` accepts.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    n : int
        Number of rows.
    prior_class : {"compact", "subgaussian", "subexponential", "moment"}
        The condition on the priors:

        - compact: the support is in [-scale, scale], or [0, scale] for counts.
        - subgaussian: ``P(abs(theta) > t) <= 2 exp(-t**2 / (2 scale))``.
        - subexponential: ``P(abs(theta) > t) <= 2 exp(-t / scale)``.
        - moment: ``E[abs(theta)**power] <= scale**power``.

        The default is "compact".
    scale : float, default 1.0
        Positive scale of the class. For "subgaussian" it is a variance.
    power : float, default 2.0
        Order of the moment, for the "moment" class.
    atoms : int, default 16
        Maximum number of atoms of the prior.
    rounds : int, default 25
        Number of rounds of mutation. Each runs the rule about 130 times.
    repeats : int, default 200
        Number of data sets for the reported regret.
    rng : int or numpy.random.Generator, optional
        Seed. The result does not depend on `workers`.
    workers : int, optional
        Maximum number of processes. The default is one per core.

    Returns
    -------
    Worst
        The prior and the rule's regret under it.

    Examples
    --------
    >>> result = worst(lambda data: 0 * data.x, "normal", 10, "compact", 2.0, rounds=1, rng=0)
    >>> round(result.regret.value, 6)
    40.0
    """
    search_class, repeats = class_named(prior_class, scale, model, power), validate_repeats(repeats)
    atoms, rounds = validate_integer("atoms", atoms, 2), validate_integer("rounds", rounds, 0)
    generator = create_generator(rng)
    simulation = RegretSimulation(rule, Discrete([0]), model, n)
    min_weight = min(_MIN_EXPECTED_ATOM_DRAWS / repeats, 1) / simulation.n
    candidates = _build_initial_candidates(search_class, simulation.n, atoms, min_weight)
    worker_count = limit_workers(workers, simulation.sampler.max_row_count)
    with ProgressBar() as bar, ProcessBackend(worker_count) as backend:
        bar.start_stage(
            "Searching",
            len(candidates) + rounds * (_PARENT_COUNT + _OFFSPRING_COUNT) + _PARENT_COUNT,
        )

        def score_candidates(candidates: list[Floats], repeat_count: int) -> Floats:
            # Common random numbers reduce the variance of the differences between candidates.
            seed = draw_seed(generator)
            score = partial(
                _score_candidate, rule, search_class, simulation.n, min_weight, repeat_count, seed
            )
            return map_with_progress(score, candidates, backend, bar)

        scores = score_candidates(candidates, _ROUND_REPEATS)
        for round_index in range(rounds + 1):
            best_indices = np.argsort(-scores, kind="stable")[:_PARENT_COUNT]
            candidates = [candidates[index] for index in best_indices]
            if round_index == rounds:
                break
            ranks = generator.geometric(_PARENT_SELECTION_PROBABILITY, _OFFSPRING_COUNT)
            parent_indices = (ranks - 1) % _PARENT_COUNT
            candidates += [
                _mutate_candidate(candidates[index], search_class, min_weight, generator)
                for index in parent_indices
            ]
            new_scores = score_candidates(candidates, _ROUND_REPEATS)
            # Offspring inherit their parent's moving average, which limits selection on noise.
            offsets = scores[best_indices] - new_scores[:_PARENT_COUNT]
            scores = new_scores + (1 - _SMOOTHING_WEIGHT) * np.append(
                offsets, offsets[parent_indices]
            )
        best_index = int(score_candidates(candidates, _FINAL_REPEATS).argmax())
    prior = _decode_prior(candidates[best_index], search_class, min_weight)
    return Worst(
        prior, total(rule, prior, model, n, repeats=repeats, rng=generator, workers=workers)
    )


def _decode_prior(candidate: Floats, prior_class: PriorClass, min_weight: float) -> Discrete:
    """Convert a candidate to a member of `prior_class`, dropping atoms below `min_weight`."""
    log_weights, relative_locations = candidate
    weights = np.exp(log_weights) / np.exp(log_weights).sum()
    is_retained = weights >= min(min_weight, weights.max())
    weights = weights[is_retained] / weights[is_retained].sum()
    radii = prior_class.compute_radius(np.cumsum(weights[::-1])[::-1])
    locations = relative_locations[is_retained] * radii
    if prior_class.name == "moment":
        moment = weights @ np.abs(locations / prior_class.scale) ** prior_class.power
        locations /= max(moment, 1) ** (1 / prior_class.power)
    # Adding 0 converts -0.0 to 0.0.
    atoms, inverse_indices = np.unique(locations + 0, return_inverse=True)
    return Discrete(atoms, np.bincount(inverse_indices, weights))


def _build_initial_candidates(
    prior_class: PriorClass, n: int, atom_count: int, min_weight: float
) -> list[Floats]:
    """Build grid, boundary, spike-and-slab and point-mass candidates."""
    grid, log_n = np.linspace(0, 1, atom_count), np.log(n + 1)
    slab_mask = np.minimum(np.arange(atom_count), 1.0)
    candidates = [[-decay * log_n * grid, grid] for decay in _GRID_DECAYS]
    candidates += [[-decay * log_n * grid, np.ones(atom_count)] for decay in _BOUNDARY_DECAYS]
    candidates += [
        [-(decay * log_n + np.log(atom_count)) * slab_mask, slab_mask] for decay in _SPIKE_DECAYS
    ]
    candidates += [
        [(np.log(min_weight) - 1) * slab_mask, np.full(atom_count, location)]
        for location in _POINT_MASS_LOCATIONS
    ]
    if prior_class.model is NORMAL:
        alternating_signs = (-1.0) ** np.arange(atom_count)
        candidates += [
            [log_weights, locations * signs]
            for signs in (alternating_signs, -1)
            for log_weights, locations in candidates
        ]
    return [np.array(candidate) for candidate in candidates]


def _mutate_candidate(
    candidate: Floats, prior_class: PriorClass, min_weight: float, rng: np.random.Generator
) -> Floats:
    """Tilt and rescale all atoms together, or perturb a few of them."""
    log_weights, locations = candidate.copy()
    step_size, atom_count = np.exp(rng.uniform(_MIN_LOG_STEP_SIZE, 0)), len(log_weights)
    if rng.random() < _GLOBAL_MUTATION_PROBABILITY:
        tilt = _GLOBAL_LOG_WEIGHT_SD * step_size * rng.normal()
        log_weights += tilt * np.linspace(0, 1, atom_count) ** rng.choice(_TILT_POWERS)
        locations *= np.exp(step_size * rng.normal() / 2)
    else:
        mutation_count = min(rng.geometric(_LOCAL_MUTATION_STOP_PROBABILITY), atom_count)
        indices = rng.choice(atom_count, mutation_count, replace=False)
        log_weights[indices] += _LOCAL_LOG_WEIGHT_SD * step_size * rng.normal(size=mutation_count)
        locations[indices] += step_size * rng.normal(size=mutation_count)
    # A dropped atom's weight stays near `min_weight`, so that a later mutation can restore it.
    log_weights = np.maximum(log_weights - log_weights.max(), np.log(min_weight) - 1)
    return np.array([log_weights, np.clip(locations, -1 if prior_class.model is NORMAL else 0, 1)])


def _score_candidate(
    rule: RuleLike,
    prior_class: PriorClass,
    n: int,
    min_weight: float,
    repeats: int,
    seed: int,
    candidate: Floats,
) -> float:
    """Compute the total regret under a candidate's prior, exactly if there is a formula."""
    prior, resolved_rule = _decode_prior(candidate, prior_class, min_weight), rules.resolve(rule)
    if resolved_rule is rules.robbins:
        return robbins_exact(prior, n)
    if isinstance(resolved_rule, rules.RowRule) and prior_class.model is NORMAL:
        marginal = NORMAL.build_marginal(prior, breaks=np.outer([-1, 1], resolved_rule.knots()))
        errors = resolved_rule.standard(marginal.y) - marginal.posterior_mean
        return n * float(marginal.mass @ errors**2)
    simulation = RegretSimulation(rule, prior, prior_class.model, n)
    generators = (np.random.default_rng([seed, index]) for index in range(repeats))
    regret = estimate_mean(np.array([simulation.simulate_regret(rng) for rng in generators]))
    # Without this penalty the maximum of many noisy scores would favour high-variance candidates.
    return regret.value - regret.se / 2
