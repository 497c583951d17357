"""One run's world and log, drawn by running the model. Nothing here depends on the learner.

The noise of each choice and reward is drawn apart from its distribution wherever that is possible.
Other competence, another choice rule and another learner then meet the same luck.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, random
from jaxtyping import Bool, Float, Int

from ppl_its.inference.moments import mean_of
from ppl_its.model import running
from ppl_its.model.assembly import build_model
from ppl_its.model.handlers import log_chances
from ppl_its.model.hyperpriors import draw_parameters
from ppl_its.model.learning import with_their_experience
from ppl_its.model.model import value
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.policies.rule import pick
from ppl_its.problem import Bandit, Decisions, Expert, Problem, Rows, Table
from ppl_its.problem.bandit import noise_ratios
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.pytrees import pytree, static
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.scenario import Scenario, per_expert, true_bandit, true_experts

Ratios = Float[AnyArray, " K"] | None  # each arm's factor on the noise sd


class Episode(NamedTuple):
    """A world's truth and its log.

    The tables have as many rows for each expert, and a pull for each decision. A row that pads a
    shorter log has the weight 0, and so has a pull without a reward.
    """

    sites: Sample  # the true value of each of the model's latent sites
    actions: Options | None  # None where every decision brings its own options
    decisions: Decisions
    pulls: Rows


class Luck(NamedTuple):
    """What decides some rewards, whichever arms are pulled."""

    normal: Array
    logistic: Array
    key: Array

    def paid(self, fn: dist.Distribution) -> Array:
        if isinstance(fn, dist.Normal):
            return fn.loc + fn.scale * self.normal
        if isinstance(fn, dist.BernoulliLogits):
            return 1.0 * (fn.logits > self.logistic)
        return 1.0 * fn.sample(self.key)


def luck(key: Array, count: int) -> Luck:
    """For rewards that are drawn together."""
    return Luck(random.normal(key, (count,)), random.logistic(key, (count,)), key)


class _Round(NamedTuple):
    sites: Sample
    arms: Int[Array, " N"]
    rewards: Float[Array, " N"]


class _Whims(NamedTuple):
    """What decides some choices, whatever the experts believe."""

    gumbel: Float[Array, "N K"]
    is_greedy: Bool[Array, " N"]
    explores: Bool[Array, " N"]

    def chosen(self, fn: dist.Distribution) -> Int[Array, " N"]:
        logits = log_chances(fn, self.gumbel.shape[-1])
        # Remark 2.2's ε-greedy expert takes the likeliest option, or else any.
        greedy = jnp.where(self.explores[:, None], self.gumbel, logits)
        return jnp.where(self.is_greedy[:, None], greedy, logits + self.gumbel).argmax(-1)


def _from_noise(
    name: str, fn: dist.Distribution, noise: Luck | _Whims | Array
) -> tuple[Array, Array]:
    """A `Convert`: a site's value from noise, or a key, that is free of its distribution."""
    no_density = jnp.zeros(())
    if isinstance(noise, Luck):
        return noise.paid(fn), no_density
    if isinstance(noise, _Whims):
        return noise.chosen(fn), no_density
    return fn.sample(noise), no_density


@pytree
class World(ABC):
    """Settings whose numbers are arrays, so that changing them compiles nothing."""

    model: ModelSpec
    noise_ratios: Ratios
    num_experts: int = static()
    max_demos: int = static()
    horizon: int = static()
    changes: bool = static()  # whether θ does

    @abstractmethod
    def draw(self, key: Array, run: Array, parameters: Parameters) -> Episode: ...

    @abstractmethod
    def offer(self, key: Array, episode: Episode) -> tuple[Options, Bool[Array, " K"]]:
        """The options of one decision, and which of them are on offer."""

    def moved(self, sites: Sample, step: Array, key: Array) -> Float[Array, " d"]:
        """θ at a step, from 0, given the last step's sites."""
        return sites["theta"]

    @property
    def num_arms(self) -> int:
        return self.model.width

    def parameters(self, key: Array) -> Parameters:
        with Supply(key=random.fold_in(key, 1)):
            return draw_parameters(self.model)

    def earnings(self, sites: Sample, options: Options) -> Float[Array, " K"]:
        """Each option's mean reward, or minus its mean cost."""
        reward = running.reward_distribution(self.model, sites, options, self.noise_ratios)
        values = value(self.model, sites["theta"][None], None, options)[0]
        return self.model.family.sign * mean_of(reward, values)

    def pulled(
        self, sites: Sample, arms: Int[Array, " n"], options: Options, own_luck: Luck
    ) -> Float[Array, " n"]:
        """The rewards of these arms. `options` has a first axis for the pulls if they differ."""
        pulls = pulls_of(arms, None, options, self.noise_ratios)
        actions = options if pulls.features is None else None
        return self._rerun(sites, Table(actions, None, pulls), "rewards", own_luck)

    def _rerun(self, sites: Sample, table: Table, name: str, noise: Luck | Array) -> Array:
        """One site, drawn while the others keep their true values."""
        supply = Supply(
            given=sites, free={name: noise}, convert=_from_noise, key=random.key(0), scores=False
        )
        return running.run(self.model.without_experts(), table, supply)[name]

    def _decisions(self, options: Options, weight: Float[Array, " N"]) -> Decisions:
        expert = np.repeat(np.arange(self.num_experts), self.max_demos)
        return Decisions(expert, np.zeros_like(expert), expert, options, weight=weight)


