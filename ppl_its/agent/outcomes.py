"""The arguments of `Agent.update` and `Agent.observe`, checked."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent.book import key_of
from ppl_its.errors import InputError
from ppl_its.problem import Bandit, History, Rows, checks
from ppl_its.problem.bandit import arm_position, refused_reward
from ppl_its.problem.logs import LARGEST_REWARD, in_order
from ppl_its.problem.options import in_bandits_order, offered_mask
from ppl_its.problem.problem import history_rows


def outcome_rows(bandit: Bandit, arm: Any, reward: Any, features: Any, available: Any) -> Rows:
    if (
        isinstance(arm, str | bytes)
        or not isinstance(arm, Iterable)
        or getattr(arm, "ndim", 1) == 0
    ):
        arm = arm.item() if hasattr(arm, "item") else arm
        if features is None and available is None and (rows := _plain(bandit, arm, reward)):
            return rows
        arm, reward = [arm], [reward]
        features, available = (None if x is None else [x] for x in (features, available))
    if isinstance(features, list):
        features = [in_bandits_order(bandit, each) for each in features]
    history = History(arm, checks.floats(reward, "reward"), features=features)
    history = in_order(history, bandit, "update")
    rows = history_rows(bandit, history, "update")
    if available is not None:
        _require_offered(bandit, history, rows.arms, available)
    return rows


def for_each_id(ids: Any, values: Any, name: str) -> np.ndarray:
    """One value for each decision, from one for all, from as many as there are ids, or by label.

    The labels of a Series or a dict are ids, or else those of a Series of ids.
    """
    names = list(ids) if np.ndim(ids) == 1 else [ids]
    values = pd.Series(values) if isinstance(values, dict) else values
    if isinstance(values, pd.Series):
        return values.to_numpy()[_places(ids, names, values.index, name)]
    found = np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)
    if found.shape not in ((), (len(names),)):
        raise InputError(
            f"give one {name} for each of the {len(names)} decisions, not {found.size}"
        )
    return np.broadcast_to(found, len(names))


def _places(ids: Any, names: list[Any], labels: pd.Index, name: str) -> np.ndarray:
    readings, count, keys = [], len(names), pd.Index(list(map(key_of, labels)), object)
    wanted = pd.Index(list(map(key_of, names)), object)
    if keys.is_unique and keys.isin(wanted).all() and wanted.isin(keys).all():
        readings.append(keys.get_indexer(wanted))
        if labels.name == "decision_id":
            return readings[0]
    is_numbering = isinstance(labels, pd.RangeIndex) and labels.equals(pd.RangeIndex(count))
    if isinstance(ids, pd.Series) and ids.index.equals(labels):
        readings.append(np.arange(count))
    elif (
        isinstance(ids, pd.Series)
        and labels.is_unique
        and len(labels) == count
        and ids.index.isin(labels).all()
    ):
        readings.append(labels.get_indexer(ids.index))
    elif len(labels) == count and (
        is_numbering
        or not (isinstance(ids, pd.Series) or labels.dtype.kind != "i" or keys.isin(wanted).any())
    ):  # Such labels only number the rows of some table.
        readings.append(np.arange(count))
    if not readings:
        raise InputError(
            f"the labels of {name} are neither these ids nor the labels of their Series; give each "
            "id once, or pass .to_numpy() to go by position"
        )
    if not np.array_equal(readings[0], readings[-1]):
        raise InputError(
            f"the labels of {name} could be ids or row numbers; name its index 'decision_id', or "
            "pass .to_numpy() to go by position"
        )
    return readings[0]


def _plain(bandit: Bandit, arm: Any, reward: Any) -> Rows | None:
    """One sound outcome of a fixed arm. The checks that explain a fault cost more than a draw."""
    if not (isinstance(reward, float | int) and abs(reward) <= LARGEST_REWARD):
        return None
    position, rewards = arm_position(bandit, arm, bandit.num_arms), np.array([float(reward)])
    is_sound = bandit.actions is not None and position >= 0 and not refused_reward(bandit, rewards)
    return Rows(np.array([position]), rewards, None) if is_sound else None


def _require_offered(bandit: Bandit, history: History, arms: np.ndarray, available: Any) -> None:
    if not hasattr(available, "__len__") or len(available) != len(arms):
        raise InputError(f"available needs one entry for each of the {len(arms)} outcomes")
    whole = history.features is not None and history.features.ndim == 3
    for row, (arm, offer) in enumerate(zip(arms, available, strict=True)):
        count = history.features.shape[1] if whole else bandit.num_arms
        if count is not None and not offered_mask(bandit, offer, count)[arm]:
            raise InputError(f"update, row {row}: the arm {history.arms[row]!r} was not on offer")
