"""The baseline for waits: a log's model as a NumPyro user would write it, in a process of its own.

    python plain_fit.py LOG.csv

The log has the columns expert, arm and reward. Any others are a context. It prints the least
effective sample size of the arms' values.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS


def model(expert: np.ndarray, arm: np.ndarray, reward: np.ndarray, context: np.ndarray) -> None:
    experts, shape = expert.max() + 1, (arm.max() + 1, *context.shape[1:2] * (context.shape[1] > 1))
    z = numpyro.sample("z", dist.Normal().expand(shape))
    each = (experts, *[1] * len(shape))
    lam = numpyro.sample("lam", dist.LogNormal(1, 1.5).expand(each))
    beta = numpyro.sample("beta", dist.Gamma(4, 0.9).expand(each))
    error = numpyro.sample("error", dist.Normal().expand((experts, *shape)))
    logits, values = (beta * (z + error / lam) / jnp.sqrt(1 + lam**-2))[expert], z[arm]
    if len(shape) > 1:
        logits, values = (logits * context[:, None]).sum(-1), (values * context).sum(-1)
    numpyro.sample("choices", dist.Categorical(logits=logits), obs=arm)

    centre, width = reward.mean(), reward.std()
    mean = numpyro.sample("mean", dist.Normal(centre, 2 * width))
    scale = numpyro.sample("scale", dist.LogNormal(np.log(width), 1))
    noise_sd = numpyro.sample("noise_sd", dist.LogNormal(np.log(width / 2), 1.5))
    numpyro.sample("rewards", dist.Normal(mean + scale * values, noise_sd), obs=reward)


def main() -> None:
    numpyro.enable_x64()
    numpyro.set_host_device_count(4)
    table = pd.read_csv(sys.argv[1])
    expert, arm = (pd.factorize(table.pop(name))[0] for name in ("expert", "arm"))
    reward, context = table.pop("reward").to_numpy(), table.assign(one=1.0).to_numpy()
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(0), expert, arm, reward, context / np.sqrt(context.shape[1]))
    draws = jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))
    z = draws["z"].reshape(4, 1000, -1)
    print(effective_sample_size(draws["scale"][..., None] * z).min())


if __name__ == "__main__":
    main()
