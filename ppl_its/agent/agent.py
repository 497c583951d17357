"""Informed decisions for a service or a notebook."""

import os
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent import storage, tables as raw
from ppl_its.agent.arms import Grown, as_of_now, encoding_of, with_arm
from ppl_its.agent.demos import with_choices
from ppl_its.agent.health import HEALTH
from ppl_its.agent.knowledge import Knowledge
from ppl_its.agent.learner import Learner, Settings
from ppl_its.agent.ledger import MAX_DECISIONS, Ledger, Outcomes, as_rows, settle
from ppl_its.agent.merging import merged
from ppl_its.agent.outcomes import outcome_rows
from ppl_its.agent.record import Record
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.building import with_estimates
from ppl_its.io import Log
from ppl_its.io.journals import POLICY
from ppl_its.io.reading import read_with
from ppl_its.policies import registry as policies
from ppl_its.posterior import tables
from ppl_its.posterior.experts import expert_table
from ppl_its.posterior.fitting import check_draws, sampled, warned
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demonstrations, Demos, History, Problem, checks
from ppl_its.problem.bandit import arm_indices, arm_labels, arm_position, refused_reward
from ppl_its.problem.options import decision
from ppl_its.runtime import forks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.contract import Sampler
from ppl_its.samplers.registry import describe_sampler, resolve


