"""`write_report`: the page of `ppl-its fit --out`, from Python."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ppl_its.errors import InputError, SamplerError
from ppl_its.evaluation.fits import Fit, check_fitted_to
from ppl_its.io import Log
from ppl_its.posterior.choice_share import restated
from ppl_its.posterior.fitting import fit_quietly, warned
from ppl_its.posterior.result import Posterior
from ppl_its.problem import History
from ppl_its.report.findings import Findings, arm_table
from ppl_its.report.page import render
from ppl_its.runtime.files import atomic
from ppl_its.runtime.progress import Progress
from ppl_its.samplers.contract import Sampler


def write_report(
    log: Log,
    path: str | os.PathLike[str],
    *,
    posterior: Posterior | None = None,
    title: str = "the log",
    sampler: str | Sampler = "nuts",
    num_draws: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
) -> Posterior:
    """Write one HTML page about a log's arms, segments and experts, and return the fit behind it.

    Args:
        posterior: a fit to `log.demos()`. By default the log's own model is fitted.
        title: what the heading calls the log.
        sampler: with the remaining options as for `fit`, which also fits the rewards alone.
    """
    if not isinstance(log, Log):
        raise InputError(f"log must be what read_log returns, not {type(log).__name__}")
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise InputError(f"{path} cannot be written; name a file in a folder that exists")
    fit = partial(
        fit_quietly,
        sampler=sampler,
        num_draws=num_draws,
        num_chains=num_chains,
        seed=seed,
        model=model,
        progress=progress,
    )
    if posterior is None:
        posterior = warned(fit(log.bandit(), log.demos()))
        notes = log.notes + log.assumptions()
    else:
        check_fitted_to(log, posterior)
        notes = [*log.notes, "The priors and the experts' competence are those of the given fit."]
    if posterior.target.is_whole:
        notes = [*log.notes, "The model is a whole one of your own."]
    write_page(path, title, Findings.of(log, posterior), notes, fit)
    return posterior


def write_page(
    path: str | os.PathLike[str],
    title: str,
    findings: Findings,
    notes: list[str],
    fit: Fit,
    reworded: Callable[[str], str] = str,
    *,
    has_files: bool = False,
) -> tuple[Findings, list[str]]:
    """Write the page, for which the rewards are also fitted alone.

    Returns the findings as the page has them, and the reasons to doubt that second fit.
    """
    full = findings.posterior
    checks = full.diagnostics
    arms = None
    alone, doubts = _rewards_alone(full, fit)
    if alone is not None:
        arms = arm_table(findings.log, full.problem.decisions, alone)
        checks = restated(checks, full.problem, full.values, alone.values)
        findings = replace(findings, posterior=replace(full, diagnostics=checks))
    doubts = list(map(reworded, doubts))
    verdict = reworded(findings.worded(checks.verdict))
    page = render(
        findings,
        arms,
        title=title,
        notes=notes,
        verdict=verdict,
        doubts=doubts,
        has_files=has_files,
    )
    with atomic(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return findings, doubts


def _rewards_alone(full: Posterior, fit: Fit) -> tuple[Posterior | None, list[str]]:
    """A fit without the choices where there can be one, and the doubts about it."""
    problem = full.problem
    bandit, rows = problem.bandit, problem.rows
    if full.target.is_whole:  # It may read its data in any way, so none can be taken from it.
        return None, []
    tasks = None
    if problem.tasks is not None:
        if rows.tasks is None or len(np.unique(rows.tasks)) < problem.num_tasks:
            return None, []  # The fit would lack the tasks that have no reward.
        tasks = np.array(problem.tasks.names, dtype=object)[rows.tasks]
    arms = np.array(bandit.names, dtype=object)[rows.arms]
    history = History(arms, rows.rewards, features=rows.features, counts=rows.weights, tasks=tasks)
    try:
        alone = fit(bandit, None, history)
    except SamplerError as error:  # The main fit is still worth its report.
        return None, [str(error)]
    return alone, [x for x in alone.diagnostics.problems if x not in full.diagnostics.problems]
