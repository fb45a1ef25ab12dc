"""The joint fit and the output columns of stored units, one block at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from priorfit.cli.messages import UsageError
from priorfit.cli.options import parse_number
from priorfit.cli.shrink.multivariate.input_loading import LoadedUnits
from priorfit.cli.shrink.multivariate.options import MultivariateOptions
from priorfit.cli.shrink.multivariate.storage import MatrixStore
from priorfit.cli.shrink.options import DecisionOptions
from priorfit.cli.shrink.output_columns import (
    COLUMN_ORDER,
    OrderStatistics,
    compute_cumulative_rates,
    compute_row_columns,
)
from priorfit.cli.table_io import open_batches
from priorfit.data import Normal
from priorfit.data.row_store import Columns, ColumnStore
from priorfit.dispatch import load
from priorfit.errors import InputError
from priorfit.multivariate import MultivariateFit, MultivariateNormal
from priorfit.multivariate.estimation import (
    compute_sample_probability,
    count_rows,
    fit_sample,
    sample_rows,
)
from priorfit.parallel import Backend, ProgressBar
from priorfit.tables import ReadOptions, TableSource, format_list, quote_value
from priorfit.tables.header import find_name_indices
from priorfit.tables.table import concatenate_batches

# The names that an error message lists.
_MAX_LISTED_NAMES = 10


@dataclass(frozen=True)
class Analysis:
    """The fit, and the stored outputs of the cells and of any contrast.

    Attributes
    ----------
    column_names : tuple of str
        The columns of `cells`, in the order of the input and without a reference.
    weights : dict or None
        The weights of the contrast, by column name.
    """

    fit: MultivariateFit
    column_names: tuple[str, ...]
    cells: MatrixStore
    contrast: MatrixStore | None
    weights: dict[str, float] | None


def load_model(options: MultivariateOptions) -> MultivariateFit | None:
    """Load the model of --model, if any."""
    if options.model is None:
        return None
    if not isinstance(model := load(options.model), MultivariateFit):
        raise InputError(f"{options.model} is not a joint model of several estimates for each unit")
    return model


def list_output_names(store: MatrixStore) -> list[str]:
    """Return the output columns in `store`, in their usual order."""
    return [name for name in COLUMN_ORDER if name in store.names]


def analyse_units(
    loaded: LoadedUnits,
    stores: tuple[ColumnStore, ColumnStore],
    saved_model: MultivariateFit | None,
    options: MultivariateOptions,
    progress: ProgressBar,
) -> Analysis:
    """Fit the units unless there is a `saved_model`, and write their outputs to `stores`."""
    names = loaded.column_names
    if saved_model is not None and saved_model.input_names is not None:
        saved_model = _adopt_spellings(saved_model, names)
    if saved_model is not None and saved_model.input_names is not None and options.is_long:
        # A condition that is absent from a long table is a missing cell of every unit.
        names = [*names, *(name for name in saved_model.input_names if name not in names)]
    settings: dict[str, Any] = {"columns": names, "correlation": _read_correlation(options, names)}
    if options.joint.reference is not None:
        settings["reference"] = _find_name("--reference", options.joint.reference, names)

    def iterate_blocks() -> Iterator[MultivariateNormal]:
        padding = [(0, 0), (0, len(names) - loaded.cells.width)]
        for block in loaded.cells.blocks:
            matrices: dict[str, Any] = {
                name: np.pad(loaded.cells.read_units(block, name), padding, constant_values=np.nan)
                for name in loaded.cells.names
            }
            yield MultivariateNormal(**matrices, **settings)

    # The template has no rows, so its sample size only records whether there is one.
    sample_size = None if options.sample_size is None else np.nan
    template = MultivariateNormal(
        np.zeros((0, len(names))), 1.0, sample_size=sample_size, **settings
    )
    if saved_model is None:
        result_names = [name for name in names if name != settings.get("reference")]
    else:
        if saved_model.adjustment.corrections and options.sample_size is None:
            raise UsageError(f"{options.model} was fitted with sample sizes: pass --sample-size")
        try:
            result_names = list(saved_model.posterior(template).column_names)
        except InputError as error:
            raise InputError(f"cannot apply {options.model}: {error}") from None
        if saved_model.input_names is None:
            if options.is_long:
                raise InputError(f"{options.model} has unnamed columns, so it needs a wide table")
            saved_model = replace(saved_model, input_names=tuple(names))
            result_names = list(saved_model.column_names)
    weights = _match_weights(options, result_names)
    progress.start_stage("Fitting")
    fit = saved_model or _fit_blocks(template, iterate_blocks(), loaded.cells.blocks[-1].stop)
    cells, contrast = MatrixStore(stores[0], len(result_names)), MatrixStore(stores[1], 1)
    cell_options = options
    if weights is not None:
        cell_options = replace(
            options, decisions=replace(options.decisions, threshold=None, top=None)
        )
    cell_writer = _OutputWriter(cells, loaded.cells.blocks, cell_options.decisions)
    contrast_writer = _OutputWriter(contrast, loaded.cells.blocks, options.decisions)
    log_likelihood = 0.0
    progress.start_stage("Computing posteriors", total=len(loaded.cells.blocks))
    for data in iterate_blocks():
        posterior = fit.posterior(data)
        cell_writer.add_block(
            posterior.map_cells(lambda p: compute_row_columns(p, cell_options, None))
        )
        if weights is not None:
            contrast_writer.add_block(
                compute_row_columns(posterior.compute_contrast(weights), options, None)
            )
        if options.save is not None:
            log_likelihood += fit.log_likelihood_of(data)
        progress.advance(1)
    cell_writer.finish()
    if weights is not None:
        contrast_writer.finish()
    if options.save is not None:
        fit = fit.without_rows(log_likelihood)
    return Analysis(fit, tuple(result_names), cells, None if weights is None else contrast, weights)


class _OutputWriter:
    """Stores each block's outputs, and then those that depend on the order of all blocks."""

    def __init__(self, store: MatrixStore, blocks: list[slice], decisions: DecisionOptions) -> None:
        store.set_blocks(blocks)
        self._store, self._decisions = store, decisions
        self._statistics: list[OrderStatistics] = []

    def add_block(self, matrices: Columns) -> None:
        columns = {name: values.ravel() for name, values in matrices.items()}
        unweighted = Normal(np.broadcast_to(0.0, len(columns["lfsr"])), 1.0)
        if self._store.partition_count == 1:
            columns |= compute_cumulative_rates(columns, unweighted)
        self._store.write_partition(len(self._statistics), columns)
        self._statistics.append(
            OrderStatistics.from_partition(columns, unweighted, self._decisions)
        )

    def finish(self) -> None:
        statistics = OrderStatistics.merge_partitions(self._statistics)
        statistics.write_columns(self._store, self._decisions, Backend())


