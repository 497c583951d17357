"""The choices and the rewards of several tasks, in arrays whose size is linear in the rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.tasks import Visits
from ppl_its.problem import Problem
from ppl_its.problem.bandit import noise_ratios
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.linalg import apply, pytree, static

# Up to this many entries an `Index` is a matrix, since a fused kernel cannot scatter.
_FEW_ENTRIES = 2_500


@pytree
class Index:
    """For each of n rows, one of `size` others."""

    at: Any  # (n,)
    size: int = static()

    @classmethod
    def of(cls, at: np.ndarray, size: int) -> "Index":
        return cls(at.astype(np.int32), size)  # XLA would narrow it again in every gradient.

    @property
    def _matrix(self) -> Array | None:
        is_small = len(self.at) * self.size <= _FEW_ENTRIES
        return 1.0 * (self.at[:, None] == jnp.arange(self.size)) if is_small else None

    def take(self, values: Array) -> Array:
        """(n, ...), from (size, ...)."""
        if (matrix := self._matrix) is None:
            # XLA would compute a value anew for each row that takes it, unless a scatter stores it.
            stored = jnp.zeros(values.shape).at[jnp.arange(self.size)].add(values)
            return stored.at[self.at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return (jnp.expand_dims(matrix, range(2, 1 + values.ndim)) * values).sum(1)

    def add(self, values: Array) -> Array:
        """(size, ...): the sum of the rows (n, ...) that point to each."""
        if (matrix := self._matrix) is None:
            sums = jax.ops.segment_sum(values, self.at, self.size, mode="promise_in_bounds")
            return sums[jnp.arange(self.size)]  # The same for the gradient, where this scatters.
        return (jnp.expand_dims(matrix.T, range(2, 1 + values.ndim)) * values).sum(1)


@pytree
class Held:
    """P beliefs, each of one expert in one task, and the choices made by them in S sets."""

    expert: Index
    cell: Index
    variance: Any  # (P,): as in `Visits`; one number if it is the same for all
    belief: Index | None  # of each set; None if set p is that of belief p
    counts: Any  # (S, K)
    available: Any  # (S, K); None if everything always was
    features: Any  # (S, K, d), or (K, d) if shared, or None for independent arms

    def __len__(self) -> int:
        return len(self.expert.at)

    def of_sets(self, values: Array) -> Array:
        return values if self.belief is None else self.belief.take(values)

    def sizes(self) -> Array:
        """(P,): how many choices were made by each belief."""
        sizes = self.counts.sum(-1)
        return sizes if self.belief is None else self.belief.add(sizes)

    def chances(self, weights: Array, lapse: Array | None) -> Array:
        """(S, K): of each option. `weights` (P, d) are β ϑ, and `lapse` (J,) the experts' rates."""
        odds = self._logits(weights)[1]
        offered = 1.0 if self.available is None else self.available
        return self._with_lapses(odds / odds.sum(-1, keepdims=True), lapse, offered)

    def _logits(self, weights: Array) -> tuple[Array, Array]:
        """(S, K) twice: the logits less their largest, and the odds of what is on offer."""
        logits = self.of_sets(weights)
        logits = logits if self.features is None else apply(self.features, logits)
        masked = logits if self.available is None else jnp.where(self.available, logits, -jnp.inf)
        top = lax.stop_gradient(masked.max(-1, keepdims=True))
        return logits - top, jnp.exp(masked - top)

    def _with_lapses(self, chances: Array, lapse: Array | None, offered: Any = 1.0) -> Array:
        if lapse is None:
            return chances
        rate = self.of_sets(self.expert.take(lapse))[:, None]
        width = self.counts.shape[1] if self.available is None else self.available.sum(1)[:, None]
        return (1 - rate) * chances + rate * offered / width

    def log_likelihood(self, weights: Array, lapse: Array | None, *, lone: bool) -> Array:
        """Where each set has one `lone` choice, one logarithm serves for all its options."""
        logits, odds = self._logits(weights)
        total = odds.sum(-1, keepdims=True)
        if lapse is None:
            return (self.counts * (logits - jnp.log(total))).sum()
        if lone:
            chosen = (self.counts * odds).sum(-1, keepdims=True)
            return jnp.log(self._with_lapses(chosen / total, lapse)).sum()
        chances = self._with_lapses(odds / total, lapse)
        return (self.counts * jnp.log(jnp.where(self.counts > 0, chances, 1.0))).sum()


