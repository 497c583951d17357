"""Informed Thompson sampling (Hao et al. 2023): learn from an expert's rewards and choices.

`__init__.pyi` lists every public name. Each is imported on first use, so that `ppl-its --help` does
not wait for JAX.
"""

import lazy_loader

from ppl_its._version import __version__ as __version__
from ppl_its.runtime import process as _process  # noqa: F401 (It must see every fork.)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
