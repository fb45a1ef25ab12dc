"""The computation and output of `priorfit minimax`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from priorfit import minimax
from priorfit.cli.messages import UsageError, format_table
from priorfit.cli.streams import open_figure, print_lines
from priorfit.errors import RowError
from priorfit.minimax.comparison import RuleComparison
from priorfit.minimax.paper_tables import TableCell
from priorfit.rules import RowRule
from priorfit.rules.thresholds import ThresholdRule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Width and height of the two-panel figure.
_FIGURE_SIZE_INCHES = (11, 4.4)
# The number of positive atoms that are printed. The least favourable prior has infinitely many.
_PRINTED_ATOM_COUNT = 5
# Relative excess risks from this value up are printed in scientific notation.
_SCIENTIFIC_NOTATION_THRESHOLD = 1e4
# The number of atom spacings that the plots of the rules and of their risks cover.
_RULE_PLOT_SPACINGS, _RISK_PLOT_SPACINGS = 3, 4


def run_minimax(eps: float, sides: int, sigma: float, plot_path: str | None) -> None:
    """Print the bounds on the minimax risk, the least favourable prior and each rule's risk."""
    with open_figure(plot_path, _FIGURE_SIZE_INCHES) as figure:
        with _convert_argument_errors():
            solution = minimax.sparse(eps, sides, sigma=sigma)
        comparisons = minimax.compare(eps, sides, sigma=sigma)
        signs = "none negative" if sides == 1 else "of either sign"
        title = f"a proportion {eps:g} of non-zero values, {signs}, in noise of sd {sigma:g}"
        if figure is not None:
            rules = {
                comparison.name: comparison.rule
                for comparison in comparisons
                if comparison.name not in ("raw", "geometric")
            }
            spacing = solution.lattice.atoms[0]
            _plot_rules(figure, f"Rules for {title}", rules, spacing, sides, sigma)
    bounds = [["at least", f"{solution.lower:#.14g}"], ["at most", f"{solution.upper:#.14g}"]]
    print_lines(
        f"Minimax risk for {title}",
        *format_table(bounds),
        "",
        *_format_prior(solution),
        "",
        "Worst-case risk of each rule, at its best thresholds (in standard errors)",
        *format_table(
            [["rule", "thresholds", "risk", "loss"], *map(_format_comparison, comparisons)]
        ),
    )


def run_paper(eps: float, plot_path: str | None) -> None:
    """Print the tables of Johnstone's paper, and plot its Figure 1 for `eps`."""
    with open_figure(plot_path, _FIGURE_SIZE_INCHES) as figure:
        with _convert_argument_errors():
            spacing = minimax.spacing(eps)
            bayes_rule = minimax.geometric(eps, spacing=spacing).rule
        if figure is not None:
            rules = {"Bayes rule": bayes_rule, "approximation (22)": minimax.staircase_rule(eps)}
            title = f"Figure 1: the geometric prior for eps = {eps:g}, with spacing {spacing:.3f}"
            _plot_rules(figure, title, rules, spacing, 1, 1.0)
    for table in minimax.tables():
        header = ["eps", *(f"{name} " for name in next(iter(table.rows.values())))]
        rows = [[f"{key:g}", *map(_format_cell, row.values())] for key, row in table.rows.items()]
        print_lines(table.title, *format_table([header, *rows]))
        for key, row in table.rows.items():
            if errata := [f"{name} {cell.printed}" for name, cell in row.items() if cell.differs]:
                print_lines(f"  * printed for eps {key:g}: {', '.join(errata)}")
        print_lines("")
    print_lines(
        "* The paper's value differs beyond rounding or truncation. NA: outside the domain."
    )


@contextmanager
def _convert_argument_errors() -> Iterator[None]:
    """Report an invalid library argument as the option of the same name."""
    try:
        yield
    except RowError as error:
        raise UsageError(f"--{error}") from None


def _format_prior(solution: minimax.Minimax) -> list[str]:
    lattice, sign_prefix = solution.lattice, "+/-" * (solution.sides - 1)
    atoms, log_masses = lattice.list_positive_atoms(_PRINTED_ATOM_COUNT)
    rows = [
        [f"{sign_prefix}{solution.sigma * atom:#.6g}", f"{lattice.eps * math.exp(log_mass):#.6g}"]
        for atom, log_mass in zip(atoms[:_PRINTED_ATOM_COUNT], log_masses, strict=False)
    ]
    eps_note = "" if lattice.eps == solution.eps else f" for a proportion {lattice.eps:g}"
    pair_note = ", with the mass of each pair" if sign_prefix else ""
    return [
        f"Least favourable prior{eps_note}{pair_note}",
        *format_table([["theta", "mass"], ["0", f"{1 - lattice.eps:#.6g}"], *rows]),
        "  and infinitely many more",
    ]


def _format_comparison(comparison: RuleComparison) -> list[str]:
    name, rule, risk, excess_risk = comparison
    knots = rule.knots() if isinstance(rule, ThresholdRule) and name != "raw" else ()
    thresholds = ", ".join(f"{knot:.4g}" for knot in knots)
    is_moderate = excess_risk < _SCIENTIFIC_NOTATION_THRESHOLD
    percentage = f"{excess_risk:,.2%}" if is_moderate else f"{100 * excess_risk:.3g}%"
    return [name, thresholds, f"{risk:#.6g}", percentage]


def _format_cell(cell: TableCell) -> str:
    value = "NA" if math.isnan(cell.value) else f"{cell.value:#.5g}"
    return value + ("*" if cell.differs else " ")


def _plot_rules(
    figure: "Figure",
    title: str,
    rules: Mapping[str, RowRule],
    spacing: float,
    sides: int,
    se: float,
) -> None:
    from priorfit.plots.minimax import risk_curves, rule_curves

    rule_axes, risk_axes = figure.subplots(1, 2)
    extent = _RULE_PLOT_SPACINGS * spacing
    rule_curves(rules, (-1 if sides == 1 else -extent, extent + 1), se=se, ax=rule_axes)
    risk_curves(
        rules, (0, _RISK_PLOT_SPACINGS * spacing + 1), se=se, ax=risk_axes
    ).legend().remove()
    figure.suptitle(title)
