"""BlackJAX's kernels, variational methods and tempered SMC as samplers. It is an optional extra."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl_its.errors import InputError
from ppl_its.inference.target import check_coordinates
from ppl_its.problem import checks
from ppl_its.samplers.contract import Info, Sampler, scalars
from ppl_its.samplers.outside import Algorithm, LogDensity, Outside, learning_rate, repeated

# Those whose every transition is a long path. BlackJAX's window adaptation tunes them.
_HAMILTONIAN = ("nuts", "hmc", "mhmc", "multinomial_hmc")
_SMC = ("adaptive_tempered_smc", "tempered_smc")
# These take a Gaussian, by this name for its covariance, and the density over that Gaussian's.
_ABOUT_A_GAUSSIAN = {"elliptical_slice": "cov", "mgrad_gaussian": "covariance"}
# They take a density as a kernel does, but their state is no one point of a chain.
_NO_KERNELS = ("orbital_hmc", "schrodinger_follmer", "multipathfinder", "_adaptation", "_warmup")
_MAX_STAGES, _FIXED_STAGES, _LEAPFROG_STEPS = 200, 30, 5


def from_blackjax(
    algorithm: Any,
    *,
    coordinates: str = "model",
    steps: int | None = None,
    num_warmup: int | None = None,
    **parameters: Any,
) -> Sampler:
    """A sampler from an algorithm such as `blackjax.mala`, with its `parameters` as keywords.

    Without a `step_size`, NUTS, HMC and MCLMC are tuned by BlackJAX's own adaptation. A mass matrix
    that is left out is the identity. docs/writing-a-sampler.md lists each kind's defaults.

    Args:
        coordinates: "model" for the model's own unconstrained sites, or "whitened" for our frame.
        steps: a kernel's transitions for each draw: 1 for HMC and NUTS, and else 20. For a
            variational method, the gradient steps after new data arrive; for SMC, the moves of each
            particle at each stage, 5.
        num_warmup: a kernel's first transitions, which are discarded, 500; or a variational
            method's gradient steps, 3000.
    """
    blackjax = _blackjax()
    name = next((k for k, x in vars(blackjax).items() if x is algorithm), None)
    name = name or getattr(algorithm, "__name__", type(algorithm).__name__)
    takes = _parameters(algorithm)
    density_name = next(iter(takes), None)
    is_variational = "optimizer" in takes and density_name == "logdensity_fn"
    usual_steps = 1 if name in _HAMILTONIAN else 5 if name in _SMC else 20
    steps = checks.integer(usual_steps if steps is None else steps, "steps")
    num_warmup = (3000 if is_variational else 500) if num_warmup is None else num_warmup
    settings = (algorithm, parameters, steps, checks.integer(num_warmup, "num_warmup", 0))
    made: _Settings
    if name == "pathfinder":
        made = _Pathfinder(*settings)
    elif name in _SMC:
        made = _SMCSampler(*settings)
    elif is_variational:
        made = _Variational(*settings)
    elif name in _ABOUT_A_GAUSSIAN or (
        density_name in ("logdensity_fn", "grad_estimator") and not name.endswith(_NO_KERNELS)
    ):
        made = _BlackJAXKernel(*settings, name)
    else:
        raise InputError(
            "from_blackjax takes a kernel such as blackjax.mala, a stochastic-gradient or a "
            f"variational method, pathfinder, or tempered SMC; {name} is none of these"
        )
    if missing := sorted(made.required() - set(parameters)):
        raise InputError(f"blackjax.{name} needs {' and '.join(missing)}; give it as a keyword")
    if unknown := sorted(set(parameters) - made.accepted()):
        known = ", ".join(sorted(made.accepted()))
        raise InputError(f"blackjax.{name} cannot take {unknown[0]!r} here; it takes {known}")
    is_exact = (
        isinstance(made, _BlackJAXKernel) and name != "mclmc" and density_name != "grad_estimator"
    )
    return Outside(made, f"blackjax.{name}", check_coordinates(coordinates), not is_exact)


def _blackjax() -> Any:
    try:
        return import_module("blackjax")
    except ModuleNotFoundError:
        raise InputError("from_blackjax needs BlackJAX; install the extra [blackjax]") from None


def _parameters(algorithm: Any) -> dict[str, inspect.Parameter]:
    factory = getattr(algorithm, "differentiable", algorithm)
    return dict(inspect.signature(factory).parameters) if callable(factory) else {}


@dataclass(frozen=True)
class _Settings(Algorithm):
    algorithm: Any
    parameters: dict[str, Any]
    steps: int
    num_warmup: int

    def accepted(self) -> set[str]:
        """The names that a user may give."""
        return set(list(_parameters(self.algorithm))[1:])

    def required(self) -> set[str]:
        return set()


@dataclass(frozen=True)
class _BlackJAXKernel(_Settings):
    """Its state is the chain's, and whichever parameters were tuned."""

    name: str

    @property
    def is_tuned(self) -> bool:
        return self.name in (*_HAMILTONIAN, "mclmc") and "step_size" not in self.parameters

    @property
    def _takes_gradient(self) -> bool:
        return "grad_estimator" in _parameters(self.algorithm)

    def accepted(self) -> set[str]:
        extra = {"step_size", "temperature"} if self._takes_gradient else set()
        if self.is_tuned and self.name == "mclmc":  # Its adaptation would overrule any other.
            return {"step_size"}
        extra |= {"target_acceptance_rate"} if self.is_tuned else set()
        return (super().accepted() | extra) - {"cov_svd"}

    def required(self) -> set[str]:
        takes = list(_parameters(self.algorithm).values())[1:]
        names = {x.name for x in takes if x.default is x.empty and x.kind is not x.VAR_KEYWORD}
        names |= {"step_size"} if self._takes_gradient else set()
        return names - {"inverse_mass_matrix", "mean", "cov", *("step_size", "L") * self.is_tuned}

    def fit(self, key: Array, density: LogDensity, z: Array) -> Any:
        blackjax, (first, second) = _blackjax(), random.split(key)
        if not self.is_tuned:
            state = self._start(first, density, z, {})
            return repeated(self._transition(density, {}), second, state, self.num_warmup)[0], {}
        if self.name == "mclmc":
            state, tuned, *_ = blackjax.mclmc_find_L_and_step_size(
                blackjax.mclmc.build_kernel(),
                self.num_warmup * self.steps,  # It tunes on three tenths of that.
                blackjax.mclmc.init(z, density, first),
                second,
                density,
            )
            return state, tuned._asdict()
        options = dict(self.parameters)
        if "inverse_mass_matrix" in options:
            options["initial_inverse_mass_matrix"] = options.pop("inverse_mass_matrix")
        warmup = blackjax.window_adaptation(self.algorithm, density, **options)
        state, tuned = warmup.run(first, z, self.num_warmup)[0]
        return state, {name: tuned[name] for name in ("step_size", "inverse_mass_matrix")}

    def refresh(self, key: Array, density: LogDensity, state: Any) -> Any:
        return self._start(key, density, _position(state[0]), state[1]), state[1]

    def step(self, key: Array, density: LogDensity, state: Any) -> tuple[Any, Array, Info]:
        chain, info = repeated(self._transition(density, state[1]), key, state[0], self.steps)
        return (chain, state[1]), _position(chain), info

    def _made(self, density: LogDensity, tuned: dict[str, Array]) -> Any:
        takes = _parameters(self.algorithm)
        given = {k: x for k, x in (self.parameters | tuned).items() if k in takes}
        ones = jnp.ones(density.size)
        if "inverse_mass_matrix" in takes:
            mass = given.get("inverse_mass_matrix")
            mass = 1.0 if mass is None else mass
            given["inverse_mass_matrix"] = mass * ones if jnp.isscalar(mass) else mass
        if field := _ABOUT_A_GAUSSIAN.get(self.name):
            mean, cov = given.get("mean", 0.0) * ones, np.asarray(given.get(field, 1.0), float)
            cov = cov if cov.ndim == 2 else cov * np.eye(density.size)
            precision = np.linalg.inv(cov)

            def ratio(z: Array) -> Array:
                return density(z) + 0.5 * (z - mean) @ precision @ (z - mean)

            return self.algorithm(ratio, **given | {"mean": mean, field: jnp.asarray(cov)})
        if self._takes_gradient:  # The statistics are sufficient, so there is no minibatch to draw.
            return self.algorithm(lambda z, _: jax.grad(density)(z), **given)
        return self.algorithm(density, **given)

    def _start(self, key: Array, density: LogDensity, z: Array, tuned: dict[str, Array]) -> Any:
        return jax.tree.map(jnp.asarray, self._made(density, tuned).init(z, key))

    def _transition(self, density: LogDensity, tuned: dict[str, Array]) -> Callable[..., Any]:
        kernel = self._made(density, tuned)

        def transition(key: Array, state: Any) -> tuple[Any, Info]:
            if self._takes_gradient:
                size, heat = self.parameters["step_size"], self.parameters.get("temperature", 1)
                return kernel.step(key, state, None, size, heat), {}
            state, info = kernel.step(key, state)
            return state, {
                "diverging" if k == "is_divergent" else k: x for k, x in scalars(info).items()
            }

        return transition


