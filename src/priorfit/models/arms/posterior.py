"""The joint posterior of the lifts of arms."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data.base import Kind
from priorfit.errors import InputError
from priorfit.models.arms.dependence import LiftMoments, refine_lifts
from priorfit.models.arms.lifts import Lifts, sum_by_test
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks
from priorfit.posteriors.arguments import validate_indices, validate_row_selection
from priorfit.posteriors.decisions.best_variant import (
    BestVariants,
    Groups,
    build_best_variants,
    encode_groups,
)
from priorfit.posteriors.decisions.group_maxima import (
    NO_GROUP,
    Competitors,
    compute_group_maxima,
    find_group_leaders,
)
from priorfit.posteriors.decisions.prior_perturbation import KernelGrid
from priorfit.posteriors.decisions.totals import (
    PriorOrigin,
    Selection,
    TotalSums,
    compute_total_sums,
    compute_total_terms,
    validate_multipliers,
)
from priorfit.posteriors.display import format_posterior_summary
from priorfit.posteriors.sources import PosteriorSource
from priorfit.posteriors.summaries import Posterior
from priorfit.priors.base import Seed
from priorfit.validation import validate_sample_size

# `beats` integrates over the rival's quantiles at these probabilities. The error is at most half of
# their spacing, and far less without point masses.
_RIVAL_PROBABILITIES = (np.arange(128) + 0.5) / 128
# The two arms of a test without a control have the correlation -1, which is degenerate.
_MIN_CORRELATION = -0.9995


def describe_lifts(baseline: str, is_log_ratio: bool) -> str:
    """Return the definition of theta for a summary."""
    reference = "the test's average arm" if baseline == "average" else "the test's control"
    return (
        f"log of the rate ratio to {reference}" if is_log_ratio else f"difference from {reference}"
    )


class ArmsPosterior(Posterior):
    """The posterior of each arm's lift, given all arms of its test. `ArmsFit.posterior` returns it.

    It has every method of `Posterior`. `estimate_total`, `select_best`, `beats` and `sample` allow
    for the dependence within a test. Ranks and s-values use each arm's marginal distribution. A
    control has the lift 0, with no uncertainty.

    Without a control the true lifts of a test sum to 0, and totals impose that on the means too.
    For counts, ``estimate_total(compound=True)`` is the product of the rate ratios, each raised to
    its multiplier, minus 1.

    Attributes
    ----------
    input_data : Normal
        Each arm's estimated lift and its standard error.
    tests : Groups
        The tests' `labels`, and in `codes` each row's index into them.

    Examples
    --------
    >>> import priorfit as pf
    >>> arms = pf.Binomial([50, 52, 90, 60, 31, 33], trials=1000)
    >>> post = pf.fit_arms(arms, ["a", "a", "a", "b", "b", "b"], control="first").posterior()
    >>> total = post.estimate_total(post.select_best().is_chosen)
    >>> total.mean < total.naive
    True
    """

    _origin: PriorOrigin

    def __init__(
        self,
        lifts: Lifts,
        marginal_source: PosteriorSource,
        moments: LiftMoments,
        origin: PriorOrigin,
        is_log_ratio: bool,
    ) -> None:
        source, self._loadings, self._sensitivities = marginal_source, np.zeros(0), np.zeros(0)
        if lifts.baseline != "average":
            posterior_moments, is_used = source.compute_moments(), lifts.is_informative
            data_weights = (posterior_moments[1, is_used] / source.data.take(is_used).width()) ** 2
            #: The derivative of the sum of the plain lifts' posterior means by the prior's mean.
            self._prior_weight_sum = float(np.sum(1 - data_weights))
            data, self._loadings, self._sensitivities = refine_lifts(
                lifts, source.data, posterior_moments, moments
            )
            source = source.replace_data(data)
        # The prior was fitted to the plain lifts, so they determine its error.
        origin = origin._replace(get_fitted_source=partial(getattr, self, "_marginal_source"))
        self._set_source(source, lifts.data, origin)
        self.tests, self._is_log_ratio = lifts.tests, is_log_ratio
        # These describe all arms. `take` changes only which of them this posterior's rows are.
        self._lifts, self._marginal_source, self._joint_source = lifts, marginal_source, source
        self._arm_indices = np.arange(len(source))

    def __repr__(self) -> str:
        return f"<ArmsPosterior of {len(self):,} arms; prior: {self.prior}>"

    def __str__(self) -> str:
        test_count = np.count_nonzero(np.bincount(self.tests.codes + 1)[1:])
        return format_posterior_summary(
            f"Posterior of {len(self):,} arms in {test_count:,} tests",
            {"lifts": describe_lifts(self._lifts.baseline, self._is_log_ratio)},
            self.input_data,
            lambda row_count: self.take(slice(row_count)),
        )

    def take(self, rows: ArrayLike | slice) -> "ArmsPosterior":
        indices = validate_row_selection(rows, self.data)
        subset, posterior = super().take(indices), copy.copy(self)
        posterior._set_source(subset.source, subset.input_data, self._origin)
        posterior.tests = Groups(self.tests.labels, self.tests.codes[indices])
        posterior._arm_indices = self._arm_indices[indices]
        return posterior

    def compute_total_sums(
        self,
        is_selected: ArrayLike | slice | None = None,
        *,
        multipliers: ArrayLike | None = None,
        compound: bool = False,
    ) -> TotalSums:
        selection = validate_multipliers(is_selected, multipliers, self.data)
        indices, lifts = selection.indices, self._lifts
        sums, selected_derivatives, _ = compute_total_terms(
            self.source.select_rows(indices),
            self.input_data.take(indices),
            selection,
            compound and not self._is_log_ratio,
        )
        codes, is_used = lifts.tests.codes, lifts.is_informative
        derivatives = np.zeros(len(codes))
        np.add.at(derivatives, self._arm_indices[indices], selected_derivatives)
        means, sds = np.nan_to_num(self._joint_source.compute_moments(), posinf=np.inf)
        if lifts.baseline == "average":
            sizes = np.maximum(lifts.sizes, 2)
            centres = np.where(is_used, sum_by_test(derivatives, codes, is_used) / sizes, 0)
            derivatives = derivatives - centres
            sums = replace(sums, mean=sums.mean - float(centres @ means))
        spreads = derivatives * np.where(is_used & (derivatives != 0), sds, 0)
        if lifts.baseline == "average":
            covariance = spreads**2 @ (1 / (sizes - 1))
        else:
            shared = spreads * self._loadings
            covariance = np.sum(np.bincount(codes + 1, shared) ** 2) - shared @ shared

        rows = np.flatnonzero(derivatives)
        selected = Selection(rows, derivatives[rows])
        independent = compute_total_sums(
            self._joint_source, lifts.data, self._origin, selected, False
        )
        variance = max(independent.rows.variance + float(covariance), 0)
        sums = replace(sums, variance=variance, third_cumulant=independent.rows.third_cumulant)
        if compound and self._is_log_ratio:
            sums = replace(sums, mean=sums.mean + variance / 2, offset=-variance / 2)
        prior_sums = independent.prior
        assert prior_sums is not None
        if lifts.baseline != "average":
            # The prior's mean also moves each posterior mean through its refined estimate.
            data_weights = (sds[is_used] / self._joint_source.data.take(is_used).width()) ** 2
            shift = (derivatives * self._sensitivities)[is_used] @ data_weights
            gradient = prior_sums.gradient + shift * self._compute_location_gradient(
                prior_sums.grid
            )
            prior_sums = replace(prior_sums, gradient=gradient)
        return TotalSums(sums, prior_sums, bool(compound))

    def select_best(self, group_index: Any = None, *, ascending: bool = False) -> BestVariants:
        """Compare the arms of each test, and choose the best.

        The control competes too. If it has no row (``control_se=``), the arms' probabilities sum to
        less than 1, and no row is chosen where the control is the best choice.

        Parameters
        ----------
        group_index : array_like of shape (row_count,), optional
            Labels that divide the tests further. The default is the tests.
        ascending : bool, default False
            Whether the smallest lift is best.

        Returns
        -------
        BestVariants

        Examples
        --------
        >>> import priorfit as pf
        >>> arms = pf.Binomial([50, 52, 90, 60, 31, 33], trials=1000)
        >>> post = pf.fit_arms(arms, ["a", "a", "a", "b", "b", "b"]).posterior()
        >>> post.select_best(ascending=True).is_chosen
        array([ True, False, False, False,  True, False])
        """
        groups, sign = self._validate_groups(group_index), -1 if ascending else 1
        group_count, kinds, baseline = (
            len(groups.labels),
            self.data.row_kinds(),
            self._lifts.baseline,
        )
        codes = np.where(kinds == Kind.INFORMATIVE, groups.codes, NO_GROUP)
        controls = np.flatnonzero((kinds == Kind.EXACT) & (groups.codes != NO_GROUP))
        has_control = np.full(group_count, baseline == "implicit_control")
        has_control[groups.codes[controls]] = True
        source, scales, loadings = self.source, np.ones(len(self)), None
        if baseline == "average":
            # Deviations from an average of k arms have the ranks of k independent variables whose
            # variance is greater by k / (k - 1).
            scales = np.sqrt(self._lifts.compute_design_effects(scales[:1]))[self._arm_indices]
            source = source.replace_data(self.data.take(slice(None)))
            source.data.columns["x"] = self.data.estimate() / scales
        else:
            loadings = self._loadings[self._arm_indices]
        competitors = Competitors([source], [np.arange(len(self))], len(self))
        scores = sign * (competitors.means if source is self.source else self.mean())
        probabilities, maxima = np.full(len(self), np.nan), np.where(has_control, 0, np.nan)
        for value in np.unique(has_control).tolist():
            subset = np.where(np.append(has_control, False)[codes] == value, codes, NO_GROUP)
            result = compute_group_maxima(
                competitors, subset, group_count, sign, has_control=value, loadings=loadings
            )
            probabilities = np.fmax(probabilities, result.probabilities)
            maxima = np.fmax(maxima, result.expected_maxima)
        if baseline == "average":
            leaders = find_group_leaders(scores, codes, group_count)
            rows = leaders[leaders >= 0]
            losses = scales[rows] * (maxima[leaders >= 0] - sign * competitors.means[rows])
            maxima[leaders >= 0] = scores[rows] + losses
        totals = np.bincount(groups.codes + 1, np.nan_to_num(probabilities), group_count + 1)[1:]
        probabilities[controls] = 1 - totals[groups.codes[controls]]
        if baseline == "control":
            # A control does not win by default if the data say nothing about any of its rivals.
            is_undecided = np.isin(
                groups.codes[controls], groups.codes[kinds == Kind.UNINFORMATIVE]
            )
            is_undecided &= ~np.isin(groups.codes[controls], codes)
            probabilities[controls[is_undecided]] = np.nan
        min_score = 0 if baseline == "implicit_control" else -np.inf
        return build_best_variants(self.data, groups, scores, probabilities, maxima, min_score)

    def beats(self, rival: ArrayLike, *, margin: float = 0.0) -> Floats:
        probabilities = super().beats(rival, margin=margin)
        rivals = np.broadcast_to(validate_indices("rival", rival, len(self)), len(self))
        arms, codes = self._arm_indices, self.tests.codes
        is_used = self._lifts.is_informative[arms]
        is_pair = is_used & is_used[rivals] & (codes == codes[rivals]) & (arms != arms[rivals])
        for block in iterate_blocks(
            int(is_pair.sum()), BLOCK_ENTRY_COUNT // len(_RIVAL_PROBABILITIES)
        ):
            rows = np.flatnonzero(is_pair)[block]
            probabilities[rows] = self._compare_pairs(rows, rivals[rows], margin)
        return probabilities

    def sample(self, k: int, rng: Seed = None) -> Floats:
        """Draw lifts from the joint posterior, in which a Gaussian copula links each test's arms.

        Parameters
        ----------
        k : int
            The number of draws for each row.
        rng : int or numpy.random.Generator, optional
            A seed or a generator.

        Returns
        -------
        ndarray of shape (k, row_count)

        Examples
        --------
        >>> import priorfit as pf
        >>> arms = pf.Binomial([50, 52, 90, 60, 31, 33], trials=1000)
        >>> pf.fit_arms(arms, ["a", "a", "a", "b", "b", "b"]).posterior().sample(5, rng=0).shape
        (5, 6)
        """
        draws, rng = np.empty((validate_sample_size(k), len(self))), np.random.default_rng(rng)
        for block in iterate_blocks(
            len(draws), BLOCK_ENTRY_COUNT // max(len(self._joint_source), 1)
        ):
            scores = self._draw_normal_scores(block.stop - block.start, rng)
            repeated = self.source.select_rows(np.tile(np.arange(len(self)), len(scores)))
            quantiles = repeated.compute_quantile(special.ndtr(scores.ravel()))
            draws[block] = quantiles.reshape(scores.shape)
        return draws

    def _compute_location_gradient(self, grid: KernelGrid) -> Floats:
        """Return the gradient of the prior's mean, in the directions that the lifts determine."""
        rows = self._marginal_source.data.take_informative(self._lifts.is_informative)
        gradient = grid.compute_response(rows, *np.ones((2, len(rows)))).gradient
        return gradient / max(self._prior_weight_sum, 1)

    def _draw_normal_scores(self, draw_count: int, rng: np.random.Generator) -> Floats:
        lifts = self._lifts
        scores = rng.standard_normal((draw_count, len(lifts.data)))
        if lifts.baseline == "average":
            # Each draw has its own copy of the tests.
            codes = (
                lifts.tests.codes + (len(lifts.tests.labels) + 1) * np.arange(draw_count)[:, None]
            )
            sums = sum_by_test(
                scores.ravel(), codes.ravel(), np.tile(lifts.is_informative, draw_count)
            )
            centred = scores - sums.reshape(scores.shape) / np.maximum(lifts.sizes, 1)
            scales = np.sqrt(lifts.compute_design_effects(np.zeros(1)))
            scores = np.where(lifts.is_informative, centred * scales, scores)
        else:
            factors = rng.standard_normal((draw_count, len(lifts.tests.labels) + 1))
            scores *= np.sqrt(1 - self._loadings**2)
            scores += self._loadings * factors[:, lifts.tests.codes]
        return scores[:, self._arm_indices]

    def _compare_pairs(self, rows: Indices, rivals: Indices, margin: float) -> Floats:
        """Return P(theta > the rival's theta + `margin`) for distinct arms of the same test."""
        arms, node_count = self._arm_indices, len(_RIVAL_PROBABILITIES)
        if self._lifts.baseline == "average":
            correlations = np.maximum(-1 / (self._lifts.sizes[arms[rows]] - 1), _MIN_CORRELATION)
        else:
            correlations = self._loadings[arms[rows]] * self._loadings[arms[rivals]]
        distinct_rivals, positions = np.unique(rivals, return_inverse=True)
        quantiles = self.source.select_rows(distinct_rivals).compute_quantiles(
            *_RIVAL_PROBABILITIES
        )
        repeated = self.source.select_rows(np.tile(rows, node_count))
        tails = repeated.compute_tail_probability(
            quantiles[:, positions].ravel() + margin, upper=True
        )
        scores = special.ndtri(tails).reshape(node_count, -1)
        scores += correlations * special.ndtri(_RIVAL_PROBABILITIES)[:, None]
        return special.ndtr(scores / np.sqrt(1 - correlations**2)).mean(axis=0)

    def _validate_groups(self, group_index: Any) -> Groups:
        if group_index is None:
            return self.tests
        groups, test_codes = encode_groups(group_index, self.data), self.tests.codes
        codes = np.where(test_codes == NO_GROUP, NO_GROUP, groups.codes)
        first_rows = find_group_leaders(np.zeros(len(self)), codes, len(groups.labels))
        rows = np.flatnonzero(codes != NO_GROUP)
        if len(mixed := rows[test_codes[rows] != test_codes[first_rows[codes[rows]]]]):
            raise InputError(
                f"the group {groups.labels[codes[mixed[0]]]!r} of group_index has arms of several "
                "tests, whose lifts have different baselines: use top to rank across tests"
            )
        return groups
