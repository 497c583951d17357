"""Log-likelihoods that are quadratic in θ: that of Gaussian rewards, and that of folded rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_its.inference.rewards import Arrays, Folding, Keeper, Places, under
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Bandit, Rows
from ppl_its.runtime.arrays import AnyArray, namespace, sum_by, widened
from ppl_its.runtime.diagonal import Diagonal, compact, dense, equilibrated
from ppl_its.runtime.linalg import SMALL, apply, apply_transposed, product
from ppl_its.runtime.pytrees import pytree, static

Matrix: TypeAlias = AnyArray | Diagonal


@pytree
class OneHot:
    """Rows of the identity matrix: the features of pulls of independent arms."""

    columns: Int[AnyArray, " R"]
    dim: int = static()

    def apply(self, theta: Float[Array, " d"]) -> Float[Array, " R"]:
        return apply(self.dense(), theta) if self.dim <= SMALL else theta[self.columns]

    def apply_transposed(self, rows: Float[Array, " R"]) -> Float[Array, " d"]:
        if self.dim <= SMALL:  # A fused kernel cannot scatter.
            return apply_transposed(self.dense(), rows)
        return jnp.zeros(self.dim).at[self.columns].add(rows)

    def dense(self) -> Float[AnyArray, "R d"]:
        return 1.0 * (self.columns[:, None] == np.arange(self.dim)[None, :])


@pytree
class GaussianRewards:
    """Sums over the pulls (a, r), free of the noise sd.

    They are taken about `origin`, a rough guess at θ, so that rewards near 10⁹ with a noise sd of 1
    lose no precision. Below, e = r − a·origin. A pull whose noise sd is c times the common one has
    the weight 1 / c² in all but `count`, and the log-likelihood leaves out the constant log c.
    """

    origin: Float[AnyArray, " d"]
    products: Matrix  # Σ a aᵀ; a `Diagonal` for independent arms
    moment: Float[AnyArray, " d"]  # Σ a e
    sum_squares: Float[AnyArray, ""]  # Σ e²
    count: Float[AnyArray, ""]
    is_summed: ClassVar[bool] = True
    num_rows: ClassVar[int] = 0

    @classmethod
    def empty(cls, dim: int, *, separable: bool) -> "GaussianRewards":
        products = Diagonal(np.zeros(dim)) if separable else np.zeros((dim, dim))
        return cls(np.zeros(dim), products, np.zeros(dim), np.zeros(()), np.zeros(()))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "GaussianRewards":
        gram = arrays["gram"]
        products = Diagonal(gram) if gram.ndim == 1 else gram
        return cls(
            arrays["origin"], products, arrays["moment"], arrays["sum_squares"], arrays["count"]
        )

    @property
    def gram(self) -> Float[AnyArray, "d d"]:
        return dense(self.products)

    @property
    def is_separable(self) -> bool:
        return isinstance(self.products, Diagonal)

    @property
    def marks(self) -> tuple[AnyArray, ...]:
        """Arrays that change with every reward."""
        return self.count, self.moment, self.sum_squares, self.origin

    def residual_squares(self, theta: Float[AnyArray, " d"]) -> Float[Array, ""]:
        """Σ (r − a·θ)²."""
        shift = theta - self.origin
        return self.sum_squares + (shift * (times(self.products, shift) - 2 * self.moment)).sum()

    def log_likelihood(self, theta: Float[Array, " d"], parameters: Parameters) -> Float[Array, ""]:
        normaliser = self.count * (jnp.log(parameters.noise_sd) + 0.5 * math.log(2 * math.pi))
        return -0.5 * self.residual_squares(theta) / parameters.noise_sd**2 - normaliser

    def slope(self, theta: Float[AnyArray, " d"]) -> Float[Array, " d"]:
        """Of the log-likelihood at θ, for a noise sd of 1."""
        return self.moment - times(self.products, theta - self.origin)

    def expand(
        self, theta: Float[Array, " d"], parameters: Parameters
    ) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The log-likelihood's gradient and negative Hessian at θ."""
        return self.slope(theta) / parameters.noise_sd**2, self.gram / parameters.noise_sd**2

    def expand_armwise(
        self, theta: Float[Array, " d"], parameters: Parameters
    ) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """The same with only the Hessian's diagonal, which is all of it if `is_separable`."""
        variance = parameters.noise_sd**2
        return self.slope(theta) / variance, self.products.diagonal() / variance

    def add(self, rows: Rows, actions: Matrix | None) -> "GaussianRewards":
        """The statistics after more pulls. `actions` (K, d) serve where those have no features."""
        pulls = weights_of(rows)
        weights = pulls if rows.noise_ratios is None else pulls / rows.noise_ratios**2
        design, row_of = _design(rows, actions)

        def total(each: AnyArray) -> AnyArray:
            return each if row_of is None else sum_by(row_of, each, len(design))

        def residuals_about(origin: AnyArray) -> AnyArray:
            means = times(design, origin)
            return rows.rewards - (means if row_of is None else means[row_of])

        products = added(self.products, gram_of(design, total(weights)))
        before = self
        residuals = residuals_about(self.origin)
        if namespace(rows.rewards) is np and residuals @ residuals > 1e6 * self.sum_squares:
            # These rewards lie far from the origin, so it moves to them first.
            shift = least_squares(products, self.moment + total(weights * residuals) @ design)
            before = self._shifted(shift)
            residuals = residuals_about(before.origin)
        moment = before.moment + times(design.T, total(weights * residuals))
        squares = before.sum_squares + (weights * residuals**2).sum()
        return GaussianRewards(before.origin, products, moment, squares, self.count + pulls.sum())

    def discounted(self, factor: float | AnyArray) -> "GaussianRewards":
        """Every pull with its weight times `factor`."""
        return replace(jax.tree.map(lambda x: factor * x, self), origin=self.origin)

    def widened(self, arms: int, dim: int) -> "GaussianRewards":
        """The same pulls, with more entries of θ that they do not touch."""
        return jax.tree.map(lambda x: widened(x, *[dim] * x.ndim) if np.ndim(x) else x, self)

    def relabelled(self, places: Places) -> "GaussianRewards":
        order = places.entry_order

        def reordered(sums: np.ndarray) -> np.ndarray:
            return sums[np.ix_(*[order] * sums.ndim)] if np.ndim(sums) else sums

        return jax.tree.map(reordered, self.widened(places.num_arms, len(order)))

    def as_arrays(self, name: str) -> Arrays:
        (gram,) = jax.tree.leaves(self.products)
        arrays = {"gram": gram, "origin": self.origin, "moment": self.moment}
        arrays |= {"sum_squares": self.sum_squares, "count": self.count}
        return {f"{name}/{key}": np.asarray(x) for key, x in arrays.items()}

    def restored(self, arrays: Arrays, name: str, bandit: Bandit) -> "GaussianRewards":
        sums = self.from_arrays(under(arrays, f"{name}/"))
        if bandit.is_independent and not sums.is_separable:
            # An agent's file of format 1 wrote every matrix out.
            return replace(sums, products=compact(np.asarray(sums.gram)))
        return sums

    def information(
        self, theta: Float[np.ndarray, " d"], of_a_pull: Callable[[np.ndarray], np.ndarray]
    ) -> Matrix:
        precision = of_a_pull(theta[:1])  # It is the same at every a·θ.
        if isinstance(self.products, Diagonal):
            return Diagonal(precision * self.products.entries)
        return precision * self.products

    def keeper(self, model: ModelSpec, folding: Folding) -> Keeper:
        return Keeper()

    def _shifted(self, shift: Float[np.ndarray, " d"]) -> "GaussianRewards":
        """The same sums about an origin that has moved by `shift`."""
        change = self.products @ shift
        squares = self.sum_squares + shift @ (change - 2 * self.moment)
        return replace(
            self, origin=self.origin + shift, moment=self.moment - change, sum_squares=squares
        )


