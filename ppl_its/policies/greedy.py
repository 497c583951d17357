"""Play the arm with the highest posterior mean."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from ppl_its.policies.rule import Outlook, Rule
from ppl_its.problem import checks


@dataclass(frozen=True, kw_only=True)
class Greedy(Rule):
    """Plays the arm with the highest posterior mean, and never explores on purpose.

    It also takes `num_draws`, the posterior draws behind a decision, and `floor`, the chance of
    playing an arm at random instead.
    """

    name: ClassVar[str] = "greedy"

    def __call__(self, key: Array, outlook: Outlook) -> Array:
        return outlook.average(outlook.values)


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Greedy):
    """Plays an arm at random with the chance `epsilon`, and otherwise as `Greedy` does."""

    epsilon: float = 0.1
    name: ClassVar[str] = "epsilon_greedy"
    floor: ClassVar[property] = property(lambda self: self.epsilon)  # type: ignore[misc, assignment]

    def __post_init__(self) -> None:
        checks.share(self.epsilon, "epsilon")
        super().__post_init__()
