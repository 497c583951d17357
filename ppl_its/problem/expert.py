"""An expert's competence (Section 2.1): known, estimated, or inferred under a prior."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ppl_its.errors import InputError
from ppl_its.problem import checks
from ppl_its.problem.aligning import Entries, Labelled, aligned, has_labels, labelled
from ppl_its.problem.bandit import Bandit, theta_axis
from ppl_its.problem.names import Name

if TYPE_CHECKING:  # Reading a log does not wait for JAX.
    from jax import Array
    from numpyro.distributions import Distribution

ESTIMATORS = ("mle", "entropy")
DEFAULT_TRUST = 0.78
# The arguments whose place each part takes.
_REPLACED = {
    "belief": ("lam", "belief_cov", "bias", "trust", "habit", "lean", "conformity"),
    "choice": ("lapse",),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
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
        learning: how far the rewards that they have seen in a task move their choices, in logits
            for an option that has paid one sd more. Their belief is then what they knew
            beforehand. A number, a NumPyro distribution, or None to infer it. Wherever it is
            inferred, so is their liking for what is new, for their last choice and for its reward.
        conformity: a factor on their share of their group's error. A number, a NumPyro
            distribution, or None to infer it.
        one_sided: whether they name only the arms that their log has, and stay silent in a task
            where they would pick another, as a labelling rule does.
        maybe_shuffled: whether the rows of one who learns may be out of order, so that a later
            row's reward can be the cause of a choice. It applies in a log of several tasks, where
            `beta` and `lam` are None.
        choice: in place of the softmax and `lapse`, a function of the logits β a·ϑ and of the
            booleans that say what is on offer, both (..., K), which returns a distribution.
        belief: in place of `lam`, `belief_cov` and `bias`, a function of θ which returns one.
    """

    beta: float | str | Distribution | None = None
    lam: float | Distribution | None = None
    belief_cov: Entries | None = None
    trust: float = DEFAULT_TRUST
    entropy_scale: float = 2.5
    bias: float | Distribution | None = 0.0
    group: Name | None = None
    lapse: float | Distribution | None = 0.0
    habit: float | Distribution | None = 0.0
    lean: Entries | None = None
    learning: float | Distribution | None = 0.0
    conformity: float | Distribution | None = 1.0
    one_sided: bool = False
    maybe_shuffled: bool = False
    choice: Callable[[Array, Array], Distribution] | None = None
    belief: Callable[[Array], Distribution] | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            beta=_beta(self.beta),
            lam=_lam(self.lam),
            belief_cov=_along_theta(self.belief_cov, "belief_cov"),
            lean=_along_theta(self.lean, "lean"),
            trust=checks.share(self.trust, "trust", strictly=True),
            entropy_scale=checks.number(self.entropy_scale, "entropy_scale", minimum=0),
            group=None if self.group is None else checks.labels([self.group], "group")[0],
            bias=_size(self.bias, "bias"),
            lapse=_size(self.lapse, "lapse", most=1.0),
            habit=_size(self.habit, "habit"),
            learning=_size(self.learning, "learning"),
            conformity=_size(self.conformity, "conformity"),
        )
        for name in ("one_sided", "maybe_shuffled"):
            if not isinstance(vars(self)[name], bool):
                raise InputError(f"{name} must be True or False, not {vars(self)[name]!r}")
        if self.lam is not None and self.trust != DEFAULT_TRUST:
            raise InputError("trust sets the default prior for lam; give one of them, not both")
        for role, names in _REPLACED.items():
            part = vars(self)[role]
            checks.part(part, role)
            given = [name for name in names if not is_default(self, name)]
            if part is not None and given:
                raise InputError(
                    f"{role} takes the place of {given[0]}; give one of them, not both"
                )
        if self.beta == "mle" and self.choice is not None:
            raise InputError("beta 'mle' is the softmax's, not a choice function's; leave it out")

    def __repr__(self) -> str:
        given = (name for name in vars(self) if not is_default(self, name))
        return f"Expert({', '.join(f'{name}={_shown(vars(self)[name])}' for name in given)})"

    @property
    def lapses(self) -> bool:
        """Whether any of their choices may be at random."""
        return not is_default(self, "lapse")

    @property
    def learns(self) -> bool:
        """Whether their choices may depend on their earlier ones."""
        return not is_default(self, "learning")

    @property
    def has_default_competence(self) -> bool:
        """Whether both β and λ are inferred under the default priors."""
        return self.beta is None and self.lam is None and self.belief is None

    @property
    def has_hindsight(self) -> bool:
        """Whether, in a log of several tasks, their later rows' rewards may explain a choice."""
        return self.maybe_shuffled and self.learns and self.has_default_competence


