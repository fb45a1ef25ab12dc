"""Values computed independently, for the base priors N(0, 1) and Exponential(1)."""

import csv
from pathlib import Path

import numpy as np
import pytest

from priorfit.regret import bounds

with Path(__file__).with_name("regret_lower_bounds.csv").open() as file:
    ROWS = list(csv.DictReader(file))
FULL_CONSTRAINT_ROWS = [row for row in ROWS if row["kappa"] == "1"]


def parse_model_and_size(row):
    return row["model"].split(",")[0].lower(), int(row["n"])


@pytest.mark.parametrize(
    "row", FULL_CONSTRAINT_ROWS, ids=lambda row: str(parse_model_and_size(row))
)
def test_van_trees_search_attains_reference_bound(row):
    assert bounds.lower_bound(*parse_model_and_size(row)) >= float(row["van_trees"])


@pytest.mark.parametrize(
    "row", FULL_CONSTRAINT_ROWS, ids=lambda row: str(parse_model_and_size(row))
)
def test_assouad_bound_matches_reference(row):
    expected = float(row["assouad_paper_indices"])
    assert bounds.lower_bound(*parse_model_and_size(row), method="assouad") == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{parse_model_and_size(row)} {row['kappa']}")
def test_reference_half_widths_reproduce_reference_bound(row):
    model, n = parse_model_and_size(row)
    system = bounds.Hermite(1) if model == "normal" else bounds.Laguerre(1, 1)
    base = bounds.discretise(system.base, model)
    half_widths = np.array(row["half_widths_k0_up"].split(), dtype=float)
    directions = np.transpose([system(k, base.atoms) for k in range(len(half_widths))])
    # The reference is on the constraint boundary, to the accuracy of its grid.
    box = bounds.PriorBox(model, base, directions, half_widths * (1 - 1e-4))
    assert box.largest_change <= float(row["kappa"])
    assert box.lower_bound(n) == pytest.approx(float(row["van_trees"]), abs=0.011, rel=5e-4)
