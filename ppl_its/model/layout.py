"""What the model takes from the table of decisions before it runs, such as its beliefs."""

from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.model.assembly import build_model
from ppl_its.model.spec import Beliefs, Matrices, ModelSpec, belief_cohorts
from ppl_its.model.units import (
    require_finite_values,
    variances_of,
    with_option_variances,
    with_variances,
)
from ppl_its.problem import Decisions, Problem, limits
from ppl_its.runtime.diagonal import Diagonal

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
    if spec.value is not None:
        require_finite_values(spec, problem.rows, problem.bandit.options)
    if problem.tasks is None:
        return spec
    for expert in problem.experts:
        if isinstance(expert.beta, str):
            raise InputError(f"the {expert.beta} estimate of beta serves one task; leave beta out")
    variances = np.asarray(spec.option_variances)
    chose = np.array([len(log) > 0 for log in problem.demos], bool)
    if chose.any():  # They give β its unit, which an expert without choices takes from the others.
        variances = np.where(chose[:, None, None], variances, variances[chose].mean(0))
    spec = with_variances(spec, variances)
    is_checked = len(problem.rows.arms) > 0 or problem.table(decisions).answers is not None
    return replace(spec, is_checked=is_checked, visits=_visits(problem, spec, decisions))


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
        level=cast(jax.Array, _level(decisions) if spec.is_linear else np.zeros(spec.dim)),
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
    if not spec.is_linear:  # Only beliefs at λ = 0 are then lone.
        return found
    # The blocks' errors are small beside the others', as a rule.
    is_plain = np.ones(spec.dim) if spec.blocks is None else 1 - spec.blocks.sum(1)
    for j, rows in enumerate(lone.spans(spec.num_experts)):
        own = lone.take(rows)
        by_entry = variances_of(own.options, own.offered, spec.belief_root[j], np)
        found[rows] = by_entry @ is_plain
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
