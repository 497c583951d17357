"""The decisions that an agent has made and the outcomes that it has taken, up to a limit.

Each copy of an agent writes under a random name of its own, and numbers what it writes. So an id is
unique among replicas, and two of them can tell what the other has not seen.
"""

import secrets
import time
from bisect import bisect_right, insort
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.problem import Rows

ARM, PROPENSITY, REWARD = range(3)
MAX_DECISIONS = 100_000
_first = attrgetter("first")


@dataclass(slots=True, eq=False)
class Batch:
    """The decisions or the outcomes of one call."""

    writer: str
    first: int  # the number of its first row
    numbers: np.ndarray  # (n, 3): by `ARM`, `PROPENSITY` and `REWARD`, which is NaN until it comes
    features: np.ndarray | None  # (n, d), of the arms played
    time: float = 0.0
    num_arms: int = 0
    columns: tuple[Any, ...] = ()
    cells: np.ndarray | None = None  # the raw rows that the decisions were made on

    def ids(self) -> list[str]:
        return [f"{self.writer}-{n}" for n in range(self.first, self.first + len(self.numbers))]

    def copy(self) -> "Batch":
        return replace(self, numbers=self.numbers.copy())


# Some rows of a batch, and their rewards.
Outcomes = list[tuple[Batch, Any, Any]]


class Book:
    """Batches, oldest first, and how many rows each writer has ever added."""

    def __init__(self, batches: Any = (), counts: dict[str, int] | None = None) -> None:
        self.batches: deque[Batch] = deque()
        self.counts, self.size = dict(counts or {}), 0
        self._by_writer: dict[str, list[Batch]] = {}
        for batch in batches:
            self.add(batch)

    def add(self, batch: Batch) -> None:
        self.batches.append(batch)
        insort(self._by_writer.setdefault(batch.writer, []), batch, key=_first)
        end, self.size = batch.first + len(batch.numbers), self.size + len(batch.numbers)
        self.counts[batch.writer] = max(end, self.counts.get(batch.writer, 0))

    def trim(self, limit: int) -> int:
        """Drop the oldest batches, but never the last. Returns how many outcomes were awaited."""
        lost = 0
        while self.size > limit and len(self.batches) > 1:
            batch = self.batches.popleft()
            self._by_writer[batch.writer].remove(batch)
            self.size -= len(batch.numbers)
            lost += int(np.isnan(batch.numbers[:, REWARD]).sum())
        return lost

    def find(self, writer: str, number: int) -> Batch | None:
        batches = self._by_writer.get(writer, [])
        at = bisect_right(batches, number, key=_first) - 1
        return (
            batches[at]
            if at >= 0 and number < batches[at].first + len(batches[at].numbers)
            else None
        )

    def unseen(self, other: "Book") -> list[Batch]:
        return [x for x in other.batches if x.first >= self.counts.get(x.writer, 0)]

    def can_follow(self, other: "Book") -> bool:
        """Whether `other` still holds all that this one lacks."""
        lacking = sum(max(0, n - self.counts.get(writer, 0)) for writer, n in other.counts.items())
        return lacking == sum(len(batch.numbers) for batch in self.unseen(other))

    def copy(self) -> "Book":
        return Book(map(Batch.copy, self.batches), self.counts)


def _name() -> str:
    return f"d{secrets.token_hex(6)}"  # A letter keeps a spreadsheet from reading it as a number.


