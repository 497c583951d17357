"""Thompson sampling (Section 3): play the best arm of one draw."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array, random

from ppl_its.policies.rule import Outlook, Rule, pick


@dataclass(frozen=True, kw_only=True)
class Thompson(Rule):
    """Thompson sampling (Section 3), the default rule: play the best arm of one posterior draw.

    Args:
        num_draws: with one, the sampler makes a fresh draw at every decision. With more, one of
            them is picked.
        floor: the chance of playing an arm at random instead, so that no propensity is 0.
    """

    num_draws: int = 1
    name: ClassVar[str] = "thompson"
    is_deterministic: ClassVar[bool] = False

    def __call__(self, key: Array, outlook: Outlook) -> Array:
        if len(outlook.values) == 1:
            return outlook.values[0]
        return outlook.values[pick(random.uniform(key), outlook.weights)]

    def chances(self, key: Array, outlook: Outlook) -> Array:
        return outlook.average(outlook.best())
