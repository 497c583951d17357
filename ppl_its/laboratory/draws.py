"""Draws that were made elsewhere, for `compare` and `benchmark` to judge."""

from collections.abc import Iterable, Sized
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.posterior.axes import PER_EXPERT, axes_of
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.posterior.result import Posterior, posterior_of
from ppl_its.problem import Problem, checks
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import theta_axis
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.weighted import LOG_WEIGHT, resampled


class Draws:
    """Draws from Stan, nutpie or anywhere else, by the model's site names.

    Each site is an array with leading axes (chain, draw), or (draw,) for one chain of one task. A
    `DataFrame` has a row for each draw. Its columns, and a `DataArray`'s coordinates, are matched
    by label.

    Args:
        theta: (chain, draw, d), or for several tasks (chain, draw, task, d).
        log_weights: (chain, draw), up to a constant, for an importance sampler or SMC.
        seconds: the time that making them took, if it should be in the tables.
        other_sites: such as `beta` and `lam` (chain, draw, experts), or `noise_sd` (chain, draw).

    Attributes:
        samples: the sites as NumPy arrays, each (chain, draw, ...).
    """

    name = "draws"
    approximate = False

    def __init__(
        self,
        theta: ArrayLike,
        log_weights: ArrayLike | None = None,
        seconds: float | None = None,
        **other_sites: ArrayLike,
    ) -> None:
        given = {name: _ordered(x) for name, x in ({"theta": theta} | other_sites).items()}
        lead = _leading_shape(given["theta"])
        self.samples = {name: _by_chain(x, name, lead) for name, x in given.items()}
        self._labels = {name: _labels(x, len(lead)) for name, x in given.items()}
        if not np.isfinite(self.theta).all():
            raise InputError("theta has draws that are NaN or infinite; leave those draws out")
        self.log_weights = None
        if log_weights is not None:
            self.log_weights = _by_chain(_ordered(log_weights), "log_weights", lead)
            if self.log_weights.ndim != 2 or not np.isfinite(self.log_weights.max()):
                raise InputError("log_weights needs one number a draw: no NaN or ∞, and not all −∞")
        self.seconds = None if seconds is None else checks.number(seconds, "seconds", minimum=0)

    @property
    def theta(self) -> Float[np.ndarray, "chain draw *T d"]:
        """(chain, draw, d), or (chain, draw, task, d): the draws of θ."""
        return self.samples["theta"]

    def __repr__(self) -> str:
        chains, draws = self.theta.shape[:2]
        weighted = "" if self.log_weights is None else "weighted "
        return f"Draws({chains} chains of {draws} {weighted}draws of {', '.join(self.samples)})"

    def as_posterior(self, problem: Problem, target: Target) -> Posterior:
        """In the order of the problem's arms and experts, with equal weights, and checked."""
        samples = {name: self._aligned(name, problem) for name in self.samples}
        stats = {}
        if self.log_weights is not None:
            stats[LOG_WEIGHT] = self.log_weights
            shape = self.log_weights.shape
            picked = resampled(self.log_weights.ravel(), np.random.default_rng(0))
            places = np.unravel_index(picked.reshape(shape), shape)
            samples = {name: x[places] for name, x in samples.items()}
        checked = diagnose(Adapter(self), samples, stats, problem)  # type: ignore[arg-type]
        return posterior_of(samples, stats, self.name, checked, problem, target, 0)

    def _aligned(self, name: str, problem: Problem) -> Float[np.ndarray, "chain draw ..."]:
        values = self.samples[name]
        labels = self._labels[name]
        num_axes = 4 if name in ("belief", "lean") else 3
        if name in PER_EXPERT and len(problem.demos) == 1 and values.ndim < num_axes:
            values = values[:, :, None]  # A lone expert's axis may be left out.
            labels = [pd.RangeIndex(1), *labels]
        named = {"task", "arm", "expert"}
        if theta_axis(problem.bandit) is not None:
            named.add("feature")
        axes = axes_of(problem, name, values.shape[2:])
        for position, (given, axis) in enumerate(zip(labels, axes, strict=False), 2):
            if axis.name in named:
                places = aligned(pd.Series(range(len(given)), given), name, axis.labels)
                values = values.take(places.to_numpy(), position)
        return values


def entry_names(
    problem: Problem,
    site: str = "theta",
    shape: tuple[int, ...] | None = None,
    *,
    per_expert: bool = False,
) -> list[str]:
    """Of each entry of a flattened site, such as "theta['north', 'fig']"."""
    shape = problem.theta_shape if shape is None else shape
    if not shape:
        return [site]
    axes = axes_of(problem, site, shape, per_expert=per_expert)
    entries = product(*(axis.labels for axis in axes))
    return [f"{site}[{', '.join(map(repr, entry))}]" for entry in entries]


def _ordered(values: ArrayLike) -> ArrayLike:
    if isinstance(values, xr.DataArray):
        # ArviZ's `extract` stacks the chains into a last axis, `sample`.
        first = ("chain", "draw", "sample", "task", "expert")
        return values.transpose(*first, ..., missing_dims="ignore")
    return values


def _leading_shape(theta: ArrayLike) -> tuple[int, ...]:
    """(chains, draws), or (draws,) where one chain came without its axis."""
    shape = _numbers(theta, "theta").shape
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise InputError(
            f"theta has shape {shape}; give (chain, draw, d), or (draw, d), or for several tasks "
            "(chain, draw, task, d)"
        )
    starts_with_draws = isinstance(theta, xr.DataArray) and theta.dims[0] in ("draw", "sample")
    return shape[:1] if starts_with_draws or len(shape) == 2 else shape[:2]


def _numbers(values: ArrayLike, name: str) -> Float[np.ndarray, "..."]:
    try:
        return np.array(values, float)
    except (TypeError, ValueError):
        chains: Iterable[object] = values if isinstance(values, Iterable) else []
    lengths = sorted({len(chain) for chain in chains if isinstance(chain, Sized)})
    if len(lengths) > 1:
        raise InputError(
            f"the chains of {name} have from {lengths[0]} to {lengths[-1]} draws; cut them all to "
            "one length, or join them into one chain"
        )
    raise InputError(f"{name} must be an array of numbers")


def _by_chain(values: ArrayLike, name: str, lead: tuple[int, ...]) -> np.ndarray:
    array = _numbers(values, name)
    if array.shape[: len(lead)] != lead:
        raise InputError(f"{name} has shape {array.shape}, which must begin with theta's {lead}")
    return array[None] if len(lead) == 1 else array


def _labels(values: ArrayLike, lead: int) -> list[pd.Index]:
    """Of the axes after the draws', or none for a plain array."""
    if isinstance(values, xr.DataArray):
        return [values.get_index(dim) for dim in values.dims[lead:]]
    return [values.columns] if isinstance(values, pd.DataFrame) else []
