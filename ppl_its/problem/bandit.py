"""The arms, and what is believed about them before any data."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.model.rewards import check_reward, family_of
from ppl_its.problem import checks, limits
from ppl_its.problem.aligning import Axis, Entries, aligned, labelled
from ppl_its.problem.names import Name, first_few
from ppl_its.runtime.diagonal import Diagonal

if TYPE_CHECKING:  # Reading a log does not wait for JAX.
    from jax import Array
    from numpyro.distributions import Distribution

    from ppl_its.model.rewards.family import Family

_FEWER_DIMENSIONS = "describe the arms by fewer features"
_FEWER_ARMS = "leave out arms that cannot win"


@dataclass(frozen=True, eq=False, repr=False, init=False)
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
        value: in place of a·θ, a function of θ and of the options' features (..., K, f), which
            returns their values (..., K). Rewards follow it at θ, and experts at their belief.
        dim: with a `value`, the length of θ. By default it is that of `prior_cov`, or else f.
        num_features: f, for a contextual bandit with a `value`. By default it is `dim`.
        blocks: for each entry of θ the name of its block, or None. Each block's prior sd is times a
            `block_scale` that is inferred, and that stays small unless the data call for more.
        noise_spread: how far the arms differ in the noise of Gaussian rewards, as the sd of its
            logarithm. Above 0, or as a NumPyro distribution, each arm's `arm_noise` is inferred.
        missed_rewards: with a `noise_spread`, K numbers. Each arm's noise is inferred as if it had
            shown one more residual of that size, which allows for rare rewards.
        task_spread: as `noise_spread`, for how far several tasks differ in scale. Each one's
            `task_scale` then multiplies its noise, and its values' gaps from the common mean.
    """

    actions: Float[np.ndarray, "K d"] | Diagonal | None
    _: KW_ONLY
    names: tuple[Name, ...] | None
    prior_mean: Float[np.ndarray, " d"] | Distribution
    prior_cov: Float[np.ndarray, "d d"] | Diagonal
    prior_scale: float | Distribution
    noise_sd: float | Distribution
    noise_ratios: Float[np.ndarray, " K"] | None
    reward: str | Callable[[Array], Distribution]
    feature_names: tuple[Name, ...] | None
    prior: Callable[[int], Distribution] | None
    costs: bool
    common_share: float | Distribution | None
    value: Callable[[Array, Array], Array] | None = None
    blocks: tuple[Name | None, ...] | None = None
    noise_spread: float | Distribution = 0.0
    missed_rewards: Float[np.ndarray, " K"] | None = None
    task_spread: float | Distribution = 0.0

    def __init__(
        self,
        actions: Entries | Diagonal | None,
        *,
        names: Iterable[Name] | None = None,
        prior_mean: Entries | Distribution = 0.0,
        prior_cov: Entries | Diagonal = 1.0,
        prior_scale: float | Distribution = 1.0,
        noise_sd: float | Distribution = 1.0,
        noise_ratios: Entries | None = None,
        reward: str | Callable[[Array], Distribution] = "gaussian",
        feature_names: Iterable[Name] | None = None,
        prior: Callable[[int], Distribution] | None = None,
        costs: bool = False,
        common_share: float | Distribution | None = None,
        value: Callable[[Array, Array], Array] | None = None,
        dim: int | None = None,
        num_features: int | None = None,
        blocks: Iterable[Name | None] | None = None,
        noise_spread: float | Distribution = 0.0,
        missed_rewards: Entries | None = None,
        task_spread: float | Distribution = 0.0,
    ) -> None:
        checks.part(value, "value")
        count, width = _sizes(actions, prior_cov)
        dim = _length_of_theta(dim, width, prior_cov, has_value=value is not None)
        if value is not None and actions is None and num_features is not None:
            width = checks.integer(num_features, "num_features")
        _check_rewards(reward, noise_sd, costs)
        checks.part(prior, "prior")
        arms = None if names is None else checks.labels(names, "names", count)
        columns = None
        if feature_names is not None:
            columns = checks.labels(feature_names, "feature_names", dim)

        actions = aligned(actions, "actions", arms, columns if value is None else None)
        matrix = _matrix(actions)
        entries: Axis | None = columns  # what labels along θ are matched with
        if columns is None and value is None and _is_identity(matrix):
            entries = arms or range(dim)
        elif columns is None and value is None:
            entries = columns = _named_columns(actions)
        prior_cov = aligned(prior_cov, "prior_cov", entries, entries)
        cov = checks.covariance(prior_cov, "prior_cov", dim)
        each_arm = arms or range(count or 0)
        if not each_arm and _spread(noise_spread, "noise_spread") != 0:
            raise InputError("noise_spread is about arms, so give this contextual bandit names")
        vars(self).update(
            actions=matrix,
            names=arms,
            prior_mean=_prior_mean(aligned(prior_mean, "prior_mean", entries), dim),
            prior_cov=cov,
            prior_scale=checks.positive_or_prior(prior_scale, "prior_scale"),
            noise_sd=checks.positive_or_prior(noise_sd, "noise_sd"),
            noise_ratios=_by_arm(noise_ratios, "noise_ratios", each_arm),
            reward=reward,
            feature_names=columns,
            prior=prior,
            costs=costs,
            common_share=_common_share(common_share),
        )
        # Stored studies are found by a digest of the attributes, so these have none by default.
        optional = {
            "value": value,
            "_num_features": None if width == dim else width,
            "blocks": _blocks(blocks, cov),
            "noise_spread": _spread(noise_spread, "noise_spread") or None,
            "task_spread": _spread(task_spread, "task_spread") or None,
            "missed_rewards": _by_arm(missed_rewards, "missed_rewards", each_arm),
        }
        vars(self).update({name: x for name, x in optional.items() if x is not None})

    @classmethod
    def independent(cls, arms: int | Iterable[Name], **options: Any) -> Bandit:
        """Arms with one mean each, from their number or their names.

        Past 2,000 of them, `actions` and `prior_cov` are not arrays, but have a `diagonal()`.
        """
        if not isinstance(arms, Iterable):
            count = checks.integer(arms, "the number of arms")
        else:
            options["names"] = checks.labels(arms, "names")
            count = len(options["names"])
        limits.within(count, limits.MAX_ARMS, "independent arms", _FEWER_ARMS)
        return cls(Diagonal(np.ones(count)), **options)

    @classmethod
    def contextual(cls, dim: int, **options: Any) -> Bandit:
        """A bandit whose every decision brings the features of its options. θ has `dim` entries."""
        dim = checks.integer(dim, "dim")
        limits.within(dim, limits.MAX_DIM, "features", _FEWER_DIMENSIONS)
        entries = options.get("feature_names")
        if entries is not None:
            entries = options["feature_names"] = checks.labels(entries, "feature_names", dim)
        cov = aligned(options.get("prior_cov", 1.0), "prior_cov", entries, entries)
        options["prior_cov"] = checks.covariance(cov, "prior_cov", dim)
        return cls(None, **options)

    @property
    def dim(self) -> int:
        """d, the length of θ."""
        return len(self.prior_cov)

    @property
    def num_features(self) -> int:
        """f, the length of an option's features. Without a `value` it is d."""
        return vars(self).get("_num_features", self.dim)

    @property
    def num_arms(self) -> int | None:
        """K, or None for a contextual bandit without names, where it may vary."""
        if self.actions is not None:
            return len(self.actions)
        return None if self.names is None else len(self.names)

    @cached_property
    def is_independent(self) -> bool:
        """Whether θ is simply the arms' means."""
        return self.value is None and _is_identity(self.actions)

    @property
    def is_linear(self) -> bool:
        """Whether the rewards and the experts' logits both follow a·θ."""
        return self.value is None and self.family.rises

    @property
    def block_names(self) -> tuple[Name, ...]:
        """Of the blocks whose scales are inferred. A user's `prior` takes the place of those."""
        names = self.blocks if self.blocks and self.prior is None else ()
        return tuple(name for name in dict.fromkeys(names) if name is not None)

    @property
    def has_arm_noise(self) -> bool:
        """Whether each arm's noise is inferred."""
        return self.reward == "gaussian" and self.noise_spread != 0

    @property
    def num_plain(self) -> int:
        """How many entries of θ, at its start, go with features as they are given."""
        return self.dim

    def expanded(
        self, features: np.ndarray, arms: Int[np.ndarray, " n"] | None = None
    ) -> np.ndarray:
        """Features (..., K, f), or (n, f) of these `arms`, with any that follow from them."""
        return features

    def replace(self, **changes: Any) -> Bandit:
        """A copy with some arguments changed."""
        if self.value is not None:
            changes = {"num_features": self.num_features} | changes
        return replace(self, **changes)

    def __repr__(self) -> str:
        costs = ", costs=True" if self.costs else ""
        return f"Bandit(num_arms={self.num_arms}, dim={self.dim}, reward={self.reward!r}{costs})"

    @cached_property
    def family(self) -> Family:
        return family_of(self.reward, costs=self.costs)

    @cached_property
    def options(self) -> Float[np.ndarray, "K d"] | Diagonal | None:
        """`actions` in the form that is cheapest to multiply. A contextual bandit has none."""
        return Diagonal(np.ones(self.dim)) if self.is_independent else self.actions

    @cached_property
    def positions(self) -> dict[Name, int]:
        """The index of each arm that has a name."""
        return {name: index for index, name in enumerate(self.names or ())}


