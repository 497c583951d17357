"""The reward likelihood of Eq. 3.1, on statistics whose size does not grow with the rows."""

import math
from dataclasses import fields, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.problem import Bandit, Rows, limits
from ppl_its.runtime.linalg import apply, apply_transposed, product, pytree, static


@pytree
class GaussianRewards:
    """Sums over the pulls (a, r), free of the noise sd.

    They are taken about `origin`, a rough guess at θ, so that rewards near 10⁹ with a noise sd of 1
    lose no precision. Below, e = r − a·origin.
    """

    origin: Array  # (d,)
    gram: Array  # (d, d): Σ a aᵀ
    moment: Array  # (d,): Σ a e
    sum_squares: Array  # Σ e²
    count: Array

    def residual_squares(self, theta: Array) -> Array:
        """Σ (r − a·θ)²."""
        shift = theta - self.origin
        return self.sum_squares + (shift * (apply(self.gram, shift) - 2 * self.moment)).sum()

    def log_likelihood(self, theta: Array, noise_sd: Array) -> Array:
        normaliser = self.count * (jnp.log(noise_sd) + 0.5 * math.log(2 * math.pi))
        return -0.5 * self.residual_squares(theta) / noise_sd**2 - normaliser

    def expand(self, theta: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ, for a noise sd of 1."""
        return self.moment - apply(self.gram, theta - self.origin), self.gram

    def add(self, arm: Array, features: Array, reward: Array) -> "GaussianRewards":
        """The statistics after one more pull: a rank-one update."""
        residual = reward - (features * self.origin).sum()
        return GaussianRewards(
            self.origin,
            self.gram + features[:, None] * features[None, :],
            self.moment + features * residual,
            self.sum_squares + residual**2,
            self.count + 1,
        )


@pytree
class ClickRewards:
    """Counts of Bernoulli rewards with P(1) = sigmoid(a·θ).

    There is one row for each arm if `per_arm`. Otherwise features change, nothing reduces, and
    there is one row for each pull, followed by spare rows with no trials.
    """

    features: Array  # (R, d)
    trials: Array  # (R,)
    clicks: Array  # (R,)
    per_arm: bool = static()

    @property
    def count(self) -> Array:
        return self.trials.sum()

    def log_likelihood(self, theta: Array, noise_sd: Array | None = None) -> Array:
        logits = apply(self.features, theta)
        return (self.clicks * logits - self.trials * jax.nn.softplus(logits)).sum()

    def expand(self, theta: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ."""
        rate = jax.nn.sigmoid(apply(self.features, theta))
        weighted = self.features * (self.trials * rate * (1 - rate))[:, None]
        gradient = apply_transposed(self.features, self.clicks - self.trials * rate)
        return gradient, product(weighted.T, self.features)

    def add(self, arm: Array, features: Array, reward: Array) -> "ClickRewards":
        """The counts after one more pull, which needs a spare row unless `per_arm`."""
        row = jnp.arange(len(self.trials)) == (arm if self.per_arm else self.count)
        table = self.features if self.per_arm else jnp.where(row[:, None], features, self.features)
        return ClickRewards(table, self.trials + row, self.clicks + row * reward, self.per_arm)


Rewards = GaussianRewards | ClickRewards


def no_rewards(bandit: Bandit) -> Rewards:
    """The statistics of no pulls."""
    dim = bandit.dim
    if bandit.reward == "gaussian":
        return GaussianRewards(*_numpy(np.zeros(dim), np.zeros((dim, dim)), np.zeros(dim), 0, 0))
    features = np.zeros((1, dim)) if bandit.actions is None else bandit.actions
    none = np.zeros(len(features))
    features, trials, clicks = _numpy(features, none, none)
    return ClickRewards(features, trials, clicks, per_arm=bandit.actions is not None)


def with_rows(rewards: Rewards, bandit: Bandit, rows: Rows) -> Rewards:
    """The statistics after a batch of pulls. This runs in NumPy, so any batch size is free."""
    if not len(rows.arms):
        return rewards
    if isinstance(rewards, ClickRewards):
        return _with_clicks(rewards, bandit, rows)
    if rows.features is None and len(rows.arms) > 1:
        pulled, row_of, counts = np.unique(rows.arms, return_inverse=True, return_counts=True)
        design = bandit.actions[pulled]
    else:
        design, row_of, counts = rows.design(bandit), np.arange(len(rows.arms)), np.ones(1, int)
    gram = (design.T * counts) @ design
    origin, old_gram, moment, squares, count = (
        np.asarray(getattr(rewards, field.name)) for field in fields(rewards)
    )
    residuals = rows.rewards - (design @ origin)[row_of]
    if residuals @ residuals > 1e6 * squares:
        # These rewards lie far from the origin, so it moves to them first.
        slope = moment + np.bincount(row_of, residuals) @ design
        shift = _least_squares(old_gram + gram, slope)
        squares = squares + shift @ (old_gram @ shift - 2 * moment)
        origin, moment = origin + shift, moment - old_gram @ shift
        residuals = rows.rewards - (design @ origin)[row_of]
    moment = moment + np.bincount(row_of, residuals) @ design
    squares, count = squares + residuals @ residuals, count + len(residuals)
    return GaussianRewards(*_numpy(origin, old_gram + gram, moment, squares, count))


def _least_squares(gram: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """A solution that depends on the features' units only as θ does, even if it is not unique."""
    scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1.0))
    ridge = gram / np.outer(scale, scale) + 1e-12 * np.eye(len(gram))
    return np.linalg.solve(ridge, moment / scale) / scale


def _with_clicks(old: ClickRewards, bandit: Bandit, rows: Rows) -> ClickRewards:
    features, trials, clicks = (np.asarray(x) for x in (old.features, old.trials, old.clicks))
    if old.per_arm and rows.features is None:
        trials = trials + np.bincount(rows.arms, minlength=len(trials))
        clicks = clicks + np.bincount(rows.arms, rows.rewards, minlength=len(trials))
        new_trials, new_clicks = _numpy(trials, clicks)
        return replace(old, trials=new_trials, clicks=new_clicks)
    used = trials > 0
    size = int(used.sum()) + len(rows.arms)
    limits.within(size * bandit.dim, limits.MAX_CELLS, "feature values", "use fewer rows")
    # Room doubles, so that a learner recompiles only log₂ t times.
    capacity = max(256, 1 << (size - 1).bit_length())
    columns = [(features, rows.design(bandit)), (trials, np.ones(len(rows.arms)))]
    columns.append((clicks, rows.rewards))
    joined = [
        np.concatenate([have[used], new, np.zeros((capacity - size, *new.shape[1:]))])
        for have, new in columns
    ]
    all_features, all_trials, all_clicks = _numpy(*joined)
    return ClickRewards(all_features, all_trials, all_clicks, per_arm=False)


def _numpy(*values: object) -> tuple:
    return tuple(np.asarray(value, dtype=np.float64) for value in values)