def _position(state: Any) -> Array:
    return getattr(state, "position", state)


@dataclass(frozen=True)
class _Variational(_Settings):
    def fit(self, key: Array, density: LogDensity, z: Array) -> Any:
        return self._improved(key, density, self._made(density).init(z), self.num_warmup)

    def refresh(self, key: Array, density: LogDensity, state: Any) -> Any:
        return self._improved(key, density, state, self.steps)

    def step(self, key: Array, density: LogDensity, state: Any) -> tuple[Any, Array, Info]:
        return state, self._made(density).sample(key, state, 1)[0], {}

    def _made(self, density: LogDensity) -> Any:
        adam = import_module("optax").adam(learning_rate(self.num_warmup), b2=0.99)
        return self.algorithm(density, **{"optimizer": adam, "num_samples": 8} | self.parameters)

    def _improved(self, key: Array, density: LogDensity, state: Any, steps: int) -> Any:
        step = self._made(density).step
        return lax.fori_loop(0, steps, lambda i, x: step(random.fold_in(key, i), x)[0], state)


@dataclass(frozen=True)
class _Pathfinder(_Settings):
    def accepted(self) -> set[str]:
        return set(list(_parameters(self.algorithm.approximate))[3:-1])

    def fit(self, key: Array, density: LogDensity, z: Array) -> Any:
        """A path that began near the mode would be too short to learn the curvature from."""
        start_key, key = random.split(key)
        start = z + random.uniform(start_key, z.shape, minval=-2, maxval=2)
        return self.algorithm.approximate(key, density, start, **self.parameters)[0]

    def refresh(self, key: Array, density: LogDensity, state: Any) -> Any:
        return self.fit(key, density, state.position)

    def step(self, key: Array, density: LogDensity, state: Any) -> tuple[Any, Array, Info]:
        return state, self.algorithm.sample(key, state, 1)[0][0], {"elbo": state.elbo}


