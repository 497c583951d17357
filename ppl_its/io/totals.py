"""Rows that stand for many decisions: counted ones, and totals such as clicks out of views."""

import numpy as np

from ppl_its.io import amounts
from ppl_its.io.table import Table
from ppl_its.io.text import quoted


def counts(table: Table, column: dict[str, int], role: str, needed: np.ndarray) -> np.ndarray:
    """Each row's count, or its trials. A row that needs none and has none is one decision."""
    if role not in column:
        return np.ones(len(table))
    values = np.nan_to_num(amounts.floats(table, column[role], needed), nan=1.0)
    if (bad := (values < 0) | (values % 1 != 0) | (values > 2**53)).any():
        cause = f"is {values[bad][0]:g}; `{role}_column` needs whole numbers of at least 0"
        raise table.error(f"{quoted(table.headers[column[role]])} {cause}", bad.argmax())
    return values


def split(
    table: Table, rows: np.ndarray, totals: np.ndarray, trials: np.ndarray, reward: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) each: two rewards, one apart, and how many of the `trials` paid each.

    For clicks these are the very outcomes. For Poisson counts they have the same sum, which is all
    that the likelihood reads. Any other family would need to know how the rewards scatter.
    """
    known = np.nan_to_num(totals)
    faults = {
        "is not a whole number; give the clicks themselves, not their rate or their worth": known
        % 1,
        "is more than its trials; if one trial can give several, use `reward='poisson'`": (
            np.abs(known) > trials * (1 if reward != "poisson" else 2**53)
        ),
    }
    for cause, bad in faults.items():
        if bad.any():
            at = np.argmax(bad != 0)
            raise table.error(f"the total {known[at]:g} of {trials[at]:g} trials {cause}", rows[at])
    low, extra = np.divmod(known, np.maximum(trials, 1))
    rewards = np.where(np.isnan(totals), np.nan, low)[:, None] + [1, 0]
    return rewards, np.stack([extra, trials - extra], axis=1)
