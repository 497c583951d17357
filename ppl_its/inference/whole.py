"""A user's whole NumPyro model as a target, with the density that NumPyro gives it.

If the model hands its logs to `likelihood` as they are, the target answers that call with its own
data. That is how it takes new rewards, simulated logs, and rows to predict.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, random
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro import handlers
from numpyro.infer import init_to_median, init_to_sample
from numpyro.infer.util import (
    compute_log_probs,
    constrain_fn,
    initialize_model,
    potential_energy,
    unconstrain_fn,
)
from numpyro.primitives import Messenger

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.general import Densities, GeneralTarget, ModelFrame, TwoModes
from ppl_its.inference.numpyro_api import Given, ModelJob, job_of, problem_of
from ppl_its.inference.rewards import Pulls, Rewards
from ppl_its.inference.target import Frame, Sites, with_any_choices
from ppl_its.model import running
from ppl_its.model.handlers import Message, log_chances
from ppl_its.model.layout import spec_of
from ppl_its.model.priors import LAPSE_LOGITS, TwoCases
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Observation
from ppl_its.problem import Decisions, Problem, Rows, Table
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import float64, tracing
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.metering import counted
from ppl_its.runtime.pytrees import pytree, static

Model = Callable[..., None]
_OF_LIKELIHOOD = re.compile(r"choices_\d+|rewards")


class Whole:
    """A user's model, bound to its problem, and what one run of it has shown."""

    @float64
    def __init__(self, model: Model, problem: Problem) -> None:
        self.model, self.problem = model, problem
        self.given = Given(problem.bandit, list(problem.demos), problem.history)
        self._arguments = _arguments_of(model, self.given)
        with tracing:
            info = initialize_model(random.key(0), self.run, init_strategy=init_to_median)
            start, self.unravel = ravel_pytree(info.param_info.z)
            with _Jobs(job_of) as calls:
                trace_sites(self.run, _values(info.model_trace), random.key(0))
        sites = info.model_trace
        _check_theta(sites, problem.theta_shape)
        _check_arm_means(sites, problem)
        self.start = np.array(start, dtype=np.float64)
        self.latent = tuple(info.param_info.z)
        self.names = tuple(_values(sites))
        places = self.unravel(jnp.arange(len(start), dtype=start.dtype))
        self.split = tuple(int(places[k]) for k in self.latent if _has_two_modes(k, sites[k]["fn"]))
        self.observed = {k: np.array(x["value"]) for k, x in observed_sites(sites).items()}
        self.has_factors = any(isinstance(x.get("fn"), dist.Unit) for x in sites.values())
        self.terms = {name for name, site in sites.items() if site.get("is_observed")}

        self.takes_data = len(calls.seen) == 1 and _same_data(problem_of(calls.seen[0]), problem)
        self.spec = job_of(calls.seen[0]).spec if self.takes_data else self._bandits_spec()

    def run(self) -> None:
        self.model(*self._arguments)

    def require_arguments(self) -> None:
        if not self._arguments:
            raise InputError(
                "this model has no arguments, and so cannot be run on other data; let it take "
                "(bandit, demos, history)"
            )

    def _bandits_spec(self) -> ModelSpec:
        """For the arms' values. A model that ignores a reward function lacks its parameters."""
        bandit = self.problem.bandit
        part = bandit.family.part
        if part is not None and not set(part.names) <= set(self.names):
            bandit = bandit.replace(reward="gaussian")
        return spec_of(replace(self.problem, bandit=bandit))


class _Jobs(Messenger):
    """Answers each call of `likelihood`, and notes its arguments."""

    def __init__(self, answer: Callable[[Given], ModelJob]) -> None:
        super().__init__()
        self.answer = answer
        self.seen: list[Given] = []

    def __enter__(self) -> "_Jobs":
        super().__enter__()
        return self

    def process_message(self, message: Message) -> None:
        if message["type"] == "job":
            self.seen.append(message["args"][0])
            message["fn"] = self.answer


