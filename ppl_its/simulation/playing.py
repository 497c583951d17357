"""One run, to be compiled: the learner's loop in one world, and what is recorded of it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.learner import Belief, Chain, Decision, Knowledge, Learner, Offer, rule_key
from ppl_its.model.arm_values import linear_values, mean_of, mean_rewards
from ppl_its.model.spec import ModelSpec
from ppl_its.policies.ids import information_ratio
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.policies.rule import NUM_DRAWS, Outlook
from ppl_its.problem import Rows
from ppl_its.runtime.seeds import as_key
from ppl_its.samplers.health import HEALTH
from ppl_its.simulation.run_options import OF_THE_POSTERIOR
from ppl_its.simulation.worlds import Logs, Luck, Truth, World, luck, paid

# Midway between the two cases of the default prior on λ.
WELL_INFORMED = 3.0
PER_RUN = (*HEALTH, "arms_shown", "best_shown")
PER_EXPERT = ("well_informed", "beta_estimate", "beta_at_bound")
_TAKEN = {*PER_RUN, *PER_EXPERT, *OF_THE_POSTERIOR, "regret", "arm", "reward", "theta"}
_TAKEN |= {"theta_path", "run", "step", "expert", "entry", "method", "episode", "about"}


class Player(NamedTuple):
    """What is compiled into a run."""

    learner: Learner
    record: tuple[str, ...]
    uses_rewards: bool
    estimates_beta: bool
    forgets: bool
    vectorised: bool


class Setting(NamedTuple):
    """What a run takes as arguments."""

    world: World
    model: ModelSpec  # the learner's
    masks: tuple  # see `estimator_masks`
    kept: Array  # the share of its weight that evidence keeps at each step
    horizon: Array  # as the learner was told
    key: Any  # its words


class Run(NamedTuple):
    """One run's world, which its number decides, and what the learner knows of it at the start."""

    setting: Setting
    truth: Truth
    logs: Logs
    keys: dict[str, Array]
    knowledge: Knowledge

    def offer(self, t: Array) -> Offer:
        world, key = self.setting.world, random.fold_in(self.keys["context"], t)
        options, offered = world.offer(key, self.truth, self.logs)
        options = options if world.contextual else world.fixed_actions(self.truth)
        return Offer(options, offered, t, steps_left(t, self.setting.horizon))

    def reward(self, value: Array) -> Any:
        """The true distribution of the reward of options with these a·θ."""
        return self.setting.world.model.family.distribution(value, self.truth.parameters)

    def learn(self, knowledge: Knowledge, offer: Offer, arm: Array, reward: Array) -> Knowledge:
        world = self.setting.world
        features = offer.options[arm][None] if world.contextual else None
        pull: Any = (arm[None], reward[None], features)
        kept = None if knowledge.choice_weight is None else self.setting.kept
        return Learner.update(knowledge, Rows(*pull), world.fixed_actions(self.truth), kept)


def keys_of(key: Array, number: Array) -> dict[str, Array]:
    names = ("world", "noise", "context", "init", "draw")
    return dict(zip(names, random.split(random.fold_in(as_key(key), number), 5), strict=True))


def set_up(player: Player, setting: Setting, number: Array) -> Run:
    keys, world = keys_of(setting.key, number), setting.world
    truth, logs = world.draw(keys["world"], number)
    evidence = world.evidence(setting.model, truth, logs, rewarded=player.uses_rewards)
    if player.estimates_beta:
        evidence = evidence.with_estimated_beta(*setting.masks)
    knowledge = Knowledge(evidence, jnp.ones(()) if player.forgets else None)
    return Run(setting, truth, logs, keys, knowledge)


