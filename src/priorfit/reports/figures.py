"""Rendering of plots as embedded SVG images."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable
from typing import Any

import numpy as np

from priorfit.reports.layout import RenderedFigure

# Default width and height in inches. At this width, text is legible on a phone.
_FIGURE_SIZE = (4.8, 3.5)
_PIXELS_PER_INCH = 100
# Artists with more markers are rasterised, which limits the file size.
_MAX_VECTOR_MARKERS = 200
# Text is stored as text for the browser's fonts. A fixed salt and no metadata make the output
# reproducible. Mathtext is disabled, so that dollar signs in user text are literal.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "priorfit", "text.parse_math": False}
# Colours that match the stylesheet.
_PAGE_STYLE = {
    "axes.edgecolor": "#98a4b0",
    "axes.labelcolor": "#1a2533",
    "xtick.color": "#55626f",
    "ytick.color": "#55626f",
    "ytick.labelcolor": "#1a2533",
    "xtick.labelcolor": "#1a2533",
}
_EMPTY_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def render_figure(
    draw_plot: Callable[..., Any],
    title: str,
    caption: str,
    size: tuple[float, float] = _FIGURE_SIZE,
) -> RenderedFigure:
    """Call ``draw_plot(ax=axes)`` on a new figure of `size` inches, and embed it as SVG."""
    data_uri = f"data:image/svg+xml;base64,{b64encode(_render_svg(draw_plot, size)).decode()}"
    width, height = (round(_PIXELS_PER_INCH * length) for length in size)
    return RenderedFigure(data_uri, title, caption, width, height)


def _render_svg(draw_plot: Callable[..., Any], size: tuple[float, float]) -> bytes:
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    with style.context(["default", _SVG_STYLE, _PAGE_STYLE]), warnings.catch_warnings():
        # Missing glyphs are harmless: Matplotlib only measures the text, and the browser draws it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        engine = ConstrainedLayoutEngine()
        figure = Figure(size, layout=engine)
        draw_plot(ax=(ax := figure.add_subplot()))
        for line in ax.lines:
            line.set_rasterized(
                np.size(line.get_xdata()) > _MAX_VECTOR_MARKERS and line.get_linestyle() == "None"
            )
        for collection in ax.collections:
            collection.set_rasterized(np.shape(collection.get_offsets())[0] > _MAX_VECTOR_MARKERS)
        # With the engine attached, `savefig` would draw the figure twice.
        engine.execute(figure)
        figure.set_layout_engine(None)
        stream = io.BytesIO()
        figure.savefig(stream, format="svg", dpi=180, metadata=_EMPTY_METADATA)
    return stream.getvalue()
