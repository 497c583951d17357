"""The policy to be evaluated, as its chance of playing each arm at each of a log's decisions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppl_its.agent.agent import Agent
from ppl_its.errors import InputError
from ppl_its.evaluation.option_values import chances_of_being_best, task_positions
from ppl_its.evaluation.seen import has_seen, is_own_journal
from ppl_its.io import Encoding, Log
from ppl_its.io.other_logs import recoded
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import spread
from ppl_its.problem import Bandit, Demonstrations, Problem, checks, limits
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.logs import written_out
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import counted, listed, quoted

Policy: TypeAlias = ArrayLike | pd.DataFrame | Posterior | Agent
INFORMED = "informed"
_DRAWS = 1000


class TargetPolicy(NamedTuple):
    chances: np.ndarray  # (N, K); a row of zeros where the policy has nothing to play
    doubts: list[str]
    unsettled: float = 0.0  # see `Scored`


def is_informed(log: Log, policy: Policy) -> bool:
    if not (isinstance(policy, str) and policy == INFORMED):
        return False
    if INFORMED in log.arms:
        raise InputError(f"an arm is called '{INFORMED}' too; rename it")
    return True


def encoding_of(policy: Policy) -> Encoding | None:
    """That of the log from which a policy was learned, if it is known."""
    if isinstance(policy, Posterior):
        return getattr(policy.problem.bandit, "encoding", None)
    return policy._encoding if isinstance(policy, Agent) else None


def target_of(log: Log, policy: Policy) -> TargetPolicy:
    """Of any policy that is given, and not learned here."""
    if isinstance(policy, Posterior | Agent):
        return _of_learner(log, policy)
    offered = offered_in(log)
    if isinstance(policy, str | Real):
        if (name := as_name(policy)) not in log.arms:
            raise InputError(
                f"the policy {quoted(name)} is neither '{INFORMED}' nor an arm; the arms are "
                + listed(log.arms)
            )
        return TargetPolicy(1.0 * offered * (np.array(log.arms) == name), [])
    axes = [None] * isinstance(policy, pd.DataFrame) + [log.arms]
    chances, played = (
        checks.floats(aligned(policy, "policy", *axes), "policy"),
        log.decisions.played,
    )
    data = log.decisions
    if data.schema.layout == "wide" and chances.shape == (data.rows.max() + 1, len(log.arms)):
        chances = chances[data.rows]  # A total is two rows, and a count of 0 is none.
    elif chances.shape == (played.sum(), len(log.arms)):  # One row for each ranking.
        chances = chances[np.maximum(np.cumsum(played) - 1, 0)]
    if chances.shape not in (offered.shape, offered.shape[1:]):
        raise InputError(
            f"policy has shape {chances.shape}, but the log needs ({played.sum()}, {len(log.arms)})"
            ": for each decision, a chance for each of log.arms"
        )
    chances = np.broadcast_to(chances, offered.shape)
    faults = {
        "must be at least 0, and add up to 1": (chances < 0).any(1)
        | (abs(chances.sum(1) - 1) > 1e-4),
        "must be 0 for an arm that was not on offer": (chances * ~offered).any(1),
    }
    for rule, rows in faults.items():
        if (rows & played).any():
            row = (rows[played]).argmax()
            raise InputError(f"policy, row {row}: the chances {rule}")
    return TargetPolicy(chances, [])


def cross_fitted(
    log: Log,
    bandit: Bandit,
    demos: Sequence[Demonstrations],
    folds: int,
    seed: int,
    fit: Callable[[list[Demonstrations]], Posterior],
) -> TargetPolicy:
    """Thompson sampling at each decision, from a fit to the folds that do not hold it."""
    data, rng = log.decisions, np.random.default_rng(seed)
    _, first, decision = np.unique(data.decision, return_index=True, return_inverse=True)
    if (size := data.counts[first].sum()) < folds:
        raise InputError(f"{counted(size, 'decision')} cannot fill {folds} folds")
    # Dealt out expert by expert, so that every fit knows them all.
    keys = [] if data.tasks is None else [pd.factorize(data.tasks[first])[0]]  # And so for tasks.
    order = np.lexsort((rng.random(len(first)), data.expert[first], *keys))
    parts = np.eye(folds, dtype=int)[np.argsort(order) % folds]
    many = data.counts[first] > 1  # Such a row's decisions go to the folds one by one.
    parts[many] = rng.multinomial(data.counts[first][many], np.full(folds, 1 / folds))
    problem, offered = Problem.of(bandit, list(demos), across_tasks=True), offered_in(log)
    chances, worst = np.zeros(offered.shape), 1.0
    for part in parts[decision].T:
        held, left = part > 0, [(data.counts[first][decision] - part)[x] for x in data.by_expert()]
        kept = list(problem.with_decisions(list(map(np.flatnonzero, left))).demos)
        if problem.is_counted:
            kept = [replace(one, counts=x[x > 0]) for one, x in zip(kept, left, strict=True)]
        posterior = fit(kept)
        features = log.encoding.features(data.options.take(np.flatnonzero(held)))
        share = (part / data.counts[first][decision])[held, None]
        tasks = None if data.tasks is None else data.tasks[held]
        chances[held] += share * _thompson(posterior, features, offered[held], tasks, new=True)
        worst = np.fmax(worst, posterior.diagnostics.max_rhat)
    doubts = [
        f"The fit to one set of folds is far from converged (R-hat {worst:.2f}), so the policy "
        "that was judged may not be the one that the log teaches. Take more draws."
    ] * bool(worst > 1.2)
    return TargetPolicy(chances, doubts, unsettled(chances, offered))


def unsettled(chances: np.ndarray, offered: np.ndarray) -> float:
    """0 if Thompson sampling is sure of the best arm everywhere, and 1 if it follows noise.

    Between two equal arms its chance is uniform, and it mixes 2/3 as much as random play does.
    """
    most = 2 / 3 * (1 - 1 / offered.sum(1)).sum()
    return min(1.0, float((1 - (chances**2).sum(1)).sum() / most)) if most else 0.0


def offered_in(log: Log) -> np.ndarray:
    available = log.decisions.options.available
    return np.ones((len(log), len(log.arms)), bool) if available is None else available


def _thompson(
    posterior: Posterior,
    features: np.ndarray | None,
    offered: np.ndarray,
    tasks: Any,
    *,
    new: bool = False,
) -> np.ndarray:
    """With `new`, a task that the fit lacks is like any of its own, and else it is refused."""
    draws, problem = posterior.values[spread(len(posterior.values), _DRAWS)], posterior.problem
    if new and problem.tasks is not None:
        each = np.arange(len(draws))
        unknown = draws.theta[each, each % len(problem.tasks.names)][:, None]
        draws = replace(draws, theta=np.concatenate([draws.theta, unknown], axis=1))
        places: Any = pd.Index(problem.tasks.names).get_indexer(tasks)
    else:
        places = task_positions(posterior, tasks)
    return chances_of_being_best(draws, problem.bandit, features, offered, places)


def _of_learner(log: Log, policy: Posterior | Agent) -> TargetPolicy:
    problem = policy._memory.problem if isinstance(policy, Agent) else policy.problem
    bandit, options, encoding = problem.bandit, log.decisions.options, encoding_of(policy)
    names = list(map(as_name, arm_labels(bandit, bandit.num_arms or len(log.arms))))
    if bandit.names is None and len(names) == len(log.arms) and set(names) != set(log.arms):
        names = list(log.arms)
    places = pd.Index(log.arms).get_indexer(names)
    if (places < 0).all():
        raise InputError(f"the policy's arms are {listed(names)}, and the log's {listed(log.arms)}")
    doubts = [
        f"The log has no {listed(np.array(names)[places < 0])}, so the policy is judged as if it "
        "could play only the log's arms."
    ] * bool((places < 0).any())
    offered = offered_in(log)[:, places] & (places >= 0)
    (rows,) = np.nonzero(offered.any(1))
    options, offered = options.take(rows), offered[rows]
    features = None
    if bandit.actions is None and encoding is not None:
        features = recoded(encoding.coding, options, places, offered, "the policy")
    elif bandit.actions is None:
        features = _own_features(log, problem)[rows][:, places]
    if isinstance(policy, Posterior):
        tasks = log.decisions.tasks
        found = _thompson(policy, features, offered, None if tasks is None else tasks[rows])
    else:
        available = None if offered.all() else offered
        found = policy._chances(features, available, count=len(rows))
    chances = np.zeros((len(log), len(log.arms)))
    chances[np.ix_(rows, places[places >= 0])] = found[:, places >= 0]
    if _has_seen(policy, problem, log, names, rows, features):
        doubts.append(
            "The policy has learned from this log, so its luck on these rows counts as skill and "
            f"the estimates are too high. Use a newer log, or the policy '{INFORMED}'."
        )
    return TargetPolicy(chances, doubts)


def _own_features(log: Log, problem: Problem) -> np.ndarray:
    """The log's features, for a bandit made by hand, if that was fitted to features coded alike."""
    features = log.encoding.features(log.decisions.options)
    fitted = [x.features for x in (*problem.demos, problem.history) if x is not None and len(x)]
    if features is not None and fitted and problem.bandit.names in (None, log.arms):
        rows = {row.tobytes() for row in features.reshape(-1, features.shape[-1])}
        samples = (x[:20].reshape(-1, x.shape[-1]) for x in fitted)
        if all(row.tobytes() in rows for sample in samples for row in sample):
            return features
    raise InputError(
        "the policy's bandit does not come from a log's bandit(), so how it turns columns into "
        "features is unknown; give its chances as an array of shape (decisions, arms)"
    )


