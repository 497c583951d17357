"""How far one set of draws lies from another, and how far Monte Carlo error alone would put it.

Every measure is a function of differences between averages. Each side's chains are cut into blocks
much longer than their autocorrelation, so that the blocks act as short independent runs. The
scatter of the blocks' averages about their own side's then shows how the measure would vary if
both sides followed one distribution (a Gaussian multiplier bootstrap on batch means).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from ppl_its.model.arm_values import Values
from ppl_its.posterior.tables import slices

Sites = Mapping[str, np.ndarray]

# Each measure, and what it is about in a verdict.
MEASURES = {
    "mean_error": "means",
    "sd_error": "sds",
    "energy_distance": "joint distribution",
    "prob_best_tv": "chances of being best",
    "under_exploration": "exploration",
    "site_error": "other sites",
}
FLOOR_LEVEL = 0.95
# A verdict weighs all the measures at once, and is read as a finding, so it is stricter.
VERDICT_LEVEL = 0.99
MIN_DRAWS = 80

_BLOCKS = 40
_REPLICATES = 2000
_DIRECTIONS = 64
# An arm is rarely best if it wins under this share of what the favourite does.
_RARE = 0.1
_MIN_RARE_WINS = 10
# Another site's distribution function is read at these quantiles of the reference's.
_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
# θ's are read at sinh(k × step) sds, out to 10⁴: finely only where the draws are.
_STEP, _REACH = 0.125, 80


class Distances(NamedTuple):
    values: dict[str, float]
    floors: dict[str, float]
    sd_ratio: float
    # The multiple of its floor that no measure of a correct sampler passes, at `VERDICT_LEVEL`.
    margin: float
    site_errors: dict[str, float]  # each site's own part of `site_error`

    def verdict(self) -> str:
        for word, margin in (("differs", self.margin), ("borderline", 1.0)):
            above = [
                about
                for name, about in MEASURES.items()
                if name != "site_error" and abs(self.values[name]) > margin * self.floors[name]
            ]
            above += [
                k for k, x in self.site_errors.items() if x > margin * self.floors["site_error"]
            ]
            if above:
                return f"{word}: {', '.join(above)}"
        return "within noise"

    def columns(self) -> dict[str, float]:
        floors = {f"{name}_floor": floor for name, floor in self.floors.items()}
        return self.values | floors | {"sd_ratio": self.sd_ratio}


class _Averages(NamedTuple):
    """The averages of each block of one side's draws."""

    means: np.ndarray  # (B, d), in the reference's sds
    variances: np.ndarray  # (B, d)
    cdfs: np.ndarray  # (B, directions, points)
    wins: np.ndarray  # (B, decisions' options): each option's share of wins


