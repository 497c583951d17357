"""Learning the frame for several tasks, by variational inference."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.flatten_util import ravel_pytree
from numpyro.optim import Adam

from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.inference.fast.task_frame import TaskFrame, without_messages
from ppl_its.runtime.fusing import fused

_STEPS, _AVERAGED, _FIRST_RATE, _LAST_RATE = 1500, 600, 0.08, 0.015
_FIRST_WIDTH = 0.1
_PER_CHOICE = 0.1  # about the Fisher information of one choice in one logit


def learn_frame(_: None, evidence: TaskEvidence) -> TaskFrame:
    """Maximise the evidence's lower bound for z ~ N(0, I), with one draw at each step."""
    plain = TaskFrame.plain(evidence)
    guesses = _rough_precisions(evidence, plain)

    zeros = jax.tree.map(jnp.zeros_like, guesses)
    narrow = plain.parameters._replace(log_width=plain.parameters.log_width + jnp.log(_FIRST_WIDTH))
    start, unravel = ravel_pytree((narrow, plain.firmness, zeros, zeros))

    def frame_at(free: Array) -> TaskFrame:
        parameters, firmness, places, factors = unravel(free)
        observations = {key: (places[key], x * jnp.exp(factors[key])) for key, x in guesses.items()}
        return replace(plain, parameters=parameters, observations=observations, firmness=firmness)

    def loss(free: Array, number: Array) -> Array:
        # Steps come in pairs with opposite draws, which cancels most of their noise.
        z = random.normal(random.fold_in(random.key(0), number // 2), (plain.size,))
        return -frame_at(free).log_density(jnp.where(number % 2, -z, z), evidence)

    def step(number: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, total = carry
        free = optimiser.get_params(state)
        gradient = jax.grad(loss)(free, number)
        state = optimiser.update(jnp.where(jnp.isfinite(gradient), gradient, 0.0), state)
        return state, total + free * (number >= _STEPS - _AVERAGED)

    optimiser = Adam(lambda at: _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (at / _STEPS), b2=0.99)
    loop = fused(lax.fori_loop, evidence.is_light)
    total = loop(0, _STEPS, step, (optimiser.init(start), 0 * start))[1]
    return frame_at(total / _AVERAGED)


def _rough_precisions(evidence: TaskEvidence, plain: TaskFrame) -> dict[tuple[str, str], Array]:
    """Of each observation, from the amount of data behind it."""
    shapes, typical, found = evidence.shapes, plain.typical, {}
    if evidence.rewards is not None:
        unit = typical.prior_scale / (typical.noise_sd if evidence.model.family.has_noise else 2.0)
        own = found["theta", "rewards"] = (
            evidence.rewards.information(evidence.model.prior_root) * unit**2
        )
        found["common", "rewards"] = (own / (1 + own)).sum(0)
        if "task_level" in shapes:
            found["task_level", "rewards"] = (own / (1 + own)).sum(1)
    if evidence.held:
        ones = jnp.full(evidence.dim, _PER_CHOICE)
        if others := without_messages(evidence):
            sizes = jnp.stack([x.cell.add(jnp.sqrt(x.sizes())) for x in others]).sum(0)
            found["cells", "choices"] = sizes[:, None] * ones
        found["common", "choices"] = evidence.model.num_tasks * ones
        found["lean", "choices"] = plain.per_expert[:, None] * ones
    elif "lean" in shapes:
        found["lean", "choices"] = jnp.zeros(shapes["lean"])
    if evidence.repeated is not None:
        found["error", "choices"] = evidence.repeated.sizes()[:, None] * ones
    return found
