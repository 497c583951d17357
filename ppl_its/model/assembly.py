"""From a `Bandit` and its `Expert`s to the `ModelSpec` that the model runs on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float

from ppl_its.errors import InputError
from ppl_its.model import priors
from ppl_its.model.cohorts import Site, cohort_of, is_traced, median_of, merged
from ppl_its.model.own_value import checked_value
from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import Part, checked_part
from ppl_its.model.prior_quantiles import PriorQuantiles, prior_quantiles
from ppl_its.model.rewards import family_of
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import Cohort, ModelSpec
from ppl_its.problem import Bandit, Expert, limits
from ppl_its.problem.checks import is_prior
from ppl_its.problem.expert import groups_of, is_default
from ppl_its.problem.serialising import describe
from ppl_its.runtime.compiling import float64, tracing
from ppl_its.runtime.diagonal import Diagonal, compact, dense
from ppl_its.runtime.linalg import SMALL

# A number that is known, the prior to infer it under, or None for the default prior.
Setting: TypeAlias = float | dist.Distribution | None
Root: TypeAlias = Float[np.ndarray, "*stack d d"] | Diagonal

_TRAITS = ("habit", "learning", "conformity")
_DECISIVENESS = Site.gamma(priors.DECISIVENESS_SHAPE, priors.DECISIVENESS_RATE)
# Whatever the trust, both of λ's modes must be within a jump's reach.
_TWO_LAMS = Site(None, 1.5, 1.5)
_TWO_LAPSES = Site(None, priors.LAPSE_LOGITS[0], priors.LAPSE_UNIT)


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
    """The model, still without what `layout.py` takes from the decisions.

    `lengths` counts each expert's decisions, and `width` a decision's options. `some_withheld` says
    that not all of those were on offer. `num_tasks` is 0 for a log of one task.
    """
    with tracing:
        builder = _Builder(bandit, experts, width, num_tasks)
        if some_withheld:
            builder.require_rules_to_keep_to_offers()
        return builder.model(lengths)


def follows_prior(expert: Expert) -> bool:
    """Whether the belief's error has the shape and the scale of θ's prior."""
    return expert.belief_cov is None and expert.belief is None and not isinstance(expert.lam, float)


class _Builder:
    def __init__(
        self, bandit: Bandit, experts: Sequence[Expert], width: int, num_tasks: int
    ) -> None:
        self.bandit, self.experts, self.width, self.num_tasks = bandit, experts, width, num_tasks
        self.has_habits = bool(num_tasks) and any(x.habit != 0 for x in experts)
        # What only some models have, and then have for every expert.
        self.traits = [x for x in _TRAITS if not all(is_default(y, x) for y in experts)]
        if not self.has_habits and "habit" in self.traits:
            self.traits.remove("habit")
        self.sizes = {"prior": bandit.dim, "reward": 0, "choice": width, "belief": bandit.dim}

        # Every part is checked before anything is compiled to measure one.
        self.family = family_of(bandit.reward, costs=bandit.costs)
        self.prior = None
        if bandit.prior is not None:
            self.prior = checked_part("prior", bandit.prior, bandit.dim)
        self.value = None
        if bandit.value is not None:
            self.value = checked_value(bandit.value, bandit.dim, (width, bandit.num_features))
        self.parts: dict[tuple[str, int], Part] = {}
        for expert in experts:
            for role, function in (("choice", expert.choice), ("belief", expert.belief)):
                if function is not None and (role, id(function)) not in self.parts:
                    self.parts[role, id(function)] = checked_part(role, function, self.sizes[role])
        every_part = [self.prior, self.family.part, *self.parts.values()]
        _require_distinct_names(every_part, self.family)
        _require_no_trait(every_part, self.traits)

        can_scale = num_tasks and self.family.has_noise and self.prior is None
        self.has_task_scales = bool(can_scale) and bandit.task_spread != 0

        self.quantiles: dict[Part, PriorQuantiles] = {}
        self.mean = np.zeros(bandit.dim) if is_prior(bandit.prior_mean) else bandit.prior_mean
        self.root = _root(bandit.prior_cov)
        if self.prior is not None:
            found = self.measure(self.prior, 0.0)
            self.mean, self.root = np.asarray(found.location), np.asarray(found.root)
        self.level = self.typical_value()
        for part in self.parts.values():
            self.measure(part, self.mean if part.role == "belief" else 0.0)
        if self.family.part is not None:
            self.measure(self.family.part, self.level)

    def measure(self, part: Part, typical: np.ndarray | float) -> PriorQuantiles:
        self.quantiles[part] = prior_quantiles(part, self.sizes[part.role], typical)
        return self.quantiles[part]

    def require_rules_to_keep_to_offers(self) -> None:
        for part in self.parts.values():
            if not self.quantiles[part].leak < 1e-9:
                raise InputError(
                    f"{part} can take an option that is not on offer; give those a chance of 0, as "
                    "jax.nn.softmax(logits, where=offered) does"
                )

    def typical_value(self) -> float:
        bandit = self.bandit
        if self.value is not None:
            return 0.0
        if self.prior is None and is_prior(bandit.prior_mean):
            if is_traced(bandit.prior_mean):
                return 0.0
            return float(np.asarray(median_of(bandit.prior_mean)))
        if bandit.actions is not None:
            return float((bandit.actions @ self.mean).mean())
        # Changing features are unknown, but the entries that carry the level have a prior mean.
        return float(self.mean[self.mean != 0].mean()) if self.mean.any() else 0.0

    def model(self, lengths: Sequence[int]) -> ModelSpec:
        experts = self.experts
        prior_root, belief_root = self.roots()
        is_large = self.bandit.dim > SMALL and not isinstance(prior_root, Diagonal)
        is_long = self.long_logs(lengths)
        biases, loading = _biases(experts)
        groups = [cohort_of("group", _inferred({"bias": bias})) for bias in biases]
        arrays: dict[str, Any] = {  # NumPy's here, and JAX's once a program has them.
            "prior_mean": self.mean,
            "prior_root": prior_root,
            "prior_whitener": _inverse(prior_root),
            "belief_root": belief_root,
            "belief_whitener": _inverse(belief_root),
            "has_long_log": is_long,
            "follows_prior": np.array([follows_prior(expert) for expert in experts], bool),
            "trust": np.array([expert.trust for expert in experts]),
            "loading": loading,
            "option_variances": np.zeros((len(experts), 1 + len(self.bandit.block_names), 3)),
            "blocks": self.blocks(),
            "missed_squares": self.missed_squares(),
            "lean": self.leans(),
        }
        return ModelSpec(
            **arrays,
            fixed=self.fixed(biases),
            shared=self.shared(),
            groups=merged(groups),
            experts=merged([self.expert(x, any_long=bool(is_long.any())) for x in experts]),
            prior=self.prior,
            family=self.family,
            width=self.width,
            value=self.value,
            shares_prior_root=is_large and all(map(follows_prior, experts)),
            has_fixed_arms=bool(self.bandit.block_names) and self.bandit.actions is not None,
            num_tasks=self.num_tasks,
            has_habits=self.has_habits,
        )

    def long_logs(self, lengths: Sequence[int]) -> Bool[np.ndarray, " J"]:
        if self.num_tasks:  # A long record shows a logger who never looks by a low β.
            return np.zeros(len(lengths), bool)
        pairs = zip(self.experts, lengths, strict=True)
        return np.array([x.lapse is None and size >= priors.LONG_LOG for x, size in pairs], bool)

    def blocks(self) -> Float[np.ndarray, "d blocks"] | None:
        names = self.bandit.block_names
        if not names:
            return None
        return 1.0 * (np.array(self.bandit.blocks, object)[:, None] == np.array(names, object))

    def missed_squares(self) -> Float[np.ndarray, " K"] | None:
        bandit = self.bandit
        if not bandit.has_arm_noise:
            return None
        if bandit.missed_rewards is None:
            return np.zeros(bandit.num_arms or 0)
        return bandit.missed_rewards**2

    def leans(self) -> Float[np.ndarray, "J d"] | None:
        if all(x.lean is None for x in self.experts):
            return None
        none = np.zeros(self.bandit.dim)
        return np.array([none if x.lean is None else x.lean for x in self.experts])

    def fixed(self, biases: list[Setting]) -> Parameters:
        bandit, experts = self.bandit, self.experts
        numbers: dict[str, Any] = {
            "beta": np.array([_number(x.beta) for x in experts]),
            "lam": np.array([_number(x.lam) for x in experts]),
            "lapse": np.array([_number(x.lapse) for x in experts]),
            "noise_sd": np.array(_number(bandit.noise_sd)),
            "prior_mean": np.zeros(()),
            "prior_scale": np.array(_number(bandit.prior_scale)),
            "bias": np.array([_number(bias) for bias in biases]),
            "level": np.array(self.level),
            "own": {},
            "personal": {},
        }
        if self.num_tasks:
            numbers["own"]["common_share"] = np.array(_number(bandit.common_share, 0.5))
        if bandit.has_arm_noise:
            numbers["own"]["noise_spread"] = np.array(_number(bandit.noise_spread))
        if self.has_task_scales:
            numbers["own"]["task_spread"] = np.array(_number(bandit.task_spread))
        for name in self.traits:
            numbers["personal"][name] = np.array([_number(vars(x)[name]) for x in experts])
        return Parameters(**numbers)

    def roots(self) -> tuple[Root, Root]:
        """Of the prior, and of every expert's error. They are diagonal only if they all are."""
        dim = self.bandit.dim
        roots = [self.belief_root(expert) for expert in self.experts]
        diagonals = [x.entries for x in roots if isinstance(x, Diagonal)]
        if isinstance(self.root, Diagonal) and len(diagonals) == len(roots):
            return self.root, Diagonal(np.reshape(diagonals, (-1, dim)))
        advice = "pool experts into groups, or use fewer features"
        limits.within(len(roots) * dim**2, limits.MAX_CELLS // 4, "experts × features²", advice)
        return dense(self.root), np.reshape([dense(x) for x in roots], (-1, dim, dim))

    def belief_root(self, expert: Expert) -> Root:
        """Of the belief's error covariance at λ = 1 and a prior scale of 1."""
        dim = self.bandit.dim
        if (part := self.parts.get(("belief", id(expert.belief)))) is not None:
            return Diagonal(np.linalg.norm(self.quantiles[part].root, axis=1))
        if expert.belief_cov is None:
            return self.root if follows_prior(expert) else Diagonal(np.ones(dim))
        cov = np.asarray(expert.belief_cov)
        return _root(cov if cov.ndim == 2 else Diagonal(np.broadcast_to(cov, dim)))

    def shared(self) -> Cohort:
        bandit, settings = self.bandit, dict[str, Setting]()
        if self.family.has_noise:
            settings["noise_sd"] = bandit.noise_sd
        if bandit.has_arm_noise:
            settings["noise_spread"] = bandit.noise_spread
        if self.has_task_scales:
            settings["task_spread"] = bandit.task_spread
        if self.prior is None:
            settings["prior_scale"] = bandit.prior_scale
            if is_prior(bandit.prior_mean):
                settings["prior_mean"] = bandit.prior_mean
            if self.num_tasks:
                settings["common_share"] = bandit.common_share
        sites = _inferred(settings) | dict.fromkeys(self.family.sites, Site())
        if bandit.has_arm_noise:
            sites["arm_noise"] = Site.standard(bandit.num_arms or 0)
        if bandit.block_names:
            sites["block_scale"] = Site.standard(len(bandit.block_names))
        if self.num_tasks and "prior_mean" in sites:
            sites["level_spread"] = Site()
        if sum(expert.bias is None for expert in self.experts) > 1:
            sites["population"] = Site.standard(3)
        if sum(x.bias is None and x.learning is None for x in self.experts) > 1:
            sites["learning_population"] = Site.standard(len(priors.RESPONSES))
        if self.num_tasks and any(x.has_hindsight for x in self.experts):
            sites["hindsight_share"] = Site()
        return cohort_of("problem", sites | self.own(self.prior) | self.own(self.family.part))

    def expert(self, expert: Expert, *, any_long: bool) -> Cohort:
        choice = self.parts.get(("choice", id(expert.choice)))
        belief = self.parts.get(("belief", id(expert.belief)))
        is_pooled = expert.bias is None
        is_long = expert.lapse is None and any_long
        defaults = {} if is_pooled else {"beta": _DECISIVENESS, "lam": _TWO_LAMS}
        if is_long:
            defaults["lapse"] = _TWO_LAPSES

        settings: dict[str, Setting | str] = {"beta": expert.beta, "lapse": expert.lapse}
        if belief is None:
            settings["lam"] = expert.lam
        settings |= {name: vars(expert)[name] for name in self.traits}
        if not isinstance(expert.learning, float):
            settings |= dict.fromkeys(priors.REFLEXES)
        sites = _inferred(settings, defaults)
        if self.num_tasks and expert.has_default_competence:
            del sites["beta"], sites["lam"]  # A record can show that they are contrary.
            sites |= {"signal": Site(), "surplus": Site()}
        return replace(
            cohort_of("expert", sites | self.own(choice) | self.own(belief)),
            choice=choice,
            belief=belief,
            lapses=expert.lapses,
            pooled=is_pooled,
            has_long_logs=is_long,
            has_hindsight=bool(self.num_tasks) and expert.has_hindsight,
        )

    def own(self, part: Part | None) -> dict[str, Site]:
        if part is None:
            return {}
        found = self.quantiles[part]
        return {name: Site(None, found.centres[name], found.spreads[name]) for name in part.names}


def _inferred(
    settings: dict[str, Setting | str], defaults: dict[str, Site] | None = None
) -> dict[str, Site]:
    """A site for each setting that is a prior, or None."""
    sites = {}
    for name, setting in settings.items():
        if setting is None:
            sites[name] = (defaults or {}).get(name, Site())
        elif is_prior(setting):
            sites[name] = Site.of(setting)
    return sites


def _number(setting: Setting | str, placeholder: float = 1.0) -> float:
    return setting if isinstance(setting, float) else placeholder


def _root(cov: Root) -> Root:
    cov = compact(cov)
    return Diagonal(np.sqrt(cov.entries)) if isinstance(cov, Diagonal) else np.linalg.cholesky(cov)


def _inverse(root: Root) -> Root:
    return Diagonal(1 / root.entries) if isinstance(root, Diagonal) else np.linalg.inv(root)


def _require_distinct_names(parts: list[Part | None], family: Family) -> None:
    """Parts of one role may share a name, since they belong to different experts."""
    owners: dict[str, Part | Family] = dict.fromkeys(family.sites, family)
    forms: dict[str, tuple[str, tuple[int, ...]]] = dict.fromkeys(family.sites, ("reward", ()))
    for part in filter(None, parts):
        for name, shape in part.sites:
            other = owners.setdefault(name, part)
            if forms.setdefault(name, (part.role, shape)) != (part.role, shape):
                raise InputError(f"{other} and {part} both have a site {name!r}; rename one")


def _require_no_trait(parts: list[Part | None], traits: list[str]) -> None:
    """A part may use these names in a model that has no such terms."""
    taken = {*traits, *(priors.REFLEXES if "learning" in traits else ())}
    for part in filter(None, parts):
        if names := sorted(taken & {*part.names}):
            raise InputError(f"{part} has a site {names[0]!r}, as the experts have; rename it")


def _biases(experts: Sequence[Expert]) -> tuple[list[Setting], Float[np.ndarray, "G J"]]:
    """Each group's bias, as its largest number or its prior, and each expert's share of it."""
    biases: list[Setting] = []
    groups = groups_of(experts)
    loading = np.zeros((len(groups), len(experts)))
    for row, (name, members) in zip(loading, groups.items(), strict=True):
        given = [experts[j].bias for j in members]
        numbers = [bias for bias in given if isinstance(bias, float)]
        if len(numbers) == len(given):
            biases.append(max(numbers))
            row[members] = np.array(numbers) / max(numbers)
        elif all(describe(bias) == describe(given[0]) for bias in given):
            biases.append(given[0])
            row[members] = 1
        else:
            where = "the experts without a group" if name is None else f"the group {name!r}"
            raise InputError(
                f"{where} share one error, so give each the same prior for bias (or None), or "
                "each a number; or put them in different groups"
            )
    return biases, loading
