"""Coverage, width and cost of totals, and the calibration of the choice of the best arm.

    python benchmarks/totals.py [JOB ...] [--repeats N] [--sizes N ...] [--data DIRECTORY]

A cell "96/1.08" is the coverage of 95% intervals in percent, and their mean width divided by
2 * 1.96 times the root mean squared error. The targets are at least 93 and at most 1.4.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from accuracy import print_header, print_row

import priorfit as pf

Z_95 = 1.96
# The constants of `prior_perturbation` were set on these priors, with equal standard errors.
DEVELOPMENT_PRIORS = {
    "All null": lambda rng, n: np.zeros(n),
    "Narrow normal": lambda rng, n: rng.normal(0, 0.3, n),
    "Normal": lambda rng, n: rng.normal(0.2, 1, n),
    "Sparse": lambda rng, n: (rng.random(n) < 0.1) * rng.normal(0, 3, n),
    "t3": lambda rng, n: 0.7 * rng.standard_t(3, n),
    "Exponential": lambda rng, n: rng.exponential(1, n) - 1,
    "Sparse, weak": lambda rng, n: (rng.random(n) < 0.2) * rng.normal(0.5, 1, n),
    "Two points": lambda rng, n: 2.0 * (rng.random(n) < 0.25),
    "Narrow, skewed": lambda rng, n: rng.gamma(0.5, 0.5, n) - 0.3,
}
HELD_OUT_PRIORS = {
    "Point-Laplace": lambda rng, n: (rng.random(n) < 0.3) * rng.laplace(0, 1.5, n),
    "t2.5, shifted": lambda rng, n: 0.5 * rng.standard_t(2.5, n) - 0.2,
    "Log-normal": lambda rng, n: rng.lognormal(-0.5, 0.8, n) - 1,
    "Narrow uniform": lambda rng, n: rng.uniform(-0.6, 0.9, n),
}


def build_normal_scenario(draw_theta, se_range=(1, 1), family="auto"):
    def simulate(rng, row_count):
        theta, se = draw_theta(rng, row_count), rng.uniform(*se_range, row_count)
        return theta, pf.fit(pf.Normal(rng.normal(theta, se), se), family).posterior(), 0

    return simulate


def build_lift_scenario(draw_theta):
    """Return a scenario of relative lifts that are computed from conversion counts."""

    def simulate(rng, row_count):
        theta = np.clip(0.04 * draw_theta(rng, row_count), -0.5, 1)
        sizes = rng.integers(10_000, 50_000, row_count)
        control, treated = rng.binomial(sizes, 0.05), rng.binomial(sizes, 0.05 * (1 + theta))
        se = treated / control * np.sqrt(1 / control + 1 / treated - 2 / sizes)
        return theta, pf.fit(pf.Normal(treated / control - 1, se)).posterior(), 0

    return simulate


def simulate_poisson(rng, row_count):
    theta, exposure = rng.gamma(2, 0.5, row_count), rng.uniform(1, 6, row_count)
    return theta, pf.fit(pf.Poisson(rng.poisson(theta * exposure), exposure)).posterior(), 1


def simulate_binomial(rng, row_count):
    theta, trials = rng.beta(4, 16, row_count), rng.integers(10, 80, row_count)
    return theta, pf.fit(pf.Binomial(rng.binomial(trials, theta), trials)).posterior(), 0.2


def simulate_covariates(rng, row_count):
    feature, level = rng.normal(size=row_count), rng.integers(6, size=row_count)
    theta = 0.7 * feature + rng.normal(0, 0.7, 6)[level] + rng.laplace(0, 0.3, row_count)
    covariates = {"feature": feature, "level": level.astype(str)}
    return theta, pf.fit(pf.Normal(rng.normal(theta), 1), covariates=covariates).posterior(), 0


def format_coverage(records):
    """Format records of (truth, mean, lower, upper)."""
    truth, mean, lower, upper = np.transpose(records)
    required_width = 2 * Z_95 * np.sqrt(np.mean((truth - mean) ** 2))
    coverage = np.mean((lower <= truth) & (truth <= upper))
    if required_width < 1e-9:
        return "exact"
    return f"{100 * coverage:.0f}/{np.mean(upper - lower) / required_width:.2f}"


def print_total_coverage(scenarios, options):
    print_header("Scenario", "Rows", "All rows", "z > 1.96", "Top 10", "decide()")
    for index, (name, simulate) in enumerate(scenarios.items()):
        for row_count in options.sizes:
            rng, records = np.random.default_rng([index, row_count, 17]), []
            for _ in range(options.repeats):
                theta, post, null = simulate(rng, row_count)
                data = post.input_data
                z = (
                    data.stabilise(data.estimate()) - data.stabilise(np.array(null))
                ) / data.width()
                selections = slice(None), z > Z_95, post.top(10), post.decide(null)
                totals = [(theta[rows].sum(), post.estimate_total(rows)) for rows in selections]
                records.append([(truth, t.mean, t.lower, t.upper) for truth, t in totals])
            print_row(name, str(row_count), *map(format_coverage, np.swapaxes(records, 0, 1)))


def run_development(options):
    priors = DEVELOPMENT_PRIORS.items()
    print_total_coverage({name: build_normal_scenario(draw) for name, draw in priors}, options)


def run_held_out(options):
    scenarios = {
        name: build_normal_scenario(draw, (0.5, 2)) for name, draw in HELD_OUT_PRIORS.items()
    }
    scenarios["Lifts, A/A"] = build_lift_scenario(DEVELOPMENT_PRIORS["All null"])
    scenarios["Lifts, point-Laplace"] = build_lift_scenario(HELD_OUT_PRIORS["Point-Laplace"])
    print_total_coverage(scenarios, options)


def run_models(options):
    scenarios = {
        "Poisson": simulate_poisson,
        "Binomial": simulate_binomial,
        "Covariates": simulate_covariates,
    }
    for family, prior in (("normal", "Narrow normal"), ("point_normal", "Sparse"), ("npmle", "t3")):
        scenarios[f"{family}: {prior}"] = build_normal_scenario(
            DEVELOPMENT_PRIORS[prior], family=family
        )
    print_total_coverage(scenarios, options)


def summarise_choices(probabilities, is_best, losses, realised_losses):
    """Format the chosen arms' predicted and observed rates of being best, and their loss ratio."""
    ratio = f"{np.sum(realised_losses) / np.sum(losses):.2f}"
    return f"{np.mean(probabilities):.3f} vs {np.mean(is_best):.3f}", ratio


