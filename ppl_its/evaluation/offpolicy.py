"""`evaluate`: what a policy would have earned on a log's decisions."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import chdtrc

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.evaluation import target_policy
from ppl_its.evaluation.estimators import Scored, balanced, effective_size, estimates, steadied
from ppl_its.evaluation.fits import Fit, at_arms, check_fitted_to, pieces, table_rows
from ppl_its.evaluation.overlap import FEWEST_ROWS, about_overlap
from ppl_its.evaluation.target_policy import Policy, TargetPolicy
from ppl_its.evaluation.usable_rows import Usable, usable_rows
from ppl_its.inference.values import Values
from ppl_its.io import Log, read_log, read_with
from ppl_its.io.formats import Source
from ppl_its.posterior import predictive, tables
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demonstrations, checks, limits
from ppl_its.problem.bandit import noise_ratios
from ppl_its.problem.names import POLICY
from ppl_its.runtime.progress import Progress
from ppl_its.runtime.text import counted, quoted, worded
from ppl_its.samplers.contract import Sampler

_DRAWS = 1000
_FEWEST_DRAWS = 100
# A learner plays a poor arm often only after it has been lucky. To warn at `FEWEST_ROWS` would
# leave just those results without a warning, which are the ones that are too high.
_FEWEST_ADAPTIVE = 3


@dataclass(frozen=True)
class Evaluation:
    """Both tables of `evaluate`."""

    values: pd.DataFrame
    lifts: pd.DataFrame
    notes: list[str]
    doubts: list[str]


class Predicted(NamedTuple):
    """What S draws of a model say of the usable decisions."""

    propensities: Float[np.ndarray, "#S N"]  # one row if they were all logged
    taken: Float[np.ndarray, "S N"]  # the mean reward of the logged arm
    direct: Float[np.ndarray, "S N"]  # that of the policy
    noise: Float[np.ndarray, " N"]  # the variance of each reward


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
    num_draws: int | None = None,
    num_chains: int = 4,
    model: Callable[..., None] | None = None,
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
    if posterior is None:
        bandit, demos = log.bandit(), log.demos()
    else:
        check_fitted_to(log, posterior)
        bandit, demos = posterior.problem.bandit, list(posterior.problem.demos)
        model = model or posterior.target.user_model
    fit = partial(
        fit_quietly,
        sampler=sampler,
        num_draws=num_draws,
        num_chains=num_chains,
        seed=seed,
        model=model,
        progress=progress,
    )
    found = evaluation(log, policy, bandit, demos, fit, seed, posterior, interval, folds)
    for doubt in found.doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=2)
    table = found.lifts if lift else found.values
    table.attrs["notes"] = found.notes
    return table


def evaluation(
    log: Log,
    policy: Policy,
    bandit: Bandit,
    demos: list[Demonstrations],
    fit: Fit,
    seed: int,
    posterior: Posterior | None = None,
    interval: float = 0.9,
    folds: int = 5,
) -> Evaluation:
    """This does not warn."""
    level = tables.ends(interval)[1]
    checks.integer(folds, "folds", minimum=2)
    checks.integer(seed, "seed", minimum=0)
    limits.within(len(log) * len(log.arms), limits.MAX_CELLS, "decisions × arms", "use fewer rows")
    usable = usable_rows(log)
    if usable.withheld:  # A model that has seen those rewards is as wrong as their mean.
        pairs = zip(demos, usable.log.demos(), strict=True)
        demos = [replace(x, rewards=fair.rewards) for x, fair in pairs]
        posterior = None
    if target_policy.is_informed(log, policy):
        target = target_policy.cross_fitted(usable.log, bandit, demos, folds, fit, seed)
    else:
        target = target_policy.target_of(log, policy)
    doubts = usable.doubts + target.doubts
    # A large fit of many tasks keeps the beliefs, which give the propensities, only if asked to.
    needs_beliefs = bool(np.isnan(usable.log.decisions.propensities[usable.rows]).any())
    if needs_beliefs and posterior is not None and posterior.problem.tasks is not None:
        posterior = posterior if posterior.target.predicts_choices(posterior.draws) else None
    if posterior is None:
        posterior = fit(bandit, demos, keeps_errors=needs_beliefs)
        doubts += posterior.diagnostics.problems

    found = judged(usable, target, _predicted(usable, target, posterior, doubts), level)
    values = found.values
    if bandit.family.is_rate:
        least, most = bandit.family.mean(np.array([-np.inf, np.inf]))
        values["low"] = values.low.clip(values.value.clip(None, least))
        values["high"] = values.high.clip(None, values.value.clip(most))
    notes = usable.notes + _notes(usable, policy, folds) + found.notes
    doubts += found.doubts + _about_gaps(usable.log)
    return replace(
        found,
        notes=[worded(note, log.costs) for note in notes],
        doubts=[worded(doubt, log.costs) for doubt in doubts],
    )


def judged(usable: Usable, target: TargetPolicy, predicted: Predicted, level: float) -> Evaluation:
    """The estimates, and what the weights show about them. This needs no fit."""
    data, rows, adaptive = usable.log.decisions, usable.rows, usable.adaptive
    chances, chosen, counts = target.chances[rows], data.chosen[rows], data.counts[rows]
    weights = chances[np.arange(len(rows)), chosen] / predicted.propensities
    overlap = weights.mean(0)
    if len(adaptive):
        made = (chosen[adaptive], chances[adaptive])
        overlap[adaptive] = steadied(overlap[adaptive], *made)
        weights[:, adaptive] = balanced(overlap[adaptive], *made)

    doubts = []
    direct = predicted.direct
    idle = ~chances.any(1)
    if idle.any():
        weights[:, idle] = overlap[idle] = 1.0
        direct = np.where(idle, predicted.taken, direct)
        doubts.append(
            f"In {counted(counts @ idle, 'decision')} the policy's arms were not on offer; there "
            "it is taken to choose as the log did."
        )
    fewest = _FEWEST_ADAPTIVE if len(adaptive) else FEWEST_ROWS
    doubts += about_overlap(usable.log, rows, chances, overlap, fewest)

    notes = []
    if len(adaptive):
        notes.append(
            f"{counted(len(adaptive), 'decision')} came from a policy that was learning, so their "
            "weights are adaptive ones. Those assume that the arms did not change meanwhile."
        )
        size = effective_size(weights.mean(0), counts)
        if size < FEWEST_ROWS:
            notes.append(
                f"The weighted estimates rest on the equivalent of only {size:.1f} rewards, so go "
                "by their intervals."
            )
    scored = Scored(
        data.rewards[rows],
        weights,
        predicted.taken,
        direct,
        predicted.noise,
        counts,
        target.unsettled,
        is_adaptive=bool(len(adaptive)),
    )
    return Evaluation(estimates(scored, level), estimates(scored, level, lift=True), notes, doubts)


def _predicted(
    usable: Usable, target: TargetPolicy, posterior: Posterior, doubts: list[str]
) -> Predicted:
    log, rows = usable.log, usable.rows
    most = np.clip(tables.CELLS // len(log), _FEWEST_DRAWS, _DRAWS)
    kept = tables.spread(len(posterior.values), most)
    places = table_rows(log)[rows]
    propensities = log.decisions.propensities[None, rows]
    if np.isnan(propensities).any():
        modelled = _expert_chances(posterior, kept, places, doubts)
        propensities = np.where(np.isnan(propensities), modelled, propensities)

    draws = posterior.values[kept]
    table = posterior.problem.decisions.take(places)
    chances, chosen = target.chances[rows], log.decisions.chosen[rows]
    taken, direct = np.empty((2, len(draws), len(rows)))
    noise = np.empty(len(rows))
    for part, means in pieces(Values.means, draws, table):
        taken[:, part] = at_arms(means, chosen[part])
        direct[:, part] = np.einsum("snk,nk->sn", means, chances[part])
    for part, spreads in pieces(Values.spreads, draws, table):
        noise[part] = at_arms(np.median(spreads, axis=0, keepdims=True), chosen[part])[0] ** 2
    ratios = noise_ratios(posterior.problem.bandit, chosen)
    return Predicted(propensities, taken, direct, noise if ratios is None else noise * ratios**2)


def _expert_chances(
    posterior: Posterior,
    kept: Int[np.ndarray, " S"],
    rows: Int[np.ndarray, " N"],
    doubts: list[str],
) -> Float[np.ndarray, "S N"]:
    """The chance of the choice in some `rows` of the fit's table, for the expert who made it."""
    complete = posterior.complete_draws
    doubts += complete.doubts
    draws = {name: x[kept] for name, x in complete.draws.items()}
    table = posterior.problem.decisions
    found = predictive.predictions(posterior.target, draws, table, None).log_likelihoods
    if "choices" not in found or found["choices"].shape[1:] != (table.num_rows,):
        raise InputError(
            "the fit has no model of the experts' choices to give propensities; use another "
            "sampler or model, or name the logged ones as `propensity_column`"
        )
    return np.exp(found["choices"][:, rows].clip(-200))


