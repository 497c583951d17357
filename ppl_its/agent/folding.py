"""Keeping a bounded number of rows, where rewards do not reduce to sums.

The rows whose log-likelihood is nearest to a quadratic across the posterior are replaced by that
quadratic, and the others stay exact. The posterior here is the Gaussian nearest to that of all the
rows (variational inference), so it does not depend on their order. The quadratic has their average
slope and curvature under that Gaussian, which keeps the posterior's mean where it was.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.inference.fast.reward_statistics import (
    Folded,
    GaussianRewards,
    OneHot,
    RewardRows,
    Rewards,
    added,
    equilibrated,
    gram_of,
)
from ppl_its.model import running
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import row_squares
from ppl_its.runtime.size_classes import widened

_PIECE = 2048  # rows in one call of the compiled program
# Gauss and Hermite's rule for a standard normal.
_NODES, _WEIGHTS = np.sqrt(3) * np.array([-1.0, 0.0, 1.0]), np.array([1, 4, 1]) / 6


class _Rows(NamedTuple):
    """For each row, averaged over its a·θ."""

    slope: Any
    curvature: Any
    error: Any  # how far its log-likelihood is from that quadratic
    cross: Any  # (R, p): minus the derivative of `slope` in u


class _Terms(NamedTuple):
    """A log density, with its slope and its negative Hessian in u."""

    value: Any
    slope: Any
    curvature: Any


def can_fold(rewards: Rewards) -> TypeGuard[RewardRows]:
    return isinstance(rewards, RewardRows) and not rewards.per_arm


class Folder:
    """`centre` is θ followed by u, the family's parameters in their standardised coordinates."""

    def __init__(self, model: ModelSpec, centre: np.ndarray | None) -> None:
        self._model, self.centre = replace(model, experts=(), groups=()), centre
        self._root: Any = None  # of θ's covariance

    @property
    def theta(self) -> np.ndarray:
        assert self.centre is not None
        return self.centre[: self._model.dim]

    def distance(self, theta: np.ndarray) -> float:
        """The largest gap between an entry of `theta` and of the centre, in posterior sds."""
        if self._root is None:
            return 0.0
        return float((np.abs(theta - self.theta) / np.sqrt(row_squares(self._root))).max())

    def with_quadratic(self, rows: RewardRows) -> RewardRows:
        sizes = self._model.dim, rows.family.num_coordinates
        return replace(
            rows, folded=rows.folded or Folded.empty(*sizes, separable=rows.is_separable)
        )

    @float64
    def locate(self, rows: RewardRows) -> None:
        """Find the Gaussian by Newton steps, each halved until it gains."""
        model, dim = self._model, self._model.dim
        _, _, mean, scale, _ = self._parameters(np.zeros(len(_places(model))))
        whitener = jax.tree.map(lambda x: x / scale, model.prior_whitener)
        prior, mean = whitener.T @ whitener, model.prior_mean + mean
        quadratic, centre = rows.folded, self.centre
        assert quadratic is not None
        if centre is None:
            centre = np.concatenate([mean, np.zeros(len(_places(model)))])

        def evaluate(centre: np.ndarray, sds: np.ndarray) -> tuple[float, Any]:
            theta, u = centre[:dim], centre[dim:]
            (each, total), (own, phi, *_, jacobian) = (
                self._terms(rows, centre, sds),
                self._parameters(u),
            )
            gap = theta - mean
            value = total.value + own.value + quadratic.log_likelihood(theta, phi)
            return value - 0.5 * gap @ prior @ gap, (each, total, own, phi, jacobian)

        sds = np.full(rows.num_rows, 1e-6 * scale)
        for _ in range(100):
            value, (each, total, own, phi, jacobian) = evaluate(centre, sds)
            theta, near = centre[:dim], quadratic.about(centre[:dim], phi)
            # Where a heavy tail is convex, its squared slope gives a step of the right length.
            weights = np.where(each.curvature > 0, each.curvature, each.slope**2 / rows.trials)
            gram = added(added(prior, near.in_theta.products), gram_of(rows.design, weights))
            values, vectors = equilibrated(gram)
            self._root = root = vectors @ Diagonal(values.clip(1e-14) ** -0.5)
            slope = _total(rows, each.slope) + near.in_theta.moment - prior @ (theta - mean)
            cross = root.T @ (_total(rows, each.cross) + near.cross @ jacobian)
            curvature = total.curvature + own.curvature + jacobian.T @ near.curvature @ jacobian
            u_slope = total.slope + own.slope + near.slope @ jacobian
            values, vectors = np.linalg.eigh(curvature - cross.T @ cross)
            u_step = vectors @ ((u_slope - slope @ root @ cross) @ vectors / abs(values).clip(1))
            u_step /= max(1.0, np.abs(u_step).max(initial=0))
            step = np.concatenate([root @ (slope @ root - cross @ u_step), u_step])
            gain, wanted = step @ np.concatenate([slope, u_slope]), self._sds(rows)
            if gain < 1 and np.allclose(sds, wanted, rtol=0.1, atol=0):
                centre = centre + step
                if gain < 0.05:
                    break
                continue
            for _ in range(40):
                if gain < 1e-6 or evaluate(centre + step, sds)[0] > value:
                    centre = centre + step
                    break
                step = step / 2
            # Far from the mode the curvature says nothing about the spread.
            is_first = sds.max() <= 1e-6 * scale
            sds = sds if gain > 10 * dim else wanted if is_first else np.sqrt(sds * wanted)
        self.centre = centre

    @float64
    def folded(self, rows: RewardRows, keep: int) -> RewardRows:
        """With at most `keep` exact rows, about the Gaussian that was last located."""
        rows, sds, dim = self.with_quadratic(rows), self._sds(rows), self._model.dim
        assert self.centre is not None
        assert rows.folded is not None
        order = np.argsort(-self._terms(rows, self.centre, sds)[0].error, kind="stable")
        rest = rows.take(order[keep:])
        each, total = self._terms(rest, self.centre, sds[order[keep:]])
        _, phi, *_, jacobian = self._parameters(self.centre[dim:])
        to_u, gram = np.linalg.pinv(jacobian), gram_of(rest.design, each.curvature)
        # A quadratic that is convex in any direction would outweigh the prior far out.
        values, vectors = equilibrated(gram)
        if (values < 0).any():
            inverse = Diagonal(1 / vectors.entries) if rows.is_separable else np.linalg.inv(vectors)
            gram = inverse.T @ Diagonal(values.clip(0)) @ inverse
        root = vectors @ Diagonal(np.where(values > 1e-9, values, np.inf) ** -0.5)
        half = root.T @ _total(rest, each.cross)
        values, vectors = np.linalg.eigh(total.curvature - half.T @ half)
        curvature = (vectors * values.clip(0)) @ vectors.T + half.T @ half
        in_theta = (self.theta, gram, _total(rest, each.slope), np.zeros(()), rest.trials.sum())
        in_phi = (total.slope @ to_u, to_u.T @ curvature @ to_u, gram @ (root @ half) @ to_u)
        quadratic = rows.folded + Folded(GaussianRewards(*in_theta), phi, *in_phi)
        return replace(rows.take(np.sort(order[:keep])), folded=quadratic)

    def _sds(self, rows: RewardRows) -> np.ndarray:
        """Of each row's a·θ."""
        if isinstance(rows.design, OneHot):
            return np.sqrt(row_squares(self._root))[rows.design.columns]
        return np.sqrt(row_squares(rows.design @ self._root)).clip(1e-300)

    def _terms(self, rows: RewardRows, centre: np.ndarray, sds: Any) -> tuple[_Rows, _Terms]:
        theta, u = np.split(centre, [self._model.dim])
        design = rows.design
        means = theta[design.columns] if isinstance(design, OneHot) else design @ theta
        found = []
        for start in range(0, max(1, rows.num_rows), _PIECE):
            piece = jax.tree.map(
                lambda x, at=start: widened(x[at : at + _PIECE], _PIECE),
                (means, sds, rows.trials, rows.sums),
            )
            arguments = (self._model, u, *piece)
            found.append(to_numpy(compiled(_row_terms, None, *arguments)(*arguments)))
        each, totals = zip(*found, strict=True)
        each = jax.tree.map(lambda *xs: np.concatenate(xs)[: rows.num_rows], *each)
        return each, jax.tree.map(lambda *xs: sum(xs), *totals)

    def _parameters(self, u: np.ndarray) -> tuple:
        return to_numpy(compiled(_parameter_terms, None, self._model, u)(self._model, u))


