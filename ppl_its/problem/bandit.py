"""The arms, and what is believed about them before any data."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.model.rewards import check_reward, family_of
from ppl_its.problem import checks, limits
from ppl_its.problem.aligning import aligned, labelled
from ppl_its.runtime.diagonal import Diagonal

_FEWER_DIMENSIONS = "describe the arms by fewer features"


@dataclass(frozen=True, eq=False, repr=False)
class Bandit:
    """A linear bandit: arm a pays a·θ, with θ ~ N(prior_mean, prior_scale² prior_cov).

    Args:
        actions: (K, d) features of the arms.
        names: K names. Arms then go in and come out as names, else as indices from 0.
        prior_mean: a number, d numbers, or a NumPyro distribution over one common mean.
        prior_cov: a variance, d variances or a (d, d) matrix.
        prior_scale: a factor on the prior's sd, or a NumPyro distribution over it.
        noise_sd: the sd of Gaussian rewards or the scale of Student-t ones, or a NumPyro
            distribution over it.
        noise_ratios: K numbers, where arms differ in noise. A Gaussian reward of arm k then has
            the sd noise_sd × noise_ratios[k]. Other kinds of reward ignore them.
        reward: "gaussian" or "student_t"; "bernoulli" for clicks with P(1) = sigmoid(a·θ);
            "poisson", "negative_binomial" or "revenue", whose mean is exp(a·θ); or a function of
            a·θ that returns a distribution.
        feature_names: d names for the entries of θ.
        prior: in place of the Gaussian prior and its three arguments, a function of d that returns
            θ's distribution.
        costs: whether the outcomes are costs. The best arm then has the lowest mean, and experts
            prefer it. θ, its prior and every summary are in costs.
        common_share: in a log of several tasks, the share of θ's variance that is the same in all
            of them, while the prior gives the rest. A number from 0 to below 1, a NumPyro
            distribution, or None to infer it.
    """

    actions: Any
    _: KW_ONLY
    names: Any = None
    prior_mean: Any = 0.0
    prior_cov: Any = 1.0
    prior_scale: Any = 1.0
    noise_sd: Any = 1.0
    noise_ratios: Any = None
    reward: Any = "gaussian"
    feature_names: Any = None
    prior: Callable[..., Any] | None = None
    costs: bool = False
    common_share: Any = None

    @classmethod
    def independent(cls, arms: int | Iterable[Any], **options: Any) -> "Bandit":
        """Arms with one mean each, from their number or their names.

        Past 2,000 of them, `actions` and `prior_cov` are not arrays, but have a `diagonal()`.
        """
        if not isinstance(arms, Iterable):
            count = checks.integer(arms, "the number of arms")
        else:
            options["names"] = checks.labels(arms, "names")
            count = len(options["names"])
        limits.within(count, limits.MAX_ARMS, "independent arms", "leave out arms that cannot win")
        return cls(Diagonal(np.ones(count)), **options)

    @classmethod
    def contextual(cls, dim: int, **options: Any) -> "Bandit":
        """A bandit whose every decision brings `dim` features for each of its options."""
        dim = checks.integer(dim, "dim")
        limits.within(dim, limits.MAX_DIM, "features", _FEWER_DIMENSIONS)
        entries = options.get("feature_names")
        if entries is not None:
            entries = options["feature_names"] = checks.labels(entries, "feature_names", dim)
        cov = aligned(options.get("prior_cov", 1.0), "prior_cov", entries, entries)
        options["prior_cov"] = checks.covariance(cov, "prior_cov", dim)
        return cls(None, **options)

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {}
        if self.actions is None:
            if np.ndim(self.prior_cov) != 2:
                raise InputError("actions is None; for changing features use Bandit.contextual")
            count, dim = None, len(self.prior_cov)
        elif isinstance(self.actions, Diagonal):
            count = dim = len(self.actions)
            actions = self.actions if dim > limits.MAX_DIM else checks.frozen(self.actions.dense())
        else:
            actions = checks.floats(labelled(self.actions), "actions")
            if actions.ndim != 2 or actions.size == 0:
                raise InputError(
                    f"actions must have shape (arms, features), not {actions.shape}; "
                    "for arms without features use Bandit.independent"
                )
            count, dim = actions.shape
            limits.within(count, limits.MAX_ARMS, "arms", "leave out arms that cannot win")
            limits.within(dim, limits.MAX_DIM, "features", _FEWER_DIMENSIONS)
        check_reward(
            self.reward if isinstance(self.reward, str) else checks.part(self.reward, "reward")
        )
        checks.part(self.prior, "prior")
        if not isinstance(self.costs, bool):
            raise InputError(f"costs must be True or False, not {self.costs!r}")
        if (
            isinstance(self.reward, str)
            and checks.is_prior(self.noise_sd)
            and not self.family.has_noise
        ):
            raise InputError(f"there is no noise_sd to infer with {self.family}; leave it out")
        if self.names is not None:
            fields["names"] = checks.labels(self.names, "names", count)
        if self.feature_names is not None:
            fields["feature_names"] = checks.labels(self.feature_names, "feature_names", dim)
        names, entries = fields.get("names"), fields.get("feature_names")
        if self.actions is not None:
            ordered = aligned(self.actions, "actions", names, entries)
            if ordered is not self.actions:
                actions = checks.floats(ordered, "actions")
            fields["actions"] = actions
            if entries is None and _is_identity(actions):
                entries = names or range(dim)
            elif entries is None and _has_named_columns(ordered):
                entries = fields["feature_names"] = checks.labels(ordered.columns, "actions")
        fields["prior_mean"] = _prior_mean(aligned(self.prior_mean, "prior_mean", entries), dim)
        cov = aligned(self.prior_cov, "prior_cov", entries, entries)
        fields["prior_cov"] = checks.covariance(cov, "prior_cov", dim)
        fields["prior_scale"] = checks.positive_or_prior(self.prior_scale, "prior_scale")
        fields["noise_sd"] = checks.positive_or_prior(self.noise_sd, "noise_sd")
        if self.common_share is not None:
            fields["common_share"] = _common_share(self.common_share)
        if self.noise_ratios is not None:
            arms = names or (range(count) if count else ())
            fields["noise_ratios"] = _noise_ratios(self.noise_ratios, arms)
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def dim(self) -> int:
        """d, the length of θ."""
        return len(self.prior_cov)

    @property
    def num_arms(self) -> int | None:
        """K, or None for a contextual bandit without names, where it may vary."""
        if self.actions is not None:
            return len(self.actions)
        return None if self.names is None else len(self.names)

    @cached_property
    def is_independent(self) -> bool:
        """Whether θ is simply the arms' means."""
        return self.actions is not None and _is_identity(self.actions)

    def replace(self, **changes: Any) -> "Bandit":
        """A copy with some arguments changed."""
        return replace(self, **changes)

    def __repr__(self) -> str:
        costs = ", costs=True" * self.costs
        return f"Bandit(num_arms={self.num_arms}, dim={self.dim}, reward={self.reward!r}{costs})"

    @cached_property
    def family(self) -> Any:
        return family_of(self.reward, costs=self.costs)

    @cached_property
    def options(self) -> Any:
        """`actions` in the form that is cheapest to multiply."""
        return Diagonal(np.ones(self.dim)) if self.is_independent else self.actions

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {name: index for index, name in enumerate(self.names)}


