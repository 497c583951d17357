"""The options of one new decision."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_its.errors import InputError
from ppl_its.problem import checks
from ppl_its.problem.aligning import Entries, aligned, labelled
from ppl_its.problem.bandit import Bandit, arm_axis, arm_indices, feature_axis
from ppl_its.runtime.diagonal import Diagonal


def decision(
    bandit: Bandit, features: Entries | None, available: object
) -> tuple[Float[np.ndarray, "K d"] | Diagonal, Bool[np.ndarray, " K"]]:
    """Each option's features, and whether it is on offer.

    `available` is K booleans or a list of arms.
    """
    if features is None:
        if bandit.options is None:
            raise InputError("a contextual bandit needs features of shape (options, d) for this")
        return bandit.options, _some_offered(bandit, available, len(bandit.options))
    options = checks.floats(in_bandits_order(bandit, features), "features", missing=True)
    options = bandit.expanded(options)
    if options.shape[1:] != (bandit.num_features,) or bandit.num_arms not in (None, len(options)):
        raise InputError(
            f"features has shape {options.shape}, but one decision needs "
            f"({bandit.num_arms or 'options'}, {bandit.num_features})"
        )
    offered = _some_offered(bandit, available, len(options))
    return checks.floats(np.where(offered[:, None], options, 0.0), "features"), offered


def _some_offered(bandit: Bandit, available: object, count: int) -> Bool[np.ndarray, " K"]:
    offered = offered_mask(bandit, available, count)
    if not offered.any():
        raise InputError("no arm is available")
    return offered


def in_bandits_order(bandit: Bandit, features: Entries) -> Entries:
    """One decision's features (K, d), or one option's (d,), by their labels if they have any."""
    features = labelled(features)
    if isinstance(features, pd.DataFrame):
        return aligned(features, "features", arm_axis(bandit), feature_axis(bandit, features))
    return aligned(features, "features", feature_axis(bandit, features))


def offered_mask(bandit: Bandit, available: object, count: int) -> Bool[np.ndarray, " K"]:
    """From booleans, from a list of arms, or from None for all."""
    if available is None:
        return np.ones(count, bool)
    if isinstance(available, str | bytes) or not isinstance(available, Iterable):
        raise InputError(f"available must be {count} booleans or a list of arms, not {available!r}")
    if type(available) is np.ndarray and (available.dtype, available.shape) == (bool, (count,)):
        return available.copy()
    if isinstance(available, Mapping):
        available = checks.booleans(aligned(available, "available", arm_axis(bandit)), "available")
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
