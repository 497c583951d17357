"""Keeping a bounded number of an agent's rows, where rewards do not reduce to sums.

The rows whose log-likelihood is nearest to a quadratic across the posterior are replaced by that
quadratic, and the others stay exact. The posterior here is the Gaussian nearest to that of all the
rows (variational inference), so it does not depend on their order. The quadratic has their average
slope and curvature under that Gaussian, which keeps the posterior's mean where it was.

Below, φ is the family's own parameters, and u is the same in their standardised coordinates.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.fast.gaussian_sums import (
    Folded,
    GaussianRewards,
    Matrix,
    OneHot,
    added,
    gram_of,
    on_host,
)
from ppl_its.inference.rewards import FEWEST_ROWS, Folding, Keeper
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.arrays import AnyArray, size_class, widened
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import Diagonal, equilibrated
from ppl_its.runtime.mapping import computed

if TYPE_CHECKING:
    from ppl_its.inference.fast.reward_statistics import RewardRows

_MOST_ROWS = 4096  # that a decision reads
_MOST_ARCHIVED = 8192
_FULL = 0.9  # the share of a decision's rows from which to fold
_KEPT = 0.75  # and the share that is left after it
# All rows are folded afresh once they have grown by this share, or θ has moved by so many sds.
_GROWTH = 1 / 8
_MOVE = 3.0
_PIECE = 2048  # rows in one call of the compiled program
# Gauss and Hermite's rule for a standard normal.
_NODES = np.sqrt(3) * np.array([-1.0, 0.0, 1.0])
_WEIGHTS = np.array([1, 4, 1]) / 6


class Folder(Keeper["RewardRows"]):
    """When to fold. Rows that are `per_arm` need none, until a pull comes with features."""

    def __init__(self, model: ModelSpec, folding: Folding, archive: "RewardRows") -> None:
        self._model = model.without_experts()
        self._gaussian = _Gaussian(self._model, folding.centre)
        self._settled = folding.settled
        self._added = folding.added
        wanted = size_class(4 * model.dim, per_doubling=2)
        if not archive.per_arm:
            wanted = max(wanted, archive.num_rows)
        self._room = max(FEWEST_ROWS, min(wanted, _MOST_ROWS))  # The programs are compiled for it.

    @property
    def folding(self) -> Folding:
        return Folding(self._gaussian.centre, self._settled, self._added)

    def resumed(self, rewards: "RewardRows") -> "RewardRows | None":
        if rewards.per_arm:
            return rewards
        if rewards.num_rows > _MOST_ROWS:
            return None
        self._room = rewards.num_rows
        return _with_quadratic(rewards, self._model)

    def grown(self, before: "RewardRows", after: "RewardRows", count: int) -> "RewardRows | None":
        if after.per_arm:
            return after
        self._added += count
        if after.num_rows == self._room and not before.per_arm:
            return after
        if self._added > _GROWTH * max(float(after.count), _MOST_ROWS):
            return None
        bounded = self._bounded(after)
        has_moved = self._settled is not None and self._gaussian.distance(self._settled) > _MOVE
        return None if has_moved else bounded

    def afresh(
        self, rewards: "RewardRows", archive: "RewardRows"
    ) -> tuple["RewardRows", "RewardRows"]:
        self._settled = None
        self._added = 0
        if rewards.per_arm:
            return rewards, archive
        is_crowded = self.is_crowded(archive)
        rewards = self._bounded(rewards, locate=is_crowded)
        if is_crowded:
            archive = self._gaussian.folded(archive.merged(), _MOST_ARCHIVED // 2)
        return rewards, archive

    def is_crowded(self, archive: "RewardRows") -> bool:
        return not archive.per_arm and archive.num_used > _MOST_ARCHIVED

    def gap(self, first: "RewardRows", second: "RewardRows") -> float:
        ours = _Gaussian(self._model, None)
        ours.locate(_with_quadratic(first, self._model).merged())
        theirs = _Gaussian(self._model, None)
        theirs.locate(_with_quadratic(second, self._model).merged())
        return ours.distance(theirs.theta)

    def _bounded(self, rewards: "RewardRows", *, locate: bool = False) -> "RewardRows":
        rewards = _with_quadratic(rewards, self._model).merged()
        is_full = rewards.num_rows > _FULL * self._room
        if is_full or locate:
            self._gaussian.locate(rewards)
            if self._settled is None:
                self._settled = self._gaussian.theta
        if is_full:
            rewards = self._gaussian.folded(rewards, int(_KEPT * self._room))
        return rewards.take(slice(None), self._room)


class _Rows(NamedTuple):
    """For each row, averaged over its a·θ."""

    slope: Float[AnyArray, " R"]
    curvature: Float[AnyArray, " R"]
    error: Float[AnyArray, " R"]  # how far its log-likelihood is from that quadratic
    cross: Float[AnyArray, "R p"]  # minus the derivative of `slope` in u


class _Terms(NamedTuple):
    """A log density, with its slope and its negative Hessian in u."""

    value: Float[AnyArray, ""]
    slope: Float[AnyArray, " p"]
    curvature: Float[AnyArray, "p p"]


class _AtParameters(NamedTuple):
    """What follows from u alone."""

    prior: _Terms  # of u
    phi: Float[AnyArray, " p"]
    jacobian: Float[AnyArray, "p p"]  # ∂φ/∂u
    prior_mean: Float[AnyArray, ""]  # of θ
    prior_scale: Float[AnyArray, ""]


class _ThetaPrior(NamedTuple):
    mean: Float[AnyArray, " d"]
    precision: Matrix


class _Expansion(NamedTuple):
    """The log density, averaged over the Gaussian about one centre."""

    value: float
    each: _Rows
    total: _Terms  # of all the rows
    parameters: _AtParameters


class _Gaussian:
    """The one nearest to the posterior. Its `centre` is θ followed by u."""

    def __init__(self, model: ModelSpec, centre: np.ndarray | None) -> None:
        self._model = model
        self.centre = centre
        self._root: np.ndarray | Diagonal | None = None  # of θ's covariance

    @property
    def theta(self) -> Float[np.ndarray, " d"]:
        assert self.centre is not None
        return self.centre[: self._model.dim]

    def distance(self, theta: Float[np.ndarray, " d"]) -> float:
        """The largest gap between an entry of `theta` and of the centre, in posterior sds."""
        if self._root is None:
            return 0.0
        return float((np.abs(theta - self.theta) / _lengths(self._root)).max())

    @float64
    def locate(self, rows: "RewardRows") -> None:
        """Find the Gaussian by Newton steps, each halved until it gains."""
        model = self._model
        typical_u = np.zeros(len(_places(model)))
        typical = self._parameters(typical_u)
        whitener = jax.tree.map(lambda x: x / typical.prior_scale, model.prior_whitener)
        prior = _ThetaPrior(model.prior_mean + typical.prior_mean, whitener.T @ whitener)
        centre = np.concatenate([prior.mean, typical_u]) if self.centre is None else self.centre
        narrowest = 1e-6 * typical.prior_scale
        sds = np.full(rows.num_rows, narrowest)
        for _ in range(100):
            here = self._expansion(rows, prior, centre, sds)
            step, gain = self._newton_step(rows, prior, centre, here)
            wanted = self._sds(rows)
            if gain < 1 and np.allclose(sds, wanted, rtol=0.1, atol=0):
                centre = centre + step
                if gain < 0.05:
                    break
                continue
            for _ in range(40):
                if (
                    gain < 1e-6
                    or self._expansion(rows, prior, centre + step, sds).value > here.value
                ):
                    centre = centre + step
                    break
                step = step / 2
            if gain > 10 * model.dim:  # Far from the mode the curvature says nothing of the spread.
                continue
            sds = wanted if sds.max() <= narrowest else np.sqrt(sds * wanted)
        self.centre = centre

    @float64
    def folded(self, rows: "RewardRows", keep: int) -> "RewardRows":
        """With at most `keep` exact rows, about the Gaussian that was last located."""
        rows = _with_quadratic(rows, self._model)
        assert self.centre is not None and rows.folded is not None
        sds = self._sds(rows)
        each, _ = self._terms(rows, self.centre, sds)
        exact, rest = np.split(np.argsort(-each.error, kind="stable"), [keep])
        quadratic = self._quadratic(rows.take(rest), self.centre, sds[rest])
        return replace(rows.take(np.sort(exact)), folded=rows.folded + quadratic)

    def _quadratic(self, rows: "RewardRows", centre: np.ndarray, sds: np.ndarray) -> Folded:
        """For all of these rows. One that was convex in any direction would outweigh the prior."""
        theta, u = np.split(centre, [self._model.dim])
        each, total = self._terms(rows, centre, sds)
        gram = gram_of(rows.design, each.curvature)
        values, vectors = equilibrated(on_host(gram))
        if (values < 0).any():
            inverse = _inverse(vectors)
            gram = inverse.T @ Diagonal(values.clip(0)) @ inverse
        root = vectors @ Diagonal(np.where(values > 1e-9, values, np.inf) ** -0.5)
        half = root.T @ _total(rows, each.cross)
        values, vectors = np.linalg.eigh(total.curvature - half.T @ half)
        curvature = (vectors * values.clip(0)) @ vectors.T + half.T @ half
        parameters = self._parameters(u)
        to_u = np.linalg.pinv(parameters.jacobian)
        return Folded(
            GaussianRewards(theta, gram, _total(rows, each.slope), np.zeros(()), rows.trials.sum()),
            anchor=parameters.phi,
            slope=total.slope @ to_u,
            curvature=to_u.T @ curvature @ to_u,
            cross=gram @ (root @ half) @ to_u,
        )

    def _expansion(
        self, rows: "RewardRows", prior: _ThetaPrior, centre: np.ndarray, sds: np.ndarray
    ) -> _Expansion:
        assert rows.folded is not None
        theta, u = np.split(centre, [self._model.dim])
        each, total = self._terms(rows, centre, sds)
        parameters = self._parameters(u)
        value = total.value + parameters.prior.value
        value = value + rows.folded.log_likelihood(theta, parameters.phi)
        gap = theta - prior.mean
        return _Expansion(float(value - 0.5 * gap @ prior.precision @ gap), each, total, parameters)

    def _newton_step(
        self, rows: "RewardRows", prior: _ThetaPrior, centre: np.ndarray, here: _Expansion
    ) -> tuple[np.ndarray, float]:
        """The step, and twice what it should gain. This sets the covariance too."""
        assert rows.folded is not None
        _, each, total, parameters = here
        jacobian = parameters.jacobian
        theta = centre[: self._model.dim]
        near = rows.folded.about(theta, parameters.phi)

        # Where a heavy tail is convex, its squared slope gives a step of the right length.
        weights = np.where(each.curvature > 0, each.curvature, each.slope**2 / rows.trials)
        gram = added(added(prior.precision, near.in_theta.products), gram_of(rows.design, weights))
        values, vectors = equilibrated(on_host(gram))
        self._root = root = vectors @ Diagonal(values.clip(1e-14) ** -0.5)
        slope = _total(rows, each.slope) + near.in_theta.moment
        slope = slope - prior.precision @ (theta - prior.mean)

        # The step in u, with θ at its best for each u.
        cross = root.T @ (_total(rows, each.cross) + near.cross @ jacobian)
        u_slope = total.slope + parameters.prior.slope + near.slope @ jacobian
        curvature = total.curvature + parameters.prior.curvature
        curvature = curvature + jacobian.T @ near.curvature @ jacobian
        values, vectors = np.linalg.eigh(curvature - cross.T @ cross)
        u_step = vectors @ ((u_slope - slope @ root @ cross) @ vectors / abs(values).clip(1))
        u_step /= max(1.0, np.abs(u_step).max(initial=0))

        step = np.concatenate([root @ (slope @ root - cross @ u_step), u_step])
        return step, float(step @ np.concatenate([slope, u_slope]))

    def _sds(self, rows: "RewardRows") -> Float[np.ndarray, " R"]:
        """Of each row's a·θ."""
        assert self._root is not None
        if isinstance(rows.design, OneHot):
            return _lengths(self._root)[rows.design.columns]
        return _lengths(on_host(rows.design @ self._root)).clip(1e-300)

    def _terms(
        self, rows: "RewardRows", centre: np.ndarray, sds: np.ndarray
    ) -> tuple[_Rows, _Terms]:
        theta, u = np.split(centre, [self._model.dim])
        columns = (rows.linear(theta), sds, rows.trials, rows.sums)

        def of_piece(start: int) -> tuple[_Rows, _Terms]:
            piece = jax.tree.map(lambda x: widened(x[start : start + _PIECE], _PIECE), columns)
            arguments = (self._model, u, *piece)
            return computed(_row_terms, None, *arguments)

        pieces, totals = zip(*map(of_piece, range(0, max(1, rows.num_rows), _PIECE)), strict=True)
        each = jax.tree.map(lambda *xs: np.concatenate(xs)[: rows.num_rows], *pieces)
        return each, jax.tree.map(lambda *xs: sum(xs), *totals)

    def _parameters(self, u: Float[np.ndarray, " p"]) -> _AtParameters:
        return computed(_at_parameters, None, self._model, u)


