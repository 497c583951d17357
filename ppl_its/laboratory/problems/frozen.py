"""One problem of the benchmark, whose log and reference draws are stored with the package."""

import hashlib
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ppl_its.laboratory.draws import Draws
from ppl_its.posterior.convergence import standard_errors
from ppl_its.posterior.fitting import fit
from ppl_its.problem import Bandit, Demonstrations, Expert, History, checks
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.progress import Progress
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.settings import describe_worlds

CHAINS = 4
DRAWS = 1000
# A stored file has these beside the reference's sites.
_NOT_SITES = ("arms", "rewards", "tasks", "true_theta")
# Beliefs with more entries than this would be most of the package's size.
_MOST_BELIEFS = 10


@dataclass(frozen=True, eq=False, repr=False)
class FrozenProblem:
    """A bandit and a log that never change, with draws from their posterior.

    Attributes:
        expert: what the learner believes of each expert.
        actual: who made the log, if that was someone else.
        num_experts, num_demos: the number of logs, and the length of each.
        num_tasks: the number of tasks among those logs.
        sampler, thin: the reference is one in every `thin` draws of this sampler.
    """

    name: str
    description: str
    bandit: Bandit
    expert: Expert
    _: KW_ONLY
    actual: Expert | None = None
    num_experts: int = 1
    num_demos: int = 10
    num_tasks: int = 1
    sampler: str = "exact"
    thin: int = 1

    def __repr__(self) -> str:
        return f"FrozenProblem({self.name!r}: {self.description})"

    @property
    def path(self) -> Path:
        return Path(__file__).parent / "data" / f"{self.name}.npz"

    @property
    def is_misjudged(self) -> bool:
        """Whether the learner is sure of a competence that the expert does not have."""
        return self.actual is not None and isinstance(self.expert.lam, float)

    @cached_property
    def demos(self) -> list[Demonstrations]:
        """The stored logs, one for each expert."""
        tasks = self._stored.get("tasks", [None] * self.num_experts)
        return [
            Demonstrations(arms, rewards, tasks=own, expert=self.expert)
            for arms, rewards, own in zip(
                self._stored["arms"], self._stored["rewards"], tasks, strict=True
            )
        ]

    @property
    def history(self) -> History | None:
        """None, since the learner's own pulls begin where the log ends."""
        return None

    @cached_property
    def reference(self) -> Draws:
        """4000 nearly independent draws of θ, of what is inferred, and of the beliefs if few."""
        return _as_draws({k: x for k, x in self._stored.items() if k not in _NOT_SITES})

    @cached_property
    def standard_errors(self) -> dict[str, np.ndarray]:
        """The Monte Carlo error of the mean of each entry of each of the reference's sites."""
        return {name: standard_errors(x) for name, x in self.reference.samples.items()}

    def remake(self, *, seed: int = 0, progress: Progress = None) -> Draws:
        """New reference draws, made as the stored ones were."""
        return self.draws_given(self.demos, seed=seed, progress=progress)

    def draws_given(
        self, demos: list[Demonstrations], *, seed: int = 0, progress: Progress = None
    ) -> Draws:
        """A reference for any logs on this bandit."""
        posterior = fit(
            self.bandit,
            demos,
            sampler=self.sampler,
            num_draws=DRAWS * self.thin,
            num_chains=CHAINS,
            seed=seed,
            progress=progress,
        )
        kept = {name: x[:, :: self.thin] for name, x in posterior.samples.items()}
        if len(demos) * self.bandit.dim > _MOST_BELIEFS:
            kept.pop("belief", None)
            kept.pop("error", None)
        return _as_draws(kept)

    def replay(self, num_runs: int, *, horizon: int = 1000, seed: int = 0) -> Replay:
        """Worlds that could have given this log: each θ is a draw from its true posterior.

        That is the reference, unless the expert is misjudged. More runs keep the first ones.
        With several tasks, one draw gives each task its θ, and the runs take the tasks in turn.
        """
        stored = self._stored["true_theta" if self.is_misjudged else "theta"]
        rng = np.random.default_rng(checks.integer(seed, "seed", 0))
        shape = (checks.integer(num_runs, "num_runs"), self.bandit.dim)
        if self.num_tasks > 1:
            thetas = rng.choice(stored.reshape(-1, self.num_tasks, shape[1]))
            return Replay(self.bandit, thetas, self.demos, horizon=horizon)
        thetas = np.resize(rng.permutation(stored.reshape(-1, shape[1])), shape)
        return Replay(self.bandit, thetas, [self.demos] * num_runs, horizon=horizon)

    def describe(self) -> dict[str, object]:
        """Plain data that change whenever the problem or its reference does."""
        return {
            "file": hashlib.sha256(self.path.read_bytes()).hexdigest(),
            "world": describe_worlds(self.replay(1)),
            "expert": describe_expert(self.expert),
        }

    @cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        with np.load(self.path) as file:
            return dict(file)


def _as_draws(sites: dict[str, np.ndarray]) -> Draws:
    return Draws(sites.pop("theta"), log_weights=None, seconds=None, **sites)