@pytree
class WholeTarget(GeneralTarget):
    """`free` holds NumPyro's unconstrained coordinates."""

    model: ModelSpec
    rewards: Rewards
    actions: Options | None
    decisions: Decisions | None  # in place of those in the logs that the model is given
    choice_weight: AnyArray
    data: dict[str, AnyArray]  # in place of the values of its observed sites
    settled: Frame | None
    whole: Whole = static()
    sums_apply: bool = static()
    is_whole: ClassVar[bool] = True

    @property
    def inferred(self) -> tuple[str, ...]:
        return ()

    @property
    def extras(self) -> tuple[str, ...]:
        return ("a model of your own",)

    @property
    def has_factors(self) -> bool:
        return self.whole.has_factors

    @property
    def user_model(self) -> Model:
        return self.whole.model

    def conditioned(self, data: Sites) -> "WholeTarget":
        """With other values at the model's own observed sites."""
        return replace(self, data=dict(data), settled=None)

    def check_online(self) -> None:
        if not self.whole.takes_data:
            raise InputError(
                "this model cannot take new rewards, since those go to its.likelihood; call that "
                "once, with the arms and the logs as the model is given them"
            )

    def check_takes_logs(self) -> None:
        """Raise if it cannot be given other choices than those that it was bound to."""
        self.check_online()
        if own := [name for name in self.whole.observed if not _OF_LIKELIHOOD.fullmatch(name)]:
            raise InputError(
                f"this model observes {own[0]!r} by itself, which cannot follow a simulated log; "
                "leave all the data to its.likelihood, or write that term as a numpyro.factor"
            )

    # Running it.

    def _program(self) -> Callable[[], None]:
        """The model on this target's data."""
        if self.data or not self.whole.takes_data:
            return handlers.condition(self.whole.run, self.data)

        def answer(given: Given) -> ModelJob:
            job = self._own_job(given)
            decisions = job.table.decisions
            assert decisions is not None
            decisions = decisions._replace(weight=self.choice_weight * decisions.weights)
            table = job.table._replace(decisions=decisions, pulls=None)
            if isinstance(self.rewards, Pulls):
                return job._replace(table=table._replace(pulls=self.rewards.table()))
            return job._replace(table=table, sums=self.rewards.log_likelihood)

        return self._answered_by(answer)

    def _own_job(self, given: Given) -> ModelJob:
        """The model may have put priors of its own into the bandit or the experts."""
        bandit, demos, _ = self.whole.given
        spec = self.model
        if not (given.bandit is bandit and given.demos is demos):
            spec = replace(job_of(given).spec, option_variances=spec.option_variances)
        if self.decisions is not None:
            return ModelJob(spec, Table(self.actions, self.decisions), None)
        decisions = self.whole.problem.decisions
        table = self.whole.problem.table(decisions)._replace(actions=self.actions)
        return ModelJob(spec, table, decisions.spans(spec.num_experts))

    def _answered_by(self, answer: Callable[[Given], ModelJob]) -> Callable[[], None]:
        def program() -> None:
            with _Jobs(answer):
                self.whole.run()

        return program

    def log_density_at(self, free: Array) -> Array:
        return -potential_energy(self._program(), (), {}, self.whole.unravel(counted(free)))

    def evaluate(self, free: Array) -> Densities:
        program, coordinates = self._program(), self.whole.unravel(free)
        sample = constrain_fn(program, (), {}, coordinates, return_deterministic=True)
        # By name, since NumPyro adds each Jacobian as a further observed site.
        terms = self.whole.terms | {"choices", "rewards"} - set(self.whole.latent)
        prior = handlers.block(program, hide_fn=lambda site: site.get("name") in terms)
        log_prior = -potential_energy(prior, (), {}, coordinates)
        return Densities(sample, log_prior, self.log_likelihood(sample))

    def unconstrained(self, sample: Sample) -> Array:
        if missing := [name for name in self.whole.latent if name not in sample]:
            raise SamplerError(f"the sample lacks the model's site {missing[0]!r}")
        latent = {name: sample[name] for name in self.whole.latent}
        return ravel_pytree(unconstrain_fn(self._program(), (), {}, latent))[0]

    def start(self) -> Array:
        return jnp.asarray(self.whole.start)

    @property
    def two_modes(self) -> TwoModes:
        return TwoModes(self.whole.split, *LAPSE_LOGITS)

    def log_density(self, sample: Sample) -> Array:
        return sum(self._log_terms(sample)[0].values(), jnp.zeros(()))

    def log_likelihood(self, sample: Sample) -> Array:
        terms, sites = self._log_terms(sample)
        return sum((x for name, x in terms.items() if sites[name]["is_observed"]), jnp.zeros(()))

    def _log_terms(self, sample: Sample) -> tuple[Sample, dict[str, Message]]:
        sample = sample | {"theta": counted(sample["theta"])}
        return compute_log_probs(self._program(), (), {}, sample)

    def prior_sample(self, key: Array) -> Sample:
        """A site that cannot be sampled, as an improper one, is drawn as NumPyro starts a chain."""
        seeded = handlers.seed(self._program(), key)
        started = handlers.substitute(seeded, substitute_fn=init_to_sample)
        return _values(handlers.trace(started).get_trace())

    @float64
    def peak(self, sample: Sites) -> tuple[np.ndarray, bool]:
        """It cannot tell parameters from other sites, and so holds none."""
        frame = self.final().settled
        assert isinstance(frame, ModelFrame)
        with tracing:
            sites = constrain_fn(
                self._program(), (), {}, self.whole.unravel(frame.mode), return_deterministic=True
            )
        return np.array(sites["theta"]), bool(frame.is_peak)

    # Predictions.

    @property
    def has_arm_means(self) -> bool:
        return "arm_mean" in self.whole.names and self.actions is not None

    @property
    def is_linear(self) -> bool:
        is_built_in = self.model.family.part is None and self.model.is_linear
        return self.sums_apply and is_built_in and not self.has_arm_means

    @property
    def value_sites(self) -> tuple[str, ...]:
        if self.has_arm_means:
            return "theta", "arm_mean"
        return tuple(name for name in super().value_sites if name in self.whole.names)

    def values(
        self, samples: Sites, options: Options, *, only_order: bool = False
    ) -> Float[AnyArray, "n ... K"]:
        if not self.has_arm_means:
            return super().values(samples, options, only_order=only_order)
        means = samples["arm_mean"]
        if not isinstance(options, np.ndarray) or np.array_equal(options, np.asarray(self.actions)):
            return means
        # An option is known by its features.
        is_arm = (options[..., None, :] == np.asarray(self.actions)).all(-1)
        if (is_arm.sum(-1) != 1).any():
            raise InputError(
                "this model has its own arm_mean, which says nothing of other features"
            )
        if means.ndim == options.ndim == 3:
            return np.take_along_axis(np.asarray(means), is_arm.argmax(-1)[None], -1)
        return means[..., is_arm.argmax(-1)]

    def completed(self, key: Array, sample: Sites) -> Sample:
        return _values(trace_sites(self._program(), sample, key, fills_gaps=True))

    def joint_draw(self, key: Array) -> Sample:
        """The latent sites from the prior, and beside them new values of the observed ones.

        Later sites see the new data, where the model computes them from earlier observed ones.
        """

        def redrawn(site: Message) -> Array | None:
            if site["type"] != "sample" or not site["is_observed"]:
                return None
            return Observation(site["fn"], site["value"]).replica(numpyro.prng_key())

        program = handlers.substitute(self.whole.run, substitute_fn=redrawn)
        return {name: site["value"] for name, site in trace_sites(program, {}, key).items()}

    def predicts_choices(self, sample: Sites) -> bool:
        return all(name in sample for name in self.whole.latent)

    def prior_terms(self, sample: Sites) -> Sample:
        sites = trace_sites(self._program(), sample, random.key(0))
        return {name: running.prior_terms(sites[name]) for name in self.whole.latent}

    def observed(self, problem: Problem) -> dict[str, np.ndarray]:
        own = dict(self.whole.observed)
        if self.whole.takes_data:
            others = {name: x for name, x in own.items() if not _OF_LIKELIHOOD.fullmatch(name)}
            return super().observed(problem) | others
        if names := self._choice_sites():
            own["choices"] = np.concatenate([own.pop(name) for name in names])
        return own

    def observations(
        self, sample: Sites, decisions: Decisions | None, pulls: Rows | None
    ) -> dict[str, Observation]:
        """A model that reads the logs by itself, or is `conditioned`, keeps its own data."""

        def answer(given: Given) -> ModelJob:
            table = Table(self.actions, with_any_choices(decisions), pulls)
            return ModelJob(self._own_job(given).spec, table, None)

        takes_tables = self.whole.takes_data and not self.data
        program = self._answered_by(answer) if takes_tables else self._program()
        sites = observed_sites(trace_sites(program, sample, random.key(0)))
        found = {name: Observation(site["fn"], site["value"]) for name, site in sites.items()}
        if not (takes_tables or self.data) and (names := self._choice_sites()):
            found["choices"] = _as_one([found.pop(name) for name in names], self.model.width)
        return found

    def chances(self, sample: Sites, decisions: Decisions) -> Array | None:
        if self.whole.takes_data:
            return super().chances(sample, decisions)
        if not self._choice_sites():
            return None
        table = super().chances(sample, decisions)
        return table if table is None or decisions.order is None else table[decisions.order]

    def _choice_sites(self) -> list[str]:
        """Its own `choices_j` for each expert, or its one site `choices` for all in turn."""
        shapes = {name: x.shape for name, x in self.whole.observed.items()}
        lengths = [len(log) for log in self.whole.problem.demos]
        if "choices" in shapes:
            return ["choices"] if shapes["choices"] == (sum(lengths),) else []
        wanted = {f"choices_{j}": (length,) for j, length in enumerate(lengths) if length}
        return list(wanted) if wanted.items() <= shapes.items() else []


