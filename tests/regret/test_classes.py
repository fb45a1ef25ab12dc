"""Membership in the classes of priors."""

import numpy as np
import pytest

import priorfit as pf
from priorfit.priors import Discrete, Exponential, Laplace, Mixture, Uniform
from priorfit.regret.classes import class_named


@pytest.mark.parametrize(
    ("arguments", "member", "non_member"),
    [
        (("compact", 2, "normal"), Uniform(-2, 2), Uniform(-2.001, 0)),
        (("compact", 2, "poisson"), Discrete([0, 2]), Uniform(-1, 1)),
        (("subgaussian", 4, "normal"), pf.priors.Normal(0, 2), pf.priors.Normal(0, 2.05)),
        (("subgaussian", 1, "normal"), Discrete([-1.177]), Discrete([-1.178])),
        (("subexponential", 1, "poisson"), Exponential(0.69, 1), Exponential(0.7, 1)),
        (("moment", 1, "normal", 1), Laplace(0, 1), Laplace(0, 1.001)),
        (("moment", 1, "poisson"), Discrete([0, 10], [99, 1]), Discrete([0, 10.01], [99, 1])),
    ],
)
def test_class_membership_is_exact_at_boundary(arguments, member, non_member):
    assert member in class_named(*arguments)
    assert non_member not in class_named(*arguments)


def test_class_membership_handles_many_atoms_and_mixed_priors():
    subexponential = class_named("subexponential", 1, "normal")
    atoms = Laplace(0, 1).quantile(np.arange(1, 200_000) / 200_000)
    assert Discrete(atoms) in subexponential
    assert Discrete(1.1 * atoms) not in subexponential
    assert Discrete(atoms) in class_named("moment", 1.42, "normal")
    assert Discrete(atoms) not in class_named("moment", 1.41, "normal")
    # Either component alone has a tail mass at 3 below 2 exp(-3) = 0.0996.
    assert Mixture([Discrete([-3]), Laplace(0, 1)], [5, 95]) in subexponential
    assert Mixture([Discrete([-3]), Laplace(0, 1)], [6, 94]) not in subexponential


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [("bounded", 1, "one of compact"), ("compact", 0, "scale must be positive")],
)
def test_class_named_rejects_invalid_arguments(name, scale, message):
    with pytest.raises(pf.InputError, match=message):
        class_named(name, scale, "normal")
