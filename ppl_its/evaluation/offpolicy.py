"""`evaluate`: what a policy would have earned on a log's decisions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.evaluation import option_values, target_policy
from ppl_its.evaluation.estimators import Scored, estimates
from ppl_its.evaluation.overlap import about_overlap
from ppl_its.evaluation.target_policy import Policy, TargetPolicy
from ppl_its.evaluation.usable_rows import usable_rows
from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.io import Log, read_log, read_with
from ppl_its.io.formats import Source
from ppl_its.model.arm_values import Values
from ppl_its.posterior import predictive, tables
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.task_export import pointwise_groups
from ppl_its.posterior.task_result import TaskPosterior
from ppl_its.problem import Bandit, Demonstrations, checks, limits
from ppl_its.problem.bandit import noise_ratios
from ppl_its.problem.names import POLICY
from ppl_its.runtime.progress import Progress
from ppl_its.runtime.text import counted, quoted, worded
from ppl_its.samplers.contract import Sampler

_DRAWS, _FEWEST_DRAWS = 1000, 100


@dataclass(frozen=True)
class Evaluation:
    """Both tables of `evaluate`."""

    values: pd.DataFrame
    lifts: pd.DataFrame
    notes: list[str]
    doubts: list[str]


def evaluate(
    log: Log | Source,
    policy: Policy,
    *,
    seed: int = 0,
    interval: float = 0.9,
    lift: bool = False,
    folds: int = 5,
    posterior: Posterior | None = None,
    sampler: str | Sampler = "nuts",
    num_draws: int = 1000,
    num_chains: int = 4,
    progress: Progress = None,
) -> pd.DataFrame:
    """Estimate the mean reward that a policy would earn on decisions like those of a log.

    For a log of costs it is the mean cost, and a good policy's lift is below 0.

    The rows are `logged`, `model`, `ips`, `snips` and `dr`, and the columns `value`, `low`, `high`
    and `ess`. `attrs["notes"]` says what was assumed. Every reason to doubt the table raises an
    `InferenceWarning`. Where the log has no propensities the expert model supplies them, and
    experts who knew more than the log's columns show will then bias every estimate.

    Args:
        log: from `read_log`; or a table that needs no options, or is laid out as the policy's was.
        policy: an arm's name, chances of shape (N, K) in the order of `log.arms`, a `Posterior`, an
            `Agent`, or "informed": what this log teaches, judged on rows that it was not fitted to.
        interval: the intervals' chance.
        lift: whether to give differences from the logged value, with intervals of their own.
        folds: for "informed", the parts that are left out in turn. Each costs a fit of one chain.
        posterior: a fit to `log.demos()`, to serve as the model. By default one is made.
        sampler: with the remaining options as for `fit`.
    """
    if not isinstance(log, Log):
        encoding = target_policy.encoding_of(policy)
        log = read_log(log) if encoding is None else read_with(encoding, log)
    bandit, demos = log.bandit(), log.demos()
    if posterior is not None:
        option_values.check_fitted_to(log, posterior)
        bandit, demos = posterior.problem.bandit, list(posterior.problem.demos)
    settings: dict[str, Any] = {"sampler": sampler, "seed": seed, "progress": progress}
    settings |= {"num_draws": num_draws, "num_chains": num_chains}
    found = evaluation(log, policy, bandit, demos, posterior, interval, folds, settings)
    for doubt in found.doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=2)
    table = found.lifts if lift else found.values
    table.attrs["notes"] = found.notes
    return table


def evaluation(
    log: Log,
    policy: Policy,
    bandit: Bandit,
    demos: Sequence[Demonstrations],
    posterior: Posterior | None,
    interval: float,
    folds: int,
    settings: dict[str, Any],
) -> Evaluation:
    """`settings` are keywords of `fit`. This does not warn."""
    level = tables.ends(interval)[1]
    checks.integer(folds, "folds", minimum=2)
    checks.integer(settings["seed"], "seed", minimum=0)
    limits.within(len(log) * len(log.arms), limits.MAX_CELLS, "decisions × arms", "use fewer rows")
    usable = usable_rows(log)
    target = (
        None if target_policy.is_informed(log, policy) else target_policy.target_of(log, policy)
    )
    log, rows = usable.log, usable.rows
    if usable.withheld:  # A model that has seen those rewards is as wrong as their mean.
        pairs = zip(demos, log.demos(), strict=True)
        demos, posterior = [replace(x, rewards=fair.rewards) for x, fair in pairs], None

    def fitted(some: Sequence[Demonstrations], **changes: Any) -> Posterior:
        return fit_quietly(bandit, list(some), **settings | changes)

    if target is None:
        target = target_policy.cross_fitted(
            log, bandit, demos, folds, settings["seed"], lambda some: fitted(some, num_chains=1)
        )
    doubts = usable.doubts + target.doubts
    # A fit of many tasks keeps the beliefs, which give the propensities, only if it is asked to.
    needs = len(log.tasks) > 1 and np.isnan(log.decisions.propensities[rows]).any()
    if needs and isinstance(posterior, TaskPosterior) and not posterior.target.has_errors:
        posterior = None
    if posterior is None:
        posterior = fitted(demos, **{"keeps_errors": True} if needs else {})
        doubts += posterior.diagnostics.problems
    scored = _scored(log, rows, target, posterior, doubts)
    values, lifts = (estimates(scored, level, lift=lift) for lift in (False, True))
    if (family := posterior.values.family).is_rate:
        least, most = family.mean(np.array([-np.inf, np.inf]))
        values["low"] = values.low.clip(values.value.clip(None, least))
        values["high"] = values.high.clip(None, values.value.clip(most))
    doubts += about_overlap(log, rows, target.chances[rows], scored.weights.mean(0))
    notes = usable.notes + _notes(log, rows, policy, folds)
    notes, doubts = (
        [worded(x, log.costs) for x in each] for each in (notes, doubts + _about_gaps(log))
    )
    return Evaluation(values, lifts, notes, doubts)


def _scored(
    log: Log, rows: np.ndarray, target: TargetPolicy, posterior: Posterior, doubts: list[str]
) -> Scored:
    data, bandit = log.decisions, posterior.problem.bandit
    most = np.clip(tables.CELLS // len(log), _FEWEST_DRAWS, _DRAWS)
    kept = tables.spread(len(posterior.values), most)
    chances, chosen, draws = target.chances[rows], data.chosen[rows], posterior.values[kept]
    propensities = data.propensities[None, rows]
    if np.isnan(propensities).any():
        modelled = _expert_chances(log, posterior, kept, doubts)[:, rows]
        propensities = np.where(np.isnan(propensities), modelled, propensities)
    weights = chances[range(len(rows)), chosen] / propensities
    features = log.encoding.features(data.options.take(rows))
    taken, direct = np.empty((2, len(draws), len(rows)))
    tasks = option_values.task_positions(posterior, data.take(rows).tasks)
    for part, means in option_values.pieces(draws, bandit, features, draws.means, tasks):
        taken[:, part] = option_values.at_arms(means, chosen[part])
        direct[:, part] = np.einsum("snk,nk->sn", means, chances[part])
    if (idle := ~chances.any(1)).any():
        weights[:, idle], direct[:, idle] = 1.0, taken[:, idle]
        doubts.append(
            f"In {counted(data.counts[rows] @ idle, 'decision')} the policy's arms were not on "
            "offer; there it is taken to choose as the log did."
        )
    noise = _noise(posterior, features, chosen, tasks)
    return Scored(
        data.rewards[rows], weights, taken, direct, noise, target.unsettled, data.counts[rows]
    )


def _expert_chances(
    log: Log, posterior: Posterior, kept: np.ndarray, doubts: list[str]
) -> np.ndarray:
    """(draws, N): the chance of each logged choice, for the expert who made it."""
    problem, evidence = posterior.problem, posterior.target
    order, samples = np.argsort(np.concatenate(log.decisions.by_expert())), posterior.draws
    if isinstance(posterior, TaskPosterior):
        samples = {k: x[kept] for k, x in samples.items()}
        groups = pointwise_groups(problem, posterior.target, samples, 0)
        return np.exp(groups["log_likelihood"]["choices"].clip(-200))[:, order]
    if not isinstance(evidence, Evidence) or "belief" not in posterior.samples:
        raise InputError(
            "the fit has no experts' beliefs to give propensities; use another sampler or model, "
            "or name the logged ones as `propensity_column`"
        )
    samples, more = option_values.with_beliefs(
        posterior, {k: x[kept] for k, x in posterior.draws.items()}
    )
    doubts += more
    counted_choices, rng = count_choices(problem), np.random.default_rng(0)
    chosen = np.concatenate(problem.chosen)
    found = predictive.choices(evidence.model, counted_choices, chosen, samples, rng).log_likelihood
    return np.exp(found.clip(-200))[:, order]


def _noise(
    posterior: Posterior, features: np.ndarray | None, chosen: np.ndarray, tasks: np.ndarray | None
) -> np.ndarray:
    """(N,): the variance of each logged reward, at the posterior's medians."""
    bandit, draws = posterior.problem.bandit, posterior.values
    middle = {
        name: np.median(x, axis=0)
        for name, x in posterior.draws.items()
        if name not in ("belief", "error")
    }
    draw = Values.of(draws.family, {name: x[None] for name, x in middle.items()})
    linear = np.empty(len(chosen))
    for part, values in option_values.pieces(draw, bandit, features, np.asarray, tasks):
        linear[part] = option_values.at_arms(values, chosen[part])[0]
    spread = draw.moments(linear, {"noise_sd": bandit.noise_sd} | middle)[2]
    if (ratios := noise_ratios(bandit, chosen)) is not None:
        spread = spread * ratios
    return np.broadcast_to(np.square(spread), linear.shape)


