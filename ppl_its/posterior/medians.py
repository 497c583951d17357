"""Fixing inferred competence, noise and prior, for the samplers that cannot infer them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_its.errors import InferenceWarning, SamplerError
from ppl_its.inference.targets import target_of, with_estimates
from ppl_its.model.assembly import follows_prior
from ppl_its.posterior.carrying import with_scales_fixed
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.posterior.result import medians_of
from ppl_its.problem import Bandit, Demonstrations, Demos, Expert, History, Problem
from ppl_its.problem.checks import is_prior
from ppl_its.problem.expert import DEFAULT_TRUST
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.progress import Report
from ppl_its.samplers.contract import Sampler
from ppl_its.samplers.registry import resolve

_OF_THE_BANDIT = ("noise_sd", "prior_mean", "prior_scale")
_SCALES = ("block_scale", "arm_noise")
_EXTRAS = ("bias", "lapse", "learning")
_MAX_LISTED = 8
_LEFT_OUT = (
    "The shared error, the lapses and any learning are left out, so the experts are taken to err "
    "independently and to keep one belief, and their choices count for more than they may be worth."
)


class _Inferred(NamedTuple):
    site: str
    expert: int | None = None

    def value(self, medians: Mapping[str, np.ndarray]) -> float:
        return float(medians[self.site] if self.expert is None else medians[self.site][self.expert])


def needs_fixed(
    sampler: str | Sampler, bandit: Bandit, demos: Demos = None, history: History | None = None
) -> bool:
    """Whether `sampler` refuses the problem as it is, but accepts it with its parameters fixed."""
    adapter = resolve(sampler)
    problem = Problem.of(bandit, demos, history)
    if not (_inferred(problem) or _has_inferred_extras(problem) or _scales(bandit)):
        return False

    def accepts(problem: Problem) -> bool:
        try:
            adapter.check(target_of(problem))
        except SamplerError:
            return False
        return True

    # A sampler's check looks at shapes, so any values will do.
    ones = dict.fromkeys(("beta", "lam"), np.ones(len(problem.demos)))
    ones |= dict.fromkeys(_OF_THE_BANDIT, np.ones(()))
    ones["block_scale"] = np.ones(len(bandit.block_names))
    ones["arm_noise"] = np.ones(bandit.num_arms or 0)
    return not accepts(problem) and accepts(_fixed(_independent(problem), ones))


def fix_at_medians(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    seed: int = 0,
    progress: Report | None = None,
) -> tuple[Bandit, list[Demonstrations], list[str]]:
    """The bandit and logs with all that was inferred fixed at its NUTS median, and notes on that.

    If the NUTS fit behind the medians is in doubt, a further note and an `InferenceWarning` say so.
    """
    problem = with_estimates(Problem.of(bandit, demos, history))
    notes = [_LEFT_OUT] if _has_inferred_extras(problem) else []
    problem = _independent(problem)
    inferred = _inferred(problem)
    if not (inferred or _scales(bandit)):
        return bandit, list(problem.demos), notes
    posterior = fit_quietly(bandit, problem.demos, history, seed=seed, progress=progress or False)
    medians = medians_of(posterior.draws, {*(x.site for x in inferred), *_scales(bandit)})
    values = _scales(bandit)
    for x in inferred[:_MAX_LISTED]:
        whose = "" if x.expert is None else f" of {problem.expert_names[x.expert]!r}"
        values.append(f"{x.site}{whose} = {x.value(medians):.3g}")
    if len(inferred) > _MAX_LISTED:
        values.append(f"and {len(inferred) - _MAX_LISTED} more")
    notes.append(
        f"Fixed at their NUTS medians, so their uncertainty is left out: {', '.join(values)}."
    )
    # A misfit to the data is no fault of these medians, and the fit that follows will name it.
    if doubts := posterior.diagnostics.doubts:
        notes.append(" ".join(["The NUTS fit behind these medians is in doubt.", *doubts]))
        warnings.warn(notes[-1], InferenceWarning, stacklevel=2)
    fixed = _fixed(problem, medians)
    return fixed.bandit, list(fixed.demos), notes


def _inferred(problem: Problem) -> list[_Inferred]:
    found = [_Inferred(name) for name in _OF_THE_BANDIT if is_prior(vars(problem.bandit)[name])]
    for j, expert in enumerate(problem.experts):
        if expert.belief is None:
            found += [_Inferred(name, j) for name in _left_open(expert, "beta", "lam")]
    return found


def _scales(bandit: Bandit) -> list[str]:
    """The sites that scale the blocks and the arms' noise, if it has them."""
    is_inferred = (bandit.block_names, bandit.has_arm_noise)
    return [name for name, has in zip(_SCALES, is_inferred, strict=True) if has]


def _left_open(expert: Expert, *names: str) -> list[str]:
    """Those of these parameters that are inferred."""
    given = vars(expert)
    return [name for name in names if given[name] is None or is_prior(given[name])]


def _has_inferred_extras(problem: Problem) -> bool:
    return any(_left_open(expert, *_EXTRAS) for expert in problem.experts)


def _independent(problem: Problem) -> Problem:
    """Without those of `_EXTRAS` that are inferred, which these samplers cannot serve at all."""
    experts = []
    for expert in problem.experts:
        zeros: dict[str, Any] = dict.fromkeys(_left_open(expert, *_EXTRAS), 0.0)
        experts.append(replace(expert, **zeros))
    return problem.with_experts(experts)


def _fixed(problem: Problem, medians: Mapping[str, np.ndarray]) -> Problem:
    numbers: dict[int | None, dict[str, Any]] = {}
    for x in _inferred(problem):
        numbers.setdefault(x.expert, {})[x.site] = x.value(medians)
    bandit = problem.bandit.replace(**numbers.get(None, {}))
    bandit = with_scales_fixed(bandit, medians)
    experts = []
    for j, expert in enumerate(problem.experts):
        if follows_prior(expert):
            # Once λ is a number the default would be I, which is another model.
            cov = bandit.prior_cov
            shape = cov.diagonal() if isinstance(cov, Diagonal) else cov
            expert = replace(expert, belief_cov=bandit.prior_scale**2 * shape)
        experts.append(replace(expert, trust=DEFAULT_TRUST, **numbers.get(j, {})))
    rows = problem.rows._replace(noise_ratios=None).on(bandit)
    return replace(problem, bandit=bandit, rows=rows).with_experts(experts)
