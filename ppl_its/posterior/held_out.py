"""How well a fit predicts choices and rewards that it has not seen.

The model is run on the fitted logs with the new rows added. The fit's draws give it their values,
and whatever is new to it, such as an expert or a task, is drawn given each of them.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float, Int
from scipy.special import logsumexp

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_like
from ppl_its.model.spec import Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.axes import PER_EXPERT
from ppl_its.posterior.predictive import Arrays
from ppl_its.posterior.tables import spread
from ppl_its.problem import Decisions, Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.names import POLICY
from ppl_its.problem.problem import Translatable, read_like
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.arrays import AnyArray, widened
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.runtime.text import listed

# A log with very many different sets of options, or beliefs, is scored with fewer draws.
_WORK = 200_000_000
_FEWEST_DRAWS = 400

Experts = Expert | Mapping[str, Expert] | None


class Fit(NamedTuple):
    problem: Problem
    target: Target
    draws: Arrays


def log_predictive(fit: Fit, log: object, expert: Experts, seed: int) -> pd.DataFrame:
    """See `Posterior.log_predictive`."""
    new, places = _as_problem(fit.problem, log, expert)
    problem, new_rows = _with_new_rows(fit.problem, new)
    is_new = np.isin(np.arange(problem.decisions.num_rows), new_rows)
    _check_beliefs(fit, problem, is_new)
    target = target_like(fit.target, problem)

    sets = len(problem.decisions.take(new_rows).sets()[0])
    cells = sets * problem.width + len(target.model.beliefs.expert) * target.dim
    kept = spread(len(fit.draws["theta"]), max(_FEWEST_DRAWS, _WORK // cells))
    fit = fit._replace(draws={name: x[kept] for name, x in fit.draws.items()})
    whole = Fit(problem, target, _extended(fit, problem, target, np.random.default_rng(seed)))

    choices = _choices(fit, whole, is_new)
    rewards = _rewards(whole, is_new)
    if choices is None and rewards is None:
        raise InputError(
            "this model does not observe the logs that it is given; hand them to its.likelihood, "
            "or name its observed sites 'choices' and 'rewards', with every expert's rows in turn"
        )
    labels = [np.arange(len(x)) if x.rows is None else x.rows for x in new.demos]
    table = pd.DataFrame(np.nan, np.concatenate(labels), ["choice", "reward"])
    for column, values in (("choice", choices), ("reward", rewards)):
        if values is not None:
            table[column] = values[new_rows]
    if new.is_counted:
        counts = np.concatenate([x.repeats for x in new.demos])
        table = table.mul(counts, axis=0).assign(count=counts)
    return table if places is None else table.iloc[np.argsort(places)]


def _as_problem(
    fitted: Problem, log: object, expert: Experts
) -> tuple[Problem, Int[np.ndarray, " N"] | None]:
    """The new decisions, and if they came as a table, each one's place there."""
    places = None
    if isinstance(log, Demonstrations | list | tuple):
        if expert is not None:
            raise InputError("Demonstrations have an expert of their own; leave out expert=")
        demos = log
    else:
        if not isinstance(log, Translatable):
            log = read_like(fitted.bandit, log)
        demos, places = log.demos_for(fitted, expert)
    new = Problem.of(fitted.bandit, demos, is_record=fitted.tasks is not None)
    if not any(map(len, new.demos)):
        raise InputError("the log has no decisions to predict")
    if fitted.tasks is None and new.tasks is not None:
        raise InputError(
            f"the fit has one task and this log has {new.num_tasks:,}; give it the rows of its own"
        )
    if fitted.tasks is not None and any(len(x) and x.tasks is None for x in new.demos):
        raise InputError(
            "the fit has several tasks, so name this log's, by `task_column` or by tasks="
        )
    return new, places


def _with_new_rows(fitted: Problem, new: Problem) -> tuple[Problem, Int[np.ndarray, " N"]]:
    """The fitted logs with the new rows at their ends, and then the newcomers' logs.

    With it comes each new row's position among all the decisions.
    """
    experts = dict(zip(fitted.expert_names, fitted.experts, strict=True))
    for name, expert in zip(new.expert_names, new.experts, strict=True):
        if name not in experts and isinstance(expert.beta, str):
            raise InputError(
                f"beta for {name!r} would be estimated from the very choices that are to be "
                "predicted; give a number or a prior, or leave it out"
            )
        experts.setdefault(name, expert)
    problems = (fitted, new)
    tables = [problem.decisions for problem in problems]
    width = max(table.width for table in tables)
    logs = [log for problem in problems for log in problem.demos]
    labels = np.array(arm_labels(fitted.bandit, width), object)
    columns = {"arms": labels[np.concatenate([*fitted.chosen, *new.chosen])]}
    columns["rewards"] = np.concatenate([log.rewards for log in logs])
    if fitted.is_counted or new.is_counted:
        columns["counts"] = np.concatenate([log.repeats for log in logs])
    if any(table.options_change for table in tables):
        columns["features"] = np.concatenate([_features(table, width) for table in tables])
    if any(table.offered is not None or table.width < width for table in tables):
        columns["available"] = np.concatenate([_offered(table, width) for table in tables])
    if fitted.tasks is not None:
        # A log's names of tasks are text, so 7 also names the task "7".
        known: dict[Hashable, Hashable] = {str(name): name for name in fitted.tasks.names}
        known |= {name: name for name in fitted.tasks.names}
        given = np.concatenate([log.tasks for log in logs if log.tasks is not None])
        names = [known.get(name, known.get(str(name), name)) for name in given]
        columns["tasks"] = np.array(names, object)

    place = {name: j for j, name in enumerate(experts)}
    owner = [place[name] for problem in problems for name in problem.expert_names]
    owner_of_row = np.repeat(owner, [len(log) for log in logs])
    order = np.argsort(owner_of_row, kind="stable")
    edges = np.cumsum(np.bincount(owner_of_row, minlength=len(experts)))[:-1]
    demos = [
        Demonstrations(**{key: x[rows] for key, x in columns.items()}, name=name, expert=expert)
        for (name, expert), rows in zip(experts.items(), np.split(order, edges), strict=True)
    ]
    both = Problem.of(fitted.bandit, demos, fitted.history, is_record=fitted.tasks is not None)
    return both, np.argsort(order)[fitted.decisions.num_rows :]


