"""A posterior as labelled groups for ArviZ. Only this module knows ArviZ's versions."""

from collections.abc import Hashable, Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import Bool
from numpy.typing import ArrayLike

from ppl_its.posterior.arviz_groups import groups_of_fit
from ppl_its.posterior.axes import DIMENSIONS, PER_EXPERT, axes_of
from ppl_its.posterior.predictive import Arrays
from ppl_its.posterior.tables import tasks_of_pulls
from ppl_its.problem import Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.runtime.process import library_versions

if TYPE_CHECKING:
    from ppl_its.posterior.result import Posterior

FORMAT_VERSION = 1
_OF_SITES = ("posterior", "prior", "log_prior")


def to_arviz(tree: xr.DataTree) -> Any:
    """The result of `to_tree`, in the container of the ArviZ that is installed."""
    if not version("arviz").startswith("0."):
        return tree
    import arviz  # It is slow to import, and loads pyplot.

    groups = {name: node.to_dataset() for name, node in tree.children.items()}
    return arviz.InferenceData(attrs=tree.attrs, **groups)


def to_tree(posterior: "Posterior", pointwise: bool | None = None) -> xr.DataTree:
    """Every group, without ArviZ. Saved as NetCDF, it is read by both generations."""
    groups, notes, problem = groups_of_fit(posterior, pointwise)
    free = _free_entries(posterior, groups["posterior"])
    variables: dict[str, dict[str, xr.DataArray]] = {}
    for name, group in groups.items():
        chains = 1 if name.startswith("prior") else len(posterior.theta)
        variables[name] = {}
        for site, x in group.items():
            own = free.get(site) if name in _OF_SITES else None
            if x.size and (own is None or own.any()):
                lead = None if name == "observed_data" else chains
                variables[name][site] = _labelled(problem, site, x, lead, own)

    names = _variable_names(variables)
    for site, name in names.items():
        if name != site:
            notes.append(f"The site {site!r} is called {name!r} here.")
    attrs = _attributes(posterior)
    if notes:
        attrs["notes"] = _text(" ".join(notes))
    nodes = {"/": xr.Dataset(attrs=attrs)}
    for name, arrays in variables.items():
        if arrays:  # ArviZ 0.x drops an empty group, and 1.x keeps it.
            nodes[name] = xr.Dataset({names[site]: x for site, x in arrays.items()}, attrs=attrs)
    if known := _constants(problem):
        nodes["constant_data"] = known.assign_attrs(attrs)
    return xr.DataTree.from_dict(nodes)


def _variable_names(variables: dict[str, dict[str, xr.DataArray]]) -> dict[str, str]:
    """By site. NetCDF allows no slash, and xarray takes a dimension's namesake for its labels."""
    dimensions = {dim for group in variables.values() for x in group.values() for dim in x.dims}
    reserved = {*DIMENSIONS, *dimensions}
    sites = dict.fromkeys(site for group in variables.values() for site in group)
    names: dict[str, str] = {}
    for site in sites:
        name = site.replace("/", "_")
        while name in reserved or (name != site and name in sites):
            name += "_"
        reserved.add(name)
        names[site] = name
    return names


def _attributes(posterior: "Posterior") -> dict[str, str | int]:
    attrs: dict[str, str | int] = {
        "inference_library": "ppl_its",
        "inference_library_version": library_versions()["ppl_its"],
        **{f"{name}_version": number for name, number in library_versions().items()},
        "arviz_version": version("arviz"),
        "format_version": FORMAT_VERSION,
        "sampler": posterior.sampler,
        "approximate": int(posterior.approximate),  # NetCDF has no booleans.
        "verdict": _text(posterior.diagnostics.verdict),
        "seed": str(posterior.seed),
    }
    if posterior.problem.bandit.costs:
        attrs["costs"] = 1
    return attrs


