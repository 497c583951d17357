"""Decisions or outcomes in columns, oldest first. Adding or dropping one takes constant time."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from jaxtyping import Int

from ppl_its.problem import Rows
from ppl_its.problem.names import as_name

Columns = dict[str, np.ndarray]

# An outcome's standing. Each correction adds 1, and where replicas differ the highest stands.
PENDING, PRESUMED, REPORTED = range(3)
# Each column's value until it is given one.
OUTCOME_COLUMNS: dict[str, object] = {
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
    "delay": 0.0,  # of its first outcome; see `pending.Reports`
    "position": 0,  # from 1 among the best k, or 0 where one arm was asked for
    "num_arms": 0,
    "headers": None,  # of `cells`
    "cells": None,  # the raw rows that it was made on: an array, or after loading a list of lists
}
_SPARE_CELLS = 16_000_000


class Book:
    """It also has the column `features`, of the arm played, once any row has had those.

    Attributes:
        written: by replica, how many rows it has ever written, whether or not they are still here.
        dropped: how many rows have left. A row's place plus this never changes.
    """

    def __init__(
        self,
        defaults: Mapping[str, object],
        columns: Columns | None = None,
        written: Mapping[str, int] | None = None,
    ) -> None:
        self.defaults = defaults
        self.written = dict(written or {})
        self.dropped = 0
        self._columns = {name: np.full(0, value) for name, value in defaults.items()}
        self._room = 0  # the rows that every column can hold
        self._start = 0
        self._end = 0
        self._places: dict[str, int] = {}  # by id, counted from the first row ever
        if columns:
            self.append(len(columns["time"]), columns)

    def __len__(self) -> int:
        return self._end - self._start

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> np.ndarray:
        """A view, through which the column can be changed."""
        return self._columns[name][self._start : self._end]

    @property
    def total(self) -> int:
        """How many rows all the replicas have written."""
        return sum(self.written.values())

    def rows(self, at: np.ndarray | slice = slice(None)) -> Columns:
        return {name: self[name][at].copy() for name in self._columns}

    def pulls(self, at: np.ndarray | slice) -> Rows:
        features = self["features"][at] if "features" in self else None
        return Rows(self["played"][at], self["reward"][at], features)

    def copy(self) -> "Book":
        return self.with_rows(self.rows())

    def with_rows(self, columns: Columns) -> "Book":
        return Book(self.defaults, columns, self.written)

    def append(self, count: int, values: Mapping[str, object]) -> slice:
        """Add rows, and return their places. A column has `count` values, or one for all."""
        if "features" in values and "features" not in self:
            dim = np.asarray(values["features"]).shape[1]
            self._columns["features"] = np.zeros((self._room, dim))
        if self._end + count > self._room:
            self._make_room(count)
        for name, value in values.items():
            self._columns[name][self._end : self._end + count] = value
        new = slice(len(self), len(self) + count)
        self._end += count
        if "id" in values:
            places = range(self.dropped + new.start, self.dropped + new.stop)
            self._places.update(zip(keys_of(self["id"][new]), places, strict=True))
        return new

    def drop(self, count: int) -> None:
        """Forget the oldest rows."""
        if "id" in self:
            for key in keys_of(self["id"][:count]):
                del self._places[key]
            self["id"][:count] = None
            self["cells"][:count] = None
        self._start += count
        self.dropped += count

    def find(self, ids: Collection[object]) -> Int[np.ndarray, " n"]:
        """Each id's place, or −1."""
        found = np.array([self._places.get(key, -1) for key in keys_of(ids)], np.int64)
        return np.maximum(found - self.dropped, -1)

    def _make_room(self, count: int) -> None:
        """Fresh memory is slow to write, so the rows move within a column that is long enough."""
        kept = len(self)
        size = kept + count + max(256, kept // 4 if self.dropped else kept)
        for name, old in self._columns.items():
            default = self.defaults.get(name, 0.0)
            if len(old) < size:
                self._columns[name] = _longer(old, size, default)
                self._columns[name][:kept] = old[self._start : self._end]
            elif self._start:
                # Only flat arrays may overlap without a copy.
                old[:kept].reshape(-1)[:] = self[name].reshape(-1)
                old[kept : self._end] = default
        self._room = size
        self._start = 0
        self._end = kept


def _longer(column: np.ndarray, size: int, default: object) -> np.ndarray:
    if column.ndim == 1:
        return np.full(size + size // 8, default)
    # Zeros take no memory until they are written, so the wide column of features gets many.
    spare = min(15 * size, _SPARE_CELLS // column.shape[1])
    return np.zeros((size + spare, column.shape[1]))


def key_of(decision_id: object) -> str:
    """7, 7.0 and "7" are one id, since a table may give it back as any of them."""
    return decision_id.strip() if isinstance(decision_id, str) else as_name(decision_id)


def keys_of(ids: Collection[object]) -> list[str]:
    try:  # Most ids are text, and this is ten times as fast.
        return list(map(str.strip, ids))  # type: ignore[arg-type]
    except TypeError:
        return list(map(key_of, ids))


def objects(values: Iterable[object]) -> np.ndarray:
    """One entry for each value, even where those are lists."""
    return np.fromiter(values, object)
