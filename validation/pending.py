"""The rule for pending outcomes in seeded worlds. It writes into docs/results/agent.md.

The worlds are played by conjugate Thompson sampling on what the rule lets count, so that there can
be thousands of them. Their means come from that sampler's prior, so right intervals cover 0.9.
"""

import time
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

import ppl_its as its
from ppl_its.agent.pending import Reports, Terms, mature
from ppl_its.model.rewards import family_of

STEPS, LONGEST = 40, 8
# Arms' shares of outcomes are said to differ from this gap on.
_UNEVEN = 0.2


class Run(NamedTuple):
    regret: float
    cover: np.ndarray  # (STEPS,): the share of the arms that their 90% intervals cover
    is_promised: np.ndarray  # (STEPS,): whether the agent promises that cover then


class World(NamedTuple):
    """A delay is in steps, by arm and by low or high outcome. Each step is a call of `decide`."""

    clicks: bool
    means: np.ndarray
    delays: np.ndarray
    batch: int
    lost: float
    seed: int

    @classmethod
    def of(cls, seed: int, *, clicks: bool, lost: float, is_late: bool = True) -> "World":
        rng = np.random.default_rng(seed)
        means = rng.beta(2, 12, 2) if clicks else rng.normal(0, 0.5, 2)
        delays = rng.uniform(1, LONGEST, (2, 2)) * (rng.random((2, 2)) < 0.7) * is_late
        return cls(clicks, means, delays, rng.choice([5, 20, 60]), lost, seed)

    def posterior(self, arms: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts, sums = np.bincount(arms, minlength=2), np.bincount(arms, rewards, 2)
        if not self.clicks:
            return sums / (4 + counts), (4.0 + counts) ** -0.5
        mean = (2 + sums) / (14 + counts)
        return mean, np.sqrt(mean * (1 - mean) / (15 + counts))

    def play(self, *, told: bool = False, forgets_lost: bool = False, naive: bool = False) -> Run:
        """`told` gives the true longest wait. A `naive` learner counts all that has come."""
        rng, size = np.random.default_rng([self.seed, 1]), STEPS * self.batch
        times = 1.0 * np.arange(STEPS).repeat(self.batch)
        luck, pace, fate = rng.random((3, size))
        arms, rewards, comes = np.zeros(size, int), np.zeros(size), np.zeros(size)
        wait = int(self.delays.max()) if told else None
        family = family_of("bernoulli" if self.clicks else "gaussian")
        counted = np.zeros(0, int)
        cover, is_promised = [], []
        for step, new in enumerate(np.arange(size).reshape(STEPS, -1)):
            mean, sd = self.posterior(arms[counted], rewards[counted])
            arms[new] = rng.normal(mean, sd, (len(new), 2)).argmax(1)
            means = self.means[arms[new]]
            rewards[new] = luck[new] < means if self.clicks else means + ndtri(luck[new])
            delay = self.delays[arms[new], 1 * (rewards[new] > 0)] * (0.5 + pace[new] / 2)
            comes[new] = np.where(fate[new] < self.lost, np.inf, step + delay.astype(int))

            rows = np.flatnonzero((times <= step) & ~(forgets_lost & np.isinf(comes)))
            has_come = comes[rows] <= step
            delays = np.where(has_come, comes[rows] - times[rows], 0.0)
            reports = Reports(times[rows], arms[rows], ~has_come, delays)
            terms = Terms.of(family, np.zeros(0), rewards[rows[has_come]], now=step + 0.5)
            end = mature(reports, terms._replace(wait=wait)).size
            counted = rows[has_come] if naive else rows[:end][has_come[:end]]

            mean, sd = self.posterior(arms[counted], rewards[counted])
            cover.append((abs(mean - self.means) < 1.645 * sd).mean())
            is_promised.append(told or self.clicks or _shows_itself(reports))
        regret = (self.means.max() - self.means[arms]).sum()
        return Run(regret, np.array(cover), np.array(is_promised))


def _shows_itself(reports: Reports) -> bool:
    """Whether an outcome has come late, or the arms' shares of outcomes differ."""
    pulls = np.bincount(reports.arms, minlength=2).clip(1)
    shares = np.bincount(reports.arms, reports.is_pending, 2) / pulls
    return bool(reports.delays.any() or np.ptp(shares) >= _UNEVEN)


class Study(NamedTuple):
    regret: float
    cover: np.ndarray  # (STEPS,), where it is promised
    cover_in_all: np.ndarray


def played(seeds: range, world: dict, **how: bool) -> Study:
    runs = [World.of(seed, **world).play(**how) for seed in seeds]
    regrets, covers, is_promised = map(np.array, zip(*runs, strict=True))
    promised = (covers * is_promised).sum(0) / is_promised.sum(0).clip(1)
    return Study(regrets.mean(), promised, covers.mean(0))


def long_life(lost: float) -> dict[str, str]:
    """A real agent's CPU time for a lone decision and its outcome, and its process's memory."""
    from common import peak_megabytes

    rng = np.random.default_rng(0)
    agent = its.Agent(its.Bandit.independent(3, reward="bernoulli", prior_mean=-2.0), seed=0)

    def step(count: int) -> None:
        ids = agent.decide(count).decision_id[rng.random(count) >= lost]
        agent.observe(ids, rng.random(len(ids)) < 0.1)

    row = {"Outcomes lost": f"{lost:.0%}"}
    for batches, name in [(1, "10,000"), (19, "200,000"), (80, "a million")]:
        for count in [10_000] * batches + [1] * 20:
            step(count)
        started = time.process_time()
        for _ in range(200):
            step(1)
        milliseconds = 1000 * (time.process_time() - started) / 200
        row[f"After {name}"] = f"{milliseconds:.1f} ms, {peak_megabytes():.0f} MB"
    return row


def main() -> None:
    from common import alone, publish

    publish("results/agent.md", "long life", [alone(long_life, lost) for lost in (0.0, 0.01)])

    seeds = range(100_000, 100_600)
    worlds = {
        "Clicks, late, 1% lost": {"clicks": True, "lost": 0.01},
        "Gaussian, late, 1% lost": {"clicks": False, "lost": 0.01},
        "Gaussian, prompt, half lost": {"clicks": False, "lost": 0.5, "is_late": False},
    }
    rows = []
    for name, world in worlds.items():
        own, told = played(seeds, world), played(seeds, world, told=True)
        no_loss = played(seeds, world, forgets_lost=True)
        rows.append(
            {
                "Outcomes": name,
                "Cover with `wait=`": f"{told.cover.min():.2f}",
                "Without, where promised": f"{own.cover.min():.2f}",
                "Without, in all": f"{own.cover_in_all.min():.2f}",
                "Counting all that came": f"{played(seeds, world, naive=True).cover.min():.2f}",
                "Regret over a told agent's": f"{own.regret / told.regret:.2f}",
                "Over one's without losses": f"{own.regret / no_loss.regret:.2f}",
            }
        )
    publish("results/agent.md", "pending", rows)


if __name__ == "__main__":
    main()
