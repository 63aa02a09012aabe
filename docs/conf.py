"""Sphinx's settings for `make docs`, which builds the manual from the repository's root."""

from typing import Any

project = "metajax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
myst_heading_anchors = 3
# The README's table is the contents, so that the pages also read well unbuilt.
suppress_warnings = ["toc.not_included"]
html_sidebars = {"**": ["about.html", "searchfield.html", "localtoc.html"]}
default_role = "literal"
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "member-order": "bysource"}


def setup(app: Any) -> None:
    """Leaves out a named tuple's fields, which its own docstring describes."""

    def skip(app: Any, what: str, name: str, member: Any, *_: Any) -> bool | None:
        return (member.__doc__ or "").startswith("Alias for field") or None

    app.connect("autodoc-skip-member", skip)
