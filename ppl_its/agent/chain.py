"""A sampler's state, carried from one live decision to the next."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.flatten_util import ravel_pytree

from ppl_its.agent.packing import Packed, pack, unpack
from ppl_its.agent.thompson import HEALTH, TOLERATED, Draw, draw_theta
from ppl_its.errors import InferenceWarning
from ppl_its.inference.evidence import Evidence
from ppl_its.inference.samplers.contract import Adapter, Info
from ppl_its.inference.samplers.running import PIECE, in_pieces, no_draw_error, scan_draws, seed_key
from ppl_its.model.state import Model
from ppl_its.runtime.compiling import compiled, compiled_pair, float64, fused, is_key

# Separate streams of random numbers, so that looking at an agent never changes what it does.
_START, _DECIDE, _LOOK = range(3)
_FAULTS = {"divergences": "diverged", "stuck": "did not move", "failed_solves": "did not converge"}


class Chain:
    """Draw n depends only on the seed, on n, and on the evidence at each draw so far.

    Between two calls of `start`, only the evidence's rewards may change. The chain's owner
    holds a lock around every call.
    """

    def __init__(self, sampler: Adapter, seed: int) -> None:
        self.sampler, self.seed = sampler, seed
        self.counters = dict.fromkeys(("draws", "rewards_seen", *HEALTH), 0)
        self.last_theta = np.zeros(0)

    @float64
    def start(self, evidence: Evidence, saved: tuple[str, list[np.ndarray]] | None = None) -> None:
        """Begin afresh, or from the leaves of a `saved` state if its layout still fits."""
        self.sampler.check(evidence)
        key, number = seed_key(self.seed), np.int64(self.counters["draws"])
        news = _news(0, np.zeros(evidence.dim), evidence)
        init, step = compiled_pair(
            _init,
            _step,
            self.sampler,
            (key, number, evidence),
            lambda state: (
                (key, state, evidence),
                jax.eval_shape(partial(pack, xp=jnp), state),
                news,
            ),
        )
        if saved is not None and saved[0] == layout(init.out_info):
            state = jax.tree.unflatten(jax.tree.structure(init.out_info), saved[1])
            state = jax.tree.map(_restored, state, init.out_info)
        else:
            state = init(key, number, evidence)
            self.last_theta = np.full(evidence.dim, np.nan)
            self.counters["rewards_seen"] = int(evidence.rewards.count)
        self._key, self._step, self._packed = key, step, pack(state, np)
        self._start = jax.device_put((key, state, evidence))
        self._sites = _sites(evidence.model)

    @property
    @float64
    def state(self) -> Any:
        """The sampler's state."""
        return unpack((np.asarray(self._packed[0]), self._packed[1]), self._start[1])

    def leaves(self) -> list[np.ndarray]:
        """The state as plain arrays."""
        return [
            np.asarray(random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(self.state)
        ]

    @float64
    def draw(self, evidence: Evidence) -> dict[str, np.ndarray]:
        """The next θ, with the parameters that predict a reward."""
        for _ in range(1 + self._burn_in(evidence)):
            news = _news(self.counters["draws"], self.last_theta, evidence)
            self.counters["draws"] += 1
            arguments = (self._start, self._packed, news)
            packed, result = self._step(*arguments)
            numbers = np.asarray(result)
            theta, health = numbers[: evidence.dim], numbers[-len(HEALTH) :].tolist()
            if not np.isfinite(theta).all():
                raise self._no_draw(compiled(_reasons, self.sampler, *arguments)(*arguments))
            self._packed, self.last_theta = packed, theta
        self.counters["rewards_seen"] = int(evidence.rewards.count)
        for name, befell in zip(HEALTH, health, strict=True):
            self.counters[name] += int(befell)
            if befell and self.counters[name].bit_count() == 1 and self._matters(name):
                fault = _FAULTS[name]
                warnings.warn(
                    f"'{self.sampler.name}' {fault} at {self.counters[name]} of "
                    f"{self.counters['draws']} draws so far, so those may not follow its "
                    "target. Check the prior against the rewards, or try another sampler.",
                    InferenceWarning,
                    stacklevel=4,
                )
        sample, start = {"theta": theta}, evidence.dim
        for name, shape in self._sites.items():
            sample[name] = numbers[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return sample

    @float64
    def look(self, evidence: Evidence, count: int) -> dict[str, np.ndarray]:
        """`count` draws from a copy of the chain."""
        key = random.fold_in(self._key, _LOOK)
        key = random.fold_in(key, self.counters["draws"] % 2**32)
        state, skipped = self.state, self._burn_in(evidence)
        program = compiled(_many, self.sampler, key, np.int64(0), state, evidence)

        def sound(part: tuple) -> bool:
            if not np.isfinite(part[0]["theta"]).all():
                raise self._no_draw(part[1])
            return True

        def advance(piece: int, state: Any) -> Any:
            return program(key, np.int64(piece), state, evidence)

        return {
            k: x[skipped:] for k, x in in_pieces(advance, state, count + skipped, sound)[0].items()
        }

    def _matters(self, fault: str) -> bool:
        """The next slice step mends a rare divergence."""
        count = self.counters[fault]
        return fault != "divergences" or count >= max(32, TOLERATED[fault] * self.counters["draws"])

    def _burn_in(self, evidence: Evidence) -> int:
        """Draws to discard: none after one reward, more after a batch, which may surprise."""
        new = max(int(evidence.rewards.count) - self.counters["rewards_seen"], 1)
        return 2 * (new.bit_length() - 1)

    def _no_draw(self, info: Info) -> Exception:
        return no_draw_error(self.sampler, {k: np.reshape(x, (1, -1)) for k, x in info.items()})


def layout(state: Any) -> str:
    """The names, shapes and types of a state's arrays."""
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return ";".join(f"{jax.tree_util.keystr(path)}:{x.dtype}{x.shape}" for path, x in leaves)


def _sites(model: Model) -> dict[str, tuple[int, ...]]:
    """What a decision returns beside θ, with its shapes."""
    names = (*model.reward_sites, *{"prior_scale"} & model.shared.centres.keys())
    return {name: model.shared.centres[name].shape for name in names}


def _restored(leaf: Any, like: Any) -> Array:
    return random.wrap_key_data(leaf) if is_key(like) else jax.device_put(leaf)


def _stream(key: Array, stream: int, number: Array) -> Array:
    # fold_in takes 32 bits, and a service may outlive them.
    return random.fold_in(random.fold_in(random.fold_in(key, stream), number >> 32), number)


def _init(sampler: Adapter, key: Array, number: Array, evidence: Evidence) -> Any:
    return sampler.init(_stream(key, _START, number), evidence)


def _news(number: int, last_theta: np.ndarray, evidence: Evidence) -> np.ndarray:
    """All that changes between draws, as one array: each transfer costs as much as a draw does."""
    return np.concatenate([number, last_theta, *jax.tree.leaves(evidence.rewards)], axis=None)


def _unpacked(start: tuple, packed: Packed, news: Array) -> tuple:
    key, first_state, evidence = start
    number, last_theta, sums = jnp.split(news, [1, 1 + evidence.dim])
    key = _stream(key, _DECIDE, number[0].astype(int))
    return key, unpack(packed, first_state), ravel_pytree(evidence.rewards)[1](sums), last_theta


def _packed(state: Any, sites: list[Array], health: Array) -> tuple[Packed, Array]:
    return pack(state, jnp), jnp.concatenate([*map(jnp.ravel, sites), health])


# Unless they are fused, the dozens of slices in packing take a quarter of a small problem's step.
def _draw(sampler: Adapter, start: tuple, packed: Packed, news: Array) -> Draw:
    evidence = start[-1]
    key, state, rewards, last_theta = fused(_unpacked, evidence.is_small)(start, packed, news)
    return draw_theta(sampler, key, state, replace(evidence, rewards=rewards), last_theta)


def _step(sampler: Adapter, start: tuple, packed: Packed, news: Array) -> tuple[Packed, Array]:
    draw = _draw(sampler, start, packed, news)
    sites = [draw.sample[name] for name in ("theta", *_sites(start[-1].model))]
    return fused(_packed, start[-1].is_small)(draw.state, sites, draw.health)


def _reasons(sampler: Adapter, *arguments: Any) -> Info:
    """The same draw's statistics, which are worth their transfer only when it has failed."""
    return _draw(sampler, *arguments).info


def _many(sampler: Adapter, key: Array, piece: Array, state: Any, evidence: Evidence) -> Any:
    return scan_draws(sampler, random.fold_in(key, piece), state, evidence, PIECE)
