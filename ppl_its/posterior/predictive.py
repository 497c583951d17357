"""The model's choices and rewards at given draws: each row's log-likelihood, and a replica of it.

`samples` hold draws with one leading axis, and so does every result.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.inference.fast.any_parts import choice_table
from ppl_its.inference.fast.choice_counts import Choices, Counted
from ppl_its.model import running
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.posterior.tables import CELLS
from ppl_its.problem import Bandit, Rows
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.seeds import as_key, key_words

Samples = Mapping[str, np.ndarray]


class Pointwise(NamedTuple):
    log_likelihood: np.ndarray  # (draws, rows)
    replica: np.ndarray


def over_draws(
    function: Callable[..., Any], static: Any, draws: Any, *constants: Any, cells: int = 1
) -> Iterator[Any]:
    """`function(static, draw, *constants)` for each row of a pytree, in pieces that fit in memory.

    `cells` is the numbers that one draw needs. The pieces have one size, and share one program.
    """
    count = len(jax.tree.leaves(draws)[0])
    size = 1 << min((count - 1).bit_length(), max(1, CELLS // cells).bit_length() - 1)
    for start in range(0, count, size):
        rows = np.arange(start, start + size).clip(0, count - 1)
        piece = _run((function, static), jax.tree.map(lambda x, at=rows: x[at], draws), *constants)
        yield jax.tree.map(lambda x, kept=count - start: x[:kept], piece)


def gathered(pieces: Iterator[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *pieces)


@float64
def _run(static: Any, *arguments: Any) -> Any:
    return to_numpy(compiled(_mapped, static, *arguments)(*arguments))


def _mapped(static: Any, draws: Any, *constants: Any) -> Any:
    function, settings = static
    return jax.vmap(lambda draw: function(settings, draw, *constants))(draws)


def prior_draws(model: ModelSpec, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    cells = model.dim * (1 + model.num_experts)
    return gathered(over_draws(_prior_draw, None, key_words(rng, count), model, cells=cells))


def _prior_draw(_: None, words: Array, model: ModelSpec) -> Sample:
    return running.draw_prior(model, as_key(words))


def choice_tables(model: ModelSpec, choices: Choices, samples: Samples) -> Iterator[np.ndarray]:
    """In pieces (draws, sets, K): each option's log chance in each set of options."""
    needed = {name: samples[name] for name in ("belief", *model.inferred)}
    cells = choices.counts.size * (1 if choices.features is None else model.dim)
    return over_draws(_choice_table, None, needed, model, choices, cells=cells)


def _choice_table(_: None, sample: Sample, model: ModelSpec, choices: Choices) -> Array:
    table = choice_table(model, running.parameters_of(model, sample)[0], sample["belief"], choices)
    return table.reshape(-1, table.shape[-1])


def choices(
    model: ModelSpec,
    counted: Counted,
    chosen: np.ndarray,
    samples: Samples,
    rng: np.random.Generator,
) -> Pointwise:
    """All decisions, each expert's in turn. The replicas are indices of arms."""
    places = np.concatenate(counted.places)
    shape, draw = (len(samples["theta"]), len(places)), 0
    result = Pointwise(np.empty(shape), np.empty(shape, np.int32))
    for tables in choice_tables(model, counted.choices, samples):
        for table in tables:
            result.log_likelihood[draw] = table[places, chosen]
            result.replica[draw] = pick(table, places, rng)
            draw += 1
    return result


def pick(table: np.ndarray, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An option for each decision, from the log chances (sets, K) of the set at its place."""
    sums = np.exp(table).cumsum(1)
    # Set s covers the stretch from s to exactly s + 1, so that one search serves all the sets.
    steps = (sums / sums[:, -1:] + np.arange(len(table))[:, None]).ravel()
    levels = np.minimum(places + rng.random(len(places)), np.nextafter(places + 1.0, 0))
    return steps.searchsorted(levels, side="right") - places * table.shape[1]


def rewards(
    model: ModelSpec, bandit: Bandit, rows: Rows, samples: Samples, rng: np.random.Generator | None
) -> Pointwise:
    """The recorded rewards in `rows`. Without `rng` there are no replicas."""
    needed = {name: samples[name] for name in ("theta", *model.inferred)}
    words = None if rng is None else key_words(rng, len(samples["theta"]))
    actions = bandit.options if rows.features is None else None
    cells = len(rows.arms) + (0 if actions is None else len(actions))
    return gathered(over_draws(_rewards, None, (needed, words), model, rows, actions, cells=cells))


def _rewards(
    _: None, draw: tuple, model: ModelSpec, rows: Rows, actions: Array | None
) -> Pointwise:
    sample, words = draw
    theta: Any = sample["theta"]
    values = rows.features @ theta if actions is None else (actions @ theta)[rows.arms]
    parameters = running.parameters_of(model, sample)[0].of_pulls(rows.noise_ratios)
    fn = model.family.distribution(values, parameters)
    replica: Any = None if words is None else fn.sample(as_key(words))
    if replica is not None and fn.support.is_discrete:
        replica = replica.astype(jnp.int32 if model.family.is_rate else int)
    return Pointwise(fn.log_prob(rows.rewards), replica)
