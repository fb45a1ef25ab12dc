"""The computation and output of `priorfit regret`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from priorfit import regret
from priorfit.cli.messages import format_table, print_to_stderr
from priorfit.cli.regret.parsing import parse_prior, parse_rules, parse_sizes
from priorfit.cli.streams import open_figure, print_lines
from priorfit.errors import ConvergenceWarning
from priorfit.plots.regret import regret_curves, theorem_curves
from priorfit.regret import theorems
from priorfit.regret.comparisons import format_regrets, tabulate_by_size

_DEFAULT_SIZES = ["1e2..1e4"]
_DEFAULT_RULES = {
    "normal": ["james_stein", "npmle", "auto"],
    "poisson": ["robbins", "npmle", "auto"],
}
# The scale parameter of each class of priors that --theorems shows.
_PRIOR_CLASS_SCALES = {"compact": 2.0, "subexponential": 1.0}
# Width and height of the one-panel and two-panel figures.
_COMPARISON_FIGURE_INCHES = (7, 4.5)
_THEOREM_FIGURE_INCHES = (11, 6)


class SimulationSettings(TypedDict):
    """The keyword arguments that control a simulation."""

    repeats: int
    rng: int
    workers: int | None


def run_comparison(
    model: str,
    prior: str,
    rules: list[str] | None,
    n: list[str] | None,
    settings: SimulationSettings,
    plot_path: str | None,
) -> None:
    """Print each rule's regret at each sample size, and plot it."""
    true_prior, sizes = parse_prior(prior), parse_sizes(n or _DEFAULT_SIZES)
    parsed_rules = parse_rules(rules or _DEFAULT_RULES[model])
    with _summarise_warnings(), open_figure(plot_path, _COMPARISON_FIGURE_INCHES) as figure:
        table = regret.compare(parsed_rules, true_prior, model, sizes, **settings)
        if figure is not None:
            regret_curves(table, ax=figure.add_subplot())
    print_lines(
        f"Total regret ± its standard error, from {settings['repeats']:,} simulations",
        f"Model {model}; prior {true_prior}",
        f"The oracle's squared error is {table.mmse:.4g} per row.",
        "",
        *format_table(tabulate_by_size(table.sizes, format_regrets(table.regrets))),
    )


def run_theorems(
    rules: list[str] | None,
    n: list[str] | None,
    settings: SimulationSettings,
    plot_path: str | None,
) -> None:
    """Print the rates of regret for both classes of priors, and plot them side by side."""
    sizes = parse_sizes(n) if n else theorems.DEFAULT_SIZES
    parsed_rules = parse_rules(rules or list(theorems.DEFAULT_RULES))
    with _summarise_warnings(), open_figure(plot_path, _THEOREM_FIGURE_INCHES) as figure:
        tables = [
            regret.theorem(name, scale, n=sizes, rules=parsed_rules, **settings)
            for name, scale in _PRIOR_CLASS_SCALES.items()
        ]
        if figure is not None:
            for panel_number, table in enumerate(tables, 1):
                theorem_curves(table, ax=figure.add_subplot(1, len(tables), panel_number))
    print_lines(
        *(line for table in tables for line in [*str(table).split("\n"), ""]),
        "No rule's worst case over the class is below the lower bound. Each simulated rule shows",
        f"its mean ± standard error over {settings['repeats']:,} draws of the hard priors behind "
        "that bound.",
    )


@contextmanager
def _summarise_warnings() -> Iterator[None]:
    """Print each distinct warning once, with its count, when the block ends."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", ConvergenceWarning)
        yield
    # The text after a colon is advice for users of the library.
    counts = Counter(str(warning.message).partition(":")[0] for warning in caught_warnings)
    print_to_stderr(
        *(f"priorfit: warning: {text} ({count:,} in all)" for text, count in counts.items())
    )
