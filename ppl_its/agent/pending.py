"""Which outcomes may count while others are still pending.

A sale is often reported at once, and its absence only days later. Until then the reported outcomes
are all sales, and would make every arm look perfect. So a success counts only from when a failure
of the same decision could have been known, and the other way round. This depends on the journal's
rows alone, and not on the order in which they were filled in.
"""

import numpy as np

from ppl_its.model.rewards.family import Family

# A log in which this share of the rewards are 0 shows that "nothing happened" is an outcome.
_MANY_ZEROS = 0.02


def failure_of(
    family: Family, logged: np.ndarray, rewards: np.ndarray, silence: float | None
) -> float | None:
    """The reward that a pending decision may silently have, or None if there is no such reward."""
    if silence is not None:
        return silence
    is_usual = len(logged) and (logged == 0).mean() >= _MANY_ZEROS
    return 0.0 if is_usual or family.often_pays_nothing(rewards) else None


def count_mature(times: np.ndarray, rewards: np.ndarray, failure: float, *, expires: bool) -> int:
    """How many decisions, from the oldest, have outcomes that are a fair sample of theirs.

    Args:
        times: of the decisions, in order. Those of one call are equal.
        rewards: NaN where one is pending.
        expires: whether what stays pending will be presumed a failure.
    """
    pending = np.isnan(rewards)
    if not pending.any():
        return len(rewards)
    # All that is older than the first pending decision is complete.
    start = int(times.searchsorted(times[pending.argmax()]))
    times, pending, failed = times[start:], pending[start:], rewards[start:] == failure
    succeeded = ~(pending | failed)
    # A few failures that are reported early do not show that the silent ones would have been.
    count = np.count_nonzero
    if expires and count(failed) < min(count(succeeded), count(pending)):
        return start
    lasts = [len(x) - 1 - x[::-1].argmax() if x.any() else -1 for x in (failed, succeeded)]
    both_known = 0 if min(lasts) < 0 else times.searchsorted(times[min(lasts)], "right")
    if not (later := pending[both_known:]).any():
        return start + len(times)
    return start + int(times.searchsorted(times[both_known + later.argmax()]))
