"""`priorfit regret`: its options and help. `run.py` runs it."""

from typing import Annotated, Literal

from cyclopts import Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import FLAG, NUMBER, PATH

USAGE = "priorfit regret --model MODEL --prior PRIOR ... | --theorems"

_MULTIPLE_VALUES = Parameter(consume_multiple=True, negative="", show_default=False)
# The smallest valid value of each option. A standard error needs two repeats.
_MINIMUM_VALUES = {"repeats": 2, "seed": 0, "workers": 1}


def regret(
    *,
    model: Literal["normal", "poisson"] | None = None,
    prior: Annotated[str | None, Parameter(metavar="PRIOR")] = None,
    rules: Annotated[list[str] | None, _MULTIPLE_VALUES, Parameter(metavar="RULE")] = None,
    n: Annotated[list[str] | None, _MULTIPLE_VALUES, NUMBER] = None,
    theorems: Annotated[bool, FLAG] = False,
    repeats: Annotated[int, NUMBER] = 50,
    seed: Annotated[int, NUMBER] = 0,
    workers: Annotated[int | None, NUMBER] = None,
    plot: Annotated[str | None, PATH] = None,
) -> None:
    """Simulate the regret of rules relative to an oracle that knows the prior.

    Prints each rule's total regret: its squared error summed over n rows, minus the oracle's.

    Parameters
    ----------
    model
        One observation of each true value: normal with standard error 1, or a Poisson count.
    prior
        Such as 'gamma(2, 1)', 'uniform(low=0, high=2)' or '0.9*point(0) + 0.1*normal(0, 3)'.
        Also exponential, laplace, beta, inverse_gamma and 'discrete([0, 4], [3, 1])'.
    rules
        Rules or families, such as robbins, james_stein, npmle, auto, 'soft(2)' or 'npmle(lower=0)'.
    n
        Numbers of rows, such as 100 1e4. 1e2..1e6 is every tenfold step. The default is 1e2..1e4.
    theorems
        Instead show Robbins' exact regret, the lower bound and the rules between, up to 1e9 counts.
    repeats
        Data sets to simulate for each n.
    seed
        The same seed gives the same result, with any number of workers.
    workers
        Processes to use. The default is one for each core.
    plot
        Draw regret against n in this PNG, SVG or PDF file.
    """
    if theorems and (prior is not None or model == "normal"):
        raise UsageError("--theorems chooses its own priors, for counts: omit --prior and --model")
    if not theorems and (model is None or prior is None):
        raise UsageError(
            "give --model and --prior, as in --model poisson --prior 'gamma(2, 1)'; or --theorems"
        )
    for name, value in {"repeats": repeats, "seed": seed, "workers": workers}.items():
        if value is not None and value < _MINIMUM_VALUES[name]:
            raise UsageError(
                f"--{name} must be at least {_MINIMUM_VALUES[name]}, but it is {value}"
            )

    from priorfit.cli.regret.run import SimulationSettings, run_comparison, run_theorems

    settings = SimulationSettings(repeats=repeats, rng=seed, workers=workers)
    if model is None or prior is None:
        run_theorems(rules, n, settings, plot)
    else:
        run_comparison(model, prior, rules, n, settings, plot)
