"""All that an agent's posterior is conditioned on, and how it forgets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_its.inference.fast.building import build_evidence
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import RewardRows, Rewards
from ppl_its.problem import Problem, Rows

# Choices that weigh less than this are as good as forgotten, and would only underflow.
_FAINTEST = 1e-12


@dataclass(frozen=True, eq=False)
class Knowledge:
    problem: Problem  # the bandit and the experts' logs
    evidence: Evidence  # with every reward, and the choices at their `weights`
    weights: tuple[np.ndarray, ...]  # of each expert's choices
    fade: float  # a further factor on them all, which changes with every reward
    observed: int  # the rewards so far, forgotten ones too

    @classmethod
    def of(
        cls,
        problem: Problem,
        rewards: Rewards | None = None,
        weights: tuple[np.ndarray, ...] | None = None,
        fade: float = 1.0,
        observed: int | None = None,
    ) -> "Knowledge":
        """Without `rewards`, they are the problem's own."""
        weights = tuple(np.ones(len(log)) for log in problem.demos) if weights is None else weights
        evidence = build_evidence(problem, weights)
        if isinstance(rewards, RewardRows):
            rewards = replace(rewards, family=evidence.model.family)
        evidence = replace(evidence, rewards=rewards or evidence.rewards)
        observed = round(float(evidence.rewards.count)) if observed is None else observed
        logs = problem if problem.history is None else Problem.of(problem.bandit, problem.demos)
        return cls(logs, evidence, weights, fade, observed)

    def with_rewards(self, rewards: Rewards) -> "Knowledge":
        return replace(self, evidence=replace(self.evidence, rewards=rewards))

    def after(self, rows: Rows, half_life: float | None) -> "Knowledge":
        """With more outcomes, each of which ages all that came before it."""
        rewards, count, fade = self.evidence.rewards, len(rows.arms), self.fade
        weights: Any = None
        if half_life is not None:
            weights, factor = aged(count, half_life), 0.5 ** (count / half_life)
            rewards, fade = rewards.discounted(factor), max(fade * factor, _FAINTEST)
        evidence = replace(
            self.evidence, rewards=rewards.with_rows(self.problem.bandit, rows, weights)
        )
        return Knowledge(self.problem, evidence, self.weights, fade, self.observed + count)

    def whole(self) -> Evidence:
        """The evidence with the choices faded too."""
        choices = self.evidence.choices
        return replace(self.evidence, choices=replace(choices, counts=self.fade * choices.counts))


def aged(count: int, half_life: float) -> np.ndarray:
    """The weights of the last `count` rewards, the newest last."""
    return (0.5 ** (np.arange(count)[::-1] / half_life)).clip(1e-300)