def _shown(value: object) -> str:
    """A prior by its family and its parameters, where NumPyro would give only its address."""
    if checks.is_prior(value):
        parameters = (
            _shown(getattr(value, name)) for name in vars(type(value)).get("arg_constraints", ())
        )
        return f"{type(value).__name__}({', '.join(parameters)})"
    if hasattr(value, "__array__") or isinstance(value, float):
        return np.array2string(
            np.asarray(value), separator=", ", formatter={"all": "{:.3g}".format}
        )
    return repr(value)


def is_default(expert: Expert, name: str) -> bool:
    """Whether one of the expert's arguments is as if it had been left out."""
    value = vars(expert)[name]
    return isinstance(value, float | bool | None) and value == vars(Expert)[name]


def for_bandit(expert: Expert, bandit: Bandit, name: str = "belief_cov") -> Expert:
    """`expert` with a checked `belief_cov` and `lean`, in the order of the bandit's θ."""
    entries = theta_axis(bandit)
    if has_labels(expert.belief_cov):
        cov = aligned(expert.belief_cov, name, entries, entries)
        expert = replace(expert, belief_cov=np.asarray(cov))
    if expert.belief_cov is not None:
        checks.covariance(expert.belief_cov, name, bandit.dim)
    if expert.lean is None:
        return expert
    name = name.removesuffix("belief_cov") + "lean"
    lean = np.asarray(aligned(expert.lean, name, entries))
    if lean.shape != (bandit.dim,):
        raise InputError(f"{name} has shape {lean.shape}; give {bandit.dim} numbers")
    return replace(expert, lean=lean) if has_labels(expert.lean) else expert


def groups_of(experts: Sequence[Expert]) -> dict[Name | None, list[int]]:
    """The members of each group that shares an error, by its name."""
    groups: dict[Name | None, list[int]] = {}
    for j, expert in enumerate(experts):
        if expert.bias != 0:
            groups.setdefault(expert.group, []).append(j)
    return groups


def _beta(value: float | str | Distribution | None) -> float | str | Distribution | None:
    if isinstance(value, str) and value not in ESTIMATORS:
        raise InputError(f"beta must be a number, 'mle' or 'entropy', not {value!r}")
    if isinstance(value, str | None):
        return value
    if checks.is_prior(value):
        return checks.prior(value, "beta", positive=False)
    return checks.number(value, "beta")


def _lam(value: float | Distribution | None) -> float | Distribution | None:
    if value is None:
        return None
    if checks.is_prior(value):
        return checks.prior(value, "lam", positive=True)
    return checks.number(value, "lam", minimum=0, infinite=True)


def _along_theta(value: Entries | None, name: str) -> np.ndarray | Labelled | None:
    """Labels are kept until `for_bandit` knows their order."""
    if value is None:
        return None
    table: Labelled = labelled(value)
    array = checks.floats(table, name)
    return table.copy() if has_labels(table) else array


def _size(
    value: float | Distribution | None, name: str, most: float = math.inf
) -> float | Distribution | None:
    if value is None:
        return None
    if checks.is_prior(value):
        return checks.prior(value, name, positive=True, most=most)
    if checks.number(value, name, minimum=0) > most:
        raise InputError(f"{name} must lie between 0 and {most:g}, not {value}")
    return float(value)
