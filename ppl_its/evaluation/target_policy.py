"""The policy to be evaluated, as its chance of playing each arm at each of a log's decisions."""

from dataclasses import replace
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ppl_its.agent.agent import Agent
from ppl_its.errors import InputError
from ppl_its.evaluation.fits import Fit, chances_of_being_best, offered_in, table_rows
from ppl_its.evaluation.seen import has_seen, is_own_journal
from ppl_its.io import Encoding, Log
from ppl_its.io.encoding import LogBandit
from ppl_its.io.other_logs import recoded
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import spread
from ppl_its.problem import Bandit, Decisions, Demonstrations, Problem, checks, limits
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.logs import written_out
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import counted, listed, quoted

Policy: TypeAlias = ArrayLike | pd.DataFrame | Posterior | Agent
INFORMED = "informed"
_DRAWS = 1000


class TargetPolicy(NamedTuple):
    chances: Float[np.ndarray, "N K"]  # a row of zeros where the policy has nothing to play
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
    if isinstance(policy, Agent):
        return policy.encoding
    if isinstance(policy, Posterior) and isinstance(policy.problem.bandit, LogBandit):
        return policy.problem.bandit.encoding
    return None


def target_of(log: Log, policy: Policy) -> TargetPolicy:
    """Of any policy that is given, and not learned here."""
    if isinstance(policy, Posterior | Agent):
        return _of_learner(log, policy)
    if not isinstance(policy, str | Real):
        return TargetPolicy(_given_chances(log, policy), [])
    name = as_name(policy)
    if name not in log.arms:
        raise InputError(
            f"the policy {quoted(name)} is neither '{INFORMED}' nor an arm; the arms are "
            + listed(log.arms)
        )
    return TargetPolicy(1.0 * (offered_in(log) & (np.array(log.arms) == name)), [])


def _given_chances(log: Log, policy: ArrayLike | pd.DataFrame) -> Float[np.ndarray, "N K"]:
    axes = [None, log.arms] if isinstance(policy, pd.DataFrame) else [log.arms]
    chances = checks.floats(aligned(policy, "policy", *axes), "policy")
    data = log.decisions
    played = data.played
    offered = offered_in(log)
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
    improper = (chances < 0).any(1) | (abs(chances.sum(1) - 1) > 1e-4)
    faults = {
        "must be at least 0, and add up to 1": improper,
        "must be 0 for an arm that was not on offer": (chances * ~offered).any(1),
    }
    for rule, rows in faults.items():
        if rows[played].any():
            raise InputError(f"policy, row {rows[played].argmax()}: the chances {rule}")
    return chances


def cross_fitted(
    log: Log, bandit: Bandit, demos: list[Demonstrations], folds: int, fit: Fit, seed: int
) -> TargetPolicy:
    """Thompson sampling at each decision, from a fit to the folds that do not hold it."""
    data = log.decisions
    rng = np.random.default_rng(seed)
    parts = _dealt(log, folds, rng)
    totals = parts.sum(0)
    problem = Problem.of(bandit, demos)
    table = problem.decisions.take(table_rows(log))
    chances = np.zeros((len(log), len(log.arms)))
    worst_rhat = 1.0
    for part in parts:
        left = [(totals - part)[rows] for rows in data.by_expert()]
        kept = list(problem.with_decisions([np.flatnonzero(x) for x in left]).demos)
        if problem.is_counted:
            kept = [replace(one, counts=x[x > 0]) for one, x in zip(kept, left, strict=True)]
        posterior = fit(bandit, kept, num_chains=1)
        (held,) = np.nonzero(part)
        places = np.zeros(len(held), int)
        if data.tasks is not None and posterior.problem.tasks is not None:
            known = pd.Index(posterior.problem.tasks.names)
            places = known.get_indexer(data.tasks[held])
            # A task that lies wholly in this fold is taken to be like any of the others.
            places = np.where(places < 0, rng.integers(len(known), size=len(held)), places)
        played = _thompson(posterior, table.take(held)._replace(task=places))
        chances[held] += (part / totals)[held, None] * played
        worst_rhat = np.fmax(worst_rhat, posterior.diagnostics.max_rhat)
    doubts = []
    if worst_rhat > 1.2:
        doubts.append(
            f"The fit to one set of folds is far from converged (R-hat {worst_rhat:.2f}), so the "
            "policy that was judged may not be the one that the log teaches. Take more draws."
        )
    return TargetPolicy(chances, doubts, unsettled(chances, offered_in(log)))


def _dealt(log: Log, folds: int, rng: np.random.Generator) -> Int[np.ndarray, "folds N"]:
    """How many of the decisions that a row stands for go to each fold. A ranking stays whole."""
    data = log.decisions
    _, first, decision = np.unique(data.decision, return_index=True, return_inverse=True)
    counts = data.counts[first]
    if counts.sum() < folds:
        raise InputError(f"{counted(counts.sum(), 'decision')} cannot fill {folds} folds")
    # Task by task and expert by expert, so that every fit knows them all.
    keys = [rng.random(len(first)), data.expert[first]]
    if data.tasks is not None:
        keys.append(pd.factorize(data.tasks[first])[0])
    parts = np.eye(folds, dtype=int)[np.argsort(np.lexsort(keys)) % folds]
    many = counts > 1
    parts[many] = rng.multinomial(counts[many], np.full(folds, 1 / folds))
    return parts[decision].T


