"""Point estimators. A rule is any callable from data to an array of estimates."""

from priorfit.models.moderated_t import ModeratedT, moderated_t
from priorfit.rules.base import Rule, counts_only
from priorfit.rules.bayes import james_stein, posterior_mean, posterior_median
from priorfit.rules.frequency_ratios import robbins, robbins_add_one, robbins_monotone
from priorfit.rules.registry import names, resolve
from priorfit.rules.rowwise import RowRule, max_entropy
from priorfit.rules.species import good_toulmin, new_species
from priorfit.rules.streams import sequential
from priorfit.rules.thresholds import fdr, firm, garrote, hard, soft, sure, universal
from priorfit.rules.tweedie_formula import gmleb, tweedie

__all__ = [
    "ModeratedT",
    "RowRule",
    "Rule",
    "counts_only",
    "fdr",
    "firm",
    "garrote",
    "gmleb",
    "good_toulmin",
    "hard",
    "james_stein",
    "max_entropy",
    "moderated_t",
    "names",
    "new_species",
    "posterior_mean",
    "posterior_median",
    "resolve",
    "robbins",
    "robbins_add_one",
    "robbins_monotone",
    "sequential",
    "soft",
    "sure",
    "tweedie",
    "universal",
]
