"""Consistency of docs/papers.md with the public functions."""

import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import priorfit as pf

PAGE = Path(__file__).parents[1] / "docs" / "papers.md"


def test_paper_map_names_resolve_and_cover_theory_functions():
    names = set(re.findall(r"(?<![\w.-])(?:pf|bounds)(?:\.\w+)+", PAGE.read_text("utf-8")))
    roots = SimpleNamespace(pf=pf, bounds=pf.regret.bounds)
    documented_functions = [attrgetter(name)(roots) for name in names]
    undocumented_names = {
        name
        for module in (pf.minimax, pf.regret, pf.regret.bounds)
        for name in module.__all__
        if name.islower() and getattr(module, name) not in documented_functions
    }
    # These utilities have no counterpart in the papers.
    assert undocumented_names == {"audit", "compare", "discretise", "tune"}
