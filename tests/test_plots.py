"""Every plot draws into the axes that it is given, and leaves the rest of their figure alone."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import ppl_its as its

MEASURES = ["energy_distance", "sd_ratio", "under_exploration", "regret", "seconds"]


def made_up(**levels):
    index = pd.MultiIndex.from_product(levels.values(), names=list(levels))
    values = 1.0 + np.arange(len(index))
    columns = {name: values * (1 + at) for at, name in enumerate(MEASURES)}
    columns |= {f"{name}_se": 0.1 for name in MEASURES}
    return pd.DataFrame(columns | {"energy_distance_floor": 0.5}, index)


BENCHMARK = made_up(sampler=["a", "$b"], problem=["easy", "hard"])
ALONG = made_up(sampler=["a", "$b"], step=[1, 10])


@pytest.mark.parametrize(
    ("plot", "table", "panels"),
    [
        (its.plot_error_against_cost, BENCHMARK, 2),
        (its.plot_regret_against_error, BENCHMARK, 2),
        (its.plot_along, ALONG, 4),
    ],
)
def test_given_axes_get_what_a_new_figure_would(plot, table, panels):
    def points(each):
        return [[line.get_xydata().tolist() for line in axes.lines] for axes in each]

    expected = points(plot(table).axes)
    figure = Figure()
    grid = figure.subplots(1, panels + 1)
    assert plot(table, ax=grid) is figure
    assert points(grid) == [*expected, []]
    assert grid[0].get_xlabel() and grid[0].get_legend() and not figure.legends
    figure.draw_without_rendering()

    figure = Figure()
    left, right = figure.subplots(1, 2)
    plot(table, ax=right)
    assert points(figure.axes[2:]) == expected
    assert all(axes.get_position().x0 > left.get_position().x1 for axes in figure.axes[2:])


def test_too_few_axes_are_refused():
    with pytest.raises(its.InputError, match="4 panels"):
        its.plot_along(ALONG, ax=Figure().subplots(1, 2))
    with pytest.raises(its.InputError, match="Matplotlib's axes"):
        its.plot_along(ALONG, ax=Figure())
