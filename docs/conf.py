"""How `make docs` builds the manual."""

project = "priorfit"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
# A type such as `Normal` names a likelihood, a prior and a family, so its link is ambiguous.
suppress_warnings = ["ref.python"]


def _escape_vertical_bars(app, what, name, obj, options, lines):
    """Escape absolute values such as |x|, which reStructuredText reads as substitutions."""
    lines[:] = [
        line
        if "``" in line or line.lstrip().startswith((">>>", "..."))
        else line.replace("|", r"\|")
        for line in lines
    ]


def setup(app):
    app.connect("autodoc-process-docstring", _escape_vertical_bars)
