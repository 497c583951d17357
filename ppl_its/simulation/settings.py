"""An `Experiment`: a world, what the learner in it is told, and all of that as plain data."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.policies import registry as policies
from ppl_its.policies.registry import Policy
from ppl_its.problem import Bandit, Expert, Problem, checks
from ppl_its.problem.expert import DEFAULT_TRUST, for_bandit
from ppl_its.problem.serialising import describe, describe_expert
from ppl_its.samplers import registry as samplers
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.describing import describe_sampler
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert, true_bandit, true_experts

Worlds = Scenario | Replay
Method = str | Sampler | Adapter
PolicyLike = str | Policy | Callable[..., object]
Assume = Expert | Sequence[Expert] | None
AssumeBandit = Mapping[str, object] | None

BASELINES = ("uninformed", "partial")
SCENARIO_FIELDS = tuple(entry.name for entry in dataclasses.fields(Scenario))
# What a sweep may vary beside the scenario: traits of the assumed experts, and the learner's ways.
ASSUMED = (
    "assume.beta",
    "assume.lam",
    "assume.trust",
    "assume.bias",
    "assume.lapse",
    "assume.learning",
)
SWEPT = ("policy", "half_life", "assume_horizon")
# What `record` can keep beside the scalars in a sampler's or a rule's `info`.
RECORDS = {
    "arm": "the arm played",
    "reward": "its reward",
    "theta": "the true theta at the start",
    "recommended": "the arm with the best posterior mean, before this step's pull",
    "simple_regret": "that arm's gap in mean reward",
    "confidence": "the posterior chance that it is the best",
    "information_ratio": "squared expected regret over the variance-based gain in information",
}
_OF_THE_BANDIT = ["reward", "noise_sd", "noise_ratios"]
_OF_THE_BANDIT += ["prior", "prior_mean", "prior_cov", "prior_scale"]
# Stored studies are found by a digest of a scenario's description, which has always had these
# fields. It has any other only where that is not at its default.
_FIRST_FIELDS = {"num_arms", "dim", "beta", "lam", "num_demos", "horizon", "epsilon", "contextual"}
_FIRST_FIELDS |= {"reward", "noise_sd", "prior_mean"}


@dataclass(frozen=True, eq=False)
class Experiment:
    """One method in one world: all that its runs depend on. The fields are those of `simulate`."""

    world: Worlds
    method: Method = "nuts"
    _: KW_ONLY
    seed: int = 0
    assume: Assume = None
    assume_bandit: AssumeBandit = None
    model: Callable[..., None] | None = None
    policy: PolicyLike = "thompson"
    record: Sequence[str] | None = None
    half_life: float | None = None
    assume_horizon: int | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "method": as_method(self.method),
            "seed": checks.integer(self.seed, "seed", 0),
            "policy": policies.resolve(self.policy),
            "record": _record_names(self.record),
        }
        if self.half_life is not None:
            checked["half_life"] = checks.number(self.half_life, "half_life", minimum=1)
        if self.assume_horizon is not None:
            checked["assume_horizon"] = checks.integer(self.assume_horizon, "assume_horizon")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.model is not None and not callable(self.model):
            raise InputError(f"model must be a NumPyro model function, not {self.model!r}")

    @property
    def is_baseline(self) -> bool:
        return self.method in BASELINES

    @property
    def name(self) -> str:
        return name_of_method(self.method)

    @property
    def rule(self) -> Policy:
        return policies.resolve(self.policy)

    @property
    def recorded(self) -> tuple[str, ...]:
        return tuple(self.record or ())

    @property
    def recorded_info(self) -> set[str]:
        """The names in `record` that only a sampler or a rule can supply."""
        return set(self.recorded) - {*RECORDS, "info"}

    def experts(self) -> list[Expert]:
        """The experts in the learner's model. A baseline has none."""
        assumed = assumed_experts(self.world, self.assume)
        return [] if self.is_baseline else assumed

    def bandit(self) -> Bandit:
        """The learner's prior: the truth, with the changes in `assume_bandit`."""
        changes = {} if self.assume_bandit is None else self.assume_bandit
        if not isinstance(changes, Mapping) or not set(changes) <= set(_OF_THE_BANDIT):
            raise InputError(
                f"assume_bandit must be a dict with keys among {', '.join(_OF_THE_BANDIT)}, "
                f"not {changes!r}"
            )
        truth = bandit_of(self.world)
        return truth.replace(**changes) if changes else truth

    def describe(self) -> dict[str, object]:
        """All but the seed, as plain data."""
        return {
            "scenario": describe_worlds(self.world),
            "method": describe_method(self.method),
            "assume": [describe_expert(expert) for expert in self.experts()],
        } | self.describe_options()

    def describe_options(self) -> dict[str, object]:
        """Less the defaults, since stored studies are found by a digest of their settings."""
        is_default_rule = self.rule.is_thompson and not self.rule.floor
        options = {
            "assume_bandit": {k: describe(x) for k, x in (self.assume_bandit or {}).items()},
            "model": describe(self.model),
            "policy": None if is_default_rule else self.rule.describe(),
            "record": list(self.recorded),
            "half_life": self.half_life,
            "assume_horizon": self.assume_horizon,
        }
        return {name: value for name, value in options.items() if value}


