"""What has happened to an agent. Its belief is a function of this alone (`memory.py`).

Each copy of an agent writes under a random name of its own, and numbers what it writes. So an id is
unique among replicas, and each can tell what another has not seen.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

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
from ppl_its.agent.units import Tally
from ppl_its.errors import InputError
from ppl_its.inference.rewards import Rewards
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
    tally: Tally | None = None  # of those that no expert logged; None without a list of arms


@dataclass(eq=False)
class Experience:
    arms: Arms
    logs: tuple[LogBatch, ...]
    archive: Archive
    half_life: float | None
    limit: int = MAX_DECISIONS
    model: Callable[..., None] | None = None  # a user's whole one
    origin: str = field(default_factory=new_name)  # the same for all replicas of one agent
    decisions: Book = field(default_factory=lambda: Book(DECISION_COLUMNS))
    updates: Book = field(default_factory=lambda: Book(OUTCOME_COLUMNS))  # those without an id
    told: dict[str, int] = field(default_factory=dict)  # by replica, its calls that told outcomes
    silence: float | None = None  # the reward that `expire` presumes, once it has been called
    expiry: float | None = None  # and the age at which it last did so
    wait: float | None = None  # the longest that an outcome takes, if the user has said
    heard: float = 0.0  # the time of the latest report
    guessed: frozenset[str] = frozenset()  # what follows the rewards' units; see `units.py`

    def __post_init__(self) -> None:
        self.writer = new_name()
        self.clock = self.decisions.total + self.updates.total

    @property
    def books(self) -> tuple[Book, Book]:
        return self.decisions, self.updates

    def replica(self) -> "Experience":
        return replace(
            self, decisions=self.decisions.copy(), updates=self.updates.copy(), told=dict(self.told)
        )

    def add_decisions(
        self,
        ids: Sequence[object] | None,
        arms: Int[np.ndarray, " N"],
        features: Float[np.ndarray, "N d"] | None,
        **columns: object,
    ) -> slice:
        if ids is None:
            first = self.decisions.written.get(self.writer, 0)
            ids = [f"{self.writer}-{n}" for n in range(first, first + len(arms))]
        return self._add(
            self.decisions, arms, features, columns | {"id": objects(ids), "arm": arms}
        )

    def add_updates(self, rows: Rows) -> slice:
        columns = {"reward": rows.rewards, "standing": REPORTED, "learned": True} | self._new_call()
        features = None if rows.features is None else np.asarray(rows.features)
        return self._add(self.updates, np.asarray(rows.arms), features, columns)

    def places_of(self, ids: Sequence[object]) -> Int[np.ndarray, " n"]:
        book = self.decisions
        places = book.find(ids)
        if (places >= 0).all():
            return places
        name = ids[int(places.argmin())]
        writer, _, digits = str(name).strip().partition("-")
        why = "is unknown to this agent"
        if digits.isdecimal() and int(digits) < book.written.get(writer, 0):
            why = f"is older than the {self.limit:,} that this agent keeps"
        elif book.total > len(book):
            why += f", or older than the {self.limit:,} that it keeps"
        raise InputError(f"the decision {name!r} {why}; nothing was observed")

    def news_among(
        self,
        places: Int[np.ndarray, " n"],
        rewards: Float[np.ndarray, " n"],
        arms: Int[np.ndarray, " n"],
        *,
        replace: bool,
    ) -> Int[np.ndarray, " m"]:
        """Which of these outcomes change anything. It raises for a contradiction."""
        book = self.decisions
        _, first, same = np.unique(places, return_index=True, return_inverse=True)
        first_rewards = rewards[first][same]
        disagrees = (rewards != first_rewards) | (arms != arms[first][same])
        is_new = (book["reward"][places] != rewards) | (book["played"][places] != arms)
        is_reported = book["standing"][places] >= REPORTED
        is_fixed = book["archived"][places] | (is_reported & (not replace))
        clash = (is_new & is_fixed) | disagrees
        if not clash.any():
            return first[(is_new | ~is_reported)[first]]
        at = int(clash.argmax())
        earlier = first_rewards[at] if disagrees[at] else book["reward"][places[at]]
        now = "another arm" if earlier == rewards[at] else f"{rewards[at]:g}"
        if disagrees[at]:
            advice = ""
        elif book["archived"][places[at]]:
            advice = ". It comes from a file of an earlier format, and cannot be corrected"
        else:
            advice = ". To correct an outcome, pass replace=True"
        raise InputError(
            f"the decision {book['id'][places[at]]!r} already has the reward {earlier:g}, and "
            f"now {now}; nothing was observed{advice}"
        )

    def report(self, places: Int[np.ndarray, " n"], **columns: np.ndarray) -> None:
        standing = np.maximum(self.decisions["standing"][places] + 1, REPORTED)
        self._set_outcomes(places, {**columns, "standing": standing})

    def presume(self, places: Int[np.ndarray, " n"], reward: float) -> None:
        self._set_outcomes(places, {"reward": reward, "standing": PRESUMED})

    def awaited(self, before: float) -> Int[np.ndarray, " n"]:
        """The decisions that were made by that time, and have no outcome."""
        end = self.decisions["time"].searchsorted(before, "right")
        return np.flatnonzero(self.decisions["standing"][:end] == PENDING)

    def _set_outcomes(self, places: Int[np.ndarray, " n"], columns: dict[str, object]) -> None:
        book = self.decisions
        if len(places):
            self.heard = max(time.time(), book["time"][-1])
            first = places[book["standing"][places] == PENDING]
            book["delay"][first] = book["time"][-1] - book["time"][first]
        for name, values in (columns | self._new_call()).items():
            book[name][places] = values

    def _new_call(self) -> dict[str, object]:
        """The columns that mark the outcomes of one more call."""
        self.told[self.writer] = self.told.get(self.writer, 0) + 1
        return {"teller": self.writer, "told": self.told[self.writer]}

    def _add(
        self, book: Book, arms: np.ndarray, features: np.ndarray | None, columns: dict[str, object]
    ) -> slice:
        count = len(arms)
        first = book.written.get(self.writer, 0)
        steps = np.arange(count) if count > 1 else 0
        # A book stays in the order of time even if the clock is set back.
        now = max(time.time(), book["time"][-1]) if len(book) else time.time()
        columns |= {"time": now, "tick": self.clock + 1 + steps, "number": first + steps}
        columns |= {"writer": self.writer, "played": arms}
        had_features = "features" in book
        if had_features or features is not None:
            columns["features"] = self.arms.features_of(arms) if features is None else features
        places = book.append(count, columns)
        if features is not None and not had_features:
            earlier = slice(places.start)
            book["features"][earlier] = self.arms.features_of(book["played"][earlier])
        book.written[self.writer] = first + count
        self.clock += count
        return places