def _total(rows: RewardRows, each: np.ndarray) -> np.ndarray:
    """Σ a × each, over the rows a."""
    if not isinstance(design := rows.design, OneHot):
        return design.T @ each
    total = np.zeros((design.dim, *each.shape[1:]))
    np.add.at(total, design.columns, each)
    return total


def _places(model: ModelSpec) -> tuple[int, ...]:
    return model.places(*model.reward_sites) if model.reward_sites else ()


def _constrained(model: ModelSpec, u: Array) -> tuple[Any, Array]:
    """The parameters, with those that are not the family's at their priors' medians."""
    standard = jnp.zeros(len(model.places())).at[np.array(_places(model), int)].set(u)
    return running.constrain(model, standard)


def _expanded(function: Any, u: Array) -> _Terms:
    if not u.size:
        return _Terms(function(u), u, jnp.zeros((0, 0)))
    return _Terms(*jax.value_and_grad(function)(u), -jax.hessian(function)(u))


def _parameter_terms(_: None, model: ModelSpec, u: Array) -> tuple:
    """The prior of u, the family's `coordinates`, θ's prior mean and scale, and ∂coordinates/∂u."""

    def coordinates(u: Array) -> Array:
        return jnp.asarray(model.family.coordinates(_constrained(model, u)[0]))

    parameters, phi = _constrained(model, u)[0], coordinates(u)
    jacobian = jax.jacfwd(coordinates)(u) if u.size else jnp.zeros((len(phi), 0))
    # A prior that is inferred would follow the rewards, so here it must not hold θ back.
    scale = parameters.prior_scale * (1 if len(model.places()) == u.size else 3)
    prior = _expanded(lambda u: _constrained(model, u)[1], u)
    return prior, phi, parameters.prior_mean, scale, jacobian


