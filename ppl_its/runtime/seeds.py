"""Random keys as plain numbers, which NumPy can slice and a stored program can take."""

import numpy as np
from jax import Array, random


def seed_words(seed: int) -> np.ndarray:
    """A key's words, from any whole number of at least 0."""
    return np.random.SeedSequence(seed).generate_state(2)


def key_words(rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, 2): the words of so many keys."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(words: Array | np.ndarray) -> Array:
    """Of one kind, whichever the user has made JAX's default."""
    return random.wrap_key_data(words, impl="threefry2x32")  # type: ignore[arg-type]
