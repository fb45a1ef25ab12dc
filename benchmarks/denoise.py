"""Compare the error and time of priorfit's default wavelet denoiser with scikit-image's.

Every program estimates the noise level itself, and runs on one thread. The exit status is 1 if a
target is missed.
"""

import sys
import time
from functools import partial

import numpy as np
import pywt
from skimage import color, data
from skimage.restoration import cycle_spin, denoise_wavelet
from threadpoolctl import threadpool_limits
from timing import measure_seconds

import priorfit as pf

SIGNALS = ("Blocks", "Bumps", "HeaviSine", "Doppler")
# Samples per signal, signal-to-noise ratios (of standard deviations), and replicates of each.
SIGNAL_LENGTH = 2048
SIGNAL_TO_NOISE_RATIOS = (3, 7, 15)
REPEATS = 20

TUNING_IMAGES = (
    *("astronaut", "brick", "camera", "cell", "clock", "coins", "grass"),
    *("immunohistochemistry", "moon"),
)
HELD_OUT_IMAGES = (
    *("chelsea", "coffee", "gravel", "hubble_deep_field", "microaneurysms"),
    *("page", "retina", "rocket", "stereo_motorcycle", "text"),
)
# Standard deviations of the noise in images, on a scale of 0 to 255.
NOISE_SDS = (10, 25, 50)

CYCLE_SPIN = partial(cycle_spin, func=denoise_wavelet, max_shifts=3, workers=1)
CYCLE_SPIN_PROGRAMS = {
    "default, spun": CYCLE_SPIN,
    "sym8, spun": partial(CYCLE_SPIN, func_kw={"wavelet": "sym8"}),
}
PROGRAMS = {
    "priorfit": pf.denoise.wavelet,
    "default": denoise_wavelet,
    "sym8": partial(denoise_wavelet, wavelet="sym8"),
    **CYCLE_SPIN_PROGRAMS,
}


def compute_scores(clean: np.ndarray, sigma: float, repeats: int, rng) -> np.ndarray:
    """Return each program's -10 log10(mean squared error) on the same noisy replicates."""
    replicates = rng.normal(clean, sigma, (repeats, *clean.shape))
    errors = [
        np.mean([(denoise(y) - clean) ** 2 for y in replicates]) for denoise in PROGRAMS.values()
    ]
    return -10 * np.log10(errors)


def load_signal(name: str) -> np.ndarray:
    values = pywt.data.demo_signal(name, SIGNAL_LENGTH)[:SIGNAL_LENGTH]
    return values / values.std()


def load_greyscale_image(name: str) -> np.ndarray:
    image = getattr(data, name)()
    image = image[0] if isinstance(image, tuple) else image
    return color.rgb2gray(image) if image.ndim == 3 else image / 255


def print_score_table(title: str, cases: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Print a table, and return each case's gains over the default and over the best variant."""
    table = np.array(list(cases.values()))
    gains = table[:, 0] - table[:, 1], table[:, 0] - table[:, 1:].max(axis=1)
    print(f"\n| {title} | {' | '.join(PROGRAMS)} | Over default | Over best |")
    print("|---|" + "--:|" * (len(PROGRAMS) + 2))
    for case, row in zip(cases, np.column_stack([table, *gains]), strict=True):
        print(f"| {case} | {' | '.join(f'{value:.2f}' for value in row)} |")
    return gains


def measure_time_ratio(noisy: np.ndarray, repeats: int) -> float:
    """Return priorfit's minimum CPU time over the faster cycle spinning's, in interleaved runs."""
    min_seconds = dict.fromkeys(PROGRAMS, np.inf)
    for _ in range(repeats):
        for name, denoise in PROGRAMS.items():
            seconds = measure_seconds(partial(denoise, noisy), timer=time.process_time)
            min_seconds[name] = min(min_seconds[name], seconds)
    times = "; ".join(f"{name} {1000 * seconds:.3g}" for name, seconds in min_seconds.items())
    print(f"\nMilliseconds at shape {noisy.shape}: {times}")
    return min_seconds["priorfit"] / min(min_seconds[name] for name in CYCLE_SPIN_PROGRAMS)


def main() -> int:
    rng = np.random.default_rng(0)
    signal_scores = {
        f"{name}, {ratio}": compute_scores(load_signal(name), 1 / ratio, REPEATS, rng)
        for name in SIGNALS
        for ratio in SIGNAL_TO_NOISE_RATIOS
    }
    signal_gains, signal_gains_over_best = print_score_table(
        "Signal, signal-to-noise", signal_scores
    )
    image_scores = {
        f"{name}, {noise_sd}": compute_scores(load_greyscale_image(name), noise_sd / 255, 1, rng)
        for name in TUNING_IMAGES + HELD_OUT_IMAGES
        for noise_sd in NOISE_SDS
    }
    image_gains, image_gains_over_best = print_score_table("Image, noise", image_scores)
    held_out_gains = image_gains[len(TUNING_IMAGES) * len(NOISE_SDS) :]
    signal_time_ratio = measure_time_ratio(rng.normal(load_signal("Doppler"), 1 / 7), 300)
    image_time_ratio = measure_time_ratio(rng.normal(load_greyscale_image("camera"), 25 / 255), 15)

    lower_limits = [
        ("Signals: mean dB over the default", signal_gains.mean(), 6.5),
        ("Signals: least dB over the best variant", signal_gains_over_best.min(), 1.0),
        ("Images: mean dB over the default", image_gains.mean(), 2.5),
        ("Held-out images: mean dB over the default", held_out_gains.mean(), 2.5),
        ("Images: least dB over the best variant", image_gains_over_best.min(), -0.1),
    ]
    upper_limits = [
        ("Signals: time over cycle spinning's", signal_time_ratio, 1.0),
        ("Images: time over cycle spinning's", image_time_ratio, 0.5),
    ]
    checks = [
        (metric, actual, f"at least {limit}", actual >= limit)
        for metric, actual, limit in lower_limits
    ]
    checks += [
        (metric, actual, f"at most {limit}", actual <= limit)
        for metric, actual, limit in upper_limits
    ]
    print("\n| Measure | Result | Target |\n|---|--:|---|")
    for metric, actual, target, is_met in checks:
        print(f"| {metric} | {actual:.2f} | {target}: {'met' if is_met else 'MISSED'} |")
    return 0 if all(is_met for *_, is_met in checks) else 1


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
