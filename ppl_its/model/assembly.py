"""From a `Bandit` and its `Expert`s to the `ModelSpec` that the model runs on."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import gammaincinv

from ppl_its.errors import InputError
from ppl_its.model import priors, shapes
from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import Part, checked_part
from ppl_its.model.prior_quantiles import LEVELS, PriorQuantiles, prior_quantiles
from ppl_its.model.rewards import family_of
from ppl_its.model.spec import Cohort, ModelSpec
from ppl_its.problem import Bandit, Expert, limits
from ppl_its.problem.checks import is_prior
from ppl_its.problem.expert import groups_of
from ppl_its.problem.serialising import describe
from ppl_its.runtime.compiling import float64, tracing
from ppl_its.runtime.diagonal import Diagonal, compact, dense
from ppl_its.runtime.ordering import ordered

# A parameter's prior if the user gave one, its middle, and its rough sd.
Site = tuple[Any, Any, Any]
_STANDARD: Site = (None, 0.0, 1.0)


@float64
def build_model(
    bandit: Bandit,
    experts: Sequence[Expert],
    lengths: Sequence[int],
    width: int,
    *,
    some_withheld: bool = False,
    num_tasks: int = 0,
) -> ModelSpec:
    """The model, with `option_variances` still to be filled in.

    `lengths` counts each expert's decisions, and `width` a decision's options. `some_withheld` says
    that not all of those were on offer. `num_tasks` is 0 for a log of one task.
    """
    with tracing:
        return _Builder(bandit, experts, width, some_withheld, num_tasks).model(lengths)


def follows_prior(expert: Expert) -> bool:
    """Whether the belief's error has the shape and the scale of θ's prior."""
    return expert.belief_cov is None and expert.belief is None and not isinstance(expert.lam, float)


class _Builder:
    def __init__(
        self,
        bandit: Bandit,
        experts: Sequence[Expert],
        width: int,
        some_withheld: bool,
        num_tasks: int,
    ) -> None:
        self.num_tasks = num_tasks
        self.has_habits = bool(num_tasks) and any(x.habit != 0 for x in experts)
        self.bandit, self.experts, self.width, dim = bandit, experts, width, bandit.dim
        # Every part is checked before anything is compiled to measure one.
        self.family = family_of(bandit.reward, costs=bandit.costs)
        self.prior = None if bandit.prior is None else checked_part("prior", bandit.prior, dim)
        functions = {
            (role, id(function)): function
            for expert in experts
            for role in ("choice", "belief")
            if (function := getattr(expert, role)) is not None
        }
        self.sizes = {"prior": dim, "reward": 0, "choice": width, "belief": dim}
        self.parts = {k: checked_part(k[0], x, self.sizes[k[0]]) for k, x in functions.items()}
        _require_distinct_names([self.prior, self.family.part, *self.parts.values()], self.family)

        self.quantiles: dict[Part, PriorQuantiles] = {}
        self.mean = np.zeros(dim) if is_prior(bandit.prior_mean) else bandit.prior_mean
        self.root = _root(bandit.prior_cov)
        if self.prior is not None:
            found = self.measure(self.prior, 0.0)
            self.mean, self.root = found.location, found.root
        self.level = self.typical_value()
        for part in self.parts.values():
            found = self.measure(part, self.mean if part.role == "belief" else 0.0)
            if some_withheld and not found.leak < 1e-9:
                raise InputError(
                    f"{part} can take an option that is not on offer; give those a chance of 0, as "
                    "jax.nn.softmax(logits, where=offered) does"
                )

    def measure(self, part: Part, typical: Any) -> PriorQuantiles:
        self.quantiles[part] = prior_quantiles(part, self.sizes[part.role], typical)
        return self.quantiles[part]

    def part(self, expert: Expert, role: str) -> Part | None:
        return self.parts.get((role, id(getattr(expert, role))))

    def typical_value(self) -> float:
        bandit = self.bandit
        if self.prior is None and is_prior(bandit.prior_mean):
            return 0.0 if _is_traced(bandit.prior_mean) else float(median_of(bandit.prior_mean))
        if bandit.actions is not None:
            return float((bandit.actions @ self.mean).mean())
        # Changing features are unknown, but the entries that carry the level have a prior mean.
        return float(self.mean[self.mean != 0].mean()) if self.mean.any() else 0.0

    def model(self, lengths: Sequence[int]) -> ModelSpec:
        bandit, experts, dim = self.bandit, self.experts, self.bandit.dim
        root, roots = self.root, [self.belief_root(expert) for expert in experts]
        if all(isinstance(x, Diagonal) for x in (root, *roots)):
            stack: Any = Diagonal(np.reshape([x.entries for x in roots], (-1, dim)))
        else:
            cells, advice = len(roots) * dim**2, "pool experts into groups, or use fewer features"
            limits.within(cells, limits.MAX_CELLS // 4, "experts × features²", advice)
            root, stack = dense(root), np.reshape(list(map(dense, roots)), (-1, dim, dim))
        pairs = zip(experts, lengths, strict=True)
        is_long = np.array([x.lapse is None and n >= priors.LONG_LOG for x, n in pairs], bool)
        if self.num_tasks:  # A long record shows a logger who never looks by a low β.
            is_long[:] = False
        biases, loading = _biases(experts)
        numbers: dict[str, Any] = {
            name: np.array([_number(getattr(expert, name), 1.0) for expert in experts])
            for name in ("beta", "lam", "lapse")
        }
        numbers |= {
            "noise_sd": np.array(_number(bandit.noise_sd, 1.0)),
            "prior_mean": np.zeros(()),
            "prior_scale": np.array(_number(bandit.prior_scale, 1.0)),
            "bias": np.array([_number(bias, 1.0) for bias in biases]),
            "level": np.array(self.level),
        }
        arrays: dict[str, Any] = {
            "prior_mean": self.mean,
            "prior_root": root,
            "prior_whitener": _inverse(root),
            "belief_root": stack,
            "belief_whitener": _inverse(stack),
            "has_long_log": is_long,
            "follows_prior": np.array([follows_prior(expert) for expert in experts], bool),
            "trust": np.array([expert.trust for expert in experts]),
            "loading": loading,
            "option_variances": np.zeros((len(experts), 3)),
        }
        if any(x.lean is not None for x in experts):
            arrays["lean"] = np.array(
                [np.zeros(dim) if x.lean is None else x.lean for x in experts]
            )
        numbers |= {"own": {}, "personal": {}}
        if self.num_tasks:
            numbers["own"]["common_share"] = np.array(_number(bandit.common_share, 0.5))
        if self.has_habits:
            numbers["personal"]["habit"] = np.array([_number(x.habit, 1.0) for x in experts])
        groups: list[Any] = [
            ({} if isinstance(x, float) else {"bias": _site(x)}, {}) for x in biases
        ]
        return ModelSpec(
            **arrays,
            fixed=Parameters(**numbers),
            shared=self.shared(),
            groups=_cohorts("group", groups),
            experts=_cohorts("expert", [self.expert(x, bool(is_long.any())) for x in experts]),
            prior=self.prior,
            family=self.family,
            width=self.width,
            num_tasks=self.num_tasks,
            has_habits=self.has_habits,
        )

    def belief_root(self, expert: Expert) -> Any:
        """(d, d): the root of the belief's error covariance at λ = 1 and a prior scale of 1."""
        cov, dim = expert.belief_cov, self.bandit.dim
        if (part := self.part(expert, "belief")) is not None:
            return Diagonal(np.linalg.norm(self.quantiles[part].root, axis=1))
        if cov is None:
            return self.root if follows_prior(expert) else Diagonal(np.ones(dim))
        return _root(cov if cov.ndim == 2 else Diagonal(np.broadcast_to(cov, dim)))

    def shared(self) -> Cohort:
        names = ["noise_sd"] * self.family.has_noise
        names += ["prior_mean", "prior_scale"] * (self.prior is None)
        sites = {k: _site(x) for k in names if is_prior(x := getattr(self.bandit, k))}
        sites |= dict.fromkeys(self.family.sites, _STANDARD)
        if self.family.part is not None:
            self.measure(self.family.part, self.level)
        sites |= self.own(self.prior) | self.own(self.family.part)
        if sum(expert.bias is None for expert in self.experts) > 1:
            sites["population"] = (None, np.zeros(3), np.ones(3))
        if (
            self.num_tasks
            and self.prior is None
            and not isinstance(self.bandit.common_share, float)
        ):
            sites["common_share"] = _site(self.bandit.common_share)
        if self.num_tasks and "prior_mean" in sites:
            sites["level_spread"] = _STANDARD
        return _cohort("problem", (), _columns(sites), {})

    def expert(self, expert: Expert, any_long: bool) -> tuple[dict[str, Site], dict[str, Any]]:
        choice, belief = self.part(expert, "choice"), self.part(expert, "belief")
        pooled, is_long = expert.bias is None, expert.lapse is None and any_long
        defaults = {
            "beta": _STANDARD if pooled else (None, *_GAMMA),
            # Whatever the trust, both of its modes must be within a jump's reach.
            "lam": _STANDARD if pooled else (None, 1.5, 1.5),
            "lapse": (None, priors.LAPSE_LOGITS[0], priors.LAPSE_UNIT) if is_long else _STANDARD,
        }
        if belief is not None:
            del defaults["lam"]
        if self.has_habits:
            defaults["habit"] = _STANDARD
        sites = {
            name: default if value is None else _site(value)
            for name, default in defaults.items()
            if (value := getattr(expert, name)) is None or is_prior(value)
        }
        is_unknown = expert.beta is None and expert.lam is None and belief is None
        if self.num_tasks and is_unknown:  # They may be contrary.
            del sites["beta"], sites["lam"]
            sites |= {"signal": _STANDARD, "surplus": _STANDARD}
        form = {
            "choice": choice,
            "belief": belief,
            "lapses": expert.lapses,
            "pooled": pooled,
            "has_long_logs": is_long,
        }
        return sites | self.own(choice) | self.own(belief), form

    def own(self, part: Part | None) -> dict[str, Site]:
        if part is None:
            return {}
        found = self.quantiles[part]
        return {name: (None, found.centres[name], found.spreads[name]) for name in part.names}


