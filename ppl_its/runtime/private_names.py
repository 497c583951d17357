"""The two things that JAX and NumPyro have no public way to tell. Each has a fallback."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpyro.primitives import Messenger


def jax_has_started() -> bool:
    """Whether JAX has started its threads. False if that cannot be told."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def active_handlers() -> "list[Messenger]":
    """NumPyro's effect handlers, the innermost first. Empty if they cannot be found."""
    return getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", [])[::-1]
