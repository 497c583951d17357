"""The families of rewards. "student_t" is the class `StudentTFamily` in `student_t.py`."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from ppl_its.errors import InputError

if TYPE_CHECKING:
    from ppl_its.model.rewards.family import Family

NAMES: tuple[str, ...] = (
    "gaussian",
    "bernoulli",
    "student_t",
    "poisson",
    "negative_binomial",
    "revenue",
    "negated_bernoulli",
)


def check_reward(reward: object) -> None:
    """This imports no family, so that reading a log does not wait for JAX."""
    if not (reward in NAMES if isinstance(reward, str) else callable(reward)):
        raise InputError(
            f"reward must be {', '.join(map(repr, NAMES))} or a function of a·θ that returns a "
            f"distribution, not {reward!r}"
        )


def family_of(reward: str | Callable, *, costs: bool = False) -> "Family":
    """The family with a name, or that of a user's function."""
    if costs:
        return replace(family_of(reward), sign=-1.0)
    if isinstance(reward, str):
        module = import_module(f"{__name__}.{reward}")
        return getattr(module, f"{reward.title().replace('_', '')}Family")()
    return import_module(f"{__name__}.own").OwnFamily.of(reward)