def _is_identity(actions: Any) -> bool:
    return isinstance(actions, Diagonal) or np.array_equal(actions, np.eye(actions.shape[1]))


def _has_named_columns(actions: Any) -> bool:
    return isinstance(actions, pd.DataFrame) and all(isinstance(x, str) for x in actions.columns)


def _prior_mean(value: Any, dim: int) -> Any:
    if checks.is_prior(value):
        return checks.prior(value, "prior_mean", positive=False)
    mean = checks.floats(value, "prior_mean")
    if mean.shape not in ((), (dim,)):
        raise InputError(f"prior_mean has shape {mean.shape}; give one number or {dim}")
    return checks.frozen(np.broadcast_to(mean, (dim,)).copy())


def _common_share(value: Any) -> Any:
    if not checks.is_prior(value):
        if checks.share(value, "common_share") == 1:
            raise InputError("common_share must be below 1; if all tasks have one θ, they are one")
        return float(value)
    if getattr(checks.prior(value, "common_share", positive=True).support, "upper_bound", 2) > 1:
        raise InputError("the prior for common_share must be over 0 to 1, as a Beta is")
    return value


def _noise_ratios(value: Any, arms: Sequence[Any]) -> np.ndarray:
    if not arms:
        raise InputError("noise_ratios belong to arms, so give this contextual bandit names")
    ratios = checks.floats(aligned(value, "noise_ratios", arms), "noise_ratios")
    if ratios.shape != (len(arms),) or (ratios <= 0).any():
        raise InputError(f"noise_ratios must be a number above 0 for each of the {len(arms)} arms")
    return ratios


