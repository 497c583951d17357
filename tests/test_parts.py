"""A user's prior, reward, choice rule and belief, against answers found without the package."""

import math
import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import softmax

import ppl_its as its

import cases
from parts import bell, careless, failures, hazy, heavy, rates, sparse

BANDIT = its.Bandit.independent(3, prior=sparse, reward=heavy)
EXPERT = its.Expert(beta=2.0, choice=careless, belief=hazy)
ARMS, REWARDS = np.array([0, 0, 1, 0, 2, 0]), np.array([1.0, 1.4, 0.2, np.nan, -0.4, 4.0])
OFFERED = np.array([[1, 1, 1]] * 4 + [[0, 1, 1], [1, 0, 1]], bool)
DEMOS = its.Demonstrations(ARMS, REWARDS, expert=EXPERT, available=OFFERED, name="Ana")
PARTS = {"prior": sparse, "reward": heavy, "choice": careless, "belief": hazy}


@pytest.fixture(scope="module")
def reference():
    """Draws of θ, scale, spread and slip from SciPy, weighted by the likelihood."""
    rng, count = np.random.default_rng(0), 1_000_000
    scale, spread = np.abs(rng.standard_cauchy(count)), np.abs(rng.normal(size=count))
    theta, slip = rng.laplace(0, scale[:, None], (count, 3)), rng.beta(1, 9, (count, 1, 1))
    belief = theta + 0.3 * rng.standard_t(4, theta.shape)
    aim = softmax(np.where(OFFERED, 2 * belief[:, None], -np.inf), axis=2)
    chances = (1 - slip) * aim + slip * OFFERED / OFFERED.sum(1, keepdims=True)
    seen = ~np.isnan(REWARDS)
    weights = chances[:, range(6), ARMS].prod(1)
    weights *= stats.t.pdf(REWARDS[seen], 3, theta[:, ARMS[seen]], spread[:, None]).prod(1)
    best = np.where(OFFERED, theta[:, None], -np.inf).argmax(2)
    picks = np.take_along_axis(chances, best[..., None], 2).mean((1, 2))
    draws = np.column_stack([theta, np.log(scale), spread, slip[:, 0]])
    return cases.weighted_reference(draws, np.log(weights), np.eye(3, 6)), np.average(
        picks, 0, weights
    )


def quantities(draws):
    rest = [np.log(draws["scale"]), draws["spread"], draws["slip"][..., 0]]
    return np.concatenate([draws["theta"], np.stack(rest, -1)], -1)


@pytest.fixture(scope="module")
def fitted():
    return its.fit(BANDIT, DEMOS, num_draws=4000)


@pytest.mark.slow
def test_a_fit_with_every_part_matches_importance_sampling(fitted, reference):
    cases.assert_matches(quantities(fitted.samples), np.eye(3, 6), reference[0])
    # A chance varies by at most 0.5, and the draws are worth at least 400.
    row = fitted.experts().loc["Ana"]
    assert (
        abs(row["prob_picks_best"] - reference[1])
        < cases.MAX_Z * 0.5 / fitted.diagnostics.min_ess**0.5
    )
    assert math.isnan(row["lam"])


@pytest.mark.slow
def test_arviz_has_the_parts_parameters_and_likelihoods(fitted):
    data, draws = fitted.to_arviz(), fitted.samples
    assert data.posterior["slip"].dims == ("chain", "draw", "expert")
    assert set(data.log_prior.data_vars) == {"scale", "spread", "slip"}
    np.testing.assert_allclose(data.log_prior["slip"], stats.beta.logpdf(draws["slip"], 1, 9))
    last = stats.t.logpdf(4.0, 3, draws["theta"][..., 0], draws["spread"])
    np.testing.assert_allclose(data.log_likelihood["rewards"][..., -1], last)
    aim, slip = softmax(2 * draws["belief"][:, :, 0, 1:], -1)[..., 1], draws["slip"][..., 0]
    chance = np.exp(data.log_likelihood["choices"][..., 4])
    np.testing.assert_allclose(chance, (1 - slip) * aim + slip / 2)
    assert not (data.posterior_predictive["choices"][..., 4] == 0).any()
    assert stats.kstest(data.prior["slip"].values.ravel(), stats.beta(1, 9).cdf).pvalue > 1e-5


