"""The choices as counts for each distinct choice set, and the collapsed route's Eq. 2.1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_its.errors import SamplerError
from ppl_its.problem import Expert, Problem, limits
from ppl_its.runtime.linalg import apply, apply_transposed, product, pytree, static, transpose


@pytree
class Choices:
    """How often each of J experts chose each of K options, in each set of options offered.

    The sets lie in B blocks of S. A block belongs to one expert, and a long log takes several, so
    that one busy expert does not pad all the others. Padding has no counts. Every method takes
    `weights` of shape (J, d): each expert's β ϑ.
    """

    counts: Array  # (B, S, K)
    available: Array | None  # (B, S, K) booleans; None if everything always was
    # (B, S, K, d), or (K, d) if shared, or None for independent arms. For the softmax they are
    # centred, which leaves it as it is.
    features: Array | None
    owner: Array | None  # (B,) each block's expert; None if block j is expert j's
    num_experts: int = static()
    max_rows: int = static()  # The longest log, or d if less: a bound on the rank of `steepness`.
    is_softmax: bool = static()  # If not, the derivatives below only guide a frame.

    def log_likelihood(self, weights: Array) -> Array:
        if not self.is_softmax:
            raise SamplerError(
                "choices.log_likelihood is the softmax's, and these experts lapse or have a choice "
                "rule of their own; use the evidence's frame or log_density"
            )
        logits, odds = self._logits(weights)
        return (self.counts * logits).sum() - (self.counts.sum(-1) * jnp.log(odds.sum(-1))).sum()

    def expand(self, weights: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient (J, d) and negative Hessian (J, d, d)."""
        chances = self._chances(weights)
        expected = chances * self.counts.sum(-1, keepdims=True)
        gradient = self.per_expert(self._weighted_sum(self.counts - expected).sum(1))
        return gradient, self._scatter(expected, chances)

    def steepness(self, weights: Array) -> Array:
        """(J, d, d): a stand-in for the negative Hessian that also suits a greedy expert.

        At the foot of a steep softmax the Hessian grows with β, though the posterior is cut off
        there and not narrowed. The sum of the rows' squared scores equals the Hessian on average
        where choices pin the belief down, and does not grow at such a wall.
        """
        chances = self._chances(weights)
        scores = self._scatter(self.counts, chances)
        # Where the choices are unlikely, the scores are large but the likelihood is flat.
        offered = self.counts.sum(-1)
        miss = 1 - (chances**2).sum(-1)
        expected = self.per_expert((offered * miss).sum(1))
        seen = self.per_expert((offered * (2 - miss) - 2 * (self.counts * chances).sum(-1)).sum(1))
        return scores * jnp.where(seen > expected, expected / seen, 1.0).clip(0, 1)[:, None, None]

    def option_covariance(self) -> Array:
        """(J, d, d): the covariance of the features among the options, averaged over decisions."""
        offered = self.counts.sum(-1, keepdims=True)
        chances = jnp.ones_like(self.counts) if self.available is None else 1.0 * self.available
        chances = chances / chances.sum(-1, keepdims=True)
        rows = self.per_expert(offered.sum((1, 2)))
        return self._scatter(offered * chances, chances) / jnp.maximum(rows, 1)[:, None, None]

    def _logits(self, weights: Array) -> tuple[Array, Array]:
        logits = self.per_block(weights)[:, None, :]
        if self.features is not None:
            logits = apply(self.features, logits)
        masked = logits if self.available is None else jnp.where(self.available, logits, -jnp.inf)
        top = lax.stop_gradient(masked.max(-1, keepdims=True))
        return logits - top, jnp.exp(masked - top)

    def _chances(self, weights: Array) -> Array:
        odds = self._logits(weights)[1]
        return jnp.broadcast_to(odds / odds.sum(-1, keepdims=True), self.counts.shape)

    def _weighted_sum(self, shares: Array) -> Array:
        """(B, S, d): Σₖ share aₖ."""
        return shares if self.features is None else apply_transposed(self.features, shares)

    def _scatter(self, shares: Array, chances: Array) -> Array:
        """(J, d, d): Σ share (a − ā)(a − ā)ᵀ, with ā each set's mean under `chances`."""
        means = self._weighted_sum(chances)
        if self.features is not None and (self.features.ndim == 4 or shares.shape[1] == 1):
            gaps = self.features - means[:, :, None, :]
            shape = (len(gaps), shares.shape[1] * shares.shape[2], gaps.shape[-1])
            weighted = (gaps * shares[..., None]).reshape(shape)
            return self.per_expert(product(transpose(weighted), gaps.reshape(shape)))
        # Expanding the square spares a (B, S, K, d) array.
        totals = shares.sum(1)
        if self.features is None:
            squares = totals[:, None, :] * jnp.eye(totals.shape[-1])
        else:
            squares = product(self.features.T * totals[:, None, :], self.features)
        half = self._weighted_sum(shares) - 0.5 * shares.sum(-1, keepdims=True) * means
        cross = product(transpose(half), means)
        return self.per_expert(squares - cross - transpose(cross))

    def per_block(self, experts: Any) -> Any:
        """(B, ...): each block's own row of every array (J, ...) in a pytree."""
        return experts if self.owner is None else jax.tree.map(lambda x: x[self.owner], experts)

    def per_expert(self, blocks: Array) -> Array:
        """(J, ...): the sum of `blocks` (B, ...) over each expert's own."""
        if self.owner is None:
            return blocks
        return jnp.zeros((self.num_experts, *blocks.shape[1:])).at[self.owner].add(blocks)


