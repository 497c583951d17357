"""Plots of a comparison."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from ppl_its.errors import InputError, SamplerError
from ppl_its.laboratory.comparison import REFERENCE
from ppl_its.laboratory.draws import entry_names
from ppl_its.posterior.result import Posterior
from ppl_its.report.panels import DATA, Panels, Where, line_style, short, worst

_MASSES = (0.99, 0.9, 0.5)
_MAX_POINTS = 1000
_BINS = 120


class _Surface(NamedTuple):
    """θ's density on cells of equal area, in the layout of `Axes.contour`."""

    x: np.ndarray
    y: np.ndarray
    density: np.ndarray
    source: str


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
        lines = [axes.fill_between(middles, _density(truth[:, entry], edges), color="0.82")]
        for number, x in enumerate(draws.values()):
            lines += axes.plot(middles, _density(x[:, entry], edges), **line_style(number))
        axes.set_xlabel(short(labels[entry]), parse_math=False)
        axes.set(yticks=[], ylim=(0, None))
        axes.spines["left"].set_visible(False)
    names = map(short, [f"{reference.sampler} (reference)", *draws])
    panels.legend(lines, names, min(4, len(shown) + 2))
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
    x, y, density, source = _surface(reference, edges)
    ordered = np.sort(density, axis=None)[::-1]
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum() / ordered.sum(), _MASSES)])
    labels = [short(name) for name in entry_names(reference.problem)]
    panels = Panels.of(len(draws), 3.0, ax)
    for number, (axes, (name, theta)) in enumerate(zip(panels.axes, draws.items(), strict=True)):
        points = theta[:: math.ceil(len(theta) / _MAX_POINTS)]
        axes.scatter(*points.T, s=5, color=line_style(number)["color"], alpha=0.5, linewidths=0)
        axes.contour(x, y, density, levels, colors=DATA, linewidths=0.9)
        axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
        axes.set_title(short(name), parse_math=False, fontsize="medium")
        axes.set_xlabel(labels[0], parse_math=False)
        axes.set_ylabel(labels[1], parse_math=False)
    panels.title(f"Draws on the 50%, 90% and 99% contours of\n{source}")
    return panels.figure


def _posteriors(comparison: pd.DataFrame) -> tuple[Posterior, dict[str, Posterior]]:
    """The reference, and the posterior of each row that has one."""
    stored = comparison.attrs.get("posteriors", {}) if isinstance(comparison, pd.DataFrame) else {}
    rows = {name: stored[name] for name in comparison.index if name in stored} if stored else {}
    if not rows:
        raise InputError("this has no draws to plot; pass the table that compare returned")
    return stored[REFERENCE], rows


def _surface(reference: Posterior, edges: list[np.ndarray]) -> _Surface:
    from ppl_its.samplers.grid import theta_density

    try:
        return _Surface(*theta_density(reference.target), "the posterior, from the grid")
    except SamplerError:
        theta = _flat(reference)
        widths = [_bandwidth(theta[:, i], edges[i]) for i in (0, 1)]
        density = gaussian_filter(np.histogramdd(theta, bins=edges)[0], widths)
        x, y = ((side[1:] + side[:-1]) / 2 for side in edges)
        return _Surface(x, y, density.T, "the reference's draws, smoothed")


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