def play(player: Player, setting: Setting, number: Array) -> dict[str, Array]:
    run, learner, world = set_up(player, setting, number), player.learner, setting.world
    key, evidence = run.keys["draw"], run.knowledge.evidence
    describes = not set(player.record).isdisjoint(OF_THE_POSTERIOR)

    def step(carry: tuple, inputs: tuple[Array, Luck]) -> tuple:
        (before, second, knowledge, theta), (t, noise) = carry, inputs
        offer, theta = run.offer(t), world.moved(run.truth, theta, t, run.keys["world"])
        chain, decision = learner.decide(key, before, knowledge, offer)
        arm, belief = decision.arms[0], decision.belief
        values = linear_values(theta[None], offer.options)[0]
        reward = paid(run.reward(values[arm]), noise)

        means = jnp.where(offer.offered, mean_of(run.reward(values), values), -jnp.inf)
        found = {"arm": arm, "reward": reward}
        if second is not None:
            second, belief = learner.believe(
                random.fold_in(key, 2**31), second, knowledge, NUM_DRAWS
            )
        if describes:
            found |= _of_the_posterior(learner.policy, key, knowledge, belief, offer, means)
        result = _recorded(player.record, found, decision)
        result |= {"theta_path": theta} if "theta" in player.record and world.changes else {}
        result["regret"] = jnp.where(decision.is_sound, means.max() - means[arm], jnp.nan)
        if "lam" in evidence.inferred:
            samples, weights, _ = decision.belief
            informed = jnp.where(samples["lam"] > WELL_INFORMED, weights[:, None], 0.0)
            result["well_informed"] = informed.sum(0)
        # A decision counts once, however many of its draws had a fault.
        chain = chain._replace(health=jnp.minimum(chain.health, before.health + 1))
        return (chain, second, run.learn(knowledge, offer, arm, reward), theta), result

    chain = learner.init(run.keys["init"], run.knowledge)
    second: Chain | None = None
    if describes and learner.policy.num_draws == 1:  # One draw cannot describe a posterior.
        second = learner.init(run.keys["init"], run.knowledge, NUM_DRAWS)
    steps = (jnp.arange(world.horizon), luck(run.keys["noise"], (world.horizon,)))
    result: dict[str, Array]
    start: Any = (chain, second, run.knowledge, run.truth.theta)
    (chain, *_), result = lax.scan(step, start, steps)

    result |= dict(zip(HEALTH, chain.health, strict=True)) | {"regret": result["regret"].cumsum()}
    if "well_informed" in result:
        result["well_informed"] = result["well_informed"][-max(1, world.horizon // 10) :].mean(0)
    return result | _of_the_start(player, run)


def _recorded(
    names: tuple[str, ...], found: dict[str, Array], decision: Decision
) -> dict[str, Any]:
    result = {name: x for name, x in found.items() if name in names}
    for name, x in (decision.belief.info | decision.info).items():
        if "info" in names or (name in names and name not in found):
            result[f"info_{name}" if name in _TAKEN else name] = x
    return result


def _of_the_start(player: Player, run: Run) -> dict[str, Array]:
    world, truth, evidence = run.setting.world, run.truth, run.knowledge.evidence
    result = {"theta": truth.theta} if "theta" in player.record else {}
    if not world.contextual:
        arms = run.logs.arms[..., None] == jnp.arange(world.num_arms)[None, None, :]
        shown = (arms & run.logs.real[..., None]).any((0, 1))
        values = linear_values(truth.theta[None], truth.actions)[0]
        best = mean_of(run.reward(values), values).argmax()
        result |= {"arms_shown": shown.sum(), "best_shown": shown[best]}
    if player.estimates_beta:
        beta, (mle, entropy, _) = evidence.fixed.beta, run.setting.masks
        bounded = (mle | entropy) & ((beta == 0) | (beta >= evidence.largest_estimate()))
        result |= {"beta_estimate": beta, "beta_at_bound": bounded}
    return result


def _of_the_posterior(
    policy: Policy, key: Array, knowledge: Knowledge, belief: Belief, offer: Offer, means: Array
) -> dict[str, Array]:
    linear = linear_values(belief.samples["theta"], offer.options)
    values = mean_rewards(knowledge.evidence.model.family, linear, belief.samples)
    outlook = Outlook(values, belief.weights, *offer[1:])
    arm = jnp.where(offer.offered, outlook.average(values), -jnp.inf).argmax()
    chances = policy.floored(policy.chances(rule_key(key, offer.step), outlook), offer.offered)
    return {
        "recommended": arm,
        "simple_regret": means.max() - means[arm],
        "confidence": outlook.average(outlook.best())[arm],
        "information_ratio": information_ratio(outlook, chances),
    }