class _Particles(NamedTuple):
    z: Array  # (n, size), of equal weight and in no order
    log_density: Array  # (n,)
    served: Array
    reached_posterior: Array


@dataclass(frozen=True)
class _SMCSampler(_Settings):
    """It tempers from the prior, serves each particle once, and then starts again."""

    @property
    def _count(self) -> int:
        return checks.integer(self.parameters.get("num_particles", 500), "num_particles", 2)

    @property
    def _is_adaptive(self) -> bool:
        return "target_ess" in _parameters(self.algorithm)

    def accepted(self) -> set[str]:
        return super().accepted() - {"loglikelihood_fn", "extra_parameters"} | {"num_particles"}

    def is_spent(self, state: _Particles) -> Any:
        return state.served >= self._count

    def fit(self, key: Array, density: LogDensity, z: Array) -> _Particles:
        prior_key, key = random.split(key)
        particles = jax.vmap(density.prior_draw)(random.split(prior_key, self._count))
        start = self.algorithm.init(particles)._replace(tempering_param=jnp.zeros(()))
        return self._tempered(key, density, start)

    def refresh(self, key: Array, density: LogDensity, state: _Particles) -> _Particles:
        """Weights for the new data, and one stage at full heat, which resamples and moves."""
        weights = jax.nn.softmax(jax.vmap(density)(state.z) - state.log_density)
        start = self.algorithm.init(state.z)._replace(weights=weights, tempering_param=jnp.ones(()))
        return self._tempered(key, density, start)

    def step(self, key: Array, density: LogDensity, state: _Particles) -> tuple[Any, Array, Info]:
        info = {"failed": ~state.reached_posterior}
        return state._replace(served=state.served + 1), state.z[state.served], info

    def _tempered(self, key: Array, density: LogDensity, start: Any) -> _Particles:
        def stage(carry: tuple) -> tuple:
            state, number, _ = carry
            keys = random.split(random.fold_in(key, number))
            heat = jnp.maximum(((number + 1) / _FIXED_STAGES) ** 3, state.tempering_param).clip(
                0, 1
            )
            schedule = () if self._is_adaptive else (heat,)
            moved = self._made(keys[0], density, state.particles).step(keys[1], state, *schedule)[0]
            # A stage moves the particles at the last heat, so one more follows the full one.
            return moved, number + 1, state.tempering_param >= 1 - 1e-12

        state, _, is_done = lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] < _MAX_STAGES), stage, (start, 0, jnp.array(False))
        )
        z = random.permutation(random.fold_in(key, _MAX_STAGES), state.particles)
        return _Particles(z, jax.vmap(density)(z), jnp.zeros((), int), is_done)

    def _made(self, key: Array, density: LogDensity, particles: Array) -> Any:
        blackjax = _blackjax()
        # By default each particle takes HMC steps of its own length, in the particles' own units.
        lengths = 10 ** random.uniform(key, (self._count,), minval=-1.5, maxval=0)
        defaults = {
            "mcmc_step_fn": _short_hmc,
            "mcmc_init_fn": blackjax.hmc.init,
            "mcmc_parameters": {"step_size": lengths, "variances": particles.var(0)[None] + 1e-300},
            "resampling_fn": import_module("blackjax.smc.resampling").systematic,
            "num_mcmc_steps": self.steps,
        } | ({"target_ess": 0.5} if self._is_adaptive else {})
        given = {name: x for name, x in self.parameters.items() if name != "num_particles"}
        return self.algorithm(density.log_prior, density.log_likelihood, **defaults | given)


def _short_hmc(key: Array, state: Any, density: Any, step_size: Array, variances: Array) -> Any:
    kernel = _blackjax().hmc.build_kernel()
    return kernel(key, state, density, step_size, variances, _LEAPFROG_STEPS)
