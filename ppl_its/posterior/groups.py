"""The arrays behind ArviZ's groups, for the built-in model and for a user's own.

Each group is a dict by site. Draws have one leading axis; the export splits it into chains.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, random
from numpyro import handlers

from ppl_its.inference.custom import ModelEvidence
from ppl_its.inference.evidence import Evidence, Sample
from ppl_its.inference.mode import Point
from ppl_its.posterior import pointwise
from ppl_its.problem import Problem, limits
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.linalg import apply

Arrays = dict[str, np.ndarray]
Groups = dict[str, Arrays]

PRIOR_DRAWS = 1000
# Past this many numbers in a group (200 MB), the pointwise groups are made only on request.
HUGE = 25_000_000
_ON_REQUEST = (
    "log_likelihood and the predictive groups are left out; to_arviz(pointwise=True) makes them."
)


@float64
def built_in_groups(
    problem: Problem,
    evidence: Evidence,
    samples: Arrays,
    wanted: bool | None,
    rng: np.random.Generator,
) -> tuple[Groups, list[str]]:
    """The groups beside the posterior, and notes on what they leave out."""
    total, notes = len(samples["theta"]), []
    keys = _keys(rng, min(total, PRIOR_DRAWS))
    groups = {
        "prior": _run(_prior_draws, None, keys, evidence),
        "log_prior": _run(_log_prior, None, samples, evidence),
        "observed_data": {},
    }
    if not np.isfinite(pointwise.parameter(evidence, samples, "lam")).any():
        groups["log_prior"].pop("belief", None)
    observed, rows = groups["observed_data"], problem.rows
    if any(map(len, problem.chosen)):
        observed["choices"] = np.concatenate(problem.chosen)
    if len(rows.arms):
        clicks = problem.bandit.reward == "bernoulli"
        observed["rewards"] = rows.rewards.astype(np.int32 if clicks else float)
    if (more := round(float(np.sum(_counts(evidence)))) - len(rows.arms)) > 0:
        notes.append(f"{more:,} more rewards are in the posterior, but were not kept row by row.")

    # Where the options change, every row costs a softmax over all of them.
    work = sum(
        len(log) * problem.options(j).shape[-2] * pointwise.options_change(problem, j)
        for j, log in enumerate(problem.demos)
    )
    if not _make_pointwise(wanted, total, observed, slow=total * work > 20 * HUGE):
        return groups, [*notes, _ON_REQUEST]
    if "choices" in observed and "belief" not in samples:
        notes.append("The sampler gave no beliefs, so the choices have no pointwise groups.")
    groups["log_likelihood"], groups["posterior_predictive"] = _rows(
        problem, evidence, samples, rng
    )
    groups["prior_predictive"] = _rows(problem, evidence, groups["prior"], rng)[1]
    return groups, notes


def _counts(evidence: Any) -> np.ndarray:
    rewards = evidence.rewards
    return np.asarray(rewards.trials if hasattr(rewards, "trials") else rewards.count)


def _rows(
    problem: Problem, evidence: Evidence, samples: Arrays, rng: np.random.Generator
) -> tuple[Arrays, Arrays]:
    found = {}
    if any(map(len, problem.chosen)) and "belief" in samples:
        parts = [
            pointwise.choices(
                problem, j, pointwise.choice_weights(evidence, samples, j), np.arange(len(log)), rng
            )
            for j, log in enumerate(problem.demos)
            if len(log)
        ]
        found["choices"] = pointwise.Pointwise(*map(np.hstack, zip(*parts, strict=True)))
    if len(problem.rows.arms):
        found["rewards"] = pointwise.rewards(problem.bandit, evidence, samples, problem.rows, rng)
    return (
        {name: part.log_likelihood for name, part in found.items()},
        {name: part.replica for name, part in found.items()},
    )


def _prior_draws(_: None, keys: Array, evidence: Evidence) -> Sample:
    def one(key: Array) -> Sample:
        normal_key, *own_keys = random.split(key, 1 + len(evidence.unknowns))
        standard = [jnp.zeros(0)]
        for unknown, own in zip(evidence.unknowns, own_keys, strict=True):
            each = random.split(own, len(unknown.entries))
            values = jax.vmap(lambda prior, key: prior.sample(key))(unknown.prior, each)
            standard.append(unknown.standardise(values))
        parameters = evidence.constrain(jnp.concatenate(standard))[0]
        normal = random.normal(normal_key, (1 + len(evidence.belief_root), evidence.dim))
        theta = evidence.prior_mean + parameters.prior_mean
        theta += parameters.prior_scale * apply(evidence.prior_root, normal[0])
        return evidence.sample(Point(theta, normal[1:]), parameters)

    return lax.map(one, keys)


def _log_prior(_: None, samples: Sample, evidence: Evidence) -> Sample:
    def one(sample: Sample) -> Sample:
        parameters, theta = evidence.parameters(sample), sample["theta"]
        result = evidence.log_priors(parameters)
        result["theta"] = evidence.log_prior_theta(theta, parameters)
        if "belief" in sample:
            scale = evidence.error_scale(parameters)
            root = jnp.where(scale > 0, scale, 1.0)[:, None, None] * evidence.belief_root
            given = dist.MultivariateNormal(theta[None, :], scale_tril=root, validate_args=False)
            # At λ = ∞ the belief is θ itself, and adds no density.
            result["belief"] = jnp.where(scale > 0, given.log_prob(sample["belief"]), 0.0)
        return result

    return lax.map(one, samples)


@float64
def own_model_groups(
    evidence: ModelEvidence, samples: Arrays, wanted: bool | None, rng: np.random.Generator
) -> tuple[Groups, list[str]]:
    """The same for a user's model, by tracing it."""
    total, notes = len(samples["theta"]), []
    first = {name: x[0] for name, x in samples.items()}
    observed, has_factors = _run(_model_data, evidence.model, first)
    if has_factors:
        notes.append("The model's factors are in the posterior, and in no other group.")
    rows = _make_pointwise(wanted, total, observed)
    notes += [_ON_REQUEST] * (not rows)
    keys = _keys(rng, total)
    try:
        found = _run(_model_groups, (evidence.model, rows, True), keys, samples)
    except NotImplementedError:
        found = _run(_model_groups, (evidence.model, rows, False), keys, samples)
        notes.append("The observed sites cannot be sampled, so there are no predictive groups.")
    groups = {
        "observed_data": observed,
        "log_prior": found["log_prior"],
        "log_likelihood": found["log_likelihood"],
        "posterior_predictive": found["replica"],
    }
    try:
        settings = (evidence.model, rows, bool(found["replica"]))
        prior = _run(_model_groups, settings, keys[:PRIOR_DRAWS], {})
    except NotImplementedError:
        return groups, [*notes, "The prior cannot be sampled, so there are no prior groups."]
    return groups | {"prior": prior["sites"], "prior_predictive": prior["replica"]}, notes


