"""The random worlds of Section 6, as data."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits

_PER_EXPERT = ("beta", "lam", "num_demos", "epsilon")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Each run draws θ ~ N(prior_mean, I), actions, each expert's belief and a log.

    `beta`, `lam`, `num_demos` and `epsilon` each take one value, or a list with one per expert.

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
        reward: "gaussian" or "bernoulli".
        noise_sd: of Gaussian rewards.
        prior_mean: of every entry of θ. For independent arms, −3 makes about 5% click.
    """

    num_arms: int = 5
    dim: int | None = None
    beta: Any = 5.0
    lam: Any = 10.0
    num_demos: Any = 10
    horizon: int = 1000
    epsilon: Any = None
    contextual: bool = False
    reward: str = "gaussian"
    noise_sd: float = 1.0
    prior_mean: float = 0.0

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {
            "num_arms": checks.integer(self.num_arms, "num_arms"),
            "dim": None if self.dim is None else checks.integer(self.dim, "dim"),
            "horizon": checks.integer(self.horizon, "horizon"),
            "noise_sd": checks.positive_or_prior(
                checks.number(self.noise_sd, "noise_sd"), "noise_sd"
            ),
            "prior_mean": checks.number(self.prior_mean, "prior_mean"),
        }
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
        if self.reward not in ("gaussian", "bernoulli"):
            raise InputError(f"reward must be 'gaussian' or 'bernoulli', not {self.reward!r}")
        for name, value in fields.items():
            object.__setattr__(self, name, value)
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


def _checked(name: str, value: Any) -> Any:
    if name == "num_demos":
        return checks.integer(value, name, 0)
    if name == "epsilon":
        if value is not None and checks.number(value, name, minimum=0) > 1:
            raise InputError(f"epsilon must lie between 0 and 1, not {value}")
        return None if value is None else float(value)
    return checks.number(
        value, name, minimum=0 if name == "lam" else -math.inf, infinite=name == "lam"
    )
