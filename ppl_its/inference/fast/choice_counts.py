"""The choices as counts for each distinct choice set, and the softmax's derivatives on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_its.errors import SamplerError
from ppl_its.problem import Problem, limits
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import (
    LIGHT,
    apply,
    apply_transposed,
    product,
    pytree,
    static,
    transpose,
)
from ppl_its.runtime.loops import namespace, sum_by
from ppl_its.runtime.metering import counted
from ppl_its.runtime.size_classes import size_class, widened


class Factors(NamedTuple):
    """Changing features as `basis @ mixing`, where a few columns of a log fill many entries of θ.

    With a context, each option's features are the same few numbers in its own arm's entries.
    """

    basis: Any  # (..., S, C): the distinct columns
    mixing: Any  # (C, K, d): 1 where a column goes

    def apply(self, weights: Array) -> Array:
        """(..., S, K): the logits, from `weights` (..., d)."""
        return self.basis @ jnp.einsum("ckd,...d->...ck", self.mixing, weights)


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
    max_rows: int = static()  # The longest log, or d if less: bounds `empirical_fisher`'s rank.
    is_softmax: bool = static()  # If not, the derivatives below only guide a frame.
    factors: Factors | None = None  # `features` again, not centred, where that is much cheaper

    @property
    def features_change(self) -> bool:
        return self.features is not None and self.features.ndim == 4

    def as_softmax(self) -> "Choices":
        return replace(self, is_softmax=True)

    def of_first(self, count: int) -> "Choices":
        """Without the later options, where features change and those were never on offer."""
        counts, available = (
            x if x is None else x[..., :count] for x in (self.counts, self.available)
        )
        factors = self.factors and self.factors._replace(mixing=self.factors.mixing[:, :count])
        features = None if self.features is None else self.features[:, :, :count]
        return replace(self, counts=counts, available=available, features=features, factors=factors)  # type: ignore[arg-type]

    def totals(self) -> Array:
        """(J, K): how often each expert chose each option."""
        return self.per_expert(self.counts.sum(1))

    def expected(self, weights: Array) -> Array:
        """(J, K): how often they would on average, in the same decisions."""
        return self.per_expert((self._chances(weights) * self.counts.sum(-1, keepdims=True)).sum(1))

    def log_likelihood(self, weights: Array) -> Array:
        if not self.is_softmax:
            raise SamplerError(
                "choices.log_likelihood is the softmax's, and these experts lapse or have a choice "
                "rule of their own; use the evidence's frame or log_density"
            )
        logits, odds = self._logits(counted(weights))
        return (self.counts * logits).sum() - (self.counts.sum(-1) * jnp.log(odds.sum(-1))).sum()

    def lapsing_log_likelihoods(self, weights: Array, lapse: Array, is_heard: Array) -> Array:
        """(B,): of the experts who are heard (J,), who choose at random with the chance `lapse`."""
        odds, (lapse, is_heard) = (
            self._logits(counted(weights))[1],
            self.per_block((lapse, is_heard)),
        )
        width = (
            self.counts.shape[-1]
            if self.available is None
            else self.available.sum(-1, keepdims=True)
        )
        counts, total = self.counts * is_heard[:, None, None], odds.sum(-1, keepdims=True)
        if self.features_change:  # Each set has one choice, and so needs one logarithm.
            odds = jnp.where(self.counts > 0, odds, 0.0).sum(-1, keepdims=True)
            counts = counts.sum(-1, keepdims=True)
        chances = (1 - lapse[:, None, None]) / total * odds + lapse[:, None, None] / width
        return (counts * jnp.log(jnp.where(counts > 0, chances, 1.0))).sum((1, 2))

    def log_likelihoods(self, weights: Array) -> Array:
        """(J,): each expert's part of the softmax's `log_likelihood`."""
        logits, odds = self._logits(counted(weights))
        log_chances = logits - jnp.log(odds.sum(-1, keepdims=True))
        return self.per_expert((self.counts * log_chances).sum((1, 2)))

    def expand(self, weights: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient (J, d) and negative Hessian (J, d, d)."""
        chances = self._chances(counted(weights, gradients=weights.shape[-1]))
        expected = chances * self.counts.sum(-1, keepdims=True)
        gradient = self.per_expert(self._weighted_sum(self.counts - expected).sum(1))
        return gradient, self._scatter(expected, chances)

    def empirical_fisher(self, weights: Array) -> Array:
        """(J, d, d): a stand-in for the negative Hessian that also suits a greedy expert.

        At the foot of a steep softmax the Hessian grows with β, though the posterior is cut off
        there and not narrowed. The sum of the rows' squared scores equals the Hessian on average
        where choices pin the belief down, and does not grow where they cut it off.
        """
        chances = self._chances(weights)
        scores = self._scatter(self.counts, chances)
        # Where the choices are unlikely, the scores are large but the likelihood is flat.
        offered = self.counts.sum(-1)
        miss = 1 - (chances**2).sum(-1)
        expected = self.per_expert((offered * miss).sum(1))
        seen = self.per_expert((offered * (2 - miss) - 2 * (self.counts * chances).sum(-1)).sum(1))
        return scores * jnp.where(seen > expected, expected / seen, 1.0).clip(0, 1)[:, None, None]

    def variances(self, root: Any, xp: Any) -> Any:
        """(J,): the mean variance of a·x among a decision's options, for x ~ N(0, root rootᵀ).

        `root` is (d, r), or (J, d, r) with one for each expert. `xp` is NumPy or JAX's NumPy.
        """
        shares = xp.ones_like(self.counts) if self.available is None else 1.0 * self.available
        shares = shares / shares.sum(-1, keepdims=True)
        root = self.per_block(root) if root.ndim == 3 else root
        if self.features is None and isinstance(root, Diagonal):
            sets = (shares * (1 - shares) * root.entries.reshape(-1, 1, root.shape[-1]) ** 2).sum(
                -1
            )
        else:
            root = dense(root).reshape(-1, 1, *root.shape[-2:])
            values = root if self.features is None else xp.matmul(self.features, root)
            values = values - values[..., :1, :]  # A large common part would cost precision.
            means = xp.matmul(shares[..., None, :], values)[..., 0, :]
            sets = (shares * (values**2).sum(-1)).sum(-1) - (means**2).sum(-1)
        rows = self.counts.sum(-1)
        totals = xp.stack([(rows * sets).sum(1), rows.sum(1)])
        if self.owner is not None:
            totals = totals @ (self.owner[:, None] == xp.arange(self.num_experts)[None, :])
        return totals[0].clip(0) / totals[1].clip(1e-300)

    def _logits(self, weights: Array) -> tuple[Array, Array]:
        logits = self.per_block(weights)[:, None, :]
        if self.factors:
            logits = self.factors.apply(logits[:, 0])
        elif self.features is not None:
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
        if self.features is not None and (self.features_change or shares.shape[1] == 1):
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


