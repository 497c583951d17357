"""Numbers and tables as text, with no more digits than they deserve."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.runtime.text import percent

COMPETENCE = ("beta", "lam", "bias", "lapse", "learning")
SURE = 0.9
_STRONG = math.log(1.5)  # A habit is named if it changes the odds by this factor, and is sure.


class Unit(NamedTuple):
    """How mean rewards are written."""

    factor: float
    sign: str
    step: float  # a typical sd, which sets the decimals; NaN where the values have no scale

    def __call__(self, value: float) -> str:
        return rounded(self.factor * value, self.factor * self.step) + self.sign

    def gain(self, value: float) -> str:
        """A difference, which for rates is in points."""
        text = rounded(self.factor * value, self.factor * self.step)
        return f"+{text}" if value > 0 and text.strip("0.") else text

    @property
    def of_gains(self) -> str:
        return " points" if self.sign else ""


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
    if "prob_preferred" in table:
        text["chance preferred"] = table.prob_preferred.map(percent)
        places = zip(table.rank_low, table.rank_high, strict=True)
        text["rank"] = [f"{low} to {high}" if low < high else str(low) for low, high in places]
    return text


def experts_in_words(table: pd.DataFrame) -> pd.DataFrame:
    text = table.filter(["tasks", "decisions"]).map("{:,}".format)
    for name in filter(table.__contains__, COMPETENCE):
        say = _share if name == "lapse" else rounded
        rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        text[name] = [_with_interval(say, *row) for row in rows]
    text["picks best"] = table.prob_picks_best.map(percent)
    for column, heading in {"gain": "gain", "gain_beforehand": "beforehand"}.items():
        if column in table:
            text[heading] = ["-" if math.isnan(x) else f"{round(100 * x)}%" for x in table[column]]
    text["guide"] = verdicts(table)
    return text


def verdicts(experts: pd.DataFrame) -> pd.Series:
    """One word for each: their `guide`, unless they are surely contrary."""
    if "prob_contrary" not in experts:
        return experts.guide
    return experts.guide.mask(experts.prob_contrary >= SURE, "contrary")


def _with_interval(say: Callable[[float], str], median: float, low: float, high: float) -> str:
    if low < high:
        return f"{say(median)} ({say(low)} to {say(high)})"
    return say(median) if median else "0"


def strongest_habits(habits: pd.DataFrame, *, with_odds: bool) -> dict[Hashable, str]:
    """For each expert who has a clear one."""
    clear = habits[(habits.low * habits.high > 0) & (habits["mean"].abs() > _STRONG)]
    found = {}
    for (expert, entry), logit in clear["mean"].sort_values(key=abs).items():
        found[expert] = f"for {entry}" if logit > 0 else f"against {entry}"
        if with_odds:
            odds = np.exp(logit)
            found[expert] += f" (odds × {odds:,.0f})" if odds >= 10 else f" (odds × {odds:.2f})"
    return found


def tasks_in_words(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "decisions": table.decisions.map("{:,}".format),
        "best arm": table.arm,
        "chance best": table.prob_best.map(percent),
        "next": table.next_arm.fillna("-"),
        "its chance": table.next_chance.map(percent),
    }
    return pd.DataFrame(columns)


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else percent(share)


def segments_in_words(table: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Of any table of `Segments`. Without a scale, it has only the arms."""
    text = pd.DataFrame({"decisions": table.decisions.map("{:,}".format)})
    scaled = not math.isnan(unit.step)
    if "best" in table:
        text["best arm"] = table.best
        text["chance best"] = table.chance.map(percent)
        if scaled:
            text["its value"] = table.value.map(unit)
    text["chosen most"] = table.usual
    text["how often"] = table.share.map("{:.0%}".format)
    if scaled:
        text["value as chosen"] = table.logged.map(unit)
        text["lift"] = table["mean"].map(unit.gain)
        text["90% interval"] = table.low.map(unit.gain) + " to " + table.high.map(unit.gain)
    return text


def between(low: float, high: float, sd: float = math.nan) -> str:
    return "-" if math.isnan(low) else f"{rounded(low, sd)} to {rounded(high, sd)}"
