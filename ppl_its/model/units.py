"""How far the options' values differ a priori, which frees the default prior on β of units."""

from dataclasses import replace
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Bool, Float

from ppl_its.errors import InputError
from ppl_its.model import running
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.model import pulled_values, value
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Matrices, ModelSpec
from ppl_its.problem import Decisions, Rows
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.index import add_rows
from ppl_its.runtime.linalg import apply
from ppl_its.runtime.mapping import computed

_DRAWS = 64  # of θ's prior, where the values have no closed form


@float64
def with_option_variances(spec: ModelSpec, decisions: Decisions) -> ModelSpec:
    """See `priors.believed_sd`. A table that JAX is tracing has as many rows for each expert."""
    count = spec.num_experts
    if not (count and decisions.num_rows):
        return spec
    if any(isinstance(x, Array) for x in jax.tree.leaves((spec, decisions))):
        if not spec.is_linear:
            return replace(spec, option_variances=_by_draws(None, spec, decisions))
        return replace(spec, option_variances=_traced_variances(spec, decisions))
    first, set_of = decisions.sets()
    is_distinct = len(first) == decisions.num_rows
    sets = decisions.take(slice(None) if is_distinct else first)
    weights = decisions.weights if is_distinct else np.bincount(set_of, decisions.weights)
    if not spec.is_linear:
        arguments = (spec, sets._replace(weight=weights, choice=None, order=None))
        return with_variances(spec, computed(_by_draws, None, *arguments))
    order = np.argsort(sets.expert, kind="stable")
    edges = np.searchsorted(sets.expert[order], np.arange(count + 1))
    found = []
    for j in range(count):
        rows = order[edges[j] : edges[j + 1]]
        own = sets.take(rows)
        roots = (spec.prior_mean[:, None], spec.prior_root, spec.belief_root[j])
        found.append(_mean_variances(own.options, own.offered, weights[rows], roots, spec, np))
    return with_variances(spec, np.array(found))


def with_variances(spec: ModelSpec, variances: Float[np.ndarray, "J _ 3"]) -> ModelSpec:
    return replace(spec, option_variances=cast(Array, variances))


def _traced_variances(spec: ModelSpec, decisions: Decisions) -> Float[Array, "J _ 3"]:
    def by_expert(x: AnyArray) -> Array:
        return jnp.reshape(x, (spec.num_experts, -1, *x.shape[1:]))

    def one(own: tuple, belief_root: Matrices) -> Array:
        options, offered, weights = own
        roots = (spec.prior_mean[:, None], spec.prior_root, belief_root)
        options = decisions.options if options is None else options
        return jnp.asarray(_mean_variances(options, offered, weights, roots, spec, jnp))

    options = decisions.options if decisions.options_change else None
    columns = jax.tree.map(by_expert, (options, decisions.offered, decisions.weights))
    return jax.vmap(one)(columns, spec.belief_root)


def _mean_variances(
    options: Options,
    offered: Bool[AnyArray, "N K"] | None,
    weights: Float[AnyArray, " N"],
    roots: tuple[Matrices, ...],
    spec: ModelSpec,
    xp: ModuleType,
) -> Float[AnyArray, "1+blocks 3"]:
    """Over some decisions. The `roots` are those of the prior mean, of θ and of the error."""
    shares = weights / xp.maximum(weights.sum(), 1e-300)
    mean, *others = [
        (shares[:, None] * variances_of(options, offered, root, xp)).sum(0) for root in roots
    ]
    by_entry = xp.stack(others)
    in_blocks = xp.zeros((spec.dim, 0)) if spec.blocks is None else spec.blocks
    first = xp.concatenate([mean, by_entry @ (1 - in_blocks.sum(1))])
    return xp.vstack([first, xp.pad((by_entry @ in_blocks).T, [(0, 0), (1, 0)])])


