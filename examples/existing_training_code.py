"""Resample training code that knows nothing of row weights, on the diabetes data. Needs scikit-learn."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_diabetes

import jaxrisk
from jaxrisk import losses, plans


def train(key, x, y):
    """Boosted decision stumps, each on a random feature and threshold."""

    def add_stump(residual, draw):
        row, feature = draw
        right = x[:, feature] > x[row, feature]
        steps = 0.1 * jnp.stack([jnp.sum(residual * side) / jnp.maximum(side.sum(), 1) for side in (~right, right)])
        return residual - jnp.where(right, steps[1], steps[0]), (feature, x[row, feature], steps)

    draws = jax.random.randint(key, (400, 2), 0, jnp.array(x.shape))
    return y.mean(), jax.lax.scan(add_stump, y - y.mean(), draws)[1]


def predict(model, x):
    mean, (feature, threshold, steps) = model
    return mean + jnp.where(x[:, feature] > threshold, steps[:, 1], steps[:, 0]).sum(axis=1)


def main(replicates=500):
    x, y = load_diabetes(return_X_y=True)
    learner = jaxrisk.Learner.from_rows(train, predict)
    result = jaxrisk.bootstrap_risk(
        jax.random.key(0), learner, x, y, loss=losses.squared, plan=plans.Bootstrap(replicates)
    )
    print(result)
    return result


if __name__ == "__main__":
    main()
