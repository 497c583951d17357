"""Informed decisions for a service or a notebook."""

import os
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent import expert_logs, from_tasks, storage, tables as raw
from ppl_its.agent.arms import AddedArm, Arms, as_of_now, encoding_of
from ppl_its.agent.book import objects
from ppl_its.agent.deciding import Decider, Settings
from ppl_its.agent.experience import MAX_DECISIONS, Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.memory import Memory
from ppl_its.agent.merging import merged, with_arms
from ppl_its.agent.outcomes import for_each_id, outcome_rows
from ppl_its.agent.record import Record
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.building import with_estimates
from ppl_its.inference.fast.reward_statistics import statistics_of
from ppl_its.io import Log
from ppl_its.io.encoding import Encoding
from ppl_its.io.reading import read_with
from ppl_its.policies import registry as policies
from ppl_its.posterior import tables
from ppl_its.posterior.conflicts import find_conflicts, summarise
from ppl_its.posterior.experts import expert_table
from ppl_its.posterior.fitting import check_draws, sampled, warned
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demonstrations, Demos, History, Problem, Rows, checks
from ppl_its.problem.bandit import arm_indices, arm_position, refused_reward
from ppl_its.problem.logs import LARGEST_REWARD
from ppl_its.problem.names import POLICY
from ppl_its.problem.options import decision
from ppl_its.runtime import forks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.contract import Sampler
from ppl_its.samplers.describing import describe_sampler
from ppl_its.samplers.health import HEALTH
from ppl_its.samplers.registry import resolve


