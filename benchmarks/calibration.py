"""Simulated coverage of robust intervals and of the prior's moments, and the encoder's error."""

import warnings

import numpy as np
from accuracy import print_header, print_row
from scipy import special
from sklearn.preprocessing import TargetEncoder

import priorfit as pf

PRIORS = pf.priors
SPARSE_PRIOR = PRIORS.Mixture([PRIORS.Discrete([0]), PRIORS.Normal(0, 3)], [0.9, 0.1])


def print_robust_coverage(rng, sizes=(30, 300, 3000), repeats=150):
    priors = {
        "Normal": PRIORS.Normal(),
        "Two points": PRIORS.Discrete([-1, 1]),
        "90% zero": PRIORS.Discrete([-(10**0.5), 0, 10**0.5], [1, 18, 1]),
    }

    def simulate_coverage(theta):
        intervals = pf.robust_intervals(pf.Normal(rng.normal(theta), 1))
        half_lengths = np.array([intervals.half_length, intervals.parametric_half_length])
        return np.mean(np.abs(intervals.estimate - theta) <= half_lengths, axis=1)

    print_header("Prior, sd", *(f"{n:,} rows" for n in sizes))
    for name, prior in priors.items():
        for sd in (1, 0.33):
            coverages = [
                [simulate_coverage(sd * prior.sample(n, rng)) for _ in range(repeats)]
                for n in sizes
            ]
            print_row(
                f"{name}, {sd}",
                *("{:.1%} ({:.1%})".format(*np.mean(values, axis=0)) for values in coverages),
            )


def print_moment_coverage(rng, sizes=(10, 30, 300, 3000), repeats=600):
    designs = {
        "Normal; normal": (lambda size, se: pf.Normal(size, se), PRIORS.Normal(1, 1)),
        "Normal; 90% zeros": (lambda size, se: pf.Normal(size, se), SPARSE_PRIOR),
        "Student t; Laplace": (lambda size, se: pf.StudentT(size, se, 8), PRIORS.Laplace(1, 1)),
        "Poisson; gamma": (lambda size, se: pf.Poisson(size, size / 10), PRIORS.Gamma(2, 0.5)),
        "Binomial; beta": (lambda size, se: pf.Binomial(size, size), PRIORS.Beta(2, 5)),
        "Variance; inverse gamma": (
            lambda size, se: pf.Variance(size, size + 2),
            PRIORS.InverseGamma(8, 7),
        ),
    }

    def simulate_coverage(build_data, prior, n):
        rows = build_data(rng.integers(1, 30, n), rng.uniform(0.5, 2, n))
        # The moments use only the rows, so one fit is reused for every replicate.
        fit = pf.fit(rows.take(slice(10)), "npmle")
        covered_counts = np.zeros(2)
        for _ in range(repeats):
            moments = fit.prior_moments(data=rows.simulate(prior.sample(n, rng), rng))
            pairs = (moments.mean, prior.mean()), (moments.variance, prior.var())
            covered_counts += [
                estimate.lower <= expected <= estimate.upper for estimate, expected in pairs
            ]
        return "{:.0%}, {:.0%}".format(*covered_counts / repeats)

    print_header("Data; prior", *(f"{n:,} rows" for n in sizes))
    for name, (build_data, prior) in designs.items():
        print_row(name, *(simulate_coverage(build_data, prior, n) for n in sizes))


def print_encoder_errors(rng, category_count=500, repeats=10):
    frequencies = np.arange(1, category_count + 1) ** -0.7

    def simulate_errors(target, n):
        effects = rng.normal(0, 0.5, category_count)
        effects = 2.0 * (rng.random(category_count) < 0.1) if target == "Sparse" else effects
        codes = rng.choice(category_count, (n + 20_000, 1), p=frequencies / frequencies.sum())
        expected = effects[codes]
        y = rng.normal(expected[:, 0])
        if target == "Binary":
            y, expected = 1 * (y > 0.5), special.ndtr(expected - 0.5)
        if target == "Three classes":
            y, expected = (
                np.digitize(y, [-0.5, 0.5]),
                np.diff(special.ndtr([-99, -0.5, 0.5, 99] - expected)),
            )
        target_type = "multiclass" if target == "Three classes" else "auto"
        encoders = pf.integrations.TargetEncoder(target_type=target_type), TargetEncoder()
        encodings = [
            target_encoder.fit(codes[:n], y[:n]).transform(codes[n:]) for target_encoder in encoders
        ]
        return [np.mean((values - expected[n:]) ** 2) for values in encodings]

    targets = ["Continuous", "Sparse", "Binary", "Three classes"]
    print_header("Training rows", *targets)
    for n in (2000, 20_000):
        mean_errors = [
            np.mean([simulate_errors(target, n) for _ in range(repeats)], axis=0)
            for target in targets
        ]
        print_row(
            f"{n:,}",
            *(
                f"{priorfit_error / sklearn_error:.2f}"
                for priorfit_error, sklearn_error in mean_errors
            ),
        )


if __name__ == "__main__":
    # Robust intervals warn about small samples, which are part of the simulation.
    warnings.simplefilter("ignore")
    for print_table in (print_robust_coverage, print_moment_coverage, print_encoder_errors):
        print()
        print_table(np.random.default_rng(0))
