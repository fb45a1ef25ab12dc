"""`priorfit regret`."""

from pathlib import Path

import pytest

import priorfit as pf
from priorfit.cli.regret.parsing import parse_prior, parse_rules
from priorfit.priors import Discrete, Exponential, Gamma, Mixture, Normal

BASE_COMMAND = "regret --model poisson --prior gamma(2,1) --repeats 5"


def test_regret_table_matches_library(run_cli):
    result = run_cli(
        f"{BASE_COMMAND} --rules robbins gamma --n 1e8..1e9 10 --seed 4 --plot out.svg"
    )
    assert (result.exit_code, result.stderr) == (0, "")
    header, *rows = result.stdout.decode().splitlines()[4:]
    assert header.split() == ["n", "robbins", "gamma"]
    assert [row.split()[0] for row in rows] == ["10", "100,000,000", "1,000,000,000"]
    assert str(pf.regret.total("robbins", Gamma(2, 1), "poisson", 1e9, repeats=5, rng=4)) in rows[2]
    assert "Total regret" in Path("out.svg").read_text()


def test_theorems_option_prints_rates_and_plots(run_cli):
    result = run_cli("regret --theorems --n 1e9 --rules robbins_monotone --repeats 3 --plot t.png")
    text = result.stdout.decode()
    assert all(
        part in text for part in ("251.8", "7,185.6", "log³ n", "lower bound", "hard priors")
    )
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "prior"),
    [
        ("normal", Normal(0, 1)),
        (" Gamma(2, rate=.5)", Gamma(2, 0.5)),
        ("exponential(3)", Exponential(0, 3)),
        ("discrete([-1, 4], [3, 1])", Discrete([-1, 4], [3, 1])),
        ("0.9*point(0) + 0.1*normal(0, 3)", Mixture([Discrete([0]), Normal(0, 3)], [0.9, 0.1])),
    ],
)
def test_parse_prior_builds_expected_prior(text, prior):
    assert parse_prior(text) == prior


def test_parse_rules_accepts_arguments():
    assert list(parse_rules(["hard(2, sides=1)", "npmle(lower=0), tweedie(sinc)"]).values()) == [
        pf.rules.hard(2, sides=1),
        pf.families.NPMLE(lower=0),
        pf.rules.tweedie("sinc"),
    ]


def test_option_text_is_never_executed(run_cli):
    for prior in ("open('made','w')", "normal(open('made','w'))", "normal(0,1).sample(2)"):
        assert "--prior" in run_cli(["regret", "--model", "normal", "--prior", prior]).error_message
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("regret", "give --model and --prior"),
        ("regret --theorems --prior normal", "omit --prior"),
        ("regret --model poisson --prior normal", "theta runs from 0"),
        ("regret --model normal --prior gamma(2)", "gamma takes (shape, rate)"),
        ("regret --model normal --prior gamma(2,-1)", "rate must be positive"),
        ("regret --model normal --prior gamma(2", "in quotes"),
        ("regret --model normal --prior cauchy", "is not one of beta"),
        ("regret --model normal --prior normal --n 1e13", "GB of memory"),
        (f"{BASE_COMMAND} --rules robins", "unknown rule 'robins'"),
        (f"{BASE_COMMAND} --rules james_stein", "not for the poisson model"),
        (f"{BASE_COMMAND} --rules soft", "soft takes (threshold"),
        (f"{BASE_COMMAND} --n 2.5", "whole number"),
        (f"{BASE_COMMAND} --n 100..10", "must increase"),
        (f"{BASE_COMMAND} --n many", "such as 1e4"),
        (f"{BASE_COMMAND} --workers 0", "--workers must be at least 1"),
        (f"{BASE_COMMAND} --plot out.gif", ".png"),
    ],
)
def test_invalid_options_report_cause(run_cli, arguments, message):
    assert message in run_cli(arguments).error_message
