"""A user-defined likelihood needs only a subclass of `Data`."""

import numpy as np
import pytest
from scipy import special

import priorfit as pf
from priorfit.data import Data
from priorfit.priors.components import Gammas


class WaitingTimes(Data):
    """The waiting time for `count` events of a Poisson process with rate theta."""

    support = (0.0, np.inf)
    kernel = Gammas

    def __init__(self, time, count, weights=None):
        super().__init__(weights, time=time, count=count)

    def validate(self):
        return True

    def special_rows(self):
        return {}

    def estimate(self):
        return self.columns["count"] / self.columns["time"]

    def width(self):
        return np.asarray(self.columns["count"] ** -0.5)

    def from_estimates(self, estimate, width, weights=None):
        return self.from_validated_columns(
            weights, time=width**-2 / estimate, count=np.asarray(width**-2)
        )

    stabilise, unstabilise = staticmethod(np.log), staticmethod(np.exp)

    def log_ratio(self, theta):
        ratio = theta / self.estimate()
        return special.xlogy(self.columns["count"], ratio) - self.columns["count"] * (ratio - 1)

    def log_peak(self):
        count = self.columns["count"]
        return count * np.log(count) - count - special.gammaln(count) - np.log(self.columns["time"])

    def reach(self, drop):
        drop_per_event = drop / self.columns["count"]
        radius = np.sqrt(2 * drop_per_event)
        return self.estimate() * np.exp(-radius - drop_per_event), self.estimate() * (
            1 + radius + drop_per_event
        )

    def simulate(self, theta, rng=None):
        count = self.columns["count"]
        return WaitingTimes(np.random.default_rng(rng).gamma(count, 1 / theta), count)


WaitingTimes.name = "events"
PRIOR = pf.priors.Gamma(4, 2)
DATA = WaitingTimes(np.ones(3000), np.repeat([2.0, 5.0], 1500)).simulate(PRIOR.sample(3000, 0), 1)
ORACLE_MEANS = (4 + DATA.columns["count"]) / (2 + DATA.columns["time"])


def test_posterior_means_match_conjugate_formula():
    np.testing.assert_allclose(pf.posterior(DATA, PRIOR).mean(), ORACLE_MEANS, rtol=1e-5)


@pytest.mark.parametrize("family", ["auto", "npmle", "log_spline"])
def test_fitted_posterior_means_approximate_oracle(family):
    assert np.median(np.abs(pf.fit(DATA, family).posterior().mean() - ORACLE_MEANS)) < 0.05


def test_npmle_optimality_gap_is_small():
    assert pf.fit(DATA, "npmle").certify() <= 0.05
