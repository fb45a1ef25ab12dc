"""The regret rates for counts, and their plot."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import priorfit as pf
from priorfit import regret


@pytest.mark.parametrize(("name", "scale"), [("compact", 2.0), ("subexponential", 1.0)])
def test_simulated_regret_is_between_lower_bound_and_robbins(name, scale):
    table = regret.theorem(name, scale, n=[1e4, 1e9], rules=["robbins_monotone"], rng=0, workers=1)
    simulated_regret = table.regrets["robbins_monotone"].value
    assert np.all((table.lower_bound > 0) & (table.lower_bound < simulated_regret))
    assert np.all(simulated_regret < table.robbins)
    assert table.robbins[0] / table.rate[0] == pytest.approx(table.robbins[1] / table.rate[1], 0.1)
    lines = pf.plots.theorem_curves(table, ax=Figure().add_subplot()).lines
    assert [line.get_ydata()[-1] for line in lines] == pytest.approx(
        [simulated_regret[-1], table.robbins[-1], table.robbins[-1]]
    )
