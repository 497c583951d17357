"""Grid-TS (Section 6.4): the posterior by brute force, on a grid that follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import when
from ppl_its.runtime.mapping import computed
from ppl_its.samplers import lattice
from ppl_its.samplers.conjugate import require_conditional
from ppl_its.samplers.contract import Info, Stats
from ppl_its.samplers.grid_layouts import OverBelief, OverTheta, errors_are_proportional
from ppl_its.samplers.lattice import Box, Masses

MAX_DIM = 3
MAX_EDGE_MASS = 1e-3
MAX_UNRESOLVED_MASS = 0.01
_MAX_UNRESOLVED_ONLINE = 0.05
# Nodes along each axis for d = 1, 2 and 3.
_POINTS = (1024, 192, 56)
_ONLINE_POINTS = (256, 36, 32)
_MAX_NODES = 2e7
_MAX_WORK = 4e9
_MAX_LAYINGS = 25
# A new grid is laid until it has this little at its edge, and kept until it has ten times as much.
_EDGE_WHEN_LAID = 2e-5
# It is laid until its cells would shrink by less than this in log volume.
_SHRINKAGE = 0.3
# It is kept until the mass that it misplaces has doubled, and has reached this.
_HARMLESS = 0.002

Layout: TypeAlias = OverBelief | OverTheta
T = TypeVar("T")


class GridState(NamedTuple):
    box: Box
    tables: PyTree  # the layout's, of the choices' likelihood
    masses: Masses
    edge_mass: Array
    unresolved_mass: Array
    unresolved_when_laid: Array
    fingerprint: Array
    choices_fingerprint: Array


class _Laying(NamedTuple):
    next_box: Box
    laid: GridState | None  # on the box before it
    goes_on: Array
    attempts: Array


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Independent draws from Eq. 3.1 on a grid (Section 6.4), for d ≤ 3 and known competence.

    It measures its own error, and warns if that is too large.

    Args:
        points: nodes on each axis. By default 1024, 192 or 56 for d = 1, 2 or 3; fewer online.
    """

    points: int | None = None
    name: ClassVar[str] = "grid"
    approximate: ClassVar[bool] = False
    independent: ClassVar[bool] = True
    _DEFAULT_POINTS: ClassVar[tuple[int, ...]] = _POINTS

    def __post_init__(self) -> None:
        if self.points is not None:
            checks.integer(self.points, "points", 16)

    def check(self, evidence: Target) -> None:
        if evidence.dim > MAX_DIM:
            raise SamplerError(
                f"'grid' serves at most {MAX_DIM} dimensions, and θ has {evidence.dim}; "
                "use 'nuts' or 'exact'"
            )
        evidence = require_conditional(self.name, evidence)
        points = self._layout(evidence).points
        nodes = points**evidence.dim
        stored = (1 + evidence.choices.num_experts) * max(nodes, points**2)
        work = nodes * (evidence.choices.counts.size + evidence.rewards.num_rows)
        if stored > _MAX_NODES or work > _MAX_WORK:
            raise SamplerError(
                f"'grid' cannot afford {nodes:,} nodes for this many experts and distinct rows; "
                "use 'nuts', or a Grid with fewer points"
            )
        _require_proportional(evidence)

    def init(self, key: Array, evidence: Evidence) -> GridState:
        # The first draw lays the grid, so that laying is compiled once and not twice.
        return _blank(lambda: _lay(self._layout(evidence), evidence))

    def draw(
        self, key: Array, state: GridState, evidence: Evidence
    ) -> tuple[Sample, GridState, Info]:
        layout = self._layout(evidence)
        fingerprint = evidence.fingerprint()
        state, stale = self._follow(layout, state, evidence)
        state = when(stale, lambda _: _lay(layout, evidence), state)
        state = state._replace(fingerprint=fingerprint, choices_fingerprint=_of_choices(evidence))

        def pick() -> tuple[Array, Array]:
            return layout.draw(key, state.box, state.tables, state.masses, evidence.conditional())

        theta, belief = fused(pick, _is_fusable(layout, evidence))()
        usable = jnp.isfinite(state.edge_mass)
        if evidence.choices.num_experts > 1:
            usable &= errors_are_proportional(evidence)
        info = {"edge_mass": state.edge_mass, "unresolved_mass": state.unresolved_mass}
        sample = {"theta": jnp.where(usable, theta, jnp.nan), "belief": belief}
        return sample, state, {**info, "failed": ~usable | self._is_too_rough(state)}

    def online(self) -> "Grid":
        return OnlineGrid(points=self.points)

    def summarise(self, stats: Stats) -> dict[str, float]:
        return {name: float(np.max(stats[name])) for name in ("edge_mass", "unresolved_mass")}

    def diagnose(self, stats: Stats) -> list[str]:
        edge, unresolved = self.summarise(stats).values()
        problems = []
        if edge > MAX_EDGE_MASS:
            problems.append(
                f"{edge:.1%} of the mass lies at the grid's edge, so more may lie beyond it. "
                "Use sampler='nuts'."
            )
        if unresolved > MAX_UNRESOLVED_MASS:
            problems.append(
                f"The posterior is too sharp for the grid's cells, which misplace about "
                f"{unresolved:.1%} of its mass. Give Grid more points, or use sampler='exact' "
                "or 'elliptical'."
            )
        return problems

    def _follow(
        self, layout: Layout, state: GridState, evidence: Evidence
    ) -> tuple[GridState, Array]:
        """The state on the same nodes, and whether new ones are needed."""
        return state, jnp.any(evidence.fingerprint() != state.fingerprint)

    def _is_too_rough(self, state: GridState) -> Array:
        # `diagnose` has better words for it than the count of failed solves has.
        return jnp.array(False)

    def _layout(self, evidence: Evidence) -> Layout:
        points = self.points or self._DEFAULT_POINTS[evidence.dim - 1]
        collapses = evidence.choices.num_experts <= 1 and evidence.model.family.is_conjugate
        return OverBelief(points) if collapses else OverTheta(points)


