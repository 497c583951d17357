"""One value of everything in the model but θ, the shared errors and the beliefs."""

from typing import Any, NamedTuple

# The sites that the model itself may have. Those of expert or group j end in `_j`.
SITES = ("beta", "lam", "noise_sd", "prior_mean", "prior_scale", "bias", "lapse")
RESERVED = {*SITES, "theta", "belief", "error", "shared_error", "population", "choices", "rewards"}
# ArviZ's export has these as variables or dimensions.
RESERVED |= {"arm_mean", "chain", "draw", "arm", "feature", "expert", "group", "decision", "pull"}


class Person(NamedTuple):
    """What one expert believes and chooses by, or with a leading axis every expert."""

    beta: Any
    lam: Any
    lapse: Any
    error_scale: Any  # 1/λ, in the units of θ
    error_root: Any  # (d, d): the Cholesky factor of belief_cov
    own: dict[str, Any]  # the parameters of their choice rule and their belief


class Parameters(NamedTuple):
    """Where a part has taken a field's place, the field holds the part's nearest equivalent."""

    beta: Any  # (J,)
    lam: Any  # (J,)
    noise_sd: Any
    prior_mean: Any  # The common mean that is added to every entry of θ's fixed prior mean.
    prior_scale: Any
    bias: Any  # (G,)
    lapse: Any  # (J,)
    level: Any  # A typical a·θ, which gives a reward family's priors their unit.
    own: dict[str, Any]  # the parameters of the prior, of the reward and of the population
    personal: dict[str, Any]  # those of the choice rules and the beliefs, each (J, ...)

    def of_pulls(self, noise_ratios: Any) -> "Parameters":
        """With a noise sd for each pull, where the arms differ in that."""
        return (
            self if noise_ratios is None else self._replace(noise_sd=self.noise_sd * noise_ratios)
        )
