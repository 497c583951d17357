"""Each expert's chance of picking the best option, under their own choice rule."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import random

from ppl_its.inference.fast.choice_counts import count_choices, width_of
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence, trace_sites
from ppl_its.model.arm_values import Values
from ppl_its.model.choice_rules import log_chances
from ppl_its.model.spec import Sample
from ppl_its.posterior import predictive
from ppl_its.posterior.tables import CELLS, option_values, spread
from ppl_its.problem import Problem

_FEWEST_DRAWS, _MOST_DECISIONS = 200, 200


def picks_best(
    problem: Problem, evidence: Evidence | ModelEvidence, samples: Mapping[str, Any], values: Values
) -> np.ndarray:
    """(J,): averaged over the draws and over a spread of the decisions that each expert faced.

    It is NaN where the draws or a user's whole model do not say how an expert chooses.
    """
    width, result = width_of(problem), np.full(len(problem.demos), np.nan)
    most = np.clip(5 * CELLS // (_FEWEST_DRAWS * width * max(1, len(result))), 5, _MOST_DECISIONS)
    rows = [
        spread(len(log), most) if problem.options_change(j) else np.arange(min(1, len(log)))
        for j, log in enumerate(problem.demos)
    ]
    if not (count := sum(map(len, rows))):
        return result
    kept = spread(len(values), max(_FEWEST_DRAWS, CELLS // (count * width)))
    samples, values = {name: x[kept] for name, x in samples.items()}, values[kept]
    if isinstance(evidence, Evidence):
        tables = _of_program(problem, evidence, samples, rows)
    else:
        sizes = tuple(map(len, problem.demos))
        static = (evidence.whole.function, sizes, width)
        cells = sum(sizes) * width
        tables = predictive.gathered(
            predictive.over_draws(_of_whole_model, static, samples, rows, cells=cells)
        )
    for j, table in tables.items():
        scores = option_values(problem, j, values, rows[j], values.scores)
        best = scores == scores.max(2, keepdims=True)
        chances = (np.exp(table[..., : best.shape[2]]) * best).sum(2).mean(0)
        result[j] = np.average(chances, weights=problem.demos[j].repeats[rows[j]])
    return result


def _of_program(
    problem: Problem, evidence: Evidence, samples: dict[str, np.ndarray], rows: list[np.ndarray]
) -> dict[int, np.ndarray]:
    if "belief" not in samples:
        return {}
    # At λ = 0 the belief is unrelated to θ, and so favours the best option no more than any other.
    samples = samples | {"belief": np.nan_to_num(samples["belief"])}
    choices, places = count_choices(problem.with_decisions(rows))
    table = predictive.gathered(predictive.choice_tables(evidence.model, choices, samples))
    return {j: table[:, at] for j, at in enumerate(places) if len(at)}


def _of_whole_model(
    static: tuple[Callable[[], None], tuple[int, ...], int], sample: Sample, rows: list[Any]
) -> dict[int, Any]:
    """From an observed site `choices_j` for each expert, or one site `choices` for all in turn."""
    function, sizes, width = static
    sites, found = trace_sites(function, sample, random.key(0)), {}
    for j, size in enumerate(sizes):
        for name, first, total in (
            (f"choices_{j}", 0, size),
            ("choices", sum(sizes[:j]), sum(sizes)),
        ):
            site = sites.get(name, {})
            if size and site.get("is_observed") and jnp.shape(site["value"]) == (total,):
                fn = site["fn"]
                count = min(width, int(getattr(fn.support, "upper_bound", width - 1)) + 1)
                table = jnp.broadcast_to(log_chances(fn, count), (total, count))
                found[j] = table[first + rows[j]]
    return found
