"""Pictures of regret."""

import itertools
import math
import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_its.errors import InputError
from ppl_its.io import printable
from ppl_its.report.panels import add_legend, line_style
from ppl_its.simulation.regret import Results, mean_and_se, regret_of

MAX_PANELS = 24
_SPREAD = 2  # standard errors to each side


def plot_regret(result: Results, *, x: str | None = None, ax: Axes | None = None) -> Figure:
    """Mean cumulative regret by step, with bands of two standard errors to each side.

    Args:
        result: from `sweep` or `simulate`; or a list of them, or a dict of them by label.
        x: a swept name, to draw the final regret against it, with error bars.
        ax: the axes to draw every line in. By default a new figure has a panel for each setting.
    """
    regret = regret_of(result)
    swept = [str(dim) for dim in regret.dims[1:-2]]
    if x is not None and x not in swept:
        raise InputError(f"x={x!r} was not swept; the result has {', '.join(swept) or 'no axis'}")
    others = [name for name in swept if name != x]
    settings = [
        dict(zip(others, values, strict=True))
        for values in itertools.product(*(regret[name].to_numpy().tolist() for name in others))
    ]
    if len(settings) > MAX_PANELS:
        raise InputError(
            f"{len(settings):,} settings are too many for one figure (at most {MAX_PANELS}); "
            "choose some with result.sel"
        )
    panels: list[Any] = _panels(len(settings)) if ax is None else [ax] * len(settings)
    y_label = "mean regret" + f" at step {regret['step'][-1].item():,}" * (x is not None)

    lines: dict[tuple[Any, str], Any] = {}
    for index, (panel, setting) in enumerate(zip(panels, settings, strict=True)):
        title = ", ".join(f"{name} = {_text(value)}" for name, value in setting.items())
        for row, method in enumerate(regret["method"].to_numpy()):
            runs = regret.isel(method=row).sel(setting)
            number = row if ax is None else index * regret.sizes["method"] + row
            style = line_style(number)
            line = _curve(panel, runs, style) if x is None else _points(panel, runs, x, style)
            line.set_label(_text(method) + f", {title}" * bool(ax is not None and title))
            lines[number, line.get_label()] = line
        if ax is None:
            panel.set_title(textwrap.fill(title, 40), fontsize="medium", parse_math=False)
        panel.set_xlabel(x or "step")
        panel.grid(alpha=0.25)
        if ax is not None or panel.get_subplotspec().is_first_col():
            panel.set_ylabel(f"{y_label} (± {_SPREAD} se)")

    figure = panels[0].figure
    if ax is None:
        panels[0].set_ylim(bottom=0)
        add_legend(figure, lines.values(), [label for _, label in lines], 3, "upper")
    else:
        for text in ax.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return figure.figure  # Of a subfigure, the whole.


def _panels(count: int) -> list[Any]:
    columns = 2 if count == 4 else min(count, 3 if count <= 9 else 4)
    rows = math.ceil(count / columns)
    size = (6.4, 4.4) if count == 1 else (3.8 * columns, 3.1 * rows + 0.5)
    grid = Figure(size, layout="constrained").subplots(rows, columns, sharey=True, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    return list(grid.flat[:count])


def _curve(ax: Axes, runs: xr.DataArray, style: dict[str, Any]) -> Any:
    steps, (mean, se) = runs["step"].to_numpy(), mean_and_se(runs.to_numpy())
    if len(steps) == 1:
        return ax.errorbar(steps, mean, _SPREAD * se, marker="o", capsize=3, **style)
    low, high = mean - _SPREAD * se, mean + _SPREAD * se
    ax.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    return ax.plot(steps, mean, **style)[0]


def _points(ax: Axes, runs: xr.DataArray, x: str, style: dict[str, Any]) -> Any:
    mean, se = mean_and_se(runs.isel(step=-1).to_numpy())
    values = runs[x].to_numpy()
    if values.dtype.kind in "if" and np.isfinite(values).all():
        if values.min() > 0 and values.max() >= 100 * values.min():
            ax.set_xscale("log")
    else:
        labels = [textwrap.fill(_text(value), 14) for value in values.tolist()]
        if values.dtype.kind != "f":  # Nothing lies between two labels.
            style = style | {"linestyle": "none"}
        values = values.argsort().argsort() if values.dtype.kind == "f" else np.arange(len(values))
        ax.set_xticks(values, labels, parse_math=False)
    order = values.argsort()
    return ax.errorbar(
        values[order], mean[order], _SPREAD * se[order], marker="o", ms=4, capsize=3, **style
    )


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else printable(value)
