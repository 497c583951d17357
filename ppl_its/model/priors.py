"""θ's Gaussian prior, and the default priors of the experts, which are free of units."""

import math
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtri
from jax.scipy.stats import norm
from jaxtyping import Float
from numpyro.distributions import Distribution, constraints, transforms

from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import apply, log_determinant

Scalar: TypeAlias = float | AnyArray  # or with a leading axis, one for each expert

# The default prior on β is this Gamma on its *decisiveness*: β times the sd of the options' values
# as the expert believes them. That product has no units, and stays moderate however noisy the
# belief is. A heavier tail would let the softmax become a wall, where NUTS diverges.
DECISIVENESS_SHAPE = 4.0
DECISIVENESS_RATE = 0.9
# At λ = 0 the belief is all error, and has no scale. It gets the one that is this decisive.
BLIND_DECISIVENESS = 10.0

# A pooled expert's decisiveness, λ and lapse rate each follow from a standard normal score. This
# share of the scores' variance is common to the population.
POOLED_SHARE = 0.5
POPULATION = ("decisiveness", "lam", "lapse")
# Across tasks, lapses that all experts had in common could hardly be told from weaker signals.
TASK_POPULATION = ("surplus", "signal", "habit")
# How an expert who learns responds to their earlier pulls. These too have scores and a population.
REFLEXES = ("haste", "novelty", "stay", "win_stay")
RESPONSES = ("learning", *REFLEXES)
MOST_LEARNING = 30.0
LAPSE_LOGITS = (-3.9, 10.0)  # of one who seldom lapses, and of one who never looks
LAPSE_SD = 1.1
LONG_LOG = 30  # decisions
LAPSE_UNIT = 2.0  # in logits, of a sampler's coordinate


class Gaussian(Distribution):
    """θ's built-in prior. `MultivariateNormal` would call LAPACK, which a fused kernel cannot."""

    support = constraints.real_vector
    pytree_data_fields = ("loc", "factor", "model")

    def __init__(self, model: ModelSpec, mean: Scalar, scale: Scalar) -> None:
        """`scale` may differ between tasks, and between blocks of entries."""
        self.loc = model.prior_mean + mean
        self.factor = scale
        self.model = model
        super().__init__(jnp.shape(self.loc)[:-1], (model.dim,), validate_args=False)

    @property
    def scale_tril(self) -> Array:
        return jnp.asarray(self.factor)[..., None] * dense(self.model.prior_root)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, self.shape(sample_shape))
        return self.loc + self.factor * apply(self.model.prior_root, noise)

    def log_prob(self, value: Array) -> Array:
        standard = apply(self.model.prior_whitener, (value - self.loc) / self.factor)
        volume = log_determinant(self.model.prior_root)
        return (norm.logpdf(standard) - jnp.log(self.factor)).sum(-1) - volume


