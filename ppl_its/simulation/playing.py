"""One run of one learner in one world: Algorithm 1 under any rule, to be compiled."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.agent.health import HEALTH, faults
from ppl_its.inference import pool as pools
from ppl_its.inference.fast.building import with_option_variances
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model import model as program
from ppl_its.model.arm_values import mean_of
from ppl_its.model.spec import Model, Sample
from ppl_its.policies.ids import information_ratio
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.policies.rule import NUM_DRAWS, Outlook, pick
from ppl_its.runtime.compiling import fused
from ppl_its.runtime.linalg import apply
from ppl_its.samplers.contract import Adapter
from ppl_its.simulation.run_options import OF_THE_POSTERIOR
from ppl_its.simulation.worlds import Log, Truth, World, luck

# Midway between the two cases of the default prior on λ.
WELL_INFORMED = 3.0


class Learner(NamedTuple):
    """What is compiled into a run."""

    sampler: Adapter
    policy: Policy
    record: tuple[str, ...]
    uses_rewards: bool
    estimates_beta: bool
    forgets: bool
    vectorised: bool


class Setting(NamedTuple):
    """What a run takes as arguments."""

    world: World
    model: Model  # the learner's
    masks: tuple  # see `estimator_masks`
    kept: Array  # the share of its weight that evidence keeps at each step
    horizon: Array  # as the learner was told
    key: Array


class Start(NamedTuple):
    """What one run's number decides, whoever plays it."""

    evidence: Evidence
    truth: Truth
    log: Log
    keys: dict[str, Array]


def set_up(learner: Learner, setting: Setting, run: Array) -> Start:
    names = ("world", "noise", "context", "init", "draw")
    keys = dict(zip(names, random.split(random.fold_in(setting.key, run), 5), strict=True))
    world, model = setting.world, setting.model
    truth, log = world.draw(keys["world"], run)
    rewards = world.reward_statistics(model.family, log, truth.actions, used=learner.uses_rewards)
    choices = world.choices(log, model)
    evidence = Evidence(rewards, choices, with_option_variances(model, choices, jnp))
    if learner.estimates_beta:
        evidence = evidence.with_estimated_beta(*setting.masks)
    return Start(evidence, truth, log, keys)


def offer(world: World, start: Start, t: Array) -> tuple[Array, Array]:
    """The options of step t, and which of them are on offer."""
    return world.offer(random.fold_in(start.keys["context"], t), start.truth, start.log)