def _fit_blocks(
    template: MultivariateNormal, blocks: Iterator[MultivariateNormal], unit_count: int
) -> MultivariateFit:
    probability = compute_sample_probability(unit_count, template.x.shape[1])
    samples, row_counts = [], np.zeros(2, np.intp)
    for index, data in enumerate(blocks):
        samples.append(sample_rows(data, index, probability))
        row_counts += count_rows(data)
    sample = np.concatenate(samples, axis=1)
    samples.clear()
    return fit_sample(template, sample, row_counts)


def _adopt_spellings(model: MultivariateFit, names: list[str]) -> MultivariateFit:
    """Rename each column of `model` that one of `names` spells in another case or spacing."""
    saved_names = model.input_names or ()
    matches = [find_name_indices(name, names) for name in saved_names]
    renamed = tuple(
        names[indices[0]] if len(indices) == 1 else name
        for name, indices in zip(saved_names, matches, strict=True)
    )
    return replace(model, input_names=renamed) if len(set(renamed)) == len(renamed) else model


def _find_name(option: str, name: str, names: list[str]) -> str:
    if len(indices := find_name_indices(name, names)) != 1:
        choices = format_list([quote_value(choice) for choice in names], _MAX_LISTED_NAMES)
        raise UsageError(f"{option} names {quote_value(name)}, but the choices are {choices}")
    return names[indices[0]]


def _match_weights(options: MultivariateOptions, names: list[str]) -> dict[str, float] | None:
    """Return the weights of --contrast by the names of the results' columns."""
    weights = options.parse_contrast()
    if isinstance(weights, dict):
        matched = {_find_name("--contrast", name, names): value for name, value in weights.items()}
        if len(matched) < len(weights):
            raise UsageError("--contrast names one column twice")
        return matched
    if weights is not None and len(weights) != len(names):
        raise UsageError(f"--contrast needs {len(names)} weights, not {len(weights)}")
    return None if weights is None else dict(zip(names, weights, strict=True))


def _read_correlation(options: MultivariateOptions, names: list[str]) -> Any:
    """Return --correlation as a number, or as a matrix in the order of `names`."""
    if (path := options.correlation_path) is None:
        return options.joint.correlation and parse_number(options.joint.correlation)
    try:
        with TableSource(path, ReadOptions()) as source, open_batches(source) as batches:
            table = concatenate_batches(list(itertools.islice(batches, len(names) + 1)))
        indices = [table.find_column_index(name) for name in names]
        if len(table) != len(names):
            raise InputError(f"it must have {len(names)} rows, but has {len(table):,}")
        matrix = np.column_stack([table.get_column_at(i).parse_numbers() for i in indices])
    except InputError as error:
        raise InputError(f"in the --correlation file {path}: {error}") from None
    # The rows are in the order of the file's columns; any other order is not symmetric.
    return matrix[np.argsort(np.argsort(indices))]
