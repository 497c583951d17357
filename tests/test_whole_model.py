"""`model=`, `likelihood`, and what ArviZ gets at λ = 0 and as the log prior."""

import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy.special import log_softmax

import ppl_its as its

import cases

BANDIT = its.Bandit.independent(3)
DEMOS = its.Demonstrations([0, 0, 1, 0], [1.0, 0.5, -0.3, None], expert=its.Expert(beta=1.5, lam=2))


def two_lines(location, scale, **options):
    def model(bandit, demos, history):
        prior = dist.StudentT(4.0, location, scale).expand([bandit.dim]).to_event(1)
        its.likelihood(numpyro.sample("theta", prior), bandit, demos, history, **options)

    return model


def sites(model, *arguments):
    return handlers.trace(handlers.seed(model, 0)).get_trace(*arguments)


def test_likelihood_takes_its_unit_from_thetas_prior():
    demos = its.Demonstrations([0, 1], expert=its.Expert(bias=None))
    small, large = (sites(two_lines(0.0, scale), BANDIT, demos, None) for scale in (1.0, 300.0))
    np.testing.assert_allclose(large["belief"]["value"], 300 * small["belief"]["value"], rtol=1e-4)
    np.testing.assert_allclose(large["beta"]["value"], small["beta"]["value"] / 300, rtol=1e-4)
    told = sites(two_lines(0.0, 300.0, prior_scale=1.0), BANDIT, demos, None)
    np.testing.assert_allclose(told["beta"]["value"], small["beta"]["value"], rtol=1e-4)

    def hidden():
        its.likelihood(300 * numpyro.sample("z", dist.Normal().expand([3])), BANDIT, demos)

    with pytest.warns(its.InferenceWarning, match="Pass that sd as prior_scale="):
        sites(hidden)


def choices_counted(log):
    arms, counts = np.unique(log.arms, return_counts=True)
    return its.Demonstrations(arms, counts=counts, expert=log.expert, name=log.name)


@pytest.mark.slow
def test_a_two_line_prior_in_the_rewards_units_agrees_with_the_same_prior_as_a_part():
    table = pd.read_csv(cases.LOGS / "maybe_random_logger.csv")
    log = its.read_log(table.assign(reward=100 * table.reward), order_column="")
    # A whole model pays for each row. These are the same data in fewer.
    data = [choices_counted(x) for x in log.demos()], log.history()
    whole = its.fit(log.bandit(), *data, model=two_lines(1000.0, 300.0))
    bandit = log.bandit().replace(prior=lambda dim: dist.StudentT(4.0, 1000.0, 300.0).expand([dim]))
    part = its.fit(bandit, log.demos())
    cases.assert_same_distribution(whole.theta, part.theta)
    # The first expert may be a random logger, a mode that a chain reaches only by a jump.
    at_random = [1.0 * (x.samples["lapse"][..., :1] > 0.5) for x in (whole, part)]
    assert 0.1 < at_random[1].mean() < 0.9
    cases.assert_same_distribution(*at_random)
    assert np.ptp(whole.summary()["mean"]) > 300


@pytest.mark.slow
def test_a_whole_models_own_choice_rule_decides_who_picks_best():
    def lapsing(bandit, demos, history):
        theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
        numpyro.deterministic("belief", theta[None])
        chances = 0.4 * jax.nn.softmax(4 * theta) + 0.2
        numpyro.sample("choices_0", dist.Categorical(chances), obs=demos[0].arms.astype(int))

    post = its.fit(BANDIT, DEMOS, model=lapsing, sampler="elliptical")
    expected = 0.4 * np.exp(log_softmax(4 * post.theta, -1)).max(-1).mean() + 0.2
    assert post.experts().prob_picks_best.item() == pytest.approx(expected)


@pytest.mark.slow
def test_a_whole_model_is_calibrated_and_a_wrong_sampler_is_caught():
    options = cases.QUICK_CALIBRATION | {"model": two_lines(0.0, 1.0)}
    result = its.calibrate(BANDIT, DEMOS, **options | {"num_datasets": 1000})
    assert result.passed, result.verdict
    assert {"log p(choices_0)", "log p(rewards)"} < set(result.table.index)

    class Mode:
        def init(self, key, evidence):
            return ()

        def draw(self, key, state, evidence):
            frame = evidence.frame()
            return frame.sample(0.5 * jax.random.normal(key, (frame.size,)), evidence), state, {}

    assert not its.calibrate(BANDIT, DEMOS, **options | {"sampler": Mode()}).passed


def test_a_model_with_a_factor_cannot_be_calibrated():
    def model():
        numpyro.factor("pull", -numpyro.sample("theta", dist.Normal().expand([3])).sum())

    with pytest.raises(its.InputError, match="no data set can be drawn"):
        its.calibrate(BANDIT, model=model)


@pytest.mark.slow
def test_an_ignorant_expert_still_predicts_their_own_choices():
    demos = its.Demonstrations([0] * 10, expert=its.Expert(beta=2.0, lam=0.0))
    post = its.fit(BANDIT, demos)
    assert np.isnan(post.samples["belief"]).all()
    data = post.to_arviz()
    # The logits are independent normals whose sd among the options is 10.
    logits = np.random.default_rng(0).normal(0, 10 / (2 / 3) ** 0.5, (2_000_000, 3))
    chance = np.exp(log_softmax(logits, 1)[:, 0])
    found, error = cases.mean_and_error(np.exp(data.log_likelihood["choices"].values[..., :1]))
    assert abs(found - np.average(chance, weights=chance**10)) < cases.MAX_Z * error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loo = az.loo(data, var_name="choices")
    assert (loo.elpd_loo if az.__version__.startswith("0.") else loo.elpd) > -0.5


@pytest.mark.slow
def test_a_frame_that_is_too_large_to_whiten_still_jumps_to_a_random_logger():
    demos = its.Demonstrations([0] * 30, expert=its.Expert(beta=1.0, lam=1.0, lapse=None))
    with jax.enable_x64(True):
        target = its.evidence(its.Bandit.independent(600), demos, model=two_lines(0.0, 1.0))
        frame = target.frame()
        ((entry, gap),) = frame.jumps
        lapses = jax.jit(lambda z: frame.sample(z, target)["lapse"])
        here = np.zeros(frame.size)
        assert lapses(here) < 0.1 and lapses(np.eye(frame.size)[entry] * gap) > 0.9
