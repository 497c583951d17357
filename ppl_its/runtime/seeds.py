"""Random keys: as plain numbers, and on a lighter generator for use within one draw.

NumPy can slice a key's words, and a stored program can take them.

A transition of NUTS asks for random numbers in a dozen places. JAX's own generators put a loop or a
hundred operations in each, which is a third of the time that it takes to compile. A `light_key` is
on SplitMix64 (Steele, Lea and Flood 2014).
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.extend.random import define_prng_impl

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# A key's children are the first numbers of its stream, and its random bits begin after all of them.
_FIRST_BITS = np.uint64(2**32)


def seed_words(seed: int) -> np.ndarray:
    """A key's words, from any whole number of at least 0."""
    return np.random.SeedSequence(seed).generate_state(2)


def key_words(rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, 2): the words of so many keys."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(words: Array | np.ndarray) -> Array:
    """Of one kind, whichever the user has made JAX's default."""
    return random.wrap_key_data(words, impl="threefry2x32")  # type: ignore[arg-type]


def light_key(key: Array) -> Array:
    """A key of SplitMix64, seeded from one of any other. Use it only in `float64`."""
    return random.wrap_key_data(jnp.resize(random.key_data(key), (2,)), impl=_KIND)


def stream(words: Array, places: Array) -> Array:
    """The generator's outputs at `places`, counted from 0, for the seed in two 32-bit `words`."""
    high, low = words.astype(np.uint64)
    x = (high << 32 | low) + _GOLDEN * (places.astype(np.uint64) + 1)
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * np.uint64(factor)
    return x


def _words(x: Array) -> Array:
    return jnp.stack([x >> 32, x], -1).astype(np.uint32)


def _places(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.uint64, math.prod(shape)).reshape(shape)


@jax.jit
def _fold_in(words: Array, number: Array) -> Array:
    return _words(stream(words, number))


@partial(jax.jit, static_argnums=(1, 2))
def _bits(words: Array, width: int, shape: tuple[int, ...]) -> Array:
    return stream(words, _FIRST_BITS + _places(shape)).astype(f"uint{width}")


_KIND = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _words(seed.astype(np.uint64)),
    split=lambda words, shape: _fold_in(words, _places(shape)),
    random_bits=_bits,
    fold_in=_fold_in,
    name="splitmix64",
    tag="sm64",
)
