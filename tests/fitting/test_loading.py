"""Saving and loading of fits."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit.fitting import GroupedFit


@pytest.mark.parametrize(
    ("scenario", "family"),
    [
        ("unequal", "npmle"),
        ("unequal", pf.families.NPMLE(lower=0, start=pf.priors.Discrete([1, 2]))),
        ("unequal", pf.families.Normal(mean=0)),
        ("exposures", "npmle"),
        ("exposures", "gamma"),
        ("unequal", pf.families.Auto(null_guard=False)),
        *(
            (scenario, "auto")
            for scenario in ("unequal", "exposures", "binomial", "t", "variances", "truncated")
        ),
    ],
)
def test_loaded_model_gives_the_same_summaries(tmp_path, scenario, family):
    data = simulate(scenario, 500)
    fit = pf.fit(data, family)
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    assert (loaded.prior, loaded.family, str(loaded)) == (fit.prior, fit.family, str(fit))
    assert loaded.to_json() == fit.to_json()
    assert loaded.certify(data) == pytest.approx(fit.certify(), abs=1e-9)
    np.testing.assert_equal(loaded.posterior(data).columns(null=1), fit.posterior().columns(null=1))
    np.testing.assert_equal(loaded.posterior(data).lfdr(0), fit.posterior().lfdr(0))
    with pytest.raises(pf.InputError, match="holds no rows"):
        loaded.posterior()


def test_version_1_file_loads():
    fit = pf.load(Path(__file__).with_name("version_1.json"))
    assert fit.family == pf.families.NPMLE(lower=0)
    assert (fit.converged, fit.n_fitted, fit.log_likelihood) == (True, 3, -7.5)
    np.testing.assert_allclose(fit.posterior(pf.Normal([2.0], 1)).mean(), [1.0])
    with pytest.raises(pf.InputError, match="fitted to normal data, but these are poisson"):
        fit.posterior(pf.Poisson([1]))


def test_truncated_model_rejects_other_limits(tmp_path):
    pf.fit(pf.TruncatedPoisson([1, 2, 5], highest=9), "npmle").save(tmp_path / "model.json")
    with pytest.raises(pf.InputError, match="highest = 9, but these data have inf"):
        pf.load(tmp_path / "model.json").posterior(pf.TruncatedPoisson([1]))


def test_groups_save_and_load(tmp_path):
    fits = {label: pf.fit(simulate("counts", 50, seed), "gamma") for seed, label in enumerate("aé")}
    GroupedFit("site", fits).save(tmp_path / "groups.json")
    loaded = pf.load_groups(tmp_path / "groups.json")
    assert loaded.by == "site"
    assert {k: fit.prior for k, fit in loaded.items()} == {k: fit.prior for k, fit in fits.items()}
    with pytest.raises(pf.InputError, match="load_groups"):
        pf.load(tmp_path / "groups.json")


def test_failed_save_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        pf.fit(simulate("equal", 10), "npmle").save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=99), "version is 99"),
        (lambda document: document.update(format="other"), "not a priorfit model"),
        (lambda document: document["fit"].pop("prior"), "lacks the entry 'prior'"),
        (lambda document: document["fit"]["prior"].pop("weights"), "lacks the entry 'weights'"),
        (lambda document: document["fit"]["prior"].update(weights=[1, -1]), "must not be negative"),
        (
            lambda document: document["fit"]["prior"].update(atoms=[0, float("nan")]),
            "must be finite",
        ),
        (lambda document: document["fit"]["prior"].update(prior="os.system"), "is not one of"),
        (lambda document: document["fit"]["family"]["options"].update(colour=1), "colour"),
        (lambda document: document["fit"].update(converged="yes"), "must be a bool"),
    ],
)
def test_damaged_model_raises_input_error(tmp_path, damage, message):
    document = json.loads(Path(__file__).with_name("version_1.json").read_text())
    damage(document)
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match=message):
        pf.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    "content", [b"", b'{"format": "priorfit-mo', b"\x80\x04pickle", b"[" * 10**5], ids=len
)
def test_invalid_json_raises_input_error(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(pf.InputError, match="cannot load the model"):
        pf.load(tmp_path / "model.json")
