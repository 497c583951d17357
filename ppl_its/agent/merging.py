"""Bringing replicas of one agent together, with the same result in any order and grouping."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from ppl_its.agent.arms import Arms, extended, merged_arms
from ppl_its.agent.book import PENDING, Book, Columns, keys_of
from ppl_its.agent.experience import Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.units import Tally
from ppl_its.errors import InputError
from ppl_its.inference.rewards import Places
from ppl_its.problem import Bandit, Demonstrations, Expert
from ppl_its.problem.bandit import arm_labels, theta_labels
from ppl_its.problem.names import Name

# The columns that come from the replica that knows the outcome. The rest are the decision's.
_OF_THE_OUTCOME = {
    "played",
    "reward",
    "standing",
    "delay",
    "teller",
    "told",
    "archived",
    "features",
}


def with_arms(experience: Experience, arms: Arms) -> Experience:
    """A replica whose data are laid out for `arms`, which has all of its own."""
    if [x.name for x in experience.arms.added] == [x.name for x in arms.added]:
        return replace(experience.replica(), arms=arms)
    places = _places(experience.arms.bandit, arms.bandit)
    logs = (
        batch._replace(demos=tuple(_moved_log(log, places) for log in batch.demos))
        for batch in experience.logs
    )
    archive = experience.archive
    if archive.tally is not None:
        columns = (np.bincount(places.arms, x, places.num_arms) for x in archive.tally)
        archive = archive._replace(tally=Tally(*columns))
    return replace(
        experience,
        arms=arms,
        logs=tuple(logs),
        archive=archive._replace(rewards=archive.rewards.relabelled(places)),
        decisions=_moved_book(experience.decisions, places),
        updates=_moved_book(experience.updates, places),
        told=dict(experience.told),
    )


def merged(replicas: Sequence[Experience]) -> Experience:
    for number, other in enumerate(replicas):
        if other.origin != replicas[0].origin:
            raise InputError(
                f"agents 0 and {number} have different origins; only replicas of one can merge"
            )
    arms = merged_arms([x.arms for x in replicas])
    replicas = [with_arms(x, arms) for x in replicas]
    # Sums cannot be taken apart, so one archive must serve for all.
    fit = [x for x in replicas if all(_archive_serves(x, other) for other in replicas)]
    if not fit:
        raise InputError(
            "these replicas have each learned outcomes of decisions that they no longer keep; "
            "merge them more often, or raise max_decisions"
        )
    base = max(fit, key=lambda x: (x.archive.size, -len(x.decisions), x.archive.tick))
    decisions = _union(base.decisions, [x.decisions for x in replicas], arms)
    updates = _union(base.updates, [x.updates for x in replicas], arms)

    # Each row's age is the number of rows after it, from all the replicas.
    times = np.concatenate([decisions["time"], updates["time"]])
    first_tick = decisions.total + updates.total - len(times) + 1.0
    ticks = first_tick + times.argsort(kind="stable").argsort()
    decisions["tick"][:] = ticks[: len(decisions)]
    updates["tick"][:] = ticks[len(decisions) :]
    return replace(
        base,
        logs=_all_logs(base, replicas),
        decisions=decisions,
        updates=updates,
        told=_highest(x.told for x in replicas),
        silence=_largest(x.silence for x in replicas),
        expiry=_largest(x.expiry for x in replicas),
        wait=_largest(x.wait for x in replicas),
        heard=max(x.heard for x in replicas),
    )


def _all_logs(base: Experience, replicas: Sequence[Experience]) -> tuple[LogBatch, ...]:
    """Each batch and each row with an id once, as of the first time that a replica was given it."""
    later = [batch for replica in replicas for batch in replica.logs[1:]]
    found = {base.logs[0].name: base.logs[0]}
    for batch in sorted(later, key=lambda x: (x.time, x.name)):
        if batch.name not in found:
            found[batch.name] = batch.unseen(list(found.values()), base.arms.bandit)
    return tuple(found.values())


def _largest(values: Iterable[float | None]) -> float | None:
    return max((x for x in values if x is not None), default=None)


def _highest(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sorted(item for each in counts for item in each.items()))


def _looked_up(counts: Mapping[str, int], names: np.ndarray) -> np.ndarray:
    return pd.Series(names, dtype=object).map(counts).fillna(0).to_numpy()


def _was_dropped(ours: Book, theirs: Book) -> Bool[np.ndarray, " n"]:
    """Which of their rows our book has had, and no longer keeps."""
    had = theirs["number"] < _looked_up(ours.written, theirs["writer"])
    return had & ~_keys(theirs).isin(_keys(ours))


def _keys(rows: Book | Columns) -> pd.Index:
    if "id" in rows:
        return pd.Index(keys_of(rows["id"]), object)
    return pd.Index(list(map("{}-{}".format, rows["writer"], rows["number"])), object)


def _archive_serves(base: Experience, other: Experience) -> bool:
    """Whether `base` knows all that `other` does of the decisions that either has dropped."""
    if any(call > base.told.get(teller, 0) for teller, call in other.archive.told.items()):
        return False
    book = other.decisions
    is_news = book["told"] > _looked_up(base.told, book["teller"])
    return not (is_news.any() and (is_news & _was_dropped(base.decisions, book)).any())


def _union(base: Book, books: Sequence[Book], arms: Arms) -> Book:
    """Each row once, in the order of time, with the outcome of the highest standing."""
    parts = [book.rows(~_was_dropped(base, book)) for book in books]
    has_features = any("features" in part for part in parts)
    for book, part in zip(books, parts, strict=True):
        part["archived"] &= book is base
        if has_features and "features" not in part:
            part["features"] = arms.features_of(part["played"])
    rows = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    same, keys = _keys(rows).factorize(sort=True)
    writers = pd.factorize(rows["writer"], sort=True)[0]
    tellers = pd.factorize(rows["teller"], sort=True)[0]

    def first_by(*order: np.ndarray) -> np.ndarray:
        """For each key, the copy that comes first."""
        ranked = np.lexsort((*order[::-1], same))
        return ranked[np.searchsorted(same[ranked], np.arange(len(keys)))]

    made = first_by(rows["time"], writers)
    told = first_by(~rows["archived"], -rows["standing"], tellers, rows["told"])
    _require_agreement(rows, keys[same], made[same], told[same])
    order = np.lexsort((rows["number"][made], writers[made], rows["time"][made]))
    columns = {k: x[(told if k in _OF_THE_OUTCOME else made)[order]] for k, x in rows.items()}
    return Book(base.defaults, columns, _highest(book.written for book in books))


def _require_agreement(rows: Columns, keys: pd.Index, made: np.ndarray, told: np.ndarray) -> None:
    """`made` and `told` are for each row the copy whose decision stands, and whose outcome does."""
    standing = rows["standing"]
    is_rival = (standing != PENDING) & (standing >= standing[told])
    differs = (rows["reward"] != rows["reward"][told]) | (rows["played"] != rows["played"][told])
    if (clash := is_rival & differs).any():
        at = clash.argmax()
        raise InputError(
            f"the decision {keys[at]!r} already has the reward {rows['reward'][told[at]]:g} in one "
            "replica, and another outcome in another; give one of them the right one, by "
            "observe(..., replace=True)"
        )
    if "arm" in rows and (clash := rows["arm"] != rows["arm"][made]).any():
        raise InputError(
            f"two replicas chose different arms under the id {keys[clash.argmax()]!r}; send "
            "a retried request to the replica that first had it"
        )


def _places(old: Bandit, new: Bandit) -> Places:
    def among(labels: list[Name], more: list[Name]) -> np.ndarray:
        return pd.Index(more, object).get_indexer(pd.Index(labels, object))

    assert old.num_arms and new.num_arms
    arms = among(arm_labels(old, old.num_arms), arm_labels(new, new.num_arms))
    if old.is_independent and new.is_independent:
        return Places(new, arms, arms)
    if old.feature_names and new.feature_names:
        return Places(new, arms, among(theta_labels(old), theta_labels(new)))
    return Places(new, arms, np.arange(old.dim))


def _moved_book(book: Book, places: Places) -> Book:
    columns = book.rows()
    columns["played"] = places.arms[columns["played"]]
    if "arm" in columns:
        columns["arm"] = places.arms[columns["arm"]]
        columns["num_arms"] = np.maximum.accumulate(places.arms)[columns["num_arms"] - 1] + 1
    if "features" in columns:
        columns["features"] = places.features(columns["features"])
    return book.with_rows(columns)


def _moved_log(log: Demonstrations, places: Places) -> Demonstrations:
    offered = np.zeros((len(log), places.num_arms), bool)
    offered[:, places.arms] = True if log.available is None else log.available
    features = None
    if log.features is not None:
        features = np.zeros((*offered.shape, places.bandit.num_features))
        features[:, places.arms] = places.features(log.features)
    expert = _moved_expert(log.expert, places)
    return replace(log, expert=expert, available=offered, features=features)


def _moved_expert(expert: Expert, places: Places) -> Expert:
    dim = places.bandit.dim
    cov = np.asarray(expert.belief_cov)
    if cov.ndim:
        variance = (cov if cov.ndim == 1 else cov.diagonal()).mean()
        for _ in range(dim - len(places.entries)):
            cov = extended(cov, variance)
        expert = replace(expert, belief_cov=cov[np.ix_(*[places.entry_order] * cov.ndim)])
    if expert.lean is not None:
        expert = replace(expert, lean=np.bincount(places.entries, np.asarray(expert.lean), dim))
    return expert