def _free_entries(posterior: "Posterior", draws: Arrays) -> dict[str, Bool[np.ndarray, "*J"]]:
    """Whether a site is no constant, or for which of the experts or groups it is none."""
    problem, model = posterior.problem, posterior.target.model

    def varies(x: np.ndarray) -> np.ndarray:
        return (x != x[:1]).any(0) & ~np.isnan(x).all(0)

    free = {}
    if posterior.target.is_whole:  # Only the draws can tell.
        for name, x in draws.items():
            if name != "theta" and len(x) > 1:
                is_stacked = name in PER_EXPERT and x.shape[1:2] == (len(problem.demos),)
                rows = varies(x).reshape(len(problem.demos) if is_stacked else 1, -1).any(1)
                free[name] = rows if is_stacked else rows[0]
    elif problem.tasks is None:  # Across tasks, every variable has a row for every expert.
        names = {name for cohort in (*model.experts, *model.groups) for name in cohort.centres}
        free = {name: model.has(name) for name in names}
        free["belief"] = np.asarray(model.fixed.lam) > 0
        free["blind_belief"] = np.zeros(len(problem.demos), bool)
        if "blind_belief" in draws:
            free["blind_belief"] = ~free["belief"] & varies(draws["blind_belief"]).any(-1)
    return free


def _labelled(
    problem: Problem,
    site: str,
    values: np.ndarray,
    chains: int | None,
    free: Bool[np.ndarray, "*J"] | None,
) -> xr.DataArray:
    """One site with its dimensions' names and labels. `chains` is None for data."""
    coords = {}
    if chains is not None:
        values = values.reshape(chains, -1, *values.shape[1:])
        coords = {"chain": np.arange(chains), "draw": np.arange(values.shape[1])}
    per_expert = free is not None and free.ndim > 0
    for axis in axes_of(problem, site, values.shape[len(coords) :], per_expert=per_expert):
        coords[axis.name] = labels(axis.labels)
    array = xr.DataArray(values, coords, list(coords))
    for owner in ("expert", "group"):
        if free is not None and owner in coords and not free.all():
            return array.isel({owner: free}).rename({owner: f"{site}_{owner}".replace("/", "_")})
    return array.copy() if site in ("theta", *PER_EXPERT) else array


def _constants(problem: Problem) -> xr.Dataset:
    """Who made each decision and which arm gave each reward, as indices into the labels."""
    bandit, rows = problem.bandit, problem.rows
    sizes = [len(log) for log in problem.demos]
    variables: dict[str, tuple[str, ArrayLike]] = {}
    coords = {}
    if bandit.num_arms:
        coords["arm"] = labels(arm_labels(bandit, bandit.num_arms))
    if sum(sizes):
        coords["expert"] = labels(problem.expert_names)
        coords["decision"] = np.arange(sum(sizes))
        variables["expert_index"] = ("decision", np.repeat(np.arange(len(sizes)), sizes))
        if problem.is_counted:
            counts = np.concatenate([log.repeats for log in problem.demos])
            variables["decision_count"] = ("decision", counts)
    if len(rows.arms):
        coords["pull"] = np.arange(len(rows.arms))
        variables["arm_index"] = ("pull", rows.arms)
        if rows.weights is not None:
            variables["pull_count"] = ("pull", rows.weights.astype(int))
    if problem.tasks is not None:
        coords["task"] = labels(problem.tasks.names)
        if sum(sizes):
            variables["task_index"] = ("decision", problem.decisions.task.astype(int))
        if len(rows.arms):
            variables["pull_task_index"] = ("pull", tasks_of_pulls(problem))
    return xr.Dataset(variables, coords)


def labels(names: Iterable[Hashable]) -> np.ndarray:
    """Labels that NetCDF can hold: numbers of one type, or else distinct text."""
    if isinstance(names, range):
        return np.arange(len(names))
    names = list(names)
    if len(set(map(type, names))) == 1 and np.array(names).dtype.kind in "if":
        return np.array(names)
    texts = [_text(name) for name in names]
    return np.array(texts if len(set(texts)) == len(texts) else [repr(name) for name in names])


def _text(value: object) -> str:
    return str(value).replace("\0", r"\x00").encode(errors="backslashreplace").decode()
