"""The curves of a log's default model: how the mean reward changes with each number."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from ppl_its.agent.arms import encoding_of
from ppl_its.errors import InputError
from ppl_its.io.coding import Coding, Number
from ppl_its.posterior import tables
from ppl_its.posterior.result import Posterior
from ppl_its.report.panels import Panels, Where, keep_plain, line_style, short
from ppl_its.runtime.text import worded

MOST_LINES = 6
_MOST_ARMS = 128  # that are averaged
_DRAWS = 1000
_INTERVAL = 0.9


class Line(NamedTuple):
    """One line, with the `mean`, `low` and `high` at each value of the number."""

    arm: str | None  # None for a feature, whose curve all the arms share
    table: pd.DataFrame


def curves_of(posterior: Posterior) -> dict[str, list[Line]]:
    """By the name of each number that has a curve. Every other column stands at its average."""
    bandit = posterior.problem.bandit
    encoding = encoding_of(bandit)
    if encoding is None or posterior.target.is_whole:
        return {}
    coding = encoding.coding
    draws = posterior.values[tables.spread(len(posterior.values), _DRAWS)]

    def band(arm: str | None, features: np.ndarray, points: np.ndarray) -> Line:
        by_task = draws.means(features).reshape(len(draws), -1, len(points))
        return Line(arm, tables.describe(by_task.mean(1), _INTERVAL).set_axis(points))

    found = {}
    for curve in encoding.bends.curves:
        term = coding.terms[curve.column]
        assert isinstance(term, Number)
        centred = np.array(curve.knots)
        points = term.mean + centred
        if curve.column < len(coding.features):
            arms = np.flatnonzero(coding.is_described)
            arms = arms[tables.spread(len(arms), _MOST_ARMS)]
            features = bandit.expanded(_lines(coding, curve.column, centred, arms), arms)
            found[term.name] = [band(None, features.mean(1), points)]
            continue
        bands = []
        for arm, name in enumerate(coding.arms):
            arms = np.array([arm])
            features = bandit.expanded(_lines(coding, curve.column, centred, arms), arms)
            bands.append(band(name, features[:, 0], points))
        found[term.name] = _contenders(bands, bandit.family.sign)
    return found


def _lines(
    coding: Coding, column: int, centred: Float[np.ndarray, " points"], arms: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "points n d"]:
    """The lines' features of these arms along one number. A feature of 0 is an average one."""
    own = np.zeros((len(centred), len(arms), coding.entries.shape[1]))
    has_level = int(coding.levels > 0)
    own[..., :has_level] = 1
    is_described = coding.is_described[arms]
    own[:, ~is_described, has_level : coding.slots[0].start] = 1  # the constant of "none"
    if column >= len(coding.features):  # Along a context, an arm keeps the features that it has.
        for term, slot in zip(coding.features, coding.slots, strict=False):
            if term.name in coding.fixed:
                own[:, is_described, slot] = term.encode(
                    coding.fixed[term.name][arms[is_described]]
                )
    own[..., coding.slots[column].start] = centred[:, None]
    lines = np.zeros((len(centred), len(arms), coding.dim))
    np.put_along_axis(lines, coding.entries[arms][None], own, -1)
    return lines


def _contenders(bands: list[Line], sign: float) -> list[Line]:
    """The arms that come closest to being the best anywhere, in their own order."""
    earnings = sign * np.array([band.table["mean"] for band in bands])
    shortfalls = (earnings.max(0) - earnings).min(1)
    return [bands[at] for at in np.sort(np.argsort(shortfalls, kind="stable")[:MOST_LINES])]


def draw_bands(axes: Axes, bands: list[Line], posterior: Posterior) -> list[Line2D]:
    """With no text of the user's."""
    lines = []
    for number, (_, table) in enumerate(bands):
        style = line_style(number)
        axes.fill_between(
            table.index, table.low, table.high, color=style["color"], alpha=0.18, linewidth=0
        )
        lines += axes.plot(table.index, table["mean"], **style)
    family = posterior.problem.bandit.family
    is_rewarded = len(posterior.problem.rows.arms) > 0
    axes.set_ylabel(worded(family.noun, family.sign < 0) if is_rewarded else "value")
    if family.is_rate:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return lines


def plot_curves(posterior: Posterior, *, ax: Where = None) -> Figure:
    """Plot the mean reward along each number of a log, with its 90% band.

    The other columns stand at their averages, and tasks are averaged. A context has a line for each
    arm, or for the six that come closest to being the best.

    Args:
        posterior: a fit of `log.bandit()`.
        ax: axes to draw in, one for each panel, or a single one to divide among them.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"plot_curves takes what fit returns, not {type(posterior).__name__}")
    curves = curves_of(posterior)
    if not curves:
        raise InputError(
            "this fit has no curves; `log.bandit()` has one for each feature or context that is a "
            "number with three values or more"
        )
    panels = Panels.of(len(curves), 2.8, ax)
    for axes, (name, bands) in zip(panels.axes, curves.items(), strict=True):
        lines = draw_bands(axes, bands, posterior)
        axes.set_xlabel(short(name), parse_math=False)
        if bands[0].arm is not None:
            keep_plain(axes.legend(lines, [short(band.arm) for band in bands], frameon=False))
    return panels.figure
