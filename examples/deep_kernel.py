"""A kernel on a network's features, trained by descending the cross-validated risk of `kernel_ridge`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

import jaxrisk
from jaxrisk import learners, losses, plans


def deep_kernel(weights, a, b):
    a, b = (jnp.tanh(rows @ weights[0]) @ weights[1] for rows in (a, b))
    return jnp.exp(-jnp.sum((a[:, None] - b) ** 2, axis=2))


def learner_of(weights):
    return learners.kernel_ridge(0.3, kernel=Partial(deep_kernel, weights))


def main(steps=80):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 8))
    y = np.sin(1.2 * (x[:, 0] - x[:, 1])) + 0.1 * rng.normal(size=1200)  # One direction of eight matters.
    start = 0.1 * rng.normal(size=(8, 6)), 0.5 * rng.normal(size=(6, 2))
    options = {"loss": losses.squared, "plan": plans.KFold(4), "optimizer": optax.adam(0.01), "steps": steps}
    tuned = jaxrisk.tune(0, learner_of, start, x[:200], y[:200], **options)
    risks = {}
    for name, learner in {"rbf": learners.kernel_ridge(0.3), "deep": tuned.learner}.items():
        model = learner.fit(jax.random.key(0), x[:200], y[:200])
        risks[name] = float(losses.squared(learner.predict(model, x[200:]), y[200:]).mean())
    print("Squared error on new rows:", risks)
    return risks


if __name__ == "__main__":
    main()
