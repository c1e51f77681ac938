"""An ordinary Flax training script, which gains a meter, early stopping and a paired test. Needs scikit-learn too.

The lines that use jaxrisk end in "# jaxrisk".
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, losses

network = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
optimizer = optax.adam(1e-2)


def batches(x, y, rng, size=100):
    for rows in rng.permutation(len(y)).reshape(-1, size):
        yield x[rows], y[rows]


@jax.jit
def train_step(params, state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(params, x), y).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


@jax.jit
def eval_step(params, meter, x, y):
    return meter.update(network.apply(params, x), y)  # jaxrisk


def main(epochs=500):
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    train, valid, test = ((x[rows] / 16, y[rows]) for rows in np.split(rng.permutation(len(y)), [800, 1200]))
    params = network.init(jax.random.key(0), train[0])
    state, checkpoints = optimizer.init(params), []

    stopping = learners.EarlyStopping(patience=5).start(params)  # jaxrisk
    for _ in range(epochs):
        for batch in batches(*train, rng):
            params, state = train_step(params, state, *batch)
        checkpoints.append(params)
        meter = jaxrisk.Meter({"loss": losses.log_loss, "f1": losses.f1}, classes=10)  # jaxrisk
        for batch in batches(*valid, rng):
            meter = eval_step(params, meter, *batch)  # jaxrisk
        stopping = stopping.update(meter.result()["loss"].risk, params)  # jaxrisk
        if stopping.done:  # jaxrisk
            break

    best, first = (network.apply(each, test[0]) for each in (stopping.best, checkpoints[0]))  # jaxrisk
    gain = jaxrisk.assess(best, test[1], loss=losses.zero_one, versus=first)  # jaxrisk
    print(meter.result(), stopping, gain, sep="\n")
    return stopping, gain


if __name__ == "__main__":
    main()
