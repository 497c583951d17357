"""What can go wrong with the draw behind a decision, in `Agent` and `simulate` alike."""

from collections.abc import Mapping

from jaxtyping import Float, Int

from ppl_its.runtime.arrays import AnyArray, namespace

HEALTH = ("divergences", "stuck", "failed_solves")
# Shares of all decisions. A carried chain recovers from a rare divergence by its next slice step.
TOLERATED = {"divergences": 0.05, "stuck": 0.01, "failed_solves": 0.0}


def faults(
    info: Mapping[str, AnyArray],
    theta: Float[AnyArray, "n d"],
    last: Float[AnyArray, " d"],
    count: int | AnyArray,
) -> Int[AnyArray, " 3"]:
    """How many of the first `count` draws had each fault in `HEALTH`. A θ that repeats is stuck."""
    xp = namespace(theta)

    def marked(name: str) -> AnyArray:
        return info[name].astype(bool) if name in info else xp.zeros(len(theta), bool)

    repeats = (theta == xp.concatenate([last[None], theta[:-1]])).all(1)
    found = xp.stack([marked("diverging"), marked("stuck") | repeats, marked("failed")])
    return (found & (xp.arange(len(theta)) < count)).sum(1)
