"""The plots of a benchmark: a panel for each problem, and a point for each sampler."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ppl_its.errors import InputError
from ppl_its.laboratory.distances import MEASURES
from ppl_its.report.panels import add_legend, line_style, panel_grid, short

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
    table: pd.DataFrame, *, error: str = "energy_distance", cost: str = "seconds"
) -> Figure:
    """Plot each sampler's error against its cost, from the table of `benchmark`.

    Bars are two standard errors.

    Args:
        error: the column of a distance.
        cost: "seconds", "gradients" or "densities". A sampler with none is left out.
    """
    _check(table, error)
    if cost not in _COSTS:
        raise InputError(f"cost must be one of {', '.join(_COSTS)}, not {cost!r}")
    return _scatter(table, cost, error, error, _COSTS[cost], error.replace("_", " "))


def plot_regret_against_error(table: pd.DataFrame, *, error: str = "energy_distance") -> Figure:
    """Plot each sampler's regret against its error, from the table of `benchmark`.

    Bars are two standard errors, and the baselines are lines.
    """
    _check(table, error)
    return _scatter(table, error, "regret", error, error.replace("_", " "), "regret")


def _check(table: Any, error: str) -> None:
    if not (isinstance(table, pd.DataFrame) and table.index.names == ["sampler", "problem"]):
        raise InputError("pass the table that benchmark returned, or some of its rows")
    if table.empty:
        raise InputError("the table has no row to plot")
    if error not in _ERRORS:
        raise InputError(f"error must be one of {', '.join(_ERRORS)}, not {error!r}")


def _scatter(table: pd.DataFrame, x: str, y: str, error: str, xlabel: str, ylabel: str) -> Figure:
    problems = dict(list(table.groupby("problem", sort=False)))
    figure, panels = panel_grid(len(problems), 2.9)
    # A sampler looks the same in both plots.
    numbers = {name: at for at, name in enumerate(table.index.unique("sampler"))}
    shown: dict[str, Any] = {}
    for axes, (problem, rows) in zip(panels, problems.items(), strict=True):
        axes.set_title(short(problem), fontsize="medium", parse_math=False)
        for name, row in rows.droplevel("problem").iterrows():
            colour = line_style(numbers[name])["color"]
            if row[x] > 0 and row[y] >= 0:
                look = _marker(numbers[name], colour)
                bars = {"xerr": 2 * row[f"{x}_se"], "yerr": 2 * row[f"{y}_se"]}
                axes.errorbar(row[x], row[y], **bars, elinewidth=0.6, **look)
                shown[name] = Line2D([], [], **look)
            elif y == "regret" and pd.isna(row[error]) and pd.notna(row[y]):
                shown[name] = axes.axhline(row[y], color=colour, linestyle="--", linewidth=1)
        for side in (side for side, column in (("x", x), ("y", y)) if column != "regret"):
            _logarithmic(axes, side, rows[x if side == "x" else y])
        # The best-mixing sampler's floor. That of a slow chain is higher.
        if (floor := rows[f"{error}_floor"].min()) > 0:
            span, limits = (axes.axvspan, "xlim") if x == error else (axes.axhspan, "ylim")
            low, high = getattr(axes, f"get_{limits}")()
            low, high = min(low, floor / 1.5), max(high, floor * 1.5)
            span(low, floor, color=_NOISE, linewidth=0, zorder=0)
            axes.set(**{limits: (low, high)})
        if y == "regret":
            axes.set_ylim(0, 1.06 * axes.get_ylim()[1])
    names = sorted(shown, key=numbers.__getitem__)
    handles = [*(shown[name] for name in names), Patch(color=_NOISE)]
    columns = max(2, int(figure.get_figwidth() / 2.6))
    add_legend(figure, handles, [*map(short, names), "Monte Carlo noise"], columns, "upper")
    figure.supxlabel(xlabel)
    figure.supylabel(ylabel)
    return figure


def _marker(number: int, colour: str) -> dict[str, Any]:
    """Hollow, since the correct samplers lie on top of each other."""
    shape = _MARKERS[number % len(_MARKERS)]
    return {"color": colour, "marker": shape, "fillstyle": "none", "linestyle": "none", "mew": 1.4}


def _logarithmic(axes: Any, side: str, values: pd.Series) -> None:
    if not (values > 0).any():
        return
    axes.set(**{f"{side}scale": "log"})
    axis, is_narrow = getattr(axes, f"{side}axis"), values.max() < 60 * values[values > 0].min()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
