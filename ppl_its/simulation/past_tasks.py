"""A scenario's earlier tasks, and the learner's model once it has their record."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, random

from ppl_its.model.assembly import build_model
from ppl_its.model.spec import ModelSpec
from ppl_its.posterior.carrying import CarryOver
from ppl_its.posterior.task_fitting import fit_record
from ppl_its.problem import Bandit, Demonstrations, Expert
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.samplers.nuts import NUTS
from ppl_its.simulation.playing import keys_of
from ppl_its.simulation.scenario import Scenario
from ppl_its.simulation.settings import log_lengths
from ppl_its.simulation.worlds import Logs, World

# A learner keeps only the centre and the spread of each parameter, so a short chain is enough.
_SAMPLER = NUTS(num_warmup=100, transitions=1, max_tree_depth=6)
_CHAIN: dict[str, Any] = {"sampler": _SAMPLER, "num_draws": 150, "num_chains": 1}


@float64
def learner_after(
    scenario: Scenario, world: World, bandit: Bandit, experts: list[Expert], key: Any, run: int
) -> ModelSpec:
    """The model in one run. Each of its earlier tasks is a world of the same scenario."""
    arguments = (world, key, np.int64(run))
    program = compiled(_earlier_logs, None, *arguments, np.int64(0))
    logs = [to_numpy(program(*arguments, np.int64(task))) for task in range(scenario.past_tasks)]
    demos = [_record_of(j, expert, logs, world) for j, expert in enumerate(experts)]
    fitted = bandit if world.dim else bandit.replace(actions=Diagonal(np.ones(bandit.dim)))
    # The learner knows θ's prior, and so that tasks have nothing in common.
    record = fit_record(fitted.replace(common_share=0.0), demos, run, **_CHAIN)
    carried = CarryOver(record.problem, record.target, record.draws)
    learned = replace(carried.bandit(), actions=None)
    return build_model(
        learned, [*carried.experts().values()], log_lengths(scenario), world.num_arms
    )


def _earlier_logs(_: None, world: World, key: Array, run: Array, task: Array) -> Logs:
    own = keys_of(key, run)["world"]
    return world.draw(random.fold_in(random.fold_in(own, 2**31), task), run)[1]


def _record_of(j: int, expert: Expert, logs: list[Any], world: World) -> Demonstrations:
    real = logs[0].real[j]
    arms, rewards = (
        np.concatenate([getattr(x, k)[j][real] for x in logs]) for k in ("arms", "rewards")
    )
    features = None
    if world.dim:
        shape = (len(real), world.num_arms, world.dim)
        each = (
            x.options[j] if world.contextual else np.broadcast_to(x.options, shape) for x in logs
        )
        features = np.concatenate([options[real] for options in each])
    tasks = np.repeat(np.arange(len(logs)), real.sum())
    return Demonstrations(arms, rewards, expert=expert, features=features, tasks=tasks)
