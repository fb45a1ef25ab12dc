"""Compare `auto` with a fit of one prior to all rows, with and without dependence on precision.

Regret is the sum over rows of the squared distance from the posterior mean under each row's true
prior. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import accuracy
import numpy as np
import suite
from scipy import special, stats
from threadpoolctl import threadpool_limits

import priorfit as pf

# Simulated data sets per case, by number of rows.
REPEATS = {300: 100, 3000: 30}
# Targets: the regret relative to one prior for all rows, with and without true dependence; the
# coverage of 90% intervals; and the false sign rate at a nominal 0.05.
MAX_DEPENDENT_REGRET_RATIO = 0.5
MAX_INDEPENDENT_REGRET_RATIO = 1.1
MIN_COVERAGE = 0.87
MAX_FALSE_SIGN_RATE = 0.06
# Discretisations of the standard normal distribution, and of t with 4 degrees of freedom.
Z = np.linspace(-5, 5, 101)
NORMAL_WEIGHTS = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
T_ATOMS = 3 * np.sinh(Z * 0.6)
T_WEIGHTS = stats.t.pdf(T_ATOMS, 4) * np.cosh(Z * 0.6)


def add_null_atom(null_weight, slab):
    return np.vstack([np.zeros((1, slab.shape[1])), slab]), np.append(
        null_weight, (1 - null_weight) * NORMAL_WEIGHTS
    )


def as_column(values):
    return values[:, None]


# Each case maps u, uniform on [-1, 1], to every row's atoms and their common weights. The
# standard error is 2**u, the exposure 4**u, and the number of trials 30 * 4**u.
CASES = {
    "normal: mean": lambda u: (1.5 * u + as_column(Z), NORMAL_WEIGHTS),
    "normal: spread": lambda u: (2**u * as_column(1.5 * Z), NORMAL_WEIGHTS),
    "normal: mean and spread": lambda u: (3 - u + 2**-u * as_column(Z), NORMAL_WEIGHTS),
    "normal: mean, linear in se": lambda u: (2 * 2**u + as_column(0.7 * Z), NORMAL_WEIGHTS),
    "normal: mean, curved": lambda u: (3 * u * u + as_column(Z), NORMAL_WEIGHTS),
    "normal: mean, two modes": lambda u: (
        u + as_column(np.append(Z / 2 - 2, Z / 2 + 2)),
        np.tile(NORMAL_WEIGHTS, 2),
    ),
    "normal: spread, heavy tails": lambda u: (2**u * as_column(T_ATOMS), T_WEIGHTS),
    "normal: spread, 80% null": lambda u: add_null_atom(0.8, 3**u * as_column(3 * Z)),
    "normal: mean, 50% null": lambda u: add_null_atom(0.5, 2.5 * u + as_column(Z)),
    "normal: mean, 30% null, one sign": lambda u: add_null_atom(0.3, 3 + 1.5 * u + as_column(Z)),
    "poisson: mean": lambda u: (np.exp(1 + 0.6 * u + as_column(0.4 * Z)), NORMAL_WEIGHTS),
    "poisson: spread": lambda u: (np.exp(1.5 + 2**-u * as_column(0.35 * Z)), NORMAL_WEIGHTS),
    "binomial: mean": lambda u: (special.expit(-1 + 0.5 * u + as_column(0.3 * Z)), NORMAL_WEIGHTS),
    "binomial: spread": lambda u: (special.expit(-1 + 2**-u * as_column(0.4 * Z)), NORMAL_WEIGHTS),
}


def simulate_case(case, n, repeat):
    """Return true values, their data and the oracle posterior means."""
    rng = np.random.default_rng([zlib.crc32(case.encode()), n, repeat])
    u = rng.uniform(-1, 1, n)
    atoms, weights = CASES[case](u)
    theta = atoms[rng.choice(len(weights), n, p=weights / weights.sum()), np.arange(n)]
    if case.startswith("normal"):
        data = pf.Normal(rng.normal(theta, 2**u), 2**u)
        log_likelihoods = stats.norm.logpdf(data.x, atoms, data.se)
    elif case.startswith("poisson"):
        data = pf.Poisson(rng.poisson(theta * 4**u), 4**u)
        log_likelihoods = stats.poisson.logpmf(data.counts, atoms * data.exposure)
    else:
        trials = np.rint(30 * 4**u).astype(int)
        data = pf.Binomial(rng.binomial(trials, theta), trials)
        log_likelihoods = stats.binom.logpmf(data.successes, trials, atoms)
    return (
        theta,
        data,
        (special.softmax(log_likelihoods + as_column(np.log(weights)), axis=0) * atoms).sum(0),
    )


def score_replicate(theta, data, oracle_means):
    fit = pf.fit(data)
    has_dependence = fit.dependence is not None
    baseline_fit = pf.fit(data, pf.families.Auto(by_precision=False)) if has_dependence else fit
    posterior = fit.posterior()
    lower, upper = posterior.interval(0.9)
    false_sign_rate = (
        accuracy.score_discoveries(posterior, theta)[0] if data.name == "normal" else np.nan
    )
    regrets = [
        np.sum((model.posterior().mean() - oracle_means) ** 2) for model in (fit, baseline_fit)
    ]
    return *regrets, has_dependence, np.mean((lower <= theta) & (theta <= upper)), false_sign_rate


def score_dependent_case(n, repeats, case):
    with threadpool_limits(1):
        return np.mean(
            [score_replicate(*simulate_case(case, n, repeat)) for repeat in range(repeats)], axis=0
        )


def score_independent_case(design, n, repeats, true_prior):
    def score_repeat(repeat):
        theta, data = suite.simulate_data(design, true_prior, n, repeat)
        return score_replicate(theta, data, pf.posterior(data, true_prior.prior).mean())

    with threadpool_limits(1):
        return np.mean([score_repeat(repeat) for repeat in range(repeats)], axis=0)


def print_case_row(name, n, ratio, max_ratio, detection_rate, coverage, false_sign_rate):
    """Print a table row, and return whether it meets its targets."""
    is_met = (
        ratio <= max_ratio
        and coverage >= MIN_COVERAGE
        and not false_sign_rate > MAX_FALSE_SIGN_RATE
    )
    cells = [
        f"{ratio:.2f}",
        f"{detection_rate:.0%}",
        f"{coverage:.1%}",
        f"{false_sign_rate:.3f}".replace("nan", ""),
    ]
    accuracy.print_row(name, f"{n:,}", *cells, "met" if is_met else "missed")
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--repeats", type=float, default=1, help="a multiplier for the default repeat count"
    )
    parser.add_argument("--only", default="", help="run only cases whose name contains this")
    options, outcomes = parser.parse_args(), []
    header = ["Case", "n", "Regret ratio", "Found", "Coverage", "False signs", "Targets"]
    accuracy.print_row(*header)
    accuracy.print_row("---", *["--:"] * 5, "---")
    with ProcessPoolExecutor() as pool:
        for n, default_repeats in REPEATS.items():
            repeats = max(round(default_repeats * options.repeats), 2)
            cases = [case for case in CASES if options.only in case]
            results = pool.map(partial(score_dependent_case, n, repeats), cases)
            for case, (regret, baseline_regret, *metrics) in zip(cases, results, strict=True):
                outcomes.append(
                    print_case_row(
                        case, n, regret / baseline_regret, MAX_DEPENDENT_REGRET_RATIO, *metrics
                    )
                )
            for design in ("unequal", "exposures", "binomial"):
                if options.only not in (name := f"no dependence: {design}"):
                    continue
                true_priors = suite.build_true_priors(design, "common", "held-out")
                true_priors += [accuracy.ALL_ZERO] * (design == "unequal")
                results = np.array(
                    list(pool.map(partial(score_independent_case, design, n, repeats), true_priors))
                )
                regret, baseline_regret, detection_rate, coverage, false_sign_rate = results.T
                ratio = accuracy.compute_geometric_mean(regret / baseline_regret)
                outcomes.append(
                    print_case_row(
                        name,
                        n,
                        ratio,
                        MAX_INDEPENDENT_REGRET_RATIO,
                        detection_rate.mean(),
                        coverage.min(),
                        false_sign_rate.max(),
                    )
                )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
