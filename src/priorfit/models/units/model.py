"""`UnitFit`: a fitted model of raw observations, with its posteriors, tables and predictions."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from priorfit import markup
from priorfit.data.base import Kind
from priorfit.errors import InputError, MissingRowsWarning
from priorfit.fitting import Fit
from priorfit.fitting.serialisation.document import iterate_document_blocks, write_document
from priorfit.models.units import records
from priorfit.models.units.adjustment import Adjustment
from priorfit.models.units.batches import (
    Batch,
    ColumnNames,
    LabelColumn,
    convert_times,
    offset_row_errors,
    read_batch,
)
from priorfit.models.units.frames import FrameFormat
from priorfit.models.units.likelihoods import compute_means
from priorfit.models.units.observations import split_table
from priorfit.models.units.quasi_posterior import QuasiPosterior, UnitMeans
from priorfit.models.units.solution import Solution
from priorfit.models.units.tree import sum_by_parent
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import mask_rows
from priorfit.posteriors.decisions.totals import PriorOrigin
from priorfit.posteriors.summaries import build_posterior
from priorfit.validation import validate_choice

# The column of ``Posterior.columns`` that each suffix of "effect" in `UnitFit.to_frame` reports.
_EFFECT_COLUMNS = {
    "": "post_mean",
    "_lower": "post_lower",
    "_upper": "post_upper",
    "_lfsr": "lfsr",
    "_svalue": "svalue",
}


@markup.add_summary_display
@dataclass(frozen=True, eq=False, repr=False)
class UnitFit:
    """A model of raw observations of units. `fit_units` and `load` return it.

    Attributes
    ----------
    names : ColumnNames
        The columns that the model reads.

    Examples
    --------
    >>> import priorfit as pf
    >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
    >>> fit = pf.fit_units(table, "sales", "shop", family="normal")
    >>> fit.likelihood, fit.converged, round(fit.dispersion, 2)
    ('normal', True, 2.0)
    """

    names: ColumnNames
    adjustment: Adjustment
    solution: Solution
    frame_format: FrameFormat

    @property
    def likelihood(self) -> str:
        """The distribution of an observation: "normal", "binomial", "poisson" or "gamma"."""
        return self.solution.model.likelihoods.likelihood

    @property
    def notes(self) -> tuple[str, ...]:
        """Decisions that the fit made, such as the columns and rows that it left out."""
        return self.solution.model.notes

    @property
    def converged(self) -> bool:
        """Whether the variance components and the units' prior both converged."""
        return self.solution.model.converged and self.effect_fit.converged

    @property
    def effect_fit(self) -> Fit:
        """The fit of the prior of the units' effects, to their deviations from their parents."""
        return self.solution.effects.fit

    @property
    def null(self) -> float:
        """The value of ``posterior("effect")`` for a typical unit: 0, 1 or a probability."""
        effects = self.solution.effects
        return float(compute_means(effects.deviations.link, np.array(effects.reference)))

    @property
    def persistence(self) -> float | None:
        """The correlation of the drift between consecutive periods, or None without `time`."""
        drift = self.solution.model.components.drift
        return None if drift is None else drift.persistence

    @property
    def dispersion(self) -> float:
        """The estimated scale of the noise.

        It is the variance of a normal observation of weight 1, the squared coefficient of variation
        of a positive amount, a in the variance m + a * m**2 of a count, or the factor of a binomial
        variance.
        """
        return float(self.solution.model.components.noise or self.likelihood == "binomial")

    def posterior(self, estimand: str = "adjusted") -> Posterior:
        """Compute the posterior of each unit, in the row order of `to_frame`.

        Parameters
        ----------
        estimand : {"adjusted", "unadjusted", "effect"}, default "adjusted"
            "adjusted" is the unit's expected value (a mean, a probability, or a rate for each unit
            of exposure) at the overall mean of the `adjust` columns, including its parents'
            effects. "unadjusted" is the average expected value of the unit's own rows, as in
            small-area estimation. With `time`, both have a row for each unit and period. "effect"
            has a row for each unit, and compares it with a typical unit of the same parent: it is a
            difference, a ratio for counts and amounts, or the probability under an average parent.
            `null` is its value for no effect.

        Returns
        -------
        Posterior
            Its intervals include the uncertainty of the parents, the coefficients and the prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> pf.fit_units(table, "sales", "shop", family="normal").posterior().mean().round(2)
        array([2.25, 6.  , 9.75])
        """
        validate_choice("estimand", estimand, "adjusted", "unadjusted", "effect")
        hierarchy, effect_fit = self.solution.model.hierarchy, self.effect_fit
        if estimand == "effect":
            rows = self.solution.effects.deviations.build_rows()
            labels = hierarchy.get_ancestor_labels(np.arange(len(rows)))
            rows.index = self._build_index(labels)
            row_counts = sum_by_parent(self.solution.model.row_counts, hierarchy.cell_units)
            return self._hide_effective_counts(effect_fit.posterior(rows), row_counts)
        source, raw_rows = self.solution.build_source(estimand == "adjusted"), None
        source.data.index = self._build_index(hierarchy.get_cell_labels())
        if self.solution.model.raw_likelihoods is not None:
            raw_rows = self.solution.build_raw_rows(estimand == "adjusted")
            raw_rows.index = source.data.index
        origin = PriorOrigin(
            effect_fit.n_fitted,
            effect_fit.family.name == "auto",
            lambda: source,
            has_independent_rows=False,
        )
        posterior = build_posterior(source, raw_rows, origin)
        return self._hide_effective_counts(posterior, self.solution.model.row_counts)

    def to_frame(self, level: float = 0.95) -> Any:
        """Tabulate each unit, or with `time` each unit and period, sorted by their labels.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        data frame
            A pandas frame if the table was one, and otherwise a Polars frame. After the labels it
            has `n`, the number of rows used; `estimate`, their adjusted mean; `post_mean`,
            `post_sd`, `post_lower` and `post_upper`, from ``posterior()``; and `effect`,
            `effect_lower`, `effect_upper`, `effect_lfsr` and `effect_svalue`, from
            ``posterior("effect")``.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> pf.fit_units(table, "sales", "shop").to_frame().columns[:4]
        ['shop', 'n', 'estimate', 'post_mean']
        """
        model, posterior = self.solution.model, self.posterior()
        lower, upper = posterior.interval(level)
        mean, sd = self.solution.cell_moments
        estimates = np.array(posterior.input_data.estimate())
        values = {
            "n": model.row_counts.astype(np.int64),
            "estimate": mask_rows(estimates, posterior.data, Kind.UNINFORMATIVE),
            **{"post_mean": mean.copy(), "post_sd": sd.copy()},
            **{"post_lower": lower, "post_upper": upper},
        }
        effects = self.posterior("effect").columns(level, self.null)
        for suffix, name in _EFFECT_COLUMNS.items():
            values[f"effect{suffix}"] = effects[name][model.hierarchy.cell_units]
        return self.frame_format.build_frame(model.hierarchy.get_cell_labels(), values)

    def parent_effects(self, column: str) -> Any:
        """Tabulate the posterior of each value of one of the `within` columns.

        Parameters
        ----------
        column : str
            The name of the column.

        Returns
        -------
        data frame
            The labels, with `post_mean` and `post_sd`: the normal posterior of the adjusted value
            of the parent's typical unit, on the log or logit scale if the likelihood has one.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"town": [1, 1, 1, 1, 2, 2], "shop": list("aabbcc"), "y": [1.0, 3, 5, 7, 9, 11]}
        >>> pf.fit_units(table, "y", "shop", within="town").parent_effects("town").shape
        (2, 3)
        """
        if column not in self.names.levels[1:]:
            raise InputError(
                f"column must be one of within, {list(self.names.levels[1:])}, but it is {column!r}"
            )
        depth = self.names.levels.index(column)
        means, variances = self.solution.compute_parent_moments(depth)
        labels = self.solution.model.hierarchy.get_ancestor_labels(np.arange(len(means)), depth)
        values = {"post_mean": means, "post_sd": np.sqrt(variances)}
        return self.frame_format.build_frame(labels, values)

    def coefficients(self) -> Any:
        """Tabulate the intercept and the coefficients of the `adjust` columns.

        Returns
        -------
        data frame
            The columns `term`, `estimate` and `se`, on the log or logit scale if the likelihood has
            one. A factor's first level is its reference. A term that was left out is missing.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "x": [0, 1] * 3, "y": [1.0, 3, 5, 8, 9, 10]}
        >>> pf.fit_units(table, "y", "shop", adjust="x").coefficients()["estimate"].round(1)[1]
        2.0
        """
        return self._build_table(("term", "estimate", "se"), self._list_coefficients())

    def variance_components(self) -> Any:
        """Tabulate the variance of the effects of each level, of the drift, and of normal noise.

        Returns
        -------
        data frame
            The columns `component`, `variance` and `sd`, on the log or logit scale if the
            likelihood has one. The drift has the name of the time column.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> fit = pf.fit_units(table, "sales", "shop", family="normal")
        >>> fit.variance_components()["variance"].round(1).to_list()
        [15.0, 2.0]
        """
        return self._build_table(("component", "variance", "sd"), self._list_components())

    def predict(self, new_table: Any) -> Floats:
        """Compute the expected value of each row of `new_table`.

        Parameters
        ----------
        new_table : data frame or dict of columns
            The unit, `adjust`, `time` and `exposure` columns of the fit. An unseen or missing unit
            is predicted from its lowest known parent, for which the `within` columns are needed.
            A period outside a unit's fitted ones is forecast or interpolated.

        Returns
        -------
        ndarray of shape (row_count,)
            A mean, a probability or an expected count. It is NaN, with a warning, where an
            `adjust`, `time` or `exposure` value is missing. An unseen category of an `adjust`
            column has the average effect of the fitted ones, with a warning.

        Raises
        ------
        InputError
            If a column is absent, or a fitted unit is listed under another parent.

        Examples
        --------
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> fit = pf.fit_units(table, "sales", "shop", family="normal")
        >>> fit.predict({"shop": ["c", "new"]}).round(2)
        array([9.75, 6.  ])
        """
        parts, start, problems = [], 0, dict[str, str]()
        for table in split_table(new_table):
            batch = read_batch(table, self.names, start, self.adjustment.factors, has_values=False)
            parts.append(self._predict_batch(batch, problems))
            start += len(batch)
        for message in problems.values():
            warnings.warn(message, MissingRowsWarning, stacklevel=2)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a JSON file, which `load` reads.

        The file holds every unit's label and summary statistics.

        Parameters
        ----------
        path : str or path-like
            The file, which is replaced atomically.

        Examples
        --------
        >>> import tempfile
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pf.fit_units(table, "sales", "shop").save(f"{directory}/model.json")
        ...     pf.load(f"{directory}/model.json").likelihood
        'normal'
        """
        write_document(path, self.json_blocks())

    def json_blocks(self) -> Iterator[str]:
        """Iterate over the text of the model file in blocks.

        Returns
        -------
        iterator of str
            Consecutive parts of the JSON text that `save` writes.

        Examples
        --------
        >>> import json
        >>> import priorfit as pf
        >>> table = {"shop": list("aabbcc"), "sales": [1.0, 3, 5, 7, 9, 11]}
        >>> blocks = pf.fit_units(table, "sales", "shop", family="normal").json_blocks()
        >>> json.loads("".join(blocks))["units"]["likelihood"]
        'normal'
        """
        record = records.encode_model(self.names, self.adjustment, self.solution)
        return iterate_document_blocks(units=record)

    def __str__(self) -> str:
        model, names = self.solution.model, self.names
        sizes = [f"{len(level):,} {level.name}" for level in model.hierarchy.levels]
        entries: dict[str, object] = {
            "rows": f"{int(model.row_counts.sum()):,}",
            "levels": " within ".join(sizes),
            "prior of the effects": self.effect_fit.family.name,
            **{f"sd of {name}": sd for name, _, sd in self._list_components()},
        }
        if names.time is not None:
            entries["persistence"] = self.persistence
        if self.likelihood != "normal" and model.components.noise:
            entries["dispersion"] = self.dispersion
        if not self.converged:
            entries["status"] = "NOT converged"
        entries |= {f"note {number}": note for number, note in enumerate(self.notes, 1)}
        table = [("term", "estimate", "se"), *self._list_coefficients()]
        title = f"Unit model of {names.value}, with a {self.likelihood} likelihood"
        return markup.format_summary(title, entries, table)

    @cached_property
    def _term_coefficients(self) -> Floats:
        coefficients = np.zeros(len(self.adjustment.term_names))
        coefficients[self.solution.model.terms] = self.solution.tree.regression.coefficients[1:]
        return coefficients

    def _hide_effective_counts(self, posterior: Posterior, row_counts: Floats) -> Posterior:
        if self.likelihood == "normal" or not self.solution.model.components.noise:
            return posterior
        means = UnitMeans.from_effective_rows(posterior.input_data, row_counts)
        return QuasiPosterior.from_posterior(posterior, means)

    def _predict_batch(self, batch: Batch, problems: dict[str, str]) -> Floats:
        """Predict the rows of `batch`, and record the first problem of each kind in `problems`."""
        if not len(batch):
            return np.empty(0)
        names, adjustment, hierarchy = self.names, self.adjustment, self.solution.model.hierarchy
        nodes, times = hierarchy.find_nodes(batch), None
        hierarchy.validate_parents(batch, nodes)
        if names.time is not None:
            times = np.nan_to_num(convert_times(names.time, batch.keys[names.time], batch.key_rows))
        predictors, slopes = self.solution.predict_keys(nodes, times)[:, batch.key_codes]
        with offset_row_errors(batch.start):
            predictors += slopes * adjustment.compute_offsets(batch.adjust, self._term_coefficients)
        predictions = compute_means(self.solution.effect_priors.link, predictors) * batch.weights
        for name in adjustment.factors:
            is_unseen = adjustment.find_level_codes(batch.adjust, name) < 0
            if (is_unseen := is_unseen & ~batch.missing.get(name, np.False_)).any():
                message = (
                    f"column {name!r} has a category that was not fitted, first in row "
                    f"{batch.start + is_unseen.argmax()}: it has the average effect"
                )
                problems.setdefault(f"unseen {name}", message)
        for name, is_missing in batch.missing.items():
            if name not in names.levels:
                predictions[is_missing] = np.nan
                message = (
                    f"column {name!r} has missing values, first in row "
                    f"{batch.start + is_missing.argmax()}: their predictions are NaN"
                )
                problems.setdefault(f"missing {name}", message)
        return predictions

    def _list_coefficients(self) -> list[tuple[str, float, float]]:
        adjustment, terms = self.adjustment, self.solution.model.terms
        coefficients, covariance, *_ = self.solution.tree.regression
        # This maps the coefficients of the standardised terms to those of the original columns.
        transform = np.diag(np.append(1, 1 / adjustment.term_scales[terms]))
        centres = adjustment.term_means.copy()
        centres[: len(adjustment.numeric)] = [m / sd for m, sd in adjustment.numeric.values()]
        transform[0, 1:] = -centres[terms]
        values = np.full((len(centres) + 1, 2), np.nan)
        errors = np.sqrt(np.einsum("ij,ij->i", transform @ covariance, transform))
        values[np.append(0, terms + 1)] = np.transpose([transform @ coefficients, errors])
        values[0, 0] += self.solution.model.origin
        return [
            (name, float(values[index, 0]), float(values[index, 1]))
            for index, name in enumerate(["intercept", *adjustment.term_names])
            if index - 1 not in adjustment.reference_terms
        ]

    def _list_components(self) -> list[tuple[str, float, float]]:
        levels, drift, noise = self.solution.model.components
        variances = list(zip(self.names.levels, levels, strict=True))
        if drift is not None:
            variances.append((str(self.names.time), drift.variance))
        if self.likelihood == "normal" and self.names.se is None:
            variances.append(("noise", noise))
        return [(name, float(variance), float(np.sqrt(variance))) for name, variance in variances]

    def _build_table(self, header: tuple[str, ...], rows: list[tuple[str, float, float]]) -> Any:
        columns = map(np.array, zip(*rows, strict=True))
        return self.frame_format.build_frame({}, dict(zip(header, columns, strict=True)))

    def _build_index(self, labels: dict[str, LabelColumn]) -> Any:
        if not self.solution.model.hierarchy.has_local_labels:
            labels = {key: labels[key] for key in labels if key not in self.names.levels[1:]}
        return self.frame_format.build_index(labels)
