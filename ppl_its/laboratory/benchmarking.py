"""Samplers on the frozen problems: the error and the cost of their draws, and their regret."""

import inspect
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.targets import target_of
from ppl_its.laboratory import judging
from ppl_its.laboratory.distances import MEASURES, MIN_DRAWS
from ppl_its.laboratory.draws import Draws
from ppl_its.laboratory.judging import Bench, Entry, Judge, Row, by_label
from ppl_its.laboratory.problems import catalogue
from ppl_its.laboratory.problems.frozen import CHAINS, FrozenProblem
from ppl_its.problem import Problem, checks
from ppl_its.runtime.fingerprint import fingerprint
from ppl_its.runtime.process import library_versions
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.describing import describe_sampler
from ppl_its.samplers.registry import CLASSES, resolve
from ppl_its.simulation.pieces import Store
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.runs import Runner, concatenated
from ppl_its.simulation.settings import Experiment
from ppl_its.simulation.simulation import health_problems, variable

Benchmarked = str | Sampler | Callable[..., Draws]
# A sampler, a function that gives draws, or the name of a baseline.
Entrant = Adapter | Callable[..., Draws] | str

# The learners that ignore the experts' choices, and the rule of each.
BASELINES = {"partial": "thompson", "epsilon_greedy": "epsilon_greedy"}
_WITH_ERRORS = (*MEASURES, "sd_ratio", "gradients", "densities", "ess_per_second", "seconds")


class RowSizes(NamedTuple):
    num_draws: int
    num_repeats: int
    num_runs: int
    horizon: int


FULL = RowSizes(num_draws=1000, num_repeats=3, num_runs=100, horizon=100)
QUICK = FULL._replace(num_draws=500, num_repeats=2, num_runs=20)


