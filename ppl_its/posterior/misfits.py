"""Rewards that do not fit their family. Each family knows its own tests."""

import numpy as np

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import equilibrated
from ppl_its.model.rewards.family import Fitted
from ppl_its.posterior.conflicts import Summary
from ppl_its.posterior.tables import arm_name, slices
from ppl_its.problem import Problem
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import row_squares
from ppl_its.runtime.text import printable, quoted


def find_misfits(problem: Problem, evidence: Evidence, summary: Summary) -> list[str] | None:
    """Sentences of warning, or None where nothing was checked."""
    model, rows, bandit = evidence.model, problem.rows, problem.bandit
    if not len(rows.arms) or (model.prior is not None and model.prior.is_bounded):
        return None
    values, vectors = equilibrated(summary.gram)
    root = vectors @ Diagonal(np.where(values > 1e-11, values, np.inf) ** -0.5)
    theta = summary.theta
    if model.family.is_conjugate:  # Least squares, whose residuals have a known distribution.
        theta = theta + root @ (root.T @ summary.slope)
    design = bandit.options if rows.features is None else rows.features
    if isinstance(design, Diagonal):
        variance = row_squares(root)
    else:
        pieces = slices(len(design), bandit.dim)
        variance = np.concatenate([row_squares(design[at] @ root) for at in pieces])
    variance = variance[rows.arms] if rows.features is None else variance
    fit = rows.means(bandit, theta), variance, summary.parameters
    found = model.family.misfits(Fitted(rows.rewards, *fit, rows.arms, rows.noise_ratios))
    if found is None:
        return None
    return [
        text
        if row is None
        else text.format(row=_place(problem, row), arm=arm_name(problem, rows.arms[row]))
        for text, row in found
    ]


def _place(problem: Problem, row: int) -> str:
    """Where a recorded reward stands, in the user's terms."""
    for name, log in zip(problem.expert_names, problem.demos, strict=True):
        (recorded,) = np.nonzero(~np.isnan(log.rewards))
        if row < len(recorded):
            if log.rows is not None:
                return f"row {printable(log.rows[recorded[row]])}"
            return f"row {recorded[row]} of the log of {quoted(name)}"
        row -= len(recorded)
    assert problem.history is not None
    return f"row {np.flatnonzero(~np.isnan(problem.history.rewards))[row]} of the history"
