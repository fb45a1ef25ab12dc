"""A tick locator whose labels do not overlap. It imports Matplotlib, so it is imported lazily."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

# Width of a digit, and the minimum gap between labels, in multiples of the font size.
_CHARACTER_WIDTH = 0.64
_LABEL_GAP = 0.8
_POINTS_PER_INCH = 72
# Fewer ticks do not show the scale of an axis.
_MIN_TICK_COUNT = 2


class NonOverlappingLocator(ticker.Locator):
    """Use the first of several locators whose labels fit on the axis at its current size."""

    def __init__(self, candidates: Sequence[ticker.Locator]) -> None:
        self._candidates = candidates

    def set_axis(self, axis: Any) -> None:
        """Attach this locator and its candidates to `axis`."""
        super().set_axis(axis)
        for candidate in self._candidates:
            candidate.set_axis(axis)

    def __call__(self) -> Any:
        """Return the ticks within the view limits."""
        axis: Any = self.axis
        lower, upper = sorted(axis.get_view_interval())
        ticks = np.zeros(0)
        for candidate in self._candidates:
            values = np.asarray(candidate())
            values = values[(values >= lower) & (values <= upper)]
            if len(values) >= _MIN_TICK_COUNT:
                ticks = values
                if self._have_room(axis, ticks):
                    break
        return ticks

    @staticmethod
    def _have_room(axis: Any, ticks: Any) -> bool:
        """Estimate whether adjacent labels are separated. Measuring them would need a renderer."""
        transform = getattr(axis.axes, f"get_{axis.axis_name}axis_transform")()
        pixels = transform.transform(np.column_stack([ticks, ticks]))[:, "xy".index(axis.axis_name)]
        sizes = np.ones(len(ticks))
        if axis.axis_name == "x":
            labels = axis.get_major_formatter().format_ticks(ticks)
            sizes = _CHARACTER_WIDTH * np.array([len(label) for label in labels])
        font_points = axis.majorTicks[0].label1.get_fontsize()
        font_pixels = font_points * axis.axes.figure.dpi / _POINTS_PER_INCH
        required_pixels = font_pixels * ((sizes[:-1] + sizes[1:]) / 2 + _LABEL_GAP)
        return bool((np.abs(np.diff(pixels)) >= required_pixels).all())
