"""Plots of a comparison and of a calibration."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from ppl_its.errors import InputError, SamplerError
from ppl_its.io import printable
from ppl_its.posterior.result import Posterior
from ppl_its.problem import checks
from ppl_its.problem.bandit import theta_labels
from ppl_its.report.figures import DATA, MISS, MODEL
from ppl_its.studies.calibration import Calibration
from ppl_its.studies.comparison import REFERENCE

_MASSES = (0.99, 0.9, 0.5)
_MAX_POINTS = 1000
_BINS = 120


def plot_marginals(comparison: pd.DataFrame, *, max_panels: int = 12) -> Figure:
    """Each sampler's density of each entry of θ, over the reference's.

    Past `max_panels` entries, those on which the samplers are furthest off are shown.
    """
    reference, others = _posteriors(comparison)
    truth, draws = _flat(reference), {name: _flat(post) for name, post in others.items()}
    errors = [abs(x.mean(0) - truth.mean(0)) + abs(x.std(0) - truth.std(0)) for x in draws.values()]
    shown = _worst(np.max(errors, axis=0) / truth.std(0), max_panels)
    labels = theta_labels(reference._problem.bandit)
    figure, panels = _panels(len(shown), 2.3)
    for axes, entry in zip(panels, shown, strict=True):
        edges = _edges([truth[:, entry], *(x[:, entry] for x in draws.values())])
        middles = (edges[1:] + edges[:-1]) / 2
        lines = [axes.fill_between(middles, _density(truth[:, entry], edges), color="0.82")]
        for number, x in enumerate(draws.values()):
            lines += axes.plot(middles, _density(x[:, entry], edges), color=_colour(number))
        axes.set_xlabel(_short(f"theta[{labels[entry]!r}]"), parse_math=False)
        axes.set(yticks=[], ylim=(0, None))
        axes.spines["left"].set_visible(False)
    names = map(_short, [f"{reference.sampler} (reference)", *draws])
    columns = min(4, len(shown) + 2)
    legend = figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    part = f": the {len(shown)} worst of {len(labels)}" * (len(shown) < len(labels))
    figure.suptitle(f"Posterior densities{part}")
    return figure


def plot_contours(comparison: pd.DataFrame) -> Figure:
    """At d = 2, each sampler's draws on the contours of the posterior that the grid computes.

    Where the grid cannot serve the problem, the contours are smoothed from the reference's draws.
    """
    reference, others = _posteriors(comparison)
    if (dim := reference.theta.shape[-1]) != 2:
        raise InputError(f"contours need a theta of 2 entries, not {dim}; use plot_marginals")
    draws = {name: _flat(post) for name, post in others.items()}
    edges = [_edges([x[:, i] for x in (_flat(reference), *draws.values())]) for i in (0, 1)]
    x, y, density, source = _surface(reference, edges)
    ordered = np.sort(density, axis=None)[::-1]
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum() / ordered.sum(), _MASSES)])
    labels = [_short(f"theta[{name!r}]") for name in theta_labels(reference._problem.bandit)]
    figure, panels = _panels(len(draws), 3.0)
    for number, (axes, (name, theta)) in enumerate(zip(panels, draws.items(), strict=True)):
        points = theta[:: -(-len(theta) // _MAX_POINTS)]
        axes.scatter(*points.T, s=5, color=_colour(number), alpha=0.5, linewidths=0)
        axes.contour(x, y, density, levels, colors=DATA, linewidths=0.9)
        axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
        axes.set_title(_short(name), parse_math=False, fontsize="medium")
        axes.set_xlabel(labels[0], parse_math=False)
        axes.set_ylabel(labels[1], parse_math=False)
    figure.suptitle(f"Draws on the 50%, 90% and 99% contours of\n{source}")
    return figure


def plot_calibration(result: Calibration, *, max_panels: int = 12) -> Figure:
    """Each quantity's rank ECDF less the uniform one, in the band that a correct sampler keeps to.

    Past `max_panels` quantities, the failed ones and then those furthest off are shown.
    """
    if not isinstance(result, Calibration):
        raise InputError(f"plot_calibration takes what calibrate returns, not {type(result)}")
    table, band, count = result.table, result._band, len(result.ranks)
    shown = _worst((table["max_deviation"] + ~table["passed"]).to_numpy(), max_panels)
    gaps = result._below / count - band.expected
    low, high = band.low / count - band.expected, band.high / count - band.expected
    reach = 1.3 * max(abs(gaps).max(), high.max(), -low.min())
    figure, panels = _panels(len(shown), 2.3)
    for axes, at in zip(panels, shown, strict=True):
        miss = table["miss"].iloc[at]
        axes.fill_between(band.expected, low, high, color="0.88")
        axes.axhline(0, color="0.6", linewidth=0.6)
        axes.plot(band.expected, gaps[at], color=MISS if miss else MODEL)
        axes.set(xlim=(0, 1), ylim=(-reach, reach))
        axes.set_title(_short(table.index[at]), parse_math=False, fontsize="medium")
        axes.text(1, 0.98, miss, color=MISS, ha="right", va="top", transform=axes.transAxes)
    figure.supxlabel("rank of the truth among the draws, as a share", fontsize="medium")
    figure.supylabel("ECDF less uniform", fontsize="medium")
    outcome = "passed" if result.passed else "failed"
    part = f", the {len(shown)} worst of {len(table)} quantities" * (len(shown) < len(table))
    missing = f", {result.missing} more without draws" * bool(result.missing)
    figure.suptitle(
        f"{_short(result.sampler)} {outcome} calibration\n{count} data sets{missing}, "
        f"{100 * result.level:g}% simultaneous bands{part}",
        parse_math=False,
    )
    return figure


def _posteriors(comparison: pd.DataFrame) -> tuple[Posterior, dict[str, Posterior]]:
    """The reference, and the posterior of each row that has one."""
    stored = comparison.attrs.get("posteriors", {}) if isinstance(comparison, pd.DataFrame) else {}
    rows = {name: stored[name] for name in comparison.index if name in stored} if stored else {}
    if not rows:
        raise InputError("this has no draws to plot; pass the table that compare returned")
    return stored[REFERENCE], rows


def _surface(reference: Posterior, edges: list[np.ndarray]) -> tuple[Any, Any, np.ndarray, str]:
    """θ's density on cells of equal area, in the layout of `Axes.contour`, and its source."""
    from ppl_its.samplers.grid import theta_density

    evidence: Any = reference._evidence  # The grid itself refuses a user's own model.
    try:
        return *theta_density(evidence), "the posterior, from the grid"
    except SamplerError:
        theta = _flat(reference)
        widths = [_bandwidth(theta[:, i], edges[i]) for i in (0, 1)]
        density = gaussian_filter(np.histogramdd(theta, bins=edges)[0], widths)
        x, y = ((side[1:] + side[:-1]) / 2 for side in edges)
        return x, y, density.T, "the reference's draws, smoothed"


def _panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    figure = Figure((max(3.0 * columns, 5.5), height * rows + 1.0), layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
    return figure, panels


def _worst(errors: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` largest, in their own order."""
    return np.sort(np.argsort(-errors)[: checks.integer(count, "max_panels")])


def _flat(posterior: Posterior) -> np.ndarray:
    return posterior.theta.reshape(-1, posterior.theta.shape[-1])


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


def _colour(number: int) -> Any:
    return colormaps["tab10"](number % 10)


def _short(text: object) -> str:
    line = printable(text)
    return line if len(line) <= 32 else f"{line[:29]}..."
