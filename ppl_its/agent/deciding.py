"""From an agent's draws to its arms and their chances, under any rule.

Thompson sampling is done here in NumPy, so that any number of options and rows costs no compiling.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, random

from ppl_its.errors import InputError
from ppl_its.model.arm_values import Values
from ppl_its.policies.registry import Policy
from ppl_its.policies.rule import Outlook
from ppl_its.posterior.tables import among_best, slices
from ppl_its.runtime.compiling import compiled, float64
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.size_classes import size_class, widened

_TRIES = 256  # of a rule that is asked for several arms


def scores_of(draws: Values, options: Any) -> np.ndarray:
    """(K,): of one draw. Unlike a matrix product, this gives equal options exactly equal scores."""
    linear = draws.theta if isinstance(options, Diagonal) else (options * draws.theta).sum(-1)[None]
    return draws.scores(linear)[0]


def best_first(scores: np.ndarray, offered: np.ndarray, count: int, entropy: Any) -> np.ndarray:
    """The `count` best arms on offer. Equal ones get equal chances."""
    rivals = scores[offered]
    least = rivals.max() if count == 1 else np.partition(rivals, -count)[-count]
    (arms,) = (offered & (scores >= least)).nonzero()
    if len(arms) == 1:
        return arms
    arms = np.random.default_rng(entropy).permutation(arms)
    return arms[np.argsort(-scores[arms], kind="stable")[:count]]


def thompson_chances(
    draws: Values, weights: np.ndarray, options: Any, offered: np.ndarray, top: int
) -> np.ndarray:
    """(N, K), for options (N, K, d) or (K, d) and what is `offered` (N, K)."""
    result, single = np.empty(offered.shape), weights.astype(np.float32)
    fixed = None if options.ndim == 3 else draws.scores(draws.linear(options)).T[None]
    # Pieces that fit in a processor's cache are twice as fast as large ones.
    for at in slices(len(offered), 8 * offered.shape[1] * len(draws)):
        values = _many_scores(draws, options[at]) if fixed is None else fixed
        if not offered[at].all():
            values = np.where(offered[at, :, None], values, -np.inf)
        wins: Any = values == values.max(1, keepdims=True)
        if top > 1 or np.count_nonzero(wins) > wins[:, 0].size:
            wins = among_best(values.transpose(0, 2, 1), top).transpose(0, 2, 1)
        result[at] = (wins.reshape(-1, len(weights)) @ single).reshape(wins.shape[:2])
    return result * (top / result.sum(1, keepdims=True))


def _many_scores(draws: Values, options: np.ndarray) -> np.ndarray:
    """(N, K, n): numbers in the order of each decision's mean rewards."""
    flat, shape = options.reshape(-1, options.shape[2]), (*options.shape[:2], -1)
    if draws.family.part is not None:
        return draws.scores(draws.linear(flat)).T.reshape(shape)
    # Single precision is twice as fast, and is enough for the gaps and the scatter about a mean.
    mean = draws.theta.mean(0)
    gaps = (flat @ mean).reshape(shape)
    scatter = np.ascontiguousarray((draws.theta - mean).T, np.float32)
    values = (flat.astype(np.float32) @ scatter).reshape(shape)
    values += (gaps - gaps.max(1, keepdims=True)).astype(np.float32)
    return values


class Judge:
    """A rule, applied to one posterior at one step."""

    def __init__(
        self, policy: Policy, draws: Values, weights: Any, clock: tuple, seed: int
    ) -> None:
        self.policy, self.draws, self.weights, self.clock = policy, draws, weights, clock
        self.words = np.random.SeedSequence((seed, int(clock[0]))).generate_state(2)

    def scores(self, options: Any, offered: np.ndarray, tries: int = 1) -> np.ndarray:
        """(tries, K), each under a key of its own."""
        return self._run(_scores, (self.policy, tries), options, offered)

    def chances(self, options: Any, offered: np.ndarray, top: int) -> np.ndarray:
        """(K,): of being among the `top` arms that the rule returns."""
        if top == 1:
            return self._run(_chances, self.policy, options, offered)
        scores = np.where(offered, self.scores(options, offered, _TRIES).clip(-1e308), -np.inf)
        return among_best(scores, top).mean(0)

    @float64
    def _run(self, function: Any, static: Any, options: Any, offered: np.ndarray) -> np.ndarray:
        # A user's rule may count the arms, and so sees no padding.
        width = size_class(len(offered) + 1) if self.policy.is_built_in else len(offered)
        values = widened(self.draws.means(self.draws.linear(options)), None, width)
        outlook = Outlook(values, self.weights, widened(offered, width), *self.clock)
        found = compiled(function, static, self.words, outlook)(self.words, outlook)
        result = np.array(found)[..., : len(offered)]
        if np.isnan(result[..., offered]).any():
            raise InputError(f"the rule {self.policy.name} gave NaN for an arm that is on offer")
        return result


def _key(words: Array) -> Array:
    return random.wrap_key_data(words, impl="threefry2x32")


def _scores(static: tuple[Policy, int], words: Array, outlook: Outlook) -> Array:
    policy, tries = static
    return jax.vmap(lambda key: policy.scores(key, outlook)[0])(random.split(_key(words), tries))


def _chances(policy: Policy, words: Array, outlook: Outlook) -> Array:
    return policy.chances(_key(words), outlook)
