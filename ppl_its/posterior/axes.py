"""What the axes of each site run along, for ArviZ's dimensions and for messages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ppl_its.model.priors import POPULATION, RESPONSES, TASK_POPULATION
from ppl_its.problem import Problem
from ppl_its.problem.bandit import arm_labels, theta_labels
from ppl_its.problem.expert import groups_of
from ppl_its.runtime.text import quoted

DIMENSIONS = ("chain", "draw", "task", "arm", "feature", "expert", "group", "decision", "pull")
PER_EXPERT = (
    "belief",
    "beta",
    "lam",
    "lapse",
    "habit",
    "signal",
    "surplus",
    "lean",
    "hindsight",
    "conformity",
    *RESPONSES,
)


class Axis(NamedTuple):
    name: str
    labels: Sequence[Hashable]


def axes_of(
    problem: Problem, site: str, shape: tuple[int, ...], *, per_expert: bool = False
) -> list[Axis]:
    """For one draw of that shape. An axis that is none of the problem's is named after the site.

    `per_expert` says that a site of the user's own has a row for each expert.
    """
    known = _known_axes(problem, site)
    if not known and (per_expert or site in PER_EXPERT):
        known = [Axis("expert", problem.expert_names)]
    axes = []
    for position, size in enumerate(shape):
        if position < len(known) and len(known[position].labels) == size:
            axes.append(known[position])
        else:
            axes.append(Axis(f"{site}_dim_{position}".replace("/", "_"), range(size)))
    return axes


def _known_axes(problem: Problem, site: str) -> list[Axis]:
    bandit = problem.bandit
    entry = Axis("arm" if bandit.is_independent else "feature", theta_labels(bandit))
    arm = Axis("arm", arm_labels(bandit, bandit.num_arms or 0))
    expert = Axis("expert", problem.expert_names)
    group = Axis("group", ["(none)" if x is None else x for x in groups_of(problem.experts)])
    tasks = [] if problem.tasks is None else [Axis("task", problem.tasks.names)]
    known = {
        "theta": [*tasks, entry],
        "arm_mean": [*tasks, arm],
        "task_level": tasks,
        "task_scale": tasks,
        "common": [entry],
        "fashion": [entry],
        "learning_population": [Axis("response", RESPONSES)],
        "block_scale": [Axis("block", bandit.block_names)],
        "arm_noise": [arm],
        "belief": [expert, entry],
        "blind_belief": [expert, entry],
        "lean": [expert, entry],
        "bias": [group],
        "shared_error": [group, entry],
        "population": [Axis("trait", TASK_POPULATION if tasks else POPULATION)],
        "choices": [Axis("decision", range(sum(map(len, problem.demos))))],
        "rewards": [Axis("pull", range(len(problem.rows.arms)))],
    }
    return known.get(site, [])


def entry_name(problem: Problem | None, site: str, shape: tuple[int, ...], entry: int) -> str:
    """Such as lam['ann'], for an `entry` of the flattened site."""
    if not shape:
        return site
    places = [int(at) for at in np.unravel_index(entry, shape)]
    labels: Sequence[Hashable] = places
    if problem is not None:
        axes = axes_of(problem, site, shape)
        labels = [axis.labels[at] for axis, at in zip(axes, places, strict=True)]
    texts = [quoted(label) if isinstance(label, str) else str(label) for label in labels]
    return f"{site}[{', '.join(texts)}]"
