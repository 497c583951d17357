"""The general route's `Target`: any NumPyro model, with the density that NumPyro gives it."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy  # It imports `optimize` on first use, which few fits make.
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import init_to_median, init_to_sample
from numpyro.infer.util import (
    compute_log_probs,
    constrain_fn,
    initialize_model,
    potential_energy,
    unconstrain_fn,
)

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.target import Jumps, requested
from ppl_its.model.priors import LAPSE_LOGITS, TwoCases
from ppl_its.model.spec import Sample
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import compiled, float64, tracing
from ppl_its.runtime.linalg import pytree, static
from ppl_its.runtime.metering import counted


class Whole:
    """A user's model, bound to its problem. `data` replace the values of its observed sites."""

    @float64
    def __init__(self, model: Callable[..., None], problem: Problem) -> None:
        if not callable(model):
            raise InputError(f"model must be a NumPyro model function, not {model!r}")
        signature, self.dim = inspect.signature(model), problem.bandit.dim
        arguments = (problem.bandit, list(problem.demos), problem.history)
        arguments = arguments if signature.parameters else ()  # type: ignore[assignment]
        try:
            signature.bind(*arguments)
        except TypeError:
            raise InputError("model must take (bandit, demos, history), or no arguments") from None
        self.function = lambda: model(*arguments)
        with tracing:
            info = initialize_model(jax.random.key(0), self.function, init_strategy=init_to_median)
            start, self._unravel = ravel_pytree(info.param_info.z)
        sites = info.model_trace
        if (
            "theta" not in sites
            or sites["theta"].get("is_observed")
            or (np.shape(sites["theta"]["value"]) != (self.dim,))
        ):
            raise InputError(f"model must have a latent site named 'theta' of shape ({self.dim},)")
        self.start = np.array(start, dtype=np.float64)
        self.latent = tuple(info.param_info.z)
        # The coordinates of the default lapse rates that have a second mode, far from the first.
        places = self._unravel(jnp.arange(len(start), dtype=start.dtype))
        self.split = tuple(int(places[k]) for k in self.latent if _has_two_modes(k, sites[k]["fn"]))
        self.observed = {k: np.array(x["value"]) for k, x in observed_sites(sites).items()}
        self._terms = {name for name, site in sites.items() if site.get("is_observed")}
        self.has_factors = any(isinstance(x.get("fn"), dist.Unit) for x in sites.values())

    def given(self, data: Sample) -> Callable[[], None]:
        return handlers.condition(self.function, data)

    def potential(self, free: Array, data: Sample) -> Array:
        return potential_energy(self.given(data), (), {}, self._unravel(counted(free)))

    def prior_potential(self, free: Array, data: Sample) -> Array:
        # By name, since NumPyro adds each Jacobian as a further observed site.
        prior = handlers.block(self.given(data), hide_fn=lambda x: x.get("name") in self._terms)
        return potential_energy(prior, (), {}, self._unravel(free))

    def unconstrained(self, sample: Sample, data: Sample) -> Array:
        if missing := [name for name in self.latent if name not in sample]:
            raise SamplerError(f"the sample lacks the model's site {missing[0]!r}")
        latent = {name: sample[name] for name in self.latent}
        return ravel_pytree(unconstrain_fn(self.given(data), (), {}, latent))[0]

    def sites(self, free: Array, data: Sample) -> Sample:
        return constrain_fn(
            self.given(data), (), {}, self._unravel(free), return_deterministic=True
        )

    @float64
    def evidence(self, data: dict[str, Any] | None = None) -> "ModelEvidence":
        return ModelEvidence(_whiten(self, data or {}), data or {}, self)


@pytree
class ModelFrame:
    """NumPyro's unconstrained coordinates, or those centred on the mode and whitened there."""

    mode: Array
    root: Any  # None for the coordinates as they are
    log_volume: Array
    fingerprint: Array
    is_peak: Array  # Whether the search ended at a true maximum, as Laplace's method needs.
    gaps: Array  # For each entry of `split`, where in z its other mode lies.
    split: tuple[int, ...] = static()
    is_log_concave = False

    @property
    def coordinates(self) -> str:
        return "model" if self.root is None else "whitened"

    @property
    def size(self) -> int:
        return self.mode.shape[-1]

    @property
    def jumps(self) -> Jumps:
        return tuple(zip(self.split, self.gaps, strict=True))

    def log_density(self, z: Array, evidence: "ModelEvidence") -> Array:
        return self.log_volume - evidence.whole.potential(self._free(z), evidence.data)

    def log_prior(self, z: Array, evidence: "ModelEvidence") -> Array:
        return self.log_volume - evidence.whole.prior_potential(self._free(z), evidence.data)

    def log_likelihood(self, z: Array, evidence: "ModelEvidence") -> Array:
        return evidence.log_likelihood(self.sample(z, evidence))

    def sample(self, z: Array, evidence: "ModelEvidence") -> Sample:
        return evidence.whole.sites(self._free(z), evidence.data)

    def position(self, sample: Sample, evidence: "ModelEvidence", key: Any = None) -> Array:
        free = evidence.whole.unconstrained(sample, evidence.data)
        return free if self.root is None else jnp.linalg.solve(self.root, free - self.mode)

    def _free(self, z: Array) -> Array:
        return z if self.root is None else self.mode + self.root @ z


