"""What the plots share: colours, a grid of panels, and labels that fit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from ppl_its.errors import InputError
from ppl_its.problem import checks
from ppl_its.runtime.text import printable

Where: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None
MODEL, DATA, MISS = "#1f66ad", "#1c2430", "#c2410c"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Panels:
    """The axes of one plot. Only a figure of our own is written on outside of them."""

    figure: Figure
    axes: list[Axes]
    is_own: bool

    @classmethod
    def of(cls, count: int, height: float, ax: Where = None) -> "Panels":
        """In a new figure, or in `ax`: enough axes, or a single one that is divided."""
        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        if ax is not None:
            return cls.given(_enough(ax, count, rows, columns))
        figure = Figure((max(3.0 * columns, 5.5), height * rows + 1.0), layout="constrained")
        panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
        for axes in panels:
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(nbins=5)
        return cls(figure, panels, is_own=True)

    @classmethod
    def given(cls, axes: list[Axes]) -> "Panels":
        # The first is a subfigure where the axes lie in one.
        return cls(axes[0].figure.figure, axes, is_own=False)

    def title(self, text: str) -> None:
        if self.is_own:
            self.figure.suptitle(text, parse_math=False)

    def label(self, x: str, y: str) -> None:
        if self.is_own:
            self.figure.supxlabel(x, fontsize="medium")
            self.figure.supylabel(y, fontsize="medium")
            return
        for axes in self.axes:
            axes.set(xlabel=x, ylabel=y)

    def legend(
        self,
        lines: Iterable[Any],
        names: Iterable[str],
        columns: int,
        side: str = "lower",
    ) -> None:
        if self.is_own:
            place = f"outside {side} center"
            legend = self.figure.legend(lines, names, loc=place, ncols=columns, frameon=False)
        else:
            legend = self.axes[0].legend(lines, names, frameon=False)
        keep_plain(legend)


def keep_plain(legend: Legend) -> None:
    """A name may hold a $, which would start a formula."""
    for text in legend.get_texts():
        text.set_parse_math(False)


def _enough(ax: Where, count: int, rows: int, columns: int) -> list[Axes]:
    given = list(np.array(ax, dtype=object).ravel())
    if not all(isinstance(axes, Axes) for axes in given):
        raise InputError("ax must be Matplotlib's axes, or a list of them")
    if len(given) >= count:
        return given[:count]
    place = given[0].get_subplotspec() if len(given) == 1 else None
    if place is None:
        raise InputError(f"this plot has {count} panels; give as many axes, or a single subplot")
    given[0].set_axis_off()
    grid = place.subgridspec(rows, columns)
    return [given[0].figure.add_subplot(grid[number]) for number in range(count)]


def line_style(number: int) -> dict[str, Any]:
    """Lines differ in colour, and once the colours run out, in their dashes."""
    dashes, colour = divmod(number, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def worst(errors: Float[np.ndarray, " n"], count: int) -> Int[np.ndarray, " count"]:
    """The positions of the `count` largest, in their own order."""
    return np.sort(np.argsort(-errors)[: checks.integer(count, "max_panels")])


def short(text: object) -> str:
    line = printable(text)
    return line if len(line) <= 32 else f"{line[:29]}..."
