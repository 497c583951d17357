"""What calibration ranks: entries of the model's sites, and functions of those and of the data."""

import math
import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.laboratory.datasets import DataSet, Sites, Template
from ppl_its.laboratory.draws import entry_names
from ppl_its.laboratory.judging import occasions_of
from ppl_its.model.spec import Sample
from ppl_its.problem import Decisions, Rows
from ppl_its.runtime.mapping import gathered, over_draws

Series = dict[str, Float[np.ndarray, " n"]]  # by name: at the truth, and then at each draw

# These are as many as the beliefs, and are tested with them.
_ERRORS = re.compile(r"(shared_)?error(_\d+)?")
# Of a site, so many entries are tested at most, unless θ or the experts have more.
_MOST_ENTRIES = 24


class Quantities:
    """The test quantities of one template's data sets."""

    def __init__(self, template: Template) -> None:
        problem = template.problem
        one, other = (template.draw(0, number) for number in range(2))
        self.example = template.target(one)
        self._occasions = occasions_of(problem, self.example)[:1]
        most = max(_MOST_ENTRIES, problem.bandit.dim, len(problem.demos))
        personal = {name for cohort in self.example.model.experts for name in cohort.sites}
        # By site, the name and the place of each entry that is tested.
        self._entries: dict[str, dict[str, int]] = {}
        for site in ("theta", *template.tested_sites(one)):
            if _ERRORS.fullmatch(site):
                continue
            shape = one.truth[site].shape
            names = entry_names(problem, site, shape, per_expert=site in personal)
            # What an expert was given as a number, or does not have, is the same in every draw.
            is_drawn = np.ravel((one.truth[site] != other.truth[site]) & ~np.isnan(one.truth[site]))
            self._entries[site] = {names[at]: at for at in _spread(shape, most) if is_drawn[at]}

    def of(self, data: DataSet, target: Target, draws: Mapping[str, np.ndarray]) -> Series:
        """From a sampler's draws (n, ...) of this data set's target."""
        sites = {
            name: np.concatenate([value[None], draws[name]])
            for name, value in data.truth.items()
            if name in draws
        }
        found: Series = {}
        for site, entries in self._entries.items():
            if site in sites:
                columns = sites[site].reshape(len(sites[site]), -1)
                found |= {name: columns[:, at] for name, at in entries.items()}
        if sites.keys() >= set(target.value_sites):
            for task, options in self._occasions:
                scores = np.sort(Values(target, sites).of_tasks(task).scores(options), axis=1)
                found["best arm's gap"] = scores[:, -1] - scores[:, -2]
        return found | _log_likelihoods(data, target, sites)


def _spread(shape: tuple[int, ...], most: int) -> Int[np.ndarray, " entries"]:
    """Places in a flattened site: evenly along its first axis, and its other entries in turn."""
    size = math.prod(shape)
    if size <= most:
        return np.arange(size)
    width = size // shape[0]
    turns = np.arange(most)
    return turns * shape[0] // most * width + turns % width


def _log_likelihoods(data: DataSet, target: Target, sites: Sites) -> Series:
    cells = sum(x.size for x in data.observed.values()) * target.model.width * target.dim
    cells += sum(x.size for x in data.truth.values())
    if data.decisions is None:
        pieces = over_draws(_of_each_site, None, sites, target, cells=cells)
    else:
        tables = (data.decisions, data.pulls)
        pieces = over_draws(_of_the_tables, None, sites, target, *tables, cells=cells)
    found = {f"log p({name})": np.asarray(x) for name, x in gathered(pieces).items()}
    lam = np.asarray(target.model.fixed.lam)
    if not ((lam > 0) & (np.isfinite(lam) | target.model.loading.any(0))).any():
        found.pop("log p(choices | belief)", None)  # Every belief that is sampled is θ itself.
    return found


def _of_each_site(_: None, sample: Sample, target: Target) -> Sample:
    return {name: terms.sum() for name, terms in target.pointwise(sample, None, None).items()}


def _of_the_tables(
    _: None, sample: Sample, target: Target, decisions: Decisions, pulls: Rows
) -> Sample:
    beliefs = target.model.beliefs
    lam = jnp.asarray(target.model.fixed.lam)
    thetas = sample["theta"].reshape(-1, target.dim)
    if "belief" in sample:
        # At λ = ∞ a sampler need not give the belief, and in place of a NaN the model finds it.
        is_given = jnp.isfinite(lam[beliefs.expert, None])
        sample = sample | {"belief": jnp.where(is_given, sample["belief"], jnp.nan)}

    found = {}
    # At θ this sees a sampler that ignores the choices, even if it gives no belief.
    for name, at in {"belief": sample, "theta": sample | {"belief": thetas[beliefs.task]}}.items():
        terms = target.pointwise(at, decisions, pulls)
        if "choices" in terms:
            is_sampled = lam[decisions.expert] > 0
            found[f"choices | {name}"] = jnp.where(is_sampled, terms["choices"], 0.0).sum()
        if "rewards" in terms:
            found["rewards | theta"] = terms["rewards"].sum()
    return found
