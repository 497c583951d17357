"""Informed decisions for a service or a notebook."""

import os
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ppl_its.agent import expert_logs, outcomes, storage, tables as raw, units
from ppl_its.agent.arms import AddedArm, Arms, as_of_now, encoding_of
from ppl_its.agent.book import objects
from ppl_its.agent.deciding import Decider, Record, Settings
from ppl_its.agent.experience import MAX_DECISIONS, Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.memory import Logged, Memory
from ppl_its.agent.merging import merged, with_arms
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.targets import with_estimates
from ppl_its.io import Log
from ppl_its.io.encoding import Encoding
from ppl_its.io.reading import read_with
from ppl_its.policies import registry as policies
from ppl_its.policies.batches import Offers
from ppl_its.posterior import tables
from ppl_its.posterior.conflicts import find_conflicts
from ppl_its.posterior.experts import expert_table
from ppl_its.posterior.fitting import sampled, sized_for, warned
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demonstrations, Demos, History, Problem, Rows, checks
from ppl_its.problem.aligning import Entries
from ppl_its.problem.bandit import arm_indices, arm_position
from ppl_its.problem.names import POLICY, Name
from ppl_its.problem.options import decision
from ppl_its.problem.problem import history_rows
from ppl_its.problem.table import Options
from ppl_its.runtime import process
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.runtime.text import counted
from ppl_its.samplers.contract import Sampler
from ppl_its.samplers.describing import describe_sampler, described_sampler
from ppl_its.samplers.health import HEALTH
from ppl_its.samplers.registry import resolve

