"""An agent's tables: the raw rows that it decides on, and its journal."""

import numbers
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.agent.arms import Arms
from ppl_its.agent.book import Book, Columns, key_of, objects
from ppl_its.errors import InputError
from ppl_its.io.encoding import Encoding
from ppl_its.io.journals import MARKER
from ppl_its.problem import checks, limits
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import listed

_OWN = ("decision_id", "arm", "propensity", "reward", "time", "position", MARKER)
_KEPT = "kept:"  # before the header of a column that is only carried along
# pandas takes as long to make an index of text as to make the rest of a small table.
_ANSWER = [pd.Index(["decision_id", "arm", "propensity", "position"][:size]) for size in (3, 4)]


class Asked(NamedTuple):
    """N decisions to make."""

    features: SparseFeatures | None
    available: np.ndarray | None  # (N, K)
    labels: pd.Index
    ids: list[Any] | None
    headers: tuple[str, ...]
    cells: np.ndarray  # (N,): for the journal, each decision's raw rows


def asked(rows: Any, arms: Arms, ids: Any, keep: Any) -> Asked:
    bandit, encoding = arms.bandit, arms.encoding
    keep = [keep] if isinstance(keep, str) else list(keep or ())
    is_count = isinstance(rows, numbers.Integral)
    if not (is_count or isinstance(rows, pd.DataFrame)):
        raise InputError(f"decide takes a DataFrame or a count, not a {type(rows).__name__}")
    index = pd.RangeIndex(checks.integer(rows, "the count", 0)) if is_count else rows.index
    table: Any = {} if is_count else rows
    named = [*keep, ids] if isinstance(ids, str) else keep
    if encoding is None and (bandit.actions is None or any(x not in named for x in table)):
        raise InputError(
            "to decide on raw rows, make the agent by Agent.from_log; else use select, or for "
            "fixed arms decide(count)"
        )
    if is_count and encoding is not None and bandit.actions is None:
        raise InputError(f"decide needs a DataFrame with the columns {list(encoding.columns)}")
    if absent := [name for name in keep if name not in table]:
        raise InputError(f"keep names {listed(absent)}, which the rows lack")
    features, available, group = None, None, np.arange(len(index))
    headers, read = tuple[str, ...](), np.empty((len(index), 0))
    if is_count or encoding is None or not len(index):
        size = len(index) * (bandit.num_arms or 1)
        limits.within(size, limits.MAX_CELLS, "decisions × arms", "decide in smaller batches")
    else:
        features, available, index, headers, read, group = encoding.encode(rows)
    keep = [name for name in keep if name not in headers]
    if clash := [name for name in keep if name in _OWN + ("cost",) * bandit.costs]:
        raise InputError(f"the journal has a column {listed(clash)} of its own; rename yours")
    read = np.hstack([read, table[keep].to_numpy(object)]) if keep else read
    headers += tuple(f"{_KEPT}{name}" for name in keep)
    cells = by_decision(read, group) if headers else np.full(len(index), None)
    ids = table[ids] if isinstance(ids, str) and ids in table else ids
    ids = _ids(ids, None if is_count else rows.index, index, group)
    return Asked(features, available, index, ids, headers, cells)


