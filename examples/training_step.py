"""Cross-validation as the loss inside your own jitted training step.

An encoder maps handwritten digits to a few features. It has no output layer: each step lowers the cross-validated
risk of a ridge regression from the features of a minibatch to its one-hot labels. That risk is a training loss, so
the result is judged on rows that the encoder has not seen.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, losses, plans

HEAD = learners.ridge(1.0)
OPTIMIZER = optax.adam(0.02)


def encode(params, x):
    return jnp.tanh(x @ params["matrix"] + params["bias"])


@jax.jit
def step(key, params, state, x, targets):
    def risk(params):
        features = encode(params, x)
        return jaxrisk.cross_validate(key, HEAD, features, targets, loss=losses.squared, plan=plans.KFold(4)).risk

    updates, state = OPTIMIZER.update(jax.grad(risk)(params), state)
    return optax.apply_updates(params, updates), state


def main(steps=300, features=12, batch=200):
    x, y = load_digits(return_X_y=True)
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, targets = x / 16, np.eye(10)[y]
    seen, fresh = np.split(rng.permutation(len(y)), [1200])

    def error(params):
        model = HEAD.fit(key, encode(params, x[seen]), targets[seen])
        return float(np.mean(HEAD.predict(model, encode(params, x[fresh])).argmax(axis=1) != y[fresh]))

    params = {"matrix": jnp.asarray(rng.normal(size=(64, features)) / 8), "bias": jnp.zeros(features)}
    state, errors = OPTIMIZER.init(params), {"random": error(params)}
    for number in range(steps):
        rows = rng.choice(seen, batch, replace=False)
        params, state = step(jax.random.fold_in(key, number), params, state, x[rows], targets[rows])
    errors["trained"] = error(params)
    print(
        f"Error on fresh rows: {errors['random']:.3f} with random features, {errors['trained']:.3f} with trained ones"
    )
    return errors


if __name__ == "__main__":
    main()
