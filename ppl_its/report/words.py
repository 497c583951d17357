"""Numbers and tables as text, with no more digits than they deserve."""

import math

import numpy as np
import pandas as pd


def percent(chance: float) -> str:
    """Draws can show that a chance is small, but not that it is 0 or 1."""
    if math.isnan(chance):
        return "-"
    if not 0.001 <= chance <= 0.999:
        return "<0.1%" if chance < 0.5 else ">99.9%"
    return f"{chance:.0%}" if 0.095 <= chance < 0.99 else f"{chance:.1%}"


def rounded(value: float, sd: float = math.nan) -> str:
    """`value` to the second digit of `sd`, or without one to three significant digits."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else str(value)
    if not 0 < sd < math.inf:
        return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    decimals = 1 - math.floor(math.log10(sd))
    if -9 <= decimals <= 7:
        return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"
    digits = decimals + math.floor(math.log10(max(abs(value), sd)))
    return f"{value:.{min(digits, 16)}e}"


def in_words(table: pd.DataFrame, *, alike: bool = False) -> pd.DataFrame:
    """A table of means and intervals as text. Rows that are `alike` share their decimals."""
    steps = np.full(len(table), table.sd[table.sd > 0].min()) if alike else table.sd
    rows = [
        [rounded(row.mean, sd), rounded(row.sd, sd), between(row.low, row.high, sd)]
        for row, sd in zip(table.itertuples(), steps, strict=True)
    ]
    text = pd.DataFrame(rows, index=table.index, columns=["mean", "sd", "90% interval"])
    if "prob_best" in table:
        text["chance best"] = table.prob_best.map(percent)
    return text


def experts_in_words(table: pd.DataFrame) -> pd.DataFrame:
    text = pd.DataFrame({"decisions": table.decisions.map("{:,}".format)})
    for name in ("beta", "lam"):
        text[name] = [
            f"{rounded(median)} ({between(low, high)})" if low < high else rounded(median)
            for median, low, high in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        ]
    gains = ["-" if math.isnan(gain) else f"{round(100 * gain)}%" for gain in table.gain]
    chances = table.prob_picks_best.map(percent)
    return text.assign(**{"picks best": chances, "gain": gains, "guide": table.guide})


def between(low: float, high: float, sd: float = math.nan) -> str:
    return "-" if math.isnan(low) else f"{rounded(low, sd)} to {rounded(high, sd)}"
