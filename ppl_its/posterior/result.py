"""The result of a fit."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.posterior import held_out, preferences, tables
from ppl_its.posterior.carrying import CarryOver, Experts, Lasting
from ppl_its.posterior.diagnostics import Diagnostics
from ppl_its.posterior.experts import expert_table, has_rewards
from ppl_its.posterior.predictive import CompleteDraws, with_blind_beliefs
from ppl_its.problem import Bandit, Expert, Problem
from ppl_its.problem.aligning import Entries
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.names import task_name
from ppl_its.problem.options import decision
from ppl_its.problem.table import Options

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, and what they say. `fit` makes it.

    With several tasks it is a `TaskPosterior`. Arrays then have an axis over the tasks, and tables
    of arms and features are indexed by task first. A method that takes `task=` answers for that
    one, in the shapes that a fit of one task has.

    Attributes:
        samples: NumPy arrays of shape (chain, draw, ...) by site: `theta`, `belief` (NaN for an
            expert with λ = 0), and whichever parameters were inferred, those of the parts too.
        stats: the sampler's own statistics, each (chain, draw).
        sampler: the sampler's name.
        diagnostics: whether the draws can be trusted.
    """

    samples: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    sampler: str
    diagnostics: Diagnostics
    problem: Problem
    target: Target
    seed: int

    @property
    def theta(self) -> Float[np.ndarray, "chain draw *T d"]:
        """The draws of θ."""
        return self.samples["theta"]

    @property
    def approximate(self) -> bool:
        """Whether the draws follow an approximation and not the posterior itself."""
        return self.diagnostics.approximate

    @property
    def prob_best(self) -> Float[np.ndarray, "*T K"]:
        """Each arm's chance of being the best. For a context, see `predict`."""
        if self.problem.bandit.actions is None:
            raise InputError("the best arm depends on the context; use predict(features)")
        return self.predict()

    @cached_property
    def mode(self) -> Float[np.ndarray, "*T d"]:
        """θ at the posterior's mode (Lemma 5.1).

        Inferred competence, noise and prior are held at their posterior medians, since the joint
        mode of a hierarchical model is degenerate.
        """
        theta, is_found = self.target.peak(medians_of(self.draws, self.target.inferred))
        if not is_found:
            raise SamplerError("the search found no mode; use the draws' mean or median")
        return theta

    def predict(
        self,
        features: Entries | None = None,
        *,
        available: Iterable[object] | None = None,
        task: Hashable = None,
    ) -> np.ndarray:
        """Each option's chance of being the best of those `available`.

        Features of shape (K, d) give (K,), and (N, K, d) give (N, K). With several tasks, the
        arms that are available by default are those that each task ever had on offer.
        """
        stack = np.asarray(features)
        if stack.ndim != 3:
            options, offered = self._offers(features, available, task)
            return tables.prob_best(self._of_task(self.values, task), options, offered)
        if task is None and self.problem.tasks is not None:
            raise InputError("name the task of these decisions with task=")
        offers = [None] * len(stack) if available is None else list(available)
        if len(offers) != len(stack):
            raise InputError(f"available needs one row for each of {len(stack)} decisions")
        draws = self._of_task(self.values, task)
        # A list of tables is taken as it is, since their labels say what is what.
        decisions = features if isinstance(features, list | tuple) else stack
        chances = [
            tables.prob_best(draws, *decision(self.problem.bandit, own, offer))
            for own, offer in zip(decisions, offers, strict=True)
        ]
        return np.reshape(chances, stack.shape[:2])

    def summary(
        self,
        features: Entries | None = None,
        *,
        available: Iterable[object] | None = None,
        interval: float = 0.9,
        task: Hashable = None,
    ) -> pd.DataFrame:
        """One row for each arm: `mean`, `sd`, `low` and `high` of its mean reward, and `prob_best`.

        For costs these describe the mean cost, and the best arm is the cheapest.

        A log without rewards adds `prob_preferred`, the chance that its experts on average like the
        arm most, and `rank_low` and `rank_high`, an interval for its place in their order. Those
        describe these people; `prob_best` also allows that they are all mistaken.

        A contextual bandit has arms only given `features`; without them this is `coefficients()`.
        """
        bandit = self.problem.bandit
        if bandit.actions is None and features is None:
            return self.coefficients(interval=interval, task=task)
        options, offered = self._offers(features, available, task)
        tasks = self.problem.tasks if task is None else None
        draws = self._of_task(self.values, task)
        table = tables.arm_table(bandit, draws, options, offered, interval, tasks)
        if self.likings is None:
            return table
        likings = self._of_task(self.likings, task)
        return table.assign(**preferences.preference_table(likings, options, offered, interval))

    def coefficients(
        self, *, interval: float = 0.9, task: Hashable = None, bends: bool = False
    ) -> pd.DataFrame:
        """One row for each entry of θ: `mean`, `sd`, `low` and `high`.

        Those of a log's curves, pairs and remainders come only with `bends`. The slope of a number
        that has a curve is that of the line which fits it best over the log.
        """
        bandit = self.problem.bandit
        shown = slice(bandit.dim if bends else bandit.num_plain)
        tasks = self.problem.tasks if task is None else None
        index = tables.labelled(tasks, feature=theta_labels(bandit)[shown])
        theta = self._of_task(self.values, task).theta
        return tables.describe(theta[..., shown], interval).set_axis(index)

    def experts(self, *, interval: float = 0.9) -> pd.DataFrame:
        """One row for each expert: `beta`, `lam` and `gain`, as medians with `_low` and `_high`.

        `gain` is 0 if their choices pay like random ones, and 1 if like the best arm on offer.
        `guide` is "good", "fair" or "poor" where it is 80% sure to lie above a half, between 0 and
        a half, or under a quarter; and else "unclear". `prob_picks_best` is their chance of taking
        the very best arm on offer. `bias` and `lapse` follow if any expert has them. With several
        tasks there are also each expert's number of `tasks`, their `habit` and `prob_contrary`.

        Where experts may learn there are also `learning` and `gain_beforehand`, which is the gain
        without what their own pulls showed them. `guide` is then about that.

        Without rewards, `gain` and `guide` measure an expert by what the others prefer.
        """
        return expert_table(self.problem, self.target, self.draws, self.values, interval)

    def log_predictive(
        self, log: object, *, expert: Expert | Mapping[str, Expert] | None = None
    ) -> pd.DataFrame:
        """The log probability of each `choice` and `reward` in a log that the fit has not seen.

        Each is predicted from the fitted data alone. An expert or a task that the fit knows by name
        keeps what was learned about it. Any other expert is a new member of their group, and any
        other task is drawn from what the tasks share. A reward that was not recorded and a policy's
        choice give NaN. A row that stands for several decisions has the sum of theirs, and their
        `count`.

        Args:
            log: a `Log`, a table laid out as the fitted one was, or `Demonstrations`.
            expert: the competence of new experts in a `Log` or a table, as for `Log.demos`. By
                default that of the fitted experts if they all have the same, and else inferred.
        """
        fit = held_out.Fit(self.problem, self.target, self.complete_draws.draws)
        return held_out.log_predictive(fit, log, expert, self.seed)

    def carry_over(self) -> tuple[Bandit, dict[Hashable, Expert]]:
        """Of a fit to several tasks: the prior for a new one, and each `Expert` by name."""
        raise InputError("carry_over needs a fit to two tasks or more; see read_log's task_column")

    def to_arviz(self, *, pointwise: bool | None = None) -> Any:
        """An `InferenceData` on ArviZ 0.x, a `DataTree` on 1.x.

        Args:
            pointwise: whether to make the groups with a value for each draw and row
                (`log_likelihood` and the predictive groups). By default, unless they would be huge.
        """
        from ppl_its.posterior import export  # It imports xarray, which a service can do without.

        return export.to_arviz(self.to_tree(pointwise))

    def to_tree(self, pointwise: bool | None = None) -> "xr.DataTree":
        from ppl_its.posterior import export

        return export.to_tree(self, pointwise)

    def __repr__(self) -> str:
        chains, draws = self.theta.shape[:2]
        facts = [f"{chains} chains of {draws} draws"]
        if self.problem.tasks is not None:
            facts.append(f"{self.problem.num_tasks:,} tasks")
        facts.append(f"d={self.theta.shape[-1]}")
        if self.approximate:
            facts.append("approximate")
        facts.append("no problems found" if self.diagnostics.ok else "has problems")
        return f"Posterior({self.sampler}: {', '.join(facts)})"

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        return flattened(self.samples)

    @cached_property
    def complete_draws(self) -> CompleteDraws:
        return with_blind_beliefs(self.problem, self.target, self.draws, self.seed)

    @cached_property
    def values(self) -> Values:
        return Values(self.target, self.draws)

    @cached_property
    def likings(self) -> Values | None:
        if has_rewards(self.problem, self.target):
            return None
        return preferences.likings(self.problem, self.target, self.draws)

    def _of_task(self, draws: Values, task: Hashable) -> Values:
        return draws if task is None else draws.of_tasks(self._position(task))

    def _position(self, task: Hashable) -> int:
        tasks = self.problem.tasks
        if tasks is None:
            raise InputError("this fit has only one task; leave task out")
        is_known = not isinstance(task, list | tuple) and task in tasks.names
        return int(tasks.positions([task if is_known else task_name(task)])[0])

    def _offers(
        self, features: Entries | None, available: Iterable[object] | None, task: Hashable
    ) -> tuple[Options, Bool[np.ndarray, "*T K"]]:
        options, offered = decision(self.problem.bandit, features, available)
        if self.problem.tasks is None:
            return options, offered
        if features is None and available is None:
            offered = tables.task_arms(self.problem)
        offered = np.broadcast_to(offered, (self.problem.num_tasks, len(options)))
        return options, offered if task is None else offered[self._position(task)]


