# %% [markdown]
# # Judge your own sampler against MCMC
#
# Thompson sampling needs a draw from the posterior at every decision, so people keep inventing
# cheap ways to get one. Suppose that you have such an idea. Are its draws right? If not, how wrong
# are they, and does that cost any reward?
#
# In this tutorial we write a sampler in a few lines, catch it being wrong, mend it, and measure it
# as the leaderboard does. You will need BlackJAX: `pip install ".[blackjax]"` in the clone.
#
# ## A problem, and the answer to it
#
# The package has a set of frozen problems. The one called `paper` has five arms and ten choices by
# a good expert. A long run of NUTS will be our standard.

# %%
from dataclasses import dataclass

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import ppl_its as its

problem = its.problems()["paper"]
print(problem.description)

nuts = its.fit(problem.bandit, problem.demos)
print(nuts.summary().round(2))

# %% [markdown]
# ## A sampler in a few lines
#
# Our idea is Langevin dynamics: take a small step up the gradient of the log density, add a little
# noise, and repeat.
#
# A sampler is any object with the two methods below. Both are given the `evidence`, which is the
# model together with its data. Its `frame` lays all the unknowns out in one vector `z`, gives the
# log density there, and turns `z` back into named values. The methods must be pure JAX, since the
# package compiles them.


# %%
@dataclass(frozen=True)
class Langevin:
    step_size: float
    steps: int = 100

    def init(self, key, evidence):
        return jnp.zeros(evidence.frame(coordinates="model").size)

    def draw(self, key, z, evidence):
        frame = evidence.frame(coordinates="model")

        def step(z, noise):
            gradient = jax.grad(frame.log_density)(z, evidence)
            return z + self.step_size * gradient + jnp.sqrt(2 * self.step_size) * noise, None

        z, _ = jax.lax.scan(step, z, jax.random.normal(key, (self.steps, frame.size)))
        return frame.sample(z, evidence), z, {}  # the draw, the next state, and any statistics


STEP_SIZE = 0.03
langevin = Langevin(STEP_SIZE)

# %% [markdown]
# ## Is it right?
#
# `compare` runs the sampler and measures how far its draws lie from the reference's. Two sets of
# random draws never agree exactly, so each measure comes with a *floor*: the size that a correct
# sampler stays under 95% of the time.

# %%
COLUMNS = ["energy_distance", "energy_distance_floor", "prob_best_tv", "prob_best_tv_floor"]

first = its.compare(problem.bandit, problem.demos, samplers={"Langevin": langevin}, reference=nuts)
print(first[COLUMNS].round(3).T)
print(first.verdict["Langevin"])

assert first.attrs["posteriors"]["Langevin"].diagnostics.ok
assert first.verdict["Langevin"].startswith("differs")

# %% [markdown]
# It is wrong, and by far more than chance. The energy distance looks at the whole distribution.
# `prob_best_tv` looks at what a bandit cares about: it is the share of the next pull that would go
# to other arms than it should.
#
# Notice that the sampler's own diagnostics were fine. R-hat and the effective sample size show that
# the chains agree with each other, and ours all agree on the wrong answer.
#
# ## Mend it
#
# The fault is a known one. Steps of a finite size overshoot where the density is steep, and here
# the expert's softmax makes it very steep. The cure is to accept or reject each step by the
# Metropolis rule. That algorithm is called MALA, and BlackJAX has it, so one line will do. We also
# bring in the paper's own approximation, the bootstrap.

# %%
mala = its.from_blackjax(blackjax.mala, step_size=STEP_SIZE, steps=100)
samplers = {"Langevin": langevin, "MALA": mala, "bootstrap": "bootstrap"}

second = its.compare(problem.bandit, problem.demos, samplers=samplers, reference=nuts)
print(second[COLUMNS].round(3).T)
for name, verdict in second.verdict.items():
    print(f"{name}: {verdict}")

assert second.energy_distance["MALA"] < second.energy_distance["Langevin"] / 2
assert second.verdict["bootstrap"].startswith("differs")

# %% [markdown]
# A picture shows what the numbers mean. The table keeps each sampler's posterior, so we can draw
# the gap between the two leading arms, and the value of an arm that the expert never chose.

