"""A Gaussian fit to the rewards alone, which the checks on a fit's and an agent's data share.

The experts' choices are left out, the parameters are held at one value, and the rewards'
log-likelihood is taken as a parabola at the mode. A user's prior counts as a Gaussian of its size.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.newton import Concave, find_mode
from ppl_its.inference.rewards import Rewards
from ppl_its.inference.target import Target
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Matrices, ModelSpec, Sample
from ppl_its.runtime.arrays import widened
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import Diagonal, dense, equilibrated, spectrum
from ppl_its.runtime.linalg import apply, covariance_root, product, solve
from ppl_its.runtime.mapping import computed

_Matrix: TypeAlias = Float[np.ndarray, "d d"] | Diagonal

# At so small a share of the noise sd, a Gaussian log-likelihood is nothing but its sum of squares.
_SHARP = 1e-20


class LeastSquares(NamedTuple):
    """The parabola's own peak, without the prior."""

    theta: Float[np.ndarray, " d"]
    root: _Matrix  # of that estimate's covariance; 0 along whatever the rewards do not show
    rank: int  # how many directions they do show


class RewardsAlone(NamedTuple):
    """Its matrices are each a `Diagonal` where the prior and the rewards tell of each arm alone."""

    parameters: Parameters  # The experts' entries mean nothing.
    prior_mean: Float[np.ndarray, " d"]
    prior_root: _Matrix  # of the prior's covariance
    theta: Float[np.ndarray, " d"]  # the mode
    slope: Float[np.ndarray, " d"]  # of the log-likelihood there
    gram: _Matrix  # minus its Hessian
    squares: float  # of Gaussian rewards' residuals there; NaN for any other family

    def slope_at(self, theta: Float[np.ndarray, "... d"]) -> Float[np.ndarray, "... d"]:
        """The parabola's."""
        return self.slope + (self.theta - theta) @ self.gram

    def directions(self) -> tuple[Float[np.ndarray, " d"], _Matrix]:
        """The parabola's curvatures, along columns that are independent N(0, 1) under the prior."""
        curvatures, rotation = spectrum(self.prior_root.T @ self.gram @ self.prior_root)
        return curvatures.clip(0), self.prior_root @ rotation

    def least_squares(self) -> LeastSquares:
        values, vectors = equilibrated(self.gram)
        seen = values > 1e-11
        root = vectors @ Diagonal(np.where(seen, values, np.inf) ** -0.5)
        return LeastSquares(self.theta + root @ (root.T @ self.slope), root, int(seen.sum()))


@float64
def fit_rewards(
    target: Target, sample: Mapping[str, np.ndarray] | None = None
) -> RewardsAlone | None:
    """At the parameters in `sample`, or at their prior medians.

    It is None without rewards, and where those are not the sums of one task.
    """
    has_sums = not target.is_whole and len(target.theta_shape) == 1 and target.rewards.is_summed
    # An agent asks with no sample, and compiles this now so that it need not while it plays.
    if not (has_sums and (target.rewards.count or sample is None)):
        return None
    sized = target.padded()
    spec = sized.model.without_experts()
    shared = None if sample is None else {name: sample[name] for name in spec.shared.centres}
    if shared is not None and spec.missed_squares is not None:
        shared["arm_noise"] = widened(shared["arm_noise"], len(spec.missed_squares), mode="edge")
    arguments = (spec, sized.rewards, shared)
    parameters, *found = computed(_fit, None, *arguments)
    unpadded = jax.tree.map(lambda x: x[(slice(target.dim),) * x.ndim], found)
    return RewardsAlone(parameters, *unpadded) if target.rewards.count else None


def _fit(_: None, spec: ModelSpec, rewards: Rewards, sample: Sample | None) -> tuple:
    if sample is None:
        parameters = running.constrain(spec, jnp.zeros(len(spec.places())))[0]
    else:
        parameters = running.parameters_of(spec, sample)[0]
    mean = spec.prior_mean + parameters.prior_mean
    scales = parameters.stretched(parameters.prior_scale)
    root = jax.tree.map(lambda x: x * scales, spec.prior_root)
    whitener = jax.tree.map(lambda x: x / scales, spec.prior_whitener)
    if isinstance(whitener, Diagonal) and rewards.is_separable:
        precision: Matrices = Diagonal(whitener.entries**2)
    else:
        precision = product(dense(whitener).T, dense(whitener))

    def parabola(theta: Array) -> tuple[Array, Matrices]:
        if not isinstance(precision, Diagonal):
            return rewards.expand(theta, parameters)
        slope, bends = rewards.expand_armwise(theta, parameters)
        return slope, Diagonal(bends)

    def log_density(theta: Array) -> Array:
        squares = (apply(whitener, theta - mean) ** 2).sum()
        return rewards.log_likelihood(theta, parameters) - 0.5 * squares

    def newton_step(theta: Array) -> tuple[Array, Array]:
        slope, gram = parabola(theta)
        gradient = slope - apply(precision, theta - mean)
        if isinstance(precision, Diagonal):
            return gradient, gradient / (precision.entries + gram.diagonal())
        return gradient, solve(covariance_root(precision + dense(gram)), gradient)

    if spec.family.is_conjugate:
        theta = mean + newton_step(mean)[1]
        sharp = parameters._replace(noise_sd=_SHARP * parameters.noise_sd)
        if spec.missed_squares is not None:
            sharp = sharp._replace(own={"arm_noise": _SHARP * parameters.noise_sds})
        squares = -2 * sharp.noise_sd**2 * rewards.log_likelihood(theta, sharp)
    else:
        theta = find_mode(Concave(mean, log_density, newton_step), tolerance=1e-4).point
        squares = jnp.full((), jnp.nan)
    return parameters, mean, root, theta, *parabola(theta), squares
