"""What NUTS learns in its warm-up, and what it says of its own work."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import ppl_its as its
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.metering import reading
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.chains import PIECE, CompiledChain
from ppl_its.samplers.moves import Jumper
from ppl_its.samplers.registry import resolve
from ppl_its.samplers.tuning import Tuning

SDS = np.array([0.05, 1.0, 20.0])


@float64
def tuned(memory, count=20_000):
    """On an AR(1) chain whose target is N(0, SDS²)."""
    noise = np.random.default_rng(0).standard_normal((count, 3))
    z = SDS * lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=0)
    seen = np.stack([z, z / SDS**2, np.diff(z, axis=0, prepend=0)], axis=1)

    def step(tuning, now):
        return tuning.after(now[0], count, 0.0, now[1]), None

    start = Tuning.start(jnp.array(0.5), jnp.ones(3))
    tuning = jax.lax.scan(step, start, (np.arange(1, count + 1), seen))[0]
    return np.array(tuning.inverse_mass), int(tuning.transitions_for(0.5))


@pytest.mark.parametrize(("memory", "transitions"), [(0.0, 1), (0.75, 3)])
def test_the_metric_is_the_variance_and_a_slow_chain_takes_more_transitions(memory, transitions):
    metric, found = tuned(memory)
    # Some 2000 effective draws give a variance a standard error of 3%.
    np.testing.assert_allclose(metric, SDS**2, rtol=4 * 0.03)
    assert found == transitions  # 0.75² is above a half, and 0.75³ under it.


def test_only_the_wanted_jumps_are_proposed():
    frame = types.SimpleNamespace(jumps=((0, None), (2, 7.0), (3, None)))
    jumper = Jumper(jax.random.key(0), frame, 2, jnp.array([False, True, True]))
    moves = [jumper.propose(turn, jnp.ones(4))[0] for turn in range(int(jumper.count))]
    assert [np.flatnonzero(z != 1).tolist() for z in moves] == [[2], [3], [2], [3]]
    assert moves[0][2] == 6  # the mirror image in the other mode


@pytest.mark.slow
@float64
def test_n_steps_counts_every_gradient_of_a_draw_with_jumps():
    evidence = its.evidence(
        its.Bandit.independent(3), its.Demonstrations([0, 0, 1], [1, 0.2, -0.4])
    )
    program, totals = CompiledChain(resolve(its.NUTS(num_warmup=20)).metered, evidence), []
    with reading() as counts:

        def goes_on(_):
            jax.effects_barrier()
            totals.append(counts["gradients"])
            return True

        stats = program.run(seed_words(0), 0, program.prepared(evidence), 2 * PIECE, goes_on)[1]
    assert stats["n_steps"][PIECE:].sum() == totals[1] - totals[0]


@pytest.mark.slow
def test_the_default_fit_of_a_hundred_arms_with_ten_rows_each_converges():
    rng = np.random.default_rng(0)
    theta, expert = rng.normal(size=100), np.arange(1000) % 3
    arm = rng.gumbel(1.5 * rng.normal(theta, 0.5, (3, 100))[expert]).argmax(1)
    arm[:100] = range(100)
    table = pd.DataFrame(
        {"expert": expert, "arm": arm, "reward": rng.normal(10 + 2 * theta[arm], 3)}
    )
    log = its.read_log(table)
    checks = its.fit(log.bandit(), log.demos()).diagnostics
    assert checks.max_rhat <= 1.01
    assert checks.min_ess >= 400
