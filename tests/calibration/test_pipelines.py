"""A quick seeded subset of the pipelines. `python -m calibration` scores them all."""

import numpy as np
import pytest

from calibration.pipelines import PIPELINES
from calibration.scoring import score_replicate, score_scenario
from calibration.splits import count_runs_with_discoveries, read_arms
from calibration.units import UNIT_PIPELINES

SEEDS = range(100, 104)


@pytest.mark.parametrize(
    "name",
    [
        "proportions_follow_given_size",
        "lognormal_means",
        "small_sample_means",
        "welch_tests",
        "claims_by_group",
        "real_dependence",
    ],
)
def test_pipeline_is_calibrated(name):
    score, violations = score_scenario(PIPELINES[name], SEEDS)
    assert not violations, score
    assert score.correct_discovery_count > 0


@pytest.mark.parametrize("name", [name for name in PIPELINES if name.endswith("_null")])
def test_null_pipeline_gives_no_discovery(name):
    score = score_replicate(PIPELINES[name](np.random.default_rng(SEEDS[0])))
    assert score.false_sign_rate == 0
    assert score.coverage > 0.95
    assert score.error_ratio < 0.06


@pytest.mark.parametrize(
    "name",
    [
        "units_lognormal_normal",
        "units_singletons_normal",
        "units_heavy_tails_null",
        "units_skewed_null",
    ],
)
def test_unit_model_is_calibrated(name):
    score, violations = score_scenario(UNIT_PIPELINES[name], SEEDS[:2])
    assert not violations, score
    assert score.coverage > 0.85


def test_random_splits_of_real_arms_give_no_discovery(shared_data):
    assert count_runs_with_discoveries(read_arms(shared_data("upworthy_arms.csv.gz")), 3) == 0
