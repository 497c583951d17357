"""Read a Python file as a notebook, so that it becomes a page of the site."""

import ast

import jupytext
from nbformat import NotebookNode, v4

# The site leaves out standard error, so a result that is in doubt must stop the build instead.
STRICT = "import warnings, ppl_its\nwarnings.simplefilter('error', ppl_its.InferenceWarning)"


def read(text: str) -> NotebookNode:
    """A tutorial has cells. A plain script is shown whole, under its docstring's first line."""
    if "# %%" in text:
        hidden = v4.new_code_cell(STRICT, metadata={"tags": ["remove-cell"]})
        cells = [hidden, *jupytext.reads(text, fmt="py:percent").cells]
    else:
        title = ast.get_docstring(ast.parse(text)).splitlines()[0].removesuffix(".")
        cells = [v4.new_markdown_cell(f"# {title}"), v4.new_code_cell(text)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
