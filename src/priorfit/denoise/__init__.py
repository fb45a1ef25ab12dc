"""Denoising of signals, images and nearly black arrays."""

from priorfit.denoise.baselines import Background, background
from priorfit.denoise.noise import noise_level
from priorfit.denoise.sparse import nearly_black
from priorfit.denoise.wavelets import wavelet

__all__ = ["Background", "background", "nearly_black", "noise_level", "wavelet"]
