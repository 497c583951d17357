"""BlackJAX's kernels, variational methods and tempered SMC as samplers. It is an optional extra."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Float, PyTree

from ppl_its.errors import InputError
from ppl_its.inference.target import check_coordinates
from ppl_its.problem import checks
from ppl_its.samplers.contract import Info, Sampler, scalars
from ppl_its.samplers.moves import Density, Position
from ppl_its.samplers.outside import Algorithm, LogDensity, Outside, learning_rate, repeated

if TYPE_CHECKING:
    from blackjax.base import SamplingAlgorithm, VIAlgorithm

# Those whose every transition is a long path. BlackJAX's window adaptation tunes them.
_HAMILTONIAN = ("nuts", "hmc", "mhmc", "multinomial_hmc")
_SMC = ("adaptive_tempered_smc", "tempered_smc")
# These take a Gaussian, by this name for its covariance, and the density over that Gaussian's.
_ABOUT_A_GAUSSIAN = {"elliptical_slice": "cov", "mgrad_gaussian": "covariance"}
# They take a density as a kernel does, but their state is no one point of a chain.
_NO_KERNELS = ("orbital_hmc", "schrodinger_follmer", "multipathfinder", "_adaptation", "_warmup")
_MASS = "inverse_mass_matrix"
# For tempered SMC.
_MAX_STAGES = 200
_FIXED_STAGES = 30
_LEAPFROG_STEPS = 5


def from_blackjax(
    algorithm: object,
    *,
    coordinates: str = "model",
    steps: int | None = None,
    num_warmup: int | None = None,
    **parameters: object,
) -> Sampler:
    """A sampler from an algorithm such as `blackjax.mala`, with its `parameters` as keywords.

    Without a `step_size`, NUTS, HMC and MCLMC are tuned by BlackJAX's own adaptation. A mass matrix
    that is left out is the identity, and a number stands for that multiple of it. Where NUTS or HMC
    is tuned, the one that you give is where the tuning starts. docs/writing-a-sampler.md lists
    each kind's defaults.

    Args:
        coordinates: "model" for the model's own unconstrained sites, or "whitened" for our frame.
        steps: a kernel's transitions for each draw: 1 for HMC and NUTS, and else 20. For a
            variational method, the gradient steps after new data arrive; for SMC, the moves of each
            particle at each stage, 5.
        num_warmup: a kernel's first transitions, which are discarded, 500; or a variational
            method's gradient steps, 3000.
    """
    name = _name_of(algorithm)
    kind = _kind_of(algorithm, name)
    steps = checks.integer(kind.usual_steps(name) if steps is None else steps, "steps")
    if num_warmup is None:
        num_warmup = 3000 if kind is _Variational else 500
    made = kind(algorithm, name, parameters, steps, checks.integer(num_warmup, "num_warmup", 0))
    made.check()
    return Outside(made, f"blackjax.{name}", check_coordinates(coordinates), not made.is_exact)


def _name_of(algorithm: object) -> str:
    for name, member in vars(_blackjax()).items():
        if member is algorithm:
            return name
    return getattr(algorithm, "__name__", type(algorithm).__name__)


def _kind_of(algorithm: object, name: str) -> type["_Settings"]:
    takes = _parameters(algorithm)
    first = next(iter(takes), None)
    if name == "pathfinder":
        return _Pathfinder
    if name in _SMC:
        return _SMCSampler
    if first == "logdensity_fn" and "optimizer" in takes:
        return _Variational
    takes_density = first in ("logdensity_fn", "grad_estimator")
    if name in _ABOUT_A_GAUSSIAN or (takes_density and not name.endswith(_NO_KERNELS)):
        return _BlackJAXKernel
    raise InputError(
        "from_blackjax takes a kernel such as blackjax.mala, a stochastic-gradient or a "
        f"variational method, pathfinder, or tempered SMC; {name} is none of these"
    )


def _blackjax() -> ModuleType:
    try:
        return import_module("blackjax")
    except ModuleNotFoundError:
        raise InputError("from_blackjax needs BlackJAX; install the extra [blackjax]") from None


def _parameters(algorithm: object) -> dict[str, inspect.Parameter]:
    factory = getattr(algorithm, "differentiable", algorithm)
    return dict(inspect.signature(factory).parameters) if callable(factory) else {}


@dataclass(frozen=True)
class _Settings(Algorithm):
    algorithm: Any  # BlackJAX's have no type in common
    name: str
    parameters: dict[str, Any]
    steps: int
    num_warmup: int

    @staticmethod
    def usual_steps(name: str) -> int:
        if name in _HAMILTONIAN:
            return 1
        return 5 if name in _SMC else 20

    @property
    def is_exact(self) -> bool:
        return False

    def accepted(self) -> set[str]:
        """The names that a user may give."""
        _, *names = _parameters(self.algorithm)
        return set(names)

    def required(self) -> set[str]:
        return set()

    def check(self) -> None:
        if missing := sorted(self.required() - set(self.parameters)):
            raise InputError(
                f"blackjax.{self.name} needs {' and '.join(missing)}; give it as a keyword"
            )
        if unknown := sorted(set(self.parameters) - self.accepted()):
            known = ", ".join(sorted(self.accepted()))
            raise InputError(
                f"blackjax.{self.name} cannot take {unknown[0]!r} here; it takes {known}"
            )


@dataclass(frozen=True)
class _BlackJAXKernel(_Settings):
    """Its state is a pair: the chain's, and whichever parameters were tuned."""

    @property
    def is_tuned(self) -> bool:
        return self.name in (*_HAMILTONIAN, "mclmc") and "step_size" not in self.parameters

    @property
    def is_exact(self) -> bool:
        return self.name != "mclmc" and not self._takes_gradient

    @property
    def _takes_gradient(self) -> bool:
        return "grad_estimator" in _parameters(self.algorithm)

    def accepted(self) -> set[str]:
        if self.is_tuned and self.name == "mclmc":  # Its adaptation would overrule any other.
            return {"step_size"}
        names = super().accepted() - {"cov_svd"}
        if self._takes_gradient:
            names |= {"step_size", "temperature"}
        if self.is_tuned:
            names.add("target_acceptance_rate")
        return names

    def required(self) -> set[str]:
        _, *takes = _parameters(self.algorithm).values()
        names = {x.name for x in takes if x.default is x.empty and x.kind is not x.VAR_KEYWORD}
        if self._takes_gradient:
            names.add("step_size")
        if self.is_tuned:
            names -= {"step_size", "L"}
        return names - {_MASS, "mean", "cov"}

    def check(self) -> None:
        super().check()
        if self._has_own_metric:
            return
        mass = _checked_mass(self.parameters.get(_MASS))
        if mass.ndim == 2 and self.name == "mclmc":
            raise InputError(f"blackjax.mclmc takes no full {_MASS}; give its diagonal")

    @property
    def _has_own_metric(self) -> bool:
        """Whether the mass is a function or BlackJAX's `Metric`, which cannot be tuned."""
        mass = self.parameters.get(_MASS)
        is_metric = callable(mass) or isinstance(mass, _blackjax().mcmc.metrics.Metric)
        return is_metric and not self.is_tuned

    def _mass(self, size: int) -> Array:
        if self._has_own_metric:
            return self.parameters[_MASS]
        mass = _checked_mass(self.parameters.get(_MASS))
        if mass.ndim and len(mass) != size:
            raise InputError(
                f"{_MASS} has the shape {mass.shape}, and the sampler moves {size} unknowns: θ, "
                "the beliefs and whatever is inferred. Give one of that size, or a single number"
            )
        return jnp.asarray(mass if mass.ndim else np.full(size, mass))

    def fit(self, key: Array, density: LogDensity, z: Position) -> PyTree:
        start_key, warmup_key = random.split(key)
        blackjax = _blackjax()
        if not self.is_tuned:
            chain = self._start(start_key, density, z, {})
            chain, _ = repeated(self._transition(density, {}), warmup_key, chain, self.num_warmup)
            return chain, {}
        if self.name == "mclmc":
            chain, tuned, *_ = blackjax.mclmc_find_L_and_step_size(
                blackjax.mclmc.build_kernel(),
                self.num_warmup * self.steps,  # It tunes on three tenths of that.
                blackjax.mclmc.init(z, density, start_key),
                warmup_key,
                density,
            )
            return chain, tuned._asdict()
        options = {name: x for name, x in self.parameters.items() if name != _MASS}
        if _MASS in self.parameters:
            mass = self._mass(density.size)
            options |= {f"initial_{_MASS}": mass, "is_mass_matrix_diagonal": mass.ndim == 1}
        warmup = blackjax.window_adaptation(self.algorithm, density, **options)
        (chain, tuned), _ = warmup.run(start_key, z, self.num_warmup)
        return chain, {name: tuned[name] for name in ("step_size", _MASS)}

    def refresh(self, key: Array, density: LogDensity, state: PyTree) -> PyTree:
        chain, tuned = state
        return self._start(key, density, _position(chain), tuned), tuned

    def step(self, key: Array, density: LogDensity, state: PyTree) -> tuple[PyTree, Position, Info]:
        chain, tuned = state
        chain, info = repeated(self._transition(density, tuned), key, chain, self.steps)
        return (chain, tuned), _position(chain), info

    def _made(self, density: LogDensity, tuned: dict[str, Array]) -> "SamplingAlgorithm":
        takes = _parameters(self.algorithm)
        given = {name: x for name, x in (self.parameters | tuned).items() if name in takes}
        if _MASS in takes and _MASS not in tuned:
            given[_MASS] = self._mass(density.size)
        if self.name in _ABOUT_A_GAUSSIAN:
            return self._about_a_gaussian(density, given)
        if self._takes_gradient:  # The statistics are sufficient, so there is no minibatch to draw.
            return self.algorithm(lambda z, _: jax.grad(density)(z), **given)
        return self.algorithm(density, **given)

    def _about_a_gaussian(
        self, density: LogDensity, given: dict[str, Array]
    ) -> "SamplingAlgorithm":
        field = _ABOUT_A_GAUSSIAN[self.name]
        mean = given.get("mean", 0.0) * jnp.ones(density.size)
        cov = np.asarray(given.get(field, 1.0), float)
        if cov.ndim < 2:
            cov = cov * np.eye(density.size)
        precision = np.linalg.inv(cov)

        def ratio(z: Position) -> Array:
            return density(z) + 0.5 * (z - mean) @ precision @ (z - mean)

        return self.algorithm(ratio, **given | {"mean": mean, field: jnp.asarray(cov)})

    def _start(
        self, key: Array, density: LogDensity, z: Position, tuned: dict[str, Array]
    ) -> PyTree:
        return jax.tree.map(jnp.asarray, self._made(density, tuned).init(z, key))

    def _transition(
        self, density: LogDensity, tuned: dict[str, Array]
    ) -> Callable[[Array, PyTree], tuple[PyTree, Info]]:
        kernel: Any = self._made(density, tuned)  # A stochastic-gradient `step` takes more.

        def transition(key: Array, chain: PyTree) -> tuple[PyTree, Info]:
            if self._takes_gradient:
                temperature = self.parameters.get("temperature", 1)
                return kernel.step(key, chain, None, self.parameters["step_size"], temperature), {}
            chain, found = kernel.step(key, chain)
            info = scalars(found)
            if "is_divergent" in info:
                info["diverging"] = info.pop("is_divergent")
            return chain, info

        return transition


