"""A posterior as labelled groups for ArviZ. Only this module knows ArviZ's versions."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.model.arm_values import Values
from ppl_its.model.priors import POPULATION
from ppl_its.model.rewards.family import Family
from ppl_its.posterior.arviz_groups import HUGE, Arrays, own_model_groups, program_groups
from ppl_its.posterior.diagnostics import Diagnostics
from ppl_its.problem import Problem
from ppl_its.problem.bandit import arm_labels, theta_labels
from ppl_its.problem.expert import groups_of
from ppl_its.runtime.versions import library_versions

FORMAT_VERSION = 1
_PER_EXPERT = ("belief", "beta", "lam", "lapse")


def to_arviz(tree: xr.DataTree) -> Any:
    """The result of `to_tree`, in the container of the ArviZ that is installed."""
    if not version("arviz").startswith("0."):
        return tree
    import arviz  # It is slow to import, and loads pyplot.

    groups = {name: node.to_dataset() for name, node in tree.children.items()}
    return arviz.InferenceData(attrs=tree.attrs, **groups)


def to_tree(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    samples: Arrays,
    stats: Arrays,
    *,
    family: Family,
    sampler: str,
    diagnostics: Diagnostics,
    seed: int,
    pointwise: bool | None = None,
) -> xr.DataTree:
    """Every group, without ArviZ. Saved as NetCDF, it is read by both generations."""
    chains, draws = samples["theta"].shape[:2]
    if problem.is_counted and isinstance(evidence, Evidence):
        try:  # ArviZ takes each row for one observation.
            problem = problem.written_out()
        except InputError:
            if pointwise:
                raise
            pointwise = False
    flat = {name: x.reshape(chains * draws, *x.shape[2:]) for name, x in samples.items()}
    groups: dict[str, Arrays]
    free: Arrays
    if isinstance(evidence, Evidence) and not flat.keys() >= set(evidence.inferred):
        groups, notes, free = {}, ["The draws lack some sites, so they have no other groups."], {}
    elif isinstance(evidence, Evidence):
        groups, notes = program_groups(problem, evidence, flat, pointwise, seed)
        free = _free_entries(evidence)
    else:
        groups, notes = own_model_groups(evidence, flat, pointwise, seed)
        groups = {name: _one_site_of_choices(problem, group) for name, group in groups.items()}
        free = _varying_entries(problem, flat)
    groups = {"posterior": flat} | groups
    groups["sample_stats"] = {name: x.reshape(-1) for name, x in stats.items()}
    attrs = attributes(problem, sampler, diagnostics, seed)
    attrs |= {"notes": " ".join(notes)} if notes else {}

    nodes = {"/": xr.Dataset(attrs=attrs)}
    for name, group in groups.items():
        if name in ("posterior", "prior") and group and "arm_mean" not in group:
            group = group | _arm_values(problem, Values.of(family, group))
        if name in ("posterior", "prior", "log_prior"):
            group = {site: x for site, x in group.items() if free.get(site, np.True_).any()}
        lead = None if name == "observed_data" else 1 if name.startswith("prior") else chains
        variables = {
            str(site).replace("/", "_"): _labelled(problem, site, x, lead, free.get(site))
            for site, x in group.items()
            if x.size
        }
        if variables:
            nodes[name] = xr.Dataset(variables, attrs=attrs)
    if known := constants(problem):  # ArviZ 0.x drops an empty group, and 1.x keeps it.
        nodes["constant_data"] = known.assign_attrs(attrs)
    return xr.DataTree.from_dict(nodes)


def attributes(
    problem: Problem, sampler: str, diagnostics: Diagnostics, seed: int
) -> dict[str, Any]:
    return {
        "inference_library": "ppl_its",
        "inference_library_version": library_versions()["ppl_its"],
        **{f"{name}_version": number for name, number in library_versions().items()},
        "arviz_version": version("arviz"),
        "format_version": FORMAT_VERSION,
        "sampler": sampler,
        "approximate": int(diagnostics.approximate),  # NetCDF has no booleans.
        "verdict": _text(diagnostics.verdict),
        "seed": str(seed),
        **({"costs": 1} if problem.bandit.costs else {}),
    }


def _free_entries(evidence: Evidence) -> Arrays:
    """Which experts have a belief, and which experts or groups have each inferred parameter."""
    model = evidence.model
    names = {name for cohort in (*model.experts, *model.groups) for name in cohort.centres}
    return {name: model.has(name) for name in names} | {"belief": np.asarray(model.fixed.lam) > 0}


def _varying_entries(problem: Problem, samples: Arrays) -> Arrays:
    """The same for a user's model, where only the draws can tell."""
    free = {}
    for name, x in samples.items():
        if name != "theta" and len(x) > 1:
            varies = (x != x[:1]).any(0) & np.isfinite(x).all(0)
            stacked = name in _PER_EXPERT and x.shape[1:2] == (len(problem.demos),)
            free[name] = varies.reshape(len(varies), -1).any(1) if stacked else varies.any()
    return free


