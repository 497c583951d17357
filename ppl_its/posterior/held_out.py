"""How well a fit predicts choices and rewards that it has not seen.

The model is run on the fitted logs with the new rows added. The fit's draws give it their values,
and whatever is new to it, such as an expert or a task, is drawn given each of them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float, Int
from scipy.special import logsumexp

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_like
from ppl_its.model.spec import Beliefs, Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.axes import PER_EXPERT
from ppl_its.posterior.predictive import Arrays
from ppl_its.posterior.tables import spread
from ppl_its.problem import Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.names import POLICY, Name
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.runtime.text import listed

# A log with very many different sets of options, or beliefs, is scored with fewer draws.
_WORK = 200_000_000
_FEWEST_DRAWS = 400

Experts = Expert | Mapping[str, Expert] | None


@runtime_checkable
class Translatable(Protocol):
    """A `Log`, which can state itself in the terms of a fit."""

    def demos_for(
        self, problem: Problem, expert: Experts
    ) -> tuple[list[Demonstrations], Int[np.ndarray, " N"]]:
        """Its decisions, and each one's place in the log."""


@runtime_checkable
class Reading(Protocol):
    """A log's bandit, which can read another table as that log was read."""

    def read(self, source: object) -> Translatable: ...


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
            if not isinstance(fitted.bandit, Reading):
                raise InputError(
                    "the fit's bandit does not come from a log's bandit(), so it cannot read a "
                    "table; give what read_log returns, or Demonstrations"
                )
            log = fitted.bandit.read(log)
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
    parts: dict[Name, list[tuple[Problem, int]]] = {name: [] for name in experts}
    for problem in (fitted, new):
        for j, name in enumerate(problem.expert_names):
            parts[name].append((problem, j))
    demos = [
        replace(_joined(fitted, parts[name]), name=name, expert=experts[name]) for name in parts
    ]
    ends = dict(zip(parts, np.cumsum([len(log) for log in demos]), strict=True))
    rows = [
        np.arange(ends[name] - len(log), ends[name])
        for name, log in zip(new.expert_names, new.demos, strict=True)
    ]
    both = Problem.of(fitted.bandit, demos, fitted.history, is_record=fitted.tasks is not None)
    return both, np.concatenate(rows)


def _joined(fitted: Problem, parts: list[tuple[Problem, int]]) -> Demonstrations:
    """One log from several, each of which is that of an expert of some problem."""
    parts = [(problem, j) for problem, j in parts if len(problem.demos[j])]
    if not parts:
        return Demonstrations([])
    logs = [problem.demos[j] for problem, j in parts]
    options = [problem.options(j) for problem, j in parts]
    width = max(x.shape[-2] for x in options)
    chosen = np.concatenate([problem.chosen[j] for problem, j in parts])
    has_features = any(log.features is not None for log in logs)
    has_offers = has_features or any(log.available is not None for log in logs)
    offered = np.zeros((len(chosen) if has_offers else 0, width), bool)
    features = np.zeros((len(chosen) if has_features else 0, width, fitted.bandit.dim))
    start = 0
    for log, own in zip(logs, options, strict=True):
        place = np.s_[start : start + len(log), : own.shape[-2]]
        start += len(log)
        if has_offers:
            offered[place] = True if log.available is None else log.available
        if has_features:
            features[place] = own
    is_counted = any(log.counts is not None for log in logs)
    return Demonstrations(
        np.array(arm_labels(fitted.bandit, width), object)[chosen],
        np.concatenate([log.rewards for log in logs]),
        available=None if offered.all() else offered,
        features=features if has_features else None,
        counts=np.concatenate([log.repeats for log in logs]) if is_counted else None,
        tasks=_in_the_fits_spelling(fitted, logs),
    )


def _in_the_fits_spelling(fitted: Problem, logs: list[Demonstrations]) -> np.ndarray | None:
    """A log's names of tasks are text, so 7 also names the task "7"."""
    if fitted.tasks is None:
        return None
    codes, names = pd.factorize(np.concatenate([log.tasks for log in logs]))
    known = {str(name): name for name in fitted.tasks.names}
    exact = set(fitted.tasks.names)
    return np.array([x if x in exact else known.get(str(x), x) for x in names], object)[codes]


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
    moves = _Moves(fit, problem, target)
    draws = {}
    for site, shape in shapes.items():
        if (
            site in fit.draws
            and (moved := moves.of(site, fit.draws[site], shape.shape)) is not None
        ):
            draws[site] = moved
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


class _Moves:
    """Where the rows of the fit's sites lie in those of a larger problem."""

    def __init__(self, fit: Fit, problem: Problem, target: Target) -> None:
        old, new = fit.target.model, target.model
        self.tasks = np.zeros(1, int)
        if problem.tasks is not None and fit.problem.tasks is not None:
            self.tasks = problem.tasks.positions(fit.problem.tasks.names)
        self.num_tasks = problem.num_tasks
        self.people = {(old.num_experts, new.num_experts), (old.num_groups, new.num_groups)}
        self.personal = {*PER_EXPERT, "bias", *(name for x in old.experts for name in x.centres)}
        self.by_pair = {}
        if problem.tasks is not None:
            beliefs = self._found(old.beliefs, new.beliefs, of_groups=False)[
                : old.beliefs.num_drawn
            ]
            cells = self._found(old.beliefs, new.beliefs, of_groups=True)
            self.by_pair = {"error": beliefs, "belief": beliefs, "shared_error": cells}

    def _found(self, old: Beliefs, new: Beliefs, *, of_groups: bool) -> Int[np.ndarray, " B"]:
        def keys(beliefs: Beliefs, tasks: np.ndarray) -> np.ndarray:
            owner = beliefs.cell_group if of_groups else beliefs.expert
            task = beliefs.cell_task[: len(owner)] if of_groups else beliefs.task
            return np.asarray(owner, np.int64) * self.num_tasks + tasks[task]

        return pd.Index(keys(new, np.arange(self.num_tasks))).get_indexer(keys(old, self.tasks))

    def of(self, site: str, draws: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        """With NaN in the rows that are new. None for a site that cannot be matched."""
        if draws.shape[1:] == shape and site not in self.by_pair:
            return draws
        if not shape or draws.shape[2:] != shape[1:]:
            return None
        sizes = (draws.shape[1], shape[0])
        if site in self.by_pair:
            places = self.by_pair[site]
        elif sizes == (len(self.tasks), self.num_tasks) and site not in self.personal:
            places = self.tasks
        elif sizes in self.people:
            places = np.arange(draws.shape[1])
        else:  # A whole model may have a site for each row.
            return None
        moved = np.full((len(draws), *shape), np.nan)
        moved[:, places] = draws[:, : len(places)]
        return moved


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
    table = whole.problem.decisions.take(np.flatnonzero(is_new))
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
        return predictive.log_likelihoods(of.target, of.draws, table, None)["choices"]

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
