"""The reference: `.. public-names:: io problem` documents the public names of those subpackages.

A name goes on the page that lists the longest prefix of its module.
"""

import inspect
import re
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import ppl_its

DOCS = Path(__file__).parents[1]
# Only the package uses these members, or they only raise an error.
INTERNAL = {
    "Bandit": ["options"],
    "Draws": ["as_posterior"],
    "FrozenProblem": ["describe", "draws_given"],
}


class PublicNames(SphinxDirective):
    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        names = [name for name in ppl_its.__all__ if place(name) in self.arguments[0].split()]
        names.sort(key=str.lower)
        lines = [".. currentmodule:: ppl_its", "", ".. list-table::", ""]
        for name in names:
            summary = getattr(ppl_its, name).__doc__.splitlines()[0]
            lines += [f"   * - `{name}`", f"     - {summary}"]
        for name in names:
            lines += ["", *entry(name)]
        return self.parse_text_to_nodes("\n".join(lines))


def place(name: str) -> str:
    pages = (page.read_text(encoding="utf-8") for page in DOCS.glob("reference/*.rst"))
    prefixes = [x for page in pages for x in page.partition("public-names::")[2].split()]
    module = getattr(ppl_its, name).__module__.removeprefix("ppl_its.")
    return max((x for x in prefixes if module.startswith(x)), key=len, default="")


def entry(name: str) -> list[str]:
    value = getattr(ppl_its, name)
    if not inspect.isclass(value):
        return [f".. autofunction:: {name}"]
    head, package = f".. autoclass:: {name}", value.__module__.split(".")[1]
    if any(field.startswith("_") for field in getattr(value, "__match_args__", ())):
        head += "()"  # Only the package makes these, so their arguments are not shown.
    if package in ("samplers", "policies") and name not in ("Sampler", "Outlook"):
        return [head]  # Only their settings are public.
    if package == "inference":
        manual = (DOCS / "writing-a-sampler.md").read_text(encoding="utf-8")
        hidden = set(vars(value)) - set(re.findall(r"`(\w+)", manual))
    else:
        hidden = set(INTERNAL.get(name, ()))
    hidden |= set(getattr(value, "_fields", ()))  # The docstring describes a tuple's fields.
    return [head, "   :members:", f"   :exclude-members: {', '.join(sorted(hidden))}"]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("public-names", PublicNames)
    return {"parallel_read_safe": True}
