"""An expert's competence (Section 2.1): known, estimated, or inferred under a prior."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ppl_its.errors import InputError
from ppl_its.problem import checks
from ppl_its.problem.aligning import aligned, has_labels, labelled
from ppl_its.problem.bandit import Bandit, theta_axis

ESTIMATORS = ("mle", "entropy")
DEFAULT_TRUST = 0.78


@dataclass(frozen=True, eq=False, kw_only=True)
class Expert:
    """Someone who believes ϑ ~ N(θ, belief_cov / λ²) and picks a with odds exp(β a·ϑ).

    That is the softmax rule of Eq. 2.1, and β and λ are the competence of Section 2.1.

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
        bias: the size of an error that the expert shares with their `group`, in prior sds of θ. A
            number, a NumPyro distribution, or None to infer it. Experts with None also share a
            population of competence, so that a short log borrows from the others.
        group: the name of those who share the error. Experts without one are one group.
        lapse: the chance that a choice is uniform among the options on offer. A number, a NumPyro
            distribution, or None to infer it.
        habit: the size of a lean towards some arms or features that the expert has in every task,
            in prior sds of θ. A number, a NumPyro distribution, or None to infer it. In a log of
            one task it cannot be told from their error, and λ stands for both.
        lean: a lean that is known, as d numbers in θ's units, which are added to their belief.
            `carry_over` gives the one that a record has shown.
        choice: in place of the softmax and `lapse`, a function of the logits β a·ϑ and of the
            booleans that say what is on offer, both (..., K), which returns a distribution.
        belief: in place of `lam`, `belief_cov` and `bias`, a function of θ which returns one.
    """

    beta: Any = None
    lam: Any = None
    belief_cov: Any = None
    trust: float = DEFAULT_TRUST
    entropy_scale: float = 2.5
    bias: Any = 0.0
    group: Any = None
    lapse: Any = 0.0
    habit: Any = 0.0
    lean: Any = None
    choice: Callable[..., Any] | None = None
    belief: Callable[..., Any] | None = None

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
            values = checks.floats(cov := labelled(self.belief_cov), "belief_cov")
            fields["belief_cov"] = cov.copy() if has_labels(cov) else values  # See `for_bandit`.
        if self.lean is not None:
            values = checks.floats(lean := labelled(self.lean), "lean")
            fields["lean"] = lean.copy() if has_labels(lean) else values
        fields["trust"] = checks.share(self.trust, "trust", strictly=True)
        if self.lam is not None and fields["trust"] != DEFAULT_TRUST:
            raise InputError("trust sets the default prior for lam; give one of them, not both")
        fields["entropy_scale"] = checks.number(self.entropy_scale, "entropy_scale", minimum=0)
        if self.group is not None:
            (fields["group"],) = checks.labels([self.group], "group")
        for name, most in (("bias", math.inf), ("lapse", 1.0), ("habit", math.inf)):
            fields[name] = _size(getattr(self, name), name, most)
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        self._check_parts()

    @property
    def lapses(self) -> bool:
        """Whether any of their choices may be at random."""
        return not (isinstance(self.lapse, float) and self.lapse == 0)

    def _check_parts(self) -> None:
        replaced: dict[str, dict[str, Any]] = {
            "belief": {"lam": None, "belief_cov": None, "bias": 0.0, "trust": DEFAULT_TRUST}
            | {"habit": 0.0, "lean": None},
            "choice": {"lapse": 0.0},
        }
        for role, defaults in replaced.items():
            if checks.part(getattr(self, role), role) is None:
                continue
            for name, default in defaults.items():
                value = getattr(self, name)
                if not (value is default or (isinstance(value, float) and value == default)):
                    raise InputError(
                        f"{role} takes the place of {name}; give one of them, not both"
                    )
        if self.beta == "mle" and self.choice is not None:
            raise InputError("beta 'mle' is the softmax's, not a choice function's; leave it out")


def for_bandit(expert: Expert, bandit: Bandit, name: str = "belief_cov") -> Expert:
    """`expert` with a checked `belief_cov` and `lean`, in the order of the bandit's θ."""
    if has_labels(expert.belief_cov):
        cov = aligned(expert.belief_cov, name, *[theta_axis(bandit)] * 2)
        expert = replace(expert, belief_cov=cov.to_numpy())
    if expert.belief_cov is not None:
        checks.covariance(expert.belief_cov, name, bandit.dim)
    name = name.removesuffix("belief_cov") + "lean"
    if has_labels(expert.lean):
        expert = replace(expert, lean=aligned(expert.lean, name, theta_axis(bandit)).to_numpy())
    if expert.lean is not None and expert.lean.shape != (bandit.dim,):
        raise InputError(f"{name} has shape {expert.lean.shape}; give {bandit.dim} numbers")
    return expert


def groups_of(experts: Sequence[Expert]) -> dict[Any, list[int]]:
    """The members of each group that shares an error, by its name."""
    groups: dict[Any, list[int]] = {}
    for j, expert in enumerate(experts):
        if expert.bias != 0:
            groups.setdefault(expert.group, []).append(j)
    return groups


def _size(value: Any, name: str, most: float) -> Any:
    if value is None:
        return None
    if checks.is_prior(value):
        checks.prior(value, name, positive=True)
        if getattr(value.support, "upper_bound", math.inf) > most:
            raise InputError(f"the prior for {name} must be over 0 to {most:g}, as a Beta is")
        return value
    if checks.number(value, name, minimum=0) > most:
        raise InputError(f"{name} must lie between 0 and {most:g}, not {value}")
    return float(value)
