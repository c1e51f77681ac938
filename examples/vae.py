"""A variational autoencoder of digits: its held-out bound, with early stopping. It has no targets."""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, plans

LATENT, HIDDEN = 4, 32


def layers(key, *sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(k, (a, b)) / a**0.5, jnp.zeros(b)) for k, a, b in zip(keys, sizes, sizes[1:], strict=False)
    ]


def network(layers, x):
    (first, bias), (second, offset) = layers
    return jnp.tanh(x @ first + bias) @ second + offset


def init(key, x):
    keys = jax.random.split(key)
    return layers(keys[0], x.shape[1], HIDDEN, 2 * LATENT), layers(keys[1], LATENT, HIDDEN, x.shape[1])


def negative_bound(params, x, y, key):
    """For each image: how badly it is rebuilt from one draw of its code, plus the code's distance from the prior."""
    mean, log_variance = jnp.split(network(params[0], x), 2, axis=1)
    code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    rebuilt = optax.sigmoid_binary_cross_entropy(network(params[1], code), x).sum(axis=1)
    return rebuilt + jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance, axis=1) / 2


def main(epochs=300):
    images = (load_digits().data[:900] > 7).astype("float32")
    learner = learners.gradient_descent(
        init,
        lambda params, x: negative_bound(params, x, x, jax.random.key(1)),  # The prediction is each image's bound.
        objective=negative_bound,
        optimizer=Partial(optax.adam, 0.01),
        epochs=epochs,
        batch_size=64,
        early_stopping=learners.EarlyStopping(patience=10),
    )
    result = jaxrisk.cross_validate(0, learner, images, loss=lambda bound, x: bound, plan=plans.KFold(3))
    chance = images.mean(axis=0).clip(1e-6)
    independent = -jnp.sum(chance * jnp.log(chance) + (1 - chance) * jnp.log1p(-chance))
    print(f"{result.risk:.1f} nats for a new image at most, against {independent:.1f} for independent pixels")
    print("The best epochs:", result.replicates.info["best_epoch"])
    return result, independent


if __name__ == "__main__":
    main()
