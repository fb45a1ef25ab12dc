"""The likelihood of one observation, and that of a cell as a function of its linear predictor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Binomial, Data
from priorfit.data.columns import reject_rows, validate_counts
from priorfit.models.units.tree import Gaussians, divide_sums
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK, Link
from priorfit.numerics.statistics import compute_hermite_rule
from priorfit.posteriors.conjugate import CLOSED_FORMS
from priorfit.posteriors.integration.likelihood_profiles import build_count_profile, build_profile
from priorfit.priors.base import Seed
from priorfit.priors.components import Betas
from priorfit.validation import validate_float_array

#: The link function of each likelihood.
LINKS = {"normal": IDENTITY_LINK, "binomial": LOGIT_LINK, "poisson": LOG_LINK, "gamma": LOG_LINK}

# A linear predictor is clipped to these magnitudes, so that its mean and variance are not 0.
_MAX_LOGIT, _MAX_LOG = 30.0, 200.0
# With more degrees of freedom than this in every cell, Student's t is replaced by the normal.
_MAX_STUDENT_DF = 300.0
# The Poisson and the gamma likelihood are negative binomial ones with these variance inflations.
_POISSON_INFLATION, _GAMMA_INFLATION = 1 + 1e-9, 1e7
# A count within this relative distance of an integer differs from it by rounding error.
_INTEGER_TOLERANCE = 1e-10
# Newton steps to the mode of a cell's posterior, and their maximum length on the link scale.
_MAX_MODE_STEPS, _MAX_STEP_LENGTH = 50, 1.5
# The search for the mode ends at steps of this many posterior standard deviations.
_MODE_TOLERANCE = 0.05
# Quadrature nodes for the moments of a cell's posterior, which is log-concave.
_NODE_COUNT = 11
# A site has at least this fraction of the likelihood's curvature at the posterior mode.
_MIN_SITE_FRACTION = 0.1
# Below this product of curvature and cavity variance, the moments' difference is rounding error.
_MIN_RELATIVE_CURVATURE = 1e-6
# A posterior variance is at least this fraction of that of the Laplace approximation.
_MIN_VARIANCE_RATIO = 0.01


def compute_means(link: Link, predictors: Floats) -> Floats:
    """Apply the inverse of `link`, with a result in the interior of its range."""
    if link is IDENTITY_LINK:
        return predictors
    limit = _MAX_LOGIT if link is LOGIT_LINK else _MAX_LOG
    return link.inverse(np.clip(predictors, -limit, limit))


def compute_predictors(link: Link, means: Floats) -> Floats:
    """Apply `link`, with a finite result."""
    if link is IDENTITY_LINK:
        return means
    limit = _MAX_LOGIT if link is LOGIT_LINK else _MAX_LOG
    return np.clip(link.forward(means), -limit, limit)


def compute_slopes(link: Link, means: Floats) -> Floats:
    """Return the derivative of the mean with respect to the linear predictor."""
    if link is IDENTITY_LINK:
        return np.ones(())
    return means * (1 - means) if link is LOGIT_LINK else means


def compute_tilts(link: Link, means: Floats) -> Floats | float:
    """Return the change in link(mean) for each unit of variance added to the linear predictor."""
    if link is IDENTITY_LINK:
        return 0.0
    return 0.5 - means if link is LOGIT_LINK else 0.5


def validate_values(likelihood: str, name: str, values: Floats, weights: Floats) -> None:
    """Raise `RowError` for the first of `values` that is impossible under `likelihood`."""
    if likelihood == "poisson":
        requirement = (
            "must be a whole number under the poisson likelihood (for amounts, fit their ratio "
            "to the size of the row, and pass that size as weights)"
        )
        reject_rows(name, requirement, lambda y: np.floor(y) < y, values)
        validate_counts(name, values)
        requirement = "must be 0 where the exposure is 0"
        reject_rows(name, requirement, lambda y, e: (y > 0) & (e == 0), values, weights)
    elif likelihood == "binomial":
        requirement = "must be from 0 to 1 under the binomial likelihood"
        reject_rows(name, requirement, lambda y: (y < 0) | (y > 1), values)
    elif likelihood == "gamma":
        reject_rows(
            name, "must not be negative under the gamma likelihood", lambda y: y < 0, values
        )


def compute_working_values(
    likelihood: str, values: Floats, weights: Floats, predictors: Floats, overdispersion: float
) -> tuple[Floats, Floats, Floats | None]:
    """Return the working weights and residuals of a scoring step at `predictors`.

    For counts, whose variance is m + `overdispersion` * m**2, the third result is m divided by
    the variance inflation. With a positive `overdispersion`, the variance of amounts is
    proportional to that of counts instead of to m**2.
    """
    means = compute_means(LINKS[likelihood], predictors)
    if likelihood == "normal":
        return weights, values - means, None
    if likelihood == "gamma":
        if not overdispersion:
            return weights, values / means - 1, None
        count_weights = means / (1 + overdispersion * means)
        return weights * overdispersion * count_weights, values / means - 1, count_weights
    if likelihood == "binomial":
        variances = means * (1 - means)
        return weights * variances, (values - means) / variances, None
    means *= weights
    working_weights = means / (1 + overdispersion * means)
    return working_weights, values / means - 1, working_weights


class EffectiveBinomial(Binomial):
    """Rows with fractional counts. New and simulated rows have a whole number of trials."""

    def __init__(
        self, successes: ArrayLike, trials: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        trials = validate_float_array("trials", trials)
        super().__init__(successes, np.maximum(np.round(trials), np.sign(trials)), weights)

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        rows = type(self)(np.zeros(len(self)), self.trials, self.columns.get("weights"))
        return Binomial.simulate(rows, theta, rng)

    def possible_rows(self) -> None:
        # A table of the possible rows would truncate the counts.
        return None


# These fast paths are selected by a row's exact type.
CLOSED_FORMS[EffectiveBinomial, Betas] = CLOSED_FORMS[Binomial, Betas]
build_profile.register(EffectiveBinomial, build_count_profile)


@dataclass(frozen=True, eq=False)
class CellLikelihoods:
    """Each cell's likelihood, given by its score and Fisher information at one linear predictor.

    These determine one binomial or Poisson row with the same score and information. It is exact
    for identically distributed binary values and for Poisson counts, and a quasi-likelihood for
    amounts and overdispersed counts. For normal values, `points` are the cells' means and the
    scores are 0.
    """

    likelihood: str
    points: Floats
    scores: Floats
    information: Floats
    #: The variance of an overdispersed count divided by its mean.
    inflations: Floats | None = None
    #: The degrees of freedom of a normal mean's standard error.
    dfs: Floats | None = None

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.likelihood]

    def shift_points(self, offsets: Floats | float) -> "CellLikelihoods":
        """Return the likelihood of the linear predictor plus `offsets`."""
        return replace(self, points=self.points + offsets)

    def add_variance(self, variances: Floats) -> "CellLikelihoods":
        """Approximate the likelihood after independent errors are added to the predictors."""
        ratios = 1 + variances * self.information
        return replace(
            self,
            scores=self.scores / ratios,
            information=self.information / ratios,
            inflations=None,
            # Satterthwaite's approximation.
            dfs=None if self.dfs is None else self.dfs * ratios**2,
        )

    def build_rows(self) -> Data:
        """Return the cells as rows whose theta is the inverse link of the linear predictor."""
        means, information = compute_means(self.link, self.points), self.information
        columns: dict[str, Any]
        with np.errstate(divide="ignore"):
            if self.likelihood == "normal":
                name, columns = "normal", {"x": means, "se": information**-0.5}
                if self.dfs is not None and self.dfs.min() < _MAX_STUDENT_DF:
                    name, columns["df"] = "student_t", self.dfs
            elif self.likelihood == "binomial":
                successes, trials = self._compute_trials(means)
                name, columns = "binomial", {"successes": successes, "trials": trials}
            else:
                counts, expected = self._compute_counts(np.ones(()))
                name, columns = "poisson", {"counts": counts, "exposure": expected / means}
        is_fractional = name == "binomial" and any((c % 1).any() for c in columns.values())
        row_type = EffectiveBinomial if is_fractional else Data.registry[name]
        rows = row_type.from_validated_columns(None, **columns)
        rows.is_all_informative = bool(information.all())
        return rows

    def match_moments(self, cavities: Gaussians) -> tuple[Floats, Floats]:
        """Return the precisions and means of the normal sites of expectation propagation.

        A site times the cell's cavity has the mean and variance of the cell's posterior.
        """
        means = compute_means(self.link, self.points)
        if self.likelihood == "binomial":
            successes, trials = self._compute_trials(means)
            failures, offsets = trials - successes, np.zeros(len(means))
        else:
            # A negative binomial likelihood is a logistic one with an offset.
            default = _GAMMA_INFLATION if self.likelihood == "gamma" else _POISSON_INFLATION
            inflations = np.maximum(
                default if self.inflations is None else self.inflations, _POISSON_INFLATION
            )
            successes, expected = self._compute_counts(inflations)
            failures, offsets = expected / (inflations - 1), np.log((inflations - 1) / means)
        precisions, site_means = np.empty((2, len(means)))
        for rows in iterate_blocks(len(means)):
            precisions[rows], site_means[rows] = _match_logistic_moments(
                successes[rows],
                failures[rows],
                Gaussians(cavities.means[rows] + offsets[rows], cavities.variances[rows]),
                self.points[rows] + offsets[rows],
            )
        return precisions, site_means - offsets

    def _compute_trials(self, means: Floats) -> tuple[Floats, Floats]:
        # Where the successes would be out of range, more trials preserve the score.
        trials = np.maximum(self.information / (means * (1 - means)), -self.scores / means)
        trials = _round_counts(np.maximum(trials, self.scores / (1 - means)), trials)
        return np.clip(_round_counts(trials * means + self.scores, trials), 0, trials), trials

    def _compute_counts(self, inflations: Floats) -> tuple[Floats, Floats]:
        expected = np.maximum(self.information, -self.scores) * inflations
        return np.maximum(_round_counts(expected + self.scores * inflations, expected), 0), expected


def _round_counts(counts: Floats, scales: Floats) -> Floats:
    integers = np.round(counts)
    return np.where(np.abs(counts - integers) < _INTEGER_TOLERANCE * scales, integers, counts)


def _match_logistic_moments(
    successes: Floats, failures: Floats, cavities: Gaussians, start: Floats
) -> tuple[Floats, Floats]:
    """Return the sites of binomial likelihoods for a logit, by adaptive quadrature."""
    centres, variances = cavities
    modes, max_steps = start, np.full(len(start), _MAX_STEP_LENGTH)
    steps = np.zeros(len(start))
    for _ in range(_MAX_MODE_STEPS):
        p, q = special.expit(modes), special.expit(-modes)
        scores, curvatures = successes * q - failures * p, (successes + failures) * p * q
        ratios = 1 + variances * curvatures
        newton_steps = (variances * scores + centres - modes) / ratios
        # Halving the limit after each reversal prevents a cycle.
        max_steps[newton_steps * steps < 0] /= 2
        steps = np.clip(newton_steps, -max_steps, max_steps)
        if (newton_steps**2 * ratios <= _MODE_TOLERANCE**2 * variances).all():
            break
        modes = modes + steps
    has_gain = variances * curvatures > _MIN_RELATIVE_CURVATURE
    # The other cells keep the site of the Laplace approximation.
    variances = np.where(has_gain, variances, 1)
    sds = np.sqrt(variances / ratios)
    nodes, node_weights = compute_hermite_rule(_NODE_COUNT)
    logits = modes + np.outer(nodes, sds)
    shared = np.log1p(np.exp(-np.abs(logits)))
    logs = successes * np.minimum(logits, 0) - failures * np.maximum(logits, 0)
    logs -= (successes + failures) * shared + (logits - centres) ** 2 / (2 * variances)
    weights = np.exp(logs - logs.max(axis=0)) * (node_weights * np.exp(nodes**2 / 2))[:, None]
    total, first, second = nodes ** np.arange(3)[:, None] @ weights
    posterior_means = modes + sds * first / total
    posterior_variances = sds**2 * np.maximum(
        second / total - (first / total) ** 2, _MIN_VARIANCE_RATIO
    )
    precisions = np.maximum(
        1 / posterior_variances - 1 / variances, _MIN_SITE_FRACTION * curvatures
    )
    site_means = posterior_means + divide_sums(posterior_means - centres, variances * precisions)
    return (
        np.where(has_gain, precisions, curvatures),
        np.where(has_gain, site_means, modes + divide_sums(scores, curvatures)),
    )
