"""One run's world and log, drawn from the program. Nothing here depends on the learner.

The noise of each choice and reward is drawn apart from its distribution wherever that is possible.
Other competence, another choice rule and another learner then meet the same luck.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, random

from ppl_its.inference.choices import Choices
from ppl_its.inference.rewards import GaussianRewards, OneHot, RewardRows, Rewards
from ppl_its.model import program
from ppl_its.model.assembly import build_model
from ppl_its.model.choices import log_chances
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.state import Model, joined
from ppl_its.model.supply import Supply
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import apply, pytree, static
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert, true_experts
from ppl_its.simulation.settings import log_lengths, prior_of


class Log(NamedTuple):
    """J logs, padded to the longest."""

    arms: Array  # (J, N)
    rewards: Array  # (J, N)
    real: Array  # (J, N): False for padding
    recorded: Array  # (J, N): False for padding and where there is no reward
    options: Array  # (K, d), or (J, N, K, d) if contextual


class Truth(NamedTuple):
    theta: Array
    parameters: Parameters
    actions: Array


class Luck(NamedTuple):
    """What decides some rewards, whichever arms are pulled."""

    normal: Array
    logistic: Array
    key: Array


def luck(key: Array, shape: tuple[int, ...]) -> Luck:
    return Luck(random.normal(key, shape), random.logistic(key, shape), random.split(key, shape))


@pytree
class World(ABC):
    """Settings whose numbers are arrays, so that changing them compiles nothing."""

    model: Model
    num_arms: int = static()
    dim: int | None = static()  # None for independent arms
    max_demos: int = static()
    horizon: int = static()
    contextual: bool = static()

    @abstractmethod
    def draw(self, key: Array, run: Array) -> tuple[Truth, Log]:
        """The truth and the log."""

    @abstractmethod
    def actions(self, key: Array) -> Array:
        """(K, d): the options of one decision."""

    def reward(self, truth: Truth, value: Array, luck: Luck) -> Array:
        """One reward of an option whose a·θ is `value`."""
        fn = program.reward(self.model, truth.parameters, value)
        if isinstance(fn, dist.Normal):
            return fn.loc + fn.scale * luck.normal
        if isinstance(fn, dist.BernoulliLogits):
            return 1.0 * (fn.logits > luck.logistic)
        return 1.0 * fn.sample(luck.key)

    def parameters(self, key: Array) -> Parameters:
        with Supply(key=random.fold_in(key, 1)) as supply:
            return program.draw_parameters(self.model, supply.each)

    def reward_statistics(self, family: Family, log: Log, actions: Array, *, used: bool) -> Rewards:
        """Of the logged rewards, or of none unless `used`, with room for the run's own."""
        weight = 1.0 * log.recorded.ravel() * used
        design = _chosen(log.options, log.arms).reshape(weight.size, -1)
        rewards = log.rewards.ravel() * weight
        if family.is_conjugate:
            gram = (design * weight[:, None]).T @ design
            gram = Diagonal(gram.diagonal()) if self.dim is None else gram
            origin = jnp.zeros(design.shape[1])
            return GaussianRewards(origin, gram, rewards @ design, rewards @ rewards, weight.sum())
        sums = {name: weight * x for name, x in family.sums(rewards, jnp).items()}
        if family.reduces and not self.contextual:
            pulled = jax.nn.one_hot(log.arms.ravel(), self.num_arms)
            trials, sums = jax.tree.map(lambda x: x @ pulled, (weight, sums))
            design = Diagonal(jnp.ones(self.num_arms)) if self.dim is None else actions
            return RewardRows(design, trials, sums, True, family)
        design = OneHot(log.arms.ravel(), self.num_arms) if self.dim is None else design
        order = jnp.argsort(-weight)  # Spare rows come last.
        return jax.tree.map(
            lambda x: jnp.concatenate([x[order], jnp.zeros((self.horizon, *x.shape[1:]), x.dtype)]),
            RewardRows(design, weight, sums, False, family),
        )

    def choices(self, log: Log, learner: Model) -> Choices:
        """The counts of the logs, or of none if the learner has no experts."""
        num_experts = learner.num_experts
        centred = all(cohort.choice is None for cohort in learner.experts)
        counts = (jax.nn.one_hot(log.arms, self.num_arms) * log.real[..., None])[:num_experts]
        features: Any = log.options - centred * log.options.mean(-2, keepdims=True)
        features = features[:num_experts] if self.contextual else features
        return Choices(
            counts=counts if self.contextual else counts.sum(1, keepdims=True),
            available=None,
            features=None if self.dim is None else features,
            owner=None,
            num_experts=num_experts,
            max_rows=min(self.max_demos, features.shape[-1]),
            is_softmax=centred and not any(cohort.lapses for cohort in learner.experts),
        )