def play(learner: Learner, setting: Setting, run: Array) -> dict[str, Array]:
    start, world, sampler = set_up(learner, setting, run), setting.world, learner.sampler
    evidence, truth, policy = start.evidence, start.truth, learner.policy
    late, small = max(1, world.horizon // 10), evidence.is_small
    # Thompson sampling makes one draw, so recording the posterior takes a second chain.
    watches = policy.is_thompson and not set(learner.record).isdisjoint(OF_THE_POSTERIOR)

    def worth(theta: Array, options: Array) -> Array:
        true = _linear(theta, options)
        return mean_of(program.reward(world.model, truth.parameters, true), true)

    def step(carry: dict[str, Any], inputs: tuple) -> tuple:
        (t, key, noise), carry = inputs, dict(carry)
        (options, offered), now = (
            offer(world, start, t),
            replace(evidence, rewards=carry["rewards"]),
        )
        if learner.forgets:
            counts = jnp.maximum(setting.kept**t, 1e-12) * evidence.choices.counts
            now = replace(now, choices=replace(now.choices, counts=counts))
        theta = carry["theta"] = world.moved(truth, carry["theta"], t, start.keys["world"])
        clock = (offered, t, steps_left(t, setting.horizon, jnp))

        def outlook_of(samples: Sample, weights: Array) -> Outlook:
            return Outlook(_values(now.model, samples, options, world.dim is None), weights, *clock)

        if policy.is_thompson:
            sample, carry["state"], info = sampler.draw(key, carry["state"], now)
            samples, weights = {name: x[None] for name, x in sample.items()}, jnp.ones(1)
        else:
            carry["state"], carry["pool"], samples, weights, info = pools.refresh(
                sampler, key, carry["state"], carry["pool"], now, policy.num_draws
            )

        def choose(key: Array, samples: Sample, weights: Array) -> tuple:
            scores, told = policy.scores(random.fold_in(key, 2**31), outlook_of(samples, weights))
            arm = jnp.where(offered, scores.clip(-1e308), -jnp.inf).argmax()
            if policy.floor:
                chance, which = random.uniform(random.fold_in(key, 2**31 + 1), (2,))
                arm = jnp.where(chance < policy.floor, pick(which, offered.astype(float)), arm)
            sound = jnp.isfinite(samples["theta"]).all() & ~(offered & jnp.isnan(scores)).any()
            return arm, sound, told

        arm, sound, told = fused(choose, small and not policy.is_default)(key, samples, weights)
        means = jnp.where(offered, worth(theta, options), -jnp.inf)
        reward = world.reward(truth, _linear(theta, options)[arm], noise)
        rewards = now.rewards.discounted(setting.kept) if learner.forgets else now.rewards
        carry["rewards"] = rewards.add(arm, options[arm], reward)
        mark = samples["theta"].sum(0)  # It stays the same only if the chain is stuck.
        carry["health"], carry["last"] = carry["health"] + faults(info, mark, carry["last"]), mark
        if "lam" in evidence.inferred:
            share = jnp.where(samples["lam"] > WELL_INFORMED, weights[:, None], 0.0).sum(0)
            carry["trust"] += jnp.where(t >= world.horizon - late, share / late, 0.0)

        found = {"arm": arm, "reward": reward}
        if watches:
            (state, pool), own_key = carry["second"], random.fold_in(key, 2**31 + 2)
            *carry["second"], samples, weights, _ = pools.refresh(
                sampler, own_key, state, pool, now, NUM_DRAWS
            )
        if not set(learner.record).isdisjoint(OF_THE_POSTERIOR):
            found |= _of_the_posterior(policy, key, outlook_of(samples, weights), means)
        result = {name: x for name, x in found.items() if name in learner.record}
        result |= {"theta_path": theta} if "theta" in learner.record and world.changes else {}
        for name, x in (info | told).items():
            if "info" in learner.record or (name in learner.record and name not in found):
                result[f"info_{name}" if name in _TAKEN else name] = x
        return carry, result | {"regret": jnp.where(sound, means.max() - means[arm], jnp.nan)}

    state = sampler.init(start.keys["init"], evidence)
    carry = {
        "rewards": evidence.rewards,
        "theta": truth.theta,
        "state": state,
        "pool": None if policy.is_thompson else pools.start(sampler, state, policy.num_draws),
        "second": [state, pools.start(sampler, state, NUM_DRAWS)] if watches else None,
        "last": jnp.nan * truth.theta,
        "health": jnp.zeros(3, int),
        "trust": jnp.zeros(evidence.model.num_experts),
    }
    result: dict[str, Array]
    shape = (world.horizon,)
    keys = random.split(start.keys["draw"], shape)
    carry, result = lax.scan(
        step, carry, (jnp.arange(*shape), keys, luck(start.keys["noise"], shape))
    )

    result |= {
        "regret": result["regret"].cumsum(),
        **dict(zip(HEALTH, carry["health"], strict=True)),
    }
    result |= {"theta": truth.theta} if "theta" in learner.record else {}
    if not world.contextual:
        arms = start.log.arms[..., None] == jnp.arange(world.num_arms)[None, None, :]
        shown = (arms & start.log.real[..., None]).any((0, 1))
        best = worth(truth.theta, truth.actions).argmax()
        result |= {"arms_shown": shown.sum(), "best_shown": shown[best]}
    if "lam" in evidence.inferred:
        result["well_informed"] = carry["trust"]
    if learner.estimates_beta:
        beta, (mle, entropy, _) = evidence.fixed.beta, setting.masks
        bounded = (mle | entropy) & ((beta == 0) | (beta >= evidence.largest_estimate()))
        result |= {"beta_estimate": beta, "beta_at_bound": bounded}
    return result


PER_RUN = (*HEALTH, "arms_shown", "best_shown")
PER_EXPERT = ("well_informed", "beta_estimate", "beta_at_bound")
_TAKEN = {*PER_RUN, *PER_EXPERT, *OF_THE_POSTERIOR, "regret", "arm", "reward", "theta"}
_TAKEN |= {"theta_path", "run", "step", "expert", "entry", "method", "episode", "about"}


def _linear(theta: Array, options: Array) -> Array:
    """(K,): a·θ. Unlike a matrix product, this gives equal options exactly equal values."""
    return (options * theta[None, :]).sum(-1)


def _values(model: Model, samples: Sample, options: Array, independent: bool) -> Array:
    """(n, K): the mean rewards."""
    linear = samples["theta"] if independent else apply(options[None], samples["theta"])
    if (part := model.family.part) is None:
        return model.family.mean(linear, jnp)
    own = {name: samples[name] for name in part.names}
    return jax.vmap(lambda own, x: mean_of(part.given(own, x), x))(own, linear)


def _of_the_posterior(
    policy: Policy, key: Array, outlook: Outlook, means: Array
) -> dict[str, Array]:
    arm = jnp.where(outlook.offered, outlook.average(outlook.values), -jnp.inf).argmax()
    anything = outlook.offered.astype(float)
    chances = (1 - policy.floor) * policy.chances(
        key, outlook
    ) + policy.floor * anything / anything.sum()
    return {
        "recommended": arm,
        "simple_regret": means.max() - means[arm],
        "confidence": outlook.average(outlook.best())[arm],
        "information_ratio": information_ratio(outlook, chances),
    }
