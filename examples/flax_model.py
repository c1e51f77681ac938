"""Cross-validate a Flax network with dropout and BatchNorm on handwritten digits. Needs flax and scikit-learn."""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, losses, plans


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(64)(x))
        x = nn.Dropout(0.2, deterministic=not training)(nn.relu(x))
        return nn.Dense(10)(x)


def init(key, x):
    variables = Network().init(key, x, training=False)
    return variables["params"], variables["batch_stats"]


def apply(params, batch_stats, x, key, training):
    variables = {"params": params, "batch_stats": batch_stats}
    logits, changed = Network().apply(variables, x, training, rngs={"dropout": key}, mutable=["batch_stats"])
    return logits, changed["batch_stats"]


def main(rows=1797, folds=5, epochs=200):
    x, y = load_digits(return_X_y=True)
    learner = learners.gradient_descent(
        init,
        apply,
        loss=losses.log_loss,
        optimizer=optax.adam(1e-2),
        epochs=epochs,
        batch_size=64,
        early_stopping=learners.EarlyStopping(patience=5),
        stateful=True,
    )
    result = jaxrisk.cross_validate(
        jax.random.key(0), learner, x[:rows] / 16, y[:rows], loss=losses.zero_one, plan=plans.KFold(folds)
    )
    print(result)
    print("Best epoch of each fold:", result.replicates.info["best_epoch"])
    return result


if __name__ == "__main__":
    main()