def _one_site_of_choices(problem: Problem, group: Arrays) -> Arrays:
    """`likelihood` has a site for each expert, where the built-in groups have one for all."""
    sizes = {f"choices_{j}": (len(log),) for j, log in enumerate(problem.demos) if len(log)}
    found = {name: x.shape[-1:] for name, x in group.items() if re.fullmatch(r"choices_\d+", name)}
    if not sizes or found != sizes or "choices" in group:
        return group
    rest = {name: x for name, x in group.items() if name not in sizes}
    return {"choices": np.concatenate([group[name] for name in sizes], axis=-1)} | rest


def _arm_values(problem: Problem, draws: Values) -> Arrays:
    """The arms' mean rewards, where they differ from θ."""
    bandit = problem.bandit
    if bandit.actions is None or len(draws) * len(bandit.actions) > HUGE:
        return {}
    means = draws.means(draws.linear(bandit.actions))
    return (
        {} if bandit.is_independent and np.array_equal(means, draws.theta) else {"arm_mean": means}
    )


def _labelled(
    problem: Problem, site: str, values: np.ndarray, chains: int | None, free: np.ndarray | None
) -> xr.DataArray:
    """One site with its dimensions' names and labels. `chains` is None for data."""
    bandit, coords = problem.bandit, dict[str, np.ndarray]()
    if chains is not None:
        values = values.reshape(chains, -1, *values.shape[1:])
        coords = {"chain": np.arange(chains), "draw": np.arange(values.shape[1])}
    entry = ("arm" if bandit.is_independent else "feature", theta_labels(bandit))
    expert = ("expert", problem.expert_names)
    group = ("group", ["(none)" if x is None else x for x in groups_of(problem.experts)])
    known: dict[str, list[tuple[str, Any]]] = {
        "theta": [entry],
        "arm_mean": [("arm", arm_labels(bandit, bandit.num_arms or 0))],
        "belief": [expert, entry],
        "beta": [expert],
        "lam": [expert],
        "lapse": [expert],
        "bias": [group],
        "shared_error": [group, entry],
        "population": [("trait", POPULATION)],
        "choices": [("decision", range(sum(map(len, problem.chosen))))],
        "rewards": [("pull", range(len(problem.rows.arms)))],
    }
    axes = known.get(site, [expert] if free is not None and free.ndim else [])
    for axis, size in enumerate(values.shape[len(coords) :]):
        if axis < len(axes) and len(axes[axis][1]) == size:
            coords[axes[axis][0]] = labels(axes[axis][1])
        else:
            coords[f"{site}_dim_{axis}".replace("/", "_")] = np.arange(size)
    array = xr.DataArray(values, coords, list(coords))
    for owner in ("expert", "group"):
        if free is not None and owner in coords and not free.all():
            return array.isel({owner: free}).rename({owner: f"{site}_{owner}".replace("/", "_")})
    return array.copy() if site in ("theta", *_PER_EXPERT) else array


def constants(problem: Problem) -> xr.Dataset:
    """Who made each decision and which arm gave each reward, as indices into the labels."""
    bandit, sizes = problem.bandit, [len(log) for log in problem.demos]
    variables, coords = {}, {}
    if bandit.num_arms:
        coords["arm"] = labels(arm_labels(bandit, bandit.num_arms))
    if sum(sizes):
        variables["expert_index"] = ("decision", np.repeat(np.arange(len(sizes)), sizes))
        coords |= {"expert": labels(problem.expert_names), "decision": np.arange(sum(sizes))}
        if problem.is_counted:
            counts = np.concatenate([log.repeats for log in problem.demos])
            variables["decision_count"] = ("decision", counts)
    if len(problem.rows.arms):
        variables["arm_index"] = ("pull", problem.rows.arms)
        if problem.rows.weights is not None:
            variables["pull_count"] = ("pull", problem.rows.weights.astype(int))
        coords["pull"] = np.arange(len(problem.rows.arms))
    return xr.Dataset(variables, coords)


def labels(names: Iterable[Any]) -> np.ndarray:
    """Labels that NetCDF can hold: numbers of one type, or else distinct text."""
    if isinstance(names, range):
        return np.arange(len(names))
    names = list(names)
    if len(set(map(type, names))) == 1 and np.array(names).dtype.kind in "if":
        return np.array(names)
    texts = [_text(name) for name in names]
    return np.array(texts if len(set(texts)) == len(texts) else [repr(name) for name in names])


def _text(value: Any) -> str:
    return str(value).replace("\0", r"\x00").encode(errors="backslashreplace").decode()
