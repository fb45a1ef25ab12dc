"""`priorfit minimax`: its options and help. `run.py` runs it."""

from typing import Annotated, Literal

from priorfit.cli.messages import UsageError
from priorfit.cli.options import FLAG, NUMBER, PATH, declare_number

USAGE = "priorfit minimax --eps P [--sides 2] | --paper"

# The proportion of non-zero values in Figure 1 of Johnstone's paper.
_FIGURE_EPS = 1e-4


def minimax(
    *,
    eps: Annotated[float | None, declare_number("P")] = None,
    sides: Literal[1, 2] = 1,
    sigma: Annotated[float, NUMBER] = 1.0,
    paper: Annotated[bool, FLAG] = False,
    plot: Annotated[str | None, PATH] = None,
) -> None:
    """Compute the minimax risk for a sparse signal in normal noise.

    Prints bounds on the minimax risk, the least favourable prior, and the excess
    risk of each simple rule.

    Parameters
    ----------
    eps
        The proportion of non-zero true values, such as 0.01.
    sides
        1 if the true values are never negative, 2 if they have either sign.
    sigma
        The standard deviation of the noise.
    paper
        Compute Tables 1 to 3 of Johnstone's paper instead. --plot then draws its Figure 1.
    plot
        Draw the rules and their risks in this PNG, SVG or PDF file.
    """
    if paper and (sides, sigma) != (1, 1):
        raise UsageError("--paper is for one side and sigma 1: omit --sides and --sigma")
    if eps is None and not paper:
        raise UsageError("give --eps, the proportion of non-zero true values, or --paper")

    from priorfit.cli.minimax.run import run_minimax, run_paper

    if eps is None or paper:
        run_paper(_FIGURE_EPS if eps is None else eps, plot)
    else:
        run_minimax(eps, sides, sigma, plot)
