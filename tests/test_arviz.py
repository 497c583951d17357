"""The export's groups against NumPyro's own on the plain model, and ArviZ's functions on them."""

import math
import warnings
from dataclasses import replace

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from given_draws import at_draws
from numpyro import handlers
from scipy.special import expit, logit, softmax
from scipy.stats import gamma, ks_2samp, kstest, norm

import ppl_its as its
from ppl_its.inference.targets import target_of
from ppl_its.problem import Problem

from cases import LOGS, MAX_Z, mean_and_error
from shapes import stores

ARMS = ["$5 off $20", "a/b", 7]
OLD = az.__version__.startswith("0.")


def groups(data):
    return set(data.groups() if OLD else data.children)


def sites_of(model, count):
    """Each site's value and log density, for `count` draws from a model's prior."""

    def one(key):
        trace = handlers.trace(handlers.seed(model, key)).get_trace()
        values = {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}
        values["decisiveness"] = trace["beta_0"]["fn"].transforms[0].inv(values["beta_0"])
        sampled = {name: site for name, site in trace.items() if site["type"] == "sample"}
        return values, {name: site["fn"].log_prob(site["value"]) for name, site in sampled.items()}

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(1), count)
        return jax.tree.map(np.array, jax.jit(jax.vmap(one))(keys))


@pytest.fixture(scope="module")
def mixed():
    """Every kind of expert and of decision, at draws from the plain model's prior."""
    rng = np.random.default_rng(0)
    bandit = its.Bandit(
        rng.normal(size=(3, 2)),
        names=ARMS,
        feature_names=["x", "y"],
        prior_mean=dist.Normal(1.0, 0.5),
        prior_cov=[[1.0, 0.3], [0.3, 2.0]],
        prior_scale=dist.LogNormal(0.0, 0.3),
        noise_sd=dist.Uniform(0.5, 3.0),
    )
    offered = [[True, True, False], [True, False, True], [True, True, True]]
    demos = [
        its.Demonstrations(["a/b", 7, 7], [0.5, np.nan, 1.0], name=1, available=offered),
        its.Demonstrations(
            [7, "a/b"],
            [0.1, 0.2],
            name="1",
            expert=its.Expert(beta=1.5, lam=2.0, belief_cov=[1.0, 3.0]),
            features=rng.normal(size=(2, 3, 2)),
        ),
        its.Demonstrations([7], name="sure", expert=its.Expert(beta=dist.Normal(), lam=math.inf)),
        its.Demonstrations([7, 7], name="blind", expert=its.Expert(beta=3.0, lam=0.0)),
    ]
    arguments = (bandit, demos, its.History(["$5 off $20"], [2.0]))
    values, densities = sites_of(lambda: its.numpyro_model(*arguments), 2000)
    names = ("theta", "belief", "beta", "lam", "noise_sd", "prior_mean", "prior_scale")
    samples = {
        name: values[name].reshape(2, 1000, *values[name].shape[1:]).copy() for name in names
    }
    post = at_draws(*arguments, samples)
    return post, post.to_arviz(), values, densities


def flat(array):
    return array.values.reshape(-1, *array.shape[2:])


@pytest.mark.slow
def test_log_likelihood_is_numpyros(mixed):
    post, data, _, densities = mixed
    # The last expert has λ = 0, and the export samples their belief given their choices.
    choices = np.hstack([densities[f"choices_{j}"] for j in range(3)])
    np.testing.assert_allclose(flat(data.log_likelihood["choices"])[:, :6], choices, atol=1e-9)
    np.testing.assert_allclose(flat(data.log_likelihood["rewards"]), densities["rewards"])
    blind = flat(data.posterior["blind_belief"].sel(blind_belief_expert="'blind'"))
    chance = softmax(3 * blind @ post.problem.bandit.actions.T, axis=1)[:, 2:]
    np.testing.assert_allclose(
        np.exp(flat(data.log_likelihood["choices"])[:, 6:]), chance.repeat(2, 1)
    )
    assert data.observed_data["choices"].values.tolist() == [1, 2, 2, 2, 1, 2, 2, 2]
    assert data.observed_data["rewards"].values.tolist() == [0.5, 1.0, 0.1, 0.2, 2.0]
    assert data.constant_data["expert_index"].values.tolist() == [0, 0, 0, 1, 1, 2, 3, 3]
    assert data.constant_data["arm_index"].values.tolist() == [1, 2, 2, 1, 0]


