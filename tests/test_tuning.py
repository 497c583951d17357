"""What NUTS learns in its warm-up, and what it says of its own work."""

import types
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.hmc_util import IntegratorState, euclidean_kinetic_energy, velocity_verlet
from scipy.signal import lfilter
from scipy.stats import halfcauchy, norm, sem

import ppl_its as its
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.metering import reading
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.chains import PIECE, CompiledChain, run_chains
from ppl_its.samplers.leapfrog import MAX_HALVINGS, Potential, Trail, splitting
from ppl_its.samplers.moves import Jumper
from ppl_its.samplers.registry import resolve
from ppl_its.samplers.tuning import Tuning

from cases import MAX_Z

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

    @jax.jit
    def proposals():
        jumper = Jumper(jax.random.key(0), frame, 2, jnp.array([False, True, True]))
        return jumper.count, jax.vmap(jumper.propose, (0, None))(jnp.arange(4), jnp.ones(4))[0]

    count, moves = jax.tree.map(np.array, proposals())
    assert count == 4
    assert [np.flatnonzero(z != 1).tolist() for z in moves] == [[2], [3], [2], [3]]
    assert moves[0][2] == 6  # the mirror image in the other mode


@pytest.mark.slow
@float64
def test_n_steps_counts_every_gradient_of_a_draw_with_jumps():
    evidence = its.evidence(
        its.Bandit.independent(3), its.Demonstrations([0, 0, 1], [1, 0.2, -0.4])
    )
    sampler = resolve(its.NUTS(num_warmup=20, target_accept=0.8))
    program = CompiledChain(sampler.metered, evidence)
    totals = []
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


@float64
def test_a_split_step_leads_back_to_its_start_unless_it_is_marked_one_way():
    def potential(z):
        return (z**4).sum()

    step = splitting(velocity_verlet(potential, euclidean_kinetic_energy)[1], MAX_HALVINGS)

    @jax.jit
    @jax.vmap
    def there_and_back(z, momentum):
        trail = Trail.at(Potential(*jax.value_and_grad(potential)(z)))
        end = step(0.6, jnp.ones(2), IntegratorState(z, momentum, 0.0, trail))
        return end, step(-0.6, jnp.ones(2), end)

    z, momentum = np.random.default_rng(0).normal(size=(2, 2000, 2))
    end, back = jax.tree.map(np.array, there_and_back(z, momentum))
    is_one_way = end.z_grad.is_one_way
    assert 50 < is_one_way.sum() < end.z_grad.shrinks.sum() / 2
    assert (np.isclose(back.z, z).all(1) == ~is_one_way).all()
    assert (np.isinf(end.potential_energy) == is_one_way).all()
    change = (end.z**4 - z**4 + (end.r**2 - momentum**2) / 2).sum(1)
    assert abs(change).max() <= 2


@dataclass(frozen=True)
class Clumsy:
    """Every 70th draw diverges."""

    def init(self, key, evidence):
        return jnp.array(0)

    def draw(self, key, number, evidence):
        return {"theta": jax.random.normal(key, (3,))}, number + 1, {"diverging": number % 70 == 69}


def test_every_divergence_counts():
    with pytest.warns(its.InferenceWarning, match="diverg"):
        post = its.fit(its.Bandit.independent(3), sampler=Clumsy(), num_chains=1)
    assert post.diagnostics.divergences == post.stats["diverging"].sum() == 1000 // 70


def fits_of(model, dim, seeds):
    """The samples, statistics and checks of a default fit with each seed, from one program."""
    target = its.evidence(its.Bandit.independent(dim), model=model)
    sampler = resolve("nuts")
    for seed in range(seeds):
        samples, stats = run_chains(sampler, target, num_draws=1000, num_chains=4, seed=seed)
        yield samples, stats, diagnose(sampler, samples, stats)


def quantiles(nodes, masses, levels):
    return np.interp(levels, (masses.cumsum() - masses / 2) / masses.sum(), nodes)


TAILS = np.array([0.01, 0.05])
SCALES = np.exp(np.linspace(-10, 6, 1600))


@pytest.mark.slow
def test_fits_of_a_funnel_that_pass_their_checks_have_its_neck():
    y = np.array([0.3, -0.2, 0.1])

    def funnel():
        tau = numpyro.sample("tau", dist.LogNormal())
        theta = numpyro.sample("theta", dist.Normal(0.0, tau).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(theta).to_event(1), obs=y)

    likelihood = norm.pdf(y, 0, np.hypot(SCALES, 1)[:, None]).prod(1)
    edges = quantiles(SCALES, norm.pdf(np.log(SCALES)) * likelihood, TAILS)
    shares = [
        (samples["tau"][..., None] < edges).mean((0, 1))
        for samples, _, checks in fits_of(funnel, 3, seeds=24)
        if checks.ok
    ]
    assert len(shares) >= 6
    assert (abs(np.mean(shares, 0) - TAILS) < MAX_Z * sem(shares)).all()


@pytest.mark.slow
def test_the_centred_eight_schools_enter_their_neck_and_never_pass():
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools():
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
        theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]).to_event(1))
        numpyro.sample("y", dist.Normal(theta, sd).to_event(1), obs=y)

    mus = np.linspace(-25, 30, 111)
    given_both = norm.pdf(y, mus[:, None], np.hypot(SCALES[:, None, None], sd)).prod(-1)
    masses = SCALES * halfcauchy.pdf(SCALES, scale=5) * (given_both @ norm.pdf(mus, 0, 5))
    edge = quantiles(SCALES, masses, 0.05)
    shares = []
    divergences = 0
    for samples, stats, checks in fits_of(schools, 8, seeds=6):
        assert checks.divergences == np.count_nonzero(stats["divergences"])
        assert checks.extra["divergent_transitions"] == stats["divergences"].sum()
        assert not checks.ok
        shares.append((samples["tau"] < edge).mean())
        divergences += checks.divergences
    assert divergences  # The very tip is too narrow even for split steps.
    assert abs(np.mean(shares) - 0.05) < MAX_Z * sem(shares)
