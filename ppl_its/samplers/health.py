"""What can go wrong with the draw behind a decision, in `Agent` and `simulate` alike."""

from typing import Any

from ppl_its.runtime.loops import namespace
from ppl_its.samplers.contract import Info

HEALTH = ("divergences", "stuck", "failed_solves")
# Shares of all decisions. A carried chain recovers from a rare divergence by its next slice step.
TOLERATED = {"divergences": 0.05, "stuck": 0.01, "failed_solves": 0.0}


def faults(info: Info, theta: Any, last: Any, count: Any) -> Any:
    """(3,): how many of the first `count` draws had each fault. θ is stuck if it repeats."""
    xp = namespace(theta)
    repeats = (theta == xp.concatenate([last[None], theta[:-1]])).all(1)
    diverging, stuck, failed = (
        info[name].astype(bool) if name in info else xp.zeros(len(theta), bool)
        for name in ("diverging", "stuck", "failed")
    )
    return (xp.stack([diverging, stuck | repeats, failed]) & (xp.arange(len(theta)) < count)).sum(1)