@pytest.mark.slow
def test_an_agent_follows_its_parts_and_takes_them_again_when_loaded(reference, tmp_path):
    agent, path = its.Agent(BANDIT, DEMOS, seed=0), tmp_path / "agent"
    draws = {name: x[None] for name, x in agent._decider.fresh_draws(8000).items()}
    cases.assert_matches(quantities(draws), np.eye(3, 6), reference[0])
    agent.update(agent.select(), 0.3)
    agent.save(path)
    with pytest.raises(its.InputError, match=r"your own belief for 'Ana', hazy.*belief=\.\.\."):
        its.Agent.load(path, **PARTS | {"belief": None})
    again = its.Agent.load(path, resume=True, **PARTS | {"choice": {"Ana": careless}})
    assert [again.select() for _ in range(30)] == [agent.select() for _ in range(30)]


@pytest.mark.slow
def test_a_bounded_prior_and_a_falling_mean_give_the_conjugate_answer():
    bandit = its.Bandit.independent(2, prior=rates, reward=failures)
    history = its.History([0] * 30 + [1] * 5, [1] * 29 + [0] * 5 + [1])
    post = its.fit(bandit, history=history, num_draws=2000)
    exact = np.random.default_rng(0).beta([2 + 1, 2 + 4], [3 + 29, 3 + 1], (4, 20_000, 2))
    cases.assert_same_distribution(post.theta, exact)
    np.testing.assert_allclose(post.summary()["mean"], 1 - post.theta.mean((0, 1)))
    np.testing.assert_allclose(post.prob_best[0], (post.theta.argmin(2) == 0).mean())
    with pytest.raises(its.InputError, match="row 1: the reward failures needs a number in"):
        its.fit(bandit, history=its.History([0, 0], [1, 2]))


@pytest.mark.slow
def test_agents_and_runs_play_the_best_mean_and_not_the_largest_theta():
    agent = its.Agent(its.Bandit.independent(2, prior=rates, reward=failures), seed=0)
    agent.update([0, 1] * 100, [1, 0] * 100)
    assert ({agent.select() for _ in range(20)}, agent.probabilities().argmax()) == ({0}, 0)
    world = its.Scenario(num_arms=2, prior=rates, reward=failures, num_demos=0, horizon=200)
    regret = its.simulate(world, method="partial", num_runs=200)["regret"]
    # The first pull is blind, and loses half the mean gap between two Beta(2, 3) draws.
    first = np.abs(np.diff(np.random.default_rng(0).beta(2, 3, (2, 10**6)), axis=0)).mean() / 2
    assert abs(regret[:, 0].mean() - first) < cases.MAX_Z * regret[:, 0].std() / 200**0.5
    assert regret[:, -1].mean() < 200 * first / 3


def site(name, prior, result):
    def part(*arguments):
        numpyro.sample(name, prior)
        return result(*arguments)

    return part


def vector(dim):
    return dist.Normal().expand([dim])