@dataclass(frozen=True, kw_only=True)
class OnlineGrid(Grid):
    """A coarser grid, on which a draw counts as `failed` where a twentieth of the mass is amiss."""

    _DEFAULT_POINTS: ClassVar[tuple[int, ...]] = _ONLINE_POINTS

    def _follow(
        self, layout: Layout, state: GridState, evidence: Evidence
    ) -> tuple[GridState, Array]:
        weigh = fused(partial(_weighed, layout), _is_fusable(layout, evidence))
        masses, edge, unresolved = weigh(state.box, state.tables, evidence)
        fits = jnp.all(_of_choices(evidence) == state.choices_fingerprint)
        fits &= edge < 10 * _EDGE_WHEN_LAID
        fits &= unresolved < jnp.maximum(2 * state.unresolved_when_laid, _HARMLESS)
        return state._replace(masses=masses, edge_mass=edge, unresolved_mass=unresolved), ~fits

    def _is_too_rough(self, state: GridState) -> Array:
        return (state.edge_mass > MAX_EDGE_MASS) | (state.unresolved_mass > _MAX_UNRESOLVED_ONLINE)


def theta_density(evidence: Target) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """θ's two entries and its posterior density, as three meshes for a contour plot.

    The meshes lie along the posterior's own axes, so they are not parallel to θ's.
    """
    Grid().check(evidence)
    if evidence.dim != 2:
        raise SamplerError(f"a contour plot needs 2 dimensions, and θ has {evidence.dim}")
    nodes, density = computed(_density, _POINTS[1], evidence)
    return nodes[..., 0], nodes[..., 1], density


def _density(points: int, evidence: Evidence) -> tuple[Array, Array]:
    layout = OverTheta(points)
    state = _lay(layout, evidence)
    box = state.box
    cell = jnp.abs(jnp.linalg.det(box.basis)) * box.step[0].prod()
    return box.nodes(0, points), state.masses.nodes[0] / cell