@pytest.mark.slow
def test_log_prior_is_numpyros_and_holds_only_the_top_of_the_hierarchy(mixed):
    _, data, values, densities = mixed
    expected = {name: densities[name] for name in ("noise_sd", "prior_mean", "prior_scale")}
    # The default prior is on the decisiveness, whose unit depends on the other sites.
    expected["beta"] = np.stack(
        [gamma.logpdf(values["decisiveness"], 4, scale=1 / 0.9), densities["beta_2"]], 1
    )
    expected["lam"] = densities["lam_0"][:, None]
    assert set(data.log_prior.data_vars) == set(expected)
    for name, density in expected.items():
        np.testing.assert_allclose(flat(data.log_prior[name]), density, atol=1e-7, err_msg=name)


@pytest.mark.slow
def test_prior_draws_follow_the_plain_model(mixed):
    # This "posterior" is the plain model's prior, so its replicas are prior predictive too.
    _, data, _, _ = mixed
    pairs = [(data.prior, data.posterior), (data.prior_predictive, data.posterior_predictive)]
    for ours, plain in pairs:
        assert set(ours.data_vars) == set(plain.data_vars)
        for name in set(plain.data_vars) - {"blind_belief"}:
            a, b = (flat(group[name]) for group in (ours, plain))
            a, b = (a[:, :6], b[:, :6]) if name == "choices" else (a, b)  # but those at λ = 0
            assert ks_2samp(a.reshape(len(a), -1), b.reshape(len(b), -1)).pvalue.min() > 1e-5, name
    errors = [flat(group["belief"] - group["theta"])[:, 1] for group in pairs[0]]
    assert ks_2samp(*errors).pvalue.min() > 1e-5


@pytest.mark.slow
def test_replicas_follow_the_likelihood(mixed):
    post, data, values, _ = mixed
    replicas = flat(data.posterior_predictive["choices"])
    assert not (replicas[:, 0] == 2).any()
    assert not (replicas[:, 1] == 1).any()
    # A replica repeats the logged choice with the chance that the likelihood gives it.
    chance = np.exp(flat(data.log_likelihood["choices"]))
    surplus = (replicas == data.observed_data["choices"].values) - chance
    for weight in (1.0, chance - 0.5):
        error = np.sqrt((weight**2 * chance * (1 - chance)).sum(0))
        assert np.abs((weight * surplus).sum(0) / error).max() < MAX_Z
    means = post.problem.rows.means(post.problem.bandit, values["theta"])
    scores = (flat(data.posterior_predictive["rewards"]) - means) / values["noise_sd"][:, None]
    assert abs(scores.mean()) * math.sqrt(scores.size) < MAX_Z
    assert abs(scores.var() - 1) * math.sqrt(scores.size / 2) < MAX_Z


@pytest.mark.slow
def test_constants_are_left_out_and_the_rest_is_labelled(mixed):
    post, data, values, _ = mixed
    draws = data.posterior
    assert draws["theta"].dims == ("chain", "draw", "feature")
    assert draws["arm"].values.tolist() == ["$5 off $20", "a/b", "7"]
    assert draws["belief_expert"].values.tolist() == ["1", "'1'", "'sure'"]
    assert draws["beta_expert"].values.tolist() == ["1", "'sure'"]
    assert draws["lam_expert"].values.tolist() == ["1"]
    actions = post.problem.bandit.actions
    np.testing.assert_allclose(flat(draws["arm_mean"]), values["theta"] @ actions.T)
    assert np.isfinite(az.summary(data, round_to="none")[["mean", "sd", "r_hat"]].to_numpy()).all()


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(1)
    demos = [
        its.Demonstrations(
            [ARMS[arm] for arm in rng.choice(3, 20, p=[0.5, 0.3, 0.2])],
            rng.normal(size=20),
            expert=its.Expert(beta=1.0, lam=2.0),
            name=name,
        )
        for name in ("<b>", "x/y")
    ]
    return its.fit(its.Bandit.independent(ARMS), demos, sampler="bootstrap", num_draws=250)


