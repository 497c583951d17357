"""How the frames follow the blocks' scales and the arms' noise (docs/frames.md)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_its.model import priors, running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.linalg import (
    SMALL,
    apply,
    apply_transposed,
    back_substitute,
    covariance_root,
    diagonal,
    eigen,
    product,
    transpose,
)
from ppl_its.runtime.pytrees import pytree, static

_SOFTENING = 4.0  # of `priors.Bend`, whose corner is then as wide as one sd
_APART = 0.5  # of the prior's precision, between the first block and the last


def axes_of(
    precision: Float[Array, "*stack d d"], model: ModelSpec, parameters: Parameters
) -> Float[Array, "*stack d d"]:
    """The eigenvectors of the data's `precision`, which is relative to the prior's root.

    Small blocks have eigenvalues that nearly tie, so their eigenvectors would mix them all, and
    could not follow one that grows. So each block's eigenvalues are raised a little, and the
    more as they are already larger.
    """
    if model.blocks is not None and _rank(model) > SMALL:
        traces = apply_transposed(model.blocks, diagonal(precision))
        places = (traces[..., None, :] <= traces[..., None]).mean(-1)
        shifts = _APART * apply(model.blocks, places) / parameters.prior_scale**2
        precision += shifts[..., None] * jnp.eye(model.dim)
    return eigen(precision)[1]


def _rank(model: ModelSpec) -> int:
    """How many directions of θ the data can bear on."""
    return min(model.dim, model.width) if model.has_fixed_arms else model.dim


@pytree
class Blend:
    """How r orthonormal directions lie among the blocks. They were found at some scales."""

    block_scale: Float[Array, " blocks"]
    stretch: Float[Array, " d"]
    shares: Float[Array, "*stack r blocks"]  # of each direction's square
    rank: int = static()  # Data can bear only on so many of the directions, which come last.

    @classmethod
    def of(
        cls, axes: Float[Array, "*stack d r"], model: ModelSpec, parameters: Parameters
    ) -> "Blend | None":
        if model.blocks is None or parameters.stretch is None:
            return None
        shares = product(transpose(axes**2), model.blocks)
        rank = min(axes.shape[-1], _rank(model))
        return cls(parameters.own["block_scale"], parameters.stretch, shares, rank)

    def variances(self, parameters: Parameters) -> Float[Array, "*stack r"]:
        """(21) The prior's along each direction, over what they were."""
        growth = (parameters.own["block_scale"] / self.block_scale) ** 2
        return (1 - self.shares.sum(-1)).clip(0) + apply(self.shares, growth)

    def growth(self, parameters: Parameters) -> Float[Array, " d"]:
        """Each entry's prior sd, over what it was."""
        return parameters.stretched(1 / self.stretch)

    def place(
        self,
        z: Float[Array, "*stack d"],
        axes: Float[Array, "*stack d r"],
        mean: Float[Array, "*stack r"],
        shrinkage: Float[Array, "*stack r"],
        parameters: Parameters,
    ) -> tuple[Float[Array, "*stack d"], Float[Array, "*stack"]]:
        """(22) A draw from the prior as it is now, which the data pull to `mean` along the `axes`.

        `shrinkage` is the posterior's sd over the prior's. All is in the prior's earlier sds. The
        log Jacobian leaves out the `growth`.
        """
        growth = self.growth(parameters)
        variances = self.variances(parameters)
        if 0 < self.rank <= SMALL:
            seen = slice(-self.rank, None)
            precision = (shrinkage**-2 - 1).clip(0) / variances
            gradient = mean / shrinkage**2 / variances
            directions = growth[:, None] * axes[..., seen]
            drawn, volume = _exactly(z, directions, precision[..., seen], gradient[..., seen])
            return growth * drawn, volume
        drawn = growth * (z + growth * apply(axes, mean / variances))
        pull = (1 - shrinkage) * (mean - apply_transposed(axes, drawn))
        return drawn + apply(axes, pull), jnp.log(shrinkage).sum(-1)


