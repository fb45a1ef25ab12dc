"""Write the simulated tables in this directory: `python examples/simulate.py`."""

from pathlib import Path

import numpy as np
import polars as pl


def simulate_experiments(rng: np.random.Generator, row_count: int = 600) -> pl.DataFrame:
    """Simulate A/B tests: 60% of the lifts are null, and checkout lifts vary most."""
    page = rng.choice(["search", "product", "checkout"], row_count)
    effect_sd = np.where(page == "checkout", 2.0, 1.0)
    true_lift = np.where(rng.random(row_count) < 0.6, 0.0, rng.normal(0.5, effect_sd))
    se = rng.uniform(0.4, 1.6, row_count).round(3)
    return pl.DataFrame(
        {
            "experiment": [f"{number:04d}" for number in range(1, row_count + 1)],
            "page": page,
            "lift": rng.normal(true_lift, se).round(3),
            "se": se,
            "true_lift": true_lift.round(3),
        }
    )


def simulate_arms(rng: np.random.Generator, test_count: int = 200) -> pl.DataFrame:
    """Simulate conversions in tests of a control and one to four variants, 40% of them null."""
    arm_counts = rng.integers(2, 6, test_count)
    test = np.repeat(np.arange(test_count), arm_counts)
    arm = np.concatenate([np.arange(count) for count in arm_counts])
    is_null = (arm == 0) | (rng.random(len(arm)) < 0.4)
    true_ratio = np.where(is_null, 1.0, rng.lognormal(0, 0.08, len(arm)))
    visitors = rng.poisson(rng.lognormal(9.6, 0.5, test_count)[test])
    conversions = rng.binomial(visitors, rng.beta(20, 380, test_count)[test] * true_ratio)
    return pl.DataFrame(
        {
            "test": [f"T{index + 1:03d}" for index in test],
            "arm": np.array(["control", "B", "C", "D", "E"])[arm],
            "visitors": visitors,
            "conversions": conversions,
            "true_ratio": true_ratio.round(4),
        }
    )


def simulate_clinics(rng: np.random.Generator, row_count: int = 300) -> pl.DataFrame:
    """Simulate infection counts with log-normal exposures."""
    patient_days = rng.lognormal(7.5, 0.9, row_count).round().astype(int)
    true_rate = rng.gamma(4.0, 0.0005, row_count)
    return pl.DataFrame(
        {
            "clinic": [f"C{number:03d}" for number in range(1, row_count + 1)],
            "infections": rng.poisson(true_rate * patient_days),
            "patient_days": patient_days,
            "true_rate": true_rate.round(6),
        }
    )


def simulate_schools(rng: np.random.Generator, row_count: int = 200) -> pl.DataFrame:
    """Simulate pass counts with log-normal numbers of candidates."""
    candidates = np.ceil(rng.lognormal(3.2, 0.9, row_count)).astype(int)
    true_rate = rng.beta(14.0, 6.0, row_count)
    return pl.DataFrame(
        {
            "school": [f"S{number:03d}" for number in range(1, row_count + 1)],
            "passed": rng.binomial(candidates, true_rate),
            "candidates": candidates,
            "true_rate": true_rate.round(4),
        }
    )


def simulate_genes(rng: np.random.Generator, row_count: int = 3000) -> pl.DataFrame:
    """Simulate log fold changes. Weakly expressed genes have larger errors and larger effects."""
    expression = rng.lognormal(5.0, 1.6, row_count).round(1) + 1
    se = np.sqrt(0.012 + 3 / expression) * rng.lognormal(0, 0.2, row_count)
    true_change = np.where(
        rng.random(row_count) < 0.7, 0.0, 1.8 * se**0.6 * rng.standard_t(5, row_count)
    )
    return pl.DataFrame(
        {
            "gene": [f"G{number:04d}" for number in range(1, row_count + 1)],
            "baseMean": expression.round(1),
            "log2FoldChange": rng.normal(true_change, se).round(3),
            "lfcSE": se.round(3),
            "true_change": true_change.round(3),
        }
    )


def simulate_trace(rng: np.random.Generator, row_count: int = 1000) -> pl.DataFrame:
    """Simulate a sine wave with a step and two narrow peaks, with noise of sd 0.5."""
    seconds = np.arange(row_count) / 100
    peaks = sum(4 * np.exp(-(((seconds - centre) / 0.05) ** 2)) for centre in (2.0, 7.5))
    true_volts = np.sin(seconds) + 2 * (seconds > 5) + peaks
    volts = rng.normal(true_volts, 0.5)
    return pl.DataFrame(
        {"seconds": seconds, "volts": volts.round(3), "true_volts": true_volts.round(3)}
    )


def simulate_pupils(rng: np.random.Generator, teacher_count: int = 80) -> pl.DataFrame:
    """Simulate test scores. Intakes differ by teacher, and four teachers share each school."""
    teacher = np.repeat(np.arange(teacher_count), rng.integers(8, 32, teacher_count))
    school = teacher // 4
    true_effect = rng.normal(0, 2, teacher_count)[school] + rng.normal(0, 3, teacher_count)[teacher]
    prior_score = rng.normal(rng.normal(50, 6, teacher_count)[teacher], 10).round()
    score = rng.normal(50 + 0.7 * (prior_score - 50) + true_effect, 7).round()
    return pl.DataFrame(
        {
            "school": [f"S{index + 1:02d}" for index in school],
            "teacher": [f"T{index + 1:02d}" for index in teacher],
            "prior_score": prior_score.astype(int),
            "score": score.astype(int),
            "true_effect": true_effect.round(2),
        }
    )


def simulate_fleets(rng: np.random.Generator, fleet_count: int = 150) -> pl.DataFrame:
    """Simulate six years of overdispersed claim counts and gamma mean amounts of vehicle fleets."""
    fleet = np.repeat(np.arange(fleet_count), 6)
    vehicles = np.ceil(rng.lognormal(3, 1, fleet_count)[fleet] * rng.uniform(0.8, 1.2, len(fleet)))
    true_rate = rng.gamma(5, 0.04, fleet_count)[fleet]
    claims = rng.poisson(true_rate * vehicles * rng.gamma(10, 0.1, len(fleet)))
    true_amount = rng.lognormal(7.5, 0.3, fleet_count)[fleet]
    total_amount = rng.gamma(0.8 * claims, true_amount / 0.8)
    return pl.DataFrame(
        {
            "fleet": [f"F{index + 1:03d}" for index in fleet],
            "year": np.tile(np.arange(2019, 2025), fleet_count),
            "vehicles": vehicles.astype(int),
            "claims": claims,
            "mean_amount": np.ceil(total_amount / np.maximum(claims, 1)).astype(int),
            "true_rate": true_rate.round(4),
        }
    )


if __name__ == "__main__":
    output_directory = Path(__file__).parent
    simulate_experiments(np.random.default_rng(1)).write_csv(output_directory / "experiments.csv")
    simulate_clinics(np.random.default_rng(2)).write_csv(output_directory / "clinics.csv")
    simulate_schools(np.random.default_rng(3)).write_csv(output_directory / "schools.csv")
    simulate_genes(np.random.default_rng(4)).write_csv(output_directory / "genes.csv")
    simulate_trace(np.random.default_rng(5)).write_csv(output_directory / "trace.csv")
    simulate_pupils(np.random.default_rng(6)).write_csv(output_directory / "pupils.csv")
    simulate_fleets(np.random.default_rng(7)).write_csv(output_directory / "fleets.csv")
    simulate_arms(np.random.default_rng(8)).write_csv(output_directory / "arms.csv")
