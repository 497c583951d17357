"""The rewards that a posterior is conditioned on, reduced as far as their family allows."""

import math
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.model.rewards.family import Family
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
    num_rows = 0  # The rows that each evaluation reads.

    @property
    def marks(self) -> tuple[Array, ...]:
        """Arrays that change with every reward."""
        return self.count, self.moment, self.sum_squares, self.origin

    def residual_squares(self, theta: Array) -> Array:
        """Σ (r − a·θ)²."""
        shift = theta - self.origin
        return self.sum_squares + (shift * (apply(self.gram, shift) - 2 * self.moment)).sum()

    def log_likelihood(self, theta: Array, parameters: Any) -> Array:
        normaliser = self.count * (jnp.log(parameters.noise_sd) + 0.5 * math.log(2 * math.pi))
        return -0.5 * self.residual_squares(theta) / parameters.noise_sd**2 - normaliser

    def expand(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ."""
        slope = self.moment - apply(self.gram, theta - self.origin)
        return slope / parameters.noise_sd**2, self.gram / parameters.noise_sd**2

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

    def with_rows(self, bandit: Bandit, rows: Rows) -> "GaussianRewards":
        """The statistics after a batch of pulls. This runs in NumPy, so any batch size is free."""
        if not len(rows.arms):
            return self
        if rows.features is None and len(rows.arms) > 1:
            pulled, row_of, counts = np.unique(rows.arms, return_inverse=True, return_counts=True)
            design = bandit.actions[pulled]
        else:
            design, row_of, counts = rows.design(bandit), np.arange(len(rows.arms)), np.ones(1, int)
        gram = (design.T * counts) @ design
        origin, old_gram, moment, squares, count = (
            np.asarray(getattr(self, field.name)) for field in fields(self)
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

    def with_arm(self, bandit: Bandit) -> "GaussianRewards":
        """The same pulls in a bandit with one more arm, and perhaps one more entry of θ."""
        grown = (0, bandit.dim - len(self.origin))
        padded: Any = {k: np.pad(getattr(self, k), grown) for k in ("origin", "moment", "gram")}
        return replace(self, **padded)


@pytree
class RewardRows:
    """Rewards of any other family, as rows of pulls that have the same features.

    If `per_arm`, the arms are fixed and the family's sums add up, and each arm has one row.
    Otherwise each pull has a row, or shares one with its equals, and spare rows with no trials
    follow. Each of the `sums` is also an attribute, as `clicks` is.
    """

    features: Array  # (R, d)
    trials: Array  # (R,)
    sums: dict[str, Array]  # (R,) each
    per_arm: bool = static()
    family: Family = static()

    def __getattr__(self, name: str) -> Array:
        try:
            return self.__dict__["sums"][name]
        except KeyError:
            raise AttributeError(f"these rewards have no {name!r}") from None

    @property
    def count(self) -> Array:
        return self.trials.sum()

    @property
    def num_rows(self) -> int:
        return self.trials.shape[-1]

    @property
    def marks(self) -> tuple[Array, ...]:
        return self.trials, *(self.sums[name] for name in sorted(self.sums))

    def log_likelihood(self, theta: Array, parameters: Any = None) -> Array:
        """`parameters` are needed only by a family that has some."""
        return self._total(self._values(theta), parameters)

    def expand(self, theta: Array, parameters: Any = None) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ, less any convex rows."""
        values = self._values(theta)
        slope = jax.grad(lambda values: self._total(values, parameters))
        slopes, bends = jax.jvp(slope, (values,), (jnp.ones_like(values),))
        weights = jnp.maximum(-bends, 0.0)
        if not self.family.log_concave:  # A density with a corner is straight on both its sides.
            weights = jnp.where(bends == 0, slopes**2 / jnp.maximum(self.trials, 1), weights)
        weighted = self.features * weights[:, None]
        return apply_transposed(self.features, slopes), product(weighted.T, self.features)

    def add(self, arm: Array, features: Array, reward: Array) -> "RewardRows":
        """The rows after one more pull, which needs a spare one unless `per_arm`."""
        row = jnp.arange(self.num_rows) == (arm if self.per_arm else (self.trials > 0).sum())
        table = self.features if self.per_arm else jnp.where(row[:, None], features, self.features)
        sums = {k: self.sums[k] + row * x for k, x in self.family.sums(reward, jnp).items()}
        return replace(self, features=table, trials=self.trials + row, sums=sums)

    def with_rows(self, bandit: Bandit, rows: Rows) -> "RewardRows":
        """The rows after a batch of pulls. This runs in NumPy, so any batch size is free."""
        if not len(rows.arms):
            return self
        old = jax.tree.map(np.asarray, self)
        if self.per_arm and rows.features is None:

            def added(have: np.ndarray, new: Any) -> Any:
                return have + np.bincount(rows.arms, new, minlength=self.num_rows)

            sums = jax.tree.map(added, old.sums, self.family.sums(rows.rewards, np))
            return replace(old, trials=added(old.trials, None), sums=sums)
        trials: Any = np.ones(len(rows.arms))
        if rows.features is None and not self.family.reduces and len(trials) > _FEWEST_ROWS:
            pairs, counts = np.unique([rows.arms, rows.rewards], axis=1, return_counts=True)
            rows, trials = Rows(pairs[0].astype(int), pairs[1], None), 1.0 * counts
        used = old.trials > 0
        size = int(used.sum()) + len(trials)
        limits.within(size * bandit.dim, limits.MAX_CELLS, "feature values", "use fewer rows")
        # Room doubles, so that a learner recompiles only log₂ t times.
        spare = max(_FEWEST_ROWS, 1 << (size - 1).bit_length()) - size
        design: Any = rows.design(bandit)
        new = RewardRows(design, trials, self.family.sums(rows.rewards, np), False, self.family)
        return jax.tree.map(
            lambda have, new: np.concatenate([have[used], new, np.zeros((spare, *new.shape[1:]))]),
            replace(old, per_arm=False),
            new,
        )

    def with_arm(self, bandit: Bandit) -> "RewardRows":
        """The same pulls in a bandit with one more arm, and perhaps one more entry of θ."""
        if self.per_arm:
            return replace(jax.tree.map(lambda x: np.pad(x, (0, 1)), self), features=bandit.actions)
        features: Any = np.pad(self.features, [(0, 0), (0, bandit.dim - self.features.shape[1])])
        return replace(self, features=features)

    def _values(self, theta: Array) -> Array:
        values = apply(self.features, theta)
        if self.family.part is None:
            return values
        # A user's distribution may be undefined at the 0 of a spare row.
        return jnp.where(self.trials > 0, values, jax.lax.stop_gradient(theta[0]))

    def _total(self, values: Array, parameters: Any) -> Array:
        return self.family.log_likelihood(values, self.trials, self.sums, parameters).sum()


Rewards = GaussianRewards | RewardRows
_FEWEST_ROWS = 256


def no_rewards(bandit: Bandit, family: Family) -> Rewards:
    """The statistics of no pulls."""
    dim = bandit.dim
    if family.is_conjugate:
        return GaussianRewards(*_numpy(np.zeros(dim), np.zeros((dim, dim)), np.zeros(dim), 0, 0))
    per_arm = family.reduces and bandit.actions is not None
    features = bandit.actions if per_arm else np.zeros((_FEWEST_ROWS, dim))
    features, trials = _numpy(features, np.zeros(len(features)))
    sums = dict.fromkeys(family.sums(np.zeros(0), np), trials)
    return RewardRows(features, trials, sums, per_arm, family)


def _least_squares(gram: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """A solution that depends on the features' units only as θ does, even if it is not unique."""
    scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1.0))
    ridge = gram / np.outer(scale, scale) + 1e-12 * np.eye(len(gram))
    return np.linalg.solve(ridge, moment / scale) / scale


def _numpy(*values: object) -> tuple:
    return tuple(np.asarray(value, dtype=np.float64) for value in values)
