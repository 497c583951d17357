"""The rewards that a posterior is conditioned on, reduced as far as their family allows.

`add` turns pulls into these statistics, for a fit, an agent and a simulation alike. While JAX
traces, it keeps their shapes. In NumPy it makes room, so a batch of any size compiles nothing.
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
from ppl_its.runtime.loops import namespace, sum_by, with_rows_at
from ppl_its.runtime.size_classes import size_class, widened

FEWEST_ROWS = 256


@pytree
class GaussianRewards:
    """Sums over the pulls (a, r), free of the noise sd.

    They are taken about `origin`, a rough guess at θ, so that rewards near 10⁹ with a noise sd of 1
    lose no precision. Below, e = r − a·origin. A pull whose noise sd is c times the common one has
    the weight 1 / c² in all but `count`, and the log-likelihood leaves out the constant log c.
    """

    origin: Any  # (d,)
    products: Any  # (d, d): Σ a aᵀ; a `Diagonal` for independent arms
    moment: Any  # (d,): Σ a e
    sum_squares: Any  # Σ e²
    count: Any
    is_summed = True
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
        return self.sum_squares + (shift * (_times(self.products, shift) - 2 * self.moment)).sum()

    def log_likelihood(self, theta: Array, parameters: Any) -> Array:
        normaliser = self.count * (jnp.log(parameters.noise_sd) + 0.5 * math.log(2 * math.pi))
        return -0.5 * self.residual_squares(theta) / parameters.noise_sd**2 - normaliser

    def slope(self, theta: Array) -> Array:
        """Of the log-likelihood at θ, for a noise sd of 1."""
        return self.moment - _times(self.products, theta - self.origin)

    def expand(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ."""
        return self.slope(theta) / parameters.noise_sd**2, self.gram / parameters.noise_sd**2

    def expand_armwise(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The same with only the Hessian's diagonal, which is all of it if `is_separable`."""
        variance = parameters.noise_sd**2
        return self.slope(theta) / variance, self.products.diagonal() / variance

    def add(self, rows: Rows, actions: Any) -> "GaussianRewards":
        """The statistics after more pulls. `actions` (K, d) serve where those have no features."""
        xp, pulls = namespace(rows.rewards), _weights(rows)
        weights = pulls if rows.noise_ratios is None else pulls / rows.noise_ratios**2
        if rows.features is None and (isinstance(actions, Diagonal) or len(weights) > len(actions)):
            design, row_of = actions, rows.arms  # Each arm has one row, which its pulls share.
        else:
            design, row_of = _features(rows, actions), None

        def total(each: Any) -> Any:
            return each if row_of is None else sum_by(row_of, each, len(design))

        def residuals_about(origin: Any) -> Any:
            means = _times(design, origin)
            return rows.rewards - (means if row_of is None else means[row_of])

        products = added(self.products, gram_of(design, total(weights)))
        origin, moment, squares = self.origin, self.moment, self.sum_squares
        residuals = residuals_about(origin)
        if xp is np and residuals @ residuals > 1e6 * squares:
            # These rewards lie far from the origin, so it moves to them first.
            shift = least_squares(products, moment + total(weights * residuals) @ design)
            squares = squares + shift @ (self.products @ shift - 2 * moment)
            origin, moment = origin + shift, moment - self.products @ shift
            residuals = residuals_about(origin)
        moment = moment + _times(design.T, total(weights * residuals))
        squares = squares + (weights * residuals**2).sum()
        return GaussianRewards(origin, products, moment, squares, self.count + pulls.sum())

    def discounted(self, factor: Any) -> "GaussianRewards":
        """Every pull with its weight times `factor`."""
        return replace(jax.tree.map(lambda x: factor * x, self), origin=self.origin)

    def widened(self, arms: int, dim: int) -> "GaussianRewards":
        """The same pulls, with more entries of θ that they do not touch."""
        return jax.tree.map(lambda x: widened(x, *[dim] * x.ndim) if np.ndim(x) else x, self)


@pytree
class Folded:
    """A quadratic in place of many rows' log-likelihood. See `agent/folding.py`.

    It is in θ and in φ, the family's own p parameters as `Family.coordinates` gives them.
    """

    in_theta: GaussianRewards  # at φ = `anchor`, with a noise sd of 1
    anchor: Any  # (p,)
    slope: Any  # (p,): in φ, at θ = `in_theta.origin`
    curvature: Any  # (p, p)
    cross: Any  # (d, p): minus the second derivative in θ and φ

    @classmethod
    def empty(cls, dim: int, count: int, *, separable: bool) -> "Folded":
        zeros = map(np.zeros, [(count,), (count,), (count, count), (dim, count)])
        return cls(GaussianRewards.empty(dim, separable=separable), *zeros)

    def log_likelihood(self, theta: Any, phi: Any) -> Any:
        gap, shift = phi - self.anchor, theta - self.in_theta.origin
        slope = self.slope - _times(self.cross.T, shift) - 0.5 * _times(self.curvature, gap)
        return (gap * slope).sum() - 0.5 * self.in_theta.residual_squares(theta)

    def theta_slope(self, theta: Any, phi: Any) -> Any:
        return self.in_theta.slope(theta) - _times(self.cross, phi - self.anchor)

    def about(self, theta: np.ndarray, phi: np.ndarray) -> "Folded":
        """The same quadratic up to a constant, expanded about another point."""
        moment, shift = self.theta_slope(theta, phi), theta - self.in_theta.origin
        slope = self.slope - shift @ self.cross - self.curvature @ (phi - self.anchor)
        in_theta = replace(self.in_theta, origin=theta, moment=moment, sum_squares=np.zeros(()))
        return replace(self, in_theta=in_theta, anchor=phi, slope=slope)

    def __add__(self, other: "Folded") -> "Folded":
        """Expanded where `other` is."""
        origin = other.in_theta.origin
        total = jax.tree.map(np.add, self.about(origin, other.anchor), other)
        return replace(total, in_theta=replace(total.in_theta, origin=origin), anchor=other.anchor)

    def discounted(self, factor: Any) -> "Folded":
        terms = (factor * x for x in (self.slope, self.curvature, self.cross))
        return Folded(self.in_theta.discounted(factor), self.anchor, *terms)

    def widened(self, arms: int, dim: int) -> "Folded":
        in_theta = self.in_theta.widened(arms, dim)
        return replace(self, in_theta=in_theta, cross=widened(self.cross, dim))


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
    follow.
    """

    design: Any  # (R, d); a `Diagonal` or a `OneHot` for independent arms
    trials: Any  # (R,)
    sums: dict[str, Any]  # (R,) each
    per_arm: bool = static()
    family: Family = static()
    folded: Folded | None = None  # an agent's other rows
    is_summed = True

    @property
    def clicks(self) -> Array:
        """(R,), where the rewards are clicks."""
        return self.sums["clicks"]

    @property
    def features(self) -> Array:
        return dense(self.design)

    @property
    def is_separable(self) -> bool:
        return isinstance(self.design, Diagonal | OneHot)

    @property
    def count(self) -> Array:
        return self.trials.sum() + (self.folded.in_theta.count if self.folded else 0)

    @property
    def num_rows(self) -> int:
        return self.trials.shape[-1]

    @property
    def marks(self) -> tuple[Array, ...]:
        others = self.folded.in_theta.marks if self.folded else ()
        return self.trials, *(self.sums[name] for name in sorted(self.sums)), *others

    def log_likelihood(self, theta: Array, parameters: Any = None) -> Array:
        """`parameters` are needed only by a family that has some."""
        total = self._total(self._values(theta), parameters)
        if self.folded:
            total += self.folded.log_likelihood(theta, self.family.coordinates(parameters))
        return total

    def expand(self, theta: Array, parameters: Any = None) -> tuple[Array, Array]:
        """The log-likelihood's gradient and negative Hessian at θ, less any convex rows."""
        (slope, weights), features = self._derivatives(theta, parameters), self.features
        gram = product((features * weights[:, None]).T, features)
        return slope, gram + self.folded.in_theta.gram if self.folded else gram

    def expand_armwise(self, theta: Array, parameters: Any = None) -> tuple[Array, Array]:
        """The same with the Hessian's diagonal, where the rows are `is_separable`."""
        slope, weights = self._derivatives(theta, parameters)
        bends = apply_transposed(self.design, weights)
        return slope, bends + self.folded.in_theta.products.entries if self.folded else bends

    def add(self, rows: Rows, actions: Any) -> "RewardRows":
        """The rows after more pulls. `actions` (K, d) serve where those have no features."""
        xp, trials = namespace(rows.rewards), _weights(rows)
        sums = self.family.sums(rows.rewards, xp)
        sums = {name: trials * x for name, x in sums.items()} if self.family.reduces else sums
        if self.per_arm and rows.features is None:
            trials, sums = jax.tree.map(
                lambda have, new: have + sum_by(rows.arms, new, self.num_rows),
                (self.trials, self.sums),
                (trials, sums),
            )
            return replace(self, trials=trials, sums=sums)
        is_one_hot = isinstance(self.design, OneHot) and rows.features is None
        design = OneHot(rows.arms, self.design.dim) if is_one_hot else _features(rows, actions)
        old = self if xp is jnp else self._with_room(len(trials), is_one_hot)
        places = (old.trials > 0).sum() + xp.cumsum(trials > 0) - 1
        design, trials, sums = jax.tree.map(
            lambda have, new: with_rows_at(have, xp.where(trials > 0, places, old.num_rows), new),
            (old.design, old.trials, old.sums),
            (design, trials, sums),
        )
        return replace(old, design=design, trials=trials, sums=sums)

    def take(self, at: Any, room: int = 0) -> "RewardRows":
        """Some of the rows, and spare ones up to `room`."""

        def some(column: np.ndarray) -> np.ndarray:
            return widened(kept := column[at], max(room, len(kept)))

        return replace(jax.tree.map(some, replace(self, folded=None)), folded=self.folded)

    def merged(self) -> "RewardRows":
        """With equal rows as one, in an order that does not depend on theirs, and no spare ones."""
        rows = self.take(self.trials > 0)
        (design,), (first, *_) = jax.tree.leaves(rows.design), jax.tree.leaves(rows.sums)
        keys = np.column_stack([design] if self.family.reduces else [design, first])
        # Sorting by a fixed projection brings equal rows together far faster than `np.unique`.
        mixture = np.sqrt(np.pi + np.arange(keys.shape[1]))
        order = np.argsort((keys * mixture).sum(1), kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=np.nan).any(1))
        if not len(starts):
            return rows
        totals = rows.sums if self.family.reduces else {}
        totals = {name: np.add.reduceat(x[order], starts) for name, x in totals.items()}
        trials, rows = np.add.reduceat(rows.trials[order], starts), rows.take(order[starts])
        return replace(rows, trials=trials, sums=rows.sums | totals)

    def compacted(self) -> "RewardRows":
        """With equal rows merged, in the least class of size that holds them."""
        if self.per_arm or self.num_rows <= FEWEST_ROWS:
            return self
        rows = self.merged()
        return rows.take(slice(None), _room(rows.num_rows))

    def discounted(self, factor: Any) -> "RewardRows":
        """Every pull with its weight times `factor`."""
        # A row whose weight underflowed would be taken for a spare one.
        trials = (factor * self.trials).clip(1e-300 * (self.trials > 0))
        sums = {k: factor * x for k, x in self.sums.items()} if self.family.reduces else self.sums
        folded = self.folded and self.folded.discounted(factor)
        return replace(self, trials=trials, sums=sums, folded=folded)

    def widened(self, arms: int, dim: int) -> "RewardRows":
        """The same pulls, with more arms and entries of θ that they do not touch."""
        rows, design = arms if self.per_arm else None, self.design
        if isinstance(design, Diagonal | OneHot):
            design = Diagonal(np.ones(dim)) if self.per_arm else OneHot(self.design.columns, dim)
        else:
            design = widened(design, rows, dim)
        trials, sums = jax.tree.map(lambda x: widened(x, rows), (self.trials, self.sums))
        folded = self.folded and self.folded.widened(arms, dim)
        return RewardRows(design, trials, sums, self.per_arm, self.family, folded)

    def _with_room(self, count: int, is_one_hot: bool) -> "RewardRows":
        """With `count` spare rows, and unless `is_one_hot` with the features written out."""
        rows, size = self, int((self.trials > 0).sum()) + count
        if self.per_arm or (self.is_separable and not is_one_hot):
            old = self.folded
            folded = old and replace(
                old, in_theta=replace(old.in_theta, products=old.in_theta.gram)
            )
            rows = replace(self, design=self.features, per_arm=False, folded=folded)
        is_full = self.per_arm or size > self.num_rows
        return rows.take(rows.trials > 0, _room(size)) if is_full else rows

    def _derivatives(self, theta: Array, parameters: Any) -> tuple[Array, Array]:
        """The gradient in θ, and each row's weight in the Hessian."""
        values = self._values(theta)
        gradient = jax.grad(lambda values: self._total(values, parameters))
        slopes, bends = jax.jvp(gradient, (values,), (jnp.ones_like(values),))
        weights = jnp.maximum(-bends, 0.0)
        if not self.family.log_concave:  # A density with a corner is straight on both its sides.
            weights = jnp.where(bends == 0, slopes**2 / self.trials.clip(1e-300), weights)
        slope = apply_transposed(self.design, slopes)
        if self.folded:
            slope += self.folded.theta_slope(theta, self.family.coordinates(parameters))
        return slope, weights

    def _values(self, theta: Array) -> Array:
        values = apply(self.design, theta)
        if self.family.part is None:
            return values
        # A user's distribution may be undefined at the 0 of a spare row.
        return jnp.where(self.trials > 0, values, jax.lax.stop_gradient(theta[0]))

    def _total(self, values: Array, parameters: Any) -> Array:
        return self.family.log_likelihood(values, self.trials, self.sums, parameters).sum()


