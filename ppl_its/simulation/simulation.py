"""`simulate`: the regret of one method in one scenario."""

import json
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Int

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.problem import checks, limits
from ppl_its.runtime.process import library_versions
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.health import TOLERATED
from ppl_its.simulation.playing import dims_of
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.runs import Runner, concatenated
from ppl_its.simulation.settings import (
    RECORDS,
    Assume,
    AssumeBandit,
    Experiment,
    Method,
    PolicyLike,
    Worlds,
    check_runs,
    require_recorded,
)

FORMAT_VERSION = 1
_MEANINGS = {
    "regret": "cumulative gap in mean reward; NaN once the sampler had no draw to give",
    "divergences": "decisions with a divergent transition",
    "stuck": "decisions at which the chain did not move",
    "failed_solves": "decisions whose solve did not converge",
    "arms_shown": "distinct arms in the logs, the size of the paper's set U_A",
    "best_shown": "whether the best arm is in the logs",
    "well_informed": "share of draws with lam > 3 in the last tenth of the run",
    "beta_estimate": "beta by maximum likelihood or entropy",
    "beta_at_bound": "whether that estimate stopped at a bound",
    "theta_path": "the true theta at each step",
} | RECORDS


def simulate(
    world: Worlds,
    *,
    method: Method = "nuts",
    assume: Assume = None,
    assume_bandit: AssumeBandit = None,
    model: Callable[..., None] | None = None,
    num_runs: int = 100,
    seed: int = 0,
    record_steps: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    progress: Progress = None,
    policy: PolicyLike = "thompson",
    record: Sequence[str] | None = None,
    half_life: float | None = None,
    assume_horizon: int | None = None,
) -> xr.Dataset:
    """Play Algorithm 1, or a baseline, in many worlds, and record its regret.

    For one seed, every method meets the same worlds and noise.

    Args:
        world: a `Scenario` of random worlds, or a `Replay` of given ones.
        method: "uninformed", "partial", or an informed learner with any sampler.
        assume: the `Expert` that the learner believes in, or one for each. None is the truth.
        assume_bandit: the keywords of `Bandit` in which the learner's prior and rewards differ from
            the world's, such as {"reward": "gaussian"}.
        model: a whole model for the learner, as for `Agent`. The world stays as it is described.
        num_runs: run i is the same whatever this is.
        seed: for the worlds and the learner.
        record_steps: the steps (from 1) to keep, or how many to keep, evenly spaced; None for all.
        batch_size: runs held in memory at once by each core or device. It changes no result.
        progress: as for `fit`, counting runs.
        policy, half_life: as for `Agent`.
        record: more to keep, among "arm", "reward", "theta", "recommended", "simple_regret",
            "confidence", "information_ratio", the scalars in a sampler's or a rule's `info` by
            their names, and "info" for all of those. It changes no decision.
        assume_horizon: the horizon that the rule is told, if not the world's.

    Returns:
        `regret` (run, step), cumulative, and each run's sampler health. The settings and library
        versions are in `attrs`.
    """
    num_runs = check_runs(world, num_runs)
    experiment = Experiment(
        world,
        method,
        seed=seed,
        assume=assume,
        assume_bandit=assume_bandit,
        model=model,
        policy=policy,
        record=record,
        half_life=half_life,
        assume_horizon=assume_horizon,
    )
    steps = recorded_steps(record_steps, world.horizon)
    cells = num_runs * len(steps) * (1 + len(experiment.recorded))
    limits.within(cells, 2 * limits.MAX_CELLS, "regrets", "give record_steps")
    if batch_size is not None:
        batch_size = checks.integer(batch_size, "batch_size")
    runner = Runner(experiment, batch_size=batch_size)
    batches = []
    done = 0
    with reporting(progress, f"Simulating {runner.name}") as report:
        report(0, num_runs)
        started = time.perf_counter()
        require_recorded(experiment.recorded_info, runner.compile().out_info)
        ready = time.perf_counter()
        for batch in runner.play(range(num_runs), steps):
            batches.append(batch)
            done += len(batch["regret"])
            report(done, num_runs)
    variables = {name: variable(name, x) for name, x in concatenated(batches).items()}
    result = xr.Dataset(variables, {"step": steps} | run_coords(world, num_runs))
    result.attrs = provenance(experiment.seed, experiment.describe(), library_versions()) | {
        "method": runner.name,
        "compile_seconds": ready - started,
        "run_seconds": time.perf_counter() - ready,
    }
    for problem in health_problems(result, world.horizon):
        warnings.warn(f"{runner.name}: {problem}", InferenceWarning, stacklevel=2)
    return result


def recorded_steps(record_steps: int | Iterable[int] | None, horizon: int) -> Int[np.ndarray, " S"]:
    """The steps to keep, in order."""
    if record_steps is None:
        return np.arange(1, horizon + 1)
    if not isinstance(record_steps, Iterable):
        count = min(checks.integer(record_steps, "record_steps"), horizon)
        return np.arange(1, count + 1) * horizon // count
    steps = np.unique([checks.integer(step, "each of record_steps") for step in record_steps])
    if not len(steps) or steps[-1] > horizon:
        raise InputError(f"record_steps must name steps from 1 to the horizon, {horizon}")
    return steps


def run_coords(world: Worlds, num_runs: int) -> dict[str, object]:
    """A result's labels along its runs."""
    runs = np.arange(num_runs)
    coords: dict[str, object] = {"run": runs}
    if isinstance(world, Replay):
        episodes = runs % len(world)
        coords["episode"] = ("run", episodes)
        if world.tasks:
            coords["task"] = ("run", np.array(world.tasks)[episodes])
    return coords


def variable(name: str, values: np.ndarray, swept: Iterable[str] = ()) -> xr.Variable:
    """Label one of the arrays that `Runner.play` gives, under any `swept` dimensions."""
    meaning = _MEANINGS.get(name, "from the sampler's or the rule's info")
    return xr.Variable((*swept, *dims_of(name)), values, {"description": meaning})


def provenance(
    seed: int, settings: Mapping[str, object], versions: dict[str, str]
) -> dict[str, object]:
    """A result's `attrs`, in types that NetCDF can hold."""
    return {
        "format_version": FORMAT_VERSION,
        "seed": str(seed) if seed >= 2**63 else seed,
        "settings": json.dumps(settings),
        "versions": json.dumps(versions),
    }


def health_problems(result: xr.Dataset, horizon: int) -> list[str]:
    """Reasons to doubt the runs of one method in one scenario."""
    problems = []
    if lost := int(result["regret"].isel(step=-1).isnull().sum()):
        problems.append(
            f"the sampler had no draw to give in {lost} of {result.sizes['run']} runs. Their "
            "regret is NaN, and a mean that skips them is biased. Use 'nuts' or 'elliptical' here."
        )
    for name, tolerated in TOLERATED.items():
        share = float(result[name].mean()) / horizon
        if share > tolerated and not lost:
            problems.append(
                f"{share:.2%} were {_MEANINGS[name]}, so the regret may not be this method's. "
                "For an almost greedy expert use 'elliptical'."
            )
    return problems
