"""Fitting the frame for several tasks to their data (docs/frames.md)."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro.optim import Adam

from ppl_its.inference.fast.task_frame import StandIn, TaskFrame, TaskUnits, Unlogged
from ppl_its.inference.fast.task_maps import ParameterMap
from ppl_its.inference.fast.task_sums import TaskSums
from ppl_its.inference.table_target import TableTarget
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.index import add_rows, take_rows

_STEPS, _AVERAGED, _FIRST_RATE, _LAST_RATE = 1500, 600, 0.08, 0.015
_FIRST_WIDTH = 0.1
# An expert's share of right answers is shrunk by so many, and differs plainly by so much.
_FEW_ANSWERS, _PLAIN_LEAD = 5.0, 0.1
_LARGE_BIAS = 2.0  # as a score
_HELD = 500  # steps for which a parameter stays at a start that the data gave
_PER_CHOICE = 0.1  # about the Fisher information of one choice in one logit


def learn(target: TableTarget) -> TaskFrame:
    """Maximise the evidence's lower bound for z ~ N(0, I), with one draw at each step."""
    guess = _first_guess(target)
    zeros = {key: StandIn(0 * x.place, 0 * x.place) for key, x in guess.stand_ins.items()}
    start, unravel = ravel_pytree((guess.parameters, guess.firmness, zeros))
    offsets = jax.tree.map(jnp.zeros_like, guess.parameters)._replace(
        offset=guess.parameters.offset
    )
    is_held = ravel_pytree((offsets, 0 * guess.firmness, zeros))[0] != 0

    def frame_at(free: Array) -> TaskFrame:
        parameters, firmness, changes = unravel(free)
        stand_ins = {
            key: StandIn(change.place, guess.stand_ins[key].precision * jnp.exp(change.precision))
            for key, change in changes.items()
        }
        return replace(guess, parameters=parameters, stand_ins=stand_ins, firmness=firmness)

    def loss(free: Array, number: Array) -> Array:
        # Steps come in pairs with opposite draws, which cancels most of their noise.
        z = random.normal(random.fold_in(random.key(0), number // 2), (guess.size,))
        return -frame_at(free).log_density(jnp.where(number % 2, -z, z), target)

    def step(number: Array, carry: tuple[object, Array]) -> tuple[object, Array]:
        state, total = carry
        free = optimiser.get_params(state)
        gradient = jax.grad(loss)(free, number)
        gradient = jnp.where(is_held & (number < _HELD), 0.0, gradient)
        state = optimiser.update(jnp.where(jnp.isfinite(gradient), gradient, 0.0), state)
        return state, total + free * (number >= _STEPS - _AVERAGED)

    optimiser = Adam(lambda at: _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (at / _STEPS), b2=0.99)
    loop = fused(lax.fori_loop, target.is_light)
    _, total = loop(0, _STEPS, step, (optimiser.init(start), 0 * start))
    return frame_at(total / _AVERAGED)


def _first_guess(target: TableTarget) -> TaskFrame:
    """Each stand-in's precision follows from the amount of data behind it."""
    model, beliefs, decisions = target.model, target.model.beliefs, target.decisions
    count = len(beliefs.expert)
    sizes = target.heard_weights() * (1.0 if target.counts is None else target.counts.sum(-1))
    if decisions.belief is not None:
        sizes = add_rows(sizes, decisions.belief, count)
    is_heard, is_lone = 1.0 * (sizes > 0), np.arange(count) >= beliefs.num_drawn
    per_expert = add_rows(is_heard, beliefs.expert, model.num_experts)
    lone = add_rows(is_heard * is_lone, beliefs.expert, model.num_experts)

    precisions = _of_the_rewards(target) if target.rewards.num_rows else {}
    units = None
    if model.has_task_scales:
        units, precisions["task_scale", "rewards"] = _units(target)
    ones = jnp.full(model.dim, _PER_CHOICE)
    # These beliefs have no message of their own in the coordinates of θ.
    if (is_pooled := is_lone | (not beliefs.follow_prior)).any():
        of_cells = add_rows(jnp.sqrt(sizes) * is_pooled, beliefs.cell, len(beliefs.cell_task))
        precisions["cells", "choices"] = of_cells[:, None] * ones
    if count:
        precisions["common", "choices"] = model.num_tasks * ones
    if (answers := target.answers) is not None:  # They tell of θ itself, as rewards do.
        known = add_rows(jnp.ones(len(answers.task)), answers.task, model.num_tasks)
        precisions["theta", "answers"] = ones + known[:, None]
        precisions["common", "answers"] = known.sum() * ones
    if "fashion" in target.shapes:
        precisions["fashion", "choices"] = ones
    if "lean" in target.shapes:
        precisions["lean", "choices"] = per_expert[:, None] * ones
    if beliefs.num_drawn:
        precisions["error", "choices"] = sizes[: beliefs.num_drawn, None] * ones
    return TaskFrame(
        parameters=ParameterMap.of_width(model, _FIRST_WIDTH)._replace(
            offset=_first_offset(target)
        ),
        stand_ins={key: StandIn(jnp.zeros_like(x), x) for key, x in precisions.items()},
        firmness=jnp.zeros(beliefs.num_drawn),
        unlogged=_unlogged(target),
        typical=target.typical,
        per_expert=per_expert,
        lone_share=lone / per_expert.clip(1),
        arm_shares=_arm_shares(target),
        units=units,
        fingerprint=target.fingerprint(),
        size=len(model.places()) + sum(map(math.prod, target.shapes.values())),
    )


def _first_offset(target: TableTarget) -> Float[Array, " n"]:
    """Those who miss the known answers start as the ones who share their group's mistake.

    Votes alone fit as well with θ and the mistake in each other's place. Answers rule that out, but
    it stays a mode, which neither the frame nor a chain could leave.
    """
    model, answers, decisions = target.model, target.answers, target.decisions
    if answers is None or "conformity" not in model.parameter_sites:
        return jnp.zeros(len(model.places()))
    is_answer = add_rows(
        jax.nn.one_hot(answers.arm, decisions.width), answers.task, model.num_tasks
    )
    is_answer = take_rows(is_answer, decisions.task)
    counts = _counts(target)
    right, tried = (
        add_rows((counts * x).sum(1), decisions.expert, model.num_experts)
        for x in (is_answer, is_answer.sum(1, keepdims=True))
    )
    usual = right.sum() / tried.sum().clip(1)
    lead = (right - usual * tried) / (tried + _FEW_ANSWERS)
    scores = -lead / lead.std().clip(_PLAIN_LEAD)
    parts = []
    for cohort, name, at in model.coordinates():
        start = jnp.full(at.stop - at.start, _LARGE_BIAS if name == "bias" else 0.0)
        parts.append(cohort.rows(scores) if name == "conformity" else start)
    return jnp.concatenate(parts)


def _counts(target: TableTarget) -> Float[Array, "N K"]:
    """How often each option was chosen in each row."""
    decisions = target.decisions
    if target.counts is not None:
        return jnp.asarray(target.counts)
    return decisions.weights[:, None] * jax.nn.one_hot(decisions.choice, decisions.width)


def _unlogged(target: TableTarget) -> Unlogged | None:
    beliefs, decisions, seen = target.model.beliefs, target.decisions, target.decisions.experience
    if seen is None or seen.unlogged is None:
        return None
    counts = _counts(target)
    weights = counts * seen.unlogged
    sums = jnp.stack([counts, weights, weights * seen.novelty], 1).sum(2)
    if decisions.belief is not None:
        sums = add_rows(sums, decisions.belief, len(beliefs.expert))
    size, weight, novelty = sums[: beliefs.num_drawn].T[..., None]
    return Unlogged(weight / size.clip(1e-300), novelty / weight.clip(1e-300))


def _units(target: TableTarget) -> tuple[TaskUnits, Float[Array, " T"]]:
    """With the degrees of freedom behind each sd."""
    rows, typical = target.pulls.table(), target.typical
    assert rows.tasks is not None
    total = partial(add_rows, at=rows.tasks, size=target.model.num_tasks)
    weights = target.pulls.weights
    counts = total(weights)
    gaps = rows.rewards - typical.level
    levels = total(weights * gaps) / counts.clip(1e-300)
    squares = weights * (gaps - take_rows(levels, rows.tasks)) ** 2
    if isinstance(target.rewards, TaskSums):
        squares += target.rewards.scatter
    freedom = (counts - 1).clip(0)
    sds = jnp.sqrt((total(squares) + typical.noise_sd**2) / (freedom + 1))
    return TaskUnits(levels, sds), freedom


def _arm_shares(target: TableTarget) -> Float[Array, "K d"] | None:
    model = target.model
    if model.missed_squares is None:
        return None
    rows, arms = target.pulls.table(), len(model.missed_squares)
    if rows.features is None:
        assert target.actions is not None
        squares = dense(target.actions @ model.prior_root) ** 2
    else:
        squares = add_rows((rows.features @ model.prior_root) ** 2, rows.arms, arms)
    return (squares + 1e-30) / (squares + 1e-30).sum(0)


def _of_the_rewards(target: TableTarget) -> dict[tuple[str, str], Array]:
    """From Σ (a·column)² over each task's pulls, for each column of the prior's root."""
    model, typical, rows = target.model, target.typical, target.pulls.table()
    assert rows.tasks is not None
    weights = target.pulls.weights
    if rows.noise_ratios is not None:
        weights = weights / rows.noise_ratios**2
    if rows.features is None:
        assert target.actions is not None
        width, columns = len(target.actions), target.actions @ model.prior_root
        trials = add_rows(weights, rows.tasks * width + rows.arms, model.num_tasks * width)
        squares = Diagonal(columns.entries**2) if isinstance(columns, Diagonal) else columns**2
        information = trials.reshape(-1, width) @ squares
    else:
        squares = (rows.features @ model.prior_root) ** 2
        information = add_rows(weights[:, None] * squares, rows.tasks, model.num_tasks)
    unit = typical.prior_scale / (typical.noise_sd if model.family.has_noise else 2.0)
    own = information * unit**2
    found = {("theta", "rewards"): own, ("common", "rewards"): (own / (1 + own)).sum(0)}
    if "task_level" in target.shapes:
        found["task_level", "rewards"] = (own / (1 + own)).sum(1)
    return found
