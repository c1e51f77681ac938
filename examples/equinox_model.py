"""Bootstrap the error rate of an Equinox network on the wine data. Needs equinox and scikit-learn."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_wine

import jaxrisk
from jaxrisk import learners, losses, plans


def init(key, x):
    # The module goes in whole: its arrays are trained, and its activation functions pass through.
    return eqx.nn.MLP(x.shape[1], 3, width_size=16, depth=1, key=key)


def apply(module, x):
    return jax.vmap(module)(x)


def main(replicates=200, epochs=100):
    x, y = load_wine(return_X_y=True)
    network = learners.gradient_descent(init, apply, loss=losses.log_loss, optimizer=optax.adamw(1e-2), epochs=epochs)
    learner = learners.pipeline(learners.standardize(), network)
    result = jaxrisk.bootstrap_risk(
        jax.random.key(0), learner, x, y, loss=losses.zero_one, plan=plans.Bootstrap(replicates)
    )
    print(result)
    print("Classes of three wines:", learner.predict(result.model, x[::70]).argmax(axis=1), "truth:", y[::70])
    return result


if __name__ == "__main__":
    main()
