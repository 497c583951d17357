"""One run, to be compiled: the learner's loop in one world, and what is recorded of it."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Float, Int, UInt

from ppl_its.inference.estimates import Estimates, Estimators
from ppl_its.inference.targets import Route, estimate_betas
from ppl_its.learner import Belief, Chain, Decision, Knowledge, Learner, Offer, rule_key
from ppl_its.model.learning import with_their_experience
from ppl_its.model.spec import ModelSpec
from ppl_its.model.units import with_option_variances
from ppl_its.policies.ids import information_ratio
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.policies.rule import NUM_DRAWS, Outlook
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.seeds import as_key
from ppl_its.samplers.health import HEALTH
from ppl_its.simulation.worlds import Episode, Luck, Ratios, World, luck, pulls_of

Variables = dict[str, Array]

# Midway between the two cases of the default prior on λ.
WELL_INFORMED = 3.0
_OF_THE_POSTERIOR = ("recommended", "simple_regret", "confidence", "information_ratio")
# The axes that a variable has after `run`, unless that is `step` alone.
_AXES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*HEALTH, "arms_shown", "best_shown"), ()),
    **dict.fromkeys(("well_informed", "beta_estimate", "beta_at_bound"), ("expert",)),
    "theta": ("entry",),
    "theta_path": ("step", "entry"),
}
_TAKEN = {*_AXES, *_OF_THE_POSTERIOR, "regret", "arm", "reward"}
_TAKEN |= {"run", "step", "expert", "entry", "method", "episode", "task", "about"}


class Player(NamedTuple):
    """What is compiled into a run."""

    learner: Learner
    route: Route
    record: tuple[str, ...]
    vectorised: bool

    @property
    def describes_posterior(self) -> bool:
        return not set(self.record).isdisjoint(_OF_THE_POSTERIOR)


class Setting(NamedTuple):
    """What a run takes as arguments. All but the world and the key are the learner's."""

    world: World
    key: UInt[AnyArray, " 2"]  # its words
    model: ModelSpec
    noise_ratios: Ratios
    estimators: Estimators | None  # None if no β is to be estimated
    log_weight: Float[AnyArray, ""]  # of the log's rewards: 1, or 0 to ignore them
    kept: Float[AnyArray, ""] | None  # the share of its weight that evidence keeps at each step
    horizon: Int[AnyArray, ""]  # as it was told


class Keys(NamedTuple):
    world: Array
    noise: Array
    context: Array
    init: Array
    draw: Array


class Run(NamedTuple):
    """One run's world, which its number decides, and what the learner knows of it at the start."""

    setting: Setting
    episode: Episode
    keys: Keys
    knowledge: Knowledge
    estimates: Estimates | None

    def offer(self, step: Array, trials: Float[Array, " K"] | None = None) -> Offer:
        key = random.fold_in(self.keys.context, step)
        options, offered = self.setting.world.offer(key, self.episode)
        if trials is not None and self.episode.actions is None:
            trials = trials * offered  # An option that is not on offer has no features now.
        return Offer(options, offered, step, steps_left(step, self.setting.horizon), trials)

    def logged_trials(self) -> Float[Array, " K"]:
        """How many rewards of each arm the learner has from the experts' logs."""
        pulls = self.episode.pulls
        weights = self.setting.log_weight * jnp.asarray(pulls.weights)
        return jnp.bincount(pulls.arms, weights, length=self.setting.world.num_arms)

    def of_one_pull(self, offer: Offer) -> Options:
        """The offer's options, as a table of one pull takes them."""
        return jnp.asarray(offer.options)[None] if self.episode.actions is None else offer.options

    def learn(self, knowledge: Knowledge, offer: Offer, arm: Array, reward: Array) -> Knowledge:
        pull = pulls_of(arm[None], reward[None], self.of_one_pull(offer), self.setting.noise_ratios)
        return Learner.update(knowledge, pull, self.episode.actions, self.setting.kept)


class _Carry(NamedTuple):
    """What one step hands to the next."""

    chain: Chain
    describer: Chain | None  # a second chain, since one draw cannot describe a posterior
    knowledge: Knowledge
    theta: Float[Array, " d"]
    trials: Float[Array, " K"] | None  # of each arm, if the rule is a search


def dims_of(name: str) -> tuple[str, ...]:
    """Of a variable of the result."""
    return "run", *_AXES.get(name, ("step",))


def keys_of(words: AnyArray, number: Array) -> Keys:
    return Keys(*random.split(random.fold_in(as_key(words), number), 5))


def set_up(player: Player, setting: Setting, number: Array) -> Run:
    world, spec = setting.world, setting.model
    keys = keys_of(setting.key, number)
    episode = world.draw(keys.world, number, world.parameters(keys.world))

    decisions, pulls = episode.decisions, episode.pulls
    if not spec.num_experts:  # A baseline sees no choices.
        decisions = decisions.take(slice(0))
    logged = jnp.where(jnp.asarray(pulls.weights) > 0, pulls.rewards, jnp.nan)
    decisions = with_their_experience(spec, decisions, logged)
    pulls = pulls._replace(weights=setting.log_weight * jnp.asarray(pulls.weights))
    if setting.noise_ratios is not None:
        pulls = pulls._replace(noise_ratios=setting.noise_ratios[pulls.arms])

    estimates = None
    if setting.estimators is not None:
        spec = with_option_variances(spec, decisions)
        estimates = estimate_betas(spec, decisions, pulls, episode.actions, setting.estimators)
        spec = spec.with_beta(estimates.beta)
    target = player.route.target(spec, decisions, pulls, episode.actions, room=world.horizon)
    choice_weight = None if setting.kept is None else jnp.ones(())
    return Run(setting, episode, keys, Knowledge(target, choice_weight), estimates)


