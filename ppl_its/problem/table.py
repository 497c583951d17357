"""The two flat tables that the model runs on: the experts' decisions, and the recorded rewards.

A user's logs fill them with NumPy's arrays, and a simulated world with JAX's.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_its.problem.bandit import Bandit, noise_ratios
from ppl_its.runtime.diagonal import Diagonal

if TYPE_CHECKING:
    from ppl_its.runtime.arrays import AnyArray
else:  # Reading a log does not wait for JAX.
    AnyArray = np.ndarray

# The features of K options. Independent arms have the identity matrix, as a `Diagonal`.
Options: TypeAlias = Float[AnyArray, "*decisions K d"] | Diagonal


class Decisions(NamedTuple):
    """N decisions, each expert's in turn."""

    expert: Int[AnyArray, " N"]
    task: Int[AnyArray, " N"]
    # Which belief it follows. An expert has one in each task, so in one task this is `expert`.
    belief: Int[AnyArray, " N"]
    options: Options  # (N, K, d), or without that first axis if they never change
    offered: Bool[AnyArray, "N K"] | None = None  # None if every option always was
    choice: Int[AnyArray, " N"] | None = None  # None for the model to draw them
    weight: Float[AnyArray, " N"] | None = None  # how many decisions each counts for; None for 1
    order: Int[AnyArray, " N"] | None = None  # each one's place in the table that it was taken from

    @property
    def num_rows(self) -> int:
        return len(self.expert)

    @property
    def width(self) -> int:
        """K."""
        return self.options.shape[-2]

    @property
    def options_change(self) -> bool:
        return self.options.ndim == 3

    @property
    def weights(self) -> Float[AnyArray, " N"]:
        """`weight`, or ones."""
        return np.ones(self.num_rows) if self.weight is None else self.weight

    def take(self, rows: Int[np.ndarray, " M"] | slice) -> "Decisions":
        """Some of the decisions."""
        order = np.arange(self.num_rows) if self.order is None else self.order
        return Decisions(
            self.expert[rows],
            self.task[rows],
            self.belief[rows],
            self.options[rows] if self.options_change else self.options,
            _some(self.offered, rows),
            _some(self.choice, rows),
            _some(self.weight, rows),
            order[rows],
        )

    def spans(self, num_experts: int) -> list[slice]:
        """Each expert's rows."""
        edges = np.searchsorted(self.expert, np.arange(num_experts + 1)).tolist()
        return [slice(edges[j], edges[j + 1]) for j in range(num_experts)]

    def sets(self) -> tuple[Int[np.ndarray, " S"], Int[np.ndarray, " N"]]:
        """The first row of each distinct set of options that a belief met, and each row's set.

        Options whose features change, or whose offers JAX is tracing, count as distinct.
        """
        if self.options_change or not isinstance(self.offered, np.ndarray | None):
            return np.arange(self.num_rows), np.arange(self.num_rows)
        keys = np.asarray(self.belief, np.int64)
        if self.offered is not None:
            packed = np.ascontiguousarray(np.packbits(self.offered, axis=1))
            offer = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
            keys = keys * self.num_rows + offer
        _, first, set_of = np.unique(keys, return_index=True, return_inverse=True)
        return first, set_of


class Rows(NamedTuple):
    """The n pulls whose reward was recorded."""

    arms: Int[AnyArray, " n"]
    rewards: Float[AnyArray, " n"]
    features: Float[AnyArray, "n d"] | None  # of the arm pulled; None where they are the actions'
    weights: Float[AnyArray, " n"] | None = None  # how many pulls each counts for; None for 1
    noise_ratios: Float[AnyArray, " n"] | None = None  # factors on the noise sd; None for 1
    tasks: Int[AnyArray, " n"] | None = None  # None for one task

    def on(self, bandit: Bandit) -> "Rows":
        """With the noise that `bandit` gives their arms."""
        ratios = noise_ratios(bandit, np.asarray(self.arms))
        return self if ratios is None else self._replace(noise_ratios=ratios)

    @property
    def size(self) -> int:
        """How many pulls they stand for."""
        return len(self.arms) if self.weights is None else round(float(self.weights.sum()))

    def take(self, rows: Int[np.ndarray, " m"] | slice) -> "Rows":
        """Some of the pulls."""
        return Rows._make(_some(column, rows) for column in self)

    def design(self, bandit: Bandit) -> Float[AnyArray, "n d"]:
        """The features behind each reward."""
        if self.features is not None:
            return self.features
        assert bandit.options is not None
        return bandit.options[self.arms]

    def means(self, bandit: Bandit, theta: Float[AnyArray, "... d"]) -> Float[AnyArray, "... n"]:
        """a·θ for each row of one task."""
        if self.features is not None:
            return theta @ self.features.T
        assert bandit.options is not None
        return (theta @ bandit.options.T)[..., self.arms]


class Table(NamedTuple):
    """All the data. The model leaves out whatever is None."""

    actions: Options | None = None  # the arms' features, unless every decision brings its own
    decisions: Decisions | None = None
    pulls: Rows | None = None


def _some(column: AnyArray | None, rows: np.ndarray | slice) -> AnyArray | None:
    return None if column is None else column[rows]
