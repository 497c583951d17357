"""Users' text stays text, in a message and in a terminal."""

import math
import re
from collections.abc import Iterable
from typing import SupportsFloat

# Control codes, line separators, the marks that reorder a line, and halves of surrogate pairs.
_CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\uffff]"
)
_FOR_COSTS = {"reward": "cost", "rewards": "costs", "Reward": "Cost", "Rewards": "Costs"}
_FOR_COSTS |= {"clicks": "failures", "click rate": "failure rate", "too high": "too low"}
# Users' names, arguments and flags are each one word, and so stay as they are.
_WORD = re.compile(r"(?<!\w)'.*?'(?!\w)|`.*?`|click rate|negated clicks|too high|[\w=-]+")


def printable(text: object) -> str:
    """`text` on one line, with each control character spelled out, as in `\\x1b`."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], str(text))


def quoted(value: object) -> str:
    """A user's name or cell for a message."""
    text = str(value)
    more = "..." if len(text) > 40 else ""
    return f"'{printable(text[:40])}{more}'"


def listed(values: Iterable[object], most: int = 12) -> str:
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more


def counted(count: SupportsFloat, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(chance: float) -> str:
    """Draws can show that a chance is small, but not that it is 0 or 1."""
    if math.isnan(chance):
        return "-"
    if not 0.001 <= chance <= 0.999:
        return "<0.1%" if chance < 0.5 else ">99.9%"
    return f"{chance:.0%}" if 0.095 <= chance < 0.99 else f"{chance:.1%}"


def worded(sentence: str, costs: bool) -> str:
    """A sentence about rewards, in the words for `costs` if those are what the log has."""
    return _WORD.sub(lambda x: _FOR_COSTS.get(x[0], x[0]), sentence) if costs else sentence
