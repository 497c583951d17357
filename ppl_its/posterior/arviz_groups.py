"""The arrays behind ArviZ's groups. Every value in them belongs to the draw at its position.

Each group is a dict by site. Draws have one leading axis; the export splits it into chains.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.model.spec import Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.carrying import Lasting
from ppl_its.posterior.predictive import Arrays
from ppl_its.problem import Problem, limits
from ppl_its.runtime.mapping import gathered

if TYPE_CHECKING:
    from ppl_its.posterior.result import Posterior

PRIOR_DRAWS = 1000
# Past this many numbers in a group (200 MB), the pointwise groups are made only on request.
HUGE = 25_000_000
# Across tasks, the errors are standardised noise, and the two others give β and λ.
_HIDDEN_IN_TASKS = ("error", "shared_error", "signal", "surplus")

_ON_REQUEST = (
    "log_likelihood and the predictive groups are left out; to_arviz(pointwise=True) makes them."
)
_COUNTED = (
    "The decisions are too many to write out, so constant_data has each row's count, and "
    "log_likelihood and the predictive groups are left out."
)
_NO_BELIEFS = "The sampler gave no beliefs, so the choices have no pointwise groups."
_NO_ERRORS = (
    "The draws of each belief's error were too many to keep, so the choices have no pointwise "
    "groups; fit with fewer draws."
)


class Groups(NamedTuple):
    arrays: dict[str, Arrays]  # by group and by site
    notes: list[str]  # on what they leave out
    problem: Problem  # with the rows that they have


def groups_of_fit(posterior: "Posterior", wanted: bool | None) -> Groups:
    """`wanted` says whether to make the pointwise groups. None leaves that to their size."""
    target = posterior.target
    draws = posterior.draws
    stats = {"sample_stats": _of_the_kept_draws(posterior.stats)}
    if not draws.keys() >= set(target.inferred):
        note = "The draws lack some sites, so they have no other groups."
        shown = {"posterior": _with_arm_means(posterior.problem, target, draws)}
        return Groups(shown | stats, [note], posterior.problem)

    problem, reason = _pointwise_rows(posterior, wanted)
    notes = _about_the_density(problem, target)
    if reason is None:
        draws, doubts = posterior.complete_draws
        notes += doubts
    rng = np.random.default_rng(posterior.seed)
    groups = {"posterior": _shown(problem, target, draws), **stats}
    groups["log_prior"] = _top_level(gathered(predictive.mapped(_prior_terms, None, draws, target)))
    groups["observed_data"] = _typed(target, target.observed(problem))
    try:
        count = min(len(draws["theta"]), PRIOR_DRAWS)
        prior = predictive.completed(target, {}, rng, count, sites={*draws, "belief"})
        prior = {name: x for name, x in prior.items() if x.size}
        groups["prior"] = _shown(problem, target, prior)
    except NotImplementedError:
        prior = None
        notes.append("The prior cannot be sampled, so there are no prior groups.")
    if reason is not None:
        return Groups(groups, [*notes, reason], problem)

    if problem.decisions.num_rows and not (target.is_whole or target.predicts_choices(draws)):
        notes.append(_NO_BELIEFS if problem.tasks is None else _NO_ERRORS)
    data = (problem.decisions, problem.rows)
    try:
        terms, replicas = predictive.predictions(target, draws, *data, rng)
    except NotImplementedError:
        groups["log_likelihood"] = predictive.predictions(target, draws, *data).log_likelihoods
        notes.append("The observed sites cannot be sampled, so there are no predictive groups.")
        return Groups(groups, notes, problem)
    groups["log_likelihood"] = terms
    groups["posterior_predictive"] = _typed(target, replicas)
    if prior is not None:
        replicas = predictive.predictions(target, prior, *data, rng).replicas
        groups["prior_predictive"] = _typed(target, replicas)
    return Groups(groups, notes, problem)


def _of_the_kept_draws(stats: Arrays) -> Arrays:
    """A weighted sampler's statistics are those of the draws as it made them, before resampling."""
    if "source_draw" in stats:
        source = stats["source_draw"]
        stats = {name: np.take_along_axis(x, source, 1) for name, x in stats.items()}
        stats["source_draw"] = source
    return {name: x.ravel() for name, x in stats.items()}


