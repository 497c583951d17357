"""The report's pictures, and the axes of the bars in its tables.

No picture holds a user's text: names stay in the HTML, where any script and any `$` shows as it is.
"""

import base64
import io
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from ppl_its.posterior.result import Posterior
from ppl_its.report.checks import Check
from ppl_its.report.curves import Line, draw_bands
from ppl_its.report.panels import DATA, MISS, MODEL
from ppl_its.report.words import rounded


@dataclass(frozen=True)
class Bar:
    """Where values lie along a bar, in percent of its width."""

    low: float
    high: float
    percent: bool = False
    whole: bool = False  # whether only whole numbers have ticks

    @classmethod
    def over(cls, *values: ArrayLike, percent: bool = False) -> "Bar":
        found = np.concatenate([np.ravel(x) for x in values]).astype(float)
        found = found[np.isfinite(found)]
        low, high = (found.min(), found.max()) if len(found) else (0.0, 1.0)
        margin = 0.04 * ((high - low) or abs(high) or 1.0)
        return cls(low - margin, high + margin, percent)

    def __call__(self, value: float) -> float:
        return round(float(np.clip(100 * (value - self.low) / (self.high - self.low), 0, 100)), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        # Long numbers leave room for fewer labels.
        count = 7 if len(rounded(self.high, 10 * (self.high - self.low))) < 6 else 3
        locator = MaxNLocator(count, steps=[1, 2, 5, 10], integer=self.whole)
        values = locator.tick_values(self.low, self.high)
        factor, unit = (100, "%") if self.percent else (1, "")
        # `rounded` keeps two digits of its second argument, and a tick needs only the step's first.
        step = 10.1 * factor * (values[1] - values[0])
        inside = [value for value in values if self.low <= value <= self.high]
        return [(self(value), rounded(factor * value, step) + unit) for value in inside]


def agreement(check: Check, *, percent: bool) -> str:
    """What the log shows against what the model expects."""
    figure, axes = _figure(4.4, 3.2)
    for outside, colour in ((False, MODEL), (True, MISS)):
        part = check.table[check.outside == outside]
        axes.vlines(part.observed, part.low, part.high, color=colour, alpha=0.45, linewidth=1.5)
        axes.plot(part.observed, part.middle, "o", color=colour, markersize=3.5)
    start = float(check.table.observed.iloc[0])
    axes.axline((start, start), slope=1, color=DATA, linewidth=0.8)
    axes.set(xlabel="in the log", ylabel="in the replicas")
    if percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(nbins=5)
    return _embedded(figure)


def reward_histogram(rewards: Float[np.ndarray, "1+replicas rows"], label: str) -> str:
    """The log's rewards (the first row) over the band of the replicas' (the others)."""
    low, high = np.quantile(rewards[1:], [0.002, 0.998])
    bins = int(np.clip(2 * rewards.shape[1] ** (1 / 3), 6, 40))
    edges = np.linspace(min(low, rewards[0].min()), max(high, rewards[0].max()), bins + 1)
    counts = np.stack([np.histogram(row, edges)[0] for row in rewards])
    few, many = np.quantile(counts[1:], [0.05, 0.95], axis=0)
    figure, axes = _figure(4.4, 3.2)
    axes.stairs(many, edges, baseline=few, fill=True, color=MODEL, alpha=0.3, label="replicas")
    axes.stairs(counts[0], edges, color=DATA, linewidth=1.5, label="the log")
    axes.set(xlabel=label, ylabel="rows")
    axes.locator_params(nbins=5)
    axes.legend(frameon=False)
    return _embedded(figure)


def curve(bands: list[Line], posterior: Posterior) -> str:
    """The mean reward along one number."""
    figure, axes = _figure(4.4, 3.0)
    draw_bands(axes, bands, posterior)
    axes.locator_params(nbins=6)
    return _embedded(figure)


def trace(draws: Float[np.ndarray, "chain draw"], *, log: bool) -> str:
    """One line for each chain."""
    figure = Figure(figsize=(4.2, 0.5))
    axes = figure.add_axes((0, 0, 1, 1))
    values = np.log(draws) if log else draws
    axes.plot(values.T, linewidth=0.4, alpha=0.6)
    axes.margins(x=0)
    low, high = np.quantile(values, [0.005, 0.995])
    if low < high:  # One draw from a heavy tail would flatten all the others.
        axes.set_ylim(low - (high - low) / 4, high + (high - low) / 4)
    axes.set_axis_off()
    return _embedded(figure)


def _figure(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _embedded(figure: Figure) -> str:
    """A data address. A PNG stays small however many points it holds."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