def _sizes(
    actions: Entries | Diagonal | None, prior_cov: Entries | Diagonal
) -> tuple[int | None, int]:
    """K, which is None where the options change, and d."""
    if actions is None:
        cov = checks.floats(labelled(prior_cov), "prior_cov")
        if cov.ndim != 2:
            raise InputError("actions is None; for changing features use Bandit.contextual")
        return None, len(cov)
    if isinstance(actions, Diagonal):
        return len(actions), len(actions)
    matrix = checks.floats(labelled(actions), "actions")
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(
            f"actions must have shape (arms, features), not {matrix.shape}; "
            "for arms without features use Bandit.independent"
        )
    count, dim = matrix.shape
    limits.within(count, limits.MAX_ARMS, "arms", _FEWER_ARMS)
    limits.within(dim, limits.MAX_DIM, "features", _FEWER_DIMENSIONS)
    return count, dim


def _length_of_theta(dim: int | None, num_features: int, prior_cov: Any, *, has_value: bool) -> int:
    if dim is None:
        shape = np.shape(checks.floats(labelled(prior_cov), "prior_cov")) if has_value else ()
        return shape[0] if shape else num_features
    dim = checks.integer(dim, "dim")
    limits.within(dim, limits.MAX_DIM, "entries of theta", "use fewer")
    if dim != num_features and not has_value:
        raise InputError(f"dim is {dim}, but a·θ needs {num_features}; give a value function too")
    return dim


