"""A posterior over several tasks, as labelled groups for ArviZ."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, random

from ppl_its.errors import InputError
from ppl_its.inference.fast.choice_counts import width_of
from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.inference.fast.task_statistics import held_beliefs
from ppl_its.model.arm_values import Values
from ppl_its.model.priors import TASK_POPULATION
from ppl_its.model.spec import Sample
from ppl_its.model.tasks import layout_of
from ppl_its.posterior import task_tables
from ppl_its.posterior.arviz_groups import HUGE
from ppl_its.posterior.export import constants, labels
from ppl_its.posterior.predictive import gathered, over_draws
from ppl_its.problem import Problem
from ppl_its.problem.bandit import arm_labels, theta_labels
from ppl_its.problem.expert import groups_of
from ppl_its.runtime.seeds import as_key, key_words

Arrays = Mapping[str, np.ndarray]
_TOO_MANY = (
    "The draws of each belief's error were too many to keep, so the choices have no pointwise "
    "groups; fit with fewer draws."
)


def to_tree(
    problem: Problem,
    evidence: TaskEvidence,
    samples: Arrays,
    stats: Arrays,
    attrs: dict[str, Any],
    seed: int,
    pointwise: bool | None,
) -> xr.DataTree:
    assert problem.tasks is not None
    (chains, draws), bandit, model = samples["theta"].shape[:2], problem.bandit, evidence.model
    flat = {name: x.reshape(chains * draws, *x.shape[2:]) for name, x in samples.items()}
    entry = "arm" if bandit.is_independent else "feature"
    axes = {name: ["expert"] for name in flat if flat[name].shape[1:] == (model.num_experts,)}
    axes |= {"theta": ["task", entry], "arm_mean": ["task", "arm"], "task_level": ["task"]}
    axes |= {"common": [entry], "lean": ["expert", entry], "bias": ["group"]}
    axes |= {"population": ["trait"], "choices": ["decision"], "rewards": ["pull"]}
    coords: dict[str, Any] = {"task": problem.tasks.names, "expert": problem.expert_names}
    coords |= {"arm": arm_labels(bandit, bandit.num_arms or 0), entry: theta_labels(bandit)}
    coords["group"] = ["(none)" if x is None else x for x in groups_of(problem.experts)]
    coords["trait"] = TASK_POPULATION

    # The errors are standardised noise, and the two others give β and λ.
    hidden = ("error", "shared_error", "signal", "surplus")
    posterior = {name: x for name, x in flat.items() if name not in hidden}
    if model.has_habits:
        posterior["lean"] = task_tables.leans(model, flat)
    is_plain = bandit.is_independent and model.family.is_conjugate
    if bandit.actions is not None and not is_plain:
        values = Values.of(model.family, flat)
        if len(values) * model.num_tasks * len(bandit.actions) <= HUGE:
            posterior["arm_mean"] = values.means(task_tables.linear(values.theta, bandit.options))
    observed = {"choices": np.concatenate([np.zeros(0, int), *problem.chosen])}
    observed = {k: x for k, x in (observed | {"rewards": problem.rows.rewards}).items() if len(x)}
    groups = {"posterior": posterior, "sample_stats": {k: x.ravel() for k, x in stats.items()}}
    cells = chains * draws * sum(map(len, observed.values()))
    if pointwise and (problem.is_counted or cells > 8 * HUGE):
        raise InputError("pointwise groups need a row for each decision, and fewer draws × rows")
    if pointwise or (pointwise is None and cells <= HUGE and not problem.is_counted):
        groups |= pointwise_groups(problem, evidence, flat, seed)
        attrs = attrs if evidence.has_errors else attrs | {"notes": _TOO_MANY}
    else:
        attrs = attrs | {"notes": "log_likelihood and posterior_predictive are left out."}

    def dataset(group: Arrays, *lead: str) -> xr.Dataset:
        variables = {}
        for name, x in group.items():
            x = x.reshape(chains, draws, *x.shape[1:]) if lead else x
            own = axes.get(name) or [f"{name}_dim_{at}" for at in range(x.ndim - len(lead))]
            variables[name] = ([*lead, *own], x)
        found = xr.Dataset(variables, attrs=attrs)
        return found.assign_coords(
            {k: labels(coords.get(str(k), range(n))) for k, n in found.sizes.items()}
        )

    nodes = {name: dataset(group, "chain", "draw") for name, group in groups.items() if group}
    places = {"task_index": ("decision", problem.tasks.of_decisions(problem.demos))}
    places["pull_task_index"] = ("pull", problem.tasks.of_rewards)
    known = constants(problem).assign({k: x for k, x in places.items() if len(x[1])})
    nodes["constant_data"] = known.assign_coords(task=labels(coords["task"])).assign_attrs(attrs)
    nodes |= {"observed_data": dataset(observed), "/": xr.Dataset(attrs=attrs)}
    return xr.DataTree.from_dict(nodes)


def pointwise_groups(
    problem: Problem, evidence: TaskEvidence, samples: Arrays, seed: int
) -> dict[str, dict[str, np.ndarray]]:
    """Each row's `log_likelihood`, and a replica of it, at each of the draws (n, ...)."""
    assert problem.tasks is not None
    data: dict[str, Any] = {}
    if evidence.has_errors and any(map(len, problem.demos)):
        cells, visits = layout_of(problem, evidence.model)
        sizes = len(cells.task), width_of(problem)
        lone, repeated = (held_beliefs(problem, visits, *sizes, lone=x)[1] for x in (True, False))
        # The lone choices' sets come first, and last is one for choices that count for nothing.
        place = np.where(repeated < 0, lone, repeated + len(evidence.lone or ()))
        data["choices"] = place, np.concatenate(problem.chosen)
    if len((rows := problem.rows).arms):
        pulled = rows.arms if rows.features is None else rows.features
        data["rewards"] = problem.tasks.of_rewards, pulled, rows.rewards, rows.noise_ratios
    needed = {name: samples[name] for name in ("theta", *evidence.inferred)}
    words = key_words(np.random.default_rng(seed), len(samples["theta"]))
    size = (1 + len(rows.arms) + sum(map(len, problem.demos))) * max(
        evidence.dim, evidence.model.width
    )
    constant = (evidence, data, problem.bandit.options)
    return gathered(over_draws(_pointwise, None, (words, needed), *constant, cells=size))


