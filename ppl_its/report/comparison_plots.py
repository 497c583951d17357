"""Plots of a comparison of samplers, and of a calibration."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from ppl_its.errors import InputError, SamplerError
from ppl_its.laboratory.calibration import Calibration
from ppl_its.laboratory.comparison import REFERENCE
from ppl_its.laboratory.draws import entry_names
from ppl_its.posterior.result import Posterior
from ppl_its.report.panels import DATA, MISS, MODEL, Panels, Where, line_style, short, worst
from ppl_its.samplers.grid import theta_density

_MASSES = (0.99, 0.9, 0.5)
_MAX_POINTS = 1000
_BINS = 120
# Each panel's title, and where a correct sampler lies in it.
_PANELS = {
    "energy_distance": ("Energy distance", None),
    "sd_ratio": ("Sd over the reference's", 1.0),
    "under_exploration": ("Under-exploration", 0.0),
    "regret": ("Regret", None),
}


def plot_marginals(comparison: pd.DataFrame, *, max_panels: int = 12, ax: Where = None) -> Figure:
    """Each sampler's density of each entry of θ, over the reference's.

    Past `max_panels` entries, those on which the samplers are furthest off are shown.

    Args:
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    reference, others = _posteriors(comparison)
    truth = _flat(reference)
    draws = {name: _flat(post) for name, post in others.items()}
    errors = [abs(x.mean(0) - truth.mean(0)) + abs(x.std(0) - truth.std(0)) for x in draws.values()]
    shown = worst(np.max(errors, axis=0) / truth.std(0), max_panels)
    labels = entry_names(reference.problem)
    panels = Panels.of(len(shown), 2.3, ax)
    for axes, entry in zip(panels.axes, shown, strict=True):
        edges = _edges([truth[:, entry], *(x[:, entry] for x in draws.values())])
        middles = (edges[1:] + edges[:-1]) / 2
        shade = axes.fill_between(middles, _density(truth[:, entry], edges), color="0.82")
        lines = []
        for number, x in enumerate(draws.values()):
            lines += axes.plot(middles, _density(x[:, entry], edges), **line_style(number))
        axes.set_xlabel(short(labels[entry]), parse_math=False)
        axes.set(yticks=[], ylim=(0, None))
        axes.spines["left"].set_visible(False)
    names = map(short, [f"{reference.sampler} (reference)", *draws])
    panels.legend([shade, *lines], names, min(4, len(shown) + 2))
    part = f": the {len(shown)} worst of {len(labels)}" if len(shown) < len(labels) else ""
    panels.title(f"Posterior densities{part}")
    return panels.figure