def play(player: Player, setting: Setting, number: Array) -> Variables:
    run = set_up(player, setting, number)
    learner, horizon = player.learner, setting.world.horizon
    chain = learner.init(run.keys.init, run.knowledge)
    describer = None
    if player.describes_posterior and learner.policy.num_draws == 1:
        describer = learner.init(run.keys.init, run.knowledge, NUM_DRAWS)
    trials = run.logged_trials() if learner.policy.is_search else None
    first = _Carry(chain, describer, run.knowledge, run.episode.sites["theta"], trials)
    each_luck = luck(run.keys.noise, horizon)._replace(key=random.split(run.keys.noise, horizon))
    last, result = lax.scan(partial(_step, player, run), first, (jnp.arange(horizon), each_luck))

    result["regret"] = result["regret"].cumsum()
    if "well_informed" in result:
        last_tenth = max(1, horizon // 10)
        result["well_informed"] = result["well_informed"][-last_tenth:].mean(0)
    health = dict(zip(HEALTH, jnp.asarray(last.chain.health), strict=True))
    return result | health | _of_the_start(player, run)


def _step(
    player: Player, run: Run, state: _Carry, inputs: tuple[Array, Luck]
) -> tuple[_Carry, Variables]:
    step, own_luck = inputs
    learner, world, knowledge = player.learner, run.setting.world, state.knowledge
    theta = world.moved(run.episode.sites | {"theta": state.theta}, step, run.keys.world)
    sites = run.episode.sites | {"theta": theta}

    offer = run.offer(step, state.trials)
    chain, decision = learner.decide(run.keys.draw, state.chain, knowledge, offer)
    arms = jnp.asarray(decision.arms)
    arm = arms[0]
    reward = world.pulled(sites, arms, run.of_one_pull(offer), own_luck)[0]

    earnings = jnp.where(offer.offered, world.earnings(sites, offer.options), -jnp.inf)
    gaps = earnings.max() - earnings
    found = {"arm": arm, "reward": reward}
    describer, belief = state.describer, decision.belief
    if describer is not None:
        key = random.fold_in(run.keys.draw, 2**31)
        describer, belief = learner.believe(key, describer, knowledge, NUM_DRAWS)
    if player.describes_posterior:
        found |= _of_the_posterior(learner.policy, run.keys.draw, knowledge, belief, offer, gaps)
    result = _recorded(player.record, found, decision)
    result["regret"] = jnp.where(decision.is_sound, gaps[arm], jnp.nan)
    if world.changes and "theta" in player.record:
        result["theta_path"] = theta
    if "lam" in knowledge.target.inferred:
        is_informed = decision.belief.samples["lam"] > WELL_INFORMED
        result["well_informed"] = jnp.where(is_informed, decision.belief.weights[:, None], 0).sum(0)

    # A decision counts once, however many of its draws had a fault.
    chain = chain._replace(health=jnp.minimum(chain.health, state.chain.health + 1))
    trials = None if state.trials is None else state.trials.at[arm].add(1)
    return _Carry(chain, describer, run.learn(knowledge, offer, arm, reward), theta, trials), result


def _recorded(names: tuple[str, ...], found: Variables, decision: Decision) -> Variables:
    result = {name: x for name, x in found.items() if name in names}
    for name, x in (decision.belief.info | decision.info).items():
        if "info" in names or (name in names and name not in found):
            result[f"info_{name}" if name in _TAKEN else name] = x
    return result


def _of_the_start(player: Player, run: Run) -> Variables:
    world, episode = run.setting.world, run.episode
    result = {}
    if "theta" in player.record:
        result["theta"] = episode.sites["theta"]
    if episode.actions is not None:
        is_chosen = episode.pulls.arms[:, None] == jnp.arange(world.num_arms)[None, :]
        is_shown = jnp.any(is_chosen & (episode.decisions.weights[:, None] > 0), axis=0)
        result["arms_shown"] = is_shown.sum()
        result["best_shown"] = is_shown[world.earnings(episode.sites, episode.actions).argmax()]
    if run.estimates is not None:
        result["beta_estimate"] = run.estimates.beta
        result["beta_at_bound"] = run.estimates.at_bound
    return result


def _of_the_posterior(
    policy: Policy, key: Array, knowledge: Knowledge, belief: Belief, offer: Offer, gaps: Array
) -> Variables:
    target = knowledge.target
    earnings = jnp.asarray(target.model.family.sign * target.values(belief.samples, offer.options))
    seen = (belief.weights, offer.offered, offer.step, offer.steps_left)
    outlook = Outlook._make((earnings, *map(jnp.asarray, seen), offer.trials, 1))
    arm = jnp.where(offer.offered, outlook.average(earnings), -jnp.inf).argmax()
    chances = policy.floored(policy.chances(rule_key(key, offer.step), outlook), outlook.offered)
    return {
        "recommended": arm,
        "simple_regret": gaps[arm],
        "confidence": outlook.average(outlook.best())[arm],
        "information_ratio": information_ratio(outlook, chances),
    }
