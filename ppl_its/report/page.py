"""The HTML report of a fit: one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ppl_its._version import __version__
from ppl_its.io import printable
from ppl_its.model.priors import POPULATION
from ppl_its.posterior.convergence import convergence
from ppl_its.posterior.result import Posterior
from ppl_its.problem.bandit import theta_labels
from ppl_its.report import figures
from ppl_its.report.checks import Check, check_choices, check_rewards
from ppl_its.report.figures import Axis
from ppl_its.report.findings import Findings, arm_table
from ppl_its.report.task_findings import TaskFindings
from ppl_its.report.words import (
    COMPETENCE,
    between,
    experts_in_words,
    in_words,
    percent,
    rounded,
    segments_in_words,
)

MAX_ROWS = 500
_MAX_TASKS = 2000
_SHORTFALLS = 8


def render(findings: Findings, without: Posterior | None, **texts: Any) -> str:
    """The page. `without` is the fit to the rewards alone, and `texts` go to the template."""
    post, experts = findings.posterior, findings.experts.head(MAX_ROWS)
    gains = {"share": experts.gain, "low": experts.gain_low, "high": experts.gain_high}
    return _filled(
        "page.html.jinja",
        findings,
        **texts,
        reward=findings.worded("reward"),
        segments=_segments(findings),
        competence=[name for name in COMPETENCE if name in experts],
        preferences=_preferences(findings) if findings.has_preferences else None,
        arms=_arms(findings, without),
        experts=_records(experts_in_words(experts).assign(**gains)),
        coefficients=[] if findings.coefficients is None else _described(findings.coefficients),
        choices=_choices(post) if len(experts) else None,
        rewards=_rewards(findings) if findings.rewarded else None,
        chains=_chains(post),
    )


def render_tasks(findings: TaskFindings, **texts: Any) -> str:
    """The page for several tasks. It lists them all, and folds away all but the first."""
    experts, words = findings.experts, findings.records_in_words()
    gains = {"share": experts.gain, "low": experts.gain_low, "high": experts.gain_high}
    return _filled(
        "tasks.html.jinja",
        findings,
        **texts,
        max_rows=_MAX_TASKS,
        experts=_records(
            words.assign(**gains, kind=words.guide.replace("contrary", "poor")), _MAX_TASKS
        ),
        arms=_records(findings.by_arm(), _MAX_TASKS),
        tasks=_records(
            findings.tasks_in_words().assign(share=findings.tasks.prob_best), _MAX_TASKS
        ),
        chance_axis=Axis.over(0, 1, percent=True),
    )


def _filled(template: str, findings: Findings, max_rows: int = MAX_ROWS, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "rounded": rounded}
    lowest = findings.experts.gain_low.head(max_rows).clip(-1, 1)
    return environment.get_template(template).render(
        **values,
        findings=findings,
        version=__version__,
        max_rows=max_rows,
        checks=findings.posterior.diagnostics,
        gain_axis=Axis.over(0, 1, lowest, percent=True),
        parameters=_described(findings.parameters),
    )


def _records(table: pd.DataFrame, most: int = MAX_ROWS) -> list[dict[str, Any]]:
    rows = table.head(most)
    pairs = zip(rows.index, rows.to_dict("records"), strict=True)
    return [row | {"name": name} for name, row in pairs]


def _described(table: pd.DataFrame) -> list[dict[str, Any]]:
    return _records(in_words(table.head(MAX_ROWS)))


def _arms(findings: Findings, without: Posterior | None) -> dict[str, Any]:
    both = [findings.ranked.head(MAX_ROWS)]
    if without is not None:
        both.append(arm_table(findings.log, without).loc[both[0].index])
    words = in_words(joined := pd.concat(both, join="inner"), alike=True).to_dict("records")
    fits = [x | {"text": text} for x, text in zip(joined.to_dict("records"), words, strict=True)]
    rows = [{"name": x, "fits": fits[at :: len(both[0])]} for at, x in enumerate(both[0].index)]
    return {"rows": rows, "axis": Axis.over(*(table[["low", "high"]] for table in both))}


def _preferences(findings: Findings) -> dict[str, Any]:
    table = findings.ranked.head(MAX_ROWS)
    rows = _records(in_words(table).assign(low=table.rank_low - 0.4, high=table.rank_high + 0.4))
    return {"rows": rows, "axis": Axis(0.5, table.rank_high.max() + 0.5, whole=True)}


def _segments(findings: Findings) -> dict[str, Any]:
    if (segments := findings.segments) is None:
        return {"rows": [], "worst": []}
    unit, ends = findings.unit, ["low", "high"]
    worst = segments.shortfalls.head(_SHORTFALLS * findings.rewarded)

    def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
        if not len(table):
            return []
        return _records(
            segments_in_words(table, unit).assign(**unit.factor * table[["mean", *ends]])
        )

    return {
        "rows": rows(segments.by_context),
        "total": len(segments.by_context),
        "worst": rows(worst),
        "axis": Axis.over(0, unit.factor * worst[ends]) if len(worst) else None,
    }


def _choices(post: Posterior) -> dict[str, Any]:
    check = check_choices(post)
    table = check.table.assign(outside=check.outside)
    # For each expert, the arm that the model explains worst, in units of the replicas' spread.
    table["surprise"] = (table.observed - table.middle).abs() / (
        table.high - table.low + 1 / table.rows
    )
    groups = table.groupby(level=0, sort=False)
    worst = table.loc[groups.surprise.idxmax()].reset_index(level=1, names=["expert", "arm"])
    worst = worst.assign(missed=groups.outside.sum(), cells=groups.size())
    return _check(check, worst, percent=True)


def _rewards(findings: Findings) -> dict[str, Any]:
    (check, rewards), clicks = check_rewards(findings.posterior), findings.family.is_rate
    table = check.table.assign(outside=check.outside)
    table = table.sort_values(["outside", "rows"], ascending=False, kind="stable")
    result = _check(check, table, percent=clicks)
    label = findings.worded("reward")
    return result | {"histogram": None if clicks else figures.reward_histogram(rewards, label)}


def _check(check: Check, shown: pd.DataFrame, *, percent: bool) -> dict[str, Any]:
    rows = _records(shown)
    factor, unit = (100, "%") if percent else (1, "")
    step = factor * (shown.high - shown.low).median()
    for row in rows:
        seen, low, high = (factor * row[key] for key in ("observed", "low", "high"))
        row["seen"] = rounded(seen, step) + unit
        row["expected"] = between(low, high, step) + unit
    return {
        "check": check,
        "rows": rows,
        "missed": int(check.outside.sum()),
        "picture": figures.agreement(check, percent=percent),
        "axis": Axis.over(shown[["observed", "low", "high"]].head(MAX_ROWS), percent=percent),
    }


def _chains(post: Posterior) -> list[dict[str, Any]]:
    """For each site, its worst R-hat and ESS, and the trace of its slowest entry."""
    entries, experts = theta_labels(post.problem.bandit), post.problem.expert_names
    axes: dict[str, list[Any]] = {"theta": [entries], "belief": [experts, entries]}
    axes |= {name: [experts] for name in ("beta", "lam", "lapse")} | {"population": [POPULATION]}
    rows = []
    for site in sorted(post.samples, key=lambda site: site != "theta"):
        values = post.samples[site]
        columns = values.reshape(*values.shape[:2], -1)
        varies = (columns != columns[0, 0]).any((0, 1))
        (kept,) = np.nonzero(varies & np.isfinite(columns).all((0, 1)))
        table = convergence(columns[..., kept]) if len(kept) else np.full((3, 1), np.nan)
        if np.isnan(ess := np.fmin(table[1], table[2])).all():
            continue
        slowest = kept[np.nanargmin(ess)]
        place = np.unravel_index(slowest, values.shape[2:])
        draws, entry = columns[..., slowest], zip(axes.get(site, []), place, strict=False)
        positive = site not in ("theta", "belief", "prior_mean") and bool((draws > 0).all())
        rows.append(
            {
                "name": site.replace("prior_scale", "prior_sd"),
                "rhat": f"{np.fmax.reduce(table[0]):.3f}",
                "ess": f"{np.nanmin(ess):,.0f}",
                "entry": ", ".join(str(names[at]) for names, at in entry),
                "picture": figures.trace(draws, log=positive),
            }
        )
    return rows
