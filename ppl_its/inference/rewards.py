"""The store in which a target keeps its rewards."""

from dataclasses import replace
from typing import ClassVar, Protocol, Self

import jax
import numpy as np
from jax import Array

from ppl_its.model.parameters import Parameters
from ppl_its.problem.table import Options, Rows
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.linalg import pytree
from ppl_its.runtime.loops import namespace, with_rows_at
from ppl_its.runtime.size_classes import size_class, widened

FEWEST_ROWS = 256


class Rewards(Protocol):
    """Plain `Pulls`, or sums of them from `fast/`, which have a `log_likelihood` of their own."""

    @property
    def is_summed(self) -> bool: ...

    @property
    def count(self) -> AnyArray:
        """The pulls, each by its weight."""

    @property
    def num_rows(self) -> int:
        """The rows that each evaluation of the density reads."""

    @property
    def is_separable(self) -> bool:
        """Whether each pull tells of one entry of θ alone."""

    @property
    def marks(self) -> tuple[AnyArray, ...]:
        """Arrays that change with every reward."""

    def log_likelihood(self, theta: Array, parameters: Parameters) -> Array:
        """Of sums only."""

    def expand(self, theta: Array, parameters: Parameters) -> tuple[Array, Array]:
        """Its gradient and its negative Hessian, for the sums of one task."""

    def add(self, rows: Rows, actions: Options | None) -> Self:
        """With more pulls. While JAX traces, it keeps its shapes. In NumPy it makes room."""

    def discounted(self, factor: AnyArray) -> Self:
        """Every pull with its weight times `factor`."""

    def widened(self, arms: int, dim: int) -> Self:
        """The same pulls, with more arms and entries of θ that they do not touch."""


@pytree
class Pulls:
    """The pulls as they are, for the model itself to score. Spare rows of weight 0 follow them."""

    rows: Rows  # with `weights`
    is_summed: ClassVar[bool] = False
    is_separable: ClassVar[bool] = False

    @classmethod
    def of(cls, rows: Rows, room: int = 0) -> "Pulls":
        """With `room` rows, if there are fewer."""
        xp = namespace(rows.rewards)
        spare = max(0, room - len(rows.arms))
        rows = _weighted(rows)
        padded = jax.tree.map(lambda x: xp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)), rows)
        return cls(padded)

    @property
    def weights(self) -> AnyArray:
        assert self.rows.weights is not None
        return self.rows.weights

    @property
    def count(self) -> AnyArray:
        return self.weights.sum()

    @property
    def num_rows(self) -> int:
        return self.weights.shape[-1]

    @property
    def marks(self) -> tuple[AnyArray, ...]:
        return self.weights, self.rows.rewards, 1.0 * self.rows.arms

    def log_likelihood(self, theta: Array, parameters: Parameters) -> Array:
        raise TypeError("plain pulls are scored by the model")

    def expand(self, theta: Array, parameters: Parameters) -> tuple[Array, Array]:
        raise TypeError("plain pulls are scored by the model")

    def table(self) -> Rows:
        """The rows for the model. A spare one gets a noise ratio that its density can take."""
        ratios = self.rows.noise_ratios
        if ratios is None:
            return self.rows
        return self.rows._replace(noise_ratios=ratios + (self.weights == 0))

    def add(self, rows: Rows, actions: Options | None) -> "Pulls":
        xp = namespace(rows.rewards)
        old, new = self.rows, _weighted(rows)
        if (old.features is None) != (new.features is None):
            old, new = _with_features(old, actions), _with_features(new, actions)
        # The last row in use has the highest number, since some before it may have no weight.
        used = (xp.arange(1, self.num_rows + 1) * (self.weights > 0)).max(initial=0)
        needed = used + len(new.arms)
        if xp is np and needed > self.num_rows:
            room = max(FEWEST_ROWS, size_class(int(needed), per_doubling=1))
            old = Pulls.of(old, room).rows
        places = used + xp.arange(len(new.arms))
        return Pulls(jax.tree.map(lambda have, more: with_rows_at(have, places, more), old, new))

    def discounted(self, factor: AnyArray) -> "Pulls":
        # A row whose weight underflowed would be taken for a spare one.
        weights = (factor * self.weights).clip(1e-300 * (self.weights > 0))
        return replace(self, rows=self.rows._replace(weights=weights))

    def widened(self, arms: int, dim: int) -> "Pulls":
        if self.rows.features is None:
            return self
        return Pulls(self.rows._replace(features=widened(self.rows.features, None, dim)))


def _weighted(rows: Rows) -> Rows:
    if rows.weights is not None:
        return rows
    return rows._replace(weights=namespace(rows.rewards).ones(len(rows.arms)))


def _with_features(rows: Rows, actions: Options | None) -> Rows:
    if rows.features is not None:
        return rows
    assert actions is not None
    return rows._replace(features=actions[rows.arms])
