"""Rewards from walks: inverse reinforcement learning with `value=`.

Each cell of a grid is road, grass, mud or a shop, and entering it pays that terrain's reward. The
moves are known, and the rewards θ are not. A move is worth what it pays plus the best that can
follow it, which backward induction finds. That is no line in θ, since the best path changes with θ.

    python examples/gridworld.py

fits θ to some people's walks, and prints it beside the truth.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import ppl_its as its

MAP = ["..gg$", ".mmg.", ".m$m.", "ggm..", "$g..m"]
REWARDS = pd.Series({"grass": -0.5, "mud": -1.0, "shop": 1.0})  # The road pays 0.
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
STEPS = 5  # of a walk
BETA = 2.0  # How firmly people take the best move. It sets the rewards' unit.

TERRAIN = np.array([[cell == kind for kind in "gm$"] for cell in "".join(MAP)], float)  # (cells, 3)
SIDE = len(MAP)
PLACES = np.array(list(np.ndindex(SIDE, SIDE)))
# The cell to which each move leads, (cells, moves). A move off the grid stays where it is.
NEXT = (PLACES[:, None] + list(MOVES.values())).clip(0, SIDE - 1) @ [SIDE, 1]


def value(theta: jax.Array, options: jax.Array) -> jax.Array:
    """An option (..., K, 2) is the cell that a move enters, and the steps that are left then."""
    rewards = TERRAIN @ theta
    worth = [rewards]  # of entering each cell, with 0, 1, ... steps left
    for _ in range(STEPS - 1):
        worth.append(rewards + worth[-1][NEXT].max(1))
    cell, left = options[..., 0].astype(int), options[..., 1].astype(int)
    return jnp.stack(worth)[left, cell]


def walks(count: int, rng: np.random.Generator) -> its.Demonstrations:
    """The moves of so many walks from random cells, and the options at each."""
    cells = rng.integers(len(NEXT), size=count)
    moves, options = [], []
    for left in reversed(range(STEPS)):
        offered = np.stack([NEXT[cells], np.full((count, len(MOVES)), left)], axis=-1)
        logits = BETA * np.asarray(value(REWARDS.to_numpy(), offered))
        move = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        cells = NEXT[cells, move]
        moves.append(move)
        options.append(offered)
    # These people know the rewards. Leave `lam` out to allow for their being wrong.
    expert = its.Expert(beta=BETA, lam=np.inf)
    return its.Demonstrations(
        np.concatenate(moves), features=np.concatenate(options), expert=expert
    )


def infer(demos: its.Demonstrations) -> its.Posterior:
    bandit = its.Bandit.contextual(3, value=value, num_features=2, feature_names=REWARDS.index)
    return its.fit(bandit, demos)


if __name__ == "__main__":
    posterior = infer(walks(400, np.random.default_rng(0)))
    print(posterior.coefficients().assign(truth=REWARDS).round(2))
