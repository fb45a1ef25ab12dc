"""The process backend."""

import os
import subprocess
import sys
import threading
import time
import warnings

import pytest

import priorfit as pf
from priorfit.parallel import ProcessBackend, map_items, processes


@pytest.fixture(autouse=True)
def immediate_workers(monkeypatch):
    monkeypatch.setattr(processes, "MIN_PARALLEL_SECONDS", -1)


@pytest.fixture
def wait_for_worker(tmp_path):
    """A function that blocks the parent until a worker has called it. True on a worker."""
    parent_pid, marker = os.getpid(), tmp_path / "worker_called"

    def wait_for_marker():
        if os.getpid() != parent_pid:
            marker.touch()
            return True
        for _ in range(6000):
            if marker.exists():
                return False
            time.sleep(0.01)
        raise AssertionError("no worker called the function within 60 seconds")

    return wait_for_marker


def run_map(function, items):
    with ProcessBackend(2) as backend:
        return list(map_items(function, items, backend))


def test_map_keeps_order_forwards_warnings_and_bounds_look_ahead(wait_for_worker):
    def compute_square(k):
        if wait_for_worker():
            warnings.warn("from a worker", RuntimeWarning, stacklevel=1)
        return k * k

    items = iter(range(50))
    with pytest.warns(RuntimeWarning, match="from a worker"), ProcessBackend(2) as backend:
        results = map_items(compute_square, items, backend, max_pending=3)
        assert next(results) == 0
        assert items.__length_hint__() == 47
        assert list(results) == [k * k for k in range(1, 50)]
        assert list(map_items(abs, (-k for k in range(9)), backend)) == list(range(9))


def test_map_raises_earliest_error(wait_for_worker):
    def raise_from_third(k):
        wait_for_worker()
        return {}[k] if k >= 3 else k

    with pytest.raises(KeyError, match="3"):
        run_map(raise_from_third, range(20))


def test_map_reruns_items_after_worker_crash(wait_for_worker):
    assert run_map(lambda k: os._exit(1) if wait_for_worker() else k, range(9)) == list(range(9))


def test_unpicklable_function_runs_serially():
    lock = threading.Lock()
    assert run_map(lambda k: (k, lock.locked()), range(2)) == [(0, False), (1, False)]


def test_interrupt_does_not_wait_for_running_worker(wait_for_worker):
    def interrupt_parent(_):
        if wait_for_worker():
            time.sleep(600)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_map(interrupt_parent, range(9))


def test_seeded_simulation_is_independent_of_worker_count(wait_for_worker):
    def run_simulation(rule, worker_count):
        options = {"n": [10, 10**9], "repeats": 12, "rng": 0, "workers": worker_count}
        rules = {"custom": pf.rules.counts_only(rule), "named": "robbins_monotone"}
        return pf.regret.compare(rules, pf.priors.Uniform(0, 2), "poisson", **options).to_frame()

    parallel = run_simulation(lambda data: (wait_for_worker(), pf.rules.robbins(data))[1], 2)
    assert parallel.equals(run_simulation(lambda data: pf.rules.robbins(data), 1))


SCRIPT = """
import os, pathlib, sys, time
import priorfit as pf
from priorfit.parallel import processes
pf.regret.total("robbins", pf.priors.Gamma(1, 1), "poisson", 10, repeats=2)
print("imported:", [m for m in ("loky", "scipy.stats", "scipy.optimize") if m in sys.modules])
processes.MIN_PARALLEL_SECONDS, parent_pid, marker = -1, os.getpid(), pathlib.Path("worker_called")
def estimate_zero(data):
    if os.getpid() != parent_pid:
        marker.touch()
    while not marker.exists():
        time.sleep(0.01)
    return data.x * 0
print(pf.regret.total(estimate_zero, pf.priors.Discrete([2]), "normal", 5, workers=2))
"""


def test_script_needs_no_main_guard_and_short_job_starts_no_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (run.stdout, run.stderr) == ("imported: []\n20\n", "")
