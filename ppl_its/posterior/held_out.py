"""How well a fit predicts choices and rewards that it has not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import logsumexp

from ppl_its.errors import InputError
from ppl_its.inference.fast.building import build_evidence
from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.io import Log, read_log, read_with
from ppl_its.io.other_logs import as_demos
from ppl_its.model import running
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.tables import slices, spread
from ppl_its.posterior.uninformative_experts import with_blind_beliefs
from ppl_its.problem import Demonstrations, Expert, Problem, Rows
from ppl_its.problem.names import POLICY
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.seeds import as_key, key_words

Arrays = dict[str, np.ndarray]
# A log with very many different choice sets is scored with fewer draws.
_WORK, _FEWEST_DRAWS = 200_000_000, 400


def log_predictive(
    fitted: Problem,
    model: ModelSpec,
    samples: Arrays,
    seed: int,
    log: Any,
    expert: Expert | Mapping[str, Expert] | None,
) -> pd.DataFrame:
    """See `Posterior.log_predictive`. `samples` are draws (n, ...) of the fit."""
    places = None
    if not isinstance(log, Demonstrations | list | tuple):
        if not isinstance(log, Log):
            encoding = getattr(fitted.bandit, "encoding", None)
            log = read_log(log) if encoding is None else read_with(encoding, log)
        log, places = as_demos(log, fitted, expert)
    elif expert is not None:
        raise InputError("Demonstrations have an expert of their own; leave out expert=")
    new = Problem.of(fitted.bandit, log)
    if not any(map(len, new.demos)):
        raise InputError("the log has no decisions to predict")
    choices = _choices(fitted, model, samples, seed, new)
    rewards = np.concatenate([x.rewards for x in new.demos])
    rewards[~np.isnan(rewards)] = _rewards(model, samples, new)
    labels = [np.arange(len(x)) if x.rows is None else x.rows for x in new.demos]
    table = pd.DataFrame({"choice": choices, "reward": rewards}, np.concatenate(labels))
    if new.is_counted:
        counts = np.concatenate([x.repeats for x in new.demos])
        table = table.mul(counts, axis=0).assign(count=counts)
    return table if places is None else table.iloc[np.argsort(places)]


def _rewards(model: ModelSpec, samples: Arrays, new: Problem) -> np.ndarray:
    count, found = len(samples["theta"]), np.empty(len(new.rows.arms))
    for part in slices(len(found), count):
        rows = Rows._make(None if column is None else column[part] for column in new.rows)
        each = predictive.rewards(model, new.bandit, rows, samples, None).log_likelihood
        found[part] = logsumexp(each, axis=0) - np.log(count)
    return found


def _choices(
    fitted: Problem, model: ModelSpec, samples: Arrays, seed: int, new: Problem
) -> np.ndarray:
    if fitted.demos and "belief" not in samples:
        raise InputError("this sampler gave no beliefs to predict choices from; use sampler='nuts'")
    samples = with_blind_beliefs(fitted, model, samples, seed)[0]
    everyone = Problem.of(fitted.bandit, _after(fitted, new))
    choices, places = count_choices(everyone)
    kept = spread(len(samples["theta"]), max(_FEWEST_DRAWS, _WORK // choices.counts.size))
    samples = {name: x[kept] for name, x in samples.items()}
    model = build_evidence(everyone).model
    if len(everyone.demos) > len(fitted.demos):
        draws = samples, key_words(np.random.default_rng(seed), len(kept))
        cells = model.dim * (1 + model.num_experts)
        pieces = predictive.over_draws(_with_newcomers, None, draws, model, cells=cells)
        samples = _like_their_peers(fitted, everyone, model, predictive.gathered(pieces))
    total = np.array(-np.inf)
    for piece in predictive.choice_tables(model, choices, samples):
        total = np.logaddexp(total, logsumexp(piece, axis=0))
    found = {
        name: np.where(name == POLICY, np.nan, total[at, arms] - np.log(len(kept)))
        for name, at, arms in zip(everyone.expert_names, places, everyone.chosen, strict=True)
    }
    return np.concatenate([found[name] for name in new.expert_names])


def _after(fitted: Problem, new: Problem) -> Sequence[Demonstrations]:
    """The new decisions: those of each fitted expert in turn, and then the newcomers'."""
    logs = dict(zip(new.expert_names, new.demos, strict=True))
    known = [
        replace(logs.pop(name, Demonstrations([])), name=name, expert=expert)
        for name, expert in zip(fitted.expert_names, fitted.experts, strict=True)
    ]
    if estimated := [name for name, x in logs.items() if isinstance(x.expert.beta, str)]:
        raise InputError(
            f"beta for {estimated[0]!r} would be estimated from the very choices that are to be "
            "predicted; give a number or a prior, or leave it out"
        )
    return [*known, *(replace(log, name=name) for name, log in logs.items())]


def _with_newcomers(_: None, draw: tuple[Sample, Any], model: ModelSpec) -> Sample:
    """A posterior draw, with further experts and groups from their prior given that draw."""
    sample, words = draw

    def completed(drawn: Sample) -> Sample:
        known = {name: (x, sample[name]) for name, x in drawn.items() if name in sample}
        return drawn | {k: x.at[: len(y)].set(y) if x.ndim else y for k, (x, y) in known.items()}

    # A new group's error comes first, since its members' priors depend on it.
    first, second = jax.random.split(as_key(words))
    groups = completed(running.draw_prior(model, first))
    common = {name: x for name, x in groups.items() if name not in _personal(model)}
    return completed(running.draw_prior(model, second, common))


def _like_their_peers(
    fitted: Problem, everyone: Problem, model: ModelSpec, samples: Arrays
) -> Arrays:
    """Let a pooled newcomer be like each of J fitted peers with the chance 1 / (J + 1).

    The model's population has a fixed spread, and errors that are independent between arms, so it
    cannot learn how a real crowd varies. The peers show that. This is the predictive rule of a
    Dirichlet process (Blackwell and MacQueen 1973), with that population as its base.
    """
    kinds, draws = list(map(describe_expert, everyone.experts)), np.arange(len(samples["theta"]))
    turns = np.random.default_rng(0).permutation(max(len(draws), len(kinds)))[draws]
    for j in range(len(fitted.demos), len(kinds)):
        if everyone.experts[j].bias is None:
            peers = [
                at for at, log in enumerate(fitted.demos) if len(log) and kinds[at] == kinds[j]
            ]
            like = np.array([*peers, j])[turns % (len(peers) + 1)]
            for name in _personal(model) & samples.keys():
                samples[name][:, j] = samples[name][draws, like]
    return samples


def _personal(model: ModelSpec) -> set[str]:
    """The sites that have a row for each expert."""
    return {name for cohort in model.experts for name in cohort.sites}
