"""An agent's arms over time. No expert was offered one that is added, so none passed it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from pandas.api.extensions import ExtensionArray
from scipy.linalg import block_diag

from ppl_its.agent.book import objects
from ppl_its.errors import InputError
from ppl_its.io.coding import Coding
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.problem import Bandit, checks
from ppl_its.problem.aligning import Entries, aligned
from ppl_its.problem.bandit import arm_labels, feature_axis
from ppl_its.problem.names import Name
from ppl_its.runtime.arrays import widened
from ppl_its.runtime.diagonal import Diagonal, compact


class AddedArm(NamedTuple):
    """A call of `Agent.add_arm`. Once `Arms` has taken it, it is plain data."""

    time: float
    name: Name | None
    features: Entries | None = None
    prior_mean: float | None = None
    prior_sd: float | None = None

    @property
    def has_prior(self) -> bool:
        return self.prior_mean is not None or self.prior_sd is not None


@dataclass(frozen=True, eq=False)
class Arms:
    bandit: Bandit
    encoding: Encoding | None
    # Those two before any arm was added.
    first_bandit: Bandit
    first_encoding: Encoding | None
    added: tuple[AddedArm, ...] = ()
    # How often each arm has been retired or brought back, so that it is retired if that is odd.
    turns: dict[Name, int] = field(default_factory=dict)

    @classmethod
    def of(cls, bandit: Bandit, encoding: Encoding | None) -> "Arms":
        return cls(bandit, encoding, bandit, encoding)

    @cached_property
    def labels(self) -> list[Name]:
        return arm_labels(self.bandit, self.bandit.num_arms or 0)

    @cached_property
    def column(self) -> np.ndarray | ExtensionArray:
        """The labels in the type that a DataFrame would give them, which takes time to find."""
        return pd.Series(objects(self.labels)).values

    @cached_property
    def retired(self) -> list[int]:
        return [self.labels.index(arm) for arm, turns in self.turns.items() if turns % 2]

    def features_of(self, arms: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        """A contextual bandit has none of its own, so it is asked only about no arms."""
        options = self.bandit.options
        return np.zeros((0, self.bandit.num_features)) if options is None else options[arms]

    def active(self, offered: Bool[np.ndarray, "... K"]) -> Bool[np.ndarray, "... K"]:
        """Take the retired arms out of `offered`, in place."""
        if self.retired:
            offered[..., self.retired] = False
            if not offered.any(-1).all():
                raise InputError("every available arm is retired")
        return offered

    def turned(self, arm: int) -> "Arms":
        """With an active arm retired, or a retired one brought back."""
        label = self.labels[arm]
        return replace(self, turns=self.turns | {label: self.turns.get(label, 0) + 1})

    def with_arm(self, arm: AddedArm) -> "Arms":
        """With a new last arm."""
        old = self.bandit
        bandit = None
        encoding = None  # An arm that is given by its encoded features has no raw columns.
        if self.encoding and arm.name is not None and isinstance(arm.features, Mapping | None):
            cells = None if arm.features is None else {str(k): x for k, x in arm.features.items()}
            encoding, places = self.encoding.with_arm(arm.name, cells)
            arm = arm._replace(name=encoding.arms[-1])
            if not (old.is_independent or arm.has_prior):
                bandit = _with_columns(old, self.encoding, encoding, places)
        if bandit is None:
            bandit = _with_arm(old.replace(noise_ratios=None, missed_rewards=None), arm)
            if isinstance(bandit, LogBandit):
                bandit = bandit.replace(encoding=encoding)
        bandit = bandit.replace(
            noise_spread=old.noise_spread,
            noise_ratios=_and_a_typical(old.noise_ratios),
            missed_rewards=_and_a_typical(old.missed_rewards),
        )
        if not isinstance(arm.features, Mapping | None):
            arm = arm._replace(features=np.asarray(bandit.actions)[-1].tolist())
        return replace(self, bandit=bandit, encoding=encoding, added=(*self.added, arm))


def _and_a_typical(sds: Float[np.ndarray, " K"] | None) -> Float[np.ndarray, " K+1"] | None:
    """A new arm has shown no noise yet, and may be like any of the others."""
    return None if sds is None else np.append(sds, np.sqrt(np.mean(sds**2)))


def merged_arms(replicas: Sequence[Arms]) -> Arms:
    """Every replica's arms, in the order in which they were first added."""
    first = replicas[0].first_bandit
    calls: dict[Name, AddedArm] = {}
    for arms in replicas:
        bandit = arms.first_bandit
        if (bandit.names, bandit.num_arms, bandit.dim) != (first.names, first.num_arms, first.dim):
            raise InputError("these replicas were saved in an earlier format, with different arms")
        for label, arm in zip(arms.labels[first.num_arms :], arms.added, strict=True):
            other = calls.setdefault(label, arm)
            if other._replace(time=arm.time) != arm:
                raise InputError(f"two replicas added the arm {label!r}, each with other arguments")
            calls[label] = min(other, arm, key=lambda x: x.time)
    added = list(calls.values())
    if first.names is not None:
        added.sort(key=lambda x: x.time)
    merged = reduce(Arms.with_arm, added, Arms.of(first, replicas[0].first_encoding))
    # Sorted, so that each arm's highest count stays.
    turns = sorted((x for arms in replicas for x in arms.turns.items()), key=lambda x: x[1])
    return replace(merged, turns=dict(turns))


