"""One run's world and log, drawn from the model. Nothing here depends on the learner.

The noise of each choice and reward is drawn apart from its distribution wherever that is possible.
Other competence, another choice rule and another learner then meet the same luck.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, random

from ppl_its.inference.fast.building import with_option_variances
from ppl_its.inference.fast.choice_counts import tally, width_of
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import no_rewards
from ppl_its.model.assembly import build_model
from ppl_its.model.choice_rules import log_chances
from ppl_its.model.handlers import Supply
from ppl_its.model.hyperpriors import draw_parameters, theta_prior
from ppl_its.model.model import ChoiceData, Data, model
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.policies.rule import pick
from ppl_its.problem import Rows
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import apply, pytree, static
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert, true_experts
from ppl_its.simulation.settings import log_lengths, prior_of


class Logs(NamedTuple):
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


def paid(fn: Any, luck: Luck) -> Array:
    """Rewards from their distribution."""
    if isinstance(fn, dist.Normal):
        return fn.loc + fn.scale * luck.normal
    if isinstance(fn, dist.BernoulliLogits):
        return 1.0 * (fn.logits > luck.logistic)
    return 1.0 * fn.sample(luck.key)


def _from_noise(name: str, fn: Any, noise: Any) -> tuple[Array, Array]:
    """A site's value, from noise that does not depend on its distribution."""
    if name != "choices":
        return paid(fn, noise) if name == "rewards" else fn.sample(noise), jnp.zeros(())
    gumbel, explores, is_greedy = noise
    logits = log_chances(fn, gumbel.shape[-1])
    # Remark 2.2's ε-greedy expert takes the likeliest option, or else any.
    greedy = jnp.where(explores[:, None], gumbel, logits)
    return jnp.where(is_greedy, greedy, logits + gumbel).argmax(-1), jnp.zeros(())


@pytree
class World(ABC):
    """Settings whose numbers are arrays, so that changing them compiles nothing."""

    model: ModelSpec
    num_arms: int = static()
    dim: int | None = static()  # None for independent arms
    max_demos: int = static()
    horizon: int = static()
    contextual: bool = static()
    changes: bool = static()  # whether θ does

    @abstractmethod
    def draw(self, key: Array, run: Array) -> tuple[Truth, Logs]:
        """The truth and the log."""

    @abstractmethod
    def offer(self, key: Array, truth: Truth, log: Logs) -> tuple[Array, Array]:
        """The options (K, d) of one decision, and which of them are on offer."""

    def moved(self, truth: Truth, theta: Array, t: Array, key: Array) -> Array:
        """θ at step t, from 0, given the last step's."""
        return theta

    def parameters(self, key: Array) -> Parameters:
        with Supply(key=random.fold_in(key, 1)):
            return draw_parameters(self.model)

    def fixed_actions(self, truth: Truth) -> Any:
        """The arms' features in their cheapest form, or None if they change."""
        if self.dim is None:
            return Diagonal(np.ones(self.num_arms))
        return None if self.contextual else truth.actions

    def evidence(self, learner: ModelSpec, truth: Truth, log: Logs, *, rewarded: bool) -> Evidence:
        """What the logs tell a learner, with room for the rewards of a run."""
        actions, features = self.fixed_actions(truth), None
        if self.contextual:
            features = _chosen(log.options, log.arms).reshape(log.arms.size, -1)
        weights = 1.0 * log.recorded.ravel() * rewarded
        rows: Any = (log.arms.ravel(), log.rewards.ravel(), features, weights)
        room = log.arms.size + self.horizon
        empty = jax.tree.map(jnp.asarray, no_rewards(learner.family, actions, learner.dim, room))
        rewards = empty.add(Rows(*rows), actions)

        count = learner.num_experts  # A baseline has none.
        sets = self.max_demos if self.contextual or log.available is not None else 1
        shape = (count, sets, self.num_arms)
        places = sets * np.arange(count)[:, None] + np.arange(self.max_demos)[None, :] % sets
        choices = tally(
            [cohort for cohort in learner.experts for _ in cohort.members],
            jnp.ones(shape, bool) if log.available is None else log.available[:count],
            log.options[:count] if self.contextual else None if self.dim is None else log.options,
            *(x[:count].ravel() for x in (places, log.arms, 1.0 * log.real)),
            max_rows=min(self.max_demos, learner.dim),
        )
        choices = replace(choices, available=None) if log.available is None else choices
        return Evidence(rewards, choices, with_option_variances(learner, choices, jnp))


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
        for j in np.flatnonzero(~np.isnan(arrays["epsilon"])):  # Only the sign of β counts there.
            experts[j] = replace(experts[j], beta=-1.0 if experts[j].beta < 0 else 1.0)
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

    def draw(self, key: Array, run: Array) -> tuple[Truth, Logs]:
        keys, parameters = random.split(key, 7), self.parameters(key)
        shape, actions = (len(self.epsilon), self.max_demos), self.actions(keys[1])
        options = self.actions(keys[2], shape) if self.contextual else actions
        offered = jnp.ones((*shape, self.num_arms), bool)
        data = Data(
            actions,
            ChoiceData(options if self.contextual else None, offered, None),
            lambda theta, chosen: apply(_chosen(options, chosen), theta).ravel(),
        )
        explores = random.uniform(keys[5], shape) < self.epsilon[:, None]
        noise = {
            "theta": keys[0],
            "choices": (random.gumbel(keys[4], offered.shape), explores, ~jnp.isnan(self.epsilon)),
            "rewards": luck(keys[6], (math.prod(shape),))._replace(key=keys[6]),
        }
        errors = {"error": random.normal(keys[3], (shape[0], self.model.dim))}
        with Supply(given=errors, free=noise, convert=_from_noise, key=random.fold_in(key, 2)):
            sites = model(self.model, data, parameters)
        real = jnp.arange(shape[1])[None, :] < self.num_demos[:, None]
        logs = Logs(sites["choices"], sites["rewards"].reshape(shape), real, real, options)
        return Truth(sites["theta"], parameters, actions), logs

    def offer(self, key: Array, truth: Truth, log: Logs) -> tuple[Array, Array]:
        options = self.actions(key) if self.contextual else truth.actions
        return options, jnp.ones(self.num_arms, bool)

    def moved(self, truth: Truth, theta: Array, t: Array, key: Array) -> Array:
        if not self.changes:
            return theta
        prior = theta_prior(self.model, truth.parameters)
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

    def draw(self, key: Array, run: Array) -> tuple[Truth, Logs]:
        episode = run % len(self.thetas)
        arms, rewards = self.arms[episode], self.rewards[episode]
        options = self.options[episode] if self.contextual else self.options
        available = None if self.available is None else self.available[episode]
        recorded = ~jnp.isnan(rewards)
        log = Logs(arms.clip(0), jnp.nan_to_num(rewards), arms >= 0, recorded, options, available)
        actions = options[0, 0] if self.contextual else options
        return Truth(self.thetas[episode], self.parameters(key), actions), log

    def offer(self, key: Array, truth: Truth, log: Logs) -> tuple[Array, Array]:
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