class Yardstick:
    """A reference's sites (chain, draw, ...), ready to measure others against."""

    def __init__(self, samples: Sites, decisions: list[Any], draws: Values | None = None) -> None:
        """Chances of being best are averaged over the options (K, d) in `decisions`.

        They go by the mean rewards under the same `draws`, or without those by a·θ.
        """
        theta = samples["theta"]
        self._sites = {k: _blocks(x) for k, x in samples.items() if k != "theta" and x.size}
        # These numbers only integrate, so every comparison may share them.
        self._rng = np.random.default_rng(0)
        self._decisions = decisions
        blocks = _blocks(theta)
        flat = blocks.reshape(-1, theta.shape[-1])
        self._mean, self._sd = flat.mean(0), np.where(flat.std(0) > 0, flat.std(0), 1.0)
        standard = (flat - self._mean) / self._sd
        whitener, stretch = _whitening(standard)
        self._projection = whitener @ _directions(self._rng, len(whitener))
        self._own = self._averages(blocks, stretch.reshape(*blocks.shape[:2], 1), draws)
        self._weights = self._rng.standard_normal((_REPLICATES, 2 * len(blocks)))

        ends = np.cumsum([len(options) for options in self._decisions], dtype=int)
        chances = np.split(self._own.wins.mean(0), ends[:-1])
        self._rare = np.concatenate([p < _RARE * p.max(initial=0) for p in chances])
        self._rare_wins = self._own.wins.mean(0) @ self._rare
        self._enough_rare = self._rare_wins * len(flat) >= _MIN_RARE_WINS

    def measure(self, samples: Sites, draws: Values | None = None) -> Distances:
        """The distances of other draws, in θ and in each further site that both have."""
        own, other = self._own, self._averages(_blocks(samples["theta"]), 1.0, draws)
        variance = other.variances.mean(0)
        ratio = np.sqrt(variance)
        results = {
            "mean_error": self._noisy(other.means, own.means, lambda x: np.abs(x).max(1)),
            "energy_distance": self._energy(other.cdfs, own.cdfs),
        }
        relative = other.variances / np.where(variance > 0, variance, 1.0)
        sd_noise = self._weights @ _errors(relative, own.variances) / 2
        results["sd_error"] = np.abs(ratio - 1).max(), np.abs(sd_noise).max(1)
        if self._decisions:
            seen = (own.wins + other.wins).any(0)
            results["prob_best_tv"] = self._noisy(
                other.wins[:, seen],
                own.wins[:, seen],
                lambda x: np.abs(x).sum(1) / (2 * len(self._decisions)),
            )
        if self._enough_rare:
            shares = [side.wins @ self._rare[:, None] / self._rare_wins for side in (own, other)]
            results["under_exploration"] = self._noisy(shares[0], shares[1], lambda x: x[:, 0])
        sites = self._site_errors(samples)
        if sites:
            errors, noises = zip(*sites.values(), strict=True)
            results["site_error"] = max(errors), np.max(noises, axis=0)

        values, floors = dict.fromkeys(MEASURES, math.nan), dict.fromkeys(MEASURES, math.nan)
        worst = np.zeros(_REPLICATES)
        for name, (value, noise) in results.items():
            values[name], floors[name] = float(value), float(np.quantile(abs(noise), FLOOR_LEVEL))
            if floors[name] > 0:
                worst = np.maximum(worst, abs(noise) / floors[name])
        margin = max(1.0, float(np.quantile(worst, VERDICT_LEVEL)))
        site_errors = {name: float(error) for name, (error, _) in sites.items()}
        return Distances(values, floors, float(np.median(ratio)), margin, site_errors)

    def _site_errors(self, samples: Sites) -> dict[str, tuple[float, np.ndarray]]:
        """The largest gap between distribution functions. A λ's sd would be ruled by its tail."""
        found = {}
        for name in (x for x in self._sites if x in samples):
            own, other = self._sites[name], _blocks(samples[name])
            varies = np.isfinite(own).all((0, 1)) & (own != own[:1, :1]).any((0, 1))
            if varies.any():
                own, other = own[..., varies], other[..., varies]
                cuts = np.quantile(own, _LEVELS, axis=(0, 1))
                below = (np.hstack([(x <= cut).mean(1) for cut in cuts]) for x in (other, own))
                found[name] = self._noisy(next(below), next(below), lambda x: np.abs(x).max(1))
        return found

    def _noisy(
        self, first: np.ndarray, second: np.ndarray, size: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """The `size` of the difference between two sides' averages, and of its replicated noise."""
        errors = _errors(first, second)
        noise = [size(self._weights[at] @ errors) for at in slices(_REPLICATES, errors.shape[1])]
        return size((first.mean(0) - second.mean(0))[None])[0], np.concatenate(noise)

    def _energy(self, first: np.ndarray, second: np.ndarray) -> tuple[float, np.ndarray]:
        """The root of 2 E|X − Y| − E|X − X′| − E|Y − Y′|.

        On a line that sum is 2 ∫ (F − G)², and in d dimensions it is a constant times the average
        of that over directions. This takes time linear in the draws.
        """
        dim, directions = self._projection.shape
        constant = math.sqrt(math.pi) * math.exp(gammaln((dim + 1) / 2) - gammaln(dim / 2))
        widths = np.diff(np.sinh(_STEP * (np.arange(-_REACH, _REACH + 2) - 0.5)))
        scale = np.sqrt(2 * constant * widths / directions)
        used = (np.ptp(first, axis=0) + np.ptp(second, axis=0) + abs(first[0] - second[0])) > 0
        first, second = (first * scale)[:, used], (second * scale)[:, used]
        errors = _errors(first, second)
        squares = ((self._weights @ (errors @ errors.T)) * self._weights).sum(1)
        return float(np.linalg.norm(first.mean(0) - second.mean(0))), np.sqrt(squares.clip(0))

    def _averages(
        self, blocks: np.ndarray, stretch: np.ndarray | float, draws: Values | None
    ) -> _Averages:
        standard = (blocks - self._mean) / self._sd
        variances = ((standard - standard.mean((0, 1))) ** 2).mean(1)
        places = np.ceil(np.arcsinh((standard * stretch) @ self._projection) / _STEP)
        places = places.clip(-_REACH, _REACH).astype(int) + _REACH
        cdfs = _shares(np.swapaxes(places, 1, 2), 2 * _REACH + 1).cumsum(-1)
        values = (
            blocks @ x.T if draws is None else _blocks(draws.scores(draws.linear(x))[None])
            for x in self._decisions
        )
        wins = [_shares(x.argmax(2), x.shape[2]) for x in values]
        joined = np.concatenate([np.zeros((len(blocks), 0)), *wins], axis=1)
        return _Averages(standard.mean(1), variances, cdfs, joined)


def _blocks(site: np.ndarray) -> np.ndarray:
    """(B, length, entries): consecutive draws of (chain, draw, ...), less the few left over."""
    flat = site.reshape(site.shape[0] * site.shape[1], -1)
    return flat[: len(flat) // _BLOCKS * _BLOCKS].reshape(_BLOCKS, -1, flat.shape[1])


def _errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(2 B, n): times standard normal weights, this has the noise of the averages' difference."""
    count = len(first)
    gaps = np.concatenate([first - first.mean(0), second - second.mean(0)])
    return gaps / math.sqrt(count * (count - 1))


def _shares(labels: np.ndarray, count: int) -> np.ndarray:
    """(..., count): how often each label occurs along the last axis."""
    rows = math.prod(labels.shape[:-1])
    flat = labels + count * np.arange(rows).reshape(*labels.shape[:-1], 1)
    totals = np.bincount(flat.ravel(), minlength=rows * count)
    return totals.reshape(*labels.shape[:-1], count) / labels.shape[-1]


def _whitening(standard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix that decorrelates standardised draws (n, d), and a factor for each of them.

    Draws whitened by their own covariance lie closer in than fresh ones do. The factor gives each
    the length that it would have had if it had been left out.
    """
    count, dim = standard.shape
    if count < 20 * dim:  # Too few draws to learn the correlations from.
        return np.eye(dim), np.ones(count)
    values, vectors = np.linalg.eigh(standard.T @ standard / count)
    whitener = (vectors / np.sqrt(values.clip(1e-14))) @ vectors.T
    leverage = ((standard @ whitener) ** 2).sum(1) / count
    return whitener, 1 / np.sqrt(1 - leverage.clip(0, 0.5))


def _directions(rng: np.random.Generator, dim: int) -> np.ndarray:
    """(d, n): unit vectors in orthogonal sets, which cover the sphere more evenly."""
    width = min(dim, 4 * _DIRECTIONS)
    sets = 1 if dim == 1 else -(-_DIRECTIONS // width)
    return np.concatenate(np.linalg.qr(rng.standard_normal((sets, dim, width))).Q, axis=1)
