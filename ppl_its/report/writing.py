"""`write_report`: the page of `ppl-its fit --out`, from Python."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppl_its.errors import InputError, SamplerError
from ppl_its.evaluation.option_values import check_fitted_to
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.io import Log
from ppl_its.posterior.choice_share import restated
from ppl_its.posterior.fitting import fit, fit_quietly
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.task_result import TaskPosterior
from ppl_its.problem import History
from ppl_its.report.findings import Findings
from ppl_its.report.page import render, render_tasks
from ppl_its.report.task_findings import TaskFindings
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
    num_draws: int = 1000,
    num_chains: int = 4,
    seed: int = 0,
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
    settings: dict[str, Any] = {"sampler": sampler, "seed": seed, "progress": progress}
    settings |= {"num_draws": num_draws, "num_chains": num_chains}
    if posterior is None:
        posterior = fit(log.bandit(), log.demos(), **settings)
        notes = log.notes + log.assumptions()
    else:
        check_fitted_to(log, posterior)
        if not isinstance(posterior.target, Evidence | TaskEvidence):
            raise InputError("the report cannot check a whole model of your own; use to_arviz()")
        notes = [*log.notes, "The priors and the experts' competence are those of the given fit."]
    write_page(path, title, findings_of(log, posterior), notes, settings)
    return posterior


def findings_of(log: Log, posterior: Posterior) -> Findings:
    if isinstance(posterior, TaskPosterior):
        return TaskFindings.of(log, posterior)
    return Findings.of(log, posterior)


def write_page(
    path: str | os.PathLike[str],
    title: str,
    findings: Findings,
    notes: list[str],
    settings: dict[str, Any],
    reworded: Callable[[str], str] = str,
    *,
    files: bool = False,
) -> tuple[Findings, list[str]]:
    """Write the page, for which one task's rewards are also fitted alone.

    Returns the findings as the page has them, and the reasons to doubt that second fit.
    """
    checks, problem = findings.posterior.diagnostics, findings.posterior.problem
    without, doubts = None, list[str]()
    if not isinstance(findings, TaskFindings):
        without, doubts = _rewards_alone(findings.posterior, settings)
    if without is not None:
        checks = restated(checks, problem, findings.posterior.values, without.values)
        findings = replace(findings, posterior=replace(findings.posterior, diagnostics=checks))
    verdict, doubts = reworded(findings.worded(checks.verdict)), list(map(reworded, doubts))
    texts: Any = {"title": title, "notes": notes, "verdict": verdict, "files": files}
    if isinstance(findings, TaskFindings):
        page = render_tasks(findings, **texts)
    else:
        page = render(findings, without, doubts=doubts, **texts)
    with atomic(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return findings, doubts


def _rewards_alone(full: Posterior, settings: dict[str, Any]) -> tuple[Posterior | None, list[str]]:
    bandit, rows = full.problem.bandit, full.problem.rows
    arms = np.array(bandit.names, dtype=object)[rows.arms]
    history = History(arms, rows.rewards, features=rows.features, counts=rows.weights)
    try:
        without = fit_quietly(bandit, None, history, **settings)
    except SamplerError as error:  # The main fit is still worth its report.
        return None, [str(error)]
    return without, [x for x in without.diagnostics.problems if x not in full.diagnostics.problems]