# %%
leader, second_best, *_, last = np.argsort(-nuts.theta.mean((0, 1)))
views = {
    f"arm {leader} less arm {second_best}": lambda x: x[..., leader] - x[..., second_best],
    f"arm {last}": lambda x: x[..., last],
}
draws = {name: second.attrs["posteriors"][name].theta for name in samplers}
figure, panels = plt.subplots(2, 3, figsize=(9, 4.6), sharey="row", layout="constrained")
for row, (label, view) in zip(panels, views.items(), strict=True):
    bins = np.linspace(*np.quantile(view(draws["Langevin"]), [0.001, 0.999]), 40)
    for number, (name, panel) in enumerate(zip(samplers, row, strict=True)):
        panel.hist(view(nuts.theta).ravel(), bins, color="lightgrey")
        panel.hist(view(draws[name]).ravel(), bins, histtype="step", color=f"C{number}", lw=2)
        panel.set(xlabel=label, yticks=[])
for name, panel in zip(samplers, panels[0], strict=True):
    panel.set_title(name)
plt.show()

gap, unchosen = views.values()
assert gap(draws["Langevin"]).std() > 1.5 * gap(nuts.theta).std()
assert unchosen(draws["bootstrap"]).std() < unchosen(nuts.theta).std()

# %% [markdown]
# NUTS is in grey, and MALA's outline follows it. The other two miss, each in its own way. Langevin
# blurs the gap that the expert's choices had pinned down. The bootstrap gets that right, but is too
# sure of the arm that nobody tried.
#
# ## Does it matter?
#
# A wrong posterior need not be a bad player. `benchmark` measures the error again, against draws
# that are stored with the problem, and then lets each sampler play the bandit. `"partial"` is a
# learner who ignores the expert's choices, for scale.

# %%
board = its.benchmark(samplers | {"partial": "partial"}, "paper", quick=True, num_runs=50)
board = board.xs("paper", level="problem")
print(board[["energy_distance", "gradients", "regret", "regret_se"]].round(2))
print(board.notes["Langevin"])

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 2.6), sharey=True, layout="constrained")
colours = ["C0", "C1", "C2", "grey"]
left.barh(board.index, board.energy_distance.fillna(0), color=colours)
right.barh(board.index, board.regret, xerr=2 * board.regret_se, color=colours)
left.set(xlabel="error of the draws (energy distance)")
right.set(xlabel="regret after 100 decisions (± 2 se)")
left.invert_yaxis()
plt.show()

assert board.regret[["MALA", "bootstrap"]].max() < board.regret["partial"] / 2
assert board.regret["bootstrap"] < 1.5 * board.regret["MALA"]

# %% [markdown]
# Langevin lives dangerously here. Every reward makes the posterior steeper, so a fixed step
# overshoots more and more. If its chain flew off altogether in some run, then its regret is missing
# above, and the printed note says so.
#
# The bootstrap's draws are plainly wrong, and yet it plays about as well as an exact sampler, for a
# fraction of the gradients. So regret alone cannot tell you whether a sampler is right, and error
# alone cannot tell you whether it is useful. That is why the leaderboard reports both.
#
# ## Put it on the leaderboard
#
# One problem proves little. Leave out the problem's name and `quick`, and `benchmark` runs all of
# them at the leaderboard's sizes, so that your rows can stand beside the published ones. With
# `out="rows"` it keeps each finished row, and a second call goes on where the first one stopped.
#
# To publish your rows, add a line such as `"Langevin": Langevin(0.03)` to `SAMPLERS` in
# `validation/leaderboard.py`, and run that script. It rewrites the tables and plots of
# [the leaderboard](../docs/results/samplers.md#the-leaderboard).
#
# ## Where next
#
# [The benchmark](../docs/comparing.md#the-benchmark) describes its problems.
# [Writing a sampler](../docs/writing-a-sampler.md) has the whole contract, and `check_sampler`,
# which tests that you keep it. [Comparing samplers](../docs/comparing.md) explains every column,
# and adds calibration, which needs no reference. [The next tutorial](04_live_agent.py) leaves the
# laboratory, and puts a learner to work.
