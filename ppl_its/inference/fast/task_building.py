"""From a checked problem with several tasks to its evidence."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.inference.fast.building import with_option_variances
from ppl_its.inference.fast.choice_counts import count_choices, width_of
from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.inference.fast.task_learning import learn_frame
from ppl_its.inference.fast.task_statistics import Held, Index, TaskRewards, held_beliefs
from ppl_its.model.assembly import build_model
from ppl_its.model.spec import ModelSpec
from ppl_its.model.tasks import layout_of
from ppl_its.problem import Problem, limits
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.diagonal import Diagonal, dense


@float64
def build_task_evidence(problem: Problem, *, keeps_errors: bool = True) -> TaskEvidence:
    """In NumPy arrays, and without a frame. `with_frame` adds that."""
    model, width = task_model(problem), width_of(problem)
    cells, visits = layout_of(problem, model)
    rows = sum(map(len, problem.demos))
    limits.within(rows * model.dim, limits.MAX_CELLS // 4, "decisions × arms", "use fewer rows")
    lone, repeated = (
        held_beliefs(problem, visits, len(cells.task), width, lone=x)[0] for x in (True, False)
    )
    root = _of_beliefs(model.belief_root, repeated)
    entries = [getattr(x, "entries", x) for x in (root, model.prior_root)]
    return TaskEvidence(
        model,
        Index.of(cells.task, model.num_tasks),
        Index.of(cells.group, model.num_groups),
        lone,
        repeated,
        TaskRewards.of(problem),
        (root, _of_beliefs(model.belief_whitener, repeated)),
        _level(problem, [x for x in (lone, repeated) if x is not None]),
        None,
        errors_follow_prior=type(root) is type(model.prior_root) and np.array_equal(*entries),
        keeps_errors=keeps_errors,
    )


@float64
def with_frame(evidence: TaskEvidence) -> TaskEvidence:
    return replace(evidence, learned=to_numpy(compiled(learn_frame, None, evidence)(evidence)))


@float64
def task_model(problem: Problem) -> ModelSpec:
    assert problem.tasks is not None
    if problem.bandit.prior is not None:
        raise InputError(
            "across tasks θ's prior is learned, and cannot be a function; leave it out"
        )
    for name, expert in zip(problem.expert_names, problem.experts, strict=True):
        if expert.choice is not None or expert.belief is not None:
            raise InputError(
                f"{name!r} has a choice or belief function, which serves only one task"
            )
        if isinstance(expert.beta, str):
            raise InputError(f"the {expert.beta} estimate of beta serves one task; leave beta out")
    choices, sizes = count_choices(problem).choices, [log.size for log in problem.demos]
    count, width = len(problem.tasks.names), choices.counts.shape[-1]
    model = build_model(problem.bandit, problem.experts, sizes, width, num_tasks=count)
    variances: Any = with_option_variances(model, choices, np).option_variances
    chose = np.array(sizes) > 0
    if chose.any():  # They give β its unit, which an expert without choices takes from the others.
        variances = np.where(chose[:, None], variances, variances[chose].mean(0))
    return replace(model, option_variances=variances)


def _of_beliefs(matrices: Any, held: Held | None) -> Any:
    """Each belief's own of the experts' matrices (J, d, d); only one if they are all the same."""
    if held is None:
        return None
    entries, used = getattr(matrices, "entries", matrices), np.unique(held.expert.at)
    if (entries[used] == entries[used[0]]).all():
        return matrices[used[0]]
    cells = len(held) * entries[0].size
    limits.within(
        cells, limits.MAX_CELLS // 4, "numbers in the beliefs' errors", "use one belief_cov"
    )
    return matrices[held.expert.at]


def _level(problem: Problem, held: list[Held]) -> np.ndarray:
    dim, actions = problem.bandit.dim, problem.bandit.options
    if not held or held[0].features is None:
        return np.ones(dim) * (isinstance(actions, Diagonal))
    options = dense(held[0].features)
    if options.ndim == 3:
        offered = (
            np.ones(options.shape[:2], bool) if held[0].available is None else held[0].available
        )
        options = options[offered][:: 1 + offered.sum() // 5000]
    level = np.linalg.lstsq(options, np.ones(len(options)), rcond=None)[0]
    return level * np.allclose(options @ level, 1)
