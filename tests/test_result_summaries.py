"""Every result of a public callable has a readable summary in a terminal and in a notebook."""

import html
import inspect
import pkgutil
import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import pytest
from test_public_api import iterate_public_callables

import priorfit as pf
from priorfit import markup, minimax, regret
from priorfit.regret import bounds

# These describe a model and are arguments too. Their repr names their parameters.
SPECIFICATION_CLASSES = (pf.data.Data, pf.priors.Prior, pf.rules.RowRule, Enum)
# Building blocks of priors and likelihoods, which only the authors of extensions handle.
EXTENSION_CLASS_NAMES = {"Component", "MixtureBatch", "WeightedComponent"}


def iterate_returned_classes(function):
    """Yield the package's classes that the return annotation of `function` names."""
    annotation = getattr(function, "__annotations__", {}).get("return")
    if annotation is None:
        return
    text = inspect.formatannotation(annotation) if not isinstance(annotation, str) else annotation
    for name in re.findall(r"[\w.]+", text):
        if name.startswith("priorfit."):
            target = pkgutil.resolve_name(name)
        else:
            target = vars(inspect.getmodule(function)).get(name)
        if inspect.isclass(target) and target.__module__.startswith("priorfit"):
            yield target


def find_result_classes():
    """Return the classes that public callables return, directly or through a result's methods."""
    pending, result_classes = [target for _, target in iterate_public_callables()], set()
    while pending:
        for result_class in set(iterate_returned_classes(pending.pop())) - result_classes:
            if issubclass(result_class, SPECIFICATION_CLASSES):
                continue
            if result_class.__name__ not in EXTENSION_CLASS_NAMES:
                result_classes.add(result_class)
                methods = inspect.getmembers(result_class, inspect.isfunction)
                pending += [method for name, method in methods if not name.startswith("_")]
    return result_classes


def has_summary(result_class):
    # A generated repr is compiled from a string, or is defined in the standard library.
    code = getattr(inspect.unwrap(result_class.__repr__), "__code__", None)
    is_written = code is not None and code.co_filename.startswith(pf.__path__[0])
    return is_written and hasattr(result_class, "_repr_html_")


def test_result_classes_define_text_and_notebook_summaries():
    result_classes = find_result_classes()
    assert {"Fit", "Comparison", "Finding"} <= {cls.__name__ for cls in result_classes}
    assert sorted(str(cls) for cls in result_classes if not has_summary(cls)) == []


def test_summary_check_rejects_generated_reprs():
    @dataclass
    class Record:
        _repr_html_ = None

    class Pair(NamedTuple):
        def _repr_html_(self):
            return ""

    assert not has_summary(Record)
    assert not has_summary(Pair)


DATA = pf.Normal([-2.0, 0.0, 1.0, 5.0], se=1)
GAMMA_PRIOR = pf.priors.Gamma(2, 1)
RESULT_FACTORIES = {
    "Total regret": lambda: regret.compare(["robbins"], GAMMA_PRIOR, "poisson", 20, repeats=3),
    "lower bound": lambda: regret.theorem("compact", 2, n=[100], rules=["robbins"], repeats=2),
    "slope": lambda: regret.best("linear", GAMMA_PRIOR, "poisson"),
    "dimension": lambda: bounds.hard_priors("normal", 10**6, method="assouad"),
    "sides": lambda: minimax.sparse(0.1),
    "mass ratio": lambda: minimax.geometric(0.1, spacing=2.5),
    "least favourable prior": lambda: minimax.bounded(1.0),
    "two-point prior": lambda: minimax.lp_ball(1, 10, 1000),
    "Fisher information": lambda: minimax.mallows(0.1),
    "thresholds": lambda: minimax.soft_threshold(0.1),
    "noise sd": lambda: pf.denoise.background(np.random.default_rng(0).normal(size=200)),
    "prior variance": lambda: pf.fit(DATA, "normal").prior_moments(),
    "2 groups": lambda: pf.fit_groups(DATA, ["a", "a", "b", "b"], "normal"),
    "Few rows": lambda: pf.reports.misfit(pf.fit(DATA, "normal"))[0],
}


@pytest.mark.parametrize("expected_text", RESULT_FACTORIES)
def test_terminal_and_notebook_summaries_have_same_words(expected_text):
    result = RESULT_FACTORIES[expected_text]()
    assert expected_text in str(result)
    assert "array(" not in str(result) + repr(result)
    notebook_text = html.unescape(re.sub("<[^>]*>", " ", result._repr_html_()))
    assert notebook_text.split() == str(result).split()


def test_summary_table_is_truncated_and_keeps_cells_with_spaces_and_markup():
    table = [("rule", "risk"), *[("<b>  two\nwords", 1 / 3)] * 25]
    text = markup.format_summary("Title", table=table)
    assert text.endswith("  <b> two words  0.333333\n  and 5 more")
    expected_row = "<tr><td>&lt;b&gt; two words</td><td>0.333333</td></tr>"
    assert markup.format_notebook_summary(text).count(expected_row) == 20