def variances_of(
    options: Options, offered: Bool[AnyArray, "N K"] | None, root: Matrices, xp: ModuleType
) -> Float[AnyArray, "N columns"]:
    """The variance of a·x among each decision's options, for each column x of `root`.

    One row stands for all the decisions if they are alike.
    """
    shares = xp.ones((1, options.shape[-2])) if offered is None else 1.0 * offered
    shares = shares / shares.sum(-1, keepdims=True)
    if isinstance(options, Diagonal) and isinstance(root, Diagonal):
        return shares * (1 - shares) * root.entries**2
    values = dense(root) if isinstance(options, Diagonal) else xp.matmul(options, dense(root))
    values = values - values[..., :1, :]  # A large common part would cost precision.
    means = xp.matmul(shares[:, None, :], values)[:, 0]
    squares = xp.matmul(shares[:, None, :], values**2)[:, 0]
    return (squares - means**2).clip(0)


def _typical_draws(spec: ModelSpec) -> tuple[Parameters, Float[Array, "n d"]]:
    """The parameters that are no expert's at their prior medians, and draws of θ there."""
    spec = spec.without_experts()
    parameters = running.constrain(spec, jnp.zeros(len(spec.places())))[0]
    return parameters, theta_prior(spec, parameters).sample(random.key(0), (_DRAWS,))


def _by_draws(_: None, spec: ModelSpec, decisions: Decisions) -> Float[Array, "J _ 3"]:
    """Where the logits do not follow a·ϑ. The errors have the size that λ = 1 gives them."""
    parameters, thetas = _typical_draws(spec)
    sizes = jnp.where(spec.follows_prior, parameters.prior_scale, 1.0)
    errors = random.normal(random.key(1), (_DRAWS, spec.num_experts, spec.dim))
    offered = True if decisions.offered is None else decisions.offered

    def appeal(beliefs: Float[Array, "J d"]) -> Float[Array, "N K"]:
        values = value(spec, beliefs, decisions.expert, decisions.options, decisions.offered)
        return spec.family.appeal(values, parameters)

    def variances(draw: tuple[Array, Array]) -> Float[Array, "N 2"]:
        theta, error = draw
        true = appeal(jnp.broadcast_to(theta, error.shape))
        believed = appeal(
            theta + parameters.stretched(sizes[:, None]) * apply(spec.belief_root, error)
        )
        return jnp.stack([x.var(1, where=offered) for x in (true, believed - true)], 1)

    # The median, since a value may grow exponentially.
    rows = jnp.median(lax.map(variances, (thetas, errors)), 0)
    weights = jnp.asarray(decisions.weights)[:, None]
    totals = add_rows(weights * rows, decisions.expert, spec.num_experts)
    of_theta, of_error = (totals / add_rows(weights, decisions.expert, len(totals)).clip(1e-300)).T
    found = jnp.stack([0 * of_theta, of_theta / parameters.prior_scale**2, of_error / sizes**2], 1)
    return jnp.zeros_like(spec.option_variances).at[:, 0].set(found)


@float64
def require_finite_values(spec: ModelSpec, pulls: Rows, actions: Options | None) -> None:
    """Try a user's `value` on the data, at draws of θ and of the experts' beliefs."""
    if actions is not None and pulls.features is None:
        pulls = Rows(np.arange(len(actions)), np.zeros(len(actions)), None)
    arguments = (replace(spec, visits=None), pulls._replace(tasks=None), actions)
    is_finite = not len(pulls.arms) or computed(_is_finite, None, *arguments)
    if not (is_finite and np.isfinite(spec.option_variances).all()):
        raise InputError(
            f"{spec.value} is not finite for some options, at a θ or belief that the prior allows. "
            "Let it take any real θ: for an entry that must be positive, use jnp.exp(theta[i])"
        )


def _is_finite(_: None, spec: ModelSpec, pulls: Rows, actions: Options | None) -> Array:
    def at(theta: Array) -> Array:
        return jnp.isfinite(pulled_values(spec, theta[None], pulls, actions)).all()

    return lax.map(at, _typical_draws(spec)[1]).all()
