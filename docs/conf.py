"""The site's configuration. From the project's root: sphinx-build -W -c docs . build/site

The root is the source folder, so that a link between the README, the manual and the tutorials is
the same on the site as in the repository.
"""

import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

import ppl_its

sys.path.append(str(Path(__file__).parent / "extensions"))

project = "ppl_its"
release = ppl_its.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_external_toc",
    "mathml",
    "public_names",
]

external_toc_path = "docs/_toc.yml"
include_patterns = ["*.md", "docs/**.md", "docs/**.rst", "tutorials/*.py", "examples/*.py"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 3
myst_fence_as_directive = ["math"]

nb_custom_formats = {".py": "notebooks.read"}
nb_execution_mode = "force"
nb_execution_excludepatterns = ["examples/*"]
nb_execution_in_temp = True
nb_execution_show_tb = True
nb_execution_timeout = 900
nb_merge_streams = True
nb_output_stderr = "remove"  # It holds news of progress, which depend on the machine.

default_role = "py:obj"  # A name in backticks in a docstring links to its entry.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_attr_annotations = False
smartquotes_action = "De"  # No curly quotes: a quoted word in a docstring is a Python string.

html_theme = "furo"
html_title = f"ppl_its {release}"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False


def setup(app: Sphinx) -> None:
    def make_readme_the_index(app: Sphinx, error: Exception | None) -> None:
        if error is None and app.builder.name == "html":
            shutil.copy(app.outdir / "README.html", app.outdir / "index.html")

    app.connect("build-finished", make_readme_the_index)
