"""Reward statistics as named arrays, for an agent's file."""

from typing import Any

import jax
import numpy as np

from ppl_its.inference.fast.reward_statistics import (
    Folded,
    GaussianRewards,
    OneHot,
    RewardRows,
    Rewards,
)
from ppl_its.problem import Bandit
from ppl_its.runtime.diagonal import Diagonal, compact

Arrays = dict[str, Any]


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def reward_arrays(name: str, rewards: Rewards) -> Arrays:
    """A matrix for independent arms is a vector: its diagonal, or the arm of each row."""
    if isinstance(rewards, GaussianRewards):
        arrays = {k: x for k, x in vars(rewards).items() if k != "products"}
        (arrays["gram"],) = jax.tree.leaves(rewards.products)
        return {f"{name}/{key}": x for key, x in arrays.items()}
    arrays = {"trials": rewards.trials, "per_arm": rewards.per_arm} | rewards.sums
    (arrays["features"],) = jax.tree.leaves(rewards.design)
    arrays = {f"{name}/{key}": x for key, x in arrays.items()}
    if folded := rewards.folded:
        arrays |= reward_arrays(f"{name}_folded", folded.in_theta)
        arrays |= {f"{name}_own/{k}": x for k, x in vars(folded).items() if k != "in_theta"}
    return arrays


def read_rewards(bandit: Bandit, arrays: Arrays, name: str) -> Rewards:
    def gaussian(gram: np.ndarray, **sums: Any) -> GaussianRewards:
        # Format 1 wrote every matrix out.
        matrix = (
            compact(gram)
            if bandit.is_independent and family.is_conjugate and gram.ndim == 2
            else gram
        )
        return GaussianRewards(products=Diagonal(gram) if gram.ndim == 1 else matrix, **sums)

    family, sums = bandit.family, under(arrays, f"{name}/")
    if family.is_conjugate:
        return gaussian(**sums)
    design, trials, per_arm = map(sums.pop, ("features", "trials", "per_arm"))
    if per_arm:
        design = bandit.options
    elif design.ndim == 1:
        design = OneHot(design, bandit.dim)
    folded = None
    # Format 2 called it `past`, and had no terms in the family's own parameters.
    if in_theta := under(arrays, f"{name}_folded/") or under(arrays, "past/"):
        own = vars(Folded.empty(bandit.dim, family.num_coordinates, separable=True))
        folded = Folded(**own | under(arrays, f"{name}_own/") | {"in_theta": gaussian(**in_theta)})
    return RewardRows(design, trials, sums, bool(per_arm), family, folded)
