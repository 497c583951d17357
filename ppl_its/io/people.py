"""What a log shows of how its people decided: in what order, and what to assume of each."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from ppl_its.io import amounts, cells
from ppl_its.io.table import Sheet, is_empty
from ppl_its.problem import Expert
from ppl_its.problem.names import POLICY
from ppl_its.runtime.text import listed, quoted

if TYPE_CHECKING:
    from ppl_its.io.layouts import LoggedChoices

# So many must meet in a task for their votes to show two things: θ, and their shared mistake.
_CROWD = 4
# Whoever names one arm alone is taken as one-sided from so many tasks on, and so large a share.
_FEWEST_TASKS, _LEAST_SHARE = 5, 0.05
_SURE_ORDER = 3.0  # standard errors, which one shuffled log in 700 reaches
_MANY_REWARDS = 0.25  # as a share of people's rows
_PLAIN, _PLAIN_IN_A_TASK = 8.0, 0.25  # log odds that tasks have their own arms


def read_order(table: Sheet, data: "LoggedChoices") -> Int[np.ndarray, " N"]:
    """Each choice's rank by the column of order. Those of one ranking share theirs."""
    column = table.roles["order"]
    by_people = np.isin(np.arange(len(table)), data.rows[~data.by_policy])
    cells_of_order = table.take(column)
    values = amounts.glimpsed(table, column)
    if cells_of_order.dtype.kind not in "mM" and not np.isnan(values).all():
        values = amounts.floats(table, column, by_people)
    else:
        # In any other form of a date, the day and the month could be mistaken for each other.
        times = cells_of_order
        if times.dtype.kind != "m":
            times = pd.to_datetime(times, errors="coerce", utc=True, format="ISO8601")
        if (bad := times.isna().to_numpy() & by_people).any():
            cause = "needs a number in every row, or else a time such as 2024-03-31 14:05"
            raise table.error(f"{table.title(column)} {cause}", bad.argmax())
        values = times.rank(method="dense").to_numpy()
    order = np.unique(values[data.rows], return_inverse=True)[1]

    first = cells.first_rows(cells.combined(data.decision))
    first = first[~data.by_policy[first]]
    places = pd.DataFrame({"belief": _beliefs(data)[first], "order": order[first]})
    if (again := places.duplicated().to_numpy()).any():
        at = first[again.argmax()]
        where = "" if data.tasks is None else f" in the task {quoted(data.tasks[at])}"
        raise table.error(
            f"{table.title(column)} repeats for {quoted(data.experts[data.expert[at]])}{where}, so "
            "the order is in doubt; give each decision its own, name what starts it anew with "
            "`task_column`, or leave out `order_column` to use the rows' order",
            data.rows[at],
        )
    return order


def read_answers(table: Sheet, data: "LoggedChoices") -> Shaped[np.ndarray, " N"]:
    """The best arm of each choice's task, or None. Any row of a task may give it."""
    column = table.roles["answer"]
    if data.tasks is None or len(set(data.tasks)) < 2:
        raise table.error(
            f"{table.title(column)} gives the best arm of some tasks, so name those with "
            "`task_column`; there must be at least two"
        )
    arms = data.schema.arms or ()
    texts = cells.distinct(table, column)
    no_answer = {*cells.MISSING, *map(str.lower, data.schema.missing)}
    is_given = texts.where(lambda x: x in arms or x.lower() not in no_answer)
    is_given &= ~is_empty(table.take(column))
    (at,) = np.nonzero(is_given[data.rows])
    rows = data.rows[at]
    by_key = {x.casefold(): x for x in arms} if data.schema.case != "keep" else {}
    by_key |= {x: x for x in arms}
    given = pd.Series(texts.each(lambda x: by_key.get(x, by_key.get(x.casefold())))[rows])
    if given.isna().any():
        row = rows[given.isna().argmax()]
        raise table.error(
            f"the answer {quoted(texts.at(row))} is no arm; the arms are {listed(arms)}. Leave an "
            "unknown answer empty, and list an arm that nobody chose in `arms`",
            row,
        )
    of_task = given.groupby(data.tasks[at]).transform("first")
    if (differs := (given != of_task).to_numpy()).any():
        place = differs.argmax()
        raise table.error(
            f"the task {quoted(data.tasks[at[place]])} has the answers {quoted(of_task[place])} "
            f"and {quoted(given[place])}; give it one",
            rows[place],
        )
    known = dict(zip(data.tasks[at], given, strict=True))
    table.notes.append(f"The best arm is known in {len(known):,} of the tasks (`answer_column`).")
    return np.array([known.get(task) for task in data.tasks], object)


