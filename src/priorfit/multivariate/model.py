"""`MultivariateFit`: a fitted joint prior, with its posteriors and model file."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from priorfit import markup
from priorfit.data.dask_data import DaskData
from priorfit.errors import InputError
from priorfit.fitting.loading import decode_fit
from priorfit.fitting.serialisation.document import Record, iterate_document_blocks, write_document
from priorfit.multivariate.adjustment import ErrorAdjustment, decode_adjustment
from priorfit.multivariate.columns import (
    CORRELATION_TOLERANCE,
    Names,
    validate_unique_names,
)
from priorfit.multivariate.dask_posterior import LazyMultivariatePosterior
from priorfit.multivariate.data import MultivariateNormal, find_missing_rows
from priorfit.multivariate.engine import MultivariateModel, PatternSummary, decode_model
from priorfit.multivariate.posterior import MultivariatePosterior
from priorfit.multivariate.sharing import compute_sharing
from priorfit.multivariate.sources import select_joint_model
from priorfit.numerics.arrays import Floats
from priorfit.validation import validate_range

# A printed summary lists this many of the columns, and of the patterns.
_DISPLAYED_COUNT = 8


@markup.add_summary_display
@dataclass(frozen=True, eq=False, repr=False)
class MultivariateFit:
    """A joint prior for each row's effects. `pf.fit` returns it for `MultivariateNormal` data.

    Attributes
    ----------
    model : MultivariateModel
        The prior and the error model, at the level of arrays.
    input_names : tuple of str, or None
        The names of the fitted columns, including a reference column.
    census : dict
        The numbers of "fitted" rows, and of "missing" rows, which have no observed cell.
    data : MultivariateNormal or None
        The fitted rows. A loaded model has none.
    adjustment : ErrorAdjustment
        The correction for noise in the standard errors, which precedes `model`.

    Examples
    --------
    >>> import priorfit as pf
    >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
    >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
    >>> fit.column_names, fit.n_fitted
    (('a', 'b'), 4)
    """

    model: MultivariateModel
    input_names: Names | None
    census: dict[str, int]
    data: MultivariateNormal | DaskData | None = None
    adjustment: ErrorAdjustment = field(default_factory=ErrorAdjustment)

    likelihood = MultivariateNormal.name

    @property
    def n_fitted(self) -> int:
        """The number of rows with an observed cell."""
        return self.census["fitted"]

    @property
    def column_names(self) -> Names:
        """The columns of the results, which omit a reference. The default is their index."""
        names = enumerate(self._get_input_labels())
        return tuple(name for index, name in names if index != self.model.reference)

    @property
    def reference(self) -> str | None:
        """The name of the column that is subtracted from the others."""
        index = self.model.reference
        return None if index is None else self._get_input_labels()[index]

    @property
    def correlation(self) -> Floats:
        """The given or estimated correlation of a row's errors, including a reference column."""
        return self.model.correlation.copy()

    @property
    def converged(self) -> bool:
        """Whether the estimation met its convergence criterion."""
        return self.model.converged

    @property
    def has_separate_priors(self) -> bool:
        """Whether each column's own prior, and not the joint one, gives the cells' posteriors."""
        return self.model.column_fits is not None

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the choices that the fit made."""
        notes = (*self.adjustment.format_notes(), *self.model.notes)
        return tuple(name_columns(note, self.input_names) for note in notes)

    @property
    def patterns(self) -> list[PatternSummary]:
        """The joint prior's components, by decreasing weight. One column has none.

        Each has a `name`, a `weight`, and the `mean` and `covariance` of its effects.
        """
        return [
            pattern._replace(name=name_columns(pattern.name, self.column_names))
            for pattern in select_joint_model(self.model).list_patterns()
        ]

    @cached_property
    def log_likelihood(self) -> float:
        """The marginal log-likelihood of the fitted rows, including constants."""
        return self.log_likelihood_of(self._get_data(None))

    def posterior(self, new_data: MultivariateNormal | None = None) -> MultivariatePosterior:
        """Compute the posterior of the fitted rows, or of new ones.

        Parameters
        ----------
        new_data : MultivariateNormal, optional
            Rows with the fitted columns, which are matched by name if both have names. The
            model's correlation and reference apply to them.

        Returns
        -------
        MultivariatePosterior
            Its summaries are lazy for Dask data.

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> fit.posterior(pf.MultivariateNormal([[7.0, 8.0]], se=1)).decide().tolist()
        [[True, True]]
        """
        data = self._get_data(new_data)
        if isinstance(data, DaskData):
            return LazyMultivariatePosterior(data, self.without_rows().posterior)  # type: ignore[return-value]
        order = self._match_columns(data)
        rows = self._adjust_rows(data, order)
        return MultivariatePosterior(
            self.model, data, rows, order, self.column_names, self.n_fitted
        )

    def marginal(self, new_data: MultivariateNormal | None = None, *, log: bool = False) -> Floats:
        """Compute the marginal density of each row's observed cells.

        Parameters
        ----------
        new_data : MultivariateNormal, optional
            The default is the fitted rows.
        log : bool, default False
            Whether to return logarithms.

        Returns
        -------
        ndarray of shape (rows,)
            NaN for a row with no observed cell.

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> fit.marginal(log=True).shape
        (4,)
        """
        data = self._get_data(new_data)
        if isinstance(data, DaskData):
            self._match_columns(data.template)
            return data.build_column(partial(self.without_rows().marginal, log=log))
        x, se = self._adjust_rows(data, self._match_columns(data))
        values = self.model.compute_log_marginal(x, se)
        values[find_missing_rows(x, se, self.model.reference)] = np.nan
        return values if log else np.exp(values, out=values)

    def log_likelihood_of(self, data: MultivariateNormal | DaskData) -> float:
        """Compute the marginal log-likelihood of `data`, such as held-out rows.

        Parameters
        ----------
        data : MultivariateNormal

        Returns
        -------
        float

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> fit.log_likelihood_of(fit.data) == fit.log_likelihood
        True
        """
        if isinstance(data, DaskData):
            self._match_columns(self._get_data(data.template))
            return data.compute_sum(self.without_rows().log_likelihood_of)
        return float(np.nansum(self.marginal(data, log=True)))

    def estimate_sharing(self, factor: float = 0.5) -> Floats:
        """Estimate the proportion of effects that each pair of columns shares, under the prior.

        It counts the rows where either true effect is at least twice its column's typical standard
        error. They share it if the signs agree and the sizes are within `factor` of each other.

        Parameters
        ----------
        factor : float, default 0.5
            The least ratio of the smaller effect to the larger. Use 0, which compares only signs,
            for columns in different units.

        Returns
        -------
        ndarray of shape (columns, columns)
            Symmetric, with 1 on the diagonal. NaN for a pair with almost no such effects.

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> fit.estimate_sharing().diagonal()
        array([1., 1.])
        """
        return compute_sharing(
            select_joint_model(self.model), validate_range("factor", factor, 0, 1)
        )

    def without_rows(self, log_likelihood: float | None = None) -> "MultivariateFit":
        """Copy the model without its data, for example to send it to a worker.

        Parameters
        ----------
        log_likelihood : float, optional
            The value for the copy's `log_likelihood`, which it cannot compute without rows.

        Returns
        -------
        MultivariateFit

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> fit.without_rows().data is None
        True
        """
        model = replace(self, data=None)
        if log_likelihood is not None:
            vars(model)["log_likelihood"] = log_likelihood
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without its rows, to a JSON file that `pf.load` reads.

        Parameters
        ----------
        path : str or path-like

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(f"{directory}/model.json")
        ...     pf.load(f"{directory}/model.json").column_names
        ('a', 'b')
        """
        write_document(path, self.json_blocks())

    def to_json(self) -> str:
        """Return the text of the model file.

        Returns
        -------
        str

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> '"multivariate"' in fit.to_json()
        True
        """
        return "".join(self.json_blocks())

    def json_blocks(self) -> Iterator[str]:
        """Iterate over the text of the model file in blocks.

        Returns
        -------
        iterator of str

        Examples
        --------
        >>> import priorfit as pf
        >>> x = {"a": [-9.0, 0.1, 8.0, 0.2], "b": [-8.0, -0.3, 9.0, None]}
        >>> fit = pf.fit(pf.MultivariateNormal(x, se=1, correlation=0))
        >>> "".join(fit.json_blocks()) == fit.to_json()
        True
        """
        record = {
            "columns": self.input_names,
            "rows": self.census,
            "log_likelihood": self.log_likelihood,
            "model": self.model.record(),
            "adjustment": self.adjustment.record(),
        }
        return iterate_document_blocks(multivariate=record)

    def __str__(self) -> str:
        names, missing_count = self.column_names, self.census["missing"]
        entries = {
            "rows": f"{self.n_fitted:,} fitted"
            + f"; {missing_count:,} missing" * bool(missing_count),
            "columns": ", ".join(names[:_DISPLAYED_COUNT])
            + ", ..." * (len(names) > _DISPLAYED_COUNT),
        }
        if self.reference is not None:
            entries["reference"] = self.reference
        if len(pairs := self.model.correlation[np.triu_indices(len(self.correlation), 1)]):
            origin = "estimated" if self.model.is_correlation_estimated else "fixed"
            ends = dict.fromkeys(f"{end:z.2f}" for end in (pairs.min(), pairs.max()))
            entries["error correlation"] = f"{' to '.join(ends)} ({origin})"
        entries["prior"] = "separate for each column" if self.has_separate_priors else "joint"
        entries |= {f"note {number}": note for number, note in enumerate(self.notes, 1)}
        entries["status"] = "converged" if self.converged else "NOT converged"
        rows = [[pattern.name, f"{pattern.weight:.1%}"] for pattern in self.patterns]
        table = [] if self.has_separate_priors else [["pattern", "weight"], *rows]
        title = f"Multivariate prior for {len(names)} column{'s' * (len(names) > 1)}"
        return markup.format_summary(title, entries, table, _DISPLAYED_COUNT)

    def _get_input_labels(self) -> Names:
        return self.input_names or tuple(map(str, range(len(self.model.correlation))))

    def _get_data(self, new_data: Any) -> Any:
        data = self.data if new_data is None else new_data
        if data is None:
            raise InputError("this model holds no rows: pass pf.MultivariateNormal(x, se)")
        template = data.template if isinstance(data, DaskData) else data
        if not isinstance(template, MultivariateNormal):
            raise InputError(
                f"this model needs pf.MultivariateNormal data, not {type(template).__name__}"
            )
        return data

    def _adjust_rows(
        self, data: MultivariateNormal, order: list[int] | None
    ) -> tuple[Floats, Floats]:
        """Return the x and se that `model` applies to, with the columns in `order`."""
        columns = order or slice(None)
        sample_size = None if data.sample_size is None else data.sample_size[:, columns]
        return self.adjustment.adjust_rows(data.x[:, columns], data.se[:, columns], sample_size)

    def _match_columns(self, data: MultivariateNormal) -> list[int] | None:
        """Return the index in `data` of each fitted column, or None if the order is the same."""
        names, expected, count = data.column_names, self.input_names, len(self.model.correlation)
        order = list(range(count))
        if names is not None and expected is not None:
            if sorted(names) != sorted(expected):
                raise InputError(
                    f"the model has the columns {list(expected)}, but the data have {list(names)}"
                )
            order = [names.index(name) for name in expected]
        if data.x.shape[1] != count:
            raise InputError(f"the model has {count} columns, but the data have {data.x.shape[1]}")
        if data.reference is not None and order.index(data.reference) != self.model.reference:
            raise InputError(
                f"the data's reference is not the model's, which is {self.reference!r}"
            )
        if data.correlation is not None:
            difference = np.abs(data.correlation[np.ix_(order, order)] - self.model.correlation)
            if difference.max() > CORRELATION_TOLERANCE:
                raise InputError(
                    "the data's correlation differs from fit.correlation, under which the prior "
                    "was fitted: omit it, or fit again with it"
                )
        return None if order == sorted(order) else order


def name_columns(message: str, names: Names | None) -> str:
    """Replace "column INDEX" at the start of one of the engine's messages by the column's name."""
    if names is None:
        return message
    return re.sub(r"^column (\d+)", lambda match: f"column {names[int(match[1])]!r}", message)


def decode_multivariate_fit(record: Record) -> MultivariateFit:
    """Decode the "multivariate" entry of a model file."""
    model = decode_model(record.get_record("model"), decode_fit)
    names = record.get_strings("columns") if record.has_value("columns") else None
    if names is not None:
        validate_unique_names("multivariate.columns", names)
        if len(names) != len(model.correlation):
            raise InputError(f"multivariate.columns must have {len(model.correlation)} names")
    rows = record.get_record("rows")
    census = {key: rows.get_value(key, int) for key in ("fitted", "missing")}
    if census["fitted"] < 1 or census["missing"] < 0:
        raise InputError(f"multivariate.rows must be counts of rows, but they are {census}")
    adjustment = decode_adjustment(record.get_record("adjustment"), len(model.correlation))
    loaded = MultivariateFit(model, names, census, adjustment=adjustment)
    return loaded.without_rows(record.get_number("log_likelihood"))