@dataclass(eq=False)
class Ledger:
    limit: int = MAX_DECISIONS
    origin: str = field(default_factory=_name)  # the same for all replicas of one agent
    decisions: Book = field(default_factory=Book)
    updates: Book = field(default_factory=Book)  # outcomes that came without a decision's id
    # Only a replica keeps its updates. The first agent has no need to, as the others merge into it.
    is_replica: bool = False
    writer: str = field(default_factory=_name)
    lost: int = 0  # decisions that were dropped before their outcome came

    def replica(self) -> "Ledger":
        books = self.decisions.copy(), self.updates.copy()
        return Ledger(self.limit, self.origin, *books, is_replica=True)

    def decided(self, arms: np.ndarray, propensities: np.ndarray, **about: Any) -> Batch:
        numbers = np.column_stack([arms, propensities, np.full(len(arms), np.nan)])
        first = self.decisions.counts.get(self.writer, 0)
        self.decisions.add(batch := Batch(self.writer, first, numbers, time=time.time(), **about))
        return batch

    def updated(self, rows: Rows) -> None:
        first = self.updates.counts.get(self.writer, 0)
        self.updates.counts[self.writer] = first + len(rows.arms)
        if self.is_replica and len(rows.arms):
            numbers = np.column_stack([rows.arms, 0 * rows.arms, rows.rewards])
            self.updates.add(Batch(self.writer, first, numbers, rows.features))
            self.updates.trim(self.limit)

    def trim(self) -> list[str]:
        """Keep to the limit. Warns each time that the outcomes lost by that have doubled."""
        before, self.lost = self.lost, self.lost + self.decisions.trim(self.limit)
        self.updates.trim(self.limit)
        if self.lost.bit_length() == before.bit_length():
            return []
        return [
            f"{self.lost:,} decisions were dropped before their outcome came, since the agent "
            f"keeps only {self.limit:,}. If silence means no reward, call expire; else raise "
            "max_decisions."
        ]

    def match(self, ids: list[Any], rewards: np.ndarray) -> Outcomes:
        """The outcomes that are new. It raises for an unknown id or a contradiction."""
        found: dict[Batch, dict[int, float]] = {}
        for name, reward in zip(ids, rewards.tolist(), strict=True):
            writer, _, digits = str(name).strip().partition("-")
            number = int(digits) if digits.isdecimal() else -1
            if (batch := self.decisions.find(writer, number)) is None:
                dropped = 0 <= number < self.decisions.counts.get(writer, 0)
                why = (
                    f"is older than the {self.limit:,} that this agent keeps"
                    if dropped
                    else "is unknown to this agent"
                )
                raise InputError(f"the decision {name!r} {why}; nothing was observed")
            new, row = found.setdefault(batch, {}), number - batch.first
            earlier = new.get(row, batch.numbers[row, REWARD])
            if earlier != earlier:
                new[row] = reward
            elif earlier != reward:
                raise InputError(
                    f"the decision {name!r} already has the reward {earlier:g}, and now "
                    f"{reward:g}; nothing was observed"
                )
        return [(batch, list(new), list(new.values())) for batch, new in found.items() if new]

    def awaited(self, before: float, reward: float) -> Outcomes:
        """`reward` for each decision that was made before that time, and has no outcome."""
        old = (batch for batch in self.decisions.batches if batch.time <= before)
        pairs = ((batch, np.flatnonzero(np.isnan(batch.numbers[:, REWARD]))) for batch in old)
        return [(batch, rows, np.full(len(rows), reward)) for batch, rows in pairs if len(rows)]

    def can_follow(self, other: "Ledger") -> bool:
        return self.decisions.can_follow(other.decisions) and self.updates.can_follow(other.updates)

    def follow(self, other: "Ledger") -> Outcomes:
        """Add what only `other` has. Returns the outcomes that are new here, for `settle`."""
        for batch in self.decisions.unseen(other.decisions):
            self.decisions.add(batch := batch.copy())
            batch.numbers[:, REWARD] = np.nan
        ids, rewards = [], [np.zeros(0)]
        for batch in other.decisions.batches:
            if self.decisions.find(batch.writer, batch.first):
                known = ~np.isnan(batch.numbers[:, REWARD])
                ids += np.array(batch.ids())[known].tolist()
                rewards.append(batch.numbers[known, REWARD])
        found = self.match(ids, np.concatenate(rewards))
        for batch in self.updates.unseen(other.updates):
            self.updates.add(batch := batch.copy())
            found.append((batch, slice(None), batch.numbers[:, REWARD]))
        return found

    def move_features(self, places: np.ndarray, dim: int) -> None:
        """Follow θ's entries to their `places` in a longer θ."""
        for batch in (*self.decisions.batches, *self.updates.batches):
            if batch.features is not None:
                old, batch.features = batch.features, np.zeros((len(batch.numbers), dim))
                batch.features[:, places] = old


def as_rows(outcomes: Outcomes, actions: Any) -> Rows:
    arms = [batch.numbers[rows, ARM].astype(np.int64) for batch, rows, _ in outcomes]
    features = None
    if any(batch.features is not None for batch, *_ in outcomes):
        pairs = zip(outcomes, arms, strict=True)
        features = np.concatenate(
            [
                actions[own] if x.features is None else x.features[rows]
                for (x, rows, _), own in pairs
            ]
        )
    return Rows(np.concatenate(arms), np.concatenate([x[2] for x in outcomes]), features)


def settle(outcomes: Outcomes) -> None:
    for batch, rows, rewards in outcomes:
        batch.numbers[rows, REWARD] = rewards


def book_to_data(book: Book) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What goes into a file as JSON, and what as arrays."""
    batches = [
        {name: getattr(x, name) for name in ("writer", "first", "time", "num_arms", "columns")}
        | {"size": len(x.numbers), "has_features": x.features is not None}
        | {"cells": None if x.cells is None else x.cells.tolist()}
        for x in book.batches
    ]
    arrays = {
        name: np.concatenate(parts)
        for name in ("numbers", "features")
        if (parts := [x for batch in book.batches if (x := getattr(batch, name)) is not None])
    }
    return {"counts": book.counts, "batches": batches}, arrays


def book_from_data(data: dict[str, Any], arrays: dict[str, np.ndarray]) -> Book:
    starts, batches = dict.fromkeys(arrays, 0), []

    def take(name: str, size: int) -> np.ndarray:
        starts[name] += size
        return arrays[name][starts[name] - size : starts[name]].copy()

    for entry in data["batches"]:
        size, columns, cells = entry.pop("size"), tuple(entry.pop("columns")), entry.pop("cells")
        features = take("features", size) if entry.pop("has_features") else None
        if cells is not None:
            cells = np.fromiter(chain.from_iterable(cells), object).reshape(
                len(cells), len(columns)
            )
        numbers = take("numbers", size)
        batches.append(
            Batch(**entry, numbers=numbers, features=features, columns=columns, cells=cells)
        )
    return Book(batches, data["counts"])
