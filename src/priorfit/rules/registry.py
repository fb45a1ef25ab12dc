"""Lookup of rules by name, and conversion of families, priors and fits to rules."""

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.fitting import Fit
from priorfit.priors import Prior
from priorfit.rules.base import Rule
from priorfit.rules.bayes import james_stein, posterior_mean, posterior_median
from priorfit.rules.frequency_ratios import robbins, robbins_add_one, robbins_monotone
from priorfit.rules.streams import sequential
from priorfit.rules.thresholds import fdr, sure, universal
from priorfit.rules.tweedie_formula import gmleb, tweedie

_LOCATION_LIKELIHOODS = ("normal", "student_t")
# Each rule that needs no argument, with the likelihoods that it accepts.
_NAMED_RULES: dict[str, tuple[Rule, tuple[str, ...]]] = {
    "fdr": (fdr(), _LOCATION_LIKELIHOODS),
    "gmleb": (gmleb(), ("normal",)),
    "james_stein": (james_stein(), ("normal",)),
    "posterior_mean": (posterior_mean(), tuple(Data.registry)),
    "posterior_median": (posterior_median(), _LOCATION_LIKELIHOODS),
    "robbins": (robbins, ("poisson",)),
    "robbins_add_one": (robbins_add_one, ("poisson",)),
    "robbins_monotone": (robbins_monotone, ("poisson",)),
    "sequential_robbins": (sequential("robbins"), ("poisson",)),
    "sure": (sure(), _LOCATION_LIKELIHOODS),
    "tweedie": (tweedie(), ("normal",)),
    "tweedie_polynomial": (tweedie("polynomial"), ("normal",)),
    "tweedie_sinc": (tweedie("sinc"), ("normal",)),
    "universal": (universal(), _LOCATION_LIKELIHOODS),
}


def names(model: str | None = None) -> list[str]:
    """List the rule and family names that `resolve` accepts.

    Parameters
    ----------
    model : str, optional
        Name of a likelihood, such as "poisson". By default the names for all are listed.

    Returns
    -------
    list of str
        The names in alphabetical order, without those of the sequential families.

    Examples
    --------
    >>> "robbins" in names("poisson"), "robbins" in names("normal"), "npmle" in names("normal")
    (True, False, True)
    """
    if model is not None and not (isinstance(model, str) and model in Data.registry):
        raise InputError(f"model must be one of {', '.join(sorted(Data.registry))}, not {model!r}")
    likelihoods_by_name = {name: family.likelihoods for name, family in Family.registry.items()}
    likelihoods_by_name |= {name: likelihoods for name, (_, likelihoods) in _NAMED_RULES.items()}
    return sorted(
        name
        for name, likelihoods in likelihoods_by_name.items()
        if not (model and likelihoods) or model in likelihoods
    )


def resolve(rule: str | Family | Prior | Fit | Rule | type) -> Rule:
    """Convert a rule specification to a callable from data to estimates.

    Parameters
    ----------
    rule : str, Family, Prior, Fit, callable or type
        A rule's name gives that rule. A family (by name or object), a prior or a fit gives its
        posterior mean, and a family's name with the prefix `sequential_` its sequential rule.
        A class is instantiated with default options. Any other callable is returned unchanged.

    Returns
    -------
    callable
        The rule.

    Raises
    ------
    InputError
        If the name is unknown, the class has required arguments, or `rule` has another type.

    Examples
    --------
    >>> import priorfit as pf
    >>> resolve("normal")(pf.Normal([-2.0, 8.0], se=3)).round(2)
    array([-0.2,  6.2])
    >>> resolve("robbins") is pf.rules.robbins
    True
    """
    if isinstance(rule, str):
        if rule in _NAMED_RULES:
            return _NAMED_RULES[rule][0]
        if rule in Family.registry:
            return posterior_mean(rule)
        if (family := rule.removeprefix("sequential_")) in Family.registry:
            return sequential(family)
        raise InputError(f"unknown rule {rule!r}: choose from {', '.join(names())}")
    if isinstance(rule, type):
        try:
            instance = rule()
        except TypeError as error:
            raise InputError(f"the rule {rule.__name__} needs arguments: {error}") from None
        return resolve(instance)
    if isinstance(rule, Family | Prior | Fit):
        return posterior_mean(rule)
    if not callable(rule):
        raise InputError(
            f"rule must be a name, a family, a prior, a fit or a function of data, not {rule!r}"
        )
    return rule