@pytree
class Folded:
    """A quadratic in place of many rows' log-likelihood. See `folding.py`.

    It is in θ and in φ, the family's own p parameters as `Family.coordinates` gives them.
    """

    in_theta: GaussianRewards  # at φ = `anchor`, with a noise sd of 1
    anchor: Float[AnyArray, " p"]
    slope: Float[AnyArray, " p"]  # in φ, at θ = `in_theta.origin`
    curvature: Float[AnyArray, "p p"]
    cross: Float[AnyArray, "d p"]  # minus the second derivative in θ and φ

    @classmethod
    def empty(cls, dim: int, count: int, *, separable: bool) -> "Folded":
        return cls(
            GaussianRewards.empty(dim, separable=separable),
            anchor=np.zeros(count),
            slope=np.zeros(count),
            curvature=np.zeros((count, count)),
            cross=np.zeros((dim, count)),
        )

    @classmethod
    def from_arrays(cls, arrays: Arrays, name: str, dim: int, count: int) -> "Folded | None":
        # An agent's file of format 2 called it `past`, and had no terms in φ.
        in_theta = under(arrays, f"{name}_folded/") or under(arrays, "past/")
        if not in_theta:
            return None
        return replace(
            cls.empty(dim, count, separable=True),
            in_theta=GaussianRewards.from_arrays(in_theta),
            **under(arrays, f"{name}_own/"),
        )

    def as_arrays(self, name: str) -> Arrays:
        own = {f"{name}_own/{key}": x for key, x in vars(self).items() if key != "in_theta"}
        return self.in_theta.as_arrays(f"{name}_folded") | own

    def log_likelihood(
        self, theta: Float[AnyArray, " d"], phi: Float[AnyArray, " p"]
    ) -> Float[Array, ""]:
        gap = phi - self.anchor
        shift = theta - self.in_theta.origin
        slope = self.slope - times(self.cross.T, shift) - 0.5 * times(self.curvature, gap)
        return (gap * slope).sum() - 0.5 * self.in_theta.residual_squares(theta)

    def theta_slope(
        self, theta: Float[AnyArray, " d"], phi: Float[AnyArray, " p"]
    ) -> Float[Array, " d"]:
        return self.in_theta.slope(theta) - times(self.cross, phi - self.anchor)

    def about(self, theta: Float[AnyArray, " d"], phi: Float[AnyArray, " p"]) -> "Folded":
        """The same quadratic up to a constant, expanded about another point."""
        moment = self.theta_slope(theta, phi)
        in_theta = replace(self.in_theta, origin=theta, moment=moment, sum_squares=np.zeros(()))
        shift = theta - self.in_theta.origin
        slope = self.slope - shift @ self.cross - self.curvature @ (phi - self.anchor)
        return replace(self, in_theta=in_theta, anchor=phi, slope=slope)

    def __add__(self, other: "Folded") -> "Folded":
        """Expanded where `other` is."""
        origin = other.in_theta.origin
        total = jax.tree.map(np.add, self.about(origin, other.anchor), other)
        return replace(total, in_theta=replace(total.in_theta, origin=origin), anchor=other.anchor)

    def discounted(self, factor: float | AnyArray) -> "Folded":
        terms = (factor * x for x in (self.slope, self.curvature, self.cross))
        return Folded(self.in_theta.discounted(factor), self.anchor, *terms)

    def widened(self, arms: int, dim: int) -> "Folded":
        in_theta = self.in_theta.widened(arms, dim)
        return replace(self, in_theta=in_theta, cross=widened(self.cross, dim))

    def relabelled(self, places: Places) -> "Folded":
        order = places.entry_order
        cross = widened(self.cross, len(order))[order]
        return replace(self, in_theta=self.in_theta.relabelled(places), cross=cross)

    def written_out(self) -> "Folded":
        """With a full matrix, which rows that have features can be added to."""
        return replace(self, in_theta=replace(self.in_theta, products=self.in_theta.gram))