def test_summary_loo_and_plots(fitted):
    data = fitted.to_arviz()
    summary = az.summary(data, var_names=["theta"], round_to="none")
    assert list(summary.index) == [f"theta[{arm}]" for arm in ARMS]
    np.testing.assert_allclose(summary["mean"], fitted.summary()["mean"])
    for name in ("choices", "rewards"):
        loo = az.loo(data, var_name=name)
        # With 40 rows to a few parameters, leaving one out costs a little, and never gains.
        within = np.log(np.exp(data.log_likelihood[name]).mean(("chain", "draw"))).sum()
        assert 0 < within - (loo.elpd_loo if OLD else loo.elpd) < 6
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        az.plot_trace(data, var_names=["theta"])
        az.plot_rank(data, var_names=["theta"])
        if OLD:
            az.plot_ppc(data, num_pp_samples=5)
            az.plot_ppc(data, num_pp_samples=5, group="prior")
        else:
            az.plot_ppc_dist(data, var_names=["rewards"], num_samples=5)
            az.plot_ppc_dist(data, var_names=["choices"], num_samples=5, group="prior_predictive")
    figures = [plt.figure(number) for number in plt.get_fignums()]
    assert len(figures) == 4
    assert all(any(axes.has_data() for axes in figure.axes) for figure in figures)
    plt.close("all")


@pytest.mark.slow
def test_netcdf_round_trip(fitted, mixed, tmp_path):
    for number, data in enumerate([fitted.to_arviz(), mixed[1]]):
        data.to_netcdf(path := str(tmp_path / f"{number}.nc"))
        again = az.from_netcdf(path)
        assert groups(again) == groups(data)
        for group in groups(data):
            for name, variable in data[group].variables.items():
                assert again[group][name].values.tolist() == variable.values.tolist()
        assert again.attrs["format_version"] == again.posterior.attrs["format_version"] == 1
        assert again.attrs["approximate"] == (number == 0)
        assert again.attrs["sampler"] == ["bootstrap", "elliptical"][number]


def test_the_export_is_repeatable_and_leaves_the_draws_alone(fitted):
    before, first, second = fitted.theta.copy(), fitted.to_arviz(), fitted.to_arviz()
    assert first.posterior_predictive["rewards"].equals(second.posterior_predictive["rewards"])
    assert first.sample_stats["failed"].shape == (4, 250)
    first.posterior["theta"].values[:] = 0
    np.testing.assert_array_equal(fitted.theta, before)


def test_huge_groups_are_made_on_request_only(fitted):
    pointwise = {"log_likelihood", "posterior_predictive", "prior_predictive"}
    assert groups(fitted.to_arviz()) - groups(fitted.to_arviz(pointwise=False)) == pointwise
    bandit, demos = fitted.problem.bandit, fitted.problem.demos
    history = its.History(np.full(300_000, 7), np.zeros(300_000))
    post = at_draws(bandit, demos, history, fitted.samples)
    data = post.to_arviz()
    assert not groups(data) & pointwise
    assert "pointwise=True" in data.attrs["notes"]
    assert data.observed_data["rewards"].size == 300_040
    with pytest.raises(its.InputError, match="fewer draws"):
        post.to_arviz(pointwise=True)


def test_rewards_that_were_not_kept_are_noted(fitted):
    problem = fitted.problem
    more = Problem.of(problem.bandit, problem.demos, its.History([7, 7], [0.0, 1.0]))
    data = replace(fitted, target=target_of(more)).to_arviz()
    assert data.log_likelihood["rewards"].shape == (4, 250, 40)
    assert data.attrs["notes"].startswith("2 more rewards")


@pytest.mark.slow
def test_contextual_clicks():
    rng = np.random.default_rng(2)
    features, theta = rng.normal(size=(4, 3, 2)), rng.normal(size=(1, 500, 2))
    arms, clicks = np.array([0, 2, 1, 1]), np.array([1, 0, 0, 1])
    expert = its.Expert(beta=2.0, lam=math.inf)
    demos = its.Demonstrations(arms, clicks, expert=expert, features=features)
    bandit = its.Bandit.contextual(2, reward="bernoulli")
    data = at_draws(bandit, demos, None, {"theta": theta, "belief": theta[:, :, None]}).to_arviz()
    values = np.einsum("nkd,sd->snk", features, theta[0])
    rate, chance = (x[:, range(4), arms] for x in (expit(values), softmax(2 * values, axis=2)))
    np.testing.assert_allclose(np.exp(flat(data.log_likelihood["choices"])), chance)
    np.testing.assert_allclose(np.exp(flat(data.log_likelihood["rewards"])), abs(1 - clicks - rate))
    surplus = (flat(data.posterior_predictive["rewards"]) - rate) * (rate - 0.5)
    assert abs(surplus.sum()) / np.sqrt((rate * (1 - rate) * (rate - 0.5) ** 2).sum()) < MAX_Z
    assert set(data.log_prior.data_vars) == {"theta"}


