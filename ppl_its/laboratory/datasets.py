"""Data sets that the model draws in the shape of a given problem, and those of one kind.

Ranks are uniform given any data, so they stay uniform among the data sets that a function of the
data picks. They do not among those with, say, a large true β.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import numpy as np
from jax import Array, random
from scipy.special import entr

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.inference.targets import choose_route
from ppl_its.inference.whole import Model, WholeTarget
from ppl_its.model.spec import Sample
from ppl_its.problem import Decisions, Demonstrations, History, Problem, Rows
from ppl_its.runtime.mapping import computed
from ppl_its.runtime.seeds import as_key, key_words

Sites = dict[str, np.ndarray]
Where = str | Callable[..., object] | None
L = TypeVar("L", Demonstrations, History)

_SIGNS = {"sharp": 1, "diffuse": -1}
_SHARE = 0.1  # that each of those keeps
_PILOT = 500
# A condition is refused once it has kept under one data set in a hundred, of at least so many.
_RAREST = 0.01
_PATIENCE = 2000


class DataSet(NamedTuple):
    """One draw from the model. A whole model's data are only `observed`, and have no tables."""

    truth: Sites
    observed: Sites
    decisions: Decisions | None = None
    pulls: Rows | None = None


Condition = Callable[[DataSet], object] | None


class Template:
    """Keeps a problem's experts, options, history's arms and missing rewards; redraws the rest."""

    def __init__(self, problem: Problem, model: Model | None = None) -> None:
        # The data sets are drawn in order, and no choice follows from a later reward.
        problem = problem.with_experts([replace(x, maybe_shuffled=False) for x in problem.experts])
        self.problem = problem
        self._route = choose_route(problem, model=model)
        self._target = self._route.of(problem)
        # The decisions whose rewards were recorded. Theirs are the first of the problem's pulls.
        rewards = np.concatenate([np.zeros(0), *(log.rewards for log in problem.demos)])
        self._rewarded = np.flatnonzero(~np.isnan(rewards))
        self._check()

    def _check(self) -> None:
        for name, expert in zip(self.problem.expert_names, self.problem.experts, strict=True):
            if isinstance(expert.beta, str):
                raise InputError(
                    f"the beta of {name!r} is {expert.beta!r}, which has no prior to draw data "
                    "from; give a number or a distribution, or leave it out"
                )

    def draw(self, seed: int, number: int) -> DataSet:
        """The same two numbers give the same data set, so that none need be kept."""
        choosing, paying = key_words(np.random.default_rng([seed, number]), 2)
        decisions = self.problem.decisions
        decisions = self.problem.with_experience(decisions, np.full(decisions.num_rows, np.nan))
        # Those who learn choose by their earlier rewards. With the same luck, each replay settles
        # at least one more of their choices, until none changes.
        data = self._played(choosing, paying, decisions)
        for _ in range(decisions.num_rows if decisions.experience is not None else 0):
            assert data.decisions is not None
            last, data = data, self._played(choosing, paying, data.decisions)
            if np.array_equal(last.observed["choices"], data.observed["choices"]):
                break
        return data

    def _played(self, choosing: np.ndarray, paying: np.ndarray, decisions: Decisions) -> DataSet:
        """New choices and rewards, where the experts have the experience in `decisions`."""
        truth, observed = computed(_truth_and_choices, None, choosing, self._target, decisions)
        decisions = decisions._replace(choice=observed.get("choices", decisions.choice))
        pulls = self._pulls_after(decisions)
        observed |= computed(_rewards, None, paying, self._target, truth, pulls)
        pulls = pulls._replace(rewards=1.0 * observed.get("rewards", pulls.rewards))
        seen = np.full(decisions.num_rows, np.nan)
        seen[self._rewarded] = pulls.rewards[: len(self._rewarded)]
        return DataSet(truth, observed, self.problem.with_experience(decisions, seen), pulls)

    def _pulls_after(self, decisions: Decisions) -> Rows:
        """An expert's reward is that of the arm that they chose."""
        pulls = self.problem.rows
        count = len(self._rewarded)
        chosen = np.asarray(decisions.choice)[self._rewarded]
        pulls = pulls._replace(arms=np.concatenate([chosen, pulls.arms[count:]]))
        if pulls.features is not None and count:
            options = decisions.options
            own = options[self._rewarded, chosen] if decisions.options_change else options[chosen]
            pulls = pulls._replace(features=np.concatenate([own, pulls.features[count:]]))
        return pulls.on(self.problem.bandit)

    def target(self, data: DataSet) -> Target:
        """Those of all the data sets have the same shapes, and so share their programs."""
        assert data.decisions is not None and data.pulls is not None
        actions = self.problem.bandit.options
        return self._route.target(self._target.model, data.decisions, data.pulls, actions)

    def tested_sites(self, data: DataSet) -> list[str]:
        """The beliefs are too many, and are tested through the likelihood of the choices."""
        return [name for name in data.truth if name != "belief"]

    def as_given(self, data: DataSet) -> tuple[object, ...]:
        """The arguments of a user's `where`: the demos and the history."""
        problem = self.problem
        names = problem.bandit.names
        arms = data.observed.get("choices", np.zeros(0, int))
        if names is not None:
            arms = np.array(names, object)[arms]
        rewards = iter(data.observed.get("rewards", ()))

        def rewarded(log: L) -> L:
            drawn = [x if np.isnan(x) else next(rewards) for x in log.rewards]
            return replace(log, rewards=np.array(drawn, float))

        logs = zip(problem.demos, problem.decisions.spans(len(problem.demos)), strict=True)
        demos = [replace(rewarded(log), arms=arms[rows]) for log, rows in logs]
        return demos, None if problem.history is None else rewarded(problem.history)


