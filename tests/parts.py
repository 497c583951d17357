"""Parts of the model, as a user would write them."""

import jax
import numpyro
import numpyro.distributions as dist


def sparse(dim):
    scale = numpyro.sample("scale", dist.HalfCauchy(1.0))
    return dist.Laplace(0.0, scale).expand([dim]).to_event(1)


def bell(dim):
    return dist.Logistic(0.0, 1.0).expand([dim]).to_event(1)


def heavy(value):
    return dist.StudentT(3.0, value, numpyro.sample("spread", dist.HalfNormal(1.0)))


def careless(logits, offered):
    slip = numpyro.sample("slip", dist.Beta(1.0, 9.0))
    aim = jax.nn.softmax(logits, where=offered)
    return dist.Categorical(
        probs=(1 - slip) * aim + slip * offered / offered.sum(-1, keepdims=True)
    )


def hazy(theta):
    return dist.StudentT(4.0, theta, 0.3).to_event(1)


def rates(dim):
    return dist.Beta(2.0, 3.0).expand([dim]).to_event(1)


def failures(value):
    """Its mean falls as a·θ rises."""
    return dist.Bernoulli(probs=1 - value)