def test_no_data():
    theta = np.random.default_rng(3).normal(size=(2, 50, 2))
    data = at_draws(its.Bandit.independent(2), None, None, {"theta": theta}).to_arviz()
    assert groups(data) == {"posterior", "prior", "log_prior"}
    assert data.posterior["arm"].values.tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("proper", [True, False])
def test_a_users_model(fitted, proper):
    prior = dist.Cauchy(0.0, 1.0).expand([3]).to_event(1)

    def model(bandit, demos, history):
        flat_prior = dist.ImproperUniform(dist.constraints.real, (), (3,))
        theta = numpyro.sample("theta", prior if proper else flat_prior)
        numpyro.factor("penalty", -0.01 * (theta**2).sum())
        its.likelihood(theta, bandit, demos, history)

    theta, belief = fitted.theta, fitted.samples["belief"]
    samples = {"theta": theta, "belief": belief, "beta": np.ones((4, 250, 2))}
    samples |= {f"error_{j}": 2 * (belief[:, :, j] - theta) for j in range(2)}
    problem = fitted.problem
    data = at_draws(problem.bandit, problem.demos, None, samples, model=model).to_arviz()
    assert set(data.posterior.data_vars) == {"theta", "belief", "error_0", "error_1"}
    assert set(data.posterior_predictive.data_vars) == {"choices", "rewards"}
    for name in ("choices", "rewards"):
        expected = fitted.to_arviz().log_likelihood[name]
        assert data.log_likelihood[name].dims == expected.dims
        np.testing.assert_allclose(data.log_likelihood[name], expected)
    assert ("prior" in groups(data)) == ("prior_predictive" in groups(data)) == proper
    if proper:
        np.testing.assert_allclose(data.log_prior["theta"], prior.log_prob(theta), rtol=1e-5)
        reference = np.random.default_rng(4).standard_cauchy((2000, 3))
        assert ks_2samp(flat(data.prior["theta"]), reference).pvalue.min() > 1e-5


@pytest.mark.slow
def test_a_site_that_is_named_like_a_dimension_is_kept():
    def model():
        numpyro.sample("theta", dist.Normal().expand([3]))
        for name in ("arm", "draw", "a/b", "a_b"):
            numpyro.sample(name, dist.Normal())

    rng = np.random.default_rng(0)
    samples = {name: rng.normal(size=(2, 50)) for name in ("arm", "draw", "a/b", "a_b")}
    samples["theta"] = rng.normal(size=(2, 50, 3))
    data = at_draws(its.Bandit.independent(3), None, None, samples, model=model).to_arviz()
    for site, name in {"arm": "arm_", "draw": "draw_", "a/b": "a_b_", "a_b": "a_b"}.items():
        np.testing.assert_array_equal(data.posterior[name], samples[site])
        np.testing.assert_allclose(data.log_prior[name], norm.logpdf(samples[site]))
    assert "The site 'arm' is called 'arm_' here." in data.attrs["notes"]


def test_a_weighted_samplers_statistics_follow_the_draws_that_were_kept(fitted):
    source = np.random.default_rng(0).integers(250, size=(4, 250))
    made = np.arange(1000.0).reshape(4, 250)
    post = replace(fitted, stats={"log_weight": made, "source_draw": source})
    found = post.to_arviz(pointwise=False).sample_stats["log_weight"]
    np.testing.assert_array_equal(found, source + 250 * np.arange(4)[:, None])