def _trace(model: Callable[[], None], sample: Any, key: Array) -> dict[str, Any]:
    def latent(site: dict[str, Any]) -> Any:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return sample.get(site["name"]) if is_latent else None

    fixed = handlers.substitute(handlers.seed(model, key), substitute_fn=latent)
    sites = handlers.trace(fixed).get_trace().items()
    return {name: site for name, site in sites if site["type"] in ("sample", "deterministic")}


def _observed(sites: dict[str, Any]) -> dict[str, Any]:
    """NumPyro counts a `factor` as observed, though it holds no data."""
    return {
        name: site
        for name, site in sites.items()
        if site.get("is_observed") and not isinstance(site["fn"], dist.Unit)
    }


def _model_data(model: Callable[[], None], sample: Sample) -> tuple[Sample, bool]:
    sites = _trace(model, sample, random.key(0))
    observed = {name: jnp.asarray(site["value"]) for name, site in _observed(sites).items()}
    return observed, any(isinstance(site.get("fn"), dist.Unit) for site in sites.values())


def _model_groups(settings: tuple, keys: Array, samples: Sample) -> dict[str, Sample]:
    """Sites that `samples` lacks are drawn from the prior."""
    model, rows, replicate = settings

    def one(key_and_sample: tuple[Array, Sample]) -> dict[str, Sample]:
        key, sample = key_and_sample
        sites = _trace(model, sample, random.fold_in(key, 0))
        found: dict[str, Sample] = {"sites": {}, "log_prior": {}}
        found |= {"log_likelihood": {}, "replica": {}}
        for name, site in sites.items():
            if not site.get("is_observed"):
                found["sites"][name] = jnp.asarray(site["value"])
                if site["type"] == "sample":
                    found["log_prior"][name] = site["fn"].log_prob(site["value"]).sum()
        for number, (name, site) in enumerate(_observed(sites).items() if rows else (), 1):
            density = found["log_likelihood"][name] = site["fn"].log_prob(site["value"])
            if replicate:
                expanded = site["fn"].expand(density.shape)
                found["replica"][name] = expanded.sample(random.fold_in(key, number))
        return found

    return lax.map(one, (keys, samples))


def _make_pointwise(wanted: bool | None, draws: int, observed: Arrays, slow: bool = False) -> bool:
    cells = draws * sum(x.size for x in observed.values())
    if wanted:
        advice = "fit with fewer draws, or a sample of the log"
        limits.within(cells, 2 * limits.MAX_CELLS, "draws × rows in a pointwise group", advice)
    return (cells <= HUGE and not slow) if wanted is None else bool(wanted)


def _keys(rng: np.random.Generator, count: int) -> Array:
    words: Any = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
    return random.wrap_key_data(words, impl="threefry2x32")


def _run(function: Callable[..., Any], static: Any, *arguments: Any) -> Any:
    return to_numpy(compiled(function, static, *arguments)(*arguments))
