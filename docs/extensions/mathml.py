"""Write equations as MathML, which browsers draw themselves. MathJax would need a network."""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator


def write(translator: HTML5Translator, node: nodes.Element) -> None:
    is_block = isinstance(node, nodes.math_block)
    text = tex2mathml(node.astext(), as_block=is_block)
    # Without a space between a function and its argument, "log p" reads as "logp".
    spaced = text.replace("<mo>&ApplyFunction;", '<mo rspace="0.17em">&ApplyFunction;')
    translator.body.append(spaced)
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_html_math_renderer("mathml", (write, None), (write, None))
    return {"parallel_read_safe": True}