def _with_quadratic(rows: "RewardRows", model: ModelSpec) -> "RewardRows":
    if rows.folded:
        return rows
    nothing = Folded.empty(model.dim, rows.family.num_coordinates, separable=rows.is_separable)
    return replace(rows, folded=nothing)


def _lengths(matrix: np.ndarray | Diagonal) -> np.ndarray:
    """Of its rows."""
    return abs(matrix.entries) if isinstance(matrix, Diagonal) else np.linalg.norm(matrix, axis=1)


def _inverse(matrix: np.ndarray | Diagonal) -> np.ndarray | Diagonal:
    return Diagonal(1 / matrix.entries) if isinstance(matrix, Diagonal) else np.linalg.inv(matrix)


def _total(rows: "RewardRows", each: Float[AnyArray, "R ..."]) -> Float[np.ndarray, "d ..."]:
    """Σ a × each, over the rows a."""
    design = rows.design
    if not isinstance(design, OneHot):
        return on_host(design).T @ np.asarray(each)
    total = np.zeros((design.dim, *each.shape[1:]))
    np.add.at(total, design.columns, each)
    return total


def _places(model: ModelSpec) -> tuple[int, ...]:
    """Of u, among all the standardised parameters."""
    return model.places(*model.reward_sites) if model.reward_sites else ()


