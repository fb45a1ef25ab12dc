"""The posterior under a quasi-likelihood, whose effective counts are not shown to users."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data import Data, Poisson
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior
from priorfit.posteriors.decisions.predictive import Predictive


class UnitMeans(Poisson):
    """The raw estimates of units, with their numbers of rows `n` as the precision column."""

    has_effective_counts = True

    @classmethod
    def from_effective_rows(cls, rows: Data, row_counts: Floats) -> Self:
        """Return the estimates of `rows`, each of which summarises `row_counts` observations."""
        with np.errstate(divide="ignore", invalid="ignore"):
            totals = np.where(row_counts > 0, rows.estimate() * row_counts, 0)
        means = cls.from_validated_columns(None, totals=totals, n=row_counts)
        means.index, means.is_all_informative = rows.index, bool(row_counts.all())
        return means

    @property
    def counts(self) -> Floats:
        """Each estimate times its number of rows."""
        return self.get_observations()

    @property
    def _exposure_column(self) -> Floats:
        return np.asarray(self.columns["n"], dtype=float)


# A name in the class body would register the class as a likelihood that can be fitted.
UnitMeans.name = "unit mean"


class QuasiPosterior(Posterior):
    """The posterior of amounts, or of overdispersed counts or proportions."""

    @classmethod
    def from_posterior(cls, posterior: Posterior, input_data: Data) -> Self:
        """Return `posterior` with `input_data` as its raw estimates."""
        result = cls.__new__(cls)
        result._set_source(posterior.source, input_data, posterior._origin)
        return result

    def __repr__(self) -> str:
        return f"<Posterior of {len(self):,} {self.input_data.name} rows; prior: {self.prior}>"

    def take(self, rows: ArrayLike | slice) -> Self:
        subset = super().take(rows)
        return self.from_posterior(subset, subset.input_data)

    def predictive(self, **precision: ArrayLike) -> Predictive:
        """Raise `InputError`: a quasi-likelihood defines no distribution of a new observation."""
        raise InputError(
            "amounts, and overdispersed counts or proportions, have no predictive distribution, "
            "because the fit models only their mean and variance: use the prediction of a new "
            "row, or the interval of the unit's expected value"
        )
