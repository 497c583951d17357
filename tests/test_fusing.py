import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ppl_its as its
from ppl_its.runtime import fusing
from ppl_its.runtime.compiling import compiled, float64
from ppl_its.runtime.fusing import fused

X = np.array([[2.0, 1.0, 0.0], [1.0, 3.0, 1.0], [0.0, 1.0, 4.0]], np.float32)
pytestmark = pytest.mark.skipif(not fusing.is_wanted(), reason="nothing is fused here")


def two_kernels(function, x):
    def loop(x):
        return lax.fori_loop(0, x[0, 0].astype(int), lambda _, y: y + function(y).sum() / 99, x)

    return fused(jnp.sin)(fused(loop)(x))


@float64
def kernels(function):
    """How many kernels the compiled program has. Its answer must be that of plain JAX."""
    program = compiled(two_kernels, function, X)
    np.testing.assert_allclose(program(X), two_kernels(function, X), atol=1e-5)
    lines = program.executable.code.as_text().splitlines()
    return sum(" call(" in line and "inlineable" in line for line in lines)


HELD = {
    "product": lambda x: x @ x,
    "convolution": lambda x: jnp.convolve(x[0], x[1]),
    "one write": lambda x: x.at[x[0, 0].astype(int)].add(1.0),
}
NOT_HELD = {
    "cholesky": jnp.linalg.cholesky,
    "solve": lambda x: jnp.linalg.solve(x, x[0]),
    "scatter": lambda x: x.at[x[0].astype(int)].add(1.0),
    "sort in a branch": lambda x: lax.cond(x[0, 0] > 0, jnp.sort, jnp.abs, x),
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "fft": lambda x: jnp.fft.fft(x).real,
    "callback": lambda x: jax.pure_callback(np.sin, x, x),
}


@pytest.mark.parametrize("name", HELD | NOT_HELD)
def test_only_the_function_that_a_kernel_cannot_hold_is_left_unfused(name):
    assert kernels((HELD | NOT_HELD)[name]) == (2 if name in HELD else 1)


@float64
def test_a_kernel_in_a_loop_may_read_a_large_constant():
    limits = np.linspace(0, 1, 2000)

    def grow(x):
        return lax.fori_loop(0, 3, lambda _, y: jnp.minimum(2 * y, limits), x)

    def twice(_, x):
        return lax.scan(lambda x, _: (fused(grow)(x), None), x, length=2)[0]

    x = np.full(2000, 0.01)
    np.testing.assert_allclose(compiled(twice, None, x)(x), np.minimum(0.64, limits))


def test_the_switch_leaves_no_kernel(monkeypatch):
    assert kernels(jnp.cos) == 2
    monkeypatch.setenv("PPL_ITS_FUSE", "off")
    assert kernels(jnp.cos) == 0


@pytest.mark.parametrize("method", ["partial", "nuts"])
@pytest.mark.slow
def test_a_simulation_is_the_same_without_fusing(method, monkeypatch):
    world = its.Scenario(num_arms=3, beta=2.0, lam=5.0, num_demos=5, horizon=20)
    with_fusing = its.simulate(world, method=method, num_runs=4)
    monkeypatch.setenv("PPL_ITS_FUSE", "off")
    without = its.simulate(world, method=method, num_runs=4)
    assert with_fusing.regret.max() > 0
    np.testing.assert_allclose(without.regret, with_fusing.regret, rtol=1e-9)