def _position(chain: PyTree) -> Position:
    return getattr(chain, "position", chain)


def _checked_mass(given: object) -> Float[np.ndarray, "..."]:
    try:
        mass = np.asarray(1.0 if given is None else given, float)
    except (TypeError, ValueError):
        mass = np.array(np.nan)
    is_sound = mass.ndim <= 2 and np.isfinite(mass).all()
    if is_sound and mass.ndim == 2:
        is_symmetric = mass.shape == mass.T.shape and np.allclose(mass, mass.T)
        is_sound = is_symmetric and (np.linalg.eigvalsh(mass) > 0).all()
    elif is_sound:
        is_sound = (mass > 0).all()
    if not is_sound:
        raise InputError(
            f"{_MASS} must be a positive number, a vector of them, or a symmetric matrix that is "
            "positive definite"
        )
    return mass


@dataclass(frozen=True)
class _Variational(_Settings):
    def fit(self, key: Array, density: LogDensity, z: Position) -> PyTree:
        return self._improved(key, density, self._made(density).init(z), self.num_warmup)

    def refresh(self, key: Array, density: LogDensity, state: PyTree) -> PyTree:
        return self._improved(key, density, state, self.steps)

    def step(self, key: Array, density: LogDensity, state: PyTree) -> tuple[PyTree, Position, Info]:
        return state, self._made(density).sample(key, state, 1)[0], {}

    def _made(self, density: LogDensity) -> "VIAlgorithm":
        adam = import_module("optax").adam(learning_rate(self.num_warmup), b2=0.99)
        return self.algorithm(density, **{"optimizer": adam, "num_samples": 8} | self.parameters)

    def _improved(self, key: Array, density: LogDensity, state: PyTree, steps: int) -> PyTree:
        step = self._made(density).step
        return lax.fori_loop(0, steps, lambda i, x: step(random.fold_in(key, i), x)[0], state)