def check_offers(table: Sheet, data: "LoggedChoices") -> None:
    """Refuse tasks that plainly each have their own arms, where the log does not say so.

    Each task's counts are taken as Dirichlet-multinomial, over all the arms or over only as many as
    any task shows. The second fits far better where choices spread freely up to a hard limit.
    """
    if data.tasks is None or data.options.available is not None or data.by_policy.all():
        return
    task = pd.factorize(data.tasks)[0]
    counts = pd.Series(data.counts).groupby([task, data.chosen]).sum()
    most, every = counts.groupby(level=0).size().max(), len(set(data.chosen))
    # People who each keep to one arm set such a limit themselves.
    picks = pd.Series(data.chosen).groupby([data.expert, task]).nunique()
    if most > 2 / 3 * every or picks.groupby(level=0).mean().max() < 2:
        return
    log_odds = _best_fit(counts, most) - _best_fit(counts, every)
    if log_odds > max(_PLAIN, _PLAIN_IN_A_TASK * (task.max() + 1)):
        raise table.error(
            f"each task seems to have its own arms: none has more than {most} of the {every:,}. "
            "Say what was on offer with `available_column`, or give `available_column=''` if "
            "every arm was"
        )


def _best_fit(counts: pd.Series, arms: int) -> float:
    """The log-likelihood of counts by task and arm, if each task offers so many arms at random."""
    from scipy.special import gammaln  # SciPy is slow to import.

    by_task = counts.groupby(level=0)
    chosen, total = by_task.size().to_numpy(), by_task.sum().to_numpy()
    evenness = np.geomspace(0.01, 100, 40)[:, None]
    of_arms = gammaln(evenness + counts.to_numpy()) - gammaln(evenness)
    of_tasks = gammaln(arms * evenness) - gammaln(arms * evenness + total)
    of_tasks += gammaln(arms + 1) - gammaln(arms - chosen + 1)
    return float((of_arms.sum(1) + of_tasks.sum(1)).max())


def default_experts(data: "LoggedChoices") -> dict[str, Expert]:
    """Whatever the log can show of them is inferred."""
    people = [name for name in data.experts if name != POLICY]
    usual = Expert(bias=None, lapse=None, learning=None if can_show_learning(data) else 0.0)
    if data.tasks is not None:
        usual = replace(usual, habit=None)
    if data.tasks is None or len(set(data.tasks)) == 1:
        return dict.fromkeys(people, usual)
    # A record shows carelessness as a weak signal. Lapses too would only add a second mode.
    usual = replace(usual, lapse=0.0)
    if usual.learns and data.order is None:
        # Shuffled rows make logged rewards pass for knowledge, which a few of them cannot do.
        logged = np.mean(~np.isnan(data.rewards[~data.by_policy]))
        if logged >= _MANY_REWARDS and not _shows_its_order(data):
            usual = replace(usual, maybe_shuffled=True)
    can_be_checked = data.answers is not None or not np.isnan(data.rewards).all()
    if can_be_checked and _visits(data).groupby("task").size().max() >= _CROWD:
        usual = replace(usual, conformity=None)
    one_sided = dict.fromkeys(_one_sided(data), replace(usual, one_sided=True))
    return dict.fromkeys(people, usual) | one_sided


