"""One value of everything in the model but θ, the shared errors and the beliefs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.index import take_rows

if TYPE_CHECKING:
    from ppl_its.problem.table import Rows

# The sites that the model itself may have. Those of expert or group j end in `_j`.
SITES = ("beta", "lam", "noise_sd", "prior_mean", "prior_scale", "bias", "lapse")
RESERVED = {*SITES, "theta", "belief", "error", "shared_error", "population", "choices", "rewards"}
RESERVED |= {"block_scale", "noise_spread", "arm_noise", "task_spread", "task_scale"}
# ArviZ's export has these as variables or dimensions.
RESERVED |= {"arm_mean", "chain", "draw", "arm", "feature", "expert", "group", "decision", "pull"}


class Person(NamedTuple):
    """What experts believe and choose by. It has a row for each expert, belief or decision."""

    beta: Float[Array, " J"]  # with the sign that makes the preferred option's logit the highest
    lam: Float[Array, " J"]
    lapse: Float[Array, " J"]
    error_scale: Float[Array, " J"]  # 1/λ, in the units of θ
    own: dict[str, Array]  # the parameters of their choice rule and their belief

    def take(self, expert: Int[AnyArray, " n"] | None) -> "Person":
        """A row for each entry of `expert`."""
        # One table is taken faster than its four columns are.
        table = jnp.stack([self.beta, self.lam, self.lapse, self.error_scale], axis=1)
        beta, lam, lapse, error_scale = take_rows(table, expert).T
        own = {name: take_rows(x, expert) for name, x in self.own.items()}
        return Person(beta, lam, lapse, error_scale, own)


class Parameters(NamedTuple):
    """Where a part has taken a field's place, the field holds the part's nearest equivalent."""

    beta: Float[Array, " J"]
    lam: Float[Array, " J"]
    noise_sd: Float[Array, ""]
    prior_mean: Float[Array, ""]  # the common mean, added to every entry of θ's fixed prior mean
    prior_scale: Float[Array, ""]
    bias: Float[Array, " G"]
    lapse: Float[Array, " J"]
    level: Float[Array, ""]  # a typical a·θ, which gives a reward family's priors their unit
    own: dict[str, Array]  # the parameters of the prior, of the reward and of the population
    personal: dict[str, Array]  # those of the choice rules and the beliefs, each (J, ...)
    stretch: Float[Array, " d"] | None = None  # each entry's `block_scale`; None without blocks

    def stretched(self, deviation: Array) -> Array:
        """A deviation (..., d) of θ or of a belief, with each block at its own scale."""
        return deviation if self.stretch is None else self.stretch * deviation

    @property
    def noise_sds(self) -> Float[Array, "*K"]:
        """Each arm's own where that is inferred, and else the one of all."""
        return self.own.get("arm_noise", self.noise_sd)

    def of_pulls(self, pulls: "Rows") -> "Parameters":
        """With a noise sd for each pull, where the arms or the tasks differ in that."""
        noise_sd = self.noise_sds
        if jnp.ndim(noise_sd):
            noise_sd = take_rows(noise_sd, pulls.arms)
        if pulls.noise_ratios is not None:
            noise_sd = noise_sd * pulls.noise_ratios
        if "task_scale" in self.own and pulls.tasks is not None:
            noise_sd = noise_sd * take_rows(self.own["task_scale"], pulls.tasks)
        return self._replace(noise_sd=noise_sd)

    def with_task_scales(self, sites: Mapping[str, Array]) -> "Parameters":
        """If the `sites` have those. They are as many as the tasks, and so are drawn with θ."""
        if "task_scale" not in sites:
            return self
        return self._replace(own=self.own | {"task_scale": sites["task_scale"]})

    def by_site(self) -> dict[str, Array]:
        """Each under the name that its site has, or would have if it were inferred."""
        fields = self._asdict()
        return {name: fields[name] for name in SITES} | self.own | self.personal