Rule = Callable[..., object]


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
        model: a whole NumPyro model, as for `fit`. It must leave its data to `likelihood`.
        seed: agents without one explore differently from each other.
        policy: "thompson", "greedy", "epsilon_greedy", "ucb", "ids", "gittins", "top_two" or
            "improvement"; one of their classes, with settings; or a function of `(key, outlook)`
            that scores the arms.
        horizon: how many decisions it will make, for a rule that plans. With None, and past the
            horizon, it expects as many again as it has made.
        half_life: the number of decisions and updates after which evidence counts half.
        wait: the longest that an outcome takes, as for `expire`. One that has not come by then is
            taken for lost, and no longer holds back the others.
        max_decisions: how many decisions of `decide` it keeps, for their outcomes and `journal`.
    """

    def __init__(
        self,
        bandit: Bandit,
        demos: Demos = None,
        history: History | None = None,
        *,
        sampler: str | Sampler = "nuts",
        model: Callable[..., None] | None = None,
        seed: int | None = None,
        policy: str | Rule = "thompson",
        horizon: int | None = None,
        half_life: float | None = None,
        wait: float | str | timedelta | None = None,
        max_decisions: int = MAX_DECISIONS,
    ) -> None:
        settings = Settings(resolve(sampler), policies.resolve(policy), _seed(seed), horizon)
        if half_life is not None:
            half_life = checks.number(half_life, "half_life", minimum=1)
        seconds = None if wait is None else checks.seconds(wait, "wait")
        limit = checks.integer(max_decisions, "max_decisions")
        guessed = frozenset[str]()
        if model is None and (levelled := units.levelled(bandit, demos, history)):
            bandit, demos, history = levelled.bandit, list(levelled.demos), levelled.history
            guessed |= {units.INTERCEPT}
        if model is None and units.guessed_in(bandit):
            guessed |= units.guessed_in(bandit)
            bandit = units.opening(bandit)
        problem = Problem.of(bandit, demos, history)
        problem.require_one_task()
        problem = with_estimates(problem)
        arms = Arms.of(bandit, encoding_of(bandit))
        logs = (LogBatch("first", 0.0, 0.0, problem.demos),)
        logged = Logged.of(arms, logs, half_life, model)
        rewards = logged.target.rewards
        tally = units.Tally.empty(bandit.num_arms) if bandit.num_arms else None
        if problem.history is not None and len(problem.history):
            rows = history_rows(bandit, problem.history).on(bandit)
            rewards = rewards.add(rows, bandit.options)
            tally = tally and tally.add(rows)
        archive = Archive(rewards, 0.0, problem.rows.size, {}, tally)
        experience = Experience(
            arms, logs, archive, half_life, limit, model, wait=seconds, guessed=guessed
        )
        with reporting(None, "Starting the agent"):
            self._begin(Decider(settings, Memory(experience, logged=logged), {}))
        _warn(self._conflicts())

    @classmethod
    def from_log(
        cls, log: Log, *, expert: Any = None, task: object = None, **options: Any
    ) -> "Agent":
        """An agent with the log's default model, which reads raw rows as the log was read.

        If the log has no rewards, or they never vary, it learns their units from its own.

        Args:
            log: from `read_log`.
            expert: as for `Log.demos`.
            task: in a log of several, the agent's own: one of them, or a new one. The others are
                fitted first, and give its prior and the experts' competence.
            options: `Agent`'s keywords, and those of `Log.bandit`.
        """
        if not isinstance(log, Log):
            raise InputError(f"from_log takes what read_log returns, not a {type(log).__name__}")
        of_the_bandit = ("noise_sd", "prior_mean", "prior_sd", "beta", "curves")
        known = {name: options.pop(name, None) for name in of_the_bandit}
        seed = options.get("seed") or 0
        lacks_level = not (log.encoding.coding.levels or options.get("model"))
        if lacks_level:
            log = log.with_intercept()
        start = expert_logs.start_of(log, task, known, expert, seed)
        _warn([f"In the fit of the other tasks: {doubt}" for doubt in start.doubts])
        agent = cls(start.bandit, start.logs.demos, **options)
        agent._go_by_log(log, start)
        if lacks_level:
            agent._experience.guessed |= {units.INTERCEPT}
        return agent

    @property
    def arms(self) -> list[Name]:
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
        """Counts of the draws, and of the outcomes of its own decisions.

        `divergences`, `stuck` and `failed_solves` are among the `draws`. An outcome is `counted`,
        or is reported and `waiting` for others as old, or is still `pending`.
        """
        with self._lock():
            self._memory.keep_time()
            counters = self._decider.counters
            return {name: counters[name] for name in ("draws", *HEALTH)} | self._memory.tally()

    def select(
        self, *, available: object = None, features: Entries | None = None, k: int | None = None
    ) -> Any:
        """The arm that the rule plays; with `k`, a list of its k best in order.

        Args:
            available: the arms on offer now, as a list of arms or as K booleans.
            features: (K, d), each option's features now.
            k: how many arms to return.
        """
        with self._lock():
            best = self._decider.choose(*self._decision(features, available, k), k or 1)
            names = self._bandit.names
        chosen = best if names is None else [names[arm] for arm in best]
        return chosen[0] if k is None else chosen

    def update(
        self,
        arm: Name | ArrayLike,
        reward: Entries,
        *,
        features: Entries | None = None,
        available: object = None,
    ) -> None:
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
            features, available = as_of_now(self.encoding, self._coded(features), available)
            rows = outcomes.outcome_rows(self._bandit, arm, reward, features, available)
            if not len(rows.arms):
                return
            self._memory.learn_updates(self._experience.add_updates(rows), rows)
            doubts = self._doubts(rows) + self._memory.trim()
        _warn(doubts)

    def probabilities(
        self,
        *,
        available: object = None,
        features: Entries | None = None,
        k: int | None = None,
        num_draws: int | None = None,
    ) -> Float[np.ndarray, " K"]:
        """Each arm's chance of being returned by `select` with the same arguments.

        Asking changes no later decision. For Thompson sampling it is a Monte Carlo estimate, which
        is never 0 for an arm on offer: from a pool of draws that follows the rewards, or from
        `num_draws` fresh ones. A deterministic rule warns, since its log cannot be evaluated.
        """
        with self._lock():
            options, offered = self._decision(features, available, k)
            chances = self._decider.chances(options, offered[None], k or 1, num_draws)[0]
            doubts = self._decider.certainty(options, offered[None])
        _warn(doubts)
        return chances

    def chances(
        self,
        count: int,
        *,
        features: Offers | None = None,
        available: Bool[np.ndarray, "N K"] | None = None,
    ) -> Float[np.ndarray, "N K"]:
        """`probabilities` for N decisions, whose `features` (N, K, d) are in the agent's coding."""
        with self._lock():
            return self._decider.chances(*self._decisions(features, available, count))

    def decide(
        self,
        rows: pd.DataFrame | int,
        *,
        ids: str | ArrayLike | pd.Series | None = None,
        k: int = 1,
        keep: str | Iterable[str] | None = None,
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
        request = raw.Request(rows, ids, keep, checks.integer(k, "k"))
        if self.encoding and isinstance(rows, pd.DataFrame) and self.encoding.candidates(rows):
            self._change(lambda old: _with_candidates(old, rows, request))
        with self._lock():
            asked = raw.asked(request, self._experience.arms)
            places, doubts = self._decided(asked)
            made = raw.answer(self._experience.decisions, places, self._experience.arms, asked)
            doubts += self._memory.trim() + self._memory.stall()
        _warn(doubts)
        return made

    def observe(
        self,
        decision_id: Name | ArrayLike | pd.Series,
        reward: Entries,
        *,
        arm: Entries | None = None,
        replace: bool = False,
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
        rewards = checks.floats(outcomes.for_each_id(decision_id, reward, "reward"), "reward")
        with self._lock():
            experience = self._experience
            book = experience.decisions
            bandit = self._bandit
            outcomes.check_rewards(bandit, rewards)
            places = experience.places_of(outcomes.listed_ids(decision_id))
            played = book["played"][places]
            if arm is not None:
                named = outcomes.for_each_id(decision_id, arm, "arm")
                given = ~pd.isna(named)
                played[given] = arm_indices(bandit, named[given], bandit.num_arms, "arm")
            new = experience.news_among(places, rewards, played, replace=replace)
            places = places[new]
            columns = {"reward": rewards[new], "played": played[new]}
            changes = np.any([book[name][places] != x for name, x in columns.items()], 0)
            corrected = bool((changes & book["learned"][places]).any())
            if "features" in book:
                columns["features"] = raw.features_of(book, places, played[new], experience.arms)
            experience.report(places, **columns)
            doubts = self._doubts(self._memory.learn_outcomes(corrected=corrected))
        _warn(doubts)

    def expire(self, older_than: float | str | timedelta, *, reward: float | None = None) -> int:
        """Presume `reward` for each decision that has waited this long, and return their number.

        `older_than` is in seconds, or is a timedelta or a text such as "3 days". The reward is
        0 by default. A cost has no default, since 0 would be the best there is.
        """
        if reward is None and self._bandit.costs:
            raise InputError(
                "say what a decision without an outcome has cost, as in expire(older_than, "
                "reward=30), or give the agent a wait= after which it is left out"
            )
        wait = checks.seconds(older_than, "older_than")
        reward = 0.0 if reward is None else checks.number(reward, "reward")
        with self._lock():
            outcomes.check_rewards(self._bandit, np.array([reward]))
            places = self._experience.awaited(time.time() - wait)
            self._experience.silence = reward
            self._experience.expiry = wait
            self._experience.presume(places, reward)
            doubts = self._doubts(self._memory.learn_outcomes())
        _warn(doubts)
        return len(places)

    def journal(self) -> pd.DataFrame:
        """The decisions of `decide` with their contexts and times, for `read_log` and `evaluate`.

        Costs stand under `cost`, in place of `reward`.
        A reward that has not come is NaN, and so is the propensity where a person overruled the
        agent. The column `by_policy` keeps the choices from being taken for an expert's. Where
        outcomes came late or there is a `wait`, `reported_after` and `past_wait` tell `evaluate`.
        """
        with self._lock():
            experience = self._experience
            rows = experience.decisions.rows()
            arms = experience.arms
            wait = experience.wait if experience.expiry is None else None
        return raw.journal(rows, arms, None if wait is None else time.time() - wait)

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
        available: object = None,
        features: Entries | None = None,
        interval: float = 0.9,
        num_draws: int = 1000,
    ) -> pd.DataFrame:
        """The arms on offer, as in `Posterior.summary`, from the running chain."""
        with self._lock():
            options, offered = self._decision(features, available, None)
            bandit = self._bandit
            values = self._decider.values(self._decider.fresh_draws(num_draws))
        return tables.arm_table(bandit, values, options, offered, interval)

    def experts(self, *, interval: float = 0.9, num_draws: int = 1000) -> pd.DataFrame:
        """The experts, as in `Posterior.experts`, from the running chain."""
        with self._lock():
            self._memory.keep_time()
            target = self._memory.knowledge.weighted()
            problem = self.problem
            draws = self._decider.fresh_draws(num_draws)
            values = self._decider.values(draws)
        return expert_table(problem, target, draws, values, interval)

    def posterior(
        self,
        *,
        num_draws: int | None = None,
        num_chains: int = 4,
        seed: int = 0,
        progress: Progress = None,
    ) -> Posterior:
        """A full, checked fit to all that the agent has seen, for ArviZ. Decisions go on meanwhile.

        An agent keeps sums of its rewards, so the pointwise groups cover the experts' logs only.
        """
        with self._lock():
            self._memory.keep_time()
            target = self._memory.knowledge.weighted()
            problem = self.problem
        target = sized_for(target, num_draws, num_chains)
        posterior = sampled(
            problem,
            target,
            self._decider.settings.sampler,
            num_draws=num_draws,
            num_chains=num_chains,
            seed=seed,
            progress=progress,
        )
        return warned(posterior)

    def add_arm(
        self,
        name: Name | None = None,
        *,
        features: Entries | None = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
    ) -> Name:
        """Add an arm that the experts were never offered, or bring back a retired one. Returns it.

        In a log's bandit with a context, the new arm gets coefficients of its own.

        Args:
            name: needed if the bandit's arms have names.
            features: (d,), needed for a linear bandit; or a dict by the columns of a log's table
                of arms.
            prior_mean: for an independent arm; by default the average of the others'.
            prior_sd: likewise.
        """
        new = AddedArm(time.time(), name, self._coded(features), prior_mean, prior_sd)
        with self._lock():
            arm = -1 if name is None else arm_position(self._bandit, name, self._bandit.num_arms)
            if name is not None and arm in self._experience.arms.retired:
                if features is not None or new.has_prior:
                    raise InputError(f"{name!r} is a retired arm; bring it back by its name alone")
                self._experience.arms = self._experience.arms.turned(arm)
                return name
        self._change(lambda old: with_arms(old, old.arms.with_arm(new)))
        return self.arms[-1]

    def retire_arm(self, arm: Name) -> None:
        """Never select `arm` again. Its data still count, as do its late outcomes."""
        with self._lock():
            bandit = self._bandit
            if bandit.num_arms is None:
                raise InputError("this bandit has no list of arms; leave the option out of select")
            (index,) = arm_indices(bandit, History([arm], None).arms, bandit.num_arms, "retire_arm")
            if index not in self._experience.arms.retired:
                self._experience.arms = self._experience.arms.turned(index)

    def add_demos(self, demos: Any, *, expert: Any = None) -> None:
        """Learn from people's newer decisions.

        Rows of another task are left out with a warning, and so are rows whose ids it has seen.
        Rows without ids must not repeat those that it has.

        Args:
            demos: a table or a file laid out as the log was, or `Demonstrations`.
            expert: for a table, the competence of newcomers, as for `Log.demos`. After
                `from_log(task=)` it is by default what the other tasks have shown.
        """
        given = self._batch_of(demos, expert)
        task = self._experience.logs[0].task
        own = given if task is None else given.of_task(task, self._bandit)
        new = Problem.of(self._bandit, own.demos)
        new.require_one_task()
        has_totals = self.encoding and self.encoding.schema.has_totals
        if POLICY in new.expert_names and not (has_totals and new.is_counted):
            raise InputError("add_demos takes people's decisions; leave the journal's rows out")

        def change(old: Experience) -> Experience:
            fresh = own.unseen(old.logs, old.arms.bandit)
            new = Problem.of(old.arms.bandit, fresh.demos)
            name = expert_logs.name_of(new, old.logs, fresh.ids)
            batch = LogBatch(name, time.time(), old.clock, new.demos, ids=fresh.ids)
            return replace(old.replica(), logs=(*old.logs, batch))

        seen = own.size - own.unseen(self._experience.logs, self._bandit).size
        self._change(change)
        doubts = self._conflicts()
        if others := given.size - own.size:
            doubts.append(f"Left out: {counted(others, 'row')} of tasks other than {task!r}.")
        if seen:
            doubts.append(f"Left out: {counted(seen, 'row')} with ids that the agent has seen.")
        _warn(doubts)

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
        selected = max(x.counters["decisions"] - x.experience.decisions.total for x in records)
        counters["decisions"] = max(selected, 0) + experience.decisions.total
        memory = Memory(experience)
        doubts = memory.trim()
        settings = replace(agents[0]._decider.settings, seed=_seed(seed))
        with reporting(None, "Starting the agent"):
            agent = cls._of(Decider(settings, memory, counters, seed_for_questions=0))
        _warn(doubts)
        return agent

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent to one file, atomically. The file holds data only."""
        process.refuse_fork()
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
        policy: str | Rule | None = None,
        wait: float | str | timedelta | None = None,
        model: Callable[..., None] | None = None,
        value: Callable[..., object] | None = None,
        prior: Callable[..., object] | None = None,
        reward: Callable[..., object] | None = None,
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
            wait: in place of the saved agent's.
            model, value, prior, reward, choice, belief: the agent's whole model and its parts,
                which the file does not hold. The last two serve every expert who had one, or are a
                dict by the expert's name.
        """
        if resume and seed is not None:
            raise InputError("resume=True keeps the saved seed; give one of them, not both")
        code = storage.Code(model, value, prior, reward, choice, belief)
        record, logged = storage.read(path, code)
        if wait is not None:
            record.experience.wait = checks.seconds(wait, "wait")
        if sampler is None:
            sampler = described_sampler(_built_in(path, "sampler", record.sampler))
        if policy is None:
            policy = policies.described(_built_in(path, "policy", record.policy))
        return cls._restored(record, sampler, policy, record.seed if resume else seed, logged)

    def __reduce__(self) -> tuple:
        """A pickle or a copy is a replica with fresh randomness, as a loaded agent is."""
        settings = self._decider.settings
        return self._restored, (self._record(), settings.sampler.sampler, settings.policy.rule)

    def __repr__(self) -> str:
        sampler = self._decider.settings.sampler.name
        return f"Agent({self._bandit}, sampler={sampler!r}, {self._memory.observed} rewards)"

    @classmethod
    def _restored(
        cls,
        record: Record,
        sampler: str | Sampler,
        policy: str | Rule,
        seed: int | None = None,
        logged: Logged | None = None,
    ) -> "Agent":
        memory = Memory(record.experience.replica(), record.snapshot, logged)
        settings = Settings(resolve(sampler), policies.resolve(policy), _seed(seed), record.horizon)
        is_same = describe_sampler(settings.sampler)["name"] == record.sampler["name"]
        with reporting(None, "Starting the agent"):
            decider = Decider(settings, memory, record.counters, record.chain if is_same else None)
        return cls._of(decider)

    @classmethod
    def _of(cls, decider: Decider) -> "Agent":
        agent = cls.__new__(cls)
        agent._begin(decider)
        return agent

    def _begin(self, decider: Decider) -> None:
        self._decider = decider
        self._mutex = threading.RLock()
        self._saving = threading.Lock()
        self._checked = self._memory.observed  # the rewards when `_doubts` was last asked

    def _go_by_log(self, log: Log, start: expert_logs.Opening) -> None:
        experience = self._experience
        experience.logs = (start.logs._replace(demos=experience.logs[0].demos),)
        experience.arms = Arms.of(self._bandit, encoding_of(self._bandit) or log.encoding)
        with reporting(None, "Starting the agent"):  # `decide` needs the pool, and `select` not.
            self._decider.fill_pool()

    def _record(self) -> Record:
        with self._lock():
            return self._decider.record()

    def _batch_of(self, source: Any, expert: Any) -> LogBatch:
        if isinstance(source, Demonstrations | list | tuple):
            demos = (source,) if isinstance(source, Demonstrations) else tuple(source)
            demos = tuple(
                replace(x, features=self._coded(x.features)) if isinstance(x, Demonstrations) else x
                for x in demos
            )
            Problem.of(self._bandit, demos)  # It says what is wrong with them.
            return LogBatch("", 0.0, 0.0, demos)
        arms = self._experience.arms
        if arms.encoding is None or isinstance(source, Log):
            raise InputError("add_demos takes Demonstrations, or after from_log a raw table")
        records = self._experience.logs[0].records
        if expert is None and records:
            expert = expert_logs.for_arms(records, arms.first_bandit, arms.bandit)
        log = read_with(arms.encoding, source)
        return expert_logs.batch_of(log, log.demos(expert))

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

    def _lock(self) -> AbstractContextManager[object]:
        process.refuse_fork()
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

    def _coded(self, features: Any) -> Any:
        """Those that the log itself gives lack the intercept of a cold start."""
        if units.INTERCEPT not in self._experience.guessed:
            return features
        return units.with_ones(features, self._experience.arms.first_bandit.num_plain)

    def _decided(self, asked: raw.Asked) -> tuple[Int[np.ndarray, " n"], list[str]]:
        """Where the journal has each decision, after making those that are new; and warnings."""
        places = raw.retried(self._experience.decisions, asked)
        (new,) = (places[:, 0] < 0).nonzero()
        if not len(new):
            return places.ravel(), []
        if len(new) < len(places):
            asked = asked.take(new)
        options, offered = self._decisions(asked.features, asked.available, len(new))
        k = asked.k
        if k > (fewest := offered.sum(1).min()):
            raise InputError(f"k is {k}, but a decision has only {fewest} arms available")
        doubts = self._decider.certainty(options, offered)
        arms, propensities = self._decider.choose_many(options, offered, k)
        rows = np.arange(len(new)).repeat(k)
        ids = asked.row_ids()
        added = self._experience.add_decisions(
            None if ids is None else ids.ravel().tolist(),
            arms.ravel(),
            None if asked.features is None else asked.features[rows, arms.ravel()],
            propensity=propensities.ravel(),
            position=np.tile(np.arange(1, k + 1), len(new)) if k > 1 else 0,
            num_arms=offered.shape[1],
            headers=objects([asked.headers]),
            cells=asked.cells[rows],
        )
        places[new] = np.arange(added.start, added.stop).reshape(-1, k)
        return places.ravel(), doubts

    def _decision(
        self, features: Entries | None, available: object, k: int | None
    ) -> tuple[Options, Bool[np.ndarray, " K"]]:
        features, available = as_of_now(self.encoding, self._coded(features), available)
        options, offered = decision(self._bandit, features, available)
        offered = self._experience.arms.active(offered)
        if k is not None and checks.integer(k, "k") > offered.sum():
            raise InputError(f"k is {k}, but only {offered.sum()} arms are available")
        return options, offered

    def _decisions(
        self, features: Offers | None, available: Bool[np.ndarray, "N K"] | None, count: int
    ) -> tuple[Offers, Bool[np.ndarray, "N K"]]:
        if isinstance(features, np.ndarray):
            features = self._bandit.expanded(self._coded(features))
        options = self._bandit.options if features is None else features
        if options is None:
            raise InputError("a contextual bandit needs features of shape (N, K, d) for this")
        offered = np.ones((count, options.shape[-2]), bool)
        if available is not None:
            offered &= available
        return options, self._experience.arms.active(offered)

    def _doubts(self, rows: Rows) -> list[str]:
        """About outcomes that have just been learned."""
        memory = self._memory
        # An agent that forgets is meant for rewards that change.
        found = [] if self._experience.half_life else self._decider.watch.check(memory, rows)
        has_doubled = memory.observed.bit_length() > self._checked.bit_length()
        self._checked = memory.observed
        return found + self._conflicts() if has_doubled else found

    def _conflicts(self) -> list[str]:
        """With a prior or a noise that is fixed. One that is inferred would follow the rewards."""
        target = self._memory.knowledge.target
        if {*target.model.reward_sites, "prior_mean", "prior_scale"} & {*target.inferred}:
            return []
        return list(find_conflicts(target))


def _with_candidates(old: Experience, rows: pd.DataFrame, request: raw.Request) -> Experience:
    names = old.arms.encoding.candidates(rows) if old.arms.encoding else []
    arms = reduce(Arms.with_arm, (AddedArm(time.time(), name) for name in names), old.arms)
    raw.asked(request, arms)  # Rows that are refused must add no arm.
    return with_arms(old, arms)


def _built_in(path: object, role: str, saved: dict[str, Any]) -> dict[str, Any]:
    """The description of a sampler or a rule, if that is enough to make it again."""
    if "settings" not in saved:
        raise InputError(
            f"{path} was saved with your own {role}, {saved.get('class', saved['name'])}; "
            f"pass it again as load(path, {role}=...)"
        )
    return saved


def _seed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


def _warn(doubts: Sequence[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=3)