def _check_rewards(reward: str | Callable, noise_sd: float | Distribution, costs: bool) -> None:
    if not isinstance(reward, str):
        checks.part(reward, "reward")
    check_reward(reward)
    if not isinstance(costs, bool):
        raise InputError(f"costs must be True or False, not {costs!r}")
    if isinstance(reward, str) and checks.is_prior(noise_sd):
        family = family_of(reward)
        if not family.has_noise:
            raise InputError(f"there is no noise_sd to infer with {family}; leave it out")


def _matrix(actions: Entries | Diagonal | None) -> Float[np.ndarray, "K d"] | Diagonal | None:
    if isinstance(actions, Diagonal):
        return checks.written_out_if_small(actions)
    return None if actions is None else checks.floats(actions, "actions")


def _is_identity(actions: Float[np.ndarray, "K d"] | Diagonal | None) -> bool:
    if isinstance(actions, np.ndarray):
        return np.array_equal(actions, np.eye(actions.shape[1]))
    return actions is not None


def _named_columns(actions: object) -> tuple[Name, ...] | None:
    if isinstance(actions, pd.DataFrame) and all(isinstance(x, str) for x in actions.columns):
        return checks.labels(actions.columns, "actions")
    return None


def _prior_mean(value: Entries | Distribution, dim: int) -> Float[np.ndarray, " d"] | Distribution:
    if checks.is_prior(value):
        return checks.prior(value, "prior_mean", positive=False)
    mean = checks.floats(value, "prior_mean")
    if mean.shape not in ((), (dim,)):
        raise InputError(f"prior_mean has shape {mean.shape}; give one number or {dim}")
    return checks.frozen(np.broadcast_to(mean, (dim,)).copy())


def _common_share(value: float | Distribution | None) -> float | Distribution | None:
    if value is None:
        return None
    if checks.is_prior(value):
        return checks.prior(value, "common_share", positive=True, most=1)
    if checks.share(value, "common_share") == 1:
        raise InputError("common_share must be below 1; if all tasks have one θ, they are one")
    return float(value)


def _by_arm(
    value: Entries | None, name: str, arms: Sequence[Name]
) -> Float[np.ndarray, " K"] | None:
    if value is None:
        return None
    if not arms:
        raise InputError(f"{name} belong to arms, so give this contextual bandit names")
    numbers = checks.floats(aligned(value, name, arms), name)
    if numbers.shape != (len(arms),) or (numbers <= 0).any():
        raise InputError(f"{name} must be a number above 0 for each of the {len(arms)} arms")
    return numbers