def _as_one(sites: list[Observation], width: int) -> Observation:
    """Several sites of choices, one after another."""
    tables = []
    for fn, value in sites:
        count = min(width, int(getattr(fn.support, "upper_bound", width - 1)) + 1)
        table = jnp.broadcast_to(log_chances(fn, count), (len(value), count))
        tables.append(jnp.pad(table, [(0, 0), (0, width - count)], constant_values=-jnp.inf))
    choices = jnp.concatenate([jnp.asarray(site.value, int) for site in sites])
    return Observation(dist.Categorical(logits=jnp.concatenate(tables)), choices)


def trace_sites(
    program: Callable[[], None], sample: Sites, key: Array, *, fills_gaps: bool = False
) -> dict[str, Message]:
    """A model's sites at a sample. Those that the sample lacks are drawn from their priors."""

    def latent(site: Message) -> AnyArray | None:
        if site["type"] != "sample" or site["is_observed"] or site["name"] not in sample:
            return None
        value = sample[site["name"]]
        if not fills_gaps:
            return value
        drawn = site["fn"].sample(numpyro.prng_key(), site["kwargs"]["sample_shape"])
        return jnp.where(jnp.isnan(value), drawn, value)

    fixed = handlers.seed(handlers.substitute(program, substitute_fn=latent), key)
    sites = handlers.trace(fixed).get_trace().items()
    return {name: site for name, site in sites if site["type"] in ("sample", "deterministic")}