class WholeTemplate(Template):
    """Redraws the observed sites of a user's whole model, and keeps whatever else that reads."""

    @property
    def _whole(self) -> WholeTarget:
        return cast(WholeTarget, self._target)

    def _check(self) -> None:
        if self._target.has_factors:
            raise InputError(
                "the model has a numpyro.factor, which no data set can be drawn from; write that "
                "term as a prior or as an observed site"
            )

    def draw(self, seed: int, number: int) -> DataSet:
        (words,) = key_words(np.random.default_rng([seed, number]), 1)
        try:
            sites = computed(_joint_draw, None, words, self._whole)
        except NotImplementedError:
            raise InputError(
                "the model has a site that cannot be sampled, such as an improper prior, so no "
                "data set can be drawn from it"
            ) from None
        observed = {name: sites.pop(name) for name in self._whole.whole.observed}
        return DataSet(sites, observed)

    def target(self, data: DataSet) -> Target:
        return self._whole.conditioned(data.observed)

    def tested_sites(self, data: DataSet) -> list[str]:
        return [*self._whole.whole.latent, *self._whole.value_sites]

    def as_given(self, data: DataSet) -> tuple[object, ...]:
        return (data.observed,)


def _truth_and_choices(
    _: None, words: Array, target: Target, decisions: Decisions
) -> tuple[Sample, Sample]:
    first, second = random.split(as_key(words))
    truth = target.prior_sample(first)
    return truth, target.replicate(second, truth, decisions, None)


def _rewards(_: None, words: Array, target: Target, truth: Sample, pulls: Rows) -> Sample:
    return target.replicate(as_key(words), truth, None, pulls)


def _joint_draw(_: None, words: Array, target: WholeTarget) -> Sample:
    return target.joint_draw(as_key(words))


def condition(template: Template, where: Where, seed: int) -> Condition:
    """`where` as a test of one of the template's data sets."""
    if where is None:
        return None
    if callable(where):
        return lambda data: where(*template.as_given(data))
    if not (isinstance(where, str) and where in _SIGNS):
        raise InputError(
            f"where must be 'sharp', 'diffuse' or a function of the data, not {where!r}"
        )
    decisions = template.draw(seed, 0).decisions
    if decisions is None or not decisions.num_rows or decisions.options_change:
        raise InputError(
            f"where={where!r} needs choices among fixed arms and no model=; give a function"
        )

    def score(data: DataSet) -> float:
        """The entropy of each belief's n choices, n log n − Σ n_a log n_a, in total."""
        n_a = np.unique([decisions.belief, data.observed["choices"]], axis=1, return_counts=True)[1]
        return _SIGNS[where] * (entr(n_a).sum() - entr(np.bincount(decisions.belief)).sum())

    cut = np.quantile([score(template.draw(seed, number)) for number in range(_PILOT)], _SHARE)
    return lambda data: score(data) <= cut + 1e-9


def kept_numbers(template: Template, keeps: Condition, seed: int, count: int) -> list[int]:
    """Those of the first `count` data sets that pass, for `Template.draw`."""
    kept: list[int] = []
    for number in itertools.count():
        if len(kept) == count:
            break
        if number >= _PATIENCE and len(kept) < _RAREST * number:
            raise InputError(
                f"where kept {len(kept)} of {number} data sets; loosen it, or give priors under "
                "which such data are common"
            )
        if keeps is None or keeps(template.draw(seed, number)):
            kept.append(number)
    return kept