def _has_seen(
    policy: Posterior | Agent,
    problem: Problem,
    log: Log,
    names: list[str],
    rows: np.ndarray,
    features: np.ndarray | None,
) -> bool:
    """`names` are the policy's arms, and `features` its coding of the log's `rows`."""
    data, known = log.decisions, problem.rows
    arms = np.array(log.arms, object)[data.chosen[rows]]
    learned = pd.DataFrame({"arm": np.array(names, object)[known.arms], "reward": known.rewards})
    judged = pd.DataFrame(
        {"arm": arms, "reward": data.rewards[rows], "propensity": data.propensities[rows]}
    )
    if features is not None and known.features is not None:
        played = features[np.arange(len(rows)), pd.Index(names).get_indexer(arms)]
        for table, x in ((learned, known.features), (judged, played)):
            table["features"] = pd.util.hash_pandas_object(pd.DataFrame(x.round(9) + 0.0), False)
    # A fit holds each expert's rows in turn.
    order = np.argsort(data.expert[rows], kind="stable")
    order = order[~np.isnan(data.rewards[rows][order])]
    judged = judged.iloc[order[written_out(data.counts[rows][order], limits.MAX_WRITTEN_OUT)]]
    if known.weights is not None:
        learned = learned.iloc[written_out(known.weights.astype(int), limits.MAX_WRITTEN_OUT)]
    if isinstance(policy, Posterior):
        return has_seen(learned, judged)
    book = policy._experience.updates
    told = pd.DataFrame({"arm": np.array(names, object)[book["played"]], "reward": book["reward"]})
    seen = has_seen(learned, judged) or has_seen(told, judged)
    return seen or is_own_journal(policy.journal(), judged)