def _constrained(model: ModelSpec, u: Float[Array, " p"]) -> tuple[Parameters, Float[Array, ""]]:
    """The parameters, with the others at their priors' medians; and their log prior."""
    standard = jnp.zeros(len(model.places())).at[np.array(_places(model), int)].set(u)
    return running.constrain(model, standard)


def _expanded(function: Callable[[Array], Array], u: Float[Array, " p"]) -> _Terms:
    if not u.size:
        return _Terms(function(u), u, jnp.zeros((0, 0)))
    value, slope = jax.value_and_grad(function)(u)
    return _Terms(value, slope, -jax.hessian(function)(u))


def _at_parameters(_: None, model: ModelSpec, u: Float[Array, " p"]) -> _AtParameters:
    def coordinates(u: Array) -> Array:
        return jnp.asarray(model.family.coordinates(_constrained(model, u)[0]))

    parameters, _prior = _constrained(model, u)
    phi = coordinates(u)
    jacobian = jax.jacfwd(coordinates)(u) if u.size else jnp.zeros((len(phi), 0))
    # A prior that is inferred would follow the rewards, so here it must not hold θ back.
    scale = parameters.prior_scale * (1 if len(model.places()) == u.size else 3)
    prior = _expanded(lambda u: _constrained(model, u)[1], u)
    return _AtParameters(prior, phi, jacobian, parameters.prior_mean, scale)


