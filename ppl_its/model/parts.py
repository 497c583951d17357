"""A user's function in the model: calling it, and checking it before anything compiles."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from ppl_its.errors import InputError
from ppl_its.model import shapes
from ppl_its.model.parameters import RESERVED
from ppl_its.runtime import keys
from ppl_its.runtime.compiling import float64, tracing
from ppl_its.runtime.fingerprint import fingerprint

T = TypeVar("T")
_SIGNATURES = {
    "prior": "prior(dim)",
    "reward": "reward(value)",
    "choice": "choice(logits, offered)",
    "belief": "belief(theta)",
    "value": "value(theta, options)",
}


@dataclass(frozen=True)
class Part:
    """A user's function in one of the model's five roles."""

    role: str
    identity: Hashable  # see `keys.identity`
    function: Callable[..., Any] = field(compare=False, repr=False)
    sites: tuple[tuple[str, tuple[int, ...]], ...] = ()  # its parameters, with their shapes
    # The support of each entry, unless that moves with the argument or the parameters.
    support: Constraint | None = field(default=None, compare=False, repr=False)
    is_bounded: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.sites)

    def draw(self, *arguments: int | Array) -> tuple[dist.Distribution, dict[str, Array]]:
        """Sample its parameters. Returns the distribution, and the parameters by name."""
        with _Listener() as listener:
            try:
                fn = self.function(*arguments)
            except ValueError:
                # These two get a stand-in for their argument, which their distribution may refuse.
                if self.role not in ("reward", "choice") or len(listener.sites) < len(self.sites):
                    raise
                fn = dist.Normal()
        return fn, {name: message["value"] for name, message in listener.sites}

    def given(self, values: Mapping[str, Array], *arguments: int | Array) -> dist.Distribution:
        """Its distribution at known parameters. No handler outside sees any site."""
        own = {name: values[name] for name in self.names}
        with numpyro.handlers.block(), numpyro.handlers.substitute(data=own):
            fn = self.function(*arguments)
        return fn.to_event() if self.role in ("prior", "belief") else fn

    def on_shapes(self, check: Callable[[], T]) -> T:
        """Run a `check` that calls the function, with no numbers. Any failure is an InputError."""
        found = []
        try:
            with tracing:
                jax.eval_shape(lambda: found.append(check()))
        except InputError:
            raise
        except Exception as error:  # A user's code can raise anything.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self} failed when called as {_SIGNATURES[self.role]} with JAX arrays of any "
                f"leading shape: {type(error).__name__}: {reason}"
            ) from error
        return found[0]

    def __str__(self) -> str:
        return f"the {self.role} {name_of(self.function)}"


class _Listener(Messenger):
    """Notes each sample under the name that the part gave it, and hides the part's other sites."""

    def __enter__(self) -> "_Listener":
        self.sites: list[tuple[str, dict[str, Any]]] = []
        self.others: list[str] = []
        super().__enter__()
        return self

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample":
            self.sites.append((message["name"], message))
        elif message["type"] in ("deterministic", "param"):
            self.others.append(message["type"])
            message["stop"] = True


