"""Regret, coverage and false signs of `auto`, compared with the NPMLE, ashr and deconvolveR.

Regret is the sum over rows of (estimate - oracle posterior mean)**2, averaged over repeats; a
score is its geometric mean over the priors of suite.py. The R peers are slow, so they get only
the first few of the same data sets, and their results are cached in build/accuracy/.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import suite
from threadpoolctl import threadpool_limits

import priorfit as pf

DESIGNS = ["equal", "unequal", "counts", "exposures", "binomial"]
PEERS = {"equal": ["ashr", "deconvolveR"], "unequal": ["ashr"], "counts": ["ashr", "deconvolveR"]}
# Simulated data sets per prior, by number of rows.
REPEATS = {30: 100, 300: 100, 3000: 25, 30_000: 10}
# False signs are rare, so the designs that have a null need more draws.
SIGN_REPEATS = {**REPEATS, 3000: 100}
PEER_REPEATS = {300: 12, 3000: 4, 30_000: 1}
CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "accuracy"
ALL_ZERO = suite.TruePrior("all zero", pf.priors.Discrete([0.0]), False)


def score_discoveries(posterior, theta):
    """Return the proportion of null or wrongly signed discoveries, and the number correct."""
    is_discovery = posterior.svalue() <= 0.05
    correct_count = np.count_nonzero(is_discovery & (posterior.mean() * theta > 0))
    return (is_discovery.sum() - correct_count) / max(is_discovery.sum(), 1), correct_count


def score_replicate(design, true_prior, n, repeat):
    theta, data = suite.simulate_data(design, true_prior, n, repeat)
    oracle, auto = pf.posterior(data, true_prior.prior), pf.fit(data, "auto").posterior()
    oracle_means, (lower, upper) = oracle.mean(), auto.interval(0.9)
    results = {
        "auto": np.sum((auto.mean() - oracle_means) ** 2),
        "npmle": np.sum((pf.fit(data, "npmle").posterior().mean() - oracle_means) ** 2),
        "coverage": np.mean((lower <= theta) & (theta <= upper)),
        "width": np.mean(upper - lower),
    }
    if true_prior.is_smooth:
        results["oracle width"] = np.mean(np.diff(oracle.interval(0.9), axis=0))
    if data.default_null is not None:
        results["false signs"], results["found"] = score_discoveries(auto, theta)
        results["oracle found"] = score_discoveries(oracle, theta)[1]
    return results


def average_replicates(design, n, repeat_multiplier, true_prior):
    with threadpool_limits(1):
        repeats = max(
            round(
                (SIGN_REPEATS if design in ("equal", "unequal") else REPEATS)[n] * repeat_multiplier
            ),
            2,
        )
        replicates = [score_replicate(design, true_prior, n, repeat) for repeat in range(repeats)]
    return {key: np.mean([replicate[key] for replicate in replicates]) for key in replicates[0]}


def compute_peer_regrets(rscript, peer, design, split, n):
    """Return a peer's regret on each common prior, omitting any data set on which it failed."""
    cache_path = CACHE_DIRECTORY / f"{peer}-{design}-{split}-{n}.json"
    if cache_path.exists() or not rscript:
        return json.loads(cache_path.read_text()) if cache_path.exists() else None
    with tempfile.TemporaryDirectory() as directory:
        oracle_means = {}
        for prior_index, true_prior in enumerate(suite.build_true_priors(design, "common", split)):
            for repeat in range(PEER_REPEATS[n]):
                data = suite.simulate_data(design, true_prior, n, repeat)[1]
                columns = np.broadcast_arrays(*data.columns.values())
                np.array(columns, dtype=float).tofile(Path(directory, f"{prior_index}-{repeat}.in"))
                oracle_means.setdefault(prior_index, []).append(
                    pf.posterior(data, true_prior.prior).mean()
                )
        command = [rscript, Path(__file__).with_suffix(".R"), peer, design, directory]
        subprocess.run(command, check=True, capture_output=True)
        regrets = [
            np.nanmean(
                [
                    np.sum(
                        (np.fromfile(Path(directory, f"{prior_index}-{repeat}.out")) - means) ** 2
                    )
                    for repeat, means in enumerate(replicate_means)
                ]
            )
            for prior_index, replicate_means in oracle_means.items()
        ]
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    cache_path.write_text(json.dumps(regrets))
    return regrets


def compute_geometric_mean(regrets):
    return float(np.exp(np.mean(np.log(regrets))))


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*names):
    print_row(*names)
    print_row("---", *["--:"] * (len(names) - 1))


def print_design_row(pool, options, design, n):
    """Simulate one design and size, and print its table row."""
    common_priors, irregular_priors = (
        suite.build_true_priors(design, kind, options.half) for kind in ("common", "odd")
    )
    true_priors = common_priors + irregular_priors + [ALL_ZERO] * (design in ("equal", "unequal"))
    results = list(pool.map(partial(average_replicates, design, n, options.repeats), true_priors))
    common_results, irregular_results = (
        results[: len(common_priors)],
        results[len(common_priors) : len(common_priors) + len(irregular_priors)],
    )
    scores = {
        name: compute_geometric_mean([r[name] for r in common_results])
        for name in ("auto", "npmle")
    }
    for peer in PEERS.get(design, []) if n in PEER_REPEATS else []:
        if regrets := compute_peer_regrets(options.rscript, peer, design, options.half, n):
            scores[peer] = compute_geometric_mean(regrets)
    sign_results = [r for r in results if "false signs" in r]
    correct_count = sum(result["found"] for result in sign_results)
    oracle_count = sum(result["oracle found"] for result in sign_results)
    print_row(
        f"{design}, {n:,}",
        *(f"{scores[k]:.3g}" if k in scores else "" for k in ("auto", "npmle", *PEERS["equal"])),
        f"{scores.pop('auto') / min(scores.values()):.2f}",
        f"{compute_geometric_mean([r['auto'] / r['npmle'] for r in irregular_results]):.2f}",
        f"{min(r['coverage'] for r in results):.1%}",
        f"{max(r['width'] / r['oracle width'] for r in results if 'oracle width' in r):.2f}",
        f"{max(r['false signs'] for r in sign_results):.3f}" if sign_results else "",
        f"{correct_count / oracle_count:.0%}" if sign_results else "",
    )
    for true_prior, result in zip(true_priors, results, strict=True) if options.each else []:
        print(f"    {true_prior.name:18}", ", ".join(f"{k} {v:.3g}" for k, v in result.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", help="an Rscript with the peers")
    parser.add_argument("--half", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--sizes", nargs="+", type=int, choices=REPEATS, default=list(REPEATS))
    parser.add_argument(
        "--repeats", type=float, default=1, help="a multiplier for the default repeat count"
    )
    parser.add_argument("--each", action="store_true", help="also show each prior's figures")
    options = parser.parse_args()
    header = ["Data, n", "auto", "NPMLE", "ashr", "deconvolveR", "auto / best peer"]
    header += ["Odd: auto / NPMLE", "Worst coverage", "Worst width", "Worst false signs", "Power"]
    print_header(*header)
    with ProcessPoolExecutor() as pool:
        for design in options.designs:
            for n in options.sizes:
                print_design_row(pool, options, design, n)


if __name__ == "__main__":
    main()
