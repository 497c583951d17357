"""The mean and the spread of each option's reward, at many draws."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_its.model import running, shapes
from ppl_its.model.model import value
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import apply
from ppl_its.runtime.mapping import gathered, over_draws


class RewardMoments(NamedTuple):
    mean: AnyArray
    spread: AnyArray  # the distribution's scale, or else its sd


def linear_values(theta: Float[AnyArray, "n *M d"], options: Options) -> Float[AnyArray, "n *M K"]:
    """a·θ. Equal options get exactly equal values from a single draw."""
    if isinstance(options, Diagonal):
        return theta
    if isinstance(theta, Array) or isinstance(options, Array):
        rows = theta[:, None] if options.ndim > theta.ndim else theta
        return apply(options, jnp.asarray(rows))
    if theta.ndim == options.ndim == 3:
        return np.einsum("nmd,mkd->nmk", theta, options)
    if theta.shape[:-1] == (1,):
        return (options * theta).sum(-1)[None]
    return np.tensordot(theta, options, (-1, -1))


def mean_of(fn: dist.Distribution, values: Array) -> Array:
    """A reward's mean. One that has none, as a Cauchy has not, is worth its option's value."""
    mean = jnp.broadcast_to(fn.mean, jnp.shape(values))
    return jnp.where(jnp.isfinite(mean), mean, values)


def of_rewards(spec: ModelSpec, samples: Mapping[str, AnyArray], options: Options) -> RewardMoments:
    """By running the model, for the arguments of `Target.values`."""
    spec = spec.without_experts()
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((samples, options))):
        return jax.vmap(lambda sample: _at_one_draw(None, sample, spec, options))(dict(samples))
    theta = samples["theta"]
    if theta.ndim == options.ndim == 2:
        return gathered(over_draws(_at_one_draw, None, samples, spec, options, cells=len(options)))

    # The axis M is rounded up to a power of 4, so that few programs serve every question.
    count = theta.shape[1] if theta.ndim == 3 else len(options)
    if not count:
        return RewardMoments(*np.zeros((2, len(theta), 0, options.shape[-2])))
    rows = np.arange(_next_power_of_four(count)).clip(0, count - 1)
    if theta.ndim == 3:
        samples = {**samples, "theta": theta[:, rows]}
    if options.ndim == 3:
        options = options[rows]
    cells = len(rows) * options.shape[-2]
    found = gathered(over_draws(_at_one_draw, None, samples, spec, options, cells=cells))
    return RewardMoments(found.mean[:, :count], found.spread[:, :count])


def _next_power_of_four(count: int) -> int:
    bits = (count - 1).bit_length()
    return 1 << (bits + bits % 2)


def _at_one_draw(_: None, sample: Sample, spec: ModelSpec, options: Options) -> RewardMoments:
    def one_decision(theta: Array, options: Options) -> RewardMoments:
        fn = running.reward_distribution(spec, sample | {"theta": theta}, options)
        values = value(spec, theta[None], None, options)[0]
        return RewardMoments(mean_of(fn, values), jnp.broadcast_to(shapes.spread(fn), values.shape))

    theta = sample["theta"]
    if theta.ndim == 1 and options.ndim == 2:
        return one_decision(theta, options)
    axes = (0 if theta.ndim == 2 else None, 0 if options.ndim == 3 else None)
    return jax.vmap(one_decision, axes)(theta, options)
