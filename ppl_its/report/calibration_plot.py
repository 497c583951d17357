"""The plot of a calibration."""

from matplotlib.figure import Figure

from ppl_its.errors import InputError
from ppl_its.laboratory.calibration import Calibration
from ppl_its.report.panels import MISS, MODEL, panel_grid, short, worst


def plot_calibration(result: Calibration, *, max_panels: int = 12) -> Figure:
    """Each quantity's rank ECDF less the uniform one, in the band that a correct sampler keeps to.

    Past `max_panels` quantities, the failed ones and then those furthest off are shown.
    """
    if not isinstance(result, Calibration):
        raise InputError(f"plot_calibration takes what calibrate returns, not {type(result)}")
    table, band, count = result.table, result.band, len(result.ranks)
    shown = worst((table["max_deviation"] + ~table["passed"]).to_numpy(), max_panels)
    gaps = result.gaps
    low, high = band.low / count - band.expected, band.high / count - band.expected
    reach = 1.3 * max(abs(gaps).max(), high.max(), -low.min())
    figure, panels = panel_grid(len(shown), 2.3)
    for axes, at in zip(panels, shown, strict=True):
        miss = table["miss"].iloc[at]
        axes.fill_between(band.expected, low, high, color="0.88")
        axes.axhline(0, color="0.6", linewidth=0.6)
        axes.plot(band.expected, gaps[at], color=MISS if miss else MODEL)
        axes.set(xlim=(0, 1), ylim=(-reach, reach))
        axes.set_title(short(table.index[at]), parse_math=False, fontsize="medium")
        axes.text(1, 0.98, miss, color=MISS, ha="right", va="top", transform=axes.transAxes)
    figure.supxlabel("rank of the truth among the draws, as a share", fontsize="medium")
    figure.supylabel("ECDF less uniform", fontsize="medium")
    outcome = "passed" if result.passed else "failed"
    part = f", the {len(shown)} worst of {len(table)} quantities" * (len(shown) < len(table))
    missing = f", {result.missing} more without draws" * bool(result.missing)
    figure.suptitle(
        f"{short(result.sampler)} {outcome} calibration\n{count} data sets{missing}, "
        f"{100 * result.level:g}% simultaneous bands{part}",
        parse_math=False,
    )
    return figure
