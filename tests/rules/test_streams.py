import pickle
from collections import Counter

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit.rules import sequential, streams

parametrize_streams = pytest.mark.parametrize(
    ("rule", "shape"),
    [
        ("robbins", "counts"),
        ("npmle", "unequal"),
        ("gamma", "exposures"),
        ("hellinger", "counts"),
        ("beta", "binomial"),
        ("npmle", "truncated"),
    ],
)


@pytest.mark.parametrize(("offset", "n"), [(0, 40_000), (10**9, 500)])
def test_robbins_stream_matches_direct_counting(offset, n):
    rng = np.random.default_rng(0)
    counts, weights = offset + rng.negative_binomial(1, 0.1, n), rng.integers(0, 4, n)
    frequencies, expected = Counter(), []
    for y, weight in zip(counts.tolist(), weights.tolist(), strict=True):
        expected.append((y + 1) * frequencies[y + 1] / (frequencies[y] + max(weight, 1)) / 2)
        frequencies[y] += weight
    np.testing.assert_allclose(sequential("robbins")(pf.Poisson(counts, 2, weights)), expected)


@pytest.mark.parametrize(("growth", "refit_sizes"), [(1, range(1, 21)), (2, [1, 2, 4, 8, 16])])
def test_each_row_uses_most_recent_fit(growth, refit_sizes):
    data = simulate("unequal", 20)
    expected = [
        pf.fit(data.take(slice(max(r for r in refit_sizes if r <= t))), "normal")
        .posterior(data)
        .mean()[t - 1]
        for t in range(1, 21)
    ]
    np.testing.assert_allclose(sequential("normal", growth)(data), expected, atol=1e-6)


@parametrize_streams
def test_estimates_are_independent_of_later_rows(rule, shape):
    data, rule = simulate(shape, 300), sequential(rule, growth=2)
    modified = data.take(np.append(np.arange(150), np.full(150, data.estimate().argmax())))
    np.testing.assert_allclose(rule(modified)[:150], rule(data)[:150], rtol=0, atol=1e-9)


@parametrize_streams
def test_estimates_are_invariant_to_batching_and_pickling(rule, shape, monkeypatch):
    monkeypatch.setattr(streams, "_BUFFER_CAPACITY", 100)
    data, rule = simulate(shape, 3000), sequential(rule, growth=2)
    stream, actual = rule.stream(), []
    boundaries = np.sort([0, 1, 1, 2, 64, *np.random.default_rng(0).integers(0, 3000, 12)])
    for batch in np.split(np.arange(3000), boundaries):
        actual.append(stream.update(data.take(batch)))
        stream = pickle.loads(pickle.dumps(stream))
    np.testing.assert_allclose(np.concatenate(actual), rule(data), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rule", ["robbins", "gamma"])
def test_state_size_is_bounded(rule):
    stream, sizes = sequential(rule, growth=2).stream(), []
    for seed in range(12):
        stream.update(simulate("counts", 100_000, seed))
        sizes.append(len(pickle.dumps(stream)))
    assert sizes[-1] < 1.5 * sizes[2]


def test_stream_handles_missing_exact_and_uninformative_rows():
    counts = pf.Poisson([0, 3, None, 0, 1, 0], [0, 2, 2, 0, 2, 0])
    np.testing.assert_allclose(sequential("robbins")(counts), [np.nan, 0, np.nan, 1.5, 0, 1])
    estimates = pf.Normal(
        [9, 8, 7, 2, None, 9, 9], [np.inf, 0, 1, 1, 1, np.inf, 0], [1, 1, 0] + [1] * 4
    )
    np.testing.assert_allclose(sequential("npmle")(estimates), [np.nan, 8, 7, 2, np.nan, 2, 9])


@pytest.mark.parametrize(
    ("rule", "invalid_data", "message"),
    [
        ("robbins", pf.Poisson([1], 2), "one exposure for all rows, but there are 1 and 2"),
        ("hellinger", pf.Poisson([1], 2), "need the same exposure"),
        ("npmle", pf.Normal([1], 1), "holds poisson data, not normal"),
    ],
)
def test_rejected_update_preserves_state(rule, invalid_data, message):
    stream = sequential(rule).stream()
    stream.update(pf.Poisson([1]))
    with pytest.raises(pf.InputError, match=message):
        stream.update(invalid_data)
    expected = sequential(rule)(pf.Poisson([1, 0, 3]))[1:]
    np.testing.assert_allclose(stream.update(pf.Poisson([0, 3])), expected)


def test_invalid_options_raise_input_error():
    with pytest.raises(pf.InputError, match='needs "robbins" or a family'):
        sequential("tweedie")
    with pytest.raises(pf.InputError, match="growth must be at least 1"):
        sequential("npmle", growth=0.5)
