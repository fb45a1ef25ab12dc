"""Gaussian message passing on a tree of nested random effects, in time linear in its size.

Every message carries the means of the design's columns beside that of the response. One upward
pass therefore gives the generalised least squares equations and the restricted likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats, Indices

# The smallest value of 1 - leverage. A node that alone determines a coefficient has leverage 1,
# and this gives it a finite cavity variance.
_MIN_LEVERAGE_COMPLEMENT = 1e-9


class Messages(NamedTuple):
    """The Gaussian likelihood that each node's descendants give for the node's value."""

    precisions: Floats
    #: Of shape (coefficient_count + 1, node_count): the intercept, the terms, then the response.
    means: Floats
    #: The precision-weighted cross products of the contrasts within the nodes.
    scatter: Floats
    #: The log determinant of the descendants' covariance, up to a constant.
    log_determinant: float = 0.0

    def add_variance(self, variance: float) -> "Messages":
        """Return the messages after an independent effect of this `variance` is integrated out."""
        if not variance:
            return self
        ratios = 1 + variance * self.precisions
        log_determinant = self.log_determinant + float(np.log(ratios).sum())
        return Messages(self.precisions / ratios, self.means, self.scatter, log_determinant)

    def merge_siblings(self, parents: Indices) -> "Messages":
        """Return the product of the messages that have each of the `parents`."""
        totals = sum_by_parent(self.precisions, parents)
        weighted = self.means * self.precisions
        means = divide_sums(sum_by_parent(weighted, parents), totals)
        deviations = self.means - means.take(parents, axis=1)
        scatter = self.scatter + (deviations * self.precisions) @ deviations.T
        return Messages(totals, means, scatter, self.log_determinant)

    def replace_response(self, precisions: Floats, response: Floats) -> "Messages":
        """Return messages with the same design, but other `precisions` and `response`."""
        return Messages(precisions, np.vstack([self.means[:-1], response]), self.scatter)


class Gaussians(NamedTuple):
    """A normal distribution for each node.

    Conditional on the coefficients, `means` has a row for each row of `Messages.means`, and
    `Regression.compute_residuals` reduces it to the mean.
    """

    means: Floats
    variances: Floats


class Regression(NamedTuple):
    """The generalised least squares estimate, and the terms of -2 restricted log-likelihood."""

    coefficients: Floats
    covariance: Floats
    deviance: float
    log_determinant: float

    def compute_residuals(self, columns: Floats) -> Floats:
        """Return the last row of `columns` minus the other rows times the coefficients."""
        return columns[-1] - self.coefficients @ columns[:-1]

    def compute_covariances(self, first: Floats, second: Floats) -> Floats:
        """Return the covariance of the linear forms in each column of `first` and `second`."""
        return np.einsum("kn,kn->n", self.covariance @ first, second)


class TreeSolution(NamedTuple):
    """The result of `Tree.solve`."""

    regression: Regression
    #: For each node of the lowest level, the sum of its ancestors' effects given all other nodes.
    cavities: Gaussians
    #: For each higher level, the posterior of the sum of a node's and its ancestors' effects.
    posteriors: list[Gaussians]

    def compute_locations(self, messages: Messages) -> Gaussians:
        """Predict each response without its own message, allowing for the coefficients' error."""
        regression, precisions = self.regression, messages.precisions
        innovations = messages.means - self.cavities.means
        errors = regression.compute_covariances(innovations[:-1], innovations[:-1])
        leverages = errors * precisions / (1 + precisions * self.cavities.variances)
        complements = np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT)
        return Gaussians(
            messages.means[-1] - regression.compute_residuals(innovations) / complements,
            self.cavities.variances + errors / complements,
        )


@dataclass(frozen=True, eq=False)
class Tree:
    """The parent of each node in each level, from the lowest. The last level's parent is 0."""

    parents: Sequence[Indices]
    #: The precision of a zero-mean normal prior on each coefficient.
    ridge: float = 0.0

    def fit_regression(self, messages: Messages, variances: Sequence[float]) -> Regression:
        """Estimate the coefficients, given the `variances` of the levels above the lowest."""
        return self._solve_root(self._pass_up(messages, variances)[-1])

    def solve(self, messages: Messages, variances: Sequence[float]) -> TreeSolution:
        """Pass messages up and down. Those of the lowest level include its own variance."""
        upward = self._pass_up(messages, variances)
        cavities = Gaussians(np.zeros((len(messages.means), 1)), np.zeros(1))
        posteriors: list[Gaussians] = []
        for parents, children, variance in reversed(
            list(zip(self.parents, upward, [*variances, 0.0], strict=True))
        ):
            prior = Gaussians(cavities.means, cavities.variances + variance)
            information = children.means * children.precisions
            precision_sums = sum_by_parent(children.precisions, parents)
            information_sums = sum_by_parent(information, parents)
            posteriors.insert(0, condition_gaussians(prior, precision_sums, information_sums))
            cavities = condition_gaussians(
                Gaussians(prior.means.take(parents, axis=1), prior.variances[parents]),
                precision_sums[parents] - children.precisions,
                information_sums.take(parents, axis=1) - information,
            )
        return TreeSolution(self._solve_root(upward[-1]), cavities, posteriors[:-1])

    def _pass_up(self, messages: Messages, variances: Sequence[float]) -> list[Messages]:
        upward = [messages]
        for parents, variance in zip(self.parents[:-1], variances, strict=True):
            upward.append(upward[-1].merge_siblings(parents).add_variance(variance))
        return upward

    def _solve_root(self, messages: Messages) -> Regression:
        products = messages.scatter + (messages.means * messages.precisions) @ messages.means.T
        gram = products[:-1, :-1] + self.ridge * np.eye(len(products) - 1)
        scales = np.sqrt(np.diag(gram))
        scaled_gram = gram / scales / scales[:, None]
        covariance = np.linalg.inv(scaled_gram) / scales / scales[:, None]
        coefficients = covariance @ products[:-1, -1]
        log_determinant = np.linalg.slogdet(scaled_gram)[1] + 2 * np.log(scales).sum()
        deviance = products[-1, -1] - coefficients @ products[:-1, -1]
        return Regression(
            coefficients, covariance, deviance, log_determinant + messages.log_determinant
        )


def condition_gaussians(prior: Gaussians, precisions: Floats, information: Floats) -> Gaussians:
    """Multiply `prior` by a likelihood with these `precisions` and precision-weighted means."""
    ratios = 1 + prior.variances * np.maximum(precisions, 0)
    return Gaussians(
        (prior.means + prior.variances * information) / ratios, prior.variances / ratios
    )


def sum_by_parent(values: Floats, parents: Indices, parent_count: int = 0) -> Floats:
    """Sum the last axis of `values` over the nodes that have each of the `parents`."""
    sums = [np.bincount(parents, row, parent_count) for row in np.atleast_2d(values)]
    return np.array(sums, dtype=float).reshape(*values.shape[:-1], -1)


def divide_sums(sums: Floats, totals: Floats) -> Floats:
    """Return `sums` divided by `totals`, which leaves the sums of an empty node at 0."""
    return sums / np.where(totals > 0, totals, 1)