def can_show_learning(data: "LoggedChoices") -> bool:
    """Counted rows have no order, and nobody tries an option by ranking it or comparing it."""
    own = ~data.by_policy
    has_order = data.order is not None or (data.counts[own] == 1).all()
    has_order &= data.schema.columns["order"] != ""
    are_pulls = data.played[own].all()
    if np.isnan(data.rewards).all():  # Then a fixed belief cannot count any reward twice.
        are_pulls &= data.schema.layout != "pairs"
        has_order &= data.order is not None or not _is_grouped_by_arm(data)
    return bool(has_order and are_pulls and _decides_again(data).any())


def notes_on(data: "LoggedChoices") -> list[str]:
    notes = []
    if can_show_learning(data):
        order = "the order of the rows" if data.order is None else "the order given"
        notes.append(
            f"People may learn as they go, so {order} is used as that of their decisions "
            "(`order_column`; '' if they have no order)."
        )
    if names := _one_sided(data):
        notes.append(
            f"Taken to speak only where they see the one arm that they ever name: {listed(names)}."
        )
    return notes


def _beliefs(data: "LoggedChoices") -> Int[np.ndarray, " N"]:
    """A number for each pair of an expert and a task."""
    if data.tasks is None:
        return data.expert
    return cells.combined(data.expert, pd.factorize(data.tasks)[0])


def _is_grouped_by_arm(data: "LoggedChoices") -> bool:
    """Whether nobody ever returns to an arm in a task, as in a table that was sorted."""
    beliefs = _beliefs(data)
    pairs = cells.combined(beliefs, data.chosen)[np.argsort(beliefs, kind="stable")]
    return bool(np.count_nonzero(np.diff(pairs)) == pairs.max())


def _shows_its_order(data: "LoggedChoices") -> bool:
    """Whether people leave an arm after a poor reward, and so get a better one next.

    In shuffled rows the reward after a change of arm is as often worse as better.
    """
    rewards = -data.rewards if data.schema.costs else data.rewards
    rows = pd.DataFrame({"belief": _beliefs(data), "arm": data.chosen, "reward": rewards})
    rows = rows[~data.by_policy]
    rows["reward"] = rows.groupby("belief").reward.rank(pct=True)
    steps = rows.groupby("belief").diff().dropna()
    is_sorted_by_reward = (steps.reward >= 0).all() or (steps.reward <= 0).all()
    if is_sorted_by_reward or _is_grouped_by_arm(data):
        return False
    changed = steps.arm != 0
    # Beliefs are independent, and the steps of one are not.
    scores = ((changed - changed.mean()) * steps.reward).groupby(rows.belief).sum()
    return bool(scores.sum() > _SURE_ORDER * np.linalg.norm(scores))


def _decides_again(data: "LoggedChoices") -> Bool[np.ndarray, " N"]:
    """Whether a person made another choice in the same task."""
    beliefs = _beliefs(data)
    return (np.bincount(beliefs, data.counts)[beliefs] > 1) & ~data.by_policy


def _visits(data: "LoggedChoices") -> pd.DataFrame:
    pairs = pd.DataFrame({"expert": data.expert, "task": data.tasks})
    return pairs[~data.by_policy].drop_duplicates()


def _one_sided(data: "LoggedChoices") -> list[str]:
    options = data.options
    is_plain = options.available is None and not (options.features or options.context)
    if data.tasks is None or not is_plain or len(set(data.chosen)) < 2:
        return []
    rows = pd.DataFrame({"arm": data.chosen, "again": _decides_again(data)})[~data.by_policy]
    each = rows.groupby(data.expert[~data.by_policy])
    spoke, num_tasks = each.size(), len(set(data.tasks))
    enough = spoke.between(max(_FEWEST_TASKS, _LEAST_SHARE * num_tasks), num_tasks - 1)
    found = enough & (each["arm"].nunique() == 1) & ~each["again"].any()
    return [data.experts[j] for j in found.index[found]]