def _row_terms(
    _: None,
    model: ModelSpec,
    u: Float[Array, " p"],
    means: Float[Array, " R"],
    sds: Float[Array, " R"],
    trials: Float[Array, " R"],
    sums: dict[str, Float[Array, " R"]],
) -> tuple[_Rows, _Terms]:
    def log_likelihood(values: Array, u: Array) -> Array:
        return model.family.log_likelihood(values, trials, sums, _constrained(model, u)[0])

    def slopes(values: Array, u: Array) -> Array:
        return jax.grad(lambda values: log_likelihood(values, u).sum())(values)

    at_nodes = jax.vmap(log_likelihood, (0, None))
    means = jnp.where(trials > 0, means, means[0])
    # A node may lie outside the range of a user's distribution. A narrow rule serves there.
    wide = at_nodes(means + sds * _NODES[:, None], u)
    sds = jnp.where(jnp.isfinite(wide).all(0), sds, 1e-4 * sds)
    nodes = means + sds * _NODES[:, None]
    node_slopes = jax.vmap(slopes, (0, None))(nodes, u)
    low, middle, high = node_slopes
    each = _Rows(
        slope=_WEIGHTS @ node_slopes,
        # Stein's lemma gives the average curvature from slopes alone, even where there is a corner.
        curvature=(low - high) / (2 * _NODES[2] * jnp.where(sds > 0, sds, 1.0)),
        error=sds * jnp.abs(low - 2 * middle + high),
        cross=-jax.jacfwd(slopes, 1)(means, u) if u.size else jnp.zeros((len(means), 0)),
    )
    return each, _expanded(lambda u: _WEIGHTS @ at_nodes(nodes, u).sum(1), u)
