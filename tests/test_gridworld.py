"""examples/gridworld.py: its value is that of the best path, and its fit recovers the rewards."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cases import MAX_Z


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[1] / "examples" / "gridworld.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_backward_induction_finds_the_best_of_all_paths(example):
    theta = np.array([0.3, -0.7, 0.9])
    pays = dict(zip(".gm$", [0.0, *theta], strict=True))

    def earned(row, column, path):
        total = pays[example.MAP[row][column]]
        for down, right in path:
            row, column = np.clip([row + down, column + right], 0, 4)
            total += pays[example.MAP[row][column]]
        return total

    paths = list(itertools.product(example.MOVES.values(), repeat=3))
    expected = [max(earned(*divmod(cell, 5), path) for path in paths) for cell in range(25)]
    options = np.array([[cell, 3.0] for cell in range(25)])
    np.testing.assert_allclose(example.value(theta, options), expected, atol=1e-5)


@pytest.mark.slow
def test_the_fit_recovers_the_rewards_from_walks_alone(example):
    posterior = example.infer(example.walks(400, np.random.default_rng(0)))
    found = posterior.coefficients()
    assert posterior.diagnostics.ok
    assert ((found["mean"] - example.REWARDS).abs() < MAX_Z * found.sd).all()
    assert (found.sd < 0.25).all()  # The prior's is 1.
