"""Which outcomes count while others are pending. That never goes by an outcome's own value.

Sales often come before silences, and short jobs end before long ones. So decisions count by age,
from the oldest and one whole call of `decide` at a time, until one whose outcome may still come. A
decision is *overdue* once it has waited longer than outcomes take. It may be lost, or its outcome
may be of a slower kind than any so far, and so only a few such are passed over, unless the user or
the journal shows that they are lost.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtrc, chdtrc

from ppl_its.model.rewards.family import Family

# What a journal shows of the rule's inputs, so that `evaluate` can apply it too.
DELAY_COLUMN = "reported_after"
WAIT_COLUMN = "past_wait"

FEW = 0.02  # of the decisions
_MARGIN = 1.25  # on the longest delay so far, since a young journal has not seen the longest of all
_STRAYS = 5000  # One delay in so many is no guide to the others.
# This many overdue decisions in a row are taken for a break in the reports, and a longer run counts
# no more. Counting also stops at a stretch that has about so many more than `FEW`.
_BREAK = 3
_MOST_LOST = 0.6  # More are likelier to be outcomes that nobody reports.
# Missing outcomes pass for lost at random at a p-value above this. A short journal hides even large
# differences, so one of n decisions needs (`_SHORT` / n)², or a half.
_P_VALUE = 1e-4
_SHORT = 20


class Reports(NamedTuple):
    """Decisions in the order of time, which those of one call share."""

    times: Float[np.ndarray, " N"]
    arms: Int[np.ndarray, " N"]
    is_pending: Bool[np.ndarray, " N"]
    # When the outcome came: how much later the newest decision had been made. Else 0.
    delays: Float[np.ndarray, " N"]


class Terms(NamedTuple):
    """What is known beside the reports."""

    now: float
    wait: float | None = None  # the longest that an outcome takes, if the user has said
    expiry: float | None = None  # the age at which `expire` presumes one, if it has been called
    is_continuous: bool = False  # whether no outcome is one that would go unreported
    lacks_zeros: bool = False  # whether 0 is a usual outcome, and none has been reported
    has_only_zeros: bool = False  # whether nothing else has

    @classmethod
    def of(cls, family: Family, logged: np.ndarray, reported: np.ndarray, now: float) -> "Terms":
        """Whether "nothing happened" is an outcome shows in a log's rewards, or else in reports."""
        sample = logged if len(logged) else reported
        looks_so = len(sample) and ((sample == 0).mean() >= FEW or (sample == 1).all())
        is_usual = bool(looks_so) or family.often_pays_nothing(reported)
        lacks_zeros = is_usual and bool(len(reported) and reported.all())
        has_only_zeros = bool(len(reported) and not reported.any())
        is_continuous = family.has_noise and not is_usual
        return cls(now, None, None, is_continuous, lacks_zeros, has_only_zeros)


class Maturity(NamedTuple):
    size: int  # the decisions, from the oldest, whose outcomes count
    overdue: int = 0  # those after them that hold the others back, unless more reports will tell
    next_change: float = np.inf  # when one more decision will be overdue


def mature(reports: Reports, terms: Terms) -> Maturity:
    # Decisions that are newer than every report say nothing yet.
    (reported,) = (~reports.is_pending).nonzero()
    end = reports.times.searchsorted(reports.times[reported[-1]], "right") if len(reported) else 0
    reports = Reports._make(column[:end] for column in reports)
    times, _, is_pending, delays = reports

    longest = 0.0
    if len(reported):
        rank = end - 1 - len(reported) // _STRAYS
        longest = np.partition(delays, rank)[rank]
    is_stated = terms.wait is not None and terms.expiry is None
    patience = terms.wait or 0.0
    if not is_stated:
        patience = max(patience, _MARGIN * longest, _MARGIN * (terms.expiry or 0.0))
    due = times.searchsorted(terms.now - patience, "right")
    (awaited,) = is_pending[due:].nonzero()
    next_change = np.inf
    if len(awaited):
        next_change = times[due + awaited[0]] + patience
        end = times.searchsorted(times[due + awaited[0]])
    if not is_pending[:due].any():
        return Maturity(int(end), 0, next_change)

    may_be_luck = False
    if is_stated:
        is_plausible = is_pending[:due].mean() < _MOST_LOST and not terms.lacks_zeros
        are_lost = terms.is_continuous or is_plausible
    else:
        is_prompt = terms.expiry is None and not longest
        p_value = _test_of_loss(reports) if terms.is_continuous and is_prompt else 0.0
        may_be_luck = p_value > _P_VALUE
        are_lost = may_be_luck and p_value > min(0.5, (_SHORT / len(times)) ** 2)
    if are_lost:
        size = int(end)
    elif terms.has_only_zeros:  # However few are missing, they may be all the sales there are.
        size = int(times.searchsorted(times[is_pending.argmax()]))
    else:
        size = _nearly_complete(times[:end], is_pending[:end])
    overdue = 0 if may_be_luck else int(is_pending[size:due].sum())
    return Maturity(size, overdue, next_change)


def _nearly_complete(times: np.ndarray, is_pending: np.ndarray) -> int:
    """The most decisions of which few are pending, in all and among the newest (Page's CUSUM)."""
    places = np.arange(len(times))
    run = places - np.maximum.accumulate(np.where(is_pending, -1, places))
    balance = np.where(is_pending, (FEW - 1) * (run <= _BREAK), FEW).cumsum()
    (lasts,) = np.diff(times, append=np.inf).nonzero()
    balance = balance[lasts]
    is_fair = (balance > -1e-9) & (np.maximum.accumulate(balance) - balance < _BREAK - 0.5)
    return int(lasts[is_fair].max(initial=-1)) + 1


def _test_of_loss(reports: Reports) -> float:
    """The p-value of outcomes being lost at random.

    Then most of them come, and the same share for each arm, in the older half as in the newer.
    """
    of_so_many = bdtrc(reports.is_pending.sum() - 1, len(reports.times), _MOST_LOST)
    cells = 2 * reports.arms + (reports.times > reports.times[len(reports.times) // 2])
    sizes = np.bincount(cells)
    pending = np.bincount(cells, reports.is_pending)[sizes > 0]
    sizes = sizes[sizes > 0]
    if (freedom := len(sizes) - 1) == 0:
        return float(of_so_many)
    share = reports.is_pending.mean()
    variance = share * (1 - share)
    score = ((pending - share * sizes) ** 2 / sizes).sum() / variance
    # Where cells are small, the score varies more than a χ² does.
    scale = max(1.0, 1 + (1 / variance - 6) * (1 / sizes).sum() / (2 * freedom))
    return float(min(of_so_many, chdtrc(freedom / scale, score / scale)))