def as_method(method: Method, complaint: str = "unknown method") -> str | Adapter:
    """The name of a baseline, or a sampler."""
    known = (*BASELINES, *samplers.CLASSES)
    if isinstance(method, str) and method not in known:
        raise InputError(f"{complaint} {method!r}; choose from {', '.join(known)}")
    return str(method) if method in BASELINES else samplers.resolve(method)


def name_of_method(method: Method) -> str:
    return method if isinstance(method, str) else samplers.resolve(method).name


def _record_names(record: object) -> tuple[str, ...]:
    if record is None:
        return ()
    names = [*record] if isinstance(record, Iterable) and not isinstance(record, str) else [record]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"record must be a list of names such as {', '.join(RECORDS)}")
    return tuple(sorted(set(map(str, names))))


def require_recorded(wanted: set[str], found: Iterable[str]) -> None:
    if missing := sorted(wanted - {name.removeprefix("info_") for name in found}):
        raise InputError(
            f"record has the unknown {missing[0]!r}; choose from {', '.join(RECORDS)}, a scalar in "
            "the sampler's or the rule's info, or 'info' for all of those"
        )


def check_runs(world: Worlds, num_runs: int) -> int:
    """The number of runs, if `world` can be played that often."""
    if not isinstance(world, Worlds):
        raise InputError(f"the world must be a Scenario or a Replay, not {type(world).__name__}")
    num_runs = checks.integer(num_runs, "num_runs")
    if isinstance(world, Replay) and num_runs % len(world):
        raise InputError(
            f"give num_runs a multiple of the replay's {len(world)} episodes, such as "
            f"{math.ceil(num_runs / len(world)) * len(world)}, so that each weighs the same"
        )
    return num_runs


def bandit_of(world: Worlds) -> Bandit:
    return world.bandit if isinstance(world, Replay) else true_bandit(world)


def log_lengths(world: Worlds) -> list[int]:
    """Each expert's decisions; in a replay, in their longest episode."""
    if isinstance(world, Scenario):
        return list(per_expert(world, "num_demos"))
    lengths = [[log.size for log in episode.demos] for episode in world.episodes]
    return np.max(lengths, axis=0).tolist()


def assumed_experts(world: Worlds, assume: Assume) -> list[Expert]:
    """The learner's view of each expert. With None, a scenario's truth or a replay's own."""
    if assume is None:
        return true_experts(world) if isinstance(world, Scenario) else world.episodes[0].experts
    given = assume if isinstance(assume, list | tuple) else [assume] * world.num_experts
    experts = [expert for expert in given if isinstance(expert, Expert)]
    if not len(experts) == len(given) == world.num_experts:
        raise InputError(
            f"assume must be an Expert, or a list of {world.num_experts}, one for each expert"
        )
    return [x if x.belief_cov is None else for_bandit(x, bandit_of(world)) for x in experts]