def unsettled(chances: Float[np.ndarray, "N K"], offered: Bool[np.ndarray, "N K"]) -> float:
    """0 if Thompson sampling is sure of the best arm everywhere, and 1 if it follows noise.

    Between two equal arms its chance is uniform, and it mixes 2/3 as much as random play does.
    """
    most = 2 / 3 * (1 - 1 / offered.sum(1)).sum()
    return min(1.0, float((1 - (chances**2).sum(1)).sum() / most)) if most else 0.0


def _thompson(posterior: Posterior, table: Decisions) -> Float[np.ndarray, "N K"]:
    return chances_of_being_best(posterior.values[spread(len(posterior.values), _DRAWS)], table)


def _of_learner(log: Log, policy: Posterior | Agent) -> TargetPolicy:
    bandit = policy.problem.bandit
    names = list(map(as_name, arm_labels(bandit, bandit.num_arms or len(log.arms))))
    if bandit.names is None and len(names) == len(log.arms) and set(names) != set(log.arms):
        names = list(log.arms)
    places = pd.Index(log.arms).get_indexer(names)
    shared = places >= 0
    if not shared.any():
        raise InputError(f"the policy's arms are {listed(names)}, and the log's {listed(log.arms)}")
    doubts = []
    if not shared.all():
        doubts.append(
            f"The log has no {listed(np.array(names)[~shared])}, so the policy is judged as if it "
            "could play only the log's arms."
        )
    offered = offered_in(log)[:, places] & shared
    (rows,) = np.nonzero(offered.any(1))
    offered = offered[rows]

    features = None
    encoding = encoding_of(policy)
    if bandit.actions is None and encoding is not None:
        options = log.decisions.options.take(rows)
        features = recoded(encoding, options, places, offered, "the policy")
    elif bandit.actions is None:
        features = _own_features(log, policy.problem)[rows][:, places]
    if isinstance(policy, Agent):
        available = None if offered.all() else offered
        found = policy.chances(len(rows), features=features, available=available)
    else:
        tasks = nobody = np.zeros(len(rows), int)
        if policy.problem.tasks is not None:
            if log.decisions.tasks is None:
                raise InputError(
                    "the fit has several tasks, so read the log with its `task_column`"
                )
            tasks = policy.problem.tasks.positions(log.decisions.tasks[rows])
        arms = bandit.options if features is None else features
        assert arms is not None
        found = _thompson(policy, Decisions(nobody, tasks, nobody, arms, offered))
    chances = np.zeros((len(log), len(log.arms)))
    chances[np.ix_(rows, places[shared])] = found[:, shared]

    if _has_seen(policy, names, _rewarded(log, rows, names, features)):
        doubts.append(
            "The policy has learned from this log, so its luck on these rows counts as skill and "
            f"the estimates are too high. Use a newer log, or the policy '{INFORMED}'."
        )
    return TargetPolicy(chances, doubts)


def _own_features(log: Log, problem: Problem) -> Float[np.ndarray, "N K d"]:
    """The log's features, for a bandit made by hand, if that was fitted to features coded alike."""
    features = log.encoding.features(log.decisions.options)
    logs = [x for x in (*problem.demos, problem.history) if x is not None and len(x)]
    fitted = [x.features for x in logs if x.features is not None]
    if features is not None and fitted and problem.bandit.names in (None, log.arms):
        rows = {row.tobytes() for row in features.reshape(-1, features.shape[-1])}
        samples = (x[:20].reshape(-1, x.shape[-1]) for x in fitted)
        if all(row.tobytes() in rows for sample in samples for row in sample):
            return features
    raise InputError(
        "the policy's bandit does not come from a log's bandit(), so how it turns columns into "
        "features is unknown; give its chances as an array of shape (decisions, arms)"
    )


def _rewarded(
    log: Log,
    rows: Int[np.ndarray, " n"],
    names: list[str],
    features: Float[np.ndarray, "n K d"] | None,
) -> pd.DataFrame:
    """A row for each reward in `rows`, as a fit with the arms `names` would hold them."""
    data = log.decisions.take(rows)
    arms = np.array(log.arms, object)[data.chosen]
    table = pd.DataFrame({"arm": arms, "reward": data.rewards, "propensity": data.propensities})
    if features is not None:
        table["features"] = _hashes(
            features[np.arange(len(rows)), pd.Index(names).get_indexer(arms)]
        )
    order = np.concatenate(data.by_expert())
    order = order[~np.isnan(data.rewards[order])]
    return table.iloc[order[written_out(data.counts[order], limits.MAX_WRITTEN_OUT)]]


def _has_seen(policy: Posterior | Agent, names: list[str], judged: pd.DataFrame) -> bool:
    known = policy.problem.rows
    learned = pd.DataFrame({"arm": np.array(names, object)[known.arms], "reward": known.rewards})
    if known.features is not None:
        learned["features"] = _hashes(np.asarray(known.features))
    if known.weights is not None:
        learned = learned.iloc[written_out(np.asarray(known.weights, int), limits.MAX_WRITTEN_OUT)]
    if has_seen(learned, judged):
        return True
    if not isinstance(policy, Agent):
        return False
    labels = arm_labels(policy.problem.bandit, len(names))
    told = policy.updates()
    told["arm"] = np.array(names, object)[pd.Index(labels).get_indexer(told.arm)]
    return has_seen(told, judged) or is_own_journal(policy.journal(), judged)


def _hashes(features: Float[np.ndarray, "n d"]) -> pd.Series:
    rounded = features.round(9) + 0.0  # The sum turns −0 into 0.
    return pd.util.hash_pandas_object(pd.DataFrame(rounded), index=False)
