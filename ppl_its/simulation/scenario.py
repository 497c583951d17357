"""The random worlds of Section 6, as data."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.model.rewards import check_reward
from ppl_its.problem import Bandit, Expert, checks, limits

Part = Callable[..., object]

_PER_EXPERT = (
    "beta",
    "lam",
    "num_demos",
    "epsilon",
    "bias",
    "lapse",
    "choice",
    "belief",
    "learning",
)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Random worlds for `simulate` and `sweep`, as in Section 6.

    Each run draws θ ~ N(prior_mean, I), the actions, each expert's belief ϑ ~ N(θ, I / λ²), and a
    log of their choices by Eq. 2.1.

    What describes an expert takes one value, or a list with one for each expert. The parameters of
    the rewards and of the parts are drawn anew for each run.

    Args:
        num_arms: K.
        dim: d, for a linear bandit with actions on the unit sphere; None for independent arms.
        beta: the expert's deliberateness; negative for a contrary expert.
        lam: the expert's knowledgeability, from 0 to `math.inf`.
        num_demos: N, the length of the expert's log.
        horizon: T.
        epsilon: if given, the expert is ε-greedy (Remark 2.2, whose β is 1 − ε) and not softmax.
            `beta` then gives only the sign, and what a learner assumes by default.
        contextual: whether every decision, the experts' too, has fresh actions.
        reward: a family's name or a function, as for `Bandit`.
        noise_sd: the sd of Gaussian rewards, or the scale of Student-t ones.
        prior_mean: of every entry of θ. For independent arms, −3 makes about 5% click.
        bias, lapse, learning: numbers, as for `Expert`. The experts are one group.
        prior: in place of N(prior_mean, I), a function as for `Bandit`.
        choice, belief: functions, as for `Expert`. A belief takes the place of `lam`.
        drift: how far θ moves at each step, in prior sds. Its distribution stays the prior.
        jump: a step, from 1, at which θ is drawn afresh.
        past_tasks: how many earlier logs of the same experts, each in a world of its own, an
            informed learner has seen. They teach it what its `assume` leaves to be inferred.
        costs: whether the outcomes are costs, so that the best arm has the lowest mean.
        noise_ratios: a factor on `noise_sd` for each arm, as for `Bandit`.
        value: in place of a·θ, a function as for `Bandit`. θ and the features have `dim` entries.
    """

    num_arms: int = 5
    dim: int | None = None
    beta: float | Sequence[float] = 5.0
    lam: float | Sequence[float] = 10.0
    num_demos: int | Sequence[int] = 10
    horizon: int = 1000
    epsilon: float | Sequence[float | None] | None = None
    contextual: bool = False
    reward: str | Part = "gaussian"
    noise_sd: float = 1.0
    prior_mean: float = 0.0
    bias: float | Sequence[float] = 0.0
    lapse: float | Sequence[float] = 0.0
    prior: Part | None = None
    choice: Part | Sequence[Part | None] | None = None
    belief: Part | Sequence[Part | None] | None = None
    drift: float = 0.0
    jump: int | None = None
    past_tasks: int = 0
    costs: bool = False
    noise_ratios: Sequence[float] | None = None
    value: Part | None = None
    learning: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        for name, value in (_checked_bandit(self) | _checked_experts(self)).items():
            object.__setattr__(self, name, value)
        if self.drift > 1 or (self.drift and self.prior is not None):
            raise InputError("drift must lie between 0 and 1, and needs the Gaussian prior")
        if self.contextual and self.dim is None:
            raise InputError("a contextual scenario needs dim, the number of features")
        if self.value is not None and self.dim is None:
            raise InputError("a scenario with a value needs dim, the number of features")
        for expert, epsilon in zip(true_experts(self), per_expert(self, "epsilon"), strict=True):
            if epsilon is not None and (expert.lapse or expert.choice is not None):
                raise InputError("epsilon is a choice rule of its own; leave out lapse and choice")
        _require_within_limits(self)

    @property
    def num_experts(self) -> int:
        values = (vars(self)[name] for name in _PER_EXPERT)
        return max(len(value) if isinstance(value, tuple) else 1 for value in values)

    def replace(self, **changes: Any) -> "Scenario":
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)