def _spread(value: float | Distribution, name: str) -> float | Distribution:
    if not checks.is_prior(value) and checks.number(value, name, minimum=0) == 0:
        return 0.0
    return checks.positive_or_prior(value, name)


def _blocks(
    value: Iterable[Name | None] | None, cov: Float[np.ndarray, "d d"] | Diagonal
) -> tuple[Name | None, ...] | None:
    if value is None:
        return None
    blocks = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else ()
    if len(blocks) != len(cov) or not all(isinstance(x, str | int | None) for x in blocks):
        raise InputError(f"blocks must be a name, or None, for each of θ's {len(cov)} entries")
    codes = pd.factorize(np.array(blocks, object))[0]
    if isinstance(cov, np.ndarray) and cov[codes[:, None] != codes].any():
        raise InputError("prior_cov ties entries of different blocks; give those a covariance of 0")
    return blocks


def noise_ratios(bandit: Bandit, arms: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"] | None:
    """The factor on the noise sd for each of these arms, or None if it is always 1."""
    if bandit.noise_ratios is None or bandit.reward != "gaussian":
        return None
    return bandit.noise_ratios[arms]


def refused_reward(bandit: Bandit, rewards: Float[np.ndarray, " n"]) -> tuple[int, str] | None:
    """The position of the first number that cannot be a reward here, and the reason."""
    if bandit.reward == "gaussian":  # It takes any number, and its family would import JAX.
        return None
    is_refused = bandit.family.refuses(rewards)
    if not is_refused.any():
        return None
    first = int(is_refused.argmax())
    return first, f"{bandit.family.requirement}, not {rewards[first]:g}"


def arm_labels(bandit: Bandit, count: int) -> list[Name]:
    """How users refer to each of `count` options."""
    return list(range(count) if bandit.names is None else bandit.names)


def arm_axis(bandit: Bandit) -> Sequence[Name] | None:
    """What labels along the arms are matched with. Options that change and have no names: None."""
    if bandit.actions is None:
        return bandit.names
    return bandit.names or range(len(bandit.actions))


def theta_axis(bandit: Bandit) -> Sequence[Name] | None:
    """What labels along θ are matched with. Independent arms without names have their indices."""
    return bandit.feature_names or (arm_axis(bandit) if bandit.is_independent else None)


def feature_axis(bandit: Bandit, features: Any) -> Sequence[Name] | None:
    """What the labels along these features are matched with. A `value` takes them in order."""
    axis = theta_axis(bandit) if bandit.value is None else None
    is_plain = bandit.num_plain < bandit.dim and np.shape(features)[-1:] != (bandit.dim,)
    return axis[: bandit.num_plain] if axis and is_plain else axis


def theta_labels(bandit: Bandit) -> list[Name]:
    """How users refer to each entry of θ."""
    return list(theta_axis(bandit) or range(bandit.dim))


def arm_indices(
    bandit: Bandit, arms: np.ndarray, count: int | None, where: str
) -> Int[np.ndarray, " n"]:
    """The positions of `arms` among `count` options; a `count` of None sets no upper end."""
    if len(arms) > 1:  # Long logs repeat few arms many times, so each is looked up once.
        codes, distinct = pd.factorize(arms, use_na_sentinel=False)
    else:
        codes, distinct = slice(None), arms
    positions = np.array([arm_position(bandit, arm, count) for arm in distinct], dtype=np.int64)
    indices = positions[codes]
    if (indices >= 0).all():
        return indices
    if bandit.names is not None:
        known = first_few(bandit.names)
    else:
        known = "indices from 0" + ("" if count is None else f" to {count - 1}")
    row = int(np.argmax(indices < 0))
    arm = arms[row].item() if isinstance(arms[row], np.generic) else arms[row]
    raise InputError(f"{where}, row {row}: unknown arm {arm!r}; the arms are {known}")


def arm_position(bandit: Bandit, arm: Name, count: int | None) -> int:
    """−1 if there is no such arm. A log's names are text, so 7 also names the arm "7"."""
    if bandit.names is not None and arm in bandit.positions:
        return bandit.positions[arm]
    is_number = isinstance(arm, numbers.Real) and not isinstance(arm, bool)
    if not (is_number and float(arm).is_integer()):
        return -1
    if bandit.names is not None:
        return bandit.positions.get(str(int(arm)), -1)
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