def name_of(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def digest_of(function: object) -> str | None:
    """None if there is no telling whether the function has changed."""
    try:
        return fingerprint(function)
    except InputError:
        return None


def stand_ins(role: str, size: int, value: float | Array, lead: tuple[int, ...] = ()) -> tuple:
    """Arguments for a part, filled with `value`. `size` is d, or for a choice K."""
    if role == "prior":
        return (size,)
    if role == "reward":
        return (value + jnp.zeros(lead),)
    if role == "belief":
        return (value + jnp.zeros(size),)
    return value + jnp.zeros((*lead, size)), jnp.ones((*lead, size), bool)


@float64
def checked_part(role: str, function: Callable[..., dist.Distribution], size: int = 0) -> Part:
    """Trace `function` on shapes alone, and raise an `InputError` if it is not a sound part."""
    part = Part(role, keys.identity(function), function)
    is_by_row = role in ("reward", "choice")
    lead = (size + 1, size + 2) if is_by_row else ()
    found = part.on_shapes(lambda: _traced(part, size, lead))
    if is_by_row and found.sites != part.on_shapes(lambda: _traced(part, size, ())).sites:
        raise InputError(
            f"{part} has parameters whose names or shapes change with the number of rows; they are "
            "drawn once, so give each a fixed shape"
        )
    return found


def traced_call(part: Part, *arguments: object) -> tuple[Any, list[tuple[str, dict[str, Any]]]]:
    """What the function returns, and the sites that it samples."""
    key = jax.random.key(0)
    with numpyro.handlers.block(), numpyro.handlers.seed(rng_seed=key), _Listener() as seen:
        result = part.function(*arguments)
    if "param" in seen.others:
        raise InputError(f"{part} calls numpyro.param; give the parameter a prior and sample it")
    return result, seen.sites


def _traced(part: Part, size: int, lead: tuple[int, ...]) -> Part:
    fn, sites = traced_call(part, *stand_ins(part.role, size, 0.5, lead))
    _check_sites(part, sites)
    _check_result(part, fn, size, lead)
    support = shapes.entry_support(fn)
    moves = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(support))
    return replace(
        part,
        sites=tuple((name, np.shape(message["value"])) for name, message in sites),
        support=None if moves else support,
        is_bounded=shapes.is_bounded(fn),
    )


def _check_sites(part: Part, sites: list[tuple[str, dict[str, Any]]]) -> None:
    names = [name for name, _ in sites]
    for name, message in sites:
        if re.sub(r"_\d+$", "", name) in RESERVED:
            raise InputError(f"{part} has a site {name!r}, a name that the model uses; rename it")
        if names.count(name) > 1:
            raise InputError(f"{part} has two sites named {name!r}; rename one")
        if message["is_observed"]:
            raise InputError(
                f"{part} observes data or adds a factor at {name!r}, so no world could be drawn "
                "from it; put that in the distribution that it returns, or pass a whole model="
            )
        if message["fn"].support.is_discrete:
            raise InputError(
                f"{part} has the discrete parameter {name!r}, which the samplers cannot move; "
                "sum it out, as a mixture distribution does"
            )


def _check_result(part: Part, fn: object, size: int, lead: tuple[int, ...]) -> None:
    if not isinstance(fn, dist.Distribution):
        raise InputError(f"{part} must return a NumPyro distribution, not {type(fn).__name__}")
    if part.role == "reward":
        _check_rows(part, fn, lead, argument=lead)
        _check_mean(part, fn)
    elif part.role == "choice":
        _check_rows(part, fn, lead, argument=(*lead, size))
        _check_options(part, fn, size)
    else:
        _check_over_theta(part, fn, size)
    jax.eval_shape(fn.sample, jax.random.key(0))


def _check_over_theta(part: Part, fn: dist.Distribution, dim: int) -> None:
    if fn.shape() != (dim,):
        raise InputError(
            f"{part} returns a distribution of shape {fn.shape()}, but theta has shape "
            f"({dim},); end it with .expand([dim]).to_event(1)"
        )
    if fn.support.is_discrete or shapes.entry_support(fn).event_dim:
        raise InputError(
            f"{part} has the support {fn.support}; each entry must be continuous, on the "
            "whole line or between bounds of its own"
        )


def _check_rows(
    part: Part, fn: dist.Distribution, lead: tuple[int, ...], argument: tuple[int, ...]
) -> None:
    if fn.batch_shape != lead or fn.event_shape:
        raise InputError(
            f"{part} returns a distribution of batch shape {fn.batch_shape} and event shape "
            f"{fn.event_shape} for an argument of shape {argument}; it needs the batch shape "
            f"{lead}, with one number for each row"
        )


def _check_options(part: Part, fn: dist.Distribution, count: int) -> None:
    if not fn.support.is_discrete or getattr(fn.support, "upper_bound", count - 1) != count - 1:
        raise InputError(
            f"{part} must return a distribution over the indices of its {count} options, such "
            "as a Categorical with their shape"
        )


def _check_mean(part: Part, fn: dist.Distribution) -> None:
    try:
        _ = fn.mean
    except NotImplementedError:
        raise InputError(
            f"{part} returns a {type(fn).__name__}, whose mean NumPyro cannot give. An arm's "
            "value is its mean reward, so return a subclass with a `mean` property"
        ) from None
