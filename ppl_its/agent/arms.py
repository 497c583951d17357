"""Giving a learner one more arm, which no expert passed over because none was offered it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ppl_its.agent.knowledge import Knowledge
from ppl_its.errors import InputError
from ppl_its.inference.fast.reward_statistics import GaussianRewards, Rewards
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.problem import Bandit, Demonstrations, Problem, checks
from ppl_its.problem.aligning import aligned
from ppl_its.runtime.diagonal import Diagonal, compact
from ppl_its.runtime.size_classes import widened


class Grown(NamedTuple):
    knowledge: Knowledge
    encoding: Encoding | None
    places: np.ndarray  # of the old θ's entries in the new one


def with_arm(
    known: Knowledge,
    encoding: Encoding | None,
    name: Any,
    features: Any,
    prior_mean: float | None,
    prior_sd: float | None,
) -> Grown:
    """With a new last arm. See `Agent.add_arm`."""
    old, rewards = known.problem.bandit, known.evidence.rewards
    before = encoding
    places, is_plain = np.arange(old.dim), prior_mean is None and prior_sd is None
    if encoding is not None and name is not None and isinstance(features, Mapping | None):
        encoding, places = encoding.with_arm(name, features)
        name = encoding.arms[-1]
    else:  # An arm that is given by its encoded features has no raw columns.
        encoding = None
    if before and encoding and not old.is_independent and is_plain:
        bandit = _with_columns(old, before, encoding, places)
    else:
        bandit = _with_arm(old, name, features, prior_mean, prior_sd)
        bandit = bandit.replace(encoding=encoding) if isinstance(bandit, LogBandit) else bandit
    demos = [_not_offered(log, bandit, places) for log in known.problem.demos]
    rewards = _moved(rewards, bandit, places)
    state = (known.weights, known.fade, known.observed)
    return Grown(Knowledge.of(Problem.of(bandit, demos), rewards, *state), encoding, places)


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
    if not np.allclose(default.prior_cov, old.prior_cov, rtol=1e-9, atol=0):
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
        prior_cov=_extended(old.prior_cov, variance),
        feature_names=None,
    )


def _extended(cov: Any, variance: float) -> Any:
    """A covariance, or a vector of variances, with one more entry that is independent."""
    cov = cov if cov.ndim == 1 else compact(cov)
    if isinstance(cov, np.ndarray) and cov.ndim == 2:
        return block_diag(cov, variance)
    return np.append(cov if cov.ndim == 1 else cov.diagonal(), variance)


def _not_offered(log: Demonstrations, bandit: Bandit, places: np.ndarray) -> Demonstrations:
    count, features, expert = bandit.num_arms or 1, log.features, log.expert
    offered = np.ones((len(log), count - 1), bool) if log.available is None else log.available
    if features is not None:
        features = np.zeros((len(log), count, bandit.dim))
        features[:, :-1, places] = log.features
    if len(places) < bandit.dim and np.ndim(cov := expert.belief_cov):
        variance = (cov if cov.ndim == 1 else cov.diagonal()).mean()
        for _ in range(bandit.dim - len(places)):
            cov = _extended(cov, variance)
        expert = replace(expert, belief_cov=cov[np.ix_(*[_order(places, bandit.dim)] * cov.ndim)])
    return replace(log, expert=expert, available=widened(offered, None, count), features=features)


def _moved(rewards: Any, bandit: Bandit, places: np.ndarray) -> Rewards:
    rewards, order = rewards.widened(bandit.num_arms, bandit.dim), _order(places, bandit.dim)
    if isinstance(rewards, GaussianRewards):
        return jax.tree.map(lambda x: x[np.ix_(*[order] * x.ndim)] if np.ndim(x) else x, rewards)
    if rewards.is_separable:
        return rewards
    past = rewards.past and _moved(rewards.past, bandit, places)
    design = bandit.actions if rewards.per_arm else rewards.design[:, order]
    return replace(rewards, design=design, past=past)


def _order(places: np.ndarray, dim: int) -> np.ndarray:
    """For each entry of the new θ, its place in the old one with the new entries at its end."""
    return np.argsort(np.concatenate([places, np.setdiff1d(np.arange(dim), places)]))