class Counted(NamedTuple):
    choices: Choices
    places: list[np.ndarray]  # for each expert (N,): each decision's set among all B × S


def is_softmax(experts: Sequence[Expert]) -> bool:
    return all(x.choice is None and isinstance(x.lapse, float) and not x.lapse for x in experts)


def width_of(problem: Problem) -> int:
    """The most options in any decision."""
    widths = (problem.options(j).shape[-2] for j in range(len(problem.demos)))
    return max(problem.bandit.num_arms or 1, *widths, 1)


def count_choices(problem: Problem) -> Counted:
    """Reduce every expert's log to counts."""
    bandit, logs = problem.bandit, problem.demos
    changing = bandit.actions is None or any(log.features is not None for log in logs)
    width, centred = width_of(problem), all(log.expert.choice is None for log in logs)
    tables = [_sets(problem, j, width, changing, centred) for j in range(len(logs))]
    sizes = np.array([len(table[0]) for table in tables], dtype=int)
    size = int(sizes.max(initial=1))
    if size * len(logs) > 2 * sizes.sum() + 64:
        size = -(-int(sizes.sum()) // len(logs)) + 1
    blocks = np.maximum(1, -(-sizes // size))
    cells = int(blocks.sum()) * size * width * (bandit.dim if changing else 1)
    limits.within(cells, limits.MAX_CELLS, "numbers in the choice sets", "fit a sample of the log")

    starts = (np.cumsum(blocks) - blocks) * size

    def stacked(column: int, fill: Any, *tail: int) -> Any:
        result = np.full((int(blocks.sum()) * size, width, *tail), fill)
        for start, table in zip(starts, tables, strict=True):
            result[start : start + len(table[column])] = table[column]
        return result.reshape(int(blocks.sum()), size, width, *tail)

    features: Any = None
    if changing:
        features = stacked(3, 0.0, bandit.dim)
    elif not bandit.is_independent:
        features = bandit.actions - centred * bandit.actions.mean(0)
    available = stacked(1, True)
    all_offered = available.all() and all(log.available is None for log in logs)
    owner: Any = None if (blocks == 1).all() else np.repeat(np.arange(len(logs)), blocks)
    choices = Choices(
        counts=stacked(0, 0.0),
        available=None if all_offered else available,
        features=features,
        owner=owner,
        num_experts=len(logs),
        max_rows=min(bandit.dim, max((len(log) for log in logs), default=0)),
        is_softmax=is_softmax(problem.experts),
    )
    return Counted(choices, [start + x[2] for start, x in zip(starts, tables, strict=True)])


def _sets(
    problem: Problem, expert: int, width: int, changing: bool, centred: bool
) -> tuple[np.ndarray, ...]:
    """One expert's counts (S, K), options on offer (S, K), each decision's set (N,) and, if
    changing, features (S, K, d)."""
    arms, offered = problem.chosen[expert], problem.demos[expert].available
    if not changing:
        if offered is None or not len(arms):
            return np.bincount(arms, minlength=width)[None], np.ones((1, width), bool), 0 * arms
        packed = np.ascontiguousarray(np.packbits(offered, axis=1))
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first, set_of = np.unique(keys, return_index=True, return_inverse=True)
        limits.within(
            len(first) * width, limits.MAX_CELLS, "numbers in the choice sets", "fit a sample"
        )
        counts = np.bincount(set_of * width + arms, minlength=len(first) * width)
        return counts.reshape(len(first), width), offered[first], set_of
    options = problem.options(expert)
    count, dim = options.shape[-2:]
    limits.within(len(arms) * width * dim, limits.MAX_CELLS, "feature values", "use fewer rows")
    available = np.zeros((len(arms), width), bool)
    if len(arms):
        available[:, :count] = True if offered is None else offered
    features = np.zeros((len(arms), width, dim))
    features[:, :count] = options
    share = available / np.maximum(available.sum(1, keepdims=True), 1)
    features -= centred * np.einsum("nk,nkd->nd", share, features)[:, None, :]
    features[~available] = 0.0
    return np.arange(width) == arms[:, None], available, np.arange(len(arms)), features
