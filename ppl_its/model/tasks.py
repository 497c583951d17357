"""What the model gains where a log has several tasks (docs/tasks.md).

    θ_t = mean + level_t + s L (√(ρ / (1 − ρ)) common + z_t)
    ϑ_jt = θ_t + s L (bias δ_gt + habit_j lean_j) + error_jt / λ_j

L is the root of `prior_cov`, s is `prior_scale` and ρ is `common_share`. So the prior of one task
becomes the spread of the tasks about a mean that is learned.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from ppl_its.model import priors
from ppl_its.model.parameters import Parameters, Person
from ppl_its.model.records import attenuation
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Problem
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import apply


class Cells(NamedTuple):
    """The C pairs of a group and a task that occur. Those of experts in no group come last."""

    task: Any  # (C,)
    group: Any  # of the first cells, which are those that have a shared error


class Visits(NamedTuple):
    """Where each of N decisions was made."""

    cell: Any  # (N,)
    # (N,): which of the beliefs it follows. It is −1 for a lone choice: one that is all that the
    # expert did in that task, so that its belief serves nothing else and is integrated out.
    belief: Any
    variance: Any  # (N,): of the error in an option's value, at λ = 1 and a prior scale of 1


def layout_of(problem: Problem, spec: ModelSpec) -> tuple[Cells, list[Visits]]:
    """The cells, and each expert's visits. Their beliefs are numbered expert by expert, from 0."""
    assert problem.tasks is not None
    sizes, count = [len(log) for log in problem.demos], spec.num_tasks
    task, loading = problem.tasks.of_decisions(problem.demos), np.asarray(spec.loading)
    group = np.vstack([loading > 0, np.ones(len(sizes), bool)]).argmax(0)
    cell, keys = pd.factorize(np.repeat(group, sizes) * count + task, sort=True)
    visits, start = [], 0
    for j, log in enumerate(problem.demos):
        own, start = cell[start : start + len(log)], start + len(log)
        visit = np.unique(own, return_inverse=True)[1]
        repeated = np.bincount(visit, log.repeats) > 1
        belief = np.where(repeated, repeated.cumsum() - 1, -1)[visit]
        visits.append(Visits(own, belief, _error_variances(problem, j, spec.belief_root[j])))
    return Cells(keys % count, keys[keys < spec.num_groups * count] // count), visits


def _error_variances(problem: Problem, j: int, root: Any) -> np.ndarray:
    """(N,): half the variance of the gap between two options' errors, on average over the pairs."""
    log, options = problem.demos[j], problem.options(j)
    offered = np.ones((1, options.shape[-2])) if log.available is None else 1.0 * log.available
    count = offered.sum(1)
    if problem.bandit.is_independent and log.features is None and isinstance(root, Diagonal):
        return np.broadcast_to(offered @ root.entries**2 / count, len(log))
    values = dense(options) @ dense(root)
    values = values - values[..., :1, :]  # A large common part would cost precision.
    sums = (offered[:, None, :] @ values)[:, 0]
    squares = (offered * (values**2).sum(-1)).sum(1) - (sums**2).sum(1) / count
    return np.broadcast_to(squares.clip(0) / np.maximum(count - 1, 1), len(log))


class Scales(NamedTuple):
    """The sd of each of θ's and the beliefs' parts, as a factor on L where it is a vector."""

    common: Any
    task_level: Any
    theta: Any
    shared_error: Any  # (G,)
    lean: Any  # (J,)


def scales_of(spec: ModelSpec, parameters: Parameters) -> Scales:
    scale, share = parameters.prior_scale, parameters.own["common_share"]
    return Scales(
        scale * jnp.sqrt(share / (1 - share)),
        scale * parameters.own.get("level_spread", 0.0),
        scale,
        scale * parameters.bias,
        scale * parameters.personal.get("habit", jnp.zeros(0)) * orientation(parameters),
    )


def orientation(parameters: Parameters) -> Any:
    """(J,): −1 for an expert who is inferred to be contrary, and else 1.

    Their errors take this sign, which leaves the distribution as it is. β times the error then
    changes smoothly where β changes sign, so that a chain can cross.
    """
    if "signal" not in parameters.personal:
        return 1.0
    return jnp.where(parameters.personal["signal"] < 0, -1.0, 1.0)


def draw_thetas(spec: ModelSpec, parameters: Parameters) -> Array:
    """(T, d)."""
    scales = scales_of(spec, parameters)
    common = numpyro.sample("common", priors.standard_normal(spec.dim))
    mean = parameters.prior_mean + scales.common * apply(spec.prior_root, common)
    with numpyro.plate("task", spec.num_tasks):
        if "level_spread" in parameters.own:
            mean = mean + scales.task_level * numpyro.sample("task_level", dist.Normal())[:, None]
        return numpyro.sample("theta", priors.Gaussian(spec, mean, scales.theta))


def belief_centres(
    spec: ModelSpec, parameters: Parameters, theta: Array, shared: Array, cells: Cells
) -> Any:
    """For each expert, a function from N cells to θ plus their shared error and lean, (N, d)."""
    scales = scales_of(spec, parameters)
    errors = scales.shared_error[cells.group, None] * apply(spec.prior_root, shared)
    errors = jnp.pad(errors, [(0, len(cells.task) - len(shared)), (0, 0)])

    def centres(j: int, cell: np.ndarray) -> Array:
        found = theta[cells.task[cell]] + spec.loading[:, j].sum() * errors[cell]
        if spec.has_habits:
            lean = numpyro.sample("lean", priors.standard_normal(spec.dim))
            found += scales.lean[j] * apply(spec.prior_root, lean)
        return found if spec.lean is None else found + spec.lean[j]

    return np.array([partial(centres, j) for j in range(spec.num_experts)])


def draw_beliefs(spec: ModelSpec, person: Person, centre: Any, visits: Visits) -> Array:
    """(N, d): what one expert goes by in each decision."""
    centres = centre(visits.cell)
    errors = jnp.zeros((1, spec.dim))  # for the lone choices
    if count := int(visits.belief.max(initial=-1)) + 1:
        with numpyro.plate("visit", count):
            drawn = numpyro.sample("error", priors.standard_normal(spec.dim))
        errors = jnp.concatenate([apply(person.error_root, drawn), errors])
    variance = np.where(visits.belief < 0, visits.variance, 0.0)
    shrinkage = attenuation(person.beta * person.error_scale, variance)
    return shrinkage[:, None] * (centres + person.error_scale * errors[visits.belief])