def assert_loo_matches(data, name, log_densities, pits, errors=0.0):
    """Against each row's log density and PIT under a fit without it, which has its own `errors`."""
    with warnings.catch_warnings(action="ignore"):  # A high k̂ is no concern here.
        loo = az.loo(data, var_name=name)
    elpd, p_loo = (loo.elpd_loo, loo.p_loo) if OLD else (loo.elpd, loo.p)
    ratios = np.exp(-data.log_likelihood[name].values)
    weights = ratios / ratios.mean((0, 1))
    error = np.hypot(mean_and_error(weights.sum(-1, keepdims=True))[1].item(), errors)
    within = np.log((1 / ratios).mean((0, 1))).sum()
    assert abs(elpd - log_densities.sum()) < MAX_Z * error
    assert abs(p_loo - (within - log_densities.sum())) < MAX_Z * error < p_loo / 2
    is_below = data.posterior_predictive[name].values <= data.observed_data[name].values
    pit = (weights * is_below).mean((0, 1))
    pit_error = mean_and_error(weights * (is_below - pit))[1]
    assert (np.abs(pit - pits) <= MAX_Z * pit_error + 1e-9).all()


def test_loo_of_the_rewards_matches_the_exact_fits_without_each():
    arms = np.arange(12) % 3
    rewards = np.random.default_rng(0).normal(size=12)
    careless = its.Demonstrations(arms, rewards, expert=its.Expert(beta=0, lam=3))
    data = its.fit(its.Bandit.independent(3), careless, num_draws=5000).to_arviz()
    # Three other rewards of its arm and the prior N(0, 1) give each the precision 4.
    without = norm((np.bincount(arms, rewards)[arms] - rewards) / 4, (1 + 1 / 4) ** 0.5)
    assert_loo_matches(data, "rewards", without.logpdf(rewards), without.cdf(rewards))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
def test_loo_of_an_expert_who_may_never_look_matches_refits():
    counts = np.array([14, 9, 7, 6, 4])

    def fit(counts, **options):
        demos = its.Demonstrations(range(5), counts=counts, expert=its.Expert(lapse=None))
        return its.fit(its.Bandit.independent(5), demos, **options)

    log_chances, pits, variance = np.empty(5), np.empty(5), 0.0
    for arm in range(5):
        chances = chances_of(
            fit(counts - np.eye(5, dtype=int)[arm], num_draws=10_000, seed=arm + 1)
        )
        mean, error = mean_and_error(chances[:, :, 0])
        log_chances[arm] = np.log(mean[arm])
        pits[arm] = mean[: arm + 1].sum()
        variance += (counts[arm] * error[arm] / mean[arm]) ** 2
    data = fit(counts, num_draws=2500).to_arviz()
    assert_loo_matches(
        data, "choices", log_chances.repeat(counts), pits.repeat(counts), variance**0.5
    )


def chances_of(post):
    """(chain, draw, expert, arm), for independent arms and experts who lapse."""
    belief = post.samples["belief"]
    beta, lapse = (post.samples[name][..., None] for name in ("beta", "lapse"))
    return (1 - lapse) * softmax(beta * belief, -1) + lapse / belief.shape[-1]


def fitted_by_default(path, num_draws=None, **options):
    log = its.read_log(path, **options)
    post = its.fit(log.bandit(), log.demos(), num_draws=num_draws)
    return post, post.to_arviz()


@pytest.fixture(scope="module")
def maybe_random():
    return fitted_by_default(LOGS / "maybe_random_logger.csv", order_column="")


@pytest.mark.slow
def test_the_likelihood_of_an_expert_who_may_never_look_is_that_of_its_own_draw(maybe_random):
    post, data = maybe_random
    assert 0.1 < (post.samples["lapse"][..., 0] > 0.99).mean() < 0.99
    rows = chances_of(post)[:, :, data.constant_data["expert_index"], data.observed_data["choices"]]
    assert set(data.log_likelihood.data_vars) == {"choices", "rewards"}
    np.testing.assert_allclose(data.log_likelihood["choices"], np.log(rows))


@pytest.mark.slow
def test_prior_sensitivity_finds_that_lams_prior_moves_lam_and_not_theta(maybe_random):
    data = maybe_random[1]
    assert sensitivity(data, "theta", ["lam"]).max() < 0.05
    assert sensitivity(data, "lam", ["lam"]).min() > 0.05
    assert np.isfinite(sensitivity(data, "theta", None)).all()