def _pointwise(
    _: None, draw: tuple[Array, Sample], evidence: TaskEvidence, data: dict[str, Any], options: Any
) -> dict[str, Sample]:
    keys, sample, width = random.split(as_key(draw[0])), draw[1], evidence.model.width
    stand_ins = {name: jnp.zeros(shape) for name, shape in evidence.shapes.items()}
    found, parameters, _density = evidence.at_sample(stand_ins | sample)
    terms, replicas = {}, {}
    if "choices" in data:
        (place, chosen), lapse = data["choices"], evidence.lapse(parameters)
        weights = (x for x in (found.lone, found.repeated) if x is not None)
        tables = [held.chances(x, lapse) for held, x in zip(evidence.held, weights, strict=True)]
        logs = jnp.log(jnp.concatenate([*tables, jnp.full((1, width), 1 / width)]))[place]
        terms["choices"] = logs[jnp.arange(len(chosen)), chosen]
        replicas["choices"] = random.categorical(keys[0], logs)
    if "rewards" in data:
        task, pulled, rewards, ratios = data["rewards"]
        theta = found.theta
        values = (
            (theta @ options.T)[task, pulled] if pulled.ndim == 1 else (theta[task] * pulled).sum(1)
        )
        fn = evidence.model.family.distribution(values, parameters.of_pulls(ratios))
        terms["rewards"], replicas["rewards"] = fn.log_prob(rewards), fn.sample(keys[1])
    return {"log_likelihood": terms, "posterior_predictive": replicas}
