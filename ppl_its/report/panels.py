"""What the plots share: colours, a grid of panels, and labels that fit."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ppl_its.io import printable
from ppl_its.problem import checks

MODEL, DATA, MISS = "#1f66ad", "#1c2430", "#c2410c"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")


def line_style(number: int) -> dict[str, Any]:
    """Lines differ in colour, and once the colours run out, in their dashes."""
    dashes, colour = divmod(number, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def panel_grid(count: int, height: float) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    figure = Figure((max(3.0 * columns, 5.5), height * rows + 1.0), layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
    return figure, panels


def add_legend(figure: Figure, lines: Any, names: Any, columns: int, side: str = "lower") -> None:
    legend = figure.legend(lines, names, loc=f"outside {side} center", ncols=columns, frameon=False)
    for text in legend.get_texts():  # A name may hold a $.
        text.set_parse_math(False)


def worst(errors: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` largest, in their own order."""
    return np.sort(np.argsort(-errors)[: checks.integer(count, "max_panels")])


def short(text: object) -> str:
    line = printable(text)
    return line if len(line) <= 32 else f"{line[:29]}..."