def as_of_now(encoding: Encoding | None, features: Any, available: Any) -> tuple[Any, Any]:
    """Arrays from `Log.options`, which knows only the log's arms, with the arms added since.

    Anything else passes as it is. A new arm is on offer if its features follow from the others', as
    they do from a context.
    """
    if encoding is None:
        return features, available
    coding = encoding.coding
    count = len(coding.arms)
    if isinstance(available, np.ndarray) and available.dtype == bool and available.ndim == 1:
        available = widened(available, max(count, len(available)))
    if not isinstance(features, np.ndarray) or not features.ndim:
        return features, available
    if features.shape[-1] >= coding.dim:
        if features.ndim == 2 and available is not None and len(features) < count == len(available):
            features = widened(features, count)
        return features, available
    earlier = (replace(coding, arms=coding.arms[:n]) for n in range(count - 1, 0, -1))
    old = next((x for x in earlier if x.dim == features.shape[-1]), None)
    if old is None:
        return features, available
    grown = np.zeros((*features.shape[:-1], coding.dim))
    grown[..., pd.Index(coding.names()).get_indexer(old.names())] = features
    has_all_arms = features.ndim > 1 and features.shape[-2] == len(old.arms)
    if not has_all_arms:
        return grown, available
    grown = widened(grown, *[None] * (grown.ndim - 2), count)
    if available is None and not coding.features:
        _share_context(grown, old, coding)
    elif available is None and features.ndim == 2:
        available = np.arange(count) < len(old.arms)
    return grown, available


def encoding_of(bandit: Bandit) -> Encoding | None:
    """That of a log's bandit, unless its arms or its θ have been replaced."""
    encoding = bandit.encoding if isinstance(bandit, LogBandit) else None
    fits = encoding and (encoding.arms, encoding.dim) == (bandit.names, bandit.dim)
    return encoding if fits else None


def extended(cov: np.ndarray | Diagonal, variance: float) -> np.ndarray:
    """A covariance, or a vector of variances, with one more entry that is independent."""
    if cov.ndim == 1:
        return np.append(cov, variance)
    cov = compact(cov)
    if isinstance(cov, Diagonal):
        return np.append(cov.diagonal(), variance)
    return block_diag(cov, variance)


def _share_context(features: Float[np.ndarray, "... K d"], old: Coding, new: Coding) -> None:
    """Give the arms that `old` lacks the first arm's context, in place."""
    names = pd.Index(new.names())
    suffix = f"[{old.arms[0]}]"
    stems = [name.removesuffix(suffix) for name in old.names() if name.endswith(suffix)]
    context = features[..., 0, names.get_indexer([stem + suffix for stem in stems])]
    for at in range(len(old.arms), len(new.arms)):
        own = names.get_indexer([f"{stem}[{new.arms[at]}]" for stem in stems])
        features[..., at, own] = context


