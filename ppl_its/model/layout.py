"""What the model takes from the table of decisions before it runs: its units, and its beliefs."""

from dataclasses import replace
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ppl_its.errors import InputError
from ppl_its.model.assembly import build_model
from ppl_its.model.spec import Beliefs, Matrices, ModelSpec, belief_cohorts
from ppl_its.problem import Decisions, Problem, limits
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal, dense

_ROWS_FOR_LEVEL = 5000


def spec_of(problem: Problem, decisions: Decisions | None = None) -> ModelSpec:
    """The model of a problem, in NumPy's arrays. A caller who has its `decisions` passes them."""
    if decisions is None:
        decisions = problem.tabulated()
    spec = build_model(
        problem.bandit,
        problem.experts,
        [log.size for log in problem.demos],
        problem.width,
        some_withheld=decisions.offered is not None and not decisions.offered.all(),
        num_tasks=0 if problem.tasks is None else problem.num_tasks,
    )
    spec = with_option_variances(spec, decisions)
    if problem.tasks is None:
        return spec
    for expert in problem.experts:
        if isinstance(expert.beta, str):
            raise InputError(f"the {expert.beta} estimate of beta serves one task; leave beta out")
    variances = np.asarray(spec.option_variances)
    chose = np.array([len(log) > 0 for log in problem.demos], bool)
    if chose.any():  # They give β its unit, which an expert without choices takes from the others.
        variances = np.where(chose[:, None], variances, variances[chose].mean(0))
    spec = with_variances(spec, variances)
    return replace(spec, visits=_visits(problem, spec, decisions))


def with_option_variances(spec: ModelSpec, decisions: Decisions) -> ModelSpec:
    """See `priors.believed_sd`. A table that JAX is tracing has as many rows for each expert."""
    count = spec.num_experts
    if not (count and decisions.num_rows):
        return spec
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves((spec, decisions))):
        return replace(spec, option_variances=_traced_variances(spec, decisions))
    first, set_of = decisions.sets()
    is_distinct = len(first) == decisions.num_rows
    sets = decisions.take(slice(None) if is_distinct else first)
    weights = decisions.weights if is_distinct else np.bincount(set_of, decisions.weights)
    order = np.argsort(sets.expert, kind="stable")
    edges = np.searchsorted(sets.expert[order], np.arange(count + 1))
    found = []
    for j in range(count):
        rows = order[edges[j] : edges[j + 1]]
        own = sets.take(rows)
        roots = (spec.prior_mean[:, None], spec.prior_root, spec.belief_root[j])
        found.append(_mean_variances(own.options, own.offered, weights[rows], roots, np))
    return with_variances(spec, np.array(found))


def with_variances(spec: ModelSpec, variances: Float[np.ndarray, "J 3"]) -> ModelSpec:
    return replace(spec, option_variances=cast(jax.Array, variances))


def _traced_variances(spec: ModelSpec, decisions: Decisions) -> Float[jax.Array, "J 3"]:
    def by_expert(x: AnyArray) -> jax.Array:
        return jnp.reshape(x, (spec.num_experts, -1, *x.shape[1:]))

    def one(own: tuple, belief_root: Matrices) -> jax.Array:
        options, offered, weights = own
        roots = (spec.prior_mean[:, None], spec.prior_root, belief_root)
        options = decisions.options if options is None else options
        return jnp.asarray(_mean_variances(options, offered, weights, roots, jnp))

    options = decisions.options if decisions.options_change else None
    columns = jax.tree.map(by_expert, (options, decisions.offered, decisions.weights))
    return jax.vmap(one)(columns, spec.belief_root)


def _mean_variances(
    options: Options,
    offered: Bool[AnyArray, "N K"] | None,
    weights: Float[AnyArray, " N"],
    roots: tuple[Matrices, ...],
    xp: ModuleType,
) -> Float[AnyArray, " roots"]:
    totals = [(weights * _variances(options, offered, root, xp)).sum() for root in roots]
    return xp.stack(totals) / xp.maximum(weights.sum(), 1e-300)