class Agent:
    """Chooses arms from the posterior of Eq. 3.1. It is safe across threads.

    Whatever is inferred, such as a default `Expert`'s competence, stays in the posterior.

    Args:
        bandit: the arms and the prior.
        demos: the experts' logs, if there are any.
        history: the learner's own earlier pulls.
        sampler: a name or an object, as for `fit`.
        seed: agents without one explore differently from each other.
        policy: "thompson", "greedy", "ucb", "ids", "gittins" or "top_two"; one of their classes,
            with settings; or a function of `(key, outlook)` that scores the arms.
        horizon: how many decisions it will make, for a rule that plans. With None, and past the
            horizon, it expects as many again as it has made.
        half_life: the number of rewards after which a reward or a choice counts half.
        max_decisions: how many decisions of `decide` it keeps, for their outcomes and `journal`.
    """

    def __init__(
        self,
        bandit: Bandit,
        demos: Demos = None,
        history: History | None = None,
        *,
        sampler: str | Sampler = "nuts",
        seed: int | None = None,
        policy: str | Callable[..., Any] = "thompson",
        horizon: int | None = None,
        half_life: float | None = None,
        max_decisions: int = MAX_DECISIONS,
    ) -> None:
        seed = secrets.randbits(63) if seed is None else seed
        settings = Settings(resolve(sampler), policies.resolve(policy), seed, horizon, half_life)
        self._ledger = Ledger(checks.integer(max_decisions, "max_decisions"))
        knowledge = Knowledge.of(with_estimates(Problem.of(bandit, demos, history)))
        self._encoding, self._retired = encoding_of(bandit), frozenset[int]()
        self._begin(settings, knowledge)
        _warn(self._learner.conflicts())

    @classmethod
    def from_log(cls, log: Log, *, expert: Any = None, **options: Any) -> "Agent":
        """An agent with the log's default model, which reads raw rows as the log was read.

        Args:
            log: from `read_log`.
            expert: as for `Log.demos`.
            options: `Agent`'s keywords, and those of `Log.bandit`.
        """
        if not isinstance(log, Log):
            raise InputError(f"from_log takes what read_log returns, not a {type(log).__name__}")
        known = {k: options.pop(k, None) for k in ("noise_sd", "prior_mean", "prior_sd", "beta")}
        agent = cls(log.bandit(**known), log.demos(expert), **options)
        agent._encoding = log._encoding
        return agent

    @property
    def arms(self) -> list[Any]:
        """Every arm, retired ones too, in the order of masks, features and `probabilities`."""
        return arm_labels(self._bandit, self._bandit.num_arms or 0)

    @property
    def health(self) -> dict[str, int]:
        """Counts of `draws`, and of `divergences`, `stuck` draws and `failed_solves` among them."""
        counters = self._learner.counters
        return {name: counters[name] for name in ("draws", *HEALTH)}

    def select(self, *, available: Any = None, features: Any = None, k: int | None = None) -> Any:
        """The arm that the rule plays; with `k`, a list of its k best in order.

        Args:
            available: the arms on offer now, as a list of arms or as K booleans.
            features: (K, d), each option's features now.
            k: how many arms to return.
        """
        with self._lock():
            best = self._learner.choose(*self._decision(features, available, k), k or 1)
            names = self._bandit.names
        chosen = [arm if names is None else names[arm] for arm in best.tolist()]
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
        with self._lock():
            features, available = as_of_now(self._encoding, features, available)
            rows = outcome_rows(self._bandit, arm, reward, features, available)
            doubts = self._learner.learn(rows)
            self._ledger.updated(rows)
        _warn(doubts)

    def probabilities(
        self,
        *,
        available: Any = None,
        features: Any = None,
        k: int | None = None,
        num_draws: int | None = None,
    ) -> np.ndarray:
        """(K,): each arm's chance of being returned by `select` with the same arguments.

        Asking changes no later decision. For Thompson sampling it is a Monte Carlo estimate, which
        is never 0 for an arm on offer: from a pool of draws that follows the rewards, or from
        `num_draws` fresh ones. A deterministic rule warns, since its log cannot be evaluated.
        """
        with self._lock():
            options, offered = self._decision(features, available, k)
            chances = self._learner.chances(options, offered[None], k or 1, num_draws)[0]
            doubts = self._learner.certainty(options, offered)
        _warn(doubts)
        return chances

    def decide(self, rows: pd.DataFrame | int) -> pd.DataFrame:
        """Decide for each of many raw rows, and keep the decisions for `observe` and `journal`.

        Args:
            rows: laid out as the log was, without the outcome. With no context, a count.

        Returns:
            `decision_id`, `arm` and `propensity`, with the index of `rows`.
        """
        with self._lock():
            features, available, index, kept = raw.asked(rows, self._bandit, self._encoding)
            made: dict[str, Any] = {"decision_id": [], "arm": [], "propensity": np.zeros(0)}
            doubts = []
            if len(index):
                options, offered = self._decisions(features, available, len(index))
                first = options if features is None else features[0]
                doubts = self._learner.certainty(first, offered[0])
                arms, propensities = self._learner.choose_many(options, offered)
                played = None if features is None else features[np.arange(len(arms)), arms]
                batch = self._ledger.decided(
                    arms, propensities, features=played, num_arms=offered.shape[1], **kept
                )
                names = arms if self._bandit.names is None else np.array(self.arms, object)[arms]
                made = {"decision_id": batch.ids(), "arm": names, "propensity": propensities}
            doubts += self._ledger.trim()
        _warn(doubts)
        return pd.DataFrame(made, index)

    def observe(self, decision_id: Any, reward: Any) -> None:
        """Learn the outcomes of some of `decide`'s decisions, however late and in any order.

        A repeat counts once. An unknown id or a repeat with another reward raises, and then nothing
        changes. One reward may stand for all the decisions.
        """
        ids, rewards = raw.paired(decision_id, reward)
        with self._lock():
            self._check_rewards(rewards)
            doubts = self._settle(self._ledger.match(ids, rewards))
        _warn(doubts)

    def expire(self, older_than: Any, *, reward: float = 0.0) -> int:
        """Observe `reward` for each decision that has waited this long, and return their number.

        `older_than` is in seconds, or is a timedelta or a text such as "3 days".
        """
        before = time.time() - checks.seconds(older_than, "older_than")
        with self._lock():
            self._check_rewards(np.array([checks.number(reward, "reward")]))
            outcomes = self._ledger.awaited(before, reward)
            doubts = self._settle(outcomes)
        _warn(doubts)
        return sum(len(rows) for _, rows, _ in outcomes)

    def journal(self) -> pd.DataFrame:
        """The decisions of `decide` with their contexts, for `read_log` and `evaluate`.

        A reward that has not come is NaN. The column `by_policy` keeps the choices from being taken
        for an expert's.
        """
        with self._lock():
            book, arms, encoding = self._ledger.decisions.copy(), self.arms, self._encoding
        return raw.journal(book, arms, encoding)

    def summary(
        self,
        *,
        available: Any = None,
        features: Any = None,
        interval: float = 0.9,
        num_draws: int = 1000,
    ) -> pd.DataFrame:
        """The arms on offer, as in `Posterior.summary`, from the running chain."""
        with self._lock():
            options, offered = self._decision(features, available, None)
            bandit, draws = self._bandit, self._learner.values(self._learner.look(num_draws))
        return tables.arm_table(bandit, draws, options, offered, interval)

    def experts(self, *, interval: float = 0.9, num_draws: int = 1000) -> pd.DataFrame:
        """The experts, as in `Posterior.experts`, from the running chain."""
        with self._lock():
            known, draws = self._learner.knowledge, self._learner.look(num_draws)
        return expert_table(
            known.problem, known.whole(), draws, self._learner.values(draws), interval
        )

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
        known, sampler = self._learner.knowledge, self._learner.settings.sampler
        check_draws(known.problem, num_draws, num_chains)
        sizes = {"num_draws": num_draws, "num_chains": num_chains}
        found = sampled(
            known.problem, known.whole(), sampler, **sizes, seed=seed, progress=progress
        )
        return warned(found)

    def add_arm(
        self,
        name: Any = None,
        *,
        features: Any = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
    ) -> Any:
        """Add an arm that the experts were never offered, or bring back a retired one. Returns it.

        In a log's bandit with a context, the new arm gets coefficients of its own.

        Args:
            name: needed if the bandit's arms have names.
            features: (d,), needed for a linear bandit; or a dict by the columns of a log's table
                of arms.
            prior_mean: for an independent arm; by default the average of the others'.
            prior_sd: likewise.
        """
        with self._lock():
            arm = arm_position(self._bandit, name, self._bandit.num_arms)
            if arm in self._retired:
                if any(x is not None for x in (features, prior_mean, prior_sd)):
                    raise InputError(f"{name!r} is a retired arm; bring it back by its name alone")
                self._retired -= {arm}
                return name

        def grow() -> Grown:
            known = self._learner.knowledge
            return with_arm(known, self._encoding, name, features, prior_mean, prior_sd)

        self._prepare(grow().knowledge)
        with self._lock():
            knowledge, encoding, places = grow()
            self._learner.adopt(knowledge)
            self._encoding = encoding
            if len(places) < self._bandit.dim:
                self._ledger.move_features(places, self._bandit.dim)
            return self.arms[-1]

    def retire_arm(self, arm: Any) -> None:
        """Never select `arm` again. Its data still count, as do its late outcomes."""
        with self._lock():
            bandit = self._bandit
            if bandit.num_arms is None:
                raise InputError("this bandit has no list of arms; leave the option out of select")
            (index,) = arm_indices(bandit, History([arm], None).arms, bandit.num_arms, "retire_arm")
            self._retired |= {int(index)}

    def add_demos(self, demos: Any, *, expert: Any = None) -> None:
        """Learn from people's newer decisions, which must not repeat those that it has.

        Args:
            demos: a table or a file laid out as the log was, or `Demonstrations`.
            expert: for a table, the competence of newcomers, as for `Log.demos`.
        """
        if not isinstance(demos, Demonstrations | list | tuple):
            if self._encoding is None or isinstance(demos, Log):
                raise InputError("add_demos takes Demonstrations, or after from_log a raw table")
            demos = read_with(self._encoding, demos).demos(expert)
        new = Problem.of(self._bandit, demos)
        if POLICY in new.expert_names:
            raise InputError("add_demos takes people's decisions; leave the journal's rows out")
        self._prepare(with_choices(self._learner.knowledge, new))
        with self._lock():
            new = Problem.of(self._bandit, demos)
            doubts = self._learner.learn(new.rows)
            self._learner.adopt(with_choices(self._learner.knowledge, new))
        _warn(doubts)

    @classmethod
    def merge(cls, agents: Iterable["Agent"]) -> "Agent":
        """A new agent that has seen, once each, all that some replicas of one agent have."""
        agents = list(agents) if isinstance(agents, Iterable) else []
        if not agents or not all(isinstance(agent, Agent) for agent in agents):
            raise InputError("merge takes a list of one or more agents")
        record, news = merged([agent._record() for agent in agents])
        settings = agents[0]._learner.settings
        agent = cls._restored(record, settings.sampler.sampler, settings.policy.rule)
        for rows in news:
            _warn(agent._learner.learn(rows))
        _warn(agent._ledger.trim())
        return agent

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent to one file, atomically. The file holds data only."""
        forks.enter()
        with self._saving:  # Or an older save could overwrite a newer. Decisions go on meanwhile.
            storage.write(path, self._record())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        sampler: str | Sampler | None = None,
        seed: int | None = None,
        policy: str | Callable[..., Any] | None = None,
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
            policy: needed if the agent had a rule of your own; else it changes the rule.
            prior, reward, choice, belief: the agent's parts, which the file does not hold. The last
                two serve every expert who had one, or are a dict by the expert's name.
        """
        record = storage.read(path, prior=prior, reward=reward, choice=choice, belief=belief)
        code = storage.code_of(path, record, sampler, policy)
        return cls._restored(record if seed is None else replace(record, seed=seed), *code)

    def __reduce__(self) -> tuple:
        """A pickle or a copy is a replica, as a loaded agent is."""
        settings = self._learner.settings
        return self._restored, (self._record(), settings.sampler.sampler, settings.policy.rule)

    def __repr__(self) -> str:
        sampler, rewards = self._learner.settings.sampler.name, self._learner.knowledge.observed
        return f"Agent({self._bandit}, sampler={sampler!r}, {rewards} rewards)"

    @classmethod
    def _restored(cls, record: Record, sampler: Any, policy: Any) -> "Agent":
        agent = cls.__new__(cls)
        agent._ledger, agent._encoding = record.ledger.replica(), record.encoding
        agent._retired = frozenset(record.retired)
        code = resolve(sampler), policies.resolve(policy)
        settings = Settings(*code, record.seed, record.horizon, record.half_life)
        knowledge = Knowledge.of(
            record.problem, record.rewards, record.weights, record.fade, record.observed
        )
        same = describe_sampler(settings.sampler)["name"] == record.sampler["name"]
        agent._begin(settings, knowledge, record.counters, record.chain if same else None)
        return agent

    def _record(self) -> Record:
        with self._lock():
            known, settings = self._learner.knowledge, self._learner.settings
            return Record(
                problem=known.problem,
                rewards=known.evidence.rewards,
                weights=known.weights,
                fade=known.fade,
                observed=known.observed,
                retired=tuple(sorted(self._retired)),
                sampler=describe_sampler(settings.sampler),
                policy=settings.policy.describe(),
                seed=settings.seed,
                horizon=settings.horizon,
                half_life=settings.half_life,
                counters=self._learner.counters,
                chain=self._learner.chain.saved(),
                ledger=self._ledger.replica(),
                encoding=self._encoding,
            )

    def _begin(self, settings: Settings, *state: Any) -> None:
        self._mutex, self._saving = threading.RLock(), threading.Lock()
        with reporting(None, "Starting the agent"):
            self._learner = Learner(settings, *state)

    def _prepare(self, knowledge: Knowledge) -> None:
        """Compile for a new size, if need be, while other threads go on deciding."""
        with reporting(None, "Resizing the agent"):
            self._learner.prepare(knowledge)

    def _lock(self) -> Any:
        forks.enter()
        return self._mutex

    @property
    def _bandit(self) -> Bandit:
        return self._learner.knowledge.problem.bandit

    def _decision(self, features: Any, available: Any, k: int | None) -> tuple[Any, np.ndarray]:
        options, offered = decision(self._bandit, *as_of_now(self._encoding, features, available))
        offered = self._active(offered)
        if k is not None and checks.integer(k, "k") > offered.sum():
            raise InputError(f"k is {k}, but only {offered.sum()} arms are available")
        return options, offered

    def _decisions(self, features: Any, available: Any, count: int) -> tuple[Any, np.ndarray]:
        options = self._bandit._options if features is None else features
        offered = np.ones((count, options.shape[-2]), bool) if available is None else available
        return options, self._active(np.array(offered))

    def _active(self, offered: np.ndarray) -> np.ndarray:
        if self._retired:
            offered[..., list(self._retired)] = False
            if not offered.any(-1).all():
                raise InputError("every available arm is retired")
        return offered

    def _chances(self, features: Any, available: Any, count: int) -> np.ndarray:
        """(N, K): the policy in many decisions, for `evaluate`."""
        with self._lock():
            return self._learner.chances(*self._decisions(features, available, count))

    def _check_rewards(self, rewards: np.ndarray) -> None:
        checked = History(np.zeros(len(rewards), int), rewards).rewards
        if refused := refused_reward(self._bandit, checked):
            raise InputError(f"reward {refused[0]}: {refused[1]}")

    def _settle(self, outcomes: Outcomes) -> list[str]:
        if not outcomes:
            return []
        doubts = self._learner.learn(as_rows(outcomes, self._bandit.actions))
        settle(outcomes)
        return doubts


def _warn(doubts: list[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=3)