def _features(table: Decisions, width: int) -> Float[np.ndarray, "N width d"]:
    options = np.asarray(table.options)
    return widened(np.broadcast_to(options, (table.num_rows, *options.shape[-2:])), None, width)


def _offered(table: Decisions, width: int) -> Bool[np.ndarray, "N width"]:
    offered = True if table.offered is None else table.offered
    return widened(np.broadcast_to(offered, (table.num_rows, table.width)), None, width)


def _check_beliefs(fit: Fit, problem: Problem, is_new: Bool[np.ndarray, " N"]) -> None:
    if not fit.problem.demos or fit.target.predicts_choices(fit.draws):
        return
    if fit.problem.tasks is None or problem.tasks is None:
        raise InputError("this sampler gave no beliefs to predict choices from; use sampler='nuts'")
    named = {problem.tasks.names[task] for task in problem.decisions.task[is_new]}
    if known := [name for name in fit.problem.tasks.names if name in named]:
        raise InputError(
            "the draws of the experts' errors were too many to keep, and the choices in "
            f"{listed(known)} depend on them; fit with fewer draws, or predict only new tasks"
        )


@float64
def _extended(fit: Fit, problem: Problem, target: Target, rng: np.random.Generator) -> Arrays:
    """The fit's draws as draws of a `target` that may have more experts, groups and tasks."""
    count = len(fit.draws["theta"])
    shapes = result_shapes(_any_sample, None, seed_words(0), target)
    places = _places(fit, problem, target)
    draws = {}
    for site in shapes.keys() & fit.draws.keys():
        old = fit.draws[site]
        shape = (count, *shapes[site].shape)
        at = places.get(site, places.get((*old.shape[1:2], *shape[1:2])))
        is_by_pair = problem.tasks is not None and site in ("error", "belief", "shared_error")
        if old.shape == shape and not is_by_pair:
            draws[site] = old
        # Anything else that changed its shape belongs to a whole model's rows, and is drawn anew.
        elif at is not None and old.shape[2:] == shape[2:]:
            draws[site] = np.full(shape, np.nan)
            draws[site][:, at] = old[:, : len(at)]
    if not target.is_whole:
        _like_their_peers(fit.problem, problem, target, draws)
    has_gaps = any(np.isnan(x).any() for x in draws.values())
    if not has_gaps and all(site in draws or not shapes[site].size for site in shapes):
        return draws
    try:
        return predictive.completed(target, draws, rng, count)
    except NotImplementedError:
        raise InputError(
            "new experts and tasks are drawn from the model, and one of its priors cannot be "
            "sampled; give it a proper one"
        ) from None


def _any_sample(_: None, words: Array, target: Target) -> Sample:
    return target.prior_sample(as_key(words))


def _places(fit: Fit, problem: Problem, target: Target) -> dict[Hashable, np.ndarray]:
    """Where the rows of the fit's sites lie in a larger problem's: by site, or by both lengths."""
    old, new = fit.target.model, target.model
    experts = np.arange(old.num_experts)
    groups = np.arange(old.num_groups)
    places: dict[Hashable, np.ndarray] = {
        (old.num_experts, new.num_experts): experts,
        (old.num_groups, new.num_groups): groups,
    }
    if problem.tasks is None or fit.problem.tasks is None:
        return places
    tasks = problem.tasks.positions(fit.problem.tasks.names)
    places[len(tasks), problem.num_tasks] = tasks

    def found(owner: AnyArray, task: AnyArray, owners: AnyArray, among: AnyArray) -> np.ndarray:
        pairs = pd.MultiIndex.from_arrays([owners, among[: len(owners)]])
        return pairs.get_indexer(pd.MultiIndex.from_arrays([owner, tasks[task[: len(owner)]]]))

    before, after = old.beliefs, new.beliefs
    drawn = found(before.expert[: before.num_drawn], before.task, after.expert, after.task)
    cells = found(before.cell_group, before.cell_task, after.cell_group, after.cell_task)
    personal = {*PER_EXPERT, *(name for cohort in old.experts for name in cohort.centres)}
    places |= dict.fromkeys(personal, experts)
    return places | {"bias": groups, "error": drawn, "belief": drawn, "shared_error": cells}


