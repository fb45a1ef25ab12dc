"""`shrink --model` with a covariate that only the null proportion has."""

import json
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parents[2] / "fitting" / "version_4"


def test_saved_model_reads_the_covariate_of_its_null_proportion(run_shrink):
    case = json.loads((DIRECTORY / "expected.json").read_text())["null_factor"]
    table = {"x": case["arguments"][0], "se": [1.0, 1.0], **case["covariates"]}
    options = ["--estimate", "x", "--se", "se", "--model", DIRECTORY / "null_factor.json"]
    np.testing.assert_allclose(run_shrink(table, options).frame["post_mean"], case["mean"])
