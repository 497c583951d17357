"""Play the arm with the highest posterior mean."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from ppl_its.policies.rule import Outlook, Rule


@dataclass(frozen=True, kw_only=True)
class Greedy(Rule):
    """It never explores on purpose. With a `floor` it is ε-greedy."""

    name: ClassVar[str] = "greedy"

    def __call__(self, key: Array, outlook: Outlook) -> Array:
        return outlook.average(outlook.values)
