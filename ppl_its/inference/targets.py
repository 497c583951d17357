"""From a problem to the `Target` that its samplers get, by either route."""

from collections.abc import Callable

from ppl_its.inference.fast.building import build_evidence, with_estimates
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence, Whole
from ppl_its.problem import Bandit, Demos, History, Problem


def evidence(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    model: Callable[..., None] | None = None,
) -> Evidence | ModelEvidence:
    """The `Target` that `fit` gives a sampler, for a sampler that runs by itself.

    Call its methods with JAX's 64-bit numbers on, as inside `jax.enable_x64(True)`.
    """
    return target_of(with_estimates(Problem.of(bandit, demos, history)), model)


def target_of(problem: Problem, model: Callable[..., None] | None) -> Evidence | ModelEvidence:
    return build_evidence(problem) if model is None else Whole(model, problem).evidence()