def run_arms(options, arm_count=5):
    """Simulate binomial arms. The first is the control, except where the scenario has none."""
    sparse, heavy = HELD_OUT_PRIORS["Point-Laplace"], HELD_OUT_PRIORS["t2.5, shifted"]
    scenarios = {
        "A/A": (DEVELOPMENT_PRIORS["All null"], "first", False),
        "Sparse lifts": (sparse, "first", False),
        "Normal lifts": (DEVELOPMENT_PRIORS["Normal"], "first", False),
        "Exchangeable arms": (heavy, "first", True),
        "No control, A/A": (DEVELOPMENT_PRIORS["All null"], None, True),
        "No control, sparse": (sparse, None, True),
    }
    print_header(
        *("Scenario", "Tests", "All", "z > 1.96", "Chosen", "All, if independent"),
        *("90% row intervals", "False sign rate", "P(best)", "Loss ratio"),
    )
    for index, (name, (draw_effects, control, is_exchangeable)) in enumerate(scenarios.items()):
        for test_count in (size // (arm_count - 1) for size in options.sizes):
            rng, records, rates, choices = np.random.default_rng([index, test_count]), [], [], []
            tests = np.repeat(np.arange(test_count), arm_count)
            for _ in range(options.repeats):
                effects = np.clip(0.1 * draw_effects(rng, len(tests)), -1, 1).reshape(
                    test_count, -1
                )
                effects[:, 0] *= is_exchangeable
                baselines = effects[:, :1] if control else effects.mean(axis=1, keepdims=True)
                theta, trials = effects - baselines, rng.integers(3000, 9000, test_count)[tests]
                rate = (rng.uniform(0.01, 0.06, (test_count, 1)) * np.exp(effects)).ravel()
                arms = pf.Binomial(rng.binomial(trials, rate), trials)
                post = pf.fit_arms(arms, tests, control).posterior()
                best, lifts, flat = post.select_best(), post.input_data, theta.ravel()
                selections = slice(None), lifts.estimate() > Z_95 * lifts.width(), best.is_chosen
                totals = [(flat[rows].sum(), post.estimate_total(rows)) for rows in selections]
                totals.append((flat.sum(), pf.fit(lifts).posterior().estimate_total()))
                records.append([(truth.round(9), t.mean, t.lower, t.upper) for truth, t in totals])
                (lower, upper), is_found = post.interval(0.9), post.discoveries(fsr=0.05)
                false_count = np.sum(is_found & (flat * post.mean() <= 0))
                is_covered = ((lower <= flat) & (flat <= upper))[lifts.width() > 0]
                rates.append((is_covered.mean(), false_count / max(is_found.sum(), 1)))
                is_best, rows = theta == theta.max(axis=1, keepdims=True), best.chosen_indices
                shares = (is_best / is_best.sum(axis=1, keepdims=True)).ravel()[rows]
                losses = theta.max(axis=1) - flat[rows]
                choices.append((best.probability[rows], shares, best.expected_loss[rows], losses))
            print_row(
                name,
                str(test_count),
                *map(format_coverage, np.swapaxes(records, 0, 1)),
                *(f"{rate:.3f}" for rate in np.mean(rates, axis=0)),
                *summarise_choices(*np.swapaxes(choices, 0, 1)),
            )


def split_impressions(rng, clicks, impressions, part_count):
    """Divide each arm's impressions at random into equal parts. Return their clicks and size."""
    size, parts = impressions // part_count, []
    for index in range(part_count):
        parts.append(rng.hypergeometric(clicks, impressions - index * size - clicks, size))
        clicks = clicks - parts[-1]
    return np.array(parts), size


def compute_held_out_total(clicks, impressions, tests, control, is_selected):
    """Return a nearly unbiased estimate of the selected arms' total lift, and its variance."""
    _, controls, codes = np.unique(tests, return_index=True, return_inverse=True)
    counts, contrast = np.bincount(codes, is_selected), is_selected.astype(float)
    if control:
        contrast[controls] -= counts
    else:
        contrast -= (counts / np.bincount(codes))[codes]
    return contrast @ np.log((clicks + 0.5) / impressions), contrast**2 @ (1 / (clicks + 0.5))


def run_upworthy(options, batch_size=100):
    """Fit batches of tests on half of the impressions, and score totals on the other half."""
    table = pl.read_csv(Path(options.data, "upworthy_arms.csv.gz"))
    tests = np.unique(table["test"].to_numpy(), return_inverse=True)[1]
    clicks, impressions = table["clicks"].to_numpy(), table["impressions"].to_numpy()
    first_rows, results = np.unique(tests, return_index=True)[1], {}

    def score_totals(name, post, selections, compute_truth):
        for selection_name, rows in selections.items():
            total, (truth, variance) = post.estimate_total(rows), compute_truth(rows)
            # The held-out total has its own noise, which widens each side of the interval.
            radii = np.hypot(
                [total.mean - total.lower, total.upper - total.mean], Z_95 * variance**0.5
            )
            record = truth, total.mean, total.mean - radii[0], total.mean + radii[1], total.naive
            results.setdefault((name, selection_name), []).append(record)

    def score_batch(name, arms, labels, control, compute_truth):
        post = pf.fit_arms(arms, labels, control).posterior()
        lifts = post.input_data
        selections = {"Chosen": post.select_best().is_chosen}
        selections["z > 1.96"] = lifts.estimate() > Z_95 * lifts.width()
        if control:
            selections["All"] = np.ones(len(arms), bool)
            score_totals(
                f"{name}, as independent", pf.fit(lifts).posterior(), selections, compute_truth
            )
        score_totals(name, post, selections, compute_truth)

    for seed in range(max(options.repeats // 40, 1)):
        rng = np.random.default_rng(seed)
        (first, second), sizes = split_impressions(rng, clicks, impressions, 2)
        copies, copy_sizes = split_impressions(rng, clicks[first_rows], impressions[first_rows], 4)
        for batch in np.array_split(
            rng.permutation(len(first_rows)), len(first_rows) // batch_size
        ):
            rows = np.flatnonzero(np.isin(tests, batch))
            for name, control in (("First arm as control", "first"), ("No control", None)):
                held_out = partial(
                    compute_held_out_total, second[rows], sizes[rows], tests[rows], control
                )
                score_batch(
                    name, pf.Binomial(first[rows], sizes[rows]), tests[rows], control, held_out
                )
            arms = pf.Binomial(copies[:, batch].T.ravel(), np.repeat(copy_sizes[batch], 4))
            score_batch("A/A", arms, np.repeat(batch, 4), "first", lambda _: (0.0, 0.0))
    print_header(
        "Upworthy", "Selection", "Batches", "Coverage/width", "Held out", "Estimate", "Naive"
    )
    for labels, records in results.items():
        means = np.mean(records, axis=0)[[0, 1, 4]]
        cells = str(len(records)), format_coverage(np.array(records)[:, :4])
        print_row(*labels, *cells, *(f"{mean:.2f}" for mean in means))


def measure_cpu_time(function, repeat_count):
    times = []
    for _ in range(repeat_count):
        start, result = time.process_time(), function()
        times.append(time.process_time() - start)
    return min(times), result


def run_speed(_options):
    """Print each cost as a multiple of that of the fit and its summaries. The target is 3."""
    print_header("Model", "Rows", "Fit and summaries (s)", "estimate_total", "select_best")
    for row_count in (10**3, 10**6):
        rng, repeat_count = np.random.default_rng(0), 5 if row_count < 10**5 else 1
        theta, tests = DEVELOPMENT_PRIORS["Sparse"](rng, row_count), np.arange(row_count) // 4
        se, noise, feature = rng.uniform(0.5, 2, row_count), *rng.normal(size=(2, row_count))
        trials = rng.integers(3000, 9000, row_count // 4)[tests]
        arms = pf.Binomial(rng.binomial(trials, 0.03 * np.exp(0.1 * theta)), trials)
        unequal, shifted = (
            pf.Normal(theta + se * noise, se),
            pf.Normal(theta + feature + se * noise, se),
        )
        models = {
            "auto, unequal errors": (pf.fit, unequal),
            "auto, equal errors": (pf.fit, pf.Normal(theta + noise, 1)),
            "auto, a covariate": (
                lambda data, f=feature: pf.fit(data, covariates={"f": f}),
                shifted,
            ),
            "point_normal": (pf.fit, unequal, "point_normal"),
            "Arms, a control": (pf.fit_arms, arms, tests, "first"),
            "Arms, no control": (pf.fit_arms, arms, tests),
        }
        for name, (fit, *arguments) in models.items():

            def summarise(fit=fit, arguments=arguments):
                post = fit(*arguments).posterior()
                post.mean(), post.sd(), post.lfsr(), post.interval()
                return post

            seconds, post = measure_cpu_time(summarise, repeat_count)
            jobs = post.estimate_total, lambda post=post, tests=tests: post.select_best(tests)
            ratios = [measure_cpu_time(job, repeat_count)[0] / seconds for job in jobs]
            print_row(name, f"{row_count:,}", f"{seconds:.3f}", *(f"{r:.2f}" for r in ratios))


JOBS = {
    "development": run_development,
    "held-out": run_held_out,
    "models": run_models,
    "arms": run_arms,
    "upworthy": run_upworthy,
    "speed": run_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["speed"], help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[60, 300, 3000])
    parser.add_argument("--data", default=Path(__file__).resolve().parents[2] / "shared" / "data")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"the jobs are {', '.join(JOBS)}, but got {', '.join(sorted(unknown))}")
    for job in arguments.jobs:
        JOBS[job](arguments)