def plot_contours(comparison: pd.DataFrame, *, ax: Where = None) -> Figure:
    """At d = 2, each sampler's draws on the contours of the posterior that the grid computes.

    Where the grid cannot serve the problem, the contours are smoothed from the reference's draws.

    Args:
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    reference, others = _posteriors(comparison)
    if (dim := reference.theta[0, 0].size) != 2:
        raise InputError(f"contours need a theta of 2 entries, not {dim}; use plot_marginals")
    draws = {name: _flat(post) for name, post in others.items()}
    edges = [_edges([x[:, i] for x in (_flat(reference), *draws.values())]) for i in (0, 1)]
    try:
        x, y, density = theta_density(reference.target)
        source = "the posterior, from the grid"
    except SamplerError:
        theta = _flat(reference)
        widths = [_bandwidth(theta[:, i], edges[i]) for i in (0, 1)]
        density = gaussian_filter(np.histogramdd(theta, bins=edges)[0], widths).T
        x, y = ((side[1:] + side[:-1]) / 2 for side in edges)
        source = "the reference's draws, smoothed"
    ordered = np.sort(density, axis=None)[::-1]
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum() / ordered.sum(), _MASSES)])
    labels = [short(name) for name in entry_names(reference.problem)]
    panels = Panels.of(len(draws), 3.0, ax)
    for number, (axes, (name, theta)) in enumerate(zip(panels.axes, draws.items(), strict=True)):
        first, second = theta[:: math.ceil(len(theta) / _MAX_POINTS)].T
        axes.scatter(first, second, s=5, color=line_style(number)["color"], alpha=0.5, linewidths=0)
        axes.contour(x, y, density, levels, colors=DATA, linewidths=0.9)
        axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
        axes.set_title(short(name), parse_math=False, fontsize="medium")
        axes.set_xlabel(labels[0], parse_math=False)
        axes.set_ylabel(labels[1], parse_math=False)
    panels.title(f"Draws on the 50%, 90% and 99% contours of\n{source}")
    return panels.figure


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
            style = line_style(number)
            step = x.index.get_level_values("step")
            lines.append(
                axes.errorbar(step, x[name], 2 * x[f"{name}_se"], marker="o", ms=3, **style)
            )
        if level is not None:
            axes.axhline(level, color="0.6", linewidth=0.8, zorder=0)
        axes.set(title=title, xlabel="step", xlim=limits, xscale="log")
    floor = comparison["energy_distance_floor"].groupby("step").mean()
    shade = panels.axes[0].fill_between(floor.index, floor, color="0.88", zorder=0)
    panels.legend([*lines, shade], [*map(short, rows), "Monte Carlo noise"], 6)
    return panels.figure


def plot_calibration(result: Calibration, *, max_panels: int = 12, ax: Where = None) -> Figure:
    """Each quantity's rank ECDF less the uniform one, in the band that a correct sampler keeps to.

    Past `max_panels` quantities, the failed ones and then those furthest off are shown.

    Args:
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    if not isinstance(result, Calibration):
        raise InputError(f"plot_calibration takes what calibrate returns, not {type(result)}")
    table, band, gaps = result.table, result.band, result.gaps
    count = len(result.ranks)
    shown = worst((table["max_deviation"] + ~table["passed"]).to_numpy(), max_panels)
    low = band.low / count - band.expected
    high = band.high / count - band.expected
    reach = 1.3 * max(abs(gaps).max(), high.max(), -low.min())
    panels = Panels.of(len(shown), 2.3, ax)
    for axes, at in zip(panels.axes, shown, strict=True):
        miss = table["miss"].iloc[at]
        axes.fill_between(band.expected, low, high, color="0.88")
        axes.axhline(0, color="0.6", linewidth=0.6)
        axes.plot(band.expected, gaps[at], color=MISS if miss else MODEL)
        axes.set(xlim=(0, 1), ylim=(-reach, reach))
        axes.set_title(short(table.index[at]), parse_math=False, fontsize="medium")
        axes.text(1, 0.98, miss, color=MISS, ha="right", va="top", transform=axes.transAxes)
    panels.label("rank of the truth among the draws, as a share", "ECDF less uniform")
    facts = [f"{count} data sets"]
    if result.missing:
        facts.append(f"{result.missing} more without draws")
    facts.append(f"{100 * result.level:g}% simultaneous bands")
    if len(shown) < len(table):
        facts.append(f"the {len(shown)} worst of {len(table)} quantities")
    outcome = "passed" if result.passed else "failed"
    panels.title(f"{short(result.sampler)} {outcome} calibration\n{', '.join(facts)}")
    return panels.figure


def _posteriors(comparison: pd.DataFrame) -> tuple[Posterior, dict[str, Posterior]]:
    """The reference, and the posterior of each row that has one."""
    stored = comparison.attrs.get("posteriors", {}) if isinstance(comparison, pd.DataFrame) else {}
    rows = {name: stored[name] for name in comparison.index if name in stored} if stored else {}
    if not rows:
        raise InputError("this has no draws to plot; pass the table that compare returned")
    return stored[REFERENCE], rows


def _flat(posterior: Posterior) -> Float[np.ndarray, "n entries"]:
    return posterior.theta.reshape(-1, posterior.theta[0, 0].size)


def _edges(columns: Iterable[np.ndarray]) -> np.ndarray:
    ends = np.array([np.quantile(column, [0.001, 0.999]) for column in columns])
    margin = 0.08 * (np.ptp(ends) or 1.0)
    return np.linspace(ends.min() - margin, ends.max() + margin, _BINS + 1)


def _bandwidth(values: np.ndarray, edges: np.ndarray) -> float:
    """Silverman's rule, in bins."""
    return max(0.5, 1.06 * values.std() * len(values) ** -0.2 / (edges[1] - edges[0]))


def _density(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    heights = np.histogram(values, edges)[0] / (len(values) * (edges[1] - edges[0]))
    return gaussian_filter1d(heights, _bandwidth(values, edges))
