"""Playing runs of one method in one scenario: Algorithm 1, compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl_its.agent.thompson import HEALTH, draw_theta, values
from ppl_its.errors import InputError
from ppl_its.inference.build import estimator_masks, with_option_variances
from ppl_its.inference.evidence import Evidence
from ppl_its.inference.samplers.conjugate import Conjugate
from ppl_its.inference.samplers.contract import Adapter
from ppl_its.inference.samplers.registry import CLASSES, resolve
from ppl_its.inference.samplers.running import seed_key
from ppl_its.model import program
from ppl_its.model.assembly import build_model
from ppl_its.model.state import Model
from ppl_its.model.values import mean_of
from ppl_its.runtime.compiling import compiled, float64, to_numpy, tracing
from ppl_its.runtime.cores import in_threads
from ppl_its.simulation.settings import (
    BASELINES,
    Assume,
    AssumeBandit,
    Worlds,
    assumed_experts,
    log_lengths,
    prior_of,
)
from ppl_its.simulation.worlds import Log, Truth, World, as_world, luck

# Midway between the two cases of the default prior on λ.
WELL_INFORMED = 3.0


class Learner(NamedTuple):
    """What is compiled into a run."""

    sampler: Adapter
    uses_rewards: bool
    estimates_beta: bool
    vectorised: bool


class Runner:
    """One compiled program and its arguments. Run i depends only on the seed and on i.

    On a CPU each core plays one run at a time in fused kernels, which is several times faster than
    `vmap`, where every loop lasts as long as the slowest run's. An accelerator gets `vmap`.
    """

    @float64
    def __init__(
        self,
        scenario: Worlds,
        method: Any,
        assume: Assume,
        seed: int,
        batch_size: int | None = None,
        vectorised: bool | None = None,
        assume_bandit: AssumeBandit = None,
    ) -> None:
        experts, world = assumed_experts(scenario, assume), as_world(scenario)
        if isinstance(method, str) and method not in (*BASELINES, *CLASSES):
            known = ", ".join((*BASELINES, *CLASSES))
            raise InputError(f"unknown method {method!r}; choose from {known}")
        baseline = isinstance(method, str) and method in BASELINES
        experts = [] if baseline else experts
        bandit = prior_of(scenario, assume_bandit)
        model = build_model(bandit, experts, log_lengths(scenario), world.num_arms)
        _require_readable(world.model.family, model.family)
        gaussian = model.family.is_conjugate and not (model.inferred or model.extras)
        sampler = resolve((Conjugate() if gaussian else "nuts") if baseline else method)
        self.name = method if baseline else sampler.name
        self.vectorised = jax.default_backend() != "cpu" if vectorised is None else vectorised
        self.batch_size = batch_size or (512 if self.vectorised else 5)
        estimates = any(isinstance(expert.beta, str) for expert in experts)
        self.learner = Learner(
            sampler.online(), self.name != "uninformed", estimates, self.vectorised
        )

        arguments = (world, model, estimator_masks(experts), seed_key(seed))
        self.arguments = jax.device_put(arguments)
        with tracing:
            shapes = jax.eval_shape(lambda *xs: _set_up(self.learner, *xs)[0], *self.arguments, 0)
        self.learner.sampler.check(shapes)

    @float64
    def compile(self) -> Any:
        first = np.zeros(self.batch_size if self.vectorised else (), np.int64)
        return compiled(_play_many, self.learner, *self.arguments, first)

    def play(
        self, runs: Sequence[int], steps: np.ndarray, threads: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The results of `runs` in batches, with the regret after each of `steps`."""
        play: Callable[..., Any] = self.compile()

        def batch(start: int) -> dict[str, np.ndarray]:
            numbers = np.array(runs[start : start + self.batch_size], np.int64)
            if self.vectorised:
                padded = to_numpy(play(*self.arguments, np.resize(numbers, self.batch_size)))
                result = {name: x[: len(numbers)] for name, x in padded.items()}
            else:
                each = [to_numpy(play(*self.arguments, number)) for number in numbers]
                result = jax.tree.map(lambda *xs: np.stack(xs), *each)
            return result | {"regret": result["regret"][:, steps - 1]}

        starts = range(0, len(runs), self.batch_size)
        return in_threads(batch, starts, 1 if self.vectorised else threads)


