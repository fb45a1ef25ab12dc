"""Loading a model of any kind. Each decoder is imported only if the file needs it."""

import os
from typing import Any

from priorfit.errors import InputError
from priorfit.fitting import GroupedFit
from priorfit.fitting.loading import decode_fit, decode_univariate_model, read_model
from priorfit.fitting.serialisation.document import Record


def load(path: str | os.PathLike[str]) -> Any:
    """Load the model that a `save` method or the option ``--save`` wrote.

    Parameters
    ----------
    path : str or path-like
        A model file of any format version up to the current one.

    Returns
    -------
    Fit, MultivariateFit, UnitFit or ArmsFit
        A model of the class that was saved. A `UnitFit` holds its units. The others hold no rows,
        so pass data to their `posterior` method.

    Raises
    ------
    InputError
        If the file is damaged, has a newer format version, or holds a fit for each group.

    Examples
    --------
    >>> import tempfile
    >>> import priorfit as pf
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").save(f"{directory}/model.json")
    ...     fit = pf.load(f"{directory}/model.json")
    >>> fit.posterior(pf.Normal([8.0], se=3)).mean().round(2)
    array([6.2])
    """
    model = read_model(path, _decode_model)
    if isinstance(model, GroupedFit):
        raise InputError(f"{path} holds a fit for each {model.by!r}: open it with pf.load_groups")
    return model


def _decode_model(document: Record) -> Any:
    if "units" in document.entries:
        from priorfit.models.units import decode_unit_fit

        return decode_unit_fit(document.get_record("units"), decode_fit)
    if "multivariate" in document.entries:
        from priorfit.multivariate.model import decode_multivariate_fit

        return decode_multivariate_fit(document.get_record("multivariate"))
    if "arms" in document.entries:
        from priorfit.models.arms.model import decode_arms_fit

        return decode_arms_fit(document, decode_fit)
    return decode_univariate_model(document)
