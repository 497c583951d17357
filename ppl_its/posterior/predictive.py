"""A target's predictions at many draws: each row's log-likelihood, and a replica of it.

Draws have one leading axis, and so does every result.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_of
from ppl_its.model import priors
from ppl_its.model.spec import Sample
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.problem import Decisions, Expert, Problem, Rows
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.mapping import gathered, over_draws
from ppl_its.runtime.seeds import as_key, key_words
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.registry import resolve

Arrays: TypeAlias = dict[str, np.ndarray]

# Pieces have at most so many draws, so that one program serves any number of draws above that.
_PIECE = 256
_BLIND_CHAINS = 4


class Predictions(NamedTuple):
    """By observed site, each (draws, rows)."""

    log_likelihoods: Arrays
    replicas: Arrays


class ChoiceTables(NamedTuple):
    """Each option's log chance, for each distinct set of options that a belief met."""

    pieces: Iterator[Float[np.ndarray, "draws S K"] | None]  # None if the model does not say
    set_of: Int[np.ndarray, " N"]  # each decision's


class CompleteDraws(NamedTuple):
    draws: Arrays
    doubts: list[str]


def mapped(
    function: Callable[..., PyTree],
    static: Hashable,
    draws: object,
    target: Target,
    *constants: object,
    cells: int = 0,
) -> Iterator[PyTree]:
    """`over_draws` of a function that runs the target's model, and needs `cells` numbers more."""
    model = target.model
    cells += model.dim * (model.num_tasks + len(model.beliefs.expert) + 1)
    return over_draws(function, static, draws, target, *constants, cells=cells, most=_PIECE)


def completed(
    target: Target,
    draws: Mapping[str, np.ndarray],
    rng: np.random.Generator,
    count: int,
    sites: Collection[str] | None = None,
) -> Arrays:
    """`count` draws, with whatever they lack drawn from the model. Only these `sites` are kept."""
    kept = None if sites is None else tuple(sorted(sites))
    return gathered(mapped(_completed, kept, (key_words(rng, count), dict(draws)), target))


def _completed(sites: tuple[str, ...] | None, draw: tuple[Array, Sample], target: Target) -> Sample:
    words, sample = draw
    found = target.completed(as_key(words), sample)
    return {name: x for name, x in found.items() if sites is None or name in sites}


def choice_tables(
    target: Target, draws: Mapping[str, np.ndarray], decisions: Decisions
) -> ChoiceTables:
    first, set_of = decisions.sets()
    # A user's whole model may tell apart decisions that look alike here.
    if target.is_whole or len(first) == decisions.num_rows:
        sets = decisions
        set_of = np.arange(decisions.num_rows)
    else:
        sets = decisions.take(first)
    pieces = mapped(_chances, None, dict(draws), target, sets, cells=_cells(sets, None))
    return ChoiceTables(pieces, set_of)


def _chances(_: None, sample: Sample, target: Target, decisions: Decisions) -> Array | None:
    return target.chances(sample, decisions)


def predictions(
    target: Target,
    draws: Mapping[str, np.ndarray],
    decisions: Decisions | None,
    pulls: Rows | None,
    rng: np.random.Generator | None = None,
) -> Predictions:
    """Without `rng` there are no replicas. Those of choices are indices of arms."""
    if target.is_whole:
        return gathered(row_by_row(target, draws, decisions, pulls, rng))
    found = Predictions({}, {})
    if pulls is not None and len(pulls.arms):
        found = gathered(row_by_row(target, draws, None, pulls, rng))
    if decisions is None or not (decisions.num_rows and target.predicts_choices(draws)):
        return found

    # Most logs have far fewer sets of options than rows, so the model runs on the sets.
    pieces, set_of = choice_tables(target, draws, decisions)
    shape = (len(draws["theta"]), decisions.num_rows)
    terms = np.empty(shape)
    picks = np.empty(shape, np.int32)
    tables = (table for piece in pieces if piece is not None for table in piece)
    for draw, table in enumerate(tables):
        terms[draw] = table[set_of, decisions.choice]
        if rng is not None:
            picks[draw] = pick(table, set_of, rng)
    drawn = {} if rng is None else {"choices": picks}
    return Predictions({"choices": terms} | found.log_likelihoods, drawn | found.replicas)


def row_by_row(
    target: Target,
    draws: Mapping[str, np.ndarray],
    decisions: Decisions | None,
    pulls: Rows | None,
    rng: np.random.Generator | None = None,
) -> Iterator[Predictions]:
    """`predictions`, for some of the draws at a time."""
    words = None if rng is None else key_words(rng, len(draws["theta"]))
    cells = _cells(decisions, pulls)
    pieces = mapped(_predictions, None, (words, dict(draws)), target, decisions, pulls, cells=cells)
    return map(Predictions._make, pieces)


