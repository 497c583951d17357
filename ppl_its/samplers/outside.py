"""Another library's algorithm as a `Sampler`, on a posterior that may change between draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from numpyro import handlers

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused, is_key
from ppl_its.runtime.linalg import pytree, static
from ppl_its.runtime.loops import when
from ppl_its.samplers.contract import Info

# What was tuned to the posterior is tuned again once the rewards have grown by this factor.
_GROWTH = 1.5


class LogDensity:
    """The posterior as an outside algorithm sees it: a function of one flat vector."""

    def __init__(self, frame: Frame, evidence: Target) -> None:
        self.frame, self.evidence, self.size, self._is_real = frame, evidence, frame.size, True

    def __call__(self, z: Array) -> Array:
        return self._evaluate(self.frame.log_density, z)

    def log_prior(self, z: Array) -> Array:
        return self._evaluate(self.frame.log_prior, z)

    def log_likelihood(self, z: Array) -> Array:
        return self._evaluate(self.frame.log_likelihood, z)

    def prior_draw(self, key: Array) -> Array:
        first, second = random.split(key)
        return self.frame.position(self.evidence.prior_sample(first), self.evidence, second)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Be a standard normal for now, while an object is set up whose first result is unused."""
        self._is_real = False
        try:
            yield
        finally:
            self._is_real = True

    def _evaluate(self, function: Callable[[Array, Target], Array], z: Array) -> Array:
        if not self._is_real:
            return -0.5 * (z**2).sum()
        with handlers.block():  # An algorithm of NumPyro's must not see the model's own sites.
            return function(z, self.evidence)


class Algorithm(ABC):
    """Its state is any pytree of arrays. Each random key in it is replaced before each use."""

    @property
    def is_tuned(self) -> bool:
        """Whether `fit` learns something that much more data would outdate."""
        return True

    @abstractmethod
    def fit(self, key: Array, density: LogDensity, z: Array) -> Any:
        """The state after the warm-up or the optimisation, which starts at z."""

    @abstractmethod
    def refresh(self, key: Array, density: LogDensity, state: Any) -> Any:
        """The state after the data have changed a little. No stored density may remain."""

    @abstractmethod
    def step(self, key: Array, density: LogDensity, state: Any) -> tuple[Any, Array, Info]:
        """The next state, a draw, and statistics."""

    def is_spent(self, state: Any) -> Any:
        """Whether it has no draw left."""
        return False


class OutsideState(NamedTuple):
    frame: Frame
    z: Array
    own: Any  # the algorithm's, without its random keys
    rewards_at_fit: Array  # NaN before the first


@dataclass(frozen=True, eq=False, repr=False)
class Outside:
    """What `from_blackjax` and `from_numpyro` return."""

    algorithm: Algorithm
    title: str
    coordinates: str
    approximate: bool

    @property
    def name(self) -> str:
        return self.title + " (whitened)" * (self.coordinates == "whitened")

    def __repr__(self) -> str:
        return f"Sampler({self.title}, coordinates={self.coordinates!r})"

    def init(self, key: Array, evidence: Target) -> OutsideState:
        """The first draw does the fit, so that it is compiled once and not twice."""
        frame = evidence.frame(coordinates=self.coordinates)
        density = LogDensity(frame, evidence)
        is_whitened = self.coordinates == "whitened"
        z = random.normal(key, (frame.size,)) if is_whitened else density.prior_draw(key)
        with density.standing_in():
            shapes = jax.eval_shape(lambda: _without_keys(self.algorithm.fit(key, density, z)))
        own = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return OutsideState(frame, z, own, jnp.full((), jnp.nan, float))

    def draw(
        self, key: Array, state: OutsideState, evidence: Target
    ) -> tuple[Sample, OutsideState, Info]:
        frame, algorithm = evidence.frame(state.frame), self.algorithm
        density, count = LogDensity(frame, evidence), _reward_count(evidence)
        outgrown = algorithm.is_tuned & (count >= _GROWTH * state.rewards_at_fit + 2)
        needs_fit = jnp.isnan(state.rewards_at_fit) | outgrown | algorithm.is_spent(state.own)

        def run() -> tuple:
            keys = random.split(key, 5)

            def fit(turn: Array, own: Any) -> Any:
                # Unless it depends on the turn, XLA hoists the fit and runs it at every draw.
                return _like(own, algorithm.fit(random.fold_in(keys[0], turn), density, state.z))

            def refresh(own: Any) -> Any:
                return _like(own, algorithm.refresh(keys[1], density, _with_keys(keys[2], own)))

            own = lax.fori_loop(0, needs_fit.astype(int), fit, state.own)
            if frame is not state.frame:  # In a fit they are one object, and no data arrive.
                has_changed = jnp.any(frame.fingerprint != state.frame.fingerprint)
                own = when(has_changed & ~needs_fit, refresh, own)
            moved, z, info = algorithm.step(keys[3], density, _with_keys(keys[4], own))
            return frame.sample(z, evidence), z, _like(own, moved), info

        sample, z, own, info = fused(run, evidence.is_light)()
        at_fit = jnp.where(needs_fit, count, state.rewards_at_fit)
        return sample, OutsideState(frame, z, own, at_fit), info


def repeated(
    step: Callable[[Array, Any], tuple[Any, Info]], key: Array, state: Any, count: int
) -> Any:
    """The state after `count` steps, and the mean of each statistic. One divergence is enough."""
    state, infos = lax.scan(
        lambda state, at: step(random.fold_in(key, at), state), state, jnp.arange(count)
    )
    return state, {
        k: x.any() if k == "diverging" else x.mean(dtype=float) for k, x in infos.items()
    }


def learning_rate(num_steps: int) -> Callable[[Array], Array]:
    """For a variational fit: falling from 0.1 to 0.0003, and then 0.01 to follow new data."""
    return lambda step: jnp.where(step < num_steps, 0.1 * 0.003 ** ((step / num_steps) ** 2), 0.01)


def _reward_count(evidence: Target) -> Array:
    return jnp.asarray(evidence.rewards.count if isinstance(evidence, Evidence) else 0, float)


@pytree
class _KeyPlace:
    """A stored key would make two copies of an agent draw alike."""

    shape: tuple[int, ...] = static()


def _without_keys(tree: Any) -> Any:
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: _KeyPlace(x.shape) if is_key(x) else x, arrays)


def _with_keys(key: Array, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, _KeyPlace))
    filled = [
        random.split(random.fold_in(key, at), x.shape) if isinstance(x, _KeyPlace) else x
        for at, x in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, filled)


def _like(stored: Any, state: Any) -> Any:
    """`state` as it is stored."""
    return jax.tree.map(lambda old, new: new.astype(old.dtype), stored, _without_keys(state))