def _row_terms(
    _: None, model: ModelSpec, u: Array, means: Array, sds: Array, trials: Array, sums: Any
) -> tuple[_Rows, _Terms]:
    def log_likelihood(values: Array, u: Array) -> Array:
        return model.family.log_likelihood(values, trials, sums, _constrained(model, u)[0])

    def slopes(values: Array, u: Array) -> Array:
        return jax.grad(lambda values: log_likelihood(values, u).sum())(values)

    means = jnp.where(trials > 0, means, means[0])
    # A node may lie outside the range of a user's distribution. A narrow rule serves there.
    wide = jax.vmap(log_likelihood, (0, None))(means + sds * _NODES[:, None], u)
    sds = jnp.where(jnp.isfinite(wide).all(0), sds, 1e-4 * sds)
    nodes = means + sds * _NODES[:, None]
    low, middle, high = at_nodes = jax.vmap(slopes, (0, None))(nodes, u)
    # Stein's lemma gives the average curvature from slopes alone, even where there is a corner.
    curvature = (low - high) / (2 * _NODES[2] * jnp.where(sds > 0, sds, 1.0))
    cross = -jax.jacfwd(slopes, 1)(means, u) if u.size else jnp.zeros((len(means), 0))
    each = _Rows(_WEIGHTS @ at_nodes, curvature, sds * jnp.abs(low - 2 * middle + high), cross)
    total = _expanded(lambda u: _WEIGHTS @ jax.vmap(log_likelihood, (0, None))(nodes, u).sum(1), u)
    return each, total