def _about_gaps(log: Log) -> list[str]:
    """Leaving out the decisions without a reward is harmless only if all arms lose alike."""
    data = log.decisions
    people = data.played & ~data.by_policy
    missing = np.isnan(data.rewards[people])
    pulls = np.bincount(data.chosen[people], data.counts[people])
    lost = np.bincount(data.chosen[people], data.counts[people] * missing)
    tried = pulls > 0
    if missing.all() or not missing.any() or tried.sum() < 2:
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


def _notes(usable: Usable, policy: Policy, folds: int) -> list[str]:
    data = usable.log.decisions
    notes = []
    if target_policy.is_informed(usable.log, policy):
        notes.append(
            f"The policy is Thompson sampling from this log. Each of {folds} parts of the log is "
            "played by a fit to the others."
        )
    is_journal = POLICY in data.experts and not data.schema.has_totals
    if is_journal and isinstance(policy, Posterior):
        notes.append(
            "An agent's posterior keeps no rows of its journal, so if it has learned these rewards "
            "the value is too high. The agent itself, as the policy, would know."
        )
    counts = data.counts[usable.rows]
    modelled = counts @ np.isnan(data.propensities[usable.rows])
    if logged := counts.sum() - modelled:
        notes.append(f"The propensities of {counted(logged, 'decision')} are logged.")
    if modelled:
        notes.append(
            f"The propensities of {counted(modelled, 'decision')} come from the expert model, with "
            "its uncertainty. Experts who knew more than the log's columns show will bias every "
            "estimate, and nothing in the log can reveal that."
        )
    return notes
