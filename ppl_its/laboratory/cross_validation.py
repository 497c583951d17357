"""Leaving out whole experts, since one expert's choices share one belief."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.problem import Bandit, Demos, History, Problem, checks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.contract import Sampler


def leave_one_expert_out(
    bandit: Bandit,
    demos: Demos,
    history: History | None = None,
    *,
    max_fits: int = 20,
    sampler: str | Sampler = "nuts",
    num_draws: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
) -> pd.DataFrame:
    """How well the model predicts each expert as a newcomer, from a fit without their log.

    It refits, since importance sampling cannot undo a whole log. Each row is scored alone, as by
    `Posterior.log_predictive`, so the sums can be set beside ArviZ's `elpd_loo`. The arguments
    other than `max_fits` are those of `fit`.

    Args:
        max_fits: with more experts than this, they are left out in so many random folds.

    Returns:
        For each expert their `decisions`, their `fold`, and the summed log probabilities
        `elpd_choices` and `elpd_rewards`. Higher is better. To compare two models, take the
        differences of their rows, whose scatter gives the standard error.
    """
    problem = Problem.of(bandit, demos, history)
    logs = [
        replace(log, name=name)
        for log, name in zip(problem.demos, problem.expert_names, strict=True)
    ]
    scored = [j for j, log in enumerate(logs) if len(log)]
    if not scored:
        raise InputError("there is no expert with a decision to leave out")
    count = min(checks.integer(max_fits, "max_fits", 2), len(scored))
    order = list(scored)
    if count < len(scored):
        np.random.default_rng(checks.integer(seed, "seed", 0)).shuffle(order)
    rows = {}
    with reporting(progress, "Leaving experts out") as report:
        for fold in range(count):
            held = order[fold::count]
            posterior = fit_quietly(
                problem.bandit,
                [log for j, log in enumerate(logs) if j not in held],
                history,
                sampler=sampler,
                num_draws=num_draws,
                num_chains=num_chains,
                seed=seed,
                model=model,
                progress=False,
                is_record=problem.tasks is not None,  # even if this fold leaves only one task
            )
            for doubt in posterior.diagnostics.doubts:
                warnings.warn(f"In fold {fold}: {doubt}", InferenceWarning, stacklevel=2)
            table = posterior.log_predictive([logs[j] for j in held])
            owners = np.repeat(held, [len(logs[j]) for j in held])
            sums = table.groupby(owners).sum(min_count=1)
            for j in held:
                rows[j] = (logs[j].size, fold, sums["choice"][j], sums["reward"][j])
            report(fold + 1, count)
    names = pd.Index([logs[j].name for j in scored], name="expert")
    columns = ["decisions", "fold", "elpd_choices", "elpd_rewards"]
    return pd.DataFrame([rows[j] for j in scored], names, columns)
