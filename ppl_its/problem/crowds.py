"""What a log of several tasks shows beside its choices: known answers, and who stayed silent."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.problem.bandit import Bandit, arm_indices, arm_labels
from ppl_its.problem.expert import Expert
from ppl_its.problem.logs import Demonstrations
from ppl_its.problem.table import Answers, Decisions, Silences
from ppl_its.problem.tasks import Tasks


def known_answers(
    bandit: Bandit, demos: Sequence[Demonstrations], tasks: Tasks, decisions: Decisions
) -> Answers | None:
    if all(log.answers is None for log in demos):
        return None
    given = [np.full(len(log), None) if log.answers is None else log.answers for log in demos]
    names = np.concatenate(given)
    (rows,) = np.nonzero(~pd.isna(names))
    if not len(rows):
        return None
    _require_fixed_arms(decisions, "a known answer")
    arms = arm_indices(bandit, names[rows], bandit.num_arms, "answers")
    task, arm = np.unique([decisions.task[rows], arms], axis=1)
    if (again := np.flatnonzero(np.diff(task) == 0)).size:
        labels = arm_labels(bandit, decisions.width)
        first, second = (labels[at] for at in arm[again[0] :][:2])
        raise InputError(
            f"the task {tasks.names[task[again[0]]]!r} has the answers {first!r} and {second!r}; "
            "give it one"
        )
    offered = np.full((len(tasks.names), decisions.width), decisions.offered is None)
    if decisions.offered is not None:
        np.logical_or.at(offered, decisions.task, decisions.offered)
    return Answers(task, arm, offered[task] & (arm[:, None] != np.arange(decisions.width)))


def silences(experts: Sequence[Expert], decisions: Decisions) -> Silences | None:
    spans = decisions.spans(len(experts))
    speakers = [j for j, x in enumerate(experts) if x.one_sided and spans[j].stop > spans[j].start]
    if not speakers:
        return None
    _require_fixed_arms(decisions, "a one_sided expert")
    logs = [decisions.take(spans[j]) for j in speakers]
    arms = [np.isin(np.arange(decisions.width), np.asarray(log.choice)) for log in logs]
    counts = [log.weights.sum() for log in logs]
    return Silences(np.array(speakers), np.array(arms), np.array(counts))


def _require_fixed_arms(decisions: Decisions, what: str) -> None:
    if decisions.options_change:
        raise InputError(
            f"{what} needs arms that are the same throughout a task, and here the features or the "
            "context change between decisions; leave out one or the other"
        )
