"""The settings of a run, in a `Scenario` or a `Replay`: what the learner is told, and as data."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.problem import Bandit, Expert, checks
from ppl_its.problem.expert import DEFAULT_TRUST, for_bandit
from ppl_its.problem.serialising import describe, describe_expert
from ppl_its.samplers.describing import describe_sampler
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert, true_experts

Worlds = Scenario | Replay
Assume = Expert | Sequence[Expert] | None
BASELINES = ("uninformed", "partial")
SCENARIO_FIELDS = tuple(entry.name for entry in dataclasses.fields(Scenario))
ASSUMED = ("assume.beta", "assume.lam", "assume.trust", "assume.bias", "assume.lapse")
AssumeBandit = Mapping[str, Any] | None
_OF_THE_BANDIT = ("reward", "noise_sd", "prior", "prior_mean", "prior_cov", "prior_scale")
# A scenario's description leaves these out, since stored studies are found by a digest of it.
_OFF = {"bias": 0.0, "lapse": 0.0, "prior": None, "choice": None, "belief": None}
_OFF |= {"drift": 0.0, "jump": None, "past_tasks": 0}


def check_runs(world: Any, num_runs: Any) -> int:
    """The number of runs, if `world` can be played that often."""
    if not isinstance(world, Worlds):
        raise InputError(f"the world must be a Scenario or a Replay, not {type(world).__name__}")
    num_runs = checks.integer(num_runs, "num_runs")
    if isinstance(world, Replay) and num_runs % len(world):
        raise InputError(
            f"give num_runs a multiple of the replay's {len(world)} episodes, such as "
            f"{-(-num_runs // len(world)) * len(world)}, so that each weighs the same"
        )
    return num_runs


def run_coords(world: Worlds, num_runs: int) -> dict[str, Any]:
    """A result's labels along its runs."""
    runs = np.arange(num_runs)
    episodes = {"episode": ("run", runs % len(world))} if isinstance(world, Replay) else {}
    return {"run": runs} | episodes


def sweepable(world: Worlds) -> tuple[str, ...]:
    """The names of its own that a sweep may vary."""
    return () if isinstance(world, Replay) else SCENARIO_FIELDS


def prior_of(world: Worlds, changes: AssumeBandit = None) -> Bandit:
    """What the learner knows before a run's actions are drawn: the truth, with any `changes`."""
    if not isinstance(changes, Mapping | None) or not set(changes or ()) <= set(_OF_THE_BANDIT):
        raise InputError(
            f"assume_bandit must be a dict with keys among {', '.join(_OF_THE_BANDIT)}, "
            f"not {changes!r}"
        )
    if isinstance(world, Replay):
        return world.bandit.replace(**changes) if changes else world.bandit
    truth = {name: getattr(world, name) for name in ("prior_mean", "noise_sd", "reward", "prior")}
    return Bandit.contextual(world.dim or world.num_arms, **truth | dict(changes or {}))


def log_lengths(world: Worlds) -> list[int]:
    """Each expert's decisions; in a replay, in their longest episode."""
    if isinstance(world, Scenario):
        return list(per_expert(world, "num_demos"))
    return [max(map(len, logs)) for logs in zip(*world.demos, strict=True)]


def assumed_experts(world: Worlds, assume: Assume) -> list[Expert]:
    """The learner's view of each expert. With None, a scenario's truth or a replay's own."""
    if assume is None and isinstance(world, Replay):
        return [log.expert for log in world.demos[0]]
    if assume is None and isinstance(world, Scenario):
        return true_experts(world)
    experts: Any = assume if isinstance(assume, list | tuple) else [assume] * world.num_experts
    if len(experts) != world.num_experts or not all(isinstance(e, Expert) for e in experts):
        raise InputError(
            f"assume must be an Expert, or a list of {world.num_experts}, one for each expert"
        )
    return [x if x.belief_cov is None else for_bandit(x, prior_of(world)) for x in experts]


def changed_experts(world: Worlds, assume: Assume, values: dict[str, Any]) -> list[Expert]:
    """The learner's view of each expert, changed by those `values` whose names are in `ASSUMED`."""
    swept = {name.removeprefix("assume."): values[name] for name in ASSUMED if name in values}
    experts = assumed_experts(world, Expert() if assume is None and "trust" in swept else assume)
    for name, value in swept.items():
        swept[name] = value if isinstance(value, list | tuple) else [value] * len(experts)
        if len(swept[name]) != len(experts):
            raise InputError(
                f"assume.{name} needs one value, or {len(experts)}, one for each expert"
            )
    for index, expert in enumerate(experts):
        changes = {name: each[index] for name, each in swept.items()}
        if "trust" in changes and "lam" not in changes and expert.lam is not None:
            raise InputError("assume.trust has no effect where lam is given; leave lam out")
        if changes.get("lam") is not None:
            changes["trust"] = DEFAULT_TRUST
        experts[index] = dataclasses.replace(expert, **changes)
    return experts


def describe_runs(
    world: Worlds, method: Any, assume: Assume, assume_bandit: AssumeBandit
) -> dict[str, Any]:
    """All that the runs depend on beside the seed, as plain data."""
    experts = [] if method in BASELINES else assumed_experts(world, assume)
    return {
        "scenario": describe_worlds(world),
        "method": describe_method(method),
        "assume": [describe_expert(expert) for expert in experts],
    } | describe_changes(assume_bandit)


def describe_method(method: Any) -> dict[str, Any]:
    described = {"name": method} if method in BASELINES else describe_sampler(method)
    # A run has no such warm-up, and stored studies are found by a digest that has this number.
    if described["name"] == "nuts" and described.get("settings", {}).get("num_warmup", 0) is None:
        described["settings"]["num_warmup"] = 500
    return described


def describe_changes(changes: AssumeBandit) -> dict[str, Any]:
    return {"assume_bandit": {name: describe(x) for name, x in changes.items()}} if changes else {}


def describe_worlds(world: Worlds) -> dict[str, Any]:
    """A scenario's fields. A replay is too large for that, and is known by a digest."""
    if isinstance(world, Scenario):
        stated = {k: x for k, x in vars(world).items() if k not in _OFF or x != _OFF[k]}
        return {
            name: tuple(map(describe, value)) if isinstance(value, tuple) else describe(value)
            for name, value in stated.items()
        }
    bandit = world.bandit
    numbers = [describe(x) for x in (bandit.prior_mean, bandit.prior_scale, bandit.noise_sd)]
    numbers += [] if bandit.prior is None else [describe(bandit.prior)]
    digest = hashlib.sha256(json.dumps([describe(bandit.reward), numbers]).encode())
    arrays = [x for x in (bandit.actions, bandit.prior_cov, world.thetas) if x is not None]
    for problem in world._problems:
        # A NaN can have several bit patterns.
        arrays += [*problem.chosen, *(np.nan_to_num(x.rewards, nan=np.inf) for x in problem.demos)]
        arrays += [y for x in problem.demos for y in (x.available, x.features) if y is not None]
    for array in map(np.asarray, arrays):
        digest.update(str(array.shape).encode() + array.astype("<f8").tobytes())
    return {"episodes": len(world), "horizon": world.horizon, "digest": digest.hexdigest()}
