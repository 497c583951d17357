"""What an agent knows, its chain and its rule, in indices and arrays. It takes no lock."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.agent import deciding
from ppl_its.agent.chain import Chain, Draws, Saved
from ppl_its.agent.folding import folded, with_room
from ppl_its.agent.health import HEALTH
from ppl_its.agent.knowledge import Knowledge
from ppl_its.agent.watch import Watch
from ppl_its.inference.fast.reward_statistics import RewardRows, Rewards
from ppl_its.model.arm_values import Values
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.posterior.conflicts import find_conflicts, summarise
from ppl_its.posterior.fitting import check_draws
from ppl_its.problem import Rows, checks
from ppl_its.samplers.contract import Adapter

_CENTRE_DRAWS = 20


@dataclass(frozen=True)
class Settings:
    sampler: Adapter
    policy: Policy
    seed: int
    horizon: int | None
    half_life: float | None

    def __post_init__(self) -> None:
        checks.integer(self.seed, "seed", 0)
        if self.horizon is not None:
            checks.integer(self.horizon, "horizon")
        if self.half_life is not None:
            checks.number(self.half_life, "half_life", minimum=1)


class Learner:
    knowledge: Knowledge
    _seen: tuple[Knowledge, int, dict[str, np.ndarray]] | None

    def __init__(
        self,
        settings: Settings,
        knowledge: Knowledge,
        counters: dict[str, int] | None = None,
        saved: Saved | None = None,
    ) -> None:
        self.settings, self.policy, self._watch = settings, settings.policy, Watch()
        counters = dict.fromkeys(("draws", "rewards_seen", "decisions", *HEALTH), 0) | (
            counters or {}
        )
        self.decisions, self._has_checked = counters.pop("decisions"), False
        size = None if self.policy.is_thompson else self.policy.num_draws
        self.chain = Chain(settings.sampler.online(), settings.seed, size)
        self._start(knowledge, counters, saved)
        if (
            not self.policy.is_thompson
            and (options := knowledge.problem.bandit._options) is not None
        ):
            self._try_rule(options)

    @property
    def counters(self) -> dict[str, int]:
        return self.chain.place.counters | {"decisions": self.decisions}

    def prepare(self, knowledge: Knowledge) -> None:
        """The slow part of `adopt`, which changes nothing."""
        self.chain.prepare(knowledge.with_rewards(with_room(knowledge.evidence.rewards)))

    def adopt(self, knowledge: Knowledge) -> None:
        """Take on data of a new shape. If the sampler refuses them, nothing changes."""
        self._start(knowledge, self.chain.place.counters, None)

    def learn(self, rows: Rows) -> list[str]:
        """From more outcomes. Returns warnings."""
        before, after = self.knowledge, self.knowledge.after(rows, self.settings.half_life)
        old, new = before.evidence.rewards, after.evidence.rewards
        if _form(old) != _form(new):
            self.adopt(after)  # Fixed arms have come with features of their own.
        elif isinstance(old, RewardRows) and new.num_rows > old.num_rows:
            draws = self.chain.look(before, _CENTRE_DRAWS)
            centre = {name: np.median(x, 0) for name, x in draws.items()}
            rewards = folded(after.evidence, old.num_rows, int((old.trials > 0).sum()), centre)
            self.knowledge = after.with_rewards(rewards)
        else:
            self.knowledge = after
        # One that forgets is meant for rewards that change.
        found = [] if self.settings.half_life else self._watch.check(self.knowledge, rows)
        doubled = after.observed.bit_length() > before.observed.bit_length()
        return found + (self.conflicts() if doubled else [])

    def conflicts(self) -> list[str]:
        """With a prior or a noise that is fixed. One that is inferred would follow the rewards."""
        evidence = self.knowledge.evidence
        if {*evidence.model.reward_sites, "prior_mean", "prior_scale"} & {*evidence.inferred}:
            return []
        return list(find_conflicts(evidence, summarise(evidence)))

    def choose(self, options: Any, offered: np.ndarray, count: int) -> np.ndarray:
        """The best `count` arms of one decision."""
        if self.policy.is_thompson:
            samples = self.chain.draw(self.knowledge)
            scores = deciding.scores_of(self.values(samples), options)
            self._watch.expect_after(samples, self.knowledge)
        else:
            draws = self.chain.draws(self.knowledge)
            scores = self._judge(draws).scores(options, offered)[0]
            self._watch.expect(draws.samples, self.knowledge)
        entropy = (self.settings.seed, self.decisions)
        self.decisions += 1
        if self.policy.floor and np.random.default_rng((*entropy, 1)).random() < self.policy.floor:
            scores = np.zeros(len(offered))
        return deciding.best_first(scores, offered, count, entropy)

    def choose_many(self, options: Any, offered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An arm for each row of `offered` (N, K), and the chance that it had."""
        draws = self.chain.draws(self.knowledge)
        chances = self._floored(self._chances(draws, options, offered, 1), offered, 1)
        self._watch.expect(draws.samples, self.knowledge)
        levels = np.random.default_rng((self.settings.seed, self.decisions)).random(len(chances))
        sums = chances.cumsum(1)
        arms = (sums > levels[:, None] * sums[:, -1:]).argmax(1)
        self.decisions += len(arms)
        return arms, chances[np.arange(len(arms)), arms].clip(0, 1)

    def chances(
        self, options: Any, offered: np.ndarray, top: int = 1, num_draws: int | None = None
    ) -> np.ndarray:
        """(N, K): of being among the `top` arms of each decision. This changes no decision."""
        if not self.policy.is_thompson:
            found = self._chances(self.chain.preview(self.knowledge), options, offered, top)
            return self._floored(found, offered, top)
        if num_draws is None:
            draws = self.chain.glance(self.knowledge)
        else:
            weights = np.full(checks.integer(num_draws, "num_draws"), 1 / num_draws)
            draws = Draws(self.look(num_draws), weights, self.chain.place, self.knowledge)
        found = self._chances(draws, options, offered, top)
        # `choose` may play an arm that wins in none of these draws, so one more is spread evenly.
        return self._floored(found, offered, top, 1 / (len(draws.weights) + 1))

    def certainty(self, options: Any, offered: np.ndarray) -> list[str]:
        """A warning, the first time that the chances of a deterministic rule are asked for."""
        if self._has_checked or self.policy.floor or self.policy.is_thompson or offered.sum() < 2:
            return []
        self._has_checked = True
        certain = getattr(self.policy.rule, "is_deterministic", None)
        if certain is None:
            tries = self._judge(self.chain.preview(self.knowledge)).scores(options, offered, 256)
            certain = (tries == tries[:1]).all()
        return [
            f"The rule {self.policy.name} is deterministic, so its propensities are 0 or 1, and "
            "its log cannot evaluate another policy. Give it a floor, as in Gittins(floor=0.05)."
        ] * bool(certain)

    def look(self, num_draws: int) -> dict[str, np.ndarray]:
        """Fresh draws of every site, which serve every question until the next update."""
        check_draws(self.knowledge.problem, num_draws, 1)
        if self._seen is None or self._seen[:2] != (self.knowledge, num_draws):
            self._seen = (self.knowledge, num_draws, self.chain.look(self.knowledge, num_draws))
        return self._seen[2]

    def values(self, samples: dict[str, np.ndarray]) -> Values:
        return Values.of(self.knowledge.evidence.model.family, samples)

    def _start(self, knowledge: Knowledge, counters: dict[str, int], saved: Saved | None) -> None:
        knowledge = knowledge.with_rewards(with_room(knowledge.evidence.rewards))
        self.chain.start(knowledge, counters, saved)
        self.knowledge = knowledge
        self._seen = None
        self._watch.expect(None, knowledge)

    def _try_rule(self, options: Any) -> None:
        """Compile it now, and show a fault in it before any decision."""
        judge, offered = (
            self._judge(self.chain.preview(self.knowledge)),
            np.ones(len(options), bool),
        )
        judge.scores(options, offered), judge.chances(options, offered, 1)

    def _judge(self, draws: Draws) -> deciding.Judge:
        step = np.int64(self.decisions)
        clock = (step, np.float64(steps_left(step, self.settings.horizon or 0, np)))
        values = self.values(draws.samples)
        return deciding.Judge(self.policy, values, draws.weights, clock, self.settings.seed)

    def _chances(self, draws: Draws, options: Any, offered: np.ndarray, top: int) -> np.ndarray:
        if options.ndim == 2 and len(offered) > 1:  # Decisions with the same offer are alike.
            offers, copy_of = np.unique(offered, axis=0, return_inverse=True)
            return np.concatenate([self._chances(draws, options, x[None], top) for x in offers])[
                copy_of
            ]
        if self.policy.is_thompson:
            values = self.values(draws.samples)
            return deciding.thompson_chances(values, draws.weights, options, offered, top)
        judge, tables = self._judge(draws), options if options.ndim == 3 else [options]
        return np.array([judge.chances(*row, top) for row in zip(tables, offered, strict=True)])

    def _floored(self, chances: np.ndarray, offered: np.ndarray, top: int, least: float = 0) -> Any:
        share = 1 - (1 - self.policy.floor) * (1 - least)
        return (1 - share) * chances + share * top * offered / offered.sum(1, keepdims=True)


def _form(rewards: Rewards) -> tuple[bool, bool]:
    return rewards.is_separable, isinstance(rewards, RewardRows) and rewards.per_arm
