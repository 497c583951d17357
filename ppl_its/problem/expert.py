"""An expert's competence (Section 2.1): known, estimated, or inferred under a prior."""

from dataclasses import dataclass
from typing import Any

from ppl_its.errors import InputError
from ppl_its.problem import checks

ESTIMATORS = ("mle", "entropy")
DEFAULT_TRUST = 0.78


@dataclass(frozen=True, eq=False, kw_only=True)
class Expert:
    """Someone who believes ϑ ~ N(θ, belief_cov / λ²) and picks a with odds exp(β a·ϑ).

    Args:
        beta: deliberateness β. A number (negative for a contrary expert), a NumPyro distribution,
            "mle" or "entropy" (Section 5.2), or None to infer it under a prior free of units.
        lam: knowledgeability λ. A number from 0 to `math.inf`, a NumPyro distribution, or None
            to infer it under a prior free of units.
        belief_cov: the shape of the belief's error, as a variance, d variances or a matrix. By
            default the paper's I where λ is a number, and θ's prior covariance where it is not.
        trust: where `lam` is None, the prior chance that the expert is well informed. Higher gains
            more from a good expert and loses more to a bad one.
        entropy_scale: c₀ in β = c₀ / entropy, where `beta` is "entropy".
    """

    beta: Any = None
    lam: Any = None
    belief_cov: Any = None
    trust: float = DEFAULT_TRUST
    entropy_scale: float = 2.5

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {}
        if isinstance(self.beta, str):
            if self.beta not in ESTIMATORS:
                raise InputError(f"beta must be a number, 'mle' or 'entropy', not {self.beta!r}")
        elif checks.is_prior(self.beta):
            checks.prior(self.beta, "beta", positive=False)
        elif self.beta is not None:
            fields["beta"] = checks.number(self.beta, "beta")
        if checks.is_prior(self.lam):
            checks.prior(self.lam, "lam", positive=True)
        elif self.lam is not None:
            fields["lam"] = checks.number(self.lam, "lam", minimum=0, infinite=True)
        if self.belief_cov is not None:
            fields["belief_cov"] = checks.floats(self.belief_cov, "belief_cov")
        fields["trust"] = checks.number(self.trust, "trust")
        if not 0 < fields["trust"] < 1:
            raise InputError(f"trust must lie strictly between 0 and 1, not {self.trust}")
        if self.lam is not None and fields["trust"] != DEFAULT_TRUST:
            raise InputError("trust sets the default prior for lam; give one of them, not both")
        fields["entropy_scale"] = checks.number(self.entropy_scale, "entropy_scale", minimum=0)
        for name, value in fields.items():
            object.__setattr__(self, name, value)
