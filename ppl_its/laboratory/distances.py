"""How far one set of draws lies from another, and how far Monte Carlo error alone would put it.

Every measure is a function of differences between averages. Each side's chains are cut into blocks
much longer than their autocorrelation, so that the blocks act as short independent runs. The
scatter of the blocks' averages about their own side's then shows how the measure would vary if
both sides followed one distribution (a Gaussian multiplier bootstrap on batch means).

The axes are B blocks of L draws each, and R replicates of that bootstrap. With several tasks, d
counts the entries of all their θs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln

from ppl_its.posterior.tables import slices

Sites = Mapping[str, Float[np.ndarray, "chain draw ..."]]
ByBlock = Float[np.ndarray, "B ..."]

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
_STEP = 0.125
_REACH = 80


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
            limit = margin * self.floors["site_error"]
            above += [site for site, error in self.site_errors.items() if error > limit]
            if above:
                return f"{word}: {', '.join(above)}"
        return "within noise"

    def columns(self) -> dict[str, float]:
        floors = {f"{name}_floor": floor for name, floor in self.floors.items()}
        return self.values | floors | {"sd_ratio": self.sd_ratio}


class _Measure(NamedTuple):
    value: float
    noise: Float[np.ndarray, " R"]  # what it might have been, if both sides were alike


class _Averages(NamedTuple):
    """The averages of each block of one side's draws."""

    means: Float[np.ndarray, "B d"]  # in the reference's sds
    variances: Float[np.ndarray, "B d"]
    cdfs: Float[np.ndarray, "B directions points"]


def win_shares(scores: Float[np.ndarray, "n K"]) -> Float[np.ndarray, "B K"]:
    """How often each option of one decision is the best, in each block of the draws."""
    return _shares(_blocks(scores[None]).argmax(2), scores.shape[1])


class Yardstick:
    """A reference's draws, ready to measure others against.

    Each side brings its `win_shares` for the same decisions, over which the chances of being best
    are averaged.
    """

    def __init__(self, samples: Sites, wins: Sequence[Float[np.ndarray, "B K"]]) -> None:
        self._sites = {name: _blocks(x) for name, x in samples.items() if x.size}
        blocks = self._sites.pop("theta")
        flat = blocks.reshape(-1, blocks.shape[-1])
        self._mean = flat.mean(0)
        self._sd = np.where(flat.std(0) > 0, flat.std(0), 1.0)

        # These numbers only integrate, so every comparison may share them.
        rng = np.random.default_rng(0)
        directions = _directions(rng, flat.shape[1])
        self._weights = rng.standard_normal((_REPLICATES, 2 * _BLOCKS))
        self._projection, stretch = _whitened((flat - self._mean) / self._sd, directions)
        self._own = self._averages(blocks, stretch.reshape(_BLOCKS, -1, 1))
        self._wins = wins
        self._num_draws = len(flat)

    def measure(self, samples: Sites, wins: Sequence[Float[np.ndarray, "B K"]]) -> Distances:
        """The distances of other draws, in θ and in each further site that both have."""
        other = self._averages(_blocks(samples["theta"]), 1.0)
        sd_ratios = np.sqrt(other.variances.mean(0))
        measures = {
            "mean_error": self._gap(other.means, self._own.means, _largest),
            "sd_error": _Measure(np.abs(sd_ratios - 1).max(), self._sd_noise(other.variances)),
            "energy_distance": self._energy(other.cdfs, self._own.cdfs),
        }
        if wins:
            measures |= self._of_the_best(np.hstack(wins))
        sites = self._site_errors(samples)
        if sites:
            errors, noises = zip(*sites.values(), strict=True)
            measures["site_error"] = _Measure(max(errors), np.max(noises, axis=0))

        values = dict.fromkeys(MEASURES, math.nan)
        floors = dict.fromkeys(MEASURES, math.nan)
        worst = np.zeros(_REPLICATES)
        for name, (value, noise) in measures.items():
            values[name] = float(value)
            floors[name] = float(np.quantile(abs(noise), FLOOR_LEVEL))
            if floors[name] > 0:
                worst = np.maximum(worst, abs(noise) / floors[name])
        margin = max(1.0, float(np.quantile(worst, VERDICT_LEVEL)))
        site_errors = {name: float(error.value) for name, error in sites.items()}
        return Distances(values, floors, float(np.median(sd_ratios)), margin, site_errors)

    def _sd_noise(self, variances: Float[np.ndarray, "B d"]) -> Float[np.ndarray, " R"]:
        overall = variances.mean(0)
        relative = variances / np.where(overall > 0, overall, 1.0)
        # An sd's relative error is half of its variance's.
        return _largest(self._weights @ _errors(relative, self._own.variances) / 2)

    def _of_the_best(self, other: Float[np.ndarray, "B options"]) -> dict[str, _Measure]:
        """From the win shares of all the decisions' options, side by side."""

        def total_variation(gaps: np.ndarray) -> np.ndarray:
            return np.abs(gaps).sum(1) / (2 * len(self._wins))

        own = np.hstack(self._wins)
        seen = (own + other).any(0)
        found = {"prob_best_tv": self._gap(other[:, seen], own[:, seen], total_variation)}
        chances = [shares.mean(0) for shares in self._wins]
        rare = np.concatenate([each < _RARE * each.max() for each in chances])
        rare_wins = own.mean(0) @ rare
        if rare_wins * self._num_draws >= _MIN_RARE_WINS:
            weights = rare[:, None] / rare_wins
            found["under_exploration"] = self._gap(own @ weights, other @ weights, np.ravel)
        return found

    def _site_errors(self, samples: Sites) -> dict[str, _Measure]:
        """The largest gap between distribution functions. A λ's sd would be ruled by its tail."""
        found = {}
        for name, own in self._sites.items():
            varies = np.isfinite(own).all((0, 1)) & (own != own[:1, :1]).any((0, 1))
            if name in samples and varies.any():
                cuts = np.quantile(own[..., varies], _LEVELS, axis=(0, 1))
                theirs = _shares_below(_blocks(samples[name])[..., varies], cuts)
                found[name] = self._gap(theirs, _shares_below(own[..., varies], cuts), _largest)
        return found

    def _gap(
        self, first: ByBlock, second: ByBlock, size: Callable[[np.ndarray], np.ndarray]
    ) -> _Measure:
        """The `size` of the difference between two sides' averages, and of its replicated noise."""
        errors = _errors(first, second)
        noise = [size(self._weights[at] @ errors) for at in slices(_REPLICATES, errors.shape[1])]
        difference = first.mean(0) - second.mean(0)
        return _Measure(size(difference[None])[0], np.concatenate(noise))

    def _energy(self, first: ByBlock, second: ByBlock) -> _Measure:
        """The root of 2 E|X − Y| − E|X − X′| − E|Y − Y′|, from distribution functions F and G.

        On a line that sum is 2 ∫ (F − G)², and in d dimensions it is a constant times the average
        of that over directions. This takes time linear in the draws.
        """
        dim, directions = self._projection.shape
        constant = math.sqrt(math.pi) * math.exp(gammaln((dim + 1) / 2) - gammaln(dim / 2))
        widths = np.diff(np.sinh(_STEP * (np.arange(-_REACH, _REACH + 2) - 0.5)))
        scale = np.sqrt(2 * constant * widths / directions)
        used = np.ptp(np.concatenate([first, second]), axis=0) > 0
        first = (first * scale)[:, used]
        second = (second * scale)[:, used]
        errors = _errors(first, second)
        squares = ((self._weights @ (errors @ errors.T)) * self._weights).sum(1)
        distance = np.linalg.norm(first.mean(0) - second.mean(0))
        return _Measure(float(distance), np.sqrt(squares.clip(0)))

    def _averages(self, blocks: ByBlock, stretch: ByBlock | float) -> _Averages:
        standard = (blocks - self._mean) / self._sd
        variances = ((standard - standard.mean((0, 1))) ** 2).mean(1)
        places = np.ceil(np.arcsinh((standard * stretch) @ self._projection) / _STEP)
        places = places.clip(-_REACH, _REACH).astype(int) + _REACH
        cdfs = _shares(np.swapaxes(places, 1, 2), 2 * _REACH + 1).cumsum(-1)
        return _Averages(standard.mean(1), variances, cdfs)


