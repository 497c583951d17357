"""The samplers that have a name."""

from ppl_its.errors import InputError
from ppl_its.samplers.bootstrap import Bootstrap
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.elliptical import Elliptical
from ppl_its.samplers.exact import Exact
from ppl_its.samplers.grid import Grid
from ppl_its.samplers.laplace import Laplace
from ppl_its.samplers.nuts import NUTS
from ppl_its.samplers.variational import Variational

_KINDS = (NUTS, Bootstrap, Grid, Exact, Laplace, Variational, Elliptical)
CLASSES: dict[str, type] = {kind.__name__.lower(): kind for kind in _KINDS}


def built_in(name: str) -> type:
    """The class of the sampler called `name`."""
    if name not in CLASSES:
        raise InputError(f"unknown sampler {name!r}; choose from {', '.join(CLASSES)}")
    return CLASSES[name]


def resolve(sampler: object) -> Adapter:
    """A name or a user's object, as the rest of the package uses it."""
    if isinstance(sampler, Adapter):
        return sampler
    if isinstance(sampler, str):
        return Adapter(built_in(sampler)())
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise InputError(
            "a sampler is a name, or an object (not a class) with the methods init(key, evidence) "
            f"and draw(key, state, evidence); got {sampler!r}"
        )
    return Adapter(sampler)
