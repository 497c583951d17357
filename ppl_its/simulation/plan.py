"""From the arguments of `sweep` to its distinct jobs, all checked before any of them starts."""

import itertools
import json
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl_its.errors import InputError, SamplerError
from ppl_its.model.parts import name_of
from ppl_its.policies import registry as policies
from ppl_its.policies.registry import Policy
from ppl_its.problem import Expert, limits
from ppl_its.problem.checks import is_prior
from ppl_its.problem.serialising import describe, describe_expert
from ppl_its.runtime.fingerprint import fingerprint
from ppl_its.samplers.registry import CLASSES, resolve
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.run_options import SWEPT, RunOptions, require_recorded
from ppl_its.simulation.runs import Runner
from ppl_its.simulation.settings import (
    ASSUMED,
    BASELINES,
    Assume,
    AssumeBandit,
    Worlds,
    changed_experts,
    describe_changes,
    describe_method,
    describe_runs,
    describe_worlds,
    prior_of,
    sweepable,
)
from ppl_its.simulation.simulation import recorded_steps

_MAX_SETTINGS = 1_000_000
_LABELLED = {"assume": "an Expert or None", "assume_bandit": "a dict or None"}


@dataclass(eq=False)
class Job:
    """One method in one setting."""

    world: Worlds
    method: Any
    experts: list[Expert]
    assume_bandit: AssumeBandit
    run_options: RunOptions
    seed: int
    steps: np.ndarray
    identity: str  # all that the runs depend on, as JSON
    place: str  # for messages
    cells: list[tuple[int, ...]] = field(default_factory=list)  # where it goes in the result
    constants: str | None = None  # see `Runner.constants`; None where all the code is ours

    def runner(self) -> Runner:
        arguments = (self.experts, self.seed, self.assume_bandit, self.run_options)
        return Runner(self.world, self.method, *arguments)

    def shape(self) -> Hashable:
        """Equal for jobs that share a compiled program."""
        world, bandit = self.world, prior_of(self.world, self.assume_bandit)
        sizes = {} if isinstance(world, Replay) else vars(world)
        experts = () if self.method in BASELINES else self.experts
        settings = [sizes, *map(vars, experts), self.assume_bandit or {}, {"": bandit.reward}]
        rule = (self.run_options.policy, self.run_options.half_life is None)
        return (
            self.method,
            rule,
            world.num_experts,
            *(tuple(map(_form, x.items())) for x in settings),
        )


def _form(setting: tuple[str, Any]) -> Any:
    """What is compiled in. A float is an argument, but a bias or a lapse rate of 0 is left out."""
    name, value = setting
    if isinstance(value, tuple):
        return tuple(_form((name, x)) for x in value)
    if isinstance(value, float):
        return name in ("bias", "lapse", "drift") and value == 0
    if isinstance(value, int | str):
        return value
    return id(value) if callable(value) and not is_prior(value) else type(value)


@dataclass
class Plan:
    coords: dict[str, np.ndarray]  # method, then each swept name
    steps: np.ndarray
    jobs: list[Job]  # those of one shape are neighbours, since old programs are forgotten
    settings: dict[str, Any]


def make_plan(
    world: Worlds,
    over: Any,
    methods: Any,
    assume: Assume,
    num_runs: int,
    seed: int,
    record_steps: Any,
    assume_bandit: AssumeBandit = None,
    *,
    stored: bool,
    **run_options: Any,
) -> Plan:
    """With `stored`, a user's sampler is known by its code and settings, as in a later process.

    `run_options` has the arguments of `RunOptions.of`.
    """
    fields = sweepable(world)
    axes, named = _axes(over, fields), _methods(methods)
    described = {name: _describe(method, stored) for name, method in named.items()}
    count = len(named) * math.prod(map(len, axes.values()))
    limits.within(count, _MAX_SETTINGS, "settings", "sweep fewer values")
    if isinstance(record_steps, Iterable):
        record_steps = list(record_steps)

    given = RunOptions.of(**run_options)
    jobs: dict[str, Job] = {}
    steps = None
    for position in itertools.product(*(enumerate(axis) for axis in axes.values())):
        labels = dict(zip(axes, (label for _, label in position), strict=True))
        values = {name: axes[name][label] for name, label in labels.items()}
        at = " at " * bool(axes) + ", ".join(f"{name}={x}" for name, x in labels.items())
        try:
            changes = {name: value for name, value in values.items() if name in fields}
            scenario = world.replace(**changes) if changes else world
            experts = changed_experts(scenario, values.get("assume", assume), values)
            learner = values.get("assume_bandit", assume_bandit)
            prior_of(scenario, learner)
            own = RunOptions.of(**vars(given) | {k: x for k, x in values.items() if k in SWEPT})
            own_steps = recorded_steps(record_steps, scenario.horizon)
        except InputError as error:
            raise InputError(f"{error}{f' (over,{at})' * bool(axes)}") from None
        steps = own_steps if steps is None else steps
        if not np.array_equal(steps, own_steps):
            raise InputError(
                "to sweep the horizon, give record_steps a list of steps that every horizon has; "
                "or, unless a rule plans for it, play the longest and give record_steps the rest"
            )
        limits.within(
            count * num_runs * len(steps), 2 * limits.MAX_CELLS, "regrets", "give record_steps"
        )
        shared = {"seed": seed, "steps": _brief(steps)} | own.describe()
        for row, (name, method) in enumerate(named.items()):
            identity = describe_runs(scenario, method, experts, learner) | shared
            identity["method"] = described[name]
            text = json.dumps(identity, sort_keys=True)
            if stored and '"token"' in text:
                raise InputError(
                    "out= cannot tell whether a part or a rule has changed between two runs; let "
                    "it name only numbers, arrays and functions, or leave out= out"
                )
            job = jobs.setdefault(
                text, Job(scenario, method, experts, learner, own, seed, steps, text, name + at)
            )
            job.cells.append((row, *(index for index, _ in position)))
    assert steps is not None

    shapes: dict[Hashable, list[Job]] = {}
    for job in jobs.values():
        shapes.setdefault(job.shape(), []).append(job)
    recorded: set[str] = set()
    for job, *alike in shapes.values():
        try:
            runner = job.runner()
            if stored and '"code"' in job.identity:
                constants = runner.constants()
                for each in (job, *alike):
                    each.constants = constants
            # Only tracing shows whether a user's code keeps its contract, and what info there is.
            own_code = (
                "class" in json.loads(job.identity)["method"]
                or not job.run_options.policy.is_built_in
            )
            if own_code or given.of_info:
                recorded |= set(runner.compile().out_info)
        except (InputError, SamplerError) as error:
            raise type(error)(f"{job.place}: {error}") from None
    require_recorded(given.of_info, recorded)

    summary = {
        "scenario": describe_worlds(world),
        "over": {
            name: _plain(axis if name in _LABELLED else [*axis.values()])
            for name, axis in axes.items()
        },
        "methods": {name: _without_token(text) for name, text in described.items()},
        "assume": _plain(assume),
    }
    summary |= describe_changes(assume_bandit) | given.describe()
    coords = {name: np.array(list(axis)) for name, axis in ({"method": named} | axes).items()}
    return Plan(coords, steps, [job for group in shapes.values() for job in group], summary)


