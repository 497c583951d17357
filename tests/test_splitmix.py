import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

from ppl_its.runtime.compiling import float64
from ppl_its.runtime.seeds import light_key, stream


@float64
def test_the_stream_is_that_of_the_reference_implementation():
    # The first outputs of Vigna's splitmix64.c for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert stream(jnp.array([0, 1234567], np.uint32), jnp.arange(3)).tolist() == expected


@float64
def test_a_key_its_children_and_its_grandchildren_give_independent_uniforms():
    def family(key):
        key = light_key(key)
        keys = [
            key,
            *random.split(key),
            random.fold_in(key, 2),
            *random.split(random.split(key)[0]),
        ]
        return jax.vmap(lambda key: random.uniform(key, (3,)))(jnp.stack(keys)).ravel()

    draws = np.asarray(jax.jit(jax.vmap(family))(random.split(random.key(0), 40_000)))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-4
    correlations = np.corrcoef(draws.T)[np.triu_indices(draws.shape[1], 1)]
    assert np.abs(correlations).max() < 4.5 / np.sqrt(len(draws))