def _root(cov: Any) -> Any:
    cov = compact(cov)
    return Diagonal(np.sqrt(cov.entries)) if isinstance(cov, Diagonal) else np.linalg.cholesky(cov)


def _inverse(root: Any) -> Any:
    return Diagonal(1 / root.entries) if isinstance(root, Diagonal) else np.linalg.inv(root)


def _require_distinct_names(parts: list[Part | None], family: Any) -> None:
    """Parts of one role may share a name, since they belong to different experts."""
    owners: dict[str, tuple[Any, ...]] = dict.fromkeys(family.sites, (family, "reward", ()))
    for part in filter(None, parts):
        for name, shape in part.sites:
            other, *kind = owners.setdefault(name, (part, part.role, shape))
            if kind != [part.role, shape]:
                raise InputError(f"{other} and {part} both have a site {name!r}; rename one")


def _biases(experts: Sequence[Expert]) -> tuple[list[Any], np.ndarray]:
    """Each group's bias, as its largest number or its prior, and each expert's share of it."""
    biases, groups = [], groups_of(experts)
    loading = np.zeros((len(groups), len(experts)))
    for row, (name, members) in zip(loading, groups.items(), strict=True):
        given = [experts[j].bias for j in members]
        if all(isinstance(bias, float) for bias in given):
            row[members], given = np.array(given) / max(given), [max(given)]
        elif all(describe(bias) == describe(given[0]) for bias in given):
            row[members] = 1
        else:
            where = "the experts without a group" if name is None else f"the group {name!r}"
            raise InputError(
                f"{where} share one error, so give each the same prior for bias (or None), or "
                "each a number; or put them in different groups"
            )
        biases.append(given[0])
    return biases, loading