class TaskPosterior(Posterior):
    """The `Posterior` of several tasks, whose `theta` is (chain, draw, task, d)."""

    @property
    def tasks(self) -> tuple[Hashable, ...]:
        """The names of the tasks, in the order of their axis in `theta`."""
        assert self.problem.tasks is not None
        return self.problem.tasks.names

    def habits(self, *, interval: float = 0.9) -> pd.DataFrame:
        """A row for each expert and arm or feature: what their habit adds to its logit.

        That is the log of the factor on the odds of taking an arm, against their average arm. It is
        an average over their errors, which blur a habit as they do everything else.
        """
        bandit = self.problem.bandit
        lasting = Lasting.of(self.target, self.draws)
        logits = np.asarray(lasting.slopes[..., None] * lasting.leans)
        experts = self.problem.expert_names
        if bandit.is_independent:
            logits = logits - logits.mean(2, keepdims=True)
            index = tables.pairs(expert=experts, arm=theta_labels(bandit))
        else:
            logits = logits[..., : bandit.num_plain]
            index = tables.pairs(expert=experts, feature=theta_labels(bandit)[: bandit.num_plain])
        return tables.describe(logits, interval).set_axis(index)

    def carry_over(self) -> tuple[Bandit, dict[Hashable, Expert]]:
        """The prior for one new task, and an `Expert` for each name. That of None is a newcomer."""
        carried = CarryOver(self.problem, self.target, self.draws)
        return carried.bandit(), Experts(carried.experts() | {None: carried.newcomer(self.seed)})


def posterior_of(
    samples: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
    sampler: str,
    diagnostics: Diagnostics,
    problem: Problem,
    target: Target,
    seed: int,
) -> Posterior:
    """A `TaskPosterior` if the problem has tasks."""
    kind = Posterior if problem.tasks is None else TaskPosterior
    return kind(samples, stats, sampler, diagnostics, problem, target, seed)


def flattened(samples: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With one axis for all the chains' draws."""
    chains, draws = samples["theta"].shape[:2]
    return {name: x.reshape(chains * draws, *x.shape[2:]) for name, x in samples.items()}


def medians_of(draws: Mapping[str, np.ndarray], sites: Iterable[str]) -> dict[str, np.ndarray]:
    return {name: np.asarray(np.median(draws[name], 0)) for name in sites}