def _variances(
    options: Options, offered: Bool[AnyArray, "N K"] | None, root: Matrices, xp: ModuleType
) -> Float[AnyArray, " N"]:
    """The mean variance of a·x among each decision's options, for x ~ N(0, root rootᵀ).

    One number stands for all the decisions if they are alike.
    """
    shares = xp.ones((1, options.shape[-2])) if offered is None else 1.0 * offered
    shares = shares / shares.sum(-1, keepdims=True)
    if isinstance(options, Diagonal) and isinstance(root, Diagonal):
        return (shares * (1 - shares) * root.entries**2).sum(-1)
    values = dense(root) if isinstance(options, Diagonal) else xp.matmul(options, dense(root))
    values = values - values[..., :1, :]  # A large common part would cost precision.
    means = xp.matmul(shares[:, None, :], values)[:, 0]
    squares = (shares * (values**2).sum(-1)).sum(-1)
    return (squares - (means**2).sum(-1)).clip(0)


def _visits(problem: Problem, spec: ModelSpec, decisions: Decisions) -> Beliefs:
    cells = decisions.num_rows * spec.dim
    limits.within(cells, limits.MAX_CELLS // 4, "decisions × arms", "use fewer rows")
    first = np.unique(decisions.belief, return_index=True)[1]
    expert = np.asarray(decisions.expert[first])
    task = np.asarray(decisions.task[first])
    is_lone = problem.is_lone(decisions)[first]

    # Experts in no group come after the last.
    group = np.vstack([spec.loading > 0, np.ones(spec.num_experts, bool)]).argmax(0)
    keys, cell = np.unique(group[expert] * spec.num_tasks + task, return_inverse=True)
    cell_group, cell_task = np.divmod(keys.astype(np.int32), spec.num_tasks)

    root = _of_beliefs(spec.belief_root, expert[~is_lone])
    return Beliefs(
        expert=expert,
        task=task,
        cell=cell.astype(np.int32),
        share=spec.loading.sum(0)[expert],
        cell_task=cell_task,
        cell_group=cell_group[cell_group < spec.num_groups],
        root=root,
        whitener=_of_beliefs(spec.belief_whitener, expert[~is_lone]),
        lone_variance=_lone_variances(spec, decisions.take(first[is_lone])),
        level=cast(jax.Array, _level(decisions)),
        cohorts=belief_cohorts(spec.experts, expert),
        follow_prior=np.array_equal(_stored(root), _stored(spec.prior_root)),
    )


def _stored(matrices: Matrices) -> np.ndarray:
    return np.asarray(matrices.entries if isinstance(matrices, Diagonal) else matrices)


def _of_beliefs(matrices: Matrices, expert: np.ndarray) -> Matrices:
    """Each belief's own of the experts' matrices; only one if they are all the same."""
    used = _stored(matrices)[np.unique(expert)]
    if len(used) and (used == used[0]).all():
        return matrices[expert[0]]
    cells = len(expert) * used[:1].size
    advice = "use one belief_cov"
    limits.within(cells, limits.MAX_CELLS // 4, "numbers in the beliefs' errors", advice)
    return matrices[expert]


def _lone_variances(spec: ModelSpec, lone: Decisions) -> Float[np.ndarray, " N"]:
    """Half the variance of the gap between two options' errors, on average over the pairs."""
    found = np.zeros(lone.num_rows)
    for j, rows in enumerate(lone.spans(spec.num_experts)):
        own = lone.take(rows)
        found[rows] = _variances(own.options, own.offered, spec.belief_root[j], np)
    count = lone.width if lone.offered is None else lone.offered.sum(1)
    return found * count / np.maximum(count - 1, 1)


def _level(decisions: Decisions) -> Float[np.ndarray, " d"]:
    if isinstance(decisions.options, Diagonal):
        return np.ones(decisions.width)
    options = np.asarray(decisions.options)
    if decisions.options_change:
        offered = slice(None) if decisions.offered is None else decisions.offered
        options = options[offered].reshape(-1, options.shape[-1])
        options = options[:: 1 + len(options) // _ROWS_FOR_LEVEL]
    level = np.linalg.lstsq(options, np.ones(len(options)), rcond=None)[0]
    return level * np.allclose(options @ level, 1)
