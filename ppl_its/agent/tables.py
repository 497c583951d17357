"""An agent's tables: the raw rows that it decides on, and its journal."""

import numbers
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.agent.arms import Arms
from ppl_its.agent.book import PENDING, Book, Columns, key_of, keys_of, objects
from ppl_its.agent.pending import DELAY_COLUMN, WAIT_COLUMN
from ppl_its.errors import InputError
from ppl_its.io.encoding import Encoded, Encoding
from ppl_its.io.journals import MARKER
from ppl_its.problem import checks, limits
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import listed

_OWN = {"decision_id", "arm", "propensity", "reward", "time", "position", MARKER}
_OWN |= {DELAY_COLUMN, WAIT_COLUMN}
_KEPT = "kept:"  # before the header of a column that is only carried along
# pandas takes as long to make an index of text as to make the rest of a small table.
_ANSWER = pd.Index(["decision_id", "arm", "propensity"])
_RANKED_ANSWER = pd.Index([*_ANSWER, "position"])
_NO_COLUMNS = pd.DataFrame()


class Request(NamedTuple):
    """The arguments of `Agent.decide`."""

    rows: pd.DataFrame | int
    ids: object
    keep: str | Iterable[str] | None
    k: int


class Asked(NamedTuple):
    """N decisions to make, each of k arms."""

    features: SparseFeatures | None
    available: Bool[np.ndarray, "N K"] | None
    labels: pd.Index
    ids: list[str | int] | None
    headers: tuple[str, ...]
    cells: np.ndarray  # (N,): for the journal, each decision's raw rows
    k: int

    def take(self, at: Int[np.ndarray, " n"]) -> "Asked":
        return self._replace(
            features=None if self.features is None else self.features[at],
            available=None if self.available is None else self.available[at],
            labels=self.labels[at],
            ids=None if self.ids is None else objects(self.ids)[at].tolist(),
            cells=self.cells[at],
        )

    def row_ids(self) -> np.ndarray | None:
        """(N, k): the ids of the journal's rows."""
        if self.ids is None:
            return None
        if self.k == 1:
            return objects(self.ids)[:, None]
        ids = (f"{name}/{position}" for name in self.ids for position in range(1, self.k + 1))
        return objects(ids).reshape(-1, self.k)


def asked(request: Request, arms: Arms) -> Asked:
    rows, ids = request.rows, request.ids
    keep = [request.keep] if isinstance(request.keep, str) else list(request.keep or ())
    index = _index_of(rows, arms, [*keep, ids] if isinstance(ids, str) else keep)
    table = rows if isinstance(rows, pd.DataFrame) else _NO_COLUMNS
    if absent := [name for name in keep if name not in table]:
        raise InputError(f"keep names {listed(absent)}, which the rows lack")
    if arms.encoding is not None and isinstance(rows, pd.DataFrame) and len(rows):
        read = arms.encoding.encode(rows)
    else:
        size = len(index) * (arms.bandit.num_arms or 1)
        limits.within(size, limits.MAX_CELLS, "decisions × arms", "decide in smaller batches")
        read = Encoded(None, None, index, (), np.empty((len(index), 0)), np.arange(len(index)))

    keep = [name for name in keep if name not in read.headers]
    own = {*_OWN, "cost"} if arms.bandit.costs else _OWN
    if clash := [name for name in keep if name in own]:
        raise InputError(f"the journal has a column {listed(clash)} of its own; rename yours")
    headers = (*read.headers, *(f"{_KEPT}{name}" for name in keep))
    cells = np.hstack([read.cells, table[keep].to_numpy(object)]) if keep else read.cells
    cells = by_decision(cells, read.group) if headers else np.full(len(read.index), None)

    if isinstance(ids, str) and ids in table:
        ids = table[ids]
    if isinstance(ids, pd.Series) and isinstance(rows, pd.DataFrame):
        ids = _aligned_ids(ids, rows.index, read.index)
    names = None if ids is None else _ids(ids, len(read.index), read.group)
    return Asked(read.sparse, read.available, read.index, names, headers, cells, request.k)


