"""Draws that were made elsewhere, for `compare` and `benchmark` to judge."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Problem, checks
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import theta_axis
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.weighted import LOG_WEIGHT, resampled

_PER_EXPERT = ("beta", "lam", "lapse")


class Draws:
    """Draws from Stan, nutpie or anywhere else, by the model's site names.

    Each site is an array with leading axes (chain, draw), or (draw,) for one chain. A `DataFrame`
    has a row for each draw. Its columns, and a `DataArray`'s coordinates, are matched by label.

    Args:
        theta: (chain, draw, d).
        log_weights: (chain, draw), up to a constant, for an importance sampler or SMC.
        seconds: the time that making them took, if it should be in the tables.
        other_sites: such as `beta` and `lam` (chain, draw, experts), or `noise_sd` (chain, draw).

    Attributes:
        samples: the sites as NumPy arrays, each (chain, draw, ...).
    """

    name, approximate = "draws", False

    def __init__(
        self, theta: Any, log_weights: Any = None, seconds: float | None = None, **other_sites: Any
    ) -> None:
        given = {name: _ordered(x) for name, x in ({"theta": theta} | other_sites).items()}
        shape = np.shape(given["theta"])
        if len(shape) not in (2, 3) or 0 in shape:
            raise InputError(f"theta has shape {shape}; give (chain, draw, d), or (draw, d)")
        self.samples = {name: _by_chain(x, name, shape[:-1]) for name, x in given.items()}
        self._labels = {name: _labels(x, len(shape) - 1) for name, x in given.items()}
        if not np.isfinite(self.theta).all():
            raise InputError("theta has draws that are NaN or infinite; leave those draws out")
        self.log_weights = None
        if log_weights is not None:
            self.log_weights = _by_chain(_ordered(log_weights), "log_weights", shape[:-1])
            if self.log_weights.ndim != 2 or not np.isfinite(self.log_weights.max()):
                raise InputError("log_weights needs one number a draw: no NaN or ∞, and not all −∞")
        self.seconds = None if seconds is None else checks.number(seconds, "seconds", minimum=0)

    @property
    def theta(self) -> np.ndarray:
        """(chain, draw, d): the draws of θ."""
        return self.samples["theta"]

    def __repr__(self) -> str:
        chains, draws, _ = self.theta.shape
        weighted = "" if self.log_weights is None else "weighted "
        return f"Draws({chains} chains of {draws} {weighted}draws of {', '.join(self.samples)})"

    def as_posterior(self, problem: Problem, evidence: Evidence | ModelEvidence) -> Posterior:
        """In the order of the problem's arms and experts, with equal weights, and checked."""
        samples, stats = {name: self._aligned(name, problem) for name in self.samples}, {}
        if self.log_weights is not None:
            picked = resampled(self.log_weights.ravel(), np.random.default_rng(0))
            lead, stats = self.log_weights.shape, {LOG_WEIGHT: self.log_weights}
            places = np.unravel_index(picked.reshape(lead), lead)
            samples = {name: x[places] for name, x in samples.items()}
        checked = diagnose(Adapter(self), samples, stats)  # type: ignore[arg-type]
        return Posterior(samples, stats, self.name, checked, problem, evidence, 0)

    def _aligned(self, name: str, problem: Problem) -> np.ndarray:
        entries, experts = theta_axis(problem.bandit), problem.expert_names
        known: dict[str, list[Any]] = {"theta": [entries], "belief": [experts, entries]}
        known |= {site: [experts] for site in _PER_EXPERT} | {"arm_mean": [problem.bandit.names]}
        values, axes = self.samples[name], known.get(name, [])
        # A lone expert's axis may have been left out.
        is_lone = len(experts) == 1 and values.ndim == 1 + len(axes)
        is_lone &= name in (*_PER_EXPERT, "belief")
        pairs = zip(self._labels[name], axes[is_lone:], strict=False)
        for axis, (labels, wanted) in enumerate(pairs, 2):
            places = aligned(pd.Series(range(len(labels)), labels), name, wanted)
            values = values.take(places.to_numpy(), axis)
        return values[:, :, None] if is_lone else values


def _ordered(values: Any) -> Any:
    if isinstance(values, xr.DataArray):
        # ArviZ's `extract` stacks the chains into a last axis, `sample`.
        return values.transpose("chain", "draw", "sample", ..., missing_dims="ignore")
    return values


def _by_chain(values: Any, name: str, lead: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(values, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers") from None
    if array.shape[: len(lead)] != lead:
        raise InputError(f"{name} has shape {array.shape}, which must begin with theta's {lead}")
    return array[None] if len(lead) == 1 else array


def _labels(values: Any, lead: int) -> list[pd.Index]:
    """Of the axes after the draws', or none for a plain array."""
    if isinstance(values, xr.DataArray):
        return [values.get_index(dim) for dim in values.dims[lead:]]
    return [values.columns] if isinstance(values, pd.DataFrame) else []
