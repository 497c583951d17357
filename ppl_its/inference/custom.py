"""Evidence from a user's own NumPyro model, for the samplers that need only a density."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.infer import init_to_median
from numpyro.infer.util import initialize_model, log_density

from ppl_its.errors import InputError
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import float64, tracing
from ppl_its.runtime.linalg import pytree, static


@pytree
class ModelFrame:
    """NumPyro's unconstrained coordinates, centred on their mode and whitened by the Hessian."""

    mode: Array
    root: Array
    log_volume: Array
    fingerprint: Array
    # Whether the search ended at a true maximum, as Laplace's method needs.
    is_peak: bool = static()

    @property
    def size(self) -> int:
        return self.mode.shape[-1]

    @property
    def trust_coordinates(self) -> tuple[int, ...]:
        return ()

    def log_density(self, z: Array, evidence: "ModelEvidence") -> Array:
        return self.log_volume - evidence.potential(self.mode + self.root @ z)

    def sample(self, z: Array, evidence: "ModelEvidence") -> dict[str, Array]:
        return evidence.sites(self.mode + self.root @ z)


@pytree
class ModelEvidence:
    """Like `Evidence`, with `frame` and `log_density` but none of the statistics."""

    whitened: ModelFrame
    potential: Callable[[Array], Array] = static()
    sites: Callable[[Array], dict[str, Array]] = static()
    log_density: Callable[[dict[str, Array]], Array] = static()
    model: Callable[[], None] = static()  # The user's model, bound to its data.
    dim: int = static()
    is_small = is_light = False
    inferred = ()

    def frame(self, previous: ModelFrame | None = None) -> ModelFrame:
        return self.whitened

    def fingerprint(self) -> Array:
        return self.whitened.fingerprint


@float64
def model_evidence(model: Callable[..., None], problem: Problem) -> ModelEvidence:
    """Trace `model(bandit, demos, history)`, or `model()` if it takes no arguments."""
    if not callable(model):
        raise InputError(f"model must be a NumPyro model function, not {model!r}")
    arguments = (problem.bandit, list(problem.demos), problem.history)
    signature, dim = inspect.signature(model), problem.bandit.dim
    try:
        signature.bind(*(arguments if signature.parameters else ()))
    except TypeError:
        raise InputError("model must take (bandit, demos, history), or no arguments") from None

    def bound() -> None:
        model(*(arguments if signature.parameters else ()))

    with tracing:
        info = initialize_model(jax.random.key(0), bound, init_strategy=init_to_median)
        start, unravel = ravel_pytree(info.param_info.z)
        theta = info.postprocess_fn(info.param_info.z).get("theta")
        if theta is None or theta.shape != (dim,):
            raise InputError(f"model must have a latent site named 'theta' of shape ({dim},)")

        def potential(free: Array) -> Array:
            return info.potential_fn(unravel(free))

        frame = _whiten(potential, np.array(start, dtype=np.float64))
    return ModelEvidence(
        whitened=frame,
        potential=potential,
        sites=lambda free: info.postprocess_fn(unravel(free)),
        log_density=lambda sample: log_density(bound, (), {}, sample)[0],
        model=bound,
        dim=dim,
    )


def _whiten(potential: Callable[[Array], Array], start: np.ndarray) -> ModelFrame:
    slope, hessian = jax.jit(jax.value_and_grad(potential)), jax.jit(jax.hessian(potential))
    found = scipy.optimize.minimize(
        lambda x: tuple(map(np.array, slope(x))),
        start,
        jac=True,
        hess=lambda x: np.nan_to_num(np.array(hessian(x))),
        method="trust-exact",
        options={"maxiter": 200, "gtol": 1e-7},
    )
    curvature = np.nan_to_num(np.array(hessian(found.x)))
    # Scaling first keeps the small eigenvalues accurate when the sites' units differ widely.
    units = np.sqrt(np.where(np.diag(curvature) > 0, np.diag(curvature), 1.0))
    values, vectors = np.linalg.eigh(curvature / np.outer(units, units))
    peaked = values.min() > 1e-12
    root = (vectors / np.sqrt(values)) @ vectors.T if peaked else np.eye(len(start))
    root = root / units[:, None]
    is_peak = bool(peaked and np.linalg.norm(root.T @ found.jac) < 1e-2)
    mode: Any = found.x if is_peak else start
    # A funnel has no mode, and its neck would be the worst place to whiten at.
    root = root if is_peak else np.eye(len(start))
    volume = jnp.asarray(np.linalg.slogdet(root)[1])
    return ModelFrame(jnp.asarray(mode), jnp.asarray(root), volume, jnp.zeros(2), is_peak)