def _require_readable(truth: Any, learner: Any) -> None:
    """Refuse a learner to whom some of the world's rewards would be impossible."""
    examples = np.array([-1.5, 0.0, 0.5, 1.0, 2.0, 2.5])
    if (learner.refuses(examples) & ~truth.refuses(examples)).any():
        raise InputError(f"assume_bandit cannot learn from {truth}, since {learner.requirement}")


def _set_up(
    learner: Learner, world: World, model: Model, masks: tuple, key: Array, run: Array
) -> tuple[Evidence, Truth, Log]:
    truth, log = world.draw(key, run)
    rewards = world.reward_statistics(model.family, log, truth.actions, used=learner.uses_rewards)
    choices = world.choices(log, model)
    evidence = Evidence(rewards, choices, with_option_variances(model, choices, jnp))
    if learner.estimates_beta:
        evidence = evidence.with_estimated_beta(*masks)
    return evidence, truth, log


def _play_many(
    learner: Learner, world: World, model: Model, masks: tuple, key: Array, runs: Array
) -> Any:
    def play(run: Array) -> dict[str, Array]:
        return _play(learner, world, model, masks, random.fold_in(key, run), run)

    return jax.vmap(play)(runs) if learner.vectorised else play(runs)


def _play(
    learner: Learner, world: World, model: Model, masks: tuple, key: Array, run: Array
) -> dict[str, Array]:
    world_key, noise_key, context_key, init_key, draw_key = random.split(key, 5)
    evidence, truth, log = _set_up(learner, world, model, masks, world_key, run)
    theta, actions = truth.theta, truth.actions
    late = max(1, world.horizon // 10)

    def worth(options: Array) -> Array:
        true = values(theta, options)
        return mean_of(program.reward(world.model, truth.parameters, true), true)

    def step(carry: tuple, inputs: tuple) -> tuple:
        (rewards, state, last, health, trust), (t, key, noise) = carry, inputs
        options = world.actions(random.fold_in(context_key, t)) if world.contextual else actions
        now = replace(evidence, rewards=rewards)
        draw = draw_theta(learner.sampler, key, state, now, last)
        scores = values(draw.sample["theta"], options)
        if (part := model.family.part) is not None:
            scores = mean_of(part.given(draw.sample, scores), scores)
        arm, means = scores.argmax(), worth(options)
        reward = world.reward(truth, values(theta, options)[arm], noise)
        rewards, gap = rewards.add(arm, options[arm], reward), means.max() - means[arm]
        gap = jnp.where(jnp.isfinite(draw.sample["theta"]).all(), gap, jnp.nan)
        if "lam" in model.inferred:
            trust += (t >= world.horizon - late) * (draw.sample["lam"] > WELL_INFORMED)
        return (rewards, draw.state, draw.sample["theta"], health + draw.health, trust), gap

    shape, num_experts = (world.horizon,), model.num_experts
    state = learner.sampler.init(init_key, evidence)
    start = (evidence.rewards, state, jnp.nan * theta, jnp.zeros(3, int), jnp.zeros(num_experts))
    inputs = (
        jnp.arange(world.horizon),
        random.split(draw_key, shape),
        luck(noise_key, shape),
    )
    gaps: Array
    (*_, health, trust), gaps = lax.scan(step, start, inputs)

    shown = (jax.nn.one_hot(log.arms, world.num_arms) * log.real[..., None]).sum((0, 1)) > 0
    result = {"regret": gaps.cumsum(), **dict(zip(HEALTH, health, strict=True))}
    if not world.contextual:
        result |= {"arms_shown": shown.sum(), "best_shown": shown[worth(actions).argmax()]}
    if "lam" in evidence.inferred:
        result["well_informed"] = trust / late
    if learner.estimates_beta:
        beta = evidence.fixed.beta
        bounded = (masks[0] | masks[1]) & ((beta == 0) | (beta >= evidence.largest_estimate()))
        result |= {"beta_estimate": beta, "beta_at_bound": bounded}
    return result
