"""The HTML report of a fit: one file, with no script and nothing to fetch."""

import math
from pathlib import Path
from typing import TypeAlias

import jinja2
import numpy as np
import pandas as pd

from ppl_its._version import __version__
from ppl_its.posterior.axes import axes_of
from ppl_its.posterior.convergence import convergence
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import describe, spread
from ppl_its.report import figures
from ppl_its.report.checks import Check, check_choices, check_rewards
from ppl_its.report.curves import MOST_LINES, curves_of
from ppl_its.report.figures import Bar
from ppl_its.report.findings import INTERVAL, Findings, wins_by_arm
from ppl_its.report.panels import line_style
from ppl_its.report.words import (
    COMPETENCE,
    between,
    in_words,
    rounded,
    segments_in_words,
    tasks_in_words,
)
from ppl_its.runtime.text import printable

Fields: TypeAlias = dict[str, object]  # what the template knows of a section, or of a table's row
_MAX_ROWS = 2000
_MAX_ENTRIES = 1000  # of a site, whose convergence is checked
_SHORTFALLS = 8


def render(findings: Findings, without: pd.DataFrame | None, **texts: object) -> str:
    """`without` is the table of arms from the rewards alone, and `texts` go to the template."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        **texts,
        findings=findings,
        version=__version__,
        max_rows=_MAX_ROWS,
        max_entries=_MAX_ENTRIES,
        reward=findings.worded("reward"),
        checks=findings.posterior.diagnostics,
        tasks=None if findings.tasks is None else _tasks(findings.tasks),
        preferences=_preferences(findings) if findings.has_preferences else None,
        segments=_segments(findings),
        arms=_arms(findings, without),
        coefficients=[] if findings.coefficients is None else _described(findings.coefficients),
        curves=_curves(findings.posterior),
        most_lines=MOST_LINES,
        experts=_experts(findings),
        choices=_choices(findings.posterior),
        rewards=_rewards(findings),
        chains=_chains(findings.posterior),
        parameters=_described(findings.parameters),
        block_scales=_entries(findings.posterior, "block_scale"),
        arm_noises=_entries(findings.posterior, "arm_noise"),
    )


def _records(table: pd.DataFrame) -> list[Fields]:
    rows = table.head(_MAX_ROWS)
    pairs = zip(rows.index, rows.to_dict("records"), strict=True)
    return [row | {"name": name} for name, row in pairs]


def _described(table: pd.DataFrame) -> list[Fields]:
    return _records(in_words(table.head(_MAX_ROWS)))


def _entries(posterior: Posterior, site: str) -> list[Fields]:
    """Those of a site that has one axis, the largest first. The model may lack it."""
    if site not in posterior.draws:
        return []
    draws = posterior.draws[site]
    (axis,) = axes_of(posterior.problem, site, draws.shape[1:])
    table = describe(draws, INTERVAL).set_axis(list(axis.labels))
    return _described(table.sort_values("mean", ascending=False))


def _curves(posterior: Posterior) -> list[Fields]:
    found: list[Fields] = []
    for name, bands in curves_of(posterior).items():
        arms = [band.arm for band in bands if band.arm is not None]
        colours = {arm: line_style(number)["color"] for number, arm in enumerate(arms)}
        found.append({"name": name, "picture": figures.curve(bands, posterior), "arms": colours})
    return found


def _tasks(table: pd.DataFrame) -> Fields:
    return {
        "rows": _records(tasks_in_words(table).assign(share=table.prob_best)),
        "wins": _records(wins_by_arm(table)),
        "axis": Bar.over(0, 1, percent=True),
    }


def _arms(findings: Findings, without: pd.DataFrame | None) -> Fields:
    shown = findings.ranked.head(_MAX_ROWS)
    both = (
        shown if without is None else pd.concat([shown, without.reindex(shown.index)], join="inner")
    )
    texts = in_words(both, alike=True).to_dict("records")
    fits = [x | {"text": text} for x, text in zip(both.to_dict("records"), texts, strict=True)]
    rows = [{"name": x, "fits": fits[at :: len(shown)]} for at, x in enumerate(shown.index)]
    return {"rows": rows, "axis": Bar.over(both[["low", "high"]]), "compared": without is not None}


def _experts(findings: Findings) -> Fields:
    table = findings.experts
    gains = {"share": table.gain, "low": table.gain_low, "high": table.gain_high}
    return {
        "rows": _records(findings.experts_in_words().assign(**gains)),
        "axis": Bar.over(0, 1, table.gain_low.head(_MAX_ROWS).clip(-1, 1), percent=True),
        "competence": [name for name in COMPETENCE if name in table],
    }


def _preferences(findings: Findings) -> Fields:
    table = findings.ranked.head(_MAX_ROWS)
    rows = _records(in_words(table).assign(low=table.rank_low - 0.4, high=table.rank_high + 0.4))
    return {"rows": rows, "axis": Bar(0.5, table.rank_high.max() + 0.5, whole=True)}


def _segments(findings: Findings) -> Fields:
    segments, unit = findings.segments, findings.unit
    if segments is None:
        return {"rows": [], "worst": []}
    worst = segments.shortfalls.head(_SHORTFALLS if findings.rewarded else 0)

    def rows(table: pd.DataFrame) -> list[Fields]:
        if not len(table):
            return []
        lifts = unit.factor * table[["mean", "low", "high"]]
        return _records(segments_in_words(table, unit).assign(**lifts))

    return {
        "rows": rows(segments.by_context),
        "total": len(segments.by_context),
        "worst": rows(worst),
        "axis": Bar.over(0, unit.factor * worst[["low", "high"]]) if len(worst) else None,
    }


def _choices(posterior: Posterior) -> Fields | None:
    check = check_choices(posterior)
    if check is None:
        return None
    table = check.table.assign(outside=check.outside)
    # For each expert, the arm that the model explains worst, in units of the replicas' spread.
    width = table.high - table.low + 1 / table.rows
    table["surprise"] = (table.observed - table.middle).abs() / width
    groups = table.groupby(level=0, sort=False)
    worst = table.loc[groups.surprise.idxmax()].reset_index(level=1, names=["expert", "arm"])
    worst = worst.assign(missed=groups.outside.sum(), cells=groups.size())
    return _check(check, worst, is_share=True)


def _rewards(findings: Findings) -> Fields | None:
    check = check_rewards(findings.posterior)
    if check is None:
        return None
    table = check.table.assign(outside=check.outside)
    table = table.sort_values(["outside", "rows"], ascending=False, kind="stable")
    histogram = None
    if not (findings.family.is_rate or findings.log.decisions.schema.has_totals):
        histogram = figures.reward_histogram(check.outcomes, findings.worded("reward"))
    return _check(check, table, is_share=findings.family.is_rate) | {"histogram": histogram}


def _check(check: Check, shown: pd.DataFrame, *, is_share: bool) -> Fields:
    factor, unit = (100, "%") if is_share else (1, "")
    shown = shown.head(_MAX_ROWS)
    numbers = shown[["observed", "low", "high"]]
    scaled = list((factor * numbers).itertuples())
    step = factor * (shown.high - shown.low).median()
    shown = shown.assign(
        seen=[rounded(row.observed, step) + unit for row in scaled],
        expected=[between(row.low, row.high, step) + unit for row in scaled],
    )
    return {
        "check": check,
        "rows": _records(shown),
        "missed": int(check.outside.sum()),
        "picture": figures.agreement(check, percent=is_share),
        "axis": Bar.over(numbers, percent=is_share),
    }


def _chains(posterior: Posterior) -> list[Fields]:
    """For each site, its worst R-hat and ESS, and the trace of its slowest entry."""
    rows: list[Fields] = []
    for site in sorted(posterior.samples, key=lambda site: site != "theta"):
        values = posterior.samples[site]
        shape = values.shape[2:]
        entries = spread(math.prod(shape), _MAX_ENTRIES)
        columns = values.reshape(*values.shape[:2], -1)[..., entries]
        varies = (columns != columns[0, 0]).any((0, 1))
        (kept,) = np.nonzero(varies & np.isfinite(columns).all((0, 1)))
        if not len(kept):
            continue
        rhat, bulk_ess, tail_ess = convergence(columns[..., kept])
        ess = np.fmin(bulk_ess, tail_ess)
        if np.isnan(ess).all():
            continue
        slowest = kept[np.nanargmin(ess)]
        draws = columns[..., slowest]
        place = np.unravel_index(entries[slowest], shape)
        axes = axes_of(posterior.problem, site, shape)
        is_scale = site not in ("theta", "belief", "prior_mean") and bool((draws > 0).all())
        rows.append(
            {
                "name": site.replace("prior_scale", "prior_sd"),
                "rhat": f"{np.fmax.reduce(rhat):.3f}",
                "ess": f"{np.nanmin(ess):,.0f}",
                "entry": ", ".join(str(x.labels[at]) for x, at in zip(axes, place, strict=True)),
                "is_sampled": len(entries) < math.prod(shape),
                "picture": figures.trace(draws, log=is_scale),
            }
        )
    return rows