def per_expert(world: Scenario, name: str) -> tuple[Any, ...]:
    """A setting's value for each expert."""
    value = vars(world)[name]
    return value if isinstance(value, tuple) else (value,) * world.num_experts


def true_experts(world: Scenario) -> list[Expert]:
    names = ("beta", "lam", "bias", "lapse", "learning", "choice", "belief")
    experts = []
    for values in zip(*(per_expert(world, name) for name in names), strict=True):
        traits = dict(zip(names, values, strict=True))
        if traits["belief"] is not None:
            traits["lam"] = None
        experts.append(Expert(**traits))
    return experts


def true_bandit(world: Scenario) -> Bandit:
    """What is known before a run's actions are drawn."""
    names = ("prior_mean", "noise_sd", "noise_ratios", "reward", "prior", "costs", "value")
    options = {name: vars(world)[name] for name in names}
    if world.dim is None:
        return Bandit.independent(world.num_arms, **options)
    return Bandit.contextual(world.dim, names=range(world.num_arms), **options)


def _checked_bandit(world: Scenario) -> dict[str, object]:
    check_reward(world.reward)
    checks.part(world.prior, "prior")
    checks.part(world.value, "value")
    for name, flag in {"contextual": world.contextual, "costs": world.costs}.items():
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    noise_sd = checks.number(world.noise_sd, "noise_sd")
    checked = {
        "num_arms": checks.integer(world.num_arms, "num_arms"),
        "dim": None if world.dim is None else checks.integer(world.dim, "dim"),
        "horizon": checks.integer(world.horizon, "horizon"),
        "noise_sd": checks.positive_or_prior(noise_sd, "noise_sd"),
        "prior_mean": checks.number(world.prior_mean, "prior_mean"),
        "drift": checks.number(world.drift, "drift", minimum=0),
        "jump": None if world.jump is None else checks.integer(world.jump, "jump"),
        "past_tasks": checks.integer(world.past_tasks, "past_tasks", 0),
    }
    if world.noise_ratios is not None:
        arms = Bandit.independent(world.num_arms, noise_ratios=world.noise_ratios)
        checked["noise_ratios"] = tuple(np.asarray(arms.noise_ratios).tolist())
    return checked


def _checked_experts(world: Scenario) -> dict[str, object]:
    checked: dict[str, object] = {}
    lengths = set()
    for name in _PER_EXPERT:
        value = vars(world)[name]
        if isinstance(value, list | tuple) or np.ndim(value) == 1:
            checked[name] = tuple(_checked_trait(name, each) for each in value)
            lengths.add(len(value))
        else:
            checked[name] = _checked_trait(name, value)
    if len(lengths) > 1 or 0 in lengths:
        raise InputError(
            f"lists among {', '.join(_PER_EXPERT)} need one entry for each expert, "
            f"but their lengths are {sorted(lengths)}"
        )
    return checked


def _checked_trait(name: str, value: object) -> object:
    if name == "num_demos":
        return checks.integer(value, name, 0)
    if name in ("choice", "belief"):
        return checks.part(value, name)
    if name == "epsilon":
        return None if value is None else checks.share(value, name)
    if name == "lam":
        return checks.number(value, name, minimum=0, infinite=True)
    return checks.number(value, name)


def _require_within_limits(world: Scenario) -> None:
    dim = world.dim or world.num_arms
    limits.within(dim, limits.MAX_DIM, "dimensions", "give a smaller dim")
    limits.within(world.horizon, limits.MAX_ROWS, "steps", "shorten the horizon")
    decisions = world.num_experts * max(per_expert(world, "num_demos")) + 1
    each = world.num_arms * dim if world.contextual else world.num_arms + dim
    cells = decisions * each + world.num_arms * dim
    limits.within(cells, limits.MAX_CELLS, "numbers in a world", "shrink it")
