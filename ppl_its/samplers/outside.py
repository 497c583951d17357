"""Another library's algorithm as a `Sampler`, on a posterior that may change between draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import PyTree
from numpyro import handlers

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused, is_key
from ppl_its.runtime.loops import when
from ppl_its.runtime.pytrees import pytree, static
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import Position

# What was tuned to the posterior is tuned again once the rewards have grown by this factor.
_GROWTH = 1.5


class LogDensity:
    """The posterior as an outside algorithm sees it: a function of one flat vector."""

    def __init__(self, frame: Frame, evidence: Target) -> None:
        self.frame = frame
        self.evidence = evidence
        self.size = frame.size
        self._is_real = True

    def __call__(self, z: Position) -> Array:
        return self._evaluate(self.frame.log_density, z)

    def log_prior(self, z: Position) -> Array:
        return self._evaluate(self.frame.log_prior, z)

    def log_likelihood(self, z: Position) -> Array:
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

    def _evaluate(self, function: Callable[[Array, Target], Array], z: Position) -> Array:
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
    def fit(self, key: Array, density: LogDensity, z: Position) -> PyTree:
        """The state after the warm-up or the optimisation, which starts at z."""

    @abstractmethod
    def refresh(self, key: Array, density: LogDensity, state: PyTree) -> PyTree:
        """The state after the data have changed a little. No stored density may remain."""

    @abstractmethod
    def step(self, key: Array, density: LogDensity, state: PyTree) -> tuple[PyTree, Array, Info]:
        """The next state, a draw, and statistics."""

    def is_spent(self, state: PyTree) -> Array | bool:
        """Whether it has no draw left."""
        return False


class OutsideState(NamedTuple):
    frame: Frame
    z: Position
    own: PyTree  # the algorithm's, without its random keys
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
        return f"{self.title} (whitened)" if self.coordinates == "whitened" else self.title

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
        algorithm = self.algorithm
        frame = evidence.frame(state.frame)
        density = LogDensity(frame, evidence)
        count = jnp.asarray(evidence.rewards.count, float)
        outgrown = algorithm.is_tuned & (count >= _GROWTH * state.rewards_at_fit + 2)
        needs_fit = jnp.isnan(state.rewards_at_fit) | outgrown | algorithm.is_spent(state.own)

        def run() -> tuple[Sample, Position, PyTree, Info]:
            fit_key, refresh_key, old_keys, step_key, new_keys = random.split(key, 5)

            def fit(turn: Array, own: PyTree) -> PyTree:
                # Unless it depends on the turn, XLA hoists the fit and runs it at every draw.
                return _like(own, algorithm.fit(random.fold_in(fit_key, turn), density, state.z))

            def refresh(own: PyTree) -> PyTree:
                refreshed = algorithm.refresh(refresh_key, density, _with_keys(old_keys, own))
                return _like(own, refreshed)

            own = lax.fori_loop(0, needs_fit.astype(int), fit, state.own)
            if frame is not state.frame:  # In a fit they are one object, and no data arrive.
                has_changed = jnp.any(frame.fingerprint != state.frame.fingerprint)
                own = when(has_changed & ~needs_fit, refresh, own)
            moved, z, info = algorithm.step(step_key, density, _with_keys(new_keys, own))
            return frame.sample(z, evidence), z, _like(own, moved), info

        sample, z, own, info = fused(run, evidence.is_light)()
        at_fit = jnp.where(needs_fit, count, state.rewards_at_fit)
        return sample, OutsideState(frame, z, own, at_fit), info


def repeated(
    step: Callable[[Array, PyTree], tuple[PyTree, Info]], key: Array, state: PyTree, count: int
) -> tuple[PyTree, Info]:
    """The state after `count` steps, the mean of each statistic, and the count of divergences."""
    state, infos = lax.scan(
        lambda state, at: step(random.fold_in(key, at), state), state, jnp.arange(count)
    )
    info = {name: x.mean(dtype=float) for name, x in infos.items()}
    if "diverging" in infos:
        info["divergences"] = infos["diverging"].sum()
        info["diverging"] = infos["diverging"].any()
    return state, info


def learning_rate(num_steps: int) -> Callable[[Array], Array]:
    """For a variational fit: falling from 0.1 to 0.0003, and then 0.01 to follow new data."""
    return lambda step: jnp.where(step < num_steps, 0.1 * 0.003 ** ((step / num_steps) ** 2), 0.01)


@pytree
class _KeyPlace:
    """A stored key would make two copies of an agent draw alike."""

    shape: tuple[int, ...] = static()


def _without_keys(tree: PyTree) -> PyTree:
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: _KeyPlace(x.shape) if is_key(x) else x, arrays)


def _with_keys(key: Array, tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, _KeyPlace))
    filled = [
        random.split(random.fold_in(key, at), x.shape) if isinstance(x, _KeyPlace) else x
        for at, x in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, filled)


def _like(stored: PyTree, state: PyTree) -> PyTree:
    """`state` as it is stored."""
    return jax.tree.map(lambda old, new: new.astype(old.dtype), stored, _without_keys(state))
