"""The plot of a calibration."""

from matplotlib.figure import Figure

from ppl_its.errors import InputError
from ppl_its.laboratory.calibration import Calibration
from ppl_its.report.panels import MISS, MODEL, Panels, Where, short, worst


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
