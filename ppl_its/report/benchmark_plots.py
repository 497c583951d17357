"""The plots of a benchmark: a panel for each problem, and a point for each sampler."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ppl_its.errors import InputError
from ppl_its.laboratory.distances import MEASURES
from ppl_its.report.panels import Panels, Where, line_style, short

_COSTS = {
    "seconds": "seconds for a fit, without compiling",
    "gradients": "gradients for each draw",
    "densities": "densities for each draw",
}
# A share that can be negative has no place on a logarithmic axis.
_ERRORS = [name for name in MEASURES if name != "under_exploration"]
# Their number shares no factor with that of the colours, so a pair of the two seldom recurs.
_MARKERS = "os^DvP<X>*"
_NOISE = "0.9"


def plot_error_against_cost(
    table: pd.DataFrame, *, error: str = "energy_distance", cost: str = "seconds", ax: Where = None
) -> Figure:
    """Plot each sampler's error against its cost, from the table of `benchmark`.

    Bars are two standard errors.

    Args:
        error: the column of a distance.
        cost: "seconds", "gradients" or "densities". A sampler with none is left out.
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    _check(table, error)
    if cost not in _COSTS:
        raise InputError(f"cost must be one of {', '.join(_COSTS)}, not {cost!r}")
    panels = _scatter(table, cost, error, ax)
    panels.label(_COSTS[cost], error.replace("_", " "))
    return panels.figure


def plot_regret_against_error(
    table: pd.DataFrame, *, error: str = "energy_distance", ax: Where = None
) -> Figure:
    """Plot each sampler's regret against its error, from the table of `benchmark`.

    Bars are two standard errors, and the baselines are lines.

    Args:
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    _check(table, error)
    panels = _scatter(table, error, "regret", ax)
    panels.label(error.replace("_", " "), "regret")
    return panels.figure


def _check(table: object, error: str) -> None:
    if not (isinstance(table, pd.DataFrame) and table.index.names == ["sampler", "problem"]):
        raise InputError("pass the table that benchmark returned, or some of its rows")
    if table.empty:
        raise InputError("the table has no row to plot")
    if error not in _ERRORS:
        raise InputError(f"error must be one of {', '.join(_ERRORS)}, not {error!r}")


def _scatter(table: pd.DataFrame, x: str, y: str, ax: Where) -> Panels:
    problems = dict(list(table.groupby("problem", sort=False)))
    panels = Panels.of(len(problems), 2.9, ax)
    # A sampler looks the same in both plots.
    numbers = {name: at for at, name in enumerate(table.index.unique("sampler"))}
    shown = {}
    for axes, (problem, rows) in zip(panels.axes, problems.items(), strict=True):
        axes.set_title(short(problem), fontsize="medium", parse_math=False)
        for name, row in rows.droplevel("problem").iterrows():
            look = _marker(numbers[name])
            if row[x] > 0 and row[y] >= 0:
                bars = {"xerr": 2 * row[f"{x}_se"], "yerr": 2 * row[f"{y}_se"]}
                axes.errorbar(row[x], row[y], **bars, elinewidth=0.6, **look)
                shown[name] = Line2D([], [], **look)
            elif y == "regret" and pd.isna(row[x]) and pd.notna(row[y]):
                shown[name] = axes.axhline(row[y], color=look["color"], linestyle="--", linewidth=1)
        _scale(axes, rows, x, y)
    names = sorted(shown, key=numbers.__getitem__)
    handles = [*(shown[name] for name in names), Patch(color=_NOISE)]
    columns = max(2, int(panels.figure.get_figwidth() / 2.6))
    panels.legend(handles, [*map(short, names), "Monte Carlo noise"], columns, "upper")
    return panels


def _marker(number: int) -> dict[str, Any]:
    """Hollow, since the correct samplers lie on top of each other."""
    shape = _MARKERS[number % len(_MARKERS)]
    return line_style(number) | {
        "marker": shape,
        "fillstyle": "none",
        "linestyle": "none",
        "mew": 1.4,
    }


def _scale(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    """Errors and costs are logarithmic, and the errors that noise would give are shaded."""
    if (rows[x] > 0).any():
        axes.set_xscale("log")
        _plain_ticks(axes.xaxis, rows[x])
    if y == "regret":
        axes.set_ylim(0, 1.06 * axes.get_ylim()[1])
    elif (rows[y] > 0).any():
        axes.set_yscale("log")
        _plain_ticks(axes.yaxis, rows[y])
    error = x if y == "regret" else y
    floor = rows[f"{error}_floor"].min()  # The best-mixing sampler's. A slow chain's is higher.
    if floor > 0:
        low, high = axes.get_xlim() if error == x else axes.get_ylim()
        low, high = min(low, floor / 1.5), max(high, floor * 1.5)
        span = axes.axvspan if error == x else axes.axhspan
        span(low, floor, color=_NOISE, linewidth=0, zorder=0)
        axes.set(**{"xlim" if error == x else "ylim": (low, high)})


def _plain_ticks(axis: Axis, values: pd.Series) -> None:
    span = values.max() / values[values > 0].min()
    if span < 2.5:  # Left to itself, a short logarithmic axis gets labels that overlap.
        axis.set_major_locator(MaxNLocator(4))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 60 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
