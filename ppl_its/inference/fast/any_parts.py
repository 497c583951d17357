"""The density on counts and sums where the model has parts beyond the paper's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.inference.fast.choice_counts import Choices, Factors
from ppl_its.inference.fast.newton import Point
from ppl_its.model import shapes
from ppl_its.model.choice_rules import log_chances
from ppl_its.model.handlers import Convert, Note, Supply
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.model import choice, people
from ppl_its.model.parameters import Parameters
from ppl_its.model.running import latent_sites
from ppl_its.model.spec import Cohort, ModelSpec, Sample, joined
from ppl_its.runtime.metering import counted


def at_point(
    model: ModelSpec, point: Point, parameters: Parameters, convert: Convert | None = None
) -> tuple[Sample, Array]:
    """The sites at a frame's point, and the point's log prior density given the parameters.

    The rows of `point.error` are the experts' standardised errors, then the groups'.
    """
    errors = point.error[: model.num_experts]
    free = {"theta": point.theta, "error": errors, "belief": errors}
    free["shared_error"] = point.error[model.num_experts :]
    supply = Supply(free=free, convert=convert or _from_frame)
    return latent_sites(model, parameters, supply), supply.log_density


def _from_frame(name: str, fn: Any, x: Array) -> tuple[Array, Array]:
    volume = jnp.zeros(())
    if name == "belief":
        width = shapes.spread(fn)
        x, volume = shapes.location(fn) + width * x, jnp.log(width).sum()
    value, bending = shapes.onto(fn, x)
    return value, fn.log_prob(value).sum() + volume + bending


def point_of(
    model: ModelSpec, sites: Sample, parameters: Parameters, invert: Note | None = None
) -> Point:
    """The inverse of `at_point`. `sites` has each expert's `error` beside their `belief`."""
    supply = Supply(given=sites, note=invert or _to_frame)
    latent_sites(model, parameters, supply)
    found = supply.notes
    own = [found[x.key, "error" if x.belief is None else "belief"] for x in model.experts]
    errors = [joined(model.experts, own)] if own else []
    errors.append(found.get((None, "shared_error"), jnp.zeros((0, model.dim))))
    return Point(found[None, "theta"], jnp.concatenate(errors))


def _to_frame(site: dict[str, Any]) -> Array:
    fn, x = site["fn"], shapes.off(site["fn"], site["value"])
    return (x - shapes.location(fn)) / shapes.spread(fn) if site["name"] == "belief" else x


def choice_table(
    model: ModelSpec, parameters: Parameters, belief: Array, choices: Choices
) -> Array:
    """(B, S, K): the log chance of each option in each of the `choices`' sets."""
    table = jnp.zeros(())
    available = True if choices.available is None else choices.available
    offered = jnp.broadcast_to(available, choices.counts.shape)
    options = choices.factors or choices.features
    axes = Factors(0, None) if choices.factors else 0 if choices.features_change else None
    rules: dict[Any, list[Cohort]] = {}
    for cohort in model.experts:
        rules.setdefault((cohort.choice, cohort.lapses), []).append(cohort)
    for first, *others in rules.values():
        follows = np.isin(range(len(belief)), [j for x in (first, *others) for j in x.members])

        def own_or_first(x: Array, follows: Any = follows, first: Cohort = first) -> Array:
            # The others lack this rule's parameters, and NaN would spoil the gradient.
            return jnp.where(follows.reshape(-1, *[1] * (x.ndim - 1)), x, x[first.members[0]][None])

        def block(row: tuple, options: Any, offered: Array, first: Cohort = first) -> Array:
            return log_chances(choice(first, row[0], row[1], options, offered), offered.shape[-1])

        rows = jax.tree.map(own_or_first, (people(model, parameters), belief))
        rows, applies = choices.per_block((rows, jnp.asarray(follows)))
        found = jax.vmap(block, (0, axes, 0))(rows, options, offered)
        table = jnp.where(applies[:, None, None], found, table)
    return table


def choice_log_likelihoods(
    model: ModelSpec, parameters: Parameters, belief: Array, choices: Choices
) -> Array:
    """(B,): by block, without the experts whose λ is 0, whose choices bear on nothing sampled."""
    if model.experts and all(x.lapses and x.choice is None for x in model.experts):
        weights = (model.family.sign * parameters.beta)[:, None] * belief
        return choices.lapsing_log_likelihoods(weights, parameters.lapse, parameters.lam > 0)
    counts = choices.counts * choices.per_block(parameters.lam > 0)[:, None, None]
    table = choice_table(model, parameters, counted(belief), choices)
    return (counts * jnp.where(counts > 0, table, 0.0)).sum((1, 2))


class Outcomes:
    """The rewards' likelihood at fixed parameters, in a frame's unbounded coordinates for θ."""

    def __init__(self, model: ModelSpec, rewards: Any, parameters: Parameters) -> None:
        self.model, self.rewards, self.parameters = model, rewards, parameters

    def theta(self, x: Array) -> Array:
        if self.model.prior is None or not self.model.prior.is_bounded:
            return x
        return shapes.onto(theta_prior(self.model, self.parameters), x)[0]

    def log_likelihood(self, x: Array) -> Array:
        return self.rewards.log_likelihood(self.theta(x), self.parameters)

    def expand(self, x: Array) -> tuple[Array, Array]:
        """The gradient, and a positive semi-definite stand-in for the negative Hessian."""
        theta, slopes = jax.jvp(self.theta, (x,), (jnp.ones_like(x),))
        gradient, curvature = self.rewards.expand(theta, self.parameters)
        return slopes * gradient, slopes[:, None] * curvature * slopes[None, :]
