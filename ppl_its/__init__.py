"""Informed Thompson sampling (Hao et al. 2023): learn from an expert's rewards and choices.

Every public name is listed here. Each is imported on first use, so that `ppl-its --help` does not
wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_its._version import __version__ as __version__

if TYPE_CHECKING:
    from ppl_its.errors import InferenceWarning, InputError, SamplerError
    from ppl_its.problem import Bandit, Demonstrations, Expert, History, per_arm_features

_MODULES = {
    "errors": ["InferenceWarning", "InputError", "SamplerError"],
    "problem": ["Bandit", "Demonstrations", "Expert", "History", "per_arm_features"],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
