"""Worlds that the user gives: real logs, in places whose truth is known."""

import dataclasses
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ppl_its.errors import InputError
from ppl_its.problem import Bandit, Problem, checks, limits
from ppl_its.problem.encoding import describe_expert


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """E episodes, which `simulate` and `sweep` play in place of a `Scenario`'s random worlds.

    Run i starts from the logs of episode i mod E, and draws its own rewards from that episode's θ.

    Args:
        bandit: the arms, the learner's prior, and the rewards' kind and noise sd.
        thetas: (E, d), each episode's true θ; for independent arms, their means.
        demos: for each episode, a `Demonstrations` or a list with one for each expert. Without
            `assume`, the learner believes in their `expert`s.
        horizon: T.
    """

    bandit: Bandit
    thetas: Any
    demos: Any
    _: KW_ONLY
    horizon: int = 1000
    _problems: tuple[Problem, ...] = field(init=False)

    def __post_init__(self) -> None:
        bandit = Problem.of(self.bandit).bandit
        if bandit.actions is None:
            raise InputError("a replay needs fixed arms, not a contextual bandit")
        if checks.is_prior(bandit.noise_sd):
            raise InputError("a replay draws rewards, so the bandit's noise_sd must be a number")
        thetas = checks.floats(self.thetas, "thetas")
        if thetas.ndim != 2 or thetas.shape[1] != bandit.dim or not len(thetas):
            raise InputError(
                f"thetas has shape {thetas.shape}; give a row of {bandit.dim} for each episode"
            )
        if not isinstance(self.demos, list | tuple) or len(self.demos) != len(thetas):
            raise InputError(f"demos needs one entry for each of the {len(thetas)} episodes")
        problems = tuple(_episode(bandit, logs, at) for at, logs in enumerate(self.demos))
        _require_same_experts(problems)
        horizon = checks.integer(self.horizon, "horizon")
        limits.within(horizon, limits.MAX_ROWS, "steps", "shorten the horizon")
        longest = max(len(log) for problem in problems for log in problem.demos)
        cells = len(problems[0].demos) * longest * (len(thetas) + sum(bandit.actions.shape))
        limits.within(cells, limits.MAX_CELLS, "numbers in a replay", "shorten the logs")
        demos = tuple(problem.demos for problem in problems)
        fields = {"thetas": thetas, "demos": demos, "horizon": horizon, "_problems": problems}
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def num_experts(self) -> int:
        return len(self.demos[0])

    def replace(self, **changes: Any) -> "Replay":
        """A copy with some arguments changed."""
        return dataclasses.replace(self, **changes)

    def __len__(self) -> int:
        return len(self.thetas)

    def __repr__(self) -> str:
        return f"Replay({self.bandit}, {len(self)} episodes, horizon={self.horizon})"


def _episode(bandit: Bandit, logs: Any, number: int) -> Problem:
    try:
        problem = Problem.of(bandit, logs)
        if not problem.demos:
            raise InputError("there is no log; give a Demonstrations, which may be empty")
        if any(log.features is not None or log.available is not None for log in problem.demos):
            raise InputError("a replay takes logs without features= and available=")
    except InputError as error:
        raise InputError(f"episode {number}: {error}") from None
    return problem


def _require_same_experts(problems: tuple[Problem, ...]) -> None:
    first, *others = ([describe_expert(x) for x in problem.experts] for problem in problems)
    for number, experts in enumerate(others, 1):
        if len(experts) != len(first):
            raise InputError(
                f"episode {number} has {len(experts)} logs and episode 0 has {len(first)}; "
                "give each as many, with an empty Demonstrations for an absent expert"
            )
        if experts != first:
            raise InputError(
                f"the logs of episodes 0 and {number} differ in their expert=; give the same in all"
            )