def by_decision(cells: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The rows of each decision. As arrays, they give the garbage collector nothing to search."""
    sizes = np.bincount(group)
    if len(sizes) == len(cells):
        return objects(cells[group.argsort(), None])
    return objects(np.split(cells[group.argsort(kind="stable")], sizes.cumsum()[:-1]))


def _ids(ids: Any, rows: pd.Index | None, labels: pd.Index, group: np.ndarray) -> list[Any] | None:
    """One for each decision, from one for each decision or for each of the raw `rows`."""
    if ids is None:
        return None
    if isinstance(ids, pd.Series) and rows is not None and not ids.index.equals(rows):
        wanted = labels if len(ids) == len(labels) else rows
        if ids.index.is_unique and len(ids) == len(wanted) and wanted.isin(ids.index).all():
            ids = ids.loc[wanted]
        elif not ids.index.equals(pd.RangeIndex(len(ids))):
            raise InputError(
                "the labels of ids are not those of the rows; pass .to_numpy() to go by position"
            )
    found = objects([ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids)
    if len(found) == len(group) != len(labels):
        each, found = found, found[np.unique(group, return_index=True)[1]]
        if (each != found[group]).any():
            raise InputError("ids must be the same for all the rows of one decision")
    if len(found) != len(labels):
        raise InputError(f"ids has {len(found)} entries, but there are {len(labels)} decisions")
    plain = [x.item() if isinstance(x, np.generic) else x for x in found]
    if any(pd.isna(x) is True or not key_of(x) for x in plain):
        raise InputError("ids has a missing entry")
    plain = [x if isinstance(x, str | int) else key_of(x) for x in plain]
    if (again := pd.Index(list(map(key_of, plain)), object).duplicated()).any():
        raise InputError(f"ids has {plain[again.argmax()]!r} twice; give each decision its own")
    return plain


def retried(book: Book, asked: Asked, ids: list[Any] | None, k: int) -> np.ndarray:
    """(N, k): where the journal has each decision already, or −1."""
    if ids is None or asked.ids is None:
        return np.full((len(asked.labels), k), -1)
    places = book.find(ids).reshape(-1, k)
    is_other = (places < 0).any(1) & (places >= 0).any(1)
    for name in (asked.ids if k > 1 else None, [f"{x}/{k + 1 if k > 1 else 1}" for x in asked.ids]):
        is_other |= name is not None and book.find(name) >= 0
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


def answer(book: Book, places: np.ndarray, arms: Arms, asked: Asked, k: int) -> pd.DataFrame:
    """What `decide` returns for these decisions."""
    ids, chosen, *rest = (book[name][places] for name in ("id", "arm", "propensity", "position"))
    chosen = chosen if arms.bandit.names is None else arms.column.take(chosen)
    columns = dict(enumerate([ids.tolist(), chosen, *rest[: 1 + (k > 1)]]))
    table = pd.DataFrame(columns, asked.labels.repeat(k) if k > 1 else asked.labels, copy=False)
    table.columns = _ANSWER[k > 1].copy()
    return table


def features_of(book: Book, places: np.ndarray, played: np.ndarray, arms: Arms) -> np.ndarray:
    """Of the arms `played` at some of the journal's decisions."""
    features = book["features"][places]
    if not (other := played != book["played"][places]).any():
        return features
    assert arms.encoding is not None
    found: list[np.ndarray] = []
    for frame in frames(
        arms.encoding, book["headers"][places[other]], book["cells"][places[other]]
    ):
        options, available, *_ = arms.encoding.encode(frame)
        assert options is not None
        rows = np.arange(len(options)), played[other][len(found) :][: len(options)]
        if available is not None and not (offered := available[rows]).all():
            name = book["id"][places[other][len(found) + offered.argmin()]]
            raise InputError(
                f"that arm was not on offer at the decision {name!r}; nothing was observed"
            )
        found += list(options[rows])
    features[other] = found
    return features


def frames(encoding: Encoding | None, headers: np.ndarray, cells: np.ndarray) -> list[pd.DataFrame]:
    """The raw rows of some decisions, in one frame for each stretch that has the same columns."""
    found = []
    for names, run in groupby(zip(headers, cells, strict=True), lambda x: x[0] or ()):
        decisions: list[Any] = [[[]] if rows is None else rows for _, rows in run]
        frame = pd.DataFrame([[*row] for rows in decisions for row in rows], columns=list(names))
        if encoding is not None and encoding.schema.layout == "long":
            header = encoding.schema.headers.get("decision", "decision")
            frame[header] = np.repeat(np.arange(len(decisions)), list(map(len, decisions)))
        found.append(frame)
    return found


def journal(book: Columns, arms: Arms) -> pd.DataFrame:
    columns = {
        "decision_id": pd.Series(book["id"]).infer_objects().to_numpy(),
        "arm": objects(arms.labels)[book["played"]],
        "propensity": np.where(book["played"] == book["arm"], book["propensity"], np.nan),
        "reward": book["reward"],
    }
    raw, encoding = frames(arms.encoding, book["headers"], book["cells"]), arms.encoding
    kept = [frame.loc[:, [x.startswith(_KEPT) for x in frame]] for frame in raw]
    if encoding is None:
        table = pd.DataFrame(columns | {MARKER: True})
        table = table.rename(columns={"reward": "cost"}) if arms.bandit.costs else table
    else:
        read = [frame.drop(columns=own.columns) for frame, own in zip(raw, kept, strict=True)]
        described = read if any(frame.shape[1] for frame in read) else None
        table = encoding.journal(described, **columns, num_arms=book["num_arms"])
    sizes = [1 if rows is None else len(rows) for rows in book["cells"]]
    decision = np.repeat(np.arange(len(sizes)), sizes)
    # A log may have a context of that name.
    name = "decision_time" if "time" in table else "time"
    table[name] = pd.to_datetime(
        (book["time"][decision] * 1e6).astype(np.int64), unit="us", utc=True
    )
    if book["position"].any():
        table["position"] = np.where(book["position"] > 0, book["position"], np.nan)[decision]
    if any(frame.shape[1] for frame in kept):
        carried = pd.concat(kept, ignore_index=True)
        table = table.assign(**{x.removeprefix(_KEPT): carried[x] for x in carried})
    return table