class Agent:
    """A live learner, which chooses arms from the posterior of Eq. 3.1 (Algorithm 1).

    Its belief follows from its logs and from its decisions with their outcomes, in whatever order
    it is told them. What is inferred, such as a default `Expert`'s competence, stays inferred.
    Every call is safe across threads.

    Args:
        bandit: the arms and the prior.
        demos: the experts' logs, if there are any.
        history: the learner's own earlier pulls.
        sampler: a name or an object, as for `fit`.
        seed: agents without one explore differently from each other.
        policy: "thompson", "greedy", "epsilon_greedy", "ucb", "ids", "gittins" or "top_two"; one of
            their classes, with settings; or a function of `(key, outlook)` that scores the arms.
        horizon: how many decisions it will make, for a rule that plans. With None, and past the
            horizon, it expects as many again as it has made.
        half_life: the number of decisions and updates after which evidence counts half.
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
        settings = Settings(resolve(sampler), policies.resolve(policy), _seed(seed), horizon)
        if half_life is not None:
            half_life = checks.number(half_life, "half_life", minimum=1)
        limit = checks.integer(max_decisions, "max_decisions")
        problem = with_estimates(Problem.of(bandit, demos, history))
        rewards = statistics_of(bandit, bandit.family, problem.rows)
        archive = Archive(rewards, 0.0, problem.rows.size, {})
        arms, logs = (
            Arms.of(bandit, encoding_of(bandit)),
            LogBatch("first", 0.0, 0.0, problem.demos),
        )
        self._begin(settings, Memory(Experience(arms, (logs,), archive, half_life, limit)), {})
        _warn(self._conflicts())

    @classmethod
    def from_log(cls, log: Log, *, expert: Any = None, task: Any = None, **options: Any) -> "Agent":
        """An agent with the log's default model, which reads raw rows as the log was read.

        Args:
            log: from `read_log`.
            expert: as for `Log.demos`.
            task: in a log of several, the agent's own: one of them, or a new one. The others are
                fitted first, and give its prior and the experts' competence.
            options: `Agent`'s keywords, and those of `Log.bandit`.
        """
        if not isinstance(log, Log):
            raise InputError(f"from_log takes what read_log returns, not a {type(log).__name__}")
        known = {k: options.pop(k, None) for k in ("noise_sd", "prior_mean", "prior_sd", "beta")}
        logged = log.bandit(**known), log.demos(expert), options.get("seed") or 0
        bandit, demos, records, doubts = from_tasks.start_of(log, task, *logged)
        _warn([f"In the fit of the other tasks: {doubt}" for doubt in doubts])
        agent = cls(bandit, demos, **options)
        agent._experience.logs = (agent._experience.logs[0]._replace(records=records or None),)
        agent._experience.arms = Arms.of(agent._bandit, log.encoding)
        with reporting(None, "Starting the agent"):  # `decide` needs the pool, and `select` not.
            agent._decider.fill_pool()
        return agent

    @property
    def arms(self) -> list[Any]:
        """Every arm, retired ones too, in the order of masks, features and `probabilities`."""
        return list(self._experience.arms.labels)

    @property
    def problem(self) -> Problem:
        """Its bandit and the experts' logs, as `Posterior.problem` has them."""
        return self._memory.problem

    @property
    def encoding(self) -> Encoding | None:
        """How it reads raw rows, if it was made from a log."""
        return self._experience.arms.encoding

    @property
    def health(self) -> dict[str, int]:
        """Counts of `draws`, and of `divergences`, `stuck` draws and `failed_solves` among them."""
        counters = self._decider.counters
        return {name: counters[name] for name in ("draws", *HEALTH)}

    def select(self, *, available: Any = None, features: Any = None, k: int | None = None) -> Any:
        """The arm that the rule plays; with `k`, a list of its k best in order.

        Args:
            available: the arms on offer now, as a list of arms or as K booleans.
            features: (K, d), each option's features now.
            k: how many arms to return.
        """
        with self._lock():
            best = self._decider.choose(*self._decision(features, available, k), k or 1)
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
            if not len(rows.arms):
                return
            self._memory.learn_updates(self._experience.add_updates(rows), rows)
            doubts = self._doubts(rows) + self._memory.trim()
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
            chances = self._decider.chances(options, offered[None], k or 1, num_draws)[0]
            doubts = self._decider.certainty(options, offered)
        _warn(doubts)
        return chances

    def chances(self, count: int, *, features: Any = None, available: Any = None) -> np.ndarray:
        """(N, K): `probabilities` for N decisions; `features` is (N, K, d), `available` (N, K)."""
        with self._lock():
            return self._decider.chances(*self._decisions(features, available, count))

    def decide(
        self, rows: pd.DataFrame | int, *, ids: Any = None, k: int = 1, keep: Any = None
    ) -> pd.DataFrame:
        """Decide for each of many raw rows, and keep the decisions for `observe` and `journal`.

        Args:
            rows: laid out as the log was, without the outcome. With no context, a count. With one
                row for each option, an option that the log never showed becomes a new arm.
            ids: your own id for each decision, or the name of their column. An id that the journal
                has gets the same decision again, so a request can be retried.
            k: how many arms to give for each row. Above 1, each has a `position` from 1, an id that
                ends in "/" and that position, and as its propensity the chance of being among them.
            keep: the names of further columns of `rows` for the journal.

        Returns:
            `decision_id`, `arm` and `propensity`, with the index of `rows`.
        """
        k = checks.integer(k, "k")
        if self._encoding and isinstance(rows, pd.DataFrame) and self._encoding.candidates(rows):
            self._add_candidates(rows, ids, keep)
        with self._lock():
            asked = raw.asked(rows, self._experience.arms, ids, keep)
            names = asked.ids
            if names is not None and k > 1:
                names = [f"{name}/{position}" for name in names for position in range(1, k + 1)]
            places, doubts = self._decided(asked, names, k)
            made = raw.answer(self._experience.decisions, places, self._experience.arms, asked, k)
            doubts += self._memory.trim()
        _warn(doubts)
        return made

    def observe(
        self, decision_id: Any, reward: Any, *, arm: Any = None, replace: bool = False
    ) -> None:
        """Take the outcomes of some of `decide`'s decisions, however late and in any order.

        A repeat counts once. An unknown id or a repeat with another reward raises, and then nothing
        changes. An outcome takes the place of what `expire` presumed.

        Args:
            decision_id: one id, or many.
            reward: one for all, one for each, or a Series or a dict by id.
            arm: likewise, the arms that were played where a person overruled the agent, and else
                the agent's own or None.
            replace: whether these correct earlier outcomes, as a refund does.
        """
        ids = list(decision_id) if np.ndim(decision_id) == 1 else [decision_id]
        rewards = checks.floats(for_each_id(decision_id, reward, "reward"), "reward")
        with self._lock():
            experience, bandit = self._experience, self._bandit
            self._check_rewards(rewards)
            places, book = experience.places_of(ids), experience.decisions
            played = book["played"][places]
            if arm is not None:
                named = for_each_id(decision_id, arm, "arm")
                given = ~pd.isna(named)
                played[given] = arm_indices(bandit, named[given], bandit.num_arms, "arm")
            new = experience.news_among(places, rewards, played, replace=replace)
            places, columns = places[new], {"reward": rewards[new], "played": played[new]}
            changes = (book["reward"][places] != rewards[new]) | (
                book["played"][places] != played[new]
            )
            if "features" in book:
                columns["features"] = raw.features_of(book, places, played[new], experience.arms)
            corrected = bool((changes & book["learned"][places]).any())
            experience.set_outcomes(places, **columns)
            doubts = self._doubts(self._memory.learn_outcomes(corrected=corrected))
        _warn(doubts)

    def expire(self, older_than: Any, *, reward: float = 0.0) -> int:
        """Presume `reward` for each decision that has waited this long, and return their number.

        `older_than` is in seconds, or is a timedelta or a text such as "3 days".
        """
        wait = checks.seconds(older_than, "older_than")
        with self._lock():
            self._check_rewards(np.array([reward := checks.number(reward, "reward")]))
            experience = self._experience
            places, experience.silence = experience.awaited(time.time() - wait), reward
            experience.set_outcomes(places, presumed=True, reward=reward)
            doubts = self._doubts(self._memory.learn_outcomes())
        _warn(doubts)
        return len(places)

    def journal(self) -> pd.DataFrame:
        """The decisions of `decide` with their contexts and times, for `read_log` and `evaluate`.

        Costs stand under `cost`, in place of `reward`.
        A reward that has not come is NaN, and so is the propensity where a person overruled the
        agent. The column `by_policy` keeps the choices from being taken for an expert's.
        """
        with self._lock():
            rows, arms = self._experience.decisions.rows(), self._experience.arms
        return raw.journal(rows, arms)

    def updates(self) -> pd.DataFrame:
        """The `arm` and the `reward` of the latest outcomes that were given to `update`."""
        with self._lock():
            book = self._experience.updates.rows()
            labels = objects(self.arms)
        arms = labels[book["played"]] if len(labels) else book["played"]
        return pd.DataFrame({"arm": arms, "reward": book["reward"]})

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
            bandit, draws = self._bandit, self._decider.values(self._decider.fresh_draws(num_draws))
        return tables.arm_table(bandit, draws, options, offered, interval)

    def experts(self, *, interval: float = 0.9, num_draws: int = 1000) -> pd.DataFrame:
        """The experts, as in `Posterior.experts`, from the running chain."""
        with self._lock():
            problem, evidence = self._memory.problem, self._memory.knowledge.target()
            values = self._decider.values(draws := self._decider.fresh_draws(num_draws))
        return expert_table(problem, evidence, draws, values, interval)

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
        with self._lock():
            problem, evidence = self._memory.problem, self._memory.knowledge.target()
        check_draws(problem, num_draws, num_chains)
        sizes: Any = {"num_draws": num_draws, "num_chains": num_chains}
        sampler = self._decider.settings.sampler
        return warned(sampled(problem, evidence, sampler, **sizes, seed=seed, progress=progress))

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
            if arm in self._experience.arms.retired:
                if any(x is not None for x in (features, prior_mean, prior_sd)):
                    raise InputError(f"{name!r} is a retired arm; bring it back by its name alone")
                self._experience.arms = self._experience.arms.turned(arm)
                return name
        new = AddedArm(time.time(), name, features, prior_mean, prior_sd)
        self._change(lambda old: with_arms(old, old.arms.with_arm(new)))
        return self.arms[-1]

    def retire_arm(self, arm: Any) -> None:
        """Never select `arm` again. Its data still count, as do its late outcomes."""
        with self._lock():
            bandit = self._bandit
            if bandit.num_arms is None:
                raise InputError("this bandit has no list of arms; leave the option out of select")
            (index,) = arm_indices(bandit, History([arm], None).arms, bandit.num_arms, "retire_arm")
            if index not in self._experience.arms.retired:
                self._experience.arms = self._experience.arms.turned(index)

    def add_demos(self, demos: Any, *, expert: Any = None) -> None:
        """Learn from people's newer decisions, which must not repeat those that it has.

        Args:
            demos: a table or a file laid out as the log was, or `Demonstrations`.
            expert: for a table, the competence of newcomers, as for `Log.demos`. After
                `from_log(task=)` it is by default what the other tasks have shown.
        """
        if not isinstance(demos, Demonstrations | list | tuple):
            if self._encoding is None or isinstance(demos, Log):
                raise InputError("add_demos takes Demonstrations, or after from_log a raw table")
            arms, records = self._experience.arms, self._experience.logs[0].records
            if expert is None and records:
                expert = from_tasks.for_arms(records, arms.first[0], arms.bandit)
            demos = read_with(self._encoding, demos).demos(expert)
        new = Problem.of(self._bandit, demos)
        has_totals = self._encoding and self._encoding.schema.columns["trials"]
        if POLICY in new.expert_names and not (has_totals and new.is_counted):
            raise InputError("add_demos takes people's decisions; leave the journal's rows out")

        def change(old: Experience) -> Experience:
            new = Problem.of(old.arms.bandit, demos)
            batch = LogBatch(expert_logs.name_of(new, old.logs), time.time(), old.clock, new.demos)
            return replace(old.replica(), logs=(*old.logs, batch))

        self._change(change)
        _warn(self._conflicts())

    @classmethod
    def merge(cls, agents: Iterable["Agent"], *, seed: int | None = None) -> "Agent":
        """A new agent that has seen, once each, all that some replicas of one agent have.

        It is the same in any order and grouping, and has fresh randomness unless given a `seed`.
        """
        agents = list(agents) if isinstance(agents, Iterable) else []
        if not agents or not all(isinstance(agent, Agent) for agent in agents):
            raise InputError("merge takes a list of one or more agents")
        records = [agent._record() for agent in agents]
        experience = merged([record.experience for record in records])
        if any((x.sampler, x.policy) != (records[0].sampler, records[0].policy) for x in records):
            raise InputError("these replicas have different samplers or rules; load them alike")
        counters = {name: max(x.counters[name] for x in records) for name in records[0].counters}
        selected = max(
            x.counters["decisions"] - sum(x.experience.decided.values()) for x in records
        )
        counters["decisions"] = max(selected, 0) + sum(experience.decided.values())
        agent, memory = cls.__new__(cls), Memory(experience)
        doubts, settings = memory.trim(), replace(agents[0]._decider.settings, seed=_seed(seed))
        agent._begin(settings, memory, counters, seed_for_questions=0)
        _warn(doubts)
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
        resume: bool = False,
        policy: str | Callable[..., Any] | None = None,
        prior: Callable[..., Any] | None = None,
        reward: Callable[..., Any] | None = None,
        choice: storage.Parts = None,
        belief: storage.Parts = None,
    ) -> "Agent":
        """The agent that was saved, with fresh randomness.

        Args:
            path: a file from `save`.
            sampler: needed if the agent had a sampler of your own; else it changes the sampler.
            seed: for that randomness.
            resume: keep the saved randomness instead, and so make exactly the decisions that the
                saved agent would have made.
            policy: needed if the agent had a rule of your own; else it changes the rule.
            prior, reward, choice, belief: the agent's parts, which the file does not hold. The last
                two serve every expert who had one, or are a dict by the expert's name.
        """
        if resume and seed is not None:
            raise InputError("resume=True keeps the saved seed; give one of them, not both")
        record = storage.read(path, prior=prior, reward=reward, choice=choice, belief=belief)
        sampler, policy = storage.code_of(path, record, sampler, policy)
        return cls._restored(record, sampler, policy, record.seed if resume else seed)

    def __reduce__(self) -> tuple:
        """A pickle or a copy is a replica with fresh randomness, as a loaded agent is."""
        settings = self._decider.settings
        return self._restored, (self._record(), settings.sampler.sampler, settings.policy.rule)

    def __repr__(self) -> str:
        sampler, rewards = self._decider.settings.sampler.name, self._memory.observed
        return f"Agent({self._bandit}, sampler={sampler!r}, {rewards} rewards)"

    @classmethod
    def _restored(
        cls, record: Record, sampler: Any, policy: Any, seed: int | None = None
    ) -> "Agent":
        agent, memory = cls.__new__(cls), Memory(record.experience.replica(), record.snapshot)
        settings = Settings(resolve(sampler), policies.resolve(policy), _seed(seed), record.horizon)
        same = describe_sampler(settings.sampler)["name"] == record.sampler["name"]
        agent._begin(settings, memory, record.counters, record.chain if same else None)
        return agent

    def _record(self) -> Record:
        with self._lock():
            decider, settings = self._decider, self._decider.settings
            snapshot = self._memory.snapshot()
            code = describe_sampler(settings.sampler), settings.policy.describe()
            state = self._experience.replica(), snapshot, decider.saved(), decider.counters
            return Record(*state, *code, settings.seed, settings.horizon)

    def _begin(self, *arguments: Any, **options: Any) -> None:
        self._mutex, self._saving = threading.RLock(), threading.Lock()
        with reporting(None, "Starting the agent"):
            self._decider = Decider(*arguments, **options)
        self._checked = self._memory.observed  # the rewards when `_doubts` was last asked

    def _change(self, change: Callable[[Experience], Experience]) -> None:
        """Go on with other arms or logs. If that fails, nothing changes."""
        with self._lock():
            changed = change(self._experience)
        with reporting(None, "Resizing the agent"):  # Other threads go on deciding meanwhile.
            self._decider.prepare(Memory(changed))
        with self._lock():
            changed = change(self._experience)
            changed.writer = self._experience.writer
            self._decider.adopt(Memory(changed))

    def _add_candidates(self, rows: pd.DataFrame, ids: Any, keep: Any) -> None:
        def change(old: Experience) -> Experience:
            names = old.arms.encoding.candidates(rows) if old.arms.encoding else []
            arms = reduce(Arms.with_arm, (AddedArm(time.time(), x) for x in names), old.arms)
            raw.asked(rows, arms, ids, keep)  # Rows that are refused must add no arm.
            return with_arms(old, arms)

        self._change(change)

    def _lock(self) -> Any:
        forks.enter()
        return self._mutex

    @property
    def _memory(self) -> Memory:
        return self._decider.memory

    @property
    def _experience(self) -> Experience:
        return self._decider.memory.experience

    @property
    def _bandit(self) -> Bandit:
        return self._experience.arms.bandit

    @property
    def _encoding(self) -> Encoding | None:
        return self._experience.arms.encoding

    def _decided(
        self, asked: raw.Asked, ids: list[Any] | None, k: int
    ) -> tuple[np.ndarray, list[str]]:
        """Where the journal has each decision, after making those that are new; and warnings."""
        experience, count = self._experience, len(asked.labels)
        places = raw.retried(experience.decisions, asked, ids, k)
        (new,) = (places[:, 0] < 0).nonzero()
        if not len(new):
            return places.ravel(), []
        at = slice(None) if len(new) == count else new
        features, available = (x if x is None else x[at] for x in asked[:2])
        options, offered = self._decisions(features, available, len(new))
        if k > (fewest := offered.sum(1).min()):
            raise InputError(f"k is {k}, but a decision has only {fewest} arms available")
        doubts = self._decider.certainty(options if features is None else options[0], offered[0])
        arms, propensities = self._decider.choose_many(options, offered, k)
        rows = np.arange(len(new)).repeat(k)
        added = experience.add_decisions(
            ids and objects(ids).reshape(count, k)[at].ravel().tolist(),
            arms.ravel(),
            features=None if features is None else features[rows, arms.ravel()],
            propensity=propensities.ravel(),
            position=np.tile(np.arange(1, k + 1), len(new)) if k > 1 else 0,
            num_arms=offered.shape[1],
            headers=objects([asked.headers]),
            cells=asked.cells[at][rows],
        )
        places[at] = np.arange(added.start, added.stop).reshape(-1, k)
        return places.ravel(), doubts

    def _decision(self, features: Any, available: Any, k: int | None) -> tuple[Any, np.ndarray]:
        options, offered = decision(self._bandit, *as_of_now(self._encoding, features, available))
        offered = self._active(offered)
        if k is not None and checks.integer(k, "k") > offered.sum():
            raise InputError(f"k is {k}, but only {offered.sum()} arms are available")
        return options, offered

    def _decisions(self, features: Any, available: Any, count: int) -> tuple[Any, np.ndarray]:
        options = self._bandit.options if features is None else features
        offered = np.ones((count, options.shape[-2]), bool) if available is None else available
        return options, self._active(np.array(offered))

    def _active(self, offered: np.ndarray) -> np.ndarray:
        if retired := self._experience.arms.retired:
            offered[..., retired] = False
            if not offered.any(-1).all():
                raise InputError("every available arm is retired")
        return offered

    def _chances(self, features: Any, available: Any, count: int) -> np.ndarray:
        """(N, K): the policy in many decisions, for `evaluate`."""
        with self._lock():
            return self._decider.chances(*self._decisions(features, available, count))

    def _check_rewards(self, rewards: np.ndarray) -> None:
        if not (np.abs(rewards) <= LARGEST_REWARD).all():
            History(np.zeros(len(rewards), int), rewards)  # It says what is wrong.
        if refused := refused_reward(self._bandit, rewards):
            raise InputError(f"reward {refused[0]}: {refused[1]}")

    def _doubts(self, rows: Rows) -> list[str]:
        """About outcomes that have just been learned."""
        memory = self._memory
        # An agent that forgets is meant for rewards that change.
        found = [] if self._experience.half_life else self._decider.watch.check(memory, rows)
        has_doubled, self._checked = (
            memory.observed.bit_length() > self._checked.bit_length(),
            memory.observed,
        )
        return found + (self._conflicts() if has_doubled else [])

    def _conflicts(self) -> list[str]:
        """With a prior or a noise that is fixed. One that is inferred would follow the rewards."""
        evidence = self._memory.knowledge.evidence
        if {*evidence.model.reward_sites, "prior_mean", "prior_scale"} & {*evidence.inferred}:
            return []
        return list(find_conflicts(evidence, summarise(evidence)))


def _seed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


def _warn(doubts: list[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=3)
