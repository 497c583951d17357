"""An agent's arms over time. No expert was offered one that is added, so none passed it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ppl_its.agent.book import objects
from ppl_its.errors import InputError
from ppl_its.io.arm_noise import root_mean_square
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.problem import Bandit, checks
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import arm_labels
from ppl_its.runtime.diagonal import Diagonal, compact
from ppl_its.runtime.size_classes import widened


class AddedArm(NamedTuple):
    """A call of `Agent.add_arm`, as plain data."""

    time: float
    name: Any
    features: dict[str, Any] | list[float] | None = None
    prior_mean: float | None = None
    prior_sd: float | None = None


@dataclass(frozen=True, eq=False)
class Arms:
    bandit: Bandit
    encoding: Encoding | None
    first: tuple[Bandit, Encoding | None]  # those two before any arm was added
    added: tuple[AddedArm, ...] = ()
    # How often each arm has been retired or brought back, so that it is retired if that is odd.
    turns: dict[Any, int] = field(default_factory=dict)

    @classmethod
    def of(cls, bandit: Bandit, encoding: Encoding | None) -> "Arms":
        return cls(bandit, encoding, (bandit, encoding))

    @cached_property
    def labels(self) -> list[Any]:
        return arm_labels(self.bandit, self.bandit.num_arms or 0)

    @cached_property
    def column(self) -> Any:
        """The labels in the type that a DataFrame would give them, which takes time to find."""
        return pd.Series(objects(self.labels)).values

    @cached_property
    def retired(self) -> list[int]:
        return [self.labels.index(arm) for arm, turns in self.turns.items() if turns % 2]

    def turned(self, arm: int) -> "Arms":
        """With an active arm retired, or a retired one brought back."""
        label = self.labels[arm]
        return replace(self, turns=self.turns | {label: self.turns.get(label, 0) + 1})

    def with_arm(self, arm: AddedArm) -> "Arms":
        """With a new last arm."""
        old, before, name, features = self.bandit, self.encoding, arm.name, arm.features
        encoding = None  # An arm that is given by its encoded features has no raw columns.
        if before is not None and name is not None and isinstance(features, Mapping | None):
            encoding, places = before.with_arm(name, features)
            name = encoding.arms[-1]
        is_plain, ratios = arm.prior_mean is None and arm.prior_sd is None, old.noise_ratios
        if before and encoding and not old.is_independent and is_plain:
            bandit = _with_columns(old, before, encoding, places)
        else:
            plain = old if ratios is None else old.replace(noise_ratios=None)
            bandit = _with_arm(plain, name, features, arm.prior_mean, arm.prior_sd)
            bandit = bandit.replace(encoding=encoding) if isinstance(bandit, LogBandit) else bandit
        if ratios is not None:
            bandit = bandit.replace(noise_ratios=np.append(ratios, root_mean_square(ratios)))
        if features is not None and not isinstance(features, Mapping):
            features = bandit.actions[-1].tolist()
        added = (*self.added, arm._replace(name=name, features=features))
        return replace(self, bandit=bandit, encoding=encoding, added=added)


def merged_arms(replicas: Sequence[Arms]) -> Arms:
    """Every replica's arms, in the order in which they were first added."""
    first, calls = replicas[0].first[0], dict[Any, AddedArm]()
    for arms in replicas:
        bandit = arms.first[0]
        if (bandit.names, bandit.num_arms, bandit.dim) != (first.names, first.num_arms, first.dim):
            raise InputError("these replicas were saved in an earlier format, with different arms")
        for at, arm in enumerate(arms.added):
            other = calls.setdefault(label := at if arm.name is None else arm.name, arm)
            if other[1:] != arm[1:]:
                label = first.num_arms + at if arm.name is None else label  # type: ignore[operator]
                raise InputError(f"two replicas added the arm {label!r}, each with other arguments")
            calls[label] = min(other, arm, key=lambda x: x.time)
    added = list(calls.values())
    if first.names is not None:
        added.sort(key=lambda x: x.time)
    turns = sorted((x for arms in replicas for x in arms.turns.items()), key=lambda x: x[1])
    return replace(reduce(Arms.with_arm, added, Arms.of(*replicas[0].first)), turns=dict(turns))