def tally(
    experts: Sequence[Any],
    available: Any,
    features: Any,
    places: Any,
    chosen: Any,
    weights: Any,
    *,
    max_rows: int,
    owner: Any = None,
) -> Choices:
    """Count decisions, in NumPy for a user's log and while JAX traces for a simulated one.

    Args:
        experts: for each, anything with their `choice` and whether they have `lapses`.
        available: (B, S, K), for every set of options.
        features: as in `Choices`, before they are centred.
        places, chosen, weights: (N,): each decision's set among all B × S, its option, its weight.
    """
    xp, is_centred = namespace(chosen), all(x.choice is None for x in experts)
    counts = sum_by(places * available.shape[-1] + chosen, weights, available.size)
    if features is not None and features.ndim == 4:
        shares = available / available.sum(-1, keepdims=True)
        features = features - is_centred * (shares[..., None, :] @ features)
        features = xp.where(available[..., None], features, 0.0)
    elif features is not None:
        features = features - is_centred * features.mean(0)
    is_softmax = is_centred and not any(x.lapses for x in experts)
    counts = 1.0 * counts.reshape(available.shape)
    return Choices(counts, available, features, owner, len(experts), max_rows, is_softmax)


def width_of(problem: Problem) -> int:
    """The most options in any decision."""
    widths = (problem.options(j).shape[-2] for j in range(len(problem.demos)))
    return max(problem.bandit.num_arms or 1, *widths, 1)


def count_choices(problem: Problem, weights: Sequence[np.ndarray] | None = None) -> Counted:
    """Reduce every expert's log to counts. With `weights`, each decision counts so many times."""
    bandit, logs = problem.bandit, problem.demos
    changing = bandit.actions is None or any(log.features is not None for log in logs)
    width = width_of(problem)
    tables = [_sets(problem, j, width, changing) for j in range(len(logs))]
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

    places = [start + table[1] for start, table in zip(starts, tables, strict=True)]
    available = stacked(0, True)
    features: Any = None if bandit.is_independent else bandit.actions
    features = stacked(2, 0.0, bandit.dim) if changing else features
    sets, chosen = (np.concatenate([np.zeros(0, np.int64), *x]) for x in (places, problem.chosen))
    counts = np.concatenate([[], *(log.repeats for log in logs)])
    choices = tally(
        problem.experts,
        available,
        features,
        sets,
        chosen,
        counts * np.concatenate(weights) if weights else counts,
        max_rows=min(bandit.dim, max((log.size for log in logs), default=0)),
        owner=None if (blocks == 1).all() else np.repeat(np.arange(len(logs)), blocks),
    )
    if available.all() and all(log.available is None for log in logs):
        choices = replace(choices, available=None)
    return Counted(replace(choices, factors=_factored(features) if changing else None), places)


def _sets(problem: Problem, expert: int, width: int, changing: bool) -> tuple[np.ndarray, ...]:
    """One expert's offers (S, K), each decision's set (N,), and any features (S, K, d)."""
    arms, offered = problem.chosen[expert], problem.demos[expert].available
    if not changing:
        if offered is None or not len(arms):
            return np.ones((1, width), bool), 0 * arms
        packed = np.ascontiguousarray(np.packbits(offered, axis=1))
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first, set_of = np.unique(keys, return_index=True, return_inverse=True)
        return offered[first], set_of
    options = problem.options(expert)
    count, dim = options.shape[-2:]
    limits.within(len(arms) * width * dim, limits.MAX_CELLS, "feature values", "use fewer rows")
    available = np.zeros((len(arms), width), bool)
    if len(arms):
        available[:, :count] = True if offered is None else offered
    features = np.zeros((len(arms), width, dim))
    features[:, :count] = options
    return available, np.arange(len(arms)), features


def _factored(features: np.ndarray) -> Factors | None:
    """Of features (B, S, K, d), if they are many and have few distinct columns."""
    if features.size <= LIGHT:
        return None
    table = features.reshape(-1, features[0, 0].size)
    marks = (np.random.default_rng(0).random((len(table), 1)) * table).sum(0)
    _, first, column = np.unique(marks, return_index=True, return_inverse=True)
    count = size_class(len(first))
    if 8 * count > table.shape[1] or not np.array_equal(table[:, first[column]], table):
        return None
    basis = widened(table[:, first], None, count).reshape(*features.shape[:2], count)
    mixing = 1.0 * (np.arange(count)[:, None] == column)
    return Factors(basis, mixing.reshape(count, *features.shape[2:]))
