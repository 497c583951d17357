"""What a learner carries over from other tasks: a scenario's earlier ones, or a replay's others."""

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array, random
from jaxtyping import Bool

from ppl_its.errors import InferenceWarning
from ppl_its.posterior.carrying import CarryOver
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demonstrations, Expert
from ppl_its.runtime.compiling import compiled, to_numpy
from ppl_its.samplers.nuts import NUTS
from ppl_its.simulation.playing import Setting, keys_of
from ppl_its.simulation.replay import Replay, logs_within
from ppl_its.simulation.scenario import Scenario
from ppl_its.simulation.settings import Experiment
from ppl_its.simulation.worlds import Episode, World

# A replay's tasks are dealt into at most so many folds, each of which costs a fit.
MOST_FOLDS = 10
# Each run of a scenario has a fit of its own. A learner keeps only the centre and the spread of
# each parameter, so a short chain is enough.
_SHORT_CHAIN = NUTS(num_warmup=100, transitions=1, max_tree_depth=6)
_SHORT_DRAWS = 150
_fit_record = partial(fit_quietly, is_record=True, progress=False)
_AT_RANDOM = Expert(beta=0.0, lam=1.0)  # Such choices say nothing, which leaves the rewards.


class Priors(NamedTuple):
    """What a learner believes before a task's own log."""

    bandit: Bandit
    experts: list[Expert]


def has_record(experiment: Experiment, setting: Setting) -> bool:
    """Whether there are other tasks, and the learner of `setting` can learn from them."""
    world = experiment.world
    if isinstance(world, Replay):
        return bool(world.tasks) and experiment.method != "uninformed"
    can_learn = bool(setting.model.experts and setting.model.inferred)
    return bool(world.past_tasks and np.any(world.num_demos)) and can_learn


def record_number(experiment: Experiment, run: int) -> int:
    """Runs with the same number have the same record."""
    world = experiment.world
    return run % len(world) % MOST_FOLDS if isinstance(world, Replay) else run


def carried_over(experiment: Experiment, setting: Setting, number: int) -> Priors:
    world = experiment.world
    if isinstance(world, Replay):
        record = _of_other_folds(experiment, world, number)
    else:
        record = _of_earlier_tasks(experiment, world, setting, number)
    carried = CarryOver(record.problem, record.target, record.draws)
    by_name = carried.experts()
    # A log's own policy is no person, and has no record.
    named = zip(record.problem.expert_names, experiment.experts(), strict=False)
    return Priors(carried.bandit(), [by_name.get(name, expert) for name, expert in named])


def is_in_record(num_tasks: int, fold: int) -> Bool[np.ndarray, " T"]:
    return np.arange(num_tasks) % MOST_FOLDS != fold


def _of_other_folds(experiment: Experiment, replay: Replay, fold: int) -> Posterior:
    assert replay.log is not None
    experts = experiment.experts() or [_AT_RANDOM] * replay.num_experts
    logs = logs_within(replay.log.with_experts(experts), is_in_record(len(replay), fold))
    record = _fit_record(experiment.bandit(), logs, seed=experiment.seed)
    for problem in record.diagnostics.doubts:
        message = f"{experiment.name}, in the record for {replay.tasks[fold]!r}: {problem}"
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return record


def _of_earlier_tasks(
    experiment: Experiment, scenario: Scenario, setting: Setting, run: int
) -> Posterior:
    arguments = (setting.world, setting.key, np.int64(run))
    program = compiled(_earlier_task, None, *arguments, np.int64(0))
    tasks = [to_numpy(program(*arguments, np.int64(task))) for task in range(scenario.past_tasks)]
    logs = [
        replace(_log_of(j, tasks, with_features=scenario.dim is not None), expert=expert)
        for j, expert in enumerate(experiment.experts())
    ]
    # The learner knows θ's prior, and so that tasks have nothing in common.
    bandit = experiment.bandit().replace(common_share=0.0)
    return _fit_record(
        bandit, logs, seed=run, sampler=_SHORT_CHAIN, num_draws=_SHORT_DRAWS, num_chains=1
    )


def _earlier_task(_: None, world: World, words: Array, run: Array, task: Array) -> Episode:
    """A world of its own, in which the experts and the parts have the run's parameters."""
    key = keys_of(words, run).world
    own_key = random.fold_in(random.fold_in(key, 2**31), task)
    return world.draw(own_key, run, world.parameters(key))


def _log_of(expert: int, tasks: list[Episode], *, with_features: bool) -> Demonstrations:
    layout = tasks[0].decisions
    rows = np.flatnonzero((layout.expert == expert) & (layout.weights > 0))
    features = None
    if with_features:
        shape = (len(rows), *layout.options.shape[-2:])
        each = [np.broadcast_to(task.decisions.take(rows).options, shape) for task in tasks]
        features = np.concatenate(each)
    return Demonstrations(
        np.concatenate([task.pulls.arms[rows] for task in tasks]),
        np.concatenate([task.pulls.rewards[rows] for task in tasks]),
        features=features,
        tasks=np.repeat(np.arange(len(tasks)), len(rows)),
    )
