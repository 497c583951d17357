"""The store in which a target keeps its rewards."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Bandit
from ppl_its.problem.table import Options, Rows
from ppl_its.runtime.arrays import AnyArray, namespace, size_class, widened, with_rows_at
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.pytrees import pytree

FEWEST_ROWS = 256
Arrays: TypeAlias = dict[str, np.ndarray]
R = TypeVar("R")


class Places(NamedTuple):
    """Where one bandit's arms and entries of θ lie in another `bandit`, which has more."""

    bandit: Bandit
    arms: Int[np.ndarray, " K"]
    entries: Int[np.ndarray, " d"]

    @property
    def num_arms(self) -> int:
        assert self.bandit.num_arms is not None
        return self.bandit.num_arms

    @property
    def arm_order(self) -> Int[np.ndarray, " arms"]:
        """For each arm of `bandit`, its place among the old arms followed by the new ones."""
        return _order(self.arms, self.num_arms)

    @property
    def entry_order(self) -> Int[np.ndarray, " entries"]:
        """The same for the entries of θ."""
        return _order(self.entries, self.bandit.dim)

    def features(self, old: Float[AnyArray, "... f"]) -> Float[np.ndarray, "... features"]:
        """With a column for each entry of θ, unless a user's `value` reads them."""
        if self.bandit.value is not None:
            return np.asarray(old)
        new = np.zeros((*old.shape[:-1], self.bandit.dim))
        new[..., self.entries] = old
        return new


class Folding(NamedTuple):
    """What a `Keeper` that folds rows has worked out. See `fast/folding.py`."""

    centre: np.ndarray | None  # of the posterior about which it folds
    settled: np.ndarray | None  # θ when all the rows were last folded
    added: int  # the rows since then


NOT_FOLDED = Folding(None, None, 0)


class Keeper(Generic[R]):
    """It keeps an agent's store in shapes that seldom change. This one is for sums, which do not.

    An agent has two stores: all that it knows, and an archive of the rewards that have left its
    journal. Where a method gives None, the agent makes the first afresh from those two.
    """

    @property
    def folding(self) -> Folding:
        return NOT_FOLDED

    def resumed(self, rewards: R) -> R | None:
        """For a store that was saved."""
        return rewards

    def grown(self, before: R, after: R, count: int) -> R | None:
        """For a store that has just been given `count` pulls."""
        return after

    def afresh(self, rewards: R, archive: R) -> tuple[R, R]:
        """For a store that has just been made afresh, and for its archive."""
        return rewards, archive

    def is_crowded(self, archive: R) -> bool:
        """Whether the archive has grown so large that `afresh` would make it smaller."""
        return False

    def gap(self, first: R, second: R) -> float:
        """How far folding has left two stores' posteriors apart, in the first one's sds."""
        return 0.0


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

    def expand_armwise(self, theta: Array, parameters: Parameters) -> tuple[Array, Array]:
        """The same with only the Hessian's diagonal, which is all of it if `is_separable`."""

    def add(self, rows: Rows, actions: Options | None) -> Self:
        """With more pulls. While JAX traces, it keeps its shapes. In NumPy it makes room."""

    def discounted(self, factor: AnyArray) -> Self:
        """Every pull with its weight times `factor`."""

    def widened(self, arms: int, dim: int) -> Self:
        """The same pulls, with more arms and entries of θ that they do not touch."""

    # What an agent needs beside those. These run only on NumPy's arrays.

    def relabelled(self, places: Places) -> Self:
        """The same pulls in a bandit that has more arms."""

    def as_arrays(self, name: str) -> Arrays:
        """For a file. Each key begins with `name`."""

    def restored(self, arrays: Arrays, name: str, bandit: Bandit) -> Self:
        """The store of this kind that `as_arrays` gave."""

    def information(
        self, theta: Float[np.ndarray, " d"], of_a_pull: Callable[[np.ndarray], np.ndarray]
    ) -> AnyArray | Diagonal | None:
        """Σ of_a_pull(a·θ) a aᵀ. None where the rewards need not follow a·θ."""

    def keeper(self, model: ModelSpec, folding: Folding) -> Keeper:
        """For an agent whose archive this is."""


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

    expand_armwise = expand

    def table(self) -> Rows:
        """The rows for the model. A spare one gets a noise ratio that its density can take."""
        ratios = self.rows.noise_ratios
        if ratios is None:
            return self.rows
        return self.rows._replace(noise_ratios=ratios + (self.weights == 0))

    def add(self, rows: Rows, actions: Options | None) -> Self:
        xp = namespace(rows.rewards)
        old, new = self.rows, _weighted(rows)
        if (old.features is None) != (new.features is None):
            old, new = _with_features(old, actions), _with_features(new, actions)
        # The last row in use has the highest number, since some before it may have no weight.
        used = (xp.arange(1, self.num_rows + 1) * (self.weights > 0)).max(initial=0)
        needed = used + len(new.arms)
        if xp is np and needed > self.num_rows:
            old = Pulls.of(old, _room(int(needed))).rows
        places = used + xp.arange(len(new.arms))
        return replace(
            self, rows=jax.tree.map(lambda have, more: with_rows_at(have, places, more), old, new)
        )

    def discounted(self, factor: AnyArray) -> Self:
        # A row whose weight underflowed would be taken for a spare one.
        weights = (factor * self.weights).clip(1e-300 * (self.weights > 0))
        return replace(self, rows=self.rows._replace(weights=weights))

    def widened(self, arms: int, dim: int) -> Self:
        if self.rows.features is None:
            return self
        return replace(
            self, rows=self.rows._replace(features=widened(self.rows.features, None, dim))
        )

    def relabelled(self, places: Places) -> Self:
        rows = self.rows
        features = None if rows.features is None else places.features(rows.features)
        return replace(self, rows=rows._replace(arms=places.arms[rows.arms], features=features))

    def as_arrays(self, name: str) -> Arrays:
        columns = self.rows._asdict().items()
        return {f"{name}/pulls/{key}": np.asarray(x) for key, x in columns if x is not None}

    def restored(self, arrays: Arrays, name: str, bandit: Bandit) -> Self:
        columns = under(arrays, f"{name}/pulls/")
        if not columns:
            raise KeyError("sums cannot be taken apart into the rows that this model scores")
        return replace(self, rows=Rows._make(map(columns.get, Rows._fields)))

    def information(
        self, theta: Float[np.ndarray, " d"], of_a_pull: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        return None

    def keeper(self, model: ModelSpec, folding: Folding) -> Keeper:
        return _RoomKeeper()


class _RoomKeeper(Keeper[Pulls]):
    """Plain rows are all kept. Spare ones save compiling again at the first reward."""

    def afresh(self, rewards: Pulls, archive: Pulls) -> tuple[Pulls, Pulls]:
        return Pulls.of(rewards.rows, _room(rewards.num_rows)), archive


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def _room(count: int) -> int:
    return max(FEWEST_ROWS, size_class(count, per_doubling=1))


def _order(places: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(np.concatenate([places, np.setdiff1d(np.arange(count), places)]))


def _weighted(rows: Rows) -> Rows:
    if rows.weights is not None:
        return rows
    return rows._replace(weights=namespace(rows.rewards).ones(len(rows.arms)))


def _with_features(rows: Rows, actions: Options | None) -> Rows:
    if rows.features is not None:
        return rows
    assert actions is not None
    return rows._replace(features=actions[rows.arms])
