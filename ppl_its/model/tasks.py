"""What the model gains where a log has several tasks (docs/tasks.md).

    θ_t = mean + scale_t g_t,  g_t = level_t + s L (√(ρ / (1 − ρ)) common + z_t)
    ϑ_jt = mean + g_t + s L (conformity_j bias δ_gt + habit_j (fashion + lean_j)) + error_jt / λ_j

L is the root of `prior_cov`, s is `prior_scale` and ρ is `common_share`. So the prior of one task
becomes the spread of the tasks about a mean that is learned. A task's scale multiplies its noise
too, and people choose alike in large tasks and in small ones.

One choice in a task shows only how far it follows θ: the expert's *signal*. Whether the rest is
carelessness or a firmly held error shows only in choices that repeat. So a record ties β to λ along
a curved ridge, and the default priors are put on the signal and on the *surplus*, where it is flat.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpyro
from jax import Array
from jaxtyping import Float

from ppl_its.model import priors
from ppl_its.model.handlers import noise
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.arrays import AnyArray, namespace
from ppl_its.runtime.linalg import apply

# The softmax is the argmax of the logits plus Gumbel noise of this variance.
GUMBEL_VARIANCE = math.pi**2 / 6


class Scales(NamedTuple):
    """The sd of each of θ's and the beliefs' parts, as a factor on L where it is a vector."""

    common: Float[Array, ""]
    task_level: Float[Array, ""]
    lean: Float[Array, " J"]


def scales_of(parameters: Parameters) -> Scales:
    scale = parameters.prior_scale
    share = parameters.own["common_share"]
    habit = parameters.personal.get("habit", jnp.zeros_like(parameters.beta))
    return Scales(
        common=scale * jnp.sqrt(share / (1 - share)),
        task_level=scale * parameters.own.get("level_spread", 0.0),
        lean=scale * habit * orientation(parameters),
    )


def draw_levels_and_scales(spec: ModelSpec, parameters: Parameters) -> Parameters:
    """With each task's standardised level and its scale, where they differ in those."""
    if "level_spread" in parameters.own:
        levels = noise("task_level", None, spec.num_tasks)
        parameters = parameters._replace(own=parameters.own | {"task_level": levels})
    if not spec.has_task_scales:
        return parameters
    missed = jnp.full(spec.num_tasks, missed_square(spec, parameters))
    prior = priors.noise_prior(jnp.ones(()), parameters.own["task_spread"], missed)
    return parameters.with_task_scales({"task_scale": numpyro.sample("task_scale", prior)})


def missed_square(spec: ModelSpec, parameters: Parameters) -> Array:
    """A task may have missed a rare reward as an arm may. This is in a typical arm's variances.

    In those of `noise_sd` alone it would have no bound. That sd and `prior_scale` could then sink
    together while every task's scale made up for them, along a ridge on which chains get stuck.
    """
    if spec.missed_squares is None:
        return jnp.zeros(())
    missed = spec.missed_squares.mean()
    return missed / priors.typical_variance(
        parameters.noise_sd, parameters.own["noise_spread"], missed
    )


def in_usual_scale(
    spec: ModelSpec, parameters: Parameters, thetas: Float[Array, "T d"]
) -> Float[Array, "T d"]:
    """Each task's θ as if its scale were 1, which is what people's beliefs are about."""
    if "task_scale" not in parameters.own:
        return thetas
    mean = spec.prior_mean + parameters.prior_mean
    return mean + (thetas - mean) / parameters.own["task_scale"][:, None]


def theta_prior(spec: ModelSpec, parameters: Parameters) -> priors.Gaussian:
    """Of (T, d), after drawing what the tasks have in common."""
    common = common_mean(spec, parameters, noise("common", None, spec.dim))
    mean = jnp.broadcast_to(common, spec.theta_shape)
    if "level_spread" in parameters.own:
        levels = scales_of(parameters).task_level * parameters.own["task_level"]
        mean += levels[:, None]
    sd = parameters.stretched(parameters.prior_scale)
    if not spec.has_task_scales:
        return priors.Gaussian(spec, mean, sd)
    # The level that all tasks share is not scaled, or each task's mean would fix its scale.
    level = apply(spec.prior_whitener, spec.beliefs.level)
    gap = apply(spec.prior_whitener, common - parameters.prior_mean)
    along_level = (gap * level).sum() / (level**2).sum().clip(1e-300)
    origin = parameters.prior_mean + along_level * spec.beliefs.level
    scales = parameters.own["task_scale"][:, None]
    return priors.Gaussian(spec, origin + scales * (mean - origin), scales * sd)


def common_mean(
    spec: ModelSpec, parameters: Parameters, standard: Float[Array, " d"]
) -> Float[Array, " d"]:
    """What every task adds to `spec.prior_mean`, from the site `common`."""
    deviation = parameters.stretched(apply(spec.prior_root, standard))
    return parameters.prior_mean + scales_of(parameters).common * deviation


def leans(
    spec: ModelSpec,
    parameters: Parameters,
    standard: Float[Array, "J d"],
    fashion: Float[Array, " d"] | None,
) -> Float[Array, "J d"]:
    """What each expert's habit adds to θ in every task, from the sites `lean` and `fashion`."""
    if fashion is not None:
        standard = standard + spec.is_pooled[:, None] * fashion
    deviations = parameters.stretched(apply(spec.prior_root, standard))
    return scales_of(parameters).lean[:, None] * deviations


def orientation(parameters: Parameters) -> Float[Array, " J"] | float:
    """−1 for an expert who is inferred to be contrary, and else 1.

    Their errors take this sign, which leaves the distribution as it is. β times the error then
    changes smoothly where β changes sign, so that a chain can cross.
    """
    if "signal" not in parameters.personal:
        return 1.0
    return jnp.where(parameters.personal["signal"] < 0, -1.0, 1.0)


def attenuation(logit_error: AnyArray, variance: AnyArray | float = 1.0) -> Array:
    """The factor on a lone choice's logits that stands for its error, of sd `logit_error`.

    The error adds to the softmax's own noise, and the sum is taken as Gumbel noise again.
    """
    return 1 / namespace(logit_error).sqrt(1 + logit_error**2 * variance / GUMBEL_VARIANCE)


def competence(
    signal: Array, surplus: Array, seen: Array, variances: Float[Array, " 3"]
) -> tuple[Array, Array]:
    """β and the error's scale, where the decisiveness is √(signal² + surplus²).

    The signal is the sd of a lone choice's logits. `seen` and `variances` are as in `believed_sd`.
    """
    logit_error = surplus * attenuation(signal)
    beta = signal / attenuation(logit_error) / priors.believed_sd(variances, seen, 0.0)
    return beta, logit_error / jnp.abs(beta) / _sd(variances[2])


def habit_of_a_logit(
    beta: Array, error_scale: Array, prior_scale: Array, variances: Float[Array, " 3"]
) -> Array:
    """The habit, in prior sds, that moves a lone choice's logits by about 1."""
    slope = jnp.abs(beta) * attenuation(beta * error_scale, variances[2])
    slope = jnp.where(slope > 0, slope, 1 / prior_scale)
    return 1 / (slope * prior_scale * _sd(variances[1]))


def _sd(variance: Array) -> Array:
    return jnp.sqrt(jnp.where(variance > 0, variance, 1.0))
