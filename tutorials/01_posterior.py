# %% [markdown]
# # From a log of choices to a posterior
#
# A shop has five promotions, and its three salespeople may offer whichever they like. Each offer
# went into a log, and sometimes the profit that it brought did too. Which promotion is the best?
#
# The usual answer averages the profits. But the log holds a second kind of evidence: people who
# know their trade kept choosing some promotions over others. In this tutorial we use both kinds,
# find out whose choices deserve it, and check the result in ArviZ.
#
# The log is synthetic and ships with the package. It was designed so that the profits alone leave
# the question open.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_its as its

table = pd.read_csv(its.example_log())
print(table.head())
print(f"{len(table)} decisions, of which {table.reward.count()} have a reward")

# %% [markdown]
# In the language of bandits, a promotion is an *arm*, its profit is the *reward*, and whoever chose
# it is an *expert*, whether or not they deserve the name. A row without a reward is still useful,
# since it records a choice.
#
# ## Look before you fit

# %%
choices = pd.crosstab(table.arm, table.expert)
arms = list(choices.index)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
choices.plot.barh(ax=right, width=0.8, title="What each person chose", xlabel="decisions")
for row, arm in enumerate(arms):
    rewards = table.reward[table.arm == arm].dropna()
    left.plot(rewards, np.full(len(rewards), row), "o", color="grey", alpha=0.4)
    left.plot(rewards.mean(), row, "|", color="black", markersize=20, markeredgewidth=2)
left.set(title="The rewards, and each arm's average", xlabel="reward")
left.invert_yaxis()
plt.show()

# %% [markdown]
# Of the three arms that have rewards, free shipping pays best. But gift and points have none. The
# two experienced people never offered them, and the novice, who did, never wrote down a profit.
# That is typical of a log that people made: the better they choose, the less their rewards say
# about the alternatives.
#
# ## The rewards alone
#
# `read_log` recognises the columns, and `log.bandit()` sets priors to suit the rewards' scale.
# `log.history()` presents the rows as if we had pulled the arms ourselves, so that only the rewards
# count. The first fit on a machine waits while JAX compiles it, and later ones take seconds.

# %%
log = its.read_log(table)
alone = its.fit(log.bandit(), history=log.history())
print(alone.summary().round(2))

assert alone.prob_best.max() < 0.6

# %% [markdown]
# `low` and `high` are the ends of a 90% interval for the arm's mean reward, and `prob_best` is the
# chance that the arm is the best of the five. Free shipping is little more than a toss-up, since
# for all that the rewards can tell, gift or points might beat it.
#
# ## The rewards and the choices
#
# `log.demos()` presents the same rows as demonstrations. The model now supposes that each expert
# has a private, noisy belief about what the arms are worth, and tends to choose the arms that they
# believe in. How good the belief is, and how firmly they follow it, are inferred for each person.
# So is a mistake that they may all share, which is why agreement alone never makes the model sure.

# %%
post = its.fit(log.bandit(), log.demos())
print(post.summary().round(2))

assert post.summary().prob_best["free shipping"] > 0.9

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
fits = [("rewards alone", alone, "darkgrey", -0.17), ("with the choices", post, "tab:blue", 0.17)]
for name, fit, colour, shift in fits:
    summary, rows = fit.summary(), np.arange(len(arms)) + shift
    left.hlines(rows, summary.low, summary.high, color=colour)
    left.plot(summary["mean"], rows, "o", color=colour)
    bars = right.barh(rows, summary.prob_best, height=0.32, color=colour, label=name)
    right.bar_label(bars, fmt="{:.0%}", padding=3)
left.set(title="Mean reward, with a 90% interval", yticks=range(len(arms)), yticklabels=arms)
left.invert_yaxis()
right.set(title="Chance of being the best", xlim=(0, 1.1), xticks=[])
right.legend(frameon=False)
plt.show()

# %% [markdown]
# The choices settle it. They taught us little about free shipping, which already had plenty of
# rewards. What they did was to rule out its rivals. Where the rewards can check the experienced
# staff, those rank the arms rightly. If gift or points were better still, why would they pass them
# over every time? We still do not know how bad those two are, but we no longer need to.
#
# ## Who knows their trade?
#
# We never told the model who is experienced. It worked that out from the log.

# %%
experts = post.experts()
print(experts[["gain", "gain_low", "gain_high", "guide", "lapse"]].round(2))

assert experts.guide["veteran"] == "good" and experts.guide["novice"] == "poor"

# %% [markdown]
# The `gain` is 0 for choices that pay no better than random ones, and 1 for always taking the best
# arm. `lapse` is the chance of choosing without looking. The veteran is a good guide. The novice
# seems to choose at random, so those choices carry almost no weight.
#
# ## Can we trust the fit?
#
# There are two things to ask. The first is whether the sampler did its job. Every fit checks that,
# and warns if it did not. `to_arviz()` lets you see for yourself.

# %%
data = post.to_arviz()
print(az.summary(data, var_names=["theta"], kind="diagnostics"))

assert post.diagnostics.ok

# %%
az.plot_trace(data, var_names=["theta"], coords={"arm": ["free shipping"]})
plt.gcf().set(size_inches=(9, 3), layout_engine="constrained")
plt.show()

# %% [markdown]
# `theta` holds the arms' mean rewards. R-hat is close to 1, there are plenty of effective draws,
# and for free shipping we can see the four chains wander over the same ground.
#
# The second question is whether the model describes this log. If it does, then logs that the fitted
# model makes up should look like the real one. ArviZ's `posterior_predictive` group has thousands
# of them, so we can count each person's choices in each.

# %%
who = data.constant_data["expert_index"].to_numpy()
made_up = data.posterior_predictive["choices"].to_numpy().reshape(-1, len(who))

figure, panels = plt.subplots(1, 3, figsize=(9, 3), sharex=True, sharey=True, layout="constrained")
inside = []
for number, (name, panel) in enumerate(zip(log.experts, panels, strict=True)):
    counts = (made_up[:, who == number, None] == np.arange(len(arms))).sum(1)
    low, high = np.quantile(counts, [0.05, 0.95], axis=0)
    inside += list(choices[name].between(low, high))
    panel.hlines(arms, low, high, color="lightsteelblue", linewidth=10, label="90% of made-up logs")
    panel.plot(choices[name], arms, "o", color="black", label="the real log")
    panel.set(title=name, xlabel="times chosen", ymargin=0.1)
panels[0].invert_yaxis()
figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2)
plt.show()

assert np.mean(inside) >= 0.8

# %% [markdown]
# The real counts lie where the model expects them. A sterner test is to predict each reward from
# all the other rows, which leave-one-out cross-validation estimates without fitting again. Its
# score, `elpd_loo`, is for comparing models of one log, and a Pareto k under 0.7 says that it is
# reliable.

# %%
loo = az.loo(data, var_name="rewards", pointwise=True)
print(loo)

assert loo.pareto_k.max() < 0.7

# %% [markdown]
# ## Where next
#
# To try this on a log of your own, give `read_log` its path: [Fitting your log](../docs/fitting.md)
# starts there, and `ppl-its fit LOG --out results` writes a report with most of what we drew by
# hand. [Diagnostics](../docs/diagnostics.md) explains each warning.
#
# Here the experts were right. [The next tutorial](02_why_choices_help.py) measures what their
# choices are worth to a learner, and what happens when they are wrong.
