"""Informed Thompson sampling for a service or a notebook."""

import os
import secrets
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_its.agent import storage
from ppl_its.agent.arms import with_arm
from ppl_its.agent.chain import Chain, layout
from ppl_its.agent.thompson import values
from ppl_its.agent.watch import Watch
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.build import build_evidence, with_estimates
from ppl_its.inference.evidence import Evidence
from ppl_its.inference.rewards import RewardRows, Rewards
from ppl_its.inference.samplers.contract import Adapter, Sampler
from ppl_its.inference.samplers.registry import built_in, describe_sampler, resolve
from ppl_its.model.values import Values
from ppl_its.posterior import tables
from ppl_its.posterior.conflicts import find_conflicts, summarise
from ppl_its.posterior.experts import expert_table
from ppl_its.posterior.fitting import check_draws, sampled, warned
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demos, History, Problem, checks
from ppl_its.problem.bandit import arm_indices, arm_labels
from ppl_its.problem.logs import in_order
from ppl_its.problem.options import decision, in_bandits_order, offered_mask
from ppl_its.problem.problem import history_rows
from ppl_its.runtime.compiling import float64, to_numpy
from ppl_its.runtime.progress import Progress


class Agent:
    """Chooses arms by Thompson sampling from the posterior of Eq. 3.1. It is safe across threads.

    Whatever is inferred, such as a default `Expert`'s competence, stays in the posterior.

    Args:
        bandit: the arms and the prior.
        demos: the experts' logs, if there are any.
        history: the learner's own earlier pulls.
        sampler: a name or an object, as for `fit`.
        seed: agents without one explore differently from each other.
    """

    _problem: Problem
    _evidence: Evidence
    _retired: set[int]
    _draws: tuple[int, dict[str, np.ndarray]] | None

    def __init__(
        self,
        bandit: Bandit,
        demos: Demos = None,
        history: History | None = None,
        *,
        sampler: str | Sampler = "nuts",
        seed: int | None = None,
    ) -> None:
        problem = with_estimates(Problem.of(bandit, demos, history))
        self._begin(resolve(sampler), secrets.randbits(63) if seed is None else seed, set())
        self._adopt(problem, None)
        self._problem = Problem.of(bandit, problem.demos)
        self._warn_of_conflicts()

    @property
    def arms(self) -> list[Any]:
        """Every arm, retired ones too, in the order of masks, features and `probabilities`."""
        bandit = self._problem.bandit
        return arm_labels(bandit, bandit.num_arms or 0)

    @property
    def health(self) -> dict[str, int]:
        """Counts of `draws`, and of `divergences`, `stuck` draws and `failed_solves` among them."""
        with self._lock:
            return {k: n for k, n in self._chain.counters.items() if k != "rewards_seen"}

    def select(self, *, available: Any = None, features: Any = None, k: int | None = None) -> Any:
        """The arm that is best under a fresh draw of θ; with `k`, a list of the k best in order.

        Args:
            available: the arms on offer now, as a list of arms or as K booleans.
            features: (K, d), each option's features now.
            k: how many arms to return.
        """
        with self._lock:
            options, offered = self._decision(features, available, k)
            sample = self._chain.draw(self._evidence)
            self._watch.expect(sample, self._evidence)
            draw = self._values({name: x[None] for name, x in sample.items()})
            scores = draw.scores(values(sample["theta"], options)[None])[0]
            (order,) = np.nonzero(offered)
            if len(set(scores[order].tolist())) < len(order):  # Equal options get equal chances.
                entropy = (self._chain.seed, self._chain.counters["draws"])
                order = np.random.default_rng(entropy).permutation(order)
            best = order[np.argsort(-scores[order], kind="stable")[: k or 1]]
            names = self._problem.bandit.names
        chosen = [int(arm) if names is None else names[arm] for arm in best]
        return chosen[0] if k is None else chosen

    def update(self, arm: Any, reward: Any, *, features: Any = None, available: Any = None) -> None:
        """Learn from one outcome or from a batch, however late and in any order.

        If any part is wrong, this raises and nothing changes.

        Args:
            arm: the arm pulled, or N of them.
            reward: its reward, or N of them.
            features: for each outcome, what `select` was given (K, d), or the arm's own row (d,).
            available: for each outcome, what `select` was given. It is only checked, since the
                learner's own choices are no evidence.
        """
        if (
            isinstance(arm, str | bytes)
            or not isinstance(arm, Iterable)
            or getattr(arm, "ndim", 1) == 0
        ):
            arm, reward = [arm.item() if hasattr(arm, "item") else arm], [reward]
            features, available = (None if x is None else [x] for x in (features, available))
        with self._lock:
            bandit, before = self._problem.bandit, self._evidence.rewards
            if isinstance(features, list):
                features = [in_bandits_order(bandit, each) for each in features]
            history = History(arm, checks.floats(reward, "reward"), features=features)
            history = in_order(history, bandit, "update")
            rows = history_rows(bandit, history, "update")
            if available is not None:
                _require_offered(bandit, history, rows.arms, available)
            rewards = before.with_rows(bandit, rows)
            if _outgrown(before, rewards):
                self._adopt(self._problem, rewards)
            self._evidence, self._draws = replace(self._evidence, rewards=rewards), None
            doubled = int(rewards.count).bit_length() > int(before.count).bit_length()
            surprise = self._watch.check(bandit, self._evidence, rows)
        if surprise:
            warnings.warn(surprise, InferenceWarning, stacklevel=2)
        if doubled:
            self._warn_of_conflicts()

    def probabilities(
        self,
        *,
        available: Any = None,
        features: Any = None,
        k: int | None = None,
        num_draws: int = 1000,
    ) -> np.ndarray:
        """(K,): each arm's chance of being returned by `select` with the same arguments.

        It is a Monte Carlo estimate. One pseudo-draw is spread over the arms on offer, so that none
        of them has a propensity of 0. Asking changes no later decision.
        """
        with self._lock:
            options, offered = self._decision(features, available, k)
            draws = self._values(self._look(num_draws))
        chances = tables.prob_best(draws, options, offered, k or 1)
        return (len(draws) * chances + (k or 1) * offered / offered.sum()) / (len(draws) + 1)

    def summary(
        self,
        *,
        available: Any = None,
        features: Any = None,
        interval: float = 0.9,
        num_draws: int = 1000,
    ) -> pd.DataFrame:
        """The arms on offer, as in `Posterior.summary`, from the running chain."""
        with self._lock:
            options, offered = self._decision(features, available, None)
            bandit, draws = self._problem.bandit, self._values(self._look(num_draws))
        return tables.arm_table(bandit, draws, options, offered, interval)

    def experts(self, *, interval: float = 0.9, num_draws: int = 1000) -> pd.DataFrame:
        """The experts, as in `Posterior.experts`, from the running chain."""
        with self._lock:
            problem, evidence, draws = self._problem, self._evidence, self._look(num_draws)
        return expert_table(problem, evidence, draws, self._values(draws), interval)

    def posterior(
        self,
        *,
        num_draws: int = 1000,
        num_chains: int = 4,
        seed: int = 0,
        progress: Progress = None,
    ) -> Posterior:
        """A full, checked fit to all that the agent has seen, for ArviZ. Decisions go on meanwhile.

        An agent keeps sums of its rewards, so the pointwise groups cover the experts' logs only.
        """
        with self._lock:
            problem, evidence = self._problem, to_numpy(self._evidence)
        check_draws(problem, num_draws, num_chains)
        sizes = {"num_draws": num_draws, "num_chains": num_chains}
        posterior = sampled(problem, evidence, self._sampler, **sizes, seed=seed, progress=progress)
        return warned(posterior)

    def add_arm(
        self,
        name: Any = None,
        *,
        features: Any = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
    ) -> Any:
        """Add an arm that the experts were never offered, or bring back a retired one. Returns it.

        Args:
            name: needed if the bandit's arms have names.
            features: (d,), needed for a linear bandit.
            prior_mean: for an independent arm; by default the average of the others'.
            prior_sd: likewise.
        """
        with self._lock:
            retired = [arm for arm in self._retired if self.arms[arm] == name]
            if retired:
                if any(x is not None for x in (features, prior_mean, prior_sd)):
                    raise InputError(f"{name!r} is a retired arm; bring it back by its name alone")
                self._retired = self._retired - set(retired)
                return name
            rewards = self._evidence.rewards
            self._adopt(*with_arm(self._problem, rewards, name, features, prior_mean, prior_sd))
            self._watch.expect(None, self._evidence)
            return self.arms[-1]

    def retire_arm(self, arm: Any) -> None:
        """Never select `arm` again. Its data still count, as do its late outcomes."""
        with self._lock:
            bandit = self._problem.bandit
            if bandit.num_arms is None:
                raise InputError("this bandit has no list of arms; leave the option out of select")
            (index,) = arm_indices(bandit, History([arm], None).arms, bandit.num_arms, "retire_arm")
            self._retired = self._retired | {int(index)}

    @float64
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent to one file, atomically. The file holds data only."""
        with self._lock:  # Held throughout, so that an older save cannot overwrite a newer.
            chain = self._chain
            record = storage.Record(
                problem=self._problem,
                rewards=self._evidence.rewards,
                retired=tuple(sorted(self._retired)),
                sampler=describe_sampler(self._sampler),
                seed=chain.seed,
                counters=chain.counters,
                chain=chain.leaves(),
                chain_layout=layout(chain.state),
                last_theta=chain.last_theta,
            )
            storage.write(path, record)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        sampler: str | Sampler | None = None,
        seed: int | None = None,
        prior: Callable[..., Any] | None = None,
        reward: Callable[..., Any] | None = None,
        choice: storage.Parts = None,
        belief: storage.Parts = None,
    ) -> "Agent":
        """The agent that was saved, which goes on exactly as it would have.

        Args:
            path: a file from `save`.
            sampler: needed if the agent had a sampler of your own; else it changes the sampler.
            seed: a new seed, so that replicas of one file explore differently.
            prior, reward, choice, belief: the agent's parts, which the file does not hold. The last
                two serve every expert who had one, or are a dict by the expert's name.
        """
        record = storage.read(path, prior=prior, reward=reward, choice=choice, belief=belief)
        if sampler is None:
            if "class" in record.sampler:
                raise InputError(
                    f"{path} was saved with your own sampler, {record.sampler['class']}; "
                    "pass it again as load(path, sampler=...)"
                )
            sampler = built_in(record.sampler["name"])(**record.sampler["settings"])
        agent = cls.__new__(cls)
        agent._begin(resolve(sampler), record.seed if seed is None else seed, set(record.retired))
        agent._chain.counters |= record.counters
        agent._chain.last_theta = record.last_theta
        same = describe_sampler(agent._sampler)["name"] == record.sampler["name"]
        saved = (record.chain_layout, record.chain) if same else None
        agent._adopt(record.problem, record.rewards, saved)
        return agent

    def __repr__(self) -> str:
        rewards = int(self._evidence.rewards.count)
        return f"Agent({self._problem.bandit}, sampler={self._sampler.name!r}, {rewards} rewards)"

    def _begin(self, sampler: Adapter, seed: int, retired: set[int]) -> None:
        self._lock, self._watch = threading.RLock(), Watch()
        self._sampler, self._retired = sampler, retired
        self._chain = Chain(sampler.online(), checks.integer(seed, "seed", 0))

    @float64
    def _adopt(self, problem: Problem, rewards: Rewards | None, saved: Any = None) -> None:
        """Take on data of a new shape. If the sampler refuses them, nothing changes.

        Without `rewards`, they are the problem's own.
        """
        built = build_evidence(problem)
        if isinstance(rewards, RewardRows):
            rewards = replace(rewards, family=built.model.family)
        evidence: Evidence = replace(jax.device_put(built), rewards=rewards or built.rewards)
        self._chain.start(evidence, saved)
        self._problem, self._evidence, self._draws = problem, evidence, None

    def _decision(self, features: Any, available: Any, k: int | None) -> tuple[np.ndarray, ...]:
        options, offered = decision(self._problem.bandit, features, available)
        offered[list(self._retired)] = False
        if not offered.any():
            raise InputError("every available arm is retired")
        if k is not None and checks.integer(k, "k") > offered.sum():
            raise InputError(f"k is {k}, but only {offered.sum()} arms are available")
        return options, offered

    def _values(self, samples: dict[str, np.ndarray]) -> Values:
        return Values.of(self._evidence.model.family, samples)

    def _look(self, num_draws: int) -> dict[str, np.ndarray]:
        """Draws that serve every question until the next update."""
        check_draws(self._problem, num_draws, 1)
        if self._draws is None or self._draws[0] != num_draws:
            self._draws = (num_draws, self._chain.look(self._evidence, num_draws))
        return self._draws[1]

    def _warn_of_conflicts(self) -> None:
        evidence = self._evidence
        if {*evidence.model.reward_sites, "prior_mean", "prior_scale"}.isdisjoint(
            evidence.inferred
        ):
            for conflict in find_conflicts(evidence, summarise(evidence)):
                warnings.warn(conflict, InferenceWarning, stacklevel=3)


def _outgrown(before: Rewards, after: Rewards) -> bool:
    """Whether the rows have outgrown the compiled program."""
    if not (isinstance(before, RewardRows) and isinstance(after, RewardRows)):
        return False
    return (before.per_arm, before.num_rows) != (after.per_arm, after.num_rows)


def _require_offered(bandit: Bandit, history: History, arms: np.ndarray, available: Any) -> None:
    if not hasattr(available, "__len__") or len(available) != len(arms):
        raise InputError(f"available needs one entry for each of the {len(arms)} outcomes")
    whole = history.features is not None and history.features.ndim == 3
    for row, (arm, offer) in enumerate(zip(arms, available, strict=True)):
        count = history.features.shape[1] if whole else bandit.num_arms
        if count is not None and not offered_mask(bandit, offer, count)[arm]:
            raise InputError(f"update, row {row}: the arm {history.arms[row]!r} was not on offer")
