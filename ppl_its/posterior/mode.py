"""θ at a posterior's mode, with every parameter held at its median."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import scipy  # It imports `optimize` on first use, which few fits make.
from jax import Array

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.newton import find_mode
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.model.spec import Sample
from ppl_its.runtime.compiling import compiled, float64, to_numpy, tracing
from ppl_its.runtime.diagonal import MAX_DENSE


def medians(evidence: Evidence, samples: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Of the inferred sites, from draws (n, ...)."""
    return {name: np.asarray(np.median(samples[name], 0)) for name in evidence.inferred}


@float64
def mode(evidence: Evidence | ModelEvidence, samples: Mapping[str, np.ndarray]) -> np.ndarray:
    if isinstance(evidence, ModelEvidence):
        if not evidence.whitened.is_peak:
            raise SamplerError("this model's density has no mode; use the draws' mean or median")
        with tracing:
            return np.array(evidence.whole.sites(evidence.whitened.mode, evidence.data)["theta"])
    arguments = (evidence, medians(evidence, samples))
    if evidence.extras or evidence.dim > MAX_DENSE:
        theta, converged = _climb(*arguments)
    else:
        (theta, _), converged, _ = to_numpy(compiled(_newton, None, *arguments)(*arguments))
    if not converged:
        raise SamplerError("the search for the mode did not converge; use the draws' mean")
    return theta


def _newton(_: None, evidence: Evidence, sample: Sample) -> Any:
    return find_mode(evidence.conditional(evidence.parameters(sample)))


def _climb(evidence: Evidence, sample: Sample) -> tuple[np.ndarray, bool]:
    """The peak nearest the frame's centre. Without log-concavity there may be others."""
    frame = compiled(_frame, None, evidence.final())(evidence.final())
    start = np.zeros(frame.size - frame.offset.size)
    program = compiled(_descent, None, start, frame, evidence, sample)

    def descent(z: np.ndarray) -> tuple[float, np.ndarray]:
        (value, _), slope = to_numpy(program(z, frame, evidence, sample))
        return value, slope

    options = {"gtol": 1e-7, "ftol": 1e-15}
    found = scipy.optimize.minimize(descent, start, jac=True, method="L-BFGS-B", options=options)
    theta = np.array(program(found.x, frame, evidence, sample)[0][1])
    # At a corner, as a Laplace prior has, the slope does not vanish but no step gains any more.
    return theta, bool(np.isfinite(found.fun) and found.status != 1)


def _frame(_: None, evidence: Evidence) -> Any:
    return evidence.frame()


def _descent(_: None, z: Array, frame: Any, evidence: Evidence, sample: Sample) -> Any:
    parameters = evidence.parameters(sample)

    def loss(z: Array) -> tuple[Array, Array]:
        point = frame.place(z, parameters, evidence)[0]
        return -evidence.log_joint(point, parameters), evidence.sample(point, parameters)["theta"]

    return jax.value_and_grad(loss, has_aux=True)(z)