def _about_gaps(log: Log) -> list[str]:
    """Leaving out the decisions without a reward is harmless only if all arms lose alike."""
    data = log.decisions
    people = data.played & ~data.by_policy
    arms, missing = data.chosen[people], np.isnan(data.rewards[people])
    pulls, lost = (np.bincount(arms, data.counts[people] * x) for x in (1, missing))
    if missing.all() or not missing.any() or (tried := pulls > 0).sum() < 2:
        return []
    rate = lost.sum() / pulls.sum()
    excess = (lost - rate * pulls)[tried] / np.sqrt(rate * (1 - rate) * pulls[tried])
    if chdtrc(tried.sum() - 1, excess @ excess) > 0.001:
        return []
    worst = quoted(log.arms[np.flatnonzero(tried)[excess.argmax()]])
    return [
        f"Rewards are missing more often for some arms, such as {worst}, which biases the weighted "
        "estimates. If a missing reward means 0, give `missing_reward='zero'`."
    ]


def _notes(log: Log, rows: np.ndarray, policy: Policy, folds: int) -> list[str]:
    data, notes = log.decisions, []
    if target_policy.is_informed(log, policy):
        notes.append(
            f"The policy is Thompson sampling from this log. Each of {folds} parts of the log is "
            "played by a fit to the others."
        )
    if (
        isinstance(policy, Posterior)
        and POLICY in data.experts
        and not data.schema.columns["trials"]
    ):
        notes.append(
            "An agent's posterior keeps no rows of its journal, so if it has learned these rewards "
            "the value is too high. The agent itself, as the policy, would know."
        )
    modelled = data.counts[rows] @ np.isnan(data.propensities[rows])
    if logged := data.counts[rows].sum() - modelled:
        notes.append(f"The propensities of {counted(logged, 'decision')} are logged.")
    if modelled:
        notes.append(
            f"The propensities of {counted(modelled, 'decision')} come from the expert model, with "
            "its uncertainty. Experts who knew more than the log's columns show will bias every "
            "estimate, and nothing in the log can reveal that."
        )
    return notes
