# %% [markdown]
# # From a raw table to a live agent
#
# A sales team makes one of three offers to each customer who calls. You have been asked to automate
# that, and all that you have is an export from their system. To make things harder, a customer may
# take days to buy, and nobody rings to say that they will not.
#
# In this tutorial we turn the export into an agent, run it for two weeks with outcomes that come
# late, and restart it on the way.
#
# ## A world to practise in
#
# The shop is synthetic, so that we can mark the agent's work. Each kind of customer has one offer
# that suits them. The agent never sees these rates.

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import ppl_its as its

rng = np.random.default_rng(0)
RATES = pd.DataFrame(
    {"bundle": [0.08, 0.25], "discount": [0.22, 0.10], "trial": [0.12, 0.08]},
    index=["home", "office"],
)


def customers(count):
    return pd.DataFrame({"Segment": rng.choice(RATES.index, count)})


def true_rate(segments, offers):
    return np.array([RATES.loc[pair] for pair in zip(segments, offers, strict=True)])


# %% [markdown]
# The three salespeople lean towards the right offer, though far from always. Their export has its
# own column names, says "yes" and "no", and has lost the outcome of most calls.

# %%
export = customers(240).assign(Rep=rng.choice(["Ana", "Ben", "Cy"], 240))
liking = 8 * RATES.loc[export.Segment] + rng.gumbel(size=(240, 3))
export["Offer made"] = liking.idxmax(axis=1).to_numpy()
bought = rng.random(240) < true_rate(export.Segment, export["Offer made"])
export["Bought?"] = pd.Series(np.where(bought, "yes", "no")).where(rng.random(240) < 0.4)
print(export.head(6))

# %% [markdown]
# ## Read the table, and start the agent
#
# We tell `read_log` which column is which. `context` names whatever is known about a customer
# before the offer is made. Nothing needs to be cleaned or encoded by hand. `wait` tells the agent
# how long an outcome can take, so that it does not mistake a slow one for a lost one.

# %%
log = its.read_log(
    export, arm_column="Offer made", reward_column="Bought?", expert_column="Rep", context="Segment"
)
print(log)

agent = its.Agent.from_log(log, wait="3 days", seed=0)
callers = customers(5)
print(callers.join(agent.decide(callers)))

# %% [markdown]
# The agent takes raw rows, laid out as the export was. Each decision gets an id, to report its
# outcome by, and a *propensity*: the chance that this offer had. The agent is not sure yet, so it
# spreads its offers in proportion to each one's chance of being the best.
#
# ## Two weeks with late outcomes
#
# Each day 150 customers call. Those who buy do so within three days, and we report each sale on the
# day that it comes. When a call is three days old with no sale, we report a 0. In a real service
# you would call `agent.expire("3 days")` for that, which goes by the clock.
#
# Halfway through we save the agent and load it again, as a deployment would. Outcomes of decisions
# from before the restart still find their place.

# %%
WAIT = 3
agent.expire("0 days")  # Those five callers bought nothing.
calls, beliefs = pd.DataFrame(), {}
office = log.options({"Segment": "office"})

for day in range(1, 15):
    today = customers(150)
    today = today.join(agent.decide(today)).assign(day=day)
    today["rate"] = true_rate(today.Segment, today.arm)
    today["sold"] = rng.random(len(today)) < today.rate
    today["known_on"] = day + np.where(today.sold, rng.integers(0, WAIT, len(today)), WAIT)
    calls = pd.concat([calls, today], ignore_index=True)

    news = calls[calls.known_on == day]
    agent.observe(news.decision_id, news.sold.to_numpy())
    beliefs[day] = agent.summary(**office, num_draws=200).loc["bundle"]  # for a picture below

    if day == 7:
        with tempfile.TemporaryDirectory() as folder:
            agent.save(Path(folder) / "offers.its")
            agent = its.Agent.load(Path(folder) / "offers.its", resume=True)

# %% [markdown]
# `resume=True` carries on with the saved random numbers, as if nothing had happened. Leave it out
# in a service, so that two processes that load one file do not make the same choices.
#
# ## How did it do?
#
# Since we know the true rates, we can say what each day's offers were worth, free of the luck of
# who bought.

# %%
daily = calls.pivot_table("rate", "day", "Segment").mean(axis=1)
team = export.assign(rate=true_rate(export.Segment, export["Offer made"]))
team = team.groupby("Segment").rate.mean().mean()
best = RATES.max(axis=1).mean()

figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
axes.axhline(best, color="black", linestyle="--", label="always the best offer")
axes.plot(daily, "o-", label="the agent")
axes.axhline(team, color="tab:orange", label="the sales team")
axes.axhline(RATES.to_numpy().mean(), color="grey", linestyle=":", label="offers at random")
axes.set(xlabel="day", ylabel="expected sales per call")
figure.legend(loc="outside right center", frameon=False)
plt.show()

lately = calls[calls.day > 11]
print(pd.crosstab(lately.Segment, lately.arm))

assert daily[1] > RATES.to_numpy().mean()
assert daily.tail(3).mean() > (team + best) / 2

# %% [markdown]
# The log gave the agent a head start, so even its first day beats random offers. For some days it
# then learns nothing, for a reason that we are about to see. By the end it is well ahead of the
# team that it learned from, and gives most callers the offer that suits them.
#
# ## The trap that it avoided
#
# Good news travels faster than bad. In the first days every outcome that arrives is a sale, so a
# learner who simply averaged the outcomes so far would believe that everybody buys. Here is that
# average for the bundle in offices, beside what the agent believed.

# %%
belief = pd.DataFrame(beliefs).T
bundles = calls[(calls.Segment == "office") & (calls.arm == "bundle")]
naive = pd.Series({day: bundles.sold[bundles.known_on <= day].mean() for day in belief.index})
truth = RATES.loc["office", "bundle"]

figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
axes.plot(naive, "o-", color="tab:red", label="the average of the outcomes so far")
axes.plot(belief["mean"], "o-", label="the agent's belief, with a 90% interval")
axes.fill_between(belief.index, belief.low, belief.high, alpha=0.2)
axes.axhline(truth, color="black", linestyle="--", label="the truth")
axes.set(xlabel="day", ylabel="sales per call", ylim=(0, 1.05))
axes.legend(frameon=False)
plt.show()

assert naive[WAIT] == 1 and belief["mean"].max() < 0.5
assert abs(belief["mean"].iloc[-1] - truth) < 4 * belief.sd.iloc[-1]

# %% [markdown]
# The agent counts a sale only from the moment when a failure of the same age could have been known.
# Until the first zeros came it held the sales back. Without `wait` it would have done the same, but
# with a warning, since it could not have told slow zeros from lost ones.
#
# ## What it remembers
#
# The journal has every decision with its context, its propensity and, once it is known, its
# outcome. The last three days are still partly open.

# %%
journal = agent.journal()
print(journal.drop(columns=["by_policy", "time"]).iloc[::500])
print(f"{len(journal)} decisions, of which {journal.reward.isna().sum()} are pending")

assert journal.reward.isna().sum() == (calls.known_on > day).sum()

# %% [markdown]
# ## Where next
#
# Because the journal has propensities, [`evaluate`](../docs/evaluating.md) can tell from it what
# another policy would have earned. [Running an agent](../docs/agent.md) covers new offers, refunds,
# drift and several replicas, and [Logs in files](../docs/files.md) covers untidier tables than
# ours.
#
# This agent had to judge the team by one short log. In [the last tutorial](05_track_records.py) the
# same people have worked in many stores, and their records come with them.
