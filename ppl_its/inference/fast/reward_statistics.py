"""The rewards that a posterior is conditioned on, reduced as far as their family allows.

`add` turns pulls into these statistics, for a fit, an agent and a simulation alike. While JAX
traces, it keeps their shapes. In NumPy it makes room, so a batch of any size compiles nothing.
`inference/rewards.py` says what each method of a store is for.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.fast.folding import Folder
from ppl_its.inference.fast.gaussian_sums import (
    Folded,
    GaussianRewards,
    Matrix,
    OneHot,
    added,
    features_of,
    gram_of,
    on_host,
    weights_of,
)
from ppl_its.inference.rewards import FEWEST_ROWS, Arrays, Folding, Keeper, Places, under
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Bandit, Rows
from ppl_its.runtime.arrays import AnyArray, namespace, size_class, sum_by, widened, with_rows_at
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import apply, apply_transposed, product
from ppl_its.runtime.pytrees import pytree, static


@pytree
class RewardRows:
    """Rewards of any family but the Gaussian, as R rows of pulls that have the same features.

    If `per_arm`, the arms are fixed and the family's sums add up, and each arm has one row.
    Otherwise each pull has a row, or shares one with its equals, and spare rows with no trials
    follow.
    """

    design: Matrix | OneHot  # (R, d), and stored by its structure for independent arms
    trials: Float[AnyArray, " R"]
    sums: dict[str, Float[AnyArray, " R"]]
    per_arm: bool = static()
    family: Family = static()
    folded: Folded | None = None  # an agent's other rows
    is_summed: ClassVar[bool] = True

    @property
    def clicks(self) -> Float[AnyArray, " R"]:
        """Where the rewards are clicks."""
        return self.sums["clicks"]

    @property
    def features(self) -> Float[AnyArray, "R d"]:
        return dense(self.design)

    @property
    def is_separable(self) -> bool:
        return isinstance(self.design, Diagonal | OneHot)

    @property
    def count(self) -> Float[AnyArray, ""]:
        return self.trials.sum() + (self.folded.in_theta.count if self.folded else 0)

    @property
    def num_rows(self) -> int:
        return self.trials.shape[-1]

    @property
    def num_used(self) -> int:
        return int((self.trials > 0).sum())

    @property
    def marks(self) -> tuple[AnyArray, ...]:
        others = self.folded.in_theta.marks if self.folded else ()
        return self.trials, *(self.sums[name] for name in sorted(self.sums)), *others

    def log_likelihood(
        self, theta: Float[Array, " d"], parameters: Parameters | None = None
    ) -> Float[Array, ""]:
        """`parameters` are needed only by a family that has some."""
        total = self._total(self._values(theta), parameters)
        if self.folded:
            total += self.folded.log_likelihood(theta, self._coordinates(parameters))
        return total

    def expand(
        self, theta: Float[Array, " d"], parameters: Parameters | None = None
    ) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The log-likelihood's gradient and negative Hessian at θ, less any convex rows."""
        slope, weights = self._derivatives(theta, parameters)
        features = jnp.asarray(self.features)
        gram = product((features * weights[:, None]).T, features)
        if self.folded:
            gram += self.folded.in_theta.gram
        return slope, gram

    def expand_armwise(
        self, theta: Float[Array, " d"], parameters: Parameters | None = None
    ) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """The same with the Hessian's diagonal, where the rows are `is_separable`."""
        slope, weights = self._derivatives(theta, parameters)
        bends = apply_transposed(self.design, weights)
        if self.folded:
            bends += self.folded.in_theta.products.diagonal()
        return slope, bends

    def add(self, rows: Rows, actions: Matrix | None) -> "RewardRows":
        """The rows after more pulls. `actions` (K, d) serve where those have no features."""
        xp = namespace(rows.rewards)
        trials = weights_of(rows)
        sums = self.family.sums(rows.rewards, xp)
        if self.family.reduces:
            sums = {name: trials * x for name, x in sums.items()}
        if self.per_arm and rows.features is None:
            trials, sums = jax.tree.map(
                lambda have, new: have + sum_by(rows.arms, new, self.num_rows),
                (self.trials, self.sums),
                (trials, sums),
            )
            return replace(self, trials=trials, sums=sums)
        design: Matrix | OneHot
        if isinstance(self.design, OneHot) and rows.features is None:
            design = OneHot(rows.arms, self.design.dim)
        else:
            design = features_of(rows, actions)
        old = self if xp is jnp else self._with_room(len(trials), isinstance(design, OneHot))
        places = (old.trials > 0).sum() + xp.cumsum(trials > 0) - 1
        places = xp.where(trials > 0, places, old.num_rows)  # A pull with no weight takes no row.
        design, trials, sums = jax.tree.map(
            lambda have, new: with_rows_at(have, places, new),
            (old.design, old.trials, old.sums),
            (design, trials, sums),
        )
        return replace(old, design=design, trials=trials, sums=sums)

    def take(self, at: AnyArray | slice, room: int = 0) -> "RewardRows":
        """Some of the rows, and spare ones up to `room`."""

        def some(column: np.ndarray) -> np.ndarray:
            kept = column[at]
            return widened(kept, max(room, len(kept)))

        return replace(jax.tree.map(some, replace(self, folded=None)), folded=self.folded)

    def merged(self) -> "RewardRows":
        """With equal rows as one, in an order that does not depend on theirs, and no spare ones."""
        rows = self.take(self.trials > 0)
        # Rewards that do not add up share a row only if they are equal too.
        own_sums = [] if self.family.reduces else jax.tree.leaves(rows.sums)[:1]
        keys = np.column_stack([*jax.tree.leaves(rows.design), *own_sums])
        # Sorting by a fixed projection brings equal rows together far faster than `np.unique`.
        mixture = np.sqrt(np.pi + np.arange(keys.shape[1]))
        order = np.argsort((keys * mixture).sum(1), kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=np.nan).any(1))
        if not len(starts):
            return rows

        def total(column: AnyArray) -> np.ndarray:
            return np.add.reduceat(column[order], starts)

        firsts = rows.take(order[starts])
        sums = jax.tree.map(total, rows.sums) if self.family.reduces else firsts.sums
        return replace(firsts, trials=total(rows.trials), sums=sums)

    def compacted(self) -> "RewardRows":
        """With equal rows merged, in the least class of size that holds them."""
        if self.per_arm or self.num_rows <= FEWEST_ROWS:
            return self
        rows = self.merged()
        return rows.take(slice(None), _room(rows.num_rows))

    def discounted(self, factor: float | AnyArray) -> "RewardRows":
        # A row whose weight underflowed would be taken for a spare one.
        trials = (factor * self.trials).clip(1e-300 * (self.trials > 0))
        sums = {k: factor * x for k, x in self.sums.items()} if self.family.reduces else self.sums
        folded = self.folded and self.folded.discounted(factor)
        return replace(self, trials=trials, sums=sums, folded=folded)

    def widened(self, arms: int, dim: int) -> "RewardRows":
        rows = arms if self.per_arm else None
        design: Matrix | OneHot
        if isinstance(self.design, Diagonal):
            design = Diagonal(np.ones(dim))
        elif isinstance(self.design, OneHot):
            design = OneHot(self.design.columns, dim)
        else:
            design = widened(self.design, rows, dim)
        trials, sums = jax.tree.map(lambda x: widened(x, rows), (self.trials, self.sums))
        folded = self.folded and self.folded.widened(arms, dim)
        return RewardRows(design, trials, sums, self.per_arm, self.family, folded)

    def relabelled(self, places: Places) -> "RewardRows":
        wider = self.widened(places.num_arms, places.bandit.dim)
        if self.per_arm:
            assert places.bandit.options is not None
            order = places.arm_order
            trials, sums = jax.tree.map(lambda x: x[order], (wider.trials, wider.sums))
            return replace(wider, design=places.bandit.options, trials=trials, sums=sums)
        wider = replace(wider, folded=self.folded and self.folded.relabelled(places))
        if isinstance(wider.design, OneHot):
            columns = places.arms[wider.design.columns]
            return replace(wider, design=replace(wider.design, columns=columns))
        return replace(wider, design=wider.features[:, places.entry_order])

    def as_arrays(self, name: str) -> Arrays:
        """The design of independent arms is a vector: its diagonal, or the arm of each row."""
        (design,) = jax.tree.leaves(self.design)
        own = {"features": design, "trials": self.trials, "per_arm": self.per_arm, **self.sums}
        arrays = {f"{name}/{key}": np.asarray(x) for key, x in own.items()}
        return arrays | self.folded.as_arrays(name) if self.folded else arrays

    def restored(self, arrays: Arrays, name: str, bandit: Bandit) -> "RewardRows":
        own = under(arrays, f"{name}/")
        per_arm = bool(own["per_arm"])
        design: Matrix | OneHot = own["features"]
        if per_arm and bandit.options is not None:
            design = bandit.options
        elif own["features"].ndim == 1:
            design = OneHot(own["features"], bandit.dim)
        sums: dict[str, AnyArray] = {key: own[key] for key in self.sums}
        folded = Folded.from_arrays(arrays, name, bandit.dim, self.family.num_coordinates)
        return RewardRows(design, own["trials"], sums, per_arm, self.family, folded)

    def information(
        self, theta: Float[np.ndarray, " d"], of_a_pull: Callable[[np.ndarray], np.ndarray]
    ) -> Matrix:
        weights = np.nan_to_num(self.trials * of_a_pull(self.linear(theta)))
        gram = gram_of(self.design, weights)
        return added(gram, self.folded.in_theta.products) if self.folded else gram

    def keeper(self, model: ModelSpec, folding: Folding) -> Keeper:
        return Folder(model, folding, self)

    def linear(self, theta: Float[np.ndarray, " d"]) -> Float[np.ndarray, " R"]:
        """Each row's a·θ, in NumPy."""
        if isinstance(self.design, OneHot):
            return theta[self.design.columns]
        return on_host(self.design) @ theta

    def _with_room(self, count: int, is_one_hot: bool) -> "RewardRows":
        """With `count` spare rows, and unless `is_one_hot` with the features written out."""
        rows = self
        if self.per_arm or (self.is_separable and not is_one_hot):
            folded = self.folded and self.folded.written_out()
            rows = replace(self, design=self.features, per_arm=False, folded=folded)
        size = self.num_used + count
        if self.per_arm or size > self.num_rows:
            return rows.take(rows.trials > 0, _room(size))
        return rows

    def _derivatives(self, theta: Array, parameters: Parameters | None) -> tuple[Array, Array]:
        """The gradient in θ, and each row's weight in the Hessian."""
        values = self._values(theta)
        gradient = jax.grad(lambda values: self._total(values, parameters))
        slopes, bends = jax.jvp(gradient, (values,), (jnp.ones_like(values),))
        weights = jnp.maximum(-bends, 0.0)
        if not self.family.log_concave:  # A density with a corner is straight on both its sides.
            weights = jnp.where(bends == 0, slopes**2 / self.trials.clip(1e-300), weights)
        slope = apply_transposed(self.design, slopes)
        if self.folded:
            slope += self.folded.theta_slope(theta, self._coordinates(parameters))
        return slope, weights

    def _values(self, theta: Float[Array, " d"]) -> Float[Array, " R"]:
        values = apply(self.design, theta)
        if self.family.part is None:
            return values
        # A user's distribution may be undefined at the 0 of a spare row.
        return jnp.where(self.trials > 0, values, jax.lax.stop_gradient(theta[0]))

    def _total(self, values: Float[Array, " R"], parameters: Parameters | None) -> Float[Array, ""]:
        trials = jnp.asarray(self.trials)
        return self.family.log_likelihood(
            values, trials, self.sums, cast(Parameters, parameters)
        ).sum()

    def _coordinates(self, parameters: Parameters | None) -> Float[AnyArray, " p"]:
        return np.zeros(0) if parameters is None else self.family.coordinates(parameters)


def no_rewards(
    family: Family, actions: Matrix | None, dim: int, room: int = FEWEST_ROWS
) -> GaussianRewards | RewardRows:
    """The statistics of no pulls, with `room` rows where the pulls cannot be summed.

    `actions` is (K, d), a `Diagonal` for independent arms, or None where the features change.
    """
    is_independent = isinstance(actions, Diagonal)
    if family.is_conjugate:
        return GaussianRewards.empty(dim, separable=is_independent)
    design: Matrix | OneHot
    if family.reduces and actions is not None:
        design = actions
        room = len(actions)
    elif is_independent:
        design = OneHot(np.zeros(room, np.int64), dim)
    else:
        design = np.zeros((room, dim))
    trials = np.zeros(room)
    sums: dict[str, AnyArray] = dict.fromkeys(family.sums(trials, np), trials)
    return RewardRows(design, trials, sums, design is actions, family)


def _room(size: int) -> int:
    return max(FEWEST_ROWS, size_class(size, per_doubling=2))