def _exactly(
    z: Float[Array, "*stack d"],
    directions: Float[Array, "*stack d r"],
    precision: Float[Array, "*stack r"],
    gradient: Float[Array, "*stack r"],
) -> tuple[Array, Array]:
    """A draw of N(0, I) given Gaussian data along any `directions`, by Andrews's (1968) root.

    A few arms cannot tell a curve from their remainders. Which of the two the data pull then
    changes with their scales, and no fixed axes can follow that.
    """
    weights = jnp.sqrt(precision + 1e-12)
    columns = directions * weights[..., None, :]
    identity = jnp.eye(columns.shape[-1])
    root = covariance_root(identity + product(transpose(columns), columns))
    seen = apply_transposed(root, apply_transposed(columns, z))
    # Read backwards, a lower triangular system is an upper one.
    flipped = transpose(identity + root)[..., ::-1, ::-1]
    pull = apply_transposed(root, gradient / weights)
    pull -= back_substitute(flipped, seen[..., ::-1])[..., ::-1]
    return z + apply(columns, apply(root, pull)), jnp.log(diagonal(root)).sum(-1)


def variances_along(blend: Blend | None, parameters: Parameters) -> Array | float:
    return 1.0 if blend is None else blend.variances(parameters)


def stretched_rows(root: Float[Array, "*stack d d"], parameters: Parameters) -> Array:
    """The root of a covariance, with each block at its scale."""
    return root if parameters.stretch is None else parameters.stretch[:, None] * root


def shrunk_columns(whitener: Float[Array, "*stack d d"], parameters: Parameters) -> Array:
    """The inverse of that root, from the inverse of the one that it was made of."""
    return whitener if parameters.stretch is None else whitener / parameters.stretch


class LogPrecisions(NamedTuple):
    """(23) A map from N(0, 1) to the centre, the sd and the skew of each precision's logarithm.

    Under `priors.noise_prior` a precision is Gamma, and so it is given some residuals.
    """

    bend: priors.Bend

    @classmethod
    def given(cls, freedom: Array, spread: Array, missed: Array, squares: Array) -> "LogPrecisions":
        """The `missed` squares and those of the residuals are in usual noise variances."""
        before = priors.noise_freedom(spread)
        centre = jnp.log1p(freedom / before) - jnp.log1p(squares / (before + missed))
        sd = jnp.sqrt(2 / (before + freedom))
        skew = sd / jnp.sqrt(9 + sd**2)
        slope = _SOFTENING * sd
        return cls(priors.Bend(0.0, centre, slope * (1 + skew), slope * (1 - skew)))

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """With the log Jacobian."""
        logs = self.bend(z / _SOFTENING)
        slopes = self.bend.log_abs_det_jacobian(z / _SOFTENING, logs) - jnp.log(_SOFTENING)
        return logs, slopes.sum()

    def inverse(self, logs: Array) -> Array:
        return _SOFTENING * self.bend.inv(logs)


class Scatter(NamedTuple):
    """What each arm's rewards say of its noise."""

    squares: Float[Array, " K"]  # of the residuals at a frame's anchor
    freedom: Float[Array, " K"]

    def place(self, standard: Float[Array, " n"], model: ModelSpec) -> tuple[Array, Array]:
        """The parameters' coordinates, where those of the noise were N(0, 1); and the Jacobian."""
        at, precisions = self._map(standard, model)
        logs, log_volume = precisions(standard[at])
        return jnp.concatenate([standard[: at.start], logs, standard[at.stop :]]), log_volume

    def scores(self, standard: Float[Array, " n"], model: ModelSpec) -> Array:
        """The inverse of `place`."""
        at, precisions = self._map(standard, model)
        return standard.at[at].set(precisions.inverse(standard[at]))

    def _map(self, standard: Array, model: ModelSpec) -> tuple[slice, LogPrecisions]:
        assert model.missed_squares is not None
        alone = model.without_experts()
        parameters = running.constrain(alone, standard[-len(alone.places()) :])[0]
        spread = parameters.own["noise_spread"]
        missed = model.missed_squares / parameters.noise_sd**2
        squares = self.squares / parameters.noise_sd**2
        at = next(at for _, name, at in model.coordinates() if name == "arm_noise")
        return at, LogPrecisions.given(self.freedom, spread, missed, squares)


def with_noise_placed(
    scatter: Scatter | None, standard: Array, model: ModelSpec
) -> tuple[Array, Array | float]:
    return (standard, 0.0) if scatter is None else scatter.place(standard, model)
