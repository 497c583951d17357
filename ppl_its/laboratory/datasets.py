"""Data sets that the model draws in the shape of a given problem, and what to test on them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro
from jax import Array, random
from numpyro import handlers

from ppl_its.errors import InputError
from ppl_its.inference.fast.building import build_evidence
from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import no_rewards
from ppl_its.inference.model_target import ModelEvidence, Whole, observed_sites, trace_sites
from ppl_its.model.arm_values import Values
from ppl_its.model.spec import Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.predictive import gathered, over_draws
from ppl_its.posterior.tables import decisions
from ppl_its.problem import Demonstrations, History, Problem, Rows
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.expert import groups_of
from ppl_its.runtime.seeds import as_key, key_words

Sites = dict[str, np.ndarray]


class Template:
    """Keeps a problem's experts, options, history's arms and missing rewards; redraws the rest."""

    def __init__(self, problem: Problem) -> None:
        for name, expert in zip(problem.expert_names, problem.experts, strict=True):
            if isinstance(expert.beta, str):
                raise InputError(
                    f"the beta of {name!r} is {expert.beta!r}, which has no prior to draw data "
                    "from; give a number or a distribution, or leave it out"
                )
        self.problem, self._counted = problem, count_choices(problem)
        self._model, self._decisions = build_evidence(problem).model, decisions(problem)[:1]
        self.example = self.evidence(problem)

    def truths(self, rng: np.random.Generator, count: int) -> Sites:
        return predictive.prior_draws(self._model, rng, count)

    def data(self, rng: np.random.Generator, truth: Sites) -> Problem:
        """The data are the result's `chosen` and `rows`; its logs keep only their options."""
        problem, one = self.problem, {name: x[None] for name, x in truth.items()}
        chosen, arms, start = list(problem.chosen), problem.rows.arms.copy(), 0
        features = None if problem.rows.features is None else problem.rows.features.copy()
        table: Any = self._tables(one)[0] if problem.demos else None
        for j, (log, places) in enumerate(zip(problem.demos, self._counted.places, strict=True)):
            chosen[j] = predictive.pick(table, places, rng)
            kept, options = np.flatnonzero(~np.isnan(log.rewards)), problem.options(j)
            at, start = slice(start, start + len(kept)), start + len(kept)
            arms[at] = pulled = chosen[j][kept]
            if features is not None and len(kept):
                features[at] = options[kept, pulled] if options.ndim == 3 else options[pulled]
        rows = Rows(arms, problem.rows.rewards, features).on(problem.bandit)
        if len(arms):
            replica = predictive.rewards(self._model, problem.bandit, rows, one, rng).replica
            rows = rows._replace(rewards=1.0 * replica[0])
        return replace(problem, chosen=tuple(chosen), rows=rows)

    def as_given(self, data: Problem) -> tuple[list[Demonstrations], History | None]:
        """A data set as a user would give it."""
        names, drawn = data.bandit.names, iter(data.rows.rewards)

        def rewarded(log: Any) -> Any:
            return replace(log, rewards=[x if np.isnan(x) else next(drawn) for x in log.rewards])

        demos = [
            replace(rewarded(log), arms=arms if names is None else [names[at] for at in arms])
            for log, arms in zip(data.demos, data.chosen, strict=True)
        ]
        return demos, None if data.history is None else rewarded(data.history)

    def evidence(self, data: Problem) -> Evidence:
        # Equal pulls are not merged, since the data sets would then differ in shape.
        actions, rewards = data.bandit.options, data.rows
        empty = no_rewards(self._model.family, actions, data.bandit.dim)
        return Evidence(empty.add(rewards, actions), count_choices(data).choices, self._model)

    def quantities(self, data: Problem, truth: Sites, draws: Mapping[str, np.ndarray]) -> Sites:
        """Each test quantity at the truth and then at each of a sampler's draws (n, ...)."""
        model, sites = self._model, _after(truth, draws)
        found = _entries("theta", sites["theta"], theta_labels(data.bandit))
        for name in model.inferred:
            if name in model.shared.centres:
                found |= _entries(name, sites[name])
            elif name != "shared_error":
                owners = [*groups_of(data.experts)] if name == "bias" else data.expert_names
                for j in np.flatnonzero(model.has(name)):
                    label = name if owners[j] is None else f"{name}[{owners[j]!r}]"
                    found |= _entries(label, sites[name][:, j])
        values = Values.of(model.family, sites)
        for options in self._decisions:
            best = np.partition(values.scores(values.linear(options)), -2, axis=1)
            found["best arm's gap"] = best[:, -1] - best[:, -2]

        if any(map(len, data.chosen)):
            # At θ this sees a sampler that ignores the choices even if it gives no belief.
            known = np.broadcast_to(sites["theta"][:, None], (len(values), *truth["belief"].shape))
            found["log p(choices | theta)"] = self._choices(data, sites | {"belief": known})
            # At λ = 0 an expert's belief is not sampled, and at ∞ it may be θ itself.
            lam = np.asarray(model.fixed.lam)
            own = (lam > 0) & (np.isfinite(lam) | model.loading.any(0))
            if "belief" in draws and own.any():
                belief = np.where(own[:, None], sites["belief"], known)
                found["log p(choices | belief)"] = self._choices(data, sites | {"belief": belief})
        if len(data.rows.arms):
            terms = predictive.rewards(model, data.bandit, data.rows, sites, None).log_likelihood
            found["log p(rewards | theta)"] = terms.sum(1)
        return found

    def _tables(self, sites: Sites) -> Any:
        return gathered(predictive.choice_tables(self._model, self._counted.choices, sites))

    def _choices(self, data: Problem, sites: Sites) -> np.ndarray:
        heard = np.repeat(np.asarray(self._model.fixed.lam) > 0, list(map(len, data.chosen)))
        places, chosen = (np.concatenate(x)[heard] for x in (self._counted.places, data.chosen))
        pieces = predictive.choice_tables(self._model, self._counted.choices, sites)
        return np.concatenate([table[:, places, chosen].sum(1) for table in pieces])


