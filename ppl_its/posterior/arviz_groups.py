"""The arrays behind ArviZ's groups, for the package's program and for a user's whole model.

Each group is a dict by site. Draws have one leading axis; the export splits it into chains.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, random

from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence, observed_sites, trace_sites
from ppl_its.model import running
from ppl_its.model.handlers import prior_terms
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.lapse_cases import summed_out
from ppl_its.posterior.predictive import gathered, over_draws
from ppl_its.posterior.uninformative_experts import with_blind_beliefs
from ppl_its.problem import Problem, limits
from ppl_its.runtime.seeds import as_key, key_words

Arrays = dict[str, np.ndarray]
Groups = dict[str, Arrays]

PRIOR_DRAWS = 1000
# Past this many numbers in a group (200 MB), the pointwise groups are made only on request.
HUGE = 25_000_000
_ON_REQUEST = (
    "log_likelihood and the predictive groups are left out; to_arviz(pointwise=True) makes them."
)
_COUNTED = (
    "The decisions are too many to write out, so constant_data has each row's count, and "
    "log_likelihood and the predictive groups are left out."
)


def program_groups(
    problem: Problem, evidence: Evidence, samples: Arrays, wanted: bool | None, seed: int
) -> tuple[Groups, list[str]]:
    """The groups beside the posterior, and notes on what they leave out."""
    model, rng = evidence.model, np.random.default_rng(seed)
    total, notes, rows = len(samples["theta"]), [], problem.rows
    needed = {name: samples[name] for name in ("theta", *model.inferred)}
    groups = {
        "prior": predictive.prior_draws(model, rng, min(total, PRIOR_DRAWS)),
        "log_prior": _top_level(gathered(over_draws(_prior_terms, None, needed, model))),
        "observed_data": {},
    }
    observed = groups["observed_data"]
    if any(map(len, problem.chosen)):
        observed["choices"] = np.concatenate(problem.chosen)
    if len(rows.arms):
        kind = np.int32 if model.family.is_rate else int if model.family.is_whole else float
        observed["rewards"] = rows.rewards.astype(kind)
    if (more := round(float(evidence.rewards.count)) - rows.size) > 0:
        notes.append(f"{more:,} more rewards are in the posterior, but were not kept row by row.")
    slow = total * evidence.choices.counts.size > 20 * HUGE
    if not _make_pointwise(wanted, total, observed, slow=slow):
        return groups, [*notes, _COUNTED if problem.is_counted else _ON_REQUEST]
    if "choices" in observed and "belief" not in samples:
        notes.append("The sampler gave no beliefs, so the choices have no pointwise groups.")
    counted = count_choices(problem)

    def pointwise(draws: Arrays) -> tuple[Arrays, ...]:
        found = {}
        if "choices" in observed and "belief" in draws:
            found["choices"] = predictive.choices(model, counted, observed["choices"], draws, rng)
        if "rewards" in observed:
            found["rewards"] = predictive.rewards(model, problem.bandit, rows, draws, rng)
        return tuple({name: both[at] for name, both in found.items()} for at in range(2))

    if "choices" in observed:
        samples, doubts = with_blind_beliefs(problem, model, samples, seed)
        notes += doubts
    groups["log_likelihood"], groups["posterior_predictive"] = pointwise(samples)
    if "lapse" in samples and "choices" in groups["log_likelihood"]:
        groups["log_likelihood"] |= summed_out(
            problem, groups["log_likelihood"]["choices"], samples["lapse"], rng
        )
    groups["prior_predictive"] = pointwise(groups["prior"])[1]
    return groups, notes


def _prior_terms(_: None, sample: Sample, model: ModelSpec) -> Sample:
    return running.prior_terms(model, sample)


def _top_level(terms: Arrays) -> Arrays:
    """The log priors that depend on no other site, from `prior_terms` at each draw.

    Prior sensitivity raises `log_prior` to a power. Doing that to the lower levels of a hierarchy
    too would change the model and not its prior (Kallioinen et al. 2024).
    """
    found = {}
    for name, x in terms.items():
        present = np.isfinite(x[..., 1]).all(0)
        top = present & (x[..., 1] == x[:1, ..., 1]).all(0)
        if top.any():
            found[name] = np.where(top, x[..., 0], 0.0)
    return found


def own_model_groups(
    evidence: ModelEvidence, samples: Arrays, wanted: bool | None, seed: int
) -> tuple[Groups, list[str]]:
    """The same for a user's model, by tracing it."""
    total, notes, function = len(samples["theta"]), [], evidence.whole.function
    if evidence.whole.has_factors:
        notes.append("The model's factors are in the posterior, and in no other group.")
    observed = dict(evidence.whole.observed)
    rows = _make_pointwise(wanted, total, observed)
    notes += [_ON_REQUEST] * (not rows)
    words = key_words(np.random.default_rng(seed), total)
    cells = 1 + rows * evidence.dim * sum(x.size for x in observed.values())

    def traced(replicate: bool, draws: tuple) -> Any:
        return gathered(over_draws(_model_groups, (function, rows, replicate), draws, cells=cells))

    try:
        found = traced(True, (words, samples))
    except NotImplementedError:
        found = traced(False, (words, samples))
        notes.append("The observed sites cannot be sampled, so there are no predictive groups.")
    groups = {
        "observed_data": observed,
        "log_prior": _top_level(found["log_prior"]),
        "log_likelihood": found["log_likelihood"],
        "posterior_predictive": found["replica"],
    }
    try:
        prior = traced(bool(found["replica"]), (words[:PRIOR_DRAWS], {}))
    except NotImplementedError:
        return groups, [*notes, "The prior cannot be sampled, so there are no prior groups."]
    return groups | {"prior": prior["sites"], "prior_predictive": prior["replica"]}, notes


def _model_groups(
    settings: tuple[Callable[[], None], bool, bool], draw: tuple[Array, Sample]
) -> Any:
    """At one draw of a user's model. Sites that the draw lacks come from the prior."""
    (function, rows, replicate), key = settings, as_key(draw[0])
    sites = trace_sites(function, draw[1], random.fold_in(key, 0))
    found: dict[str, Sample] = {"sites": {}, "log_prior": {}, "log_likelihood": {}, "replica": {}}
    for name, site in sites.items():
        if not site.get("is_observed"):
            found["sites"][name] = site["value"]
            # The beliefs' errors are standard normal only because they were standardised.
            if site["type"] == "sample" and not re.fullmatch(r"error_\d+|shared_error", name):
                found["log_prior"][name] = prior_terms(site)
    for number, (name, site) in enumerate(observed_sites(sites).items() if rows else (), 1):
        density = found["log_likelihood"][name] = site["fn"].log_prob(site["value"])
        if replicate:
            expanded = site["fn"].expand(density.shape)
            found["replica"][name] = expanded.sample(random.fold_in(key, number))
    return found


def _make_pointwise(wanted: bool | None, draws: int, observed: Arrays, slow: bool = False) -> bool:
    cells = draws * sum(x.size for x in observed.values())
    if wanted:
        advice = "fit with fewer draws, or a sample of the log"
        limits.within(cells, 2 * limits.MAX_CELLS, "draws × rows in a pointwise group", advice)
    return (cells <= HUGE and not slow) if wanted is None else bool(wanted)