def changed_experts(world: Worlds, assume: Assume, values: Mapping[str, Any]) -> list[Expert]:
    """The learner's view of each expert, changed by those `values` whose names are in `ASSUMED`."""
    swept = {name.removeprefix("assume."): values[name] for name in ASSUMED if name in values}
    if assume is None and "trust" in swept:
        assume = Expert()
    experts = assumed_experts(world, assume)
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


def describe_method(method: Method) -> dict[str, Any]:
    if method in BASELINES:
        return {"name": method}
    described = describe_sampler(method)
    # A run has no such warm-up, and stored studies are found by a digest that has this number.
    if described["name"] == "nuts" and described.get("settings", {}).get("num_warmup", 0) is None:
        described["settings"]["num_warmup"] = 500
    return described


def describe_worlds(world: Worlds) -> dict[str, object]:
    """A scenario's fields. A replay is too large for that, and is known by a digest."""
    if isinstance(world, Replay):
        described = {"episodes": len(world), "horizon": world.horizon, "digest": _digest(world)}
        if world.bandit.value is not None:  # Apart, so that a sweep sees that it is a user's code.
            described["value"] = describe(world.bandit.value)
        return described
    described = {}
    for field in dataclasses.fields(world):
        value = vars(world)[field.name]
        if field.name in _FIRST_FIELDS or value != field.default:
            is_several = isinstance(value, tuple)
            described[field.name] = tuple(map(describe, value)) if is_several else describe(value)
    return described


def _digest(replay: Replay) -> str:
    bandit = replay.bandit
    numbers = [describe(x) for x in (bandit.prior_mean, bandit.prior_scale, bandit.noise_sd)]
    if bandit.prior is not None:
        numbers.append(describe(bandit.prior))
    # What later releases added counts only where it is used, so that earlier digests stand.
    if bandit.costs:
        numbers.append("costs")
    if bandit.noise_ratios is not None:
        numbers.append({"noise_ratios": describe(bandit.noise_ratios)})
    if bandit.block_names:
        numbers.append({"blocks": bandit.blocks})
    if bandit.has_arm_noise:
        numbers.append([describe(bandit.noise_spread), describe(bandit.missed_rewards)])
    if replay.tasks and bandit.task_spread != 0:
        numbers.append({"task_spread": describe(bandit.task_spread)})
    if replay.tasks:
        numbers.append({"common_share": describe(bandit.common_share)})
    logs = [log for episode in replay.episodes for log in episode.demos]
    if answers := [list(map(str, log.answers)) for log in logs if log.answers is not None]:
        numbers.append({"answers": answers})
    digest = hashlib.sha256(json.dumps([describe(bandit.reward), numbers]).encode())
    arrays = [x for x in (bandit.actions, bandit.prior_cov, replay.thetas) if x is not None]
    for episode in replay.episodes:
        arrays += _arrays_of(episode)
    for array in map(np.asarray, arrays):
        digest.update(str(array.shape).encode() + array.astype("<f8").tobytes())
    return digest.hexdigest()


def _arrays_of(episode: Problem) -> list[np.ndarray]:
    """Counted rows have the digest of the rows written out, unless those are too many."""
    written = episode.written_out(or_sample=True)
    if all(len(x) == log.size for x, log in zip(written.demos, episode.demos, strict=True)):
        episode = written
    logs = episode.demos
    # A NaN can have several bit patterns.
    rewards = [np.nan_to_num(log.rewards, nan=np.inf) for log in logs]
    others = [x for log in logs for x in (log.available, log.features, log.counts) if x is not None]
    return [*episode.chosen, *rewards, *others]