def pulls_of(
    arms: Int[AnyArray, " n"], rewards: Array | None, options: Options, ratios: Ratios = None
) -> Rows:
    """The pulls have features of their own only where `options` has a first axis for them."""
    features = None
    if options.ndim == 3:
        features = jnp.take_along_axis(jnp.asarray(options), arms[:, None, None], axis=1)[:, 0]
    own_ratios = None if ratios is None else ratios[arms]
    return Rows(arms, rewards, features, noise_ratios=own_ratios)  # type: ignore[arg-type]


def ratios_of(bandit: Bandit) -> Ratios:
    return noise_ratios(bandit, np.arange(bandit.num_arms or 0))


@pytree
class RandomWorld(World):
    """A `Scenario`."""

    epsilon: Float[AnyArray, " J"]  # NaN for an expert who is not ε-greedy
    num_demos: Int[AnyArray, " J"]
    drift: Float[AnyArray, ""]
    jump: Int[AnyArray, ""]  # 0 for none
    is_independent: bool = static()
    is_contextual: bool = static()

    @classmethod
    def of(cls, scenario: Scenario) -> "RandomWorld":
        bandit = true_bandit(scenario)
        epsilon = per_expert(scenario, "epsilon")
        lengths = per_expert(scenario, "num_demos")
        experts = list(map(_as_drawn, true_experts(scenario), epsilon))
        return cls(
            model=build_model(bandit, experts, lengths, scenario.num_arms),
            noise_ratios=ratios_of(bandit),
            num_experts=len(experts),
            max_demos=max(1, *lengths),
            horizon=scenario.horizon,
            changes=bool(scenario.drift or scenario.jump),
            epsilon=np.array(epsilon, np.float64),
            num_demos=np.array(lengths, np.int64),
            drift=np.array(scenario.drift),
            jump=np.array(scenario.jump or 0, np.int64),
            is_independent=scenario.dim is None,
            is_contextual=scenario.contextual,
        )

    def draw(self, key: Array, run: Array, parameters: Parameters) -> Episode:
        """First θ, the beliefs and the choices, and then the rewards of the arms chosen."""
        of_theta, of_arms, of_contexts, of_errors, *of_whims, of_rewards = random.split(key, 7)
        is_real = (jnp.arange(self.max_demos)[None, :] < self.num_demos[:, None]).ravel()
        count = len(is_real)
        actions = None if self.is_contextual else self._options(of_arms)
        options = self._options(of_contexts, count) if actions is None else actions
        decisions = self._decisions(options, 1.0 * is_real)
        errors = random.normal(of_errors, (self.num_experts, self.model.dim))
        noise = {"theta": of_theta, "choices": self._whims(*of_whims)}
        # Any pulls will do, so that a site which the model has only beside its rewards is drawn.
        any_pulls = pulls_of(np.zeros(count, int), jnp.zeros(count), options)

        def played(decisions: Decisions) -> _Round:
            supply = Supply(
                given={"error": errors},
                free=noise,
                convert=_from_noise,
                key=random.fold_in(key, 2),
                scores=False,
            )
            table = Table(actions, decisions, any_pulls)
            sites = running.run(self.model, table, supply, parameters)
            arms = sites.pop("choices")
            return _Round(sites, arms, self.pulled(sites, arms, options, luck(of_rewards, count)))

        def replayed(_: int, last: _Round) -> _Round:
            chosen = decisions._replace(choice=last.arms)
            seen = with_their_experience(self.model, chosen, last.rewards)
            return played(seen._replace(choice=None))

        found = played(decisions)
        if self.model.has_learning:
            # With the same luck, each replay settles one more choice of each expert.
            found = lax.fori_loop(1, self.max_demos, replayed, found)
        sites, arms, rewards = found
        pulls = pulls_of(arms, rewards, options)._replace(weights=decisions.weight)
        return Episode(sites, actions, decisions._replace(choice=arms), pulls)

    def offer(self, key: Array, episode: Episode) -> tuple[Options, Bool[Array, " K"]]:
        options = self._options(key) if episode.actions is None else episode.actions
        return options, jnp.ones(self.num_arms, bool)

    def moved(self, sites: Sample, step: Array, key: Array) -> Float[Array, " d"]:
        if not self.changes:
            return sites["theta"]
        fresh = self._rerun(sites, Table(), "theta", random.fold_in(random.fold_in(key, 3), step))
        mean = self.model.prior_mean
        share = jnp.where(step + 1 == self.jump, 1.0, self.drift)
        return mean + jnp.sqrt(1 - share**2) * (sites["theta"] - mean) + share * (fresh - mean)

    def _options(self, key: Array, *decisions: int) -> Options:
        if self.is_independent:
            return Diagonal(np.ones(self.num_arms))
        directions = random.normal(key, (*decisions, self.num_arms, self.model.dim))
        return directions / jnp.linalg.norm(directions, axis=-1, keepdims=True)

    def _whims(self, of_gumbels: Array, of_exploring: Array) -> _Whims:
        epsilon = jnp.repeat(self.epsilon, self.max_demos)
        return _Whims(
            gumbel=random.gumbel(of_gumbels, (len(epsilon), self.num_arms)),
            is_greedy=~jnp.isnan(epsilon),
            explores=random.uniform(of_exploring, epsilon.shape) < epsilon,
        )