@pytree
class ModelEvidence:
    """A `Target` that has a density and no statistics."""

    whitened: ModelFrame
    data: Sample
    whole: Whole = static()
    is_small = is_light = False
    inferred = ()
    extras = ("a model of your own",)

    @property
    def dim(self) -> int:
        return self.whole.dim

    def frame(self, previous: Any = None, *, coordinates: str | None = None) -> ModelFrame:
        coordinates, previous = requested(coordinates, previous)
        if previous is not None:
            return previous
        if coordinates == "whitened":
            return self.whitened
        plain: Any = {"root": None, "log_volume": jnp.zeros(()), "gaps": jnp.zeros(0), "split": ()}
        return replace(self.whitened, **plain)

    def mode_frame(self, previous: Any = None) -> ModelFrame:
        return self.frame(coordinates="whitened")

    def final(self) -> "ModelEvidence":
        return self

    def fingerprint(self) -> Array:
        return self.whitened.fingerprint

    def log_density(self, sample: Sample) -> Array:
        return sum(self._log_terms(sample)[0].values(), jnp.zeros(()))

    def log_likelihood(self, sample: Sample) -> Array:
        terms, sites = self._log_terms(sample)
        return sum((x for name, x in terms.items() if sites[name]["is_observed"]), jnp.zeros(()))

    def prior_sample(self, key: Array) -> Sample:
        """A site that cannot be sampled, as an improper one, is drawn as NumPyro starts a chain."""
        seeded = handlers.seed(self.whole.given(self.data), key)
        sites = handlers.trace(
            handlers.substitute(seeded, substitute_fn=init_to_sample)
        ).get_trace()
        return {name: sites[name]["value"] for name in self.whole.latent}

    def _log_terms(self, sample: Sample) -> Any:
        sample = sample | {"theta": counted(sample["theta"])}
        return compute_log_probs(self.whole.given(self.data), (), {}, sample)


def trace_sites(function: Callable[[], None], sample: Any, key: Array) -> dict[str, Any]:
    """A model's sites at a sample. Those that the sample lacks are drawn from their priors."""

    def latent(site: dict[str, Any]) -> Any:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return sample.get(site["name"]) if is_latent else None

    fixed = handlers.substitute(handlers.seed(function, key), substitute_fn=latent)
    sites = handlers.trace(fixed).get_trace().items()
    return {name: site for name, site in sites if site["type"] in ("sample", "deterministic")}


def observed_sites(sites: dict[str, Any]) -> dict[str, Any]:
    """NumPyro counts a `factor` as observed, though it holds no data."""
    return {
        name: site
        for name, site in sites.items()
        if site.get("is_observed") and not isinstance(site["fn"], dist.Unit)
    }


def _has_two_modes(name: str, fn: Any) -> bool:
    return name.startswith("lapse_") and isinstance(getattr(fn, "base_dist", None), TwoCases)


def _aligned(mode: np.ndarray, root: np.ndarray, split: list[int]) -> np.ndarray:
    """A root of the same covariance, where each of `split` moves alone, to its other mode."""
    if not split:
        return root
    order = [at for at in range(len(mode)) if at not in split] + split
    aligned = np.empty_like(root)
    aligned[np.ix_(order, order)] = np.linalg.cholesky(root[order] @ root[order].T)
    aligned[:, split] *= np.where(mode[split] < np.mean(LAPSE_LOGITS), 1, -1)
    return aligned


def _slope(whole: Whole, free: Array, data: Sample) -> tuple[Array, Array]:
    return jax.value_and_grad(whole.potential)(free, data)


def _hessian(whole: Whole, free: Array, data: Sample) -> Array:
    return jnp.nan_to_num(jax.hessian(whole.potential)(free, data))


def _whiten(whole: Whole, data: dict[str, Any]) -> ModelFrame:
    start = whole.start
    slope, hessian = (compiled(function, whole, start, data) for function in (_slope, _hessian))
    found = scipy.optimize.minimize(
        lambda x: tuple(map(np.array, slope(x, data))),
        start,
        jac=True,
        hess=lambda x: np.array(hessian(x, data)),
        method="trust-exact",
        options={"maxiter": 200, "gtol": 1e-7},
    )
    curvature = np.array(hessian(found.x, data))
    # Scaling first keeps the small eigenvalues accurate when the sites' units differ widely.
    units = np.sqrt(np.where(np.diag(curvature) > 0, np.diag(curvature), 1.0))
    values, vectors = np.linalg.eigh(curvature / np.outer(units, units))
    peaked = values.min() > 1e-12
    root = (vectors / np.sqrt(values)) @ vectors.T if peaked else np.eye(len(start))
    root = root / units[:, None]
    is_peak = peaked and np.linalg.norm(root.T @ found.jac) < 1e-2
    # A funnel has no mode, and its neck would be the worst place to whiten at.
    mode, root = (found.x, root) if is_peak else (start, np.eye(len(start)))
    split = list(whole.split)
    root = _aligned(mode, root, split)
    gaps = np.ptp(LAPSE_LOGITS) / np.abs(root[split, split])
    arrays: Any = (mode, root, np.linalg.slogdet(root)[1], np.zeros(2), is_peak, gaps)
    return ModelFrame(*map(np.asarray, arrays), split=whole.split)  # type: ignore[misc, arg-type]