class TwoCases(Distribution):
    """Normal about `first` with chance `share`, and else about `second`.

    NumPyro's own mixture would do, but it computes as it is built, and is slow to trace.
    """

    arg_constraints: ClassVar = dict.fromkeys(("share", "first", "second", "sd"), constraints.real)
    support = constraints.real

    def __init__(self, share: Scalar, first: float, second: float, sd: float) -> None:
        self.share = share
        self.first = first
        self.second = second
        self.sd = sd
        super().__init__(batch_shape=np.shape(share), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + self.batch_shape
        case_key, key = jax.random.split(key)
        is_first = jax.random.bernoulli(case_key, self.share, shape)
        noise = jax.random.normal(key, shape)
        return jnp.where(is_first, self.first, self.second) + self.sd * noise

    def log_prob(self, value: Array) -> Array:
        first, second = (norm.logpdf(value, mean, self.sd) for mean in (self.first, self.second))
        return jnp.logaddexp(jnp.log(self.share) + first, jnp.log1p(-self.share) + second)


class Bend(transforms.Transform):
    """A rising line whose slope changes from `left` to `right` near (`at`, `height`).

    It gives a normal score one long tail, for a rare kind of expert, without a second mode.
    """

    _ROUNDING = 0.25

    def __init__(self, at: Scalar, height: Scalar, left: Scalar, right: Scalar) -> None:
        self.at = at
        self.height = height
        self.left = left
        self.right = right
        self._mean = (left + right) / 2
        self._half = (right - left) / 2

    def __call__(self, x: Array) -> Array:
        gap = x - self.at
        return self.height + self._mean * gap + self._half * jnp.sqrt(gap**2 + self._ROUNDING**2)

    def _inverse(self, y: Array) -> Array:
        rise = y - self.height
        product = self.left * self.right
        root = jnp.sqrt(rise**2 + product * self._ROUNDING**2)
        return self.at + (self._mean * rise - self._half * root) / product

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        gap = x - self.at
        return jnp.log(self._mean + self._half * gap / jnp.sqrt(gap**2 + self._ROUNDING**2))

    def tree_flatten(self) -> tuple:
        return (self.at,), (self.height, self.left, self.right)

    @classmethod
    def tree_unflatten(cls, settings: tuple, children: tuple) -> "Bend":
        return cls(*children, *settings)


class Sinh(transforms.Transform):
    """Like an exponential in both directions, and smooth through 0."""

    def __call__(self, x: Array) -> Array:
        return jnp.sinh(x)

    def _inverse(self, y: Array) -> Array:
        return jnp.arcsinh(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return jnp.logaddexp(x, -x) - math.log(2)

    def tree_flatten(self) -> tuple:
        return (), ((), {})


def standard_normal(dim: int) -> Distribution:
    return dist.Normal().expand([dim]).to_event(1)


def scores(population: Array | None) -> list[Distribution]:
    """The distribution of an expert's scores, given the population's if there is one."""
    if population is None:
        return [dist.Normal()] * len(POPULATION)
    common = math.sqrt(POOLED_SHARE)
    own = math.sqrt(1 - POOLED_SHARE)
    return [dist.Normal(common * score, own) for score in population]


def beta_prior(believed_sd: Scalar, score: Distribution | None = None) -> Distribution:
    """The default prior on β: a decisiveness over `believed_sd`. A pooled expert has a `score`."""
    unit = transforms.AffineTransform(0.0, 1 / believed_sd, constraints.positive)
    if score is None:
        return dist.TransformedDistribution(dist.Gamma(DECISIVENESS_SHAPE, DECISIVENESS_RATE), unit)
    steps = [transforms.AffineTransform(math.log(3.0), 0.6), transforms.ExpTransform(), unit]
    return dist.TransformedDistribution(score, steps)


def lam_prior(trust: Scalar, score: Distribution | None = None) -> Distribution:
    """The default prior on λ. Either way λ is above 3 with a chance of about `trust`."""
    if score is None:
        cases = TwoCases(trust, math.log(20.0), math.log(0.4), 0.8)
        return dist.TransformedDistribution(cases, transforms.ExpTransform())
    bend = Bend(-ndtri(trust), math.log(4.0), 2.5, 0.7)
    return dist.TransformedDistribution(score, [bend, transforms.ExpTransform()])


def signal_prior(trust: Scalar, score: Distribution | None) -> Distribution:
    """Across tasks, the default prior on how far an expert's choices follow θ, in logits.

    It is above 2 with a chance of about `trust`, and below 0 for one who is contrary.
    """
    bend = Bend(-ndtri(trust), math.asinh(2.0), 1.6, 0.6)
    return dist.TransformedDistribution(score or dist.Normal(), [bend, Sinh()])


def surplus_prior(signal: Array, score: Distribution | None) -> Distribution:
    """Of the decisiveness that the signal leaves unexplained, and that comes from their error.

    As in one task, whoever follows θ closely is expected to be nearly perfect. The second term
    keeps their λ near 25: far above that, a lucky record would shield a mistake from any reward.
    """
    return _log_normal(score, 3.5 / (1 + (signal / 2.2) ** 4) + signal**2 / 35, 0.8)


def habit_prior(logit: Scalar, score: Distribution | None) -> Distribution:
    """In units of the habit that moves a choice by one `logit`, so that a guesser can have one."""
    return _log_normal(score, 0.3 * logit, 1.0)


def learning_prior(score: Distribution | None) -> Distribution:
    """Half of all experts hardly learn, and one in fifty follows their rewards almost blindly.

    Without the bound, a greedy learner's softmax would be a wall, along which a chain creeps.
    """
    bend = Bend(0.0, -math.log(MOST_LEARNING), 2.0, 1.4)
    return _bounded(score or dist.Normal(), [bend], MOST_LEARNING)


def reflex_prior(score: Distribution | None) -> Distribution:
    """In logits. Heavier tails would let a chain wander off with a rule that is always kept."""
    unit = transforms.AffineTransform(0.0, 0.8)
    return dist.TransformedDistribution(score or dist.Normal(), unit)


def conformity_prior() -> Distribution:
    return _log_normal(None, 1.0, 0.8)


def _log_normal(score: Distribution | None, median: Scalar, sd: float) -> Distribution:
    steps = [transforms.AffineTransform(jnp.log(median), sd), transforms.ExpTransform()]
    return dist.TransformedDistribution(score or dist.Normal(), steps)


def _bounded(score: Distribution, steps: list[transforms.Transform], most: float) -> Distribution:
    """The `steps` give the logit of its share of `most`."""
    unit = transforms.AffineTransform(0.0, most, constraints.unit_interval)
    return dist.TransformedDistribution(score, [*steps, transforms.SigmoidTransform(), unit])


def block_scale_prior(count: int) -> Distribution:
    """Mostly near 0.02, which is as good as nothing. One in 70 is above a half, and none above 1.

    Mass far below 0.02 would only make a funnel, and more above it would send an agent to look for
    bends that are not there. Without the bound, one curve that people care for too much would drown
    all else that their choices say.
    """
    steps = [Bend(0.8, math.log(0.03), 0.4, 2.5), transforms.SigmoidTransform()]
    return dist.TransformedDistribution(dist.Normal().expand([count]), steps).to_event(1)


def noise_freedom(noise_spread: Array) -> Array:
    """How many residuals a shared prior is worth, under which the log sds spread so far."""
    return 0.5 / noise_spread**2


def typical_variance(noise_sd: Array, noise_spread: Array, missed_squares: Array) -> Array:
    """The scale of `noise_prior`, which has room for the residuals that were missed."""
    return noise_sd**2 + missed_squares / noise_freedom(noise_spread)


def noise_prior(
    noise_sd: Array, noise_spread: Array, missed_squares: Float[Array, " K"]
) -> Distribution:
    """Each arm's or task's variance is scaled inverse χ², as in Smyth's (2004) moderated t.

    Its long upper tail lets one surprise raise it, while a few rewards that agree cannot sink it.
    """
    freedom = noise_freedom(noise_spread)
    precision = dist.Gamma(freedom / 2, freedom / 2).expand(missed_squares.shape)
    typical = jnp.sqrt(typical_variance(noise_sd, noise_spread, missed_squares))
    steps = [
        transforms.PowerTransform(-0.5),
        transforms.AffineTransform(0.0, typical, constraints.positive),
    ]
    return dist.TransformedDistribution(precision, steps).to_event(1)


def common_share_prior() -> Distribution:
    return dist.TransformedDistribution(dist.Normal(-1.0, 2.0), transforms.SigmoidTransform())


def hindsight_share_prior() -> Distribution:
    """Its median is 0.01, and it is above a half in one log of 700.

    Shuffled learners overcome those odds within 100 tasks. With milder ones, people who know the
    best arm and keep to it are sometimes taken to have known nothing.
    """
    return dist.TransformedDistribution(dist.Normal(-4.5, 1.5), transforms.SigmoidTransform())


def level_spread_prior() -> Distribution:
    """Of the tasks' levels, in prior sds of θ."""
    return dist.LogNormal(math.log(0.5), 1.2)


def lapse_prior(population: Array | None, is_long: Array | None) -> Distribution:
    """An expert seldom lapses, or else, if the log `is_long`, is a logger who never looks.

    A prior with mass in between would add nothing that a low β does not say, and a curved ridge.
    Nor would the second case in a short log, where a crowd's chains would have to cross to it.
    """
    shift: Scalar = 0.0
    sd = LAPSE_SD
    if population is not None:
        shift = sd * math.sqrt(POOLED_SHARE) * population[POPULATION.index("lapse")]
        sd *= math.sqrt(1 - POOLED_SHARE)
    steps = [transforms.AffineTransform(shift, 1.0), transforms.SigmoidTransform()]
    logit = dist.Normal(LAPSE_LOGITS[0], sd)
    if is_long is not None:
        logit = TwoCases(jnp.where(is_long, 0.9, 1.0), *LAPSE_LOGITS, sd)
    return dist.TransformedDistribution(logit, steps)


def bias_prior(spec: ModelSpec) -> Distribution:
    """Only the rewards or the answers of many tasks can show that a shared error is small.

    Without those the prior is all that there is, and is cautious. Where no two experts ever meet
    in a task, their own errors explain all that a large shared one could, so it would only be a
    second mode.
    """
    if not spec.num_tasks:
        return dist.LogNormal(0.0, 0.6)
    if not spec.is_checked:
        return dist.LogNormal(math.log(0.5), 0.4)
    if len(spec.beliefs.cell_task) == len(spec.beliefs.expert):
        return _bounded(dist.Normal(), [], 0.4)
    steps = [Bend(0.5, math.log(0.4), 1.8, 0.8), transforms.ExpTransform()]
    return dist.TransformedDistribution(dist.Normal(), steps)


def believed_sd(
    variances: Float[Array, "*experts 3"], prior_scale: Scalar, error_scale: Scalar
) -> Array:
    """The prior sd of an expert's values a·ϑ among the options.

    The three `variances` are owed to the prior mean and, at unit scales, to θ and the error.
    """
    total = variances[..., 0] + prior_scale**2 * variances[..., 1]
    total = total + error_scale**2 * variances[..., 2]
    return jnp.sqrt(jnp.where(total > 0, total, 1.0))


def error_scale(lam: Array, follows_prior: Array, prior_scale: Scalar) -> Array:
    """The factor on `belief_root`, 1/λ. It is 0 at λ = 0, where the belief is not about θ."""
    scale = jnp.where(follows_prior, prior_scale, 1.0)
    return jnp.where(lam > 0, scale / jnp.where(lam > 0, lam, 1.0), 0.0)


def blind_scale(beta: Scalar, variances: Float[Array, "*experts 3"]) -> Array:
    """The factor on `belief_root` at λ = 0."""
    sd = jnp.sqrt(jnp.where(variances[..., 2] > 0, variances[..., 2], 1.0))
    return BLIND_DECISIVENESS / (jnp.where(beta == 0, 1.0, jnp.abs(beta)) * sd)
