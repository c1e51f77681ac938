"""Tune a network's weight decay by gradient, through its whole training and its early stopping.

The data are handwritten digits. The descent sees a few hundred; the others assess the networks before and after.
"""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, losses, plans


def main(rows=300, hidden=32, epochs=80, steps=25):
    x, y = load_digits(return_X_y=True)
    order = jax.random.permutation(jax.random.key(1), len(y))
    x, y, key, start = x[order] / 16, y[order], jax.random.key(0), jnp.log(3.0)

    def network(log_decay):
        return learners.mlp(
            hidden,
            classes=10,
            activation="tanh",
            learning_rate=0.02,
            alpha=jnp.exp(log_decay),
            epochs=epochs,
            early_stopping=learners.EarlyStopping(patience=10),
        )

    descent = jaxrisk.tune(
        key,
        network,
        start,
        x[:rows],
        y[:rows],
        loss=losses.log_loss,
        plan=plans.KFold(3),
        optimizer=optax.adam(0.3),
        steps=steps,
    )
    risks = {}
    for name, log_decay in {"start": start, "tuned": descent.params}.items():
        learner = network(log_decay)
        model = learner.fit(key, x[:rows], y[:rows])
        fresh = jaxrisk.evaluate(learner, model, x[rows:], y[rows:], loss=losses.log_loss)
        risks[name], (low, high) = float(fresh.risk), fresh.interval()
        print(
            f"{name}: decay {jnp.exp(log_decay):.3f}, log loss on fresh rows {fresh.risk:.3f} ({low:.3f}, {high:.3f})"
        )
    return risks


if __name__ == "__main__":
    main()
