"""Giving a learner one more arm, which no expert passed over because none was offered it."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from ppl_its.errors import InputError
from ppl_its.inference.rewards import Rewards
from ppl_its.problem import Bandit, Demonstrations, Problem, checks
from ppl_its.problem.aligning import aligned


def with_arm(
    problem: Problem,
    rewards: Rewards,
    name: Any,
    features: Any,
    prior_mean: float | None,
    prior_sd: float | None,
) -> tuple[Problem, Rewards]:
    """The problem and the reward statistics with a new last arm. See `Agent.add_arm`."""
    old = problem.bandit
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
    grown = bandit.dim - old.dim
    demos = [_not_offered(log, old.num_arms, grown) for log in problem.demos]
    return Problem.of(bandit, demos), rewards.with_arm(bandit)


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
    variance = np.diag(old.prior_cov).mean()
    if sd is not None:
        if checks.is_prior(old.prior_scale):
            raise InputError("the prior's scale is inferred, so leave prior_sd out")
        checks.positive_or_prior(checks.number(sd, "prior_sd"), "prior_sd")
        variance = (sd / old.prior_scale) ** 2
    return old.replace(
        actions=np.eye(old.dim + 1),
        names=names,
        prior_mean=means,
        prior_cov=block_diag(old.prior_cov, variance),
        feature_names=None,
    )


def _not_offered(log: Demonstrations, num_arms: int, grown: int) -> Demonstrations:
    offered = np.ones((len(log), num_arms), bool) if log.available is None else log.available
    features, expert = log.features, log.expert
    if features is not None:
        features = np.pad(features, [(0, 0), (0, 1), (0, grown)])
    if grown and np.ndim(expert.belief_cov):
        cov = expert.belief_cov if expert.belief_cov.ndim == 2 else np.diag(expert.belief_cov)
        expert = replace(expert, belief_cov=block_diag(cov, np.diag(cov).mean()))
    available = np.pad(offered, [(0, 0), (0, 1)])
    return replace(log, expert=expert, available=available, features=features)
