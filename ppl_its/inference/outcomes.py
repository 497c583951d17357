"""Summed rewards as a likelihood of θ alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_its.inference.rewards import Rewards
from ppl_its.model import shapes
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec


class Outcomes(NamedTuple):
    """At fixed parameters, and in a frame's unbounded coordinates x for θ."""

    model: ModelSpec
    rewards: Rewards
    parameters: Parameters

    def theta(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        if self.model.prior is None or not self.model.prior.is_bounded:
            return x
        return shapes.onto(theta_prior(self.model, self.parameters), x)[0]

    def log_likelihood(self, x: Float[Array, " d"]) -> Array:
        return self.rewards.log_likelihood(self.theta(x), self.parameters)

    def expand(self, x: Float[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The gradient, and a positive semi-definite stand-in for the negative Hessian."""
        theta, slopes = jax.jvp(self.theta, (x,), (jnp.ones_like(x),))
        gradient, curvature = self.rewards.expand(theta, self.parameters)
        return slopes * gradient, slopes[:, None] * curvature * slopes[None, :]
