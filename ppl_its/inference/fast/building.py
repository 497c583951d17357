"""From the model's tables to counts and sums."""

import jax
import numpy as np
from jaxtyping import Float

from ppl_its.inference.fast.arm_sums import ArmSums
from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.gaussian_sums import GaussianRewards
from ppl_its.inference.fast.reward_statistics import RewardRows, no_rewards
from ppl_its.inference.fast.task_sums import TaskSums
from ppl_its.inference.rewards import FEWEST_ROWS, Rewards
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Decisions, Table, limits
from ppl_its.runtime.arrays import namespace, sum_by
from ppl_its.runtime.diagonal import Diagonal


def evidence_of(spec: ModelSpec, table: Table, *, room: int = 0, merges: bool = False) -> Evidence:
    """Of one task. The arguments are those of `sums_of`."""
    assert table.decisions is not None
    rewards = _of_one_task(spec, table, room, merges)
    return Evidence(rewards, count_choices(spec, table.decisions), spec, table.actions)


def sums_of(spec: ModelSpec, table: Table, *, room: int, merges: bool) -> Rewards | None:
    """The rewards' statistics, with `room` for so many more. None if tasks have no sums.

    If it `merges` equal pulls, its shapes depend on the rewards.
    """
    assert table.pulls is not None
    if spec.num_tasks:
        return TaskSums.of_tasks(spec, table.pulls, table.actions)
    return _of_one_task(spec, table, room, merges)


def _of_one_task(
    spec: ModelSpec, table: Table, room: int, merges: bool
) -> GaussianRewards | ArmSums | RewardRows:
    actions, pulls = table.actions, table.pulls
    assert pulls is not None
    xp = namespace(pulls.rewards)
    count = len(pulls.arms)
    rows = FEWEST_ROWS if xp is np else count + room
    rewards: GaussianRewards | ArmSums | RewardRows
    if spec.missed_squares is None:
        rewards = no_rewards(spec.family, actions, spec.dim, rows)
    else:
        rewards = ArmSums.empty(actions, len(spec.missed_squares), spec.dim)
    if isinstance(rewards, RewardRows) and not (rewards.per_arm or isinstance(actions, Diagonal)):
        limits.within(count * spec.dim, limits.MAX_CELLS, "feature values", "use fewer rows")
    if xp is not np:
        rewards = jax.tree.map(xp.asarray, rewards)
    if count:
        rewards = rewards.add(pulls, actions)
    return rewards.compacted() if merges and isinstance(rewards, RewardRows) else rewards


def tallied(decisions: Decisions) -> tuple[Decisions, Float[np.ndarray, "S K"] | None]:
    """A row for each distinct set of options, and the choices there unless each has one."""
    first, set_of = decisions.sets()
    sets, counts = decisions.take(first).with_rows_of_experience()._replace(order=None), None
    if len(first) < decisions.num_rows:
        cells = set_of * decisions.width + decisions.choice
        counts = sum_by(cells, decisions.weights, len(first) * decisions.width)
        counts = counts.reshape(len(first), decisions.width)
        sets = sets._replace(choice=None, weight=None)
    # With one set for each belief, the model need not look up which belief a row follows.
    is_in_order = np.array_equal(sets.belief, np.arange(len(first)))
    if is_in_order:
        sets = sets._replace(belief=None)  # type: ignore[arg-type]
    return sets, counts
