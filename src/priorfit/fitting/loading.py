"""Loading fits from model files. Nothing in a file is executed, and every value is validated."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from priorfit.data.base import EXCLUSION_REASONS, Data
from priorfit.errors import InputError
from priorfit.fitting.groups import GroupedFit
from priorfit.fitting.model import Fit
from priorfit.fitting.serialisation import records
from priorfit.fitting.serialisation.document import Record, migrate_fit_record, read_document
from priorfit.priors import Prior

Model = TypeVar("Model")

# The entry that identifies each other kind of model document.
_OTHER_MODEL_DESCRIPTIONS = {
    "arms": "arms that share a control, and not of independent rows",
    "multivariate": "several columns, and not of one",
    "units": "raw observations, which priorfit shrink-units applies",
}


def load_groups(path: str | os.PathLike[str]) -> GroupedFit:
    """Load the fits that `GroupedFit.save` or ``priorfit shrink --by ... --save`` wrote.

    Parameters
    ----------
    path : str or path-like
        A model file of any format version up to the current one.

    Returns
    -------
    GroupedFit
        A mapping from each group's label, as text, to its `Fit`.

    Raises
    ------
    InputError
        If the file is damaged, has a newer format version, or holds a single fit.

    Examples
    --------
    >>> import tempfile
    >>> import priorfit as pf
    >>> data = pf.Normal([-2.0, 8.0, 18.0, 28.0], se=3)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pf.fit_groups(data, ["a", "a", "b", "b"], "normal").save(f"{directory}/model.json")
    ...     fits = pf.load_groups(f"{directory}/model.json")
    >>> round(fits["b"].prior.mean(), 2)
    23.0
    """
    model = load_any(path)
    if isinstance(model, Fit):
        raise InputError(f"{path} holds one fit and no groups: open it with pf.load")
    return model


def load_any(path: str | os.PathLike[str]) -> Fit | GroupedFit:
    """Load a single or a grouped fit, whichever the file at `path` holds."""
    return read_model(path, decode_univariate_model)


def read_model(path: str | os.PathLike[str], decode_model: Callable[[Record], Model]) -> Model:
    """Apply `decode_model` to the document at `path`. Any failure names the file."""
    try:
        return decode_model(read_document(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        reason = f"it is not valid JSON ({error})"
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        reason = str(error)
    raise InputError(f"cannot load the model {path}: {reason}")


def decode_univariate_model(document: Record) -> Fit | GroupedFit:
    """Decode the single or grouped fit of `document`."""
    for key in document.entries.keys() & _OTHER_MODEL_DESCRIPTIONS:
        raise InputError(f"it is a model of {_OTHER_MODEL_DESCRIPTIONS[key]}")
    if "groups" not in document.entries:
        return decode_fit(document.get_record("fit"))
    groups = document.get_record("groups")
    fits = {label: decode_fit(groups.get_record(label)) for label in groups.entries}
    return GroupedFit(document.get_value("by", str), fits)


def decode_fit(record: Record) -> Fit:
    """Invert `Fit.record`, for a `record` at any depth of a file of any format version."""
    record = migrate_fit_record(record)
    likelihood = record.get_registered_class("likelihood", Data.registry).name
    error_model = record.decode_optional("error_model", records.decode_error_model)
    if error_model is not None and likelihood not in records.CORRECTED_LIKELIHOODS:
        raise InputError(f"the likelihood {likelihood!r} cannot have an error_model")
    likelihoods = [likelihood] if error_model is None else records.CORRECTED_LIKELIHOODS
    row_counts, settings = record.get_record("rows"), record.get_record("settings")
    fit = Fit(
        prior=records.decode_prior(record, "prior"),
        family=records.decode_family(record.get_record("family")),
        likelihood=likelihood,
        converged=record.get_value("converged", bool),
        gap=record.get_number("gap") if record.has_value("gap") else None,
        census={key: row_counts.get_value(key, int) for key in ("fitted", *EXCLUSION_REASONS)},
        settings={key: settings.get_value(key, str) for key in settings.entries},
        doubt=record.decode_optional("doubt", records.decode_prior_uncertainty),
        notes=record.get_strings("notes"),
        dependence=record.decode_optional(
            "dependence", partial(records.decode_covariate_model, likelihoods=likelihoods)
        ),
        error_model=error_model,
        roundoff_se=record.get_number("roundoff_se"),
    )
    _validate_supports(fit)
    return fit.without_rows(record.get_number("log_likelihood"))


def _validate_supports(fit: Fit) -> None:
    """Raise if a prior of `fit` has mass outside the parameter space of its likelihood."""
    model, (min_theta, max_theta) = fit.dependence, Data.registry[fit.likelihood].support
    priors: list[Prior | None] = [fit.prior]
    if model is not None:
        priors += [model.base_prior, model.guard.non_null_prior if model.guard else None]
    if uncertainty := model.prior_uncertainty if model else fit.doubt:
        priors += [uncertainty.blurred, uncertainty.guard, *uncertainty.guard_table.priors]
    for prior in filter(None, priors):
        low, high = prior.support()
        if low < min_theta or high > max_theta:
            raise InputError(
                f"a prior from {low:g} to {high:g} cannot be for {fit.likelihood} data"
            )
