"""The options of one new decision."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.problem import checks
from ppl_its.problem.aligning import aligned, labelled
from ppl_its.problem.bandit import Bandit, arm_axis, arm_indices, theta_axis


def decision(bandit: Bandit, features: Any, available: Any) -> tuple[Any, np.ndarray]:
    """Each option's features (K, d), and whether it is on offer (K,).

    `available` is K booleans or a list of arms.
    """
    if features is None:
        if bandit.actions is None:
            raise InputError("a contextual bandit needs features of shape (options, d) for this")
        options = bandit.options
    else:
        options = checks.floats(in_bandits_order(bandit, features), "features", missing=True)
        if options.shape[1:] != (bandit.dim,) or bandit.num_arms not in (None, len(options)):
            raise InputError(
                f"features has shape {options.shape}, but one decision needs "
                f"({bandit.num_arms or 'options'}, {bandit.dim})"
            )
    offered = offered_mask(bandit, available, len(options))
    if not offered.any():
        raise InputError("no arm is available")
    if features is not None:
        options = checks.floats(np.where(offered[:, None], options, 0.0), "features")
    return options, offered


def in_bandits_order(bandit: Bandit, features: Any) -> Any:
    """One decision's features (K, d), or one option's (d,), by their labels if they have any."""
    features = labelled(features)
    axes = [arm_axis(bandit)] * isinstance(features, pd.DataFrame) + [theta_axis(bandit)]
    return aligned(features, "features", *axes)


def offered_mask(bandit: Bandit, available: Any, count: int) -> np.ndarray:
    """(K,) booleans, from booleans, from a list of arms, or from None for all."""
    if available is None:
        return np.ones(count, bool)
    if isinstance(available, str | bytes) or not hasattr(available, "__iter__"):
        raise InputError(f"available must be {count} booleans or a list of arms, not {available!r}")
    if type(available) is np.ndarray and (available.dtype, available.shape) == (bool, (count,)):
        return available.copy()
    if isinstance(available, Mapping):
        available = aligned(available, "available", arm_axis(bandit))
        available = checks.booleans(available, "available")
    entries = np.array(list(available), dtype=object)
    if entries.ndim != 1:
        raise InputError(f"available must be {count} booleans or a flat list of arms")
    if len(entries) and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != count:
            raise InputError(f"available has {len(entries)} booleans, but there are {count} arms")
        if isinstance(available, pd.Series):
            entries = aligned(available, "available", arm_axis(bandit)).to_numpy()
        return entries.astype(bool)
    indices = arm_indices(bandit, entries, count, "available")
    if len(set(indices)) < len(indices):
        raise InputError(
            "available names an arm twice; write a mask as True and False, not 1 and 0"
        )
    return np.isin(np.arange(count), indices)