def _predictions(
    _: None,
    draw: tuple[Array | None, Sample],
    target: Target,
    decisions: Decisions | None,
    pulls: Rows | None,
) -> tuple[Sample, Sample]:
    words, sample = draw
    drawn = {} if words is None else target.replicate(as_key(words), sample, decisions, pulls)
    return target.pointwise(sample, decisions, pulls), drawn


def _cells(decisions: Decisions | None, pulls: Rows | None) -> int:
    cells = 0
    if decisions is not None:
        dim = 1 if isinstance(decisions.options, Diagonal) else decisions.options.shape[-1]
        cells += decisions.num_rows * decisions.width * dim
    if pulls is not None:
        cells += len(pulls.arms) if pulls.features is None else pulls.features.size
    return cells


def pick(
    table: Float[np.ndarray, "S K"], set_of: Int[np.ndarray, " N"], rng: np.random.Generator
) -> Int[np.ndarray, " N"]:
    """An option for each decision, from the log chances of its set."""
    sums = np.exp(table).cumsum(1)
    # Set s covers the stretch from s to exactly s + 1, so that one search serves all the sets.
    steps = (sums / sums[:, -1:] + np.arange(len(table))[:, None]).ravel()
    levels = np.minimum(set_of + rng.random(len(set_of)), np.nextafter(set_of + 1.0, 0))
    return steps.searchsorted(levels, side="right") - set_of * table.shape[1]


@float64
def with_blind_beliefs(problem: Problem, target: Target, draws: Arrays, seed: int) -> CompleteDraws:
    """With the beliefs of the experts whose λ is 0, and the parameters of their choice rules.

    Those say nothing about θ, so a fit leaves such an expert's choices out. The expert still holds
    a belief and chooses by it, which is what makes λ = 0 a sound null model. It is sampled here,
    given those choices alone. Since it is independent of θ, each new draw completes one of the fit.
    """
    model = target.model
    (blind,) = np.nonzero(np.asarray(model.fixed.lam) == 0)
    # A whole model samples such beliefs itself, and across tasks they are integrated out.
    if target.is_whole or model.num_tasks or not len(blind) or "belief" not in draws:
        return CompleteDraws(draws, [])
    filled = {name: x.copy() for name, x in draws.items()}
    experts = [problem.experts[j] for j in blind]
    if all(x.beta == 0 and not x.lapses and x.choice is None for x in experts):
        filled["belief"][:, blind] = 0.0  # No choice reads them.
        return CompleteDraws(filled, [])

    if not model.is_linear:
        return CompleteDraws(draws, ["The choices at lam = 0 are predicted from a belief of 0."])

    count = len(draws["theta"])
    nuts = resolve("nuts")
    alone = _of_the_blind(problem, target, blind)
    num_draws = max(1000, -(-count // _BLIND_CHAINS))
    own, stats = run_chains(
        nuts, target_of(alone), num_draws=num_draws, num_chains=_BLIND_CHAINS, seed=seed
    )
    for name in own.keys() & draws.keys() - {"theta", *model.shared.centres}:
        filled[name][:, blind] = own[name].reshape(-1, *own[name].shape[2:])[:count]
    beta = np.where(model.has("beta"), draws.get("beta", 1.0), model.fixed.beta)[..., blind]
    filled["belief"][:, blind] /= np.where(beta == 0, 1.0, beta)[..., None]
    problems = diagnose(nuts, own, stats, alone).problems
    return CompleteDraws(filled, [f"In the beliefs at lam = 0: {text}" for text in problems])


def _of_the_blind(problem: Problem, target: Target, blind: Int[np.ndarray, " B"]) -> Problem:
    """Their choices alone, with θ pinned at 0 and β = 1, so that each belief is their β ϑ."""
    model = target.model
    variances = model.option_variances[:, 0]
    sizes = np.array(priors.blind_scale(np.ones(len(blind)), np.asarray(variances)[blind]))
    demos = []
    for j, size in zip(blind, sizes, strict=True):
        log = problem.demos[j]
        root = size * np.asarray(model.belief_root[j])
        cov = root @ root.T
        expert = Expert(
            beta=float(log.expert.beta != 0),
            lam=1,
            belief_cov=cov,
            lapse=log.expert.lapse,
            choice=log.expert.choice,
        )
        demos.append(replace(log, rewards=None, expert=expert, name=problem.expert_names[j]))
    bandit = problem.bandit.replace(blocks=None, noise_spread=0.0).replace(
        prior=None, prior_mean=0.0, prior_cov=cov, prior_scale=1e-4, reward="gaussian", noise_sd=1.0
    )
    return Problem.of(bandit, demos)
