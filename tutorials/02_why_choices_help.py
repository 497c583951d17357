# %% [markdown]
# # Why choices help, and when they harm
#
# Suppose that you take over a five-armed bandit from someone who played it ten times. You have
# their log. How much is it worth?
#
# Hao, Jain, Lattimore, Van Roy and Wen (2023) answer that it depends on how good that person was,
# and on whether you read their *choices* or only their rewards. In this tutorial we redraw their
# main figure, then break its key assumption, and then see what can be done about that.
#
# ## The expert
#
# The arms' true means θ are drawn from N(0, 1). The expert does not see θ, but a noisy copy of it,
# whose error has the sd 1/λ. They choose by a softmax of that belief, with the inverse temperature
# β. So λ is how much they know, and β is how firmly they act on it. A `Scenario` describes such a
# world, and each run of a simulation draws a new θ, a new belief and a new log.

# %%
import matplotlib.pyplot as plt

import ppl_its as its

world = its.Scenario(num_arms=5, beta=5.0, lam=10.0, num_demos=10, horizon=200)

# %% [markdown]
# ## Three ways to read a log
#
# All three of our learners use Thompson sampling: draw a plausible θ, play its best arm, and learn
# from the reward. They differ in what they take from the log.
#
# - The **uninformed** learner ignores it.
# - The **partially informed** one uses its ten rewards.
# - The **informed** one also uses the ten choices. It draws θ by the paper's bootstrap.
#
# We score them by regret, which is the reward that they lose by not always playing the best arm.
# `sweep` lets all three meet the same worlds, so that luck cancels when we compare them.

# %%
learners = {"uninformed": "uninformed", "partially informed": "partial", "informed": "bootstrap"}
result = its.sweep(world, methods=learners, num_runs=200)

its.plot_regret(result, ax=plt.figure(layout="constrained").gca())
plt.show()

table = its.regret_table(result, baseline="uninformed")
print(table[["mean", "se", "ratio", "ratio_se"]].round(2))

assert table.ratio["partially informed"] > 0.75 and table.ratio["informed"] < 0.5

# %% [markdown]
# The logged rewards help only a little. A good expert pulls the same arm again and again, so their
# rewards say next to nothing about the other four, and the learner must still try them all. The
# choices speak of exactly those arms: the expert passed them over ten times, so they are probably
# worse.
#
# ## Quality matters
#
# That was a good expert. The paper's Figures 1 and 2 make them less deliberate, and then less
# knowledgeable. In each case the informed learner is told the true β and λ.

# %%
by_beta = its.sweep(world, over={"beta": [0.2, 1, 2, 5, 10]}, methods=learners, num_runs=200)
by_lam = its.sweep(world, over={"lam": [0.1, 0.3, 1, 3, 10]}, methods=learners, num_runs=200)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
its.plot_regret(by_beta, x="beta", ax=left)
its.plot_regret(by_lam, x="lam", ax=right)
left.set(title="A more deliberate expert (λ = 10)", xlabel="β", ylim=(0, None))
right.set(title="A more knowledgeable expert (β = 5)", xlabel="λ", ylabel="")
plt.show()

for swept in (by_beta, by_lam):
    ratios = its.regret_table(swept, baseline="partially informed").ratio["informed"]
    print(ratios.round(2).to_frame().T)
    assert ratios.iloc[0] > 0.8 and ratios.iloc[-1] < 0.5

# %% [markdown]
# The printed ratios are the informed learner's regret over the partially informed one's. The better
# the expert, the more their choices are worth. At the left of each panel the expert is careless or
# ignorant, and the advantage fades away: a learner who knows that the expert is poor pays little
# attention to them.
#
# ## When choices harm
#
# But who tells you λ? An expert who knows nothing and is sure of it leaves just the same kind of
# log as a brilliant one: one arm, again and again. So let the learner *assume* a good expert, while
# the real one gets worse.
#
# Beside it we put a learner who assumes no such thing. `its.Expert()` keeps β and λ in the
# posterior, so its own rewards can expose the expert. The bootstrap cannot infer them, so this
# learner draws by NUTS.

# %%
truths = {"over": {"lam": [0.3, 1, 3, 10]}, "num_runs": 100}
on_faith = its.sweep(
    world,
    methods={"ignores the choices": "partial", "takes them on faith": "bootstrap"},
    assume=its.Expert(beta=5.0, lam=10.0),
    **truths,
)
wary = its.sweep(world, methods={"learns how far to trust": "nuts"}, assume=its.Expert(), **truths)

axes = plt.figure(layout="constrained").gca()
its.plot_regret([on_faith, wary], x="lam", ax=axes)
axes.set(xscale="log", yscale="log", xlabel="the expert's true λ")
for axis, ticks in ((axes.xaxis, [0.3, 1, 3, 10]), (axes.yaxis, [3, 10, 30, 100])):
    axis.set_ticks(ticks, map(str, ticks))
plt.show()

ratios = its.regret_table([on_faith, wary], baseline="ignores the choices").ratio.unstack()
print(ratios.round(2))

faith, learned = ratios.loc["takes them on faith"], ratios.loc["learns how far to trust"]
assert faith[0.3] > 3 and learned[0.3] < faith[0.3] / 2
assert faith[10] < learned[10] < 0.8

# %% [markdown]
# Mind the logarithmic scale. Faith is the best policy when it is justified, and a disaster when it
# is not. The learner is so sure that the other arms are worse that it hardly tries them, and so it
# never finds out.
#
# Learning how far to trust gives up a part of the gain from a good expert, and in return avoids
# most of the harm from a bad one. It cannot avoid all of it, because it takes some pulls to catch
# the expert out. That trade is why the package infers competence unless you state it.
#
# ## Where next
#
# [Trusting an expert](../docs/crowds.md) shows the dial that moves this trade, and
# [its study](../docs/results/trust.md) measures it for more kinds of expert.
# [The paper's results](../docs/results/paper.md) has all six figures at full size, and
# [Studies](../docs/studies.md) explains `sweep`. The way out of the trade is to have seen the same
# expert before, which is the subject of [the last tutorial](05_track_records.py).
#
# We have now used two samplers as if they were interchangeable.
# [The next tutorial](03_judge_a_sampler.py) shows how to find out whether a sampler deserves that.
