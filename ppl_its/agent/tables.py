"""An agent's tables: the raw rows that it decides on, and its journal."""

import numbers
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.agent.ledger import ARM, PROPENSITY, REWARD, Book
from ppl_its.errors import InputError
from ppl_its.io.encoding import Encoding
from ppl_its.io.journals import MARKER
from ppl_its.io.schema import USUAL
from ppl_its.io.table import header_key
from ppl_its.problem import Bandit, checks, limits


class Asked(NamedTuple):
    """N decisions to make."""

    features: np.ndarray | None  # (N, K, d)
    available: np.ndarray | None  # (N, K)
    labels: pd.Index
    raw: dict[str, Any]  # the `columns` and `cells` to keep for the journal


def asked(rows: Any, bandit: Bandit, encoding: Encoding | None) -> Asked:
    is_count = isinstance(rows, numbers.Integral)
    if not (is_count or isinstance(rows, pd.DataFrame)):
        raise InputError(f"decide takes a DataFrame or a count, not a {type(rows).__name__}")
    if encoding is None and (bandit.actions is None or not (is_count or rows.columns.empty)):
        raise InputError(
            "to decide on raw rows, make the agent by Agent.from_log; else use select, or for "
            "fixed arms decide(count)"
        )
    if is_count and encoding is not None and bandit.actions is None:
        raise InputError(f"decide needs a DataFrame with the columns {list(encoding.columns)}")
    if is_count or encoding is None or not len(rows):
        index = pd.RangeIndex(checks.integer(rows, "the count", 0)) if is_count else rows.index
        cells = len(index) * (bandit.num_arms or 1)
        limits.within(cells, limits.MAX_CELLS, "decisions × arms", "decide in smaller batches")
        return Asked(None, None, index, {})
    encoded = encoding.encode(rows)
    rows = rows.reset_index(allow_duplicates=True) if any(rows.index.names) else rows
    # The journal keeps only what was read, where the headers show plainly what that is.
    keys, read = [header_key(str(x)) for x in rows], {header_key(x) for x in encoding.columns}
    if encoding.schema.layout == "wide" and read <= set(keys):
        rows = rows.loc[:, [key in read or key in USUAL["available"] for key in keys]]
    return Asked(*encoded, {"columns": tuple(map(str, rows)), "cells": rows.to_numpy(object, True)})


def journal(book: Book, arms: list[Any], encoding: Encoding | None) -> pd.DataFrame:
    batches = list(book.batches)
    table = np.concatenate([np.zeros((0, 3)), *(batch.numbers for batch in batches)])
    columns = {
        "decision_id": np.array([name for batch in batches for name in batch.ids()], object),
        "arm": np.array(arms, object)[table[:, ARM].astype(int)],
        "propensity": table[:, PROPENSITY],
        "reward": table[:, REWARD],
    }
    if encoding is None:
        return pd.DataFrame(columns | {MARKER: True})
    # With one row for each option, only the calls tell whose decision a row is.
    apart, frames = encoding.schema.layout == "long", []
    for _, found in groupby(batches, lambda x: (x.columns, x.cells is None, apart and id(x))):
        run = list(found)
        cells = [np.empty((len(x.numbers), 0)) if x.cells is None else x.cells for x in run]
        frames.append(pd.DataFrame(np.concatenate(cells), columns=run[0].columns).infer_objects())
    counts = np.repeat([x.num_arms for x in batches], [len(x.numbers) for x in batches])
    described = frames if any(frame.shape[1] for frame in frames) else None
    return encoding.journal(described, **columns, num_arms=counts.astype(int))


def paired(ids: Any, rewards: Any) -> tuple[list[Any], np.ndarray]:
    """One id and one reward, or as many of each. Two Series with the same labels go by those."""
    if isinstance(ids, pd.Series) and isinstance(rewards, pd.Series):
        same = (
            ids.index.is_unique and len(ids) == len(rewards) and ids.index.isin(rewards.index).all()
        )
        rewards = rewards.loc[ids.index] if same else rewards
    names = list(ids) if np.ndim(ids) == 1 else [ids]
    values = checks.floats(rewards, "reward")
    if values.shape not in ((), (len(names),)):
        raise InputError(
            f"give one reward for each of the {len(names)} decisions, not {values.size}"
        )
    return names, np.broadcast_to(values, len(names))
