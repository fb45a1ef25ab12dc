"""Parsing of the priors, rules and sample sizes in options. The text is never executed."""

import ast
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from priorfit import priors, rules
from priorfit.cli.messages import UsageError
from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.validation import validate_integer

_PRIOR_FACTORIES: dict[str, Callable[..., priors.Prior]] = {
    "beta": priors.Beta,
    "discrete": priors.Discrete,
    "exponential": lambda scale=1.0, loc=0.0: priors.Exponential(loc, scale),
    "gamma": priors.Gamma,
    "inverse_gamma": priors.InverseGamma,
    "laplace": priors.Laplace,
    "normal": priors.Normal,
    "point": lambda at=0.0: priors.Discrete([at]),
    "uniform": priors.Uniform,
}
# A rule with parameters is a class whose name is in lower case.
_RULE_CLASSES = {
    name: rule for name, rule in vars(rules).items() if isinstance(rule, type) and name.islower()
}


def parse_prior(text: str) -> priors.Prior:
    """Parse a named prior, or a weighted sum of named priors.

    >>> print(parse_prior("3*point(0) + normal(sd=2)"))
    0.75 x (all mass at 0) + 0.25 x (Normal(mean=0, sd=2))
    """
    with _report_option_errors("--prior", text):
        weights, components = zip(*_parse_mixture_terms(_parse_expression(text)), strict=True)
        return components[0] if len(components) == 1 else priors.Mixture(components, weights)


def parse_rules(texts: list[str]) -> dict[str, Any]:
    """Parse rule names and calls of rules or families, keyed by their text.

    >>> parse_rules(["robbins,soft(2)"])
    {'robbins': 'robbins', 'soft(2)': soft(threshold=2.0, sides=2)}
    """
    factories = _RULE_CLASSES | Family.registry
    parsed_rules = {}
    for text in texts:
        with _report_option_errors("--rules", text):
            tree = _parse_expression(text)
            for node in tree.elts if isinstance(tree, ast.Tuple) else [tree]:
                name = ast.unparse(node)
                if isinstance(node, ast.Name) and (name in rules.names() or name not in factories):
                    rules.resolve(name)
                    parsed_rules[name] = name
                else:
                    parsed_rules[name] = _evaluate_call(node, factories)
    return parsed_rules


def parse_sizes(texts: list[str]) -> list[int]:
    """Parse integers, and ranges that expand in tenfold steps.

    >>> parse_sizes(["30", "1e2..5e3"])
    [30, 100, 1000, 5000]
    """
    sizes = []
    for text in filter(None, ",".join(texts).split(",")):
        with _report_option_errors("--n", text):
            try:
                bounds = [float(bound) for bound in text.split("..", 1)]
            except ValueError:
                raise InputError(
                    "write a number such as 1e4, or a range such as 1e2..1e6"
                ) from None
            low, high = validate_integer("n", bounds[0]), validate_integer("n", bounds[-1])
            if low > high:
                raise InputError("a range must increase")
            size = low
            while size < high:
                sizes.append(size)
                size *= 10
            sizes.append(high)
    return sizes


@contextmanager
def _report_option_errors(option: str, text: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RecursionError) as error:
        raise UsageError(f"{option} {text!r}: {error}") from None


def _parse_expression(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise InputError("write a name and its numbers in quotes, such as 'gamma(2, 1)'") from None


def _parse_mixture_terms(node: ast.expr) -> list[tuple[Any, priors.Prior]]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _parse_mixture_terms(node.left) + _parse_mixture_terms(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [(_evaluate_literal(node.left), _evaluate_call(node.right, _PRIOR_FACTORIES))]
    return [(1.0, _evaluate_call(node, _PRIOR_FACTORIES))]


def _evaluate_call(node: ast.expr, factories: Mapping[str, Callable[..., Any]]) -> Any:
    """Build the object for `name` or `name(arguments)`."""
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name = ast.unparse(call.func)
    if name.lower() not in factories:
        raise InputError(f"{name} is not one of {', '.join(sorted(factories))}")
    factory = factories[name.lower()]
    arguments = [_evaluate_literal(argument) for argument in call.args]
    options = {str(option.arg): _evaluate_literal(option.value) for option in call.keywords}
    signature = inspect.signature(factory)
    try:
        signature.bind(*arguments, **options)
        return factory(*arguments, **options)
    except TypeError as error:
        raise InputError(f"{name} takes ({', '.join(signature.parameters)}): {error}") from None


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a number, a list, or an identifier, which is treated as a string."""
    if isinstance(node, ast.Name):
        return node.id
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise InputError(f"{ast.unparse(node)} is not a number, a list or a word") from None
