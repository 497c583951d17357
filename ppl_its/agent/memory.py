"""An agent's knowledge, kept equal to what its experience gives.

A new outcome is added to the target's store of rewards. After anything else, such as a correction,
that is made again from the archive and the journal, so that the order of events leaves no trace.
"""

import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ppl_its.agent import pending
from ppl_its.agent.arms import Arms
from ppl_its.agent.book import PENDING, REPORTED, Book
from ppl_its.agent.experience import Archive, Experience
from ppl_its.agent.expert_logs import LogBatch, joined
from ppl_its.agent.units import Tally, Units, in_units
from ppl_its.inference.rewards import NOT_FOLDED, Folding, Rewards
from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_of
from ppl_its.learner import FAINTEST, Knowledge, Learner
from ppl_its.problem import Problem, Rows

_UPDATES_AT_ONCE = 256  # that are dropped
_CONTEXT = 5000  # the decisions before the first pending one that show how outcomes come
_MANY_OVERDUE = 20
_FIRST_UNITS = Units()


class Logged(NamedTuple):
    """What the experts' logs alone give."""

    problem: Problem
    target: Target
    tick: float  # of the latest choice, which has its full weight in `target`
    units: Units

    @classmethod
    def of(
        cls,
        arms: Arms,
        logs: Sequence[LogBatch],
        half_life: float | None,
        model: Callable[..., None] | None,
        guessed: frozenset[str] = frozenset(),
        units: Units = _FIRST_UNITS,
    ) -> "Logged":
        problem, ticks = joined(arms.bandit, logs)
        if units != _FIRST_UNITS:
            problem = in_units(problem, arms, guessed, units)
        latest = max((x.max() for x in ticks if len(x)), default=0.0)
        weights = [kept_after(latest - x, half_life) for x in ticks] if half_life else None
        target = target_of(problem, model=model, choice_weights=weights)
        target.check_online()
        if arms.bandit.actions is None and arms.added:
            # Arms that no expert was offered then leave the programs' shapes as they are.
            target = target.narrowed(_options_shown(problem))
        return cls(problem, target, latest, units)


class Snapshot(NamedTuple):
    """What a memory has worked out. With it, a loaded agent goes on to the last digit."""

    rewards: Rewards
    now: float
    folding: Folding = NOT_FOLDED


class _Aged(NamedTuple):
    rows: Rows
    ticks: Float[np.ndarray, " n"]