@pytree
class RandomWorld(World):
    """A `Scenario`."""

    epsilon: Array  # (J,): NaN for an expert who is not ε-greedy
    num_demos: Array  # (J,)

    @classmethod
    def of(cls, scenario: Scenario) -> "RandomWorld":
        arrays: dict[str, Any] = {
            name: np.array(per_expert(scenario, name), dtype=np.float64)
            for name in ("epsilon", "num_demos")
        }
        # At λ = 0 the error drowns θ.
        experts = [
            x if x.lam is None else replace(x, lam=max(x.lam, 1e-8)) for x in true_experts(scenario)
        ]
        return cls(
            **arrays,
            model=build_model(
                prior_of(scenario), experts, log_lengths(scenario), scenario.num_arms
            ),
            num_arms=scenario.num_arms,
            dim=scenario.dim,
            max_demos=max(1, *per_expert(scenario, "num_demos")),
            horizon=scenario.horizon,
            contextual=scenario.contextual,
        )

    def draw(self, key: Array, run: Array) -> tuple[Truth, Log]:
        model, keys, parameters = self.model, random.split(key, 7), self.parameters(key)
        shape = (len(self.epsilon), self.max_demos)
        theta = program.theta_prior(model, parameters).sample(keys[0])
        truth = Truth(theta, parameters, self.actions(keys[1]))
        options = self.actions(keys[2], shape) if self.contextual else truth.actions
        errors = {"error": random.normal(keys[3], (shape[0], len(theta)))}
        with Supply(given=errors, key=random.fold_in(key, 2)) as supply:
            belief = program.draw_beliefs(model, parameters, theta, supply.each)

        offered = jnp.ones((shape[1] if self.contextual else 1, self.num_arms), bool)

        def chances(cohort: Any) -> Array:
            def one(row: tuple, options: Array) -> Array:
                return log_chances(
                    program.choice(cohort, row[0], row[1], options, offered), self.num_arms
                )

            own = cohort.rows(options) if self.contextual else options
            rows = cohort.rows((program.people(parameters), belief))
            return jax.vmap(one, (0, 0 if self.contextual else None))(rows, own)

        gumbel = random.gumbel(keys[4], (*shape, self.num_arms))
        arms = (joined(model.experts, list(map(chances, model.experts))) + gumbel).argmax(-1)
        # Remark 2.2's ε-greedy expert, who takes only the sign of β.
        signed = jnp.where(parameters.beta[:, None] < 0, -belief, belief)
        explores = random.uniform(keys[5], shape) < self.epsilon[:, None]
        greedy = jnp.where(explores, gumbel.argmax(-1), apply(options, signed[:, None]).argmax(-1))
        arms = jnp.where(jnp.isnan(self.epsilon)[:, None], arms, greedy)

        real = jnp.arange(shape[1])[None, :] < self.num_demos[:, None]
        pay = jax.vmap(jax.vmap(lambda value, luck: self.reward(truth, value, luck)))
        rewards = pay(apply(_chosen(options, arms), theta), luck(keys[6], shape))
        return truth, Log(arms, rewards, real, real, options)

    def actions(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        if self.dim is None:
            return jnp.eye(self.num_arms)
        directions = random.normal(key, (*shape, self.num_arms, self.dim))
        return directions / jnp.linalg.norm(directions, axis=-1, keepdims=True)


@pytree
class ReplayedWorld(World):
    """A `Replay`."""

    options: Array  # (K, d)
    thetas: Array  # (E, d)
    arms: Array  # (E, J, N): −1 for padding
    rewards: Array  # (E, J, N): NaN where there is none

    @classmethod
    def of(cls, replay: Replay) -> "ReplayedWorld":
        bandit, longest = replay.bandit, max(len(log) for logs in replay.demos for log in logs)
        shape = (len(replay), replay.num_experts, max(1, longest))
        arms, rewards = np.full(shape, -1), np.full(shape, np.nan)
        for episode, problem in enumerate(replay._problems):
            for j, (chosen, log) in enumerate(zip(problem.chosen, problem.demos, strict=True)):
                arms[episode, j, : len(log)], rewards[episode, j, : len(log)] = chosen, log.rewards
        arrays: dict[str, Any] = {"arms": arms, "rewards": rewards, "thetas": replay.thetas}
        arrays |= {"options": bandit.actions}
        return cls(
            **arrays,
            model=build_model(bandit, [], [], len(bandit.actions)),
            num_arms=len(bandit.actions),
            dim=None if bandit.is_independent else bandit.dim,
            max_demos=shape[-1],
            horizon=replay.horizon,
            contextual=False,
        )

    def draw(self, key: Array, run: Array) -> tuple[Truth, Log]:
        episode = run % len(self.thetas)
        arms, rewards = self.arms[episode], self.rewards[episode]
        log = Log(
            arms.clip(0), jnp.nan_to_num(rewards), arms >= 0, ~jnp.isnan(rewards), self.options
        )
        return Truth(self.thetas[episode], self.parameters(key), self.options), log

    def actions(self, key: Array) -> Array:
        return self.options


def as_world(source: Scenario | Replay) -> World:
    return RandomWorld.of(source) if isinstance(source, Scenario) else ReplayedWorld.of(source)


def _chosen(options: Array, arms: Array) -> Array:
    """(J, N, d): the features of the arms chosen."""
    if options.ndim == 2:
        return options[arms]
    return jnp.take_along_axis(options, arms[..., None, None], axis=2)[:, :, 0]
