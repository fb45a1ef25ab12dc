"""Exception and warning classes."""


class InputError(ValueError):
    """An argument or input file is invalid. The message names the cause.

    Examples
    --------
    >>> import priorfit as pf
    >>> try:
    ...     pf.Normal([1.0, 2.0], se=[1.0, -1.0])
    ... except pf.InputError as error:
    ...     print(error)
    se must not be negative, but row 1 has -1.0
    """


class RowError(InputError):
    """An argument has an invalid value.

    Attributes
    ----------
    argument : str
        The name of the argument.
    row : int or None
        The zero-based index of the first invalid row, or None for a scalar argument.
    value : object
        The invalid value.
    requirement : str
        The violated requirement, such as "must be finite".
    """

    def __init__(self, argument: str, row: int | None, value: object, requirement: str) -> None:
        super().__init__(argument, row, value, requirement)
        self.argument = argument
        self.row = row
        self.value = value
        self.requirement = requirement

    def __str__(self) -> str:
        subject = "it is" if self.row is None else f"row {self.row} has"
        return f"{self.argument} {self.requirement}, but {subject} {self.value!r}"


class MissingRowsWarning(UserWarning):
    """Rows with a missing value were excluded from the fit.

    Examples
    --------
    >>> import warnings
    >>> import priorfit as pf
    >>> with warnings.catch_warnings(action="ignore", category=pf.MissingRowsWarning):
    ...     pf.fit(pf.Normal([-2.0, 8.0, None], se=3), "normal").n_fitted
    2
    """


class ConvergenceWarning(UserWarning):
    """A fit stopped before it met its convergence criterion.

    Examples
    --------
    Raise an exception instead of the warning:

    >>> import warnings
    >>> import priorfit as pf
    >>> with warnings.catch_warnings(action="error", category=pf.ConvergenceWarning):
    ...     pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal").converged
    True
    """


class WeightsWarning(InputError, UserWarning):
    """The weights are proportions that sum to 1, but a fit requires frequencies.

    It is always raised as an error. It derives from `UserWarning` so that it is a valid category
    in a warning filter.

    Examples
    --------
    >>> import priorfit as pf
    >>> try:
    ...     pf.fit(pf.Normal([-2.0, 1.0, 8.0], se=3, weights=[0.2, 0.3, 0.5]), "normal")
    ... except pf.WeightsWarning:
    ...     print("multiply the weights by the number of units")
    multiply the weights by the number of units
    """


def format_missing_extra(subject: str, extra: str) -> str:
    """Format the error message for `subject`, which needs an `extra` that is not installed."""
    return (
        f"{subject} needs the extra '{extra}': in priorfit's source directory, run "
        f'pip install ".[{extra}]"'
    )