def held_beliefs(
    problem: Problem, visits: list[Visits], num_cells: int, width: int, *, lone: bool
) -> tuple[Held | None, np.ndarray]:
    """The beliefs of the `lone` choices, or of all others; and each decision's set, or −1."""
    bandit, logs = problem.bandit, problem.demos
    expert = np.repeat(np.arange(len(logs)), [len(log) for log in logs])
    cell, belief, variance = (np.concatenate(x) for x in zip(*visits, ([], [], []), strict=True))
    informed = np.array([x.lam != 0 for x in problem.experts], bool)[expert]
    (rows,) = np.nonzero(informed & ((belief < 0) == lone))
    places = np.full(len(expert), -1)
    if not len(rows):
        return None, places
    available, features = (x if x is None else x[rows] for x in offers_of(problem, width))
    keys = expert[rows] * num_cells + cell[rows].astype(int)
    _, first, owner = np.unique(keys, return_index=True, return_inverse=True)
    if features is not None:
        keys = owner * len(rows) + np.arange(len(rows))
    elif available is not None:
        offer = np.unique(np.packbits(available, axis=1), axis=0, return_inverse=True)[1]
        keys = owner * len(rows) + offer.ravel()
    _, shown, places[rows] = np.unique(keys, return_index=True, return_inverse=True)
    counts = np.zeros((len(shown), width))
    repeats = np.concatenate([log.repeats for log in logs])
    np.add.at(counts, (places[rows], np.concatenate(problem.chosen)[rows]), repeats[rows])
    shared = None if bandit.is_independent else bandit.actions
    variance = variance[rows[first]]
    held = Held(
        Index.of(expert[rows[first]], len(logs)),
        Index.of(cell[rows[first]], num_cells),
        variance if np.ptp(variance) else variance[0],
        None if len(shown) == len(first) else Index.of(owner[shown], len(first)),
        counts,
        None if available is None else available[shown],
        shared if features is None else features[shown],
    )
    return held, places


def offers_of(problem: Problem, width: int) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Every expert's decisions in turn: what was on offer (N, K), and the features (N, K, d).

    Each is None where it never changes.
    """
    logs, dim = problem.demos, problem.bandit.dim
    changing = any(log.features is not None for log in logs)
    if not changing and all(log.available is None for log in logs):
        return None, None
    ends = np.cumsum([len(log) for log in logs])
    available = np.zeros((ends[-1], width), bool)
    features = np.zeros((ends[-1], width, dim)) if changing else None
    for j, log in enumerate(logs):
        rows, options = slice(ends[j] - len(log), ends[j]), problem.options(j)
        available[rows, : options.shape[-2]] = True if log.available is None else log.available
        if features is not None:
            features[rows, : options.shape[-2]] = dense(options)
    return None if available.all() else available, features


@pytree
class TaskRewards:
    """Sums over the pulls of each task and arm, in (T, K) tables; or else n rows."""

    task: Index | None  # of each row; None for tables
    features: Any  # (n, d) for rows; for tables the actions (K, d), or a `Diagonal`
    trials: Any
    sums: dict[str, Any]  # the family's; for Gaussian rewards their mean
    noise_ratios: Any
    scatter: Any  # of Gaussian rewards about those means: Σ squares / ratio²
    family: Family = static()

    @classmethod
    def of(cls, problem: Problem) -> "TaskRewards | None":
        assert problem.tasks is not None
        bandit, rows, family = problem.bandit, problem.rows, problem.bandit.family
        task, count = problem.tasks.of_rewards, len(problem.tasks.names)
        if not len(task):
            return None
        trials = np.ones(len(task)) if rows.weights is None else rows.weights
        sums = family.sums(rows.rewards, np)
        if rows.features is not None or not (family.reduces or family.is_conjugate):
            sums = {name: trials * x for name, x in sums.items()} if family.reduces else sums
            design = np.asarray(rows.design(bandit))
            return cls(Index.of(task, count), design, trials, sums, rows.noise_ratios, None, family)
        shape = (count, len(bandit.options))
        cell = np.ravel_multi_index((task, rows.arms), shape)

        def total(values: Any) -> np.ndarray:
            return np.bincount(cell, trials * values, shape[0] * shape[1]).reshape(shape)

        pulls, sums, scatter = total(1.0), {name: total(x) for name, x in sums.items()}, None
        if family.is_conjugate:
            sums["reward"] = sums["reward"] / pulls.clip(1)
            gaps = rows.rewards - sums["reward"].ravel()[cell]
            scatter = trials @ (gaps / (1 if rows.noise_ratios is None else rows.noise_ratios)) ** 2
        ratios = noise_ratios(bandit, np.arange(shape[1]))
        return cls(None, bandit.options, pulls, sums, ratios, scatter, family)

    def log_likelihood(self, theta: Array, parameters: Parameters) -> Array:
        """At θ (T, d)."""
        if self.task is None:
            values = apply(self.features, theta)
        else:
            values = (self.features * self.task.take(theta)).sum(-1)
        own = parameters.of_pulls(self.noise_ratios)
        total = self.family.log_likelihood(values, self.trials, self.sums, own).sum()
        return total if self.scatter is None else total - self.scatter / 2 / parameters.noise_sd**2

    def information(self, root: Any) -> Array:
        """(T, d): Σ (a·column)² over each task's pulls, for each column of `root` (d, d)."""
        trials = self.trials if self.noise_ratios is None else self.trials / self.noise_ratios**2
        squares = self.features @ root
        if isinstance(squares, Diagonal):
            return trials * squares.entries**2
        if self.task is None:
            return trials @ squares**2
        return self.task.add(trials[:, None] * squares**2)
