"""`Fit`: a fitted prior, with its posteriors, diagnostics and model file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit import markup
from priorfit.covariates import coefficient_table, new_rows
from priorfit.covariates.columns import Covariates
from priorfit.covariates.model import CovariateModel
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.covariates.transform import PRECISION_ARGUMENTS
from priorfit.data import Data
from priorfit.data.base import SAMPLE_SIZE, build_frame
from priorfit.data.dask_data import DaskData
from priorfit.error_model.finite_precision import zero_roundoff_errors
from priorfit.error_model.model import ErrorModel, correct_rows
from priorfit.errors import InputError
from priorfit.families.base import Family
from priorfit.fitting import planning
from priorfit.fitting.certificate import compute_certificate
from priorfit.fitting.serialisation import records
from priorfit.fitting.serialisation.document import (
    encode_value,
    iterate_document_blocks,
    write_document,
)
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior, compute_log_likelihood
from priorfit.posteriors.arguments import validate_data, validate_data_and_prior
from priorfit.posteriors.dask_posterior import LazyPosterior
from priorfit.posteriors.decisions.totals import PriorOrigin
from priorfit.posteriors.decisions.variance_components import PriorMoments, estimate_prior_moments
from priorfit.posteriors.prior_uncertainty import PriorUncertainty, UncertainPriorSource
from priorfit.posteriors.sources import FixedPriorSource, PosteriorSource
from priorfit.posteriors.summaries import build_posterior
from priorfit.priors import Prior
from priorfit.solvers.result import SolverResult

#: The start of the error for Dask data with covariates.
DASK_COVARIATES_MESSAGE = "covariates cannot be compressed, so Dask data cannot have them"
# How messages describe each key of a census that counts rows excluded from the fit.
_EXCLUSION_LABELS = {
    "missing": "missing",
    "exact": "exact",
    "uninformative": "uninformative",
    "weightless": "of weight 0",
}


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A prior that was estimated from data. `fit` and `load` return it.

    Parameters
    ----------
    prior : Prior
        The fitted prior. If the prior varies by row, that of a typical row.
    family : Family
        The family that was fitted, with its options.
    likelihood : str
        The name of the data's likelihood, such as "normal".
    converged : bool
        Whether the solver reached its tolerance.
    gap : float or None
        An upper bound on the log-likelihood that the compressed rows could still gain. None for a
        family that has no such bound.
    census : dict of str to int
        The numbers of "fitted", "missing", "exact", "uninformative" and "weightless" rows.
    settings : dict of str to str
        Options of the likelihood that new data must share, such as the truncation limits of counts.
    doubt : PriorUncertainty, optional
        The estimation error of `prior`, which intervals and sign rates allow for. If the prior
        varies by row, `dependence` holds it instead.
    notes : tuple of str, default ()
        The model choices and diagnostics that ``print(fit)`` shows.
    data : Data, optional
        The fitted rows. None for a loaded fit.
    dependence : CovariateModel, optional
        How the prior varies with covariates or precision, if it does.
    covariates : dict, optional
        The covariate columns of `data`.
    roundoff_se : float, default 0
        A standard error below this is treated as 0, so its row is exact.
    error_model : ErrorModel, optional
        How standard errors are corrected before the prior is applied, if they are.
    solver_result : SolverResult, optional
        The solver's status and iteration count, if the family reports them. It is not saved.

    Examples
    --------
    >>> import priorfit as pf
    >>> model = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
    >>> round(model.prior.mean(), 2), round(model.prior.sd(), 2), model.converged
    (3.0, 4.0, True)
    >>> model.posterior().mean().round(2)
    array([-0.2,  6.2])
    """

    prior: Prior
    family: Family
    likelihood: str
    converged: bool
    gap: float | None
    census: dict[str, int]
    settings: dict[str, str]
    doubt: PriorUncertainty | None = None
    notes: tuple[str, ...] = ()
    data: Data | None = None
    dependence: CovariateModel | None = None
    covariates: Covariates | None = None
    roundoff_se: float = 0.0
    error_model: ErrorModel | None = None
    solver_result: SolverResult[Prior] | None = None

    @property
    def n_fitted(self) -> int:
        """The number of rows that entered the fit."""
        return self.census["fitted"]

    @cached_property
    def log_likelihood(self) -> float:
        """The marginal log-likelihood of the uncompressed rows, including constants."""
        return self.log_likelihood_of(self._prepare_data(None), covariates=self.covariates)

    def posterior(self, new_data: Data | None = None, *, covariates: Any = None) -> Posterior:
        """Compute the posterior of the fitted rows, or of new ones.

        Its intervals and sign rates allow for the estimation error of the fitted prior.

        Parameters
        ----------
        new_data : Data, optional
            Rows of the fitted likelihood. The default is the fitted rows; a loaded fit has none.
        covariates : dict, data frame or array_like, optional
            The covariates of `new_data`, if the model was fitted with covariates.

        Returns
        -------
        Posterior
            For Dask data, a `LazyPosterior`.

        Examples
        --------
        >>> import priorfit as pf
        >>> model = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
        >>> model.posterior(pf.Normal([13.0], se=3)).mean().round(2)
        array([9.4])
        """
        data = self._validate_data(new_data)
        if isinstance(data, DaskData):
            if covariates is not None or (self.dependence and self.dependence.required_columns):
                raise InputError(f"{DASK_COVARIATES_MESSAGE}: use this model in map_partitions")
            return LazyPosterior(data, self.without_rows().posterior)  # type: ignore[return-value]
        if new_data is None and covariates is None and self.dependence is not None:
            covariates = self.covariates
        is_new = new_data is not None and isinstance(self.data, Data)
        get_fitted_source = self._build_fitted_source if is_new else None
        origin = PriorOrigin(self.n_fitted, self.family.name == "auto", get_fitted_source)
        return build_posterior(self._build_source(data, covariates), data, origin)

    def marginal(
        self, new_data: Data | None = None, *, covariates: Any = None, log: bool = False
    ) -> Floats:
        """Compute each row's marginal density under its fitted prior, as `pf.marginal` does.

        Parameters
        ----------
        new_data, covariates : optional
            As for `posterior`.
        log : bool, default False
            Whether to return the logarithm, which does not underflow.

        Returns
        -------
        ndarray of shape (row_count,)
            For Dask data, a Dask array.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").marginal().round(3)
        array([0.048, 0.048])
        """
        posterior = self.posterior(new_data, covariates=covariates)
        if isinstance(posterior, LazyPosterior):
            return posterior.data.build_column(partial(self.without_rows().marginal, log=log))
        log_densities = posterior.source.compute_log_marginal()
        return log_densities if log else np.exp(log_densities, out=log_densities)

    def log_likelihood_of(self, data: Data, *, covariates: Any = None) -> float:
        """Compute the marginal log-likelihood of `data` under the fitted prior.

        Parameters
        ----------
        data : Data
            Rows of the fitted likelihood. Only those that a fit would use contribute.
        covariates : dict, data frame or array_like, optional
            The covariates of `data`, if the model was fitted with covariates.

        Returns
        -------
        float
            The weighted sum of the rows' log marginal densities.

        Examples
        --------
        >>> import priorfit as pf
        >>> model = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
        >>> round(model.log_likelihood_of(pf.Normal([3.0], se=3)), 3)
        -2.528
        """
        data = self._prepare_data(data)
        if isinstance(data, DaskData):
            return data.compute_sum(self.without_rows().log_likelihood_of)
        if self.dependence is None:
            return compute_log_likelihood(correct_rows(data, self.error_model).data, self.prior)
        is_fitted = data.get_fitted_mask()
        log_densities = self.marginal(data, covariates=covariates, log=True)
        return float(data.weights[is_fitted] @ log_densities[is_fitted])

    def prior_at(self, covariates: Any = None, **precision: float) -> Prior:
        """Build the prior of one row from its covariates and precision.

        Parameters
        ----------
        covariates : dict, data frame or list, optional
            The row's covariates. A frame has one row; a list is in the order of the fitted columns.
        **precision : float
            The row's `se`, `exposure` or `trials`, if the prior depends on it. If standard errors
            were corrected, `se` is the moderated one at the median estimate, and a model that uses
            sample sizes also needs `sample_size`.

        Returns
        -------
        Prior
            The row's prior, which is `prior` if the model does not vary by row.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2, 4, 6, 10, 12, 14, 16], se=1)
        >>> model = pf.fit(data, "normal", covariates={"dose": [0] * 4 + [5] * 4})
        >>> round(model.prior_at({"dose": 1}).mean(), 2)
        5.0
        """
        sample_size = precision.pop(SAMPLE_SIZE, None)
        if unsupported := precision.keys() - {PRECISION_ARGUMENTS.get(self.likelihood)}:
            raise InputError(
                f"a prior for {self.likelihood} data cannot vary with {min(unsupported)}"
            )
        if self.dependence is None:
            return self.prior
        if self.error_model is not None and self.dependence.uses_precision and "se" in precision:
            precision["se"] = self.error_model.convert_precision(precision["se"], sample_size)
        return new_rows.build_row_prior(self.dependence, covariates, precision)

    def coefficients(self) -> Any:
        """Tabulate the coefficients with which the prior varies by row.

        A "location" coefficient acts on theta, on its log for Poisson data, and on its logit for
        binomial data. A "scale" coefficient acts on the log of the prior's spread, and a
        "null proportion" coefficient on its logit.

        Returns
        -------
        data frame
            The columns `part`, `term`, `estimate` and `se`, with no row if the prior does not vary.
            It is a pandas frame if the data came from pandas, and otherwise a Polars frame.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([0.0, 2, 4, 6, 10, 12, 14, 16], se=1)
        >>> model = pf.fit(data, "normal", covariates={"dose": [0] * 4 + [5] * 4})
        >>> part, term, estimate, se = model.coefficients().row(-1)
        >>> part, term, round(estimate, 1)
        ('location', 'dose', 2.0)
        """
        rows = []
        if self.dependence is not None:
            rows = coefficient_table.compute_coefficients(self.dependence, self.prior)
        dtypes = {"part": str, "term": str, "estimate": float, "se": float}
        columns: dict[str, Any] = {
            name: np.array([getattr(row, name) for row in rows], dtype)
            for name, dtype in dtypes.items()
        }
        return build_frame(
            columns, self.data if isinstance(self.data, Data) else None, by_row=False
        )

    def prior_moments(self, level: float = 0.95, *, data: Data | None = None) -> PriorMoments:
        """Estimate the mean and variance of theta across rows, by the method of moments.

        The estimates are averages of x and of (x - mean)**2 minus its noise variance. They assume
        no shape, so they can differ a little from the moments of `prior`.

        Parameters
        ----------
        level : float, default 0.95
            The level of the confidence intervals.
        data : Data, optional
            Rows in memory. The default is the fitted rows; a loaded fit has none.

        Returns
        -------
        PriorMoments
            The mean and the variance, each with a confidence interval.

        Examples
        --------
        >>> import priorfit as pf
        >>> moments = pf.fit(pf.Normal([-2.0, 0.0, 1.0, 5.0], se=1), "normal").prior_moments()
        >>> moments.mean.value, round(moments.variance.value, 3)
        (1.0, 7.667)
        """
        rows = _require_in_memory(self._prepare_data(data), "prior_moments")
        return estimate_prior_moments(rows, level, is_exchangeable=self.dependence is None)

    def plan_experiment(
        self,
        sample_size: ArrayLike | None = None,
        *,
        se: ArrayLike | None = None,
        sd: float | None = None,
        reference_size: float | None = None,
        threshold: float | None = None,
        alpha: float = 0.05,
        prior: Prior | None = None,
    ) -> planning.ExperimentPlan:
        """Tabulate the expected results of a new experiment against its size.

        Parameters
        ----------
        sample_size, se : float or array_like, optional
            The planned sizes (trials or exposure, for counts), or standard errors. The default is
            1/8 to 32 times the size of the median fitted row.
        sd, reference_size : float, optional
            Either converts sizes to standard errors: se = sd / sqrt(sample_size), or the median
            fitted se has the size `reference_size`. Data that have `sample_size` need neither.
        threshold : float, optional
            Shipping gains theta - threshold. The default is 0 for estimates; counts need one.
        alpha : float, default 0.05
            The level of the two-sided test of theta = threshold.
        prior : Prior, optional
            The distribution of the effect, as from `prior_at`. The default is the fitted prior,
            averaged over the fitted rows if it varies. It never depends on the planned size.

        Returns
        -------
        ExperimentPlan
            A row for each size. `gain` and `ship_probability` are for shipping if the posterior
            mean exceeds the threshold; `test_gain` and `test_ship_probability` for shipping if the
            estimate is significantly above it. `power` is the probability that a non-null effect
            is significant with the correct sign. Among significant results, `sign_error` is the
            proportion that are null or have the wrong sign, and `exaggeration` is the mean
            absolute estimate over the mean absolute effect, both measured from the threshold.

        Examples
        --------
        >>> import priorfit as pf
        >>> model = pf.fit(pf.Normal([-5.0, 5.0], se=3), "normal")
        >>> model.plan_experiment([100, 400], sd=30)["gain"].round(2)
        array([1.28, 1.49])
        """
        data = self._prepare_data(None) if isinstance(self.data, Data) else None
        data = None if isinstance(data, DaskData) else data
        if prior is not None and not isinstance(prior, Prior):
            raise InputError(f"prior must be a Prior, got {type(prior).__name__}")
        population: Prior | CovariateSource = self.prior if prior is None else prior
        if prior is None and self.dependence is not None and self.dependence.terms:
            if data is None:
                raise InputError(
                    "the prior varies by row, and the model has no rows in memory to average over: "
                    "pass prior=fit.prior_at(...), or prior=fit.prior for a typical row"
                )
            source = self._build_source(data, self.covariates)
            assert isinstance(source, CovariateSource)
            population = source
        return planning.plan_experiment(
            self.likelihood,
            population,
            data,
            log_likelihood=self.log_likelihood if prior is None else None,
            sample_size=sample_size,
            se=se,
            sd=sd,
            reference_size=reference_size,
            threshold=threshold,
            alpha=alpha,
        )

    def plan_extension(
        self,
        new_data: Data | None = None,
        *,
        covariates: Any = None,
        relative_size: ArrayLike | None = None,
        sample_size: ArrayLike | None = None,
        se: ArrayLike | None = None,
        threshold: ArrayLike | None = None,
    ) -> planning.ExperimentPlan:
        """Compute each row's expected value of sample information, if it runs for longer.

        Parameters
        ----------
        new_data, covariates : optional
            As for `posterior`.
        relative_size, sample_size, se : float or array_like of shape (row_count,), optional
            One of these gives the additional data: as a multiple of the row's current size, as
            a sample size (trials or exposure, for counts), or by their own standard error. The
            default, ``relative_size=1``, doubles each experiment.
        threshold : float or array_like of shape (row_count,), optional
            As for `Posterior.decide`.

        Returns
        -------
        ExperimentPlan
            For each row, `value` is the expected gain of deciding after the additional data over
            that of deciding now, and `change_probability` is the probability of a reversal.

        Examples
        --------
        >>> import priorfit as pf
        >>> model = pf.fit(pf.Normal([-5.0, 5.0], se=3), "normal")
        >>> model.plan_extension(pf.Normal([0.0, 9.0], se=3))["value"].round(2)
        array([0.6, 0. ])
        """
        data = _require_in_memory(self._validate_data(new_data), "plan_extension")
        source = self.posterior(new_data, covariates=covariates).source
        return planning.plan_extension(
            source,
            data,
            relative_size=relative_size,
            sample_size=sample_size,
            se=se,
            threshold=threshold,
        )

    def certify(self, data: Data | None = None, *, covariates: Any = None) -> float:
        """Bound the log-likelihood that any prior could gain over this one, on uncompressed rows.

        The bound is the gain of an NPMLE on those rows plus that NPMLE's optimality gap. It covers
        all priors within the family's bounds, so for a parametric family it measures the cost of
        the parametric form.

        For a prior that varies by row, it covers all shapes with the same coefficients. If an atom
        stays at the null, or the odds or scale of counts vary, it covers the priors that do not
        vary.

        Parameters
        ----------
        data : Data, optional
            Rows in memory. The default is the fitted rows; a loaded fit has none.
        covariates : dict, data frame or array_like, optional
            The covariates of `data`, if the model was fitted with covariates.

        Returns
        -------
        float
            A non-negative upper bound.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit(pf.Normal([-2.0, 8.0], se=3), "npmle").certify() < 0.1
        True
        """
        _require_in_memory(self._prepare_data(data), "certify")
        source = self.posterior(data, covariates=covariates).source
        require_fitted_rows(source.data, source.data.census)
        return compute_certificate(source, self.prior, self.family)

    def without_rows(self, log_likelihood: float | None = None) -> "Fit":
        """Copy the model without its data and covariates, for example to send it to a worker.

        Parameters
        ----------
        log_likelihood : float, optional
            The value of the copy's `log_likelihood`, which it needs to be printed or saved.

        Returns
        -------
        Fit
            A fit whose `data` and `covariates` are None.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").without_rows().data is None
        True
        """
        model = replace(self, data=None, covariates=None)
        if log_likelihood is not None:
            vars(model)["log_likelihood"] = log_likelihood
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without its rows, to a JSON file.

        Parameters
        ----------
        path : str or path-like
            The file, which `load` and ``priorfit shrink --model`` read. A failure leaves an
            existing file unchanged.

        Examples
        --------
        >>> import tempfile
        >>> import priorfit as pf
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").save(f"{directory}/model.json")
        ...     pf.load(f"{directory}/model.json")
        <Fit: normal on 2 normal rows>
        """
        write_document(path, self.json_blocks())

    def to_json(self) -> str:
        """Return the text of the model file.

        Returns
        -------
        str
            The JSON document that `save` writes.

        Examples
        --------
        >>> import json
        >>> import priorfit as pf
        >>> json.loads(pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").to_json())["format"]
        'priorfit-model'
        """
        return "".join(self.json_blocks())

    def json_blocks(self) -> Iterator[str]:
        """Iterate over the text of the model file in blocks, as `GroupedFit.json_blocks` does.

        Returns
        -------
        iterator of str
            Blocks whose concatenation is the result of `to_json`.

        Examples
        --------
        >>> import priorfit as pf
        >>> model = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
        >>> "".join(model.json_blocks()) == model.to_json()
        True
        """
        return iterate_document_blocks(fit=self.record())

    def record(self) -> dict[str, Any]:
        """Encode the model as the "fit" entry of a model file.

        Returns
        -------
        dict
            JSON values only: dicts, lists, strings, numbers, booleans and None.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").record()["rows"]["fitted"]
        2
        """
        record = {
            "likelihood": self.likelihood,
            "settings": self.settings,
            "family": records.encode_family(self.family),
            "prior": self.prior,
            "converged": bool(self.converged),
            "gap": self.gap,
            "log_likelihood": self.log_likelihood,
            "rows": self.census,
            "doubt": self.doubt and records.encode_prior_uncertainty(self.doubt),
            "dependence": self.dependence and records.encode_covariate_model(self.dependence),
            "roundoff_se": self.roundoff_se,
            "error_model": self.error_model and records.encode_error_model(self.error_model),
            "notes": self.notes,
        }
        return encode_value(record)

    def __repr__(self) -> str:
        return f"<Fit: {self.family.name} on {self.n_fitted:,} {self.likelihood} rows>"

    def __str__(self) -> str:
        status = "converged" if self.converged else "NOT converged"
        if self.gap is not None:
            status += f", gap {self.gap:.2g}"
        row_counts = f"{self.n_fitted:,} fitted"
        if exclusions := _format_exclusions(self.census):
            row_counts += f"; {exclusions}"
        low, median, high = self.prior.quantile([0.05, 0.5, 0.95])
        prior_summary = (
            f"mean {self.prior.mean():.4g}, sd {self.prior.sd():.4g}, "
            f"median {median:.4g}, 90% within [{low:.4g}, {high:.4g}]"
        )
        entries = [
            ("rows", row_counts),
            ("typical prior" if self.dependence else "prior", str(self.prior)),
            ("", prior_summary),
            *(("" if index else "notes", note) for index, note in enumerate(self.notes)),
            ("log-likelihood", f"{self.log_likelihood:,.3f} ({status})"),
        ]
        title = f"{self.family.name} prior for {self.likelihood} data"
        return "\n".join([title, *(f"  {label:16}{text}" for label, text in entries)])

    def _repr_html_(self) -> str:
        return markup.format_notebook_summary(str(self))

    def _build_fitted_source(self) -> PosteriorSource:
        return self.posterior().source

    def _build_source(self, data: Data, covariates: Any) -> PosteriorSource:
        """Return the posterior source for validated `data`, correcting their standard errors."""
        validate_data_and_prior(data, self.prior)
        data = zero_roundoff_errors(data, self.roundoff_se).replace_zeros(self.prior)
        corrected = correct_rows(data, self.error_model)
        if (model := self.dependence) is not None:
            columns = new_rows.match_covariates(model, covariates, data)
            columns = corrected.covariates | columns if model.uses_precision else columns
            is_plug_in = self.family.name != "auto"
            return CovariateSource(corrected.data, self.prior, model, columns, is_plug_in)
        if covariates is not None:
            raise InputError("the model was fitted without covariates, so it cannot use them")
        if self.doubt is None:
            return FixedPriorSource(corrected.data, self.prior)
        return UncertainPriorSource(corrected.data, self.prior, self.doubt)

    def _prepare_data(self, data: Data | None) -> Data:
        """Return `_validate_data(data)`, with round-off standard errors set to 0."""
        data = self._validate_data(data)
        # A Dask partition passes through this method again once it is in memory.
        return data if isinstance(data, DaskData) else zero_roundoff_errors(data, self.roundoff_se)

    def _validate_data(self, data: Data | None) -> Data:
        """Return `data`, or by default the fitted rows, if they have the model's likelihood."""
        data = self.data if data is None else data
        if data is None:
            raise InputError(
                "a loaded model holds no rows: pass the data, as in fit.posterior(data)"
            )
        template = data.template if isinstance(data, DaskData) else data
        validate_data(template)
        if template.name != self.likelihood:
            raise InputError(
                f"the model was fitted to {self.likelihood} data, "
                f"but these are {template.name} data"
            )
        for name, value in format_settings(template).items():
            if value != self.settings.get(name):
                raise InputError(
                    f"the model was fitted with {name} = {self.settings.get(name)}, "
                    f"but these data have {value}"
                )
        if isinstance(data, Data) and getattr(self.family, "correct_errors", False):
            # A contrast of `fit_linear_models` has larger errors if its rows are correlated.
            return getattr(data, "inflated_rows", data)
        return data


def format_settings(data: Data) -> dict[str, str]:
    """Return the likelihood's settings as text, for `Fit.settings`."""
    return {name: f"{float(data.columns[name]):.17g}" for name in data.settings}


def require_fitted_rows(template: Data, census: dict[str, int]) -> None:
    """Raise `InputError` if `census` has no fitted row. `template` gives the column names."""
    if not census["fitted"]:
        *leading_names, last_name = template.columns
        reason = _format_exclusions(census) or "they are empty"
        raise InputError(f"no usable row in {', '.join(leading_names)} and {last_name}: {reason}")


def _format_exclusions(census: dict[str, int]) -> str:
    return ", ".join(
        f"{census[key]:,} {label}" for key, label in _EXCLUSION_LABELS.items() if census[key]
    )


def _require_in_memory(data: Data, method_name: str) -> Data:
    if isinstance(data, DaskData):
        raise InputError(f"{method_name} needs rows that are in memory: pass it a sample as data=")
    return data
