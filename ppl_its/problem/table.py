"""The flat tables that the model runs on: mainly the experts' decisions and the recorded rewards.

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


class Exposure(NamedTuple):
    """What their own earlier pulls in a task have shown an expert of each option.

    The first three weights of an arm add up to 1. `problem/experience.py` finds them all.
    """

    novelty: Float[AnyArray, "S K"]  # the weight that is left to what they knew beforehand
    logged: Float[AnyArray, "S K"]  # that of the rewards which the log has
    unlogged: Float[AnyArray, "S K"] | None  # that of the others; None if there are none
    paid: Float[AnyArray, "S K"]  # the logged rewards, times their weights
    last: Float[AnyArray, "S K"]  # 1 for the arm that they had just chosen
    last_logged: Float[AnyArray, "S K"]  # the same, if the log has that reward
    last_paid: Float[AnyArray, "S K"]  # and times that reward
    # `logged` and `paid` of all their other rows in the task, later ones too. None in a sure order.
    hindsight_logged: Float[AnyArray, "S K"] | None = None
    hindsight_paid: Float[AnyArray, "S K"] | None = None

    def take(self, rows: Int[AnyArray, " M"] | slice) -> "Exposure":
        return Exposure._make(_some(column, rows) for column in self)


class Answers(NamedTuple):
    """The A tasks whose best arm is known."""

    task: Int[AnyArray, " A"]
    arm: Int[AnyArray, " A"]
    rivals: Bool[AnyArray, "A K"]  # the other arms that were ever on offer there


class Silences(NamedTuple):
    """The S experts who speak only when they would pick one of their own arms."""

    expert: Int[AnyArray, " S"]
    arms: Bool[AnyArray, "S K"]  # their own
    times: Float[AnyArray, " S"]  # that they spoke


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
    experience: Exposure | None = None  # None if nobody learns
    stretch: Int[AnyArray, " N"] | None = None  # each one's row of that; None for a row each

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
        experience = self.experience
        if experience is not None and self.stretch is None:
            experience = experience.take(rows)
        return Decisions(
            self.expert[rows],
            self.task[rows],
            self.belief[rows],
            self.options[rows] if self.options_change else self.options,
            _some(self.offered, rows),
            _some(self.choice, rows),
            _some(self.weight, rows),
            order[rows],
            experience,
            _some(self.stretch, rows),
        )

    def with_rows_of_experience(self) -> "Decisions":
        """With a row of `experience` for each decision."""
        if self.experience is None or self.stretch is None:
            return self
        return self._replace(experience=self.experience.take(self.stretch), stretch=None)

    def without_hindsight(self) -> "Decisions":
        """As a forecast must see them, with nothing from later rows."""
        if self.experience is None:
            return self
        earlier = self.experience._replace(hindsight_logged=None, hindsight_paid=None)
        return self._replace(experience=earlier)

    def spans(self, num_experts: int) -> list[slice]:
        """Each expert's rows."""
        edges = np.searchsorted(self.expert, np.arange(num_experts + 1)).tolist()
        return [slice(edges[j], edges[j + 1]) for j in range(num_experts)]

    def sets(self) -> tuple[Int[np.ndarray, " S"], Int[np.ndarray, " N"]]:
        """The first row of each distinct set of options that a belief met, and each row's set.

        Those with another experience count as distinct. So do all whose features change, or whose
        offers JAX is tracing.
        """
        each_has_its_own = self.experience is not None and self.stretch is None
        is_traced = not isinstance(self.offered, np.ndarray | None)
        if self.options_change or is_traced or each_has_its_own:
            return np.arange(self.num_rows), np.arange(self.num_rows)
        keys = np.asarray(self.belief if self.stretch is None else self.stretch, np.int64)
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
    answers: Answers | None = None
    silences: Silences | None = None


def _some(column: AnyArray | None, rows: AnyArray | slice) -> AnyArray | None:
    return None if column is None else column[rows]
