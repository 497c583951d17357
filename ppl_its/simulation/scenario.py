"""The random worlds of Section 6, as data."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.model.rewards import check_reward
from ppl_its.problem import Expert, checks, limits

_PER_EXPERT = ("beta", "lam", "num_demos", "epsilon", "bias", "lapse", "choice", "belief")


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
        bias, lapse: numbers, as for `Expert`. The experts are one group.
        prior: in place of N(prior_mean, I), a function as for `Bandit`.
        choice, belief: functions, as for `Expert`. A belief takes the place of `lam`.
        drift: how far θ moves at each step, in prior sds. Its distribution stays the prior.
        jump: a step, from 1, at which θ is drawn afresh.
        past_tasks: how many earlier logs of the same experts, each in a world of its own, an
            informed learner has seen. They teach it what its `assume` leaves to be inferred.
    """

    num_arms: int = 5
    dim: int | None = None
    beta: Any = 5.0
    lam: Any = 10.0
    num_demos: Any = 10
    horizon: int = 1000
    epsilon: Any = None
    contextual: bool = False
    reward: Any = "gaussian"
    noise_sd: float = 1.0
    prior_mean: float = 0.0
    bias: Any = 0.0
    lapse: Any = 0.0
    prior: Any = None
    choice: Any = None
    belief: Any = None
    drift: float = 0.0
    jump: int | None = None
    past_tasks: int = 0

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {
            "num_arms": checks.integer(self.num_arms, "num_arms"),
            "dim": None if self.dim is None else checks.integer(self.dim, "dim"),
            "horizon": checks.integer(self.horizon, "horizon"),
            "noise_sd": checks.positive_or_prior(
                checks.number(self.noise_sd, "noise_sd"), "noise_sd"
            ),
            "prior_mean": checks.number(self.prior_mean, "prior_mean"),
            "drift": checks.number(self.drift, "drift", minimum=0),
            "jump": None if self.jump is None else checks.integer(self.jump, "jump"),
            "past_tasks": checks.integer(self.past_tasks, "past_tasks", 0),
        }
        parts = (self.prior, self.choice, self.belief, *[self.reward] * callable(self.reward))
        if fields["past_tasks"] and any(part is not None for part in parts):
            raise InputError("past_tasks cannot serve functions of your own; leave one of them out")
        if fields["drift"] > 1 or (fields["drift"] and self.prior is not None):
            raise InputError("drift must lie between 0 and 1, and needs the Gaussian prior")
        for name in _PER_EXPERT:
            value = getattr(self, name)
            several = isinstance(value, list | tuple) or np.ndim(value) == 1
            fields[name] = (
                tuple(_checked(name, x) for x in value) if several else _checked(name, value)
            )
        lengths = {len(value) for value in fields.values() if isinstance(value, tuple)}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                f"lists among {', '.join(_PER_EXPERT)} need one entry for each expert, "
                f"but their lengths are {sorted(lengths)}"
            )
        if not isinstance(self.contextual, bool):
            raise InputError(f"contextual must be True or False, not {self.contextual!r}")
        if self.contextual and self.dim is None:
            raise InputError("a contextual scenario needs dim, the number of features")
        check_reward(self.reward)
        checks.part(self.prior, "prior")
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        for expert, epsilon in zip(true_experts(self), per_expert(self, "epsilon"), strict=True):
            if epsilon is not None and (expert.lapse or expert.choice is not None):
                raise InputError("epsilon is a choice rule of its own; leave out lapse and choice")
        dim = self.dim or self.num_arms
        limits.within(dim, limits.MAX_DIM, "dimensions", "give a smaller dim")
        limits.within(self.horizon, limits.MAX_ROWS, "steps", "shorten the horizon")
        logged = self.num_experts * max(per_expert(self, "num_demos")) + 1
        cells = logged * (self.num_arms * dim if self.contextual else self.num_arms + dim)
        limits.within(
            cells + self.num_arms * dim, limits.MAX_CELLS, "numbers in a world", "shrink it"
        )

    @property
    def num_experts(self) -> int:
        values = (getattr(self, name) for name in _PER_EXPERT)
        return max(len(value) if isinstance(value, tuple) else 1 for value in values)

    def replace(self, **changes: Any) -> "Scenario":
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)


def per_expert(world: Scenario, name: str) -> tuple[Any, ...]:
    """A setting's value for each expert."""
    value = getattr(world, name)
    return value if isinstance(value, tuple) else (value,) * world.num_experts


def true_experts(world: Scenario) -> list[Expert]:
    names = ("beta", "lam", "bias", "lapse", "choice", "belief")
    columns = [per_expert(world, name) for name in names]
    rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return [Expert(**row if row["belief"] is None else row | {"lam": None}) for row in rows]


def _checked(name: str, value: Any) -> Any:
    if name == "num_demos":
        return checks.integer(value, name, 0)
    if name in ("choice", "belief"):
        return checks.part(value, name)
    if name == "epsilon":
        return None if value is None else checks.share(value, name)
    return checks.number(
        value, name, minimum=0 if name == "lam" else -math.inf, infinite=name == "lam"
    )
