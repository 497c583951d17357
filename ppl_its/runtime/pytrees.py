"""Our classes and NumPyro's distributions as pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
from jaxtyping import PyTree
from numpyro.distributions import Distribution

from ppl_its.runtime.diagonal import Diagonal

T = TypeVar("T")


def static() -> Any:
    """Mark a field of a `pytree` as a part of its shape, and not an array."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that `jit`, `vmap` and `scan` accept."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


jax.tree_util.register_dataclass(Diagonal)  # Not in its own file, which must not import JAX.


@pytree
class Ordered:
    """A distribution, taken apart so that its leaves have the same order in every process.

    NumPyro takes that order from a set of names. A program with a distribution among its arguments
    would then differ from one process to the next, and so would a digest of the distribution.
    """

    fields: dict[str, PyTree]  # JAX flattens a dict in the order of its keys.
    kind: type[Distribution] = static()
    settings: tuple[tuple[str, object], ...] = static()

    def distribution(self) -> Distribution:
        fields = jax.tree.map(
            lambda x: x.distribution() if isinstance(x, Ordered) else x,
            self.fields,
            is_leaf=lambda x: isinstance(x, Ordered),
        )
        return self.kind.tree_unflatten(
            tuple(map(dict(self.settings).get, self.kind.gather_pytree_aux_fields())),
            tuple(map(fields.get, self.kind.gather_pytree_data_fields())),
        )


def ordered(distribution: Distribution) -> Ordered:
    kind = type(distribution)
    children, settings = distribution.tree_flatten()
    fields = jax.tree.map(
        lambda x: ordered(x) if isinstance(x, Distribution) else x,
        dict(zip(kind.gather_pytree_data_fields(), children, strict=True)),
        is_leaf=lambda x: isinstance(x, Distribution),
    )
    named = zip(kind.gather_pytree_aux_fields(), settings, strict=True)
    return Ordered(fields, kind, tuple(sorted(named)))
