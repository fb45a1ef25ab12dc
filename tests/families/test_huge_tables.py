"""Frequency tables of a billion counts, whose fits need nearly full floating-point precision."""

import numpy as np
import pytest

import priorfit as pf

# The simulated frequencies of the counts 0, 1, 2, ...
GAMMA_FREQUENCIES = """
    249982825 250007852 187491739 124992918 78126270 46882799 27353934 15626788 8791042
    4883067 2686372 1464084 794131 427785 228918 121406 65468 34579 18100 9372 4956 2643
    1443 731 378 189 93 59 28 8 12 7 1 2 0 0 1
"""
NEARLY_EXPONENTIAL_FREQUENCIES = """
    524854322 243350060 117956248 57736749 28405078 14004070 6917206 3422709 1693054 837418
    415623 205552 101741 50774 24944 12446 5991 3004 1528 733 390 199 88 36 21 6 4 1 4 1
"""


@pytest.mark.parametrize("family", ["npmle", "hellinger", "kolmogorov"])
@pytest.mark.parametrize(
    "table", [GAMMA_FREQUENCIES, NEARLY_EXPONENTIAL_FREQUENCIES], ids=["gamma", "exponential"]
)
def test_fit_converges_on_billion_counts(family, table):
    frequencies = np.array(table.split(), dtype=float)
    counts = np.arange(len(frequencies))
    fit = pf.fit(pf.Poisson(counts, weights=frequencies), family)
    assert fit.converged
    assert fit.prior.mean() == pytest.approx(np.average(counts, weights=frequencies), rel=1e-4)