def softmax_rule(logits, offered):
    return dist.Categorical(logits=jnp.where(offered, logits, -jnp.inf))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"prior": lambda dim: dist.Normal()}, r"shape \(\), but theta has shape \(3,\)"),
        ({"prior": lambda dim: dist.Dirichlet(jnp.ones(dim))}, "each entry must be continuous"),
        ({"prior": lambda dim: jnp.zeros(dim)}, "must return a NumPyro distribution"),
        ({"prior": dist.Normal()}, "must be a function that returns a distribution"),
        ({"prior": site("on", dist.Bernoulli(0.5), vector)}, "discrete parameter 'on'"),
        ({"prior": site("beta", dist.Normal(), vector)}, "'beta', a name that the model uses"),
        ({"reward": site("choices_0", dist.Normal(), dist.Normal)}, "a name that the model uses"),
        ({"reward": lambda value: dist.Normal(value.sum())}, "one number for each row"),
        ({"reward": lambda value: dist.Normal(float(value))}, r"failed when called as reward\("),
        ({"reward": lambda v: dist.FoldedDistribution(dist.Normal(v))}, "mean NumPyro cannot"),
        ({"reward": "gamma"}, "'revenue', 'negated_bernoulli' or a function"),
        ({"choice": lambda logits, offered: dist.Categorical(logits=logits[..., 1:])}, "its 3 op"),
        ({"choice": lambda logits: dist.Categorical(logits=logits)}, r"choice\(logits, offered"),
        ({"belief": lambda theta: dist.Normal(theta[:2])}, r"shape \(2,\), but theta"),
        (
            {"prior": sparse, "choice": site("scale", dist.Normal(), softmax_rule)},
            "the prior sparse and the choice part both have a site 'scale'",
        ),
    ],
)
def test_a_bad_part_is_named_before_anything_compiles(parts, message, compilations):
    def attempt():
        of_bandit = {name: parts[name] for name in ("prior", "reward") if name in parts}
        expert = its.Expert(**{name: x for name, x in parts.items() if name not in of_bandit})
        its.fit(its.Bandit.independent(3, **of_bandit), its.Demonstrations([0], expert=expert))

    with pytest.raises(its.InputError, match=message):
        attempt()
    assert not compilations


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (lambda logits, offered: dist.Categorical(logits=logits), "not on offer"),
        (lambda logits, offered: dist.Categorical(probs=offered / 2), "add up to 1.5"),
        (
            lambda logits, offered: softmax_rule(
                logits * numpyro.sample("heat", dist.LogNormal(logits.mean())), offered
            ),
            "not depend on the part's own argument",
        ),
    ],
)
@pytest.mark.slow
def test_a_choice_rule_that_would_mislead_is_refused(choice, message):
    demos = its.Demonstrations(ARMS, expert=its.Expert(choice=choice), available=OFFERED)
    with pytest.raises(its.InputError, match=message):
        its.fit(its.Bandit.independent(3), demos)


@pytest.mark.parametrize("sampler", ["bootstrap", "exact", "grid", "laplace"])
@pytest.mark.parametrize(
    ("bandit", "expert", "named"),
    [
        ({"prior": sparse}, {}, "the prior sparse"),
        ({"reward": "student_t"}, {}, "student_t rewards"),
        ({}, {"choice": careless}, "the choice careless"),
        ({}, {"lapse": 0.1}, "lapses"),
        ({}, {"bias": 0.5}, "a shared error"),
    ],
)
@pytest.mark.slow
def test_a_sampler_names_the_part_it_cannot_serve_and_those_that_can(
    sampler, bandit, expert, named
):
    demos = its.Demonstrations([0], expert=its.Expert(beta=1.0, lam=1.0, **expert))
    with pytest.raises(its.SamplerError, match=f"cannot serve {named}; use 'nuts', 'elliptical'"):
        its.fit(its.Bandit.independent(3, **bandit), demos, sampler=sampler)


@pytest.mark.slow
def test_a_users_sampler_cannot_take_the_sketch_for_the_posterior():
    from faulty import IgnoresChoices

    with pytest.raises(its.SamplerError, match=r"conditional\(\).*cannot serve the prior sparse"):
        its.fit(BANDIT, DEMOS, sampler=IgnoresChoices())


@pytest.mark.slow
def test_the_other_general_samplers_are_compared_on_a_part(fitted):
    samplers = [its.Elliptical(transitions=60), "bootstrap"]
    with pytest.warns(its.InferenceWarning, match="No draws from bootstrap"):
        table = its.compare(BANDIT, DEMOS, samplers=samplers, num_draws=2000)
    assert not table.verdict["elliptical"].startswith(("differs", "not converged"))


@pytest.mark.slow
def test_parts_pass_calibration_with_contexts():
    features = np.random.default_rng(0).normal(size=(6, 3, 2))
    demos = its.Demonstrations(ARMS, REWARDS, expert=EXPERT, available=OFFERED, features=features)
    bandit = its.Bandit.contextual(2, prior=sparse, reward=heavy)
    result = its.calibrate(bandit, demos, **cases.QUICK_CALIBRATION)
    assert result.passed, result.verdict
    assert {"scale", "spread", "slip['expert 0']"} < set(result.table.index)


