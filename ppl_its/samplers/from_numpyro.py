"""NumPyro's kernels and autoguides as samplers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax, random
from jaxtyping import PyTree
from numpyro.infer import ELBO, HMC, SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.ensemble import EnsembleSampler
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.sa import SAState
from numpyro.infer.svi import SVIState

from ppl_its.errors import InputError
from ppl_its.inference.target import check_coordinates
from ppl_its.problem import checks
from ppl_its.samplers.contract import Info, Sampler
from ppl_its.samplers.moves import Position
from ppl_its.samplers.outside import Algorithm, LogDensity, Outside, learning_rate, repeated

# A kernel's statistics, by our names for them.
_STATISTICS = {"acceptance_rate": "accept_prob", "diverging": "diverging"}


def from_numpyro(
    kind: type,
    *,
    coordinates: str = "model",
    steps: int | None = None,
    num_warmup: int | None = None,
    **options: object,
) -> Sampler:
    """A sampler from the class of a NumPyro kernel, such as `BarkerMH`, or of an autoguide.

    Args:
        coordinates: "model" for the model's own unconstrained sites, or "whitened" for our frame.
        steps: a kernel's transitions for each draw: 1 for HMC and NUTS, and else 20. For a guide,
            the gradient steps after new data arrive: 20.
        num_warmup: a kernel's transitions that tune it, 500; or a guide's gradient steps, 3000.
        options: for the class. A guide also takes SVI's `optim` and `loss`, which are by default
            Adam with a falling rate, and the ELBO from 8 particles.
    """
    if not (isinstance(kind, type) and issubclass(kind, MCMCKernel | AutoGuide)):
        raise InputError(
            "from_numpyro takes the class of a kernel or an autoguide, such as "
            f"numpyro.infer.BarkerMH, with its options as keywords; got {kind!r}"
        )
    is_guide = issubclass(kind, AutoGuide)
    if steps is None:
        steps = 1 if issubclass(kind, HMC) else 20
    if num_warmup is None:
        num_warmup = 3000 if is_guide else 500
    steps = checks.integer(steps, "steps")
    num_warmup = checks.integer(num_warmup, "num_warmup", 1 if is_guide else 0)
    algorithm: Algorithm = _Kernel(kind, options, steps, num_warmup)
    if is_guide:
        optim = options.pop("optim", None)
        loss = options.pop("loss", None)
        algorithm = _AutoGuide(kind, options, steps, num_warmup, optim, loss)
    density_argument = "model" if is_guide else "potential_fn"
    try:
        inspect.signature(kind).bind(**{density_argument: None}, **options)
    except TypeError as error:
        raise InputError(
            f"{kind.__name__} cannot be made from a density and these options: {error}"
        ) from None
    return Outside(algorithm, f"numpyro.{kind.__name__}", check_coordinates(coordinates), is_guide)


@dataclass(frozen=True)
class _Kernel(Algorithm):
    kind: type
    options: dict[str, object]
    steps: int
    num_warmup: int

    def fit(self, key: Array, density: LogDensity, z: Array) -> PyTree:
        walkers_key, start_key, _ = random.split(key, 3)
        if issubclass(self.kind, EnsembleSampler):
            walkers = 2 * max(8, 2 * density.size)
            z = z + random.normal(walkers_key, (walkers, density.size))
        kernel, state = self._started(start_key, density, z)
        return lax.fori_loop(0, self.num_warmup, lambda _, x: kernel.sample(x, (), {}), state)

    def refresh(self, key: Array, density: LogDensity, state: PyTree) -> PyTree:
        """A new start at the same point computes whatever the kernel keeps of the density."""
        if isinstance(state, SAState):  # It keeps a whole cloud of points.
            energies = -jax.vmap(density)(state.adapt_state.zs)
            cloud = state.adapt_state._replace(pes=energies)
            return state._replace(potential_energy=-density(state.z), adapt_state=cloud)
        _, fresh = self._started(key, density, self._position(density, state))
        learned = {"i", "adapt_state", "inner_state"} & set(state._fields)
        return fresh._replace(**{name: getattr(state, name) for name in learned})

    def step(self, key: Array, density: LogDensity, state: PyTree) -> tuple[PyTree, Array, Info]:
        with density.standing_in():
            kernel, _ = self._started(key, density, self._position(density, state))

        def transition(_: Array, state: PyTree) -> tuple[PyTree, Info]:
            state = kernel.sample(state, (), {})
            fields = state._asdict()
            return state, {
                ours: fields[name] for ours, name in _STATISTICS.items() if name in fields
            }

        state, info = repeated(transition, key, state, self.steps)
        # An ensemble's draw is its first walker.
        return state, self._position(density, state).reshape(-1, density.size)[0], info

    def _made(self, density: LogDensity) -> MCMCKernel:
        return self.kind(potential_fn=lambda z: -density(z), **self.options)

    def _position(self, density: LogDensity, state: PyTree) -> Array:
        return getattr(state, self._made(density).sample_field)

    def _started(self, key: Array, density: LogDensity, z: Array) -> tuple[MCMCKernel, PyTree]:
        """A kernel can `sample` only after its `init`."""
        kernel = self._made(density)
        return kernel, kernel.init(random.split(key, z.shape[:-1]), self.num_warmup, z, (), {})


@dataclass(frozen=True)
class _AutoGuide(Algorithm):
    kind: type
    options: dict[str, object]
    steps: int
    num_warmup: int
    optim: object  # NumPyro's or Optax's
    loss: ELBO | None

    def fit(self, key: Array, density: LogDensity, z: Position) -> SVIState:
        svi, state = self._started(key, density, z)
        return _improved(svi, state, self.num_warmup)

    def refresh(self, key: Array, density: LogDensity, state: SVIState) -> SVIState:
        svi, _ = self._started(key, density, jnp.zeros(density.size))
        return _improved(svi, state, self.steps)

    def step(
        self, key: Array, density: LogDensity, state: SVIState
    ) -> tuple[SVIState, Position, Info]:
        svi, _ = self._started(key, density, jnp.zeros(density.size))
        return state, svi.guide.sample_posterior(key, svi.get_params(state))["z"], {}

    def _started(self, key: Array, density: LogDensity, z: Position) -> tuple[SVI, SVIState]:
        start = init_to_value(values={"z": z})
        model = _as_model(density)
        svi = SVI(
            model,
            self.kind(model, **{"init_loc_fn": start} | self.options),
            self.optim or numpyro.optim.Adam(learning_rate(self.num_warmup), b2=0.99),
            self.loss or Trace_ELBO(num_particles=8),
        )
        with density.standing_in():
            return svi, svi.init(key)


def _as_model(density: LogDensity) -> Callable[[], None]:
    def model() -> None:
        flat = dist.Normal().expand([density.size]).to_event(1).mask(False)
        numpyro.factor("density", density(numpyro.sample("z", flat)))

    return model


def _improved(svi: SVI, state: SVIState, steps: int) -> SVIState:
    return lax.fori_loop(0, steps, lambda _, state: svi.stable_update(state)[0], state)
