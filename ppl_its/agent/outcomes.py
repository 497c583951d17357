"""The arguments of `Agent.update` and `Agent.observe`, checked."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_its.agent.book import keys_of
from ppl_its.errors import InputError
from ppl_its.problem import Bandit, History, Rows, checks
from ppl_its.problem.bandit import arm_position, refused_reward
from ppl_its.problem.logs import LARGEST_REWARD
from ppl_its.problem.options import in_bandits_order, offered_mask
from ppl_its.problem.problem import history_rows


def outcome_rows(bandit: Bandit, arm: Any, reward: Any, features: Any, available: Any) -> Rows:
    """From one outcome, or from a batch."""
    if getattr(arm, "ndim", None) == 0:  # One of NumPy's numbers, or of JAX's.
        arm = arm.item()
    if isinstance(arm, str | bytes) or not isinstance(arm, Iterable):
        if features is None and available is None and (rows := _plain(bandit, arm, reward)):
            return rows
        arm = [arm]
        reward = [reward]
        features = None if features is None else [features]
        available = None if available is None else [available]
    if isinstance(features, list):
        features = [in_bandits_order(bandit, each) for each in features]
    history = History(arm, checks.floats(reward, "reward"), features=features)
    history = history.in_order(bandit, "update")
    rows = history_rows(bandit, history, "update")
    if available is not None:
        _require_offered(bandit, history, np.asarray(rows.arms), available)
    return rows


def check_rewards(bandit: Bandit, rewards: Float[np.ndarray, " n"]) -> None:
    if not (np.abs(rewards) <= LARGEST_REWARD).all():
        History(np.zeros(len(rewards), int), rewards)  # It says what is wrong.
    if refused := refused_reward(bandit, rewards):
        raise InputError(f"reward {refused[0]}: {refused[1]}")


def listed_ids(ids: Any) -> list[object]:
    return list(ids) if np.ndim(ids) == 1 else [ids]


def for_each_id(ids: object, values: object, name: str) -> np.ndarray:
    """One value for each decision, from one for all, from as many as there are ids, or by label.

    The labels of a Series or a dict are ids, or else those of a Series of ids.
    """
    if isinstance(values, dict):
        values = pd.Series(values)
    if isinstance(values, pd.Series):
        return values.to_numpy()[_places(ids, values.index, name)]
    count = len(listed_ids(ids))
    found = np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)
    if found.shape not in ((), (count,)):
        raise InputError(f"give one {name} for each of the {count} decisions, not {found.size}")
    return np.broadcast_to(found, count)


def _places(ids: object, labels: pd.Index, name: str) -> Int[np.ndarray, " n"]:
    """Where each decision's value stands, if the labels can be read in only one way."""
    keys = pd.Index(keys_of(list(labels)), object)
    wanted = pd.Index(keys_of(listed_ids(ids)), object)
    by_id = None
    if keys.is_unique and keys.isin(wanted).all() and wanted.isin(keys).all():
        by_id = keys.get_indexer(wanted)
        if labels.name == "decision_id":
            return by_id
    by_row = None
    if len(labels) == len(wanted):
        by_row = _by_row(ids, labels, are_ids=bool(keys.isin(wanted).any()))
    readings = [x for x in (by_id, by_row) if x is not None]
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


def _by_row(ids: object, labels: pd.Index, *, are_ids: bool) -> Int[np.ndarray, " n"] | None:
    """If the labels are those of the ids' own Series, or only number the rows of some table."""
    in_order = np.arange(len(labels))
    if isinstance(ids, pd.Series):
        if ids.index.equals(labels):
            return in_order
        if labels.is_unique and ids.index.isin(labels).all():
            return labels.get_indexer(ids.index)
    elif labels.dtype.kind == "i" and not are_ids:
        return in_order
    is_numbering = isinstance(labels, pd.RangeIndex) and labels.equals(pd.RangeIndex(len(labels)))
    return in_order if is_numbering else None


def _plain(bandit: Bandit, arm: Any, reward: object) -> Rows | None:
    """One sound outcome of a fixed arm. The checks that explain a fault cost more than a draw."""
    if not (isinstance(reward, float | int) and abs(reward) <= LARGEST_REWARD):
        return None
    position = arm_position(bandit, arm, bandit.num_arms)
    rewards = np.array([float(reward)])
    is_sound = bandit.actions is not None and position >= 0 and not refused_reward(bandit, rewards)
    return Rows(np.array([position]), rewards, None) if is_sound else None


def _require_offered(
    bandit: Bandit, history: History, arms: Int[np.ndarray, " n"], available: Sequence[object]
) -> None:
    if not hasattr(available, "__len__") or len(available) != len(arms):
        raise InputError(f"available needs one entry for each of the {len(arms)} outcomes")
    count = bandit.num_arms
    if history.features is not None and history.features.ndim == 3:
        count = history.features.shape[1]
    for row, (arm, offer) in enumerate(zip(arms, available, strict=True)):
        if count is not None and not offered_mask(bandit, offer, count)[arm]:
            raise InputError(f"update, row {row}: the arm {history.arms[row]!r} was not on offer")