@pytest.mark.slow
def test_loo_and_prior_sensitivity_serve_the_example():
    # With 1,000 draws a chain, Monte Carlo error alone gives a sensitivity of 0.02.
    post, data = fitted_by_default(its.example_log(), num_draws=3000)
    assert az.loo(data, var_name="rewards", pointwise=True).pareto_k.max() < 0.7
    # ArviZ takes the near ties of an expert who may never look for a heavy tail. That is shown.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loo = az.loo(data, var_name="choices", pointwise=True)
    looks = (post.draws["lapse"] < 0.99).all(0)[data.constant_data["expert_index"]]
    assert loo.pareto_k[looks].max() < 0.7
    # The ratios are bounded, so plain importance sampling gives the answer too.
    ratios = np.exp(-data.log_likelihood["choices"].values)
    error = mean_and_error((ratios / ratios.mean((0, 1))).sum(-1, keepdims=True))[1].item()
    assert (
        abs((loo.elpd_loo if OLD else loo.elpd) + np.log(ratios.mean((0, 1))).sum()) < MAX_Z * error
    )
    # Only gift and points have no rewards, so their values lean most on the priors.
    bundle, coupon, shipping, gift, points = sensitivity(data, "theta", None)
    assert max(bundle, coupon, shipping) < 0.05
    assert min(gift, points) > 2 * max(coupon, shipping)


@pytest.mark.slow
def test_several_tasks_have_every_group_and_prior_sensitivity():
    log = its.read_log(stores(), task_column="store")
    bandit = log.bandit()
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        data = its.fit(bandit, log.demos()).to_arviz()
    pointwise = {"log_likelihood", "posterior_predictive", "prior_predictive"}
    others = {"posterior", "prior", "log_prior", "sample_stats", "observed_data", "constant_data"}
    assert groups(data) == pointwise | others
    assert set(data.prior.data_vars) == set(data.posterior.data_vars)
    share = data.posterior["common_share"].values
    expected = norm.logpdf(logit(share), -1, 2) - np.log(share * (1 - share))
    np.testing.assert_allclose(data.log_prior["common_share"], expected)
    assert not {"theta", "common", "lean", "error"} & set(data.log_prior.data_vars)
    assert kstest(logit(data.prior["common_share"][0]), norm(-1, 2).cdf).pvalue > 1e-5
    tasks, arms = (data.constant_data[x].values for x in ("pull_task_index", "arm_index"))
    noise = flat(data.prior_predictive["rewards"]) - flat(data.prior["theta"])[:, tasks, arms]
    sds = flat(data.prior["arm_noise"])[:, arms] * flat(data.prior["task_scale"])[:, tasks]
    assert kstest((noise / sds).ravel(), "norm").pvalue > 1e-5
    # Six tasks say little of what they share, and 48 rewards much of their noise.
    assert sensitivity(data, "common_share", ["common_share"]).min() > 0.05
    assert sensitivity(data, "noise_sd", ["common_share"]).max() < 0.05
    assert np.isfinite(sensitivity(data, "theta", None)).all()


def sensitivity(data, name, priors):
    if OLD:
        return np.asarray(az.psens(data, var_names=[name], component_var_names=priors))
    return az.psense_summary(data, var_names=[name], prior_var_names=priors)["prior"]


def test_an_expert_who_is_left_out_is_predicted_from_the_others():
    rewards = {"ann": [1.0, 2.0], "bob": [0.5, np.nan], "cy": [-1.0, 0.0]}
    careless = its.Expert(beta=0.0, lam=2.0)
    demos = [its.Demonstrations([0, 0], x, name=k, expert=careless) for k, x in rewards.items()]
    table = its.leave_one_expert_out(its.Bandit.independent(3), demos, sampler="bootstrap")
    np.testing.assert_allclose(table.elpd_choices, 2 * np.log(1 / 3))
    for name, own in rewards.items():
        own = np.array(own)[np.isfinite(own)]
        others = [x for k, xs in rewards.items() if k != name for x in xs if np.isfinite(x)]
        mean, variance = sum(others) / (1 + len(others)), 1 / (1 + len(others))
        expected = norm.logpdf(own, mean, (1 + variance) ** 0.5)
        each = norm.pdf(own, np.random.default_rng(0).normal(mean, variance**0.5, (4000, 1)))
        error = (each / each.mean(0)).sum(1).std() / 4000**0.5
        assert abs(table.elpd_rewards[name] - expected.sum()) < MAX_Z * error
    with pytest.raises(its.InputError, match="no expert with a decision"):
        its.leave_one_expert_out(its.Bandit.independent(3), None)