def _like_their_peers(fitted: Problem, problem: Problem, target: Target, draws: Arrays) -> None:
    """Let a pooled newcomer be like each of J fitted peers with the chance 1 / (J + 1).

    The model's population has a fixed spread, and errors that are independent between arms, so it
    cannot learn how a real crowd varies. The peers show that. This is the predictive rule of a
    Dirichlet process (Blackwell and MacQueen 1973), with that population as its base.
    """
    kinds = [describe_expert(expert) for expert in problem.experts]
    every = np.arange(len(draws["theta"]))
    turns = np.random.default_rng(0).permutation(max(len(every), len(kinds)))[every]
    personal = {name for cohort in target.model.experts for name in cohort.centres}
    personal.add("belief" if problem.tasks is None else "lean")
    for j in range(len(fitted.demos), len(kinds)):
        if problem.experts[j].bias is None:
            peers = [i for i, log in enumerate(fitted.demos) if len(log) and kinds[i] == kinds[j]]
            like = np.array([*peers, j])[turns % (len(peers) + 1)]
            for site in personal & draws.keys():
                draws[site][:, j] = draws[site][every, like]


def _choices(
    fit: Fit, whole: Fit, is_new: Bool[np.ndarray, " N"]
) -> Float[np.ndarray, " N"] | None:
    """The log chance of each of the `whole` problem's choices that is new, and else NaN."""
    table = whole.problem.decisions.take(np.flatnonzero(is_new)).without_hindsight()
    pieces, set_of = predictive.choice_tables(whole.target, whole.draws, table)
    beliefs, log_weights = _by_lone_choices(fit, whole, is_new)
    column = np.empty(set_of.max() + 1, int)
    column[set_of] = pd.Index(beliefs).get_indexer(table.belief)
    total = np.array(-np.inf)
    start = 0
    for piece in pieces:
        if piece is None:
            return None
        weights = log_weights[start : start + len(piece), column, None]
        total = np.logaddexp(total, logsumexp(piece + weights, axis=0))
        start += len(piece)
    by_policy = np.array([name == POLICY for name in whole.problem.expert_names])[table.expert]
    found = np.full(len(is_new), np.nan)
    found[is_new] = np.where(by_policy, np.nan, total[set_of, table.choice])
    return found


def _by_lone_choices(
    fit: Fit, whole: Fit, is_new: Bool[np.ndarray, " N"]
) -> tuple[Int[np.ndarray, " L"], Float[np.ndarray, "n L+1"]]:
    """The beliefs that the fit integrated out but new rows need, and the draws' log weights.

    Their errors were drawn from the prior, so each draw is weighted by how well its error explains
    the one choice that the fit saw. The last column has the equal weights of every other belief.
    """
    old = fit.problem.decisions
    positions = np.flatnonzero(~is_new)
    beliefs = np.asarray(whole.problem.decisions.belief[positions])
    was_lone = old.belief >= fit.target.model.beliefs.num_drawn
    (rows,) = np.nonzero(was_lone & (beliefs < whole.target.model.beliefs.num_drawn))
    log_weights = np.zeros((len(fit.draws["theta"]), len(rows) + 1))

    def log_chances(of: Fit, at: np.ndarray) -> np.ndarray:
        table = of.problem.decisions.take(at)
        return predictive.predictions(of.target, of.draws, table, None).log_likelihoods["choices"]

    if len(rows):
        log_weights[:, :-1] = log_chances(whole, positions[rows]) - log_chances(fit, rows)
    return beliefs[rows], log_weights - logsumexp(log_weights, axis=0)


def _rewards(whole: Fit, is_new: Bool[np.ndarray, " N"]) -> Float[np.ndarray, " N"] | None:
    """The log density of the reward of each decision that is new and has one, and else NaN."""
    problem = whole.problem
    is_recorded = ~np.isnan(np.concatenate([log.rewards for log in problem.demos]))
    (wanted,) = np.nonzero(is_new[is_recorded])
    if not len(wanted):
        return None
    # A whole model may read the logs by itself, and then scores every row.
    pulls = problem.rows if whole.target.is_whole else problem.rows.take(wanted)
    total = np.array(-np.inf)
    for piece in predictive.row_by_row(whole.target, whole.draws, None, pulls):
        terms = piece.log_likelihoods.get("rewards")
        if terms is None or terms.shape[1:] != (len(pulls.arms),):
            return None
        total = np.logaddexp(total, logsumexp(terms, axis=0))
    total -= np.log(len(whole.draws["theta"]))
    found = np.full(len(is_new), np.nan)
    found[is_new & is_recorded] = total[wanted] if whole.target.is_whole else total
    return found
