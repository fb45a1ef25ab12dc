import gc
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    # Each full collection would otherwise traverse the imported modules and thousands of tests.
    gc.freeze()


@pytest.fixture
def shared_data():
    """A function that gives the path of a real data set, or skips the test if it is absent."""

    def find_data_set(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"../shared/data/{name} is absent")
        return SHARED_DATA / name

    return find_data_set


@pytest.fixture
def skip_rendering_of_figures(monkeypatch):
    """Give a report empty images, for tests of its text. Rendering takes most of its time."""
    monkeypatch.setattr("priorfit.reports.figures._render_svg", lambda *_: b"")