def by_decision(cells: np.ndarray, group: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The rows of each decision. As arrays, they give the garbage collector nothing to search."""
    sizes = np.bincount(group)
    if len(sizes) == len(cells):
        return objects(cells[group.argsort(), None])
    return objects(np.split(cells[group.argsort(kind="stable")], sizes.cumsum()[:-1]))


def retried(book: Book, asked: Asked) -> Int[np.ndarray, "N k"]:
    """Where the journal has each decision already, or −1."""
    ids = asked.row_ids()
    if ids is None or asked.ids is None:
        return np.full((len(asked.labels), asked.k), -1)
    places = book.find(ids.ravel()).reshape(ids.shape)
    # The same id may have been used with a smaller k, with a larger one, or for another row.
    is_other = (places < 0).any(1) & (places >= 0).any(1)
    if asked.k > 1:
        is_other |= book.find(asked.ids) >= 0
    next_position = asked.k + 1 if asked.k > 1 else 1
    is_other |= book.find([f"{name}/{next_position}" for name in asked.ids]) >= 0
    (known,) = (places[:, 0] >= 0).nonzero()
    if asked.features is not None and len(known):
        first = places[known, 0]
        now = asked.features[known, book["played"][first]]
        is_other[known] |= ~np.isclose(now, book["features"][first]).all(1)
    if is_other.any():
        raise InputError(
            f"the id {asked.ids[is_other.argmax()]!r} was used for another row or another k; give "
            "each decision its own"
        )
    return places


def answer(book: Book, places: Int[np.ndarray, " n"], arms: Arms, asked: Asked) -> pd.DataFrame:
    """What `decide` returns for these decisions."""
    chosen = book["arm"][places]
    if arms.bandit.names is not None:
        chosen = arms.column.take(chosen)
    columns = [book["id"][places].tolist(), chosen, book["propensity"][places]]
    if asked.k == 1:
        return _table(columns, _ANSWER, asked.labels)
    return _table(
        [*columns, book["position"][places]], _RANKED_ANSWER, asked.labels.repeat(asked.k)
    )


def features_of(
    book: Book, places: Int[np.ndarray, " n"], played: Int[np.ndarray, " n"], arms: Arms
) -> Float[np.ndarray, "n d"]:
    """Of the arms `played` at some of the journal's decisions."""
    features = book["features"][places]
    (overruled,) = (played != book["played"][places]).nonzero()
    if not len(overruled):
        return features
    assert arms.encoding is not None
    at = places[overruled]
    for frame in frames(arms.encoding, book["headers"][at], book["cells"][at]):
        read = arms.encoding.encode(frame)
        assert read.sparse is not None
        own, overruled = np.split(overruled, [len(read.sparse)])
        pulls = np.arange(len(own)), played[own]
        if read.available is not None and not (offered := read.available[pulls]).all():
            name = book["id"][places[own[offered.argmin()]]]
            raise InputError(
                f"that arm was not on offer at the decision {name!r}; nothing was observed"
            )
        features[own] = read.sparse[pulls]
    return features


def frames(encoding: Encoding | None, headers: np.ndarray, cells: np.ndarray) -> list[pd.DataFrame]:
    """The raw rows of some decisions, in one frame for each stretch that has the same columns."""
    found = []
    for names, run in groupby(zip(headers, cells, strict=True), lambda x: x[0] or ()):
        decisions: list[Sequence[Iterable[object]]] = [
            [[]] if rows is None else rows for _, rows in run
        ]
        frame = pd.DataFrame([[*row] for rows in decisions for row in rows], columns=list(names))
        if encoding is not None and encoding.schema.layout == "long":
            header = encoding.schema.headers.get("decision", "decision")
            frame[header] = np.repeat(np.arange(len(decisions)), list(map(len, decisions)))
        found.append(frame)
    return found


def journal(book: Columns, arms: Arms, deadline: float | None) -> pd.DataFrame:
    """Decisions up to the time `deadline` have waited as long as the user said an outcome takes."""
    raw = frames(arms.encoding, book["headers"], book["cells"])
    kept = [frame.loc[:, [x.startswith(_KEPT) for x in frame]] for frame in raw]
    read = [frame.drop(columns=own.columns) for frame, own in zip(raw, kept, strict=True)]
    table = _outcomes(book, arms, read)
    sizes = [1 if rows is None else len(rows) for rows in book["cells"]]
    decision = np.repeat(np.arange(len(sizes)), sizes)  # of each of the table's rows
    name = "decision_time" if "time" in table else "time"  # A log may have a context of that name.
    microseconds = (book["time"][decision] * 1e6).astype(np.int64)
    table[name] = pd.to_datetime(microseconds, unit="us", utc=True)
    if book["position"].any():
        table["position"] = np.where(book["position"] > 0, book["position"], np.nan)[decision]
    if book["delay"].any():
        table[DELAY_COLUMN] = np.where(book["standing"] == PENDING, np.nan, book["delay"])[decision]
    if deadline is not None:
        table[WAIT_COLUMN] = book["time"][decision] <= deadline
    if any(frame.shape[1] for frame in kept):
        carried = pd.concat(kept, ignore_index=True)
        table = table.assign(**{x.removeprefix(_KEPT): carried[x] for x in carried})
    return table


def _outcomes(book: Columns, arms: Arms, read: list[pd.DataFrame]) -> pd.DataFrame:
    """The decisions and their outcomes, laid out as the log was."""
    columns = {
        "decision_id": pd.Series(book["id"]).infer_objects().to_numpy(),
        "arm": objects(arms.labels)[book["played"]],
        "propensity": np.where(book["played"] == book["arm"], book["propensity"], np.nan),
        "reward": book["reward"],
    }
    if arms.encoding is None:
        table = pd.DataFrame(columns | {MARKER: True})
        return table.rename(columns={"reward": "cost"}) if arms.bandit.costs else table
    described = read if any(frame.shape[1] for frame in read) else None
    return arms.encoding.journal(described, **columns, num_arms=book["num_arms"])


def _table(columns: Sequence[object], headers: pd.Index, index: pd.Index) -> pd.DataFrame:
    table = pd.DataFrame(dict(enumerate(columns)), index, copy=False)
    table.columns = headers.copy()
    return table


def _index_of(rows: object, arms: Arms, named: list[str]) -> pd.Index:
    """Of the rows, or of so many. `named` are the columns that need no reading."""
    is_count = isinstance(rows, numbers.Integral)
    if not (is_count or isinstance(rows, pd.DataFrame)):
        raise InputError(f"decide takes a DataFrame or a count, not a {type(rows).__name__}")
    table = rows if isinstance(rows, pd.DataFrame) else _NO_COLUMNS
    is_contextual = arms.bandit.actions is None
    if arms.encoding is None:
        if is_contextual or any(name not in named for name in table):
            raise InputError(
                "to decide on raw rows, make the agent by Agent.from_log; else use select, or for "
                "fixed arms decide(count)"
            )
    elif is_count and is_contextual:
        raise InputError(f"decide needs a DataFrame with the columns {list(arms.encoding.columns)}")
    return pd.RangeIndex(checks.integer(rows, "the count", 0)) if is_count else table.index


def _aligned_ids(ids: pd.Series, rows: pd.Index, decisions: pd.Index) -> pd.Series:
    """In the order of the raw rows, or of the decisions if there is one for each of those."""
    if ids.index.equals(rows):
        return ids
    wanted = decisions if len(ids) == len(decisions) else rows
    if ids.index.is_unique and len(ids) == len(wanted) and wanted.isin(ids.index).all():
        return ids.loc[wanted]
    if ids.index.equals(pd.RangeIndex(len(ids))):
        return ids
    raise InputError(
        "the labels of ids are not those of the rows; pass .to_numpy() to go by position"
    )


def _ids(ids: object, count: int, group: Int[np.ndarray, " rows"]) -> list[str | int]:
    """One for each of `count` decisions, from one for each decision or for each raw row."""
    found = objects([ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids)
    if len(found) == len(group) != count:
        of_each_row = found
        found = of_each_row[np.unique(group, return_index=True)[1]]
        if (of_each_row != found[group]).any():
            raise InputError("ids must be the same for all the rows of one decision")
    if len(found) != count:
        raise InputError(f"ids has {len(found)} entries, but there are {count} decisions")
    plain = [x.item() if isinstance(x, np.generic) else x for x in found]
    if any(pd.isna(x) is True or not key_of(x) for x in plain):
        raise InputError("ids has a missing entry")
    names = [x if isinstance(x, str | int) else key_of(x) for x in plain]
    if (again := pd.Index(keys_of(names), object).duplicated()).any():
        raise InputError(f"ids has {names[again.argmax()]!r} twice; give each decision its own")
    return names
