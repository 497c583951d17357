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

from ppl_its.inference.fast.choice_counts import Choices, width_of
from ppl_its.inference.fast.reward_statistics import GaussianRewards, OneHot, RewardRows, Rewards
from ppl_its.model import model as program
from ppl_its.model.assembly import build_model
from ppl_its.model.choice_rules import log_chances
from ppl_its.model.handlers import Supply
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import Model, joined
from ppl_its.policies.rule import pick
from ppl_its.runtime.diagonal import Diagonal, dense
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
    available: Array | None = None  # (J, N, K)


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
    changes: bool = static()  # whether θ does

    @abstractmethod
    def draw(self, key: Array, run: Array) -> tuple[Truth, Log]:
        """The truth and the log."""

    @abstractmethod
    def offer(self, key: Array, truth: Truth, log: Log) -> tuple[Array, Array]:
        """The options (K, d) of one decision, and which of them are on offer."""

    def moved(self, truth: Truth, theta: Array, t: Array, key: Array) -> Array:
        """θ at step t, from 0, given the last step's."""
        return theta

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
        design: Any = _chosen(log.options, log.arms).reshape(weight.size, -1)
        rewards = log.rewards.ravel() * weight
        if family.is_conjugate:
            gram: Any = (design * weight[:, None]).T @ design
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
        by_row = self.contextual or log.available is not None
        counts = (jax.nn.one_hot(log.arms, self.num_arms) * log.real[..., None])[:num_experts]
        features: Any = log.options - centred * log.options.mean(-2, keepdims=True)
        features = features[:num_experts] if self.contextual else features
        return Choices(
            counts=counts if by_row else counts.sum(1, keepdims=True),
            available=None if log.available is None else log.available[:num_experts],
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
    drift: Array
    jump: Array  # 0 for none

    @classmethod
    def of(cls, scenario: Scenario) -> "RandomWorld":
        arrays: dict[str, Any] = {
            name: np.array(per_expert(scenario, name), dtype=np.float64)
            for name in ("epsilon", "num_demos")
        }
        arrays |= {"drift": np.float64(scenario.drift), "jump": np.int64(scenario.jump or 0)}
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
            changes=bool(scenario.drift or scenario.jump),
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

    def offer(self, key: Array, truth: Truth, log: Log) -> tuple[Array, Array]:
        return self.actions(key) if self.contextual else truth.actions, jnp.ones(
            self.num_arms, bool
        )

    def moved(self, truth: Truth, theta: Array, t: Array, key: Array) -> Array:
        if not self.changes:
            return theta
        prior = program.theta_prior(self.model, truth.parameters)
        fresh, mean = prior.sample(random.fold_in(random.fold_in(key, 3), t)), self.model.prior_mean
        share = jnp.where(t + 1 == self.jump, 1.0, self.drift)
        return mean + jnp.sqrt(1 - share**2) * (theta - mean) + share * (fresh - mean)

    def actions(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        if self.dim is None:
            return jnp.eye(self.num_arms)
        directions = random.normal(key, (*shape, self.num_arms, self.dim))
        return directions / jnp.linalg.norm(directions, axis=-1, keepdims=True)


@pytree
class ReplayedWorld(World):
    """A `Replay`."""

    options: Array  # (K, d), or (E, J, N, K, d) if contextual
    available: Array | None  # (E, J, N, K)
    thetas: Array  # (E, d)
    arms: Array  # (E, J, N): −1 for padding
    rewards: Array  # (E, J, N): NaN where there is none

    @classmethod
    def of(cls, replay: Replay) -> "ReplayedWorld":
        bandit, longest = replay.bandit, max(len(log) for logs in replay.demos for log in logs)
        shape = (len(replay), replay.num_experts, max(1, longest))
        arms, rewards = np.full(shape, -1), np.full(shape, np.nan)
        width, logs = max(map(width_of, replay._problems)), [x for xs in replay.demos for x in xs]
        contextual = any(log.features is not None for log in logs)
        options = np.zeros((*shape, width, bandit.dim)) if contextual else dense(bandit.actions)
        available = np.ones((*shape, width), bool)
        for episode, problem in enumerate(replay._problems):
            for j, (chosen, log) in enumerate(zip(problem.chosen, problem.demos, strict=True)):
                rows, count = (episode, j, slice(len(log))), problem.options(j).shape[-2]
                arms[rows], rewards[rows] = chosen, log.rewards
                if len(log) and log.available is not None:
                    available[rows][:, :count] = log.available
                available[rows][:, count:] = False
                if contextual:
                    options[rows][:, :count] = problem.options(j)
        arrays: dict[str, Any] = {"arms": arms, "rewards": rewards, "thetas": replay.thetas}
        arrays |= {"options": options, "available": None if available.all() else available}
        return cls(
            **arrays,
            model=build_model(bandit, [], [], width),
            num_arms=width,
            dim=None if bandit.is_independent and not contextual else bandit.dim,
            max_demos=shape[-1],
            horizon=replay.horizon,
            contextual=contextual,
            changes=False,
        )

    def draw(self, key: Array, run: Array) -> tuple[Truth, Log]:
        episode = run % len(self.thetas)
        arms, rewards = self.arms[episode], self.rewards[episode]
        options = self.options[episode] if self.contextual else self.options
        available = None if self.available is None else self.available[episode]
        recorded = ~jnp.isnan(rewards)
        log = Log(arms.clip(0), jnp.nan_to_num(rewards), arms >= 0, recorded, options, available)
        actions = options[0, 0] if self.contextual else options
        return Truth(self.thetas[episode], self.parameters(key), actions), log

    def offer(self, key: Array, truth: Truth, log: Log) -> tuple[Array, Array]:
        row = jnp.divmod(pick(random.uniform(key), log.real.ravel().astype(float)), self.max_demos)
        offered = jnp.ones(self.num_arms, bool) if log.available is None else log.available[row]
        return log.options[row] if self.contextual else log.options, offered


def as_world(source: Scenario | Replay) -> World:
    return RandomWorld.of(source) if isinstance(source, Scenario) else ReplayedWorld.of(source)


def _chosen(options: Array, arms: Array) -> Array:
    """(J, N, d): the features of the arms chosen."""
    if options.ndim == 2:
        return options[arms]
    return jnp.take_along_axis(options, arms[..., None, None], axis=2)[:, :, 0]
