"""The public interface to the posterior of each row."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit import markup
from priorfit.data import Data
from priorfit.data.base import Kind, build_frame
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.posteriors.arguments import (
    Null,
    mask_rows,
    validate_data_and_prior,
    validate_null,
    validate_row_selection,
    validate_row_values,
    validate_threshold,
)
from priorfit.posteriors.decisions.best_variant import (
    BestVariants,
    encode_groups,
    select_best_variants,
)
from priorfit.posteriors.decisions.discoveries import compute_cumulative_means, select_discoveries
from priorfit.posteriors.decisions.group_maxima import Competitors
from priorfit.posteriors.decisions.losses import compute_expected_loss
from priorfit.posteriors.decisions.predictive import Predictive
from priorfit.posteriors.decisions.ranks import (
    compute_rank_interval,
    compute_ranks,
    compute_win_probabilities,
    match_spread,
    select_top_rows,
)
from priorfit.posteriors.decisions.totals import (
    PriorOrigin,
    Total,
    TotalSums,
    compute_total_sums,
    infer_prior_origin,
    validate_multipliers,
)
from priorfit.posteriors.decisions.variance_components import compute_credibility
from priorfit.posteriors.display import format_posterior_summary
from priorfit.posteriors.evaluator import compute_interval_probabilities
from priorfit.posteriors.sources import FixedPriorSource, PosteriorSource
from priorfit.priors import Prior
from priorfit.priors.base import Seed
from priorfit.validation import validate_probabilities, validate_sample_size


class Posterior:
    """The distribution of each row's theta, given that row and a prior.

    Every summary is a new array with one value for each row, NaN where the row is missing.
    `null` is a value, or a pair (low, high) of effects too small to matter. It is 0 for normal
    data, and must be given for counts.

    If the posterior comes from `Fit.posterior`, then `interval`, `lfsr`, `lfdr`, `svalue`, `qvalue`
    and `discoveries` also allow for the estimation error of the prior. Every other summary
    describes one distribution per row.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of every row.

    Attributes
    ----------
    data : Data
        The rows to which the prior is applied. A fit may have corrected their standard errors.
    input_data : Data
        The rows as they were passed.
    prior : Prior
        The prior of every row or, if priors vary by row, of a typical row.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.Posterior(pf.Normal([2.0, -4.0], se=1), pf.priors.Normal(0, 1)).mean()
    array([ 1., -2.])
    """

    def __init__(self, data: Data, prior: Prior) -> None:
        validate_data_and_prior(data, prior)
        self._set_source(FixedPriorSource(data, prior), data, None)

    def _set_source(
        self, source: PosteriorSource, input_data: Data, origin: PriorOrigin | None
    ) -> None:
        self.source, self.data, self.prior = source, source.data, source.prior
        self.input_data, self._origin = input_data, origin
        self._moment_cache: dict[str, Floats] = {}

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"<Posterior of {len(self):,} {self.data.name} rows; prior: {self.prior}>"

    def __str__(self) -> str:
        status = "known" if self._origin is None else f"fitted to {self._origin.row_count:,} rows"
        return format_posterior_summary(
            f"Posterior of {len(self):,} {self.input_data.name} rows",
            {"prior": f"{self.prior} ({status})"},
            self.input_data,
            lambda row_count: self.take(slice(row_count)),
        )

    def _repr_html_(self) -> str:
        return markup.format_notebook_summary(str(self))

    def mean(self) -> Floats:
        """Compute the posterior mean, the estimate with the least expected squared error.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.mean()
        array([ 1., -2.])
        """
        return self._pop_moment("mean")

    def sd(self) -> Floats:
        """Compute the posterior standard deviation.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.sd().round(3)
        array([0.707, 0.707])
        """
        return self._pop_moment("sd")

    def median(self) -> Floats:
        """Compute the posterior median.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.median()
        array([ 1., -2.])
        """
        return self.quantile(0.5)

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute a posterior quantile.

        Parameters
        ----------
        q : float or array_like of shape (row_count,)
            Probability in [0, 1]. A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)
            The smallest t with ``cdf(t) >= q``.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.quantile(0.9).round(3)
        array([ 1.906, -1.094])
        """
        return self.source.compute_quantile(
            validate_probabilities("q", validate_row_values("q", q, self.data))
        )

    def interval(self, level: float = 0.95, null: Null = None) -> tuple[Floats, Floats]:
        """Compute a closed interval for each row's theta.

        Under a known prior it is equal-tailed. Under a fitted prior it allows for that prior's
        estimation error. It contains the row's median.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability, above 0 and below 1.
        null : float or (float, float), optional
            The interval excludes `null` exactly when ``lfsr(null) < (1 - level) / 2``. The default
            is the likelihood's default null, if it has one.

        Returns
        -------
        lower, upper : ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> lower, upper = post.interval(0.8)
        >>> lower.round(3), upper.round(3)
        (array([ 0.094, -2.906]), array([ 1.906, -1.094]))
        """
        bounds = self.source.compute_bounds(level)
        if self._has_null(null):
            self.source.align_bounds(bounds, level, validate_null(null, self.data))
        return bounds[0], bounds[1]

    def cdf(self, t: ArrayLike) -> Floats:
        """Compute P(theta <= t).

        Parameters
        ----------
        t : float or array_like of shape (row_count,)
            A value of theta. A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.cdf(0).round(3)
        array([0.079, 0.998])
        """
        t = validate_row_values("t", t, self.data)
        return self.source.compute_tail_probability(t, upper=False)

    def sf(self, t: ArrayLike) -> Floats:
        """Compute P(theta > t), with full relative accuracy where it is small.

        Parameters
        ----------
        t : float or array_like of shape (row_count,)
            A value of theta. A scalar applies to all rows.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.sf(0).round(3)
        array([0.921, 0.002])
        """
        t = validate_row_values("t", t, self.data)
        return self.source.compute_tail_probability(t, upper=True)

    def lfsr(self, null: Null = None) -> Floats:
        """Compute the local false sign rate, min(P(theta <= high), P(theta >= low)).

        Parameters
        ----------
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of shape (row_count,)
            NaN for an exact row (se = 0), whose degenerate sample is no evidence of a sign.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.lfsr().round(3)
        array([0.079, 0.002])
        """
        rates = self.source.compute_lfsr(validate_null(null, self.data))
        return mask_rows(rates, self.data, Kind.EXACT)

    def lfdr(self, null: Null = None) -> Floats:
        """Compute the local false discovery rate, P(theta = null) or P(low <= theta <= high).

        Parameters
        ----------
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of shape (row_count,)
            For a single null value, 0 unless the prior has an atom exactly there. NaN for an exact
            row.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.2, 2.0, 4.1], se=1)
        >>> post = pf.posterior(data, pf.priors.Discrete([0, 3], [0.9, 0.1]))
        >>> post.lfdr().round(3)
        array([0.998, 0.668, 0.004])
        """
        rates = self.source.compute_lfdr(validate_null(null, self.data))
        return mask_rows(rates, self.data, Kind.EXACT)

    def svalue(self, null: Null = None) -> Floats:
        """Compute the weighted mean lfsr of the rows whose lfsr is at most this row's.

        Parameters
        ----------
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.svalue().round(3)
        array([0.04 , 0.002])
        """
        return compute_cumulative_means(self.lfsr(null), self.data)

    def qvalue(self, null: Null = None) -> Floats:
        """Compute the weighted mean lfdr of the rows whose lfdr is at most this row's.

        Parameters
        ----------
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.2, 2.0, 4.1], se=1)
        >>> post = pf.posterior(data, pf.priors.Discrete([0, 3], [0.9, 0.1]))
        >>> post.qvalue().round(3)
        array([0.556, 0.336, 0.004])
        """
        return compute_cumulative_means(self.lfdr(null), self.data)

    def sample(self, k: int, rng: Seed = None) -> Floats:
        """Draw independent values of theta from each row's posterior.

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
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.sample(5, rng=0).shape
        (5, 2)
        """
        return self.source.draw_samples(validate_sample_size(k), np.random.default_rng(rng))

    def columns(self, level: float = 0.95, null: Null = None) -> dict[str, Floats]:
        """Compute the standard summaries of every row.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability, above 0 and below 1.
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        dict of str to ndarray of shape (row_count,)
            post_mean, post_sd, post_lower and post_upper; lfsr and svalue if there is a null.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> list(post.columns())
        ['post_mean', 'post_sd', 'post_lower', 'post_upper', 'lfsr', 'svalue']
        """
        sign_rates = {}
        if self._has_null(null):
            lfsr = self.lfsr(null)
            sign_rates = {"lfsr": lfsr, "svalue": compute_cumulative_means(lfsr.copy(), self.data)}
        lower, upper = self.interval(level, null)
        moments = {"post_mean": self.mean(), "post_sd": self.sd()}
        return {**moments, "post_lower": lower, "post_upper": upper, **sign_rates}

    def to_frame(self, level: float = 0.95, null: Null = None) -> Any:
        """Compute `columns` as a data frame.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability, above 0 and below 1.
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            pandas, with the index of the data, if they came from pandas.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.to_frame().shape
        (2, 6)
        """
        return build_frame(self.columns(level, null), self.data)

    def take(self, rows: ArrayLike | slice) -> "Posterior":
        """Select rows, keeping their priors.

        Parameters
        ----------
        rows : array_like of int or bool, or slice
            Row indices, a mask with one entry for each row, or a slice.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.take([1]).mean()
        array([-2.])
        """
        indices = validate_row_selection(rows, self.data)
        source = self.source.select_rows(indices)
        source.data.index = None if self.data.index is None else self.data.index[indices]
        if self.input_data is self.data:
            return build_posterior(source, origin=self._get_subset_origin())
        input_data = self.input_data.take(indices)
        input_data.index = source.data.index
        return build_posterior(source, input_data, self._get_subset_origin())

    def before(self) -> "Posterior":
        """Return the posterior that these rows would have with no data: each row's prior.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.before().sd()
        array([1., 1.])
        """
        return build_posterior(self.source.drop_observations(), origin=self._get_subset_origin())

    def discoveries(
        self, *, fsr: float | None = None, fdr: float | None = None, null: Null = None
    ) -> Mask:
        """Select the rows to report at a false sign rate or a false discovery rate.

        Parameters
        ----------
        fsr, fdr : float, optional
            Select the rows with ``svalue <= fsr``, or with ``qvalue <= fdr``. Give one rate, above
            0 and below 1. The default is ``fsr=0.05``.
        null : float or (float, float), optional
            The null value or interval. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of bool, of shape (row_count,)
            Tied rows are selected together. A missing or exact row is False.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.2, 2.0, 4.1], se=1)
        >>> post = pf.posterior(data, pf.priors.Discrete([0, 3], [0.9, 0.1]))
        >>> post.discoveries(fdr=0.1)
        array([False, False,  True])
        """
        return select_discoveries(self.source, fsr, fdr, null)

    def exceeds(self, threshold: ArrayLike | None = None) -> Floats:
        """Compute P(theta > threshold): `sf`, with the default threshold of `decide`.

        Parameters
        ----------
        threshold : float or array_like of shape (row_count,), optional
            A finite value of theta. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.exceeds().round(3)
        array([0.5  , 0.921])
        """
        return self.sf(validate_threshold(threshold, self.data))

    def expected_loss(self, threshold: ArrayLike | None = None, *, ship: bool = True) -> Floats:
        """Compute the expected loss of acting as if theta were above a threshold, or below it.

        Parameters
        ----------
        threshold : float or array_like of shape (row_count,), optional
            A finite value of theta. The default is 0 for estimates; counts have none.
        ship : bool, default True
            If True, E[max(threshold - theta, 0)], the expected loss of shipping a change. If False,
            E[max(theta - threshold, 0)], the expected gain that holding it back forgoes.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.expected_loss().round(3)
        array([0.282, 0.025])
        """
        t = validate_threshold(threshold, self.data)
        return compute_expected_loss(self.source, t, upper=not ship)

    def decide(self, threshold: ArrayLike | None = None) -> Mask:
        """Decide whether to act as if theta > threshold, when a mistake costs their distance.

        This is the one-sided linear loss of Polyanskiy and Wu's section 4. The expected losses of
        the two actions differ by mean - threshold, so the best rule is mean > threshold.

        The rule maximises the expected gain, not the probability of a gain. A row can therefore be
        selected although `exceeds` is below 1/2: its effect is probably null or slightly negative,
        and the possible gain outweighs the possible loss. Where acting has a cost, pass that cost
        as `threshold`. To control the rate of wrong signs, use `discoveries`.

        Parameters
        ----------
        threshold : float or array_like of shape (row_count,), optional
            A finite value of theta. The default is 0 for estimates; counts have none.

        Returns
        -------
        ndarray of bool, of shape (row_count,)
            False for a missing row, and for an exact one (se = 0).

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([1.5, 2.5], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.decide(1.0)
        array([False,  True])
        """
        t = validate_threshold(threshold, self.data)
        return mask_rows(self.mean() > t, self.data, Kind.EXACT, fill_value=False)

    def estimate_total(
        self,
        is_selected: ArrayLike | slice | None = None,
        level: float = 0.95,
        *,
        multipliers: ArrayLike | None = None,
        compound: bool = False,
    ) -> Total:
        """Estimate the sum of theta over selected rows, with an interval.

        The rows may have been selected by their results: a posterior mean is conditional on the
        data, so it has no winner's curse. The prior must have been fitted to all rows, selected or
        not. Its estimation error is shared by the rows, and the interval includes it.

        Parameters
        ----------
        is_selected : array_like of bool or int, or slice, optional
            A mask with one entry for each row, or distinct row indices. The default is all rows.
        level : float, default 0.95
            Coverage probability, above 0 and below 1.
        multipliers : float or array_like of shape (row_count,), optional
            A factor for each row's theta, such as the revenue that it applies to. It may be
            negative.
        compound : bool, default False
            If True, estimate the product of ``1 + multiplier * theta``, minus 1: the combined
            effect of relative lifts that are given as fractions.

        Returns
        -------
        Total
            With `mean`, `lower`, `upper` and `naive`. A row of frequency weight w counts as w
            independent units. Missing rows are excluded, and counted in `missing_count`.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, -4.0, 3.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> total = post.estimate_total(post.decide())
        >>> total.naive, round(total.mean, 2), round(total.lower, 2), round(total.upper, 2)
        (5.0, 2.5, 0.54, 4.46)
        """
        compute_interval_probabilities(level)
        sums = self.compute_total_sums(is_selected, multipliers=multipliers, compound=compound)
        return sums.estimate_total(level)

    def compute_total_sums(
        self,
        is_selected: ArrayLike | slice | None = None,
        *,
        multipliers: ArrayLike | None = None,
        compound: bool = False,
    ) -> TotalSums:
        """Compute the additive form of `estimate_total`, for a table that is read in partitions.

        Parameters
        ----------
        is_selected, multipliers, compound
            As in `estimate_total`.

        Returns
        -------
        TotalSums
            Add those of all partitions under one model, and call `TotalSums.estimate_total`.

        Examples
        --------
        >>> import priorfit as pf
        >>> prior = pf.priors.Normal(0, 1)
        >>> first = pf.posterior(pf.Normal([2.0], se=1), prior).compute_total_sums()
        >>> second = pf.posterior(pf.Normal([4.0], se=1), prior).compute_total_sums()
        >>> round((first + second).estimate_total().mean, 2)
        3.0
        """
        selection = validate_multipliers(is_selected, multipliers, self.data)
        return compute_total_sums(self.source, self.input_data, self._origin, selection, compound)

    def select_best(self, group_index: Any = None, *, ascending: bool = False) -> BestVariants:
        """Compare the rows of each group, such as the variants of a test, and choose the best.

        Rows are independent given the prior; for arms that share a control use `fit_arms`. Rows
        that tie at a point mass share its probability equally. The result is deterministic.

        Parameters
        ----------
        group_index : array_like of shape (row_count,), optional
            The label of each row's group. By default all rows are one group.
        ascending : bool, default False
            Whether the smallest theta is best.

        Returns
        -------
        BestVariants
            Each row's `probability` of being best, the `expected_loss` of choosing it, and
            `is_chosen`. A missing, exact or uninformative row, or one without a label, does not
            compete: it gets NaN and False.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2.0, 1.0, 1.0], se=1)
        >>> best = pf.posterior(data, pf.priors.Normal(0, 1)).select_best(["a", "a", "b", "b"])
        >>> best.probability.round(2), best.expected_loss.round(2), best.chosen
        (array([0.16, 0.84, 0.5 , 0.5 ]), array([1.08, 0.08, 0.4 , 0.4 ]), {'a': 1, 'b': 2})
        """
        groups = encode_groups(group_index, self.data)
        competitors = Competitors([self.source], [np.arange(len(self))], len(self))
        return select_best_variants(competitors, self.data, groups, ascending)

    def beats(self, rival: ArrayLike, *, margin: float = 0.0) -> Floats:
        """Compute P(theta > the theta of another row + margin) for each row.

        Rows are independent given the prior. A tie does not count, and a row is certain to tie with
        itself.

        Parameters
        ----------
        rival : int or array_like of int, of shape (row_count,)
            The index of one row, such as a control, or one index for each row.
        margin : float, default 0
            The difference to exceed.

        Returns
        -------
        ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2.0, -1.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.beats(0).round(3)
        array([0.   , 0.841, 0.309])
        """
        return compute_win_probabilities(self.source, rival, margin)

    def ranks(self, *, ascending: bool = False) -> Floats:
        """Compute expected ranks: 1 + the sum over other units of P(ranked before) + P(tied) / 2.

        A row of weight w is w units, and one of weight 0 is ranked as an additional unit.

        Parameters
        ----------
        ascending : bool, default False
            Whether rank 1 is the smallest theta instead of the largest.

        Returns
        -------
        ndarray of shape (row_count,)
            NaN for a missing, exact (se = 0) or uninformative row, which does not affect the
            others.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([2.0, 0.0, 1.5], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.ranks().round(2)
        array([1.56, 2.61, 1.83])
        """
        return compute_ranks(self.source, ascending)

    def rank_interval(
        self, level: float = 0.95, *, ascending: bool = False
    ) -> tuple[Floats, Floats]:
        """Compute an equal-tailed interval for each row's rank.

        Parameters
        ----------
        level : float, default 0.95
            Approximate coverage probability, above 0 and below 1.
        ascending : bool, default False
            Whether rank 1 is the smallest theta instead of the largest.

        Returns
        -------
        best, worst : ndarray of shape (row_count,)
            Integer ranks. A tie counts for every rank that it spans.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([9.0, 0.0, 0.5], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 5))
        >>> post.rank_interval()
        (array([1., 2., 2.]), array([1., 3., 3.]))
        """
        return compute_rank_interval(self.source, level, ascending)

    def top(self, k: int, *, by: str = "mean", ascending: bool = False) -> Indices:
        """Select the best `k` rows.

        Parameters
        ----------
        k : int
            The number of rows to select.
        by : {"mean", "rank", "probability"}, default "mean"
            "mean" maximises the expected sum of their thetas, and "rank" minimises that of their
            ranks. "probability" favours the probability of exceeding the value that k rows are
            expected to exceed, and so of being among the best k.
        ascending : bool, default False
            Whether the smallest theta is best.

        Returns
        -------
        ndarray of int, of shape (k,)
            Row indices, best first. A row whose rank is NaN is never selected.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([5.0, 2.0, 1.0], se=[4, 0.5, 0.5])
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.top(2)
        array([1, 2])
        """
        return select_top_rows(self.source, k, by, ascending)

    def spread_matched(self, match: str = "variance") -> Floats:
        """Compute estimates with the expected spread of the true values, which means understate.

        Parameters
        ----------
        match : {"variance", "distribution"}, default "variance"
            "variance" scales the means about their centre, which has the least squared error among
            estimates with the expected mean and variance of the thetas, and clips them to the
            support. "distribution" gives the row in position r, by expected rank, the quantile (r -
            1/2) / n of the average posterior.

        Returns
        -------
        ndarray of shape (row_count,)
            Equal rows have equal estimates, and rows that are not ranked keep their means.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([-2.0, 0.0, 2.0], se=1)
        >>> post = pf.posterior(data, pf.priors.Normal(0, 1))
        >>> post.mean(), post.spread_matched().round(3)
        (array([-1.,  0.,  1.]), array([-1.225,  0.   ,  1.225]))
        """
        return match_spread(self.source, match)

    def credibility(self) -> Floats:
        """Compute the credibility factor Z = Var(theta) / (Var(theta) + E[Var(estimate | theta)]).

        Z * estimate + (1 - Z) * prior mean is the best linear estimate of theta, and under a
        conjugate prior it is the posterior mean. Z depends on the row's precision and prior, not on
        its value.

        Returns
        -------
        ndarray of shape (row_count,)
            From 0 to 1.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Poisson([0, 7], exposure=[1, 9])
        >>> pf.posterior(data, pf.priors.Gamma(2, 3)).credibility()
        array([0.25, 0.75])
        """
        return compute_credibility(self.source)

    def predictive(self, **precision: ArrayLike) -> Predictive:
        """Return the distribution of a new measurement: its likelihood, averaged over theta.

        Parameters
        ----------
        **precision : float or array_like of shape (row_count,)
            The `se`, `df`, `exposure` or `trials` of the new measurements. The default is that of
            each row.

        Returns
        -------
        Predictive

        Examples
        --------
        >>> import priorfit as pf
        >>> post = pf.posterior(pf.Poisson([0, 6]), pf.priors.Gamma(1, 1))
        >>> new = post.predictive(exposure=2)
        >>> new.mean(), new.cdf(0).round(3), new.quantile(0.9)
        (array([1., 7.]), array([0.5  , 0.008]), array([ 3., 12.]))
        """
        return Predictive(self.source, precision)

    def _get_subset_origin(self) -> PriorOrigin | None:
        """Return the origin for a subset of the rows, which does not represent the fitted ones."""
        if self._origin is None or self._origin.get_fitted_source is not None:
            return self._origin
        return self._origin._replace(get_fitted_source=partial(getattr, self, "source"))

    def _has_null(self, null: Null) -> bool:
        return null is not None or self.data.default_null is not None

    def _pop_moment(self, name: str) -> Floats:
        # One pass gives both moments. The other is kept until it is requested, to avoid a copy.
        if name not in self._moment_cache:
            mean, sd = self.source.compute_moments()
            self._moment_cache = {"mean": mean, "sd": sd}
        return self._moment_cache.pop(name)


def build_posterior(
    source: PosteriorSource, input_data: Data | None = None, origin: PriorOrigin | None = None
) -> Posterior:
    """Return the `Posterior` that holds `source`. `input_data` defaults to the source's rows.

    Without `origin`, the prior of a plain `FixedPriorSource` is known, and any other is taken to
    have been fitted to the source's rows.
    """
    posterior = Posterior.__new__(Posterior)
    input_data = source.data if input_data is None else input_data
    posterior._set_source(source, input_data, origin or infer_prior_origin(source))
    return posterior
