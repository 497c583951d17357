"""What has happened to an agent. Its belief is a function of this alone (`memory.py`).

Each copy of an agent writes under a random name of its own, and numbers what it writes. So an id is
unique among replicas, and each can tell what another has not seen.
"""

import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppl_its.agent.arms import Arms
from ppl_its.agent.book import (
    DECISION_COLUMNS,
    OUTCOME_COLUMNS,
    PENDING,
    PRESUMED,
    REPORTED,
    Book,
    objects,
)
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.errors import InputError
from ppl_its.inference.fast.reward_statistics import Rewards
from ppl_its.problem import Rows

MAX_DECISIONS = 100_000


def new_name() -> str:
    return f"d{secrets.token_hex(6)}"  # A letter keeps a spreadsheet from reading it as a number.


class Archive(NamedTuple):
    """The rewards that are not kept row by row: the first logs', and those dropped since."""

    rewards: Rewards
    tick: float  # at which they have these weights
    size: int  # how many they are
    told: dict[str, int]  # for each replica, the last of its calls whose outcomes are here


@dataclass(eq=False)
class Experience:
    arms: Arms
    logs: tuple[LogBatch, ...]
    archive: Archive
    half_life: float | None
    limit: int = MAX_DECISIONS
    origin: str = field(default_factory=new_name)  # the same for all replicas of one agent
    decisions: Book = field(default_factory=lambda: Book(DECISION_COLUMNS))
    updates: Book = field(default_factory=lambda: Book(OUTCOME_COLUMNS))  # those without an id
    # By replica: the rows that it has written in each book, and the calls that told it outcomes.
    decided: dict[str, int] = field(default_factory=dict)
    updated: dict[str, int] = field(default_factory=dict)
    told: dict[str, int] = field(default_factory=dict)
    silence: float | None = None  # the reward that `expire` presumes, once it has been called

    def __post_init__(self) -> None:
        self.writer, self.clock = new_name(), sum([*self.decided.values(), *self.updated.values()])

    def replica(self) -> "Experience":
        names = ("decisions", "updates", "decided", "updated", "told")
        return replace(self, **{name: getattr(self, name).copy() for name in names})

    def add_decisions(self, ids: list[Any] | None, arms: np.ndarray, **columns: Any) -> slice:
        first, prefix = self.decided.get(self.writer, 0), f"{self.writer}-"
        names = ids or [f"{prefix}{n}" for n in range(first, first + len(arms))]
        return self._add(self.decisions, self.decided, arms, id=objects(names), arm=arms, **columns)

    def add_updates(self, rows: Rows) -> slice:
        columns = {"reward": rows.rewards, "standing": REPORTED, "learned": True} | self.new_call()
        return self._add(self.updates, self.updated, rows.arms, features=rows.features, **columns)

    def new_call(self) -> dict[str, Any]:
        """The columns that mark the outcomes of one more call."""
        self.told[self.writer] = self.told.get(self.writer, 0) + 1
        return {"teller": self.writer, "told": self.told[self.writer]}

    def places_of(self, ids: list[Any]) -> np.ndarray:
        places = self.decisions.find(ids)
        if (places < 0).any():
            name = ids[int(places.argmin())]
            writer, _, digits = str(name).strip().partition("-")
            why = "is unknown to this agent"
            if digits.isdecimal() and int(digits) < self.decided.get(writer, 0):
                why = f"is older than the {self.limit:,} that this agent keeps"
            elif sum(self.decided.values()) > len(self.decisions):
                why += f", or older than the {self.limit:,} that it keeps"
            raise InputError(f"the decision {name!r} {why}; nothing was observed")
        return places

    def news_among(
        self, places: np.ndarray, rewards: np.ndarray, arms: np.ndarray, *, replace: bool
    ) -> np.ndarray:
        """Which of these outcomes change anything. It raises for a contradiction."""
        book, (_, first, same) = self.decisions, np.unique(places, True, True)
        is_new = (book["reward"][places] != rewards) | (book["played"][places] != arms)
        is_reported = book["standing"][places] >= REPORTED
        is_fixed = (is_reported & (not replace)) | book["archived"][places]
        repeats = (rewards != rewards[first][same]) | (arms != arms[first][same])
        if (clash := (is_new & is_fixed) | repeats).any():
            at = int(clash.argmax())
            earlier = rewards[first][same][at] if repeats[at] else book["reward"][places[at]]
            now = "another arm" if earlier == rewards[at] else f"{rewards[at]:g}"
            advice = ". To correct an outcome, pass replace=True"
            if book["archived"][places[at]]:
                advice = ". It comes from a file of an earlier format, and cannot be corrected"
            raise InputError(
                f"the decision {book['id'][places[at]]!r} already has the reward {earlier:g}, and "
                f"now {now}; nothing was observed{advice * (not repeats[at])}"
            )
        return first[(is_new | ~is_reported)[first]]

    def set_outcomes(self, places: np.ndarray, *, presumed: bool = False, **columns: Any) -> None:
        book = self.decisions
        standing = PRESUMED if presumed else np.maximum(book["standing"][places] + 1, REPORTED)
        for name, values in (columns | {"standing": standing} | self.new_call()).items():
            book[name][places] = values

    def awaited(self, before: float) -> np.ndarray:
        """The decisions that were made by that time, and have no outcome."""
        end = self.decisions["time"].searchsorted(before, "right")
        return np.flatnonzero(self.decisions["standing"][:end] == PENDING)

    def _add(
        self, book: Book, counts: dict[str, int], arms: np.ndarray, /, features: Any, **columns: Any
    ) -> slice:
        count, first, actions = len(arms), counts.get(self.writer, 0), self.arms.bandit.options
        if features is not None or "features" in book:
            columns["features"] = actions[arms] if features is None else features
        is_first = "features" in columns and "features" not in book
        # A book stays in the order of time even if the clock is set back.
        now = max(time.time(), book["time"][-1]) if len(book) else time.time()
        steps = np.arange(count) if count > 1 else 0
        columns |= {"time": now, "tick": steps + (self.clock + 1), "number": steps + first}
        places = book.append(count, writer=self.writer, played=arms, **columns)
        if is_first and places.start:
            book["features"][: places.start] = actions[book["played"][: places.start]]
        counts[self.writer], self.clock = first + count, self.clock + count
        return places
