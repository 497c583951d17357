"""The sizes past which a problem is refused, before anything is allocated for it."""

from ppl_its.errors import InputError
from ppl_its.runtime.diagonal import MAX_DENSE

MAX_DIM = MAX_DENSE
MAX_ARMS = 1_000_000
MAX_EXPERTS = 2_000
MAX_ROWS = 20_000_000
# Of rows that stand for many: in all, and where a job needs a row for each.
MAX_DECISIONS, MAX_WRITTEN_OUT = 10**15, 200_000
# Numbers in any one array: 800 MB of float64.
MAX_CELLS = 100_000_000


def within(count: int, limit: int, what: str, advice: str) -> None:
    """Refuse `count` of `what` if it is past `limit`."""
    if count > limit:
        raise InputError(f"{count:,} {what} is past the limit of {limit:,}; {advice}")