def _lay(layout: Layout, evidence: Evidence) -> GridState:
    """Start at the mode, then move the box to the mass that it finds: greed fools the curvature."""
    setting: PyTree  # Each layout has its own kind.
    box, setting = layout.start(evidence)

    def attempt(now: _Laying) -> _Laying:
        box = now.next_box
        tables = layout.tabulate(box, setting, evidence.conditional())
        masses, edge, unresolved = _weighed(layout, box, tables, evidence)
        laid = GridState(
            box,
            tables,
            masses,
            edge_mass=edge,
            unresolved_mass=unresolved,
            unresolved_when_laid=unresolved,
            fingerprint=evidence.fingerprint(),
            choices_fingerprint=_of_choices(evidence),
        )
        tighter, gain = _tightened(layout, box, setting, masses)
        wider = layout.aligned(box.widened(layout.points), setting)
        spills = edge > _EDGE_WHEN_LAID
        box = jax.tree.map(lambda a, b: jnp.where(spills, a, b), wider, tighter)
        return _Laying(box, laid, spills | (gain > _SHRINKAGE), now.attempts + 1)

    first = _Laying(box, None, jnp.array(True), jnp.array(0))
    first = first._replace(laid=_blank(lambda: attempt(first).laid))
    last = lax.while_loop(lambda now: now.goes_on & (now.attempts < _MAX_LAYINGS), attempt, first)
    return cast(GridState, last.laid)


def _tightened(layout: Layout, box: Box, setting: PyTree, masses: Masses) -> tuple[Box, Array]:
    """A box that just covers the masses, and how much smaller its cells are in log volume."""
    ticks = box.ticks(layout.points)
    turn = layout.turn(lattice.covariance(masses.nodes[0], ticks[0]))
    low, step = jax.vmap(lattice.covering, (0, 0, None))(masses.nodes, ticks, jnp.linalg.inv(turn))
    tighter = layout.aligned(Box(box.origin, box.basis @ turn, low, step), setting)
    gain = jnp.log(box.step / tighter.step).sum(-1).max() - jnp.linalg.slogdet(turn).logabsdet
    return tighter, gain


def _weighed(
    layout: Layout, box: Box, tables: PyTree, evidence: Evidence
) -> tuple[Masses, Array, Array]:
    """The masses at the nodes, the mass at the edge, and the mass that the cells misplace."""
    nodes = layout.weigh(box, tables, evidence.conditional())
    masses = Masses(nodes, jax.vmap(lattice.marginals)(nodes))
    edge = jax.vmap(lattice.edge_mass)(masses.marginals).max()
    return masses, edge, jax.vmap(lattice.unresolved_mass)(nodes).max()


def _blank(function: Callable[[], T]) -> T:
    """The shape of `function()`, filled with NaN, which equals no fingerprint."""
    return jax.tree.map(
        lambda x: jnp.full(x.shape, jnp.nan if x.dtype == float else 0, x.dtype),
        jax.eval_shape(function),
    )


def _of_choices(evidence: Evidence) -> Array:
    """Numbers that change with whatever the tables depend on."""
    return jnp.concatenate([evidence.fingerprint()[1:], evidence.fixed.beta, evidence.fixed.lam])


def _is_fusable(layout: Layout, evidence: Evidence) -> bool:
    return isinstance(layout, OverBelief) and evidence.dim < MAX_DIM


def _require_proportional(evidence: Evidence) -> None:
    """Where only the shapes are known this passes, and `draw` gives NaN instead."""
    abstract = jax.ShapeDtypeStruct | jax.core.Tracer
    is_abstract = any(isinstance(x, abstract) for x in jax.tree.leaves(evidence))
    if evidence.choices.num_experts < 2 or is_abstract:
        return
    if not computed(_proportional, None, evidence):
        raise SamplerError(
            "'grid' needs the experts' belief_cov to be multiples of one another; "
            "use 'nuts' or 'exact'"
        )


def _proportional(_: None, evidence: Evidence) -> Array:
    return errors_are_proportional(evidence)
