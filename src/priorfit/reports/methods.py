"""The methods paragraph of a report. Each sentence is derived from the fits and the settings."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from priorfit import __version__
from priorfit.covariates.model import CovariateModel
from priorfit.covariates.predictor import Feature
from priorfit.data import SelectedNormal
from priorfit.data.base import EXCLUSION_REASONS, Data
from priorfit.families.base import Family
from priorfit.families.shared.scale_grid import ScaleGridFamily
from priorfit.fitting import Fit
from priorfit.posteriors import Posterior
from priorfit.posteriors.prior_uncertainty import CalibratedSource
from priorfit.reports import references
from priorfit.reports.formatting import format_level, format_row_count
from priorfit.reports.layout import Methods, Reference
from priorfit.reports.settings import ReportSettings

#: The first sentence of every methods paragraph.
INTRODUCTION = Methods(
    f"We estimated the true values by empirical Bayes ({references.ROBBINS_1956.citation}), using "
    f"priorfit {__version__}.",
    [references.ROBBINS_1956],
)
# Each description completes "Each row's ...".
_LIKELIHOOD_DESCRIPTIONS = {
    "normal": "estimate was modelled as normal around its true value, with its standard error",
    "student_t": "estimate was modelled as its true value plus its standard error times a "
    "Student t variable",
    "poisson": "count was modelled as Poisson, with a mean of its true rate times its exposure",
    "truncated_poisson": "count was modelled as Poisson, with a mean of its true rate times its "
    "exposure, truncated to the range that could be observed",
    "negative_binomial": "count was modelled as negative binomial, with a mean of its true rate "
    "times its exposure, and its stated dispersion",
    "gamma": "mean amount was modelled as gamma around its true mean, with its stated shape",
    "selected_normal": "estimate was modelled as normal around its true value, with its standard "
    "error, conditional on its selection by significance",
    "binomial": "number of successes was modelled as binomial, given its trials and its true "
    "proportion",
    "variance": "sample variance was modelled as its true variance times a chi-squared variable "
    "divided by its degrees of freedom",
}
_EXCLUSION_DESCRIPTIONS = {
    "missing": "with a missing value",
    "exact": "known exactly",
    "uninformative": "with no information",
    "weightless": "of weight 0",
}
_MAXIMUM_LIKELIHOOD = "fitted by maximum marginal likelihood"
_MINIMUM_DISTANCE = "the distribution, of any shape, whose marginal is closest to the data in"
# Each description completes "The prior was ...".
_FAMILY_DESCRIPTIONS: dict[str, tuple[str, Reference]] = {
    "auto": (
        "an average of parametric and nonparametric candidates, weighted by their approximate "
        "marginal likelihoods and by prior weights that favour simple candidates",
        references.HOETING_1999,
    ),
    "npmle": ("the nonparametric maximum likelihood estimate", references.KIEFER_WOLFOWITZ_1956),
    "smooth_npmle": (
        "the nonparametric maximum likelihood estimate among mixtures of kernels of one width",
        references.KIEFER_WOLFOWITZ_1956,
    ),
    "log_spline": (
        "a distribution whose log density is a natural cubic spline, fitted by penalised marginal "
        "likelihood",
        references.EFRON_2016,
    ),
    "unimodal": (
        f"a unimodal mixture of a point mass and uniform distributions, {_MAXIMUM_LIKELIHOOD}",
        references.STEPHENS_2017,
    ),
    "scale_mixture": (
        f"a mixture of a point mass and normal distributions centred on it, {_MAXIMUM_LIKELIHOOD}",
        references.STEPHENS_2017,
    ),
    "horseshoe": (f"a horseshoe distribution, {_MAXIMUM_LIKELIHOOD}", references.CARVALHO_2010),
    **{
        name: (
            f"a mixture of a point mass and {slab} distribution, {_MAXIMUM_LIKELIHOOD}",
            references.JOHNSTONE_SILVERMAN_2004,
        )
        for name, slab in [
            ("point_normal", "a normal"),
            ("point_laplace", "a Laplace"),
            ("point_exponential", "an exponential"),
            ("quasi_cauchy", "a quasi-Cauchy"),
        ]
    },
    **{
        name: (f"{distribution} distribution, {_MAXIMUM_LIKELIHOOD}", references.MORRIS_1983)
        for name, distribution in [
            ("normal", "a normal"),
            ("gamma", "a gamma"),
            ("beta", "a beta"),
            ("inverse_gamma", "an inverse gamma"),
        ]
    },
    **{
        name: (f"{_MINIMUM_DISTANCE} {distance} distance", references.WOLFOWITZ_1957)
        for name, distance in [
            ("hellinger", "Hellinger"),
            ("chi_squared", "chi-squared"),
            ("kolmogorov", "Kolmogorov"),
        ]
    },
}
_PRECISION_DESCRIPTIONS = {"log se": "the standard error", "log trials": "the number of trials"}


def cite_reference(clause: str, reference: Reference) -> Methods:
    """Return `clause` as a sentence that ends with the citation of `reference`."""
    return Methods(f"{clause} ({reference.citation}).", [reference])


def join_methods(parts: Iterable[Methods | None]) -> Methods:
    """Join sentences into one paragraph with its references, skipping None and repetitions."""
    sentences = [part for part in parts if part is not None]
    cited = [reference for sentence in sentences for reference in sentence.references]
    return Methods(" ".join(dict.fromkeys(sentence.text for sentence in sentences)), cited)


def describe_model(fits: Sequence[Fit], is_ratio: bool = False) -> Methods:
    """Describe the likelihood and the prior of one fit, or of one fit for each group."""
    description = "; or its ".join(
        _LIKELIHOOD_DESCRIPTIONS.get(name, f'observation was modelled by the "{name}" likelihood')
        for name in dict.fromkeys(fit.likelihood for fit in fits)
    )
    scale_clause = "Ratios were analysed as natural logarithms. " * is_ratio
    return join_methods(
        [
            INTRODUCTION,
            Methods(f"{scale_clause}Each row's {description}."),
            *(_describe_selection(fit) for fit in fits if fit.likelihood == SelectedNormal.name),
            _describe_training_rows(fits),
            describe_prior(fits),
        ]
    )


def describe_prior(fits: Sequence[Fit]) -> Methods:
    """Describe the corrections of the standard errors, the family and its dependence on rows."""
    # A caller may pass groups that were fitted with different families.
    families = list({repr(fit.family): fit.family for fit in fits}.values())
    subject = "The prior" if len(families) == 1 else "In some groups, the prior"
    parts = [
        *(_describe_family(family, fits[0].likelihood, subject) for family in families),
        *_iterate_dependence(fits),
        *_iterate_error_corrections(fits),
    ]
    if failure_count := sum(not fit.converged for fit in fits):
        scope = _format_scope(failure_count, len(fits))
        parts.append(Methods(f"The optimiser did not converge{scope}."))
    return join_methods(parts)


def describe_inference(posterior: Posterior, settings: ReportSettings) -> Methods:
    """Describe the estimates, the intervals and the decisions."""
    decisions, level = settings.decisions, format_level(settings.level)
    estimates = "exponentiated posterior means" if settings.scale.is_ratio else "posterior means"
    text = f"We report {estimates} and {level} posterior intervals"
    if isinstance(posterior.source, CalibratedSource):
        text += ", which were adjusted for the estimation error of the prior."
    else:
        text += ", with the prior taken as known."
    parts = [Methods(text)]
    if settings.null is not None:
        clause = "Evidence for the direction of an effect, with a null of "
        clause += f"{settings.format_null()}, was measured by the local false sign rate"
        parts.append(cite_reference(clause, references.STEPHENS_2017))
    if decisions.fsr is not None:
        text = f"Rows with an s-value of at most {decisions.fsr:g} were declared discoveries."
        parts.append(Methods(text))
    if decisions.fdr is not None:
        clause = f"Rows with a q-value of at most {decisions.fdr:g} were declared discoveries"
        parts.append(cite_reference(clause, references.STOREY_2003))
    if decisions.threshold is not None:
        limit = settings.format_constant(decisions.threshold)
        limit = f"log({limit})" if settings.scale.is_ratio else limit
        clause = f"A row was selected to ship if its posterior mean exceeded {limit}, which "
        clause += "minimises the expected loss when loss is linear in the true value"
        parts.append(cite_reference(clause, references.AZEVEDO_2020))
    if decisions.top is not None:
        parts.append(Methods(f"The top {decisions.top:,} were selected by posterior mean."))
    if decisions.ranks:
        clause = f"Ranks are posterior expected ranks, with approximate {level} intervals"
        parts.append(cite_reference(clause, references.LAIRD_LOUIS_1989))
    return join_methods(parts)


def _describe_selection(fit: Fit) -> Methods:
    threshold, sides, probability = (float(fit.settings[name]) for name in SelectedNormal.settings)
    statistic = "|z|" if sides == 2 else "z"
    clause = f"Rows with {statistic} below {threshold:.4g} were taken to be "
    if probability:
        clause += f"{probability:.3g} times as likely to be included as the others"
    else:
        clause += "absent"
    clause += ", so the prior describes the selected rows only"
    return cite_reference(clause, references.ANDREWS_KASY_2019)


def _describe_training_rows(fits: Sequence[Fit]) -> Methods:
    census = sum((Counter(fit.census) for fit in fits), Counter[str]())
    text = "The distribution of the true values (the prior) was estimated from "
    text += format_row_count(census["fitted"])
    if len(fits) > 1:
        text += f", separately in each of {len(fits):,} groups"
    if exclusions := [
        f"{census[reason]:,} {_EXCLUSION_DESCRIPTIONS[reason]}"
        for reason in EXCLUSION_REASONS
        if census[reason]
    ]:
        text += f", after excluding {_join_words(exclusions)}"
    return Methods(f"{text}.")


def _describe_family(family: Family, likelihood: str, subject: str) -> Methods:
    options = ", ".join(_iterate_changed_options(family))
    suffix = f", with the options {options}" if options else ""
    if family.name not in _FAMILY_DESCRIPTIONS:
        return Methods(f'{subject} was fitted in the family "{family.name}"{suffix}.')
    description, reference = _FAMILY_DESCRIPTIONS[family.name]
    if isinstance(family, ScaleGridFamily) and _has_null_penalty(family, likelihood):
        description += " with a penalty that favours the point mass"
    return Methods(f"{subject} was {description} ({reference.citation}){suffix}.", [reference])


def _has_null_penalty(family: ScaleGridFamily, likelihood: str) -> bool:
    """Return whether `null_weight` exceeds 1, as it does by default for a fixed mode."""
    if family.null_weight is not None:
        return family.null_weight > 1
    if family.mode is None:
        return Data.registry[likelihood].default_null is not None
    return family.mode != "estimate"


def _iterate_changed_options(family: Family) -> Iterator[str]:
    """Yield each option that differs from its default. A grid or a prior is not spelled out."""
    for field in dataclasses.fields(family):
        value = getattr(family, field.name)
        if not isinstance(value, str | int | float | None):
            yield f"{field.name} given"
        elif value != field.default:
            yield f"{field.name}={value}"


def _iterate_error_corrections(fits: Sequence[Fit]) -> Iterator[Methods]:
    models = [fit.error_model for fit in fits if fit.error_model is not None]
    if count := sum(bool(model.rounding_step) for model in models):
        scope = _format_scope(count, len(fits))
        yield Methods(f"Standard errors were increased to allow for rounding{scope}.")
    if count := sum(model.has_shared_noise for model in models):
        yield Methods(
            "Standard errors that were a function of the estimate were re-evaluated at a pilot "
            f"estimate of the true value{_format_scope(count, len(fits))}."
        )
    if count := sum(
        any(noise.variance_prior is not None for noise in model.noise_models) for model in models
    ):
        clause = "Noisy standard errors were moderated under a mixture of inverse gamma "
        clause += f"distributions{_format_scope(count, len(fits))}"
        yield cite_reference(clause, references.SMYTH_2004)


def _iterate_dependence(fits: Sequence[Fit]) -> Iterator[Methods]:
    models = [fit.dependence for fit in fits if fit.dependence is not None]
    clauses = [
        f"its {part} varied with {_join_words(names)}"
        for part, attribute in [
            ("location", "location"),
            ("scale", "scale"),
            ("proportion of nulls", "null_logit"),
        ]
        if (names := _list_term_names(models, attribute))
    ]
    if clauses:
        scope = _format_scope(len(models), len(fits))
        yield Methods(f"The prior differed between rows{scope}: {'; '.join(clauses)}.")


def _list_term_names(models: Sequence[CovariateModel], attribute: str) -> list[str]:
    has_spline: dict[str, bool] = {}
    for model in models:
        for term in getattr(model, attribute).terms:
            name = f'"{term.column}"'
            if term.column not in model.columns:
                default_name = f"the {term.column.removeprefix('log ')}"
                name = _PRECISION_DESCRIPTIONS.get(term.column, default_name)
            is_spline = isinstance(term, Feature) and term.form == "spline"
            has_spline[name] = has_spline.get(name, False) or is_spline
    return [name + " (by a spline)" * is_spline for name, is_spline in has_spline.items()]


def _format_scope(count: int, group_count: int) -> str:
    return "" if count == group_count else f" in {count:,} of the groups"


def _join_words(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
