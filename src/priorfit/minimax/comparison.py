"""The worst-case risk of simple rules, relative to the minimax risk."""

from typing import NamedTuple

from priorfit.markup import add_summary_display
from priorfit.minimax.exact import MAX_LATTICE_EPS, compute_unshrunk_risk, geometric, sparse
from priorfit.minimax.tuning import tune
from priorfit.rules import RowRule, soft


@add_summary_display
class RuleComparison(NamedTuple):
    """One entry in the result of `compare`.

    Attributes
    ----------
    name : str
        The kind of rule.
    rule : RowRule
        The optimal rule of that kind.
    risk : float
        Its worst-case risk.
    excess : float
        The ratio of `risk` to the minimax risk, minus 1.
    """

    name: str
    rule: RowRule
    risk: float
    excess: float

    def __str__(self) -> str:
        return f"{self.name}: worst-case risk {self.risk:.6g} ({1 + self.excess:.4g} x minimax)"


def compare(eps: float, sides: int = 1, *, sigma: float = 1.0) -> list[RuleComparison]:
    """Compare the optimal rule of each simple kind with the minimax rule.

    "geometric" is the Bayes rule of the paper's prior. "raw" is x, or max(x, 0) if `sides` is 1.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.
    sides : {1, 2}, default 1
        1 for theta >= 0, and 2 for either sign.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    list of named tuple
        The `name`, `rule`, worst-case `risk` and relative `excess` of the minimax rule, and then
        of the other rules in order of increasing risk.

    Examples
    --------
    >>> {entry.name: round(100 * entry.excess) for entry in compare(0.01)}
    {'minimax': 0, 'garrote': 3, 'geometric': 4, 'firm': 4, 'soft': 13, 'hard': 40, 'raw': 995}
    """
    minimax = sparse(eps, sides, sigma=sigma)
    entries: list[tuple[str, RowRule, float]] = [
        ("raw", soft(0, sides=sides), compute_unshrunk_risk(eps, sides) * sigma**2)
    ]
    for kind in ("soft", "firm", "garrote", "hard"):
        tuned = tune(kind, eps, sides, sigma=sigma)
        entries.append((kind, tuned.rule, tuned.risk))
    if eps <= MAX_LATTICE_EPS:
        geometric_result = geometric(eps, sides, sigma=sigma)
        entries.append(("geometric", geometric_result.rule, geometric_result.upper))
    entries.sort(key=lambda entry: entry[2])
    return [
        RuleComparison(name, rule, risk, max(risk / minimax.upper - 1, 0))
        for name, rule, risk in [("minimax", minimax.rule, minimax.upper), *entries]
    ]
