"""Rendering of a `Page` as one HTML file with a strict content security policy."""

import hashlib
import os
from base64 import b64encode
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from priorfit import __version__
from priorfit.files import open_atomic_output
from priorfit.markup import printable
from priorfit.reports.layout import Column, Page

if TYPE_CHECKING:
    from jinja2 import Environment


def render_page(page: Page) -> str:
    """Return the HTML document of `page`.

    The script and the stylesheet are constant, and the policy allows only their hashes. The script
    reorders table rows, so no user text is ever part of it.
    """
    environment = _get_template_environment()
    return environment.get_template("page.html").render(
        page=page,
        version=__version__,
        script_hash=_compute_asset_hash("report.js"),
        style_hash=_compute_asset_hash("report.css"),
    )


def write_page(page: Page, path: str | os.PathLike[str]) -> None:
    """Write `page` to `path` atomically."""
    with open_atomic_output(path) as stream:
        stream.write(render_page(page).encode())


@cache
def _get_template_environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("priorfit.reports"),
        autoescape=True,
        # `printable` returns a built-in str, so even a value marked as safe HTML is escaped.
        finalize=printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["type_name"] = lambda block: type(block).__name__
    environment.filters["sort_ranks"] = _format_sort_ranks
    environment.globals["zip"] = lambda sequences: zip(*sequences, strict=True)
    return environment


@cache
def _compute_asset_hash(name: str) -> str:
    text = _get_template_environment().get_template(name).render()
    return "sha256-" + b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _format_sort_ranks(column: Column) -> str:
    """Format the dense ranks of the column's sort keys, with -1 for NaN."""
    keys = np.asarray(column.sort_keys, dtype=float)
    ranks = np.where(np.isnan(keys), -1, np.unique(keys, return_inverse=True)[1])
    return " ".join(map(str, ranks.tolist()))