def _pointwise_rows(posterior: "Posterior", wanted: bool | None) -> tuple[Problem, str | None]:
    """The problem with a row for each observation, and any reason not to make pointwise groups."""
    problem, target = posterior.problem, posterior.target
    try:
        written = problem.written_out()
    except InputError:
        if wanted:
            raise
        return problem, _COUNTED

    def size(problem: Problem) -> int:
        return sum(x.size for x in target.observed(problem).values())

    if size(written) != size(problem):  # A whole model may keep the rows as it was given them.
        problem = written
    count = len(posterior.values)
    if wanted:
        what = "draws × rows in a pointwise group"
        advice = "fit with fewer draws, or a sample of the log"
        limits.within(count * size(problem), 2 * limits.MAX_CELLS, what, advice)
    elif wanted is not None or count * size(problem) > HUGE:
        return problem, _ON_REQUEST
    elif count * len(problem.decisions.sets()[0]) * problem.width > 20 * HUGE:
        return problem, _ON_REQUEST  # They would be slow to make.
    return problem, None


def _about_the_density(problem: Problem, target: Target) -> list[str]:
    notes = []
    if target.has_factors:
        notes.append("The model's factors are in the posterior, and in no other group.")
    if (more := round(float(target.rewards.count)) - problem.rows.size) > 0:
        notes.append(f"{more:,} more rewards are in the posterior, but were not kept row by row.")
    return notes


def _shown(problem: Problem, target: Target, draws: Arrays) -> Arrays:
    """The sites as a user reads them."""
    draws = _with_arm_means(problem, target, draws)
    if target.is_whole:
        return draws
    if problem.tasks is None:
        # Beliefs at λ = 0 stand apart, since they are there only beside the pointwise groups.
        return draws | {"blind_belief": draws["belief"]} if "belief" in draws else draws
    if target.model.has_habits:
        draws = draws | {"lean": np.asarray(Lasting.of(target, draws).leans)}
    return {name: x for name, x in draws.items() if name not in _HIDDEN_IN_TASKS}


def _with_arm_means(problem: Problem, target: Target, draws: Arrays) -> Arrays:
    """With the arms' mean rewards, where they differ from θ."""
    bandit = problem.bandit
    values = Values(target, draws)
    if "arm_mean" in draws or bandit.options is None:
        return draws
    if len(values) * problem.num_tasks * len(bandit.options) > HUGE:
        return draws
    means = values.means(bandit.options)
    is_theta = bandit.is_independent and np.array_equal(means, values.theta)
    return draws if is_theta else draws | {"arm_mean": means}


def _typed(target: Target, data: Arrays) -> Arrays:
    """With clicks and counts as whole numbers."""
    family = target.model.family
    if "rewards" in data and family.is_whole and not target.is_whole:
        return data | {"rewards": data["rewards"].astype(np.int32 if family.is_rate else int)}
    return data


def _prior_terms(_: None, sample: Sample, target: Target) -> Sample:
    return target.prior_terms(sample)


def _top_level(terms: dict[str, Float[np.ndarray, "n ... 2"]]) -> Arrays:
    """The log priors that depend on no other site, from `prior_terms` at each draw.

    Prior sensitivity raises `log_prior` to a power. Doing that to the lower levels of a hierarchy
    too would change the model and not its prior (Kallioinen et al. 2024).
    """
    found = {}
    for name, x in terms.items():
        density, mark = x[..., 0], x[..., 1]
        is_top = np.isfinite(mark).all(0) & (mark == mark[:1]).all(0)
        if is_top.any():
            found[name] = np.where(is_top, density, 0.0)
    return found
