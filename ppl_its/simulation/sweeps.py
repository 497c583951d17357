"""`sweep`: a grid of scenarios and methods, as one Dataset."""

import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ppl_its.errors import InferenceWarning
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.simulation.executors import connected, play_here, play_on_cluster
from ppl_its.simulation.pieces import Piece, Store
from ppl_its.simulation.plan import Job, Methods, Over, Plan, make_plan
from ppl_its.simulation.playing import dims_of
from ppl_its.simulation.settings import (
    Assume,
    AssumeBandit,
    Experiment,
    PolicyLike,
    Worlds,
    bandit_of,
    check_runs,
)
from ppl_its.simulation.simulation import health_problems, provenance, run_coords, variable

if TYPE_CHECKING:
    from distributed import Client

# A piece is seconds of work: little to lose, and much more than it costs to send and store.
_PIECE_DECISIONS = 100_000
_PIECE_RUNS = 100
_MAX_WARNINGS = 10


def sweep(
    world: Worlds,
    *,
    over: Over = None,
    methods: Methods = ("partial", "nuts"),
    assume: Assume = None,
    assume_bandit: AssumeBandit = None,
    model: Callable[..., None] | None = None,
    num_runs: int = 100,
    seed: int = 0,
    record_steps: int | Sequence[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    executor: "Client | str | None" = None,
    progress: Progress = None,
    policy: PolicyLike = "thompson",
    record: Sequence[str] | None = None,
    half_life: float | None = None,
    assume_horizon: int | None = None,
) -> xr.Dataset:
    """`simulate` each method at every combination of the values in `over`, with the same numbers.

    Args:
        world: a `Scenario` or a `Replay`, which gives every setting that is not swept.
        over: lists of values, by a field of `Scenario` or by "assume.beta", "assume.lam",
            "assume.trust", "assume.bias", "assume.lapse", "assume.learning", "policy",
            "half_life" or
            "assume_horizon"; or under "assume", "assume_bandit" or "policy", a dict from labels to
            values of that argument.
        methods: names or samplers, or a dict from labels to them.
        assume: the `Expert` that the learner believes in, or one for each. None is the truth,
            or inferred competence where "assume.trust" is swept.
        assume_bandit, model: as for `simulate`.
        num_runs: for each method and setting.
        seed: for the worlds and the learner.
        record_steps: the steps (from 1) to keep, or how many to keep, evenly spaced; None for all.
        out: a folder that keeps finished runs, so that a later call plays only what is missing.
        executor: a Dask client or a scheduler's address. By default this machine's cores.
        progress: as for `fit`, counting runs.
        policy, record, half_life, assume_horizon: as for `simulate`.

    Returns:
        The variables of `simulate`, with `method` and the swept names as their first dimensions.
        What a method or a setting lacks is NaN. An axis that is not all numbers has text labels.
        Select with a dict, `result.sel({"method": "nuts"})`: `method=` is a keyword of `sel`.
    """
    num_runs = check_runs(world, num_runs)
    base = Experiment(
        world,
        seed=seed,
        assume=assume,
        assume_bandit=assume_bandit,
        model=model,
        policy=policy,
        record=record,
        half_life=half_life,
        assume_horizon=assume_horizon,
    )
    store = None if out is None else Store(out)
    plan = make_plan(base, over, methods, num_runs, record_steps, stored=store is not None)
    table = _Table(plan, num_runs)
    with connected(executor) as client, reporting(progress, "Sweeping") as report:
        if store:
            for job in plan.jobs:
                for piece in store.read(job.identity, job.constants, num_runs):
                    table.add(job, piece)
        work = {job: ranges for job in plan.jobs if (ranges := table.missing(job))}
        if store and work:
            store.prepare()
        total = len(plan.jobs) * num_runs
        done = total - sum(len(runs) for ranges in work.values() for runs in ranges)
        report(done, total)
        pieces = play_here(work) if client is None else play_on_cluster(work, client)
        with closing(pieces):
            for job, piece in pieces:
                if store:
                    store.write(job.identity, job.constants, piece)
                table.add(job, piece)
                done += len(piece.runs)
                report(done, total)

    result = table.dataset().assign_coords(run_coords(world, num_runs))
    versions = {name: ", ".join(sorted(found)) for name, found in table.versions.items()}
    result.attrs = provenance(base.seed, plan.settings, versions)
    for problem in _problems(result, plan, table.versions):
        warnings.warn(problem, InferenceWarning, stacklevel=2)
    return result


class _Table:
    """The result, filled in as pieces arrive in any order."""

    def __init__(self, plan: Plan, num_runs: int) -> None:
        self.plan = plan
        self.num_runs = num_runs
        self.shape = (*map(len, plan.coords.values()), num_runs)
        self.sizes = {
            "step": len(plan.steps),
            "expert": max(job.experiment.world.num_experts for job in plan.jobs),
            "entry": max(bandit_of(job.experiment.world).dim for job in plan.jobs),
        }
        self.filled = {job: np.zeros(num_runs, bool) for job in plan.jobs}
        self.arrays: dict[str, np.ndarray] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self.versions: dict[str, set[str]] = {}

    def add(self, job: Job, piece: Piece) -> None:
        runs = slice(piece.runs.start, min(piece.runs.stop, self.num_runs))
        self.filled[job][runs] = True
        for name, version in piece.versions.items():
            self.versions.setdefault(name, set()).add(version)
        for name, array in piece.arrays.items():
            if name not in self.arrays:
                tail = tuple(self.sizes[dim] for dim in dims_of(name)[1:])
                self.arrays[name] = np.full(self.shape + tail, np.nan)
                self.dtypes[name] = array.dtype
            within = (runs, *map(slice, array.shape[1:]))
            for cell in job.cells:
                self.arrays[name][cell + within] = array[: runs.stop - runs.start]

    def missing(self, job: Job) -> list[range]:
        """The runs still to play, in pieces."""
        size = min(_PIECE_RUNS, max(1, _PIECE_DECISIONS // job.experiment.world.horizon))
        edges = np.flatnonzero(np.diff(self.filled[job], prepend=True, append=True))
        return [
            range(first, last)
            for start, stop in edges.reshape(-1, 2).tolist()
            for first, last in itertools.pairwise([*range(start, stop, size), stop])
        ]

    def dataset(self) -> xr.Dataset:
        variables = {}
        for name in sorted(self.arrays, key=lambda name: (name != "regret", name)):
            array = self.arrays[name]
            if not np.isnan(array).any():
                array = array.astype(self.dtypes[name], copy=False)
            variables[name] = variable(name, array, self.plan.coords)
        return xr.Dataset(variables, self.plan.coords | {"step": self.plan.steps})


def _problems(result: xr.Dataset, plan: Plan, versions: dict[str, set[str]]) -> list[str]:
    problems = []
    for job in plan.jobs:
        cell = result.isel(dict(zip(plan.coords, job.cells[0], strict=True)))
        found = health_problems(cell, job.experiment.world.horizon)
        problems += [f"{job.place}: {problem}" for problem in found]
    if len(problems) > _MAX_WARNINGS:
        more = len(problems) - _MAX_WARNINGS + 1
        problems[-more:] = [f"{more} more such problems; see the result's variables of health."]
    if mixed := [f"{k} {' and '.join(sorted(v))}" for k, v in versions.items() if len(v) > 1]:
        problems.append(
            f"the runs were played with {', '.join(mixed)}, which may draw other random numbers, "
            "so that runs no longer pair. To play them all alike, give a new folder as out."
        )
    return problems