@dataclass(frozen=True)
class _Pathfinder(_Settings):
    def accepted(self) -> set[str]:
        _key, _density, _start, *names, _keywords = _parameters(self.algorithm.approximate)
        return set(names)

    def fit(self, key: Array, density: LogDensity, z: Position) -> PyTree:
        """A path that began near the mode would be too short to learn the curvature from."""
        start_key, key = random.split(key)
        start = z + random.uniform(start_key, z.shape, minval=-2, maxval=2)
        return self.algorithm.approximate(key, density, start, **self.parameters)[0]

    def refresh(self, key: Array, density: LogDensity, state: PyTree) -> PyTree:
        return self.fit(key, density, state.position)

    def step(self, key: Array, density: LogDensity, state: PyTree) -> tuple[PyTree, Position, Info]:
        return state, self.algorithm.sample(key, state, 1)[0][0], {"elbo": state.elbo}


class _Particles(NamedTuple):
    z: Float[Array, "n size"]  # of equal weight and in no order
    log_density: Float[Array, " n"]
    served: Array
    reached_posterior: Array


class _Tempering(NamedTuple):
    state: PyTree  # BlackJAX's
    stages: Array
    is_done: Array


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

    def is_spent(self, state: _Particles) -> Array:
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

    def step(
        self, key: Array, density: LogDensity, state: _Particles
    ) -> tuple[PyTree, Position, Info]:
        info = {"failed": ~state.reached_posterior}
        return state._replace(served=state.served + 1), state.z[state.served], info

    def _tempered(self, key: Array, density: LogDensity, start: PyTree) -> _Particles:
        def stage(now: _Tempering) -> _Tempering:
            kernel_key, step_key = random.split(random.fold_in(key, now.stages))
            smc = self._made(kernel_key, density, now.state.particles)
            heat = now.state.tempering_param
            if self._is_adaptive:
                moved, _ = smc.step(step_key, now.state)
            else:
                scheduled = ((now.stages + 1) / _FIXED_STAGES) ** 3
                moved, _ = smc.step(step_key, now.state, jnp.maximum(scheduled, heat).clip(0, 1))
            # A stage moves the particles at the last heat, so one more follows the full one.
            return _Tempering(moved, now.stages + 1, heat >= 1 - 1e-12)

        first = _Tempering(start, jnp.array(0), jnp.array(False))
        last = lax.while_loop(lambda now: ~now.is_done & (now.stages < _MAX_STAGES), stage, first)
        z = random.permutation(random.fold_in(key, _MAX_STAGES), last.state.particles)
        return _Particles(z, jax.vmap(density)(z), jnp.zeros((), int), last.is_done)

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
        }
        if self._is_adaptive:
            defaults["target_ess"] = 0.5
        given = {name: x for name, x in self.parameters.items() if name != "num_particles"}
        return self.algorithm(density.log_prior, density.log_likelihood, **defaults | given)


def _short_hmc(
    key: Array, state: PyTree, density: Density, step_size: Array, variances: Array
) -> PyTree:
    kernel = _blackjax().hmc.build_kernel()
    return kernel(key, state, density, step_size, variances, _LEAPFROG_STEPS)
