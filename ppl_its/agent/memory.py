"""An agent's knowledge, kept equal to what its experience gives.

A new outcome is added to the statistics. After anything else, such as a correction, they are made
again from the archive and the journal, so that no trace of the order of events remains.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_its.agent import pending
from ppl_its.agent.book import PENDING, Book
from ppl_its.agent.experience import Archive, Experience
from ppl_its.agent.expert_logs import joined
from ppl_its.agent.folding import Folder, can_fold
from ppl_its.inference.fast.building import build_evidence
from ppl_its.inference.fast.reward_statistics import FEWEST_ROWS, RewardRows, Rewards
from ppl_its.learner import FAINTEST, Knowledge, Learner
from ppl_its.problem import Problem, Rows
from ppl_its.runtime.size_classes import size_class

# Where rewards do not reduce to sums: the most rows that a decision reads, and that are archived.
MOST_ROWS, _MOST_ARCHIVED = 4096, 8192
_KEPT, _FULL = 0.75, 0.9  # the shares of a decision's rows after folding, and from which to fold
# All rows are folded afresh once they have grown by this share, or θ has moved by this many sds.
_GROWTH, _MOVE = 1 / 8, 3.0
_UPDATES_AT_ONCE = 256  # that are dropped


class Snapshot(NamedTuple):
    """What a memory has worked out. With it, a loaded agent goes on to the last digit."""

    rewards: Rewards
    now: float
    centre: np.ndarray | None = None  # see `Folder`
    settled: np.ndarray | None = None  # θ when all rows were last folded
    added: int = 0  # the rows since then


class Memory:
    """`knowledge` is a new object after every change, and else the same one."""

    _knowledge: Knowledge

    def __init__(self, experience: Experience, snapshot: Snapshot | None = None) -> None:
        self.experience, self.lost, bandit = experience, 0, experience.arms.bandit
        self.problem, ticks = joined(bandit, experience.logs)
        self._logs_tick = max((x.max() for x in ticks if len(x)), default=0.0)
        weights = [self._kept(self._logs_tick - x) for x in ticks] if experience.half_life else None
        self._evidence = evidence = build_evidence(self.problem, weights)
        if bandit.actions is None and experience.arms.added and not evidence.model.has_parts:
            # Arms that no expert was offered then leave the programs' shapes as they are.
            width = _options_shown(self.problem)
            model = replace(evidence.model, width=width)
            self._evidence = replace(
                evidence, model=model, choices=evidence.choices.of_first(width)
            )
        # The decisions before this one, counted from the first ever, are learned for good.
        self._complete = 0
        self._logged = self.problem.rows.rewards[:10_000]
        # The first logs' rewards are in the archive.
        self._later = [(Problem.of(bandit, x.demos).rows, x.tick) for x in experience.logs[1:]]
        archived = self._ours(experience.archive.rewards)
        experience.archive = experience.archive._replace(rewards=archived)
        self._folder = Folder(self._evidence.model, None if snapshot is None else snapshot.centre)
        rows = archived.num_rows if can_fold(archived) else 0
        least = size_class(4 * bandit.dim, per_doubling=2)
        self._room = max(FEWEST_ROWS, min(max(least, rows), MOST_ROWS))
        self.observed, self._is_stale = self._count(), False
        if snapshot is None:
            self._rebuild()
            return
        rewards, self.now, _, self._settled, self._added = snapshot
        if can_fold(rewards):
            self._room, rewards = rewards.num_rows, self._folder.with_quadratic(rewards)
        self._set(self._ours(rewards))
        if (experience.decisions["learned"] != self._counted()).any():
            self._rebuild()

    @property
    def knowledge(self) -> Knowledge:
        if self._is_stale:
            self._rebuild()
        return self._knowledge

    def snapshot(self) -> Snapshot:
        rewards = self.knowledge.evidence.rewards
        return Snapshot(rewards, self.now, self._folder.centre, self._settled, self._added)

    def learn_updates(self, places: slice, rows: Rows) -> None:
        """From rows that were just added to the updates."""
        self._add(rows, self.experience.updates["tick"][places])

    def learn_outcomes(self, *, corrected: bool = False) -> Rows:
        """After the journal has changed. Returns the newly counted outcomes, for `Watch`."""
        book = self.experience.decisions
        start = max(self._complete - book.dropped, 0)
        counts, learned = self._counted(start), book["learned"][start:]
        new = start + (counts > learned).nonzero()[0]
        if corrected or (learned > counts).any():
            self._is_stale = True
        learned[:] = counts
        if len(counts):  # Decisions of one time count together, and the last may be joined by more.
            times, first = book["time"][start:], -1 if counts.all() else counts.argmin()
            self._complete = book.dropped + start + int(times.searchsorted(times[first]))
        rows = rows_of(book, new)
        if self._is_stale:
            self.observed = self._count()
        elif len(new):
            self._add(rows, book["tick"][new])
        # With gaps between them, they may have been sorted into successes and failures.
        has_gaps = len(new) and new[-1] - new[0] >= len(new)
        return rows_of(book, new[:0]) if has_gaps and self._failure() is not None else rows

    def trim(self) -> list[str]:
        """Keep to the limit. Warns each time that the outcomes lost by that have doubled."""
        experience, before = self.experience, self.lost
        if len(experience.updates) > experience.limit + _UPDATES_AT_ONCE:
            self._archive(experience.updates)
        if (excess := len(experience.decisions) - experience.limit) > 0:
            book = experience.decisions
            (waiting,) = (book["standing"][:excess] == PENDING).nonzero()
            (early,) = (~book["learned"][:excess]).nonzero()
            if len(early) and (silence := self._silence()) is not None:
                experience.set_outcomes(waiting, presumed=True, reward=silence)
                book["learned"][early] = True
                self._add(rows_of(book, early), book["tick"][early])
            self.lost += max(len(waiting), int((~book["learned"][:excess]).sum()))
            self._archive(book)
            if len(early):  # Later outcomes may have waited only for these.
                self.learn_outcomes()
        return [
            f"{self.lost:,} decisions were dropped before their outcome came, since the agent "
            f"keeps only {experience.limit:,}. Raise max_decisions, or if silence means no reward, "
            "call expire sooner."
        ] * (self.lost.bit_length() > before.bit_length())

    def _failure(self) -> float | None:
        rewards, silence = self.experience.decisions["reward"], self.experience.silence
        return pending.failure_of(self._evidence.model.family, self._logged, rewards, silence)

    def _silence(self) -> float | None:
        """What a decision is presumed to have paid if it must be dropped before its outcome comes.

        Where only successes are ever reported, leaving the others out would leave no failure.
        """
        rewards, silence = self.experience.decisions["reward"], self.experience.silence
        if (failure := self._failure()) is None:
            return None
        is_one_sided = not (rewards == failure).any() and not np.isnan(rewards).all()
        return failure if silence is not None or is_one_sided else None

    def _counted(self, start: int = 0) -> np.ndarray:
        """Which decisions count, from `start` on. None before it may be pending."""
        book, silence = self.experience.decisions, self.experience.silence
        counts = book["standing"][start:] != PENDING
        if counts.all():
            return counts
        if (failure := self._failure()) is not None:
            times, rewards = book["time"][start:], book["reward"][start:]
            end = pending.count_mature(times, rewards, failure, expires=silence is not None)
            counts[end:] = book["archived"][start + end :]
        return counts

    def _count(self) -> int:
        books = self.experience.decisions, self.experience.updates
        kept = sum(int((book["learned"] & ~book["archived"]).sum()) for book in books)
        return self.experience.archive.size + kept + sum(x.size for x, _ in self._later)

    def _add(self, rows: Rows, ticks: np.ndarray) -> None:
        self.observed += len(ticks)
        if self._is_stale:
            return
        now, kept = max(self.now, ticks[-1]), None
        if self.experience.half_life:
            rows, kept = rows._replace(weights=self._kept(now - ticks)), self._kept(now - self.now)
        bandit, before = self.problem.bandit, self._knowledge.evidence.rewards
        self._knowledge = Learner.update(self._knowledge, rows.on(bandit), bandit.options, kept)
        self.now = now
        if not can_fold(rewards := self._knowledge.evidence.rewards):
            return
        self._added += len(ticks)
        if rewards.num_rows == self._room and can_fold(before):
            return
        if self._added > _GROWTH * max(float(rewards.count), MOST_ROWS):
            return self._rebuild()
        rewards = self._bounded(rewards)
        if self._settled is not None and self._folder.distance(self._settled) > _MOVE:
            return self._rebuild()
        self._set(rewards)

    def _rebuild(self) -> None:
        experience, bandit = self.experience, self.problem.bandit
        experience.decisions["learned"][:] = self._counted()
        parts = [(rows, np.full(len(rows.arms), tick)) for rows, tick in self._later]
        for book in (experience.decisions, experience.updates):
            at = book["learned"] & ~book["archived"]
            parts.append((rows_of(book, at), book["tick"][at]))
        archive = experience.archive
        self.now = max(archive.tick, self._logs_tick, *(x.max(initial=0) for _, x in parts))
        rewards = self._discounted(archive.rewards, self.now - archive.tick)
        for rows, ticks in parts:
            if len(ticks):
                counts = 1 if rows.weights is None else rows.weights
                rows = rows._replace(weights=counts * self._kept(self.now - ticks))
                rewards = rewards.add(rows.on(bandit), bandit.options)
        self._settled, self._added = None, 0
        if can_fold(rewards):
            is_crowded = _used(archive.rewards) > _MOST_ARCHIVED
            rewards = self._bounded(rewards, locate=is_crowded)
            if is_crowded and can_fold(archive.rewards):
                smaller = self._folder.folded(archive.rewards.merged(), _MOST_ARCHIVED // 2)
                experience.archive = archive._replace(rewards=smaller)
        self._set(rewards)
        self.observed, self._is_stale = self._count(), False

    def _bounded(self, rewards: Any, *, locate: bool = False) -> RewardRows:
        """In the number of rows that the programs were compiled for."""
        rewards = self._folder.with_quadratic(rewards).merged()
        is_full = rewards.num_rows > _FULL * self._room
        if is_full or locate:
            self._folder.locate(rewards)
            self._settled = self._folder.theta if self._settled is None else self._settled
        kept = self._folder.folded(rewards, int(_KEPT * self._room)) if is_full else rewards
        return kept.take(slice(None), self._room)

    def _archive(self, book: Book) -> None:
        """Move what is past the limit out of `book`."""
        experience, count = self.experience, len(book) - self.experience.limit
        rewards, tick, size, told = experience.archive
        (at,) = (book["learned"][:count] & ~book["archived"][:count]).nonzero()
        if len(at):
            now, told = max(tick, book["tick"][at[-1]]), dict(told)
            rows = rows_of(book, at)._replace(weights=self._kept(now - book["tick"][at]))
            bandit = self.problem.bandit
            rewards = self._discounted(rewards, now - tick).add(rows.on(bandit), bandit.options)
            for teller, call in set(
                zip(book["teller"][at], book["told"][at].tolist(), strict=True)
            ):
                told[teller] = max(told.get(teller, 0), call)
            experience.archive = Archive(rewards, now, size + len(at), told)
        book.drop(count)
        if _used(rewards) > _MOST_ARCHIVED:
            self._rebuild()

    def _set(self, rewards: Rewards) -> None:
        weight = max(self._kept(self.now - self._logs_tick), FAINTEST)
        self._knowledge = Knowledge(replace(self._evidence, rewards=rewards), weight)

    def _kept(self, age: Any) -> Any:
        """The share of its weight that evidence keeps after so many ticks."""
        return np.maximum(0.5 ** (age / (self.experience.half_life or np.inf)), 1e-300)

    def _discounted(self, rewards: Rewards, age: float) -> Rewards:
        return rewards.discounted(self._kept(age)) if self.experience.half_life else rewards

    def _ours(self, rewards: Rewards) -> Rewards:
        """With this model's own family, since a user's function is a new part in each model."""
        family = self._evidence.model.family
        return replace(rewards, family=family) if isinstance(rewards, RewardRows) else rewards


def rows_of(book: Book, at: Any) -> Rows:
    features = book["features"][at] if "features" in book else None
    return Rows(book["played"][at], book["reward"][at], features)


def _options_shown(problem: Problem) -> int:
    """How many of the arms it takes, from the first, to hold all that any expert was offered."""
    logs = (log for log in problem.demos if len(log))
    shown = [
        x.features.shape[1] if x.available is None else x.available.nonzero()[1].max() + 1
        for x in logs
    ]
    return int(max(shown, default=1))


def _used(rewards: Any) -> int:
    return int((rewards.trials > 0).sum()) if can_fold(rewards) else 0
