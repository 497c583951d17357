"""Each kind of frame maps a sample back to z, and gives the prior and the likelihood apart."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_likelihood, potential_energy, unconstrain_fn

import ppl_its as its
from ppl_its.model import running
from ppl_its.runtime.compiling import float64

import cases
import parts

ARMS = its.Bandit.independent(3)
FEATURES = its.Bandit([[1.0, 0.2], [0.0, 1.0], [-0.7, -0.7]], noise_sd=dist.LogNormal(0.0, 0.5))
KNOWN, SURE = its.Expert(beta=1.5, lam=2.0), its.Expert(beta=1.0, lam=math.inf)
POOLED = its.Expert(bias=None, lapse=None)
RNG = np.random.default_rng(0)
INFERRED = {"noise_sd": dist.LogNormal(0.0, 0.5), "noise_spread": dist.LogUniform(0.1, 0.7)}
INFERRED |= {"prior_mean": dist.Normal(0.5, 2.0), "prior_scale": dist.LogNormal(0.0, 1.0)}


def bent(arms, dim):
    blocks = [None, None, "first", *["second"] * (dim - 3)]
    features = RNG.normal(size=(arms, dim))
    return its.Bandit(features, blocks=blocks, **INFERRED)


# Each has a bandit, its experts, and the kind of its whitened frame.
CASES = {
    "known": (ARMS, [KNOWN, SURE], "ModeFrame"),
    "inferred": (ARMS, [its.Expert(), SURE], "ArmwiseFrame"),
    "a crowd with lapses": (FEATURES, [POOLED, POOLED, SURE], "HierarchicalFrame"),
    "blocks of few arms": (bent(3, 5), [POOLED, POOLED], "HierarchicalFrame"),
    "blocks of many arms": (bent(18, 17), [POOLED, POOLED], "HierarchicalFrame"),
    "a noise for each arm": (ARMS.replace(**INFERRED), [its.Expert()], "ArmwiseFrame"),
    "parts": (
        ARMS.replace(prior=parts.rates),
        [its.Expert(beta=1.0, belief=parts.hazy), KNOWN],
        "HierarchicalFrame",
    ),
}


def problem(name):
    bandit, experts, _ = CASES[name]
    return bandit, [its.Demonstrations([0, 0, 1], [0.9, None, 0.2], expert=x) for x in experts]


def assert_consistent(evidence, frame):
    """It returns a z, and the sample and the log-likelihood there."""

    @cases.jit_once
    def evaluate(z):
        sample = frame.sample(z, evidence)
        back = frame.position(sample, evidence, jax.random.key(0))
        terms = (x(z, evidence) for x in (frame.log_density, frame.log_prior, frame.log_likelihood))
        return sample, frame.sample(back, evidence), *terms

    z = jnp.asarray(np.random.default_rng(0).normal(0, 0.7, frame.size))
    sample, again, density, prior, likelihood = evaluate(z)
    for name, values in sample.items():
        np.testing.assert_allclose(again[name], values, rtol=1e-7, atol=1e-9, err_msg=name)
    assert float(prior + likelihood) == pytest.approx(float(density), rel=1e-9)
    return z, sample, float(density), float(likelihood)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
@float64
def test_a_whitened_frame_is_inverted_and_its_terms_add_up(name):
    evidence = jax.device_put(its.evidence(*problem(name)))
    frame = cases.jit_once(lambda x: x.frame())(evidence)
    assert (type(frame).__name__, frame.coordinates) == (CASES[name][2], "whitened")
    z, _, density, _ = assert_consistent(evidence, frame)
    if not name.startswith("blocks"):
        return

    def sites(z):
        point, parameters, _ = frame.constrain(z, evidence)
        standard = running.standardise(evidence.model, parameters.by_site())
        log_prior = running.constrain(evidence.model, standard)[1]
        free = jnp.concatenate([standard, point.flat()])
        return free, log_prior + evidence.log_joint(point, parameters)

    jacobian, joint = cases.jit_once(jax.jacfwd(sites, has_aux=True))(z)
    assert density == pytest.approx(float(joint) + np.linalg.slogdet(jacobian)[1], rel=1e-8)


@pytest.mark.slow
@float64
def test_no_direction_of_a_frame_mixes_two_small_blocks():
    """A chain would stick wherever one of them grew. Plain eigenvectors are only half in one."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["x", "y", "reward"])
    log = its.read_log(table.assign(arm=rng.integers(2, size=200)), context=["x", "y"])
    frame = cases.jit_once(lambda x: x.frame())(its.evidence(log.bandit(), log.demos()))
    for blend in (frame.blend, frame.crowds.blend):
        assert blend.shares.max(-1).sum() > 0.95 * blend.shares.sum()


@pytest.mark.parametrize("name", [name for name in CASES if name != "blocks of many arms"])
@pytest.mark.slow
@float64
def test_model_coordinates_are_numpyros(name):
    arguments = problem(name)
    evidence = jax.device_put(its.evidence(*arguments))
    frame = evidence.frame(coordinates="model")
    assert evidence.frame(frame).coordinates == "model"
    z, sample, density, likelihood = assert_consistent(evidence, frame)

    @cases.jit_once
    def plain():
        errors = frame.constrain(z, evidence)[0].error

        def value(site):
            if site["type"] != "sample" or site["is_observed"]:
                return None
            stem, _, number = site["name"].rpartition("_")
            if site["name"] in sample:
                return sample[site["name"]]
            return (errors if stem == "error" else sample[stem])[int(number)]

        model = handlers.substitute(its.numpyro_model, substitute_fn=value)
        sites = handlers.trace(model).get_trace(*arguments).items()
        latent = {k: x["value"] for k, x in sites if x["type"] == "sample" and not x["is_observed"]}
        free = unconstrain_fn(its.numpyro_model, arguments, {}, latent)
        terms = log_likelihood(its.numpyro_model, latent, *arguments, batch_ndims=0)
        return free, potential_energy(its.numpyro_model, arguments, {}, free), terms

    free, energy, terms = plain()
    assert density == pytest.approx(-float(energy), rel=1e-9)
    assert likelihood == pytest.approx(sum(float(x.sum()) for x in terms.values()), rel=1e-9)
    entries = np.concatenate([np.ravel(x) for x in free.values()])
    np.testing.assert_allclose(np.sort(entries), np.sort(z), atol=1e-8)


@pytest.mark.slow
@float64
def test_a_whole_models_frames():
    evidence = jax.device_put(its.evidence(*problem("inferred"), model=its.numpyro_model))
    for coordinates in ("model", "whitened"):
        frame = cases.jit_once(lambda x, name=coordinates: x.frame(coordinates=name))(evidence)
        assert frame.coordinates == coordinates
        z, sample, *_ = assert_consistent(evidence, frame)
        assert np.isin(sample["theta"], z).all() == (coordinates == "model")


def test_unknown_coordinates_are_refused():
    with pytest.raises(its.InputError, match="'model' or 'whitened'"):
        its.evidence(ARMS).frame(coordinates="natural")