def _as_drawn(expert: Expert, epsilon: float | None) -> Expert:
    if isinstance(expert.lam, float):  # At λ = 0 the error drowns θ.
        expert = replace(expert, lam=max(expert.lam, 1e-8))
    if epsilon is not None and isinstance(expert.beta, float):  # Only the sign of β counts.
        expert = replace(expert, beta=-1.0 if expert.beta < 0 else 1.0)
    return expert


class _Columns(NamedTuple):
    """What differs between a replay's episodes. Stacked, each has a first axis for those."""

    theta: Float[AnyArray, " d"]
    choice: Int[AnyArray, " N"]
    weight: Float[AnyArray, " N"]
    rewards: Float[AnyArray, " N"]  # NaN where there is none
    offered: Bool[AnyArray, "N K"] | None
    features: Float[AnyArray, "N K d"] | None


@pytree
class ReplayedWorld(World):
    """A `Replay`."""

    actions: Options | None
    episodes: _Columns

    @classmethod
    def of(cls, replay: Replay) -> "ReplayedWorld":
        bandit = replay.bandit
        logs = [log for episode in replay.episodes for log in episode.demos]
        width = max(episode.width for episode in replay.episodes)
        is_contextual = any(log.features is not None for log in logs)
        max_demos = max(1, *map(len, logs))
        each = [
            _padded(episode, theta, max_demos, width, with_features=is_contextual)
            for episode, theta in zip(replay.episodes, np.asarray(replay.thetas), strict=True)
        ]
        episodes = jax.tree.map(lambda *columns: np.stack(columns), *each)
        return cls(
            model=build_model(bandit, [], [], width),
            noise_ratios=ratios_of(bandit),
            num_experts=replay.num_experts,
            max_demos=max_demos,
            horizon=replay.horizon,
            changes=False,
            actions=None if is_contextual else bandit.options,
            episodes=episodes._replace(offered=None) if episodes.offered.all() else episodes,
        )

    def draw(self, key: Array, run: Array, parameters: Parameters) -> Episode:
        own = jax.tree.map(lambda column: column[run % len(column)], self.episodes)
        options = own.features if self.actions is None else self.actions
        decisions = self._decisions(options, own.weight)
        decisions = decisions._replace(offered=own.offered, choice=own.choice)
        pulls = pulls_of(own.choice, jnp.nan_to_num(own.rewards), options)
        pulls = pulls._replace(weights=jnp.where(jnp.isnan(own.rewards), 0.0, own.weight))
        supply = Supply(given={"theta": own.theta}, key=random.fold_in(key, 2), scores=False)
        sites = running.run(self.model, Table(self.actions, None, pulls), supply, parameters)
        return Episode(sites, self.actions, decisions, pulls)

    def offer(self, key: Array, episode: Episode) -> tuple[Options, Bool[Array, " K"]]:
        decisions = episode.decisions
        row = pick(random.uniform(key), jnp.asarray(decisions.weights))
        options = decisions.options[row] if decisions.options_change else decisions.options
        if decisions.offered is None:
            return options, jnp.ones(self.num_arms, bool)
        return options, jnp.asarray(decisions.offered)[row]


def _padded(
    episode: Problem, theta: np.ndarray, max_demos: int, width: int, *, with_features: bool
) -> _Columns:
    """With `max_demos` rows for each expert, and `width` options in each."""
    table = episode.tabulated()
    lengths = np.array([len(log) for log in episode.demos])
    is_real = (np.arange(max_demos) < lengths[:, None]).ravel()

    def spread(column: object, fill: float, *tail: int) -> np.ndarray:
        padded = np.full((len(is_real), *tail), fill)
        padded[is_real] = column
        return padded

    offered = np.zeros((table.num_rows, width), bool)
    offered[:, : table.width] = True if table.offered is None else table.offered
    features = None
    if with_features:
        features = np.zeros((len(is_real), width, episode.bandit.num_features))
        features[is_real, : table.width] = dense(table.options)
    return _Columns(
        theta=theta,
        choice=spread(table.choice, 0),
        weight=spread(table.weights, 0.0),
        rewards=spread(np.concatenate([log.rewards for log in episode.demos]), np.nan),
        offered=spread(offered, True, width),
        features=features,
    )


def as_world(source: Scenario | Replay) -> World:
    return RandomWorld.of(source) if isinstance(source, Scenario) else ReplayedWorld.of(source)