def _cohorts(kind: str, forms: list[tuple[dict[str, Site], dict[str, Any]]]) -> tuple[Cohort, ...]:
    found: dict[Hashable, list[tuple[int, Any]]] = {}
    for member, (sites, form) in enumerate(forms):
        leaves, structure = jax.tree.flatten(columns := _columns(sites))
        key = (structure, *map(np.shape, leaves), *form.values())
        found.setdefault(key, []).append((member, columns))
    cohorts = []
    for entries in found.values():
        members, columns = zip(*entries, strict=True)
        stacked = jax.tree.map(lambda *xs: (jnp if _is_traced(xs) else np).stack(xs), *columns)
        cohorts.append(_cohort(kind, members, stacked, forms[members[0]][1]))
    return tuple(cohorts)


def _columns(sites: dict[str, Site]) -> Any:
    given = {name: ordered(site[0]) for name, site in sites.items() if site[0] is not None}
    columns = given, *({name: site[at] for name, site in sites.items()} for at in (1, 2))
    return jax.tree.map(lambda x: x if _is_traced(x) else np.array(x, np.float64), columns)


def _cohort(kind: str, members: tuple[int, ...], columns: Any, form: dict[str, Any]) -> Cohort:
    given, centres, spreads = columns
    return Cohort(given, centres, spreads, kind=kind, members=members, **form)


def _is_traced(tree: Any) -> bool:
    """As a prior is that a user's own model builds from its sites, and hands to `likelihood`."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _number(value: Any, placeholder: float) -> float:
    return value if isinstance(value, float) else placeholder


def _site(prior: Any) -> Site:
    """Known families need no draws, which would be slow outside a compiled program."""
    if prior is None or type(prior) in (dist.Normal, dist.LogNormal) or _is_traced(prior):
        return prior, 0.0, 1.0
    if type(prior) is dist.Gamma:
        return prior, *_gamma(prior.concentration, prior.rate)
    draws = shapes.draw_free(prior.expand([1000]), jax.random.key(0))
    return prior, *_middle(np.quantile(np.nan_to_num(np.asarray(draws, np.float64)), LEVELS))


def median_of(prior: Any) -> Any:
    if type(prior) is dist.Normal:
        return prior.loc
    return shapes.from_free(prior, jnp.asarray(_site(prior)[1]))[0]


def _gamma(shape: Any, rate: Any) -> tuple[float, float]:
    return _middle(np.log(gammaincinv(np.float64(shape), LEVELS) / np.float64(rate)))


def _middle(points: np.ndarray) -> tuple[float, float]:
    return points[1], (points[2] - points[0]) / 2


_GAMMA = _gamma(priors.DECISIVENESS_SHAPE, priors.DECISIVENESS_RATE)