@pytest.mark.slow
def test_a_worlds_experts_follow_their_part():
    def contrary(logits, offered):
        return softmax_rule(-1e6 * logits, offered)

    world = its.Scenario(num_arms=3, lam=math.inf, horizon=1, choice=contrary)
    result = its.simulate(world, method="partial", num_runs=50)
    assert (result["arms_shown"] == 1).all()
    assert not result["best_shown"].any()
    # A single choice is the best arm if it is aimed, and else one time in three.
    lapsing = world.replace(choice=None, beta=1e6, lapse=0.6, num_demos=1)
    shown = its.simulate(lapsing, method="partial", num_runs=2000)["best_shown"].mean()
    assert abs(shown - 0.6) < cases.MAX_Z * (0.6 * 0.4 / 2000) ** 0.5


@pytest.mark.slow
def test_earlier_tasks_with_parts_teach_a_learner_to_reverse_a_contrary_expert():
    # With two arms the one that they shun is the best, which their rewards alone cannot show.
    world = its.Scenario(num_arms=2, beta=-5, horizon=1, prior=bell, choice=careless)
    assume = its.Expert(beta=dist.Normal(0.0, 5.0), lam=10, choice=careless)
    result = its.simulate(world.replace(past_tasks=10), assume=assume, num_runs=20, record="theta")
    # Playing the arm that the expert likes, or either arm, would lose this or half of it.
    gaps = np.abs(np.diff(result["theta"].values))[:, 0]
    saved = gaps / 2 - result["regret"].values[:, 0]
    assert saved.mean() > 3 * saved.std() / math.sqrt(len(saved))


@pytest.mark.slow
def test_a_sweep_over_wrong_models_resumes_and_pickles(tmp_path):
    world = its.Scenario(num_arms=3, horizon=100, reward=heavy)
    over = {"assume_bandit": {"right": None, "wrong": {"reward": "gaussian", "noise_sd": 1e3}}}
    options = {"over": over, "methods": ["partial"], "num_runs": 40, "out": tmp_path}
    final = its.sweep(world, **options)["regret"].isel(method=0, step=-1)
    assert final.sel(assume_bandit="wrong").mean() > 3 * final.sel(assume_bandit="right").mean()
    calls = []
    its.sweep(pickle.loads(pickle.dumps(world)), **options, progress=lambda *x: calls.append(x))
    assert calls == [(80, 80)]


@pytest.mark.slow
def test_a_replay_draws_its_rewards_from_the_part():
    def exact(value):
        return dist.Normal(10 * value, 1e-3)

    bandit = its.Bandit.independent(2, reward=exact)
    replay = its.Replay(bandit, [[0.1, 0.3]], [its.Demonstrations([0], [1.0])], horizon=30)
    regret = its.simulate(replay, method="partial", num_runs=20)["regret"]
    # Each wrong pull loses 2, and once the better arm has been tried there are no more.
    np.testing.assert_allclose(regret / 2, (regret / 2).round(), atol=1e-9)
    assert 0 < regret[:, -1].mean() < 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: its.Expert(belief=hazy, lam=2.0), "belief takes the place of lam"),
        (lambda: its.Expert(choice=careless, lapse=None), "choice takes the place of lapse"),
        (lambda: its.Expert(lapse=1.5), "between 0 and 1"),
        (lambda: its.Expert(lapse=dist.HalfNormal()), "over 0 to 1"),
        (lambda: its.Expert(bias=-1), "at least 0"),
        (lambda: its.Scenario(epsilon=0.1, lapse=0.1), "a choice rule of its own"),
        (lambda: its.simulate(its.Scenario(), assume_bandit={"arms": 3}), "keys among reward"),
        (lambda: its.simulate(its.Scenario(), assume_bandit={"reward": "poisson"}), "a count must"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(its.InputError, match=message):
        make()
