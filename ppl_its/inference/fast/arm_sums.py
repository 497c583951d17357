"""Gaussian rewards whose noise is each arm's own, as sums for each arm."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.fast.gaussian_sums import (
    Matrix,
    features_of,
    gram_of,
    least_squares,
    times,
    weights_of,
)
from ppl_its.inference.rewards import Arrays, Folding, Keeper, Places, under
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Bandit, Rows, limits
from ppl_its.runtime.arrays import AnyArray, namespace, sum_by, widened
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import product
from ppl_its.runtime.pytrees import pytree


@pytree
class ArmSums:
    """Those of `GaussianRewards`, for each of K arms, in the m numbers that its rewards follow.

    With a `design`, that is the arm's one value. Where the features change it is all of θ.
    """

    design: Matrix | None
    origin: Float[AnyArray, " d"]
    products: Float[AnyArray, "K m m"]
    moments: Float[AnyArray, "K m"]
    sum_squares: Float[AnyArray, " K"]
    counts: Float[AnyArray, " K"]
    is_summed: ClassVar[bool] = True

    @classmethod
    def empty(cls, design: Matrix | None, arms: int, dim: int) -> "ArmSums":
        size = dim if design is None else 1
        _require_room(arms, size)
        return cls(
            design=design,
            origin=np.zeros(dim),
            products=np.zeros((arms, size, size)),
            moments=np.zeros((arms, size)),
            sum_squares=np.zeros(arms),
            counts=np.zeros(arms),
        )

    @property
    def count(self) -> Float[AnyArray, ""]:
        return self.counts.sum()

    @property
    def num_rows(self) -> int:
        return self.moments.shape[-2] * self.moments.shape[-1]

    @property
    def is_separable(self) -> bool:
        return isinstance(self.design, Diagonal)

    @property
    def marks(self) -> tuple[AnyArray, ...]:
        return self.counts, self.moments, self.sum_squares, self.origin

    def residual_squares(self, theta: Float[AnyArray, " d"]) -> Float[Array, " K"]:
        shift = self._by_arm(theta - self.origin)
        change = shift * (self._times_products(shift) - 2 * self.moments)
        return jnp.maximum(self.sum_squares + change.sum(1), 0.0)

    def log_likelihood(self, theta: Float[Array, " d"], parameters: Parameters) -> Float[Array, ""]:
        sds = parameters.noise_sds
        normalisers = self.counts * (jnp.log(sds) + 0.5 * math.log(2 * math.pi))
        return -(0.5 * self.residual_squares(theta) / sds**2 + normalisers).sum()

    def expand(self, theta: Array, parameters: Parameters) -> tuple[Array, Array]:
        weights = parameters.noise_sds**-2
        return self._slope(theta, weights), jnp.asarray(dense(self._gram(weights)))

    def expand_armwise(self, theta: Array, parameters: Parameters) -> tuple[Array, Array]:
        weights = parameters.noise_sds**-2
        return self._slope(theta, weights), weights * self.products[:, 0, 0]

    def curvatures(self, basis: Float[Array, "d r"], parameters: Parameters) -> Float[Array, "K r"]:
        """Of each arm's log-likelihood, along each column of `basis`."""
        if self.design is None:
            found = (basis * product(self.products, basis)).sum(1)
        else:
            found = self.products[:, 0] * product(dense(self.design), basis) ** 2
        return found.clip(0) / parameters.noise_sds[:, None] ** 2

    def add(self, rows: Rows, actions: Matrix | None) -> "ArmSums":
        old = self if rows.features is None else self._written_out()
        xp = namespace(rows.rewards)
        pulls = weights_of(rows)
        weights = pulls if rows.noise_ratios is None else pulls / rows.noise_ratios**2
        own = features_of(rows, actions) if old.design is None else xp.ones((len(pulls), 1))

        def total(each: AnyArray) -> AnyArray:
            return _cross_products(rows, each, weights[:, None], len(self.counts))

        def residuals_about(origin: AnyArray) -> AnyArray:
            if old.design is None:
                return rows.rewards - times(own, origin)
            return rows.rewards - times(old.design, origin)[rows.arms]

        products = old.products + _cross_products(
            rows, own, weights[:, None] * own, len(self.counts)
        )
        residuals = residuals_about(old.origin)[:, None]
        if xp is np and (residuals[:, 0] ** 2 > 1e6 * old.sum_squares[rows.arms]).any():
            # These rewards lie far from the origin, so it moves to them first.
            moments = old.moments + total(own * residuals)[..., 0]
            gram = replace(old, products=products)._gram(np.ones(len(self.counts)))
            old = old._shifted(least_squares(gram, old._summed(moments)))
            residuals = residuals_about(old.origin)[:, None]
        return replace(
            old,
            products=products,
            moments=old.moments + total(own * residuals)[..., 0],
            sum_squares=old.sum_squares + total(residuals**2)[:, 0, 0],
            counts=old.counts + sum_by(rows.arms, pulls, len(self.counts)),
        )

    def discounted(self, factor: float | AnyArray) -> "ArmSums":
        sums = jax.tree.map(lambda x: factor * x, self._sums)
        return ArmSums(self.design, self.origin, *sums)

    def widened(self, arms: int, dim: int) -> "ArmSums":
        size = dim if self.design is None else 1
        sums = [widened(x, arms, *[size] * (x.ndim - 1)) for x in self._sums]
        design = self.design
        if isinstance(design, Diagonal):
            design = Diagonal(np.ones(dim))
        elif design is not None:
            design = widened(design, arms, dim)
        return ArmSums(design, widened(self.origin, dim), *sums)

    def relabelled(self, places: Places) -> "ArmSums":
        wider = self.widened(places.num_arms, places.bandit.dim)
        design = None if self.design is None else places.bandit.options
        entries = places.entry_order if design is None else np.zeros(1, int)
        sums = [x[np.ix_(places.arm_order, *[entries] * (x.ndim - 1))] for x in wider._sums]
        return ArmSums(design, wider.origin[places.entry_order], *sums)

    def as_arrays(self, name: str) -> Arrays:
        arrays = vars(self) | {"design": self.design is not None}
        return {f"{name}/arms/{key}": np.asarray(x) for key, x in arrays.items()}

    def restored(self, arrays: Arrays, name: str, bandit: Bandit) -> "ArmSums":
        own = under(arrays, f"{name}/arms/")
        return ArmSums(bandit.options if own.pop("design") else None, **own)

    def information(
        self, theta: Float[np.ndarray, " d"], of_a_pull: Callable[[np.ndarray], np.ndarray]
    ) -> Matrix:
        return self._gram(np.broadcast_to(of_a_pull(theta[:1]), len(self.counts)))

    def keeper(self, model: ModelSpec, folding: Folding) -> Keeper:
        return Keeper()

    @property
    def _sums(self) -> list[AnyArray]:
        return [self.products, self.moments, self.sum_squares, self.counts]

    def _by_arm(self, vector: Float[AnyArray, " d"]) -> Float[AnyArray, "#K m"]:
        return vector[None] if self.design is None else times(self.design, vector)[:, None]

    def _summed(self, by_arm: Float[AnyArray, "K m"]) -> Float[Array, " d"]:
        """The transpose of `_by_arm`."""
        return by_arm.sum(0) if self.design is None else times(self.design.T, by_arm[:, 0])  # type: ignore[return-value]

    def _times_products(self, shift: Float[AnyArray, "#K m"]) -> Float[AnyArray, "K m"]:
        if self.design is not None:
            return self.products[:, 0] * shift
        return times(self.products.reshape(-1, shift.shape[1]), shift[0]).reshape(
            self.moments.shape
        )

    def _slope(self, theta: Array, weights: Float[Array, " K"]) -> Float[Array, " d"]:
        slopes = self.moments - self._times_products(self._by_arm(theta - self.origin))
        return self._summed(weights[:, None] * slopes)

    def _gram(self, weights: Float[AnyArray, " K"]) -> Matrix:
        weighted = weights[:, None, None] * self.products
        return weighted.sum(0) if self.design is None else gram_of(self.design, weighted[:, 0, 0])

    def _shifted(self, shift: Float[np.ndarray, " d"]) -> "ArmSums":
        """The same sums about an origin that has moved by `shift`."""
        own = self._by_arm(shift)
        change = self._times_products(own)
        squares = self.sum_squares + (own * (change - 2 * self.moments)).sum(1)
        moments = self.moments - change
        return replace(self, origin=self.origin + shift, moments=moments, sum_squares=squares)

    def _written_out(self) -> "ArmSums":
        """Without a design, for pulls that bring their own features."""
        if self.design is None:
            return self
        _require_room(*self.design.shape)
        rows = dense(self.design)
        products = self.products * rows[:, :, None] * rows[:, None, :]
        return replace(self, design=None, products=products, moments=self.moments * rows)


def _cross_products(
    rows: Rows, left: Float[AnyArray, "n a"], right: Float[AnyArray, "n b"], arms: int
) -> Float[AnyArray, "K a b"]:
    """leftᵀ right over each arm's pulls."""
    if left.shape[1] == right.shape[1] == 1:
        return sum_by(rows.arms, left[:, 0] * right[:, 0], arms)[:, None, None]
    if namespace(rows.rewards) is jnp:
        is_arm = jnp.arange(arms)[:, None] == rows.arms
        return product(is_arm[:, None, :] * left.T, right)
    found = np.zeros((arms, left.shape[1], right.shape[1]))
    for arm in np.unique(rows.arms):
        is_own = rows.arms == arm
        found[arm] = left[is_own].T @ right[is_own]
    return found


def _require_room(arms: int, size: int) -> None:
    what = "numbers in the arms' sums (arms × features²)"
    limits.within(arms * size**2, limits.MAX_CELLS, what, "give noise_spread=0")
