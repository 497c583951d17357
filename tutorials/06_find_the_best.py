# %% [markdown]
# # Find the best in few trials
#
# A bakery wants a better loaf. It can choose among four flours, three yeasts, five amounts of water
# and five ovens' heats, which makes 300 recipes. A test bake takes a day, and there is room for
# five recipes in it. The bakery can spare four days.
#
# Thompson sampling is the wrong rule here, because it tries to do well at every step. Nobody minds
# a bad test loaf. All that counts is the best recipe that is found.
#
# ## The recipes
#
# Our bakery is synthetic. A loaf's score peaks at middling water and heat, and rye needs more water
# than the other flours. The agent is told none of this.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_its as its

rng = np.random.default_rng(0)
FLOURS = {"white": 0, "spelt": 6, "rye": 12, "barley": -12}
YEASTS = {"dry": 0, "fresh": 3, "sourdough": 10}
factors = {
    "flour": list(FLOURS),
    "yeast": list(YEASTS),
    "water": [60, 65, 70, 75, 80],
    "heat": [190, 205, 220, 235, 250],
}
recipes = pd.MultiIndex.from_product(factors.values(), names=list(factors)).to_frame(index=False)
recipes.index = pd.Index([f"recipe {number}" for number in recipes.index], name="arm")

ideal_water = np.where(recipes.flour == "rye", 75, 68)
truth = 60 + recipes.flour.map(FLOURS) + recipes.yeast.map(YEASTS)
truth = truth - ((recipes.water - ideal_water) / 3) ** 2 - ((recipes.heat - 230) / 10) ** 2
print(recipes.assign(score=truth).nlargest(3, "score").round(1))

# %% [markdown]
# ## Advice
#
# Nothing has been baked yet, but three bakers each name five recipes that they would try. Each has
# a rough idea of the truth. Their picks are a log without rewards, and the table of recipes says
# what each arm is made of.

# %%
ingredients = pd.get_dummies(recipes.astype(str)).astype(float)
picks = []
for baker in ("Ann", "Bob", "Cy"):
    belief = truth + ingredients @ rng.normal(0, 3, ingredients.shape[1])
    liking = belief / 4 + rng.gumbel(size=len(recipes))
    picks += [(baker, recipe) for recipe in liking.nlargest(5).index]
advice = pd.DataFrame(picks, columns=["expert", "arm"])
log = its.read_log(advice, arms=recipes.reset_index(), features=list(factors))
print(log)

# %% [markdown]
# ## Four days of baking
#
# `policy="improvement"` tries the recipes that should most raise the best score so far. A batch
# from `decide(1, k=5)` has five different ones, each of which is a hedge against the others. The
# agent does not know the scores' units, or how far to trust the bakers. It learns both as it goes.

# %%
agent = its.Agent.from_log(log, policy="improvement", seed=0)
for day in range(1, 5):
    batch = agent.decide(1, k=5)
    scores = rng.normal(truth[batch.arm], 1.0)
    agent.observe(batch.decision_id, scores)
    print(f"Day {day}", recipes.loc[batch.arm].assign(score=scores.round()), sep="\n", end="\n\n")

# %% [markdown]
# How good is that? Compare the best recipe so far with what recipes picked at random would find.

# %%
tried = agent.journal().arm
found = truth[tried].cummax().to_numpy()
at_random = [rng.choice(truth, len(tried), replace=False) for _ in range(1000)]
low, usual, high = np.quantile(np.maximum.accumulate(at_random, 1), [0.1, 0.5, 0.9], axis=0)

figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
loaves = np.arange(1, len(tried) + 1)
axes.fill_between(loaves, low, high, color="0.9", label="at random, in 80% of searches")
axes.plot(loaves, found, drawstyle="steps-post", label="the agent")
axes.axhline(truth.max(), color="grey", linestyle=":", label="the best recipe")
axes.set(xlabel="loaves baked", ylabel="true score of the best so far", xticks=loaves[4::5])
axes.legend(frameon=False)
plt.show()

assert found[-1] > usual[-1]

# %% [markdown]
# ## Where next
#
# The model behind this was the log's default: an effect for each flour and yeast, a curve for water
# and for heat, pairs of those, and a remainder for each recipe. [Decision
# rules](../docs/rules.md#a-search) says how the rule treats pending and repeated trials, and [a
# search among real reactions](../docs/results/reactions.md) puts it beside chemists.
#
# That is the last tutorial. If you would like to see how little there is to the method itself, read
# [the paper in one file](../examples/informed_ts.py).
