"""The rewards that a posterior is conditioned on, reduced as far as their family allows.

Their `with_rows` and `widened` run in NumPy, so that any batch size is free.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.model.rewards.family import Family
from ppl_its.problem import Bandit, Rows, limits
from ppl_its.runtime.diagonal import Diagonal, dense, spectrum
from ppl_its.runtime.linalg import SMALL, apply, apply_transposed, product, pytree, static
from ppl_its.runtime.size_classes import size_class, widened

FEWEST_ROWS = 256


@pytree
class GaussianRewards:
    """Sums over the pulls (a, r), free of the noise sd.

    They are taken about `origin`, a rough guess at θ, so that rewards near 10⁹ with a noise sd of 1
    lose no precision. Below, e = r − a·origin.
    """

    origin: Any  # (d,)
    products: Any  # (d, d): Σ a aᵀ; a `Diagonal` for independent arms
    moment: Any  # (d,): Σ a e
    sum_squares: Any  # Σ e²
    count: Any
    num_rows = 0  # The rows that each evaluation reads.

    @classmethod
    def empty(cls, dim: int, *, separable: bool) -> "GaussianRewards":
        products = Diagonal(np.zeros(dim)) if separable else np.zeros((dim, dim))
        return cls(np.zeros(dim), products, np.zeros(dim), np.zeros(()), np.zeros(()))

    @property
    def gram(self) -> Array:
        return dense(self.products)

    @property
    def is_separable(self) -> bool:
        return isinstance(self.products, Diagonal)

    @property
    def marks(self) -> tuple[Array, ...]:
        """Arrays that change with every reward."""
        return self.count, self.moment, self.sum_squares, self.origin

    def residual_squares(self, theta: Array) -> Array:
        """Σ (r − a·θ)²."""
        shift = theta - self.origin
        return self.sum_squares + (shift * (apply(self.products, shift) - 2 * self.moment)).sum()

    def log_likelihood(self, theta: Array, parameters: Any) -> Array:
        normaliser = self.count * (jnp.log(parameters.noise_sd) + 0.5 * math.log(2 * math.pi))
        return -0.5 * self.residual_squares(theta) / parameters.noise_sd**2 - normaliser

    def slope(self, theta: Array) -> Array:
        """Of the log-likelihood at θ, for a noise sd of 1."""
        return self.moment - apply(self.products, theta - self.origin)

    def expand(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ."""
        return self.slope(theta) / parameters.noise_sd**2, self.gram / parameters.noise_sd**2

    def expand_armwise(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The same with only the Hessian's diagonal, which is all of it if `is_separable`."""
        variance = parameters.noise_sd**2
        return self.slope(theta) / variance, self.products.diagonal() / variance

    def add(self, arm: Array, features: Array, reward: Array) -> "GaussianRewards":
        """The statistics after one more pull: a rank-one update."""
        residual = reward - (features * self.origin).sum()
        square = Diagonal(features**2) if self.is_separable else jnp.outer(features, features)
        return GaussianRewards(
            self.origin,
            added(self.products, square),
            self.moment + features * residual,
            self.sum_squares + residual**2,
            self.count + 1,
        )

    def with_rows(self, bandit: Bandit, rows: Rows, weights: Any = None) -> "GaussianRewards":
        """The statistics after a batch of pulls, each with a weight of 1 or one of `weights`."""
        if not len(rows.arms):
            return self
        if rows.features is None:
            design, row_of = bandit._options, rows.arms
        else:
            design, row_of = rows.features, np.arange(len(rows.arms))
        weights = np.ones(len(row_of)) if weights is None else weights
        counts = np.bincount(row_of, weights, len(design))
        if isinstance(design, Diagonal):
            products = added(self.products, Diagonal(counts))
        else:
            pulled = design[counts > 0]
            products = added(self.products, (pulled.T * counts[counts > 0]) @ pulled)
        origin, moment, squares = self.origin, self.moment, self.sum_squares
        residuals = rows.rewards - (design @ origin)[row_of]
        if residuals @ residuals > 1e6 * squares:
            # These rewards lie far from the origin, so it moves to them first.
            slope = moment + np.bincount(row_of, weights * residuals, len(design)) @ design
            shift = least_squares(products, slope)
            squares = squares + shift @ (self.products @ shift - 2 * moment)
            origin, moment = origin + shift, moment - self.products @ shift
            residuals = rows.rewards - (design @ origin)[row_of]
        moment = moment + np.bincount(row_of, weights * residuals, len(design)) @ design
        squares = squares + weights @ residuals**2
        return GaussianRewards(origin, products, moment, squares, self.count + weights.sum())

    def discounted(self, factor: Any) -> "GaussianRewards":
        """Every pull with its weight times `factor`."""
        return replace(jax.tree.map(lambda x: factor * x, self), origin=self.origin)

    def widened(self, arms: int, dim: int) -> "GaussianRewards":
        """The same pulls, with more entries of θ that they do not touch."""
        return jax.tree.map(lambda x: widened(x, *[dim] * x.ndim) if np.ndim(x) else x, self)


@pytree
class OneHot:
    """Rows of the identity matrix: the features of pulls of independent arms."""

    columns: Any  # (R,)
    dim: int = static()

    def apply(self, theta: Array) -> Array:
        return apply(self.dense(), theta) if self.dim <= SMALL else theta[self.columns]

    def apply_transposed(self, rows: Array) -> Array:
        if self.dim <= SMALL:  # A fused kernel cannot scatter.
            return apply_transposed(self.dense(), rows)
        return jnp.zeros(self.dim).at[self.columns].add(rows)

    def dense(self) -> Any:
        return 1.0 * (self.columns[:, None] == np.arange(self.dim)[None, :])


@pytree
class RewardRows:
    """Rewards of any other family, as rows of pulls that have the same features.

    If `per_arm`, the arms are fixed and the family's sums add up, and each arm has one row.
    Otherwise each pull has a row, or shares one with its equals, and spare rows with no trials
    follow. Each of the `sums` is also an attribute, as `clicks` is.
    """

    design: Any  # (R, d); a `Diagonal` or a `OneHot` for independent arms
    trials: Any  # (R,)
    sums: dict[str, Any]  # (R,) each
    per_arm: bool = static()
    family: Family = static()
    # What an agent has made of its older rows, with a noise sd of 1. See `agent/folding.py`.
    past: GaussianRewards | None = None

    def __getattr__(self, name: str) -> Array:
        try:
            return self.__dict__["sums"][name]
        except KeyError:
            raise AttributeError(f"these rewards have no {name!r}") from None

    @property
    def features(self) -> Array:
        return dense(self.design)

    @property
    def is_separable(self) -> bool:
        return isinstance(self.design, Diagonal | OneHot)

    @property
    def count(self) -> Array:
        return self.trials.sum() + (self.past.count if self.past else 0)

    @property
    def num_rows(self) -> int:
        return self.trials.shape[-1]

    @property
    def marks(self) -> tuple[Array, ...]:
        older = self.past.marks if self.past else ()
        return self.trials, *(self.sums[name] for name in sorted(self.sums)), *older

    def log_likelihood(self, theta: Array, parameters: Any = None) -> Array:
        """`parameters` are needed only by a family that has some."""
        recent = self._total(self._values(theta), parameters)
        return recent - 0.5 * self.past.residual_squares(theta) if self.past else recent

    def expand(self, theta: Array, parameters: Any = None) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ, less any convex rows."""
        (slope, weights), features = self._derivatives(theta, parameters), self.features
        gram = product((features * weights[:, None]).T, features)
        return slope, gram + self.past.gram if self.past else gram

    def expand_armwise(self, theta: Array, parameters: Any = None) -> tuple[Array, Array]:
        """The same with the Hessian's diagonal, where the rows are `is_separable`."""
        slope, weights = self._derivatives(theta, parameters)
        bends = apply_transposed(self.design, weights)
        return slope, bends + self.past.products.entries if self.past else bends

    def add(self, arm: Array, features: Array, reward: Array) -> "RewardRows":
        """The rows after one more pull, which needs a spare one unless `per_arm`."""
        row = jnp.arange(self.num_rows) == (arm if self.per_arm else (self.trials > 0).sum())
        design = self.design
        if isinstance(design, OneHot):
            design = OneHot(jnp.where(row, arm, design.columns), design.dim)
        elif not self.per_arm:
            design = jnp.where(row[:, None], features[None, :], design)
        sums = {
            k: self.sums[k] + jnp.where(row, x, 0) for k, x in self.family.sums(reward, jnp).items()
        }
        return replace(self, design=design, trials=self.trials + row.astype(float), sums=sums)

    def with_rows(self, bandit: Bandit, rows: Rows, weights: Any = None) -> "RewardRows":
        """The rows after a batch of pulls, each with a weight of 1 or one of `weights`."""
        if not len(rows.arms):
            return self
        trials = np.ones(len(rows.arms)) if weights is None else weights
        if rows.features is None and not self.family.reduces and len(trials) > FEWEST_ROWS:
            pairs, pair_of = np.unique([rows.arms, rows.rewards], axis=1, return_inverse=True)
            rows, trials = Rows(pairs[0].astype(int), pairs[1], None), np.bincount(pair_of, trials)
        sums = self.family.sums(rows.rewards, np)
        sums = {name: trials * x for name, x in sums.items()} if self.family.reduces else sums
        if self.per_arm and rows.features is None:
            sums = {
                k: self.sums[k] + np.bincount(rows.arms, x, self.num_rows) for k, x in sums.items()
            }
            return replace(
                self, trials=self.trials + np.bincount(rows.arms, trials, self.num_rows), sums=sums
            )
        old, used, past = self.design, self.trials > 0, self.past
        size = int(used.sum()) + len(trials)
        if isinstance(old, OneHot) and rows.features is None:
            design: Any = OneHot(rows.arms, old.dim)
        else:
            limits.within(size * bandit.dim, limits.MAX_CELLS, "feature values", "use fewer rows")
            old, design = self.features, rows.design(bandit)
            past = past and replace(past, products=past.gram)
        room = max(FEWEST_ROWS, 0 if self.per_arm else self.num_rows)
        room = room if size <= room else size_class(size, per_doubling=2)
        design, trials, sums = jax.tree.map(
            lambda have, new: widened(np.concatenate([have[used], new]), room),
            (old, self.trials, self.sums),
            (design, trials, sums),
        )
        return RewardRows(design, trials, sums, False, self.family, past)

    def discounted(self, factor: Any) -> "RewardRows":
        """Every pull with its weight times `factor`."""
        # A row whose weight underflowed would be taken for a spare one.
        trials = (factor * self.trials).clip(1e-300 * (self.trials > 0))
        sums = {k: factor * x for k, x in self.sums.items()} if self.family.reduces else self.sums
        past = self.past and self.past.discounted(factor)
        return replace(self, trials=trials, sums=sums, past=past)

    def widened(self, arms: int, dim: int) -> "RewardRows":
        """The same pulls, with more arms and entries of θ that they do not touch."""
        rows, design = arms if self.per_arm else None, self.design
        if isinstance(design, Diagonal | OneHot):
            design = Diagonal(np.ones(dim)) if self.per_arm else OneHot(self.design.columns, dim)
        else:
            design = widened(design, rows, dim)
        trials, sums = jax.tree.map(lambda x: widened(x, rows), (self.trials, self.sums))
        past = self.past and self.past.widened(arms, dim)
        return RewardRows(design, trials, sums, self.per_arm, self.family, past)

    def _derivatives(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The gradient in θ, and each row's weight in the Hessian."""
        values = self._values(theta)
        gradient = jax.grad(lambda values: self._total(values, parameters))
        slopes, bends = jax.jvp(gradient, (values,), (jnp.ones_like(values),))
        weights = jnp.maximum(-bends, 0.0)
        if not self.family.log_concave:  # A density with a corner is straight on both its sides.
            weights = jnp.where(bends == 0, slopes**2 / self.trials.clip(1e-300), weights)
        slope = apply_transposed(self.design, slopes)
        return slope + self.past.slope(theta) if self.past else slope, weights

    def _values(self, theta: Array) -> Array:
        values = apply(self.design, theta)
        if self.family.part is None:
            return values
        # A user's distribution may be undefined at the 0 of a spare row.
        return jnp.where(self.trials > 0, values, jax.lax.stop_gradient(theta[0]))

    def _total(self, values: Array, parameters: Any) -> Array:
        return self.family.log_likelihood(values, self.trials, self.sums, parameters).sum()


Rewards = GaussianRewards | RewardRows


def no_rewards(bandit: Bandit, family: Family) -> Rewards:
    """The statistics of no pulls."""
    if family.is_conjugate:
        return GaussianRewards.empty(bandit.dim, separable=bandit.is_independent)
    per_arm = family.reduces and bandit.actions is not None
    trials = np.zeros(len(bandit.actions) if per_arm else FEWEST_ROWS)
    if per_arm:
        design = bandit._options
    elif bandit.is_independent:
        design = OneHot(np.zeros(FEWEST_ROWS, np.int64), bandit.dim)
    else:
        design = np.zeros((FEWEST_ROWS, bandit.dim))
    return RewardRows(
        design, trials, dict.fromkeys(family.sums(trials, np), trials), per_arm, family
    )


def added(first: Any, second: Any) -> Any:
    """The sum of two matrices, which is a `Diagonal` if both are."""
    if isinstance(first, Diagonal) and isinstance(second, Diagonal):
        return Diagonal(first.entries + second.entries)
    return dense(first) + dense(second)


def equilibrated(gram: Any) -> tuple[np.ndarray, Any]:
    """Values and vectors V with Vᵀ gram V = diag(values), which do not depend on θ's units.

    Scaling first keeps the small eigenvalues accurate when the features' units differ widely.
    """
    squares = gram.diagonal()
    units = Diagonal(1 / np.sqrt(np.where(squares > 0, squares, 1.0)))
    values, vectors = spectrum(units @ gram @ units)
    return values, units @ vectors


def least_squares(gram: Any, moment: np.ndarray) -> np.ndarray:
    values, vectors = equilibrated(gram)
    return vectors @ (moment @ vectors / (values.clip(0) + 1e-12))