def as_of_now(encoding: Encoding | None, features: Any, available: Any) -> tuple[Any, Any]:
    """Arrays from `Log.options`, which knows only the log's arms, with the arms added since.

    A new arm is on offer if its features follow from the others', as they do from a context.
    """
    if encoding is None or (features is None and not isinstance(available, np.ndarray)):
        return features, available
    coding, count = encoding.coding, len(encoding.arms)
    if isinstance(available, np.ndarray) and available.dtype == bool and available.ndim == 1:
        available = widened(available, max(count, len(available)))
    if not isinstance(features, np.ndarray) or features.shape[-1:] >= (coding.dim,):
        if (
            getattr(features, "ndim", 0) == 2
            and available is not None
            and len(features) < count == len(available)
        ):
            return widened(features, count), available
        return features, available
    earlier = (replace(coding, arms=coding.arms[:n]) for n in range(count - 1, 0, -1))
    if (old := next((x for x in earlier if x.dim == features.shape[-1]), None)) is None:
        return features, available
    names, rows = (
        pd.Index(coding.names()),
        features.ndim > 1 and features.shape[-2] == len(old.arms),
    )
    shape = (*features.shape[:-2], count) if rows else features.shape[:-1]
    grown = np.zeros((*shape, coding.dim))
    (grown[..., : len(old.arms), :] if rows else grown)[..., names.get_indexer(old.names())] = (
        features
    )
    if rows and available is None and coding.features:
        available = np.arange(count) < len(old.arms) if features.ndim == 2 else None
    elif rows and available is None:
        first = f"[{old.arms[0]}]"
        stems = [name.removesuffix(first) for name in old.names() if name.endswith(first)]
        context = grown[..., 0, names.get_indexer([stem + first for stem in stems])]
        for at, arm in enumerate(coding.arms[len(old.arms) :], len(old.arms)):
            grown[..., at, names.get_indexer([f"{stem}[{arm}]" for stem in stems])] = context
    return grown, available


def encoding_of(bandit: Bandit) -> Encoding | None:
    """That of a log's bandit, unless its arms or its θ have been replaced."""
    encoding = bandit.encoding if isinstance(bandit, LogBandit) else None
    fits = encoding and (encoding.arms, encoding.coding.dim) == (bandit.names, bandit.dim)
    return encoding if fits else None


def _with_columns(old: Bandit, before: Encoding, after: Encoding, places: np.ndarray) -> Bandit:
    """The log's default prior. If the user has changed it, the new entries are independent."""
    is_inferred = checks.is_prior(old.prior_mean)
    like = old.replace(prior_mean=0.0) if is_inferred else old
    default, bandit = before.bandit(like), after.bandit(like)
    mean, cov = bandit.prior_mean.copy(), bandit.prior_cov.copy()
    mean[places] = like.prior_mean
    added = old.prior_cov - default.prior_cov  # The default itself adds to a noisy arm's variance.
    is_wider = old.noise_ratios is not None and np.linalg.eigvalsh(added)[0] > -1e-9 * added.max()
    if not (is_wider or np.allclose(default.prior_cov, old.prior_cov, rtol=1e-9, atol=0)):
        cov[places], cov[:, places] = 0.0, 0.0
    cov[np.ix_(places, places)] = old.prior_cov
    mean = old.prior_mean if is_inferred else mean
    return bandit.replace(prior_mean=mean, prior_cov=cov, prior=old.prior)


def _with_arm(
    old: Bandit, name: Any, features: Any, prior_mean: float | None, prior_sd: float | None
) -> Bandit:
    if old.num_arms is None:
        raise InputError(
            "this bandit has no list of arms; pass the new option's features to select"
        )
    if old.names is None and name is not None:
        raise InputError("this bandit's arms have no names, so add the arm without one")
    if old.names is not None and name is None:
        raise InputError("this bandit's arms have names, so the new one needs a name")
    names = None if old.names is None else (*old.names, name)
    if old.is_independent and features is None:
        bandit = _with_dimension(old, names, prior_mean, prior_sd)
    elif prior_mean is not None or prior_sd is not None:
        raise InputError("an arm with features takes its prior from them; leave the prior out")
    elif old.actions is None:
        if features is not None:
            raise InputError("in a contextual bandit, features go to select and not to add_arm")
        bandit = old.replace(names=names)
    else:
        if features is None or np.shape(features) != (old.dim,):
            raise InputError(f"the new arm needs features: {old.dim} numbers")
        row = checks.floats(aligned(features, "features", old.feature_names), "features")
        bandit = old.replace(actions=np.vstack([old.actions, row]), names=names)
    return bandit


def _with_dimension(old: Bandit, names: Any, mean: float | None, sd: float | None) -> Bandit:
    """By default the new arm is a priori like the others, and independent of them."""
    if old.prior is not None and (mean is not None or sd is not None):
        raise InputError("the bandit's prior function gives the new arm its prior; leave that out")
    means = old.prior_mean
    if not checks.is_prior(means):
        means = np.append(
            means, means.mean() if mean is None else checks.number(mean, "prior_mean")
        )
    elif mean is not None:
        raise InputError("the arms' common mean is inferred, so leave prior_mean out")
    variance = old.prior_cov.diagonal().mean()
    if sd is not None:
        if checks.is_prior(old.prior_scale):
            raise InputError("the prior's scale is inferred, so leave prior_sd out")
        checks.positive_or_prior(checks.number(sd, "prior_sd"), "prior_sd")
        variance = (sd / old.prior_scale) ** 2
    return old.replace(
        actions=Diagonal(np.ones(old.dim + 1)),
        names=names,
        prior_mean=means,
        prior_cov=extended(old.prior_cov, variance),
        feature_names=None,
    )


def extended(cov: Any, variance: float) -> Any:
    """A covariance, or a vector of variances, with one more entry that is independent."""
    cov = cov if cov.ndim == 1 else compact(cov)
    if isinstance(cov, np.ndarray) and cov.ndim == 2:
        return block_diag(cov, variance)
    return np.append(cov if cov.ndim == 1 else cov.diagonal(), variance)