def _with_columns(old: Bandit, before: Encoding, after: Encoding, places: np.ndarray) -> Bandit:
    """The log's default prior. If the user has changed it, the new entries are independent."""
    is_inferred = checks.is_prior(old.prior_mean)
    like = old.replace(prior_mean=0.0) if is_inferred else old
    bandit = after.bandit(like)
    mean = bandit.prior_mean.copy()
    mean[places] = like.prior_mean
    cov = np.array(bandit.prior_cov)
    if not _has_default_prior(old, before.bandit(like)):
        cov[places] = 0.0
        cov[:, places] = 0.0
    cov[np.ix_(places, places)] = old.prior_cov
    return bandit.replace(
        prior_mean=old.prior_mean if is_inferred else mean, prior_cov=cov, prior=old.prior
    )


def _has_default_prior(bandit: Bandit, default: Bandit) -> bool:
    if np.allclose(default.prior_cov, bandit.prior_cov, rtol=1e-9, atol=0):
        return True
    if bandit.noise_ratios is None and not bandit.has_arm_noise:
        return False
    # A log adds to the variance of a noisy arm.
    excess = np.subtract(bandit.prior_cov, default.prior_cov)
    return bool(np.linalg.eigvalsh(excess)[0] > -1e-9 * excess.max())


def _with_arm(old: Bandit, arm: AddedArm) -> Bandit:
    if old.num_arms is None:
        raise InputError(
            "this bandit has no list of arms; pass the new option's features to select"
        )
    if old.names is None and arm.name is not None:
        raise InputError("this bandit's arms have no names, so add the arm without one")
    if old.names is not None and arm.name is None:
        raise InputError("this bandit's arms have names, so the new one needs a name")
    names = None if old.names is None else (*old.names, arm.name)
    if old.is_independent and arm.features is None:
        return old.replace(
            actions=Diagonal(np.ones(old.dim + 1)),
            names=names,
            feature_names=None,
            blocks=None if old.blocks is None else (*old.blocks, None),
            **_independent_prior(old, arm),
        )
    if arm.has_prior:
        raise InputError("an arm with features takes its prior from them; leave the prior out")
    if old.actions is None:
        if arm.features is not None:
            raise InputError("in a contextual bandit, features go to select and not to add_arm")
        return old.replace(names=names)
    if isinstance(arm.features, Mapping | None) or np.shape(arm.features) != (old.num_features,):
        by_name = ", or its columns by name" if old.num_plain < old.dim else ""
        raise InputError(f"the new arm needs features: {old.num_features} numbers{by_name}")
    row = aligned(arm.features, "features", feature_axis(old, arm.features))
    row = checks.floats(row, "features")
    return old.replace(actions=np.vstack([np.asarray(old.actions), row]), names=names)


def _independent_prior(old: Bandit, arm: AddedArm) -> dict[str, object]:
    """By default the new arm is a priori like the others, and independent of them."""
    if old.prior is not None and arm.has_prior:
        raise InputError("the bandit's prior function gives the new arm its prior; leave that out")
    means = old.prior_mean
    if checks.is_prior(means):
        if arm.prior_mean is not None:
            raise InputError("the arms' common mean is inferred, so leave prior_mean out")
    elif arm.prior_mean is None:
        means = np.append(means, means.mean())
    else:
        means = np.append(means, checks.number(arm.prior_mean, "prior_mean"))
    variance = old.prior_cov.diagonal().mean()
    if arm.prior_sd is not None:
        if checks.is_prior(old.prior_scale):
            raise InputError("the prior's scale is inferred, so leave prior_sd out")
        checks.positive_or_prior(checks.number(arm.prior_sd, "prior_sd"), "prior_sd")
        variance = (arm.prior_sd / old.prior_scale) ** 2
    return {"prior_mean": means, "prior_cov": extended(old.prior_cov, variance)}