def noise_ratios(bandit: Bandit, arms: np.ndarray) -> np.ndarray | None:
    """The factor on the noise sd for each of these arms, or None if it is always 1."""
    applies = bandit.noise_ratios is not None and bandit.reward == "gaussian"
    return bandit.noise_ratios[arms] if applies else None


def refused_reward(bandit: Bandit, rewards: np.ndarray) -> tuple[int, str] | None:
    """The position of the first number that cannot be a reward here, and the reason."""
    if bandit.reward == "gaussian" or not (bad := bandit.family.refuses(rewards)).any():
        return None
    return int(bad.argmax()), f"{bandit.family.requirement}, not {rewards[bad.argmax()]:g}"


def arm_labels(bandit: Bandit, count: int) -> list[Any]:
    """How users refer to each of `count` options."""
    return list(range(count) if bandit.names is None else bandit.names)


def theta_names(bandit: Bandit) -> tuple[Any, ...] | None:
    """The names of θ's entries, if they have any."""
    return bandit.feature_names or (bandit.names if bandit.is_independent else None)


def theta_axis(bandit: Bandit) -> Sequence[Any] | None:
    """What labels along θ are matched with. Independent arms without names have their indices."""
    return theta_names(bandit) or (range(bandit.dim) if bandit.is_independent else None)


def arm_axis(bandit: Bandit) -> Sequence[Any] | None:
    """What labels along the arms are matched with. Options that change and have no names: None."""
    return bandit.names or (None if bandit.actions is None else range(len(bandit.actions)))


def theta_labels(bandit: Bandit) -> list[Any]:
    """How users refer to each entry of θ."""
    return list(theta_names(bandit) or range(bandit.dim))


def arm_indices(bandit: Bandit, arms: np.ndarray, count: int | None, where: str) -> np.ndarray:
    """The positions of `arms` among `count` options; a `count` of None sets no upper end."""
    # Long logs repeat few arms many times, so each distinct one is looked up once.
    few = len(arms) <= 1
    codes, distinct = (slice(None), arms) if few else pd.factorize(arms, use_na_sentinel=False)
    positions = np.array([arm_position(bandit, arm, count) for arm in distinct], dtype=np.int64)
    indices = positions[codes]
    if (indices < 0).any():
        row = int(np.argmax(indices < 0))
        if bandit.names is not None:
            known = ", ".join(map(repr, bandit.names[:8])) + ", ..." * (len(bandit.names) > 8)
        else:
            known = "indices from 0" + ("" if count is None else f" to {count - 1}")
        arm = arms[row].item() if isinstance(arms[row], np.generic) else arms[row]
        raise InputError(f"{where}, row {row}: unknown arm {arm!r}; the arms are {known}")
    return indices


def arm_position(bandit: Bandit, arm: Any, count: int | None) -> int:
    """−1 if there is no such arm. A log's names are text, so 7 also names the arm "7"."""
    if bandit.names is not None and arm in bandit._positions:
        return bandit._positions[arm]
    is_number = isinstance(arm, numbers.Real) and not isinstance(arm, bool)
    if not (is_number and float(arm).is_integer()):
        return -1
    if bandit.names is not None:
        return bandit._positions.get(str(int(arm)), -1)
    return int(arm) if 0 <= int(arm) < (count or limits.MAX_ARMS) else -1


def per_arm_features(context: ArrayLike, num_arms: int, *, intercept: bool = True) -> np.ndarray:
    """Features that give each arm its own coefficients on a context vector.

    A context of shape (c,) or (N, c) gives (K, K·w) or (N, K, K·w), where w is c, plus one with
    `intercept`. Arm k's block of θ is [k·w, (k + 1)·w), and begins with its intercept.
    """
    num_arms = checks.integer(num_arms, "num_arms")
    values = checks.floats(context, "context")
    if values.ndim not in (1, 2):
        raise InputError(f"context must have shape (c,) or (N, c), not {values.shape}")
    if intercept:
        values = np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)
    limits.within(values.size * num_arms**2, limits.MAX_CELLS, "feature values", "use fewer rows")
    blocks = np.einsum("kl,...c->...klc", np.eye(num_arms), values)
    return blocks.reshape(*values.shape[:-1], num_arms, num_arms * values.shape[-1])
