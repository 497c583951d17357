"""Moving an agent's data to their places in a bandit that has more arms."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_its.agent.arms import extended
from ppl_its.agent.book import Columns
from ppl_its.inference.fast.reward_statistics import GaussianRewards, OneHot, Rewards
from ppl_its.problem import Bandit, Demonstrations
from ppl_its.problem.bandit import arm_labels, theta_labels


class Relabelling:
    """From one bandit's arms and entries of θ to their places in another, which has more."""

    def __init__(self, old: Bandit, new: Bandit) -> None:
        assert old.num_arms and new.num_arms
        self.new, self.count = new, new.num_arms
        self.arms = _places(arm_labels(old, old.num_arms), arm_labels(new, self.count))
        self.entries = np.arange(old.dim)
        if old.is_independent and new.is_independent:
            self.entries = self.arms
        elif old.feature_names and new.feature_names:
            self.entries = _places(theta_labels(old), theta_labels(new))

    def columns(self, columns: Columns) -> Columns:
        """Of a `Book`."""
        moved: Columns = {
            name: self.arms[columns[name]] for name in ("played", "arm") if name in columns
        }
        if "num_arms" in columns:
            moved["num_arms"] = np.maximum.accumulate(self.arms)[columns["num_arms"] - 1] + 1
        if "features" in columns:
            moved["features"] = np.zeros((len(columns["time"]), self.new.dim))
            moved["features"][:, self.entries] = columns["features"]
        return columns | moved

    def log(self, log: Demonstrations) -> Demonstrations:
        dim, features, expert = self.new.dim, log.features, log.expert
        offered = np.zeros((len(log), self.count), bool)
        offered[:, self.arms] = True if log.available is None else log.available
        if features is not None:
            features = np.zeros((len(log), self.count, dim))
            features[:, self.arms[:, None], self.entries] = log.features
        if np.ndim(cov := expert.belief_cov):
            variance = (cov if cov.ndim == 1 else cov.diagonal()).mean()
            for _ in range(dim - len(self.entries)):
                cov = extended(cov, variance)
            expert = replace(
                expert, belief_cov=cov[np.ix_(*[_order(self.entries, dim)] * cov.ndim)]
            )
        if expert.lean is not None:
            expert = replace(expert, lean=np.bincount(self.entries, expert.lean, dim))
        return replace(log, expert=expert, available=offered, features=features)

    def rewards(self, rewards: Any) -> Rewards:
        new, order = self.new, _order(self.entries, self.new.dim)

        def reordered(sums: GaussianRewards) -> GaussianRewards:
            return jax.tree.map(lambda x: x[np.ix_(*[order] * x.ndim)] if np.ndim(x) else x, sums)

        rewards = rewards.widened(self.count, new.dim)
        if isinstance(rewards, GaussianRewards):
            return reordered(rewards)
        if rewards.per_arm:
            by_arm = _order(self.arms, self.count)
            trials, sums = jax.tree.map(lambda x: x[by_arm], (rewards.trials, rewards.sums))
            return replace(rewards, design=new.options, trials=trials, sums=sums)
        design, folded = rewards.design, rewards.folded
        is_one_hot = isinstance(design, OneHot)
        design = OneHot(self.arms[design.columns], new.dim) if is_one_hot else design[:, order]
        if folded:
            folded = replace(folded, in_theta=reordered(folded.in_theta), cross=folded.cross[order])
        return replace(rewards, design=design, folded=folded)


def _places(labels: list[Any], among: list[Any]) -> np.ndarray:
    return pd.Index(among, object).get_indexer(pd.Index(labels, object))


def _order(places: np.ndarray, dim: int) -> np.ndarray:
    """For each entry of the new θ, its place in the old one with the new entries at its end."""
    return np.argsort(np.concatenate([places, np.setdiff1d(np.arange(dim), places)]))
