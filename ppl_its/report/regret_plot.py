"""Pictures of regret."""

import itertools
import math
import textwrap

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from ppl_its.errors import InputError
from ppl_its.report.panels import Panels, line_style
from ppl_its.runtime.text import printable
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
    panels = _panels(len(settings)) if ax is None else Panels.given([ax] * len(settings))
    y_label = "mean regret" if x is None else f"mean regret at step {regret['step'][-1].item():,}"
    lines = {}
    for index, (panel, setting) in enumerate(zip(panels.axes, settings, strict=True)):
        title = ", ".join(f"{name} = {_text(value)}" for name, value in setting.items())
        for row, method in enumerate(regret["method"].to_numpy()):
            runs = regret.isel(method=row).sel(setting)
            # In shared axes, each setting needs styles and labels of its own.
            number = row if ax is None else index * regret.sizes["method"] + row
            label = f"{_text(method)}, {title}" if ax is not None and title else _text(method)
            line = _curve(panel, runs, number) if x is None else _points(panel, runs, x, number)
            line.set_label(label)
            lines[number, label] = line
        if ax is None:
            panel.set_title(textwrap.fill(title, 40), fontsize="medium", parse_math=False)
        panel.set_xlabel(x or "step")
        panel.grid(alpha=0.25)
        place = panel.get_subplotspec()
        if ax is not None or (place is not None and place.is_first_col()):
            panel.set_ylabel(f"{y_label} (± {_SPREAD} se)")

    if ax is None:
        panels.axes[0].set_ylim(bottom=0)
        panels.legend(lines.values(), [label for _, label in lines], 3, "upper")
    else:  # With whatever else has been drawn there.
        panels.legend(*ax.get_legend_handles_labels(), 1)
    return panels.figure


def _panels(count: int) -> Panels:
    columns = min(count, 3) if count <= 9 else 4
    if count == 4:
        columns = 2
    rows = math.ceil(count / columns)
    size = (6.4, 4.4) if count == 1 else (3.8 * columns, 3.1 * rows + 0.5)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    return Panels(figure, list(grid.flat[:count]), is_own=True)


def _curve(ax: Axes, runs: xr.DataArray, number: int) -> Artist | ErrorbarContainer:
    style = line_style(number)
    steps = runs["step"].to_numpy()
    mean, se = mean_and_se(runs.to_numpy())
    if len(steps) == 1:
        return ax.errorbar(steps, mean, _SPREAD * se, marker="o", capsize=3, **style)
    low, high = mean - _SPREAD * se, mean + _SPREAD * se
    ax.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    return ax.plot(steps, mean, **style)[0]


def _points(ax: Axes, runs: xr.DataArray, x: str, number: int) -> ErrorbarContainer:
    style = line_style(number)
    mean, se = mean_and_se(runs.isel(step=-1).to_numpy())
    values = runs[x].to_numpy()
    if values.dtype.kind in "if" and np.isfinite(values).all():
        if values.min() > 0 and values.max() >= 100 * values.min():
            ax.set_xscale("log")
    else:
        labels = [textwrap.fill(_text(value), 14) for value in values.tolist()]
        if values.dtype.kind == "f":  # With an infinite one, each stands at its rank.
            values = values.argsort().argsort()
        else:  # Nothing lies between two labels.
            style["linestyle"] = "none"
            values = np.arange(len(values))
        ax.set_xticks(values, labels, parse_math=False)
    order = values.argsort()
    return ax.errorbar(
        values[order], mean[order], _SPREAD * se[order], marker="o", ms=4, capsize=3, **style
    )


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else printable(value)