def _blocks(site: Float[np.ndarray, "chain draw ..."]) -> Float[np.ndarray, "B L entries"]:
    """Consecutive draws, less the few that are left over."""
    flat = site.reshape(site.shape[0] * site.shape[1], -1)
    return flat[: len(flat) // _BLOCKS * _BLOCKS].reshape(_BLOCKS, -1, flat.shape[1])


def _errors(first: ByBlock, second: ByBlock) -> Float[np.ndarray, "2*B n"]:
    """Times standard normal weights, this has the noise of the difference between the averages."""
    gaps = np.concatenate([first - first.mean(0), second - second.mean(0)])
    return gaps / math.sqrt(_BLOCKS * (_BLOCKS - 1))


def _largest(gaps: Float[np.ndarray, "rows n"]) -> Float[np.ndarray, " rows"]:
    return np.abs(gaps).max(1)


def _shares(labels: Int[np.ndarray, "... L"], count: int) -> Float[np.ndarray, "... count"]:
    """How often each of `count` labels occurs along the last axis."""
    rows = math.prod(labels.shape[:-1])
    flat = labels + count * np.arange(rows).reshape(*labels.shape[:-1], 1)
    totals = np.bincount(flat.ravel(), minlength=rows * count)
    return totals.reshape(*labels.shape[:-1], count) / labels.shape[-1]


def _shares_below(blocks: ByBlock, cuts: Float[np.ndarray, "levels n"]) -> ByBlock:
    return np.hstack([(blocks <= cut).mean(1) for cut in cuts])


def _whitened(
    standard: Float[np.ndarray, "n d"], directions: Float[np.ndarray, "d directions"]
) -> tuple[Float[np.ndarray, "d directions"], Float[np.ndarray, " n"]]:
    """The directions in the space where these draws are uncorrelated, and a factor for each draw.

    Draws whitened by their own covariance lie closer in than fresh ones do. The factor gives each
    the length that it would have had if it had been left out.
    """
    count, dim = standard.shape
    if count < 20 * dim:  # Too few draws to learn the correlations from.
        return directions, np.ones(count)
    values, vectors = np.linalg.eigh(standard.T @ standard / count)
    whitener = (vectors / np.sqrt(values.clip(1e-14))) @ vectors.T
    leverage = ((standard @ whitener) ** 2).sum(1) / count
    return whitener @ directions, 1 / np.sqrt(1 - leverage.clip(0, 0.5))


def _directions(rng: np.random.Generator, dim: int) -> Float[np.ndarray, "d directions"]:
    """Unit vectors in orthogonal sets, which cover the sphere more evenly."""
    width = min(dim, 4 * _DIRECTIONS)
    sets = 1 if dim == 1 else math.ceil(_DIRECTIONS / width)
    return np.concatenate(np.linalg.qr(rng.standard_normal((sets, dim, width))).Q, axis=1)
