"""From a problem with several tasks to its checked posterior."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ppl_its.errors import InputError
from ppl_its.inference.fast.task_building import build_task_evidence, with_frame
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.posterior.tables import spread
from ppl_its.posterior.task_result import TaskPosterior
from ppl_its.problem import Bandit, Demonstrations, Problem, checks, limits
from ppl_its.problem.tasks import Tasks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.registry import resolve

_MOST_ERRORS = 10_000_000  # numbers in their draws
_CHECKED = 200  # entries of a site that has some for each task, or for each expert and arm


def fit_record(
    bandit: Bandit,
    demos: Sequence[Demonstrations],
    seed: int,
    *,
    sampler: Any = "nuts",
    num_draws: int = 1000,
    num_chains: int = 4,
    progress: Progress = False,
) -> TaskPosterior:
    """A fit to carry over. Even a record of one task gets the plate over tasks here."""
    problem = Problem.of(bandit, demos, across_tasks=True)
    if problem.tasks is None:
        named = tuple(replace(x, tasks=y.tasks) for x, y in zip(problem.demos, demos, strict=True))
        problem = replace(problem, demos=named, tasks=Tasks.of(named, bandit.dim))
    sizes: Any = {"num_draws": num_draws, "num_chains": num_chains}
    return fit_tasks(problem, resolve(sampler), **sizes, seed=seed, progress=progress)


def fit_tasks(
    problem: Problem,
    sampler: Adapter,
    *,
    num_draws: int,
    num_chains: int,
    seed: int,
    progress: Progress,
    fast: bool = True,
    keeps_errors: bool = False,
) -> TaskPosterior:
    """This does not warn. The errors' draws are kept if they are few, or if asked."""
    if not fast:
        raise InputError("fast=False serves one task; give numpyro_model to NumPyro's own MCMC")
    total = checks.integer(num_draws, "num_draws") * checks.integer(num_chains, "num_chains")
    evidence = build_task_evidence(problem)
    sizes = {name: total * math.prod(shape) for name, shape in evidence.shapes.items()}
    if not keeps_errors and sizes.get("error", 0) + sizes.get("shared_error", 0) > _MOST_ERRORS:
        evidence = replace(evidence, keeps_errors=False)
    cells = sum(sizes.get(name, 0) for name in ("theta", *evidence.inferred))
    limits.within(cells, 4 * limits.MAX_CELLS, "numbers in the draws", "take fewer draws")
    sampler.check(evidence)
    with reporting(progress, "Sampling") as report:
        samples, stats = run_chains(
            sampler,
            with_frame(evidence),
            num_draws=num_draws,
            num_chains=num_chains,
            seed=seed,
            progress=report,
        )
    checked = {}
    for name in samples.keys() - {"error", "shared_error"}:
        columns = samples[name].reshape(num_chains, num_draws, -1)
        is_large = name in evidence.shapes
        checked[name] = columns[..., spread(columns.shape[2], _CHECKED)] if is_large else columns
    found = diagnose(sampler, checked, stats)
    return TaskPosterior(samples, stats, sampler.name, found, problem, evidence, seed)
