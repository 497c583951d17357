"""The plot of a comparison along runs."""

import pandas as pd
from matplotlib.figure import Figure

from ppl_its.errors import InputError
from ppl_its.report.panels import Panels, Where, line_style, short

# Each panel's title, and where a correct sampler lies in it.
_PANELS = {
    "energy_distance": ("Energy distance", None),
    "sd_ratio": ("Sd over the reference's", 1.0),
    "under_exploration": ("Under-exploration", 0.0),
    "regret": ("Regret", None),
}


def plot_along(comparison: pd.DataFrame, *, ax: Where = None) -> Figure:
    """Each sampler's distance from the reference by step, and its regret, ± two standard errors.

    Args:
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    if not (isinstance(comparison, pd.DataFrame) and comparison.index.names == ["sampler", "step"]):
        raise InputError("pass the table that compare returned for a Scenario or a Replay")
    panels = Panels.of(len(_PANELS), 2.8, ax)
    rows = dict(list(comparison.groupby("sampler", sort=False)))
    steps = comparison.index.get_level_values("step")
    limits = (steps.min() / 1.3, steps.max() * 1.3)  # A panel may have no values to take them from.
    for axes, (name, (title, level)) in zip(panels.axes, _PANELS.items(), strict=True):
        lines = []
        for number, x in enumerate(rows.values()):
            style = line_style(number) | {"marker": "o", "markersize": 3}
            step = x.index.get_level_values("step")
            lines.append(axes.errorbar(step, x[name], 2 * x[f"{name}_se"], **style))
        if level is not None:
            axes.axhline(level, color="0.6", linewidth=0.8, zorder=0)
        axes.set(title=title, xlabel="step", xlim=limits, xscale="log")
    floor = comparison["energy_distance_floor"].groupby("step").mean()
    lines.append(panels.axes[0].fill_between(floor.index, floor, color="0.88", zorder=0))
    panels.legend(lines, [*map(short, rows), "Monte Carlo noise"], 6)
    return panels.figure
