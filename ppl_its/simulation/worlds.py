"""One run's world and log, in JAX. Nothing here depends on the learner."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl_its.inference.choices import Choices
from ppl_its.inference.rewards import ClickRewards, GaussianRewards, Rewards
from ppl_its.runtime.linalg import apply, pytree, static
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert


class Log(NamedTuple):
    """J logs, padded to the longest."""

    arms: Array  # (J, N)
    rewards: Array  # (J, N)
    real: Array  # (J, N): False for padding
    recorded: Array  # (J, N): False for padding and where there is no reward
    options: Array  # (K, d), or (J, N, K, d) if contextual


@pytree
class World(ABC):
    """Settings whose numbers are arrays, so that changing them compiles nothing."""

    noise_sd: Array
    num_arms: int = static()
    dim: int | None = static()  # None for independent arms
    max_demos: int = static()
    horizon: int = static()
    contextual: bool = static()
    clicks: bool = static()

    @abstractmethod
    def draw(self, key: Array, run: Array) -> tuple[Array, Array, Log]:
        """θ, the actions and the log."""

    @abstractmethod
    def actions(self, key: Array) -> Array:
        """(K, d): the options of one decision."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return (random.logistic if self.clicks else random.normal)(key, shape)

    def reward(self, value: Array, noise: Array) -> Array:
        return 1.0 * (value > noise) if self.clicks else value + self.noise_sd * noise

    def mean_reward(self, value: Array) -> Array:
        return jax.nn.sigmoid(value) if self.clicks else value

    def reward_statistics(self, log: Log, actions: Array, *, used: bool) -> Rewards:
        """Of the logged rewards, or of none unless `used`, with room for the run's own."""
        weight = 1.0 * log.recorded.ravel() * used
        design = _chosen(log.options, log.arms).reshape(weight.size, -1)
        rewards = log.rewards.ravel() * weight
        if not self.clicks:
            gram = (design * weight[:, None]).T @ design
            origin = jnp.zeros(design.shape[1])
            return GaussianRewards(origin, gram, rewards @ design, rewards @ rewards, weight.sum())
        if not self.contextual:
            pulled = jax.nn.one_hot(log.arms.ravel(), self.num_arms)
            return ClickRewards(actions, weight @ pulled, rewards @ pulled, per_arm=True)
        order = jnp.argsort(-weight)  # Spare rows come last.
        features, trials, clicks = (
            jnp.concatenate([x[order], jnp.zeros((self.horizon, *x.shape[1:]))])
            for x in (design, weight, rewards)
        )
        return ClickRewards(features, trials, clicks, per_arm=False)

    def choices(self, log: Log, num_experts: int) -> Choices:
        """The counts of the first `num_experts` logs."""
        counts = (jax.nn.one_hot(log.arms, self.num_arms) * log.real[..., None])[:num_experts]
        features: Any = log.options - log.options.mean(-2, keepdims=True)
        features = features[:num_experts] if self.contextual else features
        return Choices(
            counts=counts if self.contextual else counts.sum(1, keepdims=True),
            available=None,
            features=None if self.dim is None else features,
            owner=None,
            num_experts=num_experts,
            max_rows=min(self.max_demos, features.shape[-1]),
        )


@pytree
class RandomWorld(World):
    """A `Scenario`."""

    beta: Array  # (J,), as are the next three
    lam: Array
    epsilon: Array  # NaN for a softmax expert
    num_demos: Array
    prior_mean: Array

    @classmethod
    def of(cls, scenario: Scenario) -> "RandomWorld":
        arrays: dict[str, Any] = {
            name: np.array(per_expert(scenario, name), dtype=np.float64)
            for name in ("beta", "lam", "epsilon", "num_demos")
        }
        arrays |= {name: np.float64(getattr(scenario, name)) for name in ("noise_sd", "prior_mean")}
        return cls(
            **arrays,
            num_arms=scenario.num_arms,
            dim=scenario.dim,
            max_demos=max(1, *per_expert(scenario, "num_demos")),
            horizon=scenario.horizon,
            contextual=scenario.contextual,
            clicks=scenario.reward == "bernoulli",
        )

    def draw(self, key: Array, run: Array) -> tuple[Array, Array, Log]:
        """Other β and λ meet the same random numbers."""
        keys = random.split(key, 7)
        shape = (len(self.beta), self.max_demos)
        theta = self.prior_mean + random.normal(keys[0], (self.dim or self.num_arms,))
        actions = self.actions(keys[1])
        options = self.actions(keys[2], shape) if self.contextual else actions
        # At λ = 0 the error drowns θ.
        error = random.normal(keys[3], (shape[0], len(theta))) / self.lam.clip(1e-8)[:, None]
        believed = apply(options, (theta[None, :] + error)[:, None, :])

        gumbel = random.gumbel(keys[4], (*shape, self.num_arms))
        softmax = (self.beta[:, None, None] * believed + gumbel).argmax(-1)
        greedy = (jnp.where(self.beta < 0, -1, 1)[:, None, None] * believed).argmax(-1)
        explores = random.uniform(keys[5], shape) < self.epsilon[:, None]
        arms = jnp.where(explores, gumbel.argmax(-1), greedy)
        arms = jnp.where(jnp.isnan(self.epsilon)[:, None], softmax, arms)

        real = jnp.arange(shape[1])[None, :] < self.num_demos[:, None]
        means = apply(_chosen(options, arms), theta)
        rewards = self.reward(means, self.noise(keys[6], shape))
        return theta, actions, Log(arms, rewards, real, real, options)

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
        arrays |= {"options": bandit.actions, "noise_sd": np.float64(bandit.noise_sd)}
        return cls(
            **arrays,
            num_arms=len(bandit.actions),
            dim=None if bandit.is_independent else bandit.dim,
            max_demos=shape[-1],
            horizon=replay.horizon,
            contextual=False,
            clicks=bandit.reward == "bernoulli",
        )

    def draw(self, key: Array, run: Array) -> tuple[Array, Array, Log]:
        episode = run % len(self.thetas)
        arms, rewards = self.arms[episode], self.rewards[episode]
        log = Log(
            arms.clip(0), jnp.nan_to_num(rewards), arms >= 0, ~jnp.isnan(rewards), self.options
        )
        return self.thetas[episode], self.options, log

    def actions(self, key: Array) -> Array:
        return self.options


def as_world(source: Scenario | Replay) -> World:
    return RandomWorld.of(source) if isinstance(source, Scenario) else ReplayedWorld.of(source)


def _chosen(options: Array, arms: Array) -> Array:
    """(J, N, d): the features of the arms chosen."""
    if options.ndim == 2:
        return options[arms]
    return jnp.take_along_axis(options, arms[..., None, None], axis=2)[:, :, 0]