Rewards = GaussianRewards | RewardRows


def no_rewards(family: Family, actions: Any, dim: int, room: int = FEWEST_ROWS) -> Rewards:
    """The statistics of no pulls, with `room` rows where the pulls cannot be summed.

    `actions` is (K, d), a `Diagonal` for independent arms, or None where the features change.
    """
    is_independent = isinstance(actions, Diagonal)
    if family.is_conjugate:
        return GaussianRewards.empty(dim, separable=is_independent)
    per_arm = family.reduces and actions is not None
    trials = np.zeros(len(actions) if per_arm else room)
    design = OneHot(np.zeros(room, np.int64), dim) if is_independent else np.zeros((room, dim))
    sums = dict.fromkeys(family.sums(trials, np), trials)
    return RewardRows(actions if per_arm else design, trials, sums, per_arm, family)


def statistics_of(bandit: Bandit, family: Family, rows: Rows) -> Rewards:
    rewards = no_rewards(family, bandit.options, bandit.dim)
    if isinstance(rewards, RewardRows) and not (rewards.per_arm or rewards.is_separable):
        cells = len(rows.arms) * bandit.dim
        limits.within(cells, limits.MAX_CELLS, "feature values", "use fewer rows")
    rewards = rewards.add(rows, bandit.options) if len(rows.arms) else rewards
    return rewards.compacted() if isinstance(rewards, RewardRows) else rewards


def _weights(rows: Rows) -> Any:
    xp = namespace(rows.rewards)
    return xp.ones(len(rows.arms)) if rows.weights is None else rows.weights


def _features(rows: Rows, actions: Any) -> Any:
    return actions[rows.arms] if rows.features is None else rows.features


def _room(size: int) -> int:
    return max(FEWEST_ROWS, size_class(size, per_doubling=2))


def _times(matrix: Any, vector: Any) -> Any:
    """matrix @ vector, in NumPy if both are NumPy's."""
    is_traced = namespace(vector) is jnp or namespace(getattr(matrix, "entries", matrix)) is jnp
    return apply(matrix, vector) if is_traced else matrix @ vector


def gram_of(design: Any, weights: Any) -> Any:
    """Σ weight a aᵀ over the rows a of a design."""
    if isinstance(design, Diagonal):
        return Diagonal(weights)
    if isinstance(design, OneHot):
        return Diagonal(sum_by(design.columns, weights, design.dim))
    return (product if namespace(weights) is jnp else np.matmul)(design.T * weights, design)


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