class Memory:
    """`knowledge` is a new object after every change, and else the same one.

    Attributes:
        observed: how many rewards it has.
        now: the tick at which evidence has its full weight.
    """

    _knowledge: Knowledge
    _tally: Tally | None  # of all its rewards, if its prior follows their units
    now: float

    def __init__(
        self, experience: Experience, snapshot: Snapshot | None = None, logged: Logged | None = None
    ) -> None:
        self.experience = experience
        self._logged = logged or Logged.of(
            experience.arms, experience.logs, experience.half_life, experience.model
        )
        self._lost = 0  # decisions that left the journal before their outcome counted
        self._overdue_warned = 0
        # Both count from the first decision ever.
        self._complete = 0  # None before this one is pending.
        self._maturity = pending.Maturity(0)
        self._later = []  # The first logs' rewards are in the archive, and these are the others'.
        for batch in experience.logs[1:]:
            rows = Problem.of(self.problem.bandit, batch.demos).rows
            self._later.append(_Aged(rows, np.full(len(rows.arms), batch.tick)))
        archived = self._ours(experience.archive.rewards)
        experience.archive = experience.archive._replace(rewards=archived)
        self._take_units()
        folding = NOT_FOLDED if snapshot is None else snapshot.folding
        self._keeper = archived.keeper(self._logged.target.model, folding)
        self.observed = self._count()
        self._is_stale = False
        if snapshot is None or not self._resume(snapshot):
            self._rebuild()

    @property
    def problem(self) -> Problem:
        return self._logged.problem

    @property
    def knows_units(self) -> bool:
        return self._tally is None or self._tally.shows_units

    @property
    def knowledge(self) -> Knowledge:
        if self._is_stale:
            self._rebuild()
        return self._knowledge

    def snapshot(self) -> Snapshot:
        rewards = self.knowledge.target.rewards
        return Snapshot(rewards, self.now, self._keeper.folding)

    def learn_updates(self, places: slice, rows: Rows) -> None:
        """From rows that were just added to the updates."""
        self._add(_Aged(rows, self.experience.updates["tick"][places]))

    def learn_outcomes(self, *, corrected: bool = False) -> Rows:
        """After the journal has changed. Returns the newly counted outcomes, for `Watch`."""
        book = self.experience.decisions
        start = max(min(self._complete, self._maturity.size) - book.dropped, 0)
        # Decisions of one time count together, and the last may have been joined by more.
        if start:
            start = int(book["time"].searchsorted(book["time"][start - 1]))
        counts = self._counted(start)
        learned = book["learned"][start:]
        news = _aged(book, start + (counts > learned).nonzero()[0])
        if corrected or (learned > counts).any():
            self._is_stale = True
        learned[:] = counts
        if self._is_stale:
            self.observed = self._count()
        elif len(news.ticks):
            self._add(news)
        return news.rows

    def keep_time(self) -> None:
        """Under a stated wait, outcomes come to count as the others pass it."""
        if self.experience.wait is not None and time.time() >= self._maturity.next_change:
            self.learn_outcomes()

    def tally(self) -> dict[str, int]:
        """Of the outcomes that no expert logged."""
        book = self.experience.decisions
        is_pending = book["standing"] == PENDING
        return {
            "counted": self.observed - self.problem.rows.size,
            "waiting": int((~is_pending & ~book["learned"]).sum()),
            "pending": int(is_pending.sum()),
        }

    def stall(self) -> list[str]:
        """A warning each time that the overdue decisions that hold others back have doubled."""
        overdue = self._maturity.overdue
        if overdue < max(_MANY_OVERDUE, 2 * self._overdue_warned):
            return []
        self._overdue_warned = overdue
        advice = "If silence means that nothing happened, call expire regularly"
        if self.experience.wait is None:
            advice += "; if outcomes are slow or get lost, give wait=, the longest that one takes"
        return [
            f"The agent is not learning from {self.tally()['waiting']:,} reported outcomes. They "
            f"may be no fair sample, since {overdue:,} decisions as old have none. {advice}."
        ]

    def trim(self) -> list[str]:
        """Keep to the limit. Warns each time that the outcomes lost by that have doubled."""
        experience = self.experience
        if len(experience.updates) > experience.limit + _UPDATES_AT_ONCE:
            self._archive(experience.updates)
        excess = len(experience.decisions) - experience.limit
        if excess <= 0:
            return []
        book = experience.decisions
        (early,) = (~book["learned"][:excess]).nonzero()
        if len(early) and (silence := self._silence()) is not None:
            experience.presume(early[book["standing"][early] == PENDING], silence)
            book["learned"][early] = True
            self._add(_aged(book, early))
        lost_before = self._lost
        self._lost += max(0, book.dropped + excess - max(self._maturity.size, book.dropped))
        self._archive(book)
        if len(early):  # Later outcomes may have waited only for these.
            self.learn_outcomes()
        if self._lost.bit_length() == lost_before.bit_length():
            return []
        return [
            f"{self._lost:,} decisions were dropped before their outcome came, since the agent "
            f"keeps only {experience.limit:,}. Raise max_decisions, or if silence means no reward, "
            "call expire sooner."
        ]

    def _terms(self, start: int) -> pending.Terms:
        """By the journal from `start` on. A refund's 0 is no first report."""
        experience = self.experience
        book = experience.decisions
        reported = book["reward"][start:][book["standing"][start:] == REPORTED]
        logged = np.asarray(self.problem.rows.rewards[:10_000])
        now = experience.heard if experience.wait is None else max(time.time(), experience.heard)
        terms = pending.Terms.of(self.problem.bandit.family, logged, reported, now)
        return terms._replace(wait=experience.wait, expiry=experience.expiry)

    def _silence(self) -> float | None:
        """What a decision is presumed to have paid if it must be dropped before its outcome comes.

        Where only successes are ever reported, leaving the others out would leave no failure.
        """
        if self.experience.silence is not None:
            return self.experience.silence
        return 0.0 if not self.problem.bandit.costs and self._terms(0).lacks_zeros else None

    def _counted(self, start: int = 0) -> Bool[np.ndarray, " n"]:
        """Which decisions count, from `start` on."""
        book = self.experience.decisions
        first = max(self._complete - book.dropped, 0)
        is_pending = book["standing"][first:] == PENDING
        maturity = pending.Maturity(len(book))
        if is_pending.any():
            first += int(is_pending.argmax())
            maturity = self._mature(max(0, first - _CONTEXT))
        self._complete = book.dropped + (first if is_pending.any() else len(book))
        self._maturity = maturity._replace(size=book.dropped + maturity.size)
        counts = book["standing"][start:] != PENDING
        end = max(maturity.size, start)
        counts[end - start :] = book["archived"][end:]
        return counts

    def _mature(self, start: int) -> pending.Maturity:
        book = self.experience.decisions
        start = int(book["time"].searchsorted(book["time"][start]))
        is_pending = book["standing"][start:] == PENDING
        reports = pending.Reports(
            book["time"][start:], book["arm"][start:], is_pending, book["delay"][start:]
        )
        found = pending.mature(reports, self._terms(start))
        return found._replace(size=start + found.size)

    def _count(self) -> int:
        kept = sum(int(_is_kept(book).sum()) for book in self.experience.books)
        return self.experience.archive.size + kept + sum(x.rows.size for x in self._later)

    def _resume(self, snapshot: Snapshot) -> bool:
        """False if the knowledge must be worked out afresh."""
        rewards = self._keeper.resumed(self._ours(snapshot.rewards))
        if rewards is None or (self.experience.decisions["learned"] != self._counted()).any():
            return False
        self.now = snapshot.now
        self._set(rewards)
        return True

    def _add(self, new: _Aged) -> None:
        self.observed += len(new.ticks)
        if self._is_stale:
            return
        if self._tally is not None:
            self._tally = self._tally.add(new.rows)
            if Units.of(self._tally, self.problem.bandit.family) != self._logged.units:
                self._rebuild()
                return
        now = max(self.now, new.ticks[-1])
        kept = self._kept(now - self.now) if self.experience.half_life else None
        before = self._knowledge.target.rewards
        actions = self.problem.bandit.options
        self._knowledge = Learner.update(self._knowledge, self._weighed(new, now), actions, kept)
        self.now = now
        after = self._knowledge.target.rewards
        bounded = self._keeper.grown(before, after, len(new.ticks))
        if bounded is None:
            self._rebuild()
        elif bounded is not after:
            self._set(bounded)

    def _rebuild(self) -> None:
        experience = self.experience
        experience.decisions["learned"][:] = self._counted()
        self._take_units()
        parts = [*self._later, *(_aged(book, _is_kept(book)) for book in experience.books)]
        archive = experience.archive
        self.now = max(archive.tick, self._logged.tick, *(x.ticks.max(initial=0) for x in parts))
        rewards = self._archive_with(parts, self.now)
        rewards, archived = self._keeper.afresh(rewards, archive.rewards)
        experience.archive = archive._replace(rewards=archived)
        self._set(rewards)
        self.observed = self._count()
        self._is_stale = False

    def _take_units(self) -> None:
        """Where the log showed none, the prior follows all the rewards that count."""
        own = self.experience
        self._tally = own.archive.tally if own.guessed else None
        if self._tally is not None:
            kept = (book.pulls(_is_kept(book)) for book in own.books)
            self._tally = reduce(Tally.add, kept, self._tally.add(self.problem.rows))
        units = Units.of(self._tally, self.problem.bandit.family)
        if units != self._logged.units:
            self._logged = Logged.of(own.arms, own.logs, own.half_life, None, own.guessed, units)
            self._keeper = own.archive.rewards.keeper(self._logged.target.model, NOT_FOLDED)

    def _archive(self, book: Book) -> None:
        """Move what is past the limit out of `book`."""
        archive = self.experience.archive
        count = len(book) - self.experience.limit
        (at,) = _is_kept(book, slice(count)).nonzero()
        if len(at):
            now = max(archive.tick, book["tick"][at[-1]])
            leaving = _aged(book, at)
            rewards = self._archive_with([leaving], now)
            tally = archive.tally and archive.tally.add(leaving.rows)
            told = dict(archive.told)
            for teller, call in set(
                zip(book["teller"][at], book["told"][at].tolist(), strict=True)
            ):
                told[teller] = max(told.get(teller, 0), call)
            self.experience.archive = Archive(rewards, now, archive.size + len(at), told, tally)
        book.drop(count)
        if self._keeper.is_crowded(self.experience.archive.rewards):
            self._rebuild()

    def _archive_with(self, parts: Sequence[_Aged], now: float) -> Rewards:
        """The archive's rewards and some more, with the weights that they have at that tick."""
        archive = self.experience.archive
        rewards = archive.rewards
        if self.experience.half_life:
            rewards = rewards.discounted(self._kept(now - archive.tick))
        for part in parts:
            if len(part.ticks):
                rewards = rewards.add(self._weighed(part, now), self.problem.bandit.options)
        return rewards

    def _weighed(self, aged: _Aged, now: float) -> Rows:
        rows = aged.rows.on(self.problem.bandit)
        if not self.experience.half_life:
            return rows
        counts = 1 if rows.weights is None else rows.weights
        return rows._replace(weights=counts * self._kept(now - aged.ticks))

    def _set(self, rewards: Rewards) -> None:
        weight = np.maximum(self._kept(self.now - self._logged.tick), FAINTEST)
        self._knowledge = Knowledge(self._logged.target.with_rewards(rewards), weight)

    def _kept(self, age: float | np.ndarray) -> np.ndarray:
        return kept_after(age, self.experience.half_life)

    def _ours(self, rewards: Rewards) -> Rewards:
        """As this target keeps them, since a user's function is a new part in each model."""
        own = self._logged.target.rewards
        return own.restored(rewards.as_arrays("rewards"), "rewards", self.problem.bandit)


def kept_after(age: float | np.ndarray, half_life: float | None) -> np.ndarray:
    """The share of its weight that evidence keeps after so many ticks."""
    return np.maximum(0.5 ** (age / (half_life or np.inf)), 1e-300)


def _aged(book: Book, at: np.ndarray) -> _Aged:
    return _Aged(book.pulls(at), book["tick"][at])


def _is_kept(book: Book, at: slice = slice(None)) -> Bool[np.ndarray, " n"]:
    """Whether the belief has each outcome from the book, and not from the archive."""
    return book["learned"][at] & ~book["archived"][at]


def _options_shown(problem: Problem) -> int:
    """How many of the arms it takes, from the first, to hold all that any expert was offered."""
    shown = 1
    for log in problem.demos:
        if len(log) and log.available is not None:
            shown = max(shown, int(log.available.nonzero()[1].max()) + 1)
        elif len(log) and log.features is not None:
            shown = max(shown, log.features.shape[1])
    return shown
