"""Worlds that the user gives: real logs, in places whose truth is known."""

import dataclasses
import warnings
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.choice_counts import width_of
from ppl_its.model.rewards import family_of
from ppl_its.posterior.conflicts import too_large
from ppl_its.problem import Bandit, Demonstrations, Problem, checks, limits
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import theta_axis
from ppl_its.problem.serialising import describe_expert


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """E episodes, which `simulate` and `sweep` play in place of a `Scenario`'s random worlds.

    Run i starts from the logs of episode i mod E, and draws its own rewards from that episode's θ.
    Where the logs have `available` or `features`, each of its decisions is one of those that the
    episode's experts faced, drawn at random.

    Args:
        bandit: the arms, the learner's prior, and the rewards' kind and noise sd.
        thetas: (E, d), each episode's true θ. For independent arms these are their mean rewards,
            the logits of their click rates, or the logs of their mean counts or revenue.
        demos: for each episode, a `Demonstrations` or a list with one for each expert, matched by
            name if all episodes have the same names, else by position. Without `assume`, the
            learner believes in the `expert` of each.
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
        if bandit.costs:
            raise InputError("a replay measures regret in rewards; give minus the costs as those")
        if checks.is_prior(bandit.noise_sd):
            raise InputError("a replay draws rewards, so the bandit's noise_sd must be a number")
        if bandit.noise_ratios is not None:
            raise InputError("a replay has one noise sd for all arms; give noise_ratios=None")
        thetas = checks.floats(_by_label(self.thetas, bandit), "thetas")
        if thetas.ndim != 2 or thetas.shape[1] != bandit.dim or not len(thetas):
            raise InputError(
                f"thetas has shape {thetas.shape}; give a row of {bandit.dim} for each episode"
            )
        if not isinstance(self.demos, list | tuple) or len(self.demos) != len(thetas):
            raise InputError(
                f"demos must be a list with one entry for each row of thetas ({len(thetas)}); "
                "an episode's several experts go in a list of their own, as in [log.demos()]"
            )
        problems = tuple(_episode(bandit, logs, at) for at, logs in enumerate(self.demos))
        problems = _by_name(problems)
        _require_same_experts(problems)
        horizon = checks.integer(self.horizon, "horizon")
        limits.within(horizon, limits.MAX_ROWS, "steps", "shorten the horizon")
        longest = max(len(log) for problem in problems for log in problem.demos)
        width, logs = max(map(width_of, problems)), [x for one in problems for x in one.demos]
        each = width * bandit.dim if any(x.features is not None for x in logs) else 1
        each += width * any(x.available is not None for x in logs)
        cells = len(problems[0].demos) * longest * (len(thetas) * each + width + bandit.dim)
        limits.within(cells, limits.MAX_CELLS, "numbers in a replay", "shorten the logs")
        demos = tuple(problem.demos for problem in problems)
        fields = {"thetas": thetas, "demos": demos, "horizon": horizon, "_problems": problems}
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        for doubt in _doubts(bandit, thetas):
            warnings.warn(doubt, InferenceWarning, stacklevel=3)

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


def _by_label(thetas: Any, bandit: Bandit) -> Any:
    if isinstance(thetas, list | tuple):
        return [aligned(row, "thetas", theta_axis(bandit)) for row in thetas]
    return aligned(thetas, "thetas", None, theta_axis(bandit))


def _by_name(problems: tuple[Problem, ...]) -> tuple[Problem, ...]:
    names = problems[0].expert_names
    if any(set(problem.expert_names) != set(names) for problem in problems):
        return problems
    return tuple(
        x
        if x.expert_names == names
        else Problem.of(x.bandit, [x.demos[x.expert_names.index(name)] for name in names])
        for x in problems
    )


def _doubts(bandit: Bandit, thetas: np.ndarray) -> list[str]:
    doubts = []
    clicks = family_of(bandit.reward).is_rate and bandit.is_independent
    if clicks and ((thetas > 0) & (thetas < 1)).all():
        doubts.append(
            "thetas look like click rates, but are read as logits, which makes every rate over "
            "50%. If they are rates, pass scipy.special.logit of them."
        )
    if not (
        bandit.prior or checks.is_prior(bandit.prior_mean) or checks.is_prior(bandit.prior_scale)
    ):
        gaps = (np.unique(thetas, axis=0) - bandit.prior_mean).T / bandit.prior_scale
        scores = gaps * np.linalg.solve(np.asarray(bandit.prior_cov), gaps)
        if too_large(scores.sum(), scores.size):
            doubts.append(
                f"thetas contradict the prior: they lie {np.sqrt(scores.mean()):.3g} sds from what "
                f"it expects. Give both in {family_of(bandit.reward).unit}."
            )
    return doubts


def _episode(bandit: Bandit, logs: Any, number: int) -> Problem:
    try:
        if not isinstance(logs, Demonstrations | list | tuple):
            raise InputError(f"give Demonstrations or a list of them, not {type(logs).__name__}")
        problem = Problem.of(bandit, logs).written_out()
        if not problem.demos:
            raise InputError("there is no log; give a Demonstrations, which may be empty")
        if bandit.actions is None and not any(map(len, problem.demos)):
            raise InputError("the logs are empty, so a contextual learner has no decision to face")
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
                f"the logs of episodes 0 and {number} differ in expert=; give the same, in order"
            )