def weights_of(rows: Rows) -> Float[AnyArray, " n"]:
    xp = namespace(rows.rewards)
    return xp.ones(len(rows.arms)) if rows.weights is None else rows.weights


def features_of(rows: Rows, actions: Matrix | None) -> Float[AnyArray, "n d"]:
    if rows.features is not None:
        return rows.features
    assert actions is not None
    return actions[rows.arms]


def _design(rows: Rows, actions: Matrix | None) -> tuple[Matrix, Int[AnyArray, " n"] | None]:
    """Rows of features; and where pulls share their arm's row, which row each pull has."""
    if rows.features is None and actions is not None:
        is_shorter = isinstance(actions, Diagonal) or len(actions) < len(rows.arms)
        if is_shorter:
            return actions, rows.arms
    return features_of(rows, actions), None


def times(matrix: Matrix, vector: AnyArray) -> Array:
    """matrix @ vector, in NumPy if both are NumPy's."""
    entries = matrix.entries if isinstance(matrix, Diagonal) else matrix
    is_traced = namespace(vector) is jnp or namespace(entries) is jnp
    return apply(matrix, jnp.asarray(vector)) if is_traced else cast(Array, matrix @ vector)


def gram_of(design: Matrix | OneHot, weights: Float[AnyArray, " R"]) -> Matrix:
    """Σ weight a aᵀ over the rows a of a design."""
    if isinstance(design, Diagonal):
        return Diagonal(weights)
    if isinstance(design, OneHot):
        return Diagonal(sum_by(design.columns, weights, design.dim))
    if namespace(weights) is jnp:
        return product(jnp.asarray(design.T * weights), jnp.asarray(design))
    return (design.T * weights) @ design


def added(first: Matrix, second: Matrix) -> Matrix:
    """The sum of two matrices, which is a `Diagonal` if both are."""
    if isinstance(first, Diagonal) and isinstance(second, Diagonal):
        return Diagonal(first.entries + second.entries)
    return dense(first) + dense(second)


def on_host(matrix: Matrix) -> np.ndarray | Diagonal:
    return matrix if isinstance(matrix, Diagonal) else np.asarray(matrix)


def least_squares(gram: Matrix, moment: Float[AnyArray, " d"]) -> Float[np.ndarray, " d"]:
    values, vectors = equilibrated(on_host(gram))
    return vectors @ (moment @ vectors / (values.clip(0) + 1e-12))