def benchmark(
    samplers: Iterable[Benchmarked] | Mapping[str, Benchmarked] | Benchmarked,
    problems: Iterable[str | FrozenProblem] | str | FrozenProblem | None = None,
    *,
    quick: bool = False,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: Progress = None,
    num_draws: int | None = None,
    num_repeats: int | None = None,
    num_runs: int | None = None,
    horizon: int | None = None,
) -> pd.DataFrame:
    """Each sampler's error, cost and regret on each frozen problem, with their standard errors.

    Args:
        samplers: names or samplers, or a dict of them by label. "partial" and "epsilon_greedy" use
            the rewards alone, and have only a regret. A function from a problem to `Draws` has only
            an error and a time; it is called for each repeat, with a `seed` if it takes one.
        problems: some of `problems()`, or their names. By default, all.
        quick: smaller defaults for the sizes below, which docs/comparing.md lists.
        out: a folder that keeps each finished row, so that a rerun computes only what is missing.
        seed: a row depends on this, and not on which other rows are asked for.
        progress: as for `fit`, counting rows.
        num_draws: in each of a fit's four chains.
        num_repeats: the independent fits behind each error and cost.
        num_runs, horizon: the runs of Thompson sampling behind each regret, and their length.

    Returns:
        A row for each (sampler, problem). Where a sampler cannot serve, its `verdict` says why.
    """
    usual = QUICK if quick else FULL
    sizes = RowSizes(
        num_draws=_size(num_draws, "num_draws", usual.num_draws, MIN_DRAWS // CHAINS),
        num_repeats=_size(num_repeats, "num_repeats", usual.num_repeats),
        num_runs=_size(num_runs, "num_runs", usual.num_runs),
        horizon=_size(horizon, "horizon", usual.horizon),
    )
    seed = checks.integer(seed, "seed", 0)
    entrants = by_label(samplers, _entrant, _name)
    trials = [_Trial(problem, sizes, seed) for problem in _chosen(problems)]
    store = None if out is None else Store(out)
    if store is not None:
        # Before any work, so that a sampler which cannot be described is refused at once.
        described = {name: _describe(entrant) for name, entrant in entrants.items()}
        store.prepare()

    rows: dict[tuple[str, str], Row] = {}
    with reporting(progress, "Benchmarking") as tick:
        tick(0, len(entrants) * len(trials))
        for name, entrant in entrants.items():
            for trial in trials:
                if store is None:
                    row = trial.row(entrant)
                else:
                    row = trial.stored_row(entrant, described[name], store)
                rows[name, trial.problem.name] = row
                tick(len(rows), len(entrants) * len(trials))
    index = pd.MultiIndex.from_tuples(list(rows), names=["sampler", "problem"])
    return pd.DataFrame(list(rows.values()), index, _columns())


def _size(given: int | None, name: str, usual: int, minimum: int = 1) -> int:
    return usual if given is None else checks.integer(given, name, minimum)


def _columns() -> list[str]:
    """Those of a comparison, with standard errors. A stored reference has no time."""
    columns = []
    for name in judging.COLUMNS:
        if name not in ("reference_ess_per_second", "verdict"):
            columns.append(name)
        if name in _WITH_ERRORS:
            columns.append(f"{name}_se")
    return [*columns, "regret", "regret_se", "seconds_per_decision", "verdict", "notes"]


class _Trial:
    """One problem, with the judge and the worlds that every sampler meets on it."""

    def __init__(self, problem: FrozenProblem, sizes: RowSizes, seed: int) -> None:
        self.problem = problem
        self._sizes = sizes
        self._seed = seed
        sequence = np.random.SeedSequence([seed, zlib.crc32(problem.name.encode())])
        self._run_seed, *self._fit_seeds = sequence.generate_state(1 + sizes.num_repeats).tolist()

    def stored_row(self, entrant: Entrant, description: object, store: Store) -> Row:
        """The row from the folder, where it is put first if it is missing."""
        settings = {"sampler": description, "problem": self.problem.describe(), "seed": self._seed}
        settings |= self._sizes._asdict() | {"versions": library_versions()}
        identity = json.dumps(settings, sort_keys=True)
        return json.loads(store.text(identity, lambda: json.dumps(self.row(entrant))))

    def row(self, entrant: Entrant) -> Row:
        row: Row = {"coordinates": "", "notes": "", "reference_converged": not self._judge.doubts}
        notes: list[str] = []
        if isinstance(entrant, str):
            row["verdict"] = "baseline: it ignores the choices"
            row |= self._regret("partial", BASELINES[entrant], notes)
        else:
            try:
                row |= self._error_and_cost(entrant, notes)
            except SamplerError as error:
                return row | {"verdict": f"no draws: {error}"}
            if isinstance(entrant, Adapter):
                row |= self._regret(entrant, "thompson", notes)
        return row | {"notes": " ".join(notes)}

    @cached_property
    def _bench(self) -> Bench:
        problem = Problem.of(self.problem.bandit, self.problem.demos, self.problem.history)
        return Bench(problem, target_of(problem), self._sizes.num_draws, CHAINS)

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._bench.problem, self._bench.run(self.problem.reference, 0).posterior)

    @cached_property
    def _replay(self) -> Replay:
        sizes = self._sizes
        return self.problem.replay(sizes.num_runs, horizon=sizes.horizon, seed=self._run_seed)

    def _error_and_cost(self, entrant: Adapter | Callable[..., Draws], notes: list[str]) -> Row:
        entries = [self._fit(entrant, seed) for seed in self._fit_seeds]
        first = entries[0].posterior
        if len(entries) > 1 and np.array_equal(first.theta, entries[1].posterior.theta):
            notes.append("Each repeat gave the same draws, so there are no standard errors.")
            entries = entries[:1]
        if sites := sorted(self._judge.reference.samples.keys() - first.samples.keys()):
            notes.append(f"Not judged on {', '.join(sites)}, which only the reference has.")
        repeats = pd.DataFrame([self._judge.row(_name(entrant), entry) for entry in entries])
        numbers = repeats.drop(columns=["coordinates", "verdict"])
        # Only the first repeat compiles.
        row = dict(numbers.mean()) | {"compile_seconds": entries[0].compile_seconds}
        row |= {f"{name}_se": numbers[name].sem() for name in _WITH_ERRORS}
        by_gravity = sorted(repeats.index, key=lambda at: _gravity(repeats["verdict"][at]))
        typical = by_gravity[len(by_gravity) // 2]
        notes += entries[typical].posterior.diagnostics.doubts
        return row | dict(repeats.loc[typical, ["coordinates", "verdict"]])

    def _fit(self, entrant: Adapter | Callable[..., Draws], seed: int) -> Entry:
        if isinstance(entrant, Adapter):
            return self._bench.costed(entrant, seed)
        options = {"seed": seed} if "seed" in inspect.signature(entrant).parameters else {}
        start = time.perf_counter()
        draws = entrant(self.problem, **options)
        seconds = time.perf_counter() - start
        if not isinstance(draws, Draws):
            raise InputError(f"{_name(entrant)} must return Draws, not {type(draws).__name__}")
        entry = self._bench.run(draws, seed)
        return entry._replace(seconds=seconds) if draws.seconds is None else entry

    def _regret(self, method: Adapter | str, policy: str, notes: list[str]) -> Row:
        runs = self._sizes.num_runs
        horizon = self._sizes.horizon
        try:
            runner = Runner(Experiment(self._replay, method, seed=self._run_seed, policy=policy))
            runner.compile()
        except SamplerError as error:
            notes.append(f"No regret: {error}")
            return {}
        start = time.perf_counter()
        played = concatenated(runner.play(range(runs), np.array([horizon])))
        seconds = time.perf_counter() - start
        result = xr.Dataset({name: variable(name, x) for name, x in played.items()})
        notes += [f"In the runs, {problem}" for problem in health_problems(result, horizon)]
        regrets = pd.Series(played["regret"][:, 0])
        return {
            "regret": regrets.mean(skipna=False),
            "regret_se": regrets.sem(skipna=False),
            "seconds_per_decision": seconds / (runs * horizon),
        }


def _gravity(verdict: str) -> tuple[bool, ...]:
    return tuple(word in verdict for word in ("differs", "not converged", "borderline"))


def _entrant(given: object) -> Entrant:
    if isinstance(given, str) and given not in CLASSES:
        if given not in BASELINES:
            known = ", ".join((*CLASSES, *BASELINES))
            raise InputError(f"unknown sampler {given!r}; choose from {known}")
        return given
    if isinstance(given, Draws):
        raise InputError("Draws are of one problem; give a function from a problem to its Draws")
    if callable(given) and not isinstance(given, type | Sampler):
        return given
    return resolve(given)


def _name(entrant: Entrant) -> str:
    if isinstance(entrant, str):
        return entrant
    return entrant.name if isinstance(entrant, Adapter) else getattr(entrant, "__name__", "draws")


def _describe(entrant: Entrant) -> dict[str, object]:
    """A user's sampler is known by its code and settings, as it must be in a later process."""
    if isinstance(entrant, str):
        return {"baseline": entrant}
    if not isinstance(entrant, Adapter):
        return {"code": fingerprint(entrant)}
    described = describe_sampler(entrant)
    if "class" in described:
        return described | {"code": fingerprint(entrant.sampler)}
    return described


def _chosen(problems: object) -> list[FrozenProblem]:
    known = catalogue.problems()
    problems = known if problems is None else problems
    if isinstance(problems, Mapping):
        problems = problems.values()
    if isinstance(problems, str) or not isinstance(problems, Iterable):
        problems = [problems]
    found = {}
    for given in problems:
        problem = known.get(given) if isinstance(given, str) else given
        if not isinstance(problem, FrozenProblem):
            raise InputError(f"unknown problem {given!r}; choose from {', '.join(known)}")
        found[problem.name] = problem
    if not found:
        raise InputError("problems is empty; name at least one, or leave it out for all")
    return list(found.values())
