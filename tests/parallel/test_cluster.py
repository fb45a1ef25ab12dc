"""The library and the command on a local Dask cluster, with worker failures."""

import os
import socket
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import polars as pl
import pytest
from distributed import LocalCluster

import priorfit as pf
from priorfit.cli.process import run_command
from priorfit.cli.shrink import analysis

SHRINK = "shrink in.csv --estimate x --se se --prior point_normal"


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, 4000)
    x = np.where(rng.random(4000) < 0.7, 0, rng.normal(0, 3, 4000)) + se * rng.normal(size=4000)
    pl.DataFrame({"g": rng.choice(3, 4000, p=[0.8, 0.1, 0.1]), "x": x, "se": se}).write_csv(
        "in.csv"
    )
    return x, se


def build_crashing_function(marker):
    """Return an identity function that terminates the first worker process to call it."""
    client_pid, marker = os.getpid(), str(Path(marker).resolve())

    def crash_once(value):
        assert os.getpid() != client_pid, "rows were computed on the client"
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return value
        os._exit(1)

    return crash_once


def test_dask_fit_recovers_from_worker_crash(cluster, rows):
    x, se = rows
    crash_once = build_crashing_function("crashed")

    def crash_on_sixth_block(block, block_id=None):
        return crash_once(block) if block_id == (5,) else block

    with cluster.get_client():
        dask_x = da.from_array(x, 500).map_blocks(crash_on_sixth_block, meta=x[:0])
        fit = pf.fit(pf.Normal(dask_x, se), "point_laplace")
        Path("crashed").unlink()
        [actual] = dask.compute(fit.posterior().columns())
    assert Path("crashed").exists()
    expected = pf.fit(pf.Normal(x, se), "point_laplace").posterior()
    for name, values in expected.columns().items():
        rtol, atol = (1e-3, 0) if name in ("lfsr", "svalue") else (0, 1e-5)
        np.testing.assert_allclose(actual[name], values, rtol, atol, err_msg=name)


def test_shrink_recovers_from_worker_crash(cluster, rows, monkeypatch):
    assert run_command(f"{SHRINK} --by g -o local.csv".split()) == 0
    crash_once, analyse_group = build_crashing_function("crashed"), analysis.analyse_group

    def analyse_with_crash(settings, group, *arguments):
        # A group of several partitions is coordinated by the client.
        return analyse_group(
            settings, crash_once(group) if len(group) <= 1000 else group, *arguments
        )

    monkeypatch.setattr(analysis, "PARTITION_ROWS", 1000)
    monkeypatch.setattr(analysis, "analyse_group", analyse_with_crash)
    cluster.wait_for_workers(1)
    assert (
        run_command(
            f"{SHRINK} --by g -o cluster.csv --scheduler {cluster.scheduler_address}".split()
        )
        == 0
    )
    assert Path("crashed").exists()
    np.testing.assert_allclose(pl.read_csv("cluster.csv"), pl.read_csv("local.csv"), 1e-3, 1e-6)


def test_input_error_on_worker_gives_one_line_message(cluster, rows, capsys):
    cluster.wait_for_workers(1)
    assert (
        run_command(f"{SHRINK} --beats 5000 --scheduler {cluster.scheduler_address}".split()) == 1
    )
    assert capsys.readouterr().err.endswith("error: --beats names row 5000, but there are 4,000\n")


def test_unreachable_scheduler_gives_error(rows, capsys, monkeypatch):
    monkeypatch.setattr("priorfit.parallel.cluster._CONNECT_TIMEOUT", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert (
            run_command(
                f"{SHRINK} --scheduler tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}".split()
            )
            == 1
        )
    assert "cannot reach a Dask scheduler" in capsys.readouterr().err
