"""Wavelet denoising, against known signals and brute-force cycle spinning."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import pywt

import priorfit as pf
from priorfit.denoise import tiles, wavelet


def draw_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def compute_mse(estimate, truth):
    return np.nanmean((estimate - truth) ** 2)


def build_phantom(shape):
    """Return the indicator of a ball plus a linear trend."""
    axes = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij", sparse=True)
    squared_radius = sum((axis - 0.45) ** 2 for axis in axes if axis.size > 1)
    return 6.0 * (squared_radius < 0.1) + 5 * sum(axes)


def apply_cycle_spinning(x, rule, name, levels):
    """Average `rule` in the orthogonal transform over all circular shifts of `x`."""
    axes, results = tuple(range(x.ndim)), []
    for shift in np.ndindex(*[2**levels] * x.ndim):
        approximation, *details = pywt.wavedecn(
            np.roll(x, shift, axes), name, "periodization", levels
        )
        details = [{key: rule(subband) for key, subband in level.items()} for level in details]
        result = pywt.waverecn([approximation, *details], name, "periodization")
        results.append(np.roll(result, np.negative(shift), axes))
    return np.mean(results, axis=0)


@pytest.mark.parametrize(
    ("shape", "name", "levels"), [((256,), "sym4", 3), ((256,), "haar", 5), ((48, 64), "db2", 2)]
)
def test_invariant_estimate_matches_cycle_spinning(shape, name, levels):
    x = build_phantom(shape) + 2 * draw_noise(shape)
    expected = apply_cycle_spinning(
        x, lambda subband: pywt.threshold(subband, 3.0, "soft"), name, levels
    )
    actual = wavelet(x, 2, rule=pf.rules.soft(1.5), wavelets=name, levels=levels)
    margin = (pywt.Wavelet(name).dec_len - 1) * 2**levels
    interior = (slice(margin, -margin),) * len(shape)
    np.testing.assert_allclose(actual[interior], expected[interior], atol=1e-4)


def test_decimated_estimate_matches_pywavelets():
    x = build_phantom((75, 91)) + draw_noise((75, 91))
    approximation, *details = pywt.wavedec2(x, "db3", level=3)
    details = [[pywt.threshold(subband, 2.0, "soft") for subband in level] for level in details]
    expected = pywt.waverec2([approximation, *details], "db3")[:75, :91]
    actual = wavelet(x, 1, rule=pf.rules.soft(2), wavelets="db3", levels=3, invariant=False)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["Blocks", "Bumps", "HeaviSine", "Doppler"])
def test_default_has_lower_error_than_best_hard_threshold(name):
    truth = pywt.data.demo_signal(name, 2048)[:2048]
    truth *= 7 / truth.std()
    x = truth + draw_noise(2048)
    threshold_errors = [
        compute_mse(
            wavelet(x, 1, rule=pf.rules.hard(threshold), wavelets=wavelet_name, invariant=False),
            truth,
        )
        for threshold in (2.5, 3, 3.5, 4)
        for wavelet_name in ("haar", "sym8")
    ]
    assert compute_mse(wavelet(x), truth) < 0.75 * min(threshold_errors)


@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize(
    "shape", [(1009,), (1, 997), (997, 1), (61, 67), (7, 401), (23, 19, 29), (5, 13, 11, 12)]
)
def test_non_dyadic_shapes_are_denoised(shape, invariant):
    truth = build_phantom(shape)
    estimate = wavelet(truth + draw_noise(shape), invariant=invariant)
    assert estimate.shape == shape
    assert compute_mse(estimate, truth) < (0.35 if len(shape) < 4 and invariant else 0.6)


def test_error_does_not_increase_on_small_arrays():
    rng = np.random.default_rng(3)
    shapes = [(), *((n,) for n in range(1, 20))]
    shapes += [tuple(rng.integers(1, 10, rng.integers(2, 5))) for _ in range(40)]
    for shape in shapes:
        x = rng.normal(size=shape)
        for options in ({}, {"sigma": 1}, {"rule": pf.rules.sure(), "wavelets": "db20"}):
            estimate = wavelet(x, **options)
            assert estimate.shape == shape
            assert compute_mse(estimate, 0) <= 1.1 * compute_mse(x, 0)


def test_boundaries_are_not_periodic():
    truth = np.linspace(0, 100, 1000)
    errors = np.mean(
        [(wavelet(truth + row) - truth) ** 2 for row in draw_noise((20, 1000))], axis=0
    )
    assert max(errors[:8].mean(), errors[-8:].mean()) < 0.3


def test_estimate_is_translation_equivariant():
    x = build_phantom((1101,)) + draw_noise(1101)

    def compute_max_difference(**options):
        first, second = (wavelet(part, 1, **options) for part in (x[:-1], x[1:]))
        return np.abs(first[1:] - second[:-1])[200:-200].max()

    assert compute_max_difference() < 0.02 < 0.2 < compute_max_difference(invariant=False)


@pytest.mark.parametrize("shape", [(700,), (40, 50, 3)])
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (-1, 0), (1, 1e9), (1e-150, 0)])
def test_estimate_is_affine_equivariant(shape, scale, shift):
    x = build_phantom(shape) + draw_noise(shape)
    np.testing.assert_allclose((wavelet(scale * x + shift) - shift) / scale, wavelet(x), atol=0.01)


@pytest.mark.parametrize("amplitude", [1e6, 1e12, 1e37])
def test_outlier_is_preserved_and_affects_only_neighbours(amplitude):
    truth = build_phantom((3000,))
    truth[100] = amplitude
    estimate = wavelet(truth + draw_noise(3000))
    assert estimate[100] == pytest.approx(amplitude, abs=5)
    assert compute_mse(estimate[1000:], truth[1000:]) < 0.05
    assert compute_mse(estimate, truth) < 0.5


def test_estimate_is_independent_of_dtype_and_input_is_not_modified():
    x = np.rint(100 + 5 * (build_phantom((50, 60)) + draw_noise((50, 60))))
    expected = wavelet(x)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for variant in (
        *(x.astype(dtype) for dtype in ("u1", ">i2", "f2", "f4")),
        strided,
        x.copy("F"),
    ):
        variant.flags.writeable = False
        np.testing.assert_allclose(wavelet(variant), expected, atol=1e-9)
        np.testing.assert_array_equal(variant, x)
    np.testing.assert_array_equal(wavelet(x.tolist()), expected)
    np.testing.assert_array_equal(wavelet(pd.Series(x[0], dtype="Int64")), wavelet(x[0]))


def test_noiseless_array_is_returned_unchanged():
    x = draw_noise(100)
    for estimate in (wavelet(x, 0), wavelet(x, 1e-320), wavelet(x, 1e-150)):
        np.testing.assert_allclose(estimate, x, rtol=1e-12)
        assert not np.shares_memory(estimate, x)
    for sigma in (None, 1):
        np.testing.assert_array_equal(wavelet(np.full((9, 9, 3), 7), sigma), np.full((9, 9, 3), 7))


@pytest.mark.parametrize("shape", [(2000,), (80, 80), (60, 60, 3)])
def test_missing_values_stay_missing(shape):
    truth = 50 + build_phantom(shape)
    x = truth + draw_noise(shape)
    is_missing = np.random.default_rng(1).random(shape) < 0.03
    is_missing[10:25] = True
    estimate = wavelet(np.where(is_missing, np.nan, x))
    np.testing.assert_array_equal(np.isnan(estimate), is_missing)
    assert compute_mse(estimate, truth) < 0.3
    np.testing.assert_array_equal(wavelet(np.ma.array(x, mask=is_missing)), estimate)
    assert np.isnan(wavelet(np.full(shape, np.nan))).all()


def test_missing_border_does_not_affect_estimate():
    x = build_phantom((40, 50)) + draw_noise((40, 50))
    padded = np.pad(x, [(3, 0), (1, 9)], constant_values=np.nan)
    np.testing.assert_array_equal(wavelet(padded)[3:, 1:-9], wavelet(x))


def test_joint_channel_estimate_has_lower_error():
    truth = build_phantom((70, 70))[..., np.newaxis] * [1.0, 0.8, 0.6]
    x = truth + draw_noise(truth.shape) * [1, 1, 2]
    separate_estimate = np.stack([wavelet(x[..., k]) for k in range(3)], axis=-1)
    for sigma in (None, [1, 1, 2]):
        assert compute_mse(wavelet(x, sigma), truth) < 0.8 * compute_mse(separate_estimate, truth)
    transposed = wavelet(np.moveaxis(x, 2, 1), channel_axis=1)
    np.testing.assert_allclose(np.moveaxis(transposed, 1, 2), wavelet(x), atol=1e-9)


def test_duplicate_and_noiseless_channels_are_supported():
    grey = build_phantom((60, 60)) + draw_noise((60, 60))
    estimate = wavelet(np.dstack([grey, grey, grey, np.full((60, 60), 255)]))
    np.testing.assert_allclose(estimate[..., :3], np.dstack([wavelet(grey)] * 3), atol=0.01)
    assert (estimate[..., 3] == 255).all()
    time, signal = np.arange(500) / 7, build_phantom((500,)) + draw_noise(500)
    estimate = wavelet(np.column_stack([time, signal]))
    np.testing.assert_allclose(estimate[:, 0], time, atol=1e-9)
    np.testing.assert_allclose(estimate[:, 1], wavelet(signal), atol=0.01)


def test_tiling_bounds_memory_without_boundary_artefacts(monkeypatch):
    truth = build_phantom((100_000,))
    x = truth + draw_noise(100_000)
    untiled_mse = compute_mse(wavelet(x, levels=6), truth)
    monkeypatch.setattr(tiles, "_MAX_TILE_SIZE", 4000)
    tracemalloc.start()
    estimate = wavelet(x, 1, levels=6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes
    assert compute_mse(estimate, truth) < 1.1 * untiled_mse
    assert compute_mse(estimate[4000::4000], truth[4000::4000]) < 3 * untiled_mse


@pytest.mark.parametrize(
    "build_rule",
    [
        pf.rules.universal,
        pf.rules.sure,
        pf.rules.fdr,
        pf.rules.posterior_median,
        lambda: pf.rules.posterior_mean("point_normal"),
        lambda: pf.rules.firm(2, 4),
        lambda: pf.rules.garrote(2.5, sides=1),
        lambda: pf.minimax.sparse(0.01, 2).rule,
    ],
)
def test_builtin_rules_reduce_error(build_rule):
    truth = build_phantom((512,))
    assert compute_mse(wavelet(truth + draw_noise(512), rule=build_rule()), truth) < 0.2


def test_rule_sample_size_equals_array_size():
    thresholds = []

    def record_threshold(data):
        thresholds.append(pf.rules.universal().chosen(data).threshold)
        return data.x

    x = draw_noise((30, 50))
    np.testing.assert_array_equal(wavelet(x, rule=record_threshold), x)
    np.testing.assert_allclose(thresholds, np.sqrt(2 * np.log(1500)))


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ([[1, 2], [np.nan, -np.inf]], {}, r"array\[1, 1\] is -inf"),
        ([], {}, "empty"),
        ([[1], [1, 2]], {}, "rectangular"),
        (["a"], {}, "real numbers"),
        ([1j], {}, "complex"),
        (None, {"sigma": -1}, "sigma must be 0 or more"),
        (None, {"sigma": np.nan}, "sigma must be 0 or more"),
        (None, {"sigma": np.inf}, "sigma must be finite"),
        (None, {"sigma": [1, 2]}, "sigma must be one number"),
        (None, {"levels": 0}, "levels"),
        (None, {"wavelets": "bior2.2"}, "not an orthogonal wavelet"),
        (None, {"wavelets": "dmey"}, "not an orthogonal wavelet"),
        (None, {"wavelets": "morl"}, "not an orthogonal wavelet"),
        (None, {"wavelets": []}, "wavelets must be"),
        (None, {"channel_axis": 1}, "channel_axis"),
        (None, {"rule": "soft"}, "unknown rule"),
        (None, {"rule": pf.rules.soft}, "needs arguments"),
        (None, {"rule": lambda x: x - 1}, "takes a data object"),
        (None, {"rule": lambda data: "x"}, "real numbers"),
        (None, {"rule": lambda data: [0.0]}, "one number for each"),
        (None, {"rule": lambda data: data.x * np.nan}, "finite values"),
    ],
)
def test_invalid_argument_raises_input_error(array, options, message):
    with pytest.raises(pf.InputError, match=message):
        wavelet(draw_noise(64) if array is None else array, **options)


def test_rule_accepts_name_prior_or_fit():
    x = draw_noise(64)
    fit = pf.fit(pf.Normal([-3.0, 0.0, 3.0], 1), "normal")
    bayes = pf.rules.posterior_mean(fit.prior)
    for denoise in (wavelet, pf.denoise.nearly_black):
        for argument, equivalent_rule in (
            ("sure", pf.rules.sure()),
            (fit, bayes),
            (fit.prior, bayes),
        ):
            np.testing.assert_allclose(
                denoise(x, 1, rule=argument), denoise(x, 1, rule=equivalent_rule)
            )
