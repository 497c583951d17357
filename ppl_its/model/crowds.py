"""Two kinds of evidence in a log of several tasks that are no choices (docs/tasks.md)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.model import priors
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem.table import Answers, Silences

# A known answer beats each rival with odds that rise by so many logits for each prior sd between
# them, and that are even at half of one. A hard bound would be a wall, where NUTS diverges.
_SHARPNESS, _MARGIN = 8.0, 4.0


def log_chance_of_answers(
    spec: ModelSpec, parameters: Parameters, answers: Answers, earnings: Float[Array, "A K"]
) -> Array:
    """`earnings` are the arms' in the tasks that have an answer, with the best the highest."""
    variances = spec.variances_at(parameters).max(0)
    sd = priors.believed_sd(variances, parameters.prior_scale, 0.0)
    is_answer = answers.arm[:, None] == np.arange(earnings.shape[1])
    leads = ((is_answer * earnings).sum(1, keepdims=True) - earnings) / sd
    return (answers.rivals * jax.nn.log_sigmoid(_SHARPNESS * leads - _MARGIN)).sum()


def log_chance_of_silences(silences: Silences, log_chances: Float[Array, "S T K"]) -> Array:
    """A one-sided expert speaks in each task in proportion to their chance of picking their own.

    That chance is already in the likelihood of each choice that they made. This divides it by its
    mean over all the tasks, so what counts is where they spoke, and not that they name one arm.
    """
    would_speak = jnp.where(silences.arms[:, None, :], jnp.exp(log_chances), 0.0).sum(2)
    return -(silences.times * jnp.log(would_speak.mean(1))).sum()
