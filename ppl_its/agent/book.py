"""Decisions or outcomes in columns, oldest first. Adding or dropping one takes constant time."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ppl_its.problem.names import as_name

# An outcome's standing. Each correction adds 1, and where replicas differ the highest stands.
PENDING, PRESUMED, REPORTED = range(3)
# Each column's value until it is given one.
OUTCOME_COLUMNS: dict[str, Any] = {
    "time": 0.0,  # of the decision, in seconds since 1970
    "tick": 0.0,  # the decisions and updates made up to it, which is the clock of a half-life
    "writer": None,  # the replica that made it
    "number": 0,  # among that replica's
    "played": 0,  # the arm
    "reward": np.nan,
    "standing": PENDING,
    "teller": None,  # the replica that was told the outcome
    "told": 0,  # and in which of its calls
    "learned": False,  # whether the belief has the outcome
    "archived": False,  # whether the archive has it already, as it may in an upgraded file
}
DECISION_COLUMNS = OUTCOME_COLUMNS | {
    "id": None,
    "arm": 0,  # that the agent chose
    "propensity": np.nan,
    "position": 0,  # from 1 among the best k, or 0 where one arm was asked for
    "num_arms": 0,
    "headers": None,  # of `cells`
    "cells": None,  # the raw rows that it was made on: an array, or after loading a list of lists
}
_SPARE_CELLS = 16_000_000
Columns = dict[str, np.ndarray]


class Book:
    """It also has the column `features`, of the arm played, once any row has had those."""

    def __init__(self, defaults: dict[str, Any], columns: Columns | None = None) -> None:
        self.defaults, self._start, self._end, self._dropped = defaults, 0, 0, 0
        self._room = 0  # the rows that every column can hold
        self._columns = {name: np.full(0, value) for name, value in defaults.items()}
        self._places: dict[str, int] = {}  # by id, counted from the first row ever
        if columns:
            self.append(len(columns["time"]), **columns)

    def __len__(self) -> int:
        return self._end - self._start

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> np.ndarray:
        """A view, through which the column can be changed."""
        return self._columns[name][self._start : self._end]

    @property
    def dropped(self) -> int:
        """A row's place plus this never changes."""
        return self._dropped

    def rows(self, at: Any = slice(None)) -> Columns:
        return {name: self[name][at].copy() for name in self._columns}

    def copy(self) -> "Book":
        return Book(self.defaults, self.rows())

    def append(self, count: int, **values: Any) -> slice:
        """Add rows, and return their places."""
        if "features" in values and "features" not in self:
            shape = self._room, values["features"].shape[1]
            self._columns["features"] = np.zeros(shape)
        if self._end + count > self._room:
            self._make_room(count)
        first = self._end - self._start
        new = slice(self._end, self._end + count)
        for name, value in values.items():
            self._columns[name][new] = value
        self._end += count
        if "id" in values:
            places = range(self._dropped + first, self._dropped + len(self))
            self._places.update(zip(keys_of(values["id"]), places, strict=True))
        return slice(first, first + count)

    def drop(self, count: int) -> None:
        """Forget the oldest rows."""
        if "id" in self:
            for key in keys_of(self["id"][:count]):
                del self._places[key]
            self["id"][:count] = self["cells"][:count] = None
        self._start, self._dropped = self._start + count, self._dropped + count

    def find(self, ids: Collection[Any]) -> np.ndarray:
        """Each id's place, or −1."""
        found = np.array([self._places.get(key, -1) for key in keys_of(ids)], np.int64)
        return np.maximum(found - self._dropped, -1)

    def _make_room(self, count: int) -> None:
        """Fresh memory is slow to write, so the rows move within a column that is long enough."""
        kept = len(self)
        size = kept + count + max(256, kept // 4 if self._dropped else kept)
        for name, old in self._columns.items():
            new, default = old, self.defaults.get(name, 0.0)
            if len(old) < size and name == "features":
                # Zeros take no memory until they are written, so this wide column gets many.
                spare = min(15 * size, _SPARE_CELLS // old.shape[1])
                new = np.zeros((size + spare, old.shape[1]))
            elif len(old) < size:
                new = np.full(size + size // 8, default)
            if new is not old or self._start:  # Only flat arrays may overlap without a copy.
                new[:kept].reshape(-1)[:] = self[name].reshape(-1)
                new[kept : self._end if new is old else 0] = default
            self._columns[name] = new
        self._start, self._end, self._room = 0, kept, size


def key_of(decision_id: Any) -> str:
    """7, 7.0 and "7" are one id, since a table may give it back as any of them."""
    return decision_id.strip() if isinstance(decision_id, str) else as_name(decision_id)


def keys_of(ids: Collection[Any]) -> list[str]:
    try:
        return list(map(str.strip, ids))  # Most ids are text, and this is ten times as fast.
    except TypeError:
        return list(map(key_of, ids))


def objects(values: Iterable[Any]) -> np.ndarray:
    """One entry for each value, even where those are lists."""
    return np.fromiter(values, object)
