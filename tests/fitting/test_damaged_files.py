"""A model file with one entry of a wrong type or shape is rejected at load, or else it works."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import priorfit as pf
from priorfit.fitting import GroupedFit, load_any

DIRECTORY = Path(__file__).parent
MODEL_PATHS = [
    DIRECTORY / "version_1.json",
    *sorted(path for path in DIRECTORY.glob("version_*/*.json") if path.stem != "expected"),
]
REPLACEMENTS = [None, True, 0, 1.5, "text", [], [0.5], ["text"], [[0.5]], [None], {}, {"key": 1}]
# A longer list is represented by its first items, since the others have the same role.
MAX_LIST_ITEMS = 3
MUTATIONS_PER_FILE = 25


def iterate_entries(node, keys=()):
    """Yield the key sequence and the value of every entry below `node`."""
    if isinstance(node, dict | list):
        for key, value in (
            node.items() if isinstance(node, dict) else enumerate(node[:MAX_LIST_ITEMS])
        ):
            yield (*keys, key), value
            yield from iterate_entries(value, (*keys, key))


def list_mutations(model_path):
    """List each entry with every replacement, and with its value nested, extended or shortened."""
    mutations = []
    for keys, value in iterate_entries(json.loads(model_path.read_text())):
        resized = [value[1:], value + value[:1]] if isinstance(value, list) else []
        mutations += [(keys, replacement) for replacement in (*REPLACEMENTS, [value], *resized)]
    return mutations


def write_mutation(model_path, keys, replacement, output_path):
    document = json.loads(model_path.read_text())
    reduce(getitem, keys[:-1], document)[keys[-1]] = replacement
    output_path.write_text(json.dumps(document))


def use_model(fit, model_path):
    """Print and save `fit`, and compute the posterior of the rows recorded for its file."""
    expected_path = model_path.with_name("expected.json")
    cases = json.loads(expected_path.read_text()) if expected_path.exists() else {}
    default_case = {"likelihood": "Normal", "arguments": [[0.5, 2.0], 1], "covariates": None}
    case = cases.get(model_path.stem, default_case)
    data = getattr(pf, case["likelihood"])(*case["arguments"])
    covariates = case["covariates"] if fit.dependence else None
    assert str(fit)
    assert fit.to_json()
    fit.coefficients()
    columns = fit.posterior(data, covariates=covariates).columns(null=0.5)
    assert np.isfinite(list(columns.values())).all()


def check_mutation(model_path, keys, replacement, output_path):
    write_mutation(model_path, keys, replacement, output_path)
    try:
        model = load_any(output_path)
    except pf.InputError as error:
        prefix, _, reason = str(error).partition(": ")
        assert prefix == f"cannot load the model {output_path}"
        assert [key for key in keys if isinstance(key, str)][-1] in reason
    else:
        for fit in model.values() if isinstance(model, GroupedFit) else [model]:
            use_model(fit, model_path)


@pytest.mark.parametrize(
    "model_path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_mutated_entry_is_named_at_load_or_gives_a_working_model(model_path, tmp_path):
    mutations = list_mutations(model_path)
    for index in np.random.default_rng(0).choice(len(mutations), MUTATIONS_PER_FILE):
        check_mutation(model_path, *mutations[index], tmp_path / "model.json")


def test_scalar_feature_limits_are_rejected_with_their_path(tmp_path):
    keys = ("fit", "dependence", "location", "features", 0, "limits")
    write_mutation(DIRECTORY / "version_3" / "covariates.json", keys, 0, tmp_path / "model.json")
    message = r"model\.json: fit\.dependence\.location\.features\[0\]\.limits must be a list"
    with pytest.raises(pf.InputError, match=message):
        pf.load(tmp_path / "model.json")
