# %% [markdown]
# # Track records across tasks
#
# A chain of grocers has one spot by the door of each store, for figs, kiwis or limes. Tastes differ
# from town to town, so every store is a bandit of its own. The same three buyers visit them all,
# and each picks the fruit for eight weeks.
#
# Now a new store opens in Leeds. It has sold nothing yet, and the buyers disagree. Whom should you
# believe? Nothing in Leeds can tell you, because a buyer who is sure and wrong looks just like one
# who is sure and right. But you have seen these people before.
#
# ## Twenty stores
#
# Our chain is synthetic. Ann knows each town well. Bob is every bit as sure of himself, and is
# mostly guessing. Cy knows the towns too, but has a weakness for figs.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_its as its

rng = np.random.default_rng(0)
FRUITS = ["fig", "kiwi", "lime"]
BUYERS = {"Ann": (0.1, 0.0), "Bob": (5.0, 0.0), "Cy": (0.3, 1.5)}  # error, and fondness for figs

rows = []
for number in range(20):
    truth = pd.Series(rng.normal(10, 1, 3), FRUITS)  # each fruit's mean weekly profit there
    for buyer, (error, fondness) in BUYERS.items():
        belief = truth + error * rng.normal(size=3) + [fondness, 0, 0]
        firmness = 2 / np.hypot(1, error)  # so that the guesser is no more erratic than the rest
        for _ in range(8):
            fruit = (firmness * belief + rng.gumbel(size=3)).idxmax()
            rows.append((f"store {number}", buyer, fruit, rng.normal(truth[fruit])))
table = pd.DataFrame(rows, columns=["store", "expert", "arm", "reward"])
print(table.iloc[:48:8].round(1))

# %% [markdown]
# The new store goes into the same table, with no rewards. For Leeds, Ann has picked kiwis every
# week, and Bob and Cy have both picked figs. For contrast, let a store open in York too, where the
# only difference is that Cy has picked limes.

# %%
towns = {
    "Leeds": {"Ann": "kiwi", "Bob": "fig", "Cy": "fig"},
    "York": {"Ann": "kiwi", "Bob": "fig", "Cy": "lime"},
}
plans = [(town, *pick) for town, picks in towns.items() for pick in picks.items()] * 8
table = pd.concat([table, pd.DataFrame(plans, columns=["store", "expert", "arm"])])

# %% [markdown]
# ## One fit for them all
#
# `task_column` says that each store is a *task*, with a best arm of its own. What lasts from one
# task to the next is the people: how much they know, how firmly they act on it, and their habits.
# `Expert(habit=None)` asks for those three to be inferred. A plain `log.demos()` would also allow
# for learning and for a mistake that they all share, which is safer and takes longer.

# %%
log = its.read_log(table, task_column="store")
post = its.fit(log.bandit(), log.demos(its.Expert(habit=None)))
print(post.summary().loc[["store 0", "store 1"]].round(2))

assert post.diagnostics.ok

# %% [markdown]
# The summary has a row for each store and fruit. More interesting is what the stores together say
# about the buyers.

# %%
experts, habits = post.experts(), post.habits()
print(experts[["tasks", "lam", "gain"]].round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 2.8), sharey=True, layout="constrained")
figs = habits.xs("fig", level="arm")
left.hlines(experts.index, experts.lam_low, experts.lam_high)
left.plot(experts.lam, experts.index, "o")
left.set(title="How much they know", xlabel="λ, with a 90% interval", xscale="log", ymargin=0.25)
left.invert_yaxis()
right.axvline(0, color="grey", linestyle=":")
right.hlines(figs.index, figs.low, figs.high)
right.plot(figs["mean"], figs.index, "o")
right.set(title="Their lean towards figs", xlabel="added to the log odds of choosing figs")
plt.show()

assert experts.lam_low["Ann"] > experts.lam_high["Bob"]
assert figs.low["Cy"] > max(0, figs["mean"]["Ann"])

# %% [markdown]
# The paper calls λ not estimable, and from one task it hardly is: one belief and one truth make a
# sample of one. Twenty stores make a sample of twenty, and Ann and Bob come clearly apart. The fit
# has also noticed Cy's figs. That does not make Cy useless. It means that a fig from Cy says
# little, and anything else from Cy says a lot.
#
# ## The new stores
#
# Now we can return to Leeds and York. They have no sales, so all that the fit knows of them is who
# picked what.

# %%
answers = post.summary().prob_best.unstack("task")

figure, panels = plt.subplots(1, 2, figsize=(9, 2.6), sharey=True, layout="constrained")
for (town, picks), panel in zip(towns.items(), panels, strict=True):
    panel.bar_label(panel.barh(answers.index, answers[town]), fmt="{:.0%}", padding=3)
    said = ", ".join(f"{name} says {fruit}" for name, fruit in picks.items())
    panel.set(title=f"{town}\n{said}", xlabel="chance of being the best", xlim=(0, 1.1))
panels[0].invert_yaxis()
plt.show()

assert answers.Leeds["kiwi"] > 0.6
assert answers.York["lime"] > 3 * max(answers.York["fig"], answers.Leeds["lime"])

# %% [markdown]
# A vote would have put figs by the door in Leeds. With the records, Ann outweighs the other two,
# since Bob's choice is a guess and Cy might well have said figs anyway. In York each fruit has one
# vote, and the votes are far from equal. Cy has gone against habit, which counts in favour of
# limes, while Bob's figs count for next to nothing.
#
# ## Knowing, or only learning?
#
# Dee runs forty more stores, and Ann twenty. Dee knows nothing of a town when she arrives. She just
# stocks whatever has sold best so far, so her choices end up good, and yet say nothing that the
# sales do not. A model of fixed beliefs would count those sales twice.

# %%
rows = []
for number in range(60):
    truth = pd.Series(rng.normal(10, 1, 3), FRUITS)
    buyer = "Dee" if number % 3 else "Ann"
    weeks, surplus = pd.Series(0.0, FRUITS), pd.Series(0.0, FRUITS)
    for week in range(6):
        liking = 2 * truth if buyer == "Ann" else 10 * surplus / (1 + weeks)
        fruit = (liking + rng.gumbel(size=3)).idxmax()
        profit = rng.normal(truth[fruit])
        weeks[fruit] += 1
        surplus[fruit] += profit - 10
        rows.append((f"store {number}", buyer, week, fruit, profit))
table = pd.DataFrame(rows, columns=["store", "expert", "week", "arm", "reward"])

log = its.read_log(table, task_column="store", order_column="week")
bandit = log.bandit(noise_sd=1, prior_mean=10, prior_sd=1)
post = its.fit(bandit, log.demos(its.Expert(learning=None)))
experts = post.experts()
print(experts[["gain", "gain_beforehand", "guide", "learning"]].round(2))

assert experts.guide.to_dict() == {"Ann": "good", "Dee": "poor"}

# %% [markdown]
# Both earn well above a random pick, as `gain` shows. But `gain_beforehand` leaves out what their
# own weeks in a store taught them, and of Dee's gain nothing is left. In a new town, listen to Ann.
#
# ## Where next
#
# You need not fit the whole chain again for each new store. `post.carry_over()` gives the priors
# for one more task, with an `Expert` for each name, and `its.Agent.from_log(log, task="Leeds")`
# starts a [live agent](04_live_agent.py) from them. [Track records](../docs/tasks.md) shows both,
# and has the model. The same method weighs [crowd workers' labels](../docs/tasks.md#crowd-labels),
# with each item as a task, and a few known answers can show which of them to believe.
#
# The last tutorial [finds the best of 300 recipes in 20 trials](06_find_the_best.py).
