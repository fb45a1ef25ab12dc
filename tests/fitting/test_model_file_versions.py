"""Model files of each format version, with the summaries that their writer computed.

The files were fitted to simulated data: version 2 by commit 12a586d, version 3 by commit 09d43e3.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import priorfit as pf
from priorfit.fitting.loading import decode_fit
from priorfit.fitting.serialisation.document import read_document

DIRECTORY = Path(__file__).parent
EXPECTED = {
    version: json.loads((DIRECTORY / f"version_{version}" / "expected.json").read_text())
    for version in (2, 3, 4)
}


def compute_posterior(fit, case):
    data = getattr(pf, case["likelihood"])(*case["arguments"])
    return fit.posterior(data, covariates=case["covariates"])


def assert_version_2_summaries(fit, name):
    posterior = compute_posterior(fit, EXPECTED[2][name])
    np.testing.assert_allclose(posterior.mean(), EXPECTED[2][name]["mean"], rtol=1e-9)
    lower, upper = posterior.interval(0.9)
    assert np.all((lower <= posterior.median()) & (posterior.median() <= upper))


@pytest.mark.parametrize("name", EXPECTED[2])
def test_version_2_model_gives_the_same_means_after_loading_and_saving(tmp_path, name):
    fit = pf.load(DIRECTORY / "version_2" / f"{name}.json")
    assert_version_2_summaries(fit, name)
    fit.save(tmp_path / "model.json")
    assert_version_2_summaries(pf.load(tmp_path / "model.json"), name)


def test_version_2_grouped_model_gives_the_same_means():
    fits = pf.load_groups(DIRECTORY / "version_2" / "groups.json")
    assert_version_2_summaries(fits["a"], "point_normal")


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in (3, 4) for name in EXPECTED[version]]
)
def test_model_keeps_its_summaries_keys_and_values(version, name):
    path, case = DIRECTORY / f"version_{version}" / f"{name}.json", EXPECTED[version][name]
    fit = pf.load(path)
    posterior = compute_posterior(fit, case)
    np.testing.assert_allclose(posterior.mean(), case["mean"], rtol=1e-9)
    np.testing.assert_allclose(posterior.interval(0.9), case["interval"], rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(posterior.lfsr(0.5), case["lfsr"], rtol=1e-7)
    assert json.loads(fit.to_json()) == json.loads(path.read_text()) | {"version": 4}


@pytest.mark.parametrize("name", ["version_1.json", "version_2/point_normal.json"])
def test_fit_record_is_migrated_at_any_depth_of_another_kind_of_document(tmp_path, name):
    entries = json.loads((DIRECTORY / name).read_text())
    entries["other"] = {"fits": [entries.pop("fit")]}
    (tmp_path / "model.json").write_text(json.dumps(entries))
    (record,) = read_document(tmp_path / "model.json").get_record("other").get_records("fits")
    expected = pf.load(DIRECTORY / name).record()
    assert decode_fit(record).record() == expected
    assert decode_fit(record).record() == expected, "decoding must not modify the record"


@pytest.mark.parametrize(
    ("kind", "columns", "expected_mean"),
    [
        ("points", [[2]], 2),
        ("normals", [[2], [3]], 2),
        ("uniforms", [[2], [3]], 2.5),
        ("exponentials", [[2], [-3]], -1),
        ("gammas", [[2], [3]], 2 / 3),
        ("inverse_gammas", [[3], [5]], 5 / 2),
        ("betas", [[2], [3]], 2 / 5),
    ],
)
def test_members_columns_have_the_documented_order(kind, columns, expected_mean):
    prior = pf.priors.Members(kind, columns, [1])
    assert prior.mean() == pytest.approx(expected_mean)
    assert prior.parameters() == {"kind": kind, "columns": columns, "weights": [1]}
