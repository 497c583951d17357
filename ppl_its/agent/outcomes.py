"""The arguments of `Agent.update`, as checked rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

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