def _axes(over: Any, fields: tuple[str, ...]) -> dict[str, dict[Any, Any]]:
    """For each swept name, its values by their labels."""
    over = {} if over is None else over
    if not isinstance(over, Mapping):
        raise InputError(f"over must be a dict such as {{'beta': [1, 5]}}, not {over!r}")
    axes = {}
    for name, values in over.items():
        if name not in (known := (*fields, *_LABELLED, *ASSUMED, *SWEPT)):
            raise InputError(f"over cannot sweep {name!r}; choose from {', '.join(known)}")
        if name == "policy":
            labels, values = _policies(values)
        elif name in _LABELLED:
            if not isinstance(values, Mapping):
                raise InputError(f"over[{name!r}] must be a dict from labels to {_LABELLED[name]}")
            labels, values = [str(label) for label in values], list(values.values())
        elif isinstance(values, str | Mapping | set) or not np.iterable(values):
            raise InputError(f"over[{name!r}] must be a list of values, not {values!r}")
        else:
            values = [x.tolist() if hasattr(x, "tolist") else x for x in values]
            labels = _labels(name, values)
        if not values:
            raise InputError(f"over[{name!r}] is empty; give at least one value")
        _distinct(labels, f"over[{name!r}]", "give each once" + ", or a dict" * (name == "policy"))
        axes[name] = dict(zip(labels, values, strict=True))
    return axes


def _policies(given: Any) -> tuple[list[str], list[Policy]]:
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"over['policy'] must be a list or a dict of rules, not {given!r}")
    found = list(map(policies.resolve, given.values() if isinstance(given, Mapping) else given))
    return list(map(str, given if isinstance(given, Mapping) else [x.name for x in found])), found


def _labels(name: str, values: list[Any]) -> list[Any]:
    """Numbers stay numbers. Any other axis is text, since NetCDF holds no mixed types."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if callable(value) and not is_prior(value):
            return name_of(value)
        if not (value is None or isinstance(value, str | numbers.Real)):
            raise InputError(
                f"over[{name!r}] cannot label a {type(value).__name__}; "
                "to sweep priors use over={'assume': {label: Expert(...)}}"
            )
        return str(value).removesuffix(".0")

    numeric = all(isinstance(value, int | float) for value in values)
    return values if numeric else [text(value) for value in values]


def _distinct(labels: list[Any], name: str, advice: str = "give each once") -> None:
    seen = set()
    for label in labels:
        if label in seen:
            raise InputError(f"{name} has {label!r} twice; {advice}")
        seen.add(label)


def _methods(methods: Any) -> dict[str, Any]:
    if isinstance(methods, Mapping):
        labels, resolved = list(map(str, methods)), list(map(_method, methods.values()))
    else:
        alone = isinstance(methods, str) or hasattr(methods, "draw") or not np.iterable(methods)
        resolved = list(map(_method, [methods] if alone else methods))
        labels = [method if isinstance(method, str) else method.name for method in resolved]
    if not labels:
        raise InputError("methods is empty; give at least one, such as 'nuts'")
    _distinct(labels, "methods", "give a dict from distinct labels to methods")
    return dict(zip(labels, resolved, strict=True))


def _method(method: Any) -> Any:
    if isinstance(method, str):
        if method not in (known := (*BASELINES, *CLASSES)):
            raise InputError(f"methods has the unknown {method!r}; choose from {', '.join(known)}")
        if method in BASELINES:
            return method
    return resolve(method)


def _describe(method: Any, stored: bool) -> dict[str, Any]:
    description = describe_method(method)
    if "class" not in description:
        return description
    return description | (
        {"code": fingerprint(method.sampler)} if stored else {"token": id(method)}
    )


def _without_token(description: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in description.items() if name != "token"}


def _brief(steps: np.ndarray) -> Any:
    """The steps as JSON data, which is short where all are kept."""
    return {"all": len(steps)} if len(steps) == steps[-1] else steps.tolist()


def _plain(value: Any) -> Any:
    if isinstance(value, Policy):
        return _without_token(value.describe())
    if isinstance(value, Expert):
        return describe_expert(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return describe(value)