class ModelTemplate:
    """The same for a user's whole model, whose observed sites are the data."""

    def __init__(self, model: Callable[..., None], problem: Problem) -> None:
        self.problem, self._whole = problem, Whole(model, problem)
        if self._whole.has_factors:
            raise InputError(
                "the model has a numpyro.factor, which no data set can be drawn from; write that "
                "term as a prior or as an observed site"
            )
        # Whole numbers may have been observed where the model draws any real one.
        drawn = self.truths(np.random.default_rng(0), 1)
        self._kinds = {
            k: x.astype(np.result_type(x, drawn[k])) for k, x in self._whole.observed.items()
        }
        self.example = self.evidence(self._kinds)

    def truths(self, rng: np.random.Generator, count: int) -> Sites:
        """The latent sites, and beside them the observed ones."""
        words = key_words(rng, count)
        try:
            return gathered(over_draws(_joint_draw, self._whole, words, cells=10_000))
        except NotImplementedError:
            raise InputError(
                "the model has a site that cannot be sampled, such as an improper prior, so no "
                "data set can be drawn from it"
            ) from None

    def data(self, rng: np.random.Generator, truth: Sites) -> Sites:
        return {name: truth[name].astype(x.dtype) for name, x in self._kinds.items()}

    def as_given(self, data: Sites) -> tuple[Sites]:
        return (data,)

    def evidence(self, data: Sites) -> ModelEvidence:
        return self._whole.evidence(data)

    def quantities(self, data: Sites, truth: Sites, draws: Mapping[str, np.ndarray]) -> Sites:
        sites = _after({k: x for k, x in truth.items() if k not in data}, draws)
        found = _entries("theta", sites["theta"], theta_labels(self.problem.bandit))
        for name in (*self._whole.latent, "arm_mean"):
            if name in sites and not re.fullmatch(r"theta|error_\d+|shared_error", name):
                found |= _entries(name, sites[name])
        if data and sites.keys() >= set(self._whole.latent):
            terms = gathered(over_draws(_log_likelihoods, self._whole, sites, data))
            found |= {f"log p({name})": x for name, x in terms.items()}
        return found


def _joint_draw(whole: Whole, words: Array) -> Sample:
    """Later sites see the new data, where the model computes them from earlier observed ones."""

    def unobserved(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or not site["is_observed"]:
            return None
        shape = np.shape(site["value"])[: np.ndim(site["value"]) - site["fn"].event_dim]
        fn = site["fn"].expand(np.broadcast_shapes(shape, site["fn"].batch_shape))
        return fn.sample(numpyro.prng_key())

    redrawn = handlers.substitute(whole.function, substitute_fn=unobserved)
    return {name: site["value"] for name, site in trace_sites(redrawn, {}, as_key(words)).items()}


def _log_likelihoods(whole: Whole, sample: Sample, data: Sample) -> dict[str, Array]:
    sites = observed_sites(trace_sites(whole.given(data), sample, random.key(0)))
    return {name: site["fn"].log_prob(site["value"]).sum() for name, site in sites.items()}


def _after(truth: Sites, draws: Mapping[str, np.ndarray]) -> Sites:
    """Each site at the truth, and then at the draws."""
    return {k: np.concatenate([x[None], draws[k]]) for k, x in truth.items() if k in draws}


def _entries(name: str, values: np.ndarray, labels: Any = None) -> Sites:
    if values.ndim == 1:
        return {name: values}
    columns = values.reshape(len(values), -1).T
    labels = range(len(columns)) if labels is None else labels
    return {f"{name}[{label!r}]": x for label, x in zip(labels, columns, strict=True)}
