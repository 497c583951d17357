"""Bringing replicas of one agent together, with the same result in any order and grouping."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent.arms import Arms, merged_arms
from ppl_its.agent.book import PENDING, Book, Columns, key_of
from ppl_its.agent.experience import Experience
from ppl_its.agent.relabelling import Relabelling
from ppl_its.errors import InputError

_BOOKS = {"decisions": "decided", "updates": "updated"}


def with_arms(experience: Experience, arms: Arms) -> Experience:
    """A replica whose data are laid out for `arms`, which has all of its own."""
    old, new = experience.arms, replace(experience.replica(), arms=arms)
    if [x.name for x in old.added] == [x.name for x in arms.added]:
        return new
    moved = Relabelling(old.bandit, arms.bandit)
    new.logs = tuple(x._replace(demos=tuple(map(moved.log, x.demos))) for x in new.logs)
    new.archive = new.archive._replace(rewards=moved.rewards(new.archive.rewards))
    for name in _BOOKS:
        book: Book = getattr(new, name)
        setattr(new, name, Book(book.defaults, moved.columns(book.rows())))
    return new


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
    counts: dict[str, Any] = {
        k: _highest(getattr(x, k) for x in replicas) for k in (*_BOOKS.values(), "told")
    }
    books = {name: _union(base, replicas, name) for name in _BOOKS}
    # Each row's age is the number of rows after it, from all the replicas.
    times = np.concatenate([book["time"] for book in books.values()])
    clock = sum(sum(counts[name].values()) for name in _BOOKS.values())
    ticks = clock - len(times) + 1.0 + times.argsort(kind="stable").argsort()
    books["decisions"]["tick"], books["updates"]["tick"] = np.split(
        ticks, [len(books["decisions"]["time"])]
    )
    later = sorted((x for each in replicas for x in each.logs[1:]), key=lambda x: (x.time, x.name))
    first_of = {x.name: x for x in reversed(later)}
    parts: dict[str, Any] = {k: Book(getattr(base, k).defaults, x) for k, x in books.items()}
    return replace(
        base,
        **parts | counts,
        logs=(base.logs[0], *(x for x in later if first_of.pop(x.name, None))),
        silence=max((x.silence for x in replicas if x.silence is not None), default=None),
    )


def _highest(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(item for each in counts for item in each.items()))


def _looked_up(counts: dict[str, int], names: np.ndarray) -> np.ndarray:
    return pd.Series(names, dtype=object).map(counts).fillna(0).to_numpy()


def _was_dropped(base: Experience, other: Experience, name: str) -> np.ndarray:
    """Which rows of one of `other`'s books `base` has had, and no longer keeps."""
    theirs, ours = getattr(other, name), getattr(base, name)
    had = theirs["number"] < _looked_up(getattr(base, _BOOKS[name]), theirs["writer"])
    return had & ~_keys(theirs, name).isin(_keys(ours, name))


def _keys(book: Any, name: str) -> pd.Index:
    if name == "decisions":
        return pd.Index(list(map(key_of, book["id"])), object)
    return pd.Index(list(map("{}-{}".format, book["writer"], book["number"])), object)


def _archive_serves(base: Experience, other: Experience) -> bool:
    """Whether `base` knows all that `other` does of the decisions that either has dropped."""
    if any(call > base.told.get(teller, 0) for teller, call in other.archive.told.items()):
        return False
    book = other.decisions
    is_news = book["told"] > _looked_up(base.told, book["teller"])
    return not (is_news.any() and (is_news & _was_dropped(base, other, "decisions")).any())


def _union(base: Experience, replicas: Sequence[Experience], name: str) -> Columns:
    """Each row once, in the order of time, with the outcome of the highest standing."""
    parts = [getattr(x, name).rows(~_was_dropped(base, x, name)) for x in replicas]
    for replica, part in zip(replicas, parts, strict=True):
        part["archived"] &= replica is base
        if "features" not in part and any("features" in other for other in parts):
            actions = base.arms.bandit.options
            empty = np.zeros((0, base.arms.bandit.dim))
            part["features"] = actions[part["played"]] if len(part["played"]) else empty
    rows = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    keys, same = _keys(rows, name).factorize(sort=True)[::-1]
    writers, tellers = (pd.factorize(rows[k], sort=True)[0] for k in ("writer", "teller"))

    def first_by(*order: np.ndarray) -> np.ndarray:
        ranked = np.lexsort((*order[::-1], same))
        return ranked[np.searchsorted(same[ranked], np.arange(len(keys)))]

    made = first_by(rows["time"], writers)
    told = first_by(~rows["archived"], -rows["standing"], tellers, rows["told"])
    standing = rows["standing"]
    rivals = (standing != PENDING) & (standing >= standing[told][same])
    differs = (rows["reward"] != rows["reward"][told][same]) | (
        rows["played"] != rows["played"][told][same]
    )
    if (clash := rivals & differs).any():
        at = clash.argmax()
        raise InputError(
            f"the decision {keys[same[at]]!r} already has the reward "
            f"{rows['reward'][told[same[at]]]:g} in one replica, and another outcome in another; "
            "give one of them the right one, by observe(..., replace=True)"
        )
    if "arm" in rows and (clash := rows["arm"] != rows["arm"][made][same]).any():
        raise InputError(
            f"two replicas chose different arms under the id {keys[same[clash.argmax()]]!r}; send "
            "a retried request to the replica that first had it"
        )
    outcome = ("played", "reward", "standing", "teller", "told", "archived", "features")
    order = np.lexsort((rows["number"][made], writers[made], rows["time"][made]))
    return {k: x[(told if k in outcome else made)[order]] for k, x in rows.items()}