def observed_sites(sites: dict[str, Message]) -> dict[str, Message]:
    """NumPyro counts a `factor` as observed, though it holds no data."""
    return {
        name: site
        for name, site in sites.items()
        if site.get("is_observed") and not isinstance(site["fn"], dist.Unit)
    }


def _values(sites: dict[str, Message]) -> Sample:
    """Of the latent and the deterministic ones."""
    return {
        name: site["value"]
        for name, site in sites.items()
        if site["type"] in ("sample", "deterministic") and not site.get("is_observed")
    }


def _arguments_of(model: Model, given: Given) -> tuple:
    if not callable(model):
        raise InputError(f"model must be a NumPyro model function, not {model!r}")
    signature = inspect.signature(model)
    arguments = tuple(given) if signature.parameters else ()
    try:
        signature.bind(*arguments)
    except TypeError:
        raise InputError("model must take (bandit, demos, history), or no arguments") from None
    return arguments


def _check_theta(sites: dict[str, Message], shape: tuple[int, ...]) -> None:
    if np.shape(_values(sites).get("theta", 0)) != shape:
        raise InputError(f"model must have a latent site named 'theta' of shape {shape}")


def _check_arm_means(sites: dict[str, Message], problem: Problem) -> None:
    if "arm_mean" not in sites or problem.bandit.actions is None:
        return
    shape, count = np.shape(sites["arm_mean"]["value"]), len(problem.bandit.actions)
    if shape != (*problem.theta_shape[:-1], count):
        raise InputError(f"the site arm_mean has shape {shape}, and there are {count} arms")


def _has_two_modes(name: str, fn: dist.Distribution) -> bool:
    is_transformed = isinstance(fn, dist.TransformedDistribution)
    return name.startswith("lapse_") and is_transformed and isinstance(fn.base_dist, TwoCases)


def _same_data(first: Problem, second: Problem) -> bool:
    def parts(problem: Problem) -> tuple[list[np.ndarray], object]:
        options = problem.bandit.options
        arms = len(options) if isinstance(options, Diagonal) else options
        return jax.tree.flatten((arms, len(problem.demos), problem.decisions, problem.rows))

    (own, own_structure), (other, other_structure) = parts(first), parts(second)
    return own_structure == other_structure and all(map(np.array_equal, own, other))
